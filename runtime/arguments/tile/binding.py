"""Binds the arrays and views of a call as a written plan says. In a traced launch their sizes are symbols."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubec.compiler.host.tracing import example
from cubec.compiler.types import Scalar
from cubec.runtime.arguments import views
from cubec.runtime.arguments.conversion import described
from cubec.runtime.arguments.tile import shapes
from cubec.runtime.arguments.tile.builder import Arg, Launcher, shape_of_view
from cubec.runtime.arguments.tile.operand import Operand
from cubec.runtime.arguments.tile.refusal import Reason, Refusal
from cubec.runtime.arguments.tile.written import Steps, WrittenPlan
from cubec.runtime.arrays.libraries import region_of
from cubec.runtime.arrays.memory import Region


def bound(plan: WrittenPlan, given: Mapping[str, Any], device: Any, stream: int | None) -> dict[str, Operand]:
    """`given` has a kernel's tiles by name. None stands for an unbound one, or else for an absent option."""
    buffers = {name: _buffer(plan, name, value, stream) for name, value in given.items() if value is not None}
    found = {name: shape for name, (_, shape) in buffers.items()}
    first = next(iter(given))
    type_ = _type_of(first, buffers[first][0]) if first in buffers else plan.steps(first).unbound
    launcher, operands = plan.launcher(shapes.dynamic_extents(plan, found), device, type_), {}
    for name in given:
        if name in buffers:
            operands[name] = _operand(launcher, name, plan.steps(name), *buffers[name])
        elif name in plan.unbound:
            operands[name] = unbound(launcher, name, plan.steps(name)).build_spec()
    return operands


def _buffer(plan: WrittenPlan, name: str, value: Any, stream: int | None) -> tuple[Any, shapes.Shape]:
    if plan.steps(name).unbound:
        raise Refusal(Reason.NO_MEMORY, f"`{name}` is unbound in {plan.title}, so it takes None or is left out")
    if isinstance(value, views.View):
        return value, shape_of_view(name, value)
    if (region := region_of(value, name, stream)) is None:
        problem = f"`{name}` is bound by {plan.title}, so it must be an array or a view, not {described(value)}"
        raise Refusal(Reason.BAD_VALUE, problem)
    if region.host is None:
        return region, region.shape
    # The builder reorders a host array itself, which a trace cannot repeat.
    return region.contents if isinstance(value, Region) else value, example(region.shape)


def _type_of(name: str, buffer: Any) -> Scalar | None:
    """A quantized view has none."""
    memory = views.memory_of(buffer)
    region = None if isinstance(memory, views.Quantized) else region_of(memory, name, None)
    return region.dtype if region else None


def _operand(launcher: Launcher, name: str, steps: Steps, buffer: Any, shape: shapes.Shape) -> Operand:
    operand = steps.applied(launcher.arg(buffer, name)).build()
    # The builder takes stored tiles of any size, and a gathered buffer of any shape.
    if steps.tiled or steps.gathered:
        shapes.require_shape(name, shape, shapes.sides(steps, len(shape)), launcher.space)
    return operand


def unbound(launcher: Launcher, name: str, steps: Steps) -> Arg:
    shape = shapes.least_shape(shapes.sides(steps, steps.rank), launcher.space)
    return steps.applied(launcher.unbound(shape, steps.unbound, name=name))
