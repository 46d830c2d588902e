"""Moves a block between a buffer and registers, in accesses as wide as its alignment allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks.facts import moved_by
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.units import Elements, Index, Units
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.indexing import comparable
from cubec.compiler.passes.memory import vector


class Accessor:
    """A line moves in pieces of `width` lanes. If `is_whole`, each piece is aligned, and all inside or all outside.

    Otherwise each piece is tested, and one that fails moves a lane at a time.
    """

    def __init__(
        self,
        units: Units,
        access: blocks.BlockAccess,
        frame: Frame,
        scalars: Sequence[ir.Value],
        indices: Sequence[Elements],
    ) -> None:
        self.units, self.build, self.access, self.frame, self.indices = units, units.build, access, frame, indices
        rank, facts, target = len(indices), units.schedule.facts, units.target
        self.offset, self.shape, self.strides = scalars[0], scalars[1 : 1 + rank], scalars[1 + rank : 1 + 2 * rank]
        self.memory, self.element = access.memory, blocks.element_of(moved_by(access))
        self.width, self.is_whole, run = 1, True, facts.run_of(access)
        spread = frame[frame.line_axis]
        if (
            not run
            or run[0] != frame.line_axis
            or access.memory.atomic
            or (target.has_pointers and not access.memory.aligned)
        ):
            return
        self.axis, width = run[1], min(frame.lanes, 16 // self.element.size)
        ends = facts.multiple(access.shape[run[1]]), spread.extent, spread.whole or 0
        self.is_whole = spread.shift is None and all(each % width == 0 for each in (facts.alignment(access), *ends))
        self.width = width if self.is_whole or target.casts_pointers else 1
        self.is_whole |= self.width == 1

    def place(self, i: Index, j: Index, lane: int) -> tuple[ir.Value, ir.Value]:
        """The address of an element, and whether it is in the block and in the buffer."""
        build, address, guard = self.build, self.offset, self.units.holds(self.frame, i, j, lane)
        for elements, extent, stride in zip(self.indices, self.shape, self.strides, strict=True):
            index = elements(i, j, lane)
            guard = build.apply("and", guard, build.apply("lt", *comparable(build, index, extent)))
            address = build.apply("add", address, build.apply("mul", build.cast(index, self.units.index_type), stride))
        return address, guard

    def piece(self, i: Index, j: Index, first: int) -> tuple[ir.Value, ir.Value]:
        """Its index in pieces, and whether it moves as one."""
        build, (address, guard) = self.build, self.place(i, j, first)
        if not self.is_whole:
            last, is_last_inside = self.place(i, j, first + self.width - 1)
            is_aligned = build.apply("eq", build.apply("rem", address, self.width), 0)
            guard = self.units.all_of(guard, is_last_inside, is_aligned)
            if self.frame[self.frame.line_axis].shift:
                guard = build.apply("and", guard, build.apply("gt", last, address))
        return build.apply("div", address, self.width), guard

    def _by_lanes(self, i: Index, j: Index, first: int, is_wide: ir.Value, move: Callable[[], object]) -> None:
        """For a piece that did not move as one, unless it is plainly outside."""
        build, last = self.build, first + self.width - 1
        # Only a buffer that is shorter than a piece can lie between the two ends.
        is_short = build.apply("lt", self.shape[self.axis], self.width)
        spread = self.frame[self.frame.line_axis]
        may_be_inside = build.apply("or", self.place(i, j, first)[1], self.place(i, j, last)[1])
        if spread.shift:
            register = (i, j)[self.frame.line_axis]
            is_split = build.apply("lt", self.units.unshifted(spread, register), self.units.shifts[spread.shift])
            may_be_inside = build.apply("or", may_be_inside, is_split)
        # So can what a short block keeps of it, but then its first lane is in the block.
        is_cut = build.apply("ne", *(self.units.holds(self.frame, i, j, lane) for lane in (first, last)))
        may_be_inside = build.apply("or", may_be_inside, build.apply("or", is_short, is_cut))
        self.units.when(self.units.all_of(build.apply("not", is_wide), may_be_inside), move)

    def _packed(self, piece: ir.Value) -> ir.Value:
        """Narrow lanes as words, so that no unit waits for a load just to take it apart."""
        size = types.size_of(piece.type)
        is_narrow = self.element.size < 4 <= size and self.element is not types.BOOL
        return self.build.bitcast(piece, vector(types.U32, size // 4)) if is_narrow else piece

    def _load(self, index: ir.Value, guard: ir.Value, lanes: int, fill: ir.Value) -> ir.Value:
        build = self.build
        loaded = self._packed(build.load(vector(self.element, lanes), self.memory, index, guard))
        if isinstance(fill, ir.Constant) and repr(fill.value) in ("0", "0.0", "False"):
            return loaded
        return build.select(guard, loaded, self._packed(self.units.splat(fill, lanes)))

    def _start(self, i: Index, j: Index, first: int, fill: ir.Value) -> Callable[[], ir.Value]:
        """Starts a piece's wide load, and gives what finishes it."""
        build, type_, (index, guard) = self.build, vector(self.element, self.width), self.piece(i, j, first)
        loaded = self._load(index, guard, self.width, fill)
        if self.is_whole:
            return partial(build.bitcast, loaded, type_)
        piece = build.declare(None, loaded)

        def by_lanes() -> None:
            lanes = [self._load(*self.place(i, j, first + lane), 1, fill) for lane in range(self.width)]
            build.write(piece, self._packed(build.line(lanes)))

        def finish() -> ir.Value:
            self._by_lanes(i, j, first, guard, by_lanes)
            return build.bitcast(build.read(piece), type_)

        return finish

    def gather(self, fill: ir.Value) -> Elements:
        """Without loops, all its wide loads are started here, so that they are under way together."""
        units = self.units

        def start(i: Index, j: Index) -> list[Callable[[], ir.Value]]:
            return [self._start(i, j, first, fill) for first in range(0, self.frame.lanes, self.width)]

        if units.schedule.is_rolled:
            return lambda i, j, lane: units.lane(units.joined([finish() for finish in start(i, j)]), lane)
        started: dict[tuple[Index, Index], list[Callable[[], ir.Value]]] = {}
        units.each(self.frame, lambda i, j: started.update({(i, j): start(i, j)}))
        return units.kept(
            self.frame, self.element, lambda i, j, _: units.joined([each() for each in started[i, j]])
        ).get

    def scatter(self, values: Elements, adds: bool) -> None:
        units, build, owns = self.units, self.build, self.units.owns(self.frame)

        def by_lanes(i: Index, j: Index, first: int, line: ir.Value) -> None:
            for lane in range(first, first + self.width):
                address, guard = self.place(i, j, lane)
                value, guard = units.lane(line, lane), units.all_of(guard, owns)
                if self.memory.atomic:
                    build.atomic("fetch_add" if adds else "store", self.element, self.memory, address, guard, value)
                else:
                    build.store(self.memory, address, guard, value)

        def store(i: Index, j: Index) -> None:
            line = units.splat(values(i, j, None), self.frame.lanes)
            for first in range(0, self.frame.lanes, self.width):
                if self.width == 1:
                    by_lanes(i, j, first, line)
                    continue
                index, guard = self.piece(i, j, first)
                build.store(self.memory, index, units.all_of(guard, owns), units.part(line, first, self.width))
                if not self.is_whole:
                    self._by_lanes(i, j, first, guard, partial(by_lanes, i, j, first, line))

        units.each(self.frame, store)
