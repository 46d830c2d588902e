"""Closes each value of a `#[scoped]` struct on every way out of the block that made it.

Such a struct only refers to its state, so a copy is the same value and nothing is ever moved. Its `close(self)` must
leave it usable: a block closes what it made even if a copy gets out, unless that is the very expression that ends it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cubec.compiler import typed, types
from cubec.compiler.check import places
from cubec.compiler.check.context import Body
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.types import BOOL, NEVER, UNIT

_Change = Callable[[typed.Expression], typed.Expression]


def call_on_each(body: Body, value: typed.Expression, name: str, *given: typed.Expression) -> list[typed.Expression]:
    """Calls a method of each scoped struct that a place holds or refers to."""
    value = places.dereferenced(value)
    type_, span = value.type, value.span
    if type_.is_scoped:
        return [body.call(value, name, span, *given)]

    def on(parts: Sequence[typed.Expression]) -> list[typed.Expression]:
        return [call for part in parts if part.type.holds_scoped for call in call_on_each(body, part, name, *given)]

    if not isinstance(type_, types.Enum):
        return on(places.parts(body, value, span))
    calls: list[typed.Expression] = []
    for number, variant in enumerate(type_.variants):
        if inside := on([typed.Payload(item, span, value, number, at) for at, item in enumerate(variant.items)]):
            calls.append(typed.If(UNIT, span, typed.IsVariant(BOOL, span, value, number), sequence(inside, span)))
    return calls


def sequence(statements: Sequence[typed.Expression], span: Span) -> typed.Expression:
    return typed.Block(NEVER if statements and statements[-1].type is NEVER else UNIT, span, tuple(statements))


def with_closes(body: Body, whole: typed.Expression) -> typed.Expression:
    """A function's body."""
    return _scope(body, whole) if _makes_any(whole) else whole


def _makes(node: typed.Expression) -> bool:
    """Whether its value may hold a new scoped one."""
    if not node.type.holds_scoped:
        return False
    if isinstance(node, typed.Call):
        return hasattr(node.function, "body") and _makes_any(node.function.body)
    if isinstance(node, typed.Block):
        return any(map(_makes_any, node.children()))
    return isinstance(node, typed.Aggregate) and node.type.is_scoped


def _makes_any(root: typed.Expression) -> bool:
    return any(_makes(node) for node in typed.walk(root) if not isinstance(node, typed.Block))


def _with_children(node: typed.Expression, change: _Change) -> typed.Expression:
    def changed(part: object) -> object:
        if type(part) is tuple:
            return tuple(map(changed, part))
        return change(part) if isinstance(part, typed.Expression) else part

    if isinstance(node, typed.Constant):
        return node
    return type(node)(*map(changed, vars(node).values()))  # type: ignore[arg-type]


def _inside(body: Body, node: typed.Expression, made: list[typed.Expression]) -> typed.Expression:
    """Keeps what the node's operands make in variables, which it adds to `made`."""

    def operand(part: typed.Expression) -> typed.Expression:
        if not _makes_any(part):
            return part
        is_branch = isinstance(node, typed.If) and part is not node.condition
        if is_branch or isinstance(node, typed.Leave):
            return _scope(body, part)
        if not _makes(part):
            return _inside(body, part, made)
        let, held = places.hold(_inside(body, part, made), "scoped")
        made.append(held)
        return typed.Block(part.type, part.span, (let,), held)

    return _scope(body, node) if isinstance(node, typed.Block) else _with_children(node, operand)


def _scope(body: Body, node: typed.Expression) -> typed.Expression:
    block = node if isinstance(node, typed.Block) else typed.Block(node.type, node.span, (), node)
    # The type of what comes out at the end. With a label, the block's own may be that of a jump.
    parts = [*block.statements, *filter(None, [block.result])]
    type_ = NEVER if any(part.type is NEVER for part in parts) else block.result.type if block.result else UNIT
    done: list[typed.Expression] = []
    for at, part in enumerate(parts):
        made: list[typed.Expression] = []
        is_result = part is block.result
        if _makes_any(part):
            # A statement drops its value, so that is kept like an operand.
            part = _inside(body, places.hold(part, "unused")[0] if _makes(part) and not is_result else part, made)
        if not made:
            done.append(part)
            continue
        if jumps := _jumps_out(part):
            message = "this leaves a statement that has begun to make a ring"
            raise CompileError(message, jumps[0].span, "make the ring in a `let` of its own")
        rest = typed.Block(type_, block.span, block.statements[at + 1 :], block.result)
        if is_result:
            part, result = places.hold(part, "result")
            rest = replace(rest, result=result)
        closes = [call for each in reversed(made) for call in call_on_each(body, each, "close")]
        return replace(block, statements=(*done, part), result=_closed(_scope(body, rest), closes))
    return replace(block, statements=tuple(done[: len(block.statements)]), result=done[-1] if block.result else None)


