"""Reductions and running sums. Their order follows from the frame, and every copy of a result has the same bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from math import prod

from cubec.compiler import types
from cubec.compiler.blocks import exchange
from cubec.compiler.blocks.frames import Digit, Frame
from cubec.compiler.blocks.library import Held, Library
from cubec.compiler.blocks.units import Elements, Index, Storage, Units
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.places import Cell, Group, Run
from cubec.compiler.types import Scalar, lanes_of

# A CPU can have this many operations under way, if none waits for another. Each total then takes at least some lines.
_MOST_TOTALS = 4
_LINES_A_TOTAL = 8
# The most values whose shuffles take turns. The library is checked for each length of tuple.
_TOGETHER = 4


def _identity(units: Units, operation: str, element: Scalar) -> ir.Value:
    if element.is_float:
        return units.build.constant(element, -0.0 if operation == "add" else math.nan)
    return units.build.constant(element, {"min": element.highest, "max": element.lowest, "and": 1}.get(operation, 0))


def _masked(units: Units, elements: Elements, frame: Frame, axes: Sequence[int], identity: ir.Value) -> Elements:
    def masked(i: Index, j: Index, lane: int | None) -> ir.Value:
        def inside(at: int) -> ir.Value:
            return units.all_of(*(units.is_inside(frame[axis], (i, j)[axis], at % frame[axis].lanes) for axis in axes))

        line = elements(i, j, None)
        if all(inside(at) is ir.TRUE for at in range(frame.lanes)):
            return line
        return units.padded(line, frame.lanes, inside, identity)

    return masked


def _tree(units: Units, operation: str, values: list[ir.Value]) -> ir.Value:
    while len(values) > 1:
        pairs = zip(values[::2], values[1::2], strict=False)
        values = [units.build.apply(operation, *pair) for pair in pairs] + values[len(values) // 2 * 2 :]
    return values[0]


def _halved(units: Units, operation: str, line: ir.Value) -> ir.Value:
    while half := lanes_of(line.type) // 2:
        line = units.build.apply(operation, units.part(line, 0, half), units.part(line, half, half))
    return line


class _Crossing:
    """Combines values across units with the functions of `std::reduce`. They cross together, as a tuple."""

    def __init__(self, library: Library, operation: str, identity: ir.Value) -> None:
        self.library, self.units, self.element = library, library.units, types.scalar_of(identity.type)
        name = types.Known(types.TEXT, operation)
        self.how = Held(library.type("reduce", "Operation", self.element, name), Group((identity,)))

    def _tuple(self, values: Sequence[ir.Value]) -> Held:
        return Held(types.Tuple((self.element,) * len(values)), Group(tuple(values)))

    def _call(self, name: str, *arguments: object) -> list[ir.Value]:
        result = self.library.call("reduce", name, self.how, *arguments)
        assert isinstance(result, Group)
        return [self.library.places.scalar(each) for each in result.items]

    def within_plane(self, values: list[ir.Value], strides: Sequence[int]) -> list[ir.Value]:
        """Across the bits of a lane's number that have these strides, in rising order."""
        for _, run in groupby(enumerate(strides), lambda each: each[1] >> each[0]):
            own = [stride for _, stride in run]
            tuples = [self._tuple(values[at : at + _TOGETHER]) for at in range(0, len(values), _TOGETHER)]
            values = [value for each in tuples for value in self._call("within_plane", each, own[0], 2 * own[-1])]
        return values

    def across_planes(self, values: list[ir.Value], digit: Digit) -> list[ir.Value] | None:
        """Of values that each plane agrees on, along a digit no wider than a plane. None if there is no room."""
        units, build, plane = self.units, self.units.build, self.units.target.min_plane_dim
        count, apart, given = units.count // plane, digit.stride // plane, self._tuple(values)
        if (memory := units.partials(self.element, len(values) * count)) is None:
            return None
        size = self.library.places.size
        cells = Group(tuple([Cell(self.element, memory, size(at * count)) for at in range(len(values))]))
        partial = Held(types.Buffer(given.type), Run(cells, size(count))).borrowed()
        units.touch(memory, "write")
        self.library.call("reduce", "leave_for_team", partial, given, plane)
        units.touch(memory, "read")
        own = build.apply("div", units.unit, plane)
        first = build.apply("sub", own, units.number(units.times(units.digit(digit), apart)))
        parts = self._call("taken_from_team", partial, first, apart, digit.size, plane, True)
        return self.within_plane(parts, [1 << bit for bit in range((digit.size - 1).bit_length())])


