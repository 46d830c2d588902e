"""`ops.cumsum`. A long axis is cut into parts, whose totals are found and summed up before the parts themselves."""

from __future__ import annotations

from typing import Any

from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import packed
from cubec.library.ops.geometry import Operand, div_ceil, power_of_two
from cubec.library.ops.placement import kernels
from cubec.library.ops.reduce_launches import LONGEST_RUN, Cut, Reduction, accumulator, reduce_parts, sum_type
from cubec.runtime.devices.base import Device
from cubec.runtime.values import Size


def cumsum(x: Any, axis: int | None = None, *, out: Any = None, device: str | Device | None = None) -> Any:
    """Running sums, with the types of `sum`. With no axis, those of the elements in C order."""
    return perform(_plan, ("x",), (x,), (axis,), out, device)


def _plan(call: Call, x: Operand, axis: int | None) -> None:
    shape = (x.size,) if axis is None else x.shape
    summed = 0 if axis is None else geometry.checked_axis(axis, len(shape))
    out = call.result(shape, sum_type(call.device, x.dtype, shape[summed]))
    if not out.size:
        return
    if axis is None:
        every = range(len(x.shape))
        x = x if len(geometry.merged([x], every)) == 1 else packed(call, x)
        (x,) = geometry.along([x], geometry.merged([x], every))
    x, out = geometry.as_rows(x, out, summed)
    if geometry.is_across_rows(x):
        _scan(call, geometry.as_columns(x), geometry.as_columns(out), 0)
    else:
        _scan(call, x, out, len(x.shape) - 1)


def _cut(device: Device, x: Operand, out: Operand, axis: int) -> Cut:
    lanes, units = min(geometry.lanes_for(device, x, out), 32 // out.dtype.size), geometry.cube_units(device)
    extent = x.shape[axis] // (lanes if axis else 1)
    batch = 4 if axis else 8
    team = min(power_of_two(div_ceil(extent, batch)), units) if axis else 1
    # Parts cost a second read, so they are for when whole rows would leave most of the device idle.
    is_busy = 8 * team * (x.size // lanes // extent) >= geometry.units_to_fill(device)
    rounds = div_ceil(extent, team * batch)
    if rounds > (LONGEST_RUN if is_busy else 8):
        rounds = LONGEST_RUN // batch if device.is_cpu else 1 if axis else 8
    length = team * batch * rounds
    return Cut(axis, lanes, units, team, 1, batch, length, div_ceil(extent, length))


def _scan(call: Call, x: Operand, out: Operand, axis: int) -> None:
    cut, sums, carries = _cut(call.device, x, out, axis), accumulator(out.dtype), None
    if cut.parts > 1:
        carries = call.scratch(cut.results(x), sums)
        reduce_parts(call, Reduction("Sum", sums), cut, x, carries)
        _scan(call, carries, carries, axis)
    module = kernels("cumsum")
    kernel, settings = (module.along_rows, {"team": cut.team}) if axis else (module.down_columns, {})
    arguments = x, out, carries, geometry.numbering(cut.jobs(x)), Size(cut.length)
    call.launch(kernel, cut.lanes, *arguments, A=sums, units=cut.units, batch=cut.batch, **settings)
