"""What `for` can visit besides a plain range. Each adapter maps positions, so a whole chain is one counted loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubec.compiler import limits, ops, typed, types
from cubec.compiler.check import calls, comptime, control, declared, expressions, methods, operators, places, views
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import current
from cubec.compiler.errors import CompileError, Span, did_you_mean
from cubec.compiler.syntax import tree

# With the count of each one's arguments.
ADAPTERS = dict.fromkeys(("iter", "iter_mut", "into_iter", "copied", "cloned", "enumerate", "rev"), 0)
ADAPTERS |= dict.fromkeys(("zip", "skip", "take", "step_by"), 1)


class Items(NamedTuple):
    # Evaluated once, before the loop.
    lets: list[typed.Expression]
    length: typed.Expression
    at: Callable[[typed.Expression], typed.Expression]


def is_iterator(written: tree.Expression) -> bool:
    """Whether it is a range or an `.iter()`, with any adapters. A user's methods may have the adapters' names."""
    while isinstance(written, tree.Call) and isinstance(written.callee, tree.Member):
        name = written.callee.segment.name
        if name not in ADAPTERS or name in ("iter", "iter_mut", "into_iter"):
            return name in ADAPTERS
        written = written.callee.base
    return isinstance(written, tree.Range)


def misplaced(segment: tree.Segment) -> CompileError:
    problem = f"`.{segment.name}()` gives an iterator, which is not a value"
    if segment.name not in ADAPTERS:
        problem = f"an iterator has no `.{segment.name}()`"
    hint = "use it in the head of a `for`, or end it with `.sum()`, `.product()` or `.count()`"
    return CompileError(problem, segment.span, hint)


def method(body: Body, callee: tree.Member, arguments: Sequence[tree.Expression], span: Span) -> typed.Expression:
    """A call on an iterator, outside the head of a `for`."""
    name, _, generics = callee.segment
    if name == "contains" and isinstance(callee.base, tree.Range):
        calls.require_count(name, arguments, 1, span)
        return _contains(body, callee.base, arguments[0], span)
    if name not in ("sum", "product", "count"):
        raise misplaced(callee.segment)
    calls.require_count(name, arguments, 0, span)
    result = control.reduction(body, callee.base, name, span)
    for generic in generics:
        expressions.coerce(result, declared.resolve(body.checker, body.scope, generic))
    return result


def _contains(body: Body, bounds: tree.Range, written: tree.Expression, span: Span) -> typed.Expression:
    ends = {test: end for test, end in (("ge", bounds.start), ("le" if bounds.inclusive else "lt", bounds.end)) if end}
    if isinstance(written, tree.Unary) and written.operator == "&":
        written = written.operand
    values = operators.broadcast(operators.operands(body, [*ends.values(), written], None), "compare", span)
    lets, (*edges, value) = zip(*(places.hold(each, "value") for each in values), strict=True)
    tests = [
        expressions.coerce(operators.apply(ops.OPERATORS[test], [value, limit], "contains", span), types.BOOL)
        for test, limit in zip(ends, edges, strict=True)
    ]
    return typed.Block(types.BOOL, span, lets, operators.joined(tests, "and", span))


def items_of(body: Body, written: tree.Expression) -> Items:
    chain = _Chain(body, written.span)
    length, at = chain.items(written)
    return Items(chain.lets, length, at)


_Run = tuple[typed.Expression, Callable[[typed.Expression], typed.Expression]]


class _Chain:
    def __init__(self, body: Body, span: Span) -> None:
        self.body, self.span = body, span
        self.lets: list[typed.Expression] = []
        self.adapters = 0

    def once(self, value: typed.Expression, name: str) -> typed.Expression:
        """A constant stays one, so that the loop can be unrolled."""
        if isinstance(value, typed.Constant):
            return value
        let, held = places.hold(value, name)
        self.lets.append(let)
        return held

    def number(self, value: typed.Expression, name: str) -> typed.Expression:
        is_plain = all(isinstance(part, typed.Apply | typed.Constant) for part in typed.walk(value))
        known = comptime.attempt(self.body.checker, value) if is_plain else None
        return expressions.known(known, value.span) if known else self.once(value, name)

    def apply(self, name: str, *values: typed.Expression) -> typed.Expression:
        return typed.Apply(values[0].type, self.span, name, values)

    def size(self, number: int) -> typed.Expression:
        return typed.Constant(self.body.usize, self.span, number)

    def pair(self, first: typed.Expression, second: typed.Expression) -> typed.Expression:
        type_ = declared.within_limits(types.Tuple((first.type, second.type)), self.span)
        return typed.Aggregate(type_, self.span, (first, second))

    def items(self, written: tree.Expression) -> _Run:
        if isinstance(written, tree.Range):
            return self.range(written)
        if not (isinstance(written, tree.Call) and isinstance(written.callee, tree.Member)):
            return self.container(expressions.check(self.body, written))
        base, (name, span, _) = written.callee.base, written.callee.segment
        if name not in ADAPTERS:
            if isinstance(base, tree.Range):
                raise CompileError(f"a range has no `.{name}()`", span, did_you_mean(name, ADAPTERS))
            return self.container(expressions.check(self.body, written))
        calls.require_count(name, written.arguments, ADAPTERS[name], written.span)
        self.adapters += 1
        if self.adapters > limits.LOOP_ADAPTERS:
            raise CompileError(f"this loop has more than {limits.LOOP_ADAPTERS} adapters", span)
        if name in ("iter", "iter_mut"):
            return self.container(places.borrow(expressions.check(self.body, base), name == "iter_mut", base.span))
        length, at = self.adapted(name, self.items(base), written.arguments)
        return self.number(length, "count"), at

    def adapted(self, name: str, inner: _Run, arguments: Sequence[tree.Expression]) -> _Run:
        (length, at), apply = inner, self.apply
        if name == "into_iter":
            return inner
        if name in ("copied", "cloned"):
            return length, lambda position: expressions.as_value(places.dereferenced(at(position)))
        if name == "enumerate":
            return length, lambda position: self.pair(position, at(position))
        if name == "rev":
            return length, lambda position: at(apply("sub", apply("sub", length, self.size(1)), position))
        if name == "zip":
            other_length, other = self.items(arguments[0])
            return apply("min", length, other_length), lambda position: self.pair(at(position), other(position))
        amount = self.number(expressions.of_type(self.body, arguments[0], self.body.usize), name)
        if name == "take":
            return apply("min", length, amount), at
        if name == "skip":
            return apply("saturating_sub", length, amount), lambda position: at(apply("add", position, amount))
        if isinstance(amount, typed.Constant) and amount.value < 1:
            raise CompileError("a step must be at least 1", amount.span)
        # A step of zero at run time gives no rounds, as in a range.
        rounds = apply("mul", apply("div_ceil", length, amount), apply("min", amount, self.size(1)))
        return rounds, lambda position: at(apply("mul", position, amount))

    def container(self, value: typed.Expression) -> _Run:
        """As in Rust, a borrowed container gives references, and an array gives copies."""
        body, span, container = self.body, value.span, places.dereferenced(value).type
        if views.is_a(container, "Walk"):
            return self.walk(value)
        if not isinstance(container, types.Array | types.Buffer):
            raise CompileError(f"cannot loop over `{container}`", span, "use a range, such as `0..n`")
        if not value.type.is_value:
            value = places.borrow(value, False, span)
        reference = value.type if isinstance(value.type, types.Reference) else None
        known = None if reference else comptime.attempt(body.checker, value)
        items = places.dereferenced(self.once(expressions.known(known, span) if known else value, "items"))
        length: typed.Expression = typed.Extent(body.usize, span, items, "length")

        def at(position: typed.Expression) -> typed.Expression:
            element = places.element(body, items, [position], span)
            return places.borrow(element, reference.mutable, span) if reference else element

        return self.size(container.length) if isinstance(container, types.Array) else length, at

    def walk(self, value: typed.Expression) -> _Run:
        """The regions of a level of `std::tile`, by the walk's own `len` and `get`."""
        walk = places.dereferenced(self.once(value, "walk"))

        def member(name: str, *arguments: typed.Expression) -> typed.Expression:
            return methods.call_member(self.body, walk, tree.Segment(name, self.span), arguments, None, self.span)

        return self.once(member("len"), "count"), lambda position: member("get", position)

    def range(self, written: tree.Range) -> _Run:
        body, span = self.body, written.span
        if not (written.start and written.end):
            raise CompileError("a range in `for` needs both ends", span)
        ends = [places.integer(each) for each in operators.operands(body, [written.start, written.end], None)]
        start, end = map(self.number, operators.broadcast(ends, "count between", span), ("start", "end"))
        scalar = types.scalar_of(current(start.type))
        # The count of rounds must fit in `usize`.
        if written.inclusive or (scalar.bits > 32 and scalar is not body.usize):
            message = "an inclusive or a 64-bit range takes only `.step_by(s)` and `.rev()`, once each"
            raise CompileError(message, span)
        distance = self.apply("sub", self.apply("max", end, start), start)
        distance = operators.convert(distance, types.UNSIGNED[scalar.bits] if scalar.is_signed else scalar, span)
        length = self.number(operators.convert(distance, body.usize, span), "count")
        return length, lambda position: self.apply("add", start, operators.convert(position, scalar, span))
