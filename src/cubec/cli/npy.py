"""Reads .npy files, including those of the floats that NumPy saves but cannot name."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import Error
from cubec.runtime import dtypes

# `np.save` writes bf16 and e4m3 as opaque bytes, and e5m2 under a name that `np.load` refuses.
_OPAQUE = {"|V2": types.BF16, "|V1": types.E4M3}
_E5M2_HEADER, _BYTES_HEADER = b"{'descr': '<f1'", b"{'descr': '|u1'"
_HEADER_START = 32


def read(path: Path) -> np.ndarray[Any, Any]:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if not contents.startswith(np.lib.format.MAGIC_PREFIX):
        raise Error(f"{path} is not a .npy file; make one with `numpy.save`")
    if is_e5m2 := _E5M2_HEADER in contents[:_HEADER_START]:
        contents = contents.replace(_E5M2_HEADER, _BYTES_HEADER, 1)
    try:
        array: np.ndarray[Any, Any] = np.load(io.BytesIO(contents), allow_pickle=False)
    except Exception as error:
        # NumPy lets through whatever parsing a damaged header raises.
        raise Error(f"{path} is damaged or does not hold numbers: {error}") from None
    scalar = types.E5M2 if is_e5m2 else None if array.dtype.names else _OPAQUE.get(array.dtype.str)
    return array.view(dtypes.to_numpy(scalar)) if scalar else array
