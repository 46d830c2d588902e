"""Rewrites composite and partial operations in terms that every target spells the same way.

Afterwards no divisor is zero, no quotient overflows, and every shift count is below the width.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.types import F32, U32, UNSIGNED, Type, scalar_of


def expanded(build: Builder, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> ir.Value:
    """Builds one operation on 32- or 64-bit scalars."""
    if name in _RULES and (name in ("clamp", "mod_floor", "sigmoid") or scalar_of(operands[0].type).is_integer):
        return _RULES[name](build, *operands)
    return build.operation(name, type_, operands)


def fused_to_odd(build: Builder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """`fma` of 16-bit floats held as `f32`, with its last bit set if it is inexact, so that it can be rounded again."""
    nearest = build.apply("fma", a, b, c)
    # Taking the sum from its larger term is exact, and so leaves just what was rounded away.
    is_product_larger = build.apply("gt", build.apply("abs", build.apply("mul", a, b)), build.apply("abs", c))
    from_product = build.apply("add", build.apply("fma", a, b, build.apply("neg", nearest)), c)
    from_addend = build.apply("fma", a, b, build.apply("sub", c, nearest))
    lost = build.apply("select", is_product_larger, from_product, from_addend)
    is_inexact = build.apply("gt", build.apply("abs", lost), 0)
    bits = build.bitcast(nearest, U32)
    is_too_large = build.apply("shr", build.apply("xor", bits, build.bitcast(lost, U32)), 31)
    odd = build.apply("or", build.apply("sub", bits, is_too_large), 1)
    return build.bitcast(build.apply("select", is_inexact, odd, bits), F32)


def _safe_divisor(build: Builder, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    """Dividing by 1 gives just what the language asks of `x / 0` and `MIN / -1`."""
    scalar = scalar_of(divisor.type)
    if not scalar.is_signed:
        return build.apply("max", divisor, 1)
    overflows = build.apply("and", build.apply("eq", dividend, scalar.lowest), build.apply("eq", divisor, -1))
    return build.apply("select", build.apply("or", build.apply("eq", divisor, 0), overflows), 1, divisor)


def _quotient(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.apply("div", a, _safe_divisor(build, a, b))


def _remainder(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.apply("rem", a, b if scalar_of(a.type).is_float else _safe_divisor(build, a, b))


def _inexact(build: Builder, remainder: ir.Value, divisor: ir.Value, below_zero: bool) -> ir.Value:
    """Whether truncation dropped a fraction that was below zero, or above it."""
    signs = build.apply("ne" if below_zero else "eq", build.apply("lt", remainder, 0), build.apply("lt", divisor, 0))
    return build.apply("and", build.apply("ne", remainder, 0), signs)


def _rounded_quotient(build: Builder, a: ir.Value, b: ir.Value, down: bool) -> ir.Value:
    correction = build.cast(_inexact(build, _remainder(build, a, b), b, down), scalar_of(a.type))
    return build.apply("sub" if down else "add", _quotient(build, a, b), correction)


def _floored_remainder(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    remainder = _remainder(build, a, b)
    return build.apply("select", _inexact(build, remainder, b, True), build.apply("add", remainder, b), remainder)


def _sigmoid(build: Builder, x: ir.Value) -> ir.Value:
    """`exp(-x)` would overflow while the result is still above zero."""
    decay = build.apply("exp", build.apply("neg", build.apply("abs", x)))
    return build.apply("div", build.apply("select", build.apply("lt", x, 0), decay, 1), build.apply("add", decay, 1))


def _shift(name: str, build: Builder, a: ir.Value, count: ir.Value) -> ir.Value:
    return build.apply(name, a, build.apply("and", count, scalar_of(a.type).bits - 1))


def _saturating_add(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    scalar = scalar_of(a.type)
    a = build.apply("min", a, build.apply("sub", scalar.highest, build.apply("max", b, 0)))
    a = build.apply("max", a, build.apply("sub", scalar.lowest, build.apply("min", b, 0)))
    return build.apply("add", a, b)


def _saturating_sub(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    scalar = scalar_of(a.type)
    a = build.apply("max", a, build.apply("add", scalar.lowest, build.apply("max", b, 0)))
    a = build.apply("min", a, build.apply("add", scalar.highest, build.apply("min", b, 0)))
    return build.apply("sub", a, b)


def _magnitude(build: Builder, a: ir.Value) -> ir.Value:
    return (
        build.apply("select", build.apply("lt", a, 0), build.apply("neg", a), a) if scalar_of(a.type).is_signed else a
    )


def _high_product(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    scalar = scalar_of(a.type)
    unsigned = UNSIGNED[scalar.bits]
    high = build.apply("mul_hi", build.cast(a, unsigned), build.cast(b, unsigned))
    for one, other in (a, b), (b, a):
        high = build.apply(
            "sub", high, build.apply("select", build.apply("lt", one, 0), build.cast(other, unsigned), 0)
        )
    return build.cast(high, scalar)


def _on_bits(name: str, build: Builder, a: ir.Value) -> ir.Value:
    result = build.apply(name, build.cast(a, UNSIGNED[scalar_of(a.type).bits]))
    return build.cast(result, scalar_of(a.type)) if name == "reverse_bits" else result


_RULES: dict[str, Callable[..., ir.Value]] = {
    "div": _quotient,
    "rem": _remainder,
    "div_ceil": partial(_rounded_quotient, down=False),
    "div_floor": partial(_rounded_quotient, down=True),
    "mod_floor": _floored_remainder,
    "shl": partial(_shift, "shl"),
    "shr": partial(_shift, "shr"),
    "clamp": lambda build, x, low, high: build.apply("min", build.apply("max", x, low), high),
    "sigmoid": _sigmoid,
    "saturating_add": _saturating_add,
    "saturating_sub": _saturating_sub,
    "abs": _magnitude,
    "mul_hi": _high_product,
    **{name: partial(_on_bits, name) for name in ("count_ones", "leading_zeros", "trailing_zeros", "reverse_bits")},
}
