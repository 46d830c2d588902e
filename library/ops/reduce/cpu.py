"""How a CPU cuts a sum of floats: into as few parts as keep its cores busy, since each launch costs much."""

from __future__ import annotations

from math import prod
from typing import Any

from cubec.compiler.host.tracing import div_ceil, maximum, minimum, select
from cubec.compiler.types import Scalar
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call
from cubec.library.ops.operands import kernels
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region

# Less is not worth a core of its own.
_FEWEST_IN_A_PART = 1 << 17
# A core reads about this many values in the time of the launch that adds the parts up.
_READ_IN_A_LAUNCH = 1 << 20
_LANES = 8
# Up to this length, vectors do better to go across rows than along one.
_SHORT_ROW = 48


def fills_vectors(x: Region) -> bool:
    """Sums across rows take a lane for each row, so a few, as of points in a plane, would leave most lanes idle."""
    return not geometry.is_across_rows(x) or bool(x.shape[-2] >= _LANES)


def sum_rows(call: Call, x: Region, out: Region, accumulator: Scalar, count: int | None) -> None:
    """Both have three axes. The last of `out` has an extent of 1."""
    is_along = not geometry.is_across_rows(x) and x.shape[2] > _SHORT_ROW
    axis = 2 if is_along else 0
    x, out = (x, out) if is_along else (geometry.as_columns(x), geometry.as_columns(out))
    while True:
        kernel, length, *others = _along(call, x) if is_along else _across(call, x)
        parts = div_ceil(x.shape[axis], length)
        is_last, shape = bool(parts == 1), (*x.shape[:axis], parts, *x.shape[axis + 1 :])
        sums = out if is_last else call.scratch(shape, accumulator)
        divisor = Size(count if is_last and count is not None else 1)
        call.launch(kernel, 1, x, sums, Size(length), divisor, *others, A=accumulator)
        if is_last:
            return
        x = sums


def _part(call: Call, extent: int, jobs: int, width: int) -> int:
    """How much of that axis a part takes, where each of `jobs` is `width` wide."""
    cores = call.device.processors
    # What the busiest core would be spared.
    spared = (div_ceil(jobs, cores) * cores - jobs) * extent * width // cores
    parts = select(spared < _READ_IN_A_LAUNCH, 1, div_ceil(4 * cores, jobs))
    return maximum(div_ceil(extent, parts), _FEWEST_IN_A_PART // width)


def _along(call: Call, x: Region) -> tuple[Any, ...]:
    module = kernels("reduce/cpu")
    steps = minimum(div_ceil(_part(call, x.shape[2], prod(x.shape[:2]), 1), module.ALONG), module.RUN**2)
    return module.along, steps * module.ALONG, Size(geometry.rows_in_a_block(x))


def _across(call: Call, x: Region) -> tuple[Any, ...]:
    module = kernels("reduce/cpu")
    if not (x.is_dense and x.shape[2] >= module.ACROSS // 2):
        return module.each, module.RUN
    jobs = x.shape[1] * div_ceil(x.shape[2], module.ACROSS)
    return module.across, minimum(_part(call, x.shape[0], jobs, module.ACROSS), module.RUN**2)
