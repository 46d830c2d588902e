"""The fields of a `std::divide::Divisor`, which divides by multiplying."""

from __future__ import annotations

from cubec.compiler.host import tracing

_WORD = 2**32 - 1
# Those after `value`, each with the most that it can be.
_FIELDS = {"multiplier": _WORD, "wide_low": _WORD, "wide_high": _WORD, "first_shift": 1, "second_shift": 63}


def reciprocal(value: int) -> tuple[int, ...]:
    """The launch program has no numbers this wide, so each language has this function."""
    if value <= 1:
        return 1, 1, 0, 0, 0
    bits = (value - 1).bit_length()
    wide = (((1 << bits) - value) << 64) // value
    # A larger number makes the launch use 64 bits.
    return (wide >> 32) + 1 if bits <= 32 else 0, (wide + 1) & _WORD, (wide + 1) >> 32, 1, bits - 1


def narrow(value: int) -> tuple[int, int]:
    """For a dividend below 2^31, the quotient is `(mul_hi(dividend, multiplier) + dividend) >> shift`."""
    parts = fields(value)
    return parts["multiplier"], parts["first_shift"] + parts["second_shift"]


def fields(value: int) -> dict[str, int]:
    numbers = tracing.call(reciprocal, value)
    return {name: tracing.within(numbers[at], 0, most) for at, (name, most) in enumerate(_FIELDS.items())}
