"""Indexing, slicing and extents."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from cubec.compiler import typed, types
from cubec.runtime.devices import report
from cubec.runtime.interpreter.batch import Site
from cubec.runtime.interpreter.places import START, Place
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, dtype_of, spread


def _as_run(base: Place, type_: types.Type) -> Place:
    """An array or a line becomes a slice of all its items."""
    if not isinstance(type_, types.Array | types.Line):
        return base
    return Place(base.store, base.depth + 1, base.offset * type_.length, base.guard, np.array([type_.length], np.int64))


def _unsigned(index: Array) -> Array:
    """A negative index is then past every length."""
    return index.astype(np.int64, copy=False).view(np.uint64)


def element(strand: Strand, expression: typed.Index, base: Place, indices: Sequence[Array]) -> Place:
    base, is_tensor = _as_run(base, expression.base.type), isinstance(expression.base.type, types.Tensor)
    assert base.length is not None
    # The commonest case, for which NumPy is slow: all units take one element, and it is in range.
    if not is_tensor and len(indices[0]) == len(base.length) == 1 and 0 <= indices[0].item() < base.length.item():
        return base.element(indices[0].astype(np.int64, copy=False))
    lengths = [np.array([extent]) for extent in base.shape] if is_tensor else [base.length]
    distance, inside = START, None
    for axis, (index, length) in enumerate(zip(indices, lengths, strict=True)):
        wide = index.astype(np.int64, copy=False)
        distance = distance + wide * base.strides[axis] if is_tensor else wide
        fits = _unsigned(wide) < _unsigned(length)
        if fits.all():
            continue
        inside = fits if inside is None else inside & fits
        if strand.batch.grid.debug or not expression.checked:
            is_stray = strand.mask & ~fits if base.guard is None else strand.mask & ~fits & base.guard
            if is_stray.any():
                details = index, length, strand.position("ABSOLUTE_POS")
                at, limit, unit = (int(spread(each, strand.size)[is_stray.argmax()]) for each in details)
                of_axis = f" of axis {axis}" * is_tensor
                where = report.culprit(unit, bool(strand.batch.grid.kernel.block))
                message = report.out_of_range(expression.base.span.text, of_axis, at, limit, where)
                help = None if expression.checked else "an unchecked access must be in range"
                raise Site(expression.span, strand.calls).fault(message, help)
    return base.element(distance, inside)


def scalar_at(container: types.Type, base: Place, indices: Sequence[Array]) -> Place:
    """For a block. The indices count scalars even among lines, and one that is out of range is no fault."""
    base, item = _as_run(base, container), container.parts[0]
    assert base.length is not None
    is_tensor, lanes = isinstance(container, types.Tensor), types.lanes_of(item)
    *outer, last = (index.astype(np.int64, copy=False) for index in indices)
    lengths, strides = (np.array(base.shape)[:, None], base.strides) if is_tensor else ([base.length], (1,))
    distance, inside = START, np.ones(1, np.bool_)
    for index, length, stride in zip([*outer, last // lanes], lengths, strides, strict=True):
        distance, inside = distance + index * stride, inside & (_unsigned(index) < _unsigned(length))
    place = base.element(distance, inside)
    return _as_run(place, item).element(last % lanes) if isinstance(item, types.Line) else place


def window(expression: typed.Slice, base: Place, start: Array | None, end: Array | None) -> Place:
    base = _as_run(base, expression.base.type)
    assert base.length is not None
    last = _unsigned(base.length)
    if end is not None:
        last = np.minimum(last, _unsigned(np.maximum(end, 0)))
    first = START if start is None else np.minimum(_unsigned(start), last).view(np.int64)
    return base.element(first)._replace(length=last.view(np.int64) - first)


def extent(expression: typed.Extent, base: Place, axis: Array | None) -> Array:
    dtype, container = dtype_of(types.scalar_of(expression.type)), expression.base.type
    if not isinstance(container, types.Tensor):
        return np.asarray(_as_run(base, container).length).astype(dtype)
    if axis is None:
        return np.array([prod(base.shape)]).astype(dtype)
    options, lanes = base.shape, types.lanes_of(container.element)
    if expression.measure == "stride":
        options = (*(stride * lanes for stride in base.strides[:-1]), *base.strides[-1:])
    chosen: Array = np.array([*options, 0]).astype(dtype)[np.minimum(axis, len(options))]
    return chosen
