"""Arithmetic on values that differ from lane to lane.

Beside its line, an integer may be known to step evenly, and a `bool` to be the same in all lanes. Each such fact comes
with a scalar test of when it holds. A line that only serves where that test fails is computed there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.ir.vectors import signed
from cubec.compiler.types import BOOL, Line, Scalar, scalar_of

# A longer chain of operations is computed where it stands, so that it is not repeated for each use.
_LONGEST_DELAY = 12
_LARGEST_STEP = 1 << 20


class Steps(NamedTuple):
    """If `holds`, lane k is `first + k * step`, in wrapping arithmetic."""

    first: ir.Value
    step: ir.Value
    holds: ir.Value


class Range(NamedTuple):
    """If `holds`, the lanes step from one end to the other, `span` apart, and do not wrap."""

    low: ir.Value
    high: ir.Value
    span: int
    holds: ir.Value


@dataclass(eq=False)
class Varying:
    type: Scalar
    make: Callable[[], ir.Value]
    steps: Steps | None = None
    # Of a `bool`: tests that pass only if every lane is false, and only if every lane is true.
    agreement: tuple[ir.Value, ir.Value] | None = None
    # How many operations `make` may have to emit in a row.
    delay: int = 0


# A plain value is the same in all lanes.
Spread = Varying | ir.Value


class Lanes:
    def __init__(self, build: SimplifyingBuilder, width: int) -> None:
        self.build, self.width = build, width

    def line(self, value: Spread) -> ir.Value:
        if isinstance(value, Varying):
            return self.build.once((value,), value.make)
        return self.build.operation("splat", Line(scalar_of(value.type), self.width), (value,))

    def of(self, line: ir.Value) -> Varying:
        return Varying(scalar_of(line.type), lambda: line)

    def stepping(self, first: ir.Value, step: ir.Value) -> Spread:
        build, scalar = self.build, scalar_of(first.type)

        def make() -> ir.Value:
            numbers = build.constant(Line(scalar, self.width), tuple(range(self.width)))
            return build.apply("add", self.line(first), build.apply("mul", numbers, self.line(step)))

        return first if ir.is_constant(step, 0) else Varying(scalar, make, Steps(first, step, ir.TRUE))

    def steps(self, value: Spread) -> Steps | None:
        return value.steps if isinstance(value, Varying) else Steps(value, self.build.constant(value.type, 0), ir.TRUE)

    def agreement(self, test: Spread) -> tuple[ir.Value, ir.Value] | None:
        return test.agreement if isinstance(test, Varying) else (self.build.apply("not", test), test)

    def surely_all(self, test: Spread) -> ir.Value:
        """It may be false though every lane is true."""
        return known[1] if (known := self.agreement(test)) else self.build.apply("line_all", self.line(test))

    def both(self, a: Spread, b: Spread) -> Spread:
        return b if a is ir.TRUE else a if b is ir.TRUE else self.apply("and", BOOL, a, b)

    def negated(self, test: Spread) -> Spread:
        return self.apply("not", BOOL, test)

    def apply(self, name: str, type_: Scalar, *operands: Spread) -> Spread:
        build, fast_math = self.build, self.build.fast_math
        if len(plain := tuple([each for each in operands if isinstance(each, ir.Value)])) == len(operands):
            return build.operation(name, type_, plain)

        def make() -> ir.Value:
            # One `bool` chooses between whole lines.
            whole = plain[:1] if name == "select" and isinstance(operands[0], ir.Value) else ()
            lines = (*whole, *map(self.line, operands[len(whole) :]))
            outer, build.fast_math = build.fast_math, fast_math
            result = build.operation(name, Line(type_, self.width), lines)
            build.fast_math = outer
            return result

        steps = self._steps_of(name, type_, operands) if type_.is_integer else None
        if steps and steps.holds is ir.TRUE:
            return self.stepping(steps.first, steps.step)
        steps = None if steps and steps.holds is ir.FALSE else steps
        agreement = self._agreement_of(name, operands) if type_ is BOOL else None
        if agreement and ir.TRUE in agreement:
            return ir.TRUE if agreement[1] is ir.TRUE else ir.FALSE
        delay = 1 + max(each.delay for each in operands if isinstance(each, Varying))
        if (steps or agreement) and delay <= _LONGEST_DELAY:
            return Varying(type_, make, steps, agreement, delay)
        line = make()
        return Varying(type_, lambda: line, steps, agreement)

    def _all(self, *tests: ir.Value) -> ir.Value:
        return reduce(partial(self.build.apply, "and"), tests)

    def _range(self, value: Spread) -> Range | None:
        build, scalar = self.build, scalar_of(value.type)
        if not (scalar.is_integer and (steps := self.steps(value)) and isinstance(steps.step, ir.Constant)):
            return None
        step = signed(steps.step)
        if abs(step) > _LARGEST_STEP:
            return None
        span, last = abs(step) * (self.width - 1), build.apply("add", steps.first, step * (self.width - 1))
        if step < 0:
            fits = build.apply("ge", steps.first, scalar.lowest + span)
            return Range(last, steps.first, span, self._all(steps.holds, fits))
        return Range(
            steps.first, last, span, self._all(steps.holds, build.apply("le", steps.first, scalar.highest - span))
        )

    def _steps_of(self, name: str, type_: Scalar, operands: tuple[Spread, ...]) -> Steps | None:
        build = self.build
        if name == "select":
            return self._chosen_steps(*operands)
        known = [self.steps(each) if scalar_of(each.type).is_integer else None for each in operands]
        if len(parts := [each for each in known if each]) < len(operands):
            return None
        firsts, steps, holds = zip(*parts, strict=True)
        is_level = [ir.is_constant(step, 0) for step in steps]

        def result(step: ir.Value | int, *tests: ir.Value) -> Steps:
            step = step if isinstance(step, ir.Value) else build.constant(type_, step)
            return Steps(build.operation(name, type_, firsts), step, self._all(*holds, *tests))

        source = scalar_of(operands[0].type)
        if name in ("div", "rem", "shr", "and") and len(operands) == 2 and not is_level[0]:
            period = self._period(name, operands[1])
            test = period and self._within_period(operands[0], period)
            return result(steps[0] if name in ("rem", "and") else 0, test) if test else None
        if name in ("div", "rem") and not self._period(name, operands[1]):
            # The first lane's could trap.
            return None
        if all(is_level):
            return result(0)
        if name in ("add", "sub", "neg") or (name == "cast" and type_.bits <= source.bits):
            return result(build.operation(name, type_, steps))
        if (name in ("mul", "shl") and is_level[1]) or (name == "mul" and is_level[0]):
            return result(build.apply(name, steps[is_level[0]], firsts[is_level[1]]))
        if name == "cast" and (range_ := self._range(operands[0])):
            return result(signed(steps[0]), range_.holds)
        if name in ("min", "max") and any(is_level):
            # Most vectors lie within what they are clamped to.
            moving, limit = operands[:: -1 if is_level[0] else 1]
            beyond = self._agreement_of("gt" if name == "min" else "lt", (moving, limit))
            return parts[is_level[0]]._replace(holds=beyond[0]) if beyond else None
        return None

    def _period(self, name: str, operand: Spread) -> ir.Value | None:
        """The positive number that an operation divides by."""
        scalar = scalar_of(operand.type)
        if not isinstance(operand, ir.Constant):
            is_safe = name in ("div", "rem") and isinstance(operand, ir.Value) and not scalar.is_signed
            return operand if is_safe and isinstance(operand, ir.Value) else None
        number = 1 << operand.value % scalar.bits if name == "shr" else operand.value + (name == "and")
        is_period = 0 < number <= scalar.highest and (name != "and" or number & number - 1 == 0)
        return self.build.constant(scalar, number) if is_period else None

    def _within_period(self, value: Spread, period: ir.Value) -> ir.Value | None:
        """Whether all lanes have one quotient."""
        build = self.build
        if not (range_ := self._range(value)):
            return None
        if isinstance(period, ir.Constant):
            if range_.span >= period.value:
                return None
            if range_.span < range_.low.multiple and period.value % range_.low.multiple == 0:
                return self._all(range_.holds, build.apply("ge", range_.low, 0))
        room = build.apply("sub", period, build.apply("rem", range_.low, period))
        return self._all(range_.holds, build.apply("ge", range_.low, 0), build.apply("gt", room, range_.span))

    def _chosen_steps(self, test: Spread, *arms: Spread) -> Steps | None:
        build, agreement = self.build, self.agreement(test)
        if not agreement:
            return None
        options = [
            steps._replace(holds=self._all(is_chosen, steps.holds))
            for steps, is_chosen in zip(map(self.steps, arms), agreement[::-1], strict=True)
            if steps
        ]
        if len(options) == 2 and options[0].step is options[1].step:
            first = build.apply("select", agreement[1], options[0].first, options[1].first)
            return Steps(first, options[0].step, build.apply("or", options[0].holds, options[1].holds))
        # An arm that is the same in all lanes is most likely the one for an edge.
        return next((each for each in options if not ir.is_constant(each.step, 0)), None)

    def _agreement_of(self, name: str, operands: tuple[Spread, ...]) -> tuple[ir.Value, ir.Value] | None:
        build = self.build
        if name in ("not", "and", "or"):
            if len(known := [each for each in map(self.agreement, operands) if each]) < len(operands):
                return None
            if name == "not":
                return known[0][::-1]
            none, every = zip(*known, strict=True)
            return build.apply("or" if name == "and" else "and", *none), build.apply(name, *every)
        if name not in ("lt", "le", "gt", "ge", "eq", "ne"):
            return None
        a, b = map(self._range, operands[:: -1 if name in ("gt", "le") else 1])
        if not (a and b):
            return None
        holds = self._all(a.holds, b.holds)
        below, not_below = build.apply("lt", a.high, b.low), build.apply("ge", a.low, b.high)
        if name in ("eq", "ne"):
            apart = build.apply("or", below, build.apply("gt", a.low, b.high))
            same = ir.FALSE if a.span or b.span else build.apply("eq", a.low, b.low)
            result = self._all(holds, apart), self._all(holds, same)
        else:
            result = self._all(holds, not_below), self._below_at_once(operands, name, a, b) or self._all(holds, below)
        return result[::-1] if name in ("ge", "le", "ne") else result

    def _below_at_once(self, operands: tuple[Spread, ...], name: str, a: Range, b: Range) -> ir.Value | None:
        """A bounds check as one comparison, which also fails where the lanes wrap."""
        build, steps = self.build, self.steps(operands[name in ("gt", "le")])
        if b.span or not (a.span and steps) or scalar_of(a.low.type).is_signed:
            return None
        starts = build.apply("sub", build.apply("max", b.low, a.span), a.span)
        return self._all(steps.holds, b.holds, build.apply("lt", a.low, starts))
