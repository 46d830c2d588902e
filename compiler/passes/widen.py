"""Leaves only `bool` and 32- and 64-bit scalars and lanes in registers, and expands composite operations on the way.

A narrow integer is held extended to 32 bits. A narrow float is held as its bits in a `u32`: `decode_f16` gives its
`f32`, `encode_f16` rounds one, and `encode_f16_pair` rounds two into one word. Computing in `f32` and rounding again
is exact for `+ - * /` and `sqrt`, since `f32` has more than twice their precision.
"""

from __future__ import annotations

from dataclasses import replace

from cubec.compiler import abi, arithmetic
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.expand import expanded, fused_to_odd
from cubec.compiler.types import (
    BOOL,
    F32,
    I32,
    U32,
    UNSIGNED,
    Scalar,
    Type,
    scalar_of,
    scalar_or_none,
    shaped_like,
)


def widen(body: ir.Block, narrow_cells: bool) -> ir.Block:
    """`narrow_cells` says whether the target has buffers and shared memory of `u8` and `u16`."""
    return _Widener(narrow_cells).run(body)


def _is_narrow(type_: Type) -> bool:
    scalar = scalar_or_none(type_)
    return scalar is not None and scalar.bits < 32 and scalar is not BOOL


def _wide(type_: Type) -> Type:
    return shaped_like(type_, abi.passed_as(scalar_of(type_))) if _is_narrow(type_) else type_


def _held(scalar: Scalar, value: object) -> object:
    return arithmetic.to_bits(scalar, value) if scalar.is_float and _is_narrow(scalar) else value


