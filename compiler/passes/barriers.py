"""Refuses a cube barrier that only some units of a cube can reach.

It runs before any optimisation, so that what is accepted does not depend on it. A value *varies* if it may differ
between the units of a cube. Anything read from shared memory or a buffer is taken to vary.
"""

from __future__ import annotations

from cubec.compiler.errors import CompileError, Span, blame_caller
from cubec.compiler.ir import nodes as ir


class DivergenceError(CompileError):
    """A barrier that only some units reach. It is raised after type checking, so the types are known to be right."""


def check_barriers(body: ir.Block) -> None:
    if any(map(ir.is_barrier, ir.walk(body))):
        _Analysis().block(body, 0, None)


def has_divergent_barrier(body: ir.Block) -> bool:
    try:
        check_barriers(body)
    except DivergenceError:
        return True
    return False


class _Analysis:
    """The variables and local arrays that vary at a point are the bits of an integer, which is cheap to copy."""

    def __init__(self) -> None:
        self.varying: set[ir.Value] = set()
        self.bits: dict[object, int] = {}
        self.at_exit: dict[ir.Label, int] = {}
        self.at_repeat: dict[ir.Statement, int] = {}
        # Scopes that some units have left while others carry on, and the branch that split them.
        self.parted: dict[ir.Label, Span] = {}

    def bit(self, storage: object) -> int:
        return 1 << self.bits.setdefault(storage, len(self.bits))

    def block(self, block: ir.Block, state: int, branch: Span | None) -> int:
        for statement in block:
            state = self.statement(statement, state, branch)
        return state

    def statement(self, statement: ir.Statement, state: int, branch: Span | None) -> int:
        varies = any(each in self.varying for each in statement.inputs)
        divergence = branch or next(iter(self.parted.values()), None)
        match statement:
            case ir.Collective() if ir.is_barrier(statement):
                if divergence:
                    raise self.error(statement, divergence)
                return state
            case ir.Collective() | ir.Atomic() | ir.Position(which="unit" | "lane"):
                varies = True
            case ir.Read():
                varies = bool(state & self.bit(statement.variable))
            case ir.Load(memory=memory):
                varies |= memory.space in ("buffer", "shared") or bool(state & self.bit(memory))
            case ir.Declare() | ir.Write():
                bit = self.bit(statement.variable)
                return state | bit if varies or divergence else state & ~bit
            case ir.DeclareArray():
                return state & ~self.bit(statement.memory)
            case ir.Store():
                return state | self.bit(statement.memory) if varies or divergence else state
            case ir.Address(memory=memory) if memory.space == "local":
                return state | self.bit(memory)
            case ir.If():
                inner = branch or (statement.span if varies else None)
                return self.block(statement.then, state, inner) | self.block(statement.otherwise, state, inner)
            case ir.Loop() | ir.For():
                if varies and isinstance(statement, ir.For):
                    self.varying.add(statement.counter)
                return self.loop(statement, state, branch or (statement.span if varies else None))
            case ir.Scope():
                state = self.block(statement.body, state, branch) | self.at_exit.pop(statement.label, 0)
                self.parted.pop(statement.label, None)
                return state
            case ir.Leave():
                self.at_exit[statement.label] = self.at_exit.get(statement.label, 0) | state
                if divergence:
                    self.parted.setdefault(statement.label, divergence)
                return 0
        if varies and isinstance(statement, ir.Value):
            self.varying.add(statement)
        return state

    def loop(self, loop: ir.Loop | ir.For, state: int, branch: Span | None) -> int:
        # Starting from what an earlier visit found keeps nested loops from costing exponential time.
        state |= self.at_repeat.get(loop, 0)
        while True:
            before = state, len(self.parted)
            self.at_repeat[loop] = state = state | self.block(loop.body, state, branch)
            if before == (state, len(self.parted)):
                return state if isinstance(loop, ir.For) else 0

    def error(self, barrier: ir.Collective, branch: Span) -> CompileError:
        hint = "move it out of the branch; if every unit agrees on the condition, wrap that in `cube_uniform(...)`"
        error = DivergenceError(f"only some units of a cube may reach this `{barrier.operation}`", barrier.span, hint)
        error.notes.append(("units can take different paths here", branch))
        for call in barrier.callers:
            blame_caller(error, call)
        return error
