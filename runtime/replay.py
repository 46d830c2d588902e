"""The fast path of a launch on CUDA or HIP.

The launcher's decisions depend only on each array's dtype, shape, strides and alignment, on which arrays overlap, and
on the scalars that the host looks at. So they are recorded under those, and a later call that agrees in all of them
needs only its addresses and its other scalars packed. The code for that is generated, since loops over arguments
would cost more than the launch itself. Whatever it is unsure of goes to the launcher.
"""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from cubec.compiler import abi, arithmetic, types
from cubec.compiler.ir import nodes as ir
from cubec.runtime import arguments, regions
from cubec.runtime.aliasing import byte_range
from cubec.runtime.devices.base import Device, passed
from cubec.runtime.devices.streamed import StreamedDevice
from cubec.runtime.launcher import Planned
from cubec.runtime.layout import WIDEST_ALIGNMENT
from cubec.runtime.options import Options
from cubec.runtime.signature import exact_key
from cubec.runtime.tensor import Tensor
from cubec.runtime.values import Record

# Launches the call and returns True, or does nothing and returns False.
Attempt = Callable[[tuple[Any, ...], Mapping[str, Any]], bool]

_MOST_FORMS = 16
_MOST_RECORDS = 1024
_MOST_ALIAS_PATTERNS = 8


def _decline(*_: Any) -> bool:
    return False


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> Callable[..., Any]:
    """The source is made only of this module's own text and of numbers."""
    errors = struct.error, OverflowError, RuntimeError
    namespace: dict[str, Any] = {"errors": errors, "static_key": _static_key, "opened": opened}
    exec(source, namespace)
    make: Callable[..., Any] = namespace["make"]
    return make


def _function(header: str, lines: list[str], constants: list[Any]) -> Callable[..., bool]:
    """A closure over `c0`, `c1` and so on, so that one compiled body serves every shape."""
    names = ", ".join(f"c{at}" for at in range(len(constants)))
    body = "\n".join(f"        {line}" for line in lines)
    function: Callable[..., bool] = _compiled(f"def make({names}):\n    def run({header}):\n{body}\n    return run")(
        *constants
    )
    return function


def _holds_array(value: Any) -> bool:
    if isinstance(value, Record | tuple | list):
        return any(map(_holds_array, value._items if isinstance(value, Record) else value))
    return hasattr(value, "__dlpack__") and not isinstance(value, type)


def _static_key(value: Any) -> Hashable:
    return object() if _holds_array(value) else exact_key(tuple(value) if isinstance(value, list) else value)


def _split(value: Any, arrays: list[Any]) -> Hashable:
    """A key for all of a struct or a view but its arrays, which are added to `arrays` in the order of their leaves."""
    if isinstance(value, Record):
        return value._definition, value._variant, value._constants, _split(value._items, arrays)
    if isinstance(value, tuple | list):
        return tuple([_split(item, arrays) for item in value])
    if _holds_array(value):
        arrays.append(value)
        return None
    key: Hashable = exact_key(value)
    return key