class _Widener(Rewriter):
    def __init__(self, narrow_cells: bool) -> None:
        super().__init__()
        self.narrow_cells = narrow_cells

    def leaf(self, old: ir.Value) -> ir.Value:
        scalar = scalar_of(old.type)
        if isinstance(old, ir.Constant):
            return self.build.constant(_wide(scalar), _held(scalar, old.value))
        assert isinstance(old, ir.Input)
        if not _is_narrow(scalar):
            return old
        new = ir.Input(_wide(scalar), old.source)
        new.name, new.bounds = old.name, (scalar.lowest, scalar.highest)
        return new

    def memory(self, old: ir.Memory) -> ir.Memory:
        if old not in self.memories:
            keeps = not _is_narrow(old.element) or (self.narrow_cells and old.space in ("buffer", "shared"))
            data = [_held(scalar_of(old.element), value) for value in old.data]
            self.memories[old] = old if keeps else replace(old, element=_wide(old.element), data=data)
        return self.memories[old]

    def load(self, old: ir.Load) -> ir.Value | None:
        new = self.build.load(_wide(old.type), self.memory(old.memory), self.value(old.index), self.value(old.guard))
        if _is_narrow(old.type) and isinstance(new, ir.Load):
            new.bounds = scalar_of(old.type).lowest, scalar_of(old.type).highest
        return new

    def operation(self, old: ir.Operation) -> ir.Value | None:
        build, name, operands = self.build, old.operation, self.all(old.operands)
        build.fast_math = old.fast_math
        if name in ("line", "lane", "splat", "select"):
            return build.operation(name, _wide(old.type), operands)
        source, result = scalar_of(old.operands[0].type), scalar_of(old.type)
        if name == "cast":
            return self.cast(operands[0], source, result)
        if name == "bitcast" and _is_narrow(result):
            # A narrow float is held as the unsigned integer of its width is.
            held = result if result.is_integer else UNSIGNED[result.bits]
            is_held_so = source.is_signed == held.is_signed
            return build.cast(operands[0], abi.passed_as(held)) if is_held_so else self.wrapped(operands[0], held)
        if name == "bitcast" and not (source.is_float or result.is_float):
            return build.cast(operands[0], result)
        if not _is_narrow(source):
            return self.paired(name, operands) or expanded(build, name, old.type, operands)
        if source.is_integer:
            return self.narrow_integer(name, source, result, operands)
        if name in ("neg", "abs"):
            sign = 1 << source.bits - 1
            return build.apply("xor", operands[0], sign) if name == "neg" else build.apply("and", operands[0], sign - 1)
        operands = tuple(self.decoded(each, source) for each in operands)
        if name == "fma" and not old.fast_math:
            return self.encoded(fused_to_odd(build, *operands), result)
        wide = expanded(build, name, shaped_like(old.type, BOOL if result is BOOL else F32), operands)
        return wide if result is BOOL else self.encoded(wide, result)

    def decoded(self, bits: ir.Value, format_: Scalar) -> ir.Value:
        return self.build.operation(f"decode_{format_}", shaped_like(bits.type, F32), (bits,))

    def encoded(self, value: ir.Value, format_: Scalar) -> ir.Value:
        return self.build.operation(f"encode_{format_}", shaped_like(value.type, U32), (value,))

    def paired(self, name: str, operands: tuple[ir.Value, ...]) -> ir.Value | None:
        """Two 16-bit floats that are rounded and then packed, as one operation."""
        match name, operands:
            case "or", (
                ir.Operation(operation="encode_f16" | "encode_bf16") as low,
                ir.Operation(operation="shl", operands=(ir.Operation() as high, ir.Constant(value=16))),
            ) if high.operation == low.operation:
                return self.build.operation(f"{low.operation}_pair", U32, low.operands + high.operands)
        return None

    def wrapped(self, value: ir.Value, narrow: Scalar) -> ir.Value:
        """The low bits of an integer, extended as `narrow` is."""
        build, wide = self.build, abi.passed_as(narrow)
        low, high = build.bounds(value)
        if narrow.lowest <= low and high <= narrow.highest:
            return build.cast(value, wide)
        bits, spare = build.cast(value, U32), 32 - narrow.bits
        if narrow.is_signed:
            return build.apply("shr", build.cast(build.apply("shl", bits, spare), I32), spare)
        return build.apply("and", bits, narrow.highest)

    def narrow_integer(self, name: str, source: Scalar, result: Scalar, operands: tuple[ir.Value, ...]) -> ir.Value:
        build, first, spare = self.build, operands[0], 32 - source.bits
        if name in ("shl", "shr"):
            operands = first, build.apply("and", operands[1], source.bits - 1)
        if name in ("count_ones", "leading_zeros", "trailing_zeros", "reverse_bits"):
            bits = build.apply("and", build.cast(first, U32), (1 << source.bits) - 1)
            value = build.apply(name, build.apply("or", bits, 1 << source.bits) if name == "trailing_zeros" else bits)
            if name == "reverse_bits":
                return self.wrapped(build.apply("shr", value, spare), source)
            return build.apply("sub", value, spare) if name == "leading_zeros" else value
        if name == "mul_hi":
            return build.apply("shr", build.apply("mul", *operands), source.bits)
        if name.startswith("saturating_"):
            exact = build.apply(name.removeprefix("saturating_"), *(build.cast(each, I32) for each in operands))
            return self.clamped(exact, source)
        value = expanded(build, name, BOOL if result is BOOL else first.type, operands)
        return value if result is BOOL else self.wrapped(value, result)

    def clamped(self, value: ir.Value, narrow: Scalar) -> ir.Value:
        value = self.build.apply("min", self.build.apply("max", value, narrow.lowest), narrow.highest)
        return self.build.cast(value, abi.passed_as(narrow))

    def cast(self, value: ir.Value, source: Scalar, result: Scalar) -> ir.Value:
        build = self.build
        if source.is_float and _is_narrow(source):
            value, source = self.decoded(value, source), F32
        if not _is_narrow(result):
            return build.cast(value, result)
        if result.is_float:
            return self.encoded(self.rounded_to_odd(value, source), result)
        return self.clamped(build.cast(value, I32), result) if source.is_float else self.wrapped(value, result)

    def rounded_to_odd(self, value: ir.Value, source: Scalar) -> ir.Value:
        """An `f32` whose last bit is set if it is inexact, so that rounding it again is like rounding once."""
        build = self.build
        if source is F32 or source.bits < 32:
            return build.cast(value, F32)
        if source.is_float:
            nearest = build.cast(value, F32)
            back, magnitude = build.apply("abs", build.cast(nearest, source)), build.apply("abs", value)
            above, below = build.apply("gt", back, magnitude), build.apply("lt", back, magnitude)
            bits = build.apply("sub", build.bitcast(nearest, U32), build.cast(above, U32))
            return build.bitcast(build.apply("or", bits, build.cast(build.apply("or", above, below), U32)), F32)
        if max(map(abs, build.bounds(value))) <= 1 << 24:
            return build.cast(value, F32)
        unsigned = UNSIGNED[source.bits]
        magnitude = build.cast(expanded(build, "abs", source, (value,)), unsigned)
        length = build.apply("sub", source.bits, build.apply("leading_zeros", magnitude))
        dropped = build.cast(build.apply("and", build.apply("sub", build.apply("max", length, 24), 24), 63), unsigned)
        low = build.apply("sub", build.apply("shl", 1, dropped), 1)
        sticky = build.apply("add", build.apply("and", magnitude, low), low)
        exact = build.cast(build.apply("and", build.apply("or", magnitude, sticky), build.apply("not", low)), F32)
        return build.apply("select", build.apply("lt", value, 0), build.apply("neg", exact), exact)
