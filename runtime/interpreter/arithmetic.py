"""The language's one meaning for each pure operation, on arrays. The caller silences NumPy's warnings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubec.compiler import libm, ops, types
from cubec.runtime.interpreter import floats
from cubec.runtime.interpreter.values import Array, dtype_of, filled

Function = Callable[..., Any]

_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_REVERSED_BYTE = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def _width(x: Array) -> int:
    return x.dtype.itemsize * 8


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x)[..., None].view(np.uint8)


def _divisor(a: Array, b: Array) -> Array:
    """Dividing by 1 gives what the language asks of `x / 0` and `MIN / -1`."""
    if b.size == 1 and b.item() > 0:
        return b
    is_special = (b == 0) | ((b == -1) & (a == np.iinfo(a.dtype).min)) if a.dtype.kind == "i" else b == 0
    return np.where(is_special, b.dtype.type(1), b) if is_special.any() else b


def _divide(a: Array, b: Array) -> Any:
    b = _divisor(a, b)
    return a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b


def _divide_up(a: Array, b: Array) -> Any:
    quotient, remainder = np.divmod(a, _divisor(a, b))
    return quotient + (remainder != 0)


def _shift_count(a: Array, count: Array) -> Any:
    return count.astype(a.dtype, copy=False) & (_width(a) - 1)


def _upper_product(a: Array, b: Array) -> Any:
    if _width(a) < 64:
        return (a.astype(f"{a.dtype.kind}8") * b >> _width(a)).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((bits_of(x) >> 32, bits_of(x) & 0xFFFFFFFF) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    upper = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
    return upper.view(a.dtype) - b * (a < 0) - a * (b < 0)


def _saturated(a: Array, wrapped: Array, rises: Array) -> Array:
    limits, number = np.iinfo(a.dtype), a.dtype.type
    lower = np.where(~rises & (wrapped > a), number(limits.min), wrapped)
    return np.where(rises & (wrapped < a), number(limits.max), lower)


def _count_ones(x: Array) -> Any:
    return _ONES_IN_BYTE[_bytes(x)].sum(-1, np.uint32)


def _leading_zeros(x: Array) -> Any:
    smeared = bits_of(x)
    for power in range(_width(x).bit_length() - 1):
        smeared = smeared | smeared >> (1 << power)
    return _count_ones(~smeared)


_ANY_NUMBER: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

_INTEGER: dict[str, Function] = {
    **_ANY_NUMBER,
    "div": _divide,
    "rem": lambda a, b: np.fmod(a, _divisor(a, b)),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda a, b: a << _shift_count(a, b),
    "shr": lambda a, b: a >> _shift_count(a, b),
    "neg": np.negative,
    "not": np.invert,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div_ceil": _divide_up,
    "div_floor": lambda a, b: a // _divisor(a, b),
    "mod_floor": lambda a, b: a % _divisor(a, b),
    "mul_hi": _upper_product,
    "saturating_add": lambda a, b: _saturated(a, a + b, b > 0),
    "saturating_sub": lambda a, b: _saturated(a, a - b, b < 0),
    "count_ones": _count_ones,
    "leading_zeros": _leading_zeros,
    "trailing_zeros": lambda a: _count_ones(~a & (a - 1)),
    "reverse_bits": lambda a: _bytes(_REVERSED_BYTE[_bytes(a)[..., ::-1]])[..., 0].view(a.dtype)[..., 0],
}


def _floored_remainder(a: Array, b: Array) -> Array:
    remainder = np.fmod(a, b)
    return np.where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)


def _in_long_double(function: Function) -> Function:
    """glibc's `double` functions lose bits in `cbrt`, and where a huge angle is nearest to a multiple of pi / 2."""
    return lambda a: function(a.astype(np.longdouble)).astype(np.float64)


def _power(a: Array, b: Array) -> Any:
    # NumPy takes a square root for a lone exponent of 0.5, which differs from C at -0.0 and at minus infinity.
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), np.power(a, b))


