"""Which positions of a space a write would send to one element, and whether different workers hold them.

Along each axis, neighbours may share an element in aligned runs: of 1 for a label, of 64 for `k // 64`, and of the
whole extent for an axis that the operand lacks. That is safe where each run has one worker. Other repeats are refused.
"""

from __future__ import annotations

from collections import Counter
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from cubec.compiler.check import tiles
from cubec.runtime.arguments.tile.derivation import Derivation
from cubec.runtime.arguments.tile.plan import Plan
from cubec.runtime.arguments.tile.space import Axis, Space


class _Coordinate(NamedTuple):
    coefficients: dict[str, int]
    offset: int
    divisor: int


def writes_of(derivation: Derivation) -> tuple[tiles.Writes, tuple[str, ...]]:
    """What a kernel checks its writes against, and the axes along which elements repeat other than in runs."""
    plan, space = derivation.plan, derivation.space
    coordinates = _coordinates(derivation)
    runs: dict[str, int] = {}
    for coordinate in coordinates:
        for name in coordinate.coefficients:
            runs[name] = gcd(runs.get(name, 0), _run_in(coordinate, name))
    counts = {name: -(-space.named[name].largest // run) for name, run in runs.items()}
    ambiguous = {space.wholes[name] for name in _ambiguous(coordinates, runs, counts)}
    whole_runs = {axis.name: None if axis.name in ambiguous else _whole_run(axis, runs) for axis in space.axes}
    shared_from, looped_from, single_from = ([tiles.NEVER] * len(space.named) for _ in range(3))
    for at, (name, run) in enumerate(whole_runs.items()):
        if run is None:
            shared_from[at] = 0
        elif run > 1:
            shared_from[at], looped_from[at], single = _depths(plan, name, run)
            single_from[at] = single if name in derivation.stepped else tiles.NEVER
    repeated = [name for name, run in whole_runs.items() if run != 1 and name in derivation.stepped]
    scattered = tuple(name for name, run in whole_runs.items() if run is None)
    return tiles.Writes(plan.mask(repeated), tuple(shared_from), tuple(looped_from), tuple(single_from)), scattered


def _coordinates(derivation: Derivation) -> list[_Coordinate]:
    """Over axes that are independent of each other. An axis of extent 1 is left out of a sum."""
    space, coordinates = derivation.space, []
    for projection in derivation.projections:
        coefficients: Counter[str] = Counter()
        for name, coefficient in projection.terms:
            for part, step in _steps(space, name, derivation.named).items():
                coefficients[part] += coefficient * step
        moving = [name for name in coefficients if space.named[name].largest > 1 or len(coefficients) == 1]
        kept = {name: coefficients[name] for name in moving if coefficients[name]}
        # A place within a stored block counts as the whole label, since another dimension has the block.
        coordinates.append(_Coordinate(kept, projection.offset, projection.divisor))
    return coordinates


def _steps(space: Space, name: str, named: list[str]) -> dict[str, int]:
    """A merged axis in terms of its parts, if the operand names one of those too."""
    parts = space.named[name].parts
    if not any(part.name in named for part in parts):
        return {name: 1}
    return {part.name: prod(each.largest for each in parts[at + 1 :]) for at, part in enumerate(parts)}


def _run_in(coordinate: _Coordinate, name: str) -> int:
    """How many neighbours along the axis, from a multiple of that many, have the same coordinate."""
    coefficients, offset, divisor = coordinate
    step = coefficients[name]
    if [each for each in coefficients if coefficients[each] % divisor] != [name] or divisor % step:
        return 1
    is_aligned = (offset if step > 0 else -1 - offset) % divisor < abs(step)
    return divisor // abs(step) if is_aligned else 1


def _ambiguous(coordinates: list[_Coordinate], runs: dict[str, int], counts: dict[str, int]) -> set[str]:
    """The axes whose run cannot be told from an element. It may name too many, and never too few."""
    unknown = {name for name, count in counts.items() if count > 1}

    def tells(coordinate: _Coordinate, name: str) -> bool:
        steps = {each: abs(step) * runs[each] for each, step in coordinate.coefficients.items() if each in unknown}
        own = steps.pop(name, 0)
        # Either one step outweighs all the others, or no few steps make a multiple of what those have in common.
        outweighs = own - sum(step * (counts[each] - 1) for each, step in steps.items()) >= coordinate.divisor
        common = gcd(*steps.values())
        return outweighs or (own > 0 and coordinate.divisor == 1 and common // gcd(common, own) >= counts[name])

    while told := {name for name in unknown if any(tells(each, name) for each in coordinates)}:
        unknown -= told
    equations = [[each.coefficients.get(name, 0) for name in unknown] for each in coordinates if each.divisor == 1]
    equations = [each for each in equations if any(each)]
    is_solved = 0 < len(unknown) <= len(equations) and np.linalg.matrix_rank(np.array(equations, float)) == len(unknown)
    return set() if is_solved else unknown


def _whole_run(axis: Axis, runs: dict[str, int]) -> int | None:
    """For an axis that levels cut. None if the parts of a merged one repeat an element other than in runs."""
    if axis.name in runs:
        return runs[axis.name]
    parts, run = [part for part in axis.parts or (axis,) if part.largest > 1], 1
    while parts and runs.get(parts[-1].name, parts[-1].largest) >= parts[-1].largest:
        run *= parts.pop().largest
    if not parts:
        return run
    *slower, part = parts
    if any(runs.get(each.name) != 1 for each in slower) or (slower and part.largest % runs[part.name]):
        return None
    return run * runs[part.name]


def _depths(plan: Plan, name: str, run: int) -> tuple[int, int, int]:
    """The first depths at which workers split a run, a loop splits one, and a region lies within one."""
    size, start = plan.space.named[name].largest, 0
    shared_from, looped_from, single_from = tiles.NEVER, tiles.NEVER, 0 if size <= run else tiles.NEVER
    for depth, cut in enumerate(plan.cuts):
        if name in cut.axes and cut.window[name] < size:
            # Every region starts at a multiple of `start`.
            size, start = cut.window[name], gcd(start, cut.window[name])
            if start % run and cut.taker == "loop":
                looped_from = min(looped_from, depth)
            elif start % run:
                shared_from = min(shared_from, depth)
            if start == size and run % size == 0:
                single_from = min(single_from, depth)
    return shared_from, looped_from, single_from
