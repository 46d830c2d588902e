"""Stands in for a caller: makes the generics and the parameter types of an item when no launch supplies them.

`Samples` walks a signature and asks a question for each thing that it leaves open. It answers from a list of picks,
and notes what else it could have answered, so that `search` can try the rest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from cubec.compiler import arithmetic, limits, records, types
from cubec.compiler.check import calls, declared, impls, kernels, views
from cubec.compiler.check.context import OPEN_LINE_SIZE, Checker, OpenValueError, Scope
from cubec.compiler.check.inference import Bindings, is_unbound
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.check.native import box_problem
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.host.defaults import HostDefault
from cubec.compiler.samples.picks import Kind, Picks
from cubec.compiler.samples.tiles import TileSamples
from cubec.compiler.specialisation import Alignment, BufferForm, Specialisation, leaves, members
from cubec.compiler.syntax import tree
from cubec.compiler.types import Choice, Known, Type

# The first that a bound admits is the usual sample: f32 for `Float`, and i32 for `Int`.
_SCALARS = tuple(dict.fromkeys((types.F32, types.I32, types.U32, *types.SCALARS.values())))
_TENSORS = [types.Tensor(item) for scalar in _SCALARS for item in (scalar, types.Line(scalar, OPEN_LINE_SIZE))]
_INTEGERS = (4, 1, 2, 8, 16, 32, 64, 128, 256, 3, 0)
_BOX_SIDES = (16, 32, 64, 128, 8)
# Its argument says which tensor fits, so there is no need to search the impls.
_VIRTUAL_TENSOR = "VirtualTensor"
_POINT = "std::tile::space::Point"
_BLOCK_WORDS = re.compile(r"\bblock\s*=|\bBlock\b|\b(?:iota|load|load_or)::<|\.(?:t|(?:row|column)_\w+)\(\)")
_MOST_LITERALS = 12
_DEEPEST_TYPE = 4


class NoSampleError(CompileError):
    """These picks make no arguments that the signature takes. It says nothing against the item."""


def mentions_blocks(program: Program) -> bool:
    return any(_BLOCK_WORDS.search(module.source.text) for module in program.user_modules)


class Samples:
    def __init__(self, checker: Checker, definition: Definition, picks: Picks) -> None:
        self.checker, self.definition, self.picks = checker, definition, picks
        self._has_blocks = mentions_blocks(checker.program)
        # A sample may be a block that no written type has made.
        checker.knows_blocks |= self._has_blocks
        self.bindings: Bindings = {}
        self.variants: list[int] = []
        self._variants_of: dict[str, list[int]] = {}
        # Comptime parameters that keep their defaults, which the compiler works out again when it knows the launch.
        self._defaulted: set[str] = set()

    def bind_generics(self, definition: Definition, bindings: Bindings, prefix: str = "") -> None:
        for generic in definition.item.generics:
            if generic.name in bindings:
                continue
            scope, name = declared.item_scope(self.checker, definition, bindings), prefix + generic.name
            if generic.const_type:
                type_ = declared.resolve(self.checker, scope, generic.const_type)
                type_ = self._completed(name, type_, generic.const_type.span)
                bindings[generic.name] = self.constant(name, type_, generic.span)
            else:
                given = self.type_argument(name, generic.bounds, scope, generic.span)
                is_memory = isinstance(given, types.Tensor) or views.is_handle(given)
                bindings[generic.name] = self._completed(name, given, generic.span) if is_memory else given
        try:
            impls.check_bounds(self.checker, definition, bindings, span := definition.item.span)
        except CompileError as error:
            raise (NoSampleError(error.message, span) if error.span is span else error) from None

    def parameter_types(self) -> dict[str, Type]:
        """Binds the function's generics and comptime parameters, and gives the types of the other parameters."""
        self.bind_generics(self.definition, self.bindings)
        parameters = kernels.function_of(self.definition).parameters
        for parameter in parameters:
            if parameter.comptime:
                self._bind_comptime(parameter)
        names = [each.name if each.name != "_" else f"_{at}" for at, each in enumerate(parameters)]
        found = {}
        for name, parameter in zip(names, parameters, strict=True):
            if not parameter.comptime:
                count = len(self.variants)
                found[name] = self._completed(name, self._declared(parameter), parameter.type.span)
                self._variants_of[name] = self.variants[count:]
        return found

    def specialisation(self, kernel: str) -> Specialisation:
        """For separate buffers, each contiguous along its last axis. The caller sets the line size and geometry."""
        parameters, variants = self.parameter_types(), iter(self.variants)
        found = [
            self.form(parameter, name, leaf)
            for parameter, type_ in parameters.items()
            for name, leaf in leaves(parameter, type_, variants)
            if isinstance(leaf, types.Reference)
        ]
        forms = tuple(form._replace(binding=number) for number, form in enumerate(found))
        bindings = tuple(each for each in self.bindings.items() if each[0] not in self._defaulted)
        self._check_host_defaults(dict(bindings), parameters)
        return Specialisation(kernel, bindings, tuple(parameters.values()), tuple(self.variants), forms)

    @property
    def is_block_kernel(self) -> bool:
        return bool((launch := kernels.launch_of(self.definition)) and launch.block)

    def form(self, parameter: str, name: str, buffer: types.Reference) -> BufferForm:
        """Of one buffer of a parameter. The caller numbers its binding."""
        is_dense = not _may_be_strided(buffer.target) or self.is_dense(name)
        form = BufferForm(0, not self.checker.target.has_pointers, is_dense)
        if placement := records.usual_placement(buffer.target):
            return form._replace(placement=placement)
        return self._for_blocks(form, name, buffer.target) if self.is_block_kernel else form

    def _for_blocks(self, form: BufferForm, name: str, container: Type) -> BufferForm:
        """As a launch would find it, so that a prebuilt variant is the one that it looks for."""
        rank = container.rank if isinstance(container, types.Tensor) else 1
        if not rank:
            return form
        if rank > 1 and _may_be_strided(container) and self.is_transposed(name):
            form = form._replace(dense=False, transposed=True)
        best = Alignment.ENDS if form.dense or form.transposed else Alignment.START
        return form._replace(alignment=min(self.alignment(name), best).value)

    def _check_host_defaults(self, bindings: Bindings, parameters: dict[str, Type]) -> None:
        """There are no arguments to run them on, but their mistakes show."""
        for parameter in kernels.function_of(self.definition).parameters:
            if read := {
                each.name: parameters[each.name] for each in kernels.arguments_read(self.definition, parameter)
            }:
                variants = tuple(variant for name in read for variant in self._variants_of[name])
                program, target = self.checker.program, self.checker.target
                HostDefault(program, self.definition, parameter, bindings, read, variants, target, line_size=1)

    def _declared(self, parameter: tree.Parameter) -> Type:
        scope = declared.item_scope(self.checker, self.definition, self.bindings)
        try:
            return declared.stored_type(self.checker, scope, parameter.type)
        except CompileError as error:
            written, found = parameter.type.span, error.span
            if found.source is not written.source or not written.start <= found.start < written.end:
                error.notes.append((f"needed by `{parameter.name}`", written))
            raise

    def _bind_comptime(self, parameter: tree.Parameter) -> None:
        name, span = parameter.name, parameter.type.span
        type_ = self._completed(name, self._declared(parameter), span)
        if self.definition.is_kernel and kernels.arguments_read(self.definition, parameter):
            self.bindings[name] = self.host_default(parameter, type_)
            return
        if parameter.default is None or not self.keeps_default(name, type_):
            self.bindings[name] = self.constant(name, type_, span)
            return
        self._defaulted.add(name)
        with suppress(OpenValueError):
            scope = declared.item_scope(self.checker, self.definition, self.bindings)
            self.bindings[name] = calls.default_value(self.checker, scope, parameter)

    def _completed(self, name: str, type_: Type, span: Span, mutable: bool = True) -> Type:
        """With what a declared type leaves to the value. Parts are named as `leaves` names them."""
        match type_:
            case types.Opaque():
                return self._completed(name, self.opaque(name, type_, span), span, mutable)
            case types.Reference():
                return replace(type_, target=self._completed(name, type_.target, span, type_.mutable))
            case types.Buffer() | types.Array() if isinstance(type_.element, types.Opaque):
                return replace(type_, element=self._completed(name, type_.element, span))
            case types.Block() if is_unbound(type_):
                element = type_.element if isinstance(type_.element, types.Scalar) else types.F32
                sides = (16 if isinstance(side, types.OpenSize) else side for side in type_.shape)
                return types.Block(element, *sides)
            case _ if is_unbound(type_):
                raise NoSampleError(f"`{type_}` is not a complete type", span, "spell out its generic arguments")
            case types.Tensor():
                return replace(type_, rank=self.rank(name)) if type_.rank is None else type_
            case types.Struct() if views.is_handle(type_):
                return type_ if type_.holds_reference else self._handle(name, type_, span, mutable)
            case types.Struct() if types.is_std(type_, "Tile") or type_.declaration.qualified_name == _POINT:
                return self.of_a_plan(name, type_, span, mutable)
            case types.Struct() | types.Tuple():
                items = tuple([self._completed(f"{name}_{at}", item, span) for at, item in members(type_)])
                return replace(type_, items=items)
            case types.Enum() if type_.holds_reference:
                self.variants.append(chosen := self.variant(name, type_))
                absent = views.with_stand_ins(self.checker, type_, span)
                assert isinstance(absent, types.Enum)
                variants = list(absent.variants)
                # A plain function may be called with any variant, so there all of them are completed.
                for at in [chosen] if self.definition.is_kernel else range(len(variants)):
                    items = tuple([self._completed(name, item, span) for item in type_.variants[at].items])
                    variants[at] = variants[at]._replace(items=items)
                return replace(type_, variants=tuple(variants))
        return type_

    def _handle(self, name: str, type_: types.Struct, span: Span, mutable: bool, layout: Type | None = None) -> Type:
        """A view or a tensor map, with a tensor behind it."""
        item, *others = (each for each in type_.arguments if isinstance(each, Type))
        if not types.scalar_or_none(item):
            raise NoSampleError(f"`{type_}` must hold scalars or lines", span)
        if types.is_std(type_, "TensorMap"):
            return self._tensor_map(name, item, span, mutable)
        if types.is_std(type_, "TypedView"):
            (inner,) = (each for each in type_.items if isinstance(each, types.Struct))
            return replace(type_, items=(self._handle(name, inner, span, mutable, others[0]),))
        if not (rank := views.rank_of(coordinates := others[0])):
            raise NoSampleError(f"the coordinates of `{type_}` must be an integer or a tuple of them", span)
        if (layout := layout or self.layout(name)) is None:
            return replace(type_, items=(types.Reference(types.Tensor(item, rank), mutable),))
        taken, given = views.layout_coordinates(self.checker, layout, span)
        if not views.chains(coordinates, taken, views.is_library(layout)):
            message = f"the coordinates of `{name}` are `{coordinates}`, and `{layout}` takes `{taken}`"
            raise NoSampleError(message, span)
        memory = types.Reference(types.Tensor(item, views.rank_of(given)), mutable)
        layout = self._completed(f"{name}_layout", layout, span)
        return replace(type_, items=(views.layered_type(self.checker, memory, layout, span),))

    def _tensor_map(self, name: str, item: Type, span: Span, mutable: bool) -> Type:
        box, swizzle = self.box(name, element := types.scalar_of(item))
        if problem := box_problem(box, swizzle, len(box), element.size):
            raise NoSampleError(problem, span)
        # The caller is taken to pass a tensor that TMA can describe, so only the box can rule it out.
        tensor, suits_tma = types.Reference(types.Tensor(item, len(box)), mutable), box[-1] * element.size % 16 == 0
        return views.tensor_map_type(self.checker, tensor, box, swizzle, suits_tma)

    def bind_owner(self) -> None:
        """Binds `Self` and the generics of the impl or the trait that holds the item."""
        owner, span = self.definition.owner, self.definition.item.span
        if owner is None:
            return
        if isinstance(owner.item, tree.Impl):
            return self.bind_generics(owner, self.bindings)
        candidates = [impl for impl, trait in self._impls() if trait is owner]
        inheriting = [impl for impl in candidates if self.definition.name not in impl.members] or candidates
        self.bindings["Self"], scope, written = self._implementor("Self", inheriting, owner.name, span)
        last = written.segments[-1]
        self.bindings |= declared.explicit_arguments(self.checker, scope, owner, last.arguments, {}, last.span)
        self.bind_generics(owner, self.bindings)

    # The questions. `cubec build` answers them from its settings instead.

    def rank(self, name: str) -> int:
        return self.picks.rank(name)

    def is_dense(self, name: str) -> bool:
        return True

    def is_transposed(self, name: str) -> bool:
        return False

    def alignment(self, name: str) -> Alignment:
        return Alignment.ENDS

    def layout(self, name: str) -> Type | None:
        """The layout between a view and its tensor, if there is one."""
        return None

    def type_argument(self, name: str, bounds: Sequence[tree.Path], scope: Scope, span: Span) -> Type:
        traits = [impls.resolve_trait(self.checker, scope, bound) for bound in bounds]
        if own := next((trait for trait in traits if isinstance(trait, Definition)), None):
            fitting = (t for t in _TENSORS if all(impls.satisfies(self.checker, scope, t, b, {}) for b in bounds))
            if own.name == _VIRTUAL_TENSOR and (tensor := next(fitting, None)):
                return tensor
            return self._implementor(name, [impl for impl, trait in self._impls() if trait is own], own.name, span)[0]
        return self._builtin(name, [str(trait) for trait in traits], span)

    def opaque(self, name: str, type_: types.Opaque, span: Span) -> Type:
        bound = type_.bound.partition("<")[0].rpartition("::")[2].strip()
        if bound == _VIRTUAL_TENSOR and (tensor := next(filter(type_.admits, _TENSORS), None)):
            return tensor
        candidates = [impl for impl, trait in self._impls() if trait.name == bound]
        if bound in impls.BUILTIN_TRAITS and not candidates:
            return self._builtin(name, [bound], span)
        sample = self._implementor(name, candidates, bound, span)[0]
        if not type_.admits(sample):
            raise NoSampleError(f"`{sample}` is not `{type_}`", span)
        return sample

    @cached_property
    def _tiles(self) -> TileSamples:
        return TileSamples(self.checker, self.definition.body_text, self.picks)

    def of_a_plan(self, name: str, type_: types.Struct, span: Span, mutable: bool) -> Type:
        """A tile or a point."""
        if not type_.arguments:
            return self._tiles.point(type_)
        if not isinstance(element := type_.arguments[0], types.Scalar) or element is self.checker.usize:
            raise NoSampleError(f"`{type_}` must hold a type that a buffer can", span)
        return self._tiles.tile(name, element, mutable)

    def box(self, name: str, element: types.Scalar) -> tuple[tuple[int, ...], int]:
        """A tensor map's box, and its swizzle in bytes."""
        rank, side = self.rank(name), self.picks.pick(f"{name}.box side", "number", _BOX_SIDES)
        return (side,) * rank, self.picks.pick(f"{name}.swizzle", "listed", (0, side * element.size))

    def variant(self, name: str, enum: types.Enum) -> int:
        """Of a comptime enum, or of one that holds a reference, whose variant is compiled in."""
        return self.picks.pick(name, "case", range(len(enum.variants)), lambda at: enum.variants[at].name)

    def keeps_default(self, name: str, type_: Type) -> bool:
        selects_code = any(part is types.BOOL or isinstance(part, types.Enum) for part in type_.walk())
        return not selects_code or self.picks.pick(f"{name} by default", "case", (True, False), lambda _: "")

    def host_default(self, parameter: tree.Parameter, type_: Type) -> Known:
        """In place of a default that reads the arguments."""
        return self.constant(parameter.name, type_, parameter.type.span)

    def constant(self, name: str, type_: Type, span: Span) -> Known:
        return Known(type_, self._value(name, type_))

    def _value(self, name: str, type_: Type) -> Any:
        pick = partial(self.picks.pick, name, show=partial(types.show_value, type_))
        match type_:
            case types.BOOL:
                return pick("case", (False, True))
            case types.Scalar() if type_.is_float:
                return pick("number", [arithmetic.round_to(type_, each) for each in (1.0, 0.5, 2.0, 0.0, -1.0)])
            case types.Scalar():
                numbers = (*_INTEGERS, *map(int, self._literals(r"(?<![\w.])[0-9]{1,18}(?![\d])")), -1)
                lowest, highest = type_.lowest, type_.highest
                if type_ is self.checker.usize and self._has_blocks:
                    # A block's own limits would be blamed on the item, and hide its real mistake.
                    lowest, highest = 1, math.isqrt(limits.BLOCK_VALUES)
                return pick("number", [n for n in dict.fromkeys(numbers) if lowest <= n <= highest])
            case types.TEXT:
                return pick("number", [*self._literals(r'"([^"\\\n]*)"'), "sample"])
            case types.Line() | types.Array():
                return (self._value(f"{name}[..]", type_.element),) * type_.length
            case types.Enum():
                variant = type_.variants[at := self.variant(name, type_)]
                items = [self._value(f"{name}.{variant.name}.{part}", item) for part, item in members(variant)]
                return Choice(at, tuple(items))
        return tuple([self._value(f"{name}.{part}", item) for part, item in members(type_)])

    def _literals(self, pattern: str) -> list[str]:
        """Those in the function's body, since a value that it demands is likely to be among them."""
        return list(dict.fromkeys(re.findall(pattern, self.definition.body_text)))[:_MOST_LITERALS]

    def _builtin(self, name: str, traits: list[str], span: Span) -> Type:
        options: list[Type] = [*_SCALARS, self.checker.usize]
        is_unbounded = set(traits) <= {"Copy", "Clone"}
        if is_unbounded:
            options += [types.Line(types.F32, 4), types.Tuple((self.checker.usize,) * 2), *self._plain_types()]
            # Square, so that any product fits.
            options += [types.Block(types.F32, 16, 16)] * self._has_blocks
        elif "Tuple" in traits:
            options = [types.Tuple((self.checker.usize,) * rank) for rank in (2, 3, 4, 1)]
        options = [each for each in options if all(impls.BUILTIN_TRAITS[trait](each) for trait in traits)]
        if not options:
            raise NoSampleError(f"no type is `{' + '.join(traits)}`", span)
        return self.picks.pick(name, "unbounded" if is_unbounded else "listed", options)

    def _plain_types(self) -> Iterator[Type]:
        for definition in self.definition.module.definitions.values():
            if isinstance(definition.item, tree.Struct | tree.Enum) and not definition.item.generics:
                with suppress(CompileError):
                    yield declared.instantiate(self.checker, definition, {}, definition.item.span)

    def _impls(self) -> Iterator[tuple[Definition, Definition]]:
        """Each impl of a trait, with the trait. Those without generics come first, so that a sample can end."""
        every = sorted(self.checker.program.impls, key=lambda each: (bool(each.item.generics), each.module.is_library))
        for impl in every:
            written = _impl_of(impl).trait
            trait = written and impls.resolve_trait(self.checker, Scope(impl.module), written)
            if isinstance(trait, Definition):
                yield impl, trait

    def _implementor(
        self, name: str, candidates: list[Definition], trait: str, span: Span
    ) -> tuple[Type, Scope, tree.Path]:
        """The type of one of these impls, the scope inside that impl, and its trait as written."""
        if not candidates or name.count("::") >= _DEEPEST_TYPE:
            raise NoSampleError(f"it needs a type that implements `{trait}`, and there is none to try", span)
        # Code need not suit every impl of the library's traits: two layouts seldom have the same coordinates.
        is_library = any(each.module.is_library for impl, each in self._impls() if impl is candidates[0])
        kind: Kind = "unbounded" if is_library else "impl"
        impl = self.picks.pick(name, kind, candidates, lambda each: _impl_of(each).subject.span.text)
        bindings: Bindings = {}
        self.bind_generics(impl, bindings, f"{name}::")
        scope, item = declared.item_scope(self.checker, impl, bindings), _impl_of(impl)
        assert item.trait
        return declared.resolve(self.checker, scope, item.subject), scope, item.trait


def _may_be_strided(container: Type) -> bool:
    return isinstance(container, types.Tensor) and not isinstance(container.element, types.Line)


def _impl_of(definition: Definition) -> tree.Impl:
    assert isinstance(definition.item, tree.Impl)
    return definition.item
