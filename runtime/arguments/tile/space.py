"""What a caller states: named axes, the levels that cut them, and projections from them to a buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Never

from cubec.compiler.check.tiles import TAKERS
from cubec.runtime.arguments.tile.refusal import Reason, Refusal, listed, one_of, require_named, text, whole_number

# A set of axes is a `u32` in a kernel.
MOST_AXES = 32
_LARGEST_TERM = 2**31 - 1
# Past any extent. It is a prime, so that no tile divides it.
_ANY_EXTENT = 2**61 - 1


@dataclass(frozen=True)
class Axis:
    name: str
    extent: int
    is_dynamic: bool = False
    # For a merged axis, the outermost first.
    parts: tuple[Axis, ...] = ()
    # Whether what is derived must hold for every extent, and not just for that of this launch.
    has_any_size: bool = False

    @property
    def largest(self) -> int:
        """The extent that decides which workers share an element."""
        if self.parts:
            return prod(part.largest for part in self.parts)
        return _ANY_EXTENT if self.has_any_size else self.extent


@dataclass(init=False, repr=False, unsafe_hash=True)
class Space:
    """Named axes with their extents, which are compiled in unless `dynamic` says otherwise."""

    axes: tuple[Axis, ...]

    def __init__(self, /, *unnamed: object, **extents: int) -> None:
        require_named(unnamed, "Space(m=200)")
        self._set([Axis(name, whole_number(f"the extent of `{name}`", each, 0)) for name, each in extents.items()])

    def _set(self, axes: Sequence[Axis]) -> Space:
        self.axes = tuple(axes)
        # Those that levels cut come first, and then the parts of the merged ones.
        every = [*axes, *(part for axis in axes for part in axis.parts)]
        self.named = {axis.name: axis for axis in every}
        self.wholes = {part.name: axis.name for axis in axes for part in (axis, *axis.parts)}
        if not 1 <= len(every) <= MOST_AXES:
            raise Refusal(Reason.BAD_VALUE, f"a space has 1 to {MOST_AXES} axes, not {len(every)}")
        if len(self.named) < len(every):
            raise Refusal(Reason.BAD_VALUE, f"two axes of {self} have one name; rename one")
        return self

    def dynamic(self, *names: str) -> Space:
        """With these extents, or all of them, passed at launch, so that one kernel serves every size."""
        chosen = {one_of("a dynamic axis", name, self.named, Reason.UNKNOWN_AXIS) for name in names} or set(self.named)

        def changed(axis: Axis, is_chosen: bool) -> Axis:
            is_chosen |= axis.name in chosen
            parts = tuple(changed(part, is_chosen) for part in axis.parts)
            is_dynamic = is_chosen or axis.is_dynamic or any(part.is_dynamic for part in parts)
            return replace(axis, is_dynamic=is_dynamic, parts=parts)

        return object.__new__(Space)._set([changed(axis, False) for axis in self.axes])

    def _of_any_size(self, *names: str) -> Space:
        """With these axes dynamic, and counted as large at every launch. They are not merged yet."""
        axes = [Axis(each.name, each.extent, True, (), True) if each.name in names else each for each in self.axes]
        return object.__new__(Space)._set(axes)

    def merged(self, /, *unnamed: object, **groups: Sequence[str]) -> Space:
        """With each group of axes as one, the last running fastest. Levels cut it, and operands name its parts."""
        require_named(unnamed, 'merged(rows=["n", "p"])')
        axes = list(self.axes)
        for name, given in groups.items():
            group = listed(f"the parts of `{name}`", given)
            free = {axis.name: axis for axis in axes if not axis.parts}
            parts = tuple(free[one_of(f"a part of `{name}`", part, free, Reason.UNKNOWN_AXIS)] for part in group)
            if not parts:
                raise Refusal(Reason.BAD_VALUE, f"`{name}` merges no axes; name at least one")
            whole = Axis(name, prod(part.extent for part in parts), any(part.is_dynamic for part in parts), parts)
            axes = [whole if axis is parts[0] else axis for axis in axes if axis is parts[0] or axis not in parts]
        return object.__new__(Space)._set(axes)

    def __repr__(self) -> str:
        return f"Space({', '.join(f'{axis.name}={axis.extent}' for axis in self.axes)})"


@dataclass(frozen=True)
class Level:
    """A cut of a box into tiles, and who takes them. An axis that it does not name stays whole."""

    taker: str
    tiles: tuple[tuple[str, int], ...]
    stages: int = 2

    def __post_init__(self) -> None:
        one_of("the taker of a level", self.taker, TAKERS)
        object.__setattr__(self, "tiles", _by_axis("the tile", self.tiles, 1))
        object.__setattr__(self, "stages", whole_number("the stages of a ring", self.stages, 1, 64))

    def in_ring(self, stages: int) -> Level:
        """For a loop: how many stages its ring has. The default is 2."""
        if self.taker != "loop":
            raise Refusal(Reason.BAD_VALUE, f"only a loop has a ring, and this level is for {self.taker}")
        return replace(self, stages=stages)


def _by_axis(what: str, pairs: Any, lowest: int) -> tuple[tuple[str, int], ...]:
    numbers = {}
    for pair in listed(f"{what} of each axis", pairs):
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise Refusal(Reason.BAD_VALUE, f"{what} of an axis must be a pair of its name and a number")
        name = text("the name of an axis", pair[0])
        numbers[name] = int(whole_number(f"{what} of `{name}`", pair[1], lowest, _LARGEST_TERM))
    return tuple(numbers.items())


def _level(taker: str, unnamed: tuple[Any, ...], tiles: Mapping[str, int]) -> Level:
    require_named(unnamed, f"tile.{taker}(m=64)")
    return Level(taker, tuple(tiles.items()))


def cubes(*unnamed: object, **tiles: int) -> Level:
    """Each cube takes a tile of this size."""
    return _level("cubes", unnamed, tiles)


def planes(*unnamed: object, **tiles: int) -> Level:
    """The planes of a cube share out tiles of this size."""
    return _level("planes", unnamed, tiles)


def units(*unnamed: object, **tiles: int) -> Level:
    """The units of a cube, or of a plane, share out tiles of this size."""
    return _level("units", unnamed, tiles)


def loop(*unnamed: object, **tiles: int) -> Level:
    """Whoever has the box takes all of its tiles in turn."""
    return _level("loop", unnamed, tiles)


@dataclass(frozen=True)
class Projection:
    """A coordinate in a buffer: `(sum of coefficient * axis + offset) // divisor`. Make one from `tile.axis`."""

    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0
    divisor: int = 1
    # Within a stored block: the remainder by this many.
    modulus: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", _by_axis("the coefficient", self.terms, -_LARGEST_TERM))
        object.__setattr__(self, "offset", _term("an offset", self.offset))
        object.__setattr__(self, "divisor", whole_number("a divisor", self.divisor, 1, _LARGEST_TERM))
        object.__setattr__(self, "modulus", whole_number("a modulus", self.modulus, 0, _LARGEST_TERM))

    @staticmethod
    def of(value: Any) -> Projection:
        if isinstance(value, Projection):
            return value
        return axis(value) if isinstance(value, str) else Projection((), value)

    @property
    def label(self) -> str | None:
        """The axis, if the coordinate is just that."""
        is_plain = len(self.terms) == 1 and (self.terms[0][1], self.offset, self.divisor, self.modulus) == (1, 0, 1, 0)
        return self.terms[0][0] if is_plain else None

    def _undivided(self) -> Projection:
        if self.divisor != 1:
            raise Refusal(Reason.BAD_VALUE, f"nothing can follow the division in `{self}`; divide last")
        return self

    def _number(self, verb: str, other: Any) -> Any:
        if isinstance(other, Projection):
            raise Refusal(Reason.BAD_VALUE, f"`{self}` can be {verb} only by a whole number, not by `{other}`")
        return other

    def __add__(self, other: Any) -> Projection:
        terms, added = dict(self._undivided().terms), Projection.of(other)._undivided()
        for name, coefficient in added.terms:
            terms[name] = terms.get(name, 0) + coefficient
        kept = tuple(term for term in terms.items() if term[1])
        return Projection(kept, self.offset + added.offset)

    def __mul__(self, other: Any) -> Projection:
        factor = _term("a coefficient", self._number("multiplied", other))
        terms = tuple((name, each * factor) for name, each in self._undivided().terms if factor)
        return Projection(terms, self.offset * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Projection:
        return self * -1

    def __sub__(self, other: Any) -> Projection:
        return self + -Projection.of(other)

    def __rsub__(self, other: Any) -> Projection:
        return -self + Projection.of(other)

    def __floordiv__(self, divisor: Any) -> Projection:
        return replace(self, divisor=self.divisor * whole_number("a divisor", self._number("divided", divisor), 1))

    def _refuse(self, other: Any) -> Never:
        advice = "it can be added to, multiplied by a whole number, and last divided by one with `//`"
        raise Refusal(Reason.BAD_VALUE, f"`{self}` has no such operation; {advice}")

    __truediv__ = __rtruediv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = _refuse

    def __str__(self) -> str:
        terms = [{1: name, -1: f"-{name}"}.get(each, f"{each}*{name}") for name, each in self.terms]
        terms += [str(self.offset)] * bool(self.offset or not terms)
        text = " + ".join(terms).replace("+ -", "- ")
        if self.divisor != 1:
            text = f"({text}) // {self.divisor}" if len(terms) > 1 else f"{text} // {self.divisor}"
        return f"{text} % {self.modulus}" if self.modulus else text


def _term(what: str, value: Any) -> int:
    return whole_number(what, value, -_LARGEST_TERM, _LARGEST_TERM)


def axis(name: str) -> Projection:
    """An axis to compute with, as in `2 * tile.axis("p") + "r" - 1`."""
    return Projection(((name, 1),))
