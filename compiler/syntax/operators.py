"""Gives a flat run of operands and operators Rust's precedence."""

from collections.abc import Sequence

from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_LEVELS = (("||",), ("&&",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"), ("*", "/", "%", "@"))
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators}


def associate(operands: Sequence[tree.Expression], operators: Sequence[str]) -> tree.Expression:
    values = [operands[0]]
    waiting: list[str] = []
    for operator, operand in zip(operators, operands[1:], strict=True):
        while waiting and _PRECEDENCE[waiting[-1]] >= _PRECEDENCE[operator]:
            if operator in COMPARISONS and waiting[-1] in COMPARISONS:
                hint = "join two comparisons with `&&`, and write generic arguments as `name::<T>`"
                raise CompileError("comparisons cannot be chained", values[-2].span.to(operand.span), hint)
            _combine(values, waiting.pop())
        waiting.append(operator)
        values.append(operand)
    while waiting:
        _combine(values, waiting.pop())
    return values[0]


def _combine(values: list[tree.Expression], operator: str) -> None:
    right, left = values.pop(), values.pop()
    is_arithmetic = _PRECEDENCE[operator] > _PRECEDENCE["=="]
    untyped = is_arithmetic and tree.is_untyped(left) and (operator in ("<<", ">>") or tree.is_untyped(right))
    values.append(tree.Binary(left.span.to(right.span), operator, left, right, untyped))
