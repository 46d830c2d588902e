"""`ops.cumsum`. A long axis is cut into parts.

On CUDA, the parts of a row hand on their totals as they run. Elsewhere no cube may wait for another, so the totals are
found and summed up first.
"""

from __future__ import annotations

from math import prod
from typing import Any

from cubec.compiler import types
from cubec.compiler.host.tracing import div_ceil, minimum, pinned, select
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import flattened
from cubec.library.ops.operands import kernels
from cubec.library.ops.reduce.launches import LONGEST_RUN, Cut, Reduction, accumulator, reduce_parts, sum_type
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

# The more that a cube's units hold, the less its wait counts.
_ONE_PASS_UNITS, _HELD_BYTES, _PREFETCHED_BYTES = 512, 128, 3 << 20


def cumsum(x: Any, axis: int | None = None, *, out: Any = None, device: str | Device | None = None) -> Any:
    """Running sums, with the types of `sum`. With no axis, those of the elements in C order."""
    return perform(_plan, ("x",), (x,), (axis,), out, device)


def _plan(call: Call, x: Region, axis: int | None) -> None:
    shape = (x.size,) if axis is None else x.shape
    summed = 0 if axis is None else geometry.checked_axis(axis, len(shape))
    out = call.result(shape, sum_type(call.device, x.dtype, shape[summed]))
    if not out.size:
        return
    if axis is None:
        x = flattened(call, x, 0)
    x, out = geometry.as_rows(x, out, summed)
    if geometry.is_across_rows(x):
        scan(call, geometry.as_columns(x), geometry.as_columns(out), 0)
    else:
        scan(call, x, out, len(x.shape) - 1)


def _lanes(device: Device, x: Region, out: Region) -> int:
    return minimum(geometry.lanes_for(device, x, out), 32 // out.dtype.size)


def _cut(device: Device, x: Region, out: Region, axis: int) -> Cut:
    lanes, units = _lanes(device, x, out), geometry.cube_units(device)
    batch = 4 if axis else 8
    team = minimum(geometry.power_of_two(div_ceil(x.shape[-1] // lanes, batch)), units) if axis else 1
    lanes, team = pinned((lanes, team))
    shape = [*x.shape[:-1], x.shape[-1] // lanes]
    extent = shape.pop(axis)
    # Parts cost a second read, so they are for when whole rows would leave most of the device idle.
    is_busy = 8 * team * prod(shape) >= geometry.units_to_fill(device)
    rounds = div_ceil(extent, team * batch)
    if rounds <= select(is_busy, LONGEST_RUN, 8):
        return Cut(axis, lanes, units, team, 1, batch, team * batch * rounds, 1)
    rounds = LONGEST_RUN // batch if device.is_cpu else 1 if axis else 8
    length = team * batch * rounds
    return Cut(axis, lanes, units, team, 1, batch, length, div_ceil(extent, length))


def scan(call: Call, x: Region, out: Region, axis: int) -> None:
    cut, sums, carries = _cut(call.device, x, out, axis), accumulator(out.dtype), None
    if axis and call.device.target.name == "cuda" and cut.parts > 1:
        _scan_in_one_pass(call, x, out)
        return
    if cut.parts > 1:
        carries = call.scratch(cut.results(x), sums)
        reduce_parts(call, Reduction("Sum", sums), cut, x, carries)
        scan(call, carries, carries, axis)
    module = kernels("cumsum")
    kernel, settings = (module.along_rows, {"team": cut.team}) if axis else (module.down_columns, {})
    arguments = x, out, carries, geometry.numbering(cut.jobs(x)), Size(cut.length)
    call.launch(kernel, cut.lanes, *arguments, A=sums, units=cut.units, batch=cut.batch, **settings)


def _scan_in_one_pass(call: Call, x: Region, out: Region) -> None:
    sums, module = accumulator(out.dtype), kernels("cumsum")
    rests: list[Region | None] = [None, None]
    # A single row keeps wide lines whatever its length.
    if (prod(x.shape[:-1]) == 1) & (x.strides[-1] == 1) & (out.strides[-1] == 1):
        whole = x.size - x.size % _lanes(call.device, *(_first(each, 16) for each in (x, out)))
        if whole < x.size:
            rests = [each.arranged([x.size - whole], [1], whole) for each in (x, out)]
            x, out = _first(x, whole), _first(out, whole)
    lanes = pinned(_lanes(call.device, x, out))
    # Single words spend as many registers on their addresses.
    batch = _HELD_BYTES // (lanes * sums.size) // (2 if lanes == 1 and x.dtype.size >= 4 else 1)
    length = _ONE_PASS_UNITS * batch * lanes
    rows, parts = x.shape[:-1], div_ceil(x.shape[-1], length)
    ledger = zeros(call, prod(rows) * parts * module.WORDS_PER_PART[sums.bits > 32])
    jobs, ahead = geometry.numbering([*rows, parts]), Size(_PREFETCHED_BYTES // (length * x.dtype.size))
    arguments = x, out, *rests, ledger, jobs, ahead
    # A prefetch counts from the first element, so it cannot reach what lies before that.
    prefetches = "async_copy" in call.device.features and minimum(*x.strides) >= 0
    call.launch(
        module.in_one_pass, lanes, *arguments, A=sums, units=_ONE_PASS_UNITS, batch=batch, prefetches=prefetches
    )


def zeros(call: Call, words: int) -> Region:
    """Scratch that is cleared by a launch, and so on each run of a recording too."""
    call.launch(kernels("cumsum").clear, 1, cleared := call.scratch((words,), types.U32))
    return cleared


def _first(row: Region, count: int) -> Region:
    return row.arranged([*row.shape[:-1], count], row.strides)
