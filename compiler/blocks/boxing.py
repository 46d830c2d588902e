"""Cuts an access into the boxes that TMA moves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubec.compiler.blocks.facts import Facts, extents_of, followed_axis, moved_by
from cubec.compiler.blocks.tiles import PIECE_BYTES, Tile
from cubec.compiler.ir import blocks
from cubec.compiler.ir.blocks import element_of, shape_of
from cubec.compiler.limits import TMA_EXTENT, TMA_RANK

# Smaller boxes, or more down a block, would be too many for the one unit that starts them, and for its registers.
_FEWEST_ROWS_APART, _MOST_APART = 16, 8


class Boxing(NamedTuple):
    """The block's axis `inner` runs along a box's rows. `axes` are the buffer's, that its rows and columns follow."""

    inner: int
    axes: tuple[int, int]
    size: tuple[int, int]
    # Whether each box has a place of its own, as in stored tiles. Otherwise the block is one rectangle.
    is_apart: bool


def of_tile(facts: Facts, tile: Tile) -> Boxing | None:
    assert isinstance(tile.value, blocks.Gather)
    heights = [count for count in range(TMA_EXTENT, 0, -8) if tile.rows % count == 0]
    heights = heights[:1] + [each for each in heights[1:] if each * _MOST_APART >= tile.rows]
    found = of_access(facts, tile.value, tile.inner, heights, tile.pitch)
    # Padding has no place in the buffer.
    return None if found and found.is_apart and tile.shape != shape_of(tile.value) else found


def of_access(
    facts: Facts, access: blocks.BlockAccess, inner: int, heights: Sequence[int], width: int
) -> Boxing | None:
    """With the first of these heights that will do, if TMA can move it."""
    run, size = facts.run_of(access), element_of(moved_by(access)).size
    if not (access.tensor and run and run.axis == inner and len(access.indices) <= TMA_RANK):
        return None
    if facts.alignment(access) * size != PIECE_BYTES or not all(map(facts.is_positional, access.indices)):
        return None
    # TMA writes whole pieces, also at the end of a row, so a buffer that may be written must have no others.
    if access.memory.writable and facts.multiple(access.shape[run.followed]) * size < PIECE_BYTES:
        return None

    def followed(axis: int, group: int | None) -> int | None:
        found = followed_axis([facts.steps.step(index, axis, group) for index in access.indices])
        if found is None or group is None:
            return found
        # TMA stores nothing from a negative corner, so no box may lie across zero.
        may_cross = isinstance(access, blocks.Scatter) and facts.multiple(access.indices[found], axis, group) % group
        return None if may_cross or extents_of(access)[axis] % group else found

    for height in None, *(each for each in heights if each >= _FEWEST_ROWS_APART):
        outer = followed(1 - inner, height)
        if outer is not None and outer != run.followed == followed(inner, height and width):
            return Boxing(inner, (outer, run.followed), (height or heights[0], width), height is not None)
    return None
