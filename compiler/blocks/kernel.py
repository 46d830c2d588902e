"""The whole of a cube's work: which blocks it takes, and which of its units produce and which consume."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cubec.compiler import typed, types
from cubec.compiler.blocks import early, ordering, raising, reuse
from cubec.compiler.blocks.consumer import Consumer
from cubec.compiler.blocks.facts import Facts
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.normalise import normalise
from cubec.compiler.blocks.schedule import Schedule, schedule
from cubec.compiler.blocks.steps import last_block
from cubec.compiler.blocks.streams import CONSUMERS, Producer, Ring
from cubec.compiler.blocks.tiles import Tile
from cubec.compiler.blocks.units import EndOfBlock, Units, Width
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.check.modules import Program
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.limits import COMPILER_LOCK
from cubec.compiler.lower.kernel import LoweredKernel
from cubec.compiler.specialisation import Specialisation
from cubec.compiler.targets import Target

# What a producer's group keeps and what each other group then has, of a processor's 512 registers a lane.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


@dataclass
class Distributed:
    body: ir.Block
    # What goes through shared memory, beside the tiles.
    trips: list[tuple[Span, str]]
    # The tiles that `cp.async` fills.
    copied: set[Tile]
    widths: list[Width]


class BlockKernel:
    def __init__(
        self, program: Program, kernel: typed.Kernel, lowered: LoweredKernel, wanted: Specialisation, target: Target
    ) -> None:
        self.program, self.kernel, self.lowered, self.wanted = program, kernel, lowered, wanted
        body = normalise(lowered.body, kernel.block, kernel.function.span)
        self.schedule: Schedule = schedule(Facts(body, kernel.block), kernel, target)

    def as_unit_kernel(self) -> typed.Kernel:
        kernel = replace(self.kernel, cube_dim=(self.schedule.cube_dim, 1, 1), resident=self.schedule.resident)
        return raising.as_unit_kernel(kernel, self.distribute(keeps_primitives=True).body)

    def distribute(self, keeps_primitives: bool = False) -> Distributed:
        """The IR of one unit."""
        plan, bits = self.schedule, self.wanted.index_bits
        units = Units(SimplifyingBuilder(), plan, types.UNSIGNED[bits], self.kernel.function.span)
        with COMPILER_LOCK:
            _Cube(self, Library(self.program.parse, units, keeps_primitives)).write()
        body = reuse.share_arrays(units.build.block) if plan.target.is_cpu else units.build.block
        return Distributed(body, list(dict.fromkeys(units.trips)), units.copied, units.widths)


class _Cube:
    def __init__(self, kernel: BlockKernel, library: Library) -> None:
        self.kernel, self.library, self.units, self.build = kernel, library, library.units, library.units.build
        self.schedule = kernel.schedule
        self.memories = {
            tile: ir.Memory(tile.name, "shared", tile.element, tile.stages * tile.length)
            for tile in self.schedule.tiles
        }
        self.rings = {tile: Ring(library, tile, self.memories[tile]) for tile in self.schedule.streams}

    def write(self) -> None:
        units, build = self.units, self.build
        if self.rings:

            def prepare() -> None:
                for ring in self.rings.values():
                    ring.call("init", units.number(units.count // 32))

            units.when(build.apply("eq", units.unit, units.count), prepare)
            build.emit(ir.Collective(types.UNIT, "sync_cube", (), units.span))
            build.branch(build.apply("ge", units.group, self.schedule.groups), units.span, self._produce, self._consume)
        else:
            self._consume()

    def _produce(self) -> None:
        if self.schedule.groups > 1:
            self.library.call("hopper", "release_registers", _REGISTERS[self.schedule.groups][0])
        is_producer = self.build.apply("eq", self.units.unit, self.units.count)

        def produce() -> None:
            producer = Producer(self.library, self.rings)
            self._jobs(producer, partial(producer.block, self.schedule.facts.body))

        self.units.when(is_producer, produce)

    def _consume(self) -> None:
        units, build = self.units, self.build
        build.assume(build.apply("lt", units.unit, units.count), True)
        if self.rings and self.schedule.groups > 1:
            self.library.call("hopper", "claim_registers", _REGISTERS[self.schedule.groups][1])
        if any(plan.engine == "wgmma" for plan in self.schedule.products.values()):
            # Here, so that every product can use the one broadcast.
            _ = units.group
        consumer = Consumer(self.library, self.memories, self.rings)

        def job() -> None:
            early.shift_rows(consumer)
            is_idle = units.for_all(early.is_idle(consumer)) if early.can_idle(self.schedule) else ir.FALSE
            body = self.schedule.facts.body
            build.branch(is_idle, units.span, lambda: early.Idler(consumer).block(body), lambda: consumer.block(body))
            build.block += [] if build.ended else [EndOfBlock()]

        self._jobs(consumer, job)
        if consumer.drain and not build.ended:
            consumer.drain.flush()
        ordering.place_barriers(build.block, self._barrier)

    def _barrier(self) -> ir.Block:
        block = ir.Block()
        with self.build.inside(block):
            if self.rings:
                self.library.call("ampere", "sync_named", self.units.number(CONSUMERS), self.units.count)
            elif self.units.count > 1:
                self.build.emit(ir.Collective(types.UNIT, "sync_cube", (), self.units.span))
        return block

    def _jobs(self, values: Evaluator, work: Callable[[], None]) -> None:
        build, lowered, size = self.build, self.kernel.lowered, self.units.index_type
        count, first = values.value(lowered.extents[0]), self._cube_number()

        def job(number: ir.Value) -> None:
            values.numbers = self._block_numbers(
                values, build.apply("sub", build.apply("sub", count, 1), number) if self.schedule.is_uneven else number
            )
            work()

        if self.schedule.resident_cubes:
            build.count(
                first,
                count,
                build.cast(build.position("cubes_x", self.schedule.resident_cubes, 1), size),
                self.units.span,
                job,
            )
        else:
            self.units.when(
                build.apply("lt", first, count) if self.kernel.wanted.folded else ir.TRUE, lambda: job(first)
            )

    def _cube_number(self) -> ir.Value:
        build, most = self.build, self.schedule.target.max_cubes

        def hardware(which: str, highest: int, lowest: int = 0) -> ir.Value:
            return build.cast(build.position(which, highest, lowest), self.units.index_type)

        number = hardware("cube_x", most[0] - 1)
        if not self.kernel.wanted.folded:
            return number
        layer = build.apply("mul", hardware("cube_z", most[2] - 1), hardware("cubes_y", most[1], 1))
        row = build.apply("add", layer, hardware("cube_y", most[1] - 1))
        return build.apply("add", build.apply("mul", row, hardware("cubes_x", most[0], 1)), number)

    def _block_numbers(self, values: Evaluator, job: ir.Value) -> list[ir.Value]:
        build, sizes = self.build, self.kernel.kernel.block
        extents = values.all(self.kernel.lowered.extents[1:])
        counts = [
            build.apply("add", build.apply("div", build.apply("sub", build.apply("max", extent, 1), 1), size), 1)
            for extent, size in zip(extents, sizes, strict=True)
        ]
        numbers: list[ir.Value] = []
        if len(counts) > 1 and self.schedule.band > 1:
            (rows, columns), counts = counts[-2:], counts[:-2]
            area, band = build.apply("mul", rows, columns), build.apply("min", rows, self.schedule.band)
            within, job = build.apply("rem", job, area) if counts else job, build.apply("div", job, area)
            top = build.apply("mul", build.apply("div", within, build.apply("mul", band, columns)), band)
            within, height = (
                build.apply("sub", within, build.apply("mul", top, columns)),
                build.apply("min", band, build.apply("sub", rows, top)),
            )
            numbers = [build.apply("add", top, build.apply("rem", within, height)), build.apply("div", within, height)]
        for axis in reversed(range(len(counts))):
            numbers.insert(0, build.apply("rem", job, counts[axis]) if axis else job)
            job = build.apply("div", job, counts[axis])
        for number, size in zip(numbers, sizes, strict=True):
            build.assume(build.apply("le", number, last_block(self.units.index_type.bits, size)), True)
        return numbers
