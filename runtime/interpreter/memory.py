"""The memory that units share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler.host.arrays import Strided
from cubec.runtime.interpreter.races import AtomicRecord, Record
from cubec.runtime.interpreter.values import Array


@dataclass(eq=False)
class Memory:
    """A flat run of scalars: an allocation, or one shared variable of every cube in the batch, cube after cube."""

    data: Array
    # None where no access can be at fault.
    record: Record | AtomicRecord | None


class Field(NamedTuple):
    """One scalar of a buffer's records. It may take several cells."""

    # With `{}` for each index.
    path: str
    dtype: np.dtype[Any]
    # In cells: where it lies in its record, and the step along each axis of its window.
    offset: int
    steps: tuple[int, ...]


class Window(NamedTuple):
    """Memory from the cell `origin` on, as an array of this shape. The first axis of a shared variable is the cube."""

    name: str
    memory: Memory
    origin: int
    shape: tuple[int, ...]
    is_shared: bool = False
    # The argument, if it is a tensor.
    tensor: Strided | None = None
    field: Field | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.field.dtype if self.field else self.memory.data.dtype

    def cells_of(self, offsets: Array, depth: int) -> Array:
        """For a field: a row with every cell of each part. `offsets` count through the first `depth` axes together."""
        assert self.field
        steps, firsts = self.field.steps, np.int64(self.origin + self.field.offset)
        for axis in range(depth - 1, 0, -1):
            offsets, index = np.divmod(offsets, self.shape[axis])
            firsts = firsts + index * steps[axis]
        cells: Array = firsts + offsets * steps[0]
        pieces = self.dtype.itemsize // self.memory.data.itemsize
        for extent, step in (*zip(self.shape[depth:], steps[depth:], strict=True), (pieces, 1)):
            cells = cells[..., None] + np.arange(extent) * step
        return cells.reshape(len(offsets), -1)

    def describe(self, cell: int) -> str:
        """Which element of the user's a cell is, for reports."""
        if self.is_shared:
            indices = np.unravel_index(cell, self.shape)[1:]
            return f"shared `{self.name}{''.join(f'[{index}]' for index in indices)}`"
        distance, part = cell - self.origin, ""
        if field := self.field:
            distance, within = divmod(distance - field.offset, field.steps[0])
            # Each array's items lie within one item of the array around it.
            items = []
            for step in field.steps[1:]:
                item, within = divmod(within, step)
                items.append(item)
            part = f"`{field.path.format(*items).removeprefix('.')}` of " * bool(field.path)
        position = _position_in(self.tensor, distance) if self.tensor else None
        return f"{part}element {position or distance} of `{self.name}`"


def _position_in(tensor: Strided, distance: int) -> tuple[int, ...] | None:
    position = [0] * len(tensor.shape)
    for axis in sorted(range(len(position)), key=lambda axis: -tensor.strides[axis]):
        position[axis] = min(distance // max(tensor.strides[axis], 1), tensor.shape[axis] - 1)
        distance -= position[axis] * tensor.strides[axis]
    return None if distance or len(position) < 2 else tuple(position)
