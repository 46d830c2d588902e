"""What the check for wrapped positions knows of a value: how it was made, and what it is in one example of a launch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial, reduce
from typing import Any, NamedTuple

from cubec.compiler import arithmetic, typed, types

# In an example, each size or scalar argument is one of these.
_SMALL, _LARGE = 2, 1000
# No offset is this large, so it is a hash's constant, or one that stands for "none".
_HUGE = 1 << 24
# Only the latest are followed, so that a long run of early exits stays quick to check.
_MOST_TESTS = 8


class Origin(IntEnum):
    """What a value comes from. The last of its operands' origins is its own."""

    CONSTANT, EXTENT, ARGUMENT, POSITION, DATA, HASH = range(6)


@dataclass(eq=False)
class Value:
    origin: Origin
    # A row of `ops.OPERATIONS`, or "constant", "position", "counter", "size" or "flag". It may be unknown.
    operation: str = ""
    operands: tuple[Value, ...] = ()
    scalar: types.Scalar | None = None
    number: Any = None
    # Of a tuple, a struct, an enum or an array.
    items: tuple[Value, ...] | None = None
    # The values whose wrapping it would keep: the terms of a sum, or what a variable may hold. It grows in a loop.
    terms: list[Value] = field(default_factory=list)
    # The subtraction or the cast that made it, if that can take it below zero.
    source: typed.Expression | None = None
    may_wrap: bool = False
    is_power_of_two: bool = False
    # The suspect operations whose results are in it, each with the conditions under which it is.
    pending: frozenset[tuple[Suspect, frozenset[Guard]]] = frozenset()
    # Unless these hold it is zero, as a mask is, or a place past an edge, where a write is dropped too.
    zero_unless: tuple[Guard, ...] = ()

    def closure(self, edges: str) -> Iterator[Value]:
        seen, waiting = {self}, [self]
        while waiting:
            yield (value := waiting.pop())
            waiting += (new := [each for each in getattr(value, edges) if each not in seen])
            seen.update(new)

    @property
    def leaves(self) -> set[Value]:
        return {it for it in self.closure("operands") if it.origin and (it.operation == "counter" or not it.operands)}


class Guard(NamedTuple):
    condition: Value
    holds: bool


@dataclass(eq=False)
class Suspect:
    """An operand that may have wrapped, of an operation that would then be wrong."""

    expression: typed.Expression
    name: str
    position: int
    operand: Value
    # Where the operand is a remainder's dividend.
    divisor: Value | None
    guards: tuple[Guard, ...]
    calls: tuple[typed.Call, ...]


class Example:
    """The first unit of a launch, in the first or the last round of each loop. Sums are exact, and may be negative."""

    def __init__(self, is_last: bool, flags: bool, large: set[Value] | None = None) -> None:
        """`flags` is each `bool` that the caller passes. All sizes are large, or only those given."""
        self.is_last, self.flags, self.large = is_last, flags, large
        self.known: dict[Value, Any] = {}

    def __getitem__(self, value: Value) -> Any:
        """None where the example does not tell."""
        if value not in self.known:
            self.known[value] = self._computed(value)
        return self.known[value]

    def held(self, value: Value) -> Any:
        """As its type holds it."""
        number = self[value]
        is_integer = number is not None and value.scalar and value.scalar.is_integer
        return arithmetic.wrap(value.scalar, number) if is_integer and value.scalar else number

    def passes(self, guard: Guard) -> bool:
        return self[guard.condition] is guard.holds

    def _computed(self, value: Value) -> Any:
        name, scalar = value.operation, value.scalar
        if name in ("", "constant") or scalar is None or scalar.is_float:
            return value.number
        if name == "position":
            return 0
        if name == "flag":
            return self.flags
        if name == "size":
            return _LARGE if self.large is None or value in self.large else _SMALL
        held = [self.held(each) for each in value.operands]
        if name == "select" and held[0] is not None:
            return self[value.operands[1 if held[0] else 2]]
        if scalar is types.BOOL and name in ("and", "or") and (name == "or") in held:
            return name == "or"
        if None in held:
            return None
        if name == "counter":
            start, last, step = held
            return start + max(last - start, 0) // max(step, 1) * step * self.is_last
        if value.terms:
            exact = [self[each] for each in value.operands]
            return exact[0] - exact[1] if name == "sub" else math.prod(exact) if name == "mul" else sum(exact)
        source = value.operands[0].scalar
        return arithmetic.apply(name, scalar, source, held) if source and not source.is_float else None


