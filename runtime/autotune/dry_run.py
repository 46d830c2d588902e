"""One call of a user's kernel, moved onto scratch arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubec.runtime.api.kernel import Kernel
from cubec.runtime.arguments.values import parts_of, with_parts
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.autotune import settings
from cubec.runtime.autotune.benchmark import REFUSALS
from cubec.runtime.autotune.candidates import Form
from cubec.runtime.autotune.scratch import Scratch
from cubec.runtime.devices.base import Device, Launch
from cubec.runtime.launch.reader import Arguments


def plan(device: Device, form: Form, call: Arguments) -> tuple[dict[str, Any], Launch]:
    """Raises if the candidate refuses the call."""
    launcher, options = form.kernel._launcher, form.kernel._options
    given, key = launcher.adapted(call.positional, {**call.named, **form.named}, options)
    planned = launcher.plan(given, key, options, device.target)
    if not options.plan:
        return given, planned
    # Each candidate binds the caller's arrays for itself, so those are what the scratch arrays stand in for.
    named = launcher.by_name(call.positional, {**call.named, **form.named}, options)
    plain, _ = launcher.signature.adapt(named, options.stream)
    pairs = [zip(_regions(given[name]), _regions(plain[name]), strict=True) for name in given]
    callers = dict(itertools.chain(*pairs))
    return plain, replace(planned, buffers=[each._replace(region=callers[each.region]) for each in planned.buffers])


def _regions(value: Any) -> list[Region]:
    return [part for part in parts_of(value) if isinstance(part, Region)]


def prepare(device: Device, candidates: Sequence[Form], call: Arguments) -> DryRun | None:
    """None if the call writes nothing."""
    refusals = []
    for form in candidates:
        try:
            given, planned = plan(device, form, call)
        except REFUSALS as error:
            refusals.append(error)
            continue
        if not any(each.type.mutable for each in planned.buffers):
            break
        # A candidate that rounds its count down may have no units where another has.
        if planned.geometry.units:
            return DryRun(device, planned, call, given, form.kernel._options.stream if device.has_pointers else None)
    if len(refusals) == len(candidates):
        raise refusals[0]
    return None


class DryRun:
    def __init__(
        self, device: Device, planned: Launch, call: Arguments, given: dict[str, Any], stream: int | None
    ) -> None:
        """`given` has the call's arguments in order, with their arrays as regions."""
        self.device, self.call, self.stream = device, call, stream
        buffers = planned.buffers
        # A host array goes to the device once, so that its copy is not timed.
        self.regions = dict(enumerate(each.region for each in planned.uploaded(device, stream).buffers))
        written = {at: buffer.name for at, buffer in enumerate(buffers) if buffer.type.mutable}
        self.scratch = Scratch(device, self.regions, written, stream)
        # For each part of the arguments that is a buffer, its number.
        numbers = {buffer.region: at for at, buffer in enumerate(buffers)}
        parts = parts_of([*given.values()])
        self.numbers = [numbers.get(part) if isinstance(part, Region) else None for part in parts]
        uploads = {at: Tensor(self.regions[at]) for at, each in enumerate(buffers) if each.region.host is not None}
        self.positional, self.named = self._call_with(uploads | self.scratch.stand_ins)

    def _call_with(self, buffers: Mapping[int, Any]) -> Arguments:
        values = self.call.positional, tuple(self.call.named.values())
        pairs = zip(self.numbers, parts_of(values), strict=False)
        positional, named = with_parts(values, (part if at is None else buffers.get(at, part) for at, part in pairs))
        return Arguments(positional, dict(zip(self.call.named, named, strict=True)))

    def launch_of(self, form: Form) -> Callable[[], None]:
        return partial(form.kernel, *self.positional, **self.named, **form.named)

    def reference(self, reference: Callable[..., object]) -> Callable[[], None]:
        """A kernel runs on the scratch arrays, and a function on NumPy copies of them."""
        if isinstance(reference, Kernel):
            return partial(reference.using(stream=self.stream), *self.positional, **self.named)
        settings.require_takes("`reference`", reference, *self.positional, **self.named)

        def run() -> None:
            state = self.scratch.read()
            arrays: dict[int, np.ndarray[Any, Any]] = self.scratch.on_host(state)
            arrays |= {at: self.device.read(each, self.stream) for at, each in self.regions.items() if at not in arrays}
            positional, named = self._call_with(arrays)
            reference(*positional, **named)
            self.scratch.load(state)

        return run
