"""`ops.contiguous`, and the copies that other operations make when strides defeat them."""

from __future__ import annotations

from typing import Any

from cubec.compiler.host.arrays import merged
from cubec.compiler.host.tracing import div_ceil, maximum, minimum, pinned
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.operands import kernels
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

# WebGPU promises no more shared memory than this.
_TILE_BYTES = 16384
# A unit holds a square of this many elements a side, at most.
_WIDEST_SQUARE = 8


def contiguous(x: Any, *, out: Any = None, device: str | Device | None = None) -> Any:
    """A copy in C order, whatever the strides of `x`. `out` may have any strides."""
    return perform(_plan, ("x",), (x,), (), out, device)


def _plan(call: Call, x: Region) -> None:
    copy(call, x, call.result(x.shape, x.dtype))


def packed(call: Call, x: Region) -> Region:
    copy(call, x, result := call.scratch(x.shape, x.dtype))
    return result


def flattened(call: Call, x: Region, first: int) -> Region:
    """With its axes from `first` on as one. It is copied if their strides do not allow that."""
    axes = range(first, len(x.shape))
    x = x if len(merged([x], axes)) == 1 else packed(call, x)
    ((length, (stride,)),) = merged([x], axes)
    return x.arranged((*x.shape[:first], length), (*x.strides[:first], stride))


def copy(call: Call, x: Region, out: Region) -> None:
    """Converts, if `out` has another type."""
    if not x.size:
        return
    axes = merged([x, out], geometry.in_memory_order(out, range(len(x.shape))))
    x, out = geometry.along([x, out], axes)
    last = len(axes) - 1
    densest = geometry.in_memory_order(x, range(len(axes)))[-1]
    if densest != last and x.strides[last]:
        others = [axis for axis in range(last) if axis != densest]
        return _transpose(call, x.transposed([*others, last, densest]), out.transposed([*others, densest, last]))
    if x.strides[last]:
        return _along_rows(call, kernels("contiguous").copy, x, out, _lanes(call, x, out))
    _along_rows(call, kernels("contiguous").spread, x, out, _lanes(call, out))


def fill(call: Call, value: Any, out: Region) -> None:
    if out.size:
        (out,) = geometry.along([out], merged([out], geometry.in_memory_order(out, range(len(out.shape)))))
        _along_rows(call, kernels("contiguous").fill, value, out, _lanes(call, out))


def _lanes(call: Call, *operands: Region) -> int:
    return geometry.lanes_for(call.device, *sorted(operands, key=lambda each: -each.dtype.size))


def _along_rows(call: Call, kernel: Kernel, source: Any, out: Region, lanes: int) -> None:
    lanes = pinned(lanes)
    lines = geometry.numbering((*out.shape[:-1], out.shape[-1] // lanes))
    batch = min(8, 32 // (lanes * out.dtype.size))
    call.launch(kernel, lanes, source, out, lines, units=geometry.cube_units(call.device), batch=batch)


def _transpose(call: Call, x: Region, out: Region) -> None:
    if x.dtype is out.dtype and (operands := geometry.for_vectors(call.device, x, out)):
        return call.launch(kernels("contiguous/cpu").transpose, 1, *map(geometry.as_bits, operands))
    lanes = pinned(minimum(_lanes(call, x, out), _WIDEST_SQUARE))
    height, width = (extent // lanes for extent in x.shape[-2:])
    units = geometry.cube_units(call.device)
    # WGSL gives each narrow element a word of shared memory.
    line_bytes = lanes * x.dtype.size if lanes * x.dtype.size >= 4 else 4 * lanes
    squares = min(_TILE_BYTES // (lanes * line_bytes), units * 16)
    # As near to a square as the shape lets it be.
    side = 1 << squares.bit_length() // 2
    rows = pinned(minimum(geometry.power_of_two(height), maximum(side, squares // geometry.power_of_two(width))))
    columns = squares // rows
    tiles = geometry.numbering((*x.shape[:-2], div_ceil(width, columns), div_ceil(height, rows)))
    kernel = kernels("contiguous").transpose
    call.launch(kernel, lanes, x, out, tiles, units=min(units, squares), rows=rows, columns=columns)