def _jumps_out(root: typed.Expression) -> list[typed.Leave]:
    nodes = list(typed.walk(root))
    own = {node.label for node in nodes if isinstance(node, typed.Block)}
    return [node for node in nodes if isinstance(node, typed.Leave) and node.label not in own]


def _redirected(
    node: typed.Expression, jumps: list[typed.Leave], change: Callable[..., typed.Expression]
) -> typed.Expression:
    rebuilt = _with_children(node, lambda part: _redirected(part, jumps, change))
    return change(rebuilt) if node in jumps else rebuilt


def _closed(rest: typed.Expression, closes: list[typed.Expression]) -> typed.Expression:
    """`rest`, and then `closes` however it ends."""
    span, jumps = rest.span, _jumps_out(rest)

    def after_closes(value: typed.Expression) -> typed.Expression:
        if value.type is NEVER:
            return value
        let, held = places.hold(value, "result")
        return typed.Block(value.type, span, (let, *closes), held)

    # No variable can be assigned a reference. But then no choice at run time gives one either.
    if not jumps or any(each and each.type.holds_reference for each in (rest, *(jump.value for jump in jumps))):
        nothing = sequence([], span)
        return after_closes(
            _redirected(rest, jumps, lambda jump: replace(jump, value=after_closes(jump.value or nothing)))
        )
    return _Meeting(span).closed(rest, jumps, closes)


class _Meeting:
    """Every way out meets at one close, and goes on from there. So some units may return early, and it be a barrier."""

    def __init__(self, span: Span) -> None:
        self.span, self.label = span, typed.Label("scope")
        self.lets: list[typed.Expression] = []
        # For each label, a flag that says to go there, and the value to take. None stands for the end of the block.
        self.flags: dict[typed.Label, typed.Expression] = {}
        self.values: dict[typed.Label | None, typed.Expression] = {}

    def variable(self, name: str, type_: types.Type) -> typed.Expression:
        variable = typed.Variable(name, type_, True, self.span)
        self.lets.append(typed.Let(UNIT, self.span, variable, places.zero(type_, self.span)))
        return places.local(variable)

    def kept(self, label: typed.Label | None, value: typed.Expression) -> typed.Expression:
        if value.type in (UNIT, NEVER):
            return value
        if label not in self.values:
            self.values[label] = self.variable("result", value.type)
        return typed.Assign(UNIT, value.span, self.values[label], value)

    def detour(self, jump: typed.Leave) -> typed.Expression:
        if jump.label not in self.flags:
            self.flags[jump.label] = self.variable("leaves", BOOL)
        kept = [self.kept(jump.label, jump.value)] if jump.value else []
        flagged = typed.Assign(UNIT, jump.span, self.flags[jump.label], typed.Constant(BOOL, jump.span, True))
        return sequence([*kept, flagged, typed.Leave(NEVER, jump.span, self.label)], jump.span)

    def closed(
        self, rest: typed.Expression, jumps: list[typed.Leave], closes: list[typed.Expression]
    ) -> typed.Expression:
        span = self.span
        inside = typed.Block(UNIT, span, (self.kept(None, _redirected(rest, jumps, self.detour)),), None, self.label)
        onward: list[typed.Expression] = [
            typed.Leave(NEVER, span, label, self.values.get(label)) for label in self.flags
        ]
        # Where the block has no end of its own, the last way out needs no test.
        for at, flag in enumerate(list(self.flags.values())[: len(onward) - (rest.type is NEVER)]):
            onward[at] = typed.If(UNIT, span, flag, onward[at])
        return typed.Block(rest.type, span, (*self.lets, inside, *closes, *onward), self.values.get(None))
