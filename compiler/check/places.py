"""Fields, indexing, slices and borrows, and which of them may be written."""

from __future__ import annotations

import re

from cubec.compiler import typed, types
from cubec.compiler.check import comptime
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import current
from cubec.compiler.errors import CompileError, Span

PROJECTIONS = (typed.Field, typed.Payload, typed.Index, typed.Slice, typed.Storage)

VIEW_ELEMENT = "item of a view"


class RankError(CompileError):
    """A tensor is used as if it had another rank."""


def dereferenced(expression: typed.Expression) -> typed.Expression:
    if isinstance(expression, typed.Borrow) and expression.type == types.Reference(expression.place.type, True):
        return expression.place
    if isinstance(expression.type, types.Reference):
        return typed.Deref(expression.type.target, expression.span, expression)
    return expression


def as_buffer(place: typed.Expression) -> typed.Expression:
    assert isinstance(place.type, types.Array)
    return typed.Slice(types.Buffer(place.type.element), place.span, place)


def root_of(place: typed.Expression) -> typed.Expression:
    while isinstance(place, PROJECTIONS):
        place = place.base
    return place


def is_mutable(place: typed.Expression) -> bool:
    match root_of(place):
        case typed.Local(variable=variable):
            return variable.mutable
        case typed.Deref(reference=typed.Expression(type=types.Reference(mutable=mutable)) as reference):
            return mutable and not is_behind_shared(reference)
        case typed.Constant():
            return False
    return True


def is_behind_shared(place: typed.Expression) -> bool:
    """Whether it is reached through a `&`. A reference or a view there cannot be written through."""
    return isinstance(root_of(place), typed.Deref) and not is_mutable(place)


def require_mutable(place: typed.Expression) -> None:
    if is_element(place) and isinstance(place.type, types.Block):
        raise CompileError("gathered elements are a copy", place.span, "write them with `t[rows, columns] = value`")
    if is_element(root_of(place)):
        raise CompileError("an item of a view can only be written whole", place.span, "write `view[pos] = value`")
    if is_mutable(place):
        return
    match root := root_of(place):
        case typed.Local(variable=variable):
            message, hint = f"`{variable.name}` is not mutable", f"declare it `mut {variable.name}`"
        case typed.Deref(reference=reference):
            holder = (root_of(reference) if is_behind_shared(reference) else root).type
            message, hint = f"cannot write through `&{holder}`", f"take `&mut {holder}` instead"
        case _:
            message, hint = "cannot change a constant", "copy it with `let mut` first"
    raise CompileError(message, place.span, hint)


def borrow(place: typed.Expression, mutable: bool, span: Span) -> typed.Expression:
    """Borrowing a reference borrows what it refers to."""
    place = dereferenced(place)
    if mutable and not isinstance(place, typed.Constant):
        require_mutable(place)
    if place.type is types.NEVER or place.type in (types.TEXT, types.TARGET):
        raise CompileError("this cannot be borrowed", span)
    return typed.Borrow(types.Reference(place.type, mutable), span, place)


def hold(expression: typed.Expression, name: str) -> tuple[typed.Let, typed.Expression]:
    """Evaluates a value once, so that it can be used many times."""
    variable = typed.Variable(name, expression.type, False, expression.span)
    return typed.Let(types.UNIT, expression.span, variable, expression), local(variable)


def copied(value: typed.Expression) -> typed.Expression:
    """A value that is no place, so that borrowing it cannot reach the original."""
    root = root_of(value)
    is_place = isinstance(root, typed.Local | typed.Deref) or (isinstance(root, typed.Constant) and root is not value)
    return typed.Block(value.type, value.span, (), value) if is_place else value


def local(variable: typed.Variable) -> typed.Expression:
    return typed.Local(variable.type, variable.span, variable)


