"""Prints a launcher and its host programs as C++. The helpers that they call are in templates/cpp."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

from cubec.compiler import abi, arithmetic, ops, pipeline
from cubec.compiler.emit import c_native, dialects, text
from cubec.compiler.emit.text import Text
from cubec.compiler.errors import Span
from cubec.compiler.export.host_printer import HostPrinter
from cubec.compiler.export.kernels import Kernel
from cubec.compiler.export.launch_printer import LaunchPrinter, items
from cubec.compiler.host import division
from cubec.compiler.host.symbols import Symbol
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL, F32, F64, U64, Reference, Scalar, Type, scalar_of

# By API: each narrow float's type, and its header.
NARROW_FLOATS = {
    "cuda": {
        "f16": ("__half", "cuda_fp16.h"),
        "bf16": ("__nv_bfloat16", "cuda_bf16.h"),
        "e4m3": ("__nv_fp8_e4m3", "cuda_fp8.h"),
        "e5m2": ("__nv_fp8_e5m2", "cuda_fp8.h"),
    },
    "hip": {
        "f16": ("__half", "hip/hip_fp16.h"),
        "bf16": ("__hip_bfloat16", "hip/hip_bf16.h"),
        "e4m3": ("__hip_fp8_e4m3", "hip/hip_fp8.h"),
        "e5m2": ("__hip_fp8_e5m2", "hip/hip_fp8.h"),
    },
}
_OWN_NAMES = frozenset(
    """
    refuse bits_as decode encode saturated step_towards minimum maximum mul_hi count_ones leading_zeros
    trailing_zeros reverse_bits Int Results Region gcd reachable reciprocal described start stream device
    """.split()
)
_TAKEN_NAMES = frozenset({"cubec", "std", "alloca", "offsetof", "va_arg", "va_copy", "va_end", "va_start"})
_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9]{2,}|[A-Z][A-Z0-9]*_\w+")
_WRAPPING = ("add", "sub", "mul", "neg", "shl")


class Scalars:
    """Spells scalar types, and notes the headers that they need."""

    def __init__(self, api: str) -> None:
        self.api = api
        self.headers: set[str] = set()

    def narrow(self, name: str) -> str:
        spelling, header = NARROW_FLOATS[self.api][name]
        self.headers.add(header)
        return spelling

    def spelled(self, scalar: Scalar) -> str:
        if scalar.is_integer:
            return "size_t" if scalar.name == "usize" else f"{'u' * (not scalar.is_signed)}int{scalar.bits}_t"
        return {"bool": "bool", "f32": "float", "f64": "double"}.get(scalar.name) or self.narrow(scalar.name)


def is_reserved(name: str) -> bool:
    """Whether the language or a header may have taken it."""
    return name in _TAKEN_NAMES or dialects.is_reserved(name) or bool(_MACRO_LIKE.fullmatch(name))


def _is_reserved(name: str) -> bool:
    return name in _OWN_NAMES or is_reserved(name)


def _held(scalar: Scalar) -> Scalar:
    """The type of a launcher's variable for it."""
    return scalar if scalar is BOOL else U64 if scalar.name == "usize" else abi.passed_as(scalar)


class CppLaunchPrinter(LaunchPrinter):
    """Its arithmetic is on `Int`. The kernel's scalars and the programs' results keep their own types until used."""

    def __init__(self, kernel: Kernel, programs: dict[str, str], scalars: Scalars) -> None:
        super().__init__(kernel, programs, _is_reserved)
        self.scalars = scalars

    def parameters(self) -> list[str]:
        types_ = [type_ for _, type_ in self.kernel.variants[0].parameters.inputs]
        spelled = [
            f"const Region<{getattr(each.target, 'rank', 1)}>&"
            if isinstance(each, Reference)
            else f"[[maybe_unused]] {self.scalars.spelled(_held(each))}"
            for each in types_
        ]
        return [f"{type_} {name}" for type_, name in itertools.zip_longest(spelled, self.names, fillvalue="size_t")]

    def host_printer(self, program: ir.Block) -> HostPrinter:
        return _CppPrinter(program, self.kernel.accepted.kernel.function.span, self.scalars)

    def literal(self, value: Any) -> Text:
        if type(value) is str:
            # A zero byte would end the message.
            return Text(c_native.quoted(value.replace("\0", "\\0")))
        if type(value) is float:
            return Text(f"bits_as<double>(0x{arithmetic.to_bits(F64, value):x}u)")
        return text.number(f"{value}{'u' * (value >= 2**63)}".lower()) if isinstance(value, int) else Text("")

    def operand(self, value: Any) -> Text:
        is_native = type(value) is Symbol and (value.operation == "item" or self.text(value).code in self.names)
        return text.call("Int", self.text(value)) if is_native and value.kind is int else self.text(value)

    def selected(self, symbol: Symbol, value: Text) -> Text:
        # Between two literals it would be an `int`, which can overflow.
        return value if Symbol in map(type, symbol.operands[1:]) else text.call("Int", value)

    def operation(self, symbol: Symbol, operands: list[Text]) -> Text:
        match symbol.operation, *symbol.operands:
            case "item", _, at:
                return Text(f"{operands[0]}._{at}")
            case "call", division.reciprocal, _:
                return text.call("reciprocal", operands[1])
            case "call", *_:
                return text.call("reachable", operands[1], _braced(operands[2:]))
            case "floordiv" | "mod" as name, *_:
                return text.binary(operands[0], "%" if name == "mod" else "/", operands[1])
        return text.call({"min": "std::min<Int>", "max": "std::max<Int>", "gcd": "gcd"}[symbol.operation], *operands)

    def declaration(self, name: str, symbol: Symbol, value: Text) -> str:
        is_native = symbol.operation in ("program", "item", "call")
        return f"const {'auto' if is_native else 'bool' if symbol.kind is bool else 'Int'} {name} = {value};"

    def start(self, code: pipeline.Generated, grid: list[Any], first: list[Any], values: list[Any]) -> Text:
        description, name = code.description, self.literal(self.kernel.name)
        passed = [U64 if isinstance(each, abi.Binding) else abi.passed_as(each.type) for each in description.parameters]
        arguments = [text.call("described", name, *map(self._listed, items(each))) for each in first]
        arguments += map(text.call, map(self.scalars.spelled, passed), map(self.text, values))
        function = f"(const void*)device::code_{self.kernel.number_of(code)}::{description.entry}"
        cubes = _braced([text.call("unsigned", self.text(each)) for each in grid])
        sizes = description.units_per_cube, description.dynamic_shared_bytes
        return text.call("start", name, function, cubes, *map(str, sizes), "stream", *arguments)

    def _listed(self, value: Any) -> Text:
        is_tuple = type(value) is tuple or (type(value) is Symbol and value.operation == "tuple")
        return _braced(list(map(self.text, items(value)))) if is_tuple else self.text(value)


