"""On a CPU, runs a cube as one loop whose rounds are vectors of consecutive units."""

from __future__ import annotations

from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.passes.prune import prune
from cubec.compiler.passes.split_lines import split_lines
from cubec.compiler.passes.vectorise.control import Vectoriser
from cubec.compiler.passes.vectorise.costs import cycles
from cubec.compiler.passes.vectorise.cube import Cube, UnitLoop, is_unit
from cubec.compiler.passes.vectorise.interior import with_interior
from cubec.compiler.targets import Target

# Twice as many lanes are no faster on the whole, and take half as long again to compile.
_WIDTH = 8
# Past these, the compile would take too long, masks would nest too deeply, or the arrays would leave the cache.
_MOST_STATEMENTS, _MOST_DEPTH, _MOST_LOCAL_BYTES = 4000, 14, 4096


def vectorise(body: ir.Block, target: Target, cube: Cube, units: ir.Value) -> ir.Block | None:
    """The body for one work-item that runs the whole cube, or None if each of the launch's `units` stays one."""
    statements = list(ir.walk(body))
    fills_vectors = cube.shape[0] % _WIDTH == 0 and not (isinstance(units, ir.Constant) and units.value < _WIDTH)
    if fills_vectors and _can_run_in_step(statements) and _is_small(body, statements):
        has_lines = any(isinstance(each.type, types.Line) for each in statements if isinstance(each, ir.Value))
        scalars = split_lines(body, replace(target, vector_types=())) if has_lines else body
        vectoriser = Vectoriser(scalars, cube, _WIDTH)
        vectors = prune(vectoriser.run(scalars))
        row = _along_row(vectors, cube)
        if row and _pays(row.body, body):
            return with_interior(vectors, row, vectoriser.accesses.tests)
    # Such a cube is far larger than a work-group.
    return prune(UnitLoop(cube).run(body)) if cube.limits else None


def _pays(vector: ir.Block, unit: ir.Block) -> bool:
    return cycles(vector, is_vector=True) < _WIDTH * (1 + cycles(unit))


def _along_row(body: ir.Block, cube: Cube) -> ir.For | None:
    """The loop whose rounds are vectors, unless they do nothing."""
    body = body[-1].blocks[0] if body and cube.shape[1] * cube.shape[2] > 1 else body
    return body[-1] if body and isinstance(body[-1], ir.For) else None


def _can_run_in_step(statements: list[ir.Statement]) -> bool:
    for each in statements:
        if isinstance(each, ir.Collective | ir.Native | ir.Address | ir.SourceLine):
            return False
        if isinstance(each, ir.Access) and each.memory.space == "shared":
            return False
        # A unit that waits for another in its vector, as for a lock, would wait for ever.
        if isinstance(each, ir.Loop) and any(isinstance(inner, ir.Atomic) for inner in ir.walk(each.body)):
            return False
    return any(map(is_unit, statements))


def _is_small(body: ir.Block, statements: list[ir.Statement]) -> bool:
    arrays = [each.memory for each in statements if isinstance(each, ir.DeclareArray)]
    local_bytes = sum(each.length * types.size_of(each.element) for each in arrays)
    return len(statements) <= _MOST_STATEMENTS and local_bytes <= _MOST_LOCAL_BYTES and _depth(body) <= _MOST_DEPTH


def _depth(block: ir.Block) -> int:
    return max((1 + _depth(inner) for each in block for inner in each.blocks), default=0)
