"""`cubec.layout`: the layouts of std/layout.cube, for `cubec.view`. Shapes and strides count elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.compiler.host import division, tracing
from cubec.compiler.host.arrays import merged
from cubec.runtime.arguments.values import LibraryStruct, Record, Size
from cubec.runtime.arguments.views import STORAGE, LibraryLayout, View, coordinates, library_layout, permutation, view
from cubec.runtime.arrays.libraries import region_of
from cubec.runtime.parameters import count, counts, refusal, shown

__all__ = [
    "broadcast",
    "divisor",
    "im2col",
    "linear",
    "padded",
    "permuted",
    "plain",
    "slice",
    "strided",
    "swizzled",
    "tiled",
]

Shape = Sequence[int] | int
_REPEATING_BORDERS = {"clamp": "Clamped", "wrap": "Wrapped", "reflect": "Reflected"}


def _per_axis(name: str, value: Shape, rank: int, lowest: int = 0) -> tuple[int, ...]:
    """One number serves for every axis."""
    numbers = counts(name, value, lowest) * (1 if isinstance(value, Sequence) else rank)
    if len(numbers) != rank:
        raise LaunchError(f"`{name}` needs one number for each of {rank} axes, not {shown(value)}")
    return numbers


def _of_coordinates(name: str, extents: Sequence[int], **fields: Sequence[int]) -> LibraryLayout:
    return library_layout(name, extents, {field: coordinates(numbers) for field, numbers in fields.items()})


def divisor(value: int) -> Record:
    """A `std::divide::Divisor`, which divides by multiplying. As in the language, dividing by 0 is dividing by 1."""
    fields = division.fields(value := count("value", value))
    return Record(LibraryStruct("divide", "Divisor"), None, ("value", *fields), (Size(value), *fields.values()))


def plain(shape: Shape) -> LibraryLayout:
    """A flat buffer in rows, with the last axis running fastest."""
    extents = counts("shape", shape)
    return _of_coordinates("Plain", extents, shape=extents)


def strided(shape: Shape, strides: Shape, offset: int = 0) -> LibraryLayout:
    """A flat buffer with a stride for each axis."""
    extents = counts("shape", shape)
    steps = _per_axis("strides", strides, len(extents))
    spans = [step * (extent - 1) for step, extent in zip(steps, extents, strict=True) if extent > 1]
    if count("offset", offset) + sum(spans) >= 2**63:
        raise LaunchError("`shape`, `strides` and `offset` reach past any buffer")
    fields = {"shape": coordinates(extents), "strides": coordinates(steps), "offset": Size(offset)}
    return library_layout("Strided", extents, fields)


def permuted(source_shape: Shape, axes: Shape) -> LibraryLayout:
    """Like `numpy.transpose`. The order is compiled in."""
    extents = counts("source_shape", source_shape)
    order = tuple(axis + len(extents) * (axis < 0) for axis in counts("axes", axes, -len(extents)))
    if sorted(order) != list(range(len(extents))):
        raise LaunchError(f"`axes` must name each of {len(extents)} axes once, not {axes!r}")
    return permutation(extents, order)


def broadcast(source_shape: Shape, shape: Shape) -> LibraryLayout:
    """Like `numpy.broadcast_to`."""
    source, extents = counts("source_shape", source_shape), counts("shape", shape)
    if len(source) > len(extents) or any(
        old not in (1, new) for old, new in zip(source[::-1], extents[::-1], strict=False)
    ):
        raise LaunchError(f"`source_shape` {source} cannot be broadcast to `shape` {extents}")
    return replace(_of_coordinates("Broadcast", extents, shape=extents, source_shape=source), made_for=source)


def slice(origin: Shape, shape: Shape, step: Shape = 1) -> LibraryLayout:
    """`shape` positions from `origin`, `step` apart. The source rejects those past its end."""
    extents = counts("shape", shape)
    first, steps = _per_axis("origin", origin, len(extents)), _per_axis("step", step, len(extents), 1)
    if any(start + extent * each >= 2**63 for start, extent, each in zip(first, extents, steps, strict=True)):
        raise LaunchError("a slice with this `origin`, `shape` and `step` reaches past any buffer")
    return _of_coordinates("Slice", extents, origin=first, shape=extents, step=steps)


def tiled(shape: Shape, tile: Shape) -> LibraryLayout:
    """A flat buffer that holds whole tiles one after another, each in rows."""
    extents = counts("shape", shape)
    sizes = _per_axis("tile", tile, len(extents), 1)
    tiles = [-(-extent // size) for extent, size in zip(extents, sizes, strict=True)]
    fields = {"shape": coordinates(extents), "tile": tuple(map(divisor, sizes)), "tiles": coordinates(tiles)}
    return library_layout("Tiled", extents, fields)


def swizzled(length: int, bits: int, base: int, shift: int) -> LibraryLayout:
    """One axis, in which `bits` bits of an offset, from bit `base` up, are exclusive-ored with those `shift` higher."""
    length, bits, base, shift = map(count, ("length", "bits", "base", "shift"), (length, bits, base, shift))
    if shift < bits or base + shift + bits > 31:
        raise LaunchError("a swizzle's `shift` is at least its `bits`, and with `base` they add up to at most 31")
    if length % 2 ** (base + bits):
        raise LaunchError(f"this swizzle needs a length that is a multiple of {2 ** (base + bits)}, not {length}")
    return library_layout("Swizzled", [length], {"len": Size(length), "bits": bits, "base": base, "shift": shift})


def padded(source_shape: Shape, before: Shape, after: Shape | None = None, mode: str = "zero") -> LibraryLayout:
    """A border, as wide after as before unless stated. It is rejected (`"zero"`), or repeats the edge (`"clamp"`).

    The modes `"wrap"` and `"reflect"` are those of `numpy.pad`.
    """
    source = counts("source_shape", source_shape)
    ahead = _per_axis("before", before, len(source))
    behind = ahead if after is None else _per_axis("after", after, len(source))
    extents = tuple(map(sum, zip(source, ahead, behind, strict=True)))
    if max(extents) >= 2**63:
        raise LaunchError("`before` and `after` make an extent of more than 2**63 - 1")
    if not (isinstance(mode, str) and (mode == "zero" or mode in _REPEATING_BORDERS)):
        raise refusal("mode", '"zero", "clamp", "wrap" or "reflect"', mode)
    if mode in ("wrap", "reflect") and any(old == 0 < new for old, new in zip(source, extents, strict=True)):
        raise LaunchError(f"`source_shape` {source} has an empty axis, which has nothing to {mode} into a border")
    if mode in _REPEATING_BORDERS:
        fields = {"shape": coordinates(extents), "before": coordinates(ahead), "source_shape": coordinates(source)}
        is_long = any(max(widths) > extent for extent, *widths in zip(source, ahead, behind, strict=True))
        constants = {} if mode == "clamp" else {"LONG": is_long}
        layout = library_layout(_REPEATING_BORDERS[mode], extents, fields, **constants)
    else:
        layout = _of_coordinates("Padded", extents, shape=extents, before=ahead)
    return replace(layout, made_for=source)


def im2col(
    source_shape: Shape, kernel: Shape, stride: Shape = 1, padding: Shape = 0, dilation: Shape = 1
) -> LibraryLayout:
    """Images (batch, height, width, channels) as a matrix: a row for each patch, with its taps and their channels."""
    batch, *image, channels = source = _per_axis("source_shape", counts("source_shape", source_shape), 4)
    taps, steps = _per_axis("kernel", kernel, 2, 1), _per_axis("stride", stride, 2, 1)
    borders, gaps = _per_axis("padding", padding, 2), _per_axis("dilation", dilation, 2, 1)
    output = [max((image[d] + 2 * borders[d] - gaps[d] * (taps[d] - 1) - 1) // steps[d] + 1, 0) for d in (0, 1)]
    if max(batch * prod(output), *output, prod(taps) * channels) >= 2**63:
        raise LaunchError("this `source_shape`, `kernel` and `padding` give a matrix with more than 2**63 - 1 a side")
    fields = {
        "batch": Size(batch),
        "output": tuple(map(divisor, output)),
        "kernel_height": Size(taps[0]),
        "kernel_width": divisor(taps[1]),
        "channels": divisor(channels),
        "stride": coordinates(steps),
        "padding": coordinates(borders),
        "dilation": coordinates(gaps),
    }
    layout = library_layout("Im2col", [batch * prod(output), prod(taps) * channels], fields)
    return replace(layout, made_for=source)


def linear(tensor: Any) -> Any:
    """A view of a tensor's elements in order, as one axis, with as little arithmetic as its strides allow."""
    region = region_of(tensor, "tensor", None)
    if region is None:
        raise LaunchError(f"`tensor` must be an array, not a {type(tensor).__name__}")
    if len(region.shape) == 1 or (region.host is None and region.is_contiguous):
        if len(region.shape) == 1:
            return tensor
        return region.arranged([region.size], [1]) if tensor is region else tensor.reshape(-1)
    # A host array arrives contiguous, as its region says.
    axes = merged([region], range(len(region.shape)))
    extents, strides = [extent for extent, _ in axes], [stride for _, (stride,) in axes]
    if tracing.minimum(*strides) < 0:
        raise LaunchError("`tensor` has a negative stride, so it has no linear view; pass a copy")
    fields = {"len": Size(region.size), "extents": tuple(map(divisor, extents[1:])), "strides": coordinates(strides)}
    return view(View(STORAGE, None, ("tensor",), (tensor,)), library_layout("Linear", [region.size], fields))
