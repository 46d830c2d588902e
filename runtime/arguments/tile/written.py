"""A plan and its operands as a TOML file or a mapping. The builder names its keys, and checks them."""

from __future__ import annotations

import ast
import hashlib
import operator
import os
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubec.compiler.check.modules import read_source
from cubec.compiler.check.tiles import TAKERS
from cubec.compiler.errors import LaunchError, advice_for
from cubec.compiler.targets import FEATURES, default_target
from cubec.compiler.types import Scalar
from cubec.runtime import parameters
from cubec.runtime.arguments.tile.builder import Arg, Launcher
from cubec.runtime.arguments.tile.refusal import Reason, Refusal, listed, one_of, text, whole_number
from cubec.runtime.arguments.tile.space import Level, Projection, Space, axis
from cubec.runtime.arguments.tile.stand_in import StandIn
from cubec.runtime.arguments.views import values_per_word
from cubec.runtime.arrays import dtypes

_SCHEDULE_KEYS = "levels", "units", "cubes"
_PLAN_KEYS = "space", "merged", *_SCHEDULE_KEYS, "features", "operands"
# These depend on the arrays or on the device, so they wait for those.
_LATER = Reason.GRID_LIMIT, Reason.CUBE_LIMIT, Reason.STAGE_LIMIT, Reason.WIDTH, Reason.DELIVERY, Reason.EXTENT
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}


class Schedule(NamedTuple):
    levels: tuple[Level, ...] = ()
    units: int | None = None
    # A count, or "processors".
    cubes: int | str | None = None
    # If it has any, it is only for a kernel whose first tile has a buffer of one of these.
    types: tuple[Scalar, ...] = ()


class Steps(NamedTuple):
    """What is written of one operand."""

    axes: tuple[str, ...] | None = None
    batches: tuple[str, ...] = ()
    gathered: tuple[Projection, ...] | None = None
    in_stride_order: bool = False
    # The axis and the extent of each dimension inside the stored tiles.
    tiled: tuple[tuple[str, int], ...] = ()
    vectorize: int | None = None
    or_narrower: bool = False
    boundary: str = "zero"
    any_extent: bool = False
    packed: str | None = None
    delivery: str | None = None
    # The type of an operand that has no memory.
    unbound: Scalar | None = None

    @property
    def fields(self) -> int:
        """How many values an element of its buffer holds."""
        return values_per_word(self.packed)

    @property
    def rank(self) -> int:
        """Of a buffer that has every batch."""
        return len(self.gathered or ()) + len(self.batches) + len(self.axes or ()) + len(self.tiled)

    def applied(self, arg: Arg) -> Arg:
        arg = arg.batches(*self.batches).boundary(self.boundary, any_extent=self.any_extent)
        arg = arg if self.axes is None else arg.axes(*self.axes)
        arg = arg if self.gathered is None else arg.gathered(*self.gathered)
        arg = arg.in_stride_order() if self.in_stride_order else arg
        arg = arg.tiled(*(name for name, _ in self.tiled)) if self.tiled else arg
        arg = arg if self.vectorize is None else arg.vectorize(self.vectorize, self.or_narrower)
        arg = arg if self.packed is None else arg.packed(self.packed)
        return arg if self.delivery is None else arg.delivery(self.delivery)


