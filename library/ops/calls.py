"""Runs an operation: a fixed sequence of launches, planned once for a whole class of shapes.

An operation is a *planner*, `planner(call, *operands, *options)`. It asks the `Call` for its result and its scratch
arrays, and launches kernels on them. It runs on symbols, and its trace serves every later call on which it would take
the same branches. So it should branch on sizes only where they change the kernels, and never on contents.
A planner with several results gets them from the call's `target`, and returns what the caller is to get.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.compiler.host.arrays import contiguous_strides
from cubec.compiler.types import F32, Scalar
from cubec.library.ops.geometry import in_memory_order
from cubec.library.ops.operands import arrays_in, described, sharing_memory
from cubec.runtime import devices
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.arrays import dtypes, pytorch
from cubec.runtime.arrays.libraries import is_array, region_of
from cubec.runtime.arrays.library import new_region, order_of
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.devices.base import Device
from cubec.runtime.launch.reader import Arguments
from cubec.runtime.launch.tracer import Tracer

Planner = Callable[..., Any]
_tracers: dict[Planner, Tracer] = {}


def perform(
    planner: Planner,
    names: Sequence[str],
    operands: tuple[Any, ...],
    options: tuple[Any, ...],
    out: Any,
    device: str | Device | None,
    others: Container[str] = (),
) -> Any:
    """`names` has a name for each operand, and is the same on every call of the planner.

    An operand is an array, which the planner gets as a `Region` on the device. Any but the first may be None. Those
    that `others` names may be anything: the numbers in them become symbols. Each value of an option has its own traces.
    """
    if (tracer := _tracers.get(planner)) is None:
        static = range(len(names) + 1, len(names) + 2 + len(options))
        tracer = _tracers.setdefault(planner, Tracer(partial(_planned, planner, names, others), static))
    result = tracer.call(*operands, out, device, *options)
    return result if out is None else out


def _planned(planner: Planner, names: Sequence[str], others: Container[str], traced: Arguments, _: Arguments) -> Any:
    operands, (out, device, *options) = traced.positional[: len(names)], traced.positional[len(names) :]
    for name, each in zip(names, operands, strict=True):
        if name not in others and (each is not None or name == names[0]):
            described(name, each)
    call = Call(dict(zip(names, operands, strict=True)), out, device)
    returned = planner(call, *call.operands.values(), *options)
    return call.deliver(call.written, out) if hasattr(call, "written") else returned


def _is_apart(out: np.ndarray[Any, Any], *operands: np.ndarray[Any, Any]) -> bool:
    """Whether kernels can write it while they still read those."""
    return out.flags.c_contiguous and not any([np.may_share_memory(out, each) for each in operands])


class Call:
    """Where a call runs, how its operands get there, and what it gives back. The first sets the result's kind."""

    # What the kernels write the result to.
    written: Region

    def __init__(self, operands: dict[str, Any], out: Any, device: str | Device | None) -> None:
        arrays = arrays_in(operands | {"out": out})
        for name, region in arrays:
            if pytorch.is_torch(region.owner):
                remedy = "call it in a `torch.autograd.Function`"
                pytorch.require_no_gradient(name, region.owner, "this operation", remedy)
        resident = [(region.device, name, region) for name, region in arrays if region.device]
        if len({home for home, _, _ in resident}) > 1:
            raise LaunchError(", but ".join(f"`{name}` is on {home.name}" for home, name, _ in resident))
        self.device: Device = resident[0][0] if resident else devices.chosen(device)
        self.is_on_host = not resident
        model = resident[0][2] if resident else arrays[0][1] if arrays else None
        # The first PyTorch tensor, if results are to be like it.
        self.model: Any = model.owner if model and pytorch.is_torch(model.owner) else None
        self.out = out
        self._hosts = [region.host for name, region in arrays if name != "out" and region.host is not None]
        # The results that kernels write straight to the host, by their tensors' ids: each, and NumPy's view of it.
        self._on_host: dict[int, tuple[Any, Any]] = {}
        # As the caller gave them, and as the planner gets them.
        self.given = operands
        self.operands = {name: self.resident(each) for name, each in operands.items()}

    def resident(self, array: Any) -> Any:
        """An array as a region on the device. A host array's strides keep their order, so a transpose costs nothing."""
        region = region_of(array, "array", None)
        if region is None or region.host is None:
            return region or array
        host = tracing.example(region.host)
        if region.in_host:
            order = list(range(host.ndim))[:: 1 if order_of(host) == "C" else -1]
        else:
            order = in_memory_order(replace(region, strides=host.strides), range(host.ndim))
        # A result on the host is waited for, and with it every launch before.
        borrow = partial(self.device.borrow, is_awaited=not self.is_on_host)
        if order == sorted(order):
            return borrow(region)
        host = tracing.effect(np.ndarray.transpose, region.host, tuple(order))
        stored = borrow(replace(region.transposed(order), host=host))
        return stored.transposed(np.argsort(order).tolist())

    def scratch(self, shape: tuple[int, ...], scalar: Scalar, order: Sequence[int] | None = None) -> Region:
        """On the device, with its axes in memory in this order."""
        order = list(range(len(shape)) if order is None else order)
        steps = contiguous_strides([shape[axis] for axis in order])
        strides = tuple(steps[order.index(axis)] for axis in range(len(shape)))
        if self.model is None or self.is_on_host:
            return self.device.new(scalar, shape, strides)
        tensor = tracing.example(made := pytorch.empty_beside(self.model, shape, strides, scalar))
        return new_region(made, described("out", tensor), tracing.call(type(tensor).data_ptr, made), shape, strides)

    def target(self, shape: tuple[int, ...], scalar: Scalar, out: Any, order: Sequence[int] | None = None) -> Region:
        """What the kernels write: `out` itself if that is on the device."""
        if out is None and self.is_on_host and self.device.works_in_place and order is None:
            made, host = self._new_on_host(shape, scalar)
            region = self.device.borrow(Region(scalar, shape, contiguous_strides(shape), host=host))
            self._on_host[id(region.owner)] = made, host
            return region
        if out is None:
            return self.scratch(shape, scalar, order)
        region = described("out", out)
        if (region.shape, region.dtype) != (shape, scalar):
            raise LaunchError(f"`out` must hold {scalar} of shape {shape}, not {region.dtype} of shape {region.shape}")
        if region.read_only:
            raise LaunchError("`out` is read-only")
        sharing_memory(region, ())
        if region.device:
            return region
        may_borrow = self.device.works_in_place and tracing.observe(_is_apart, region.host, *self._hosts)
        return self.device.borrow(region) if may_borrow else self.scratch(shape, scalar)

    def _new_on_host(self, shape: tuple[int, ...], scalar: Scalar) -> tuple[Any, Any]:
        dtype = dtypes.to_numpy(scalar)
        if self.model is None:
            return (host := tracing.effect(np.empty, shape, dtype)), host
        made = pytorch.empty_beside(self.model, shape, contiguous_strides(shape), scalar)
        return made, tracing.effect(pytorch.host_view, made, dtype)

    def deliver(self, written: Region, out: Any = None) -> Any:
        """The result as the caller gets it."""
        if out is None and not self.is_on_host:
            return written.holder
        if out is None and (self.model is not None or id(written.owner) in self._on_host):
            made, host = self._on_host.get(id(written.owner)) or self._new_on_host(written.shape, written.dtype)
            tracing.effect(self.device.download, [(host, written.holder)], None)
            return made
        if out is None:
            return tracing.effect(Tensor.numpy, written.holder)
        if (region := described("out", out)).host is not None:
            tracing.effect(self.device.download, [(region.host, written.holder)], None)
            pytorch.note_written([region])
        return out if region.symbol is None else None

    def result(self, shape: tuple[int, ...], scalar: Scalar, order: Sequence[int] | None = None) -> Region:
        """Without an `out`, its axes lie in memory in this order, the densest last."""
        self.written = self.target(shape, scalar, self.out, order)
        if not self.written.is_new:
            # Kernels see other geometries, in which an overlap could pass for work in place.
            arrays = [(name, described(name, each)) for name, each in self.given.items() if is_array(each)]
            sharing_memory(self.written, arrays)
        return self.written

    def float_type(self, dtype: Any, rule: str, least_bits: int = 8) -> Scalar:
        """Of the result: the caller's `dtype`, or that of `out`, or else f32."""
        default = F32 if self.out is None else described("out", self.out).dtype
        scalar = default if dtype is None else dtypes.parse(dtype, "`dtype`")
        if not scalar.is_float or scalar.bits < least_bits:
            raise LaunchError(f"{rule}, not {scalar} as `{'out' if dtype is None else 'dtype'}` asks")
        return scalar

    def launch(self, kernel: Kernel, lanes: int | None, *arguments: Any, **settings: Any) -> None:
        """`lanes` is the line size, or None for the widest."""
        kernel._launcher.launch(arguments, settings, kernel._options._replace(line_size=tracing.pinned(lanes)))
