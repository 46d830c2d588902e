"""Lets a GPU's compiler step a pointer through a loop, and reach neighbours at constant offsets from it.

It cannot do so by itself, since a 32-bit index may wrap around. Here the index is split into a base, which is widened
once, and a part that is known to be small. A long run of tests `x + constant < limit` likewise shares `limit - x`,
or each sum would keep a register.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.induction import Induction
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.proving import ProvingBuilder
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.passes.prune import prune, reachable
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.types import I32, U32, U64

_LONG_RUN = 8
# Each takes two registers.
_MOST_POINTERS = 8
_Moved = ir.Load | ir.Store


class _Split(NamedTuple):
    """An index is `base + slope * counter + offset`."""

    base: Polynomial
    counter: ir.Counter | None
    slope: int
    offset: int


def split_addresses(body: ir.Block, long_runs_only: bool) -> ir.Block:
    """Only for a kernel with a 32-bit `usize`, where no index in range is past `NARROW_EXTENT`."""
    splitter = _Splitter(body, long_runs_only)
    return prune(splitter.run(body)) if splitter.splits or splitter.walks or splitter.tests else body


def _narrow_accesses(block: ir.Block) -> list[_Moved]:
    moved = (each for each in block if isinstance(each, _Moved))
    return [each for each in moved if each.memory.space == "buffer" and each.index.type is U32]


def _splits(algebra: ProvingBuilder, body: ir.Block, long_runs_only: bool) -> dict[ir.Statement, _Split]:
    runs, splits = defaultdict[Hashable, dict[ir.Statement, _Split]](dict), dict[ir.Statement, _Split]()

    def visit(block: ir.Block, loop: ir.For | None) -> None:
        for statement in block:
            for inner in statement.blocks:
                visit(inner, statement if isinstance(statement, ir.For) and not long_runs_only else loop)
        for access in _narrow_accesses(block):
            if split := _split(algebra, access.index, loop):
                runs[access.memory, *split[:3]][access] = split

    visit(body, None)
    for run in runs.values():
        offsets, first = {each.offset for each in run.values()}, next(iter(run.values()))
        reach = max(offsets) - min(offsets) + (first.slope * algebra.bounds(first.counter)[1] if first.counter else 0)
        if 0 < reach <= NARROW_EXTENT + 1 and len(offsets) >= _LONG_RUN * long_runs_only:
            lowest = min(offsets)
            splits |= {at: _Split(it.base + lowest, *it[1:3], it.offset - lowest) for at, it in run.items()}
    return splits


def _split(algebra: ProvingBuilder, index: ir.Value, loop: ir.For | None) -> _Split | None:
    form = algebra.form(index)
    if loop and algebra.bounds(loop.counter)[0] >= 0:
        slope = form.slope(number := algebra.number(loop.counter))
        if slope and not slope.unknowns and slope.constant > 0:
            base = form.varying - slope * Polynomial.unknown(number)
            return _Split(base, loop.counter, slope.constant, form.constant)
    return _Split(form.varying, None, 0, form.constant) if form.unknowns else None


def _walks(loop: ir.For, splits: dict[ir.Statement, _Split]) -> list[_Moved]:
    """The other accesses that step. Each is in range in every round, so no step of it can have wrapped around."""
    if any(isinstance(each, ir.For | ir.Loop) for each in ir.walk(loop.body)):
        return []
    stepping = Induction(loop).stepping
    unguarded = (each for each in _narrow_accesses(loop.body) if each.guard is ir.TRUE)
    found = [each for each in unguarded if each.index in stepping and each not in splits]
    return found if len(found) <= _MOST_POINTERS else []


def _tests(body: ir.Block) -> Iterator[tuple[ir.Statement, tuple[ir.Value, int, ir.Value]]]:
    """Those in long runs, each with its term, its constant and its limit."""
    runs: dict[tuple[ir.Value, ir.Value], dict[ir.Statement, int]] = defaultdict(dict)
    for each in ir.walk(body):
        match each:
            case ir.Operation(operation="lt", operands=(ir.Operation(operation="add", exact=True) as total, limit)):
                term, added = total.operands
                if total.type is U32 and isinstance(added, ir.Constant) and not isinstance(limit, ir.Constant):
                    runs[term, limit][each] = added.value
    for (term, limit), run in runs.items():
        if len(set(run.values())) >= _LONG_RUN:
            yield from ((test, (term, added, limit)) for test, added in run.items())


class _Splitter(Legaliser):
    def __init__(self, body: ir.Block, long_runs_only: bool) -> None:
        super().__init__()
        self.algebra = ProvingBuilder()
        self.splits, self.tests = _splits(self.algebra, body, long_runs_only), dict(_tests(body))
        loops = () if long_runs_only else (each for each in ir.walk(body) if isinstance(each, ir.For))
        self.walks = {loop: found for loop in loops if (found := _walks(loop, self.splits))}
        # For each access that walks, where it is and how far it steps.
        self.pointers: dict[ir.Statement, tuple[ir.Variable, ir.Value]] = {}

    def _parts(self, old: ir.Statement) -> list[ir.Value]:
        """What `_shared` is computed from."""
        if old in self.tests:
            return [self.tests[old][0], self.tests[old][2]]

        def operands(value: Any) -> tuple[ir.Value, ...]:
            return value.operands if isinstance(value, ir.Operation) and not self.algebra.is_unknown(value) else ()

        assert isinstance(old, _Moved)
        reached = reachable([old.index], operands) - {self.splits[old].counter}
        return [each for each in reached if isinstance(each, ir.Value) and not operands(each)]

    def _shared(self, old: ir.Statement) -> ir.Value:
        """What a statement has in common with its run."""
        build = self.build
        if old in self.tests:
            term, limit = self.all(tuple(self._parts(old)))
            return build.apply("sub", build.apply("max", limit, term), term)
        split, done = self.splits[old], dict[ir.Value, ir.Value]()

        def at_zero(value: ir.Value) -> ir.Value:
            """Computed anew from the unknowns, which a branch does not hide."""
            if value is split.counter:
                return build.constant(value.type, 0)
            if not isinstance(value, ir.Operation) or self.algebra.is_unknown(value):
                return self.value(value)
            if value not in done:
                done[value] = build.operation(value.operation, value.type, tuple(map(at_zero, value.operands)))
            return done[value]

        def base() -> ir.Value:
            assert isinstance(old, _Moved)
            # It is signed, since only its sum with the rest is sure to be in range.
            return build.cast(build.cast(build.apply("add", at_zero(old.index), -split.offset), I32), U64)

        return build.once(split.base, base)

    def branch(self, old: ir.If) -> None:
        """Computes first what later branches can share."""
        inside = list(ir.walk([old]))
        hidden = {*inside, *(each.counter for each in inside if isinstance(each, ir.For))}
        for each in inside if not old.otherwise else ():
            if (each in self.splits or each in self.tests) and hidden.isdisjoint(self._parts(each)):
                self._shared(each)
        super().branch(old)

    def count(self, old: ir.For) -> None:
        if old in self.walks:
            build, induction, (start, _, step) = self.build, Induction(old), self.all(old.inputs)
            counters = start, build.apply("add", start, step)
            for access in self.walks[old]:
                first, second = (induction.ahead(self, each, access.index) for each in counters)
                stride = build.cast(build.cast(build.apply("sub", second, first), I32), U64)
                self.pointers[access] = build.declare(f"{access.memory.name}_at", build.cast(first, U64)), stride
        super().count(old)

    def _index(self, old: _Moved) -> ir.Value:
        build, index = self.build, self.value(old.index)
        if old in self.pointers:
            variable, stride = self.pointers[old]
            build.write(variable, build.apply("add", index := build.read(variable), stride))
        if not (split := self.splits.get(old)):
            return index
        steps = build.apply("mul", build.cast(self.value(split.counter), U64), split.slope) if split.counter else 0
        return build.apply("add", build.apply("add", self._shared(old), steps), split.offset)

    def load(self, old: ir.Load) -> ir.Value | None:
        return self.build.load(old.type, self.memory(old.memory), self._index(old), self.guard(old))

    def store(self, old: ir.Store) -> None:
        self.build.store(self.memory(old.memory), self._index(old), self.guard(old), self.value(old.value))

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if old not in self.tests:
            return super().operation(old)
        return self.build.apply("lt", self.tests[old][1], self._shared(old))
