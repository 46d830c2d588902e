"""Buffers of records, as a tree with a window for each of a record's scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubec.compiler import records, types
from cubec.compiler.host.arrays import Buffer
from cubec.runtime.arrays.memory import Region
from cubec.runtime.interpreter.memory import Field, Memory, Window
from cubec.runtime.interpreter.places import Place
from cubec.runtime.interpreter.values import dtype_of


def windows(buffer: Buffer[Region], memory: Memory, length: int) -> Any:
    placement, cell = buffer.placement, memory.data.itemsize
    assert placement
    origin, items = buffer.region.address // cell, buffer.items

    def within(type_: types.Type, placed: records.Placement, path: str, start: int, axes: Any) -> Any:
        """`axes` has the length and the step of the buffer, and of each array so far."""
        start += placed.offset
        if isinstance(type_, types.Array):
            item = placed.parts[0]
            return within(type_.element, item, path + "[{}]", start, (*axes, (type_.length, item.size // cell)))
        if records.is_record(type_):
            members = zip(records.names_of(type_), type_.parts, placed.parts, strict=True)
            return tuple([within(item, part, f"{path}.{name}", start, axes) for name, item, part in members])
        shape, steps = zip(*axes, strict=True)
        field = Field(path, dtype_of(types.scalar_of(type_)), start // cell, steps)
        return Window(buffer.name, memory, origin, shape, tensor=items if buffer.is_tensor else None, field=field)

    return within(buffer.element, placement, "", 0, ((length, placement.size // cell),))


def as_items(buffer: Buffer[Region], memory: Memory, item: types.Type) -> Place:
    """Its bytes as an array of scalars or lines, as the units of a compiled block kernel see them."""
    (low, high), cell, scalar = buffer.region.byte_range, memory.data.itemsize, types.scalar_of(item)
    length, step = (high - low) // types.size_of(item), types.size_of(item) // cell
    axes = [(length, step), *[(types.lanes_of(item), scalar.size // cell)] * isinstance(item, types.Line)]
    shape, steps = zip(*axes, strict=True)
    window = Window(buffer.name, memory, low // cell, shape, field=Field("", dtype_of(scalar), 0, steps))
    return Place(window, 1, length=np.array([length]))
