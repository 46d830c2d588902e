"""A launch from start to end. Everything that can refuse it comes before anything that touches memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from cubec.compiler.bindings.signatures import sequence_parameters, tile_parameters
from cubec.compiler.check import kernels
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.check.places import RankError
from cubec.compiler.errors import KernelError, LaunchError
from cubec.compiler.host import aliasing, buffers, geometry, tailoring, tracing
from cubec.compiler.host.arrays import Buffer
from cubec.compiler.host.views import ViewChecks
from cubec.compiler.specialisation import Specialisation
from cubec.compiler.targets import Target
from cubec.runtime import devices
from cubec.runtime.arguments.signature import Signature
from cubec.runtime.arguments.tile import binding
from cubec.runtime.arguments.tile.operand import Operand
from cubec.runtime.arguments.tile.stand_in import StandIn
from cubec.runtime.arguments.values import parts_of
from cubec.runtime.arrays import libraries, pytorch
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices import recording
from cubec.runtime.devices.base import Device, Launch
from cubec.runtime.devices.variant import Prebuilt, Variant
from cubec.runtime.launch.options import Options
from cubec.runtime.launch.reader import Arguments
from cubec.runtime.launch.tracer import Tracer

_MOST_TRACERS = 256
_FOR_A_GRADIENT = "give it a backward kernel with `cubec.torch.register` or a `torch.autograd.Function`"


class Launcher:
    """One for each kernel, shared by all its `using` forms."""

    def __init__(
        self,
        program: Program,
        kernel: Definition,
        default_device: str | Device | None,
        prebuilt: Prebuilt | None = None,
    ) -> None:
        self._prebuilt = prebuilt
        self.program, self.name, self.default_device = program, kernel.name, default_device
        self.lookup_name = next(name for name, each in program.kernels.items() if each is kernel)
        self.signature = Signature(program, kernel)
        self.launch_attribute = kernels.launch_of(kernel)
        self.has_blocks = bool(self.launch_attribute and self.launch_attribute.block)
        self._variants: dict[Hashable, Variant] = {}
        self._tracer_for = lru_cache(_MOST_TRACERS)(self._new_tracer)
        self._view_checks = cache(partial(ViewChecks, program))

    def variant(
        self, target: Target, positional: tuple[Any, ...], named: Mapping[str, Any], options: Options
    ) -> Variant:
        return self.plan(*self.adapted(positional, named, options, target), options, target).variant

    @cached_property
    def tiles(self) -> list[str]:
        """The parameters that a written plan binds."""
        return tile_parameters(self.program, self.signature.kernel)

    def by_name(self, positional: tuple[Any, ...], named: Mapping[str, Any], options: Options) -> dict[str, Any]:
        """A call may leave out the tiles that its plan has as unbound."""
        signature = self.signature
        if options.plan:
            passed = {*signature.names[: len(positional)], *(signature.spellings.get(each, each) for each in named)}
            named = {**named, **{name: None for name in options.plan.unbound if name in set(self.tiles) - passed}}
        return signature.by_name(positional, named)

    def adapted(
        self, positional: tuple[Any, ...], named: Mapping[str, Any], options: Options, target: Target | None = None
    ) -> tuple[dict[str, Any], Hashable]:
        """With a `target`, a written plan is derived for that, in place of the device of the call."""
        given = self.by_name(positional, named, options)
        tiles = {name: given[name] for name in self.tiles} if options.plan else {}
        if options.plan and tiles and not any(isinstance(each, Operand) for each in tiles.values()):
            device = StandIn(target) if target else self.device(self.signature.adapt(given, options.stream)[0], options)
            given |= binding.bound(options.plan, tiles, device, options.stream)
        return self.signature.adapt(given, options.stream)

    def static(self, skipped: int = 0) -> set[int | str]:
        """The arguments that are compiled in: by name, and by their positions after `skipped` others."""
        return self._spelled({*self.signature.comptime, *self.signature.generics}, skipped)

    def _spelled(self, names: Collection[str], skipped: int) -> set[int | str]:
        signature = self.signature
        positions = (skipped + at for at, name in enumerate(signature.names) if name in names)
        return {*positions, *names, *(spelled for spelled, name in signature.spellings.items() if name in names)}

    def tracer(self, options: Options) -> Tracer:
        """It takes `options.counts` before the kernel's own arguments, so that one serves for all counts."""
        return self._tracer_for(options.with_counts((0,) * len(options.counts)))

    def _new_tracer(self, options: Options) -> Tracer:
        skipped, listed = len(options.counts), sequence_parameters(self.program, self.signature.kernel)
        return Tracer(partial(self._traced, options), self.static(skipped), self._spelled(listed, skipped))

    def _traced(self, options: Options, arguments: Arguments, _: Arguments) -> None:
        (positional, named), count = arguments, len(options.counts)
        self.launch(positional[count:], named, options.with_counts(positional[:count]))

    def launch(self, positional: tuple[Any, ...], named: Mapping[str, Any], options: Options) -> None:
        """The arguments may hold symbols."""
        given, key = self.adapted(positional, named, options)
        self.require_no_gradient(given)
        device = self.device(given, options)
        device.check_process()
        if options.stream is not None:
            device.require_streams()
        planned = self.plan(given, key, options, device.target)
        if step := recording.current():
            return self._record(step, device, planned, options)
        device.prepare(planned.variant)
        if planned.geometry.units:
            regions = [buffer.region for buffer in planned.buffers]
            _run(device, planned, device.stream_for(regions) if options.stream is None else options.stream)

    def _record(self, step: recording.Recording, device: Device, planned: Launch, options: Options) -> None:
        if device is not step.device:
            raise LaunchError(f"`{self.name}` would run on {device.name}, inside a recording on {step.device.name}")
        if options.stream is not None:
            raise LaunchError(f"`{self.name}` is set to a stream, and a recording has one; give `run(stream=...)`")
        _require_resident(device, planned, None)
        variant = device.variant_to_record(planned.variant, planned.buffers)
        device.prepare(variant)
        if options.debug or device.reports(variant):
            device.require_silence(None)
        if planned.geometry.units:
            stream = device.stream_for(buffer.region for buffer in planned.buffers)
            step.add_launch(replace(planned, variant=variant, stream=stream))

    def require_no_gradient(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            for part in parts_of(value):
                if isinstance(part, Region) and pytorch.is_torch(part.owner):
                    pytorch.require_no_gradient(name, part.owner, f"a launch of `{self.name}`", _FOR_A_GRADIENT)

    def device(self, given: dict[str, Any], options: Options) -> Device:
        found: dict[Device, str] = {}
        first: tuple[str, Operand] | None = None
        for name, whole in given.items():
            for value in parts_of(whole, with_wholes=True):
                if isinstance(value, Region) and value.device:
                    found.setdefault(value.device, name)
                elif isinstance(value, Operand):
                    found.setdefault(value._facts["device"], name)
                    value._require_like(name, *(first := first or (name, value)))
        if len(found) > 1:
            raise LaunchError(", but ".join(f"`{name}` is on {device.name}" for device, name in found.items()))
        return next(iter(found), None) or options.device or devices.chosen(self.default_device)

    def _stated_counts(self, options: Options) -> tuple[int, ...]:
        attribute = self.launch_attribute
        if options.stages and not (attribute and attribute.block):
            raise LaunchError(f"`{self.name}` is no block kernel, so it takes no `stages`")
        if options.cubes is not None and not (options.cube_dim or (attribute and attribute.cube_dim)):
            raise LaunchError(f"`{self.name}` needs `cube_dim` together with `cubes`")
        if attribute and attribute.mode == "over" and (options.units is not None or options.cubes is not None):
            raise LaunchError(f"`{self.name}` is launched over a shape, so it takes neither `units` nor `cubes`")
        if options.units is not None:
            return (options.units,)
        if options.cubes is None and attribute is None:
            raise LaunchError(
                f"`{self.name}` has no `#[launch]`; give `.using(units=n)` or `.using(cubes=c, cube_dim=d)`"
            )
        if region := libraries.region_of(options.cubes, "cubes", options.stream):
            tracing.abandon(for_good=True)
            region = region.untraced()
            if home := region.device or ((step := recording.current()) and step.device):
                stream = options.stream or home.stream_for([region])
                home.require_immediate(stream, "`cubes` from an array, which the host must read", "give numbers")
            counts = region.device.read(region, options.stream) if region.device else np.asarray(region.host)
            return tuple(counts.tolist())
        return options.cubes or ()

    def plan(self, given: dict[str, Any], key: Hashable, options: Options, target: Target) -> Launch:
        match = self.signature.match(given, key, target, options.line_size or 1)
        leaves = match.leaves(given)
        checks = self._view_checks(target)
        findings = checks.run(zip(match.names, match.parameters, strict=True), match.variants, leaves)
        arrays = [leaf for leaf in leaves if isinstance(leaf, Buffer)]
        twins = aliasing.twins(arrays)
        line_size = options.line_size or tracing.pinned(buffers.widest_line(arrays, findings.limits, target))
        if line_size != (options.line_size or 1) and not self.signature.host_defaults <= given.keys():
            # A default may read `x.lines()`, and the line size could not be picked without the defaults.
            return self.plan(given, key, options._replace(line_size=line_size), target)
        buffers.require_lines(arrays, findings.limits, line_size, target, is_widest=not options.line_size)
        forms, stated = buffers.forms(arrays, twins, target, self.has_blocks), self._stated_counts(options)
        mode = "units" if options.units is not None else "cubes" if stated else None

        def variant(is_wide: bool, **changes: Any) -> Variant:
            shape = forms, line_size, 64 if is_wide else 32, mode, options.cube_dim, False
            settings = *shape, options.debug, options.line_information, options.stages
            if (key := (match.bindings_key, target, *settings, *changes.items())) not in self._variants:
                wanted = Specialisation(self.lookup_name, match.bindings, match.parameters, match.variants, *settings)
                self._variants.setdefault(
                    key, Variant(self.program, target, replace(wanted, **changes), self._prebuilt)
                )
            return self._variants[key]

        wide_leaves = [buffers.is_wide(leaf, target) for leaf in leaves]
        is_wide = bool(tracing.any_of(*wide_leaves) or match.is_wide or findings.is_wide)
        try:
            plan = (chosen := variant(is_wide)).plan
        except RankError as error:
            ranks = [f"`{each.name}` has rank {len(each.items.shape)}" for each in arrays if each.is_tensor]
            raise WrongRankError(error.message, error.span, ", ".join(ranks)) from None
        inputs = buffers.inputs(leaves, line_size, target)
        fitted = geometry.work_out(self.name, plan, inputs, stated, target)
        tailored, coarsened = tailoring.tailored(forms, arrays, plan.prospects, fitted.units, target)
        if (needs_width := not is_wide and bool(fitted.is_wide)) or fitted.is_folded or coarsened or tailored != forms:
            changes = {"buffers": tailored, "folded": fitted.is_folded, "coarsened": coarsened}
            chosen = variant(is_wide or needs_width, **changes, cube_shape=plan.cube_shape)
        return Launch(chosen, arrays, twins, inputs + fitted.inputs, fitted)


class WrongRankError(RankError, LaunchError):
    """Either the kernel or the argument is at fault, so it is both kinds of error."""


def _require_resident(device: Device, planned: Launch, stream: int | None) -> None:
    for buffer in planned.buffers:
        if buffer.region.host is not None:
            device.require_immediate(stream, f"`{buffer.name}`, which is a host array", "put it on the device first")


def _run(device: Device, planned: Launch, stream: int | None) -> None:
    _require_resident(device, planned, stream)
    # After a fault, a host array is as it was.
    launch = planned.uploaded(device, stream, may_borrow=not device.reports(planned.variant))
    both = zip(planned.buffers, launch.buffers, strict=True)
    written = [(given.region, placed.region) for given, placed in both if given.type.mutable]
    try:
        device.run(launch)
    except KernelError:
        # Device tensors keep what the kernel wrote before the fault.
        pytorch.note_written(given for given, _ in written if given.host is None)
        raise
    if pairs := [(given.host, region.holder) for given, region in written if given.host is not None]:
        tracing.effect(device.download, pairs, stream)
    pytorch.note_written(given for given, _ in written)
