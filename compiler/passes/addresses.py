"""Lets a GPU's compiler step a pointer through a loop, and reach neighbours at constant offsets from it.

It cannot do so by itself, since a 32-bit index may wrap around. Here the index is split into a base, which is widened
once, and a part that is known to be small.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.proving import ProvingBuilder
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.passes.prune import prune
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.types import I32, U32, U64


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
            if isinstance(statement, ir.Load | ir.Store) and statement.memory.space == "buffer":
                if statement.index.type is U32 and (split := _split(algebra, statement.index, loop)):
                    runs[statement.memory, *split[:3]][statement] = split

    visit(body, None)
    splits: dict[ir.Statement, _Split] = {}
    for run in runs.values():
        offsets, first = [each.offset for each in run.values()], next(iter(run.values()))
        reach = max(offsets) - min(offsets) + (first.slope * algebra.bounds(first.counter)[1] if first.counter else 0)
        if 0 < reach <= NARROW_EXTENT + 1:
            lowest = min(offsets)
            splits |= {at: _Split(it.base + lowest, *it[1:3], it.offset - lowest) for at, it in run.items()}
    return prune(_Splitter(splits).run(body)) if splits else body


def _split(algebra: ProvingBuilder, index: ir.Value, loop: ir.For | None) -> _Split | None:
    form = algebra.form(index)
    if loop and algebra.bounds(loop.counter)[0] >= 0:
        slope = form.slope(number := algebra.number(loop.counter))
        if slope and not slope.unknowns and slope.constant > 0:
            return _Split(form.varying - slope * Polynomial.unknown(number), loop.counter, slope.constant, form.constant)
    return _Split(form.varying, None, 0, form.constant) if form.unknowns else None


class _Splitter(Legaliser):
    def __init__(self, splits: dict[ir.Statement, _Split]) -> None:
        super().__init__()
        self.splits = splits

    def _index(self, old: ir.Load | ir.Store) -> ir.Value:
        build, index = self.build, self.value(old.index)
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
