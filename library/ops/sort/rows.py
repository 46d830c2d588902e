"""Shows an array to the sorting kernels as a matrix of bits, with the sorted axis along its rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

from cubec.compiler import types
from cubec.compiler.errors import UnsupportedError
from cubec.compiler.host.arrays import merged
from cubec.compiler.types import Scalar
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call
from cubec.library.ops.contiguous import copy, packed
from cubec.runtime.arrays.memory import Region

# The kernels count places in 32 bits, with room for what fills up a row's last tile.
_LONGEST_ROW = 1 << 31


def key_type(scalar: Scalar) -> Scalar:
    return types.U8 if scalar is types.BOOL else scalar


def _is_packed(array: Region) -> bool:
    (length, (stride,)), *others = merged([array], range(len(array.shape)))
    return not others and bool((stride == 1) | (length == 1))


def _as_matrix(array: Region) -> Region:
    return array.arranged((prod(array.shape[:-1]), array.shape[-1]), (array.shape[-1], 1))


class Rows:
    def __init__(self, call: Call, x: Region, axis: Any) -> None:
        self._call, self._is_flat = call, axis is None
        self._shape = (x.size,) if axis is None else x.shape
        self._axis = 0 if axis is None else geometry.checked_axis(axis, len(x.shape))
        self._order = [*(each for each in range(len(self._shape)) if each != self._axis), self._axis]
        self._x = geometry.as_bits(x if axis is None else x.transposed(self._order))
        self.length = self._shape[self._axis]
        call.device.require_type(x.dtype)
        if self.length > _LONGEST_ROW:
            raise UnsupportedError(f"at most {_LONGEST_ROW:,} elements can be sorted together, not {self.length:,}")

    def shape(self, length: int | None = None) -> tuple[int, ...]:
        """Of a result."""
        return (*self._shape[: self._axis], self.length if length is None else length, *self._shape[self._axis + 1 :])

    def packed(self) -> Region:
        x = self._x if _is_packed(self._x) else packed(self._call, self._x)
        return x.arranged((x.size // self.length, self.length), (self.length, 1))

    def pitched(self) -> Region:
        """Its rows may lie apart."""
        x = self._x
        if self._is_flat or x.strides[-1] != 1 or len(outer := merged([x], range(len(x.shape) - 1))) > 1:
            return self.packed()
        ((count, (pitch,)),) = outer
        return x.arranged((count, self.length), (pitch, 1))

    @contextmanager
    def writing(self, out: Region) -> Iterator[Region]:
        """A packed matrix, whose contents end up in `out`."""
        out = geometry.as_bits(out.transposed(self._order))
        written = out if _is_packed(out) else self._call.scratch(out.shape, out.dtype)
        yield _as_matrix(written)
        if written is not out:
            copy(self._call, written, out)
