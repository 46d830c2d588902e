"""Autotuning: measures ways to do the same work, and remembers the fastest that gives the right result."""

from cubec.runtime.autotune.choice import choose
from cubec.runtime.autotune.keys import bucket
from cubec.runtime.autotune.settings import configure, generation, library_tunes
from cubec.runtime.autotune.store import Result, Trial, clear, export_results, import_results, results

__all__ = [
    "Result",
    "Trial",
    "bucket",
    "choose",
    "clear",
    "configure",
    "export_results",
    "generation",
    "import_results",
    "library_tunes",
    "results",
]
