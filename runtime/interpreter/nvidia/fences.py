"""TMA and wgmma reach memory through a proxy of their own, which sees an ordinary write only after a fence.

The fence may stand anywhere on the chain of barriers from the write to the asynchronous access.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cubec.compiler import typed
from cubec.compiler.errors import Span
from cubec.runtime.interpreter.memory import Window
from cubec.runtime.interpreter.nvidia.tiles import PLANE
from cubec.runtime.interpreter.ordering import AGENT_BITS, AGENT_MASK, Clock
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.races import Kind, Record
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array


class _Fence(NamedTuple):
    units: Array
    time: int
    past: Clock
    covers_buffers: bool


def _fences(strand: Strand) -> list[_Fence]:
    return strand.batch.kept("fences", list)


@primitive("fence", "fence_shared", apart=True)
def _fence(strand: Strand, call: typed.Primitive) -> None:
    time, units = strand.batch.tick(strand.site(call.span)), strand.active
    _fences(strand).append(_Fence(units, time, strand.order.past(units), call.name == "fence"))


def _latest_of_each_agent(stamps: Array) -> Array:
    stamps = np.unique(stamps[np.append(True, stamps[1:] != stamps[:-1])])[::-1]
    stamps = stamps[np.unique(stamps & AGENT_MASK, return_index=True)[1]]
    return np.asarray(stamps[stamps != 0])


def _unfenced(strand: Strand, writes: Array, observer: int, is_shared: bool) -> Array:
    for fence in reversed(_fences(strand)):
        if not len(writes) or fence.time < writes.min() >> AGENT_BITS:
            break
        if is_shared or fence.covers_buffers:
            stamps = fence.units + (fence.time << AGENT_BITS)
            seen = np.delete(fence.units, strand.order.unordered(stamps, np.full(len(stamps), observer)))
            if len(seen):
                covered = fence.past.copy()
                covered[seen] = fence.time
                writes = writes[writes >> AGENT_BITS >= covered[writes & AGENT_MASK]]
    return writes


def touch(strand: Strand, kind: Kind, window: Window, cells: Array, units: Array, span: Span, agent: int) -> None:
    """Checks and records one access through the proxy. Each of `units`, one unit or whole planes, answers for it."""
    record, order = window.memory.record, strand.order
    if not isinstance(record, Record) or not len(cells):
        return
    stamps = record.last_writes(cells)
    writes = _latest_of_each_agent(stamps)
    observers = np.repeat(units, len(writes))
    behind = observers[order.unordered(np.tile(writes, len(units)), observers)]
    strand.touch(kind, window, cells, (behind if len(behind) else units)[:1], span, agent)
    writes = writes[writes & AGENT_MASK < order.units]
    for observer in units[::PLANE].tolist():
        if len(missed := _unfenced(strand, writes, observer, window.is_shared)):
            deed, site = strand.batch.grid.explain(int(missed[0]))
            what = window.describe(int(cells[(stamps == missed[0]).argmax()]))
            raise strand.site(span).fault(
                f"{order.agent_names[agent - order.units]} {kind}s {what} after {deed} it, with no fence between",
                f"the unit that writes calls `{'fence_shared' if window.is_shared else 'fence'}()`, before the barrier",
                (f"{deed} it here", site),
            )
