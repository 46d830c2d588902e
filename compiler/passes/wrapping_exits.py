"""Hides from a WGSL driver the constant that a loop's exit compares with, where the other side may wrap around.

Mesa works out the round in which such an exit is taken as if nothing wrapped, and drops it if the loop ends sooner.
"""

from __future__ import annotations

from collections.abc import Iterator

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.proving import is_integer
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.passes.strict_floats import unknown_zero
from cubec.compiler.types import BOOL, scalar_of


def hide_wrapping_exits(body: ir.Block, declared: list[ir.Input | ir.Memory]) -> ir.Block:
    tests = set(_tests(body, in_loop=False))
    return _Hider(tests, declared).run(body) if tests else body


def _tests(block: ir.Block, in_loop: bool) -> Iterator[ir.Value]:
    for statement in block:
        for inner in statement.blocks:
            yield from _tests(inner, in_loop or isinstance(statement, ir.For | ir.Loop))
            if in_loop and isinstance(statement, ir.If) and inner and isinstance(inner[-1], ir.Leave):
                yield from filter(_may_wrap, _parts(statement.condition))


def _parts(condition: ir.Value) -> set[ir.Value]:
    found, waiting = set[ir.Value](), [condition]
    while waiting:
        if (part := waiting.pop()) not in found and isinstance(part, ir.Operation) and part.type is BOOL:
            found.add(part)
            waiting += part.operands
    return found


def _may_wrap(test: ir.Value) -> bool:
    if not (isinstance(test, ir.Operation) and test.operation in ("lt", "le", "gt", "ge")):
        return False
    inexact = (each for each in test.operands if isinstance(each, ir.Operation) and not each.exact)
    wraps = any(each.operation in ("add", "sub", "cast") and is_integer(each.operands[0].type) for each in inexact)
    return wraps and is_integer(test.operands[0].type) and any(isinstance(each, ir.Constant) for each in test.operands)


class _Hider(Legaliser):
    def __init__(self, tests: set[ir.Value], declared: list[ir.Input | ir.Memory]) -> None:
        super().__init__()
        self.tests, self.zero = tests, unknown_zero(self.build, declared)

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if old not in self.tests:
            return super().operation(old)
        build, operands = self.build, self.all(old.operands)
        zero = build.cast(self.zero, scalar_of(operands[0].type))
        hidden = (build.apply("add", each, zero) if isinstance(each, ir.Constant) else each for each in operands)
        return build.apply(old.operation, *hidden)
