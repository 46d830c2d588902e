"""Places the barriers: one before each use of a memory that an earlier use, since the last barrier, conflicts with."""

from __future__ import annotations

from collections.abc import Callable

from cubec.compiler.blocks.units import Barrier, EndOfBlock, Touch
from cubec.compiler.ir import nodes as ir

Uses = frozenset[tuple[ir.Memory, str]]


def place_barriers(body: ir.Block, barrier: Callable[[], ir.Block]) -> None:
    analysis = _Analysis()
    analysis.block(body, frozenset())
    for block in [body, *(inner for statement in ir.walk(body) for inner in statement.blocks)]:
        if any(isinstance(each, Touch | Barrier | EndOfBlock) for each in block):
            block[:] = [
                new
                for each in block
                for new in (
                    barrier() if each in analysis.needed else [] if isinstance(each, Touch | EndOfBlock) else [each]
                )
            ]


class _Analysis:
    def __init__(self) -> None:
        self.needed: set[ir.Statement] = set()
        self.at_exit: dict[ir.Label, Uses] = {}
        self.at_repeat: dict[ir.Statement, Uses] = {}

    def block(self, block: ir.Block, uses: Uses) -> Uses:
        for statement in block:
            match statement:
                case Barrier():
                    self.needed.add(statement)
                    uses = frozenset()
                case Touch(memory, use, is_settled):
                    conflicts = any(other is memory and (earlier != use or use == "write") for other, earlier in uses)
                    if conflicts and not is_settled:
                        self.needed.add(statement)
                    uses = (frozenset() if statement in self.needed else uses) | {(memory, use)}
                case EndOfBlock():
                    uses = frozenset(each for each in uses if each[0].space != "buffer")
                case ir.If():
                    uses = self.block(statement.then, uses) | self.block(statement.otherwise, uses)
                case ir.Loop() | ir.For():
                    uses |= self.at_repeat.get(statement, frozenset())
                    while not (after := self.block(statement.body, uses)) <= uses:
                        self.at_repeat[statement] = uses = uses | after
                case ir.Scope():
                    uses = self.block(statement.body, uses) | self.at_exit.pop(statement.label, frozenset())
                case ir.Leave():
                    self.at_exit[statement.label] = self.at_exit.get(statement.label, frozenset()) | uses
                    uses = frozenset()
        return uses