def _braced(values: list[Text]) -> Text:
    return Text(f"{{{', '.join(map(str, values))}}}")


class _CppPrinter(HostPrinter):
    def __init__(self, program: ir.Block, span: Span, scalars: Scalars) -> None:
        super().__init__(program, span, _is_reserved)
        self.scalars = scalars

    def type(self, type_: Type) -> str:
        return self.scalars.spelled(scalar_of(type_))

    def heading(self) -> str:
        parameters = (
            f"[[maybe_unused]] {self.type(_held(scalar_of(each.type)))} {self.input_names[each.source]}"
            for each in self.inputs
        )
        fields = "".join(f"{self.type(each.type)} _{at}; " for at, each in enumerate(self.results))
        return f"({', '.join(parameters)}) {{\n    struct Results {{ {fields}}};"

    def output(self, items: str) -> str:
        return f"Results{{{items}}}"

    def call(self, name: str, arguments: list[Text]) -> Text:
        held = (self.type(_held(scalar_of(each.type))) for each in self.inputs)
        return text.call(name, *map(text.call, held, arguments))

    def table(self, name: str, memory: ir.Memory, items: str) -> str:
        return f"static const {self.type(memory.element)} {name}[] = {{{items}}}"

    def declaration(self, name: str, type_: Type, value: Text, mutable: bool) -> str:
        return f"{'const ' * (not mutable)}{self.type(type_)} {name} = {value}"

    def array_declaration(self, name: str, memory: ir.Memory) -> str:
        return f"{self.type(memory.element)} {name}[{memory.length}] = {{}}"

    def literal(self, constant: ir.Constant) -> Text:
        """Of exactly its type, which the helpers' templates deduce."""
        scalar, value = scalar_of(constant.type), constant.value
        if scalar is BOOL:
            return Text("true" if value else "false")
        if scalar.is_float and math.isfinite(value):
            return text.number(text.float_digits(scalar, value) + "f" * (scalar is F32))
        if scalar.is_float or (scalar.is_signed and value == scalar.lowest):
            return Text(f"bits_as<{self.type(scalar)}>(0x{arithmetic.to_bits(scalar, value):x}u)")
        digits = f"{value}{'u' * (not scalar.is_signed)}"
        return Text(f"{self.type(scalar)}({digits})") if scalar.bits == 64 else text.number(digits)

    def operation(self, operation: ir.Operation, source: Scalar, result: Scalar, operands: list[Text]) -> Text:
        name, type_ = operation.operation, self.type(result)
        verb, _, format_ = name.partition("_")
        if name == "cast":
            return text.call(f"saturated<{type_}>" if source.is_float and result.is_integer else type_, *operands)
        if name == "bitcast":
            return text.call(f"bits_as<{type_}>", *operands)
        if verb in ("encode", "decode"):
            return text.call(f"{verb}<{self.scalars.narrow(format_)}>", *operands)
        if name in ("min", "max", "is_nan", "is_inf"):
            return text.call(f"std::is{format_}" if format_ else f"{name}imum", *operands)
        if source.is_float and name in dialects.FLOAT_FUNCTIONS:
            # As at compile time, a function is worked out in 64 bits and then rounded.
            wide = operands if name == "fma" or source is not F32 else [text.call("double", each) for each in operands]
            called = text.call("1 / std::sqrt" if name == "rsqrt" else f"std::{dialects.FLOAT_FUNCTIONS[name]}", *wide)
            return text.call(type_, called)
        if source.is_signed and name in _WRAPPING and not operation.exact:
            unsigned = [text.call(f"u{type_}", each) for each in operands]
            return text.call(type_, self.operator(operation, unsigned))
        return self.operator(operation, operands) if name in ops.OPERATORS else text.call(name, *operands)
