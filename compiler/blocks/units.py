"""Writes the code of one unit: positions, loops over a frame's registers, and places to keep a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Literal, NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks.engines import GROUP_PLANES
from cubec.compiler.blocks.frames import Digit, Frame, Spread
from cubec.compiler.blocks.schedule import Schedule
from cubec.compiler.blocks.tiles import Tile
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.passes.memory import vector
from cubec.compiler.types import U32, Scalar

# A register along one axis: a number, or a loop's counter.
Index = int | ir.Value
# Gives the line in the register of a row and a column, or with a lane that one scalar. A line of one lane is a scalar.
Elements = Callable[[Index, Index, int | None], ir.Value]
# Along a row with fewer lines, tests cost less than a second loop.
_WORTH_SPLITTING = 12


class Width(NamedTuple):
    """How a block moves: in which frame, how many lanes at a time, and whether each piece is known to be aligned."""

    access: ir.Value
    frame: Frame
    lanes: int
    is_whole: bool


@dataclass
class _Sweep:
    """A CPU's loop along one row's lines."""

    row: Index
    line: Index
    # For each test in the loop, what counts the leading lines that pass it.
    counts: list[Callable[[], ir.Value]]
    is_leading: bool


class Touch(ir.Statement):
    """The whole cube is about to use a memory. The ordering pass makes it a barrier, or drops it.

    Any barrier makes the pass forget the touches before it. So where one can come between a touch and its use, the
    touch is repeated as `is_settled`, which needs no barrier of its own.
    """

    memory: ir.Memory
    use: Literal["read", "write", "add"]
    is_settled: bool


class Barrier(ir.Statement):
    """One that is needed whatever was touched."""


class EndOfBlock(ir.Statement):
    """Blocks are independent, so the next one's uses of a buffer need no barrier."""


