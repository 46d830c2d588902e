"""Chooses the shape of the cubes that tile a launch `over` several axes."""

from __future__ import annotations

from collections.abc import Sequence

from cubec.compiler import typed
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.proving import ProvingBuilder
from cubec.compiler.ir.static import repeats
from cubec.compiler.ir.streaming import computes_in_loops
from cubec.compiler.targets import Target

# There a cube is a loop that ends with the shape, so idle units cost nothing.
_ON_A_CPU = 2048, 4
# A plane reads whole lines of the cache, and its neighbours below find theirs loaded.
_USUAL = 32, 8
# Where memory also runs along the other axis, a plane must fill sectors in both directions.
_CROSSWISE = 8, 32
# Units that loop end at different times, and a small cube gives its place up sooner. Close units branch alike.
_COMPUTING, _LOOPING = (16, 8), (32, 4)


def cube_shape(
    kernel: typed.Kernel, target: Target, body: ir.Block, coordinates: Sequence[ir.Value]
) -> tuple[int, int, int]:
    """As `abi.Plan` has it."""
    x, y, z = kernel.cube_dim
    if kernel.hinted_units:
        return (x, y * z, 1) if len(coordinates) == 2 else (x, y, z)
    if target.is_cpu:
        return *_ON_A_CPU, 1
    if repeats(body):
        x, y = _COMPUTING if computes_in_loops(body) else _LOOPING
    else:
        x, y = _CROSSWISE if is_crosswise(body, *coordinates[:2]) else _USUAL
    return min(x, target.max_cube_dim), max(min(y, target.max_cube_dim // x), 1), 1


def is_crosswise(body: ir.Block, x: ir.Value, y: ir.Value) -> bool:
    """Whether units that are neighbours along `y` are so in some buffer, as in a transpose."""
    algebra = ProvingBuilder()
    accesses = (each for each in ir.walk(body) if isinstance(each, ir.Load | ir.Store))
    forms = (algebra.form(each.index) for each in accesses if each.memory.space == "buffer")
    return any(algebra.number(x) in it.unknowns and it.slope(algebra.number(y)) == Polynomial.of(1) for it in forms)
