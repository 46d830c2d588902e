"""Multiplies tiles: by wgmma, by an instruction of `std::mma`, or in plain registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks import engines
from cubec.compiler.blocks.engines import GROUP_PLANES, MMA_SYNC, WGMMA_COLUMNS
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.library import Held, Library
from cubec.compiler.blocks.staging import Stage
from cubec.compiler.blocks.tiles import Multiplication
from cubec.compiler.blocks.units import Elements, Index, Storage, Units
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block
from cubec.compiler.lower.places import Cell, Run
from cubec.compiler.passes.memory import vector
from cubec.compiler.types import U32, Scalar

# The rows of sums that an inner loop keeps in registers, where blocks are arrays.
_STRIP = 6
_PLAIN_OPERATIONS = frozenset({"add", "sub", "mul", "div", "neg", "splat"})
_UNROLLED_DEPTH = 16


class Operand(NamedTuple):
    stage: Stage
    # In the tile.
    k_axis: int

    def start(self, units: Units, across: ir.Value, k: Index, further: int = 0, deeper: int = 0) -> ir.Value:
        """The last two are added as one constant. Neither may carry into the tile's next column."""
        tile, start = self.stage.tile, self.stage.base
        for pair in (across, k), (further, deeper):
            position = [units.number(each) for each in pair[:: 1 if self.k_axis else -1]]
            start = units.add(start, tile.start(units.build, position[1 - tile.inner], position[tile.inner]))
        return start

    @property
    def is_k_major(self) -> bool:
        return self.stage.tile.inner == self.k_axis


