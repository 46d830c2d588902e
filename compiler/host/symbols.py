"""Symbols stand for the numbers of a call, and note in a trace what is computed from them.

A symbol usually has an example: its value in the call that is being traced. Whenever Python needs more than
arithmetic, as for `if`, `int` or `hash`, the example answers, and the trace gets a guard: it holds only for calls that
would answer alike. An export traces with no examples, so the rules that it runs cannot branch on a symbol.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

UNKNOWN: Any = object()
# Every address is known modulo this as early as the sizes are.
ALIGNMENT = 16
# A longer trace comes from a loop, and would not pay for its compilation.
_MOST_STEPS = 20_000
_TESTS = "eq", "lt", "le", "not", "and", "or"
_COMPARED = int, bool, str, MethodType, BuiltinMethodType
_Bounds = tuple[float, float]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "eq", "lt", "le")},
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "gcd": math.gcd,
    "select": lambda test, if_true, if_false: if_true if test else if_false,
    "tuple": lambda *items: items,
    "item": operator.getitem,
    "attribute": getattr,
    "call": lambda function, *arguments: function(*arguments),
}


class Stage(IntEnum):
    """When a symbol's value is worked out."""

    # Once for each new combination of shapes, strides and alignments.
    SIZES = 0
    # On every call, before anything has been done.
    CALL = 1
    # On every call, once all guards have held.
    EFFECTS = 2


class Guard(NamedTuple):
    symbol: Symbol
    expected: Any


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, numbers.Real)


def _binary(operation: str, *function: Any) -> tuple[Callable[[Symbol, Any], Any], Callable[[Symbol, Any], Any]]:
    def combined(*operands: Any) -> Any:
        if all(isinstance(each, numbers.Real) for each in operands):
            return apply(operation, *function, *operands)
        return FUNCTIONS[operation](*function, *[pinned(each) if is_symbol(each) else each for each in operands])

    return combined, lambda self, other: combined(other, self)


def _of_plain_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(pinned(self), *others)


