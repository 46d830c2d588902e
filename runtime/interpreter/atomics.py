"""Atomic accesses. The units that meet at one cell take their turns in order."""

from __future__ import annotations

import numpy as np

from cubec.compiler import types
from cubec.runtime.interpreter.arithmetic import bits_of, per_lane, ufunc_for
from cubec.runtime.interpreter.places import Place
from cubec.runtime.interpreter.races import Kind
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, Value, spread

_KINDS: dict[str, Kind] = {"load": "atomic load", "store": "atomic store"}


def access(strand: Strand, name: str, scalar: types.Scalar, place: Place, operands: list[Array]) -> Value:
    """`name` is a row of `ops.ATOMICS`."""
    window, chosen = place.store, strand.chosen(place.guard)
    data = window.memory.data.view(window.dtype)
    cells, old = spread(place.address, strand.size)[chosen], np.zeros(strand.size, data.dtype)
    if len(cells):
        # In a record with narrower fields, it takes several cells.
        count = data.itemsize // window.memory.data.itemsize
        touched, cells = (cells[:, None] + np.arange(count)).reshape(-1), cells // count
        strand.touch(_KINDS.get(name, "atomic update"), window, touched, strand.units[chosen])
        old[chosen] = before = data[cells]
        if name != "load":
            operands = [spread(operand, strand.size)[chosen] for operand in operands]
            old[chosen] = _update(name, scalar, data, cells, operands)
            strand.batch.changes += before.tobytes() != data[cells].tobytes()
    return () if name == "store" else old


def _updated(name: str, scalar: types.Scalar, old: Array, *operands: Array) -> Array:
    if name == "compare_exchange":
        return np.where(bits_of(old) == bits_of(operands[0]), operands[1], old)
    return operands[0] if name in ("store", "swap") else per_lane(name.removeprefix("fetch_"), scalar, old, operands[0])


def _update(name: str, scalar: types.Scalar, data: Array, cells: Array, operands: list[Array]) -> Array:
    """Goes cell by cell or turn by turn, whichever takes fewer steps."""
    by_cell = np.argsort(cells, kind="stable")
    starts = np.flatnonzero(np.append(True, np.diff(cells[by_cell]) != 0))
    counts, old = np.diff(starts, append=len(cells)), np.empty(len(cells), data.dtype)
    scan = ufunc_for(name.removeprefix("fetch_"), scalar)
    if len(starts) < counts.max() and (scan or name in ("store", "swap")):
        for queue in np.split(by_cell, starts[1:]):
            history = np.append(data[cells[queue[0]]], operands[0][queue])
            history = scan.accumulate(history, dtype=data.dtype) if scan else history
            old[queue], data[cells[queue[0]]] = history[:-1], history[-1]
        return old
    for turn in range(counts.max()):
        starts, counts = starts[counts > turn], counts[counts > turn]
        units = by_cell[starts + turn]
        old[units] = data[cells[units]]
        data[cells[units]] = _updated(name, scalar, old[units], *(operand[units] for operand in operands))
    return old
