"""Shapes and strides as the memory-bound kernels take them, and the sizes of their cubes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import Any

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.compiler.host.arrays import Axis, merged
from cubec.compiler.host.symbols import is_symbol
from cubec.runtime import parameters
from cubec.runtime.arguments.values import LibraryStruct, Record, Size
from cubec.runtime.arguments.view_layouts import divisor
from cubec.runtime.arguments.views import coordinates
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

# Rows up to this length share few variants, since a length that grows step by step would compile them all.
SHORT_ROW = 4096
FULL_LINE_BYTES = 16
# On less, a launch takes longer than any kernel.
_FEWEST_FOR_VECTORS = 1 << 14


def in_memory_order(operand: Region, axes: Iterable[int]) -> list[int]:
    """The densest comes last. An axis that repeats its elements comes first."""
    axes, steps = list(axes), [abs(stride) for stride in operand.strides]
    if tracing.all_of(*((steps[outer] >= steps[inner]) & (steps[inner] > 0) for outer, inner in pairwise(axes))):
        return axes
    return list(tracing.pinned(tracing.call(_by_step, steps, *axes)))


def _by_step(steps: Sequence[int], *axes: int) -> tuple[int, ...]:
    return tuple(sorted(axes, key=lambda axis: -steps[axis] or -inf))


def along(operands: Sequence[Region], axes: Sequence[Axis]) -> list[Region]:
    shape = [extent for extent, _ in axes]
    return [each.arranged(shape, (strides[at] for _, strides in axes)) for at, each in enumerate(operands)]


def as_rows(x: Region, out: Region, axis: int) -> list[Region]:
    """With that axis last, after as few others as may be."""
    others = merged([x, out], in_memory_order(x, (each for each in range(len(x.shape)) if each != axis)))
    return along([x, out], [*others, (x.shape[axis], (x.strides[axis], out.strides[axis]))])


def is_across_rows(rows: Region) -> bool:
    """Whether neighbours in memory lie in different rows."""
    (count, length), (pitch, stride) = rows.shape[-2:], map(abs, rows.strides[-2:])
    return bool((count > 1) & (pitch > 0) & (length > 1) & ((pitch < stride) | (stride == 0)))


def as_columns(rows: Region) -> Region:
    return rows.transposed([-1, *range(len(rows.shape) - 1)])


def lanes_for(device: Device, *operands: Region) -> int:
    """The widest line in which all can be read along their last axes. The first decides how wide is worth having."""
    return lanes_up_to(device.target.line_bytes // operands[0].dtype.size, *operands)


def lanes_up_to(most: int, *operands: Region) -> int:
    lanes = min(16, most)
    for each in operands:
        outer = zip(each.shape[:-1], each.strides, strict=False)
        steps = (tracing.select(extent > 1, stride, 0) for extent, stride in outer)
        lanes = tracing.gcd(lanes, each.shape[-1], each.alignment, *steps, tracing.select(each.strides[-1] == 1, 0, 1))
    return lanes


def as_bits(array: Region) -> Region:
    """For kernels that only move elements. One variant serves all types of a size, and every NaN keeps its bits."""
    return replace(array, dtype=types.UNSIGNED[8 * array.dtype.size])


def index_type(device: Device) -> types.Scalar:
    return types.I64 if "i64" in device.target.features else types.I32


def checked_axis(axis: Any, rank: int) -> int:
    if not parameters.is_whole(axis):
        raise parameters.refusal("axis", "a whole number", axis)
    if not -rank <= axis < rank:
        raise LaunchError(f"`x` has rank {rank}, so it has no axis {parameters.shown(int(axis))} for `axis` to name")
    return int(axis) % rank


def library_struct(module: str, name: str, **fields: Any) -> Record:
    return Record(LibraryStruct(module, name), None, tuple(fields), tuple(fields.values()))


def numbering(shape: Sequence[int]) -> Record:
    # Nothing is divided by the first extent.
    divisors = Size(shape[0]), *map(divisor, shape[1:])
    return library_struct("numbering", "Numbering", shape=coordinates(shape), divisors=divisors)


def teams(size: int, apart: int = 1) -> Record:
    return library_struct("reduce", "Teams", size=size, apart=apart)


def power_of_two(at_least: int) -> int:
    if is_symbol(at_least):
        return tracing.within(tracing.call(power_of_two, at_least), 1, inf)
    return 1 << (at_least - 1).bit_length() if at_least > 1 else 1


def cube_units(device: Device, most: int = 256) -> int:
    """A CPU wants few units and long runs: one unit, or one vector's worth where it runs planes as vectors."""
    if device.is_cpu:
        return min(device.target.max_plane_dim, 16)
    return min(most, 1 << device.target.max_cube_dim.bit_length() - 1)


def units_to_fill(device: Device) -> int:
    return device.processors * (4 * cube_units(device) if device.is_cpu else 2048)


def for_vectors(device: Device, *operands: Region) -> list[Region] | None:
    """With three axes each, if the kernels for a CPU's vector registers are to serve."""
    rank = len(operands[0].shape)
    if not (device.target.is_cpu and rank <= 3 and operands[0].size >= _FEWEST_FOR_VECTORS):
        return None
    return [each.arranged((*[1] * (3 - rank), *each.shape), (*[0] * (3 - rank), *each.strides)) for each in operands]


def rows_in_a_block(rows: Region) -> int:
    """Enough that a block's own cost on a CPU does not show."""
    return tracing.div_ceil(2 * _FEWEST_FOR_VECTORS, rows.shape[-1])
