"""`if`, loops and jumps."""

from __future__ import annotations

from cubec.compiler import typed
from cubec.compiler.check import comptime, expressions, following, iteration, matching, operators, places
from cubec.compiler.check.context import Body, Exit, LoopExits
from cubec.compiler.check.inference import current
from cubec.compiler.errors import CompileError, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import BOOL, NEVER, UNIT, Enum, Type

# A longer `else if` chain is laid out flat, since targets limit nesting.
_NESTED_CHAIN = 4


def conditional(body: Body, written: tree.If, hint: Type | None) -> typed.Expression:
    span = written.span
    if written.comptime:
        link: tree.Expression | None = written
        # `else if` carries on the comptime choice.
        while isinstance(link, tree.If):
            taken = comptime.evaluate(body.checker, operators.condition(body, link.condition)).value
            link = link.then if taken else link.otherwise
        return expressions.value(body, link, hint) if link else typed.Block(UNIT, span, ())
    cases: list[tuple[typed.Expression, typed.Expression]] = []
    type_: Type | None = None
    link = written
    while isinstance(link, tree.If) and not link.comptime:
        body.branch_depth += bool(cases)
        test = operators.condition(body, link.condition)
        body.branch_depth -= bool(cases)
        cases.append((test, expressions.branch(body, link.then, type_, hint)))
        type_ = expressions.agreed(type_, cases[-1][1])
        link = link.otherwise
    otherwise = expressions.branch(body, link, type_, hint) if link else None
    if otherwise is None and type_ not in (UNIT, NEVER):
        raise CompileError(f"this `if` gives `{type_}`, so it needs an `else`", span)
    result = expressions.chosen_type(expressions.agreed(type_, otherwise) if otherwise else UNIT, span)
    if len(cases) > _NESTED_CHAIN:
        label = typed.Label("chain")
        exits = [typed.If(UNIT, test.span, test, typed.Leave(NEVER, span, label, then)) for test, then in cases]
        return typed.Block(result, span, tuple(exits), otherwise, label)
    for test, then in reversed(cases):
        otherwise = typed.If(result, span, test, then, otherwise)
    assert otherwise
    return otherwise


def jump(body: Body, written: tree.Jump, hint: Type | None) -> typed.Expression:
    keyword, span = written.keyword, written.span
    if keyword == "return":
        if body.returns is None:
            raise CompileError("`return` is outside a function", span)
        destination = body.returns
    else:
        loops = [each for each in body.loops if (each.name == written.label if written.label else each.next)]
        if not loops and written.label:
            advice = did_you_mean(written.label, [each.name for each in body.loops if each.name])
            raise CompileError(f"no enclosing loop is labelled `{written.label}`", span, advice)
        if not loops:
            raise CompileError(f"`{keyword}` is outside a loop", span)
        if written.value and not loops[-1].takes_value:
            raise CompileError("only `loop` can break with a value", written.value.span)
        if not (found := loops[-1].end if keyword == "break" else loops[-1].next):
            raise CompileError(f"`{written.label}` labels a block, which cannot be continued", span)
        destination = found
    value: typed.Expression = typed.Block(UNIT, span, ())
    if written.value:
        value = expressions.value(body, written.value, destination.type or destination.expected)
    if keyword == "return" and destination.expected:
        value = expressions.coerce(value, destination.expected)
    if body.branch_depth > destination.branch_depth:
        expressions.chosen_type(value.type, span)
    destination.type = expressions.agreed(destination.type, value)
    return typed.Leave(NEVER, span, destination.label, value if written.value else None)


def question(body: Body, written: tree.Try, hint: Type | None) -> typed.Expression:
    option, span = expressions.operand(body, written.operand), written.span
    if not (isinstance(option.type, Enum) and option.type.is_option):
        raise CompileError(f"`?` takes an `Option`, not `{option.type}`", span)
    result = body.returns and body.returns.expected
    if not (body.returns and isinstance(result, Enum) and result.is_option):
        raise CompileError("`?` needs a function whose result is an `Option`", span, "use `let ... else` or `match`")
    let, held = places.hold(option, "option")
    none = typed.MakeVariant(expressions.chosen_type(result, span), span, 0, ())
    body.returns.type = expressions.agreed(body.returns.type, none)
    leave = typed.If(
        UNIT, span, typed.IsVariant(BOOL, span, held, 0), typed.Leave(NEVER, span, body.returns.label, none)
    )
    value = typed.Payload(option.type.parts[0], span, held, 1, 0)
    return typed.Block(value.type, span, (let, leave), value)


