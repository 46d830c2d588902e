"""Rounding once: to a narrow float, from a wide integer, and after a fused multiply-add."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from cubec.compiler import types
from cubec.runtime.interpreter.values import Array, dtype_of

# Within these magnitudes, the error terms of a product and a sum of f64 neither overflow nor underflow.
_TINY, _HUGE = 2.0**-400, 2.0**400
_OVERFLOW = Fraction(2**1024 - 2**970)


def widen(x: Array) -> Array:
    return x.astype(np.float64, copy=False)


def narrow(wide: Array, scalar: types.Scalar) -> Array:
    """The nearest value to an f64, ties to even. 8-bit floats saturate."""
    if scalar is types.BF16 or scalar.bits == 8:
        # ml_dtypes rounds twice, through f32, and does not saturate. So it is given only values that it can hold.
        step = np.maximum(np.frexp(wide)[1] - 1, 1 - scalar.exponent_bias) - scalar.mantissa_bits
        wide = np.ldexp(np.rint(np.ldexp(wide, -step)), step)
        if scalar.bits == 8:
            wide = np.clip(wide, -scalar.largest_finite, scalar.largest_finite)
    return wide.astype(dtype_of(scalar), copy=False)


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """An inexact sum gets an odd last bit, so that rounding it to fewer bits is like rounding the exact sum."""
    total, error = _sum_and_error(a, b)
    moves = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def from_integer(x: Array, scalar: types.Scalar) -> Array:
    if x.dtype.itemsize < 8 or scalar is types.F64:
        return narrow(widen(x), scalar)
    low = x & x.dtype.type(0xFFFFFFFF)
    return narrow(_sum_to_odd(widen(x - low), widen(low)), scalar)


def to_integer(x: Array, scalar: types.Scalar) -> Array:
    wide, dtype = widen(x), dtype_of(scalar)
    past_the_top = wide >= float(scalar.highest + 1)
    inside = np.where(np.isnan(wide) | past_the_top, 0.0, np.maximum(wide, float(scalar.lowest)))
    return np.where(past_the_top, dtype.type(scalar.highest), inside.astype(dtype))


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _exactly_fused(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if abs(exact) < _OVERFLOW else np.inf if exact > 0 else -np.inf


def fused(a: Array, b: Array, c: Array, scalar: types.Scalar) -> Array:
    a, b, c = np.broadcast_arrays(widen(a), widen(b), widen(c))
    product = a * b
    if scalar is not types.F64:
        return narrow(_sum_to_odd(product, c), scalar)
    # Dekker's exact product, and then Boldo and Melquiond's sum of three.
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = _sum_and_error(c, product)
    result = total + _sum_to_odd(total_error, product_error)
    operands = np.abs([a, b, c])
    is_finite = np.isfinite(operands)
    is_plain = ~is_finite.all(0) | (a == 0) | (b == 0)
    result = np.where(is_plain, np.where(is_finite[0] & is_finite[1] & ~is_finite[2], c, product + c), result)
    is_extreme = ~is_plain & ((operands > _HUGE) | ((operands < _TINY) & (operands != 0))).any(0)
    result[is_extreme] = list(map(_exactly_fused, *(each[is_extreme].tolist() for each in (a, b, c))))
    return result
