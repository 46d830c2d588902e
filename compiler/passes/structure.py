"""Turns `Scope` and `Leave` into `break`, `continue` and `return`, since WGSL has no `goto` and no labels.

A leave at the end of its scope vanishes. `if c { leave }` takes the rest of its block as an `else`. Any other scope
becomes a loop that runs once. A leave that must pass through loops sets a flag, which is tested after each of them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from cubec.compiler import limits
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL

_MOST_ELSES = 6
Labels = frozenset[ir.Label]


@dataclass
class _Loop:
    breaks: Labels
    # Scopes that end with the round. None where `continue` must not be used.
    continues: set[ir.Label] | None
    passing: dict[ir.Label, None] = field(default_factory=dict)


def structure(body: ir.Block) -> ir.Block:
    return _Structurer().block(body, frozenset(), None, "return", 0)


def _without_loop(body: ir.Block, budget: int) -> ir.Block | None:
    """The body of a loop that runs once, as plain branches, if only a few `if c { break }` leave it early."""
    at = next((at for at, each in enumerate(body) if "break" in ir.jumps([each])), None)
    if at is None:
        return body
    match body[at]:
        case ir.Jump():
            return body[:at]
        case ir.If(then=[ir.Jump()], otherwise=[]) as test if budget:
            rest = _without_loop(body[at + 1 :], budget - 1)
            return None if rest is None else body[:at] + [replace(test, then=[], otherwise=rest)] * bool(rest)
    return None


class _Structurer:
    def __init__(self) -> None:
        self.returns: set[ir.Label] = set()
        self.flags: dict[ir.Label, ir.Variable] = {}
        self.free: dict[ir.Statement, Labels] = {}

    def leaves(self, statement: ir.Statement) -> Labels:
        """The scopes outside a statement that it can leave."""
        if isinstance(statement, ir.Leave):
            return frozenset([statement.label])
        if statement.blocks and statement not in self.free:
            inner = frozenset().union(*[self.leaves(each) for block in statement.blocks for each in block])
            self.free[statement] = inner - {statement.label} if isinstance(statement, ir.Scope) else inner
        return self.free.get(statement, frozenset())

    def block(self, block: ir.Block, ending: Labels, loop: _Loop | None, follows: str | None, depth: int) -> ir.Block:
        """`ending` are the scopes that end with this block, and `follows` is the jump that its end is equal to."""
        result: ir.Block = []
        for statement in block:
            tail, after = (ending, follows) if statement is block[-1] else (frozenset(), None)
            if statement.blocks and depth > limits.STRUCTURED_DEPTH:
                assert isinstance(statement, ir.If | ir.Loop | ir.For | ir.Scope)
                raise CompileError("branches, loops and early exits nest too deeply here", statement.span)
            match statement:
                case ir.Leave():
                    result += self.leave(statement.label, tail, loop)
                case ir.If():
                    then, otherwise = [self.block(each, tail, loop, after, depth + 1) for each in statement.blocks]
                    result += [replace(statement, then=then, otherwise=otherwise)] if then or otherwise else []
                case ir.Scope():
                    result += self.scope(statement, tail, loop, after, depth)
                case ir.Loop() | ir.For():
                    # To a browser, a `continue` that only some units take makes the later rounds divergent.
                    inner = _Loop(tail, None if any(map(ir.is_barrier, ir.walk(statement.body))) else set())
                    body = self.block(statement.body, frozenset(), inner, "continue", depth + 1)
                    result += [replace(statement, body=body), *self.passed_on(inner, loop, statement.span)]
                case _:
                    result.append(statement)
        return result

    def leave(self, label: ir.Label, ending: Labels, loop: _Loop | None) -> ir.Block:
        if label in ending:
            return []
        if label in self.returns:
            return [ir.Jump("return")]
        assert loop
        if label in loop.breaks or label in (loop.continues or ()):
            return [ir.Jump("break" if label in loop.breaks else "continue")]
        loop.passing[label] = None
        return [ir.Write(self.flags.setdefault(label, ir.Variable("done", BOOL)), ir.TRUE), ir.Jump("break")]

    def passed_on(self, inner: _Loop, outer: _Loop | None, span: Span) -> ir.Block:
        result: ir.Block = []
        for label in inner.passing:
            flag = ir.Read(BOOL, self.flags[label])
            result += [flag, ir.If(flag, self.leave(label, frozenset(), outer)[-1:], [], span)]
        return result

    def scope(self, scope: ir.Scope, ending: Labels, loop: _Loop | None, follows: str | None, depth: int) -> ir.Block:
        label, body = scope.label, scope.body
        if follows == "return":
            self.returns.add(label)
        elif loop and follows == "break":
            loop.breaks |= {label}
        elif loop and follows == "continue" and loop.continues is not None:
            loop.continues.add(label)
        elif sunk := self.sunk(body, label, _MOST_ELSES if depth < 8 else 0):
            body = sunk
        else:
            once = _Loop(ending | {label}, None)
            body = self.block(body, once.breaks, once, "break", depth + 1)
            body += [] if body and isinstance(body[-1], ir.Jump) else [ir.Jump("break")]
            plain = _without_loop(body, _MOST_ELSES if depth < 8 else 0)
            body = [ir.Loop(body, scope.span)] if plain is None else plain
            return self.with_flag(label, [*body, *self.passed_on(once, loop, scope.span)])
        return self.with_flag(label, self.block(body, ending | {label}, loop, follows, depth))

    def with_flag(self, label: ir.Label, block: ir.Block) -> ir.Block:
        return [ir.Declare(self.flags[label], ir.FALSE), *block] if label in self.flags else block

    def sunk(self, block: ir.Block, label: ir.Label, budget: int) -> ir.Block | None:
        """The block rearranged so that only its last statement leaves the scope, if a few `else`s can do that."""
        at = next((at for at, each in enumerate(block) if label in self.leaves(each)), None)
        if at is None:
            return block
        first, rest = block[at], block[at + 1 :]
        if isinstance(first, ir.If):
            branches = list(first.blocks)
            if rest:
                ends = [bool(each) and self.always_leaves(each[-1]) for each in branches]
                if budget == 0 or not any(ends):
                    return None
                branches[ends[0]] = branches[ends[0]] + ([] if all(ends) else rest)
            then, otherwise = [self.sunk(each, label, budget - bool(rest)) for each in branches]
            if then is None or otherwise is None:
                return None
            return [*block[:at], replace(first, then=then, otherwise=otherwise)]
        if isinstance(first, ir.Scope) and not rest:
            body = self.sunk(first.body, label, budget)
            return None if body is None else [*block[:at], replace(first, body=body)]
        return None if rest else block

    def always_leaves(self, statement: ir.Statement) -> bool:
        if isinstance(statement, ir.If):
            return all([bool(each) and self.always_leaves(each[-1]) for each in statement.blocks])
        return isinstance(statement, ir.Leave)