class _Key:
    """Hashes a large key once."""

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash = key, hash(key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.key == other.key


def opened(record: Record) -> tuple[Hashable, list[Any]]:
    """A key for all of it but its arrays, and those."""
    if "_opened" not in vars(record):
        arrays: list[Any] = []
        vars(record)["_opened"] = _Key(_split(record, arrays)), arrays
    parts: tuple[Hashable, list[Any]] = record._opened
    return parts


def _bits_encoder(scalar: types.Scalar) -> Callable[[float], int]:
    @functools.lru_cache(maxsize=64)
    def encode(value: float) -> int:
        return arithmetic.to_bits(scalar, arguments.number("", scalar, value))

    def checked(value: float) -> int:
        if abs(value) > scalar.largest_finite:
            raise OverflowError
        # The cache would take -0.0 for 0.0.
        return encode(value) if value else arithmetic.to_bits(scalar, float(value))

    return checked


_ENCODERS = {scalar: _bits_encoder(scalar) for scalar in (types.F16, types.BF16, types.E4M3, types.E5M2)}


class _Constants(list[Any]):
    def name(self, value: Any) -> str:
        self.append(value)
        return f"c{len(self) - 1}"


class Replays:
    """The recorded launches of one kernel with one set of options."""

    def __init__(self, parameter_names: list[str], options: Options) -> None:
        self.parameter_names, self.options = parameter_names, options
        self.attempt: Attempt = _decline
        self._forms: dict[Hashable, tuple[dict[Hashable, Any], Callable[..., Hashable]]] = {}

    def record(
        self, positional: tuple[Any, ...], named: Mapping[str, Any], device: Device, planned: Planned
    ) -> Callable[..., bool] | None:
        """The result repeats the launch, given each array and its address. It trusts that nothing else has changed."""
        if (
            not isinstance(device, StreamedDevice)
            or not planned.geometry.units
            or planned.variant.generated.description.sites
        ):
            return None
        if not (self.options.cubes is None or isinstance(self.options.cubes, tuple)):
            return None
        values, names = [*positional, *named.values()], [*self.parameter_names[: len(positional)], *named]
        free, slots = _free_scalars(planned), {name: [at] for at, name in enumerate(names)}
        # The arrays inside structs and views count as further arguments.
        counts = tuple(len(opened(value)[1]) if isinstance(value, Record) else 0 for value in values)
        for at, name in enumerate(names):
            if counts[at]:
                slots[name] = list(range(len(values), len(values) + counts[at]))
                values += opened(values[at])[1]
        fields = [*map(free.get, names), *[None] * sum(counts)]
        kinds = tuple(map(_kind, values, fields))
        arrays = [at for name in planned.match.names for at in slots[name] if kinds[at] in ("torch", "tensor")]
        if None in kinds or not 0 < len(planned.layout.buffers) == len(arrays) == sum(
            map(kinds.count, ("torch", "tensor"))
        ):
            return None
        form = len(positional), tuple(named), counts, kinds, tuple(map(type, values))
        if form not in self._forms:
            if len(self._forms) >= _MOST_FORMS:
                self._forms, self.attempt = {}, _decline
            self._forms[form] = self._add_form(*form)
        records, key_of = self._forms[form]
        if len(records) >= _MOST_RECORDS:
            records.clear()
        key = key_of(*values)
        earlier = records.get(key, _decline)
        depth = getattr(earlier, "depth", 0) + 1
        scalars = {field.source: at for at, field in enumerate(fields) if field and kinds[at] == "scalar"}
        if depth <= _MOST_ALIAS_PATTERNS and (run := self._replayer(arrays, kinds, scalars, device, planned, earlier)):
            run.depth = depth  # type: ignore[attr-defined]
            records[key] = run
            return run
        return None

    def _add_form(
        self,
        count: int,
        keywords: tuple[str, ...],
        array_counts: tuple[int, ...],
        kinds: tuple[str | None, ...],
        classes: tuple[type, ...],
    ) -> tuple[dict[Hashable, Any], Callable[..., Hashable]]:
        """Adds the code that recognises calls of one spelling, and finds their record."""
        records: dict[Hashable, Any] = {}
        constants, mask = _Constants(), WIDEST_ALIGNMENT - 1
        following, find = constants.name(self.attempt), constants.name(records.get)
        variables = [f"a{at}" for at in range(len(kinds))]
        addresses, key = [], []
        for a, kind, class_ in zip(variables, kinds, classes, strict=True):
            if kind == "torch":
                addresses.append(f"p{a} = {a}.data_ptr()")
                key.append(f"{a}.dtype, {a}.shape, {a}.stride(), {a}.get_device(), {a}.is_neg(), p{a} & {mask}")
            elif kind == "tensor":
                addresses.append(f"p{a} = {a}.region.address")
                key.append(f"{a}.geometry, p{a} & {mask}")
            elif kind == "record":
                key.append(f"opened({a})[0]")
            elif kind == "static":
                key.append(a if class_ in (int, bool, str, type(None)) else f"static_key({a})")
        lines = [
            f"if len(positional) != {count} or len(named) != {len(keywords)}: return {following}(positional, named)"
        ]
        lines += [f"{', '.join(variables[:count])}, = positional"] * bool(count)
        lines += [
            f"{a} = named.get({constants.name(word)}, errors)"
            for a, word in zip(variables[count:], keywords, strict=False)
        ]
        decline, given = f"return {following}(positional, named)", len(array_counts)
        differs = [f"type({a}) is not {constants.name(each)}" for a, each in zip(variables, classes, strict=True)]
        lines.append(f"if {' or '.join(differs[:given])}: {decline}")
        inner = iter(variables[given:])
        for a, arrays in zip(variables, array_counts, strict=False):
            if arrays:
                lines += [f"arrays = opened({a})[1]", f"if len(arrays) != {arrays}: {decline}"]
                lines.append(f"{', '.join(next(inner) for _ in range(arrays))}, = arrays")
        lines += [f"if {' or '.join(differs[given:])}: {decline}"] * any(array_counts)
        lines += ["try:", *(f"    {line}" for line in addresses)]
        lines += [f"    record = {find}(({', '.join(key)},))"]
        lines += [f"    if record is not None and record({_passed_on(kinds)}): return True", "except errors: pass"]
        self.attempt = _function("positional, named", [*lines, decline], constants)
        return records, _function(", ".join(variables), [*addresses, f"return ({', '.join(key)},)"], [])

    def _replayer(
        self,
        arrays: list[int],
        kinds: tuple[str | None, ...],
        free: dict[int, int],
        device: StreamedDevice,
        planned: Planned,
        earlier: Callable[..., bool],
    ) -> Callable[..., bool] | None:
        """`arrays` has the argument for each buffer, and `free` that for each input that is passed as it comes."""
        constants, header = _Constants(), _passed_on(kinds)
        buffers, description = planned.layout.buffers, planned.variant.generated.description
        variables = [f"a{at}" for at in arrays]
        conditions = _aliasing_conditions(planned, variables, constants)
        if conditions is None:
            return None
        lines = [f"if not ({' and '.join(conditions)}): return {constants.name(earlier)}({header})"] * bool(conditions)
        if self.options.stream is not None:
            lines.append(f"stream = {constants.name(self.options.stream)}")
        elif "torch" in kinds:
            current = sys.modules["torch"]._C._cuda_getCurrentRawStream
            lines.append(f"stream = {constants.name(current)}({constants.name(device.index)})")
        else:
            lines.append(f"stream = {constants.name(device.current_stream)}()")
        for at, kind in enumerate(kinds):
            if kind == "tensor":
                lines.append(f"if a{at}.block.stream != stream: {constants.name(device.order)}(a{at}.block, stream)")
        pointers = {form.binding: f"p{a}" for form, a in zip(planned.layout.forms, variables, strict=True)}
        scalars = {source: f"a{at}" for source, at in free.items()}
        inputs = planned.layout.inputs + planned.geometry.inputs
        block = [
            f"{constants.name(device.describer(buffers[each.buffer], each))}(p{variables[each.buffer]})"
            for each in description.descriptors
        ]
        for parameter in description.parameters:
            if isinstance(parameter, abi.Binding):
                block.append(pointers[parameter.number])
            elif parameter.source not in scalars:
                block.append(constants.name(passed(parameter.type, inputs[parameter.source])))
            else:
                encoder, scalar = _ENCODERS.get(parameter.type), scalars[parameter.source]
                block.append(f"{constants.name(encoder)}({scalar})" if encoder else scalar)
        loaded, grid = planned.variant.loaded[device], planned.geometry.grid
        lines += device.launch_source(loaded, description, grid, ", ".join(block), constants.name)
        written = [
            a
            for a, buffer in zip(variables, buffers, strict=True)
            if buffer.type.mutable and kinds[int(a[1:])] == "torch"
        ]
        if written:
            lines.append(f"{constants.name(sys.modules['torch']._C._increment_version)}(({', '.join(written)},))")
        return _function(header, [*lines, "return True"], constants)


def _passed_on(kinds: tuple[str | None, ...]) -> str:
    forms = {"torch": "a{0}, pa{0}", "tensor": "a{0}, pa{0}", "scalar": "a{0}"}
    return ", ".join(forms[kind].format(at) for at, kind in enumerate(kinds) if kind in forms)


def _kind(value: Any, field: abi.Field | None) -> str | None:
    if isinstance(value, Record):
        return "record"
    if type(value) is Tensor:
        return "tensor"
    if regions.is_torch(value):
        torch = sys.modules["torch"]
        return "torch" if value.is_cuda and type(value) in (torch.Tensor, torch.nn.Parameter) else None
    if _holds_array(value):
        return None
    # Packing checks the range of these. An integer that is wider than a double could be rounded twice.
    is_packable = field and (
        type(value) is float if field.type.is_float else type(value) is int and field.type.bits >= 32
    )
    return "scalar" if is_packable else "static"


def _free_scalars(planned: Planned) -> dict[str, abi.Field]:
    """The scalar parameters whose values the host never looks at, by name."""
    variant = planned.variant
    seen = {
        each.source
        for statement in ir.walk(variant.plan.program)
        for each in statement.inputs
        if isinstance(each, ir.Input)
    }
    fields = {field.source: field for field in variant.generated.description.fields}
    is_wide = variant.specialisation.index_bits == 64
    sources = {
        name: planned.layout.sources[start]
        for name, type_, start in zip(planned.match.names, planned.match.parameters, planned.starts, strict=True)
        if isinstance(type_, types.Scalar) and not (type_.name == "usize" and is_wide)
    }
    return {name: fields[source] for name, source in sources.items() if source not in seen}


def _aliasing_conditions(planned: Planned, variables: list[str], constants: _Constants) -> list[str] | None:
    """What must hold of the addresses for the arrays to meet as they do now. None if that is not simple."""
    buffers, twins, conditions = planned.layout.buffers, planned.layout.twins, []
    if any(form.reversed for form in planned.layout.forms):
        return None
    ranges = [byte_range(buffer.region) for buffer in buffers]
    for second in range(len(buffers)):
        for first in range(second):
            one, other = f"p{variables[first]}", f"p{variables[second]}"
            (low, high), (other_low, other_high) = ranges[first], ranges[second]
            if twins[first] == twins[second]:
                conditions.append(f"{one} == {other}")
            elif buffers[first].type.mutable or buffers[second].type.mutable:
                before, after = other_low - other_high, high - low
                if before < other_low - low < after:
                    return None
                conditions.append(f"not {constants.name(before)} < {other} - {one} < {constants.name(after)}")
    return conditions
