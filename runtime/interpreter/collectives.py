"""The forms of the barriers and the plane operations."""

from __future__ import annotations

import numpy as np

from cubec.compiler import types
from cubec.runtime.interpreter.arithmetic import per_lane
from cubec.runtime.interpreter.batch import Steps
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, Value, spread

_REDUCTIONS = {
    "plane_sum": "add",
    "plane_prod": "mul",
    "plane_min": "min",
    "plane_max": "max",
    "plane_all": "and",
    "plane_any": "or",
}


@primitive("sync_cube", "cube_uniform")
def _meet_cube(strand: Strand, *operands: Array) -> Steps:
    """A strand that holds whole cubes is the only one to come, so it never waits."""
    size, key = strand.batch.grid.cube_size, ("sync_cube", int(strand.slots[0]))
    offer: Value = ()
    if operands:
        firsts = spread(operands[0], strand.size)[..., ::size]
        offer = firsts if firsts.shape[-1] == 1 else np.repeat(firsts, size, -1)

    def finish(units: Array, offers: list[Value]) -> Value:
        strand.order.unite_cubes(units)
        return offers[0]

    return strand.meet(key, size, finish, "here for the rest of the cube", offer)


@primitive("sync_plane", whole_planes=True)
def _sync_plane(strand: Strand) -> None:
    strand.order.unite_planes(strand.active)


def shuffled(strand: Strand, x: Array, lanes: Array) -> Array:
    """The `x` of these units of the plane, or a unit's own where there is no such unit."""
    sources = np.where((lanes >= 0) & (lanes < strand.plane_sizes), lanes, strand.lanes)
    return spread(x, strand.size)[..., strand.plane_starts + sources]


def _distances(strand: Strand) -> list[int]:
    grid = strand.batch.grid
    return [1 << power for power in range((min(grid.plane_dim, grid.cube_size) - 1).bit_length())]


@primitive(*_REDUCTIONS, whole_planes=True)
def _reduce(strand: Strand, x: Array) -> Array:
    """Neighbours combine first, then pairs of them, and so on."""
    name, scalar = _REDUCTIONS[strand.operation], types.scalar_of(strand.current.type)
    for distance in _distances(strand):
        mates = strand.lanes + distance
        x = np.where(mates < strand.plane_sizes, per_lane(name, scalar, x, shuffled(strand, x, mates)), x)
    return spread(x, strand.size)[..., strand.plane_starts]


@primitive("plane_inclusive_sum", "plane_exclusive_sum", whole_planes=True)
def _scan(strand: Strand, x: Array) -> Array:
    scalar = types.scalar_of(strand.current.type)
    for distance in _distances(strand):
        earlier = shuffled(strand, x, strand.lanes - distance)
        x = np.where(strand.lanes >= distance, per_lane("add", scalar, earlier, x), x)
    if strand.operation == "plane_inclusive_sum":
        return x
    return np.where(strand.lanes == 0, np.zeros(1, x.dtype), shuffled(strand, x, strand.lanes - 1))


@primitive("plane_ballot", whole_planes=True)
def _ballot(strand: Strand, vote: Array) -> Array:
    words = np.zeros((4, strand.size), np.uint32)
    bits = vote.astype(np.uint32) << (strand.lanes % 32).astype(np.uint32)
    np.add.at(words, (strand.lanes // 32, strand.plane_starts), bits)
    return words[:, strand.plane_starts]


@primitive("match_byte", whole_planes=True)
def _match_byte(strand: Strand, x: Array) -> Array:
    byte, peers = spread(x, strand.size) & 0xFF, np.zeros(strand.size, np.uint32)
    for lane in range(32):
        peers |= (shuffled(strand, byte, np.full(strand.size, lane)) == byte).astype(np.uint32) << lane
    return peers


@primitive("plane_elect", whole_planes=True)
def _elect(strand: Strand) -> Array:
    return np.asarray(strand.lanes == 0)


_MATES = {"plane_shuffle_xor": np.bitwise_xor, "plane_shuffle_up": np.subtract, "plane_shuffle_down": np.add}


@primitive("plane_broadcast", "plane_shuffle", *_MATES, whole_planes=True)
def _shuffle(strand: Strand, x: Array, lane_or_distance: Array) -> Array:
    given, mate = lane_or_distance.astype(np.int64), _MATES.get(strand.operation)
    return shuffled(strand, x, mate(strand.lanes, given) if mate else given)
