"""Whether a candidate's result is the plain one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cubec.runtime.autotune.scratch import Place, State

# f32 and f64 have room for a long sum in another order. The narrow types are summed in f32 and rounded once, so they
# need only a few steps.
TOLERANCES = {"f64": 2.0**-40, "f32": 2.0**-13, "f16": 2.0**-8, "bf16": 2.0**-6, "e4m3": 2.0**-3, "e5m2": 2.0**-2}
# How many elements are widened at once, which bounds the host's memory.
_CHUNK = 1 << 18
# Fewer elements than this share may keep their value by chance.
_COINCIDENCE = 0.01


def _widened(output: Place, bits: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    # A signalling NaN is a value like any other here.
    with np.errstate(invalid="ignore"):
        return output.values(bits).astype(np.float64)


class Expectation:
    """The plain result from one starting state."""

    def __init__(self, outputs: Sequence[Place], start: State, result: State, tolerance: float | None) -> None:
        self.outputs, self.start, self.result, self.tolerance = outputs, start, result, tolerance

    def difference(self, found: State) -> str | None:
        """Says where `found` is not this result. `found` is changed."""
        for output in self.outputs:
            if problem := self._difference_in(output, found):
                return problem
            output.within(found)[...] = output.within(self.result)
        for output in self.outputs:
            if not np.array_equal(found[output.area], self.result[output.area]):
                return f"it writes outside the elements of `{output.name}`"
        return None

    def _difference_in(self, output: Place, found: State) -> str | None:
        wanted, given = (output.within(state).reshape(-1) for state in (self.result, found))
        scalar, typical = output.region.dtype, None
        for start in range(0, wanted.size, _CHUNK):
            wrong = start + np.flatnonzero(wanted[start : start + _CHUNK] != given[start : start + _CHUNK])
            if wrong.size and scalar.is_float:
                typical = self._typical(output, wanted) if typical is None else typical
                tolerance = TOLERANCES[scalar.name] if self.tolerance is None else self.tolerance
                # Among subnormal numbers, rounding takes steps of one size.
                floor = max(typical, 2.0 ** (1 - scalar.exponent_bias))
                plain, theirs = _widened(output, wanted[wrong]), _widened(output, given[wrong])
                with np.errstate(invalid="ignore", over="ignore"):
                    is_near = np.abs(theirs - plain) <= tolerance * np.abs(plain) + tolerance * floor
                wrong = wrong[~((is_near & np.isfinite(plain)) | (np.isnan(plain) & np.isnan(theirs)))]
            if wrong.size:
                index = ", ".join(map(str, np.unravel_index(wrong[0], output.region.shape)))
                one, other = (output.values(bits[wrong[:1]])[0] for bits in (given, wanted))
                return f"`{output.name}[{index}]` is {one!s}, not {other!s}"
        return None

    def _typical(self, output: Place, wanted: np.ndarray[Any, Any]) -> float:
        """The median size of the values written. A sum that cancels is only as exact as its neighbours.

        Unlike the largest or the mean, it is not moved by a few huge values, nor by what the array held before.
        """
        written = wanted[wanted != output.within(self.start).reshape(-1)]
        sample = written if written.size else wanted
        sizes = np.abs(_widened(output, sample[:: sample.size // _CHUNK | 1]))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0

    def revealing_start(self) -> State | None:
        """Where an array held its result already, a candidate that skips work looks right. This start shows it up.

        Integers only ever become zero, since other values could hang a kernel that keeps a lock in them.
        """
        start = None
        for output in self.outputs:
            before = output.within(self.start)
            kept = before == output.within(self.result)
            if not output.region.dtype.is_float:
                kept &= before != 0
            # However few they are, the last elements are those that a ragged size leaves out.
            if np.count_nonzero(kept) > _COINCIDENCE * kept.size or (kept.size and kept.flat[-1]):
                start = start or [contents.copy() for contents in self.start]
                is_zero = _widened(output, before[kept]) == 0 if output.region.dtype.is_float else np.False_
                output.values(output.within(start))[kept] = is_zero.astype(np.float32)
        return start
