"""Between the shapes of a written plan's arrays and the extents of its space. No rule here branches on a number."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from cubec.compiler.host.tracing import div_ceil, listed, maximum, require, select
from cubec.runtime.arguments.tile.refusal import Reason, Refusal
from cubec.runtime.arguments.tile.space import Projection, Space, axis
from cubec.runtime.arguments.tile.written import Steps, WrittenPlan

Shape = tuple[int, ...]


class Side(NamedTuple):
    """One dimension of a caller's array."""

    # None inside a stored tile.
    coordinate: Projection | None
    # How many positions of its coordinate one index covers. Inside a stored tile, its extent.
    span: int = 1
    is_batch: bool = False
    # The axis that it must cover exactly.
    label: str | None = None

    def extent(self, space: Space) -> int | None:
        """None where any will do."""
        if self.label:
            return div_ceil(space.named[self.label].extent, self.span)
        return None if self.coordinate else self.span


def sides(steps: Steps, rank: int, is_transposed: bool = False) -> list[Side]:
    """Of an array of this rank, or as near to it as the labels allow."""
    if steps.gathered is not None:
        found = [Side(each, label=each.label) for each in steps.gathered]
    else:
        batches = steps.batches[max(steps.rank - rank, 0) :]
        found = [Side(axis(name), is_batch=True, label=name) for name in batches]
        for name in steps.axes or ():
            inner = [extent for own, extent in steps.tiled if own == name]
            packs = bool(inner) and steps.tiled[-1][0] == name
            found.append(Side(axis(name), prod(inner) * (steps.fields if packs else 1), label=name))
        found += [Side(None, extent) for _, extent in steps.tiled]
    if found and not steps.tiled:
        at = -2 if is_transposed and steps.in_stride_order and len(steps.axes or ()) > 1 else -1
        found[at] = found[at]._replace(span=steps.fields)
    return [side._replace(label=None) for side in found] if steps.any_extent else found


def passed_axes(plan: WrittenPlan, ranks: Mapping[str, int]) -> list[str]:
    """The dynamic axes, but for the batches that every one of these arrays lacks."""
    coordinates = [side.coordinate for name, rank in ranks.items() for side in sides(plan.steps(name), rank)]
    named = {name for each in coordinates if each for name, _ in each.terms}
    named |= {part for whole, parts in plan.merged if whole in named for part in parts}
    absent = {batch for name in ranks for batch in plan.steps(name).batches} - named
    return [name for name in plan.dynamic if name not in absent]


def dynamic_extents(plan: WrittenPlan, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Each comes from the first dimension that is labelled with it. A batch of 1 may be broadcast, so it yields."""
    exact: dict[str, int] = {}
    batches: dict[str, int] = {}
    for name, shape in shapes.items():
        steps = plan.steps(name)
        # Only its strides say which of such an operand's axes counts words.
        is_unsure = steps.packed and steps.in_stride_order
        for side, extent in zip(sides(steps, len(shape))[::-1], shape[::-1], strict=False):
            if side.label and side.is_batch:
                earlier = batches.get(side.label, 1)
                batches[side.label] = select(earlier == 1, extent, earlier)
            elif side.label and side.span == 1 and not is_unsure:
                exact.setdefault(side.label, extent)
    known = batches | exact | {name: extent for name, extent in plan.extents if extent is not None}
    for whole, parts in plan.merged:
        missing = [part for part in parts if part not in known]
        if whole in known and len(missing) == 1:
            known[missing[0]] = known[whole] // maximum(prod(known[part] for part in parts if part in known), 1)
    passed = passed_axes(plan, {name: len(shape) for name, shape in shapes.items()})
    for name in passed:
        if name not in known:
            problem = f"`{name}` is dynamic in {plan.title}, and no argument gives its extent"
            advice = "state that, or label a dimension with it that is neither packed nor tiled"
            raise Refusal(Reason.EXTENT, f"{problem}; {advice}")
    return {name: known[name] for name in passed}


def require_shape(name: str, shape: Shape, own: list[Side], space: Space) -> None:
    """The array has a dimension for each side."""
    for at, (side, extent) in enumerate(zip(own, shape, strict=True)):
        if (wanted := side.extent(space)) is not None:
            cause = [f"for `{side.label}` = ", space.named[side.label].extent] if side.label else ["in a stored tile"]
            message = [f"`{name}` has the shape ", *listed(shape), f", and its dimension {at} must be ", wanted, " "]
            require((extent == wanted) | (side.is_batch and extent == 1), [*message, *cause].copy)


def least_shape(own: list[Side], space: Space, multiple: int = 1) -> Shape:
    """Of an array that has every position. Where any extent will do, it is rounded up to `multiple`."""

    def extent(side: Side) -> int:
        if (exact := side.extent(space)) is not None:
            return exact
        assert side.coordinate
        terms, offset, divisor = side.coordinate.terms, side.coordinate.offset, side.coordinate.divisor
        last = (offset + sum(maximum(step * (space.named[name].extent - 1), 0) for name, step in terms)) // divisor
        return div_ceil(maximum(last, 0) + 1, side.span * multiple) * multiple

    return tuple(map(extent, own))
