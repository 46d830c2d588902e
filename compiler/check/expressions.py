"""Checks an expression: dispatches by kind, and makes a value fit the type that its context wants."""

from __future__ import annotations

from collections.abc import Sequence

from cubec.compiler import limits, typed, types
from cubec.compiler.check import comptime, places
from cubec.compiler.check.context import Body, Checker, Scope
from cubec.compiler.check.inference import Bindings, current, unify
from cubec.compiler.check.widening import in_two_passes
from cubec.compiler.errors import CompileError, LocatedError, Span, brief, counted, keep_out_of_library
from cubec.compiler.syntax import tree
from cubec.compiler.types import NEVER, Known, Type

TAKE_OUT = "take its value out with `if let`, `match` or `.unwrap_or(x)`"


def check(body: Body, written: tree.Node, hint: Type | None = None) -> typed.Expression:
    """A value or a place. `hint` guides literals and generics, and is not enforced."""
    checker = body.checker
    checker.count(1, written.span)
    checker.depth += 1
    try:
        if checker.depth > limits.EXPRESSION_DEPTH:
            raise CompileError(f"expressions nest more than {limits.EXPRESSION_DEPTH:,} deep", written.span)
        checked = checker.rules[type(written)](body, written, hint)
        if checker.knows_blocks and checked.type.holds_block:
            checker.require_blocks(written.span)
        return checked
    except LocatedError as error:
        keep_out_of_library(error, written.span)
        raise
    finally:
        checker.depth -= 1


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
        forgets_layout = types.is_std(wanted.target, "View") and types.is_std(given.target, "TypedView")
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
        hint = f"compare it, as in `{places.quoted(span)} != 0`"
    elif isinstance(wanted, types.Line) and isinstance(given, types.Scalar):
        hint = f"write `Line::splat({span.text})`" if "\n" not in span.text else None
    elif isinstance(wanted, types.Block) or isinstance(given, types.Block):
        hint = _block_hint(wanted, given, span)
    elif isinstance(given, types.Line) and given.element is wanted:
        hint = "take one lane with `[i]`, or combine them with `.sum()`"
    elif isinstance(given, types.Enum) and given.is_option and given.parts == (wanted,):
        hint = TAKE_OUT
    elif isinstance(wanted, types.Enum) and wanted.is_option and wanted.parts == (given,):
        hint = f"write `Some({brief(span)})`"
    elif (element := types.scalar_or_none(wanted)) and types.scalar_or_none(given):
        hint = (
            f"write `{places.quoted(span)} as {element}`" if types.lanes_of(wanted) == types.lanes_of(given) else None
        )
    elif types.is_std(wanted, "Point") and types.is_std(given, "Point"):
        hint = "they come from different levels, or one has moved; call `.detached()` on both"
    elif str(wanted) == str(given):
        hint = "they differ in a tensor's rank, in what stands behind them, or in the file that defines them"
    return CompileError(f"expected `{wanted}`, found `{given}`", span, hint)


def _block_hint(wanted: Type, given: Type, span: Span) -> str | None:
    if isinstance(given, types.Scalar):
        return f"write `Block::splat({brief(span)})`"
    if isinstance(wanted, types.Scalar):
        return "reduce the block, as with `.sum()`, or call a function of scalars through `map`"
    if not (isinstance(wanted, types.Block) and isinstance(given, types.Block)):
        return None
    if wanted.shape == given.shape:
        return f"write `{places.quoted(span)} as {wanted.element}`"
    return "transpose it with `.t()`" if wanted.shape == given.shape[::-1] else None


def known(constant: Known, span: Span) -> typed.Expression:
    return typed.Constant(current(constant.type), span, constant.value)


def text(body: Body, written: tree.Expression) -> str:
    return str(constant(body.checker, body.scope, written, types.TEXT).value)


def require_count(name: str, arguments: Sequence[object], count: int, span: Span) -> None:
    if len(arguments) != count:
        raise CompileError(f"`{name}` takes {counted(count, 'argument')}, not {len(arguments)}", span)


def constant(checker: Checker, scope: Scope, written: tree.Expression, wanted: Type | None) -> Known:
    return comptime.evaluate(checker, in_two_passes(checker, scope, lambda body: of_type(body, written, wanted)))


def chosen_type(type_: Type | None, span: Span) -> Type:
    """The type of something that a run-time choice gives."""
    if type_ is None or type_ is NEVER:
        return NEVER
    if type_.holds_reference:
        hint = "choose an index or an offset instead, or choose with `comptime if`"
        raise CompileError(f"`{type_}` holds a reference, so it cannot be chosen at run time", span, hint)
    return current(type_)


def branch(body: Body, written: tree.Expression, earlier: Type | None, hint: Type | None) -> typed.Expression:
    with body.nested(branches=True):
        return value(body, written, hint if earlier is None or earlier is NEVER else earlier)


def as_index(body: Body, written: tree.Expression) -> typed.Expression:
    is_plain = isinstance(written, tree.Number) and not written.negative
    return operand(body, written, body.usize if is_plain else None)


def _result_span(expression: typed.Expression) -> Span:
    while isinstance(expression, typed.Block) and expression.result:
        expression = expression.result
    return expression.span


def fitted(expression: typed.Expression, wanted: Type) -> typed.Expression:
    """Like `coerce`, but a mistake points at a block's last expression."""
    try:
        return coerce(expression, wanted)
    except CompileError:
        raise mismatch(current(wanted), current(expression.type), _result_span(expression)) from None


def agreed(earlier: Type | None, branch: typed.Expression) -> Type:
    """The type of a choice whose other branches have the type `earlier`."""
    if earlier is None or earlier is NEVER:
        return branch.type
    if branch.type is not NEVER and not unify(earlier, branch.type):
        raise mismatch(current(earlier), current(branch.type), _result_span(branch))
    return current(earlier)


def storable(type_: Type, span: Span) -> Type:
    """Refuses what a run-time variable cannot hold."""
    if type_ is NEVER:
        raise CompileError("this never gives a value", span)
    if not isinstance(type_, types.Scalar):
        for part in type_.walk():
            if isinstance(part, types.Special):
                raise CompileError(f"`{part}` exists only at compile time", span, "use `const` or `comptime`")
    return type_
