"""Turns the branches of an independent unit that lies inside the grid into guards and `select`s."""

from __future__ import annotations

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.prune import prune


def predicated(body: ir.Block) -> ir.Block:
    """The body must have no loop and no local array. The result has no variable either."""
    return prune(_Predicator().run(body))


class _Predicator(Rewriter):
    keeps_hints = True

    def __init__(self) -> None:
        super().__init__()
        # Whether the statement in hand would run, and for each scope, whether it has been left.
        self.runs: ir.Value = ir.TRUE
        self.left: dict[ir.Label, ir.Value] = {}
        # What each variable holds, and what `runs` was at its declaration.
        self.held: dict[ir.Variable, tuple[ir.Value, ir.Value]] = {}

    def coordinate(self, old: ir.Coordinate) -> ir.Value | None:
        coordinate = super().coordinate(old)
        assert coordinate
        self.build.assume(self.build.apply("lt", coordinate, self.value(old.limit)), True)
        return coordinate

    def guard(self, old: ir.Access) -> ir.Value:
        return self.build.apply("and", self.runs, super().guard(old))

    def declare(self, old: ir.Declare) -> None:
        self.held[old.variable] = self.value(old.value), self.runs

    def read(self, old: ir.Read) -> ir.Value | None:
        return self.held[old.variable][0]

    def write(self, old: ir.Write) -> None:
        (earlier, declared), value = self.held[old.variable], self.value(old.value)
        self.held[old.variable] = (
            value if self.runs is declared else self.build.select(self.runs, value, earlier),
            declared,
        )

    def branch(self, old: ir.If) -> None:
        build, before, condition = self.build, self.runs, self.value(old.condition)
        starts = [build.apply("and", before, each) for each in (condition, build.apply("not", condition))]
        ends = []
        for block, self.runs in zip(old.blocks, starts, strict=True):
            self.block(block if self.runs is not ir.FALSE else [])
            ends.append(self.runs)
        self.runs = before if ends == starts else build.apply("or", *ends)

    def scope(self, old: ir.Scope) -> None:
        before, outer = self.runs, dict(self.left)
        self.left[old.label] = ir.FALSE
        self.block(old.body)
        left = self.left.pop(old.label)
        self.runs = before if self.left == outer else self.build.apply("or", self.runs, left)

    def leave(self, old: ir.Leave) -> None:
        self.left[old.label], self.runs = self.build.apply("or", self.left[old.label], self.runs), ir.FALSE