def made_of(parts: Iterable[Value], least: Origin = Origin.CONSTANT) -> Value:
    parts = list(parts)
    ways: dict[Suspect, set[frozenset[Guard]]] = {}
    for suspect, guards in (each for part in parts for each in part.pending):
        ways.setdefault(suspect, set()).add(guards)
    pending = frozenset((suspect, _as_one(own)) for suspect, own in ways.items())
    return Value(max([least, *(each.origin for each in parts)]), pending=pending)


def _as_one(ways: set[frozenset[Guard]]) -> frozenset[Guard]:
    """Kept apart, they would double at each branch."""
    common = frozenset.intersection(*ways)
    rests = {each - common for each in ways}
    if not all(rests) or any(frozenset([Guard(it.condition, not it.holds)]) in rests for it, *no in rests if not no):
        return common
    return common | {either(rests)}


def either(paths: Iterable[Iterable[Guard]]) -> Guard:
    """That all the guards of some path pass."""
    tests = ([each if holds else logic("not", each) for each, holds in own] for own in paths)
    wholes = (reduce(partial(logic, "and"), each, constant(True, types.BOOL)) for each in tests)
    return Guard(reduce(partial(logic, "or"), wholes), True)


def one_of(options: Sequence[Value]) -> Value:
    if all(each is options[0] for each in options):
        return options[0]
    if all(each.items is not None and len(each.items) == len(options[0].items or ()) for each in options):
        return grouped(map(one_of, zip(*(each.items or () for each in options), strict=True)))
    return keeping(made_of(options), options)


def keeping(value: Value, terms: Sequence[Value]) -> Value:
    value.terms, value.may_wrap = list(terms), any(each.may_wrap for each in terms)
    return value


def grouped(items: Iterable[Value]) -> Value:
    items = tuple(items)
    return replace(keeping(made_of(items), items), items=items)


def constant(number: object, scalar: types.Scalar | None) -> Value:
    if isinstance(number, tuple):
        return Value(Origin.HASH if any(constant(each, None).origin for each in number) else Origin.CONSTANT)
    if not isinstance(number, int):
        return Value(Origin.CONSTANT)
    value = Value(Origin.HASH if abs(number) >= _HUGE else Origin.CONSTANT, "constant", (), scalar, number)
    value.is_power_of_two = number > 0 and number.bit_count() == 1
    return value


def logic(name: str, *operands: Value) -> Value:
    return Value(max(each.origin for each in operands), name, operands, types.BOOL)


def under(value: Value, guards: Sequence[Guard]) -> Value:
    """With its pending results used only under these guards."""
    if not value.pending:
        return value
    if value.items is not None:
        return grouped(under(each, guards) for each in value.items)

    def standing_for(guard: Guard, suspect: Suspect) -> list[frozenset[Guard]]:
        """A test of the wrong result itself says nothing, but what is joined to it with `&&` does."""
        return [own for it, own in guard.condition.pending if it is suspect] or [frozenset([guard])]

    pending = (
        (it, own.union(*(each for guard in guards for each in standing_for(guard, it)))) for it, own in value.pending
    )
    return replace(value, pending=frozenset(pending))


def decided(value: Value, guards: Sequence[Guard]) -> Value:
    """With what is pending in the conditions that lead to it."""
    tests = [under(each, guards) for each in [it.condition for it in guards if it.condition.pending][-_MOST_TESTS:]]
    if tests and value.items is not None:
        return grouped(decided(each, guards) for each in value.items)
    return replace(value, pending=made_of([value, *tests]).pending) if tests else value


def inside(indices: Iterable[Value]) -> tuple[Guard, ...]:
    """For those that go below zero, that they do not."""
    axes = [axis for index in indices for axis in index.items or [index] if axis.may_wrap]
    below = [axis for axis in axes if any((Example(is_last, True)[axis] or 0) < 0 for is_last in (False, True))]
    return tuple(Guard(logic("lt", axis, constant(_HUGE - 1, axis.scalar)), True) for axis in below)


def compared(value: Value) -> Value:
    """A quotient of a wrapped position is as far past any bound as that is, which is how a test rejects both."""
    if value.operation != "div":
        return value
    return replace(value, pending=frozenset(it for it in value.pending if it[0].operand is not value.operands[0]))


def goes_below_zero(operand: Value, guards: frozenset[Guard], examples: list[Example]) -> bool:
    """Whether it does in one of the examples, with the guards passed, whatever the sizes. `i + n - 1` does not."""
    sizes = [each for each in operand.closure("operands") if each.operation == "size"]
    for example in examples:
        if (example[operand] or 0) < 0 and all(map(example.passes, guards)):
            others = (Example(example.is_last, example.flags, large) for large in (set(), *({each} for each in sizes)))
            if all((other[operand] or 0) < 0 for other in others):
                return True
    return False
