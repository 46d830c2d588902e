"""Prints a host program as C++. The helpers that it calls are in templates/cpp/arithmetic.j2."""

from __future__ import annotations

import math

from cubec.compiler import arithmetic, ops
from cubec.compiler.emit import c_native, dialects, text
from cubec.compiler.emit.text import Text
from cubec.compiler.export.host_printer import HostPrinter
from cubec.compiler.export.kernels import Variant
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL, F32, U64, Scalar, Type, scalar_of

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
    inputs std refuse bits_as decode encode saturated step_towards minimum maximum mul_hi count_ones leading_zeros
    trailing_zeros reverse_bits
    """.split()
)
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


class CppPrinter(HostPrinter):
    def __init__(self, variant: Variant, scalars: Scalars) -> None:
        super().__init__(variant, lambda name: name in _OWN_NAMES or dialects.is_reserved(name))
        self.scalars = scalars

    def type(self, type_: Type) -> str:
        return self.scalars.spelled(scalar_of(type_))

    def read(self, value: ir.Input) -> Text:
        slot = Text(f"inputs[{value.source}]")
        return slot if value.type is U64 else text.call(f"bits_as<{self.type(value.type)}>", slot)

    def table(self, name: str, memory: ir.Memory, items: str) -> str:
        return f"static const {self.type(memory.element)} {name}[] = {items}"

    def listed(self, items: str) -> str:
        return f"{{{items}}}"

    def string(self, words: str) -> str:
        # A zero byte would end the message.
        return c_native.quoted(words.replace("\0", "\\0"))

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
