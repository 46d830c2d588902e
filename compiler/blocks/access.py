"""Moves a block between a buffer and registers, in accesses as wide as its alignment allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks.facts import moved_by
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.units import Elements, Index, Units
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.indexing import comparable
from cubec.compiler.passes.memory import vector


class Piece(NamedTuple):
    """Lanes that may move in one access. `number` counts such pieces."""

    number: ir.Value
    is_full: ir.Value
    # Whether some lanes may have to move alone.
    is_partial: ir.Value
    # Whether a load of it, which may take more than the block's lanes, stays in the buffer's memory.
    is_readable: ir.Value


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
        (self.offset, self.end), self.shape, self.strides = scalars[:2], scalars[2 : 2 + rank], scalars[2 + rank :]
        self.memory, self.element = access.memory, blocks.element_of(moved_by(access))
        # What whole pieces move through.
        self.wide = self.memory
        self.width, self.is_whole, run = 1, True, facts.run_of(access)
        # Whether each piece is cut from two of the buffer's, as those of an aligned operand are beside a shifted row.
        self.straddles = False
        spread = frame[frame.line_axis]
        if (
            not run
            or run[0] != frame.line_axis
            or access.memory.atomic
            or (target.has_pointers and not access.memory.aligned)
        ):
            return
        self.axis, width = run[1], min(frame.lanes, 16 // self.element.size)
        ends = facts.whole_lanes(access), spread.extent, spread.whole or 0
        if run.group:
            # The test of a piece takes its row to be one run, so groups move only in pieces that need none.
            width = 1 if spread.shift else gcd(width, *ends)
        self.is_whole = spread.shift is None and all(each % width == 0 for each in ends)
        self.width = width if self.is_whole or target.casts_pointers else 1
        self.is_whole |= self.width == 1
        if spread.shift and spread.shift is not access and self.width * self.element.size == 16:
            self.straddles = facts.alignment(access) == self.width and self.memory not in facts.written
        if access in units.schedule.transient and self.width * self.element.size == 16:
            self.wide = replace(self.memory, base=self.memory, transient=True)

    def _below(self, index: ir.Value, limit: ir.Value) -> ir.Value:
        return self.build.apply("lt", *comparable(self.build, index, limit))

    def place(self, i: Index, j: Index, lane: int) -> tuple[ir.Value, ir.Value]:
        """The address of an element, and whether it is in the block and in the buffer."""
        build, address, guard = self.build, self.offset, self.units.holds(self.frame, i, j, lane)
        for elements, extent, stride in zip(self.indices, self.shape, self.strides, strict=True):
            index = elements(i, j, lane)
            guard = build.apply("and", guard, self._below(index, extent))
            address = build.apply("add", address, build.apply("mul", build.cast(index, self.units.index_type), stride))
        return address, guard

    def piece(self, i: Index, j: Index, first: int) -> Piece:
        units, build, width = self.units, self.build, self.width
        if self.is_whole:
            address, guard = self.place(i, j, first)
            return Piece(build.apply("div", address, width), guard, ir.FALSE, ir.FALSE)
        # From its last lane, since the first ones of a shifted row wrap around.
        axis, last, extent = self.frame.line_axis, first + width - 1, self.shape[self.axis]
        spread, register = self.frame[axis], (i, j)[axis]
        address = build.apply("sub", self.place(i, j, last)[0], width - 1)
        in_row = units.is_inside(self.frame[1 - axis], (i, j)[1 - axis])
        for at, (elements, limit) in enumerate(zip(self.indices, self.shape, strict=True)):
            if at != self.axis:
                in_row = units.all_of(in_row, self._below(elements(i, j, last), limit))
        end, limit = comparable(build, self.indices[self.axis](i, j, last), extent)
        is_split: ir.Value = ir.FALSE
        if spread.shift:
            is_split = build.apply("lt", units.unshifted(spread, register, first), units.shifts[spread.shift])
        meets = units.all_of(
            build.apply("lt", end, build.apply("add", limit, width - 1)), units.is_inside(spread, register, first)
        )
        meets = units.all_of(in_row, build.apply("or", meets, is_split))
        is_full = units.all_of(
            in_row, build.apply("lt", end, limit), build.apply("ge", end, width - 1), build.apply("not", is_split),
            units.is_inside(spread, register, last),
        )  # fmt: skip
        reach = width * (2 if self.straddles else 1) - 1
        fits = build.apply("lt", address, build.apply("sub", build.apply("max", self.end, reach), reach))
        if self.straddles:
            is_full = is_readable = units.all_of(is_full, fits)
        else:
            is_aligned = build.apply("eq", self._last_lane(i, j), width - 1)
            is_full, is_readable = units.all_of(is_full, is_aligned), units.all_of(meets, is_aligned, fits)
        return Piece(
            build.apply("div", address, width), is_full, units.all_of(meets, build.apply("not", is_full)), is_readable
        )

    def _last_lane(self, i: Index, j: Index) -> ir.Value:
        """Where a piece ends within one of the buffer's. They lie whole pieces apart, so a row's first tells."""
        axis = self.frame.line_axis
        address = self.place(i if axis else 0, 0 if axis else j, self.frame.lanes - 1)[0]
        return self.build.apply("rem", address, self.width)

    def _cut(self, low: ir.Value, high: ir.Value, last_lane: ir.Value) -> ir.Value:
        """The piece that ends at this lane of `high`, or `low` itself for its last lane. Both are packed."""
        build, words = self.build, types.lanes_of(low.type)
        parts, per_word = [*build.lanes(low), *build.lanes(high)], self.width // words
        skipped = build.cast(build.apply("rem", build.apply("add", last_lane, 1), self.width), types.U32)
        # A register cannot be chosen by a number, so they move down by each bit of it in turn.
        while (step := (len(parts) - words) // 2) > 0:
            moves = build.apply("ne", build.apply("and", skipped, step * per_word), 0)
            parts = [build.select(moves, later, part) for part, later in zip(parts, parts[step:], strict=False)]
        if per_word == 1:
            return build.line(parts[:words])
        bits = build.apply("mul", build.apply("rem", skipped, per_word), 32 // per_word)

        def funnelled(word: ir.Value, following: ir.Value) -> ir.Value:
            upper = build.apply("shl", build.apply("shl", following, 1), build.apply("sub", 31, bits))
            return build.apply("or", build.apply("shr", word, bits), upper)

        return build.line([funnelled(*pair) for pair in pairwise(parts)])

    def _packed(self, piece: ir.Value) -> ir.Value:
        """Narrow lanes as words, so that no unit waits for a load just to take it apart."""
        size = types.size_of(piece.type)
        is_narrow = self.element.size < 4 <= size and self.element is not types.BOOL
        return self.build.bitcast(piece, vector(types.U32, size // 4)) if is_narrow else piece

    def _load(self, index: ir.Value, guard: ir.Value, lanes: int, fill: ir.Value) -> ir.Value:
        build = self.build
        if self.units.loads_early:
            # WGSL's guarded load ends in a `select`, which would wait for it.
            held = build.declare(None, self._packed(self.units.splat(fill, lanes)))
            load = partial(build.load, vector(self.element, lanes), self.wide, index)
            self.units.when(guard, lambda: build.write(held, self._packed(load())))
            return build.read(held)
        loaded = self._packed(build.load(vector(self.element, lanes), self.wide, index, guard))
        if blocks.is_zero(fill):
            return loaded
        return build.select(guard, loaded, self._packed(self.units.splat(fill, lanes)))

    def _start(self, i: Index, j: Index, first: int, fill: ir.Value) -> Callable[[], ir.Value]:
        """Starts a piece's wide load, and gives what finishes it."""
        units, build, type_, piece = self.units, self.build, vector(self.element, self.width), self.piece(i, j, first)
        if self.is_whole:
            return partial(build.bitcast, self._load(piece.number, piece.is_full, self.width, fill), type_)
        # What lies beside a row's ends is read too and dropped, if nothing writes it. A second load would wait again.
        is_loaded = piece.is_full if self.memory in units.schedule.facts.written else piece.is_readable
        held = build.declare(None, self._load(piece.number, is_loaded, self.width, fill))
        high = self._load(units.add(piece.number, 1), is_loaded, self.width, fill) if self.straddles else None

        def lane(loaded: ir.Value, at: int) -> ir.Value:
            address, guard = self.place(i, j, first + at)
            is_there = units.all_of(
                is_loaded, build.apply("eq", address, units.add(units.times(piece.number, self.width), at))
            )
            alone = build.load(self.element, self.memory, address, units.all_of(guard, build.apply("not", is_there)))
            return build.select(guard, build.select(is_there, build.lane(loaded, at), alone), fill)

        def by_lanes() -> None:
            loaded = build.bitcast(build.read(held), type_)
            build.write(held, self._packed(build.line([lane(loaded, at) for at in range(self.width)])))

        def finish() -> ir.Value:
            if high:
                build.write(held, self._cut(build.read(held), high, self._last_lane(i, j)))
            units.when(piece.is_partial, by_lanes)
            return build.bitcast(build.read(held), type_)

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

    def scatter(self, values: Elements, adds: bool, owns: ir.Value | None = None) -> None:
        """`owns` says whether this unit writes, where each plane has a window of its own."""
        units, build, owns = self.units, self.build, owns or self.units.owns(self.frame)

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
                piece, part = self.piece(i, j, first), units.part(line, first, self.width)
                build.store(self.wide, piece.number, units.all_of(piece.is_full, owns), part)
                units.when(piece.is_partial, partial(by_lanes, i, j, first, line))

        units.each(self.frame, store)
