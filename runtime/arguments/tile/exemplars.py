"""The operands of a written plan where there are no arrays, for `cubec build`, `bindings` and `export`."""

from __future__ import annotations

from collections.abc import Mapping
from math import lcm, prod
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.export.tiles import BoundTile
from cubec.compiler.host.arrays import Strided, contiguous_strides
from cubec.compiler.host.tracing import div_ceil
from cubec.compiler.specialisation import Alignment
from cubec.compiler.targets import Target
from cubec.runtime.arguments.tile import assumptions, binding, shapes
from cubec.runtime.arguments.tile.builder import Arg, Launcher
from cubec.runtime.arguments.tile.operand import Operand
from cubec.runtime.arguments.tile.stand_in import StandIn
from cubec.runtime.arguments.tile.written import Steps, WrittenPlan
from cubec.runtime.arrays.memory import Region

# An extent that is whole lines of any width, even where a word holds the most fields.
_ROUND = 256


class Storage(NamedTuple):
    """How the array of one operand lies in memory."""

    # Fewer dimensions than the operand has leave out its first batches.
    rank: int
    is_transposed: bool = False
    is_dense: bool = True
    alignment: Alignment = Alignment.ENDS


class Exemplars:
    """`sizes` has any dynamic extents that are not to be round. General operands assume the least of their arrays."""

    def __init__(
        self,
        plan: WrittenPlan,
        target: Target,
        arrays: Mapping[str, Storage],
        sizes: Mapping[str, int],
        is_general: bool,
    ) -> None:
        self.plan, self.device, self.arrays, self.is_general = plan, StandIn(target), arrays, is_general
        self._passed = shapes.passed_axes(plan, {name: each.rank for name, each in arrays.items()})
        # Several stored tiles, since a dimension of 1 is a special case.
        tiles = [steps.tiled for _, steps in plan.operands]
        spans = {name: [prod(size for own, size in each if own == name) for each in tiles] for name in self._passed}
        self._extents = {name: sizes.get(name, _ROUND * lcm(*each)) for name, each in spans.items()}
        self._types: dict[str, types.Scalar] = {}
        self._made: dict[str, assumptions.Exemplar] = {}

    def _launcher(self, extents: Mapping[str, int]) -> Launcher:
        return self.plan.launcher(extents, self.device, next(iter(self._types.values()), None))

    def operand(self, name: str, element: types.Scalar, is_written: bool) -> Operand:
        """The tiles come in the kernel's order."""
        steps = self.plan.steps(name)
        self._types[name] = steps.unbound or (types.U32 if steps.packed else element)
        launcher = self._launcher(self._extents)
        storage = self.arrays.get(name, Storage(steps.rank))
        own = shapes.sides(steps, storage.rank, storage.is_transposed)
        if steps.unbound:
            array, arg = None, binding.unbound(launcher, name, steps)
        else:
            shape = shapes.least_shape(own, launcher.space, _ROUND)
            array = _array(self._types[name], shape, steps, storage)
            arg = steps.applied(launcher.arg(array, name))
        arg = _loosened(arg, steps) if self.is_general else arg
        operand = arg.build() if array else arg.build_spec()
        self._made[name] = assumptions.Exemplar(operand, array, own, is_written)
        return operand

    @property
    def ranks(self) -> dict[str, int]:
        return {name: len(each.sides) for name, each in self._made.items() if each.array}

    def bound(self, arrays: Mapping[str, Strided]) -> dict[str, BoundTile]:
        extents = shapes.dynamic_extents(self.plan, {name: each.shape for name, each in arrays.items()})
        launcher = self._launcher({name: extents.get(name, 1) for name in self._passed})
        return {name: each.bound(launcher._plan, arrays.get(name)) for name, each in self._made.items()}


def _loosened(arg: Arg, steps: Steps) -> Arg:
    """It keeps only the width and the delivery that are stated."""
    if steps.delivery is None:
        arg = arg._with(is_staged=False)
    if steps.delivery in (None, "registers") and (steps.vectorize is None or steps.or_narrower):
        arg = arg.vectorize(1)
    # TMA may not serve an operand that is checked everywhere.
    if (steps.gathered or steps.packed) and steps.delivery != "tma":
        arg = arg.boundary("clamp" if steps.boundary == "clamp" else "zero", any_extent=True)
    return arg


def _array(dtype: types.Scalar, shape: shapes.Shape, steps: Steps, storage: Storage) -> Region:
    address = dtype.size if storage.alignment is Alignment.UNKNOWN else 0
    if steps.tiled or not shape:
        return Region(dtype, shape, contiguous_strides(shape), address)
    order = list(range(len(shape)))
    order[-2:] = order[-2:][:: -1 if storage.is_transposed else 1]
    *outer, row = (shape[at] for at in order)
    step = 1 if storage.is_dense else 2
    pitches = {Alignment.ROWS: div_ceil(row * step, _ROUND) * _ROUND, Alignment.START: row * step | 1}
    *strides, _ = contiguous_strides([*outer, pitches.get(storage.alignment, row * step)])
    return Region(dtype, shape, tuple([*strides, step][at] for at in order), address)
