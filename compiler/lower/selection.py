"""Turns an `if` that only chooses a value into a `select`, when computing both sides costs less than a branch."""

from __future__ import annotations

from collections.abc import Iterator

from cubec.compiler import ops, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import is_block
from cubec.compiler.ir.builder import Builder
from cubec.compiler.ir.lanes import constant_lanes
from cubec.compiler.lower.places import Group, Place, Tagged

_CHEAP = {*ops.OPERATORS, *ops.CONVERSIONS, "min", "max", "abs", "lane", "line", "is_nan", "is_inf"} - {"div", "rem"}


def selected(build: Builder, statement: ir.If, values: dict[int, Place]) -> Place | None:
    """`values` has what each branch gives, if it ends. A branch that only loads becomes its loads' guard."""
    pairs = _pairs(values.get(0), values.get(1))
    if not pairs:
        return None
    results = [_unwrapped(if_true) for if_true, _ in pairs]
    loads = [each for each in statement.then if isinstance(each, ir.Load) and each in results]
    work = [each for each in statement.then + statement.otherwise if each not in loads]
    is_logic = ir.TRUE in values.values() or ir.FALSE in values.values()
    is_scalar = isinstance(values[0], ir.Value) and not isinstance(values[0].type, types.Line)
    is_free = not work and (isinstance(values[0], Tagged) or _is_guarded(results[0]))
    if not (loads or is_scalar or is_free):
        return None
    if not all(map(_is_cheap, work)) or len(work) > (24 if is_logic or loads else 6):
        return None
    for each in statement.then + statement.otherwise:
        if isinstance(each, ir.Load):
            each.guard = build.apply("and", statement.condition, each.guard)
        build.block.append(each)

    def chosen(if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        is_exact = _unwrapped(if_true) in loads and is_zero(if_false)
        return if_true if is_exact else build.select(statement.condition, if_true, if_false)

    return _with_values(values[0], iter([chosen(*pair) for pair in pairs]))


def is_variant(build: Builder, tag: ir.Value, variant: int) -> ir.Value:
    """For a tag that was selected, that is the condition itself."""
    if isinstance(tag, ir.Operation) and tag.operation == "select" and ir.is_constant(tag.operands[1], variant):
        return build.apply("or", tag.operands[0], build.apply("eq", tag.operands[2], variant))
    return build.apply("eq", tag, variant)


def _pairs(if_true: Place | None, if_false: Place | None) -> list[tuple[ir.Value, ir.Value]] | None:
    """Their scalars and lines, side by side. None if they hold anything else."""
    if isinstance(if_true, ir.Value) and isinstance(if_false, ir.Value):
        return None if is_block(if_true) else [(if_true, if_false)]
    if not (isinstance(if_true, Group | Tagged) and isinstance(if_false, Group | Tagged)):
        return None
    if isinstance(if_true, Tagged) and if_true.fixed:
        return None
    parts = list(map(_pairs, if_true.items, if_false.items))
    return None if None in parts else [pair for part in parts for pair in part or ()]


def _with_values(model: Place, values: Iterator[ir.Value]) -> Place:
    if not isinstance(model, Group | Tagged):
        return next(values)
    items = tuple([_with_values(item, values) for item in model.items])
    if isinstance(model, Group):
        return Group(items)
    return Tagged(items[0], tuple([each for each in items[1:] if isinstance(each, Group)]))


def _is_guarded(value: ir.Value) -> bool:
    return isinstance(value, ir.Load) and value.guard is not ir.TRUE


def _unwrapped(value: ir.Value) -> ir.Value:
    """The scalar in a line of one lane."""
    is_wrapper = isinstance(value, ir.Operation) and value.operation == "splat" and types.lanes_of(value.type) == 1
    return value.inputs[0] if is_wrapper else value


def _is_cheap(statement: ir.Statement) -> bool:
    if not isinstance(statement, ir.Operation) or is_block(statement):
        return isinstance(statement, ir.Read)
    by_constant = isinstance(statement.operands[-1], ir.Constant) and types.scalar_of(statement.type).is_integer
    return statement.operation in _CHEAP or (statement.operation in ("div", "rem") and by_constant)


def is_zero(value: ir.Value) -> bool:
    """Not -0.0, which a refused load does not give."""
    lanes = constant_lanes(value)
    return lanes is not None and all(repr(lane) in ("0", "0.0", "False") for lane in lanes)
