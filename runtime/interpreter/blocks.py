"""Operations on blocks. Sums are computed in a wider type and rounded once, so no order of theirs is favoured."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from cubec.compiler import typed, types
from cubec.runtime.interpreter import atomics, floats, indexing, places
from cubec.runtime.interpreter.arithmetic import per_lane
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, dtype_of, spread


class Elements(Strand):
    """A lane for each element that these values broadcast to. All act as the block's one unit, so they cannot race."""

    def __init__(self, whole: Strand, operands: Sequence[Array]) -> None:
        self.shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        super().__init__(whole.batch, 0, prod(self.shape))
        self.units = self.slots = self.lanes = np.zeros(self.size, np.int64)
        self.current, self.calls = whole.current, whole.calls

    def flat(self, value: Array) -> Array:
        return value.reshape(1) if value.size == 1 else np.broadcast_to(value, self.shape).reshape(-1)

    def block(self, flat: Array) -> Array:
        return spread(flat, self.size).reshape(self.shape)


def iota(expression: typed.Iota) -> Array:
    block = expression.type
    assert isinstance(block, types.Block)
    return np.arange(block.value_count, dtype=dtype_of(types.scalar_of(block))).reshape(*block.shape, 1)


def _wide(x: Array, type_: types.Type) -> Array:
    """Integers wrap, so the bits that a sum keeps are the same in 64."""
    scalar = types.scalar_of(type_)
    return x.astype(np.int64 if scalar.is_integer else np.longdouble if scalar.bits == 64 else np.float64)


def _rounded(wide: Array, type_: types.Type) -> Array:
    scalar = types.scalar_of(type_)
    return floats.narrow(wide, scalar) if scalar.is_float else wide.astype(dtype_of(scalar))


def product(expression: typed.Product, left: Array, right: Array) -> Array:
    left, right = (_wide(each[..., 0], expression.type) for each in (left, right))
    return _rounded(left @ right, expression.type)[..., None]


def reduce(expression: typed.Reduce, block: Array) -> Array:
    axis, scalar = expression.axis, types.scalar_of(expression.type)
    rows = block.reshape(-1, 1) if axis is None else np.moveaxis(block, axis, 0)
    if expression.operation == "add":
        # NumPy would start from +0, which loses the sign of a sum of negative zeros.
        rows = _rounded(_wide(rows, scalar).sum(0, keepdims=True, initial=-0.0 if scalar.is_float else 0), scalar)
    while len(rows) > 1:
        # An odd row is taken twice, which changes no extreme.
        half = (len(rows) + 1) // 2
        rows = per_lane(expression.operation, scalar, rows[:half], rows[-half:])
    return rows[0] if axis is None else np.moveaxis(rows, 0, axis)


def scan(expression: typed.Scan, block: Array) -> Array:
    return _rounded(_wide(block, expression.type).cumsum(expression.axis), expression.type)


def gather(strand: Strand, expression: typed.Gather, base: places.Place, indices: list[Array], fill: Array) -> Array:
    container, elements = expression.base.type, Elements(strand, indices)
    place = indexing.scalar_at(container, base, [elements.flat(index) for index in indices])
    if isinstance(container.parts[0], types.Atomic):
        found = atomics.access(elements, "load", types.scalar_of(expression.type), place, [])
    else:
        found = places.read(elements, place)
    assert place.guard is not None
    return elements.block(np.where(place.guard, found, fill))


def scatter(strand: Strand, expression: typed.Scatter, base: places.Place, indices: list[Array], value: Array) -> None:
    container, elements = expression.base.type, Elements(strand, [*indices, value])
    place = indexing.scalar_at(container, base, [elements.flat(index) for index in indices])
    if isinstance(container.parts[0], types.Atomic):
        name = "fetch_add" if expression.adds else "store"
        atomics.access(elements, name, types.scalar_of(expression.value.type), place, [elements.flat(value)])
    else:
        places.write(elements, place, elements.flat(value))
