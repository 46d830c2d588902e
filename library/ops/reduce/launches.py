"""How a reduction is cut into teams and parts, and the launches that follow."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.errors import UnsupportedError
from cubec.compiler.host.tracing import div_ceil, maximum, minimum, pinned, select
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call
from cubec.library.ops.operands import kernels
from cubec.library.ops.reduce import cpu
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

# No unit adds more values than this in a row, which bounds the rounding error.
LONGEST_RUN = 256
# A shorter run does not pay for its team's work, nor for a further launch.
SHORTEST_RUN = 16


@dataclass(frozen=True)
class Reduction:
    # A `Combine` of std::reduce.
    how: str
    accumulator: types.Scalar
    is_indexed: bool = False
    # What a mean divides by.
    count: int | None = None


class Cut(NamedTuple):
    """`length` is that of a part, along `axis`: the first, or the last, where it counts lines."""

    axis: int
    lanes: int
    units: int
    team: int
    apart: int
    batch: int
    length: int
    parts: int

    def jobs(self, x: Region) -> list[int]:
        shape = [*x.shape[:-1], x.shape[-1] // self.lanes]
        shape[self.axis] = self.parts
        return shape

    def results(self, x: Region) -> tuple[int, ...]:
        return tuple(self.parts if axis == self.axis else extent for axis, extent in enumerate(x.shape))


def accumulator(scalar: types.Scalar) -> types.Scalar:
    if scalar.bits >= 32:
        return scalar
    return types.F32 if scalar.is_float else types.I32


def sum_type(device: Device, scalar: types.Scalar, length: int) -> types.Scalar:
    if scalar.is_float:
        return scalar
    is_unsigned = scalar.is_integer and not scalar.is_signed
    if "i64" in device.target.features:
        return types.U64 if is_unsigned else types.I64
    narrow = types.U32 if is_unsigned else types.I32
    lowest, highest = (0, 1) if scalar is types.BOOL else (scalar.lowest, scalar.highest)
    if (length * highest > narrow.highest) | (length * lowest < narrow.lowest):
        raise UnsupportedError(
            f"{device.name} has no 64-bit integers, and a sum of {length:,} of {scalar} could overflow {narrow}"
        )
    return narrow


def _cut(device: Device, x: Region, axis: int) -> Cut:
    lanes, units, filling = geometry.lanes_for(device, x), geometry.cube_units(device), geometry.units_to_fill(device)
    if axis:
        team = geometry.power_of_two(div_ceil(x.shape[-1] // lanes, _batch(lanes, x)))
        # Short rows round it down to one of four sizes.
        coarse = select(team < 16, select(team < 4, 1, 4), select(team < 64, 16, 64))
        team = minimum(select(x.shape[-1] <= geometry.SHORT_ROW, coarse, team), units)
        # A single row has the cube to itself.
        team = select(prod(x.shape[:-1]) == 1, units, team)
    else:
        width = minimum(geometry.power_of_two(x.shape[-1] // lanes), min(32, units))
        team = minimum(geometry.power_of_two(div_ceil(x.shape[0], SHORTEST_RUN)), units // width)
    lanes, team = pinned((lanes, team))
    shape, batch = [*x.shape[:-1], x.shape[-1] // lanes], _batch(lanes, x)
    extent = shape.pop(axis)
    jobs = prod(shape)
    if extent <= team * select(jobs * team >= filling, LONGEST_RUN, 4 * SHORTEST_RUN):
        length, parts = team * LONGEST_RUN, 1
    else:
        # Many more cubes than fit at once, so that the last ones to finish do not leave the device idle for long.
        run = minimum(maximum(div_ceil(jobs * extent, 16 * filling), SHORTEST_RUN), LONGEST_RUN)
        length = team * batch * div_ceil(run, batch)
        parts = div_ceil(extent, length)
    return Cut(axis, lanes, units, team, 1 if axis else units // team, batch, length, parts)


def _batch(lanes: int, x: Region) -> int:
    return select(lanes * x.dtype.size >= geometry.FULL_LINE_BYTES, 4, 8)


def reduce_rows(call: Call, reduction: Reduction, x: Region, out: Region) -> None:
    """Along the last axis of `x`, which `out` lacks."""
    x, out = geometry.as_rows(x, out.arranged(x.shape, (*out.strides, 1)), len(out.shape))
    out = out.arranged((*out.shape[:-1], 1), out.strides)
    is_float_sum = reduction.how == "Sum" and all(each.dtype.is_float and each.dtype.bits > 8 for each in (x, out))
    if is_float_sum and (operands := geometry.for_vectors(call.device, x, out)) and cpu.fills_vectors(x):
        return cpu.sum_rows(call, operands[0], operands[1], reduction.accumulator, reduction.count)
    axis, origins = len(x.shape) - 1, None
    if geometry.is_across_rows(x):
        axis, x, out = 0, geometry.as_columns(x), geometry.as_columns(out)
    while (cut := _cut(call.device, x, axis)).parts > 1:
        values = call.scratch(cut.results(x), reduction.accumulator)
        places = call.scratch(values.shape, out.dtype) if reduction.is_indexed else None
        reduce_parts(call, replace(reduction, count=None), cut, x, places or values, places and values, origins)
        x, origins = values, places
    reduce_parts(call, reduction, cut, x, out, None, origins)


def reduce_parts(
    call: Call,
    reduction: Reduction,
    cut: Cut,
    x: Region,
    out: Region,
    extremes: Region | None = None,
    origins: Region | None = None,
) -> None:
    call.launch(
        kernels("reduce").reduce,
        cut.lanes,
        *(x, out, extremes, origins),
        geometry.library_struct("reduce", reduction.how),
        geometry.numbering(cut.jobs(x)),
        *(Size(cut.length), Size(0 if reduction.count is None else reduction.count)),
        A=reduction.accumulator,
        axis=cut.axis,
        units=cut.units,
        teams=geometry.teams(cut.team, cut.apart),
        batch=cut.batch,
        is_indexed=reduction.is_indexed,
        is_mean=reduction.count is not None,
    )
