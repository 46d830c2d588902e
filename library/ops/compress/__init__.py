"""`ops.compress`. The size of its result depends on contents, so it is two calls: one counts, and one copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.compiler.host.arrays import merged
from cubec.compiler.host.tracing import div_ceil, maximum, pinned
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import flattened, packed
from cubec.library.ops.operands import kernels, refuse_overlap
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.devices.base import Device

_EACH, _MOST_PARTS, _LEAST_SPAN = 16, 2048, 4096


def compress(
    condition: Any, x: Any, axis: int | None = None, *, out: Any = None, device: str | Device | None = None
) -> Any:
    """`x[condition != 0]`, or with an axis, the slices along it whose condition holds. It waits for the device."""
    where = x.device if isinstance(x, Tensor) else device
    counts, kept = perform(_plan_count, ("condition",), (condition,), (), None, where)
    names = "x", "condition", "counts", "kept"
    return perform(_plan, names, (x, condition, counts, kept), (axis,), out, device, others=("kept",))


def _chosen_axes(x: Region, condition: Region, axis: Any) -> range:
    """The axes of `x` that the condition runs over."""
    rank = len(x.shape)
    if axis is not None:
        at = geometry.checked_axis(axis, rank)
        if condition.shape == (x.shape[at],):
            return range(at, at + 1)
        raise LaunchError(f"`condition` must have shape {(x.shape[at],)}, as that axis of `x`, not {condition.shape}")
    if condition.shape == x.shape[: len(condition.shape)]:
        return range(len(condition.shape))
    if condition.shape == (x.size,):
        return range(rank)
    wanted = f"the shape of `x`, which is {x.shape}, or of its first axes, or one axis for all its elements"
    raise LaunchError(f"`condition` must have {wanted}, not shape {condition.shape}")


def _span(flags: Region) -> int:
    return maximum(div_ceil(flags.size, _MOST_PARTS * _LEAST_SPAN), 1) * _LEAST_SPAN


def _plan_count(call: Call, condition: Region) -> Any:
    """Gives each part's count, where the condition is, and their total."""
    flags = flattened(call, geometry.as_bits(condition), 0)
    span = _span(flags)
    counts = call.scratch((maximum(div_ceil(flags.size, span), 1),), types.U32)
    stream = call.device.stream_for([flags, counts])
    call.device.require_immediate(stream, "`compress`", "the size of its result depends on the condition's contents")
    lanes = pinned(geometry.lanes_for(call.device, flags.arranged([16], flags.strides)))
    whole = flags.size - flags.size % lanes
    pieces = flags.arranged([whole], flags.strides), flags.arranged([flags.size - whole], [1], whole * (lanes > 1))
    settings = {"is_float": condition.dtype.is_float, "units": geometry.cube_units(call.device)}
    call.launch(kernels("compress").count, lanes, *pieces, counts, Size(span), **settings)
    place = counts.holder, counts.address, counts.size
    return tracing.effect(_with_total, call.device, *place, stream, call.is_on_host)


def _with_total(device: Device, counts: Any, address: int, parts: int, stream: int | None, is_on_host: bool) -> Any:
    on_host = np.empty(parts, np.uint32)
    allocation = counts.region.allocation if isinstance(counts, Tensor) else None
    device.copy_out(allocation, address, on_host.view(np.uint8), stream)
    return on_host if is_on_host else counts, int(on_host.sum())


def _plan(call: Call, x: Region, condition: Region, counts: Region, kept: int, axis: Any) -> None:
    axes = _chosen_axes(x, condition, axis)
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    out = call.result((*before, kept, *after), x.dtype)
    if call.out is not None:
        refuse_overlap(call.out, x=call.given["x"], condition=call.given["condition"])
    if not out.size:
        return
    flags, x, out = flattened(call, geometry.as_bits(condition), 0), geometry.as_bits(x), geometry.as_bits(out)
    module, units = kernels("compress"), geometry.cube_units(call.device)
    settings = {"is_float": condition.dtype.is_float, "units": units, "each": _EACH if units > 1 else _LEAST_SPAN // 4}
    if not before and not after:
        call.launch(module.keep, 1, flags, counts, flattened(call, x, 0), out, Size(_span(flags)), **settings)
        return
    positions = call.scratch((kept,), types.U32 if flags.size <= 1 << 32 else types.U64)
    call.launch(module.keep, 1, flags, counts, None, positions, Size(_span(flags)), **settings)
    x = x if len(merged([x], axes)) == 1 else packed(call, x)
    ((length, (stride,)),) = merged([x], axes)
    x = x.arranged((*before, length, *after), (*x.strides[: axes.start], stride, *x.strides[axes.stop :]))
    lanes = pinned(geometry.lanes_for(call.device, x, out)) if after else 1
    lines = geometry.numbering((*out.shape[:-1], out.shape[-1] // lanes))
    call.launch(module.take, lanes, x, positions, out, lines, axis=axes.start)
