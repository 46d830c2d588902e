"""The launcher of a tile kernel, and the builder that makes each of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from cubec.compiler import types
from cubec.compiler.check.tiles import BOUNDARIES, DELIVERIES
from cubec.compiler.errors import LaunchError
from cubec.compiler.host.arrays import contiguous_strides
from cubec.runtime import devices, parameters
from cubec.runtime.arguments import views
from cubec.runtime.arguments.conversion import described
from cubec.runtime.arguments.tile.operand import Operand, memory_of_array, over, spec_for
from cubec.runtime.arguments.tile.plan import planned
from cubec.runtime.arguments.tile.refusal import Reason, Refusal, listed, one_of, text, whole_number
from cubec.runtime.arguments.tile.space import Level, Projection, Space
from cubec.runtime.arguments.tile.stand_in import StandIn
from cubec.runtime.arguments.tile.statement import Memory, Statement
from cubec.runtime.arguments.view_layouts import permuted
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.libraries import region_of
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device


class Launcher:
    """A space and its levels on one device.

    `units` is the cube's size, where the levels should not decide it. With `cubes`, at most that many cubes are
    launched, and each takes several tiles of the grid.
    """

    def __init__(
        self,
        space: Space,
        levels: Sequence[Level] = (),
        device: str | Device | None = None,
        units: int | None = None,
        cubes: int | None = None,
    ) -> None:
        are_levels = isinstance(levels, Sequence) and all(type(each) is Level for each in levels)
        if not (isinstance(space, Space) and are_levels):
            advice = "as in `Launcher(Space(m=200), [tile.cubes(m=64)])`"
            raise Refusal(Reason.BAD_VALUE, f"a launcher takes a space and a list of levels, {advice}")
        counts = {"`units`": units, "`cubes`": cubes}
        stated = [None if count is None else whole_number(name, count, 1) for name, count in counts.items()]
        self._plan = plan = planned(space, tuple(levels), devices.device(device), *stated)
        self.space, self.device = space, plan.device
        self.grid, self.cubes, self.units = plan.grid, plan.cubes, plan.units
        self.overhangs = tuple(axis.name for axis in space.axes if axis.name in plan.overhangs)

    def arg(self, buffer: Any, name: str = "operand") -> Arg:
        """Starts an operand over an array or a view. `name` is for refusals and for printing."""
        text("the name of an operand", name)
        is_view = isinstance(buffer, views.View)
        array = views.memory_of(buffer)
        region = region_of(views.memory_of(array.values) if isinstance(array, views.Quantized) else array, name, None)
        if region is None:
            raise Refusal(Reason.BAD_VALUE, f"`{name}` must be an array or a view, not a {type(buffer).__name__}")
        if region.device not in (None, self.device) and not isinstance(self.device, StandIn):
            problem = f"`{name}` is on {region.device and region.device.name}, and the plan is for {self.device.name}"
            raise Refusal(Reason.DEVICE, f"{problem}; give the launcher that device")
        if is_view:
            dtype = None if isinstance(array, views.Quantized) else region.dtype
            return Arg(Statement(self._plan, name, _memory_of_view(name, buffer, dtype)), buffer)
        return Arg(Statement(self._plan, name, memory_of_array(region)), buffer, region)

    def unbound(
        self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None, name: str = "operand"
    ) -> Arg:
        """Starts an operand that has no memory, for `build_spec`."""
        text("the name of an operand", name)
        extents = tuple(
            whole_number(f"an extent of `{name}`", each, 0) for each in listed(f"the shape of `{name}`", shape)
        )
        given = () if strides is None else listed(f"the strides of `{name}`", strides)
        steps = tuple(whole_number(f"a stride of `{name}`", each, 0) for each in given or contiguous_strides(extents))
        if len(steps) != len(extents):
            raise Refusal(Reason.BAD_VALUE, f"`{name}` has the shape {extents}, so it needs {len(extents)} strides")
        return Arg(Statement(self._plan, name, Memory("none", dtypes.parse(dtype, f"`{name}`"), extents, steps)), ())

    def __repr__(self) -> str:
        return str(self._plan)


def _flag(name: str, value: Any) -> bool:
    try:
        return parameters.flag(name, value)
    except LaunchError as error:
        raise Refusal(Reason.BAD_VALUE, str(error)) from None


def shape_of_view(name: str, view: views.View) -> tuple[int, ...]:
    if (shape := views.shape_of(view)) is None:
        problem = f"`{name}` is a view that ends in a layout from a .cube file, so a plan cannot know its shape"
        advice = "end it with `cubec.layout.slice(origin, shape)` in Python, or give it to an unbound tile's `over`"
        raise Refusal(Reason.EXTENT, f"{problem}; {advice}")
    return shape


def _memory_of_view(name: str, view: Any, dtype: types.Scalar | None) -> Memory:
    """Strides that tell its order. They are multiples of any width, since a view has its own limit."""
    shape = shape_of_view(name, view)
    source, order = views.unpermuted(view)
    widest = types.LINE_SIZES[-1]
    strides = tuple(widest ** (len(order) - 1 - axis) for axis in order)
    lanes = gcd(widest, (source.scheme.block or (0,))[-1]) if isinstance(source, views.Quantized) else 1
    return Memory("view", dtype, shape, strides, widest=lanes)


@dataclass(frozen=True, repr=False)
class Arg:
    """An operand that is being described. Each step gives a new one, and they may come in any order."""

    _statement: Statement
    _buffer: Any
    # For an array, but not for a view.
    _region: Region | None = None

    def _with(self, **changes: Any) -> Arg:
        return Arg(replace(self._statement, **changes), self._buffer, self._region)

    def _names(self, names: tuple[Any, ...]) -> tuple[str, ...]:
        known = self._statement.plan.space.named
        return tuple(one_of(f"an axis of `{self._statement.name}`", name, known, Reason.UNKNOWN_AXIS) for name in names)

    def axes(self, *names: str) -> Arg:
        """Names its last dimensions."""
        return self._with(axes=self._names(names))

    def batches(self, *names: str) -> Arg:
        """Names the rest, aligned from the right. It is broadcast along those that it lacks, or has just one of."""
        return self._with(batches=self._names(names))

    def gathered(self, *projections: Projection | str | int) -> Arg:
        """Gives each dimension's coordinate in terms of the axes."""
        return self._with(projections=tuple(map(Projection.of, projections)))

    def in_stride_order(self) -> Arg:
        """Binds the dimensions that `axes` names with the largest stride first, so that a transpose keeps its lines."""
        return self._with(in_stride_order=True)

    def tiled(self, *names: str) -> Arg:
        """Says that it is stored in tiles. After a dimension for each of `axes` come these, from coarse to fine.

        Each cuts the axis that it names, so naming an axis again nests its tiles. The default is each axis once.
        """
        return self._with(tiles=self._names(names))

    def vectorize(self, width: int, or_narrower: bool = False) -> Arg:
        """Reads it in lines of this many values. Without this step it gets the widest that it serves."""
        if type(width) is not int or width not in types.LINE_SIZES:
            problem = f"cannot have lines of {described(width)}"
            raise self._statement.refusal(Reason.WIDTH, problem, "use 1, 2, 4, 8 or 16")
        return self._with(width=width, or_narrower=_flag("or_narrower", or_narrower))

    def boundary(self, policy: str = "zero", any_extent: bool = False) -> Arg:
        """What a read outside the buffer gives: "zero", the nearest value for "clamp", or anything for "unchecked".

        With `any_extent` the buffer may be shorter or longer than its axes, and one kernel serves every such buffer.
        """
        policy = one_of(f"the boundary of `{self._statement.name}`", policy, BOUNDARIES)
        if _flag("any_extent", any_extent) and policy == "unchecked":
            raise self._statement.refusal(Reason.BAD_VALUE, "cannot have any extent unchecked", "use zero or clamp")
        return self._with(boundary=policy, any_extent=bool(any_extent))

    def packed(self, field: str) -> Arg:
        """Says that its values are fields of u32 words, such as "q4", along the innermost axis."""
        what = f"the field of `{self._statement.name}`"
        return self._with(packing=one_of(what, field, views.FORMATS, Reason.PACKING))

    def delivery(self, delivery: str) -> Arg:
        """Who fills its stages: "registers", "async" or "tma". Without this step it gets the best that it can take."""
        what = f"the delivery of `{self._statement.name}`"
        return self._with(delivery=one_of(what, delivery, DELIVERIES, Reason.DELIVERY))

    def build(self) -> Operand:
        statement, buffer = self._statement, self._buffer
        if statement.memory.kind == "none":
            raise statement.refusal(Reason.NO_MEMORY, "has no memory", "use `build_spec`")
        spec = spec_for(statement)
        if self._region:
            return over(spec, buffer, self._region)
        source, order = views.unpermuted(buffer)
        bound = [order[each.source or 0] for each in spec.dimensions]
        return Operand.of(spec, source if bound == sorted(bound) else views.view(source, permuted(source.shape, bound)))

    def build_spec(self) -> Operand:
        """The operand without its memory. A kernel puts a view of its own behind it with `over`."""
        memory = self._statement.memory
        statement = replace(self._statement, memory=memory._replace(kind="none"))
        return Operand.of(spec_for(statement), ())
