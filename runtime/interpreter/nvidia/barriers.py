"""Barriers that work in phases, named barriers, and the cluster's barrier.

A barrier is also the agent of the loads that land on it, and a clock's time for that agent tells how many phases a unit
knows to have ended. Every rule is stated in those terms, so a report does not depend on which strand ran first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from cubec.compiler.errors import counted
from cubec.runtime.interpreter.batch import Batch, Site, Steps
from cubec.runtime.interpreter.matrices import require_full_planes
from cubec.runtime.interpreter.memory import Window
from cubec.runtime.interpreter.nvidia import groups
from cubec.runtime.interpreter.nvidia.tiles import PLANE, tile_at
from cubec.runtime.interpreter.ordering import EMPTY, Clock, join, time_of
from cubec.runtime.interpreter.places import Place
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array

# Of arrivals, and of bytes.
_LARGEST_COUNT = (1 << 20) - 1
_NAMED_BARRIERS = 16
_EXCESS = "check the counts; what is meant for the next phase must come after a wait for this one"


class _Event(NamedTuple):
    agents: Array
    time: int
    site: Site


class Barrier:
    def __init__(self, batch: Batch, window: Window, cell: int, arrivals: int, site: Site) -> None:
        self.batch, self.slot, self.site = batch, cell // prod(window.shape[1:]), site
        self.name = window.describe(cell) + f" of cube {batch.cubes[self.slot]}" * (len(batch.cubes) > 1)
        self.agent = batch.order.agent((window.memory, cell), "a TMA load")
        self.arrivals = self.missing_arrivals = arrivals
        self.missing_bytes = 0
        # When each phase ended; what the last one hands to those that wait; and what the current one has gathered.
        self.endings: list[int] = []
        self.handed: Clock = EMPTY
        self.gathered: Clock = EMPTY
        # The waits that the last phase has let through.
        self.waits: list[_Event] = []

    def phases_known_to(self, units: Array) -> int:
        return bisect_right(self.endings, self.batch.order.heard_from(units, self.agent))

    def count(self, units: Array, site: Site, arrivals: int, expected: int) -> None:
        """`expected` bytes are negative when they land."""
        phase, who = len(self.endings), self.batch.name_units(units)
        if self.phases_known_to(units) < phase:
            action = f"too many {'arrivals' if arrivals else 'bytes'} at {self.name}"
            message = f"{action}: phase {phase - 1} needs no more, and nothing holds {who} back until it has ended"
            raise site.fault(message, _EXCESS, ("it is initialised here", self.site))
        if arrivals > self.missing_arrivals:
            lack = f"its phase lacks {self.missing_arrivals} of {self.arrivals}"
            message = f"too many arrivals at {self.name}: {arrivals} from {who}, and {lack}"
            raise site.fault(message, None, ("it is initialised here", self.site))
        self.missing_arrivals -= arrivals
        self.missing_bytes += expected
        if abs(self.missing_bytes) > _LARGEST_COUNT:
            raise site.fault(f"{self.name} counts at most {_LARGEST_COUNT} bytes, not {abs(self.missing_bytes)}")
        self.gathered = join(self.gathered, self.batch.order.release(units))
        if not (self.missing_arrivals or self.missing_bytes):
            self._end_phase(site)

    def _end_phase(self, site: Site) -> None:
        for wait in self.waits:
            if time_of(self.gathered, wait.agents).max() <= wait.time:
                who = self.batch.name_units(wait.agents[wait.agents < self.batch.order.units])
                raise wait.site.fault(
                    f"{who} may reach this wait only after the next phase of {self.name} has ended, and then hang",
                    "something must order each plane's wait before the end of the next phase",
                    ("the next phase ends here", site),
                )
        self.batch.tick(site)
        self.endings.append(self.batch.order.now)
        self.handed, self.gathered = join(self.gathered, self.batch.order.progress(self.agent)), EMPTY
        self.missing_arrivals, self.waits = self.arrivals, []

    def lack(self) -> str:
        arrivals, missing = counted(self.missing_arrivals, "arrival"), counted(abs(self.missing_bytes), "byte")
        count = f"lacks {arrivals} and {missing}" if self.missing_bytes >= 0 else f"has got {missing} too many"
        return f"for phase {len(self.endings)} of {self.name}, which {count}"


def _cells(strand: Strand, place: Place, ranks: Array | None = None) -> tuple[Window, Array]:
    """Each active unit's barrier, in its own cube or in that of its rank."""
    tile, cubes = tile_at(strand, place.part(0)), len(strand.batch.cubes)
    if ranks is not None:
        strand.require(ranks < cubes, lambda at: f"names the cube of rank {ranks[at]} in a cluster of {cubes}")
    return tile.window, tile.cells(strand.of_active(strand.slots) if ranks is None else ranks, tile.starts, 8)


