"""Starts a loop's loads some rounds early: into a ring of tiles, or into the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.staging import Stage, Stager
from cubec.compiler.blocks.tiles import Tile
from cubec.compiler.blocks.units import Barrier, Index
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block


def later_counter(
    values: Evaluator, loop: ir.For, counter: ir.Value, end: ir.Value, rounds: Index
) -> tuple[ir.Value, ir.Value]:
    """Whether there is a round this far on, and its counter if there is."""
    build, element = values.build, element_of(counter)
    distance = build.apply("mul", values.value(loop.step), build.cast(values.units.number(rounds), element))
    left, needed = (
        build.cast(each, types.UNSIGNED[element.bits]) for each in (build.apply("sub", end, counter), distance)
    )
    return build.apply("gt", left, needed), build.apply("add", counter, distance)


@contextmanager
def _in_round(values: Evaluator, loop: ir.For, counter: ir.Value, wanted: Iterable[ir.Value]) -> Iterator[None]:
    """Meanwhile the scalars that these blocks need are those of another round."""
    now, values.values = values.values, values.values | {loop.counter: counter}
    for node in wanted:
        scalars = [
            each for each in values.facts.round_slice(node) if not (isinstance(each, ir.Value) and is_block(each))
        ]
        Evaluator.block(values, scalars)
    with values.reloading():
        yield
    values.values = now


def prefetch(values: Evaluator, library: Library, loop: ir.For, counter: ir.Value, end: ir.Value) -> None:
    """Asks for the next round's lines, so that the memory is busy while this round computes. It takes no registers."""
    loads = [load for load in values.schedule.prefetched if values.facts.parent[load] is loop]
    if not loads:
        return
    units, (exists, later) = values.units, later_counter(values, loop, counter, end, 1)

    def line(
        load: blocks.Gather, place: Callable[[Index, Index, int], tuple[ir.Value, ir.Value]], i: Index, j: Index
    ) -> None:
        address, guard = place(i, j, values.schedule.frames[load].lanes - 1)
        units.when(
            guard,
            partial(
                library.call, "ampere", "prefetch_unchecked", library.slice(load.memory, element_of(load), address)
            ),
        )

    def ask() -> None:
        with _in_round(values, loop, later, loads):
            for load in loads:
                frame = values.schedule.frames[load]
                units.each(frame, partial(line, load, values.accessor(load, frame).place))

    units.when(exists, ask)


class Ahead:
    """A ring that the units fill themselves. Each step fills the stage that the step before it read.

    A step is a round of the loop, or one part of k in a round. If a step's product `overlaps` the next, the stage
    is that of two steps before.
    """

    def __init__(
        self, stager: Stager, loop: ir.For, memories: dict[Tile, ir.Memory], start: ir.Value, end: ir.Value,
        overlaps: bool,
    ) -> None:  # fmt: skip
        self.stager, self.values, self.units, self.build = stager, stager.values, stager.units, stager.build
        self.loop, self.memories, self.end = loop, memories, end
        self.stages, self.parts = next((tile.stages, tile.parts) for tile in memories)
        # How many steps ahead it fills.
        self.depth = self.stages - 1 - overlaps
        self.slot = self.build.declare("stage", self.units.number(0))
        self.copies = "async_copy" in self.units.target.features

        def first_steps() -> None:
            for memory in memories.values():
                self.units.touch(memory, "write")
            for number in range(self.depth):
                for write in self._begin(start, self.units.number(number), number):
                    write()

        self.units.when(self.build.apply("lt", start, end), first_steps)

    def _stage(self, tile: Tile, slot: Index, part: ir.Value | None = None) -> Stage:
        stage = Stage(tile, self.memories[tile], self.units.number(self.units.times(slot, tile.length)))
        return (
            stage.part(self.units.number(self.units.times(part, tile.shape[tile.k_axis])))
            if part and self.parts > 1
            else stage
        )

    def _begin(self, counter: ir.Value, steps: ir.Value, slot: Index) -> list[Callable[[], None]]:
        """For the step this far after the first of a round. Past the end it just reads this round again."""
        build, writes = self.build, []
        exists, later = later_counter(self.values, self.loop, counter, self.end, build.apply("div", steps, self.parts))
        with _in_round(
            self.values, self.loop, build.select(exists, later, counter), [tile.value for tile in self.memories]
        ):
            for tile in self.memories:
                stage = self._stage(tile, slot, build.apply("rem", steps, self.parts))
                if copier := self.stager.copier(stage):
                    self.units.when(exists, copier)
                else:
                    writes.append(self.stager.begin(stage, is_early=True))
        if self.copies:
            self.stager.library.call("ampere", "commit_copies")
        return writes

    @contextmanager
    def step(self, part: Index = 0) -> Iterator[dict[Tile, Stage]]:
        """Gives the stages that are ready."""
        units, build, depth = self.units, self.build, self.depth
        if self.copies:
            self.stager.library.call("ampere", "wait_for_copies", depth - 1)
        self.stager.publish(max(self.memories, key=lambda tile: tile.swizzle))
        build.emit(Barrier())
        now, counter = build.read(self.slot), self.values.value(self.loop.counter)
        writes = self._begin(counter, units.add(part, depth), build.apply("rem", units.add(now, depth), self.stages))
        yield {tile: self._stage(tile, now) for tile in self.memories}
        if not build.ended:
            for write in writes:
                write()
            build.write(self.slot, build.apply("rem", units.add(now, 1), self.stages))
