"""cp.async. Any access to what a copy writes is a race until its wait, which makes the copy a write by the unit."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from cubec.runtime.interpreter.batch import Site
from cubec.runtime.interpreter.memory import Window
from cubec.runtime.interpreter.nvidia.tiles import tile_at
from cubec.runtime.interpreter.ordering import AGENT_BITS
from cubec.runtime.interpreter.places import Place
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.races import Record
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array

_UNCHECKED = "the device does not check the addresses of an asynchronous copy"


class _Access(NamedTuple):
    """What one call reads, or what it writes, with a row of cells and the number of its group for each unit."""

    window: Window
    cells: Array
    units: Array
    groups: Array
    time: int
    site: Site

    def part(self, chosen: Array) -> _Access:
        return self._replace(cells=self.cells[chosen], units=self.units[chosen], groups=self.groups[chosen])


class _Queue:
    """A strand's unfinished copies, and how many groups each of its units has committed."""

    def __init__(self, strand: Strand) -> None:
        self.committed = np.zeros(strand.size, np.int64)
        self.under_way: list[_Access] = []
        self.batch = strand.batch
        self.batch.last_checks[self] = self.require_landed

    def require_landed(self) -> None:
        for access in self.under_way:
            if access.window.is_shared:
                cube = self.batch.cubes[self.batch.slot_of[access.units[0]]]
                message = f"cube {cube} may end while an asynchronous copy writes its shared `{access.window.name}`"
                raise access.site.fault(message, "call `commit_copies()`, and `wait_for_copies(0)` before it ends")


def _queue(strand: Strand) -> _Queue:
    return strand.batch.kept(("copies", strand), lambda: _Queue(strand))


def _source_cells(strand: Strand, source: Place, index: Array, wanted: Array) -> Array:
    window = source.store
    if not isinstance(window, Window) or window.is_shared or source.length is None:
        raise strand.site.fault("an asynchronous copy reads a buffer")
    count, length = prod(window.shape[source.depth :]), strand.of_active(source.length)
    strand.require(
        ~wanted | ((index >= 0) & (index < length)),
        lambda at: f"copies item {index[at]} of `{window.name}`, which has {length[at]}",
        _UNCHECKED,
    )
    firsts = strand.of_active(source.address) + index * count
    strand.require(
        ~wanted | (firsts % count == 0), lambda _: f"copies a misaligned item of `{window.name}`", _UNCHECKED
    )
    return np.asarray(firsts[wanted, None] + np.arange(count))


@primitive("copy_async")
def _copy(strand: Strand, place: Place, to: Array, source: Place, index: Array, wanted: Array) -> None:
    tile, units, queue, site = tile_at(strand, place), strand.active, _queue(strand), strand.site
    to, index, wanted = (strand.of_active(each) for each in (to.astype(np.int64), index.astype(np.int64), wanted))
    read = _source_cells(strand, source, index, wanted)
    size = read.shape[-1] * source.store.memory.data.itemsize
    length = (tile.ends - tile.starts) // size
    strand.require(
        (to >= 0) & (to < length),
        lambda at: f"copies to item {to[at]} of a tile of {length[at]} in shared `{tile.window.name}`",
        _UNCHECKED,
    )
    written = tile.cells(strand.of_active(strand.slots), tile.starts + to * size, size).reshape(len(units), -1)
    data, groups = np.zeros(written.shape, tile.window.memory.data.dtype), strand.of_active(queue.committed).copy()
    if wanted.any():
        data[wanted] = strand.load(source.store, read.reshape(-1), units[wanted]).reshape(read.shape)
        if source.store.memory.record:
            queue.under_way.append(_Access(source.store, read, units[wanted], groups[wanted], strand.order.now, site))
    agent = strand.order.agent("copies", "an asynchronous copy")
    strand.store(tile.window, written.reshape(-1), data.reshape(-1), units, agent)
    queue.under_way.append(_Access(tile.window, written, units, groups, strand.order.now, site))


@primitive("prefetch", "prefetch_unchecked")
def _prefetch(strand: Strand, source: Place, index: Array | None = None) -> None:
    """There is no cache here, and a kernel cannot see one."""


@primitive("commit_copies")
def _commit(strand: Strand) -> None:
    _queue(strand).committed += strand.mask


def _land(strand: Strand, access: _Access) -> None:
    batch, record, cells = strand.batch, access.window.memory.record, access.cells.reshape(-1)
    assert isinstance(record, Record)
    if access.window.is_shared:
        return record.finish_write(cells, access.units, batch.tick(access.site, "write"))
    stamps = record.written[cells]
    if stamps.max() >> AGENT_BITS >= access.time:
        action, site = batch.grid.explain(int(stamps.max()))
        what = access.window.describe(int(cells[stamps.argmax()]))
        message = f"data race on {what}: {action} it and an asynchronous copy reads it, in no fixed order"
        raise site.fault(message, "wait for the asynchronous operation first", ("the copy starts here", access.site))
    batch.touch("read", access.window, cells, access.units, access.site, None)


@primitive("wait_for_copies")
def _wait(strand: Strand) -> None:
    queue = _queue(strand)
    landed = np.where(strand.mask, queue.committed - strand.constant("pending"), 0)
    under_way, queue.under_way = queue.under_way, []
    for access in under_way:
        has_landed = access.groups < landed[access.units - strand.units[0]]
        if has_landed.any():
            _land(strand, access.part(has_landed))
        if not has_landed.all():
            queue.under_way.append(access.part(~has_landed))
