"""Runs a mapped function on whole lines, for a CPU."""

from __future__ import annotations

from collections.abc import Callable

from cubec.compiler import types
from cubec.compiler.blocks.flattening import Flattener, can_flatten
from cubec.compiler.blocks.units import Units
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir


def can_lift(node: blocks.Each) -> bool:
    """An early return is there to save work, so it is kept."""
    inner = list(ir.walk(node.body))
    own = {each.variable for each in inner if isinstance(each, ir.Declare)}
    return bool(node.results) and all(
        can_flatten(each)
        and not isinstance(each, ir.Scope)
        and not (isinstance(each, ir.Read) and each.variable not in own)
        for each in inner
    )


class Lifter(Flattener):
    def __init__(self, units: Units, lanes: int, outer: Callable[[ir.Value], ir.Value]) -> None:
        super().__init__(units.build, outer)
        self.units, self.lanes = units, lanes

    def value(self, old: ir.Value) -> ir.Value:
        return self.units.splat(super().value(old), self.lanes)

    def operation(self, name: str, element: types.Scalar, *operands: ir.Value) -> ir.Value:
        return self.build.operation(name, types.Line(element, self.lanes), operands)
