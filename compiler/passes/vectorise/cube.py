"""Runs the units of a cube in a loop."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.types import U32, U64, scalar_of


class Cube(NamedTuple):
    shape: tuple[int, int, int]
    # Where cubes tile a shape: its last extent and the one before, past which units are idle.
    limits: tuple[ir.Value, ...]
    span: Span

    def splits_unit(self, value: ir.Value, by: str) -> bool:
        """Whether it is the unit's row in the cube, by `div`, or its place in that row, by `rem`."""
        if not (isinstance(value, ir.Operation) and value.operation == by):
            return False
        unit, divisor = value.operands
        if isinstance(unit, ir.Operation) and unit.operation == "cast" and unit.type is U64:
            unit = unit.operands[0]
        return is_unit(unit) and ir.is_constant(divisor, self.shape[0])


def is_unit(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Position) and statement.which == "unit"


class UnitLoop(Rewriter):
    """Each round is one unit, or in a subclass `width` of them."""

    def __init__(self, cube: Cube, width: int = 1) -> None:
        super().__init__()
        self.cube, self.width = cube, width
        # Of the round's first unit.
        self.row = self.column = self.build.constant(U32, 0)

    def run(self, block: ir.Block) -> ir.Block:
        def one_row(row: ir.Value) -> None:
            self.row = row
            self._repeat("column", 0, self.cube.shape[0], self.width, one_round)

        def one_round(column: ir.Value) -> None:
            self.column = column
            self.units(block)

        self._repeat("row", 1, prod(self.cube.shape[1:]), 1, one_row)
        return self.build.block

    def units(self, body: ir.Block) -> None:
        self.block(body)

    def _repeat(self, name: str, axis: int, count: int, step: int, fill: Callable[[ir.Value], None]) -> None:
        build, zero, end = self.build, self.build.constant(U32, 0), self.build.constant(U32, count)
        if count == 1 and axis:
            return fill(zero)
        if self.cube.limits and count == self.cube.shape[axis]:
            limit = self.value(self.cube.limits[axis])
            cube = build.cast(build.position(f"cube_{'xy'[axis]}", U32.highest), scalar_of(limit.type))
            end = build.cast(build.apply("min", build.apply("sub", limit, build.apply("mul", cube, count)), count), U32)

        def counted(counter: ir.Counter) -> None:
            counter.name, counter.multiple = f"unit_{name}", step
            fill(counter)

        build.count(zero, end, build.constant(U32, step), self.cube.span, counted, stays_rolled=True)

    def first_unit(self) -> ir.Value:
        return self.build.apply("add", self.build.apply("mul", self.row, self.cube.shape[0]), self.column)

    def position(self, old: ir.Position) -> ir.Value | None:
        return self.first_unit() if is_unit(old) else super().position(old)

    def operation(self, old: ir.Operation) -> ir.Value | None:
        for by, part in ("div", self.row), ("rem", self.column):
            if self.cube.splits_unit(old, by):
                return self.build.cast(part, scalar_of(old.type))
        return super().operation(old)
