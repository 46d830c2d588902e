"""Turns a kernel's parameters into IR inputs and buffers, in the order that `abi` describes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import gcd, prod

from cubec.compiler import records, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower import stored
from cubec.compiler.lower.places import Cell, Group, Place, Places, Pointer, Run, Strided, Tagged, named_members
from cubec.compiler.specialisation import NARROW_EXTENT, WIDE_EXTENT, Alignment, Specialisation


class Inputs:
    def __init__(self, places: Places, wanted: Specialisation, equal: Mapping[int, ir.Value]) -> None:
        """`equal` maps inputs to constants or earlier inputs that every launch finds them equal to."""
        self.places = places
        self.build = places.build
        self.equal = equal
        self.variants = iter(wanted.variants)
        self.forms = enumerate(wanted.buffers)
        self.largest = NARROW_EXTENT if places.index_type is types.U32 else WIDE_EXTENT
        self.values: list[ir.Value] = []
        self.bindings: dict[int, ir.Memory] = {}
        # The inputs and the buffers, in the order that a signature lists them.
        self.declared: list[ir.Input | ir.Memory] = []
        # For each array argument, its memory and the extents that may be compiled in.
        self.shapes: list[tuple[ir.Memory, tuple[ir.Value, ...]]] = []

    def scalar(self, name: str, type_: types.Type, bounds: tuple[int, int] | None = None) -> ir.Value:
        value: ir.Value
        match self.equal.get(len(self.values)):
            case ir.Constant(value=number):
                value = self.build.constant(type_, number)
            case ir.Input(source=source) if self.values[source].type is type_:
                value = self.values[source]
            case _:
                value = given = ir.Input(type_, len(self.values))
                value.name, value.bounds = name, bounds
                self.declared.append(given)
        self.values.append(value)
        return value

    def extent(self, name: str, highest: int | None = None, lowest: int = 0) -> ir.Value:
        return self.scalar(name, self.places.index_type, (lowest, self.largest if highest is None else highest))

    def fixed(self, number: int) -> ir.Value:
        """An input that this specialisation knows."""
        self.values.append(self.places.size(number))
        return self.values[-1]

    def parameter(self, name: str, type_: types.Type) -> Place:
        def parts(whole: types.Type | types.Variant, stem: str = name) -> Iterator[Place]:
            return (self.parameter(own, item) for item, own in named_members(stem, whole))

        match type_:
            case types.Reference(types.Buffer() | types.Tensor()):
                return Pointer(self._buffer(name, type_))
            case types.Reference():
                return Pointer(self.places.writable(self.parameter(name, type_.target), type_.target, name))
            case types.Struct() | types.Tuple():
                return Group(tuple(parts(type_)))
            case types.Line():
                element = self.places.ir_type(type_.element)
                return self.build.line([self.scalar(f"{name}_{at}", element) for at in range(type_.lanes)])
            case types.Array():
                return self.places.array(type_, name, parts(type_))
            case types.Enum() if type_.holds_reference:
                variant = next(self.variants)
                items = [self.parameter(name, item) for item in type_.variants[variant].items]
                return self.places.variant(type_, variant, Group(tuple(items)))
            case types.Enum():
                tag = self.scalar(f"{name}_tag", types.U32, (0, len(type_.variants) - 1))
                return Tagged(tag, tuple([Group(tuple(parts(each, f"{name}_{each.name}"))) for each in type_.variants]))
        value = self.scalar(name, self.places.ir_type(type_))
        value.stated = True
        return value

    def _buffer(self, name: str, reference: types.Reference) -> Place:
        container, (number, form) = reference.target, next(self.forms)
        element = container.parts[0]
        placement = form.placement or records.usual_placement(container)
        # What its offset counts.
        unit = stored.widest_piece(element, placement) if placement else self.places.ir_type(element)
        if form.binding not in self.bindings:
            memory = ir.Memory(name, "buffer", unit, writable=False, binding=form.binding)
            self.declared.append(self.bindings.setdefault(form.binding, memory))
        memory = self.bindings[form.binding]
        memory.writable |= reference.mutable
        memory.atomic |= any(isinstance(part, types.Atomic) for part in element.walk())
        offset = self.extent(f"{name}_offset") if form.has_offset else self.fixed(0)
        start, pitch = Cell(unit, memory, offset), placement.size if placement else None
        first = stored.first_record(self.places, element, placement, start) if placement else start
        in_lines, most = isinstance(element, types.Line), self.largest // types.lanes_of(element)
        memory.aligned |= form.alignment >= Alignment.START
        grain = max(16 // types.size_of(unit), 1)
        if form.alignment >= Alignment.START:
            _note_multiple(offset, grain)
        if not isinstance(container, types.Tensor):
            length = self.extent(f"{name}_{'lines' if in_lines else 'len'}", most)
            if form.alignment >= Alignment.ENDS:
                _note_multiple(length, grain)
            self.shapes.append((memory, ()))
            return Run(first, length, pitch=pitch)
        storage, axes = self.extent(f"{name}_storage", most), range(container.rank or 0)
        inner = len(axes) - 2 if form.transposed else len(axes) - 1 if form.dense else None
        last = dict(zip(axes[::-1], form.last_extents[::-1], strict=False))
        steps = {axis - 1: prod(last[each] for each in axes[axis:]) for axis in last} | {inner: 1}

        def extent(axis: int) -> ir.Value:
            if in_lines and axis == axes[-1]:
                return self.extent(f"{name}_lines", most)
            most_steps = self.largest // steps.get(axis, 1)
            return self.fixed(last[axis]) if axis in last else self.extent(f"{name}_shape{axis}", most_steps)

        shape, widest = list(map(extent, axes)), self.places.index_type.highest if form.reversed else most
        strides = [self.fixed(steps[at]) if at in steps else self.extent(f"{name}_stride{at}", widest) for at in axes]
        self.shapes.append((memory, () if in_lines else tuple(shape)))
        for each in strides if form.aligned_strides else ():
            _note_multiple(each, 16 // gcd(16, pitch or types.size_of(element)))
        if inner is not None and form.alignment >= Alignment.ENDS:
            _note_multiple(shape[inner], grain)
        if inner is not None and form.row_bytes:
            for each in shape[inner], *strides:
                _note_multiple(each, form.row_bytes // types.size_of(element))
        return Strided(first, storage, tuple(shape), tuple(strides), name, form, number, pitch)


def _note_multiple(value: ir.Value, multiple: int) -> None:
    if isinstance(value, ir.Input):
        value.multiple = max(value.multiple, multiple)
