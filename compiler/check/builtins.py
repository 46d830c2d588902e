"""Builtin values and functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod

from cubec.compiler import ops, targets, typed, types
from cubec.compiler.check import comptime, declared, expressions, native, operators, paths, places
from cubec.compiler.check.context import Body, OpenValueError
from cubec.compiler.check.inference import at_defaults, current, is_open, unify
from cubec.compiler.errors import CompileError, Span, counted, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import BOOL, UNIT, Block, Line, Type, element_or_none, scalar_or_none

Arguments = Sequence[tree.Expression]

TARGET_FIELDS = ("name", "arch", "min_plane_dim", "max_plane_dim", "max_cube_dim", "shared_bytes", "line_bytes")
_TYPE_ARGUMENTS = {"bitcast": 1, "size_of": 1, "same_type": 2}


class StaticAssertionError(CompileError):
    pass


def builtin_value(body: Body, segment: tree.Segment) -> typed.Expression:
    name, span, checker = segment.name, segment.span, body.checker
    if name == "TARGET":
        return typed.Constant(types.TARGET, span, ())
    if name == "LINE_SIZE":
        if isinstance(checker.line_size, types.OpenSize):
            raise OpenValueError("`LINE_SIZE` is not known until a launch picks it", span)
        return typed.Constant(body.usize, span, checker.line_size)
    if name != "POS":
        checker.require_units(f"`{name}`", span, "`POS` is the block's first position, and `iota` counts from there")
    if name in paths.CUBE_DIMS:
        if checker.cube_dim is None:
            raise OpenValueError(f"`{name}` is not known before the launch is", span)
        return typed.Constant(
            body.usize, span, (prod(checker.cube_dim), *checker.cube_dim)[paths.CUBE_DIMS.index(name)]
        )
    if name != "POS":
        return typed.Builtin(body.usize, span, name)
    if checker.position_type is None:
        raise CompileError("`POS` needs `#[launch(over = shape)]`", span, "did you mean `ABSOLUTE_POS`?")
    return typed.Builtin(checker.position_type, span, name)


def target_field(body: Body, segment: tree.Segment) -> typed.Expression:
    if segment.name not in TARGET_FIELDS:
        hint = did_you_mean(segment.name, TARGET_FIELDS)
        raise CompileError(f"`TARGET` has no field `{segment.name}`", segment.span, hint)
    value = getattr(body.checker.target, segment.name)
    return typed.Constant(types.TEXT if isinstance(value, str) else body.usize, segment.span, value)


def target_has(body: Body, arguments: Arguments, span: Span) -> typed.Expression:
    expressions.require_count("has", arguments, 1, span)
    feature = expressions.text(body, arguments[0])
    if feature not in targets.FEATURES:
        raise CompileError(f"there is no feature {feature!r}", span, did_you_mean(feature, targets.FEATURES))
    return operators.boolean(feature in body.checker.target.features, span)


def call(body: Body, callee: paths.Builtin, arguments: Arguments, hint: Type | None, span: Span) -> typed.Expression:
    name, _, generics = callee.segment
    if isinstance(callee.owner, Line):
        return _line(body, name, callee.owner, arguments, hint, span)
    if len(generics) != _TYPE_ARGUMENTS.get(name, 0):
        wanted = counted(_TYPE_ARGUMENTS.get(name, 0), "type")
        raise CompileError(f"`{name}` takes {wanted} in `::<...>`", span)
    given = [declared.complete_type(body.checker, body.scope, generic) for generic in generics]
    if name in paths.NATIVE_FUNCTIONS:
        return native.call(body, name, arguments, span)
    if name == "print":
        return _print(body, arguments, span)
    if name in ("assert", "static_assert"):
        return _assertion(body, name, arguments, span)
    if row := ops.FUNCTIONS.get(name) or paths.MATH.get(name):
        return function(body, row, [], arguments, hint, span)
    expressions.require_count(name, arguments, {"select": 3, "bitcast": 1}.get(name, 0), span)
    if name == "select":
        return _select(body, arguments, hint, span)
    if name == "same_type":
        return operators.boolean(given[0] == given[1], span)
    if not scalar_or_none(given[0]):
        raise CompileError(f"`{name}` takes a scalar or a line, not `{given[0]}`", span)
    if name == "size_of":
        return typed.Constant(body.usize, span, types.size_of(given[0]))
    return _bitcast(body, given[0], arguments[0], span)


def function(
    body: Body,
    row: ops.Operation,
    receiver: list[typed.Expression],
    arguments: Arguments,
    hint: Type | None,
    span: Span,
) -> typed.Expression:
    """A row of the table. With a `receiver`, it was written as a method of its first operand."""
    if row.effect != "pure":
        advice = "statements already take effect in order" if row.result == "unit" else "use a block's own reductions"
        body.checker.require_units(f"`{row.name}`", span, advice)
    expressions.require_count(row.name, arguments, row.operands + row.lane_operand - len(receiver), span)
    if row.operands == 0:
        return typed.Apply(BOOL if row.result == "bool" else UNIT, span, row.name, ())
    if row.result == "pair":
        hint = hint.parts[0] if isinstance(hint, types.Tuple) and hint.parts else None
    hint = receiver[0].type if receiver else hint if row.result in ("same", "element", "pair") else None
    written = arguments[: row.operands - len(receiver)]
    if row.domain == "float" and not (hint and (element := element_or_none(hint)) and element.is_float):
        hint = body.literal_type(written[0], types.F32) if written and all(map(tree.is_untyped, written)) else None
    values = receiver + operators.operands(body, written, hint)
    for value in values if row.result == "element" else ():
        if isinstance(value.type, types.Block):
            advice = "write `a @ b`, or `(a * b).sum()`"
            raise CompileError(f"`{row.name}` takes lines, not `{current(value.type)}`", span, advice)
    if len(values) > 1:
        values = operators.broadcast(values, f"call `{row.name}` with", span)
    if row.name == "plane_ballot":
        expressions.coerce(values[0], BOOL)
    if row.lane_operand:
        values.append(operators.convert(places.integer(expressions.as_index(body, arguments[-1])), types.U32, span))
    if row is ops.SIN_COS:
        let, angle = places.hold(values[0], "angle")
        both = tuple(operators.apply(body, ops.FUNCTIONS[name], [angle], row.name, span) for name in ("sin", "cos"))
        pair = typed.Aggregate(types.Tuple((both[0].type,) * 2), span, both)
        return typed.Block(pair.type, span, (let,), pair)
    return operators.apply(body, row, values, row.name, span)


def _select(body: Body, arguments: Arguments, hint: Type | None, span: Span) -> typed.Expression:
    test = expressions.operand(body, arguments[0])
    if element_or_none(test.type) is not BOOL:
        raise expressions.mismatch(BOOL, test.type, test.span)
    options = operators.operands(body, arguments[1:], hint)
    if not element_or_none(options[0].type):
        raise CompileError(f"`select` takes scalars or lines, not `{options[0].type}`", span, "use `if`")
    operators.joint_shape([test, *options], "call `select` with", span)
    options = [operators.splat(option, test.type) for option in options]
    options = operators.broadcast(options, "select between", span)
    test = operators.splat(test, options[0].type)
    if types.lanes_of(test.type) != types.lanes_of(options[0].type):
        raise CompileError(f"`{test.type}` cannot select lanes of `{options[0].type}`", span)
    result = operators.lifted(body, current(options[0].type), [test, *options], "call `select` with", span)
    return typed.Apply(result, span, "select", (test, *options))


def _bitcast(body: Body, wanted: Type, written: tree.Expression, span: Span) -> typed.Expression:
    is_pattern = isinstance(written, tree.Number) and isinstance(written.magnitude, int) and not written.negative
    value = expressions.operand(body, written, types.UNSIGNED[types.scalar_of(wanted).bits] if is_pattern else None)
    # Its bits are what matters, so this use fixes a literal's type.
    unify(value.type, given := at_defaults(value.type))
    for type_ in given, wanted:
        if element_or_none(type_) in (None, BOOL, body.usize):
            raise CompileError(f"`{type_}` cannot be bitcast", span)
    if isinstance(given, Line) and isinstance(wanted, types.Scalar) and types.size_of(given.element) == wanted.size:
        wanted = Line(wanted, given.lanes)
    if isinstance(given, Block):
        if isinstance(wanted, Line):
            raise CompileError(f"a block is bitcast to a scalar type, not `{wanted}`", span)
        wanted = Block(wanted, *given.shape)
    if types.size_of(given) != types.size_of(wanted):
        raise CompileError(f"cannot bitcast `{given}` to `{wanted}`, which has another size", span)
    return typed.Apply(wanted, span, "bitcast", (value,))


def _line(body: Body, name: str, line: Line, arguments: Arguments, hint: Type | None, span: Span) -> typed.Expression:
    guide = hint if isinstance(hint, Line) and unify(line, hint) else line
    lanes = line.lanes if not isinstance(line.lanes, types.OpenSize) else guide.lanes
    if isinstance(lanes, types.OpenSize):
        lanes = body.checker.line_size if name == "splat" else len(arguments)
    if isinstance(lanes, types.OpenSize):
        raise OpenValueError("`LINE_SIZE` is not known until a launch picks it", span)
    declared.line_of(line.element, lanes, span)
    expressions.require_count(name, arguments, 1 if name == "splat" else lanes, span)
    values = operators.operands(body, arguments, guide.element if is_open(line.element) else line.element)
    element = values[0].type if is_open(line.element) else line.element
    items = tuple(expressions.coerce(value, element) for value in values)
    result = declared.line_of(current(element), lanes, span)
    return typed.Apply(result, span, "splat", items) if name == "splat" else typed.Aggregate(result, span, items)


def _assertion(body: Body, name: str, arguments: Arguments, span: Span) -> typed.Expression:
    if len(arguments) != 1:
        expressions.require_count(name, arguments, 2, span)
    message = expressions.text(body, arguments[1]) if arguments[1:] else " ".join(arguments[0].span.text.split())
    if name == "assert":
        with body.nested(branches=True):
            return typed.Assert(UNIT, span, operators.condition(body, arguments[0]), message)
    if not expressions.constant(body.checker, body.scope, arguments[0], BOOL).value:
        raise StaticAssertionError(f"static assertion failed: {message}", span)
    return typed.Block(UNIT, span, ())


def _print(body: Body, arguments: Arguments, span: Span) -> typed.Expression:
    if not arguments:
        raise CompileError('`print` needs a format, as in `print("x = {}", x)`', span)
    texts, values, remaining = [""], [], list(arguments[1:])
    pieces = re.split(r"(\{\{|\}\}|\{\}|[{}])", expressions.text(body, arguments[0]))
    if "{" in pieces or "}" in pieces:
        raise CompileError("a format takes only `{}`", arguments[0].span, "write `{{` and `}}` for braces")
    if pieces.count("{}") != len(remaining):
        message = f"the format has {counted(pieces.count('{}'), 'place')} for {counted(len(remaining), 'value')}"
        raise CompileError(message, span)
    for piece in pieces:
        if piece != "{}":
            texts[-1] += piece[0] if piece in ("{{", "}}") else piece
            continue
        value = expressions.operand(body, remaining.pop(0))
        if value.type is types.TEXT:
            texts[-1] += comptime.evaluate(body.checker, value).value
        elif scalar_or_none(value.type):
            values.append(value)
            texts.append("")
        else:
            hint = "store it, or print a reduction such as `.sum()`" if isinstance(value.type, Block) else None
            raise CompileError(f"`print` takes scalars, lines and text, not `{value.type}`", value.span, hint)
    return typed.Print(UNIT, span, tuple(texts), tuple(values))
