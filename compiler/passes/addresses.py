"""Lets a GPU's compiler step a pointer through a loop, and reach neighbours at constant offsets from it.

It cannot do so by itself, since a 32-bit index may wrap around. Here the index is split into a base, which is widened
once, and a part that is known to be small.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.induction import Induction
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.proving import ProvingBuilder
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.passes.prune import prune
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.types import I32, U32, U64

# Each takes two registers.
_MOST_POINTERS = 8


class _Split(NamedTuple):
    """An index is `base + slope * counter + offset`."""

    base: Polynomial
    counter: ir.Counter | None
    slope: int
    offset: int


def split_addresses(body: ir.Block) -> ir.Block:
    """Only for a kernel with a 32-bit `usize`, where no index in range is past `NARROW_EXTENT`."""
    algebra, runs = ProvingBuilder(), defaultdict[Hashable, dict[ir.Statement, _Split]](dict)

    def visit(block: ir.Block, loop: ir.For | None) -> None:
        for statement in block:
            for inner in statement.blocks:
                visit(inner, statement if isinstance(statement, ir.For) else loop)
        for access in _narrow_accesses(block):
            if split := _split(algebra, access.index, loop):
                runs[access.memory, *split[:3]][access] = split

    visit(body, None)
    splits: dict[ir.Statement, _Split] = {}
    for run in runs.values():
        offsets, first = [each.offset for each in run.values()], next(iter(run.values()))
        reach = max(offsets) - min(offsets) + (first.slope * algebra.bounds(first.counter)[1] if first.counter else 0)
        if 0 < reach <= NARROW_EXTENT + 1:
            lowest = min(offsets)
            splits |= {at: _Split(it.base + lowest, *it[1:3], it.offset - lowest) for at, it in run.items()}
    walks = {loop: found for loop in ir.walk(body) if isinstance(loop, ir.For) and (found := _walks(loop, splits))}
    return prune(_Splitter(splits, walks).run(body)) if splits or walks else body


def _narrow_accesses(block: ir.Block) -> list[ir.Load | ir.Store]:
    moved = (each for each in block if isinstance(each, ir.Load | ir.Store))
    return [each for each in moved if each.memory.space == "buffer" and each.index.type is U32]


def _walks(loop: ir.For, splits: dict[ir.Statement, _Split]) -> list[ir.Load | ir.Store]:
    """The other accesses that step. Each is in range in every round, so no step of it can have wrapped around."""
    if any(isinstance(each, ir.For | ir.Loop) for each in ir.walk(loop.body)):
        return []
    stepping = Induction(loop).stepping
    unguarded = (each for each in _narrow_accesses(loop.body) if each.guard is ir.TRUE)
    found = [each for each in unguarded if each.index in stepping and each not in splits]
    return found if len(found) <= _MOST_POINTERS else []


def _split(algebra: ProvingBuilder, index: ir.Value, loop: ir.For | None) -> _Split | None:
    form = algebra.form(index)
    if loop and algebra.bounds(loop.counter)[0] >= 0:
        slope = form.slope(number := algebra.number(loop.counter))
        if slope and not slope.unknowns and slope.constant > 0:
            return _Split(
                form.varying - slope * Polynomial.unknown(number), loop.counter, slope.constant, form.constant
            )
    return _Split(form.varying, None, 0, form.constant) if form.unknowns else None


class _Splitter(Legaliser):
    def __init__(self, splits: dict[ir.Statement, _Split], walks: dict[ir.For, list[ir.Load | ir.Store]]) -> None:
        super().__init__()
        self.splits, self.walks = splits, walks
        # For each access that walks, where it is and how far it steps.
        self.pointers: dict[ir.Statement, tuple[ir.Variable, ir.Value]] = {}

    def count(self, old: ir.For) -> None:
        build, (start, _, step) = self.build, self.all(old.inputs)
        induction = Induction(old) if old in self.walks else None
        for access in self.walks.get(old, ()):
            assert induction
            first, second = (induction.ahead(self, at, access.index) for at in (start, build.apply("add", start, step)))
            stride = build.cast(build.cast(build.apply("sub", second, first), I32), U64)
            self.pointers[access] = build.declare(f"{access.memory.name}_at", build.cast(first, U64)), stride
        super().count(old)

    def _index(self, old: ir.Load | ir.Store) -> ir.Value:
        build, index = self.build, self.value(old.index)
        if old in self.pointers:
            variable, stride = self.pointers[old]
            build.write(variable, build.apply("add", index := build.read(variable), stride))
        if not (split := self.splits.get(old)):
            return index
        counter = self.value(split.counter) if split.counter else build.constant(U32, 0)

        def base() -> ir.Value:
            if not split.base.unknowns:
                return build.constant(U64, split.base.constant)
            moved = build.apply("add", build.apply("mul", build.cast(counter, U32), split.slope), split.offset)
            # It is signed, since only the whole sum is sure to be in range.
            return build.cast(build.cast(build.apply("sub", index, moved), I32), U64)

        steps = build.apply("mul", build.cast(counter, U64), split.slope)
        return build.apply("add", build.apply("add", build.once(split.base, base), steps), split.offset)

    def load(self, old: ir.Load) -> ir.Value | None:
        return self.build.load(old.type, self.memory(old.memory), self._index(old), self.guard(old))

    def store(self, old: ir.Store) -> None:
        self.build.store(self.memory(old.memory), self._index(old), self.guard(old), self.value(old.value))
