"""Tells the kernels whose loops wait for memory from those whose loops only compute."""

from __future__ import annotations

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.static import static_values

# A loop of fewer rounds is as good as unrolled.
_LONG = 32


def computes_in_loops(body: ir.Block) -> bool:
    """Whether it has long innermost loops, and in each of them all units use the same elements of a buffer, if any."""
    static, statements = static_values(body), list(ir.walk(body))
    own: set[ir.Statement] = set()
    for each in statements:
        is_source = isinstance(each, ir.Position | ir.Coordinate | ir.Read | ir.Collective | ir.Atomic)
        if is_source or not own.isdisjoint(each.inputs):
            own.add(each.counter if isinstance(each, ir.For) else each)

    def is_long(loop: ir.Statement) -> bool:
        if not isinstance(loop, ir.For) or loop.counter not in static:
            return isinstance(loop, ir.For | ir.Loop)
        return isinstance(loop.end, ir.Constant) and loop.end.value >= _LONG

    insides = [list(ir.walk(loop.blocks[0])) for loop in statements if is_long(loop)]
    innermost = [inside for inside in insides if not any(map(is_long, inside))]
    accesses = (each for inside in innermost for each in inside if isinstance(each, ir.Access))
    return bool(innermost) and not any(each.memory.space == "buffer" and each.index in own for each in accesses)
