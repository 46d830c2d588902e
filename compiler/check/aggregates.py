"""Building tuples, arrays, structs and enums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cubec.compiler import typed, types
from cubec.compiler.check import calls, declared, expressions, paths, places
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import Bindings, current, is_unbound
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import CompileError, Span, did_you_mean
from cubec.compiler.syntax import tree


def tuple_literal(body: Body, written: tree.TupleLiteral, hint: types.Type | None) -> typed.Expression:
    count = len(written.items)
    hints = hint.items if isinstance(hint, types.Tuple) and len(hint.items) == count else [None] * count
    items = tuple([_item(body, item, wanted) for item, wanted in zip(written.items, hints, strict=True)])
    type_ = declared.within_limits(types.Tuple(tuple(item.type for item in items)), written.span)
    return typed.Aggregate(type_, written.span, items)


def _item(body: Body, written: tree.Expression, hint: types.Type | None) -> typed.Expression:
    item = expressions.value(body, written, hint)
    if item.type is types.NEVER:
        raise CompileError("this never gives a value", item.span)
    return expressions.coerce(item, hint) if isinstance(hint, types.Reference) else item


def _element_hint(hint: types.Type | None) -> types.Type | None:
    return hint.element if isinstance(hint, types.Array | types.Buffer) else None


def array_literal(body: Body, written: tree.ArrayLiteral, hint: types.Type | None) -> typed.Expression:
    if not written.items:
        raise CompileError("an array needs at least one item", written.span)
    model = next((item for item in written.items if not tree.is_untyped(item)), written.items[0])
    first = _item(body, model, _element_hint(hint))
    items = [first if item is model else expressions.of_type(body, item, first.type) for item in written.items]
    return typed.Aggregate(declared.array_of(current(first.type), len(items), written.span), written.span, tuple(items))


def repeat(body: Body, written: tree.Repeat, hint: types.Type | None) -> typed.Expression:
    item = _item(body, written.item, _element_hint(hint))
    length = declared.size(body.checker, body.scope, written.count)
    if isinstance(length, types.OpenSize):
        expressions.check(body, written.count)
    return typed.Repeat(declared.array_of(item.type, length, written.span), written.span, item)


def struct_literal(body: Body, written: tree.StructLiteral, hint: types.Type | None) -> typed.Expression:
    entity = paths.resolve(body.checker, body.scope, written.path, as_type=True)
    if not isinstance(entity, paths.VariantOf | types.Struct):
        raise CompileError(f"`{written.path.span.text}` is not a struct", written.path.span)
    return construct(body, entity, written.fields, written.rest, hint, written.span)


def construct(
    body: Body,
    entity: paths.VariantOf | types.Struct,
    fields: Sequence[tuple[tree.Segment, tree.Expression]],
    rest: tree.Expression | None,
    hint: types.Type | None,
    span: Span,
) -> typed.Expression:
    owner = entity if isinstance(entity, types.Struct) else entity.enum
    definition = owner.declaration
    assert isinstance(definition, Definition)
    title, names, _ = paths.shape_of(entity)
    given = [name.name for name, _ in fields]
    for position, (name, _) in enumerate(fields):
        if name.name not in names:
            raise CompileError(f"`{title}` has no field `{name.name}`", name.span, did_you_mean(name.name, names))
        if name.name in given[:position]:
            raise CompileError(f"the field `{name.name}` is given twice", name.span)
    missing = [name for name in names if name not in given]
    if missing and not (rest and entity is owner):
        raise CompileError(f"`{title}` lacks its field `{missing[0]}`", span)
    generics = zip(declared.generic_names(definition), owner.arguments, strict=True)
    bindings: Bindings = {name: argument for name, argument in generics if not is_unbound(argument)}

    def whole() -> types.Type:
        return declared.instantiate(body.checker, definition, bindings, span, named=True)

    def field_types() -> tuple[types.Type, ...]:
        type_ = whole()
        if isinstance(type_, types.Enum) and isinstance(entity, paths.VariantOf):
            return type_.variants[entity.variant].items
        return type_.parts

    def wanted(position: int) -> types.Type:
        return field_types()[names.index(given[position])] if position < len(given) else whole()

    written = [value for _, value in fields] + ([rest] if rest else [])
    values = calls.infer_arguments(body, definition, bindings, written, wanted, whole, hint, span)
    lets: list[typed.Expression] = []
    if tuple(given) != names or rest:
        # Fields are evaluated in the order that they are written.
        held = [places.hold(value, name) for value, name in zip(values, [*given, "rest"], strict=False)]
        lets, values = [let for let, _ in held], [value for _, value in held]
    items = tuple(
        values[given.index(name)] if name in given else places.fields(values[-1])[position]
        for position, name in enumerate(names)
    )
    actual = tuple(current(item.type, settle=True) for item in items)
    type_ = whole()
    result: typed.Expression
    if isinstance(type_, types.Enum) and isinstance(entity, paths.VariantOf):
        variants = list(type_.variants)
        variants[entity.variant] = variants[entity.variant]._replace(items=actual)
        result = typed.MakeVariant(replace(type_, variants=tuple(variants)), span, entity.variant, items)
    else:
        assert isinstance(type_, types.Struct)
        result = typed.Aggregate(replace(type_, items=actual), span, items)
        body.checker.knows_scoped |= type_.is_scoped
    declared.within_limits(result.type, span)
    return typed.Block(result.type, span, tuple(lets), result) if lets else result
