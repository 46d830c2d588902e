"""Checks a launch's requirements, works out its counts, and fits the cubes to the device's grid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from cubec.compiler import abi, types
from cubec.compiler.host import division, tracing
from cubec.compiler.host.evaluate import evaluate
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.targets import Target

# Far more than any device can run, and far less than a count that has wrapped around below zero.
_MOST_UNITS = 2**56
# Cubes tile a shape unless they would launch more units than this for every four that it has.
_MOST_FOR_FOUR = 5
# There idle units cost nothing, but a short row leaves most of a vector's lanes idle.
_SHORTEST_ROW_ON_A_CPU = 12


class Geometry(NamedTuple):
    # The cubes that the kernel sees.
    cubes: tuple[int, int, int]
    units: int
    shape: tuple[int, ...]
    # The cubes that the device is asked for.
    grid: tuple[int, int, int]
    is_wide: bool
    is_folded: bool
    divisors: tuple[int, ...] = ()

    @property
    def inputs(self) -> list[int]:
        return [*self.cubes, self.units, *self.shape, *self.divisors]


def _unmet(kernel: str, requirement: abi.Requirement, inputs: Sequence[Any]) -> tracing.Message:
    reason = f" ({requirement.reason})" if requirement.reason else ""
    message: list[Any] = [f"`{kernel}` requires `{requirement.text}`{reason}"]
    values = iter(evaluate(requirement.values, inputs))
    for at, (text, type_) in enumerate(requirement.terms):
        message.append(f"{', ' if at else ', but '}{text} = ")
        is_tuple = isinstance(type_, types.Tuple)
        message += tracing.listed([next(values) for _ in type_.parts]) if is_tuple else [next(values)]
    return message


def work_out(kernel: str, plan: abi.Plan, inputs: Sequence[Any], stated: tuple[int, ...], target: Target) -> Geometry:
    """`stated` are the caller's counts, in place of `#[launch]`."""
    results = evaluate(plan.program, inputs)
    for requirement, holds in zip(plan.requirements, results, strict=False):
        tracing.require(holds, partial(_unmet, kernel, requirement, inputs))
    counts = stated or tuple(results[len(plan.requirements) :])
    per_cube, total, most = plan.units_per_cube, prod(counts), target.max_cubes
    if plan.block:
        total = prod(map(tracing.div_ceil, counts, plan.block))
        x, y, z = tracing.minimum(total, plan.resident_cubes) if plan.resident_cubes else total, 1, 1
    else:
        x, y, z, *_ = (*counts, 1, 1) if plan.mode == "cubes" else (tracing.div_ceil(total, per_cube), 1, 1)
    cubes, shown = x * y * z, [piece for count in counts for piece in (", ", count)][1:]
    start = f"`{kernel}` cannot be launched: `{plan.mode} = "
    tracing.require(
        tracing.all_of(
            *(count >= 0 for count in counts),
            *(count <= _MOST_UNITS for count in (*counts, total) if plan.block),
            cubes <= min(_MOST_UNITS // per_cube, prod(most)),
        ),
        lambda: [start, *([plan.count_text] if plan.count_text else shown), "` gives ", *shown, _TOO_MANY],
    )
    is_idle = tracing.decided(total == 0)
    grid: tuple[int, ...] = x, y, z
    is_wasteful, divisors = False, tuple[int, ...]()
    if plan.is_tiled:
        extents = counts[-1], counts[-2], prod(counts[:-2])
        grid = tuple(map(tracing.div_ceil, extents, plan.cube_shape))
        launched = prod(grid) * prod(plan.cube_shape)
        is_sparse = counts[-1] < _SHORTEST_ROW_ON_A_CPU if target.is_cpu else 4 * launched > _MOST_FOR_FOUR * total
        is_wasteful = (prod(grid) > target.processors) & is_sparse
        divisors = tuple(part for count in counts[1:] for part in division.narrow(count))
    is_past = (count > limit for count, limit in zip(grid, most, strict=True))
    is_folded = tracing.decided(tracing.negated(is_idle) & tracing.any_of(is_wasteful, *is_past))
    tracing.require(
        plan.cluster == 1 or is_idle | ((x % plan.cluster == 0) & tracing.negated(is_folded)),
        lambda: [f"`{kernel}` runs in clusters of {plan.cluster}, which ", *tracing.listed((x, y, z)), _NO_CLUSTERS],
    )
    across, down, deep = map(partial(tracing.select, is_folded), _folded(tracing.maximum(cubes, 1), most), grid)
    units = cubes * per_cube if plan.mode == "cubes" else total
    is_wide = cubes > NARROW_EXTENT // per_cube
    if plan.block:
        is_wide = tracing.any_of(is_wide, *(count > NARROW_EXTENT for count in (*counts, total)))
    return Geometry((x, y, z), units, counts, (across, down, deep), is_wide, is_folded, divisors)


_TOO_MANY, _NO_CLUSTERS = ", which is negative or too large", " cubes cannot be cut into"


def _folded(cubes: int, most: tuple[int, int, int]) -> tuple[int, int, int]:
    """A grid within the limits that has few more cubes than this."""
    z = tracing.div_ceil(cubes, most[0] * most[1])
    y = tracing.div_ceil(cubes, most[0] * z)
    return tracing.div_ceil(cubes, y * z), y, z
