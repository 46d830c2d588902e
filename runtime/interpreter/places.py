"""Places: what a reference points at, for many units at once, and how they are read and written."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from cubec.runtime.interpreter.memory import Window
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, Value, each_leaf, spread

START = np.zeros(1, np.int64)
# Below this many units, finding that they touch consecutive cells saves less than it costs.
_WORTH_A_SLICE = 256


class Watch(Protocol):
    def notice(self, strand: Strand, place: Place, is_write: bool) -> None: ...


class Register:
    """A scalar, a line or an array of them that each unit has for itself. It is copied before its first change."""

    __slots__ = ("data", "epoch", "is_own", "mask", "shape", "watch")

    def __init__(self, value: Array, mask: Array, epoch: int) -> None:
        self.data, self.shape, self.is_own = value, value.shape[:-1], False
        # The units that can see it, and the strand's epoch when it was made.
        self.mask, self.epoch = mask, epoch
        # Told of each ordinary access, once an asynchronous instruction uses the register.
        self.watch: Watch | None = None

    def rows(self, depth: int) -> Array:
        """With the first `depth` axes as one."""
        return self.data.reshape(prod(self.shape[:depth]), *self.data.shape[depth:])

    def own_rows(self, depth: int, units: int) -> Array:
        """The same, to change in place, with at least this many units."""
        if not self.is_own or self.data.shape[-1] < units:
            self.data = np.array(np.broadcast_to(self.data, (*self.shape, max(units, self.data.shape[-1]))), order="C")
            self.is_own = True
        return self.rows(depth)


class Place(NamedTuple):
    """A part of `store`, which is a tree like a value's, with a `Window` or a `Register` in place of each array.

    The first `depth` axes of each have been indexed, and `offset` counts through them together. Units for which `guard`
    is false are out of range. A buffer, a slice or a tensor has a `length`; its `offset` and `depth` are those of its
    first element.
    """

    store: Any
    depth: int = 0
    offset: Array = START
    guard: Array | None = None
    length: Array | None = None
    # Of a tensor, in elements.
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def part(self, position: int) -> Place:
        return Place(self.store[position], self.depth, self.offset, self.guard)

    def element(self, distance: Array, inside: Array | None = None) -> Place:
        """Of a run: the element this far from the first."""
        guard = self.guard if inside is None else inside if self.guard is None else inside & self.guard
        return Place(self.store, self.depth, self.offset + distance, guard)

    @property
    def address(self) -> Array:
        """For each unit, the cell of `store.memory` where this starts. `store` must be one `Window`."""
        window: Window = self.store
        if window.field:
            return window.cells_of(self.offset, self.depth)[:, 0]
        return np.asarray(window.origin + self.offset * prod(window.shape[self.depth :]))


def holding(strand: Strand, value: Value) -> Place:
    """A new variable."""

    def leaf(item: Any) -> Any:
        return Register(item, strand.mask, strand.epoch) if type(item) is np.ndarray else item

    return Place(each_leaf(leaf, value))


def read(strand: Strand, place: Place) -> Value:
    store = place.store
    if type(store) is Register:
        if store.watch:
            store.watch.notice(strand, place, False)
        return _read_register(store, place)
    if type(store) is tuple:
        return tuple([read(strand, place.part(position)) for position in range(len(store))])
    return _read_window(strand, store, place) if type(store) is Window else store


def write(strand: Strand, place: Place, value: Value) -> None:
    def leaf(store: Register | Window, item: Array) -> None:
        if isinstance(store, Window):
            return _write_window(strand, store, place, item)
        if len(store.mask) != strand.size:
            # The variable is the block's, and the strand is its elements.
            raise strand.site.fault("storing a block may write only buffers, not a variable or a local array")
        if store.watch:
            store.watch.notice(strand, place, True)
        before = store.data.tobytes() if store.epoch < strand.watched_epoch else None
        _write_register(strand, store, place, item)
        if before is not None and before != store.data.tobytes():
            strand.oldest_change = min(strand.oldest_change, store.epoch)

    each_leaf(leaf, place.store, value)


def _read_register(register: Register, place: Place) -> Array:
    if not place.depth:
        register.is_own = False
        return register.data
    rows, offset = register.rows(place.depth), place.offset
    value: Array
    if not len(rows):
        return np.zeros(rows.shape[1:], rows.dtype)
    if len(offset) == 1:
        value = rows[min(max(int(offset[0]), 0), len(rows) - 1)].copy()
    else:
        columns = np.arange(rows.shape[-1])
        value = np.moveaxis(rows[np.clip(offset, 0, len(rows) - 1), ..., columns], 0, -1)
    return value if place.guard is None else np.where(place.guard, value, np.zeros(1, value.dtype))


def _write_register(strand: Strand, register: Register, place: Place, value: Array) -> None:
    is_for_all = strand.mask is register.mask and place.guard is None
    if not place.depth:
        register.data = value if is_for_all else np.where(strand.mask, value, register.data)
        register.is_own = False
    elif len(place.offset) == 1 and place.guard is None:
        row = register.own_rows(place.depth, value.shape[-1] if is_for_all else strand.size)[int(place.offset[0])]
        np.copyto(row, value, where=True if is_for_all else strand.mask)
    else:
        chosen = strand.chosen(place.guard)
        offset, value = spread(place.offset, strand.size)[chosen], spread(value, strand.size)[..., chosen]
        columns = np.arange(strand.size)[chosen]
        register.own_rows(place.depth, strand.size)[offset, ..., columns] = np.moveaxis(value, -1, 0)


def _cells(strand: Strand, window: Window, place: Place, chosen: Array | slice, count: int) -> Array | slice:
    offset = spread(place.offset, strand.size)[chosen]
    if window.field:
        return window.cells_of(offset, place.depth).reshape(-1)
    if len(offset) >= _WORTH_A_SLICE and offset[-1] - offset[0] == len(offset) - 1 and (np.diff(offset) == 1).all():
        first = window.origin + int(offset[0]) * count
        return slice(first, first + len(offset) * count)
    firsts: Array = offset * count + window.origin
    return firsts if count == 1 else (firsts[:, None] + np.arange(count)).reshape(-1)


def _read_window(strand: Strand, window: Window, place: Place) -> Array:
    shape, chosen, data = window.shape[place.depth :], strand.chosen(place.guard), window.memory.data
    units, count = strand.units[chosen], prod(shape)
    if not (len(units) and count):
        return np.zeros((*shape, 1), window.dtype)
    if len(place.offset) == 1 and window.memory.record is None and place.guard is None and not window.field:
        first = window.origin + int(place.offset[0]) * count
        return data[first : first + count].reshape(*shape, 1).copy()
    found = strand.load(window, _cells(strand, window, place, chosen, count), units).view(window.dtype)
    return strand.from_active(found.reshape(len(units), count).T.reshape(*shape, len(units)), place.guard)


def _write_window(strand: Strand, window: Window, place: Place, value: Array) -> None:
    chosen, count = strand.chosen(place.guard), prod(window.shape[place.depth :])
    if count and len(units := strand.units[chosen]):
        by_unit = spread(value, strand.size)[..., chosen].reshape(count, len(units)).T.reshape(-1)
        if window.field:
            by_unit = np.ascontiguousarray(by_unit, window.dtype).view(window.memory.data.dtype)
        strand.store(window, _cells(strand, window, place, chosen, count), by_unit, units)
