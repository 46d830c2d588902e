"""The types of `std::tile` that a caller decides: a space with its levels, and an operand's store."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.check.context import Checker
from cubec.compiler.check.views import library_type, library_variant, sizes_type

# Python's words for the variants of the enums in std/tile. The takers are in the order in which they nest.
TAKERS = ("cubes", "planes", "units", "loop")
BOUNDARIES = ("zero", "clamp", "unchecked")
DELIVERIES = ("registers", "async", "tma")
# A depth past the last level of any plan, which so means "at no depth".
NEVER = 2**31


class Variant(types.Choice):
    """A variant that is matched to its enum by `name`. Its position in Python's list is only for tuning keys."""

    name: str

    @staticmethod
    def among(names: Iterable[str], name: str) -> Variant:
        variant = Variant(list(names).index(name))
        variant.name = name
        return variant


def option(value: Any) -> types.Choice:
    return types.Choice(0) if value is None else types.Choice(1, (value,))


# The structs of the same names in std/tile say what each field means. `_known` matches the fields by name.
class Axis(NamedTuple):
    name: str
    extent: types.Choice
    whole: int
    before: int = 0
    after: int = 0


class Level(NamedTuple):
    taker: types.Choice
    team: types.Choice
    window: tuple[int, ...]
    cuts: int
    shared_out: int
    overhangs: int
    ragged: int
    stages: int


class Dimension(NamedTuple):
    coefficients: tuple[int, ...]
    offset: int
    divisor: int
    modulus: int
    into: int
    weight: int = 1


class Writes(NamedTuple):
    repeated: int
    shared_from: tuple[int, ...]
    looped_from: tuple[int, ...]
    single_from: tuple[int, ...]

    @staticmethod
    def distinct(axes: int) -> Writes:
        """Where each position has an element of its own."""
        never = (NEVER,) * axes
        return Writes(0, never, never, never)


class Spec(NamedTuple):
    dimensions: tuple[Dimension, ...]
    axes: int
    stepped: int
    minor: int
    guardable: int
    guarded: int
    checked: int
    clamped: int
    line_axis: int
    width: int
    boundary: types.Choice
    delivery: types.Choice
    packing: types.Choice
    even_depths: int
    pitch: int
    runs: tuple[int, ...]
    is_plain: bool
    is_storable: bool
    writes: Writes


class Order(NamedTuple):
    rank: int
    axes: tuple[int, ...]
    tested: tuple[int, ...]

    @staticmethod
    def of(axes: tuple[int, ...], count: int, tested: tuple[int, ...]) -> Order:
        """`count` is that of all the space's axes."""
        return Order(len(axes), axes + (0,) * (count - len(axes)), tested)


class Space(NamedTuple):
    """What is compiled in."""

    axes: tuple[Axis, ...]
    levels: tuple[Level, ...]
    stage_depth: int
    units: int


def _known(type_: types.Type, value: Any) -> types.Known:
    """A description from above as a value of the library's type, whatever the order of its fields and variants."""

    def laid_out(type_: types.Type, value: Any) -> Any:
        match type_:
            case types.Struct():
                return tuple(map(laid_out, type_.items, [getattr(value, name) for name in type_.names]))
            case types.Array():
                return tuple([laid_out(type_.element, item) for item in value])
            case types.Enum() if isinstance(value, Variant):
                return library_variant(type_, value.name).value
            case types.Enum():
                return option(laid_out(type_.parts[0], *value.items) if value.items else None)
        return value

    return types.Known(type_, laid_out(type_, value))


def with_fields(struct: types.Struct, **fields: types.Type) -> types.Type:
    return replace(struct, items=tuple(fields[name] for name in struct.names))


def _sizes(checker: Checker, *numbers: int) -> list[types.Known]:
    return [types.Known(checker.usize, number) for number in numbers]


def position_type(checker: Checker, space: Space) -> types.Type:
    return types.Tuple((checker.usize,) * len(space.levels[0].window))


def space_type(checker: Checker, space: Space, extents: types.Type) -> types.Type:
    """`extents` is the type of those that are passed at launch."""
    count = len(space.levels[0].window)

    def array(struct: str, values: tuple[Any, ...], *arguments: types.Known) -> types.Known:
        return _known(types.Array(library_type(checker, "tile::space", struct, *arguments), len(values)), values)

    sizes = _sizes(checker, count, len(space.axes), len(space.levels), space.stage_depth, space.units)
    arrays = array("Axis", space.axes), array("Level", space.levels, sizes[0])
    return library_type(checker, "tile::space", "Space", position_type(checker, space), extents, *sizes, *arrays)


def _constant(bound: types.Type, position: int, name: str) -> Any:
    known = bound.arguments[position] if isinstance(bound, types.Struct) else None
    if not (isinstance(known, types.Known) and isinstance(known.type, types.Struct)):
        return None
    return known.value[known.type.names.index(name)]


def block_rank(bound: types.Type) -> int | None:
    """How many coordinates a block's position in this store has, if that is known."""
    rank: int | None = _constant(bound, -1, "rank")
    return rank


def is_packed(bound: types.Type) -> bool:
    return bool(_constant(bound, -2, "packing") != option(None))


def tile_type(
    checker: Checker, element: types.Type, space: types.Type, spec: Spec, view: types.Type, order: Order | None = None
) -> types.Type:
    """`view` is `()` for an operand with no memory. Only a block kernel needs an `order`."""
    axes, dimensions = len(spec.runs), len(spec.dimensions)
    order, sizes = order or Order.of((), axes, (0,) * dimensions), _sizes(checker, axes, dimensions)
    constants = [
        _known(library_type(checker, "tile::bound", name, *sizes), each)
        for name, each in (("Spec", spec), ("Order", order))
    ]
    positions = (sizes_type(checker, rank) for rank in (spec.dimensions[-1].into + 1, max(order.rank, 1)))
    store = library_type(checker, "tile::bound", "Bound", element, view, *positions, *sizes, *constants)
    return with_fields(library_type(checker, "tile::operand", "Tile", element), store=store, region=space)
