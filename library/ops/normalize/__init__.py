"""`ops.softmax`, `rms_norm` and `layer_norm`."""

from __future__ import annotations

import functools
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.compiler.host.tracing import div_ceil, minimum, select
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import packed
from cubec.library.ops.geometry import power_of_two
from cubec.library.ops.operands import kernels, refuse_overlap
from cubec.library.ops.reduce.launches import accumulator
from cubec.runtime import parameters
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

_NAMES = "x", "weight", "bias"
# Less does not pay for the launches that make shifted copies of the weights.
_FEWEST_SHIFTED_ROWS, _FEWEST_SHIFTED_ELEMENTS = 16, 1 << 22
# On shorter rows, a CPU's vectors do better to go across them.
_SHORTEST_ALONG_ON_A_CPU = 24
# The most shared memory that a team's reductions take.
_TEAM_BYTES = 16384
# The logarithm of a team's size, and then the line size and the fields of the kernels' `Holding`.
_Holding = tuple[int, tuple[Any, ...]]


def softmax(x: Any, axis: int = -1, *, out: Any = None, device: str | Device | None = None) -> Any:
    """`exp(x)` over its sum along the axis. As in PyTorch, a row with NaN, +inf or nothing but -inf gives NaN."""
    return perform(_plan_softmax, ("x",), (x,), (axis,), out, device)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, out: Any = None, device: str | Device | None = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis. `weight` may be None."""
    return perform(_plan_rms_norm, ("x", "weight"), (x, weight), (eps,), out, device)


def layer_norm(
    x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, out: Any = None, device: str | Device | None = None
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis. `weight` and `bias` may be None."""
    return perform(_plan_layer_norm, _NAMES, (x, weight, bias), (eps,), out, device)


def _plan_softmax(call: Call, x: Region, axis: Any) -> None:
    _plan(call, x, None, None, "Softmax", axis, 0.0)


def _plan_rms_norm(call: Call, x: Region, weight: Region | None, eps: Any) -> None:
    _plan(call, x, weight, None, "RmsNorm", -1, eps)


def _plan_layer_norm(call: Call, x: Region, weight: Region | None, bias: Region | None, eps: Any) -> None:
    _plan(call, x, weight, bias, "LayerNorm", -1, eps)


def _plan(call: Call, x: Region, weight: Region | None, bias: Region | None, kind: str, axis: int, eps: Any) -> None:
    axis = geometry.checked_axis(axis, len(x.shape))
    for name, each in zip(_NAMES, (x, weight, bias), strict=True):
        if each and not each.dtype.is_float:
            raise LaunchError(f"`{name}` must hold floats, not {each.dtype}")
        if each and each is not x and each.shape != x.shape[-1:]:
            raise LaunchError(f"`{name}` must have the shape {x.shape[-1:]} of a row of `x`, not {each.shape}")
    eps = parameters.number("eps", eps, 0, accumulator(x.dtype).largest_finite)
    out = call.result(x.shape, x.dtype)
    refuse_overlap(out, weight=weight, bias=bias)
    if not out.size:
        return
    x, out = geometry.as_rows(x, out, axis)
    if kind == "Softmax" and x.dtype.bits > 8 and (operands := geometry.for_vectors(call.device, x, out)):
        return _softmax_on_a_cpu(call, *operands)
    weight, bias = (each and (each if each.is_dense else packed(call, each)) for each in (weight, bias))
    module, device, weights = kernels("normalize"), call.device, [each for each in (weight, bias) if each]
    widest = _ragged_lanes(device, x, out)
    pays = not weights or (x.shape[0] >= _FEWEST_SHIFTED_ROWS) & (x.size >= _FEWEST_SHIFTED_ELEMENTS)
    is_ragged = (widest > geometry.lanes_for(device, x, out)) & pays
    lanes = select(is_ragged, widest, geometry.lanes_for(device, x, out, *weights))
    width = minimum(power_of_two(x.shape[-2]), 32) if geometry.is_across_rows(x) else 1
    power, holding = tracing.call(_holding, device, x.dtype.size, x.shape[-1], lanes, width, pays)
    is_ragged, (lanes, units, team, apart, *shares) = tracing.pinned((is_ragged, holding))
    arguments: list[Any]
    if is_ragged:
        weight, bias = (each and _shifted_copies(call, each, lanes) for each in (weight, bias))
        arguments = [*_lines_and_tail(x, lanes), *_lines_and_tail(out, lanes), weight, bias, *map(Size, x.shape)]
    else:
        arguments = [x, out, weight, bias, geometry.numbering((*x.shape[:-1], 1))]
    call.launch(
        module.ragged if is_ragged else module.strided,
        lanes,
        *arguments,
        dtypes.to_numpy(accumulator(x.dtype)).type(eps),
        Size(tracing.within(power, 0, 10)),
        W=(weight or x).dtype,
        B=(bias or x).dtype,
        kind=getattr(module.Kind, kind),
        plan=module.Holding(units, geometry.teams(team, apart), *shares),
    )


