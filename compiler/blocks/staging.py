"""Fills tiles by the units' own loads and stores, or by `cp.async`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from cubec.compiler.blocks import frames
from cubec.compiler.blocks.facts import sources_of
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.tiles import PIECE_BYTES, Tile
from cubec.compiler.blocks.units import Elements, Index
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, shape_of
from cubec.compiler.passes.memory import vector

_CACHE_LINE_BYTES = 128


class Stage(NamedTuple):
    """Where a tile lies now. `starts` is the position in its value of its first element, on each axis that has one."""

    tile: Tile
    memory: ir.Memory
    base: ir.Value
    starts: tuple[ir.Value | None, ir.Value | None] = None, None

    def part(self, first_k: ir.Value) -> Stage:
        return self._replace(starts=(None, first_k) if self.tile.k_axis else (first_k, None))


class Stager:
    def __init__(self, values: Evaluator, library: Library) -> None:
        self.values, self.library, self.units, self.build = values, library, values.units, values.build
        self.schedule, self.facts = values.schedule, values.facts

    def fill(self, stage: Stage) -> None:
        """Its readers must touch it first."""
        copier = self.copier(stage)
        finish = copier or self.begin(stage)
        self.units.touch(stage.memory, "write")
        finish()
        if copier:
            self.library.call("ampere", "commit_copies")
            self.library.call("ampere", "wait_for_copies", 0)
        self.publish(stage.tile)

    def publish(self, tile: Tile) -> None:
        if tile.swizzle:
            self.library.call("tma", "fence_shared")

    def begin(self, stage: Stage, is_early: bool = False) -> Callable[[], None]:
        """Reads what goes into a tile, and gives what writes it. If it `is_early`, it is held until then."""
        value, units = stage.tile.value, self.units
        frame = self._copy_frame(stage)
        if not self.facts.is_pure(value):
            home = self.schedule.frames[value]
            held = self.values.elements(value, home)
            return lambda: self._write_held(stage, frame, home, held)
        with self.values.reloading():
            units.loads_early = is_early
            elements = self.values.elements(value, frame)
            units.loads_early = False
        elements = units.kept(frame, element_of(value), elements).get if is_early else elements

        def padded(i: Index, j: Index, _: int | None) -> ir.Value:
            line = elements(i, j, None)
            if self.schedule.is_copy(stage.tile) or all(spread.whole is None for spread in frame):
                return line
            zero = self.build.constant(element_of(value), 0)
            return units.padded(line, frame.lanes, lambda at: units.holds(frame, i, j, at), zero)

        def place(i: Index, j: Index, lane: int) -> tuple[tuple[ir.Value, ir.Value], ir.Value]:
            return self._within(frame, i, j, lane), units.holds(frame, i, j, lane, in_whole=False)

        return lambda: self._write(stage, frame, padded, place, is_whole=True)

    def _within(self, frame: Frame, i: Index, j: Index, lane: int) -> tuple[ir.Value, ir.Value]:
        return self.units.local(frame.rows, i, lane % frame.rows.lanes), self.units.local(
            frame.columns, j, lane % frame.columns.lanes
        )

    def _copy_frame(self, stage: Stage) -> Frame:
        """It covers the tile."""
        tile, target = stage.tile, self.units.target
        axis, sources = self.schedule.natural_axis(tile.value), sources_of([tile.value])
        loads = [each for each in sources if isinstance(each, blocks.Gather) and min(shape_of(each)) > 1]
        lanes = target.vector_bytes // max(element_of(tile.value).size, 4 if target.is_cpu else 1)
        is_loaded = bool(not target.is_cpu and self.facts.is_pure(tile.value) and loads)
        if is_loaded and tile.swizzle and axis != tile.inner:
            frame = frames.across_lines(tile.shape, tile.inner, self.units.count, gcd(lanes, tile.shape[tile.inner]))
        else:
            if is_loaded and not any(each.tensor or len(each.indices) == 1 for each in loads):
                lanes = min(lanes, *map(self.facts.alignment, loads))
            lanes = gcd(lanes, tile.shape[axis])
            team = self.schedule.plane
            if not all(self.facts.is_positional(index) for load in loads for index in load.indices):
                # Each row costs a lookup. With only a cache line's worth of units along one, a unit has fewer rows.
                team = min(team, _CACHE_LINE_BYTES // (lanes * element_of(tile.value).size))
            frame = frames.in_lines(tile.shape, axis, self.units.count, lanes, team)
        rows, columns = (
            replace(
                spread,
                start=start,
                whole=extent if extent % spread.extent or (not start and extent < spread.extent) else None,
            )
            for spread, start, extent in zip(frame, stage.starts, shape_of(tile.value), strict=True)
        )
        return Frame(rows, columns)

    def _write_held(self, stage: Stage, cover: Frame, frame: Frame, elements: Elements) -> None:
        units, build, tile = self.units, self.build, stage.tile

        def outside(i: Index, j: Index, lane: int) -> tuple[tuple[ir.Value, ir.Value], ir.Value]:
            is_outside = build.apply("not", units.holds(cover, i, j, lane))
            return self._within(cover, i, j, lane), units.all_of(
                units.holds(cover, i, j, lane, in_whole=False), is_outside
            )

        def place(i: Index, j: Index, lane: int) -> tuple[tuple[ir.Value, ir.Value], ir.Value]:
            guard, position = units.holds(frame, i, j, lane), list(units.positions(frame, i, j, lane))
            for axis, start in enumerate(stage.starts):
                if start:
                    position[axis] = build.apply("sub", position[axis], start)
                    guard = units.all_of(guard, build.apply("lt", position[axis], tile.shape[axis]))
            return (position[0], position[1]), guard

        def is_whole(lines: Frame) -> bool:
            axis = lines.line_axis
            return (
                not lines[axis].shift
                and shape_of(tile.value)[axis] % lines.lanes == tile.shape[axis] % lines.lanes == 0
            )

        if any(spread.whole for spread in cover):
            zero = build.constant(vector(tile.element, cover.lanes), 0)
            self._write(stage, cover, lambda *_: zero, outside, is_whole(cover))
        self._write(stage, frame, elements, place, is_whole(frame))

    def _write(
        self, stage: Stage, frame: Frame, elements: Elements,
        place: Callable[[Index, Index, int], tuple[tuple[ir.Value, ir.Value], ir.Value]], is_whole: bool,
    ) -> None:  # fmt: skip
        """`place` gives a lane's position in the tile, and whether to write it. If `is_whole`, a line's lanes agree."""
        units, build, tile = self.units, self.build, stage.tile
        is_wide = is_whole and frame.line_axis == tile.inner
        width = min(frame.lanes, tile.padding or PIECE_BYTES // tile.element.size) if is_wide else 1

        def store(i: Index, j: Index) -> None:
            line = build.cast(elements(i, j, None), tile.element)
            for first in range(0, frame.lanes, width):
                position, guard = place(i, j, first)
                index = build.apply("div", units.add(stage.base, tile.index(build, position)), width)
                build.store(stage.memory, index, units.all_of(guard, units.owns(frame)), units.part(line, first, width))

        units.each(frame, store)

    def copier(self, stage: Stage) -> Callable[[], None] | None:
        """What starts `cp.async` on the tile, if that can fill it."""
        units, build, tile = self.units, self.build, stage.tile
        if "async_copy" not in units.target.features or not self.schedule.is_copy(tile):
            return None
        frame = self._copy_frame(stage)
        if frame.line_axis != tile.inner:
            return None
        assert isinstance(tile.value, blocks.Gather)
        with self.values.reloading():
            source = self.values.accessor(tile.value, frame)
        width, size = source.width, source.width * tile.element.size
        if not source.is_whole or size < 4 or (tile.padding and tile.padding % width):
            return None

        def copy(i: Index, j: Index) -> None:
            for first in range(0, frame.lanes, width):
                index, is_wanted, *_ = source.piece(i, j, first)
                to = build.apply(
                    "div", units.add(stage.base, tile.index(build, self._within(frame, i, j, first))), width
                )
                item, start = vector(tile.element, width), units.number(0)
                arguments = (
                    self.library.slice(stage.memory, item, start, True),
                    to,
                    self.library.slice(source.memory, item, start),
                    index,
                    is_wanted,
                )
                is_own = units.all_of(units.holds(frame, i, j, first, in_whole=False), units.owns(frame))
                units.when(is_own, lambda: self.library.call("ampere", "copy_async", *arguments))  # noqa: B023

        units.copied.add(tile)
        return lambda: units.each(frame, copy)
