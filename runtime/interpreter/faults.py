"""Assertions, and the forms of `std::fault`."""

from __future__ import annotations

import numpy as np

from cubec.runtime.devices import report
from cubec.runtime.interpreter.batch import Site
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array


def require(strand: Strand, holds: Array, message: str, site: Site) -> None:
    if (fails := strand.mask & ~holds).any():
        where = report.culprit(
            int(strand.position("ABSOLUTE_POS")[fails.argmax()]), bool(strand.batch.grid.kernel.block)
        )
        raise site.fault(report.failed_assertion(message, where))


@primitive("contract")
def _contract(strand: Strand, holds: Array) -> None:
    # The user's own line says more than the library's.
    require(strand, holds, strand.constant("why"), strand.site.in_user_code())


@primitive("most_polls")
def _most_polls(strand: Strand) -> Array:
    """Earlier cubes have ended, so a word is there at once or never."""
    return np.array([64], np.uint32)
