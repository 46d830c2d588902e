"""Gives a type to each literal whose uses did not, by checking its body again.

Such a literal is an `f32` or an `i32`, unless its value reaches a cast to 64 bits. Then it has 64 bits too, provided
that the body still checks: a generic function may take only `f32`, and an adapter only a 32-bit range.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Generic, TypeVar

from cubec.compiler import arithmetic, limits, typed
from cubec.compiler.check.context import Body, Checker, Pins, Scope
from cubec.compiler.check.inference import Pending, at_defaults, current
from cubec.compiler.errors import CompileError, Span, brief
from cubec.compiler.types import F32, F64, I32, I64, U64, Scalar, Type, element_or_none, scalar_of

Checked = TypeVar("Checked", bound=typed.Expression | tuple[typed.Expression, ...])

# Stands for the integers without bounds.
_EXACT = Scalar("integer", "signed", 4096)
# More bits would give these another result, not a more exact one.
_TIED_TO_WIDTH = {"reverse_bits", "mul_hi", "saturating_add", "saturating_sub", "rotate_left", "rotate_right"}


def in_two_passes(checker: Checker, scope: Scope, check: Callable[[Body], Checked]) -> Checked:
    """Checks a body. If a literal's type was open, as in `let mut i = 0;`, checks again with what its uses showed."""
    counts = checker.expressions, checker.steps
    first = Body(checker, scope.child())
    checker.first_passes.append(first)
    try:
        result = check(first)
    finally:
        checker.first_passes.pop()
    return _Passes(scope, check, counts, first, result).final() if first.pending else result


def note_cast(body: Body, value: typed.Expression, wanted: Scalar, span: Span) -> None:
    """Records a cast to 64 bits in the body that owns its literals. For a `comptime for`, that may be an outer one."""
    if wanted not in (F64, I64, U64):
        return
    if isinstance(literal := element_or_none(current(value.type)), Pending):
        body = next((each for each in body.checker.first_passes[::-1] if literal in each.pending.values()), body)
    body.widened.append((span, value, F32 if wanted.is_float else I32))


def note_arithmetic(body: Body, value: typed.Expression) -> typed.Expression:
    """Records each largest expression of integer literals, to check it for overflow once its type is known."""
    if isinstance(value.type, Pending) and value.type.is_integer:
        operands = list(map(_uncast, value.operands)) if isinstance(value, typed.Apply) else []
        if all(each in body.arithmetic or isinstance(each, typed.Constant) for each in operands):
            body.arithmetic.difference_update(operands)
            body.arithmetic.add(value)
    return value


def _uncast(count: typed.Expression) -> typed.Expression:
    """A shift's count, before it took the type of what is shifted."""
    return count.operands[0] if isinstance(count, typed.Apply) and count.operation == "cast" else count


def _computed(value: typed.Expression, scalar: Scalar) -> int | None:
    """The value of a recorded expression in this type. None if a literal does not fit."""
    if isinstance(value := _uncast(value), typed.Constant):
        return int(value.value) if scalar.lowest <= value.value <= scalar.highest else None
    assert isinstance(value, typed.Apply)
    operands = [_computed(each, scalar) for each in value.operands]
    return None if None in operands else arithmetic.scalar(value.operation, scalar, scalar, operands)


def _is_exact(value: typed.Expression, scalar: Scalar) -> bool:
    return _computed(value, scalar) == _computed(value, _EXACT)


def _require_exact(values: Iterable[typed.Expression], scalar: Scalar) -> None:
    for value in values:
        if not _is_exact(value, scalar):
            advice = "give a literal the suffix of the type to compute it in, as in `1u64`"
            raise CompileError(f"`{brief(value.span)}` overflows `{scalar}`", value.span, advice)


