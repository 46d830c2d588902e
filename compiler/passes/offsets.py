"""Gives a long run of accesses to a buffer one address and constant offsets, and their tests one limit.

A 32-bit index may wrap, so a GPU's compiler makes each address from its own sum. It also keeps every `x + constant` in
a register. Both cost more than the access itself where a unit moves single values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial, reduce

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.passes.prune import prune
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.types import I32, U32, U64

_LONG_RUN = 8


def constant_offsets(body: ir.Block) -> ir.Block:
    """Only for a kernel with a 32-bit `usize`, where no index in range is past `NARROW_EXTENT`."""
    rewriter = _Offsets(body)
    return prune(rewriter.run(body)) if rewriter.offsets else body


def _is(value: ir.Value, *names: str) -> bool:
    return isinstance(value, ir.Operation) and value.operation in names and value.type is U32


def _unscaled(value: ir.Value) -> ir.Value:
    """`x * n / n` arises where a line's position is counted in elements."""
    match value:
        case ir.Operation(operation="div", operands=(ir.Operation(operation="mul", exact=True) as product, divisor)):
            if product.operands[1] is divisor and isinstance(divisor, ir.Constant) and divisor.value:
                return product.operands[0]
    return value


def _split(value: ir.Value) -> tuple[list[ir.Value], int]:
    """A sum as the terms that vary, and its constant."""
    if isinstance(value := _unscaled(value), ir.Constant):
        return [], value.value
    if not _is(value, "add"):
        return [value], 0
    (terms, constant), (others, other) = map(_split, value.inputs)
    return terms + others, constant + other


class _Offsets(Legaliser):
    def __init__(self, body: ir.Block) -> None:
        super().__init__()
        self.offsets: dict[ir.Statement, tuple[list[ir.Value], int]] = {}
        runs: dict[Hashable, dict[ir.Statement, tuple[list[ir.Value], int]]] = defaultdict(dict)
        for each in ir.walk(body):
            if isinstance(each, ir.Load | ir.Store) and each.memory.space == "buffer" and each.index.type is U32:
                terms, constant = _split(each.index)
                if terms and constant <= NARROW_EXTENT:
                    runs[each.memory, *map(self._recipe, terms)][each] = terms, constant
            match each:
                case ir.Operation(operation="lt", operands=(ir.Operation(operation="add", exact=True) as total, limit)):
                    term, added = total.operands
                    if total.type is U32 and isinstance(added, ir.Constant) and not isinstance(limit, ir.Constant):
                        runs[term, limit][each] = [term, limit], added.value
        for run in runs.values():
            if len({constant for _, constant in run.values()}) >= _LONG_RUN:
                self.offsets |= run

    def _recipe(self, term: ir.Value) -> Hashable:
        """A row times its stride is computed anew in each branch."""
        return term.inputs if _is(term, "mul") else term

    def _shared(self, old: ir.Statement) -> ir.Value:
        """What a statement has in common with its run."""
        build, (terms, _) = self.build, self.offsets[old]
        if isinstance(old, ir.Operation):
            term, limit = self.all(tuple(terms))
            return build.apply("sub", build.apply("max", limit, term), term)
        parts = [build.apply("mul", *self.all(each.inputs)) if _is(each, "mul") else self.value(each) for each in terms]
        # It is signed, since only its sum with an offset is sure to be in range.
        return build.cast(build.cast(reduce(partial(build.apply, "add"), parts), I32), U64)

    def branch(self, old: ir.If) -> None:
        """Computes first what later branches can share."""
        inside = list(ir.walk([old]))
        hidden = {*inside, *(each.counter for each in inside if isinstance(each, ir.For))}
        for each in inside:
            if each in self.offsets:
                is_access = not isinstance(each, ir.Operation)
                terms = self.offsets[each][0]
                if all(hidden.isdisjoint(x.inputs if is_access and _is(x, "mul") else (x,)) for x in terms):
                    self._shared(each)
        super().branch(old)

    def _index(self, old: ir.Load | ir.Store) -> ir.Value:
        if old not in self.offsets:
            return self.value(old.index)
        return self.build.apply("add", self._shared(old), self.offsets[old][1])

    def load(self, old: ir.Load) -> ir.Value | None:
        return self.build.load(old.type, self.memory(old.memory), self._index(old), self.guard(old))

    def store(self, old: ir.Store) -> None:
        self.build.store(self.memory(old.memory), self._index(old), self.guard(old), self.value(old.value))

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if old not in self.offsets:
            return super().operation(old)
        return self.build.apply("lt", self.offsets[old][1], self._shared(old))
