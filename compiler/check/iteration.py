"""What `for` can visit besides a plain range. Each adapter maps positions, so a whole chain is one counted loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubec.compiler import limits, ops, typed, types
from cubec.compiler.check import comptime, declared, expressions, operators, places
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import Pending, current
from cubec.compiler.errors import CompileError, Span, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import UNIT

# With the count of each one's arguments.
ADAPTERS = dict.fromkeys(("iter", "iter_mut", "into_iter", "copied", "cloned", "enumerate", "rev"), 0)
ADAPTERS |= dict.fromkeys(("zip", "skip", "take", "step_by"), 1)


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
        expressions.require_count(name, arguments, 1, span)
        return _contains(body, callee.base, arguments[0], span)
    if name not in ("sum", "product", "count"):
        raise misplaced(callee.segment)
    expressions.require_count(name, arguments, 0, span)
    result = _reduction(body, callee.base, name, span)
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
        operators.apply(body, ops.OPERATORS[test], [value, limit], "contains", span)
        for test, limit in zip(ends, edges, strict=True)
    ]
    if any(isinstance(test.type, types.Block) for test in tests):
        both = operators.apply(body, ops.OPERATORS["and"], tests, "contains", span) if tests[1:] else tests[0]
        return typed.Block(both.type, span, lets, both)
    tests = [expressions.coerce(test, types.BOOL) for test in tests]
    return typed.Block(types.BOOL, span, lets, operators.joined(tests, "and", span))


def _folded(body: Body, value: typed.Expression) -> types.Known | None:
    is_plain = all(isinstance(part, typed.Apply | typed.Constant) for part in typed.walk(value))
    return comptime.attempt(body.checker, value) if is_plain else None


_Item = Callable[[typed.Expression], typed.Expression]
_Run = tuple[typed.Expression, _Item]


class Visit(NamedTuple):
    """A walk of `std::tile`, and a position in it."""

    walk: typed.Expression
    position: typed.Expression


class _Chain:
    def __init__(self, body: Body, span: Span, visits: list[Visit]) -> None:
        self.body, self.span, self.visits = body, span, visits
        # Evaluated once, before the loop.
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
        known = _folded(self.body, value)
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
        expressions.require_count(name, written.arguments, ADAPTERS[name], written.span)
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
        if types.is_std(container, "Walk"):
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
        length = self.once(self.body.call(walk, "len", self.span), "count")

        def at(position: typed.Expression) -> typed.Expression:
            self.visits.append(Visit(walk, position))
            return self.body.call(walk, "get", self.span, position)

        return length, at

    def range(self, written: tree.Range) -> _Run:
        body, span = self.body, written.span
        ends = [places.integer(each) for each in operators.operands(body, _ends(written), None)]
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


def _ends(written: tree.Range) -> list[tree.Expression]:
    if not (written.start and written.end):
        raise CompileError("a range in `for` needs both ends", written.span)
    return [written.start, written.end]


class Counting(NamedTuple):
    start: typed.Expression
    end: typed.Expression
    step: typed.Expression
    inclusive: bool
    # The calls of `rev` and `step_by`, in order.
    adapters: list[str]


def _reduction(body: Body, written: tree.Expression, name: str, span: Span) -> typed.Expression:
    """`.sum()`, `.product()` or `.count()` of what `for` can visit, taken in order."""
    lets, counting, item = prepared(body, written)
    counter = typed.Variable("round", current(counting.start.type), False, span)
    term: typed.Expression = typed.Constant(body.usize, span, 1)
    if name != "count":
        term = expressions.as_value(places.dereferenced(item(places.local(counter))))
    row = ops.OPERATORS["mul" if name == "product" else "add"]
    total = typed.Variable(name, operators.apply(body, row, [term, term], name, span).type, True, span)
    scalar = types.scalar_of(total.type)
    start: typed.Expression = typed.Constant(scalar, span, (float if scalar.is_float else int)(name == "product"))
    if isinstance(total.type, types.Block):
        start = typed.Apply(total.type, span, "splat", (start,))
    lets.append(typed.Let(UNIT, span, total, operators.splat(start, total.type)))
    lets.append(
        typed.For(UNIT, span, counter, *counting[:4], typed.Assign(UNIT, span, places.local(total), term, row.name))
    )
    return typed.Block(total.type, span, tuple(lets), places.local(total))


def _counting(body: Body, written: tree.Expression) -> Counting | None:
    """A range, perhaps with `.step_by(s)` and `.rev()`. None for anything else."""
    adapters: list[str] = []
    bounds: list[tree.Expression] = []
    while isinstance(written, tree.Call) and isinstance(written.callee, tree.Member):
        name = written.callee.segment.name
        if name not in ("rev", "step_by") or name in adapters:
            return None
        expressions.require_count(name, written.arguments, int(name == "step_by"), written.span)
        adapters.insert(0, name)
        bounds += written.arguments
        written = written.callee.base
    if not isinstance(written, tree.Range):
        return None
    ends = _ends(written)
    step = expressions.operand(body, bounds[0]) if bounds and not tree.is_untyped(bounds[0]) else None
    start, end = operators.operands(body, ends, step.type if step and all(map(tree.is_untyped, ends)) else None)
    operators.broadcast([places.integer(start), places.integer(end)], "count between", written.span)
    counter = types.scalar_of(current(start.type))
    if step is None:
        step = expressions.of_type(body, bounds[0], counter) if bounds else typed.Constant(counter, written.span, 1)
    step = _as_step(body, step, counter)
    return Counting(start, end, step, written.inclusive, adapters)


def _as_step(body: Body, step: typed.Expression, counter: types.Scalar) -> typed.Expression:
    """As in Rust, a `usize` step suits any range. It stays one if the counter's type may not hold it."""
    if step.type is body.usize and counter is not body.usize and not isinstance(counter, Pending):
        known = _folded(body, step)
        if (known.value if known else body.usize.highest) > counter.highest:
            return step
        step = operators.convert(step, counter, step.span)
    step = expressions.coerce(step, counter)
    if isinstance(step, typed.Constant) and step.value < 1:
        raise CompileError("a step must be at least 1", step.span, "count down with `.rev()`")
    return step


