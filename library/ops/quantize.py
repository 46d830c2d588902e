"""`quantize` and `dequantize`."""

from __future__ import annotations

from math import prod
from typing import Any

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.library.ops.placement import Placement, described, kernels
from cubec.runtime import dtypes
from cubec.runtime.devices.base import Device
from cubec.runtime.view_layouts import divisor, linear
from cubec.runtime.views import SCALE_TYPES, Quantized, QuantScheme, View, coordinates, memory_of, quantized, view

# The most elements that one unit searches for their largest.
_SEARCHED = 256


def quantize(
    x: Any, scheme: QuantScheme, *, device: str | Device | None = None, out: Quantized | None = None
) -> Quantized:
    """A quantized view of new arrays. Each block's largest magnitude maps to the format's largest value.

    A block reads back as NaN if it holds a NaN or an infinity, or if its scale is too large for the scale type.
    """
    if not isinstance(scheme, QuantScheme):
        raise LaunchError(f"`scheme` must be a `cubec.QuantScheme`, not {scheme!r}")
    region = described("x", x)
    if not region.dtype.is_float or not (shape := region.shape):
        raise LaunchError(f"`x` must hold floats along at least one axis, not {region.dtype} of shape {region.shape}")
    if out is not None and not (isinstance(out, Quantized) and (out.scheme, out.shape) == (scheme, shape)):
        raise LaunchError(f"`out` must be a quantized view of shape {shape} with {scheme}")
    place, module, rank = Placement({"x": x, "out": out}, device), kernels("quantize"), len(shape)
    given = (None, None) if out is None else (out.values, out.scales)
    values = place.result((*shape[:-1], -(-shape[-1] // scheme.per_word)), types.U32, given[0])
    scales = place.result(scheme.scales_shape(shape), SCALE_TYPES[scheme.scale], given[1])
    x, block = place.resident(x), scheme.block_for(rank)
    format_ = getattr(module.Format, scheme.format.capitalize())
    module.choose_scales(_short_rows(place, x, shape, block), linear(scales), format_)
    all_axes = scales if block else scales[(None,) * (rank - 1)]
    module.pack(x, all_axes, values, format_, coordinates(block or (0,) * rank))
    values, scales = place.deliver(values, given[0]), place.deliver(scales, given[1])
    return quantized(values, scales, scheme, shape[-1]) if out is None else out


def _short_rows(place: Placement, x: Any, shape: tuple[int, ...], block: tuple[int, ...] | None) -> Any:
    """A matrix with one short row for each block, which has that block's largest magnitude."""
    module = kernels("quantize")
    extents = tuple(map(min, block, shape)) if block else shape
    counts = [-(-extent // each) for extent, each in zip(shape, block, strict=True)] if block else [1] * len(shape)
    size = prod(counts), prod(extents)
    divisors = (tuple(map(divisor, each)) for each in (counts, extents))
    rows = view(x, module.Blocks(coordinates(size), coordinates(extents), *divisors))
    while size[1] > _SEARCHED:
        size = size[0], -(-size[1] // _SEARCHED)
        module.shorten(rows, rows := place.empty(size, types.U32))
    return rows


def dequantize(q: View, dtype: Any = None, *, device: str | Device | None = None, out: Any = None) -> Any:
    """The values of a quantized view, or of a view of one such as `q.T`. `dtype` is that of `out`, or else f32."""
    if not isinstance(memory_of(q), Quantized):
        raise LaunchError(f"`q` must come from `ops.quantize` or `cubec.quantized`, and is a {type(q).__name__}")
    default = types.F32 if out is None else described("out", out).dtype
    if not (scalar := default if dtype is None else dtypes.parse(dtype, "`dtype`")).is_float:
        raise LaunchError(f"a quantized view gives floats, not {scalar}")
    place = Placement({"q": q, "out": out}, device)
    result = place.result(q.shape, scalar, out)
    kernels("quantize").unpack(q, result, tuple(map(divisor, q.shape)))
    return place.deliver(result, out)
