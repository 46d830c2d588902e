"""Matches a call to a kernel's signature: names, generics, comptime values, and the concrete type of each parameter."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cubec.compiler import limits, records, types
from cubec.compiler.check import calls, declared, impls, kernels, views
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.context import OPEN_LINE_SIZE, Checker, OpenValueError
from cubec.compiler.check.inference import Bindings, is_unbound, unify
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.errors import CompileError, LaunchError, did_you_mean
from cubec.compiler.host.defaults import HostDefault
from cubec.compiler.host.symbols import pinned
from cubec.compiler.specialisation import Specialisation
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target
from cubec.compiler.types import Hole, Known, Scalar, Type
from cubec.runtime.arguments import conversion, structured
from cubec.runtime.arguments.tile import unbound
from cubec.runtime.arguments.tile.operand import Operand
from cubec.runtime.arguments.values import Constructor, LibraryStruct, NamedType, Record, parts_of, plain_type
from cubec.runtime.arguments.view_types import ViewTypes
from cubec.runtime.arguments.views import TensorMap
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.libraries import require_scalars
from cubec.runtime.arrays.memory import Region

_MOST_REMEMBERED = 4096
_BIND_IT = "bind it with `plan.arg(...).build()` of a `cubec.tile.Launcher`, or give the kernel `.using(plan=...)`"


@dataclass(frozen=True, eq=False)
class Match:
    """The part of a specialisation that follows from types alone. LINE_SIZE is still open."""

    bindings: tuple[tuple[str, Type | Known], ...]
    names: tuple[str, ...]
    parameters: tuple[Type, ...]
    variants: tuple[int, ...]
    # Whether a comptime `usize` is too large for 32 bits.
    is_wide: bool

    @cached_property
    def bindings_key(self) -> str:
        """Equal for calls that differ only in how they were spelled."""
        return Specialisation("", self.bindings, self.parameters, self.variants, ()).fingerprint

    def leaves(self, given: dict[str, Any]) -> conversion.Leaves:
        return _leaves(zip(self.names, self.parameters, strict=True), given)


class _Extents(NamedTuple):
    """Those that a match depends on, as the last of an array of records do: each by its array's place, and its axis."""

    read: frozenset[tuple[int, int]]

    def of(self, given: dict[str, Any]) -> tuple[int, ...]:
        parts = list(parts_of(list(given.values())))
        return tuple([pinned(parts[at].shape[axis]) for at, axis in self.read])


def _leaves(parameters: Iterable[tuple[str, Type]], given: dict[str, Any]) -> conversion.Leaves:
    return [leaf for name, type_ in parameters for leaf in conversion.flatten(name, type_, given[name])]