def _in_type_of_step(chain: _Chain, counting: Counting) -> tuple[Counting, _Item]:
    """A range whose step stayed a `usize` counts in that type, from the lowest value of its own."""
    scalar, usize, span = types.scalar_of(current(counting.start.type)), chain.body.usize, chain.span
    if counting.step.type is not usize or scalar is usize:
        return counting, lambda counter: counter
    lowest = operators.convert(typed.Constant(scalar, span, scalar.lowest), usize, span)
    start, end = (chain.apply("sub", operators.convert(each, usize, span), lowest) for each in counting[:2])
    shifted = counting._replace(start=start, end=end)
    return shifted, lambda counter: operators.convert(chain.apply("add", counter, lowest), scalar, span)


def prepared(
    body: Body, written: tree.Expression, unrolled: bool = False, visits: list[Visit] | None = None
) -> tuple[list[typed.Expression], Counting, _Item]:
    """What to evaluate first, a range that counts up, and how its counter gives the loop's item.

    Making an item adds to `visits` each place in a walk that it comes from.
    """
    span, counting = written.span, _counting(body, written)
    chain = _Chain(body, span, [] if visits is None else visits)
    if counting is None:
        length, at = chain.items(written)
        return chain.lets, Counting(chain.size(0), length, chain.size(1), False, []), at
    counting, item = _in_type_of_step(chain, counting)
    # An unrolled loop applies the adapters to its constants.
    if unrolled or "rev" not in counting.adapters:
        return [], counting, item
    lets, (start, end, step) = zip(*map(places.hold, counting[:3], ("start", "end", "step")), strict=True)
    scalar = types.scalar_of(current(start.type))
    unsigned, apply = types.UNSIGNED[scalar.bits] if scalar.is_signed else scalar, chain.apply
    last = end if counting.inclusive else apply("sub", end, typed.Constant(scalar, span, 1))
    if counting.adapters[0] == "step_by":
        distance, stride = (operators.convert(each, unsigned, span) for each in (apply("sub", last, start), step))
        last = apply("sub", last, operators.convert(apply("rem", distance, stride), scalar, span))
    let, last = places.hold(last, "last")
    forward = counting._replace(start=start, end=end, step=step)
    return [*lets, let], forward, lambda counter: item(apply("sub", last, apply("sub", counter, start)))
