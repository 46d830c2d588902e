"""Turns an `if` that only chooses a value into a `select`, when computing both sides costs less than a branch."""

from __future__ import annotations

from cubec.compiler import ops, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import is_block
from cubec.compiler.ir.builder import Builder
from cubec.compiler.ir.lanes import constant_lanes
from cubec.compiler.lower.places import Place

_CHEAP = {*ops.OPERATORS, *ops.CONVERSIONS, "min", "max", "abs", "lane", "line", "is_nan", "is_inf"} - {"div", "rem"}


def selected(build: Builder, statement: ir.If, values: dict[int, Place]) -> ir.Value | None:
    """`values` has what each branch gives, if it ends. A branch that is one load becomes that load's guard."""
    if_true, if_false = values.get(0), values.get(1)
    if not (isinstance(if_true, ir.Value) and isinstance(if_false, ir.Value)) or is_block(if_true):
        return None
    load = next((each for each in reversed(statement.then) if isinstance(each, ir.Load)), None)
    load = load if load is _unwrapped(if_true) else None
    work = [each for each in statement.then + statement.otherwise if each is not load]
    is_logic = ir.TRUE in values.values() or ir.FALSE in values.values()
    if not load and isinstance(if_true.type, types.Line):
        return None
    if not all(map(_is_cheap, work)) or len(work) > (24 if is_logic or load else 6):
        return None
    for each in statement.then + statement.otherwise:
        if each is load:
            load.guard = build.apply("and", statement.condition, load.guard)
        build.block.append(each)
    return if_true if load and _is_zero(if_false) else build.select(statement.condition, if_true, if_false)


def _unwrapped(value: ir.Value) -> ir.Value:
    """The scalar in a line of one lane."""
    is_wrapper = isinstance(value, ir.Operation) and value.operation == "splat" and types.lanes_of(value.type) == 1
    return value.inputs[0] if is_wrapper else value


def _is_cheap(statement: ir.Statement) -> bool:
    if not isinstance(statement, ir.Operation) or is_block(statement):
        return isinstance(statement, ir.Read)
    by_constant = isinstance(statement.operands[-1], ir.Constant) and types.scalar_of(statement.type).is_integer
    return statement.operation in _CHEAP or (statement.operation in ("div", "rem") and by_constant)


def _is_zero(value: ir.Value) -> bool:
    """Not -0.0, which a refused load does not give."""
    lanes = constant_lanes(value)
    return lanes is not None and all(repr(lane) in ("0", "0.0", "False") for lane in lanes)
