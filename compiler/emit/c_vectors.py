"""Spells the operations on whole lines that OpenCL C writes otherwise than those on scalars.

A line of `bool` is a *mask*: a vector of `int`, with all the bits of a true lane set, as comparisons give it.
"""

from __future__ import annotations

from typing import Protocol

from cubec.compiler import ops, types
from cubec.compiler.emit import dialects, text
from cubec.compiler.emit.text import Text
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.lanes import constant_lanes
from cubec.compiler.types import BOOL, F32, I32, I64, U32, U64, UNSIGNED, Line


class Speller(Protocol):
    def type(self, type_: types.Type) -> str: ...

    def helper(self, macro: str, name: str, *arguments: object) -> str: ...

    def operation(self, operation: ir.Operation, operands: list[Text]) -> Text: ...

    def operator(self, operation: ir.Operation, operands: list[Text]) -> Text: ...


# The macros that stand in for the driver's functions: for any float, and for `f32` alone.
_HELPERS = {"min": "ordered_extreme", "max": "ordered_extreme"}
_HELPERS |= dict.fromkeys(("floor", "ceil", "trunc", "round"), "line_whole_number")
_SINGLE_HELPERS = {"exp": "line_exponential", "exp2": "line_exponential", "tanh": "line_tanh", "erf": "line_erf"}
# The driver's functions that are right for any line.
_SOUND = frozenset(
    "fma sqrt rsqrt cbrt abs log log2 log1p pow asin acos atan atan2 asinh acosh atanh erfc hypot".split()
)
# Those that are right while every lane is smaller than this, in `f32` and in `f64`.
_ORDINARY = {
    **dict.fromkeys(("sin", "cos", "tan"), (1 << 22, 1 << 22)), **dict.fromkeys(("tanh", "erf"), (9, 19)),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), (80, 700)),
}  # fmt: skip


def bits(c: Speller, lanes: int) -> str:
    """The function that gives a bit for each true lane of a mask."""
    return c.helper("line_bits", f"bits_x{lanes}", lanes)


def reduction(c: Speller, node: ir.Operation, mask: Text) -> Text:
    lanes = types.lanes_of(node.operands[0].type)
    found = text.call(bits(c, lanes), mask)
    if node.operation == "line_any":
        return text.binary(found, "!=", Text("0"))
    return text.binary(found, "==", Text(f"0x{(1 << lanes) - 1:x}"))


def operation(c: Speller, node: ir.Operation, operands: list[Text]) -> Text | None:
    """None if it is spelled as for scalars."""
    name, type_ = node.operation, node.type
    source, result, lanes = types.scalar_of(node.operands[0].type), types.scalar_of(type_), types.lanes_of(type_)

    def changed(verb: str, element: types.Scalar, operand: Text) -> Text:
        return text.call(f"{verb}_{c.type(Line(element, lanes))}", operand)

    def mask(test: Text) -> Text:
        return changed("convert", I32, test) if source.bits == 64 else test

    def choice(test: Text, if_true: Text, if_false: Text) -> Text:
        return text.choice(changed("convert", I64, test) if result.bits == 64 else test, if_true, if_false)

    def filled(element: types.Scalar, number: int) -> Text:
        return Text(f"({c.type(Line(element, lanes))})({number})", text.UNARY)

    match name, name.split("_"):
        case "line" | "splat", _ if source is BOOL:
            ones = ", ".join(f"(int){each.at(text.UNARY)}" for each in operands)
            return Text(f"-({c.type(type_)})({ones})", text.UNARY)
        case "select", _ if isinstance(node.operands[0].type, Line):
            return choice(*operands)
        case "line" | "splat" | "select", _:
            return None
        case "cast", _ if source is BOOL:
            return choice(operands[0], filled(result, 1), filled(result, 0))
        case "cast", _ if result is BOOL:
            return mask(text.binary(operands[0], "!=", filled(source, 0)))
        case "cast", _ if source.is_float and result.is_integer:
            cast = c.helper("line_saturating_cast", f"x{lanes}_{source}_to_{result}", source, result, lanes)
            return text.call(cast, *operands)
        case "cast", _:
            return changed("convert" if result.is_float or source.bits != result.bits else "as", result, *operands)
        case "bitcast", _:
            return changed("as", result, *operands)
        case _, ["encode" | "decode" as verb, "f16" | "bf16" as format_, *pair]:
            helper = c.helper(f"line_{verb}", f"{verb}_x{lanes}_{format_}", types.SCALARS[format_], lanes)
            low, *high = (text.call(helper, each) for each in operands)
            return text.binary(low, "|", text.binary(high[0], "<<", Text("16"))) if pair else low
        case "is_nan" | "is_inf", _:
            return mask(text.call(name.replace("_", ""), *operands))
        case "min" | "max", _ if source.is_integer:
            return text.call(name, *operands)
        case "mul_hi", _ if source is U32:
            wide = [changed("convert", U64, each) for each in operands]
            return changed("convert", U32, text.binary(text.binary(wide[0], "*", wide[1]), ">>", Text("32")))
        case "div" | "rem", _ if source.is_integer and not constant_lanes(node.operands[1]):
            # Inline, it would be a scalar division for each lane.
            return text.call(_by_lanes(c, node, f"{name}_x{lanes}_{source}"), *operands)
    if source.is_signed and source.is_integer and name in dialects.WRAPPING:
        return changed("as", source, c.operator(node, [changed("as", UNSIGNED[source.bits], it) for it in operands]))
    if name in ops.OPERATORS and not (name == "rem" and source.is_float):
        return mask(c.operator(node, operands)) if result is BOOL else c.operator(node, operands)
    return text.call(_function(c, node), *operands)


def _function(c: Speller, node: ir.Operation) -> str:
    name, type_, source = node.operation, node.type, types.scalar_of(node.operands[0].type)
    own = f"{name}_x{types.lanes_of(type_)}_{source}"
    if not (source.is_float and (function := dialects.FLOAT_FUNCTIONS.get(name))):
        return _by_lanes(c, node, own)
    if source is F32 and name == "tanh" and node.fast_math:
        return c.helper("line_fast_tanh", f"fast_{own}", type_, c.type(type_), function)
    if macro := _HELPERS.get(name) or (source is F32 and _SINGLE_HELPERS.get(name)):
        return c.helper(macro, own, type_, c.type(type_), function)
    if name in _ORDINARY:
        limit, rest = _ORDINARY[name][source.bits == 64], _by_lanes(c, node, f"each_{own}")
        return c.helper("line_ordinary", own, type_, c.type(type_), function, limit, rest)
    return function if name in _SOUND else _by_lanes(c, node, own)


def _by_lanes(c: Speller, node: ir.Operation, name: str) -> str:
    """A function that loops over the lanes."""
    scalars = tuple([ir.Counter(types.scalar_of(each.type)) for each in node.operands])
    names = "abc"[: len(scalars)]
    one = ir.Operation(types.scalar_of(node.type), node.operation, scalars)
    lane = c.operation(one, [Text(f"{each}[i]") for each in names])
    parameters = ", ".join(f"{c.type(value.type)} {each}" for value, each in zip(node.operands, names, strict=True))
    return c.helper("line_by_lanes", name, node.type, parameters, f"-(int)({lane})" if one.type is BOOL else lane)
