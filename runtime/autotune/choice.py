"""Tuning for the library's operations, where one candidate may launch several kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.runtime.autotune import contest, keys, settings, store
from cubec.runtime.autotune.scratch import Scratch, parts_of, with_parts
from cubec.runtime.autotune.store import Candidate
from cubec.runtime.devices.base import Device
from cubec.runtime.memory import OutOfMemoryError
from cubec.runtime.regions import region_of


def choose(
    name: str,
    device: Device,
    key: tuple[str | int, ...],
    candidates: Sequence[Candidate],
    run: Callable[..., None],
    arrays: Sequence[Any],
    written: Sequence[int],
    measure: bool,
    *,
    tolerance: float | None = None,
) -> Candidate:
    """The stored choice if it is among the candidates; else the fastest, if that may be measured now; else the first.

    `run(candidate, *arrays)` launches the work, and writes the arrays at the positions in `written`. It is only called
    with `cubec.Tensor` copies in place of those. The caller then launches the choice itself.
    """
    if not candidates:
        raise LaunchError(f"`{name}` has no candidate to choose")
    subject = keys.subject(name, device, key)

    def among_candidates(result: store.Result | None) -> Candidate | None:
        choice = result and store.spelled(result.choice)
        return next((each for each in candidates if store.spelled(each) == choice), None) if choice else None

    if (found := among_candidates(store.find(subject))) is not None:
        return found
    if not measure or len(candidates) == 1 or settings.mode() == "off" or settings.is_capturing(device, None):
        return candidates[0]
    with contest.LOCK:
        # Another thread may have finished meanwhile.
        if (found := among_candidates(store.find(subject))) is not None:
            return found
        try:
            scratch, stand_ins = _scratch(name, device, arrays, written)
            rivals = [contest.Rival(dict(each), partial(run, each, *stand_ins)) for each in candidates]
            found = among_candidates(contest.Contest(subject, scratch, rivals, tolerance=tolerance).hold())
        except OutOfMemoryError:
            # There is no room for the copies, but there may be for the work itself.
            found = None
    return candidates[0] if found is None else found


def _scratch(name: str, device: Device, arrays: Sequence[Any], written: Sequence[int]) -> tuple[Scratch, list[Any]]:
    parts = [(position, part) for position, value in enumerate(arrays) for part in parts_of(value)]
    regions = {at: region for at, (_, part) in enumerate(parts) if (region := region_of(part, name, None))}
    outputs = {range(len(arrays))[position] for position in written}
    if any(region.device is not device for at, region in regions.items() if parts[at][0] in outputs):
        raise LaunchError(f"to tune `{name}`, the arrays that it writes must be on {device.name}")
    names = {at: f"arrays[{parts[at][0]}]" for at in regions if parts[at][0] in outputs}
    scratch = Scratch(device, regions, names, None)
    replaced = (scratch.stand_ins.get(at, part) for at, (_, part) in enumerate(parts))
    return scratch, [with_parts(value, replaced) for value in arrays]
