"""A `for` over a walk tells each `#[scoped]` value that its body uses where it is.

It calls `enter(self, walk, first)` before its first round, and `follow(self, walk, position)` as each one starts.
One that only counts, as `for _ in walk.take(n)` does, calls just `resume(self, walk)`, before its first round.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from cubec.compiler import typed, types
from cubec.compiler.check import places
from cubec.compiler.check.context import Body
from cubec.compiler.check.iteration import Visit
from cubec.compiler.check.scoped import call_on_each, sequence
from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree
from cubec.compiler.types import BOOL, UNIT

_FOLLOW = "follow"


def with_followers(body: Body, written: tree.For, loop: typed.For, visits: list[Visit]) -> list[typed.Expression]:
    if not (visits and (users := _outer_uses(body, loop.body))):
        return [loop]
    walks: dict[types.Type, Visit] = {}
    for visit in visits:
        if walks.setdefault(visit.walk.type, visit).position is not visit.position:
            message = "this loop is at two places of one level, so a ring cannot tell which to give"
            raise CompileError(message, visit.walk.span, "loop over one walk, and count the other with `enumerate`")
    for user in users:
        if inner := next((each for each in _walks_followed(loop.body, user) if each.type in walks), None):
            message = f"`{user.span.text}` is used in two nested loops over one level, and can follow only one"
            raise CompileError(message, inner.span, "make the ring inside the outer loop")

    def told(name: str, count: int = 2) -> list[typed.Expression]:
        pairs = product(walks.values(), users)
        return [call for visit, user in pairs for call in call_on_each(body, user, name, *visit[:count])]

    span = loop.span
    if _only_counts(written, visits):
        entry, followed = sequence(told("resume", 1), span), loop
    else:
        # The positions are in terms of the counter.
        entry = sequence([typed.Let(UNIT, span, loop.variable, loop.start), *told("enter")], span)
        followed = replace(loop, body=sequence([*told(_FOLLOW), loop.body], span))
    # In one branch, so that the driver's compiler knows in the loop what the entry has done.
    has_rounds = typed.Apply(BOOL, span, "lt", (loop.start, loop.end))
    return [typed.If(UNIT, span, has_rounds, sequence([entry, followed], span))]


def _only_counts(written: tree.For, visits: list[Visit]) -> bool:
    match written:
        case tree.For(pattern=tree.Wildcard(), values=tree.Call(callee=tree.Member(segment=last))):
            return last.name == "take" and all(isinstance(visit.position, typed.Local) for visit in visits)
    return False


def _outer_uses(body: Body, round_: typed.Expression) -> list[typed.Expression]:
    """The first use of each variable from outside the loop that holds a scoped value."""
    if not body.checker.knows_scoped:
        return []
    nodes = list(typed.walk(round_))
    own = {node.variable for node in nodes if isinstance(node, typed.Let)}
    uses = [node for node in nodes if isinstance(node, typed.Local) and node.type.holds_scoped]
    return list({use.variable: use for use in reversed(uses) if use.variable not in own}.values())


def _names(node: typed.Expression, user: typed.Expression) -> bool:
    assert isinstance(user, typed.Local)
    return any(isinstance(part, typed.Local) and part.variable is user.variable for part in typed.walk(node))


def _walks_followed(
    root: typed.Expression, user: typed.Expression, callers: tuple[typed.Function, ...] = ()
) -> Iterator[typed.Expression]:
    """By this variable, here or in the functions that get it."""
    for call in typed.walk(root):
        if not (isinstance(call, typed.Call) and hasattr(call.function, "body")) or call.function in callers:
            continue
        for parameter, argument in zip(call.function.parameters, call.arguments, strict=True):
            if argument.type.holds_scoped and _names(argument, user):
                if argument.type.is_scoped and call.function.span.in_library and call.function.name == _FOLLOW:
                    yield call.arguments[1]
                else:
                    yield from _walks_followed(call.function.body, places.local(parameter), (*callers, call.function))
