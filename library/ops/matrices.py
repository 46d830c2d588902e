"""An operand of a matmul as its kernels take it: at most two batch axes, and the denser of the other two last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.compiler.types import Scalar
from cubec.library.ops.placement import described
from cubec.runtime import views
from cubec.runtime.memory import Region
from cubec.runtime.regions import is_torch
from cubec.runtime.tensor import Tensor

_MOST_LANES = 16


@dataclass(frozen=True)
class Matrices:
    """An array on the device with a geometry of its own, or a view, which has no strides."""

    source: Any
    dtype: Scalar | None
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    # From the source's first element.
    offset: int = 0

    @staticmethod
    def of(name: str, value: Any) -> Matrices:
        """A quantized view has no dtype."""
        if not isinstance(value, views.View):
            region = described(name, value)
            return Matrices(value, region.dtype, region.shape, region.strides)
        if not 2 <= len(value.shape) <= 4:
            raise LaunchError(f"`{name}` is a view of rank {len(value.shape)}, and a matmul takes views of rank 2 to 4")
        memory = views.memory_of(value)
        dtype = None if isinstance(memory, views.Quantized) else described(name, memory).dtype
        return Matrices(value, dtype, value.shape, None)

    def with_axis(self, axis: int) -> Matrices:
        """With a new axis of extent 1 there."""
        assert self.strides is not None
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def stored(self) -> tuple[Matrices, bool]:
        """As it lies in memory, and whether that is its transpose."""
        swapped = (*range(len(self.shape) - 2), len(self.shape) - 1, len(self.shape) - 2)
        shape = tuple(self.shape[axis] for axis in swapped)
        if self.strides is None:
            layout = getattr(self.source, "layout", None)
            is_transposed = isinstance(layout, views.LibraryLayout) and dict(layout._constants).get("AXES") == swapped
            is_transposed = is_transposed and views.shape_of(self.source.source) == shape
            return (replace(self, source=self.source.source, shape=shape), True) if is_transposed else (self, False)
        (rows, columns), (row_stride, column_stride) = self.shape[-2:], map(abs, self.strides[-2:])
        if rows == 1 or (columns > 1 and column_stride <= row_stride) or (columns == 1 and row_stride != 1):
            return self, False
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in swapped)), True

    @property
    def region(self) -> Region:
        region = described("operand", self.source)
        assert self.strides is not None
        address = region.address + self.offset * region.dtype.size
        return replace(region, shape=self.shape, strides=self.strides, address=address)

    @property
    def argument(self) -> Any:
        if self.strides is None:
            return self.source
        if is_torch(self.source):
            return self.source.as_strided(self.shape, self.strides, self.source.storage_offset() + self.offset)
        return Tensor(self.region) if isinstance(self.source, Tensor) else self.region

    def lanes(self, most: int) -> int:
        """The widest line, up to `most`, in which its last axis can be read."""
        if isinstance(self.source, views.Quantized):
            return gcd(most, _MOST_LANES, self.shape[-1], (self.source.scheme.block or (0,))[-1])
        if self.strides is None and not hasattr(self.source, "__dlpack__"):
            return 1
        region = self.region if self.strides is not None else described("operand", self.source)
        if region.strides[-1] != 1 or region.address % region.dtype.size:
            return 1
        strides = [stride for extent, stride in zip(region.shape[:-1], region.strides, strict=False) if extent > 1]
        return gcd(most, _MOST_LANES, region.shape[-1], region.address // region.dtype.size, *strides)


def collapsed(
    operands: Sequence[Matrices], batch: tuple[int, ...], rows_merge: Sequence[bool]
) -> Iterator[list[Matrices]]:
    """The operands with as few batch axes as their strides allow, once for each position of all but the last two.

    `rows_merge` is true for those with a row for each of the output's, which may take in a batch that the rest lack.
    """
    pairs = zip(operands, rows_merge, strict=True)
    if any(each.strides is None and (merges or len(each.shape) > 2) for each, merges in pairs):
        if len(batch) > 2:
            raise LaunchError(f"a matmul with a view takes at most two batch axes, not the batch {batch}")
        yield list(operands)
        return

    def along(each: Matrices, axis: int) -> int:
        own = axis - len(batch) + len(each.shape) - 2
        return each.strides[own] if each.strides and own >= 0 and each.shape[own] != 1 else 0

    # Each axis as its extent and every operand's stride. The rows come last.
    rows = next(each.shape[-2] for each, merges in zip(operands[::-1], rows_merge[::-1], strict=True) if merges)
    row_strides = [along(each, len(batch)) * merges for each, merges in zip(operands, rows_merge, strict=True)]
    axes: list[tuple[int, list[int]]] = [(rows, row_strides)]
    for axis in reversed(range(len(batch))):
        strides, (extent, inner) = [along(each, axis) for each in operands], axes[0]
        stands_alone = extent == 1 and not any(
            stride for stride, merges in zip(strides, rows_merge, strict=True) if not merges
        )
        if stands_alone or strides == [stride * extent for stride in inner]:
            axes[0] = extent * batch[axis], strides if stands_alone else inner
        elif batch[axis] != 1:
            axes.insert(0, (batch[axis], strides))
    (rows, row_strides), looped, kept = axes[-1], axes[:-3], axes[-3:-1]
    for position in product(*(range(extent) for extent, _ in looped)):
        group = []
        for at, each in enumerate(operands):
            if each.strides is None:
                group.append(each)
                continue
            height, stride = (rows, row_strides[at]) if rows_merge[at] else (each.shape[-2], each.strides[-2])
            shape = *(extent if strides[at] else 1 for extent, strides in kept), height, each.shape[-1]
            offset = sum(index * strides[at] for index, (_, strides) in zip(position, looped, strict=True))
            steps = *(strides[at] for _, strides in kept), stride, each.strides[-1]
            group.append(replace(each, shape=shape, strides=steps, offset=each.offset + offset))
        yield group
