"""A plan and a derivation as the structs of `std::tile`: their comptime values, and the type of a `Tile`."""

from __future__ import annotations

import functools
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.check.views import library_type
from cubec.compiler.types import Choice, Known, Type
from cubec.runtime.tile.derivation import BOUNDARIES, DELIVERIES, Derivation
from cubec.runtime.tile.plan import TAKERS, Plan
from cubec.runtime.tile.space import Axis
from cubec.runtime.values import LibraryStruct, Record, Size
from cubec.runtime.view_layouts import divisor
from cubec.runtime.view_types import ViewTypes
from cubec.runtime.views import FORMATS

if TYPE_CHECKING:
    from cubec.runtime.signature import Matcher

TILE = LibraryStruct("tile::operand", "Tile")
_BOUND, _SPACE = LibraryStruct("tile::bound", "Bound"), LibraryStruct("tile::space", "Space")


def _option(value: Any) -> Choice:
    return Choice(0) if value is None else Choice(1, (value,))


class Spec(NamedTuple):
    """The fields of `Spec` in std/tile/bound.cube."""

    dimensions: tuple[tuple[Any, ...], ...]
    axes: int
    stepped: int
    minor: int
    guardable: int
    guarded: int
    line_axis: int
    width: int
    boundary: Choice
    delivery: Choice
    packing: Choice
    run_depth: Choice
    is_plain: bool
    is_storable: bool


def _spec(derivation: Derivation) -> Spec:
    statement, plan, names = derivation.statement, derivation.plan, list(derivation.space.named)
    projections = [each.projection for each in derivation.dimensions]
    dimensions = [
        (tuple(dict(each.terms).get(name, 0) for name in names), each.offset, each.divisor, each.modulus, is_checked)
        for each, is_checked in zip(projections, derivation.checked, strict=True)
    ]
    sets = derivation.axes, derivation.stepped, derivation.minor, derivation.guardable, derivation.guarded
    axes, stepped, minor, guardable, guarded = map(plan.mask, sets)
    return Spec(
        tuple(dimensions),
        axes,
        stepped,
        minor,
        guardable,
        guarded,
        names.index(derivation.space.wholes[derivation.line_axis or names[0]]),
        derivation.width,
        Choice(BOUNDARIES.index(statement.boundary)),
        Choice(DELIVERIES.index(derivation.delivery)),
        _option(Choice(list(FORMATS).index(statement.packing)) if statement.packing else None),
        _option(derivation.run_depth),
        statement.memory.kind in ("device", "host"),
        derivation.is_storable,
    )


def bound_constants(derivation: Derivation) -> tuple[tuple[str, Any], ...]:
    """They stay with the record when a launch or the tuner replaces its array."""
    statement, space = derivation.statement, derivation.space
    constants = {
        "spec": _spec(derivation),
        "stored_width": derivation.stored_width(derivation.width),
        "element": None if statement.packing else statement.memory.dtype,
        "device": derivation.plan.device,
        "broadcasts": any(space.named[name].extent > 1 for name in statement.batches if name not in derivation.named),
    }
    return tuple(constants.items())


def bound_record(constants: tuple[tuple[str, Any], ...], memory: Any) -> Record:
    return Record(_BOUND, None, ("view",), (memory,), constants)


@functools.lru_cache(maxsize=1024)
def _space_constants(plan: Plan) -> tuple[tuple[str, Any], ...]:
    space, names = plan.space, list(plan.space.named)

    def described(axis: Axis) -> tuple[Any, ...]:
        whole = space.named[space.wholes[axis.name]]
        before = whole.parts.index(axis) if axis is not whole else 0
        after = len(whole.parts) - before - 1 if axis is not whole else 0
        return axis.name, _option(None if axis.is_dynamic else axis.extent), names.index(whole.name), before, after

    levels = [
        (
            *(Choice(TAKERS.index(each)) for each in (cut.taker, cut.team)),
            tuple(cut.window.values()),
            *map(plan.mask, (cut.axes, cut.overhangs, cut.ragged)),
            cut.stages,
        )
        for cut in plan.cuts
    ]
    axes = tuple(map(described, space.named.values()))
    return ("axes", axes), ("levels", tuple(levels)), ("stage_depth", plan.stage_depth), ("units", plan.units)


def space_record(derivation: Derivation) -> Record:
    plan, space = derivation.plan, derivation.space
    divided = {part.name for axis in space.axes for part in axis.parts[1:]}
    extents = [
        () if not axis.is_dynamic else divisor(axis.extent) if name in divided else Size(axis.extent)
        for name, axis in space.named.items()
    ]
    sums = [abs(end) for each in derivation.dimensions for end in derivation.reach(each.projection)]
    window = plan.cuts[min(len(plan.cuts) - 1, 1)].window
    positions = prod(window[name] or space.named[name].extent for name in derivation.stepped)
    # Past 32 bits it makes the launch use 64. Twice the reach leaves room for a sign.
    reach = 2 * max(*sums, *map(plan.padded, space.named), positions, prod(plan.grid))
    items = tuple(extents), Size(plan.cubes), Size(min(reach, 2**63))
    return Record(_SPACE, None, ("extents", "cubes", "reach"), items, _space_constants(plan))


def tile_type(matcher: Matcher, name: str, element: types.Scalar, tile: Record, mutable: bool) -> Type:
    checker, (bound, space) = matcher.checker, tile._items
    constants = dict(bound._constants + space._constants)
    spec, axes, levels = constants["spec"], constants["axes"], constants["levels"]

    def size(number: int) -> Known:
        return Known(checker.usize, number)

    def array(struct: str, values: tuple[Any, ...], *arguments: Known) -> Known:
        return Known(types.Array(library_type(checker, "tile::space", struct, *arguments), len(values)), values)

    count = len(levels[0][2])
    space_type = library_type(
        checker,
        "tile::space",
        "Space",
        types.Tuple((checker.usize,) * count),
        matcher.type_of(name, space.extents),
        *map(size, (count, len(axes), len(levels), constants["stage_depth"], constants["units"])),
        array("Axis", axes),
        array("Level", levels, size(count)),
    )
    views, rank = ViewTypes(matcher, name), len(spec.dimensions)
    view: Type = types.UNIT
    if not isinstance(bound.view, tuple):
        item = types.Line(types.U32 if spec.packing.variant else element, constants["stored_width"])
        pattern = library_type(checker, "view", "View", item, views.coordinates(bound.view))
        view = views.concrete(pattern, bound.view, mutable)
    sizes = size(len(axes)), size(rank)
    compiled_in = Known(library_type(checker, "tile::bound", "Spec", *sizes), tuple(spec))
    bound_type = library_type(checker, "tile::bound", "Bound", element, view, views.sizes(rank), *sizes, compiled_in)
    return replace(library_type(checker, *TILE, element), items=(bound_type, space_type))