def barrier_at(strand: Strand, window: Window, cell: int, units: Array) -> Barrier:
    """Using a barrier reads its memory, so that it races with an `init` that does not come before."""
    barrier: Barrier | None = strand.batch.state.get((window.memory, cell))
    if barrier is None:
        raise strand.site.fault(
            f"{window.describe(cell)} is used by {strand.batch.name_units(units)}, and is not an initialised barrier",
            "one unit calls `init`, before a barrier for the cube, or for the cluster if other cubes use it",
        )
    strand.touch("read", window, np.full(len(units), cell), units)
    return barrier


def _barriers(strand: Strand, place: Place, ranks: Array | None = None) -> Iterator[tuple[Barrier, Array, Array]]:
    """Each barrier that some units name, those units, and which of the active ones they are."""
    window, cells = _cells(strand, place, ranks)
    for cell in dict.fromkeys(cells.tolist()):
        units = strand.active[cells == cell]
        yield barrier_at(strand, window, cell, units), units, cells == cell


def must_outlive(strand: Strand, slot: int, agents: Array, action: str, help: str) -> None:
    """The cube in this slot must come after the latest access, by these agents, before it ends."""
    batch, site, time = strand.batch, strand.site, strand.order.now - 1

    def check() -> None:
        past = batch.order.release(np.flatnonzero(batch.slot_of == slot))
        if time_of(past, agents).min() <= time:
            raise site.fault(f"cube {batch.cubes[slot]} may end while {action}", help)

    batch.last_checks[slot, agents.tobytes()] = check


@primitive("Barrier::init", apart=True)
def _init(strand: Strand, place: Place, arrivals: Array) -> None:
    (window, cells), arrivals = _cells(strand, place), strand.of_active(arrivals)
    strand.require(
        (arrivals > 0) & (arrivals <= _LARGEST_COUNT),
        lambda at: f"asks for {arrivals[at]} arrivals, and a barrier takes 1 to {_LARGEST_COUNT}",
    )
    strand.touch("write", window, cells, strand.active)
    for cell, count in zip(cells.tolist(), arrivals.tolist(), strict=True):
        if old := strand.batch.state.get((window.memory, cell)):
            message = f"{old.name} is initialised again"
            raise strand.site.fault(message, "call `invalidate` first", ("it is initialised here", old.site))
        strand.batch.state[window.memory, cell] = Barrier(strand.batch, window, cell, count, strand.site)


@primitive("Barrier::invalidate", apart=True)
def _invalidate(strand: Strand, place: Place) -> None:
    window, cells = _cells(strand, place)
    for barrier, units, _ in _barriers(strand, place):
        if barrier.missing_bytes or barrier.phases_known_to(units) < len(barrier.endings):
            raise strand.site.fault(f"{barrier.name} is invalidated before the wait for its last phase")
    strand.touch("write", window, cells, strand.active)
    for cell in cells.tolist():
        del strand.batch.state[window.memory, cell]


