"""The language's one meaning, in Python numbers: for comptime, constant folding and launch expressions."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from cubec.compiler import libm, ops
from cubec.compiler.types import BOOL, E4M3, F64, Line, Scalar, Type, lanes_of, scalar_of

Number = int | float | Fraction


def wrap(type_: Scalar, value: int) -> int:
    return (value - type_.lowest) % (1 << type_.bits) + type_.lowest


def round_to(type_: Scalar, value: Number, saturate: bool = True) -> float:
    """The nearest value of a float type, ties to even. Past the range, 8-bit floats saturate if asked to."""
    if isinstance(value, float) and (type_ is F64 or value == 0 or math.isnan(value)):
        return value
    magnitude = -value if value < 0 else value
    if isinstance(magnitude, float):
        exponent = math.frexp(magnitude)[1] - 1
    else:
        exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
        exponent -= magnitude < Fraction(2) ** exponent
    rounded = math.inf
    if magnitude != math.inf and exponent <= type_.exponent_bias + 1:
        step = max(exponent, 1 - type_.exponent_bias) - type_.mantissa_bits
        steps = round(math.ldexp(magnitude, -step) if isinstance(magnitude, float) else magnitude / Fraction(2) ** step)
        rounded = math.ldexp(steps, step) if steps.bit_length() + step <= 1024 else math.inf
    if rounded > type_.largest_finite:
        rounded = type_.largest_finite if saturate and type_.bits == 8 else math.inf
    return -rounded if value < 0 else rounded


def to_bits(type_: Scalar, value: Any) -> int:
    if not type_.is_float:
        return int(value) % (1 << type_.bits)
    double: int = struct.unpack("<Q", struct.pack("<d", value))[0]
    if type_ is F64:
        return double
    sign, mantissa_bits = double >> 63 << type_.bits - 1, type_.mantissa_bits
    infinity = (1 << type_.bits - 1) - (1 << mantissa_bits)
    if math.isnan(value):
        payload = double % (1 << 52) >> 52 - mantissa_bits
        return sign | infinity | (7 if type_ is E4M3 else payload or 1 << mantissa_bits - 1)
    if math.isinf(value) or value == 0:
        return sign | (infinity if value else 0)
    exponent = max(math.frexp(value)[1] - 1, 1 - type_.exponent_bias)
    steps = int(math.ldexp(abs(value), mantissa_bits - exponent))
    return sign | (exponent + type_.exponent_bias - 1 << mantissa_bits) + steps


def from_bits(type_: Scalar, bits: int) -> Any:
    if not type_.is_float:
        return bits != 0 if type_ is BOOL else wrap(type_, bits)
    sign, mantissa_bits = bits >> type_.bits - 1, type_.mantissa_bits
    exponent, mantissa = divmod(bits % (1 << type_.bits - 1), 1 << mantissa_bits)
    if exponent == 2 * type_.exponent_bias + 1 and (type_ is not E4M3 or mantissa == 7):
        return struct.unpack("<d", struct.pack("<Q", sign << 63 | 0x7FF << 52 | mantissa << 52 - mantissa_bits))[0]
    steps = mantissa + (1 << mantissa_bits if exponent else 0)
    magnitude = math.ldexp(steps, max(exponent, 1) - type_.exponent_bias - mantissa_bits)
    return -magnitude if sign else magnitude


def cast(result: Scalar, value: Any) -> Any:
    if result.is_float:
        return round_to(result, value if isinstance(value, float) else int(value))
    if result is BOOL:
        return bool(value)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(result.lowest, min(result.highest, value)))
    return wrap(result, int(value))


def _quotient(a: int, b: int) -> int:
    return a if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_INTEGER: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "neg", "abs", "and", "or", "xor")},
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b if b else 0,
    "min": min,
    "max": max,
    "div_ceil": lambda a, b: -(-a // b) if b else a,
    "div_floor": lambda a, b: a // b if b else a,
    "mod_floor": lambda a, b: a % b if b else 0,
}

_BY_WIDTH: dict[str, Callable[..., int]] = {
    "shl": lambda type_, a, b: a << b % type_.bits,
    "shr": lambda type_, a, b: a >> b % type_.bits,
    "not": lambda type_, a: not a if type_ is BOOL else ~a,
    "mul_hi": lambda type_, a, b: a * b >> type_.bits,
    "saturating_add": lambda type_, a, b: max(type_.lowest, min(type_.highest, a + b)),
    "saturating_sub": lambda type_, a, b: max(type_.lowest, min(type_.highest, a - b)),
    "count_ones": lambda type_, a: to_bits(type_, a).bit_count(),
    "leading_zeros": lambda type_, a: type_.bits - to_bits(type_, a).bit_length(),
    "trailing_zeros": lambda type_, a: (a & -a).bit_length() - 1 if a else type_.bits,
    "reverse_bits": lambda type_, a: int(f"{to_bits(type_, a):0{type_.bits}b}"[::-1], 2),
}


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _extreme(pick: Callable[..., float]) -> Callable[[float, float], float]:
    return lambda a, b: b if a != a else a if b != b else pick(a, b, key=lambda x: (x, math.copysign(1, x)))


def _whole(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda a: math.copysign(rounding(a), a) if math.isfinite(a) else a


def _logarithm(function: Callable[[float], float], pole: float) -> Callable[[float], float]:
    return lambda a: -math.inf if a == pole else function(a)


def _cube_root(a: float) -> Number:
    """The C library's can miss a whole root, so an exact step of Newton's method corrects it."""
    if a == 0 or not math.isfinite(a):
        return a
    root = Fraction(math.cbrt(a))
    return (2 * root + Fraction(a) / root**2) / 3


def _fused(a: float, b: float, c: float) -> Number:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    return Fraction(a) * Fraction(b) + Fraction(c) or (a * b + c if c == 0 else 0.0)


def _power(a: float, b: float) -> float:
    if a < 0 and math.isfinite(a) and math.isfinite(b) and b != int(b):
        return math.nan
    try:
        return math.pow(a, b)
    except (OverflowError, ValueError):
        return math.copysign(math.inf, a) if b % 2 == 1 else math.inf


def _floored_remainder(a: float, b: float) -> float:
    remainder = math.fmod(a, b)
    return remainder + b if remainder != 0 and (remainder < 0) != (b < 0) else remainder


# A function outside its domain raises ValueError, which gives NaN.
_FLOAT: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "exp2", "expm1", "erf", "erfc", "hypot", "atan2")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")},
    "div": _divide,
    "rem": math.fmod,
    "mod_floor": _floored_remainder,
    "min": _extreme(min),
    "max": _extreme(max),
    "fma": _fused,
    "rsqrt": lambda a: _divide(1.0, math.sqrt(a)),
    "log": _logarithm(math.log, 0),
    "log2": _logarithm(math.log2, 0),
    "log1p": _logarithm(math.log1p, -1),
    "log10": _logarithm(math.log10, 0),
    "cbrt": _cube_root,
    "asinh": math.asinh,
    "acosh": math.acosh,
    "atanh": lambda a: a * math.inf if abs(a) == 1 else math.atanh(a),
    "lgamma": libm.lgamma,
    "sigmoid": lambda a: math.exp(min(a, 0)) / (1 + math.exp(-abs(a))),
    "pow": _power,
    "floor": _whole(math.floor),
    "ceil": _whole(math.ceil),
    "trunc": _whole(math.trunc),
    "round": _whole(round),
}

_TESTS: dict[str, Callable[..., bool]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "is_nan": math.isnan,
    "is_inf": math.isinf,
}


def scalar(name: str, result: Scalar, source: Scalar, values: Sequence[Any]) -> Any:
    """One operation on scalars. `source` is the last operand's type."""
    if name in _TESTS:
        return _TESTS[name](*values)
    if name == "cast":
        return values[0] if result is source else cast(result, values[0])
    if name == "select":
        return values[1] if values[0] else values[2]
    if name == "bitcast":
        return from_bits(result, to_bits(source, values[0]))
    if name == "clamp":
        return scalar("min", result, source, [scalar("max", result, source, values[:2]), values[2]])
    if not source.is_float:
        exact = _INTEGER[name](*values) if name in _INTEGER else _BY_WIDTH[name](source, *values)
        return bool(exact) if result is BOOL else wrap(result, exact)
    try:
        return round_to(result, _FLOAT[name](*values))
    except ValueError:
        return math.nan
    except OverflowError:
        return math.copysign(math.inf, values[0]) if name == "sinh" else math.inf


