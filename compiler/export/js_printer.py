"""Prints a launcher and its host programs as JavaScript. The helpers that they call are in templates/js."""

from __future__ import annotations

import json
import math
from typing import Any

from cubec.compiler import ops, pipeline
from cubec.compiler.emit import text
from cubec.compiler.emit.text import Text
from cubec.compiler.errors import UnsupportedConstructError
from cubec.compiler.export.host_printer import HostPrinter
from cubec.compiler.export.launch_printer import LaunchPrinter
from cubec.compiler.host.symbols import Symbol
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL, F32, Scalar, Type, scalar_of

KEYWORDS = frozenset(
    """
    arguments await break case catch class const continue debugger default delete do else enum eval export extends
    false finally for function if implements import in instanceof interface let new null package private protected
    public return static super switch this throw true try typeof undefined var void while with yield
    """.split()
)
_OWN_NAMES = frozenset(
    """
    refuse i32 u32 i64 u64 f32 to_bits from_bits encode decode saturated nearest step_towards minimum maximum
    power round count_ones leading_zeros trailing_zeros reverse_bits mod gcd reachable reciprocal launcher encoder
    codes Math Number BigInt Boolean Object Array Infinity NaN
    """.split()
)
_IN_MATH = """
    abs sqrt cbrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot
    floor ceil trunc
    """
_FLOAT_SPELLINGS = {
    **{name: f"Math.{name}({{}})" for name in _IN_MATH.split()},
    "rsqrt": "1 / Math.sqrt({})",
    "exp2": "Math.pow(2, {})",
    "pow": "power({})",
    "round": "round({})",
    "is_nan": "Number.isNaN({})",
    "is_inf": "Object.is(Math.abs({}), Infinity)",
}
_WRAPPING = ("add", "sub", "mul", "neg", "shl")


def is_reserved(name: str) -> bool:
    return name in _OWN_NAMES or name in KEYWORDS


class JsLaunchPrinter(LaunchPrinter):
    """Its arithmetic is on Numbers. One past 2^53 is rounded, but comes only from a size that is refused."""

    comparisons = ("eq", "===", "!=="), *LaunchPrinter.comparisons[1:]

    def host_printer(self, program: ir.Block) -> HostPrinter:
        return _JsPrinter(program, self.kernel.accepted.kernel.function.span, is_reserved)

    def literal(self, value: Any) -> Text:
        return text.number(json.dumps(value)) if isinstance(value, str | int | float) else Text("")

    def operand(self, value: Any) -> Text:
        is_big = type(value) is Symbol and value.operation == "item" and value.kind is int
        return text.call("Number", self.text(value)) if is_big else self.text(value)

    def operation(self, symbol: Symbol, operands: list[Text]) -> Text:
        match symbol.operation:
            case "item":
                return Text(f"{operands[0]}[{operands[1]}]")
            case "call":
                return text.call(symbol.operands[0].__name__, *operands[1:])
            case "floordiv":
                return text.call("Math.floor", text.binary(operands[0], "/", operands[1]))
        return text.call(
            {"min": "Math.min", "max": "Math.max", "mod": "mod", "gcd": "gcd"}[symbol.operation], *operands
        )

    def declaration(self, name: str, symbol: Symbol, value: Text) -> str:
        return f"const {name} = {value};"

    def start(self, code: pipeline.Generated, grid: list[Any], first: list[Any], values: list[Any]) -> Text:
        lists = (f"[{', '.join(self.operand(each).code for each in part)}]" for part in (grid, first, values))
        return text.call("launcher.dispatch", f"codes[{self.kernel.number_of(code)}]", "encoder", *lists)


class _JsPrinter(HostPrinter):
    """Its integers are BigInts."""

    def heading(self) -> str:
        return f"({', '.join(self.input_names.values())}) {{"

    def call(self, name: str, arguments: list[Text]) -> Text:
        pairs = zip(arguments, (scalar_of(each.type) for each in self.inputs), strict=True)
        return text.call(name, *(each if type_ in (BOOL, F32) else text.call("BigInt", each) for each, type_ in pairs))

    def table(self, name: str, memory: ir.Memory, items: str) -> str:
        return f"const {name} = [{items}]"

    def output(self, items: str) -> str:
        return f"[{items}]"

    def declaration(self, name: str, type_: Type, value: Text, mutable: bool) -> str:
        return f"{'let' if mutable else 'const'} {name} = {value}"

    def array_declaration(self, name: str, memory: ir.Memory) -> str:
        return f"const {name} = Array({memory.length}).fill({self.zero(memory.element)})"

    def literal(self, constant: ir.Constant) -> Text:
        scalar, value = scalar_of(constant.type), constant.value
        if scalar.is_integer:
            return text.number(f"{value}n")
        # JSON as Python writes it spells booleans, NaN and the infinities as JavaScript does.
        return text.number(json.dumps(bool(value) if scalar is BOOL else math.nan if value != value else value))

    def operation(self, operation: ir.Operation, source: Scalar, result: Scalar, operands: list[Text]) -> Text:
        name = operation.operation
        verb, _, format_ = name.partition("_")
        if name == "cast":
            return _cast(source, result, operands[0])
        if name == "bitcast":
            is_to_float = result.is_float
            bits = text.call("from_bits" if is_to_float else "to_bits", operands[0], str(result.bits))
            return bits if is_to_float else text.call(result.name, bits)
        if verb in ("encode", "decode"):
            return text.call(verb, *operands, json.dumps(format_))
        if name in ("min", "max"):
            return text.call(f"{name}imum", *operands)
        if name in ops.OPERATORS:
            code = self.operator(operation, operands)
            wraps = result.is_integer and (name == "not" or (name in _WRAPPING and not operation.exact))
            return text.call(result.name, code) if wraps or result is F32 else code
        if name == "mul_hi":
            return text.binary(text.binary(operands[0], "*", operands[1]), ">>", Text(f"{source.bits}n"))
        if source.is_integer:
            return text.call(name, *operands, str(source.bits))
        if name not in _FLOAT_SPELLINGS:
            raise UnsupportedConstructError(f"JavaScript has no `{name}` for this kernel's attributes", self.span)
        code = Text(_FLOAT_SPELLINGS[name].format(", ".join(map(str, operands))), text.PRODUCT)
        return text.call("f32", code) if result is F32 else code


def _cast(source: Scalar, result: Scalar, operand: Text) -> Text:
    if result is BOOL:
        return text.call("Boolean", operand)
    if result.is_integer and source.is_float:
        return text.call("saturated", operand, f"{result.lowest}n", f"{result.highest}n")
    if result.is_integer:
        return text.call("BigInt" if source is BOOL else result.name, operand)
    if result is F32:
        return text.call("nearest" if source.is_integer and source.bits == 64 else "f32", operand)
    return operand if source.is_float else text.call("Number", operand)
