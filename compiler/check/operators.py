"""Operators, casts and assignment."""

from __future__ import annotations

from collections.abc import Sequence

from cubec.compiler import ops, typed, types
from cubec.compiler.arithmetic import wrap
from cubec.compiler.check import comptime, declared, expressions, impls, places, untyped
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import Pending, at_defaults, current, unify
from cubec.compiler.check.widening import note_arithmetic, note_cast
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.syntax import tree
from cubec.compiler.types import BOOL, Block, Line, Type, element_or_none, scalar_of

_VERBS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "%": "divide", "<<": "shift", ">>": "shift"}
_VERBS |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), "compare")
_COMPARED_WITHOUT_LOOP = 16
TRAITS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "%": "Rem"}
_DOMAINS = {
    "number": "numbers",
    "integer": "integers",
    "float": "floats",
    "bits": "integers or `bool`",
    "bool": "`bool`",
}


def boolean(value: bool, span: Span) -> typed.Expression:
    return typed.Constant(BOOL, span, value)


def _short_circuit(is_or: bool, first: typed.Expression, second: typed.Expression, span: Span) -> typed.Expression:
    short = boolean(is_or, span)
    return typed.If(BOOL, span, first, short, second) if is_or else typed.If(BOOL, span, first, second, short)


def joined(tests: Sequence[typed.Expression], operation: str, span: Span) -> typed.Expression:
    """The `and` or the `or` of tests, as a balanced tree so that many do not nest deeply."""
    if len(tests) < 2:
        return tests[0] if tests else boolean(operation == "and", span)
    halves = joined(tests[: len(tests) // 2], operation, span), joined(tests[len(tests) // 2 :], operation, span)
    return _short_circuit(operation == "or", *halves, halves[0].span)


def operands(body: Body, written: Sequence[tree.Expression], hint: Type | None) -> list[typed.Expression]:
    """Checks operands that should share a type. Bare literals go last, to take the type of the others."""
    checked: dict[int, typed.Expression] = {}
    for position in sorted(range(len(written)), key=lambda at: tree.is_untyped(written[at])):
        checked[position] = expressions.operand(body, written[position], hint)
        hint = checked[position].type if len(checked) == 1 else hint
    return [checked[position] for position in range(len(written))]


def broadcast(values: Sequence[typed.Expression], action: str, span: Span) -> list[typed.Expression]:
    """Gives scalars and lines one type, and blocks one type of element. `action` completes "cannot ..."."""
    lanes = {value.type.lanes for value in values if isinstance(value.type, Line)}
    elements = [element_or_none(value.type) for value in values]
    first = elements[0]
    if len(lanes) > 1 or not all(first and element and unify(first, element) for element in elements):
        raise cannot(action, values, span, _cast_hint(values))
    joint_shape(values, action, span)
    return [splat(value, Line(scalar_of(value.type), *lanes)) if lanes else value for value in values]


def cannot(action: str, values: Sequence[typed.Expression], span: Span, hint: str | None) -> CompileError:
    names = dict.fromkeys(f"`{current(value.type)}`" for value in values)
    return CompileError(f"cannot {action} {' and '.join(names)}", span, hint)


def joint_shape(values: Sequence[typed.Expression], action: str, span: Span) -> tuple[int, int] | None:
    """What the blocks among these broadcast to. None if there is none."""
    shapes = [value.type.shape for value in values if isinstance(value.type, Block)]
    if not shapes:
        return None
    if any(isinstance(value.type, Line) for value in values):
        raise cannot(action, values, span, "a block combines with scalars and other blocks")
    rows, columns = map(max, zip(*shapes, strict=True))
    if not all(height in (1, rows) and width in (1, columns) for height, width in shapes):
        raise cannot(action, values, span, "along each axis the extents must be equal, or 1")
    return rows, columns


def lifted(body: Body, type_: Type, values: Sequence[typed.Expression], action: str, span: Span) -> Type:
    """The type of an elementwise result: `type_`, or a block of its scalars if there is one among the operands."""
    shape = joint_shape(values, action, span)
    return declared.block_of(body.checker, scalar_of(type_), *shape, span) if shape else type_


def _cast_hint(values: Sequence[typed.Expression]) -> str | None:
    elements = [element_or_none(current(value.type)) for value in values]
    wanted = next((element for element in elements if element and element.is_float), elements[0])
    odd = next((value for value, element in zip(values, elements, strict=True) if element is not wanted), None)
    if odd is None or None in elements or wanted is BOOL:
        return None
    return f"write `{places.quoted(odd.span)} as {wanted}`"


def splat(value: typed.Expression, line: Type) -> typed.Expression:
    if isinstance(value.type, Line) or not isinstance(line, Line):
        return value
    return typed.Apply(Line(value.type, line.lanes), value.span, "splat", (value,))


def convert(value: typed.Expression, element: types.Scalar, span: Span) -> typed.Expression:
    if scalar_of(value.type) is element:
        return value
    return typed.Apply(types.shaped_like(value.type, element), span, "cast", (value,))


def require_domain(domain: ops.Domain, type_: Type, shown: str, span: Span) -> types.Scalar:
    element = element_or_none(type_)
    if element is None or not ops.accepts(domain, element):
        hint = "8-bit floats are for storage: cast to `f32` first" if element and element.name[0] == "e" else None
        raise CompileError(f"`{shown}` takes {_DOMAINS.get(domain, 'scalars or lines')}, not `{type_}`", span, hint)
    return element


def apply(
    body: Body, row: ops.Operation, values: Sequence[typed.Expression], shown: str, span: Span
) -> typed.Expression:
    """Applies a row of the table to operands that `broadcast` has passed."""
    type_ = current(values[0].type)
    element = require_domain(row.domain, type_, shown, span)
    type_ = lifted(body, type_, values, f"apply `{shown}` to", span)
    results = {"same": type_, "element": element, "ballot": Line(types.U32, 4)}
    result = results.get(row.result) or types.shaped_like(type_, BOOL if row.result == "bool" else types.U32)
    return typed.Apply(result, span, row.name, tuple(values), shown)


def unary(body: Body, written: tree.Unary, hint: Type | None) -> typed.Expression:
    operator, span = written.operator, written.span
    if operator.startswith("&"):
        target = hint.target if isinstance(hint, types.Reference) else None
        return places.borrow(expressions.check(body, written.operand, target), operator == "&mut", span)
    if operator == "*":
        reference = expressions.check(body, written.operand)
        if not isinstance(reference.type, types.Reference):
            raise CompileError(f"`{reference.type}` is not a reference", span, "leave out the `*`")
        return typed.Deref(reference.type.target, span, reference)
    value = expressions.operand(body, written.operand, hint)
    element = element_or_none(value.type)
    if operator == "-" and (call := overloaded(body, "Neg", [value], span)):
        return call
    if operator == "-" and element and element.kind == "unsigned":
        raise CompileError(f"cannot negate `{value.type}`", span, "subtract it from 0 to wrap around")
    row = ops.OPERATORS["neg" if operator == "-" else "not"]
    return note_arithmetic(body, apply(body, row, [value], operator, span))


def binary(body: Body, written: tree.Binary, hint: Type | None) -> typed.Expression:
    operator, span = written.operator, written.span
    if operator in ("&&", "||"):
        first = condition(body, written.left, operator)
        with body.nested(branches=True):
            return _short_circuit(operator == "||", first, condition(body, written.right, operator), span)
    row = ops.BINARY_OPERATORS[operator]
    if constant := untyped.comparison(body, written, row.name):
        return constant
    if operator in ("<<", ">>"):
        left = expressions.operand(body, written.left, hint)
        right = _shift_count(body, written.right, left.type)
    else:
        left, right = operands(body, [written.left, written.right], hint if row.result == "same" else None)
    if row.name in ("eq", "ne") and not element_or_none(left.type) and unify(left.type, right.type):
        same = equal(body, left, right, span)
        return same if row.name == "eq" else typed.Apply(BOOL, span, "not", (same,))
    if operator in TRAITS and (call := overloaded(body, TRAITS[operator], [left, right], span)):
        return call
    values = broadcast([left, right], _VERBS.get(operator, f"apply `{operator}` to"), span)
    return note_arithmetic(body, apply(body, row, values, operator, span))


def overloaded(body: Body, name: str, values: list[typed.Expression], span: Span) -> typed.Expression | None:
    """With a struct or an enum, an operator is the one method of this trait of `std::ops`."""
    if not any(isinstance(value.type, types.Nominal) for value in values):
        return None
    trait = body.checker.program.library_item("ops", name)
    method = next(each.name for each in trait.members.values() if isinstance(each.item, tree.Function))
    if isinstance(literal := current(values[0].type), Pending):
        # In `2.0 * v` the literal keeps its default if that has the operator, and else takes a type from `v`.
        right = current(values[1].type)
        for option in at_defaults(literal), *(part for part in right.walk() if isinstance(part, types.Scalar)):
            if impls.takes(body.checker, option, trait, right, span) and unify(literal, option):
                break
    subject, *others = (current(value.type, settle=at == 0) for at, value in enumerate(values))
    if not impls.is_overloaded(body.checker, subject, trait, span):
        generic = f"<{others[0]}>" if others and others[0] != subject else ""
        advice = f"write `impl std::ops::{name}{generic} for {subject}`"
        if any(isinstance(value.type, types.Enum) and value.type.is_option for value in values):
            raise CompileError("an `Option` has no arithmetic", span, expressions.TAKE_OUT)
        raise CompileError(f"`{subject}` does not implement `{name}{generic}`", span, advice)
    return body.checker.call_member(body, values[0], tree.Segment(method, span), values[1:], None, span, trait)


def condition(body: Body, written: tree.Expression, operator: str | None = None) -> typed.Expression:
    """`operator` is the `&&` or the `||` that it is an operand of."""
    value = expressions.operand(body, written, BOOL)
    if isinstance(value.type, Block) and operator:
        hint = f"join blocks with `{operator[0]}`, as in `(a < b) {operator[0]} (c < d)`"
        raise CompileError(f"`{operator}` takes one `bool`, not a block", value.span, hint)
    if isinstance(value.type, Block):
        hint = "choose for each element with `select`, or reduce it with `.any()` or `.all()`"
        raise CompileError("a condition cannot be a block", value.span, hint)
    if isinstance(value.type, Line) and value.type.element is BOOL:
        raise CompileError("a condition cannot be a line", value.span, "use `.all()`, `.any()` or `select`")
    return expressions.coerce(value, BOOL)


def _shift_count(body: Body, written: tree.Expression, shifted: Type) -> typed.Expression:
    """A count may have any integer type. Converting it keeps it modulo the width."""
    count = expressions.as_index(body, written)
    element, given = element_or_none(shifted), element_or_none(count.type)
    return convert(count, element, count.span) if element and given and given.is_integer else count


def equal(body: Body, left: typed.Expression, right: typed.Expression, span: Span) -> typed.Expression:
    """Compares text, tuples, structs, enums and arrays, part by part."""
    type_ = left.type
    body.checker.count(1, span)
    if type_ is types.TEXT:
        return boolean(comptime.evaluate(body.checker, left) == comptime.evaluate(body.checker, right), span)
    if element_or_none(type_):
        same = apply(body, ops.OPERATORS["eq"], [left, right], "==", span)
        if isinstance(type_, Block):
            return typed.Reduce(BOOL, span, "and", same, None)
        return typed.Apply(BOOL, span, "line_all", (same,)) if isinstance(type_, Line) else same
    if type_.holds_reference or isinstance(type_, types.Special):
        raise CompileError(f"cannot compare values of type `{type_}`", span)
    lets, sides = zip(places.hold(left, "left"), places.hold(right, "right"), strict=True)
    if isinstance(type_, types.Enum):
        cases = []
        for at, variant in enumerate(type_.variants):
            tests: list[typed.Expression] = [typed.IsVariant(BOOL, span, side, at) for side in sides]
            for position, item in enumerate(variant.items):
                one, other = (typed.Payload(item, span, side, at, position) for side in sides)
                tests.append(equal(body, one, other, span))
            cases.append(joined(tests, "and", span))
        return typed.Block(BOOL, span, lets, joined(cases, "or", span))
    if isinstance(type_, types.Array) and type_.length > _COMPARED_WITHOUT_LOOP:
        return typed.Block(BOOL, span, lets, _all_equal(body, sides, type_.length, span))
    parts = [places.parts(body, side, span) for side in sides]
    tests = [equal(body, one, other, span) for one, other in zip(*parts, strict=True)]
    return typed.Block(BOOL, span, lets, joined(tests, "and", span))


def _all_equal(body: Body, arrays: Sequence[typed.Expression], length: int, span: Span) -> typed.Expression:
    same, at = typed.Variable("same", BOOL, True, span), typed.Variable("at", body.usize, False, span)
    one, other = (places.element(body, array, [places.local(at)], span) for array in arrays)
    step = typed.Assign(types.UNIT, span, places.local(same), equal(body, one, other, span), "and")
    start, end, by = (typed.Constant(body.usize, span, number) for number in (0, length, 1))
    loop = typed.For(types.UNIT, span, at, start, end, by, False, step)
    return typed.Block(BOOL, span, (typed.Let(types.UNIT, span, same, boolean(True, span)), loop), places.local(same))


def cast(body: Body, written: tree.Cast, hint: Type | None) -> typed.Expression:
    wanted, span = declared.resolve(body.checker, body.scope, written.type), written.span
    if isinstance(wanted, types.Hole):
        raise CompileError("`as` needs a scalar type's name", written.type.span)
    if not isinstance(wanted, types.Scalar):
        raise CompileError(f"`as` names a scalar type, not `{wanted}`", written.type.span, "a line is cast per lane")
    if constant := untyped.cast(body, written.operand, wanted, span):
        return constant
    value = expressions.operand(body, written.operand)
    if isinstance(value.type, types.Enum) and not value.type.parts and wanted.is_integer:
        let, held = places.hold(value, "variant")
        numbers = [typed.Constant(wanted, span, wrap(wanted, each.discriminant)) for each in value.type.variants]
        number: typed.Expression = numbers[0]
        for at in range(1, len(numbers)):
            number = typed.Apply(wanted, span, "select", (typed.IsVariant(BOOL, span, held, at), numbers[at], number))
        return typed.Block(wanted, span, (let,), number)
    given = element_or_none(value.type)
    if given is None:
        raise CompileError(f"cannot cast `{value.type}` to `{wanted}`", span)
    if wanted is BOOL and given is not BOOL:
        raise CompileError(f"cannot cast `{value.type}` to `bool`", span, "compare it with `!= 0`")
    note_cast(body, value, wanted, span)
    converted = convert(value, wanted, span)
    return places.copied(value if converted is value else typed.Apply(converted.type, span, "cast", (value,), "as"))


def compound(body: Body, written: tree.Assign, place: typed.Expression) -> tuple[typed.Expression, str]:
    """The right side and the operation of `place += value`."""
    operator, span = written.operator or "", written.span
    row = ops.BINARY_OPERATORS[operator]
    if operator in ("<<", ">>"):
        value = _shift_count(body, written.value, place.type)
    else:
        value = expressions.operand(body, written.value, place.type)
    left, value = broadcast([place, value], _VERBS.get(operator, f"apply `{operator}` to"), span)
    if left is not place:
        raise CompileError(f"cannot store `{left.type}` in `{place.type}`", span, "reduce the line, as with `.sum()`")
    result = apply(body, row, [place, value], operator, span).type
    if isinstance(result, Block) and not unify(place.type, result):
        hint = f"reduce the block, as with `.sum()` or `.row_sum()`, or start from a `{result}` made with `splat`"
        raise CompileError(f"cannot store `{result}` in `{current(place.type)}`", span, hint)
    return value, row.name