def apply(name: str, result: Type, source: Type, values: Sequence[Any]) -> Any:
    """One pure operation on scalars or lines."""
    if isinstance(result, Scalar) and isinstance(source, Scalar) and name != "dot":
        return scalar(name, result, source, values)
    element, source_element = scalar_of(result), scalar_of(source)
    if name == "splat":
        return (values[0],) * lanes_of(result)
    if name == "dot":
        products = apply("mul", source, source, values)
        return apply("line_sum", result, source, [products]) if isinstance(source, Line) else products
    if name in ops.LINE_REDUCTIONS:
        lanes = values[0]
        while half := len(lanes) // 2:
            pairs = zip(lanes[:half], lanes[half:], strict=True)
            lanes = [scalar(ops.LINE_REDUCTIONS[name].summary, element, element, pair) for pair in pairs]
        return lanes[0]
    if name == "bitcast":
        lanes = values[0] if isinstance(source, Line) else values
        bits = sum(to_bits(source_element, lane) << source_element.bits * at for at, lane in enumerate(lanes))
        mask = (1 << element.bits) - 1
        parts = [from_bits(element, bits >> element.bits * at & mask) for at in range(lanes_of(result))]
        return tuple(parts) if isinstance(result, Line) else parts[0]
    return tuple(scalar(name, element, source_element, lane) for lane in zip(*values, strict=True))