class Sums(Storage):
    """In an array for each matrix instruction, in the order that it has them."""

    def __init__(self, library: Library, frame: Frame, element: Scalar, name: str | None, has_groups: bool) -> None:
        self.library, self.has_groups = library, has_groups
        super().__init__(library.units, frame, element, name)

    def allocate(self) -> None:
        instruction, (rows, columns) = self.units.schedule.instruction, self.frame
        assert instruction
        self.height = instruction.registers(0)
        self.width = WGMMA_COLUMNS // 8 if self.has_groups else instruction.registers(1)
        self.arrays: dict[tuple[int, int], Held] = {}
        # Registers of padding that have a value. The instructions need one, and any will do.
        self._padding: set[tuple[Index, Index]] = set()
        for i in range(0, rows.registers, self.height):
            for j in range(0, columns.registers, self.width):
                count = self.height * min(self.width, columns.registers - j) * columns.lanes
                type_ = types.Array(self.element, count)
                if instruction is MMA_SYNC and not self.has_groups:
                    type_ = types.Array(types.Array(self.element, count // 2), 2)
                self.arrays[i, j] = self.library.local(type_, self.name or "sums")
                self._cells(i, j)[0][0].in_ptx = self.has_groups

    def _cells(self, i: Index, j: Index) -> list[tuple[ir.Memory, ir.Value]]:
        assert isinstance(i, int) and isinstance(j, int)
        place = self.arrays[i - i % self.height, j - j % self.width].place
        while isinstance(place, Run):
            place = place.first
        assert isinstance(place, Cell)
        first = (j % self.width * self.height + i % self.height) * self.frame.lanes
        return [(place.memory, self.units.number(first + lane)) for lane in range(self.frame.lanes)]

    def line(self, i: Index, j: Index) -> ir.Value:
        return self.build.from_lanes(self.type, [self.build.load(self.element, *cell) for cell in self._cells(i, j)])

    def put(self, i: Index, j: Index, line: ir.Value) -> None:
        if (i, j) in self._padding:
            return
        self._padding |= {(i, j)} if self.frame.is_padding(i, j) else set()
        for cell, lane in zip(self._cells(i, j), self.build.lanes(line), strict=True):
            self.build.store(*cell, ir.TRUE, lane)

    def wait(self, pending: int = 0) -> None:
        for array in self.arrays.values():
            self.library.call("hopper", "wait", array.borrowed(), pending)


class Fragments:
    """Rounded sums as a left operand: for each 16 rows, an array of four words for each instruction."""

    def __init__(self, library: Library, frame: Frame) -> None:
        self.library, self.frame = library, frame
        steps = types.Array(types.Array(U32, 4), -(-frame.columns.registers // 2))
        self.rows = {i: library.local(steps, "fragment") for i in range(0, frame.rows.registers, 2)}

    def fill(self, elements: Elements) -> None:
        units, build, places = self.library.units, self.library.units.build, self.library.places
        for i, j in itertools.product(self.rows, range(0, self.frame.columns.registers, 2)):
            array = self(i, 8 * j)
            assert isinstance(array.place, Run)
            for at in range(4):
                pair, inside = (
                    elements(i + at % 2, j + at // 2, None),
                    partial(units.is_inside, self.frame.columns, j + at // 2),
                )
                word = build.bitcast(
                    build.line([build.apply("select", inside(lane), units.lane(pair, lane), 0) for lane in (0, 1)]), U32
                )
                # With a name it is computed here. Between two wgmma, it would make the second wait for the first.
                word.name, word.stated = "pair", True
                places.write(places.item(array.place, at), word)

    def __call__(self, i: int, k: int) -> Held:
        """By the first register of its rows, and its first k."""
        steps = self.rows[i]
        assert isinstance(steps.place, Run)
        return Held(steps.type.parts[0], self.library.places.item(steps.place, k // 16))


Left = Operand | Fragments


def start_wgmma(library: Library, plan: Multiplication, sums: Sums, left: Left, right: Operand, adds: bool) -> None:
    """One batch, which the caller waits for."""
    units, build, size = library.units, library.units.build, GROUP_PLANES * MMA_SYNC.plane
    first = build.apply("mul", units.group, size)

    def tile(operand: Operand, side: int, register: int) -> tuple[Held, types.Known]:
        spread, tile = sums.frame[side], operand.stage.tile
        start = operand.start(units, units.base(spread, first), 0, spread.offset(register))
        form = operand.is_k_major, tile.swizzle, tile.rows * tile.swizzle
        return library.slice(operand.stage.memory, tile.element, start), types.Known(
            library.type("hopper", "Arrangement"), form
        )

    for array in sums.arrays.values():
        library.call("hopper", "fence_sums", array.borrowed())
    for (i, j), array in sums.arrays.items():
        other, accumulate = tile(right, 1, j), ir.TRUE if adds else ir.FALSE
        if isinstance(left, Operand):
            library.call("hopper", "multiply", array.borrowed(), *tile(left, 0, i), *other, plan.chunk, accumulate)
        else:
            steps = left.rows[i].borrowed(False)
            library.call("hopper", "multiply_from_registers", array.borrowed(), steps, *other, accumulate)
    library.call("hopper", "commit")


def by_instruction(
    library: Library, plan: Multiplication, sums: Sums, left: Left, right: Operand, first_k: int
) -> None:
    """`first_k` is where the tiles start in a left operand that is in registers."""
    units, build, instruction = library.units, library.units.build, library.units.schedule.instruction
    assert instruction
    owner = library.type(
        instruction.module, instruction.name, *[plan.element, sums.element][: 1 + (instruction is not MMA_SYNC)]
    )
    lanes = engines.tile_lanes(instruction, plan.element)
    inputs, plane = library.associated(owner, "Inputs"), build.apply("and", units.unit, -instruction.plane)

    def loaded(operand: Operand, side: int, register: int, k: int) -> Held:
        spread, fragment = sums.frame[side], library.local(inputs, "fragment")
        start = operand.start(units, units.base(spread, plane), 0, spread.offset(register), k)
        tile = library.slice(operand.stage.memory, types.Line(plan.element, lanes), units.number(0))
        where = build.apply("div", start, lanes), operand.stage.tile.pitch // lanes, operand.is_k_major
        library.call(owner, "load_right_tile" if side else "load_tile", fragment.borrowed(), tile, *where)
        return fragment

    for k in range(0, plan.chunk, plan.step):
        rows = {
            i: loaded(left, 0, i, k) if isinstance(left, Operand) else left(i, first_k + k)
            for i in sorted({i for i, _ in sums.arrays})
        }
        for j in sorted({j for _, j in sums.arrays}):
            column = loaded(right, 1, j, k)
            for i, row in rows.items():
                library.call(
                    owner, "multiply_add", sums.arrays[i, j].borrowed(), row.borrowed(False), column.borrowed(False)
                )


def _lines_in_a_strip(units: Units) -> int:
    """PoCL may use AVX-512's 32 registers only for plain arithmetic. Otherwise such a line takes two of 16."""
    if units.target.vector_bytes < 64:
        return 2

    def is_plain(node: ir.Value) -> bool:
        is_other = isinstance(node, ir.Operation) and node.operation not in _PLAIN_OPERATIONS
        return element_of(node) in (types.F32, types.F64) and not (is_other or isinstance(node, blocks.Each))

    values = [*units.schedule.held, *(tile.value for tile in units.schedule.tiles)]
    return 4 if all(is_plain(each) for each in values if is_block(each)) else 1


def in_registers(units: Units, plan: Multiplication, sums: Storage, left: Operand, right: Operand) -> None:
    """Each unit adds outer products to its own sums. Where those are an array, it takes a few registers at a time."""
    build, (rows, columns), element = units.build, sums.frame, plan.element
    height, width = rows.registers, columns.registers
    if units.schedule.is_rolled:
        width = max(size for size in range(1, _lines_in_a_strip(units) + 1) if width % size == 0)
        height = min(height, _STRIP)
    # A CPU multiplies by a scalar straight from memory.
    run = min(plan.step, left.stage.tile.padding) if left.is_k_major and not units.target.is_cpu else 1

    def read(side: int, register: Index, k: Index, lanes: int) -> ir.Value:
        """What is constant of the index is added last, where it costs nothing."""
        operand, spread = (left, right)[side], sums.frame[side]
        across, further = (
            (units.base(spread), spread.offset(register))
            if isinstance(register, int)
            else (units.position(spread, register), 0)
        )
        varying, deeper = (0, k) if isinstance(k, int) else (k, 0)
        fixed = operand._replace(stage=operand.stage._replace(base=units.number(0))).start(
            units, units.number(further), deeper
        )
        index = units.add(*(build.apply("div", each, lanes) for each in (operand.start(units, across, varying), fixed)))
        return build.load(vector(element, lanes), operand.stage.memory, index)

    def part(down: Sequence[Index], along: Sequence[Index]) -> None:
        totals = [[build.declare("sum", sums.line(i, j)) for j in along] for i in down]

        def step(number: Index) -> None:
            for first in range(0, plan.step, run):
                factors = [read(0, i, units.times(number, plan.step, first), run) for i in down]
                for at in range(run):
                    lines = [read(1, j, units.times(number, plan.step, first + at), columns.lanes) for j in along]
                    for factor, row in zip(factors, totals, strict=True):
                        scalar = units.splat(units.lane(factor, at), columns.lanes)
                        for line, total in zip(lines, row, strict=True):
                            build.write(total, build.apply("add", build.read(total), build.apply("mul", scalar, line)))

        (units.repeat if plan.chunk <= _UNROLLED_DEPTH else units.loop)(plan.chunk // plan.step, step)
        for i, row in zip(down, totals, strict=True):
            for j, total in zip(along, row, strict=True):
                sums.put(i, j, build.read(total))

    def strip(j: Index) -> None:
        along = [units.times(j, width, at) for at in range(width)]
        count, rest = divmod(rows.registers, height)
        units.loop(count, lambda i: part([units.times(i, height, at) for at in range(height)], along))
        if rest:
            part(range(rows.registers - rest, rows.registers), along)

    build.fast_math = False
    units.loop(columns.registers // width, strip)
