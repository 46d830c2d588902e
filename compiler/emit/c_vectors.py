"""Spells the operations on whole lines that OpenCL C writes otherwise than those on scalars.

A line of `bool` is a *mask*: a vector of `int`, with all the bits of a true lane set, as comparisons give it.
"""

from __future__ import annotations

from typing import Protocol

from cubec.compiler import ops, types
from cubec.compiler.emit import dialects, text
from cubec.compiler.emit.text import Text
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL, F32, I32, U32


class Speller(Protocol):
    def type(self, type_: types.Type) -> str: ...

    def helper(self, macro: str, name: str, *arguments: object) -> str: ...

    def operator(self, operation: ir.Operation, operands: list[Text]) -> Text: ...


# The macros of `c/helpers.j2` that stand in for the driver's functions.
_HELPERS = {
    "min": "ordered_extreme", "max": "ordered_extreme", "exp": "line_exponential", "exp2": "line_exponential",
    "tanh": "line_tanh", "erf": "line_erf", "sin": "line_wave", "cos": "line_wave",
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "line_whole_number"),
}  # fmt: skip


def operation(c: Speller, node: ir.Operation, operands: list[Text]) -> Text | None:
    """None if it is spelled as for scalars."""
    name, type_ = node.operation, node.type
    source, lanes = types.scalar_of(node.operands[0].type), types.lanes_of(type_)

    def bitcast(element: types.Scalar, operand: Text) -> Text:
        return text.call(f"as_{c.type(types.Line(element, lanes))}", operand)

    if name in ("line", "splat") and source is BOOL:
        return Text(f"-({c.type(type_)})({', '.join(f'(int){each.at(text.UNARY)}' for each in operands)})", text.UNARY)
    if name in ("line", "splat", "select", "fma") or source.bits == 64:
        return None
    if name == "cast":
        return _cast(c, source, types.scalar_of(type_), lanes, operands[0])
    if name == "bitcast":
        return bitcast(types.scalar_of(type_), operands[0])
    if name.startswith(("encode_", "decode_")):
        verb, format_ = name.split("_")
        return text.call(
            c.helper(f"line_{verb}", f"{verb}_x{lanes}_{format_}", types.SCALARS[format_], lanes), *operands
        )
    if name == "is_nan":
        return text.call("isnan", *operands)
    if name == "is_inf":
        return text.call("isinf", *operands)
    if source is F32 and name in _HELPERS:
        macro = "line_fast_tanh" if name == "tanh" and node.fast_math else _HELPERS[name]
        arguments = type_, c.type(type_), dialects.FLOAT_FUNCTIONS[name]
        return text.call(c.helper(macro, f"{'fast_' * ('fast' in macro)}{name}_x{lanes}_f32", *arguments), *operands)
    if source is I32 and name in dialects.WRAPPING:
        return bitcast(I32, c.operator(node, [bitcast(U32, each) for each in operands]))
    return c.operator(node, operands) if name in ops.OPERATORS else None


def _cast(c: Speller, source: types.Scalar, result: types.Scalar, lanes: int, operand: Text) -> Text:
    spelled = c.type(types.Line(result, lanes))
    if source is BOOL:
        return text.choice(operand, Text(f"({spelled})(1)"), Text(f"({spelled})(0)"))
    if result is BOOL:
        return text.binary(operand, "!=", Text(f"({c.type(types.Line(source, lanes))})(0)"))
    if source is F32:
        return text.call(c.helper("line_saturating_cast", f"x{lanes}_f32_to_{result}", result, lanes), operand)
    return text.call(f"{'convert' if result is F32 else 'as'}_{spelled}", operand)
