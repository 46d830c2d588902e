"""Gives the vectors whose accesses are all whole a loop of their own, which tests nothing."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial, reduce

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.ir.vectors import SpacedLoad, SpacedStore
from cubec.compiler.passes.prune import prune, reachable
from cubec.compiler.types import U32, U64, UNSIGNED, scalar_of, size_of

# With more work for each access, its test does not show.
_MOST_STATEMENTS_FOR_EACH = 40


def with_interior(body: ir.Block, row: ir.For, usual: Collection[ir.Value]) -> ir.Block:
    """`row` is the loop in `body` whose rounds are vectors. `usual` has a test for each access that most pass."""
    statements, early = list(ir.walk(row.body)), set[ir.Statement]()
    inside = {*statements, *(each.counter for each in statements if isinstance(each, ir.For))}
    for each in statements:
        if _can_move(each) and all(operand in early or operand not in inside for operand in each.inputs):
            early.add(each)
    tests = early.intersection(usual)
    if len(statements) >= _MOST_STATEMENTS_FOR_EACH * sum(each in tests for each in usual):
        return body
    needed = reachable(tests, lambda each: each.inputs if isinstance(each, ir.Statement) and each in early else ())
    holding = reachable(tests, _conjuncts)
    first = [each for each in statements if each in needed]
    parts = [each for each in first if each in holding and isinstance(each, ir.Value)]
    return prune(_Splitter(row, first, parts, [each for each in parts if each in tests]).run(body))


def _can_move(statement: ir.Statement) -> bool:
    """A divisor may owe its safety to a branch."""
    is_pure = isinstance(statement, ir.Operation) and statement.operation not in ("div", "rem")
    return is_pure or isinstance(statement, ir.Position)


def _conjuncts(value: object) -> tuple[ir.Value, ...]:
    return value.operands if isinstance(value, ir.Operation) and value.operation == "and" else ()


class _Splitter(Rewriter):
    """`first` computes the `tests`, and `parts` are all that is true if they are."""

    def __init__(self, row: ir.For, first: ir.Block, parts: list[ir.Value], tests: list[ir.Value]) -> None:
        super().__init__()
        self.row, self.first, self.parts, self.tests = row, first, parts, tests
        self.passed = set[ir.Value]()
        # What each value of `first` gains for each unit along the row, or None if that is not constant.
        self.slopes: dict[ir.Statement, int | None] = {row.counter: 1}
        for each in first:
            self.slopes[each] = self._slope(each)

    def _slope(self, statement: ir.Statement) -> int | None:
        slopes = [self.slopes.get(each, 0) for each in statement.inputs]
        match statement, slopes:
            case ir.Operation(operation="add"), [int(a), int(b)]:
                return a + b
            case ir.Operation(operation="sub"), [int(a), int(b)]:
                return a - b
            case ir.Operation(operation="mul", operands=(_, ir.Constant(value=factor))), [int(a), _] if a:
                return int(a * factor)
            case ir.Operation(type_, "cast", (source,)), [int(a)] if a and scalar_of(type_).is_integer:
                return a if size_of(source.type) >= size_of(type_) or source is self.row.counter else None
        return 0 if all(slope == 0 for slope in slopes) else None

    def _lasting(self, test: ir.Value) -> ir.Value:
        """For how many more units along the row a test that is true stays so, at least."""
        build = self.build
        if isinstance(test, ir.Operation) and test.operation in ("lt", "le", "gt", "ge"):
            (value, limit), scalar = self.all(test.operands), scalar_of(test.operands[0].type)
            slope, other = (self.slopes.get(each, 0) for each in test.operands)
            if slope and 0 < slope <= U32.highest and other == 0:
                last = {"lt": build.apply("sub", limit, 1), "le": limit}.get(test.operation, scalar.highest)
                room = build.cast(build.apply("sub", last, value), UNSIGNED[scalar.bits])
                return build.cast(build.apply("div", room, slope), U64)
        return build.constant(U64, 0)

    def count(self, old: ir.For) -> None:
        if old is not self.row:
            return super().count(old)
        build, (start, end, step) = self.build, self.all(old.inputs)
        column = build.declare(old.counter.name, start)

        def one_vector(at: ir.Value) -> None:
            self.values[old.counter] = at
            self.block(old.body)

        def interior(at: ir.Value) -> None:
            moving = [each for each in self.parts if self.slopes[each] != 0 and not _conjuncts(each)]
            rest = build.cast(build.apply("sub", build.apply("sub", end, at), 1), U64)
            more = build.cast(reduce(partial(build.apply, "min"), map(self._lasting, moving), rest), U32)
            after = build.apply(
                "add", at, build.apply("mul", build.apply("add", build.apply("div", more, step), 1), step)
            )
            after.bounds = at.bounds
            build.write(column, after)
            self.passed = set(self.parts)
            build.count(at, after, step, old.span, one_vector, stays_rolled=True)
            self.passed = set()

        def edge(at: ir.Value) -> None:
            build.write(column, build.apply("add", at, step))
            one_vector(at)

        def some_vectors(done: ir.Label) -> None:
            at = self.values[old.counter] = build.read(column)
            at.bounds = 0, build.bounds(end)[1] + 2 * build.bounds(step)[1]
            build.branch(build.apply("ge", at, end), old.span, partial(build.leave, done))
            self.block(self.first)
            is_interior = reduce(partial(build.apply, "and"), map(self.value, self.tests))
            build.branch(is_interior, old.span, partial(interior, at), partial(edge, at))

        build.scope(old.span, lambda done: build.loop(old.span, partial(some_vectors, done)))

    def operation(self, old: ir.Operation) -> ir.Value | None:
        return ir.TRUE if old in self.passed else super().operation(old)

    def spaced_load(self, old: SpacedLoad) -> ir.Value:
        return self.copy(old, memory=self.memory(old.memory))

    def spaced_store(self, old: SpacedStore) -> None:
        self.copy(old, memory=self.memory(old.memory))
