"""Whether an operand with no memory keeps its delivery. The launch cannot tell which array a kernel puts behind it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from cubec.compiler.check import tiles
from cubec.compiler.host import tma
from cubec.compiler.host.tracing import minimum
from cubec.runtime.arguments.values import LibraryStruct, Record
from cubec.runtime.arrays.memory import Region

BOUND = LibraryStruct("tile::bound", "Bound")
_REGISTERS, _TMA = (tiles.Variant.among(tiles.DELIVERIES, each) for each in ("registers", "tma"))


def _arrays_and_stores(values: Iterable[Any]) -> Iterator[Region | Record]:
    for value in values:
        if isinstance(value, Region) or (isinstance(value, Record) and value._definition == BOUND):
            yield value
        elif isinstance(value, Record | tuple):
            yield from _arrays_and_stores(value._items if isinstance(value, Record) else value)


def spec_among(store: Record, arguments: Iterable[Any]) -> tiles.Spec:
    """With its delivery if that suits every array of its type and rank that is no operand's, and else with none."""
    constants = dict(store._constants)
    spec: tiles.Spec = constants["spec"]
    if not isinstance(store.view, tuple) or spec.delivery == _REGISTERS:
        return spec
    kind = constants["element"], len(spec.dimensions)
    for each in _arrays_and_stores(arguments):
        if isinstance(each, Region) and (each.dtype, len(each.shape)) == kind:
            is_unfit = spec.delivery == _TMA and tma.why_undescribed(each, (tma.GRAIN,), stores=True)
            if is_unfit or minimum(0, *each.strides) < 0:
                return spec._replace(delivery=_REGISTERS, is_storable=False)
    return spec


def deliveries(arguments: Iterable[Any]) -> tuple[object, ...]:
    """What `spec_among` gives these arguments' operands, for a key."""
    stores = (each for each in _arrays_and_stores(arguments) if isinstance(each, Record))
    return tuple(spec_among(each, arguments).delivery for each in stores if isinstance(each.view, tuple))