@dataclass(frozen=True, repr=False)
class WrittenPlan:
    """What `tile.load` gives, for a kernel's `.using(plan=...)`. Two that say the same are equal."""

    # None for one that the arguments give.
    extents: tuple[tuple[str, int | None], ...]
    merged: tuple[tuple[str, tuple[str, ...]], ...]
    # Each with the feature that a target needs for it. The last needs none.
    schedules: tuple[tuple[str | None, Schedule], ...]
    operands: tuple[tuple[str, Steps], ...]
    title: str = field(compare=False)

    @property
    def dynamic(self) -> list[str]:
        return [name for name, extent in self.extents if extent is None]

    @property
    def unbound(self) -> list[str]:
        return [name for name, steps in self.operands if steps.unbound]

    def space(self, found: Mapping[str, int]) -> Space:
        """`found` has the dynamic extents. A batch that it lacks is compiled in as 1."""
        space = Space(**{name: found.get(name, 1) if extent is None else extent for name, extent in self.extents})
        return space._of_any_size(*found).merged(**dict(self.merged))

    def launcher(self, found: Mapping[str, int], device: Any, first: Scalar | None) -> Launcher:
        """`first` is the type of the first tile's buffer."""
        offered = (each for need, each in self.schedules if need in (None, *device.features))
        levels, units, cubes, _ = next(each for each in offered if not each.types or first in each.types)
        count = device.processors if isinstance(cubes, str) else cubes
        return Launcher(self.space(found), levels, device, units, count)

    def lacking(self, tiles: Collection[str]) -> set[str]:
        return set(tiles) - dict(self.operands).keys()

    def binds(self, tiles: Collection[str]) -> bool:
        """Whether it is a plan for a kernel with these tiles."""
        return bool(tiles) and not self.lacking(tiles)

    def steps(self, name: str) -> Steps:
        operands = dict(self.operands)
        if name not in operands:
            advice = advice_for(name, operands, "it has")
            raise Refusal(Reason.UNLABELLED, f"`{name}` is a tile, and {self.title} has no such operand; {advice}")
        return operands[name]

    def __str__(self) -> str:
        """A digest of all that it says, for a tuning result."""
        said = repr((self.extents, self.merged, self.schedules, self.operands))
        return f"plan {hashlib.sha256(said.encode()).hexdigest()[:12]}"

    def __repr__(self) -> str:
        return f"<cubec plan of {', '.join(dict(self.operands))}, from {self.title}>"


def load(plan: str | os.PathLike[str] | Mapping[str, Any] | WrittenPlan) -> WrittenPlan:
    """Reads a plan from a TOML file, or from a mapping with the same keys."""
    if isinstance(plan, WrittenPlan):
        return plan
    if isinstance(plan, Mapping):
        return _Reader("the plan").plan(plan)
    if not isinstance(plan, str | bytes | os.PathLike):
        raise parameters.refusal("plan", "the name of a TOML file, a mapping, or what `tile.load` gives", plan)
    source = read_source(parameters.path("plan", plan))
    return parsed(source.name, source.text)


def parsed(title: str, toml: str) -> WrittenPlan:
    try:
        table = tomllib.loads(toml)
    except (ValueError, RecursionError) as error:
        raise Refusal(Reason.BAD_VALUE, f"{title} is not TOML: {error}") from None
    return _Reader(title).plan(table)


