"""The progress bar, which only a terminal gets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cubec.runtime.autotune import settings


@contextmanager
def steps(name: str, total: int) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each step."""
    if not (settings.shows_progress() and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    # Imported here, since most processes never need it.
    from tqdm import tqdm

    with tqdm(desc=f"cubec: tuning {name}", total=total, unit="step", leave=False) as bar:
        yield bar.update
