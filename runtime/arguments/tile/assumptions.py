"""What a derivation took from its exemplar, as conditions that an exported launcher puts to each array.

They are sufficient, and no replay of the derivation: an array that passes might have been derived otherwise.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cubec.compiler.export.tiles import BoundTile, Condition
from cubec.compiler.host import tma
from cubec.compiler.host.arrays import Strided
from cubec.compiler.host.tracing import all_of, listed, require, select
from cubec.runtime.arguments.tile import compiled, shapes
from cubec.runtime.arguments.tile.derivation import TMA_REACH, Derivation
from cubec.runtime.arguments.tile.labels import Dimension
from cubec.runtime.arguments.tile.operand import Operand
from cubec.runtime.arguments.tile.plan import Plan
from cubec.runtime.arguments.values import parts_of


class Exemplar(NamedTuple):
    operand: Operand
    # An unbound operand has none.
    array: Strided | None
    sides: list[shapes.Side]
    is_written: bool

    def bound(self, plan: Plan, array: Strided | None) -> BoundTile:
        """`plan` and `array` hold the symbols of a launch."""
        # It keeps what was decided, and takes the launch's numbers.
        actual = copy.copy(spec := self.operand.spec)
        actual.plan, actual.space = plan, plan.space
        conditions = list(_of_space(actual))
        if array:
            self._require_fit(actual, array)
            actual.lay_out([self._dimension(each, plan, array) for each in spec.dimensions])
            region = Strided(array.dtype, actual.bound_shape, actual.bound_strides, array.address)
            conditions += [*_of_checks(spec, actual), *_of_delivery(actual, region, self.is_written)]
        labels, scalars = self.operand._facts["labels"], list(parts_of(compiled.space_record(actual)))
        return BoundTile(actual.bound_shape, actual.bound_strides, labels, scalars, conditions)

    def _require_fit(self, actual: Derivation, array: Strided) -> None:
        """What no variant does without."""
        assert self.array
        name, space = actual.statement.name, actual.space
        shapes.require_shape(name, array.shape, self.sides, space)
        inside = [at for at, side in enumerate(self.sides) if not side.coordinate and side.span > 1]
        is_gapless = all_of(*(array.strides[at] == self.array.strides[at] for at in inside))
        gaps = [f"the stored tiles of `{name}` must be contiguous, and its strides are ", *listed(array.strides)]
        require(array.is_empty | is_gapless, gaps.copy)
        pairs = zip(self.sides, array.shape, strict=True)
        own = {side.coordinate.label: extent for side, extent in pairs if side.coordinate and side.is_batch}
        broadcast = [f"`{name}` is written, and is broadcast along a batch; give it the batch's full extent"]
        for batch in actual.statement.batches * self.is_written:
            require((space.named[batch].extent <= 1) | (own.get(batch, 1) != 1), broadcast.copy)

    def _dimension(self, dimension: Dimension, plan: Plan, array: Strided) -> Dimension:
        if dimension.source is None or not (side := self.sides[dimension.source]).coordinate:
            return dimension
        extent, stride = array.shape[dimension.source], array.strides[dimension.source]
        if side.is_batch and (batch := side.coordinate.label):
            # The kernel has this dimension even where the array is broadcast along it.
            whole, is_single = plan.space.named[batch].extent, extent == 1
            extent, stride = whole if side.label else select(is_single, whole, extent), select(is_single, 0, stride)
        return replace(dimension, extent=extent, stride=stride)


def _of_space(actual: Derivation) -> Iterator[Condition]:
    """The launcher itself checks that a buffer is whole lines."""
    if actual.width > 1 and actual.line_axis:
        extent = actual.space.named[actual.line_axis].extent
        start = f"`{actual.statement.name}` cannot be read in lines of {actual.width}: "
        yield extent % actual.width == 0, [start, f"the extent of `{actual.line_axis}` is ", extent]


def _of_checks(spec: Derivation, actual: Derivation) -> Iterator[Condition]:
    """For the bounds checks that were left out."""
    advice = "; export it with `any_extent`"
    for at, projection in enumerate(spec.projections):
        if projection.modulus:
            continue
        covered = actual.values_along(at) * projection.divisor
        start = f"`{spec.statement.name}` has room for ", covered, f" along `{projection}`, and needs "
        if not spec.is_checked[at] and spec.statement.boundary != "unchecked":
            yield covered >= (least := actual.reach(projection)[1] + 1), [*start, least, advice]
        # The end of a dimension may stand in for a test of its axis.
        for name, _ in projection.terms:
            ends = spec.values_along(at) * projection.divisor == spec.space.named[name].extent
            is_own = projection.label or (spec.statement.is_tiled and not spec.space.named[name].is_dynamic)
            if ends and is_own and spec.space.wholes[name] not in spec.unended:
                yield covered == (extent := actual.space.named[name].extent), [*start, extent, advice]


def _of_delivery(actual: Derivation, region: Strided, is_written: bool) -> Iterator[Condition]:
    if actual.delivery != "tma":
        return
    start = f"TMA cannot move `{actual.statement.name}`: "
    for holds, reason in tma.conditions(region, (tma.GRAIN,), is_written and actual.is_storable):
        yield holds, [start + reason]
    ends = [end for each in actual.projections for end in actual.reach(each)]
    yield all_of(*(abs(end) < TMA_REACH for end in ends)), [f"{start}a coordinate is too large"]
