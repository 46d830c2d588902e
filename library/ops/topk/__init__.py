"""`ops.topk`. It selects the `k` largest of each row, and sorts only those."""

from __future__ import annotations

from math import isqrt
from typing import Any

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.compiler.host.tracing import div_ceil, maximum, minimum, pinned
from cubec.compiler.types import Scalar
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.cumsum import zeros
from cubec.library.ops.operands import kernels, refuse_overlap
from cubec.library.ops.sort.launches import DIGITS, is_serial, longest_network, sort_rows
from cubec.library.ops.sort.rows import Rows, key_type
from cubec.runtime import parameters
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

# Rows up to this length are sorted whole.
_LONGEST_SORTED = 256
_EACH, _BATCH, _LEAST_CHUNK, _WIDEST_CHUNK = 16, 4, 8, 256
# In tiles: a row that is worth cutting into chunks, and one that is worth several cubes.
_CHUNKED_TILES, _SPLIT_TILES = 2, 8
_MOST_PARTS, _LONGEST_RUN = 1024, 256


def topk(
    x: Any, k: int, axis: int | None = -1, *, out: tuple[Any, Any] | None = None, device: str | Device | None = None
) -> tuple[Any, Any]:
    """The `k` largest values and their indices, largest first. NaN is the largest, and the lower index wins a tie."""
    result: tuple[Any, Any] = perform(_plan, ("x", "k"), (x, k), (axis,), out, device, others=("k",))
    return result


def _pair(values: Any, indices: Any) -> tuple[Any, Any]:
    return values, indices


def _plan(call: Call, x: Region, k: Any, axis: Any) -> tuple[Any, Any] | None:
    rows, k, out = Rows(call, x, axis), call.given["k"], call.out
    if not parameters.is_whole(k):
        raise parameters.refusal("k", "a whole number", k)
    if not 0 <= k <= rows.length:
        raise LaunchError(f"`k` is {parameters.shown(int(k))}, and `x` has {rows.length} elements along the axis")
    if out is not None and not (isinstance(out, tuple) and len(out) == 2 and all(each is not None for each in out)):
        raise parameters.refusal("out", "a tuple of two arrays, for the values and the indices", out)
    k, given = parameters.whole(k), out or (None, None)
    values = call.target(rows.shape(k), x.dtype, given[0])
    indices = call.target(rows.shape(k), geometry.index_type(call.device), given[1])
    if out is not None:
        refuse_overlap(given[0], x=call.given["x"])
        refuse_overlap(given[1], **{"x": call.given["x"], "out[0]": given[0]})
    if values.size:
        with rows.writing(values) as values_written, rows.writing(indices) as indices_written:
            sort_rows(call, x.dtype, *_shortlist(call, x.dtype, rows, k), values_written, indices_written, True)
    delivered = call.deliver(values, given[0]), call.deliver(indices, given[1])
    return tracing.effect(_pair, *delivered) if out is None else None


def _shortlist(call: Call, scalar: Scalar, rows: Rows, k: int) -> tuple[Region, Region | None]:
    """What is left to sort, and its indices if it is not all."""
    longest = longest_network(call.device, scalar)
    if (k == rows.length) | (rows.length <= minimum(longest, maximum(_LONGEST_SORTED, 2 * k))):
        return rows.packed(), None
    x = rows.pitched()
    values = call.scratch((x.shape[0], k), x.dtype)
    return values, _select(call, key_type(scalar), x, k, values)


def _units(device: Device) -> int:
    return 1 if is_serial(device) else DIGITS


def _chunk(length: int, k: int) -> int:
    """With about as many chunks as candidates, unless one cube would then take long over those."""
    most = min(max(_EACH * DIGITS // k, _WIDEST_CHUNK // 8), _WIDEST_CHUNK)
    return geometry.power_of_two(min(isqrt(length // k) * 3 // 4, most))


def _select(call: Call, scalar: Scalar, x: Region, k: int, values: Region | None) -> Region:
    """The columns of the `k` largest in each row, in rising order."""
    device, module, (rows, count), chunks, chunk = call.device, kernels("topk"), x.shape, None, 1
    units = _units(device)
    if count > _CHUNKED_TILES * units * _EACH and (wanted := tracing.call(_chunk, count, k)) >= _LEAST_CHUNK:
        chunk = pinned(wanted)
        chunks, count = _select(call, x.dtype, _maxima(call, scalar, x, chunk), k, None), k * chunk
    columns = call.scratch((rows, k), types.U32)
    arrays, sizes = (x, chunks, values, columns), (chunk.bit_length() - 1, Size(count), Size(k))
    tiles, cubes = div_ceil(count, units * _EACH), geometry.units_to_fill(device) // units
    # A driver may end a loop that runs for long.
    longest = _LONGEST_RUN if units > 1 else 1 << 31
    if (tiles <= _SPLIT_TILES * DIGITS // units) | (4 * rows >= cubes) & (tiles <= longest):
        units = pinned(minimum(units, maximum(32, geometry.power_of_two(div_ceil(count, _EACH)))))
        call.launch(module.select_rows, 1, *arrays, *sizes, T=scalar, units=units, each=_EACH)
        return columns
    span = minimum(div_ceil(tiles, minimum(div_ceil(cubes, rows), _MOST_PARTS)), longest) * units * _EACH
    totals, found = zeros(call, rows * scalar.size * DIGITS), call.scratch((rows, div_ceil(count, span), 2), types.U32)
    for step in range(scalar.size + 2):
        arguments = *arrays, totals, found, *sizes, Size(span), Size(step)
        call.launch(module.select_parts, 1, *arguments, T=scalar, units=units, each=_EACH)
    return columns


def _maxima(call: Call, scalar: Scalar, x: Region, chunk: int) -> Region:
    """The largest key of each chunk."""
    lanes, units = pinned(minimum(geometry.lanes_for(call.device, x), chunk)), _units(call.device)
    team = min(units, 32, max(chunk // (lanes * _BATCH), 1))
    maxima = call.scratch((x.shape[0], div_ceil(x.shape[1], chunk)), x.dtype)
    settings = {"units": max(units, 64), "team": team, "batch": chunk // (lanes * team)}
    call.launch(kernels("topk").chunk_maxima, lanes, x, maxima, T=scalar, **settings)
    return maxima
