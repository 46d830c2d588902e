"""NumPy's dtypes and the language's scalars."""

from __future__ import annotations

import functools
from contextlib import suppress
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


@functools.cache
def to_numpy(scalar: types.Scalar) -> np.dtype[Any]:
    if hasattr(np, _NAMES[scalar.name]) or scalar is types.BOOL:
        return np.dtype(_NAMES[scalar.name])
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _NAMES[scalar.name]))
    return dtype


@functools.lru_cache(maxsize=256)
def from_library(dtype: Any) -> types.Scalar | None:
    """Of a NumPy or PyTorch dtype."""
    return BY_LIBRARY_NAME.get(dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch."))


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
