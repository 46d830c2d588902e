"""Recognises constant lines, which the IR builds from constant scalars."""

import math

from cubec.compiler.ir import nodes as ir


def constant_lanes(value: ir.Value) -> list[float] | None:
    """The lanes of a constant scalar or line, and None for any other value."""
    is_line = isinstance(value, ir.Operation) and value.operation in ("line", "splat")
    lanes = value.inputs if is_line else (value,)
    constants = [lane.value for lane in lanes if isinstance(lane, ir.Constant)]
    return constants if len(constants) == len(lanes) else None


def divides_exactly(divisor: ir.Value) -> bool:
    """Whether it is a power of two, where even a rough reciprocal is exact."""
    lanes = constant_lanes(divisor)
    return bool(lanes and all(abs(math.frexp(each)[0]) == 0.5 and 2.0**-126 <= abs(each) <= 2.0**126 for each in lanes))
