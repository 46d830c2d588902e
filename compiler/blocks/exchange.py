"""Passes values between units: by shuffles within a plane, and otherwise through shared memory, as 32-bit words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks.frames import Digit, Frame
from cubec.compiler.blocks.units import Elements, Index, Storage, Units
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL, U32, Scalar

# The most units whose values each one reads in a step.
_RADIX = 32
_BANKS = 32


def words_in(element: Scalar) -> int:
    return 2 if element.bits == 64 else 1


def _write(units: Units, memory: ir.Memory, slot: ir.Value, guard: ir.Value, value: ir.Value) -> None:
    words = units.build.words(value)
    for at, word in enumerate(words):
        units.build.store(memory, units.add(units.times(slot, len(words), at)), guard, word)


def _read(units: Units, memory: ir.Memory, slot: ir.Value, guard: ir.Value, element: Scalar) -> ir.Value:
    build, count = units.build, words_in(element)
    words = [build.load(U32, memory, units.add(units.times(slot, count, at)), guard) for at in range(count)]
    if element is BOOL:
        return build.apply("ne", words[0], 0)
    return build.bitcast(
        build.line(words) if count > 1 else build.cast(words[0], types.UNSIGNED[element.bits]), element
    )


def from_first(units: Units, value: ir.Value) -> ir.Value:
    """The first unit's scalar."""
    if units.count == 1:
        return value
    memory, slot = units.scratch(2), units.number(0)
    units.touch(memory, "write")
    _write(units, memory, slot, units.is_first, value)
    units.touch(memory, "read")
    return _read(units, memory, slot, ir.TRUE, types.scalar_of(value.type))


def convert(units: Units, elements: Elements, source: Frame, wanted: Frame, element: Scalar) -> Storage:
    """The same block, or a window on it, in another frame. It goes a piece at a time if shared memory is short."""
    is_plain = all(each.start is None and each.whole is None for each in (*source, *wanted))
    if units.target.is_cpu and is_plain and source.lanes == wanted.lanes > 1 and source.line_axis != wanted.line_axis:
        return _turned(units, elements, source, wanted, element)
    build, (rows, columns) = units.build, (spread.extent for spread in wanted)
    # The gaps keep the lines of neighbouring units, and the rows of a column, in different banks.
    pitch = columns + columns // _BANKS | 1
    capacity = min(units.schedule.scratch_words // words_in(element), rows * pitch)
    memory, pieces = units.scratch(capacity * words_in(element)), -(-rows * pitch // capacity)
    result = units.storage(wanted, element, changes=pieces > 1)
    units.note_trip(f"a {rows} by {columns} block changes its layout" + f", in {pieces} pieces" * (pieces > 1))
    if pieces > 1:
        result.fill(lambda *_: build.constant(result.type, 0))

    def move(piece: Index) -> None:
        def slot(frame: Frame, i: Index, j: Index, lane: int) -> tuple[ir.Value, ir.Value]:
            guard, local = units.holds(frame, i, j, lane), []
            for position, spread in zip(units.positions(frame, i, j, lane), wanted, strict=True):
                local.append(build.apply("sub", position, spread.start) if spread.start else position)
                guard = units.all_of(guard, build.apply("lt", local[-1], spread.extent) if spread.start else ir.TRUE)
            at = units.add(units.times(local[0], pitch), local[1], build.apply("div", local[1], _BANKS))
            at = build.apply("sub", at, units.number(units.times(piece, capacity)))
            return at, units.all_of(guard, build.apply("lt", at, capacity)) if pieces > 1 else guard

        def write(i: Index, j: Index) -> None:
            line = elements(i, j, None)
            for lane in range(source.lanes):
                at, guard = slot(source, i, j, lane)
                _write(units, memory, at, units.all_of(guard, units.owns(source)), units.lane(line, lane))

        def read(i: Index, j: Index, lane: int) -> ir.Value:
            at, guard = slot(wanted, i, j, lane)
            value = _read(units, memory, at, guard, element)
            return build.select(guard, value, result.get(i, j, lane)) if pieces > 1 else value

        units.touch(memory, "write")
        units.each(source, write)
        units.touch(memory, "read")
        result.fill(lambda i, j, _: units.line(wanted.lanes, None, lambda lane: read(i, j, lane)))

    units.loop(pieces, move)
    return result


def _turned(units: Units, elements: Elements, source: Frame, wanted: Frame, element: Scalar) -> Storage:
    """A CPU's one unit transposes squares of lines in its registers."""
    build, lanes, along = units.build, source.lanes, source.line_axis
    result, order = units.storage(wanted, element), 1 if along else -1

    def square(down: Index, across: Index) -> None:
        held = build.emit(ir.DeclareArray(ir.Memory("square", "local", result.type, lanes))).memory

        def fetch(at: Index) -> None:
            # Padding repeats the last row.
            row = build.apply("min", units.add(units.times(down, lanes), at), source[1 - along].extent - 1)
            i, j = (row, across)[::order]
            build.store(held, units.number(at), ir.TRUE, units.splat(elements(i, j, None), lanes))

        units.loop(lanes, fetch)
        lines = [build.load(result.type, held, units.number(at)) for at in range(lanes)]
        for at in range(lanes):
            column = units.number(units.times(across, lanes, at))
            i, j = (down, column)[::order]
            put = partial(result.put, i, j, build.line([build.lane(each, at) for each in lines]))
            units.when(build.apply("lt", column, source[along].extent), put)

    units.loop(wanted[1 - along].registers, lambda down: units.loop(source[along].registers, partial(square, down)))
    return result


def steps(units: Units, digits: Sequence[Digit]) -> tuple[list[Digit], list[Digit]]:
    """The bits that shuffles can cross, and the rest as digits for shared memory. Each list starts from the fastest."""
    plane = units.target.min_plane_dim if "planes" in units.target.features else 1
    bits: list[Digit] = []
    rest: list[Digit] = []
    for size, stride in digits:
        while size % 2 == 0 and plane % (2 * stride) == 0:
            bits.append(Digit(2, stride))
            size, stride = size // 2, stride * 2
        while size > 1:
            part = size if size <= _RADIX else next((each for each in range(16, 1, -1) if size % each == 0), size)
            rest.append(Digit(part, stride))
            size, stride = size // part, stride * part
    return bits, rest


def shuffle(units: Units, operation: str, value: ir.Value, lane: ir.Value) -> ir.Value:
    return units.build.emit(ir.Collective(value.type, operation, (value, lane), units.span))


def across(units: Units, digit: Digit, values: Sequence[ir.Value]) -> Iterator[list[ir.Value]]:
    """Each value as all the units along a digit have it, in their order."""
    element = types.scalar_of(values[0].type)
    batch = min(units.schedule.scratch_words // (units.count * words_in(element)), len(values), 16)
    memory = units.scratch(batch * units.count * words_in(element))
    first = units.build.apply("sub", units.unit, units.number(units.times(units.digit(digit), digit.stride)))
    for start in range(0, len(values), batch):
        units.touch(memory, "write")
        for at, value in enumerate(values[start : start + batch]):
            _write(units, memory, units.add(units.unit, at * units.count), ir.TRUE, value)
        units.touch(memory, "read")
        for at in range(len(values[start : start + batch])):
            slots = [units.add(first, at * units.count + peer * digit.stride) for peer in range(digit.size)]
            yield [_read(units, memory, slot, ir.TRUE, element) for slot in slots]
