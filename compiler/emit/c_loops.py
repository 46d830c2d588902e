"""The loops that NVIDIA's compilers must not unroll."""

from __future__ import annotations

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir

# A step is huge if this many of them overflow.
_MOST_COPIES = 64


def stays_rolled(loop: ir.For | ir.Loop) -> bool:
    if isinstance(loop, ir.For) and all(isinstance(each, ir.Constant) for each in loop.inputs):
        return loop.stays_rolled
    inside = list(ir.walk(loop.body))
    # The assembler adds up the steps of its copies with no thought of overflow, and then runs the wrong count.
    steps = [loop.step] if isinstance(loop, ir.For) else [operand for each in inside for operand in _addends(each)]
    if any(map(_is_huge, steps)):
        return True
    # Copies of a loop that waits on the hardware gain nothing, and nearly double a Hopper matmul's compile time.
    return isinstance(loop, ir.For) and any(isinstance(each, ir.Native) and each.language == "ptx" for each in inside)


def _addends(statement: ir.Statement) -> tuple[ir.Value, ...]:
    return statement.operands if isinstance(statement, ir.Operation) and statement.operation in ("add", "sub") else ()


def _is_huge(step: ir.Value) -> bool:
    if not (isinstance(step, ir.Constant) and isinstance(step.type, types.Scalar) and step.type.is_integer):
        return False
    whole = 1 << step.type.bits
    return bool(min(step.value % whole, -step.value % whole) * _MOST_COPIES >= whole // 2)
