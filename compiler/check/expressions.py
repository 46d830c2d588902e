"""Checks an expression: dispatches by kind, and makes a value fit the type that its context wants."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from cubec.compiler import limits, typed, types
from cubec.compiler.check import (
    aggregates,
    builtins,
    calls,
    control,
    matching,
    operators,
    paths,
    places,
    statements,
    untyped,
    views,
)
from cubec.compiler.check.context import Body, OpenValueError
from cubec.compiler.check.inference import Bindings, current, is_open, unify
from cubec.compiler.check.widening import note_arithmetic
from cubec.compiler.errors import CompileError, LocatedError, Span, brief, keep_out_of_library
from cubec.compiler.syntax import tree
from cubec.compiler.types import Known, Type

TAKE_OUT = "take its value out with `if let`, `match` or `.unwrap_or(x)`"

_Rule = Callable[[Body, Any, Type | None], typed.Expression]
_RULES: dict[type, _Rule] = {}


def check(body: Body, written: tree.Node, hint: Type | None = None) -> typed.Expression:
    """A value or a place. `hint` guides literals and generics, and is not enforced."""
    checker = body.checker
    checker.count(1, written.span)
    checker.depth += 1
    try:
        if checker.depth > limits.EXPRESSION_DEPTH:
            raise CompileError(f"expressions nest more than {limits.EXPRESSION_DEPTH:,} deep", written.span)
        return (_RULES or _rules())[type(written)](body, written, hint)
    except LocatedError as error:
        keep_out_of_library(error, written.span)
        raise
    finally:
        checker.depth -= 1


def _rules() -> dict[type, _Rule]:
    # Filled on first use, since these modules import this one.
    rules: dict[type, _Rule] = {
        tree.Number: _number,
        tree.Literal: _literal,
        tree.Path: _path,
        tree.Range: _range,
        tree.Unary: operators.unary,
        tree.Binary: operators.binary,
        tree.Cast: operators.cast,
        tree.Assign: operators.assign,
        tree.Call: calls.call,
        tree.Member: places.member,
        tree.Index: places.index,
        tree.TupleLiteral: aggregates.tuple_literal,
        tree.ArrayLiteral: aggregates.array_literal,
        tree.Repeat: aggregates.repeat,
        tree.StructLiteral: aggregates.struct_literal,
        tree.Block: statements.block,
        tree.LabelledBlock: control.labelled_block,
        tree.Try: control.question,
        tree.If: control.conditional,
        tree.Loop: control.loop,
        tree.For: control.for_loop,
        tree.Jump: control.jump,
        tree.Match: matching.match,
    }
    _RULES.update(rules)
    return rules


def value(body: Body, written: tree.Node, hint: Type | None = None) -> typed.Expression:
    return as_value(check(body, written, hint))


def as_value(expression: typed.Expression) -> typed.Expression:
    if not expression.type.is_value:
        is_atomic = isinstance(expression.type, types.Atomic)
        hint = (
            "use `.load()`, `.store(v)` or an update such as `.fetch_add(v)`"
            if is_atomic
            else "borrow it with `&` or `&mut`"
        )
        raise CompileError(f"`{expression.type}` cannot be used as a value", expression.span, hint)
    return expression


def operand(body: Body, written: tree.Node, hint: Type | None = None) -> typed.Expression:
    """A value, read through a reference if it is one, as Rust's operators do."""
    return as_value(places.dereferenced(check(body, written, hint)))


def of_type(body: Body, written: tree.Node, wanted: Type | None) -> typed.Expression:
    expression = value(body, written, wanted)
    return coerce(expression, wanted) if wanted else expression


def coerce(expression: typed.Expression, wanted: Type, found: Bindings | None = None) -> typed.Expression:
    """Only references convert: `&mut T` to `&T`, `&[T; N]` to `&Array<T>`, and `&TypedView` to `&View`."""
    given, span = expression.type, expression.span
    if given is types.NEVER:
        return typed.Block(wanted, span, (expression,))
    if isinstance(wanted, types.Reference) and isinstance(given, types.Reference) and given.mutable >= wanted.mutable:
        unsizes = isinstance(wanted.target, types.Buffer) and isinstance(given.target, types.Array)
        forgets_layout = views.is_a(wanted.target, "View") and views.is_a(given.target, "TypedView")
        # A borrow has been checked already, and may be of a temporary.
        if wanted.mutable and not isinstance(expression, typed.Borrow):
            places.require_mutable(places.dereferenced(expression))
        if unsizes or forgets_layout or given.mutable != wanted.mutable:
            place = places.dereferenced(expression)
            place = places.as_buffer(place) if unsizes else places.fields(place)[0] if forgets_layout else place
            expression = typed.Borrow(types.Reference(place.type, wanted.mutable), span, place)
    if not unify(wanted, expression.type, found):
        raise mismatch(current(wanted), current(given), span)
    return expression


