"""Binds tiled storage so that a stage is one box of TMA, or one for each of its columns."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from cubec.compiler import types
from cubec.compiler.limits import TMA_RANK
from cubec.runtime.arguments.tile.access import Access
from cubec.runtime.arguments.tile.labels import Dimension
from cubec.runtime.arguments.tile.space import Projection

# A stage for wgmma is columns of at most this many bytes.
COLUMN_BYTES = 128
_MOST_INTERLEAVED_BYTES = 4096


def arranged(access: Access, spanned: list[str]) -> list[Dimension] | str:
    """Or why that cannot be. `spanned` has the axes along which a stage has more than one position, in its order."""
    if access.plan.stage_depth not in access.even_depths:
        return "a stage is neither whole stored tiles nor a part of one"
    if spanned[-1:] != [access.line_axis]:
        return "its last dimension must run along the rows of a stage"
    window, run = access.plan.stage.window, access.run_along[spanned[-1]]
    rows = prod(window[name] for name in access.stepped - access.minor)
    is_half = access.statement.memory.dtype in (types.F16, types.BF16)
    has_columns = "wgmma" in access.plan.device.features and is_half and rows % 8 == 0
    has_columns &= window[spanned[-1]] * access.size % COLUMN_BYTES == 0
    if run % window[spanned[-1]] == 0 or (has_columns and run * access.size % COLUMN_BYTES == 0):
        return _in_rows(access, spanned)
    is_narrow = has_columns and run * access.size in (16, 32, 64) and len(spanned) == 2
    return (is_narrow and _interleaved(access, spanned[0])) or f"its stored rows have only {run * access.size} bytes"


def _axis_in_stage(access: Access, dimension: Dimension) -> str | None:
    """Its axis, if the positions of a stage differ in it."""
    digit = dimension.projection
    name = digit.terms[0][0] if digit.terms else ""
    return name if digit.modulus != 1 and access.plan.stage.window.get(name, 1) > digit.divisor else None


def _in_rows(access: Access, spanned: list[str]) -> list[Dimension] | str:
    """A box stays within one stored row. A dimension that it steps along has no finer one of another axis folded in."""
    result, finer, found = access.dimensions[-1:], None, spanned[-1:]
    for each in reversed(access.dimensions[:-1]):
        if (name := _axis_in_stage(access, each)) and name != access.line_axis:
            each = replace(each, joins_next=each.joins_next and finer in (None, each.projection.terms))
            found = [name] * (name != found[0]) + found
        finer = finer if each.projection.modulus == 1 else each.projection.terms
        result.insert(0, each)
    is_ordered = found == spanned and access.projections[-1].modulus != 1
    return result if is_ordered else f"the dimensions that span a stage must come in the order {', '.join(spanned)}"


def _interleaved(access: Access, row_axis: str) -> list[Dimension] | None:
    """Narrow rows move slowly, so the finest tile is the box's row, and the stage's columns are as narrow as it."""
    *others, rows, last = access.dimensions
    size = min(rows.extent, access.plan.stage.window[row_axis]) * last.extent * access.size
    is_tile = rows.is_gapless and rows.projection.terms == ((row_axis, 1),) and row_axis not in access.minor
    if not (is_tile and last.projection.modulus > 1 and COLUMN_BYTES <= size <= _MOST_INTERLEAVED_BYTES):
        return None
    kept = [replace(each, joins_next=False) for each in others if each.projection.modulus != 1]
    rest, columns, down = (
        [each for each in kept if _axis_in_stage(access, each) == name] for name in (None, access.line_axis, row_axis)
    )
    rest += [Dimension(Projection(), 1, 1, None)] * (TMA_RANK - 1 - len(kept))
    if not rest:
        return None
    # In this mode, the second dimension is one that a box cannot step along.
    first, *later = *rest[1:], *columns, *down
    return [first, rest[0], *later, replace(rows, joins_next=True), last]
