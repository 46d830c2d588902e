"""Checks of the plain values that callers pass. Each refusal names the parameter."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cubec.compiler.errors import LaunchError, advice_for
from cubec.compiler.host.arrays import Strided
from cubec.compiler.host.symbols import is_symbol, pinned, resolved

# As many as NumPy's arrays can have.
_MOST_AXES = 64


def shown(value: Any, depth: int = 2) -> str:
    """For a message: short, whatever the value is."""
    value = value.kind(pinned(value)) if is_symbol(value) else value
    if isinstance(value, tuple | list) and len(value) <= 8 and depth:
        items = ", ".join(shown(each, depth - 1) for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)[:60]
    return "an array" if isinstance(value, Strided) else f"a {type(value).__name__}"


def refusal(name: str, wanted: str, value: Any) -> LaunchError:
    return LaunchError(f"`{name}` must be {wanted}, not {shown(value)}")


def is_whole(value: Any) -> bool:
    """An array is not, even of one integer: it can change after a call has been remembered by it."""
    return type(value) is int or (isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64))


def whole(value: Any) -> int:
    """As an `int`, or as the symbol that it is."""
    result: int = resolved(value) if is_symbol(value) else int(value)
    return result


def flag(name: str, value: Any) -> bool:
    if not (isinstance(value, bool | np.bool_) or (is_whole(value) and value in (0, 1))):
        raise refusal(name, "True or False", value)
    return bool(value)


def number(name: str, value: Any, lowest: float, highest: float) -> float:
    with contextlib.suppress(OverflowError, TypeError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and lowest <= float(value) <= highest:
            return float(value)
    raise refusal(name, f"a finite number from {lowest:.3g} to {highest:.3g}", value)


def count(name: str, value: Any) -> int:
    if not (is_whole(value) and 0 <= whole(value) < 2**63):
        raise refusal(name, "one whole number from 0 up", value)
    return whole(value)


def stream(value: Any) -> int:
    """The handle of a stream of PyTorch, of CuPy, or of the protocol that they share."""
    if hasattr(value, "__cuda_stream__") and not isinstance(value, type):
        value = value.__cuda_stream__()[1]
    return count("stream", getattr(value, "cuda_stream", getattr(value, "ptr", value)))


def counts(name: str, value: Any, lowest: int = 0) -> tuple[int, ...]:
    """A whole number, or a sequence with one for each axis, as a tuple."""
    is_sequence = isinstance(value, Sequence) and not isinstance(value, bytes | bytearray)
    items = list(islice(value, _MOST_AXES + 1)) if is_sequence else [value]
    if not (0 < len(items) <= _MOST_AXES and all(is_whole(each) and lowest <= whole(each) < 2**63 for each in items)):
        raise refusal(name, f"a whole number from {lowest} up, or a sequence of them", value)
    return tuple(map(whole, items))


def path(name: str, value: Any) -> Path:
    with contextlib.suppress(TypeError, ValueError):
        if b"\0" not in os.fsencode(value):
            return Path(os.fsdecode(value))
    raise refusal(name, "the name of a file", value)


def one_of(name: str, value: Any, choices: Collection[str], kind: str) -> str:
    if not (isinstance(value, str) and value in choices):
        raise LaunchError(f"`{name}`: {shown(value)} is not {kind}; {advice_for(value, choices)}")
    return str(value)
