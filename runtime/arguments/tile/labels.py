"""Gives each dimension of a buffer its projection, and checks its extent against the space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cubec.compiler import limits, types
from cubec.compiler.errors import counted
from cubec.compiler.host.arrays import contiguous_strides
from cubec.compiler.host.tracing import div_ceil
from cubec.runtime.arguments.tile.refusal import Reason, one_of
from cubec.runtime.arguments.tile.space import Projection, axis
from cubec.runtime.arguments.tile.statement import Statement
from cubec.runtime.arguments.views import values_per_word


@dataclass(frozen=True)
class Dimension:
    projection: Projection
    # As stored. The innermost of a packed operand counts words.
    extent: int
    stride: int
    # Which of the buffer's dimensions it is, or None for the one that a buffer of rank 0 is given.
    source: int | None
    # Whether it is one of the last, within a stored tile that has no gaps. Its extent and its stride are compiled in.
    is_gapless: bool = False
    # Whether it is folded with the next into one dimension of the bound tensor.
    joins_next: bool = False


def dimensions_of(statement: Statement) -> list[Dimension]:
    """In the order in which they are bound. Those that broadcast are left out, but for a view."""
    memory = statement.memory
    _refuse_contradictions(statement)
    given = [Dimension(Projection(), extent, memory.strides[at], at) for at, extent in enumerate(memory.shape)]
    dimensions = _labelled(statement, given) if statement.projections is None else _projected(statement, given)
    dimensions = dimensions or [Dimension(Projection(), 1, 1, None)]
    if len(folded(dimensions)) > limits.TENSOR_RANK:
        problem = f"has {len(dimensions)} dimensions, and the limit is {limits.TENSOR_RANK}"
        raise statement.refusal(Reason.BAD_VALUE, problem, "reshape it to fewer")
    if memory.kind != "host":
        return dimensions
    strides = contiguous_strides(tuple(each.extent for each in dimensions))
    return [replace(each, stride=stride) for each, stride in zip(dimensions, strides, strict=True)]


def folded(dimensions: Sequence[Dimension]) -> list[list[Dimension]]:
    """Those of each dimension of the bound tensor. A tile with no gaps is bound as rows, however deeply it nests."""
    folds: list[list[Dimension]] = []
    for each in dimensions:
        if not (folds and folds[-1][-1].joins_next):
            folds.append([])
        folds[-1].append(each)
    return folds


def _refuse_contradictions(statement: Statement) -> None:
    is_gathered = statement.projections is not None
    if is_gathered and (statement.axes is not None or statement.batches):
        advice = "name every dimension in `gathered`, and leave out `axes` and `batches`"
        raise statement.refusal(Reason.PROJECTION_WITH_LABELS, "has both a projection and labels", advice)
    if is_gathered and statement.is_tiled:
        problem = "has both a projection and tiled storage"
        raise statement.refusal(Reason.PROJECTION_OF_TILED, problem, "gather from a strided buffer")
    if statement.in_stride_order and (is_gathered or statement.is_tiled):
        problem = f"is {'gathered' if is_gathered else 'tiled'}, which fixes the order of its dimensions"
        raise statement.refusal(Reason.STRIDE_ORDER_OF_STATED_LAYOUT, problem, "leave out `in_stride_order`")
    if statement.packing and (statement.memory.dtype is not types.U32 or statement.memory.kind == "view"):
        problem = f"is packed, and is {'a view' if statement.memory.kind == 'view' else f'of {statement.memory.dtype}'}"
        raise statement.refusal(Reason.PACKING, problem, "pass an array of u32 words")


def _projected(statement: Statement, given: list[Dimension]) -> list[Dimension]:
    projections = statement.projections or ()
    for name, _ in (term for each in projections for term in each.terms):
        one_of(f"an axis of `{statement.name}`", name, statement.plan.space.named, Reason.UNKNOWN_AXIS)
    if len(projections) != len(given):
        problem = f"has {counted(len(given), 'dimension')} and {counted(len(projections), 'projection')}"
        raise statement.refusal(Reason.PROJECTION_RANK, problem, "give one for each dimension")
    return [replace(each, projection=projection) for each, projection in zip(given, projections, strict=True)]


def _labelled(statement: Statement, given: list[Dimension]) -> list[Dimension]:
    axes, batches, shape = statement.axes or (), statement.batches, statement.memory.shape
    tiles = (statement.tiles or axes) if statement.is_tiled else ()
    leading = len(given) - len(axes) - len(tiles)
    if leading < 0:
        problem = f"has the shape {shape}, which is too few dimensions for {', '.join(axes + tiles)}"
        advice = "it has one for each of `axes` and of `tiled`" if statement.is_tiled else "name fewer axes"
        raise statement.refusal(Reason.TOO_MANY_LABELS, problem, advice)
    if leading > len(batches):
        problem = f"has the shape {shape}, of which {counted(leading - len(batches), 'dimension')} must still be named"
        raise statement.refusal(Reason.UNLABELLED, problem, "use `axes` for the last ones, and `batches` for the rest")
    dimensions = []
    for each, name in zip(given, batches[len(batches) - leading :], strict=False):
        if each.extent != 1 or statement.plan.space.named[name].extent == 1:
            dimensions.append(_exact(statement, each, name, 1))
        elif statement.memory.kind == "view":
            dimensions.append(each)
    if statement.is_tiled:
        return dimensions + _tiled(statement, given[leading:], axes)
    named = list(zip(given[leading:], axes, strict=True))
    if statement.in_stride_order:
        named.sort(key=lambda pair: _coarseness(statement, *pair), reverse=True)
    fields = [1] * (len(named) - 1) + [values_per_word(statement.packing)]
    if statement.packing and not named:
        raise statement.refusal(Reason.PACKING, "is packed along its innermost axis, and has none", "use `axes`")
    return dimensions + [_exact(statement, *pair, each) for pair, each in zip(named, fields, strict=False)]


def _coarseness(statement: Statement, dimension: Dimension, name: str) -> tuple[bool, float]:
    """One that is never stepped along is innermost only if no other is dense, or if it holds the packed fields."""
    is_unpacked = not statement.packing or dimension.extent == statement.plan.space.named[name].extent
    return is_unpacked, 1.5 if dimension.extent == 1 else abs(dimension.stride) or float("inf")


def _exact(statement: Statement, dimension: Dimension, name: str, fields: int) -> Dimension:
    extent = statement.plan.space.named[name].extent
    if not statement.any_extent and dimension.extent != div_ceil(extent, fields):
        stored = f"{counted(dimension.extent, 'word')} of {fields}" if fields > 1 else dimension.extent
        problem = f"has {stored} along `{name}`, whose extent is {extent}"
        raise statement.refusal(Reason.EXTENT, problem, f"check the labels against its shape {statement.memory.shape}")
    return replace(dimension, projection=axis(name))


def _tiled(statement: Statement, given: list[Dimension], axes: tuple[str, ...]) -> list[Dimension]:
    """A count of the coarsest tiles for each axis, and then the dimensions within one. Each is a digit of its axis."""
    for name in statement.tiles or ():
        one_of(f"a tiled axis of `{statement.name}`", name, axes, Reason.UNKNOWN_AXIS)
    owners = [axes.index(name) for name in statement.tiles or ()] or range(len(axes))
    sizes, digits, volume = [1] * len(axes), list[Dimension](), 1
    is_gapless = statement.memory.kind in ("device", "host") and 0 not in statement.memory.shape
    for each, owner in reversed(list(zip(given[len(axes) :], owners, strict=True))):
        extent = int(each.extent)
        values = extent * (1 if digits else values_per_word(statement.packing))
        is_gapless = bool(is_gapless and (extent == 1 or each.stride == volume))
        projection = replace(axis(axes[owner]) // max(sizes[owner], 1), modulus=max(values, 1))
        stride, joins_next = volume if is_gapless else each.stride, is_gapless and len(digits) > 1
        digits.insert(0, Dimension(projection, extent, stride, each.source, is_gapless, joins_next))
        sizes[owner], volume = sizes[owner] * values, volume * extent
    counts = []
    for count, name, size in zip(given, axes, sizes, strict=False):
        extent = statement.plan.space.named[name].extent
        if not statement.any_extent and count.extent * min(size, 1) != div_ceil(extent, max(size, 1)):
            problem = f"has {counted(count.extent, 'tile')} of {size} along `{name}`, whose extent is {extent}"
            raise statement.refusal(Reason.EXTENT, problem, "its shape is the counts of tiles, then a tile's extents")
        counts.append(replace(count, projection=axis(name) // max(size, 1)))
    return counts + digits