@primitive("Barrier::arrive", "Barrier::arrive_expecting", apart=True)
def _arrive(strand: Strand, place: Place, expected: Array | None = None) -> None:
    for barrier, units, chosen in _barriers(strand, place):
        total = 0 if expected is None else int(strand.of_active(expected)[chosen].sum())
        barrier.count(units, strand.site, len(units), total)


@primitive("Barrier::arrive_in", apart=True)
def _arrive_in(strand: Strand, place: Place, rank: Array) -> None:
    for barrier, units, _ in _barriers(strand, place, strand.of_active(rank).astype(np.int64)):
        action = f"an arrival from {strand.batch.name_units(units)} is on its way to {barrier.name}"
        must_outlive(strand, barrier.slot, units, action, "end the kernel with `sync_cluster()`")
        barrier.count(units, strand.site, len(units), 0)


def _wait_for(strand: Strand, barrier: Barrier, units: Array, parity: int) -> Steps:
    known = barrier.phases_known_to(units)
    wanted = known + (known % 2 == parity)
    yield from strand.wait(lambda: len(barrier.endings) >= wanted, barrier.lack)
    if len(barrier.endings) > wanted:
        raise strand.site.fault(
            f"this wait for parity {parity}, by {strand.batch.name_units(units)}, races with the end of phase {wanted}"
            f" of {barrier.name}",
            f"nothing tells the plane that more than {counted(known, 'phase')} had ended; check the parity",
        )
    strand.order.acquire(units, barrier.handed)
    # A batch of wgmma cannot finish until each plane of the group has come to it, and so has passed this wait.
    witnesses = np.append(units, groups.group_of(strand).agent)
    barrier.waits.append(_Event(witnesses, strand.batch.tick(strand.site), strand.site))


@primitive("Barrier::wait", apart=True)
def _wait(strand: Strand, place: Place, parity: Array) -> Steps:
    parities = strand.of_active(parity)
    strand.require(parities < 2, lambda at: f"waits for parity {parities[at]}, which is neither 0 nor 1")
    for barrier, _, chosen in _barriers(strand, place):
        for each in set(parities[chosen].tolist()):
            yield from _wait_for(strand, barrier, strand.active[chosen & (parities == each)], each)


@primitive("sync_cluster", apart=True)
def _sync_cluster(strand: Strand) -> Steps:
    order = strand.order
    return strand.meet("cluster", order.units, lambda units, _: order.unite(units), "here for the rest of the cluster")


@primitive("sync_named", "arrive_named", apart=True, whole_planes=True)
def _sync_named(strand: Strand, names: Array) -> Steps:
    require_full_planes(strand)
    name, count = int(names[0]), strand.constant("units")
    strand.require(
        (names == name) & (0 < name < _NAMED_BARRIERS),
        lambda at: f"names barrier {names[at]}",
        "all of a plane gives the same name, from 1 to 15",
    )

    def finish(units: Array, offers: list[tuple[int, Site, Array, Clock | None]]) -> None:
        for other, site, *_ in offers:
            if other != count:
                message = f"named barrier {name} is for {count} units here, and for {other} in another plane"
                raise strand.site.fault(message, None, ("the other plane is here", site))
        waiting = np.sort(np.concatenate([own[: 0 if clock is not None else None] for _, _, own, clock in offers]))
        if len(waiting):
            strand.order.unite(waiting)
            for clock in (clock for *_, clock in offers if clock is not None):
                strand.order.acquire(waiting, clock)

    key, what = ("sync_named", int(strand.slots[0]), name), f"for {count // PLANE} planes at named barrier {name}"
    arrival = strand.order.release(strand.active) if strand.operation == "arrive_named" else None
    meeting = strand.meet(key, count, finish, what, (count, strand.site, strand.active, arrival))
    if arrival is None:
        yield from meeting
    else:
        # It has been counted by the time that it would first wait.
        next(meeting, None)
