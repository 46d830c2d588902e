"""`ops.sort` and `ops.argsort`."""

from __future__ import annotations

from typing import Any

from cubec.library.ops.calls import Call, perform
from cubec.library.ops.geometry import index_type
from cubec.library.ops.sort.launches import sort_rows
from cubec.library.ops.sort.rows import Rows
from cubec.runtime import parameters
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

Where = str | Device | None


def sort(x: Any, axis: int | None = -1, descending: bool = False, *, out: Any = None, device: Where = None) -> Any:
    """Stable in both directions. NaN is the largest, and `-0.0` equals `0.0`. With no axis, of all elements."""
    return perform(_plan_sort, ("x",), (x,), (axis, descending), out, device)


def argsort(x: Any, axis: int | None = -1, descending: bool = False, *, out: Any = None, device: Where = None) -> Any:
    """Where along the axis each element of `sort` comes from."""
    return perform(_plan_argsort, ("x",), (x,), (axis, descending), out, device)


def _plan_sort(call: Call, x: Region, axis: Any, descending: Any) -> None:
    descending, rows = parameters.flag("descending", descending), Rows(call, x, axis)
    out = call.result(rows.shape(), x.dtype)
    if out.size:
        with rows.writing(out) as values:
            sort_rows(call, x.dtype, rows.packed(), None, values, None, descending)


def _plan_argsort(call: Call, x: Region, axis: Any, descending: Any) -> None:
    descending, rows = parameters.flag("descending", descending), Rows(call, x, axis)
    out = call.result(rows.shape(), index_type(call.device))
    if out.size:
        with rows.writing(out) as indices:
            sort_rows(call, x.dtype, rows.packed(), None, None, indices, descending)