def _softmax_on_a_cpu(call: Call, x: Region, out: Region) -> None:
    module, working = kernels("normalize/cpu"), accumulator(x.dtype)
    if geometry.is_across_rows(x) or x.shape[-1] < _SHORTEST_ALONG_ON_A_CPU:
        call.launch(module.each, 1, geometry.as_columns(x), geometry.as_columns(out), A=working)
    else:
        call.launch(module.along, 1, x, out, Size(geometry.rows_in_a_block(x)), A=working)


def _ragged_lanes(device: Device, x: Region, out: Region) -> int:
    """The width of the lines in which the `ragged` kernel would work, or 0 if it cannot serve."""
    lanes, length = device.target.line_bytes // x.dtype.size, x.shape[-1]
    # Without pointer casts, one narrow access to a buffer makes all of them narrow.
    if device.is_cpu or not device.target.casts_pointers or len(x.shape) > 2:
        return 0
    are_flat = (each.is_contiguous & (each.alignment % lanes == 0) for each in (x, out))
    return select(tracing.all_of(*are_flat, length >= 8 * lanes * lanes), lanes, 0)


def _lines_and_tail(array: Region, lanes: int) -> tuple[Region, Region]:
    rest = array.size % lanes
    return array.arranged([array.size - rest], [1]), array.arranged([rest], [1], array.size - rest)


def _shifted_copies(call: Call, weight: Region, lanes: int) -> Region:
    copies = call.scratch((lanes, div_ceil(weight.size, lanes) * lanes), weight.dtype)
    call.launch(kernels("normalize").shifted_copies, 1, weight, copies)
    return copies


def _holding(device: Device, size: int, length: int, lanes: int, width: int, pays: bool) -> _Holding:
    """`size` is an element's, and `width` rows lie side by side. `pays` is false for a small call with weights."""
    usual, lines = geometry.cube_units(device, 128), length // lanes
    kept, width = 4 if lanes > 1 else 8, min(width, usual)
    if is_short := length <= geometry.SHORT_ROW:
        whole = max(power_of_two(lines), kept)
        is_fine = lanes * size >= geometry.FULL_LINE_BYTES or (pays and lines <= kept * usual)
        lines = whole * 3 // 4 if is_fine and width == 1 and 4 * lines <= 3 * whole else whole
    return _fitted(device, size, lines, lanes, width, kept, is_short)


@functools.lru_cache(maxsize=1024)
def _fitted(device: Device, size: int, lines: int, lanes: int, width: int, kept: int, is_short: bool) -> _Holding:
    usual, batch = geometry.cube_units(device, 128), 4
    line_bytes, room = max(lanes * size, 4), device.target.shared_bytes - _TEAM_BYTES
    # Two cubes on a multiprocessor overlap one's reads with the other's writes, so half of it is best if that will do.
    fits_half = div_ceil(lines * width, 512) <= kept + room // 2 // (512 * line_bytes * batch) * batch
    team = min(power_of_two(div_ceil(lines, kept)), geometry.cube_units(device, 512 if fits_half else 1024) // width)
    units, share = max(team * width, usual), div_ceil(lines, team)
    stashed = (
        0 if device.is_cpu else batch * min(div_ceil(max(share - kept, 0), batch), room // (units * line_bytes * batch))
    )
    kept = min(kept, share - stashed)
    # A size that is compiled in saves arithmetic, of which a unit with eight lanes has most.
    is_resized = is_short and width == 1 and (team < usual or (team == usual and lanes < 8))
    teams = (units, 1) if is_resized else (team, units // team if width > 1 else 1)
    return team.bit_length() - 1, (lanes, units, *teams, kept, stashed, batch, share > kept + stashed, is_resized)
