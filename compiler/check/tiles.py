"""The types of `std::tile` that a caller decides: a space with its levels, and an operand's store."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.check.context import Checker
from cubec.compiler.check.views import library_type
from cubec.compiler.types import Choice, Known, Type

# In the order of the enums in std/tile.
TAKERS = ("cubes", "planes", "units", "loop")
BOUNDARIES = ("zero", "clamp", "unchecked")
DELIVERIES = ("registers", "async", "tma")
# A depth that no plan has.
NEVER = 2**31


def option(value: Any) -> Choice:
    return Choice(0) if value is None else Choice(1, (value,))


# These have the fields of the structs of the same names, which say what each means.
class Axis(NamedTuple):
    name: str
    extent: Choice
    whole: int
    before: int = 0
    after: int = 0


class Level(NamedTuple):
    taker: Choice
    team: Choice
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
    checked: bool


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
    line_axis: int
    width: int
    boundary: Choice
    delivery: Choice
    packing: Choice
    run_depth: Choice
    is_plain: bool
    is_storable: bool
    writes: Writes


class Space(NamedTuple):
    """What is compiled in."""

    axes: tuple[Axis, ...]
    levels: tuple[Level, ...]
    stage_depth: int
    units: int


def _sizes(checker: Checker, *numbers: int) -> list[Known]:
    return [Known(checker.usize, number) for number in numbers]


def position_type(checker: Checker, space: Space) -> Type:
    return types.Tuple((checker.usize,) * len(space.levels[0].window))


def space_type(checker: Checker, space: Space, extents: Type) -> Type:
    """`extents` is the type of those that are passed at launch."""
    count = len(space.levels[0].window)

    def array(struct: str, values: tuple[Any, ...], *arguments: Known) -> Known:
        return Known(types.Array(library_type(checker, "tile::space", struct, *arguments), len(values)), values)

    sizes = _sizes(checker, count, len(space.axes), len(space.levels), space.stage_depth, space.units)
    arrays = array("Axis", space.axes), array("Level", space.levels, sizes[0])
    return library_type(checker, "tile::space", "Space", position_type(checker, space), extents, *sizes, *arrays)


def tile_type(checker: Checker, element: Type, space: Type, spec: Spec, view: Type) -> Type:
    """`view` is `()` for an operand with no memory."""
    rank = len(spec.dimensions)
    sizes = _sizes(checker, len(spec.dimensions[0].coefficients), rank)
    compiled_in = Known(library_type(checker, "tile::bound", "Spec", *sizes), spec)
    position = checker.usize if rank == 1 else types.Tuple((checker.usize,) * rank)
    store = library_type(checker, "tile::bound", "Bound", element, view, position, *sizes, compiled_in)
    return replace(library_type(checker, "tile::operand", "Tile", element), items=(store, space))