class Signature:
    def __init__(self, program: Program, kernel: Definition) -> None:
        self.program, self.kernel = program, kernel
        self.function = kernels.function_of(kernel)
        self.names = [parameter.name for parameter in self.function.parameters]
        self.written_types = {parameter.name: parameter.type for parameter in self.function.parameters}
        self.generics = {generic.name: generic for generic in self.function.generics}
        self.comptime = {parameter.name for parameter in self.function.parameters if parameter.comptime}
        self.required = [each.name for each in self.function.parameters if not (each.comptime and each.default)]
        # The parameters whose defaults read the arguments.
        self.host_defaults = {each.name for each in self.function.parameters if kernels.arguments_read(kernel, each)}
        # For each name that a typed module had to change, the one in the .cube file.
        self.spellings: Mapping[str, str] = {}
        self._matches: dict[Hashable, Match | HostDefault | _Extents] = {}

    def by_name(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
        title = self.kernel.name
        if len(positional) > len(self.names):
            raise LaunchError(
                f"`{title}` takes {', '.join(self.names) or 'nothing'}, but was given {len(positional)} arguments"
            )
        given = dict(zip(self.names, positional, strict=False))
        for spelled, value in named.items():
            if (name := self.spellings.get(spelled, spelled)) in given:
                raise LaunchError(f"`{name}` is given to `{title}` twice")
            if name not in self.names and name not in self.generics:
                advice = did_you_mean(name, [*self.names, *self.generics]) or "options go in `.using(...)`"
                raise LaunchError(f"`{title}` has no parameter `{name}`; {advice}")
            given[name] = value
        for name in self.required:
            if name not in given:
                raise LaunchError(f"`{title}` needs its parameter `{name}`")
        return given

    def adapt(self, given: dict[str, Any], stream: int | None) -> tuple[dict[str, Any], Hashable]:
        """The arguments with their arrays as regions, and the key for `match`."""
        adapted, keys = {}, []
        for name, value in given.items():
            adapted[name], key = conversion.adapt(value, name, stream)
            keys.append((name, exact_key(adapted[name]) if name in self.comptime or name in self.generics else key))
            is_host_array = isinstance(adapted[name], Region) and adapted[name].host is not None
            if is_host_array and not isinstance(self.written_types.get(name), tree.ReferenceType):
                keys.append((name, adapted[name].shape))
        return adapted, (*keys, unbound.deliveries(adapted.values()))

    def match(self, given: dict[str, Any], key: Hashable, target: Target, line_size: int = 1) -> Match:
        """`line_size` is only for the defaults that read the arguments."""
        computed: dict[str, Any] = {}
        in_key = frozenset[tuple[int, int]]()
        key = key, target, line_size if self.host_defaults else None
        while True:
            found = self._matches.get(key)
            if found is None:
                with limits.COMPILER_LOCK, limits.deep_recursion():
                    matcher = Matcher(self, TypeChecker(self.program, target), given, computed)
                    found = matcher.match(line_size)
                found = _Extents(frozenset(matcher.extents_read)) if matcher.extents_read - in_key else found
                if len(self._matches) >= _MOST_REMEMBERED:
                    self._matches.clear()
                self._matches[key] = found
            if isinstance(found, Match):
                return found
            if isinstance(found, _Extents):
                key, in_key = (key, found.of(given)), in_key | found.read
                continue
            computed[found.name] = value = found.value(_leaves(found.read.items(), given))
            key = key, repr(value)


def exact_key(value: Any) -> Any:
    """Tells any two comptime values apart, which Python's equality does not."""
    if isinstance(value, Record):
        return value._definition, value._variant, exact_key(value._items), value._constants
    if isinstance(value, tuple):
        return tuple([exact_key(item) for item in value])
    if isinstance(value, Region):
        return (value.host.dtype, value.shape, value.host.tobytes()) if value.host is not None else object()
    if scalar := conversion.natural_type(value):
        return value.__class__, float(value).hex() if scalar.is_float else int(value)
    return (type(value), value) if isinstance(value, Hashable) else object()


class Matcher:
    def __init__(self, signature: Signature, checker: Checker, given: dict[str, Any], computed: dict[str, Any]) -> None:
        """`computed` has the values of the defaults that the host has worked out so far."""
        self.signature, self.checker, self.given, self.computed = signature, checker, given, computed
        self.kernel = signature.kernel
        self.bindings: Bindings = {}
        # Which argument decided each generic.
        self.origins: dict[str, str] = {}
        self.variants: list[int] = []
        self.extents_read: set[tuple[int, int]] = set()

    def match(self, line_size: int) -> Match | HostDefault:
        """Or else the next default that it needs the value of."""
        parameters = [each for each in self.signature.function.parameters if each.name in self.given]
        for name, generic in self.signature.generics.items():
            if name in self.given:
                self.bindings[name], self.origins[name] = self.generic(generic, self.given[name]), f"`{name}=`"
        # Before an argument whose type names one of these can be taken to say what it is.
        for parameter in self.signature.function.parameters:
            if parameter.name in self.given or parameter.name in self.computed:
                self.bind_comptime(parameter)
        # Arrays decide first, and numbers only what is left.
        for with_numbers in False, True:
            for parameter in parameters:
                name = parameter.name
                self.infer(name, self.pattern(parameter), self.given[name], self.bindings, with_numbers)
                self.bind_comptime(parameter)
            self.check_bounds(self.kernel, self.bindings)
        for name in self.signature.generics:
            if name not in self.bindings:
                raise LaunchError(f"nothing says what `{name}` of `{self.kernel.name}` is; pass it by name")
        for parameter in self.signature.function.parameters:
            name = parameter.name
            if name in self.signature.host_defaults and name not in self.given and name not in self.computed:
                return self.host_default(parameter, line_size)
            self.bind_comptime(parameter)
        run_time = [each for each in parameters if not each.comptime]
        concrete = tuple([self.concrete(each.name, self.pattern(each), self.given[each.name]) for each in run_time])
        is_wide = any(isinstance(each, Known) and _needs_wide(each.type, each.value) for each in self.bindings.values())
        bindings = tuple(self.stated().items())
        return Match(bindings, tuple(each.name for each in run_time), concrete, tuple(self.variants), is_wide)

    def stated(self) -> Bindings:
        """Without the constant defaults, which the compiler works out itself."""
        names = {*self.given, *self.computed, *self.signature.generics} & set(self.bindings)
        return {name: self.bindings[name] for name in declared.generic_names(self.kernel) if name in names}

    def host_default(self, parameter: tree.Parameter, line_size: int) -> HostDefault:
        read = {
            each.name: self.concrete(each.name, self.pattern(each), self.given[each.name])
            for each in kernels.arguments_read(self.kernel, parameter)
        }
        program, target, variants = self.checker.program, self.checker.target, tuple(self.variants)
        return HostDefault(program, self.kernel, parameter, self.stated(), read, variants, target, line_size)

    def pattern(self, parameter: tree.Parameter) -> Type:
        return kernels.parameter_type(self.checker, self.kernel, parameter, self.bindings)

    def bind_comptime(self, parameter: tree.Parameter) -> None:
        name = parameter.name
        if not parameter.comptime or name in self.bindings or is_unbound(type_ := self.pattern(parameter)):
            return
        if name in self.given:
            type_ = self.concrete(name, type_, self.given[name])
            self.bindings[name] = Known(type_, conversion.constant(name, type_, self.given[name]))
            return
        if name in self.computed:
            self.bindings[name] = Known(type_, self.computed[name])
            return
        try:
            # Only for the types of other parameters. The compiler works it out again, knowing the launch.
            scope = declared.item_scope(self.checker, self.kernel, self.bindings)
            self.bindings[name] = calls.default_value(self.checker, scope, parameter)
        except OpenValueError:
            return

    def check_bounds(self, definition: Definition, bindings: Bindings) -> None:
        try:
            impls.check_bounds(self.checker, definition, bindings, span := definition.item.span)
        except CompileError as error:
            if error.span is not span:
                raise
            origin = next(
                (source for name, source in self.origins.items() if error.message.startswith(f"`{name}`")), None
            )
            raise LaunchError(error.message + (f"; it comes from {origin}" if origin else "")) from None

    def generic(self, generic: tree.Generic, value: Any) -> Type | Known:
        if generic.const_type:
            scope = declared.item_scope(self.checker, self.kernel, self.bindings)
            type_ = declared.resolve(self.checker, scope, generic.const_type)
            return Known(type_, conversion.constant(generic.name, type_, value))
        if isinstance(value, Type):
            return value
        if isinstance(value := plain_type(value), Constructor | NamedType):
            definition = value.definition if isinstance(value, Constructor) else value._definition
            type_ = declared.instantiate(self.checker, self.own(definition), {}, definition.item.span)
            if is_unbound(type_):
                raise LaunchError(
                    f"`{generic.name}`: `{definition.name}` is generic; pass a `type` alias that completes it"
                )
            return type_
        is_usize = isinstance(value, str) and value == "usize"
        return self.checker.usize if is_usize else dtypes.parse(value, f"`{generic.name}`")

    def own(self, definition: Definition | LibraryStruct) -> Definition:
        """The same item in this program, since the value may come from another load of the file."""
        program = self.checker.program
        if isinstance(definition, LibraryStruct):
            return program.library(definition.module).definitions[definition.name]
        if definition.module.is_library:
            return program.library(definition.module.name.removeprefix("std::")).definitions[definition.name]
        if definition.module in program.modules:
            return definition
        for module in program.modules:
            if module.source.text == definition.module.source.text:
                return module.definitions[definition.name]
        raise LaunchError(f"`{definition.name}` comes from a file that `{self.kernel.name}`'s module does not use")

    def infer(self, name: str, pattern: Type, value: Any, found: Bindings, with_numbers: bool) -> None:
        if not is_unbound(pattern):
            return
        before = set(found)
        match pattern:
            case _ if isinstance(value, Operand) and not isinstance(pattern, types.Enum):
                value._infer(self, name, pattern, found, with_numbers)
            case types.Reference(types.Buffer(element) | types.Tensor(element)):
                if isinstance(value, Region):
                    self.infer_element(name, element, value, found)
            case types.Reference(Hole() as hole) if isinstance(value, Region | TensorMap):
                if hole.name not in found:
                    unify(hole, self.virtual_tensor(name, hole, value, pattern.mutable), found)
            case types.Reference():
                self.infer(name, pattern.target, value, found, with_numbers)
            case types.Struct() if types.is_std(pattern, "Tile"):
                raise conversion.refusal(name, pattern, value, _BIND_IT)
            case types.Struct() if views.is_handle(pattern):
                ViewTypes(self, name).infer(pattern, value, found, with_numbers)
            case Hole():
                if pattern.name not in found and (with_numbers or isinstance(value, Record)) and value is not None:
                    unify(pattern, self.type_of(name, value), found)
            case types.Struct() | types.Enum() | types.Tuple() | types.Array() | types.Line():
                _, items = conversion.parts(name, pattern, value)
                if isinstance(pattern, types.Array | types.Line):
                    unify(pattern, type(pattern)(Hole(), len(items)), found)
                for item in items:
                    self.infer(*item, found, with_numbers)
        if found is self.bindings:
            self.origins |= dict.fromkeys(set(found) - before, f"`{name}`")

    def infer_element(self, name: str, element: Type, region: Region, found: Bindings) -> None:
        if records.is_record(element):
            structured.placed(name, element, region.dtype, self.record_shape(name, element, region), found)
        elif not isinstance(region.dtype, dtypes.Structured):
            unify(types.lane_type(element), region.dtype, found)
        elif region.dtype in dtypes.COMPLEX and isinstance(element, Hole):
            definition, part = (
                self.own(LibraryStruct("complex", "Complex")),
                types.SCALARS[f"f{region.dtype.bits // 2}"],
            )
            unify(element, declared.instantiate(self.checker, definition, {"F": part}, definition.item.span), found)
        else:
            raise conversion.refusal(name, element, region, "a struct takes its fields; name one for the generic")

    def record_shape(self, name: str, record: Type, region: Region) -> tuple[int, ...]:
        def extent(axis: int) -> int:
            places = enumerate(parts_of(list(self.given.values())))
            self.extents_read |= {(at, axis) for at, part in places if part is region}
            return int(pinned(region.shape[axis]))

        return structured.record_shape(name, record, region, extent)

    def virtual_tensor(self, name: str, pattern: Type, value: Region | TensorMap, mutable: bool) -> Type:
        """An array or a tensor map for a generic parameter: of scalars, unless the bound asks for lines."""
        region = value if isinstance(value, Region) else value.tensor
        require_scalars(name, region)
        for item in region.dtype, types.Line(region.dtype, OPEN_LINE_SIZE):
            actual = self.container(name, types.Tensor(item), region)
            if isinstance(value, TensorMap):
                actual = ViewTypes(self, name).tensor_map(item, value, mutable)
            trial = dict(self.bindings)
            if unify(pattern, actual, trial) and not impls.unmet_bound(self.checker, self.kernel, trial):
                return actual
        raise LaunchError(f"`{name}` is {conversion.described(value)}, which does not meet the bounds of `{pattern}`")

    def type_of(self, name: str, value: Any) -> Type:
        """The type of a value that no parameter's type describes."""
        if isinstance(value, tuple):
            return types.Tuple(tuple([self.type_of(f"{name}[{at}]", item) for at, item in enumerate(value)]))
        if not isinstance(value, Record):
            if scalar := conversion.natural_type(value):
                return scalar
            raise LaunchError(
                f"`{name}` must be a number, a tuple, a struct or an enum, not {conversion.described(value)}"
            )
        definition = self.own(value._definition)
        found: Bindings = {}
        for with_numbers in False, True:
            pattern = declared.instantiate(self.checker, definition, found, definition.item.span, named=True)
            self.infer(name, pattern, value, found, with_numbers)
            self.check_bounds(definition, found)
        for generic in definition.item.generics:
            if generic.const_type and generic.name in (constants := dict(value._constants)):
                scope = declared.item_scope(self.checker, definition, found)
                type_ = declared.resolve(self.checker, scope, generic.const_type)
                found[generic.name] = Known(type_, conversion.constant(name, type_, constants[generic.name]))
            elif generic.const_type and generic.default and generic.name not in found:
                found[generic.name] = declared.default_argument(self.checker, definition, generic, found)
        type_ = declared.instantiate(self.checker, definition, found, definition.item.span)
        if is_unbound(type_):
            raise LaunchError(f"`{name}` does not say what all the generics of `{definition.name}` are")
        # Only for what it fills in: the variants are noted when the parameter itself is visited.
        count = len(self.variants)
        type_ = self.concrete(name, type_, value)
        del self.variants[count:]
        return type_

    def concrete(self, name: str, type_: Type, value: Any) -> Type:
        """Checks the value's kind, and fills in what a declared type leaves to it."""
        match type_:
            case _ if isinstance(value, Operand) and not isinstance(type_, types.Enum):
                return value._concrete(self, name, type_)
            case types.Reference(target) if types.is_std(target, "Tile"):
                raise conversion.refusal(name, target, value, _BIND_IT)
            case Scalar() | types.Special():
                return type_
            case types.Reference(types.Buffer() | types.Tensor() as container):
                return types.Reference(self.container(name, container, value), type_.mutable)
            case types.Reference(types.Opaque() as bound) if isinstance(value, Region | TensorMap):
                return types.Reference(self.virtual_tensor(name, bound, value, type_.mutable), type_.mutable)
            case types.Reference(types.Struct() as target) if views.is_handle(target):
                return types.Reference(ViewTypes(self, name).concrete(target, value, type_.mutable), type_.mutable)
            case types.Reference():
                return types.Reference(self.concrete(name, type_.target, value), type_.mutable)
            case types.Opaque() | Hole():
                actual = self.type_of(name, value)
                if not unify(type_, actual):
                    raise conversion.refusal(name, type_, value)
                return self.concrete(name, actual, value)
        variant, parts = conversion.parts(name, type_, value)
        if isinstance(type_, types.Enum) and type_.holds_reference:
            self.variants.append(variant)
        items = tuple([self.concrete(*part) for part in parts])
        if isinstance(type_, types.Enum):
            variants = [
                each._replace(items=items if at == variant else tuple([self.absent(name, item) for item in each.items]))
                for at, each in enumerate(type_.variants)
            ]
            return replace(type_, variants=tuple(variants))
        return replace(type_, items=items) if isinstance(type_, types.Struct | types.Tuple) else type_

    def absent(self, name: str, type_: Type) -> Type:
        """An item of a variant that was not passed."""
        if any(types.is_std(part, "TensorMap") for part in type_.walk()):
            raise LaunchError(f"`{name}` must have its tensor map, whose rank and box the kernel is compiled for")
        return views.with_stand_ins(self.checker, type_, self.kernel.item.span)

    def container(self, name: str, container: types.Buffer | types.Tensor, value: Any) -> Type:
        if not isinstance(value, Region):
            raise conversion.refusal(name, container, value, "pass a NumPy array or a device tensor")
        if is_unbound(container):
            raise LaunchError(f"`{name}` has the type `{container}`, whose width the launch cannot work out")
        kernels.check_stored(container.element, self.signature.written_types[_parameter_of(name)].span)
        rank = len(value.shape)
        if records.is_record(container.element):
            rank -= len(self.record_shape(name, container.element, value))
        elif value.dtype is not (wanted := types.scalar_of(container.element)):
            written = self.signature.written_types[_parameter_of(name)]
            causes = [
                f"{origin} makes `{generic}` {wanted}"
                for generic, origin in self.origins.items()
                if self.bindings[generic] is wanted and generic in written.span.text
            ]
            raise LaunchError(
                f"`{name}` holds {value.dtype}, but must hold {wanted}" + "".join(f": {cause}" for cause in causes[:1])
            )
        if isinstance(container, types.Buffer):
            return container
        if rank > limits.TENSOR_RANK:
            raise LaunchError(f"`{name}` has rank {rank}, and a tensor's limit is {limits.TENSOR_RANK}")
        return replace(container, rank=rank)


def _parameter_of(name: str) -> str:
    return name.split(".")[0].split("[")[0]


def _needs_wide(type_: Type, value: Any) -> bool:
    if isinstance(type_, Scalar | types.Special):
        return type_ is types.USIZE[32] and value > types.U32.highest
    if isinstance(type_, types.Enum):
        return _needs_wide(types.Tuple(type_.variants[value.variant].items), value.items)
    items = type_.parts * len(value) if isinstance(type_, types.Array | types.Line) else type_.parts
    return any(map(_needs_wide, items, value))
