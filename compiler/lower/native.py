"""Lowers native code: its operands become 32- and 64-bit registers, and its addresses become IR values."""

from __future__ import annotations

from collections.abc import Sequence

from cubec.compiler import typed, types
from cubec.compiler.errors import CompileError
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.places import Cell, Group, Lane, Place, Places, Pointer, Run, Strided


def address(places: Places, expression: typed.Address, place: Place) -> ir.Value:
    if isinstance(place, Strided) and expression.space == "descriptor":
        form = expression.box, expression.swizzle, place.form.transposed
        return places.build.emit(ir.Descriptor(types.U64, place.name, place.number, *form))
    first = _first(places, place)
    if not isinstance(first, Cell) or first.memory.space != expression.space:
        where = "shared memory" if expression.space == "shared" else "a buffer"
        raise CompileError(f"`{expression.place.span.text}` must be in {where}", expression.span)
    first.memory.addressed = True
    return places.build.emit(ir.Address(expression.type, first.memory, first.index, first.type))


def _first(places: Places, place: Place) -> Place:
    while isinstance(place, Run | Strided):
        place = place.first
    return places.lane_cell(place) if isinstance(place, Lane) and isinstance(place.line, Cell) else place


def emit(places: Places, expression: typed.Native, operands: Sequence[Place]) -> None:
    build, groups = places.build, []
    copied: list[tuple[Place, Place]] = []
    for written, operand in zip(expression.operands, operands, strict=True):
        type_ = written.type.target if isinstance(written.type, types.Reference) else written.type
        place = operand.target if isinstance(operand, Pointer) else operand
        if not (isinstance(written.type, types.Reference) and written.type.mutable):
            groups.append(tuple(_registers(places, place)))
            continue
        first = _first(places, place)
        if not (isinstance(first, Cell) and first.memory.space == "local" and _is_direct(first, expression)):
            # Native code changes only local arrays, so anything else makes a round trip through one.
            holder = places.array(types.Array(type_, 1), "native")
            places.write(holder.first, place)
            copied.append((place, holder.first))
            first = _first(places, holder)
        assert isinstance(first, Cell)
        first.memory.addressed = True
        count = type_.value_count // types.lanes_of(first.type)
        groups.append((build.emit(ir.Address(types.U32, first.memory, first.index, first.type, count)),))
    build.emit(ir.Native(expression.language, expression.pieces, tuple(groups)))
    for place, copy in copied:
        places.write(place, copy)


def _is_direct(first: Cell, expression: typed.Native) -> bool:
    """The library's primitives are unchecked, since nothing may copy the sums of a pending wgmma."""
    return first.guard is ir.TRUE or (expression.span.in_library and first.guard is not ir.FALSE)


def _registers(places: Places, place: Place) -> list[ir.Value]:
    if isinstance(place, Run):
        place = Group(tuple([places.item(place, at) for at in range(place.count or 0)]))
    if isinstance(place, Group):
        return [register for item in place.items for register in _registers(places, item)]
    return places.build.lanes(places.scalar(place))
