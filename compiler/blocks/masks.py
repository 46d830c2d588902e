"""Tells from a unit's first and last positions that a condition on positions is the same for all its elements."""

from __future__ import annotations

from cubec.compiler.blocks.facts import Facts
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block

_OPPOSITE = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
# So that a unit's values cannot go all the way round their type.
_STEEPEST = 1 << 12
# With fewer values in a unit, the test costs as much as the selections.
_WORTH_A_TEST = 16


def kept_side(facts: Facts, node: ir.Value, frame: Frame) -> int | None:
    """Of a `select` that may be skipped: the position of the operand that it then gives."""
    if not (isinstance(node, ir.Operation) and node.operation == "select" and frame.values >= _WORTH_A_TEST):
        return None
    if (
        frame.rows.shift
        or frame.columns.shift
        or not (is_block(node.operands[0]) and _is_bounded(facts, node.operands[0]))
    ):
        return None
    return 2 if facts.is_positional(node.operands[1]) else 1


def _is_bounded(facts: Facts, test: ir.Value) -> bool:
    if not is_block(test):
        return True
    if not (isinstance(test, ir.Operation) and facts.is_positional(test)):
        return False
    if test.operation in ("and", "or", "not"):
        return all(_is_bounded(facts, each) for each in test.operands)
    slopes = [facts.slope(each, axis) for each in test.operands for axis in (0, 1)]
    is_gentle = all(slope is not None and abs(slope) <= _STEEPEST for slope in slopes)
    return test.operation in _OPPOSITE and element_of(test.operands[0]).is_integer and is_gentle


def is_always(values: Evaluator, test: ir.Value, frame: Frame, wanted: bool) -> ir.Value:
    """False may also mean that it cannot tell."""
    build = values.build
    if not is_block(test):
        return values.value(test) if wanted else build.apply("not", values.value(test))
    assert isinstance(test, ir.Operation)
    if test.operation == "not":
        return is_always(values, test.operands[0], frame, not wanted)
    if test.operation in ("and", "or"):
        parts = [is_always(values, each, frame, wanted) for each in test.operands]
        return build.apply("and" if (test.operation == "and") == wanted else "or", *parts)
    name = test.operation if wanted else _OPPOSITE[test.operation]
    (low, high), (other_low, other_high) = (_ends(values, each, frame) for each in test.operands)
    holds = build.apply(name, high, other_low) if name in ("lt", "le") else build.apply(name, low, other_high)
    # Ends that are out of order have wrapped around.
    return values.units.all_of(holds, build.apply("le", low, high), build.apply("le", other_low, other_high))


def _ends(values: Evaluator, value: ir.Value, frame: Frame) -> tuple[ir.Value, ir.Value]:
    first = values.elements(value, frame)(0, 0, 0)
    rises = [
        (values.facts.slope(value, axis) or 0) * (spread.offset(spread.registers - 1) + spread.lanes - 1)
        for axis, spread in enumerate(frame)
    ]
    low, high = (values.build.apply("add", first, sum(pick(rise, 0) for rise in rises)) for pick in (min, max))
    return low, high
