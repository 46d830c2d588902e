"""What the generator knows at one point of a program: its choices, its types, and what is in scope."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple, TypeVar

from cubec.compiler import types
from cubec.compiler.types import Scalar, Type

from .tree import Code, replaceable
from .values import USIZE

Option = TypeVar("Option")


class Variable(NamedTuple):
    text: str
    type: Type
    mutable: bool


class Helper(NamedTuple):
    name: str
    parameters: list[Type]
    result: Type


class Declaration(NamedTuple):
    name: str
    qualified_name: str = ""
    wrapped: None = None


@dataclass
class Scope:
    variables: list[Variable] = field(default_factory=list)
    # The labels of the loops that may be left from here.
    loops: tuple[str, ...] = ()
    # What `return` gives, where it may be used.
    result: Type | None = None
    # Whether every unit of the cube gets here together, so that a barrier may stand here.
    uniform: bool = False
    # Integers that every unit agrees on.
    uniform_values: tuple[str, ...] = ()
    # Statements that may stand anywhere, given an index and a `u32`.
    updates: tuple[str, ...] = ()
    depth: int = 0


class Choices:
    """Of every choice the first option is the simplest, which is what lets Hypothesis shrink."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self._numbers = itertools.count()

    def below(self, count: int) -> int:
        return self.random.randrange(count)

    def one_in(self, count: int) -> bool:
        return self.below(count) == count - 1

    def pick(self, options: Sequence[Option]) -> Option:
        return options[self.below(len(options))]

    def first_that_fits(self, table: Sequence[tuple[int, Callable[..., Option | None]]], *arguments: object) -> Option:
        """Calls a rule, picked by weight. A rule that does not apply gives None; the first always applies."""
        rules = [rule for weight, rule in table for _ in range(weight)]
        while (result := self.pick(rules)(self, *arguments)) is None:
            pass
        return result

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


class Context(Choices):
    has_barriers = True

    def __init__(self, random: Random, wide: Set[str]) -> None:
        super().__init__(random)
        self.all_scalars = [types.I32, types.U32, types.F32, USIZE]
        self.all_scalars += [each for each in types.SCALARS.values() if each.bits < 32]
        self.all_scalars += [types.I64, types.U64] * ("i64" in wide) + [types.F64] * (2 * ("f64" in wide))
        self.scalars = self.all_scalars
        self.scope = Scope()
        self.items: list[Code] = []
        self.helpers: list[Helper] = []
        # Types that the program has used. Picking them again lets values flow into each other.
        self.used_types: list[Type] = []
        self.fuel = 0

    def define(self, item: Code) -> None:
        self.items.append(replaceable(item, ""))

    @contextmanager
    def nested(self, **changes: object) -> Iterator[None]:
        outer = self.scope
        inner = {"variables": list(outer.variables), "depth": outer.depth + 1, "uniform": False, **changes}
        self.scope = replace(outer, **inner)
        yield
        self.scope = outer

    def scalar_type(self, fits: Callable[[Scalar], bool] = lambda _: True) -> Scalar:
        return self.pick([each for each in self.scalars if fits(each)] or list(filter(fits, self.all_scalars)))

    def integer_type(self) -> Scalar:
        return self.scalar_type(lambda each: each.is_integer)

    def line_type(self, element: Scalar) -> types.Line:
        return types.Line(element, self.pick([2, 4, 2, 4, 2, 4, 2, 4, 1, 1, 8, 16]))

    def any_type(self, depth: int = 2) -> Type:
        kind = self.below(16 if depth else 9)
        if kind < 7:
            return self.scalar_type()
        if kind >= 13 and (earlier := [each for each in self.used_types if each.depth <= depth + 1]):
            return self.pick(earlier)
        self.used_types.append(self.line_type(self.scalar_type()) if kind < 9 else self._aggregate(kind, depth - 1))
        return self.used_types[-1]

    def _aggregate(self, kind: int, depth: int) -> Type:
        if kind > 11:
            return types.Array(self.any_type(depth), 1 + self.below(4))
        items = self.any_type(depth), self.any_type(0)
        if kind == 9:
            return types.Tuple(items)
        name = self.fresh("Record" if kind == 10 else "Either")
        if kind == 10:
            self.define(f"struct {name} {{ a: {items[0]}, b: {items[1]} }}\n")
            return types.Struct(Declaration(name), (), ("a", "b"), items)
        payloads = [(), items[:1], items[1:] * 2]
        first = self.below(3)
        variants = [types.Variant("ABC"[at], (), payloads[(first + at) % 3], at) for at in range(3)]
        self.define(f"enum {name} {{ {', '.join(each.name + listed(each.items) for each in variants)} }}\n")
        return types.Enum(Declaration(name), (), tuple(variants))


def listed(items: Sequence[object]) -> str:
    """A variant's payload."""
    return f"({', '.join(map(str, items))})" if items else ""
