"""NumPy's dtypes and the language's scalars."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import field
from itertools import pairwise
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import LaunchError, advice_for
from cubec.runtime.parameters import shown

# As NumPy, ml_dtypes and PyTorch all name them.
_NAMES = {
    "bool": "bool", "f16": "float16", "f32": "float32", "f64": "float64", "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2",
    **{f"i{bits}": f"int{bits}" for bits in types.SIGNED}, **{f"u{bits}": f"uint{bits}" for bits in types.UNSIGNED},
}  # fmt: skip
BY_LIBRARY_NAME = {theirs: types.SCALARS[ours] for ours, theirs in _NAMES.items()}
_COMPLEX = "complex64", "complex128"


class Structured(types.Scalar, eq=False):
    """The elements of a structured or a complex array. They are moved whole, and a kernel sees them as structs."""

    dtype: np.dtype[Any] = field(kw_only=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _structured, (self.dtype,)


@functools.cache
def _structured(dtype: np.dtype[Any]) -> Structured:
    name = f"{{{', '.join(dtype.names)}}}" if dtype.names else dtype.name
    return Structured(name, "void", 8 * dtype.itemsize, dtype=dtype)


COMPLEX = tuple(_structured(np.dtype(name)) for name in _COMPLEX)


def fields_of(dtype: np.dtype[Any]) -> dict[str, tuple[np.dtype[Any], int]]:
    """Each with its offset."""
    if dtype.name in _COMPLEX:
        part = np.dtype(f"f{dtype.itemsize // 2}")
        return {"re": (part, 0), "im": (part, part.itemsize)}
    fields: Any = dtype.fields
    return {name: fields[name][:2] for name in dtype.names or ()}


def spans_of(dtype: np.dtype[Any], start: int = 0) -> list[tuple[int, int]]:
    """Where each innermost field starts and ends, in order. The bytes between may be another view's fields."""
    if not dtype.base.names:
        return [(start, start + dtype.itemsize)] * bool(dtype.itemsize)
    items, fields = range(start, start + dtype.itemsize, dtype.base.itemsize or 1), fields_of(dtype.base).values()
    return sorted(span for item in items for inner, offset in fields for span in spans_of(inner, item + offset))


def overlap(spans: Iterable[tuple[int, int]]) -> bool:
    return any(end > start for (_, end), (start, _) in pairwise(sorted(spans)))


def is_native(dtype: np.dtype[Any]) -> bool:
    """NumPy's own `isnative` overlooks a field with a shape."""
    return dtype == dtype.newbyteorder("=") if dtype.base.names else dtype.base.isnative


def unshared(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A copy, where assigning to `names` could change it."""
    return dtype.newbyteorder("|") if dtype.names else dtype


def to_numpy(scalar: types.Scalar) -> np.dtype[Any]:
    return unshared(scalar.dtype) if isinstance(scalar, Structured) else _numpy_scalar(scalar)


@functools.cache
def _numpy_scalar(scalar: types.Scalar) -> np.dtype[Any]:
    if hasattr(np, _NAMES[scalar.name]) or scalar is types.BOOL:
        return np.dtype(_NAMES[scalar.name])
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _NAMES[scalar.name]))
    return dtype


@functools.lru_cache(maxsize=256)
def from_library(dtype: Any) -> types.Scalar | None:
    """Of a NumPy or PyTorch dtype."""
    return BY_LIBRARY_NAME.get(dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch."))


def of_elements(dtype: Any) -> types.Scalar | None:
    """Like `from_library`, for any array that a device can hold."""
    if scalar := from_library(dtype):
        return scalar
    if not isinstance(dtype, np.dtype):
        name = str(dtype).removeprefix("torch.")
        return _structured(np.dtype(name)) if name in _COMPLEX else None
    if dtype.name in _COMPLEX or (dtype.names and dtype.itemsize and not dtype.hasobject):
        # Plain `void`, in place of a record array's own class.
        return _structured(np.dtype((np.void, native)) if (native := dtype.newbyteorder("=")).names else native)
    return None


def parse_elements(dtype: Any, what: str) -> tuple[types.Scalar, tuple[int, ...]]:
    """Like `parse`, for any array that a device can hold. As in NumPy, a dtype may bring axes of its own."""
    scalar, shape = None, ()
    if type(dtype).__name__ == "dtype":
        scalar = of_elements(dtype)
    elif not isinstance(dtype, types.Scalar):
        with suppress(TypeError, ValueError, SyntaxError):
            given = np.dtype(dtype)
            scalar, shape = of_elements(given.base), given.shape
    return (scalar, shape) if isinstance(scalar, Structured) or (scalar and shape) else (parse(dtype, what), ())


def names_other_byte_order(dtype: Any) -> bool:
    """Parsing drops the order, which suits values but not bytes."""
    with suppress(TypeError, ValueError, SyntaxError):
        return not is_native(np.dtype(dtype))
    return False


def parse(dtype: Any, what: str) -> types.Scalar:
    """A scalar's name in the language, or any dtype of NumPy or PyTorch. So `"i8"` has 8 bits, not NumPy's 8 bytes."""
    if isinstance(dtype, types.Scalar):
        return dtype
    if not (isinstance(dtype, str | type | np.dtype) or type(dtype).__name__ == "dtype"):
        raise LaunchError(f'{what} must be a type such as "f32", not {shown(dtype)}')
    name = dtype if isinstance(dtype, str) else str(dtype).removeprefix("torch.")
    scalar = types.SCALARS.get(name) or BY_LIBRARY_NAME.get(name)
    if scalar is None:
        with suppress(TypeError, ValueError, SyntaxError):
            scalar = from_library(np.dtype(dtype))
    if scalar is None:
        raise LaunchError(f"{what}: {dtype!r:.60} is not a scalar type; {advice_for(name, types.SCALARS)}")
    return scalar
