"""What Python's `math` does not take from the C library."""

import ctypes
import functools
import os
from collections.abc import Callable


@functools.cache
def _function(name: str) -> Callable[[float], float]:
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)((name, library))


def lgamma(x: float) -> float:
    """Python's own loses its digits near 1 and 2."""
    return _function("lgamma")(x)
