"""Assertions, wrapped positions, and the forms of `std::fault`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubec.compiler import typed
from cubec.runtime.devices import report
from cubec.runtime.interpreter.batch import Site
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array


def require(strand: Strand, holds: Array, message: str, site: Site) -> None:
    if (fails := strand.mask & ~holds).any():
        raise site.fault(report.failed_assertion(message, _first_of(strand, fails)))


def _first_of(strand: Strand, units: Array) -> str:
    return report.culprit(int(strand.position("ABSOLUTE_POS")[units.argmax()]), bool(strand.batch.grid.kernel.block))


class Watcher:
    """For one strand, the kernel's `watches`."""

    def __init__(self, kernel: typed.Kernel) -> None:
        self.kernel = kernel
        self.has_wrapped: Array = np.zeros(1, bool)

    def see(self, strand: Strand, expression: typed.Expression, operands: Sequence[Array]) -> None:
        if expression in self.kernel.differences:
            self.has_wrapped = self.has_wrapped | (strand.mask & (operands[0] < (*operands, 0)[1]))
        for watch in self.kernel.watches.get(expression, ()):
            value = operands[watch.operand]
            if (fails := strand.mask & self.has_wrapped & (value > np.iinfo(value.dtype).max // 2)).any():
                site = Site(expression.span, strand.calls)
                raise site.fault(report.wrapped(watch.problem, _first_of(strand, fails)), watch.remedy)


@primitive("contract")
def _contract(strand: Strand, holds: Array) -> None:
    # The user's own line says more than the library's.
    require(strand, holds, strand.constant("why"), strand.site.in_user_code())


@primitive("most_polls")
def _most_polls(strand: Strand) -> Array:
    """Earlier cubes have ended, so a word is there at once or never."""
    return np.array([64], np.uint32)
