"""Drops whatever has no effect: unused values, and variables and local arrays that are never read."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir


def prune(body: ir.Block) -> ir.Block:
    writers: dict[object, list[ir.Statement]] = defaultdict(list)
    parents: dict[ir.Statement, ir.Statement] = {}
    waiting: list[ir.Statement] = []
    for statement in ir.walk(body):
        for block in statement.blocks:
            parents.update(dict.fromkeys(block, statement))
        match statement:
            case ir.Declare() | ir.Write():
                writers[statement.variable].append(statement)
            case ir.DeclareArray() | ir.Store() if statement.memory.space == "local":
                writers[statement.memory].append(statement)
            case ir.Store() | ir.Atomic() | ir.Leave() | ir.Output() | ir.SourceLine() | ir.Loop() | ir.Native():
                waiting.append(statement)
            case ir.Collective() if statement.type == types.UNIT or statement.operation == "cube_uniform":
                waiting.append(statement)
    live: set[ir.Statement] = set()
    while waiting:
        statement = waiting.pop()
        if statement in live:
            continue
        live.add(statement)
        waiting += statement.inputs
        if statement in parents:
            waiting.append(parents[statement])
        if isinstance(statement, ir.Read | ir.Load | ir.Address):
            waiting += writers.pop(statement.variable if isinstance(statement, ir.Read) else statement.memory, ())
    return _kept(body, live)


def _kept(block: ir.Block, live: set[ir.Statement]) -> ir.Block:
    kept: ir.Block = []
    for statement in block:
        if statement not in live:
            continue
        if isinstance(statement, ir.If):
            statement = replace(statement, then=_kept(statement.then, live), otherwise=_kept(statement.otherwise, live))
        elif isinstance(statement, ir.Loop | ir.For | ir.Scope):
            statement = replace(statement, body=_kept(statement.body, live))
        elif isinstance(statement, ir.SourceLine) and kept and isinstance(kept[-1], ir.SourceLine):
            kept.pop()
        kept.append(statement)
    return kept