def reduce(
    library: Library, operation: str, elements: Elements, frame: Frame, axes: tuple[int, ...], element: Scalar
) -> Storage:
    units = library.units
    build, kept, identity = units.build, frame.reduced(axes), _identity(units, operation, element)
    elements, over = _masked(units, elements, frame, axes, identity), frame.reduced(tuple({0, 1} - set(axes)))
    build.fast_math = False

    if units.target.is_cpu and kept.lanes > 1:
        # Line by line in the order of memory, where going down each column would miss the cache.
        result = units.kept(kept, element, lambda *_: units.splat(identity, kept.lanes))

        def add_line(i: Index, j: Index) -> None:
            place, line = (0 if 0 in axes else i, 0 if 1 in axes else j), elements(i, j, None)
            build.fast_math = False
            result.put(*place, build.apply(operation, result.line(*place), line))

        units.each(frame, add_line)
        return result

    def own(i: Index, j: Index) -> list[ir.Value]:
        """This unit's part of each lane of a result."""
        running: list[ir.Value] = []
        count = (
            min(-(-over.registers // _LINES_A_TOTAL), _MOST_TOTALS) if units.target.is_cpu else units.schedule.is_rolled
        )
        totals = [build.declare("total", units.splat(identity, frame.lanes)) for _ in range(count)]

        def add(row: Index, column: Index) -> None:
            line = elements(row if 0 in axes else i, column if 1 in axes else j, None)
            build.fast_math = False
            if totals:
                # They take turns by moving along, so the loop's body is written only once.
                first, *others = map(build.read, totals)
                for total, value in zip(totals, [*others, build.apply(operation, first, line)], strict=True):
                    build.write(total, value)
            else:
                running[:] = [build.apply(operation, running[0], line) if running else line]

        units.each(over, add)
        line = _tree(units, operation, [build.read(total) for total in totals] or running)
        lanes = build.lanes(_halved(units, operation, line) if units.target.is_cpu and over.lanes > 1 else line)
        return [_tree(units, operation, lanes)] if over.lanes > 1 else lanes

    digits = sorted((digit for spread in over for digit in spread.unit_digits), key=lambda digit: digit.stride)
    bits, rest = exchange.steps(units, digits)
    if rest:
        units.note_trip(f"a reduction crosses {prod(digit.size for digit in rest)} " + ("planes" if bits else "units"))

    def combined(values: list[ir.Value]) -> list[ir.Value]:
        plane = units.target.min_plane_dim
        if bits:
            crossing = _Crossing(library, operation, identity)
            values = crossing.within_plane(values, [bit.stride for bit in bits])
            is_by_planes = 1 << len(bits) == plane and len(rest) == 1 and units.count % plane == 0
            if is_by_planes and rest[0].size <= plane and (totals := crossing.across_planes(values, rest[0])):
                return totals
        if bits and operation == "add" and element.is_float and over.values == 1:
            # A product may have fused with the first addition, and then the copies differ.
            mask = build.apply("and", units.unit, sum(bit.stride for bit in bits))
            values = [exchange.shuffle(units, "plane_shuffle_xor", value, mask) for value in values]
        for digit in rest:
            values = [_tree(units, operation, peers) for peers in exchange.across(units, digit, values)]
        return values

    result = units.storage(kept, element)
    if units.schedule.is_rolled:
        result.fill(lambda i, j, _: build.from_lanes(result.type, combined(own(i, j))))
        return result
    # All results cross together, behind one barrier.
    parts: list[ir.Value] = []
    units.each(kept, lambda i, j: parts.extend(own(i, j)))
    totals = iter(combined(parts))
    result.fill(lambda *_: units.line(kept.lanes, None, lambda _: next(totals)))
    return result


def scan(units: Units, elements: Elements, frame: Frame, axis: int, element: Scalar, name: str | None) -> Storage:
    """Each digit in turn adds the totals of the parts before this one."""
    build, spread, zero = units.build, frame[axis], _identity(units, "add", element)
    result = units.kept(frame, element, _masked(units, elements, frame, (axis,), zero), name, changes=True)
    build.fast_math = False

    def along(other: Index) -> None:
        def at(register: Index) -> tuple[Index, Index]:
            return (other, register) if axis else (register, other)

        def raise_by(amount: ir.Value, first: Index, count: int) -> None:
            def one(step: Index) -> None:
                place = at(_sum(units, first, step))
                result.put(*place, build.apply("add", units.splat(amount, frame.lanes), result.line(*place)))

            units.repeat(count, one)

        def part(digits: tuple[Digit, ...], first: Index) -> ir.Value:
            """Sums the part that these digits span, and gives its total: a line, if lines lie across the axis."""
            if not digits:
                lanes = build.lanes(line := result.line(*at(first)))
                for lane in range(1, spread.lanes):
                    lanes[lane] = build.apply("add", lanes[lane - 1], lanes[lane])
                result.put(*at(first), build.from_lanes(result.type, lanes))
                return lanes[-1] if spread.lanes > 1 else line
            lower, top = digits[:-1], digits[-1]
            count = prod(digit.size for digit in lower if not digit.stride)
            if top.stride:
                total = part(lower, first)
                pairs = [_before(units, top, lane, zero) for lane in build.lanes(total)]
                raise_by(build.from_lanes(total.type, [before for before, _ in pairs]), first, count)
                return build.from_lanes(total.type, [whole for _, whole in pairs])
            carry = build.declare("carry", units.splat(zero, frame.lanes // spread.lanes))

            def step(number: Index) -> None:
                start = _sum(units, first, units.times(number, count))
                total = part(lower, start)
                raise_by(build.read(carry), start, count)
                build.write(carry, build.apply("add", build.read(carry), total))

            units.repeat(top.size, step)
            return build.read(carry)

        part(spread.digits, 0)

    if exchange.steps(units, spread.unit_digits)[1]:
        units.note_trip("a running sum crosses planes")
    units.repeat(frame[1 - axis].registers, along)
    return result


def _sum(units: Units, one: Index, other: Index) -> Index:
    return one + other if isinstance(one, int) and isinstance(other, int) else units.add(one, other)


def _before(units: Units, digit: Digit, total: ir.Value, zero: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The sum over the units before this one along a digit, and that over all of them."""
    build, before = units.build, zero
    bits, rest = exchange.steps(units, [digit])
    for bit in bits:
        mate = exchange.shuffle(units, "plane_shuffle_xor", total, units.number(bit.stride))
        before = build.select(build.apply("ne", units.digit(bit), 0), build.apply("add", mate, before), before)
        total = build.apply("add", total, mate)
    for part in rest:
        (peers,) = exchange.across(units, part, [total])
        earlier = [build.select(build.apply("gt", units.digit(part), at), peer, zero) for at, peer in enumerate(peers)]
        before, total = build.apply("add", _tree(units, "add", earlier), before), _tree(units, "add", peers)
    return before, total
