"""An array argument as the launch program sees it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

from cubec.compiler import records, types
from cubec.compiler.host.tracing import all_equal, all_of, any_of, decided, maximum, minimum, select


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= (extent or 1) if type(extent) is int else maximum(extent, 1)
    return tuple(reversed(strides))


@dataclass(eq=False, slots=True)
class Strided:
    """Strides count elements. `address` counts bytes, within `space`."""

    dtype: types.Scalar
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int = 0
    read_only: bool = field(default=False, kw_only=True)

    @property
    def space(self) -> Any:
        """Arrays in different spaces share no memory. All absolute addresses are in the space None."""
        return None

    @property
    def encoding(self) -> object:
        """How its elements are stored."""
        return self.dtype

    @property
    def footprint(self) -> Strided:
        """The memory that the caller gave, where a copy stands in for it."""
        return self

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_empty(self) -> bool:
        empty: bool = decided(any_of(*[extent == 0 for extent in self.shape]))
        return empty

    @property
    def reach(self) -> tuple[int, int]:
        """The elements that it spans, counted from its first: the lowest, and one past the highest."""
        if decided(self.is_contiguous) is True:
            return 0, self.size
        is_empty, steps = self.is_empty, list(zip(self.shape, self.strides, strict=True))
        low = sum((extent - 1) * minimum(stride, 0) for extent, stride in steps)
        high = sum((extent - 1) * maximum(stride, 0) for extent, stride in steps)
        return select(is_empty, 0, low), select(is_empty, 0, high + 1)

    @property
    def byte_range(self) -> tuple[int, int]:
        low, high = self.reach
        return self.address + low * self.dtype.size, self.address + high * self.dtype.size

    @property
    def is_contiguous(self) -> bool:
        steps = contiguous_strides(self.shape)
        # The same symbols or the same small numbers, as is usual.
        if all(map(operator.is_, self.strides, steps)):
            return True
        axes = zip(self.shape, self.strides, steps, strict=True)
        return self.is_empty | all_of(*[(stride == step) | (extent == 1) for extent, stride, step in axes])

    @property
    def is_dense(self) -> bool:
        """Whether its innermost stride can be taken for 1."""
        return not self.shape or self.is_empty | (self.strides[-1] == 1) | (self.shape[-1] == 1)

    def as_row(self) -> Strided:
        """A contiguous array as one axis."""
        return Strided(self.dtype, (self.size,), (1,), self.address)

    def swapped(self) -> Strided:
        """With its last two axes exchanged."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return Strided(self.dtype, shape, strides, self.address)


# An extent, and each operand's stride along it.
Axis = tuple[int, tuple[int, ...]]


def merged(operands: Sequence[Strided], axes: Iterable[int]) -> list[Axis]:
    """These axes, in this order, as few as the strides allow and at least one. The first operand has the extents."""
    given = [(operands[0].shape[axis], tuple(each.strides[axis] for each in operands)) for axis in axes]
    if not given or any_of(*(extent == 0 for extent, _ in given)):
        return [(0 if given else 1, (1,) * len(operands))]
    result = given[:1]
    for extent, strides in given[1:]:
        outer, steps = result[-1]
        # Contiguous arrays pass the first test with no guard, whichever of their extents are 1.
        if all_equal(steps, (stride * extent for stride in strides)) | (outer == 1):
            result[-1] = outer * extent, strides
        elif extent > 1:
            result.append((extent, strides))
    return result


Array = TypeVar("Array", bound=Strided, covariant=True)


class Buffer(NamedTuple, Generic[Array]):
    """An array argument, with the parameter that it is for."""

    name: str
    region: Array
    type: types.Reference
    # The layouts that the kernel sees it through, each with its scalars.
    layouts: tuple[tuple[types.Type, tuple[Any, ...]], ...] = ()
    # For a tile operand, the coordinate of each dimension.
    labels: tuple[str, ...] | None = None
    # Where it holds records: their layout, and how many of the array's last axes lie within one.
    placement: records.Placement | None = None
    record_rank: int = 0

    @property
    def items(self) -> Strided:
        """The array as the kernel indexes it, where a record is one element."""
        region = self.region
        if not (self.placement and self.record_rank):
            return region
        step = self.placement.size // region.dtype.size
        strides = tuple(stride // step for stride in region.strides[: -self.record_rank])
        return Strided(records.opaque(self.placement.size), region.shape[: len(strides)], strides, region.address)

    @property
    def pieces(self) -> tuple[int, int]:
        """The bytes in its narrowest scalar access, and in its widest."""
        size = self.region.dtype.size
        return records.pieces(self.element, self.placement) if self.placement else (size, size)

    @property
    def element(self) -> types.Type:
        return self.type.target.parts[0]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type.target, types.Tensor)


Leaf = Buffer[Strided] | tuple[types.Scalar, Any]
# In the order of `specialisation.leaves`.
Leaves = Sequence[Leaf]
