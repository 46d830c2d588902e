"""A buffer of records as places: each scalar of its first record is a cell of the buffer's one memory."""

from __future__ import annotations

from cubec.compiler import records, types
from cubec.compiler.lower.places import Cell, Group, Pieces, Place, Places, Run
from cubec.compiler.records import Field, Placement


def _piece(field: Field) -> types.Scalar:
    scalar = types.scalar_of(field.type)
    return scalar if field.alignment == scalar.size else types.UNSIGNED[8 * field.alignment]


def widest_piece(record: types.Type, placement: Placement) -> types.Scalar:
    return max(map(_piece, records.fields(record, placement)), key=lambda each: each.size)


def first_record(places: Places, record: types.Type, placement: Placement, start: Cell) -> Place:
    """`start` is the widest piece at the record's address."""
    build, memory, fields = places.build, start.memory, records.fields(record, placement)

    def place(type_: types.Type, placed: Placement) -> Place:
        if isinstance(type_, types.Array):
            first = place(type_.element, item := placed.parts[0])
            return Run(first, places.size(type_.length), type_.length, None if isinstance(first, Cell) else item.size)
        if records.is_record(type_):
            return Group(tuple(map(place, type_.parts, placed.parts)))
        piece, scalar = _piece(field := next(fields)), types.scalar_of(type_)
        memory.mixed |= piece is not types.scalar_of(memory.element)
        index = build.apply("mul", start.index, types.size_of(start.type) // piece.size)
        cell = Cell(piece, memory, build.apply("add", index, field.offset // piece.size))
        return cell if piece is scalar else Pieces(scalar, cell)

    return place(record, placement)
