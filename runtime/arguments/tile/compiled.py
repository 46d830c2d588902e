"""A plan and a derivation as the structs of `std::tile`: their comptime values, and the type of a `Tile`."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from cubec.compiler import types
from cubec.compiler.check import kernels, tiles
from cubec.compiler.check.views import library_type
from cubec.compiler.host.tracing import maximum, minimum
from cubec.runtime.arguments.tile import unbound
from cubec.runtime.arguments.tile.derivation import Derivation
from cubec.runtime.arguments.tile.plan import Plan
from cubec.runtime.arguments.tile.space import Axis
from cubec.runtime.arguments.tile.writes import writes_of
from cubec.runtime.arguments.values import LibraryStruct, Record, Size
from cubec.runtime.arguments.view_layouts import divisor
from cubec.runtime.arguments.view_types import Matcher, ViewTypes
from cubec.runtime.arguments.views import FORMATS

TILE = LibraryStruct("tile::operand", "Tile")
BOUND, _SPACE = unbound.BOUND, LibraryStruct("tile::space", "Space")


def _spec(derivation: Derivation) -> tiles.Spec:
    statement, plan, names = derivation.statement, derivation.plan, list(derivation.space.named)
    dimensions, checked = [], 0
    is_checked = iter(derivation.is_checked)
    for into, fold in enumerate(derivation.folds):
        for at, each in enumerate(part.projection for part in fold):
            coefficients = tuple(dict(each.terms).get(name, 0) for name in names)
            weight = prod(finer.extent for finer in fold[at + 1 :])
            dimensions.append(tiles.Dimension(coefficients, each.offset, each.divisor, each.modulus, into, weight))
            checked |= next(is_checked) << into
    last, (*_, rows, _) = derivation.dimensions[-1], [None, *derivation.folds]
    # The last values of such a buffer are not those of its axes.
    is_padded = statement.projections is None and bool(statement.is_tiled or statement.packing or statement.any_extent)
    # These sets of axes have the same names in both.
    sets = "axes", "stepped", "minor", "guardable", "guarded"
    masks: dict[str, Any] = {name: plan.mask(getattr(derivation, name)) for name in sets}
    return tiles.Spec(
        dimensions=tuple(dimensions),
        **masks,
        checked=checked,
        clamped=plan.mask(derivation.stepped) * (is_padded and statement.boundary == "clamp"),
        line_axis=names.index(derivation.space.wholes[derivation.line_axis or names[0]]),
        width=derivation.width,
        boundary=tiles.Variant.among(tiles.BOUNDARIES, statement.boundary),
        delivery=tiles.Variant.among(tiles.DELIVERIES, derivation.delivery),
        packing=tiles.option(tiles.Variant.among(FORMATS, statement.packing) if statement.packing else None),
        even_depths=sum(1 << depth for depth in derivation.even_depths if depth < 32),
        pitch=last.extent if rows and rows[-1].is_gapless and len(derivation.folds[-1]) == 1 else 0,
        runs=tuple(derivation.run_along.values()),
        is_plain=statement.memory.kind in ("device", "host"),
        is_storable=derivation.is_storable,
        writes=tiles.Writes.distinct(len(names)),
    )


def _labels(derivation: Derivation) -> tuple[str, ...]:
    """Equal for two operands of one array only if each position is the same element of both."""
    statement, labels = derivation.statement, []
    for projection in derivation.projections:
        terms = sorted(term for term in projection.terms if derivation.space.named[term[0]].extent != 1)
        clamps = statement.boundary == "clamp" and statement.projections is not None and not projection.label
        labels.append(str(replace(projection, terms=tuple(terms))) + " (clamped)" * clamps)
    return *labels, *[f"packed as {statement.packing}"] * bool(statement.packing)


def _order(derivation: Derivation) -> tiles.Order:
    statement, space, names = derivation.statement, derivation.space, list(derivation.space.named)
    named = derivation.named if statement.projections is not None else statement.batches + (statement.axes or ())
    axes = dict.fromkeys(space.wholes[name] for name in named)
    tested, untested = [], set(derivation.unended)
    for each in derivation.projections:
        tested.append(derivation.plan.mask(own := untested & {space.wholes[name] for name, _ in each.terms}))
        untested -= own
    return tiles.Order.of(tuple(map(names.index, axes)), len(names), tuple(tested))


def bound_constants(derivation: Derivation) -> tuple[tuple[str, Any], ...]:
    """They stay with the record when a launch or the tuner replaces its array."""
    statement, space = derivation.statement, derivation.space
    spec = _spec(derivation)
    writes, scattered = writes_of(derivation) if statement.checks_writes else (spec.writes, ())
    constants = {
        "spec": spec,
        "writes": writes,
        "scattered": scattered,
        "labels": _labels(derivation),
        "stored_width": derivation.stored_width(derivation.width),
        "element": None if statement.packing else statement.memory.dtype,
        "device": derivation.plan.device,
        "broadcasts": any(space.named[name].extent > 1 for name in statement.batches if name not in derivation.named),
        "_order": _order(derivation),
    }
    return tuple(constants.items())


def _space(plan: Plan) -> tiles.Space:
    space, names = plan.space, list(plan.space.named)

    def described(axis: Axis) -> tiles.Axis:
        whole, extent = space.named[space.wholes[axis.name]], tiles.option(None if axis.is_dynamic else axis.extent)
        before = whole.parts.index(axis) if axis is not whole else 0
        after = len(whole.parts) - before - 1 if axis is not whole else 0
        return tiles.Axis(axis.name, extent, names.index(whole.name), before, after)

    def level(depth: int) -> tiles.Level:
        cut = plan.cuts[depth]
        taker, team = (tiles.Variant.among(tiles.TAKERS, each) for each in (cut.taker, cut.team))
        cuts, shared_out = plan.mask(cut.axes), plan.mask(plan.shared_out(depth))
        overhangs, ragged = plan.mask(cut.overhangs), plan.mask(cut.ragged)
        return tiles.Level(taker, team, tuple(cut.window.values()), cuts, shared_out, overhangs, ragged, cut.stages)

    axes, levels = tuple(map(described, space.named.values())), tuple(map(level, range(len(plan.cuts))))
    return tiles.Space(axes, levels, plan.stage_depth, plan.units)


def space_record(derivation: Derivation) -> Record:
    plan, space = derivation.plan, derivation.space
    divided = {part.name for axis in space.axes for part in axis.parts[1:]}
    extents = [
        () if not axis.is_dynamic else divisor(axis.extent) if name in divided else Size(axis.extent)
        for name, axis in space.named.items()
    ]
    # A label reaches no further than its axis does.
    ends = [derivation.reach(each) for each in derivation.projections if not each.label]
    window = plan.cuts[min(len(plan.cuts) - 1, 1)].window
    positions = prod(window[name] or space.named[name].extent for name in derivation.stepped)
    # Past 32 bits it makes the launch use 64. Twice the reach leaves room for a sign.
    padded = [plan.padded(axis.name) for axis in space.axes]
    reach = maximum(*padded, prod(plan.grid), positions, *map(abs, sum(ends, ())))
    items = tuple(extents), Size(plan.cubes), Size(2 * minimum(reach, 2**62))
    return Record(_SPACE, None, ("extents", "cubes", "reach"), items, (("space", _space(plan)),))


def tile_type(matcher: Matcher, name: str, element: types.Scalar, tile: Record, mutable: bool) -> types.Type:
    checker, (bound, space) = matcher.checker, tile._items
    constants = dict(bound._constants + space._constants)
    spec, views = unbound.spec_among(bound, matcher.given.values()), ViewTypes(matcher, name)
    # These depend on dynamic extents, so an operand that is only read goes without, and keeps one type for all sizes.
    if mutable or isinstance(bound.view, tuple):
        spec = spec._replace(writes=constants["writes"])
    view: types.Type = types.UNIT
    if not isinstance(bound.view, tuple):
        item = types.Line(types.U32 if spec.packing.variant else element, constants["stored_width"])
        pattern = library_type(checker, "view", "View", item, views.coordinates(bound.view))
        view = views.concrete(pattern, bound.view, mutable)
    space_type = tiles.space_type(checker, constants["space"], matcher.type_of(name, space.extents))
    # Only blocks use the order, so other kernels share one variant for all orders.
    launch = kernels.launch_of(matcher.kernel)
    order = constants["_order"] if launch and launch.block else None
    return tiles.tile_type(checker, element, space_type, spec, view, order)
