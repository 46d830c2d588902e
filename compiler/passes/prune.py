"""Drops whatever has no effect: unused values, and variables and local arrays that are never read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir


def prune(body: ir.Block) -> ir.Block:
    # A statement needs its operands and the statement around it. A read needs its storage, which needs its writers.
    needs: dict[Hashable, list[Hashable]] = defaultdict(list)
    effects: list[ir.Statement] = []
    for statement in ir.walk(body):
        needs[statement] += statement.inputs
        if isinstance(statement, ir.Operation):
            continue
        for block in statement.blocks:
            needs |= {inner: [statement] for inner in block}
        match statement:
            case ir.Read():
                needs[statement].append(statement.variable)
            case ir.Load() | ir.Address():
                needs[statement].append(statement.memory)
            case ir.Declare() | ir.Write():
                needs[statement.variable].append(statement)
            case ir.DeclareArray() | ir.Store() if statement.memory.space == "local":
                needs[statement.memory].append(statement)
            case ir.Store() | ir.Atomic() | ir.Leave() | ir.Output() | ir.SourceLine() | ir.Loop() | ir.Native():
                effects.append(statement)
            case blocks.Scatter() | ir.Prefetch() | ir.Below() | ir.Coordinate():
                effects.append(statement)
            case ir.Collective() if statement.type == types.UNIT or statement.operation == "cube_uniform":
                effects.append(statement)
    return _kept(body, reachable(effects, needs.__getitem__))


def reachable(starts: Iterable[Hashable], neighbours: Callable[[Hashable], Iterable[Hashable]]) -> set[Hashable]:
    reached, waiting = set(), list(starts)
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += neighbours(node)
    return reached


def _kept(block: ir.Block, live: set[Hashable]) -> ir.Block:
    kept: ir.Block = []
    for statement in block:
        if statement not in live:
            continue
        if not statement.blocks:
            if isinstance(statement, ir.SourceLine) and kept and isinstance(kept[-1], ir.SourceLine):
                kept.pop()
        elif isinstance(statement, ir.If):
            statement = replace(statement, then=_kept(statement.then, live), otherwise=_kept(statement.otherwise, live))
        elif isinstance(statement, ir.Loop | ir.For | ir.Scope):
            statement = replace(statement, body=_kept(statement.body, live))
        elif isinstance(statement, blocks.Each):
            # In place, since it is a value that others name.
            statement.body = _kept(statement.body, live)
        kept.append(statement)
    return kept