class _Passes(Generic[Checked]):
    def __init__(
        self, scope: Scope, check: Callable[[Body], Checked], counts: tuple[int, int], first: Body, result: Checked
    ) -> None:
        self.checker, self.scope, self.check, self.counts = first.checker, scope, check, counts
        self.first, self.first_result = first, result
        self.keys = {pending: key for key, pending in first.pending.items()}
        # Expressions that overflow `i32` and whose type no use named, by the leader of their literals.
        self.overflowing: dict[Pending, list[typed.Expression]] = defaultdict(list)
        for value in sorted(first.arithmetic, key=lambda each: each.span.start):
            assert isinstance(value.type, Pending)
            if value.type.is_unclaimed and not _is_exact(value, I32):
                self.overflowing[value.type.leader].append(value)

    def final(self) -> Checked:
        requests: dict[tuple[Span, Scalar], Pins] = defaultdict(dict)
        for span, value, usual in self.first.widened:
            for literal in self._sources(value, usual):
                requests[span, usual][self.keys[literal]] = self._wide(literal)
        if requests:
            with suppress(CompileError):
                return self._with(requests)
        # Widening them all failed, so each cast is tried in turn, and those that still check are kept.
        granted: dict[tuple[Span, Scalar], Pins] = {}
        for cast, pins in requests.items() if len(requests) > 1 else ():
            with suppress(CompileError):
                self._with(granted | {cast: pins})
                granted[cast] = pins
        return self._with(granted)

    def _with(self, requests: dict[tuple[Span, Scalar], Pins]) -> Checked:
        first, wide = self.first, {key: scalar for pins in requests.values() for key, scalar in pins.items()}
        if requests:
            self._again(first := Body(self.checker, self.scope.child(), wide=wide))
            before, after = _widened_types(self.first), _widened_types(first)
            for span, _ in requests:
                if before[span] == after[span]:
                    raise CompileError("the literals do not decide this value's type", span)
        pins = wide | {key: scalar_of(current(each, settle=True)) for key, each in first.pending.items()}
        result = self._again(Body(self.checker, self.scope.child(), pins))
        for leader, values in self.overflowing.items():
            if leader in self.keys:
                _require_exact(values, pins.get(self.keys[leader], I32))
        return result

    def _again(self, body: Body) -> Checked:
        """Checks it again without counting the last pass. Repeats nest, so at most one whole limit is refunded."""
        checker, (expressions, steps) = self.checker, self.counts
        share = (checker.expressions - expressions) / limits.CHECKED_EXPRESSIONS
        checker.refunded += max(share, (checker.steps - steps) / limits.COMPTIME_STEPS)
        if checker.refunded <= 1:
            checker.expressions, checker.steps = self.counts
        return self.check(body)

    def _wide(self, literal: Pending) -> Scalar:
        if literal.is_float:
            return F64
        values = self.overflowing.get(literal, ())
        wide = next((wide for wide in (I64, U64) if all(_is_exact(value, wide) for value in values)), I64)
        _require_exact(values, wide)
        return wide

    def _sources(self, value: typed.Expression, usual: Scalar) -> set[Pending]:
        """The literals whose default type, `usual`, became the type of a part of `value`."""
        parts = [part for part in current(value.type).walk() if isinstance(part, Scalar) and part.name == usual.name]
        found = {part for part in parts if isinstance(part, Pending)}
        if usual in parts and self._defaulted:
            # A generic call had to settle them, so its result no longer says where its type came from.
            found |= self._defaulted.intersection(
                part.leader
                for each in self._inputs(value, usual)
                for part in each.type.walk()
                if isinstance(part, Pending) and part.name == usual.name
            )
        # A cast that only comptime code uses must not widen an unrolled loop's counter, which run-time code uses too.
        if found and usual is I32 and (value not in self._kept or _is_tied_to_width(value)):
            return set()
        return found & self.keys.keys()

    @cached_property
    def _defaulted(self) -> set[Pending]:
        return {each for each in self.keys if each.link.is_default}

    def _inputs(self, value: typed.Expression, usual: Scalar) -> Iterator[typed.Expression]:
        """What a value is made of, through variables, as far as a scalar of another type."""
        waiting, seen = [value], set[typed.Expression | typed.Variable]()
        while waiting:
            each = waiting.pop()
            scalar = element_or_none(current(each.type))
            if each in seen or (scalar and scalar.name != usual.name):
                continue
            seen.add(each)
            yield each
            if isinstance(each, typed.Local) and each.variable not in seen:
                seen.add(each.variable)
                waiting += self._assigned.get(each.variable, ())
            waiting += [each.base] if isinstance(each, typed.Index) else each.children()

    @cached_property
    def _kept(self) -> set[typed.Expression]:
        roots: Iterable[typed.Expression]
        roots = self.first_result if isinstance(self.first_result, tuple) else [self.first_result]
        return {part for root in roots for part in typed.walk(root)}

    @cached_property
    def _assigned(self) -> dict[typed.Variable, list[typed.Expression]]:
        assigned = defaultdict(list)
        for each in self._kept:
            if isinstance(each, typed.Let):
                assigned[each.variable].append(each.value)
            elif isinstance(each, typed.Assign):
                for place in typed.walk(each.place):
                    if isinstance(place, typed.Local):
                        assigned[place.variable].append(each.value)
                        break
        return assigned


def _is_tied_to_width(value: typed.Expression) -> bool:
    return any(
        (each.function.name if isinstance(each, typed.Call) else getattr(each, "operation", None)) in _TIED_TO_WIDTH
        for each in typed.walk(value)
    )


def _widened_types(body: Body) -> dict[Span, list[Type]]:
    found = defaultdict(list)
    for span, value, _ in body.widened:
        found[span].append(at_defaults(value.type))
    return found