class Symbol:
    __slots__ = "bounds", "example", "kind", "known", "low_bits", "operands", "operation", "stage", "trace"
    # Makes NumPy's scalars leave their operators to ours.
    __array_ufunc__ = None

    def __init__(self, trace: Trace, operation: str, operands: Sequence[Any], stage: Stage, example: Any) -> None:
        self.trace, self.operation, self.operands, self.stage, self.example = trace, operation, operands, stage, example
        self.kind: type = type(example) if example is not UNKNOWN else bool if operation in _TESTS else int
        self.bounds: _Bounds = (0, 1) if self.kind is bool else (-math.inf, math.inf)
        # The constant or the other symbol that a guard has shown it to equal.
        self.known: Any = UNKNOWN
        # For an address: what it is modulo `ALIGNMENT`.
        self.low_bits: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes a symbol for the kind of number that it stands for."""
        return self.kind if self.operation == "alias" or issubclass(self.kind, numbers.Real) else Symbol

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __truediv__, __rtruediv__ = _binary("truediv")
    __mod__, __rmod__ = _binary("mod")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __lshift__, __rlshift__ = _binary("call", operator.lshift)
    __rshift__, __rrshift__ = _binary("call", operator.rshift)
    __pow__, __rpow__ = _binary("call", operator.pow)
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")

    def __eq__(self, other: Any) -> Any:
        is_comparable = type(other) is Symbol or isinstance(other, numbers.Real) or self.__class__ is Symbol
        return apply("eq", self, other) if is_comparable else pinned(self) == other if _is_array(other) else False

    def __ne__(self, other: Any) -> Any:
        return pinned(self) != other if _is_array(other) else apply("not", self == other)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return apply("max", self, -self) if is_integer(self) else apply("call", abs, self)

    def __getitem__(self, at: Any) -> Any:
        return apply("item", self, at)

    def __iter__(self) -> Iterator[Any]:
        """Of a tuple whose length never changes."""
        return map(self.__getitem__, range(len(self.example)))

    def bit_length(self) -> Any:
        return apply("call", int.bit_length, self)

    def __bool__(self) -> bool:
        return bool(pinned(self if self.kind is bool else self != 0))

    __index__, __int__, __float__, __hash__, __repr__, __format__ = map(
        _of_plain_value, (operator.index, int, float, hash, repr, format)
    )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (pinned(self),)


class Trace:
    def __init__(self, is_exported: bool = False) -> None:
        self.is_exported = is_exported
        # In the order in which they arose.
        self.steps: list[Symbol | Guard] = []
        # Then it serves no later call, and its symbols act as their examples.
        self.is_abandoned = self.is_never_repeatable = False
        self.is_closed = False
        self._shared: dict[tuple[Any, ...], Symbol] = {}

    def input(self, name: str, stage: Stage, example: Any = UNKNOWN, bounds: _Bounds | None = None) -> Any:
        """`name` is how the printed program spells it."""
        symbol = self.append("input", (name,), stage, example)
        symbol.bounds = bounds or symbol.bounds
        return symbol

    def append(self, operation: str, operands: Sequence[Any], stage: Stage, example: Any) -> Symbol:
        self.steps.append(symbol := Symbol(self, operation, operands, stage, example))
        self.is_abandoned |= len(self.steps) > _MOST_STEPS and not self.is_exported
        return symbol

    def shared(self, operation: str, operands: Sequence[Any], stage: Stage = Stage.SIZES) -> Symbol:
        """The one symbol for this operation."""
        key = operation, *[(type(each), each) if type(each) in _COMPARED else id(each) for each in operands]
        if key not in self._shared:
            examples = [each.example if type(each) is Symbol else each for each in operands]
            is_known = all(each is not UNKNOWN for each in examples)
            stage = max([stage, *(each.stage for each in operands if type(each) is Symbol)])
            example = FUNCTIONS[operation](*examples) if is_known else UNKNOWN
            self._shared[key] = self.append(operation, operands, stage, example)
        return self._shared[key]

    def statement(self, verb: str, *operands: Any) -> None:
        """In an export: something for the printed launcher to do."""
        self.append("effect", (verb, *map(resolved, operands)), Stage.SIZES, UNKNOWN)

    @contextmanager
    def branch(self, test: Any) -> Iterator[None]:
        """In an export: steps that run only if the test holds. What they compute or learn ends with them."""
        self.statement("if", test)
        shared, facts = dict(self._shared), [(e, e.known, e.bounds) for e in self.steps if type(e) is Symbol]
        learn(resolved(test), True)
        yield
        self._shared = shared
        for symbol, known, bounds in facts:
            symbol.known, symbol.bounds = known, bounds
        self.statement("end")

    def close(self) -> None:
        """Lets go of the examples, which may be arrays, since a cache may have kept a pinned symbol."""
        for step in self.steps:
            if type(step) is Symbol:
                step.example, step.operands = UNKNOWN, ()
        self.steps, self._shared, self.is_closed = [], {}, True


def resolved(value: Any) -> Any:
    """With what the guards so far have shown. A tuple or a list that holds symbols becomes one."""
    while type(value) is Symbol and value.known is not UNKNOWN:
        value = value.known
    if type(value) is Symbol:
        assert not value.trace.is_closed, "a symbol has outlived its trace"
        if not value.trace.is_abandoned:
            return value
        # For a cache that keeps it after the trace is closed.
        value.known = value.example
        return value.known
    return apply("tuple", *value) if type(value) in (tuple, list) else value


def is_symbol(value: object) -> bool:
    return type(value) is Symbol


def retyped(symbol: Any, kind: type) -> Any:
    """The same number, which `isinstance` takes for another kind."""
    alias = Symbol(symbol.trace, "alias", (), symbol.stage, None)
    alias.kind, alias.known = kind, symbol
    return alias


def pinned(value: Any) -> Any:
    """The plain value, under a guard. A tuple's items are pinned together, which leaves one guard to fail."""
    symbol = resolved(value)
    if type(symbol) is not Symbol:
        return symbol
    example = symbol.example
    assert example is not UNKNOWN, "a rule that is exported cannot branch on its arguments"
    if symbol.stage is Stage.EFFECTS:
        symbol.trace.is_abandoned = True
    elif isinstance(example, float):
        # Equality takes -0.0 for 0.0, and no NaN for itself.
        pinned(apply("call", float.hex, symbol))
    else:
        symbol.trace.steps.append(Guard(symbol, example))
    learn(symbol, example)
    return example


def learn(value: Any, known: Any) -> None:
    """Notes what a guard or a requirement has shown, so that later steps can fold."""
    if type(value) is not Symbol or value.known is not UNKNOWN:
        return
    value.known, operation, operands = known, value.operation, value.operands
    if type(known) is Symbol:
        known.bounds = max(known.bounds[0], value.bounds[0]), min(known.bounds[1], value.bounds[1])
    elif operation == "tuple":
        for each, item in zip(operands, known, strict=True):
            learn(each, item)
    elif value.kind is bool and (operation, known) in (("not", True), ("not", False), ("and", True), ("or", False)):
        for each in operands:
            learn(each, known != (operation == "not"))
    elif operation in ("eq", "lt", "le") and all(map(is_integer, operands)):
        _learn_comparison(operation, known, *map(resolved, operands))


def _learn_comparison(operation: str, holds: bool, left: Any, right: Any) -> None:
    if operation != "eq":
        smaller, larger, gap = (left, right, operation == "lt") if holds else (right, left, operation == "le")
        (low, high), (other_low, other_high) = _bounds_of(smaller), _bounds_of(larger)
        _narrow(smaller, low, min(high, other_high - gap))
        _narrow(larger, max(other_low, low + gap), other_high)
    elif holds and left is not right:
        early, late = sorted((left, right), key=lambda each: each.stage if type(each) is Symbol else -1)
        learn(late, early)
    elif not holds and type(right) is not Symbol:
        low, high = _bounds_of(left)
        _narrow(left, low + (low == right), high - (high == right))


