"""Interval arithmetic: what an integer operation can give, from what its operands can be."""

from collections.abc import Sequence

from cubec.compiler.types import Scalar

Bounds = tuple[int, int]


def whole(type_: Scalar) -> Bounds:
    return type_.lowest, type_.highest


def result(name: str, type_: Scalar, operands: Sequence[Bounds]) -> Bounds | None:
    """Before any wrapping, so it may not fit the type. None if nothing is known."""
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    natural = low >= 0 and other_low >= 0
    match name:
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "mul":
            corners = [a * b for a in operands[0] for b in operands[1]]
            return min(corners), max(corners)
        case "neg":
            return -high, -low
        case "abs":
            return max(low, -high, 0), max(-low, high)
        case "cast":
            return low, high
        case "min":
            return min(low, other_low), min(high, other_high)
        case "max":
            return max(low, other_low), max(high, other_high)
        case "select":
            return min(operands[1][0], other_low), max(operands[1][1], other_high)
        case "div" if natural:
            return low // max(other_high, 1), high // max(other_low, 1)
        case "rem":
            largest = max(-other_low, other_high, 1) - 1
            return max(min(low, 0), -largest), min(max(high, 0), largest)
        case "mod_floor" if other_low >= 0:
            return 0, max(other_high - 1, 0)
        case "and" if low >= 0 or other_low >= 0:
            return 0, min(top for bottom, top in operands if bottom >= 0)
        case "or" | "xor" if natural:
            return 0, (1 << max(high, other_high).bit_length()) - 1
        case "shl" if natural and other_high < type_.bits:
            return low << other_low, high << other_high
        case "shr" if other_low >= 0 and other_high < type_.bits:
            return min(low >> other_low, low >> other_high), max(high >> other_low, high >> other_high)
        case "count_ones" | "leading_zeros" | "trailing_zeros":
            return 0, 64
    return None