# These round correctly, or not at all, in f32 as they do in f64.
_EXACT: dict[str, Function] = {
    **_ANY_NUMBER,
    "div": np.divide,
    "rem": np.fmod,
    "mod_floor": _floored_remainder,
    "min": lambda a, b: np.where((b != b) | (a < b) | ((a == b) & np.signbit(a)), a, b),
    "max": lambda a, b: np.where((b != b) | (a > b) | ((a == b) & np.signbit(b)), a, b),
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "is_nan": np.isnan,
    "is_inf": np.isinf,
}

_FLOAT: dict[str, Function] = {
    **_EXACT,
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh")},
    **{name: _in_long_double(getattr(np, name)) for name in ("sin", "cos", "tan", "cbrt")},
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "pow": _power,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": np.vectorize(math.erf, [np.float64]),
    "erfc": np.vectorize(math.erfc, [np.float64]),
    "lgamma": np.vectorize(libm.lgamma, [np.float64]),
    "sigmoid": lambda a: np.exp(np.minimum(a, 0)) / (1 + np.exp(-np.abs(a))),
}


def ufunc_for(name: str, scalar: types.Scalar) -> np.ufunc | None:
    """NumPy's own function, where that has the language's meaning."""
    function = (_INTEGER if scalar.is_integer else _EXACT if scalar.bits >= 32 else {}).get(name)
    return function if isinstance(function, np.ufunc) else None


def per_lane(name: str, scalar: types.Scalar, *operands: Array) -> Array:
    """An operation whose first operand is a `scalar`, or a line of them."""
    result: Array
    if name == "clamp":
        return per_lane("min", scalar, per_lane("max", scalar, *operands[:2]), operands[2])
    if not scalar.is_float:
        result = _INTEGER[name](*operands)
    elif name in _EXACT and scalar.bits >= 32:
        result = _EXACT[name](*operands)
    elif name in ("neg", "abs"):
        bits, sign = bits_of(operands[0]), 1 << scalar.bits - 1
        result = (bits ^ sign if name == "neg" else bits & sign - 1).view(operands[0].dtype)
    elif name == "fma":
        result = floats.fused(operands[0], operands[1], operands[2], scalar)
    else:
        result = _FLOAT[name](*map(floats.widen, operands))
        return result if result.dtype == np.bool_ else floats.narrow(result, scalar)
    return result


def cast(x: Array, source: types.Scalar, result: types.Scalar) -> Array:
    if source is result:
        return x
    if result.is_float:
        return floats.narrow(floats.widen(x), result) if source.is_float else floats.from_integer(x, result)
    return floats.to_integer(x, result) if source.is_float else x.astype(dtype_of(result), copy=False)


def _bitcast(x: Array, result: types.Type) -> Array:
    if isinstance(result, types.Block):
        return x.view(dtype_of(types.scalar_of(result)))
    by_unit = np.ascontiguousarray(np.atleast_2d(x).T).view(dtype_of(types.scalar_of(result)))
    return by_unit.T if isinstance(result, types.Line) else by_unit[:, 0]


def _across_lanes(name: str, scalar: types.Scalar, line: Array) -> Array:
    while half := len(line) // 2:
        line = per_lane(name, scalar, line[:half], line[half:])
    return line.reshape(-1)


def apply(name: str, result: types.Type, source: types.Type, operands: Sequence[Array]) -> Array:
    """A pure row of `ops.OPERATIONS`, or a conversion. `source` is the first operand's type."""
    scalar = types.scalar_of(source)
    match name:
        case "cast":
            return cast(operands[0], scalar, types.scalar_of(result))
        case "bitcast":
            return _bitcast(operands[0], result)
        case "splat" if isinstance(result, types.Block):
            return filled(result, operands[0])
        case "splat":
            return np.repeat(operands[0][None], types.lanes_of(result), 0)
        case "select":
            return np.where(operands[0], operands[1], operands[2])
        case "dot":
            return _across_lanes("add", scalar, np.atleast_2d(per_lane("mul", scalar, *operands)))
    if name in ops.LINE_REDUCTIONS:
        return _across_lanes(ops.LINE_REDUCTIONS[name].summary, scalar, operands[0])
    return per_lane(name, scalar, *operands)
