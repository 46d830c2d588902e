"""Which tensors TMA can describe, and how a descriptor is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cubec.compiler import abi
from cubec.compiler.check.native import is_interleaved
from cubec.compiler.host.arrays import Buffer, Strided
from cubec.compiler.host.tracing import Message, all_of, negated, require, select
from cubec.compiler.specialisation import Alignment

# Addresses, strides and the rows of a box are multiples of this many bytes.
GRAIN = 16
# As CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion number them. TMA only moves bits.
# Promotion to 256 bytes is no faster, and costs a fifth of a matmul whose rows straddle the cache's lines.
_UNSIGNED_KINDS, _SWIZZLES, _PROMOTE_128_BYTES = {1: 0, 2: 1, 4: 2, 8: 4}, {0: 0, 16: 0, 32: 1, 64: 2, 128: 3}, 2


class Encoding(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`. Its axes count from the innermost, which has no stride."""

    kind: int
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    interleave: int
    swizzle: int
    promotion: int


def byte_strides(array: Strided) -> list[int]:
    """Of every axis but the innermost. One that is never stepped along gets a stride that TMA accepts."""
    axes = zip(array.shape[:-1], array.strides[:-1], strict=True)
    return [select(extent > 1, stride * array.dtype.size, GRAIN) for extent, stride in axes]


def conditions(array: Strided, box: tuple[int, ...], stores: bool) -> Iterator[tuple[bool, str]]:
    """Each with what to say if it fails."""
    size, multiple = array.dtype.size, f"a multiple of {GRAIN} bytes"
    fits = all_of(negated(array.is_empty), *(extent < 2**31 for extent in array.shape))
    yield fits, "it is empty, or has an extent past 2^31"
    is_aligned = array.address % GRAIN == 0
    yield is_aligned & array.is_dense, f"its address is not {multiple}, or its innermost stride is not 1"
    strides = ((stride % GRAIN == 0) & (stride > 0) & (stride < 2**40) for stride in byte_strides(array))
    yield all_of(*strides), f"a stride is not a positive multiple of {GRAIN} bytes"
    yield box[-1] * size % GRAIN == 0, f"the rows of its box are not {multiple}"
    # A store writes whole pieces of 16 bytes, also at the end of a row.
    yield not stores or array.shape[-1] * size % GRAIN == 0, f"it is written, and its rows are not {multiple}"


def why_undescribed(array: Strided, box: tuple[int, ...], stores: bool) -> str | None:
    return next((reason for holds, reason in conditions(array, box, stores) if not holds), None)


def alignment(array: Strided) -> int:
    """As `specialisation.Alignment` numbers it."""
    if not array.shape:
        return Alignment.UNKNOWN.value
    *rows, ends = (holds for holds, _ in conditions(array, (GRAIN,), stores=True))
    of_rows = select(all_of(*rows), select(ends, Alignment.ENDS.value, Alignment.ROWS.value), Alignment.START.value)
    return select(array.address % GRAIN == 0, of_rows, Alignment.UNKNOWN.value)


def _described(buffer: Buffer[Strided], descriptor: abi.Descriptor) -> Strided:
    return buffer.region.swapped() if descriptor.transposed else buffer.region


def demands(buffer: Buffer[Strided], descriptor: abi.Descriptor) -> Iterator[tuple[bool, Message]]:
    for holds, reason in conditions(_described(buffer, descriptor), descriptor.box, buffer.type.mutable):
        yield holds, [f"TMA cannot move `{buffer.name}`: {reason}"]


def encoding(buffer: Buffer[Strided], descriptor: abi.Descriptor) -> Encoding:
    for holds, message in demands(buffer, descriptor):
        require(holds, partial(list, message))
    array = _described(buffer, descriptor)
    size, extents, box = array.dtype.size, array.shape[::-1], descriptor.box[::-1]
    if interleave := int(is_interleaved(descriptor.box, descriptor.swizzle, size)):
        # The mode of 16 bytes, in which the innermost axis counts those.
        extents, box = ((each[0] * size // GRAIN, *each[1:]) for each in (extents, box))
    axes, swizzle = (extents, tuple(byte_strides(array)[::-1]), box), _SWIZZLES[descriptor.swizzle]
    return Encoding(_UNSIGNED_KINDS[size], array.address, *axes, interleave, swizzle, _PROMOTE_128_BYTES)
