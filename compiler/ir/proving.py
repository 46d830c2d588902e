"""A builder that also decides comparisons from how integers relate: `y * w + x < h * w`, given `y < h` and `x < w`.

An integer's *form* is a polynomial in other values, which it equals modulo its width. Once that is shown not to wrap
around, the two are equal. A *fact* is a polynomial that is not negative here. A proof takes the unknown that was
computed last, puts in its place a limit that a fact gives for it, and goes on until plain bounds decide.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import gcd

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir import ranges
from cubec.compiler.ir.builder import Emitted
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.types import Scalar, Type, scalar_of

# These bound the time: the steps of one proof and of all, and the facts that are kept about one unknown.
_STEPS, _ALL_STEPS, _FACTS = 40, 6000, 8
# Inputs come before all that is computed.
_FIRST_INPUT = -(1 << 30)


def is_integer(type_: Type) -> bool:
    return isinstance(type_, Scalar) and type_.is_integer


class ProvingBuilder(SimplifyingBuilder):
    def __init__(self, reassociates: bool = False) -> None:
        """With `reassociates`, integers of one form are one value."""
        super().__init__()
        self.reassociates = reassociates
        self._numbers: dict[ir.Statement, int] = {}
        self._unknowns: dict[int, ir.Value] = {}
        # What could not be shown, until more is learnt.
        self._failed: set[object] = set()
        self._steps, self._all_steps, self._is_proving = 0, _ALL_STEPS, False

    def emit(self, statement: Emitted) -> Emitted:
        self._numbers.setdefault(statement, len(self._numbers))
        return super().emit(statement)

    def number(self, value: ir.Value) -> int:
        """As an unknown."""
        if value not in self._numbers:
            self._numbers[value] = _FIRST_INPUT + value.source if isinstance(value, ir.Input) else len(self._numbers)
        self._unknowns[number := self._numbers[value]] = value
        return number

    def unknown(self, number: int) -> ir.Value:
        return self._unknowns[number]

    def span(self, polynomial: Polynomial) -> ranges.Bounds:
        return polynomial.span(lambda number: self.bounds(self._unknowns[number]))

    def divisor(self, polynomial: Polynomial) -> int:
        return polynomial.divisor(lambda number: self._unknowns[number].multiple)

    def form(self, value: ir.Value) -> Polynomial:
        if isinstance(value := self.constant_if_known(value), ir.Constant):
            return Polynomial.of(value.value).modulo(scalar_of(value.type).bits)
        form: Polynomial | None = self.known.get(("form", value))
        if form is None:
            form = self._combined(value, is_exact=False) or Polynomial.unknown(self.number(value))
            self.remember(("form", value), form := form.modulo(scalar_of(value.type).bits))
        return form

    def is_unknown(self, value: ir.Value) -> bool:
        """Whether its form is just itself."""
        return self.form(value) == Polynomial.unknown(self.number(value))

    def _combined(self, value: ir.Value, is_exact: bool) -> Polynomial | None:
        """An operation as a polynomial in its operands' forms, or in what they equal."""
        if not isinstance(value, ir.Operation) or not is_integer(value.operands[0].type):
            return None
        of, first, last = self.exact if is_exact else self.form, value.operands[0], value.operands[-1]
        bits, result = scalar_of(value.type).bits, None
        match value.operation:
            case "add":
                result = of(first) + of(last)
            case "sub":
                result = of(first) - of(last)
            case "mul":
                result = of(first) * of(last)
            case "neg":
                result = -of(first)
            case "shl" if isinstance(last, ir.Constant):
                result = of(first) * (1 << last.value % bits)
            case "cast":
                result = self.exact(first) if scalar_of(first.type).bits < bits else of(first)
        return result if result and result.is_small else None

    def exact(self, value: ir.Value) -> Polynomial:
        """What an integer equals, which may be just itself."""
        if isinstance(value := self.constant_if_known(value), ir.Constant):
            return Polynomial.of(value.value)
        known: Polynomial | None = self.known.get(("exact", value))
        if known is not None:
            return known
        form, alone = self.form(value), Polynomial.unknown(self.number(value))
        if (attempt := ("may wrap", value, self.known.get("learnt"))) in self._failed:
            return alone
        (low, high), period = self.bounds(value), 1 << scalar_of(value.type).bits
        # They differ by a multiple of the period, so they are equal if they are closer than that.
        if form == alone or (self.proves(form - (high - period + 1)) and self.proves(-form + (low + period - 1))):
            known = form
        elif isinstance(value, ir.Operation) and value.exact:
            known = self._combined(value, is_exact=True)
        if known is not None:
            self.remember(("exact", value), known)
        elif self._steps or not self._is_proving:
            self._failed.add(attempt)
        return known or alone

    def add_fact(self, fact: Polynomial) -> None:
        self.remember("learnt", object())
        fact = self._tightened(fact)
        if not fact.unknowns or not fact.is_small or self.span(fact)[0] >= 0:
            return
        (monomial, coefficient), *others = fact.varying.terms
        if len(monomial) == 1 and not others:
            value = self._unknowns[monomial[0]]
            low, high = self.bounds(value)
            limit = fact.constant // abs(coefficient)
            low, high = (max(low, -limit), high) if coefficient > 0 else (low, min(high, limit))
            if low <= high:
                self.remember(value, (low, high))
            return
        for number in fact.unknowns:
            key = "facts", number, number == max(fact.unknowns)
            if fact not in (earlier := self.known.get(key) or ()):
                self.remember(key, (fact, *earlier[: _FACTS - 1]))

    def _tightened(self, polynomial: Polynomial) -> Polynomial:
        """`4 * x - 1 >= 0` is `4 * x - 4 >= 0`."""
        divisor = self.divisor(polynomial.varying)
        return polynomial - polynomial.constant % divisor if divisor > 1 else polynomial

    def implied(self, name: str, left: ir.Value, right: ir.Value) -> Iterator[Polynomial]:
        """The facts that follow if a comparison of integers holds."""
        ours, theirs = self.exact(left), self.exact(right)
        if name == "ne":
            yield from (gap - 1 for gap in (theirs - ours, ours - theirs) if self.proves(gap))
        if name in ("lt", "le", "eq"):
            yield theirs - ours - int(name == "lt")
        if name in ("gt", "ge", "eq"):
            yield ours - theirs - int(name == "gt")
        # `x - 1 < n` also says that `x - 1` did not wrap around.
        for value, equal in (left, ours), (right, theirs):
            low, high = self.bounds(value)
            yield from (equal - low, -equal + high)

    def assume_comparison(self, name: str, left: ir.Value, right: ir.Value) -> None:
        super().assume_comparison(name, left, right)
        if is_integer(left.type):
            for fact in list(self.implied(name, left, right)):
                self.add_fact(fact)

    def note_multiple(self, loop: ir.For) -> None:
        """Sets the power of two that divides its counter."""
        whole = 1 << scalar_of(loop.counter.type).bits - 1
        loop.counter.multiple = gcd(self.divisor(self.form(loop.start)), self.divisor(self.form(loop.step)), whole)

    def begin_counting(self, loop: ir.For) -> None:
        super().begin_counting(loop)
        start, end, counter = self.exact(loop.start), self.exact(loop.end), loop.counter
        self.note_multiple(loop)
        self.add_fact(end - start - 1)
        self.add_fact(self.exact(counter) - start)
        self.add_fact(end - self.exact(counter) - 1)

    def computed(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> ir.Value:
        if name == "clamp" and is_integer(type_):
            return self.apply("min", self.apply("max", *operands[:2]), operands[2])
        if name in ("rem", "mod_floor") and is_integer(type_) and (rest := self._wrapped(*operands)):
            return rest
        value = super().computed(name, type_, operands)
        if not (self.reassociates and is_integer(type_)):
            return value
        form = self.form(value)
        return self.once((type_, form), lambda: value) if form.unknowns else self.constant(type_, form.constant)

    def _wrapped(self, value: ir.Value, period: ir.Value) -> ir.Value | None:
        """`(i + n - 1) % n` without a division, as for any number from 0 to below three periods."""
        if isinstance(period, ir.Constant) or not self.proves(exact := self.exact(value)):
            return None
        if not (rounds := next((n for n in (1, 2, 3) if self.proves(self.exact(period) * n - exact - 1)), 0)):
            return None
        for _ in range(rounds - 1):
            value = self.apply("select", self.apply("lt", value, period), value, self.apply("sub", value, period))
        self.assume_comparison("lt", value, period)
        return value

    def less(self, left: ir.Value, right: ir.Value) -> bool | None:
        decided = super().less(left, right)
        if decided is not None or not is_integer(left.type):
            return decided
        gap = self.exact(right) - self.exact(left)
        return True if self.proves(gap - 1) else False if self.proves(-gap) else None

    def proves(self, goal: Polynomial) -> bool:
        """Whether it is sure not to be negative."""
        if self._is_proving:
            return self._follows(goal, ())
        self._steps, self._is_proving = min(_STEPS, self._all_steps), True
        self._all_steps -= self._steps
        holds = self._follows(goal, ())
        self._all_steps, self._is_proving = self._all_steps + self._steps, False
        return holds

    def _follows(self, goal: Polynomial, used: tuple[Polynomial, ...]) -> bool:
        low, high = self.span(goal)
        if low >= 0 or high < 0 or not self._steps or not goal.is_small:
            return low >= 0
        self._steps -= 1
        slope = goal.slope(number := max(goal.unknowns))
        if slope is None or not (sign := self._sign(slope, 0)):
            return False
        value, unknown = self._unknowns[number], Polynomial.unknown(number)

        def by(facts: Iterable[Polynomial], earlier: tuple[Polynomial, ...]) -> bool:
            for fact in facts:
                if fact in used or (weight := fact.slope(number)) is None:
                    continue
                if weight == slope or self._sign(weight, 1) == sign:
                    # A whole number that is above -1 is not negative.
                    rest = goal - fact if weight == slope else ((goal + 1) * weight - fact * slope) * sign - 1
                    if self._follows(rest, (*earlier, fact)):
                        return True
            return False

        others = goal - slope * unknown
        return (
            by(self.known.get(("facts", number, True)) or (), used)
            or by(self._limits(value, unknown), used)
            or self._follows_in_each_case(value, sign, slope, others, used)
            or self._follows(others + slope * self.bounds(value)[sign < 0], used)
            # Last come the facts that bring later unknowns back in, whose own facts are then of use again.
            or by(
                self.known.get(("facts", number, False)) or (), tuple(each for each in used if number in each.unknowns)
            )
        )

    def _sign(self, polynomial: Polynomial, least: int) -> int:
        """1 or -1 if it is at least that far from zero, and else 0."""
        low, high = self.span(polynomial)
        return 1 if low >= least else -1 if high <= -least else 0

    def _limits(self, value: ir.Value, result: Polynomial) -> list[Polynomial]:
        """The facts that an operation's result always satisfies."""
        name = value.operation if isinstance(value, ir.Operation) and len(value.operands) == 2 else ""
        if name not in ("min", "max", "and", "rem", "mod_floor", "div", "div_floor", "div_ceil", "shr", *_SATURATING):
            return []
        left, right = value.inputs
        ours, theirs, scalar = self.exact(left), self.exact(right), scalar_of(value.type)
        if name in ("min", "max"):
            return [(result - each) * (1 if name == "max" else -1) for each in (ours, theirs)]
        if name == "and":
            return [each - result for each in (ours, theirs) if self.proves(each)]
        if name in _SATURATING:
            whole = ours + theirs * _SATURATING[name]
            return [] if scalar.is_signed else [(whole - result) * _SATURATING[name]]
        if name == "shr" and isinstance(right, ir.Constant):
            name, theirs = "div_floor", Polynomial.of(1 << right.value % scalar.bits)
        # Whatever the divisor, these make a number from 0 up no larger.
        is_natural, is_positive = self.proves(ours), name != "shr" and self.proves(theirs - 1)
        facts = [ours - result] if is_natural and (name in ("shr", "rem") or is_positive) else []
        if not is_positive:
            return facts
        if name in ("rem", "mod_floor"):
            return [theirs - 1 - result, *[result] * (is_natural or name == "mod_floor"), *facts]
        if name == "div" and not is_natural:
            return []
        left_over = (ours - result * theirs) * (-1 if name == "div_ceil" else 1)
        return [left_over, theirs - 1 - left_over, *facts]

    def _follows_in_each_case(
        self, value: ir.Value, sign: int, slope: Polynomial, others: Polynomial, used: tuple[Polynomial, ...]
    ) -> bool:
        """For a result that is one of two values."""

        def follows(case: Polynomial) -> bool:
            return self._follows(others + slope * case, used)

        name, operands = (value.operation, value.operands) if isinstance(value, ir.Operation) else ("", ())
        if name == ("min" if sign > 0 else "max"):
            return all(follows(self.exact(each)) for each in operands)
        if name == "saturating_sub" and sign < 0 and not scalar_of(value.type).is_signed:
            return follows(Polynomial()) and follows(self.exact(operands[0]) - self.exact(operands[1]))
        if name != "select":
            return False
        for case, holds in zip(operands[1:], (True, False), strict=True):
            with self.supposing(operands[0], holds):
                if not follows(self.exact(case)):
                    return False
        return True

    @contextmanager
    def supposing(self, condition: ir.Value, holds: bool) -> Iterator[None]:
        """Nothing that is built or learnt inside outlasts it."""
        with self.inside([]):
            self.assume(condition, holds)
            yield


_SATURATING = {"saturating_add": 1, "saturating_sub": -1}