def mismatch(wanted: Type, given: Type, span: Span) -> CompileError:
    hint = None
    if isinstance(wanted, types.Reference) and unify(wanted.target, given):
        hint = f"borrow it with `{'&mut' if wanted.mutable else '&'}`"
    elif isinstance(given, types.Reference) and unify(wanted, given.target):
        hint = "read it with `*`"
    elif wanted is types.BOOL and isinstance(given, types.Scalar):
        hint = f"compare it, as in `{quoted(span)} != 0`"
    elif isinstance(wanted, types.Line) and isinstance(given, types.Scalar):
        hint = f"write `Line::splat({span.text})`" if "\n" not in span.text else None
    elif isinstance(given, types.Line) and given.element is wanted:
        hint = "take one lane with `[i]`, or combine them with `.sum()`"
    elif isinstance(given, types.Enum) and given.is_option and given.parts == (wanted,):
        hint = TAKE_OUT
    elif isinstance(wanted, types.Enum) and wanted.is_option and wanted.parts == (given,):
        hint = f"write `Some({brief(span)})`"
    elif (element := types.scalar_or_none(wanted)) and types.scalar_or_none(given):
        hint = f"write `{quoted(span)} as {element}`" if types.lanes_of(wanted) == types.lanes_of(given) else None
    elif isinstance(given, types.Struct) and str(wanted) == str(given) == "Point":
        hint = "they come from different levels, or one has moved; call `.detached()` on both"
    elif str(wanted) == str(given):
        hint = "they differ in a tensor's rank, in what stands behind them, or in the file that defines them"
    return CompileError(f"expected `{wanted}`, found `{given}`", span, hint)


def quoted(span: Span) -> str:
    """The source of an operand, fit to stand before `as` in a hint."""
    text = span.text
    if "\n" in text or len(text) > 40:
        return "(...)"
    outside = text
    while (shorter := re.sub(r"\([^()]*\)|\[[^][]*\]", "", outside)) != outside:
        outside = shorter
    return text if re.fullmatch(r"[-!*]*[\w.:]*", outside) else f"({text})"


def known(constant: Known, span: Span) -> typed.Expression:
    return typed.Constant(current(constant.type), span, constant.value)


def _number(body: Body, written: tree.Number, hint: Type | None) -> typed.Expression:
    is_whole = isinstance(written.magnitude, int)
    scalar = types.scalar_or_none(hint and current(hint))
    if written.suffix:
        scalar = body.usize if written.suffix == "usize" else types.SCALARS[written.suffix]
    elif scalar is None or not (scalar.is_float or (scalar.is_integer and is_whole)):
        scalar = body.literal_type(written, types.I32 if is_whole else types.F32)
    if scalar.is_float:
        size = untyped.fitted(scalar, written.magnitude, written.span)
        return typed.Constant(scalar, written.span, -size if written.negative else size)
    number = untyped.fitted(scalar, -written.magnitude if written.negative else written.magnitude, written.span)
    return note_arithmetic(body, typed.Constant(scalar, written.span, number))


def _literal(body: Body, written: tree.Literal, hint: Type | None) -> typed.Expression:
    return typed.Constant(types.TEXT if isinstance(written.value, str) else types.BOOL, written.span, written.value)


def _range(body: Body, written: tree.Range, hint: Type | None) -> typed.Expression:
    raise CompileError("a range is not a value: it stands in `for`, in a slice or before `.contains`", written.span)


def _path(body: Body, written: tree.Path, hint: Type | None) -> typed.Expression:
    entity = paths.resolve(body.checker, body.scope, written)
    span = written.span
    if isinstance(entity, typed.Variable):
        return typed.Local(current(entity.type) if body.pins is None else entity.type, span, entity)
    if isinstance(entity, types.Hole) or (isinstance(entity, Known) and is_open(entity)):
        raise OpenValueError(f"`{span.text}` is not known here", span)
    if isinstance(entity, untyped.Untyped):
        return untyped.use(body, written, entity)
    if isinstance(entity, Known):
        return known(entity, span)
    if isinstance(entity, paths.Builtin) and entity.segment.name in paths.BUILTIN_VALUES:
        return builtins.builtin_value(body, entity.segment)
    if isinstance(entity, paths.VariantOf | types.Struct):
        return aggregates.construct(body, entity, (), None, hint, span)
    raise CompileError(f"`{span.text}` is not a value", span)
