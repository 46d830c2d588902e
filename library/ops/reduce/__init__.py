"""`ops.sum`, `mean`, `max`, `min`, `argmax` and `argmin`."""

from __future__ import annotations

from functools import partial
from typing import Any

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import flattened
from cubec.library.ops.reduce.launches import Reduction, accumulator, reduce_rows, sum_type
from cubec.runtime import parameters
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

Axes = int | tuple[int, ...] | None
Where = str | Device | None


def sum(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, device: Where = None) -> Any:
    """Floats are added in f32 or wider and keep their type. Integers and `bool` give 64 bits."""
    return perform(_PLANNERS["sum"], ("x",), (x,), (axis, keepdims), out, device)


def mean(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, device: Where = None) -> Any:
    """Integers and `bool` give f64, or f32 on a device without it. The mean of nothing is NaN."""
    return perform(_PLANNERS["mean"], ("x",), (x,), (axis, keepdims), out, device)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, device: Where = None) -> Any:
    """The largest, or NaN if there is one."""
    return perform(_PLANNERS["max"], ("x",), (x,), (axis, keepdims), out, device)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, device: Where = None) -> Any:
    """The smallest, or NaN if there is one."""
    return perform(_PLANNERS["min"], ("x",), (x,), (axis, keepdims), out, device)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, device: Where = None) -> Any:
    """Where the first NaN stands, or else the first of the largest. With no axis it counts in C order."""
    return perform(_PLANNERS["argmax"], ("x",), (x,), (axis, keepdims), out, device)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None, device: Where = None) -> Any:
    """Where the first NaN stands, or else the first of the smallest. With no axis it counts in C order."""
    return perform(_PLANNERS["argmin"], ("x",), (x,), (axis, keepdims), out, device)


def _reduced_axes(axis: Any, rank: int, takes_several: bool) -> list[int]:
    if axis is None:
        return list(range(rank))
    named = axis if takes_several and isinstance(axis, tuple) else (axis,)
    axes = [geometry.checked_axis(each, rank) for each in named]
    if len(set(axes)) < len(axes):
        raise LaunchError(f"`axis` names an axis twice: {axis}")
    return axes


def _plan(name: str, call: Call, x: Region, axis: Any, keepdims: Any) -> None:
    keepdims = parameters.flag("keepdims", keepdims)
    is_indexed, features = name.startswith("arg"), call.device.target.features
    reduced = _reduced_axes(axis, len(x.shape), not is_indexed)
    kept = [each for each in range(len(x.shape)) if each not in reduced]
    x = x.transposed([*kept, *(reduced if is_indexed else geometry.in_memory_order(x, reduced))])
    length = x.transposed(range(len(kept), len(x.shape))).size
    if name not in ("sum", "mean") and not length:
        raise LaunchError(f"there is no {name} of nothing, and an axis that it is taken over has an extent of 0")

    if is_indexed:
        scalar = geometry.index_type(call.device)
    elif name == "sum":
        scalar = sum_type(call.device, x.dtype, length)
    elif name == "mean" and not x.dtype.is_float:
        scalar = types.F64 if "f64" in features else types.F32
    else:
        scalar = x.dtype
    extents = dict(zip(kept, x.shape, strict=False))
    axes = range(len(x.shape)) if keepdims else kept
    out = call.result(tuple(extents.get(each, 1) for each in axes), scalar)
    if not out.size:
        return

    x = flattened(call, x, len(kept))
    x = x.arranged((*extents.values(), length), x.strides)
    out = out.transposed([axes.index(each) for each in kept])
    how = {"sum": "Sum", "mean": "Sum"}.get(name, name[-3:].capitalize())
    working = accumulator(x.dtype if is_indexed else scalar)
    reduce_rows(call, Reduction(how, working, is_indexed, length if name == "mean" else None), x, out)


# Each has a tracer of its own, which is quickest when calls are of the kind of the last.
_PLANNERS = {name: partial(_plan, name) for name in ("sum", "mean", "max", "min", "argmax", "argmin")}
