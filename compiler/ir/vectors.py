"""The accesses of a kernel whose units are the lanes of lines, on a CPU.

Their indices count scalars, whatever the memory's cells. A plain `Load` or `Store` may also have a line of indices and
a line of guards, and is then a gather or a scatter.
"""

from __future__ import annotations

from cubec.compiler import arithmetic
from cubec.compiler.ir.nodes import Constant, Load, Store, Value
from cubec.compiler.types import I32, I64, scalar_of


class SpacedLoad(Load):
    """Its lanes lie `step` apart from `index` on. With a step of 1, the guard may be a line. Otherwise it is true."""

    step: Value


class SpacedStore(Store):
    step: Value


def signed(step: Value) -> int:
    """A constant step, which may go backwards."""
    assert isinstance(step, Constant)
    return int(arithmetic.wrap(I64 if scalar_of(step.type).bits == 64 else I32, step.value))