def zero(type_: types.Type, span: Span) -> typed.Expression:
    """No constant holds a block, so a value that has one is built from its parts."""
    if not type_.holds_block:
        return typed.Constant(type_, span, types.zero_of(type_))
    parts = type_.variants[0].items if isinstance(type_, types.Enum) else type_.parts
    items = tuple(zero(part, span) for part in parts)
    match type_:
        case types.Block():
            return typed.Apply(type_, span, "splat", items)
        case types.Array():
            return typed.Repeat(type_, span, *items)
        case types.Enum():
            return typed.MakeVariant(type_, span, 0, items)
    return typed.Aggregate(type_, span, items)


def fields(base: typed.Expression) -> list[typed.Expression]:
    return [typed.Field(item, base.span, base, position) for position, item in enumerate(base.type.parts)]


def parts(body: Body, base: typed.Expression, span: Span) -> list[typed.Expression]:
    """Of an array, a tuple or a struct."""
    if not isinstance(base.type, types.Array):
        return fields(base)
    return [element(body, base, [typed.Constant(body.usize, span, at)], span) for at in range(base.type.length)]


def integer(index: typed.Expression) -> typed.Expression:
    if not (isinstance(index.type, types.Scalar) and index.type.is_integer):
        hint = f"write `{quoted(index.span)} as i32`" if isinstance(index.type, types.Scalar) else None
        raise CompileError(f"expected an integer, found `{current(index.type)}`", index.span, hint)
    return index


def element(
    body: Body, base: typed.Expression, indices: list[typed.Expression], span: Span, checked: bool = True
) -> typed.Expression:
    container = base.type
    if isinstance(container, types.Tuple) and len(indices) == 1:
        at = comptime.evaluate(body.checker, integer(indices[0])).value
        if not 0 <= at < len(container.items):
            raise CompileError(f"`{container}` has no item {at}", span)
        return typed.Field(container.items[at], span, base, at)
    if not isinstance(container, types.Array | types.Buffer | types.Tensor | types.Line):
        is_nested = isinstance(base, typed.Index) and isinstance(base.base.type, types.Tensor)
        hint = "pick elements with `select` on `iota`, and reduce" if isinstance(container, types.Block) else None
        raise CompileError(f"`{container}` cannot be indexed", span, "write `t[i, j]`" if is_nested else hint)
    rank = container.rank if isinstance(container, types.Tensor) else 1
    if isinstance(container, types.Tensor) and len(indices) == 1 and isinstance(indices[0].type, types.Tuple):
        indices = _spread(indices[0])
    # A tensor has no rank in an `Option` that was given `None`, where no access to it can run.
    if rank is not None and len(indices) != rank:
        given = f"{len(indices)} {'index' if len(indices) == 1 else 'indices'}"
        if isinstance(container, types.Tensor):
            raise RankError(f"this tensor has rank {rank}, but is given {given}", span, "give one index for each axis")
        raise CompileError(f"`{container}` takes one index, not {len(indices)}", span, "write `a[i][j]` if they nest")
    return typed.Index(container.element, span, base, tuple(map(integer, indices)), checked)


def _spread(coordinates: typed.Expression) -> list[typed.Expression]:
    """The items of a tuple, where the first evaluates it for all: a variable outlives the block of its `Let`."""
    if isinstance(coordinates, typed.Aggregate):
        return list(coordinates.items)
    if isinstance(coordinates, typed.Builtin) and coordinates.type == types.UNIT:
        # `POS` in a launch over a tensor of rank 0.
        return []
    let, held = hold(coordinates, "position")
    items = fields(held)
    if not items:
        raise CompileError("expected coordinates, found `()`", coordinates.span)
    return [typed.Block(items[0].type, held.span, (let,), items[0]), *items[1:]]


def quoted(span: Span) -> str:
    """The source of an operand, fit to stand before `as` in a hint."""
    text = span.text
    if "\n" in text or len(text) > 40:
        return "(...)"
    outside = text
    while (shorter := re.sub(r"\([^()]*\)|\[[^][]*\]", "", outside)) != outside:
        outside = shorter
    return text if re.fullmatch(r"[-!*]*[\w.:]*", outside) else f"({text})"


def is_element(expression: typed.Expression) -> bool:
    return (
        isinstance(expression, typed.Block) and expression.label is not None and expression.label.name == VIEW_ELEMENT
    )