def _table(value: Any, known: Collection[str] | None = None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise parameters.refusal("it", "a table", value)
    for key in value:
        if known is not None and key not in known:
            raise Refusal(Reason.BAD_VALUE, f"there is no key `{key}`; {advice_for(key, known)}")
        text("a key", key)
    return value


def _list(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str | Mapping):
        raise parameters.refusal("it", "a list", value)
    return listed("it", value)


def _projection(written: Any, names: Collection[str]) -> Projection:
    def computed(node: ast.AST) -> Any:
        match node:
            case ast.Name(name):
                return axis(one_of("an axis", name, names, Reason.UNKNOWN_AXIS))
            case ast.Constant(int() as number):
                return whole_number("a number", number, 0)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](computed(left), computed(right))
            case ast.UnaryOp(sign, value) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](computed(value))
        raise SyntaxError

    if not isinstance(written, str) or written in names:
        return Projection.of(written)
    try:
        return Projection.of(computed(ast.parse(written.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        advice = 'write axes and whole numbers with +, -, * and a last //, as in "2*p + r - 1"'
        raise Refusal(Reason.BAD_VALUE, f"{parameters.shown(written)} is no coordinate; {advice}") from None


class _Reader:
    def __init__(self, title: str) -> None:
        self.title, self.path = title, list[str]()
        self.device: Any = StandIn(default_target("cuda"))

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """An error leaves the path where it arose."""
        self.path.append(key)
        yield
        self.path.pop()

    @contextmanager
    def tried(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if refusal.reason not in _LATER:
                raise

    def plan(self, given: Mapping[str, Any]) -> WrittenPlan:
        try:
            return self._plan(_table(given, _PLAN_KEYS))
        except LaunchError as error:
            place = f", at `{'.'.join(self.path)}`" * bool(self.path)
            message = f"{self.title}{place}: {str(error).replace('`it`', 'it')}"
            raise Refusal(getattr(error, "reason", Reason.BAD_VALUE), message) from None

    def _each(self, given: Mapping[str, Any], key: str, read: Callable[[str, Any], Any]) -> tuple[Any, ...]:
        """The entries of one table, each with its name."""
        entries = []
        with self.at(key):
            for name, value in _table(given.get(key, {})).items():
                with self.at(name):
                    entries.append((name, read(name, value)))
        return tuple(entries)

    def _plan(self, given: Mapping[str, Any]) -> WrittenPlan:
        extents = self._each(given, "space", lambda _, value: self._count(value, "dynamic", 0))
        extents = tuple((name, None if isinstance(extent, str) else extent) for name, extent in extents)
        merged = self._each(given, "merged", lambda _, parts: _list(parts))
        with self.at("space"):
            self.space = Space(**{name: 2 if extent is None else extent for name, extent in extents})
        with self.at("merged"):
            self.space = self.space.merged(**dict(merged))
        usual = self._schedule(given, Schedule())

        def special(feature: str, table: Any) -> Schedule:
            one_of("a feature", feature, FEATURES)
            return self._schedule(_table(table, (*_SCHEDULE_KEYS, "types")), usual)

        schedules = *self._each(given, "features", special), (None, usual)
        return WrittenPlan(extents, merged, schedules, self._each(given, "operands", self._steps), self.title)

    def _count(self, value: Any, word: str, lowest: int) -> int | str:
        if isinstance(value, str) and value == word:
            return word
        return whole_number(f'unless it is "{word}", it', value, lowest)

    def _schedule(self, given: Mapping[str, Any], schedule: Schedule) -> Schedule:
        if "types" in given:
            with self.at("types"):
                schedule = schedule._replace(
                    types=tuple(dtypes.parse(each, "a type") for each in _list(given["types"]))
                )
        if "units" in given:
            with self.at("units"):
                schedule = schedule._replace(units=whole_number("it", given["units"], 1))
        if "cubes" in given:
            with self.at("cubes"):
                schedule = schedule._replace(cubes=self._count(given["cubes"], "processors", 1))
        if "levels" in given:
            with self.at("levels"):
                schedule = schedule._replace(levels=tuple(map(self._level, _list(given["levels"]))))
                with self.tried():
                    Launcher(self.space, schedule.levels, self.device)
        return schedule

    def _level(self, given: Any) -> Level:
        takers = [key for key in _table(given, (*TAKERS, "ring")) if key in TAKERS]
        if len(takers) != 1:
            raise Refusal(Reason.BAD_VALUE, f"a level has one of {', '.join(TAKERS)}, as in {{ cubes = {{ m = 64 }} }}")
        with self.at(takers[0]):
            level = Level(takers[0], tuple(_table(given[takers[0]]).items()))
        with self.at("ring"):
            return level.in_ring(given["ring"]) if "ring" in given else level

    def _step(self, key: str, value: Any) -> Any:
        match key:
            case "axes" | "batches":
                return _list(value)
            case "gathered":
                return tuple(_projection(each, self.space.named) for each in _list(value))
            case "in_stride_order" | "or_narrower" | "any_extent":
                return parameters.flag("it", value)
            case "tiled":
                pairs = [pair for each in _list(value) for pair in _table(each).items()]
                return tuple((name, whole_number(f"the extent along `{name}`", each, 1)) for name, each in pairs)
            case "unbound":
                return dtypes.parse(value, "its type")
        return value

    def _steps(self, name: str, given: Any) -> Steps:
        launcher, steps = Launcher(self.space, (), self.device), Steps()
        for key, value in _table(given, Steps._fields).items():
            with self.at(key):
                steps = steps._replace(**{key: self._step(key, value)})
                steps.applied(launcher.unbound((), "u32", name=name))
        with self.tried():
            steps.applied(launcher.unbound((1,) * steps.rank, steps.unbound or "u32", name=name)).build_spec()
        return steps