class Units:
    def __init__(self, build: SimplifyingBuilder, schedule: Schedule, index_type: Scalar, span: Span) -> None:
        self.build, self.schedule, self.index_type, self.span = build, schedule, index_type, span
        self.count, self.target = schedule.units, schedule.target
        # By `Spread.shift`.
        self.shifts: dict[ir.Value, ir.Value] = {}
        # Whether what is being loaded is first used after much other work.
        self.loads_early = False
        self._partial_words = 0
        self._scratch = ir.Memory("scratch", "shared", U32)
        # For `--explain`: see `Distributed`.
        self.trips: list[tuple[Span, str]] = []
        self.copied: set[Tile] = set()
        self.widths: list[Width] = []
        self._sweeps: list[_Sweep] = []

    @property
    def unit(self) -> ir.Value:
        return self.build.position("unit", self.schedule.cube_dim - 1)

    @property
    def is_first(self) -> ir.Value:
        return self.build.apply("eq", self.unit, 0)

    @property
    def group(self) -> ir.Value:
        """Of those that make a wgmma together."""
        return self.build.once("group", lambda: self.for_plane(self.build.apply("div", self.unit, GROUP_PLANES * 32)))

    def for_plane(self, value: ir.Value) -> ir.Value:
        """A broadcast tells the compiler that the whole plane agrees, which keeps addresses in uniform registers."""
        agreed = self.build.emit(ir.Collective(U32, "plane_broadcast", (value, self.number(0)), self.span))
        agreed.bounds = self.build.bounds(value)
        return agreed

    def for_all(self, test: ir.Value) -> ir.Value:
        """For a short way that a unit may take. Around matrix instructions a whole plane must agree on it, or the
        compiler keeps nothing in uniform registers.
        """
        return (
            self.build.emit(ir.Collective(types.BOOL, "plane_all", (test,), self.span))
            if self.schedule.matrix
            else test
        )

    def number(self, index: Index) -> ir.Value:
        return self.build.constant(U32, index) if isinstance(index, int) else index

    def add(self, first: Index, *others: Index) -> ir.Value:
        return reduce(partial(self.build.apply, "add"), others, self.number(first))

    def times(self, index: Index, factor: int, plus: int = 0) -> Index:
        return (
            index * factor + plus if isinstance(index, int) else self.add(self.build.apply("mul", index, factor), plus)
        )

    def all_of(self, *tests: ir.Value) -> ir.Value:
        return reduce(partial(self.build.apply, "and"), tests)

    def when(self, test: ir.Value, then: Callable[[], object]) -> None:
        self.build.branch(test, self.span, then)

    def loop(self, count: int, fill: Callable[[Index], object], stays_rolled: bool = False) -> None:
        if count == 1:
            fill(0)
        elif count:
            self.build.count(self.number(0), self.number(count), self.number(1), self.span, fill, stays_rolled)

    def repeat(self, count: int, fill: Callable[[Index], object]) -> None:
        """Over registers, which only arrays let a loop choose."""
        if self.schedule.is_rolled:
            return self.loop(count, fill)
        for at in range(count):
            fill(at)

    def each(self, frame: Frame, fill: Callable[[Index, Index], object]) -> None:
        if frame.line_axis == 0:
            return self.each(frame.turned(), lambda j, i: fill(i, j))
        if self.target.is_cpu and frame.lanes > 1 and frame.columns.registers >= _WORTH_SPLITTING:
            return self.loop(frame.rows.registers, lambda i: self._sweep(i, frame.columns, partial(fill, i)))
        self.repeat(frame.rows.registers, lambda i: self.repeat(frame.columns.registers, lambda j: fill(i, j)))

    def _sweep(self, row: Index, spread: Spread, fill: Callable[[Index], object]) -> None:
        """One loop takes the leading lines, which need no tests, and another the rest. That one finds the tests."""
        build, rest, counts = self.build, ir.Block(), list[Callable[[], ir.Value]]()

        def one(is_leading: bool, line: ir.Value) -> None:
            self._sweeps.append(_Sweep(row, line, counts, is_leading))
            fill(line)
            self._sweeps.pop()

        done = build.declare(None, self.number(0))
        with build.inside(rest):
            build.count(build.read(done), self.number(spread.registers), self.number(1), self.span, partial(one, False))
        if counts:
            whole = self.number(spread.extent // spread.lanes)
            end = reduce(partial(build.apply, "min"), [count() for count in counts], whole)
            build.count(self.number(0), end, self.number(1), self.span, partial(one, True))
            build.write(done, end)
        build.block += rest

    def leads(
        self, frame: Frame, i: Index, j: Index, ends: Callable[[Index, Index], tuple[ir.Value, ir.Value]]
    ) -> bool:
        """Whether this is sure to be a line in which integers that count up along a row are all below their limit.

        `ends` takes the register of the row's first line, and gives the first of those integers and the limit.
        """
        build, (row, line) = self.build, (i, j) if frame.line_axis else (j, i)
        sweep = self._sweeps[-1] if self._sweeps else None
        if not sweep or line is not sweep.line or not (isinstance(row, int) or row is sweep.row):
            return False

        def count() -> ir.Value:
            first, limit = ends(row, 0) if frame.line_axis else ends(0, row)
            gap = build.apply("sub", build.apply("max", first, limit), first)
            lines = build.apply("div", build.cast(gap, types.UNSIGNED[types.scalar_of(gap.type).bits]), frame.lanes)
            return build.cast(build.apply("min", lines, frame[frame.line_axis].registers), U32)

        sweep.counts += [] if sweep.is_leading else [count]
        return sweep.is_leading

    def digit(self, digit: Digit, unit: ir.Value | None = None) -> ir.Value:
        """This unit's."""
        return self.build.apply("rem", self.build.apply("div", unit or self.unit, digit.stride), digit.size)

    def base(self, spread: Spread, unit: ir.Value | None = None) -> ir.Value:
        """The position of this unit's first register, or that of `unit`, which starts a plane."""

        def compute() -> ir.Value:
            position, step = self.number(0), spread.lanes
            for digit in spread.digits:
                if digit.stride >= (self.schedule.plane if unit else 1):
                    position = self.add(position, self.times(self.digit(digit, unit), step))
                step *= digit.size
            return position

        return self.build.once((spread.digits, spread.lanes, unit), compute)

    def unshifted(self, spread: Spread, register: Index, lane: Index = 0) -> ir.Value:
        if isinstance(register, int):
            return self.add(self.base(spread), self.add(spread.offset(register), lane))
        position, step = self.base(spread), spread.lanes
        for size, stride in spread.digits:
            if not stride:
                position = self.add(position, self.times(self.build.apply("rem", register, size), step))
                register = self.build.apply("div", register, size)
            step *= size
        return self.add(position, lane)

    def local(self, spread: Spread, register: Index, lane: Index = 0) -> ir.Value:
        """The position within a window."""
        build, position = self.build, self.unshifted(spread, register, lane)
        if spread.shift is None:
            return position
        shift = self.shifts[spread.shift]
        wraps = build.apply("lt", position, shift)
        return build.apply("sub", build.select(wraps, self.add(position, spread.padded), position), shift)

    def position(self, spread: Spread, register: Index, lane: Index = 0) -> ir.Value:
        return self.add(self.local(spread, register, lane), spread.start or 0)

    def positions(self, frame: Frame, i: Index, j: Index, lane: int = 0) -> tuple[ir.Value, ir.Value]:
        return self.position(frame.rows, i, lane % frame.rows.lanes), self.position(
            frame.columns, j, lane % frame.columns.lanes
        )

    def is_inside(self, spread: Spread, register: Index, lane: Index = 0, in_whole: bool = True) -> ir.Value:
        """Whether it is no padding."""
        inside: ir.Value = ir.TRUE
        if spread.padded > spread.extent:
            inside = self.build.apply("lt", self.local(spread, register, lane), spread.extent)
        if in_whole and spread.whole is not None:
            inside = self.all_of(inside, self.build.apply("lt", self.position(spread, register, lane), spread.whole))
        return inside

    def holds(self, frame: Frame, i: Index, j: Index, lane: int = 0, in_whole: bool = True) -> ir.Value:
        return self.all_of(
            *(
                self.is_inside(spread, at, lane % spread.lanes, in_whole)
                for spread, at in zip(frame, (i, j), strict=True)
            )
        )

    def owns(self, frame: Frame) -> ir.Value:
        """True for one of the units that hold the same elements."""
        digits = (*frame.rows.unit_digits, *frame.columns.unit_digits)
        if prod(digit.size for digit in digits) == self.count:
            return ir.TRUE
        return self.build.apply(
            "eq", self.unit, self.add(0, *(self.times(self.digit(each), each.stride) for each in digits))
        )

    def line(self, lanes: int, lane: int | None, scalar: Callable[[int], ir.Value]) -> ir.Value:
        """What `Elements` gives, from a function of one lane."""
        if lane is not None or lanes == 1:
            return scalar((lane or 0) % lanes)
        return self.build.line([scalar(at) for at in range(lanes)])

    def padded(self, line: ir.Value, lanes: int, inside: Callable[[int], ir.Value], fill: ir.Value) -> ir.Value:
        """The line, with `fill` in the lanes that are not `inside`."""
        build = self.build

        def by_lanes() -> ir.Value:
            return self.line(lanes, None, lambda at: build.select(inside(at), self.lane(line, at), fill))

        if lanes == 1 or not self.target.is_cpu:
            return by_lanes()
        # Padding comes last, and most lines have none.
        result = build.declare(None, self.splat(line, lanes))
        self.when(build.apply("not", inside(lanes - 1)), lambda: build.write(result, by_lanes()))
        return build.read(result)

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        if lanes == 1 or isinstance(value.type, types.Line):
            return value
        return self.build.operation("splat", types.Line(value.type, lanes), (value,))

    def lane(self, value: ir.Value, lane: int | None) -> ir.Value:
        return value if lane is None or not isinstance(value.type, types.Line) else self.build.lane(value, lane)

    def part(self, line: ir.Value, first: int, count: int) -> ir.Value:
        """Some neighbouring lanes."""
        if count == types.lanes_of(line.type):
            return line
        return self.line(count, None, lambda at: self.lane(line, first + at))

    def joined(self, parts: list[ir.Value]) -> ir.Value:
        lanes = [lane for part in parts for lane in self.build.lanes(part)]
        return parts[0] if len(parts) == 1 else self.build.line(lanes)

    def touch(self, memory: ir.Memory, use: Literal["read", "write", "add"], is_settled: bool = False) -> None:
        self.build.emit(Touch(memory, use, is_settled))

    def scratch(self, words: int) -> ir.Memory:
        """Shared memory that any step may use between two of its own touches."""
        self._scratch.length = max(self._scratch.length, words)
        return self._scratch

    def partials(self, element: Scalar, count: int) -> ir.Memory | None:
        """A little shared memory for one reduction alone, which saves a barrier. None once their room is used."""
        self._partial_words += count * max(element.size // 4, 1)
        has_room = self._partial_words <= self.schedule.partial_words
        return ir.Memory("partials", "shared", element, count) if has_room else None

    def note_trip(self, what: str) -> None:
        self.trips.append((self.span, what))

    def storage(self, frame: Frame, element: Scalar, name: str | None = None, changes: bool = False) -> Storage:
        """Unless it `changes`, each register is put once, and not under a branch."""
        kind = Array if self.schedule.is_rolled else Variables if changes else Values
        return kind(self, frame, element, name)

    def kept(
        self, frame: Frame, element: Scalar, elements: Elements, name: str | None = None, changes: bool = False
    ) -> Storage:
        storage = self.storage(frame, element, name, changes)
        storage.fill(elements)
        return storage


class Storage(ABC):
    """A unit's part of a block."""

    def __init__(self, units: Units, frame: Frame, element: Scalar, name: str | None) -> None:
        self.units, self.build, self.frame, self.element, self.name = units, units.build, frame, element, name
        self.type = vector(element, frame.lanes)
        self.allocate()

    @abstractmethod
    def allocate(self) -> None: ...

    @abstractmethod
    def line(self, i: Index, j: Index) -> ir.Value: ...

    @abstractmethod
    def put(self, i: Index, j: Index, line: ir.Value) -> None: ...

    def get(self, i: Index, j: Index, lane: int | None = None) -> ir.Value:
        return self.units.lane(self.line(i, j), lane)

    def fill(self, elements: Elements) -> None:
        self.units.each(self.frame, lambda i, j: self.put(i, j, elements(i, j, None)))


class Values(Storage):
    def allocate(self) -> None:
        self.values: dict[tuple[Index, Index], ir.Value] = {}

    def line(self, i: Index, j: Index) -> ir.Value:
        return self.values[i, j]

    def put(self, i: Index, j: Index, line: ir.Value) -> None:
        self.values[i, j] = line
        if isinstance(line, ir.Operation | ir.Load) and not line.name:
            line.name = self.name


class Variables(Storage):
    def allocate(self) -> None:
        self.variables: dict[tuple[Index, Index], ir.Variable] = {}
        zero = self.build.constant(self.type, 0)
        self.units.each(self.frame, lambda i, j: self.variables.update({(i, j): self.build.declare(self.name, zero)}))

    def line(self, i: Index, j: Index) -> ir.Value:
        return self.build.read(self.variables[i, j])

    def put(self, i: Index, j: Index, line: ir.Value) -> None:
        self.build.write(self.variables[i, j], line)


class Array(Storage):
    def allocate(self) -> None:
        self.memory = ir.Memory(self.name or "block", "local", self.type, self.frame.registers)
        self.build.emit(ir.DeclareArray(self.memory))

    def _index(self, i: Index, j: Index) -> ir.Value:
        outer, inner = (i, j) if self.frame.line_axis else (j, i)
        return self.units.add(self.units.times(outer, self.frame[self.frame.line_axis].registers), inner)

    def line(self, i: Index, j: Index) -> ir.Value:
        return self.build.load(self.type, self.memory, self._index(i, j))

    def put(self, i: Index, j: Index, line: ir.Value) -> None:
        self.build.store(self.memory, self._index(i, j), ir.TRUE, line)
