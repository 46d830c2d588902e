"""Sets environment variables for a driver to read, and only for as long as it reads them."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_lock = threading.RLock()


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.unsetenv(name)
    else:
        os.putenv(name, value)


@contextmanager
def temporarily(variables: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable. Only C code sees the change: `os.environ` keeps the values that come back afterwards."""
    if not variables:
        yield
        return
    with _lock:
        try:
            for name, value in variables.items():
                _put(name, value)
            yield
        finally:
            for name in variables:
                _put(name, os.environ.get(name))
