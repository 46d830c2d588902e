"""Guesses a body's cycles on a CPU, just well enough to tell where vectors lose: to gathers, atomics and shuffles."""

from __future__ import annotations

from cubec.compiler import ops, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.vectors import SpacedLoad, SpacedStore, signed

_CHEAP = frozenset([*ops.OPERATORS, *ops.CONVERSIONS, *ops.LINE_REDUCTIONS, "line", "lane", "min", "max", "abs", "fma"])
_CHEAP |= {"mul_hi", "floor", "ceil", "trunc", "round", "is_nan", "is_inf"}
# Of a loop with no constant count. One whose lanes part runs on until the last has left.
_ROUNDS, _DIVERGENT_ROUNDS = 8, 12
_REGISTER_BYTES = 32


def cycles(block: ir.Block, is_vector: bool = False) -> float:
    total = 0.0
    for statement in block:
        match statement:
            case ir.If():
                # The short path comes first, and the arms of a divergent branch are two statements.
                total += 0.5 + cycles(statement.then or statement.otherwise, is_vector)
            case ir.For(start=ir.Constant(value=start), end=ir.Constant(value=end), step=ir.Constant(value=step)):
                total += min(max(end - start, 0) / max(step, 1), 64) * cycles(statement.body, is_vector)
            case ir.For() | ir.Loop():
                is_divergent = is_vector and isinstance(statement, ir.Loop)
                total += (_DIVERGENT_ROUNDS if is_divergent else _ROUNDS) * (0.5 + cycles(statement.body, is_vector))
            case ir.Scope():
                total += cycles(statement.body, is_vector)
            case ir.Operation():
                total += _of_operation(statement)
            case ir.Atomic():
                total += 8
            case ir.Load() | ir.Store():
                total += _of_access(statement)
    return total


def _of_operation(operation: ir.Operation) -> float:
    name, type_ = operation.operation, operation.type
    registers = -(-types.size_of(type_) // _REGISTER_BYTES)
    if name in ("div", "rem") and not types.scalar_of(type_).is_float:
        return 6 * types.lanes_of(type_)
    if name in ("div", "sqrt", "rsqrt") or name.startswith(("encode", "decode")):
        return 3 * registers
    return 0.3 * registers * (name != "splat") if name in _CHEAP else 12 * registers


def _of_access(access: ir.Load | ir.Store) -> float:
    lanes = types.lanes_of(access.type)
    if isinstance(access.index.type, types.Line):
        return 1.5 * lanes
    if not isinstance(access, SpacedLoad | SpacedStore):
        return 0.5
    step = abs(signed(access.step)) if isinstance(access.step, ir.Constant) else lanes
    return 1 if step == 1 else min(2 * step, 0.75 * lanes) if isinstance(access, ir.Load) else lanes
