"""Finds what can differ between the units of one vector, and where they can go different ways."""

from __future__ import annotations

from cubec.compiler.ir import nodes as ir
from cubec.compiler.passes.vectorise.cube import Cube, is_unit


class Divergence:
    def __init__(self, body: ir.Block, cube: Cube) -> None:
        self.cube = cube
        self.varying: set[ir.Value | ir.Variable] = set()
        # The branches and loops that only some lanes may run, and the scopes and the leaves of early exits by some.
        self.divergent: set[ir.Statement] = set()
        # The writes that must keep the old value for lanes that wait elsewhere.
        self.partial: set[ir.Write] = set()
        # For each statement, the scopes around it that some lanes may leave from within it.
        self.exits: dict[ir.Statement, dict[ir.Label, None]] = {}
        self._around: list[ir.Statement] = []
        self._depths: dict[ir.Variable | ir.Label, int] = {}
        found = -1
        while found != (found := len(self.varying) + len(self.divergent)):
            self._block(body)

    def _is_within_divergence(self, depth: int) -> bool:
        return not self.divergent.isdisjoint(self._around[depth:])

    def _block(self, block: ir.Block) -> None:
        varying = self.varying
        for statement in block:
            differs = not varying.isdisjoint(statement.inputs)
            match statement:
                case ir.Value():
                    if self._varies(statement, differs):
                        varying.add(statement)
                case ir.Declare():
                    self._depths[statement.variable] = len(self._around)
                    if differs:
                        varying.add(statement.variable)
                case ir.Write():
                    if self._is_within_divergence(self._depths[statement.variable]):
                        self.partial.add(statement)
                    if differs or statement in self.partial:
                        varying.add(statement.variable)
                case ir.Leave():
                    self._leave(statement)
                case ir.Scope():
                    self._depths[statement.label] = len(self._around)
                case ir.If() | ir.For() if differs:
                    self.divergent.add(statement)
                    if isinstance(statement, ir.For) and not varying.isdisjoint((statement.start, statement.step)):
                        varying.add(statement.counter)
            for inner in statement.blocks:
                self._around.append(statement)
                self._block(inner)
                self._around.pop()

    def _varies(self, value: ir.Value, has_varying_input: bool) -> bool:
        match value:
            case ir.Position():
                return is_unit(value)
            case ir.Read():
                return value.variable in self.varying
            case ir.Load():
                return has_varying_input or value.memory.space == "local"
        return isinstance(value, ir.Atomic) or (has_varying_input and not self.cube.splits_unit(value, "div"))

    def _leave(self, leave: ir.Leave) -> None:
        depth = self._depths[leave.label]
        if self._is_within_divergence(depth + 1):
            self.divergent |= {leave, self._around[depth]}
            for statement in self._around[depth + 1 :]:
                self.exits.setdefault(statement, {})[leave.label] = None