def _narrow(value: Any, low: float, high: float) -> None:
    if type(value) is Symbol:
        value.bounds = low, high


def is_integer(value: Any) -> bool:
    return issubclass(value.kind if type(value) is Symbol else type(value), int)


def _bounds_of(value: Any) -> _Bounds:
    return value.bounds if type(value) is Symbol else (value, value)


def apply(operation: str, *given: Any) -> Any:
    operands = [resolved(each) for each in given]
    trace = next((each.trace for each in operands if type(each) is Symbol), None)
    if trace is None:
        return FUNCTIONS[operation](*operands)
    if operation in ("tuple", "call", "attribute", "item") or not all(map(is_integer, operands)):
        return resolved(trace.shared(operation, operands))
    if operation in ("add", "mul", "eq", "and", "or", "min", "max", "gcd") and type(operands[0]) is not Symbol:
        operands.reverse()
    if (simpler := _simplified(operation, *operands)) is not UNKNOWN:
        return simpler
    low, high = _bounds(operation, *map(_bounds_of, operands))
    if low == high:
        return bool(low) if operation in ("eq", "lt", "le") else int(low)
    symbol = trace.shared(operation, operands)
    symbol.bounds = max(low, symbol.bounds[0]), min(high, symbol.bounds[1])
    return resolved(symbol)


def _address_parts(value: Any) -> tuple[Symbol, Any] | None:
    """An address is always an array's own plus one offset, so that its alignment and its distances are sizes."""
    if type(value) is not Symbol:
        return None
    base, offset = value.operands if value.operation == "add" else (value, 0)
    return (base, offset) if type(base) is Symbol and base.low_bits is not None else None


def _simplified(operation: str, left: Any, right: Any = None, third: Any = None) -> Any:
    constant = None if type(right) is Symbol else right
    if address := _address_parts(left):
        base, offset = address
        if operation == "sub" and (other := _address_parts(right)) and (base is not left or other[0] is not right):
            return base - other[0] + (offset - other[1])
        if operation in ("add", "sub") and base is not left:
            return base + apply(operation, offset, right)
        if operation == "sub" and not _address_parts(right):
            return base + -right
        if operation in ("mod", "gcd") and constant and ALIGNMENT % constant == 0:
            return apply(operation, base.low_bits + offset, constant)
    is_scaled = type(left) is Symbol and left.operation == "mul" and type(left.operands[1]) is int
    match operation:
        case "add" if _address_parts(right) and not address:
            return right + left
        case "add" | "sub" if constant == 0 and left.kind is not bool:
            return left
        case "gcd" if constant == 0 and left.bounds[0] >= 0:
            return left
        case "mul" | "floordiv" if constant == 1 and left.kind is not bool:
            return left
        case "floordiv" | "mod" if is_scaled and constant and left.operands[1] % constant == 0:
            return left.operands[0] * (left.operands[1] // constant) if operation == "floordiv" else 0
        case "mod" if _bounds_of(left)[0] >= 0 and _bounds_of(left)[1] < _bounds_of(right)[0]:
            return left
        case "sub" | "lt" | "eq" | "le" if left is right:
            return FUNCTIONS[operation](0, 0)
        case "and" | "or" if left is right:
            return left
        case "and" | "or" if type(right) is bool and left.kind is bool:
            return left if right == (operation == "and") else right
        case "not" if left.operation == "not" and left.operands[0].kind is bool:
            return resolved(left.operands[0])
        case "min" | "max":
            for one, another in (left, right), (right, left):
                if one is another or _bounds_of(one)[1] <= _bounds_of(another)[0]:
                    return one if operation == "min" else another
        case "select" if type(left) is not Symbol or right is third:
            return right if type(left) is Symbol or left else third
    return UNKNOWN


def _bounds(operation: str, left: _Bounds, right: _Bounds = (0, 0), third: _Bounds = (0, 0)) -> _Bounds:
    (low, high), (other_low, other_high) = left, right
    match operation:
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "mul":
            corners = [one and other and one * other for one in left for other in right]
            # Past this, a float's infinity could not be added to them.
            return (min(corners), max(corners)) if max(map(abs, corners)) < 2**512 else _signs(corners)
        case "floordiv" if low >= 0 and other_low > 0:
            return 0 if other_high == math.inf else low // other_high, high if high == math.inf else high // other_low
        case "mod" if other_low > 0:
            return 0, other_high - 1
        case "gcd":
            return (1, other_high) if other_low > 0 else (1, high) if low > 0 else (0, math.inf)
        case "min" | "max":
            return FUNCTIONS[operation](low, other_low), FUNCTIONS[operation](high, other_high)
        case "select":
            return min(other_low, third[0]), max(other_high, third[1])
        case "lt" | "le":
            return FUNCTIONS[operation](high, other_low), FUNCTIONS[operation](low, other_high)
        case "eq":
            return 0, low <= other_high and other_low <= high
    return -math.inf, math.inf


def _signs(values: list[float]) -> _Bounds:
    return 0 if min(values) >= 0 else -math.inf, 0 if max(values) <= 0 else math.inf
