"""Assignment: plain, compound, to an item of a view, and to several places at once."""

from __future__ import annotations

from collections.abc import Iterator

from cubec.compiler import typed, types
from cubec.compiler.check import block_access, declared, expressions, operators, places, views
from cubec.compiler.check.context import Body
from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree


def assign(body: Body, written: tree.Assign, hint: types.Type | None) -> typed.Expression:
    if written.operator is None and (_parts(written.place) or _is_ignored(written.place)):
        return _destructure(body, written)
    place, span = expressions.check(body, written.place), written.span
    if places.is_element(place):
        return (block_access.scatter if isinstance(place.type, types.Block) else views.assign)(body, written, place)
    _assignable(place)
    if written.operator is None:
        return typed.Assign(types.UNIT, span, place, expressions.of_type(body, written.value, place.type))
    if written.operator in operators.TRAITS and isinstance(place.type, types.Nominal):
        # As for numbers, the place is found first and read after the value.
        let, held = places.hold(places.borrow(place, True, span), "place")
        values = [places.dereferenced(held), expressions.operand(body, written.value, place.type)]
        call = operators.overloaded(body, f"{operators.TRAITS[written.operator]}Assign", values, span)
        return typed.Block(types.UNIT, span, (let,), call)
    return typed.Assign(types.UNIT, span, place, *operators.compound(body, written, place))


def _parts(written: tree.Expression) -> tuple[tree.Expression, ...]:
    return written.items if isinstance(written, tree.TupleLiteral | tree.ArrayLiteral) else ()


def _is_ignored(written: tree.Expression) -> bool:
    return isinstance(written, tree.Path) and written.name == "_"


def _destructure(body: Body, written: tree.Assign) -> typed.Expression:
    """`(a, [b, _]) = value`. The value comes first, and then each place in turn."""
    span, targets = written.span, dict[tree.Expression, typed.Expression]()

    def wanted(target: tree.Expression) -> types.Type:
        items = [wanted(part) for part in _parts(target)]
        if items and isinstance(target, tree.TupleLiteral):
            return declared.within_limits(types.Tuple(tuple(items)), target.span)
        if items:
            return types.Array(next((item for item in items if item != types.Hole()), items[0]), len(items))
        if _is_ignored(target):
            return types.Hole()
        targets[target] = _assignable(expressions.check(body, target))
        return targets[target].type

    def steps(target: tree.Expression, value: typed.Expression) -> Iterator[typed.Expression]:
        if target in targets:
            yield typed.Assign(types.UNIT, span, targets[target], expressions.coerce(value, targets[target].type))
        elif _parts(target):
            count, is_array = len(_parts(target)), isinstance(target, tree.ArrayLiteral)
            expressions.coerce(
                value, types.Array(types.Hole(), count) if is_array else types.Tuple((types.Hole(),) * count)
            )
            for position, part in enumerate(_parts(target)):
                index = typed.Constant(body.usize, span, position)
                yield from steps(part, places.element(body, value, [index], part.span))

    value = expressions.value(body, written.value, wanted(written.place))
    expressions.storable(value.type, value.span)
    let, held = places.hold(value, "items")
    return typed.Block(types.UNIT, span, (let, *steps(written.place, held)))


def _assignable(place: typed.Expression) -> typed.Expression:
    if not isinstance(places.root_of(place), typed.Local | typed.Deref | typed.Constant):
        raise CompileError("this cannot be assigned to", place.span)
    if isinstance(place.type, types.Reference):
        raise CompileError("a reference cannot be reassigned", place.span, "put `*` before it to write through it")
    if place.type.holds_reference:
        raise CompileError(f"`{place.type}` holds a reference, so it cannot be reassigned", place.span)
    places.require_mutable(expressions.as_value(place))
    return place
