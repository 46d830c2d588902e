"""How values of every type are held during lowering: as trees whose leaves are IR values, variables or memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal, TypeVar

from cubec.compiler import limits, types
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import BlockOperation
from cubec.compiler.ir.builder import Builder
from cubec.compiler.node import FrozenNode
from cubec.compiler.specialisation import BufferForm, members
from cubec.compiler.types import Type


class Cell(FrozenNode):
    """A scalar, an atomic or a line in memory."""

    type: Type
    memory: ir.Memory
    index: ir.Value
    guard: ir.Value = ir.TRUE


class Pieces(FrozenNode):
    """A scalar of a packed record, at an address that only allows narrower accesses."""

    type: types.Scalar
    first: Cell


class Lane(FrozenNode):
    line: Place
    index: ir.Value
    guard: ir.Value


class Group(FrozenNode):
    """A tuple or a struct."""

    items: tuple[Place, ...]


class Tagged(FrozenNode):
    """An enum. Each variant has room of its own, unless the variant is fixed: then the others are None."""

    tag: Place
    variants: tuple[Group | None, ...]
    fixed: bool = False

    @property
    def items(self) -> tuple[Place, ...]:
        return self.tag, *filter(None, self.variants)


class Run(FrozenNode):
    """An array or a buffer. An array of structs is one memory for each leaf. `count` is an array's length."""

    first: Place
    length: ir.Value
    count: int | None = None
    # Where its items are records in a buffer, which is one memory: the bytes from each to the next.
    pitch: int | None = None


class Strided(FrozenNode):
    first: Place
    storage_length: ir.Value
    shape: tuple[ir.Value, ...]
    strides: tuple[ir.Value, ...]
    name: str
    form: BufferForm
    # Its place among the launch's array arguments.
    number: int
    pitch: int | None = None


class Pointer(FrozenNode):
    target: Place


Place = ir.Value | ir.Variable | Cell | Pieces | Lane | Group | Tagged | Run | Strided | Pointer
NOTHING = Group(())
_Name = TypeVar("_Name", str, str | None)


def _map_parts(place: Group | Tagged, change: Callable[[Place], Place]) -> Place:
    if isinstance(place, Group):
        return Group(tuple([change(item) for item in place.items]))
    variants: list[Any] = [variant and change(variant) for variant in place.variants]
    return Tagged(place.tag if place.fixed else change(place.tag), tuple(variants), place.fixed)


def named_members(name: _Name, type_: Type | types.Variant) -> list[tuple[Type, _Name]]:
    """The type of each item, and its name as a part of `name`."""
    wrapped = type_.declaration.wrapped if isinstance(type_, types.Struct) else None
    return [(item, name if not name or part == wrapped else f"{name}_{part}") for part, item in members(type_)]


