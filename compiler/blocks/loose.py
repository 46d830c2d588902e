"""Moves a block between a buffer and a CPU's registers, which take a whole line at any address."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.blocks.access import Accessor
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.units import Elements, Index, Units
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.indexing import comparable

# How far ahead of a loop memory should be on its way to the cache.
_AHEAD_BYTES = 2048


def suits(units: Units, access: blocks.BlockAccess, frame: Frame) -> bool:
    run = units.schedule.facts.whole_run_of(access)
    is_along = run is not None and run[0] == frame.line_axis and frame.lanes > 1
    return units.target.is_cpu and is_along and not access.memory.atomic


class LooseAccessor(Accessor):
    """A line that crosses an edge moves through a spare array, in a loop, which keeps the code short."""

    def __init__(
        self,
        units: Units,
        access: blocks.BlockAccess,
        frame: Frame,
        scalars: Sequence[ir.Value],
        indices: Sequence[Elements],
    ) -> None:
        super().__init__(units, access, frame, scalars, indices)
        self.width, self.is_whole = frame.lanes, True
        self.lines = replace(self.memory, base=self.memory, loose=True)
        self.ahead = self._ahead(sum(each.access is access for each in units.widths))

    def _ahead(self, earlier_passes: int) -> ir.Value | None:
        """How many elements past each line to prefetch."""
        units, build, along = self.units, self.build, self.frame.line_axis
        count, length = _AHEAD_BYTES // self.element.size, self.frame[along].extent
        if self.frame[1 - along].extent == 1:
            if earlier_passes == 1:
                # This pass finds its row in the cache, so meanwhile the memory can send the next.
                return build.apply("min", self.shape[self.axis], length)
            return None if earlier_passes else build.constant(units.index_type, count)
        row = build.constant(units.index_type, 0)
        for index, stride in zip(self.access.indices, self.strides, strict=True):
            if (slope := units.schedule.facts.slope(index, 1 - along)) is None:
                return None
            row = build.apply("add", row, build.apply("mul", stride, slope))
        return (
            None if earlier_passes else build.apply("mul", row, min(-(-count // length), self.frame[1 - along].extent))
        )

    def gather(self, fill: ir.Value) -> Elements:
        units, build = self.units, self.build

        def one(address: ir.Value, guard: ir.Value) -> ir.Value:
            return build.select(guard, build.load(self.element, self.memory, address, guard), fill)

        def load(i: Index, j: Index, lane: int | None) -> ir.Value:
            if lane is not None:
                return one(*self.place(i, j, lane))
            line = build.declare(None, units.splat(fill, self.width))

            def by_lanes() -> None:
                spare = self._spare()
                self._each_lane(i, j, lambda at, address, guard: build.store(spare, at, ir.TRUE, one(address, guard)))
                lanes = [build.load(self.element, spare, units.number(at)) for at in range(self.width)]
                build.write(line, build.line(lanes))

            self._move(i, j, lambda address: build.write(line, build.load(line.type, self.lines, address)), by_lanes)
            return build.read(line)

        return load

    def scatter(self, values: Elements, adds: bool, owns: ir.Value | None = None) -> None:
        """A cube is one unit, which owns everything."""
        units, build = self.units, self.build

        def store(i: Index, j: Index) -> None:
            line = units.splat(values(i, j, None), self.width)

            def by_lanes() -> None:
                spare = self._spare()
                for at, lane in enumerate(build.lanes(line)):
                    build.store(spare, units.number(at), ir.TRUE, lane)

                def one(at: ir.Value, address: ir.Value, guard: ir.Value) -> None:
                    build.store(self.memory, address, guard, build.load(self.element, spare, at))

                self._each_lane(i, j, one)

            self._move(i, j, lambda address: build.store(self.lines, address, ir.TRUE, line), by_lanes)

        units.each(self.frame, store)

    def _spare(self) -> ir.Memory:
        return self.build.emit(ir.DeclareArray(ir.Memory("lanes", "local", self.element, self.width))).memory

    def _in_row(self, i: Index, j: Index) -> ir.Value:
        """Whether the line's row is in the block and in the buffer."""
        across = 1 - self.frame.line_axis
        others = [axis for axis in range(len(self.shape)) if axis != self.axis]
        tests = [self._below(self.indices[axis](i, j, 0), self.shape[axis]) for axis in others]
        return self.units.all_of(self.units.is_inside(self.frame[across], (i, j)[across]), *tests)

    def _ends(self, i: Index, j: Index) -> tuple[ir.Value, ir.Value]:
        extent = self.build.apply("select", self._in_row(i, j), self.shape[self.axis], 0)
        return comparable(self.build, self.indices[self.axis](i, j, 0), extent)

    def _move(self, i: Index, j: Index, whole: Callable[[ir.Value], None], by_lanes: Callable[[], None]) -> None:
        units, build, last, along = self.units, self.build, self.width - 1, self.frame.line_axis
        in_row, first, extent = self._in_row(i, j), self.indices[self.axis](i, j, 0), self.shape[self.axis]
        is_whole = units.is_inside(self.frame[along], (i, j)[along], last)
        if not units.leads(self.frame, i, j, self._ends):
            # A loop along a row then tests each line with one comparison.
            starts = build.apply("select", in_row, build.apply("sub", build.apply("max", extent, last), last), 0)
            is_whole = units.all_of(self._below(first, starts), is_whole)

        def at_edge() -> None:
            # In wrapping arithmetic, which also finds a line that starts before the row.
            may_touch = self._below(build.apply("add", first, last), build.apply("add", extent, last))
            units.when(units.all_of(in_row, may_touch), by_lanes)

        def inside() -> None:
            address = self.place(i, j, 0)[0]
            if self.ahead:
                build.emit(ir.Prefetch(self.memory, build.apply("add", address, self.ahead), self.element))
            whole(address)

        build.branch(is_whole, units.span, inside, at_edge)

    def _each_lane(self, i: Index, j: Index, move: Callable[[ir.Value, ir.Value, ir.Value], None]) -> None:
        """`move` takes a lane, its address, and whether it is inside. The line's row must be."""
        units, build, along = self.units, self.build, self.frame.line_axis
        start, first = self.place(i, j, 0)[0], self.indices[self.axis](i, j, 0)

        def one(lane: Index) -> None:
            def after(value: ir.Value) -> ir.Value:
                return build.apply("add", value, build.cast(units.number(lane), types.scalar_of(value.type)))

            in_block = units.is_inside(self.frame[along], (i, j)[along], lane)
            move(
                units.number(lane),
                after(start),
                units.all_of(in_block, self._below(after(first), self.shape[self.axis])),
            )

        units.loop(self.width, one, stays_rolled=True)
