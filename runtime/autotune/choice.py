"""Tuning for the library's operations, where one candidate may launch several kernels."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np

from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.runtime import parameters
from cubec.runtime.arguments.values import parts_of, untraced, with_parts
from cubec.runtime.arrays.libraries import any_region_of
from cubec.runtime.autotune import benchmark, divisibility, keys, settings, store
from cubec.runtime.autotune.scratch import Scratch
from cubec.runtime.autotune.selection import Selection
from cubec.runtime.devices.base import Device


def choose(
    name: str,
    device: Device,
    key: tuple[str | int, ...],
    candidates: Sequence[store.Candidate],
    run: Callable[..., None],
    arrays: Sequence[Any],
    written: Sequence[int],
    measure: bool,
    *,
    tolerance: float | None = None,
    sizes: Sequence[int] = (),
) -> store.Candidate:
    """The stored choice if it is among the candidates; else the fastest, if that may be measured now; else the first.

    `run(candidate, *arrays)` launches the work, and writes the arrays at the positions in `written`. It is only called
    with `cubec.Tensor` copies in place of those. The caller then launches the choice itself. A stored choice is first
    checked on each new class of the arrays' extents and of `sizes`.
    """
    key, by_spelling = _checked_key(name, device, key), _by_spelling(name, candidates)
    _require_work(run, arrays, written, sizes)
    measure = parameters.flag("measure", measure)
    tolerance = None if tolerance is None else settings.amount("`tolerance`", tolerance)
    subject, plain = keys.subject(name, device, key), tuple(by_spelling)
    parts = [any_region_of(part, name, None) or part for part in parts_of([*arrays, *sizes])]
    size_class = tracing.call(divisibility.class_of, [*divisibility.sizes_in(parts)], divisibility.base(candidates))
    if tracing.is_active():
        size_class, arrays = tracing.pinned(size_class), untraced(arrays)

    def benchmark_of(names: Sequence[str]) -> benchmark.Benchmark:
        settings.require_takes("`run`", run, candidates[0], *arrays)
        scratch, stand_ins = _scratch(name, device, arrays, written)
        chosen = [by_spelling[each] for each in names]
        runners = [benchmark.Runner(store.as_stored(each), partial(run, each, *stand_ins)) for each in chosen]
        return benchmark.Benchmark(scratch, runners, tolerance=tolerance)

    def check(candidate: str, baselines: list[str]) -> str:
        return selection.check(candidate, baselines) if _writes_on(name, device, arrays, written) else store.UNTRIED

    selection = Selection(subject, plain, size_class, benchmark_of, partial(settings.is_capturing, device, None))
    with tracing.into(None):
        result = selection.result(measure)
        best = next(selection.best_first(result, check), plain[0]) if result else plain[0]
    if selection.is_provisional:
        tracing.abandon()
    return by_spelling[best]


def has_result(name: str, device: Device, sizes: Sequence[int], kinds: Sequence[str | int]) -> bool:
    """For the key that is the buckets of `sizes`, and then `kinds`. A trace holds for all sizes that answer alike."""

    @functools.cache
    def is_stored(*bits: int) -> bool:
        return store.find(keys.subject(name, device, (*(1 << each >> 1 for each in bits), *kinds))) is not None

    return bool(tracing.call(is_stored, *(tracing.maximum(2 * size - 1, 0).bit_length() for size in sizes)))


def _checked_key(name: Any, device: Any, key: Any) -> tuple[str | int, ...]:
    if not isinstance(name, str):
        raise parameters.refusal("name", "a string", name)
    if not isinstance(device, Device):
        raise parameters.refusal("device", "a device, as `cubec.device()` gives", device)
    if not np.iterable(key):
        raise parameters.refusal("key", "a tuple of strings and integers", key)
    parts = tuple(key)
    return parts if all(type(part) in (str, int) for part in parts) else tuple(json.loads(_spelled("`key`", parts)))


def _spelled(what: str, value: Any) -> str:
    try:
        return store.spelled(value)
    except (TypeError, ValueError, RecursionError):
        raise LaunchError(f"{what} can hold only integers, booleans and strings") from None


def _by_spelling(name: str, candidates: Any) -> dict[str, store.Candidate]:
    if not (isinstance(candidates, Sequence) and all(isinstance(each, Mapping) for each in candidates)):
        raise LaunchError('`candidates` must be as in [{"tile": 8}, {"tile": 16}]')
    if not candidates:
        raise LaunchError(f"`{name}` has no candidate to choose")
    found: dict[str, store.Candidate] = {}
    for each in candidates:
        found.setdefault(_spelled("a candidate", each), each)
    return found


def _require_work(run: Any, arrays: Any, written: Any, sizes: Any) -> None:
    if not callable(run):
        raise parameters.refusal("run", "a function", run)
    if not isinstance(arrays, tuple | list):
        raise parameters.refusal("arrays", "a list", arrays)
    for name, numbers in ("written", written), ("sizes", sizes):
        if not (np.iterable(numbers) and isinstance(numbers, Sized) and all(map(divisibility.is_integer, numbers))):
            raise LaunchError(f"`{name}` must be a list of integers")
    if not all(-len(arrays) <= position < len(arrays) for position in written):
        raise LaunchError(f"`written` must hold positions in `arrays`, which has {len(arrays)}")


def _writes_on(name: str, device: Device, arrays: Sequence[Any], written: Sequence[int]) -> bool:
    regions = [any_region_of(part, name, None) for part in parts_of([arrays[position] for position in written])]
    return all(region.device is device for region in regions if region)


def _scratch(name: str, device: Device, arrays: Sequence[Any], written: Sequence[int]) -> tuple[Scratch, list[Any]]:
    parts = [(position, part) for position, value in enumerate(arrays) for part in parts_of(value)]
    regions = {at: region for at, (_, part) in enumerate(parts) if (region := any_region_of(part, name, None))}
    outputs = {range(len(arrays))[position] for position in written}
    if not _writes_on(name, device, arrays, written):
        raise LaunchError(f"to tune `{name}`, the arrays that it writes must be on {device.name}")
    names = {at: f"arrays[{parts[at][0]}]" for at in regions if parts[at][0] in outputs}
    scratch = Scratch(device, regions, names, None)
    replaced = (scratch.stand_ins.get(at, part) for at, (_, part) in enumerate(parts))
    return scratch, [with_parts(value, replaced) for value in arrays]
