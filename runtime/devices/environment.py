"""Sets environment variables for a driver to read, and only for as long as it reads them."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_lock = threading.RLock()


def _get(name: str) -> str | None:
    """As C code sees it. `os.environ` misses what a library has set since Python started."""
    if os.name != "posix":
        return os.environ.get(name)
    value = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))(name.encode())
    return None if value is None else os.fsdecode(value)


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.unsetenv(name)
    else:
        os.putenv(name, value)


@contextmanager
def temporarily(variables: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable. Only C code sees the change, and `os.environ` never does."""
    with _lock:
        before = {name: _get(name) for name in variables}
        try:
            for name, value in variables.items():
                _put(name, value)
            yield
        finally:
            for name, value in before.items():
                _put(name, value)
