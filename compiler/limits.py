"""Limits that turn a runaway program into a located error within seconds."""

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

EXPRESSION_DEPTH = 2_000
TYPE_DEPTH = 64
TYPE_PARTS = 100_000
CALL_DEPTH = 200
BRANCH_DEPTH = 48
# After early exits have added levels of their own. Browsers take 127, and count two for each branch.
STRUCTURED_DEPTH = 58
# Where each early exit counts as a level for all that follows it. Lavapipe takes 80, and helpers need some.
WGSL_DEPTH = 64
COMPTIME_STEPS = 2_000_000
CHECKED_EXPRESSIONS = 400_000
LOWERED_OPERATIONS = 400_000
LOCAL_ARRAY_VALUES = 16_384
ARRAY_VALUES = 1 << 20
BLOCK_VALUES = 1 << 18
TENSOR_RANK = 16
# A box of TMA has at most this many dimensions, each of at most this extent.
TMA_RANK, TMA_EXTENT = 5, 256
LOOP_ADAPTERS = 32

# The compiler's tables for a program are not made for two threads at once.
COMPILER_LOCK = threading.RLock()

_PYTHON_FRAMES = 40_000
_lock = threading.Lock()
# For each walker at work, what the limit was when it started, and whether the collector was on.
_settings: list[tuple[int, bool]] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Lets the tree walkers reach the depths above. Python's own limit returns when the last of them ends.

    The cycle collector is off meanwhile. It would rescan the growing trees, which doubles a long kernel's time.
    """
    with _lock:
        _settings.append((sys.getrecursionlimit(), gc.isenabled()))
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _PYTHON_FRAMES))
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            frames, was_collecting = _settings.pop()
            sys.setrecursionlimit(frames)
            if was_collecting:
                gc.enable()


def with_large_stack(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Speeds up a tree walker. CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that a call
    crosses into it. One huge frame gets a chunk of twice its size, and the calls below it fit in the rest.
    """

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return function(*arguments, **keywords)

    call.__code__ = call.__code__.replace(co_stacksize=1 << 15)  # type: ignore[attr-defined]
    return call