def labelled_block(body: Body, written: tree.LabelledBlock, hint: Type | None) -> typed.Expression:
    end = _new_exit(body, "break", hint)
    with body.nested(loop=LoopExits(written.label, end, None, takes_value=True)):
        value = expressions.value(body, written.block, hint)
    return typed.Block(expressions.agreed(end.type, value), written.span, (), value, end.label)


def _new_exit(body: Body, name: str, expected: Type | None = None) -> Exit:
    return Exit(typed.Label(name), expected, body.branch_depth)


def _round(body: Body, written: tree.Block, before: list[typed.Expression]) -> typed.Expression:
    """One round of the innermost loop, which `continue` leaves."""
    block = expressions.fitted(expressions.value(body, written, UNIT), UNIT)
    onward = body.loops[-1].next
    assert onward
    return typed.Block(UNIT, written.span, (*before, block), None, onward.label if onward.type else None)


def loop(body: Body, written: tree.Loop, hint: Type | None) -> typed.Expression:
    end, span = _new_exit(body, "break", hint), written.span
    exits = LoopExits(written.label, end, _new_exit(body, "continue"), takes_value=written.condition is None)
    with body.nested(branches=True, loop=exits):
        before: list[typed.Expression] = []
        if written.condition:
            test = operators.condition(body, written.condition)
            ended = typed.Apply(BOOL, test.span, "not", (test,))
            before, end.type = [typed.If(UNIT, test.span, ended, typed.Leave(NEVER, span, end.label))], UNIT
        repeated = typed.Loop(NEVER, span, _round(body, written.body, before))
    return typed.Block(expressions.chosen_type(end.type, span), span, (repeated,), None, end.label)


def for_loop(body: Body, written: tree.For, hint: Type | None) -> typed.Expression:
    end, span = _new_exit(body, "break"), written.span
    rounds = _unrolled(body, written, end) if written.unrolled else _counted(body, written, end)
    return typed.Block(UNIT, span, tuple(rounds), None, end.label if end.type else None)


def _counted(body: Body, written: tree.For, end: Exit) -> list[typed.Expression]:
    visits: list[iteration.Visit] = []
    lets, counting, item = iteration.prepared(body, written.values, visits=visits)
    counter = typed.Variable(written.pattern.bare_name or "round", current(counting.start.type), False, written.span)
    with body.nested(branches=True, loop=LoopExits(written.label, end, _new_exit(body, "continue"))):
        before = matching.bind_irrefutable(body, written.pattern, item(places.local(counter)))
        repeated = typed.For(UNIT, written.span, counter, *counting[:4], _round(body, written.body, before))
    return [*lets, *following.with_followers(body, written, repeated, visits)]


def _unrolled(body: Body, written: tree.For, end: Exit) -> list[typed.Expression]:
    rounds, counting, item = iteration.prepared(body, written.values, unrolled=True)
    try:
        start, stop, step = (comptime.evaluate(body.checker, bound).value for bound in counting[:3])
    except comptime.NotConstantError as error:
        error.help = "an unrolled loop needs constant bounds: count from 0, and add the start inside"
        raise
    if step < 1:
        raise CompileError("a step must be at least 1", counting.step.span)
    values = range(start, stop + counting.inclusive)
    for adapter in counting.adapters:
        values = values[:: -1 if adapter == "rev" else step]
    body.checker.count(len(values[: 2**31]), written.span)
    for value in values:
        element = item(typed.Constant(counting.start.type, written.span, value))
        with body.nested(loop=LoopExits(written.label, end, _new_exit(body, "continue"))):
            rounds.append(_round(body, written.body, _bind_known_parts(body, written.pattern, element)))
    return rounds


def _bind_known_parts(body: Body, pattern: tree.Pattern, item: typed.Expression) -> list[typed.Expression]:
    """Binds as constants what is known, such as the position from `enumerate`, and the rest as variables."""
    if known := comptime.attempt(body.checker, item):
        matching.bind_constant(body, pattern, known)
        return []
    if isinstance(item, typed.Aggregate) and isinstance(pattern, tree.SequencePattern) and not pattern.path:
        is_plain = not any(isinstance(part, tree.Rest) for part in pattern.items)
        if is_plain and len(pattern.items) == len(item.items):
            return [
                let for pair in zip(pattern.items, item.items, strict=True) for let in _bind_known_parts(body, *pair)
            ]
    return matching.bind_irrefutable(body, pattern, item)
