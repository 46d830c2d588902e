"""Turns `let mut x = 0; if c { x = buffer[i]; }` into one load with a guard, where `x` is a line of narrow lanes.

Such a line is unpacked where it is loaded. In a branch, that makes a unit wait for each load before it starts the next.
"""

from __future__ import annotations

from collections import Counter

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.lower.selection import is_zero
from cubec.compiler.passes.prune import prune
from cubec.compiler.passes.simplify import simplify


def guard_loads(body: ir.Block) -> ir.Block:
    flattener = _Flattener(body)
    return simplify(flattener.run(body)) if flattener.branches else body


def trust_guards(body: ir.Block) -> ir.Block:
    """`select(c, x, 0)` is `x` if that is a load with the guard `c`, as in `get(i).unwrap_or(0)`."""
    return prune(_Trusting().run(body)) if any(map(_guarded_load, ir.walk(body))) else body


def _guarded_load(statement: ir.Statement) -> ir.Value | None:
    if not (isinstance(statement, ir.Operation) and statement.operation == "select"):
        return None
    test, value, otherwise = statement.operands
    test = test.operands[0] if isinstance(test, ir.Operation) and test.operation == "splat" else test
    load = _guarded_load(value) or value
    return load if isinstance(load, ir.Load) and load.guard is test and is_zero(otherwise) else None


class _Trusting(Rewriter):
    def operation(self, old: ir.Operation) -> ir.Value | None:
        return self.value(load) if (load := _guarded_load(old)) else super().operation(old)


def _is_zero_line(value: ir.Value) -> bool:
    is_narrow = types.lanes_of(value.type) > 1 and types.scalar_of(value.type).bits < 32
    return is_narrow and is_zero(value)


class _Flattener(Rewriter):
    def __init__(self, body: ir.Block) -> None:
        super().__init__()
        self.writes = Counter(each.variable for each in ir.walk(body) if isinstance(each, ir.Write))
        self.branches: set[ir.Statement] = set()
        self.condition: ir.Value = ir.TRUE
        self._find(body)

    def _find(self, block: ir.Block) -> set[ir.Value]:
        """Notes the branches to flatten. Gives the block's values that are zero unless a load of it takes place."""
        zeros, filled, loaded = set[ir.Variable](), set[ir.Variable](), set[ir.Value]()
        for statement in block:
            inner = [self._find(each) for each in statement.blocks]
            match statement:
                case ir.Declare(variable=variable) if self.writes[variable] == 1 and _is_zero_line(statement.value):
                    zeros.add(variable)
                case ir.Load(memory=memory) if memory.space == "buffer":
                    loaded.add(statement)
                case ir.Read() if statement.variable in filled:
                    loaded.add(statement)
                case ir.If(then=[*before, ir.Write() as last], otherwise=[]):
                    if last.variable in zeros and last.value in inner[0] and all(map(self._has_no_effect, before)):
                        self.branches.add(statement)
                        filled.add(last.variable)
        return loaded

    def _has_no_effect(self, statement: ir.Statement) -> bool:
        return statement in self.branches or isinstance(statement, ir.Operation | ir.Declare | ir.Read | ir.Load)

    def guard(self, old: ir.Access) -> ir.Value:
        return self.build.apply("and", self.condition, super().guard(old))

    def branch(self, old: ir.If) -> None:
        if old not in self.branches:
            return super().branch(old)
        outer = self.condition
        self.condition = self.build.apply("and", outer, self.value(old.condition))
        self.block(old.then)
        self.condition = outer