class Places:
    def __init__(self, build: Builder, index_type: types.Scalar, span: Span) -> None:
        self.build = build
        self.index_type = index_type
        # Of the expression in hand.
        self.span = span
        self._tables: dict[types.Known, Place] = {}

    def ir_type(self, type_: Type) -> Type:
        if isinstance(type_, types.Atomic):
            return type_.element
        if isinstance(type_, types.Block):
            return replace(type_, element=self.ir_type(type_.element))
        if types.scalar_of(type_).name == "usize":
            return types.shaped_like(type_, self.index_type)
        return type_

    def size(self, number: int) -> ir.Value:
        return self.build.constant(self.index_type, number)

    def allocate(
        self, type_: Type, name: str | None, space: Literal["shared", "local", "constant"] | None = None, count: int = 1
    ) -> Place:
        """Room for a value. Outside memory, scalars become variables that start at zero."""

        def group(whole: Type | types.Variant) -> Group:
            return Group(tuple([self.allocate(*member, space, count) for member in named_members(name, whole)]))

        match type_:
            case types.Array(element, length):
                if space != "shared" and not type_.holds_block and type_.value_count > limits.LOCAL_ARRAY_VALUES:
                    message = f"a local or constant array holds at most {limits.LOCAL_ARRAY_VALUES:,} values"
                    raise CompileError(message, self.span, "use shared memory or a buffer")
                return Run(self.allocate(element, name, space or "local", count * length), self.size(length), length)
            case types.Tuple() | types.Struct():
                return group(type_)
            case types.Enum():
                tag = self.allocate(types.U32, name and f"{name}_tag", space, count)
                return Tagged(tag, tuple([group(variant) for variant in type_.variants]))
        element = self.ir_type(type_)
        if space is None:
            return self.build.declare(name, self.build.constant(element, 0))
        memory = ir.Memory(name or "array", space, element, count, space != "constant", isinstance(type_, types.Atomic))
        if space == "local":
            self.build.emit(ir.DeclareArray(memory))
        return Cell(element, memory, self.size(0))

    def array(self, type_: Type, name: str | None, items: Iterable[Place] = ()) -> Run:
        """A local array that starts with these items."""
        array = self.allocate(type_, name)
        assert isinstance(array, Run)
        for at, item in enumerate(items):
            self.write(self.item(array, at), item)
        return array

    def item(self, array: Run, at: int) -> Place:
        return self.item_at(array, self.size(at), ir.TRUE)

    def item_at(self, items: Run | Strided, offset: ir.Value, guard: ir.Value) -> Place:
        if items.pitch is None:
            return self.shifted(items.first, offset, guard)
        return self._in_later_record(items.first, offset, guard, items.pitch)

    def _in_later_record(self, place: Place, offset: ir.Value, guard: ir.Value, pitch: int) -> Place:
        if isinstance(place, Cell):
            return self.shifted(place, offset, guard, pitch // types.size_of(place.type))
        if isinstance(place, Run | Pieces):
            first: Any = self._in_later_record(place.first, offset, guard, pitch)
            return replace(place, first=first)
        assert isinstance(place, Group)
        return _map_parts(place, lambda part: self._in_later_record(part, offset, guard, pitch))

    def _cells(self, pieces: Pieces) -> list[tuple[Place, int]]:
        """Each with the position of its bits."""
        width = types.scalar_of(pieces.first.type).bits
        return [
            (self.shifted(pieces.first, self.size(at), ir.TRUE), at * width) for at in range(pieces.type.bits // width)
        ]

    def constant(self, type_: Type, value: Any) -> Place:
        match type_:
            case types.Scalar() | types.Line():
                return self.build.constant(self.ir_type(type_), value)
            case types.Block():
                # The only constant block is zero.
                return self.build.constant(self.ir_type(type_), 0)
            case types.Array() if type_.holds_block:
                return self.array(type_, None, [self.constant(type_.element, item) for item in value])
            case types.Tuple() | types.Struct():
                return Group(tuple([self.constant(*pair) for pair in zip(type_.items, value, strict=True)]))
            case types.Enum():
                payload = self.constant(types.Tuple(type_.variants[value.variant].items), value.items)
                return self.variant(type_, value.variant, payload)
            case types.Array():
                known = types.Known(type_, value)
                if known not in self._tables:
                    self._tables[known] = self.allocate(type_, "table", "constant")
                    _fill_table(self._tables[known], type_, value)
                return self._tables[known]
        raise CompileError(f"`{type_}` exists only at compile time", self.span, "use `const` or `comptime`")

    def variant(self, enum: types.Enum, variant: int, payload: Place) -> Place:
        variants: list[Any] = [None] * len(enum.variants)
        for at, other in enumerate(enum.variants):
            if at == variant:
                variants[at] = payload
            elif not enum.holds_reference:
                variants[at] = self.constant(types.Tuple(other.items), tuple(map(types.zero_of, other.items)))
        return Tagged(self.build.constant(types.U32, variant), tuple(variants), enum.holds_reference)

    def shifted(self, place: Place, offset: ir.Value, guard: ir.Value, scale: int = 1) -> Place:
        """The element `offset` after this one."""
        build = self.build
        match place:
            case Cell():
                step = offset if scale == 1 else build.apply("mul", offset, scale)
                index = step if ir.is_constant(place.index, 0) else build.apply("add", place.index, step)
                return Cell(place.type, place.memory, index, build.apply("and", place.guard, guard))
            case Run():
                return replace(place, first=self.shifted(place.first, offset, guard, scale * (place.count or 0)))
        assert isinstance(place, Group | Tagged)
        return _map_parts(place, lambda part: self.shifted(part, offset, guard, scale))

    def read(self, place: Place) -> Place:
        """A copy that later writes do not change."""
        match place:
            case ir.Variable():
                return self.build.read(place)
            case Cell():
                return self.build.load(place.type, place.memory, place.index, place.guard)
            case Pieces():
                build, bits = self.build, types.UNSIGNED[place.type.bits]
                parts = [build.apply("shl", build.cast(self.scalar(it), bits), at) for it, at in self._cells(place)]
                return build.bitcast(reduce(partial(build.apply, "or"), parts), place.type)
            case Lane(Cell(_, memory)) if memory.space in ("buffer", "shared") and not isinstance(
                place.index, ir.Constant
            ):
                return self.read(self.lane_cell(place))
            case Lane():
                lane = self.build.lane(self.scalar(place.line), place.index)
                return lane if place.guard is ir.TRUE else self.build.apply("select", place.guard, lane, 0)
            case Group() | Tagged():
                return _map_parts(place, self.read)
            case Run() if not _is_table(place):
                return self._copied(place, None)
        return place

    def lane_cell(self, lane: Lane) -> Cell:
        """One lane of a line in memory, as a scalar there."""
        build, line = self.build, lane.line
        assert isinstance(line, Cell)
        lanes = types.lanes_of(line.type)
        index = _joined(line.index, lane.index, lanes) or build.apply(
            "add", build.apply("mul", line.index, lanes), lane.index
        )
        return Cell(types.scalar_of(line.type), line.memory, index, build.apply("and", line.guard, lane.guard))

    def scalar(self, place: Place) -> ir.Value:
        """Reads a scalar or a line."""
        value = self.read(place)
        assert isinstance(value, ir.Value)
        return value

    def _copied(self, run: Run, name: str | None) -> Place:
        def room(place: Place, count: int) -> Place:
            if isinstance(place, Run):
                return replace(place, first=room(place.first, count * (place.count or 0)), pitch=None)
            if isinstance(place, Group | Tagged):
                return _map_parts(place, lambda part: room(part, count))
            assert isinstance(place, Cell | Pieces)
            memory = (place if isinstance(place, Cell) else place.first).memory
            return self.array(types.Array(place.type, count), name or memory.name).first

        copy = room(run, 1)
        self.write(copy, run)
        return copy

    def write(self, place: Place, source: Place) -> None:
        build = self.build
        match place, source:
            case ir.Variable(), _:
                build.write(place, self.scalar(source))
            case Cell(), _:
                build.store(place.memory, place.index, place.guard, self.scalar(source))
            case Pieces(), _:
                bits = build.bitcast(self.scalar(source), types.UNSIGNED[place.type.bits])
                for cell, shift in self._cells(place):
                    self.write(cell, build.cast(build.apply("shr", bits, shift), types.scalar_of(place.first.type)))
            case Lane(Cell(_, memory)), _ if memory.space != "local":
                # Other units may be writing the other lanes.
                self.write(self.lane_cell(place), source)
            case Lane(), _:
                old = self.scalar(place.line)
                at = place.index if place.guard is ir.TRUE else build.apply("select", place.guard, place.index, 16)
                self.write(place.line, build.operation("with_lane", old.type, (old, at, self.scalar(source))))
            case Group() | Tagged(), Group() | Tagged():
                for item, value in zip(place.items, source.items, strict=True):
                    self.write(item, value)
            case Run(), Run():
                self.fill(place, lambda at: self.item_at(source, at, ir.TRUE))
            case _:
                raise AssertionError(f"cannot write {source} to {place}")

    def fill(self, run: Run, item: Callable[[ir.Value], Place]) -> None:
        def store(at: ir.Value) -> None:
            at.name = "i"
            self.write(self.item_at(run, at, ir.TRUE), item(at))

        self.build.count(self.size(0), run.length, self.size(1), self.span, store)

    def writable(self, value: Place, type_: Type, name: str | None) -> Place:
        """Makes a value into a place that can be written. Nothing else may refer to the value's memory."""
        match value:
            case ir.Value():
                return self.build.declare(name, value)
            case Run() if _is_table(value):
                return self._copied(value, name)
            case Group():
                parts = zip(value.items, named_members(name, type_), strict=True)
                return Group(tuple([self.writable(item, *member) for item, member in parts]))
            case Tagged():
                assert isinstance(type_, types.Enum)
                payloads = [types.Tuple(variant.items) for variant in type_.variants]
                variants: Any = [
                    each and self.writable(each, payloads[at], name) for at, each in enumerate(value.variants)
                ]
                tag = value.tag if value.fixed else self.writable(value.tag, types.U32, name and f"{name}_tag")
                return Tagged(tag, tuple(variants), value.fixed)
        give_name(value, type_, name, stated=True)
        return value


def give_name(value: Place, type_: Type, name: str | None, stated: bool) -> None:
    match value:
        case (
            ir.Operation() | ir.Load() | ir.Read() | ir.Atomic() | ir.Collective() | ir.Coordinate() | BlockOperation()
        ):
            if name and (not value.name or stated > value.stated):
                value.name, value.stated = name, stated
        case Group():
            for item, member in zip(value.items, named_members(name, type_), strict=True):
                give_name(item, *member, stated=False)
        case Run():
            give_name(value.first, type_.parts[0], name, stated)
        case Cell() if name and value.memory.space == "local":
            value.memory.name = name


def _joined(line: ir.Value, lane: ir.Value, lanes: int) -> ir.Value | None:
    """The `i` of `x[i / lanes][i % lanes]`."""
    match line, lane:
        case ir.Operation(_, "div", (whole, divisor)), ir.Operation(_, "rem", (same, modulus)):
            if whole is same and ir.is_constant(divisor, lanes) and ir.is_constant(modulus, lanes):
                return whole
    return None


def _is_table(place: Place) -> bool:
    match place:
        case Run():
            return _is_table(place.first)
        case Group() | Tagged():
            return all(map(_is_table, place.items))
    return isinstance(place, Cell) and place.memory.space == "constant"


def _fill_table(place: Place | None, type_: Type, value: Any) -> None:
    match place, type_:
        case Cell(), _:
            place.memory.data.extend(value if isinstance(value, tuple) else [value])
        case Run(), types.Array():
            for item in value:
                _fill_table(place.first, type_.element, item)
        case Group(), _:
            for item, part, inner in zip(place.items, type_.parts, value, strict=True):
                _fill_table(item, part, inner)
        case Tagged(), types.Enum():
            _fill_table(place.tag, types.U32, value.variant)
            for at, variant in enumerate(type_.variants):
                payload = types.Tuple(variant.items)
                _fill_table(place.variants[at], payload, value.items if at == value.variant else types.zero_of(payload))
