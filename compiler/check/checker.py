"""The rule for each kind of expression, and the checker that has them all."""

from __future__ import annotations

from typing import ClassVar

from cubec.compiler import typed, types
from cubec.compiler.check import (
    aggregates,
    assignment,
    block_access,
    blocks,
    builtins,
    calls,
    control,
    declared,
    expressions,
    impls,
    matching,
    methods,
    operators,
    paths,
    places,
    statements,
    untyped,
    views,
)
from cubec.compiler.check.context import Body, Checker, OpenValueError, Rule
from cubec.compiler.check.inference import current, is_open
from cubec.compiler.check.widening import note_arithmetic
from cubec.compiler.errors import CompileError, Span, did_you_mean
from cubec.compiler.syntax import tree


def _call(body: Body, written: tree.Call, hint: types.Type | None) -> typed.Expression:
    callee, span = written.callee, written.span
    if isinstance(callee, tree.Member):
        return methods.call(body, callee, written, hint)
    entity = paths.resolve(body.checker, body.scope, callee) if isinstance(callee, tree.Path) else None
    if isinstance(entity, typed.Variable) and isinstance(callee, tree.Path):
        # `let max = max(a, b);` is common enough that a variable does not hide a function.
        try:
            entity = paths.resolve(body.checker, body.scope, callee, as_type=True)
        except CompileError:
            entity = None
    if isinstance(entity, impls.Bound):
        return calls.call_function(body, entity, written.arguments, hint, span)
    if isinstance(entity, paths.TraitMethod):
        if not written.arguments:
            raise CompileError(f"`{entity.segment.name}` needs its `self` as the first argument", span)
        receiver = places.dereferenced(expressions.check(body, written.arguments[0]))
        return methods.call_member(body, receiver, entity.segment, written.arguments[1:], hint, span, entity.trait)
    if isinstance(entity, paths.Builtin) and blocks.is_function(entity):
        return blocks.call(body, entity, written, hint)
    if isinstance(entity, paths.Builtin) and entity.owner and entity.segment.name in paths.MATH:
        return methods.call_through_type(body, entity.owner, entity.segment, written)
    if isinstance(entity, paths.Builtin) and entity.segment.name not in paths.BUILTIN_VALUES:
        return builtins.call(body, entity, written.arguments, hint, span)
    if isinstance(entity, paths.VariantOf | types.Struct):
        title, names, _ = paths.shape_of(entity)
        if names and names[0] != "0":
            raise CompileError(f"`{title}` has named fields", span, f"write `{title} {{ {names[0]}: ... }}`")
        expressions.require_count(title, written.arguments, len(names), span)
        fields = [(tree.Segment(name, value.span), value) for name, value in zip(names, written.arguments, strict=True)]
        return aggregates.construct(body, entity, fields, None, hint, span)
    advice = f"write `value as {entity}`" if isinstance(entity, types.Scalar) else None
    raise CompileError("this is not a function", callee.span, advice)


def _number(body: Body, written: tree.Number, hint: types.Type | None) -> typed.Expression:
    is_whole = isinstance(written.magnitude, int)
    scalar = types.element_or_none(hint and current(hint))
    if written.suffix:
        scalar = body.usize if written.suffix == "usize" else types.SCALARS[written.suffix]
    elif scalar is None or not (scalar.is_float or (scalar.is_integer and is_whole)):
        scalar = body.literal_type(written, types.I32 if is_whole else types.F32)
    if scalar.is_float:
        size = untyped.fitted(scalar, written.magnitude, written.span)
        return typed.Constant(scalar, written.span, -size if written.negative else size)
    number = untyped.fitted(scalar, -written.magnitude if written.negative else written.magnitude, written.span)
    return note_arithmetic(body, typed.Constant(scalar, written.span, number))


def _literal(body: Body, written: tree.Literal, hint: types.Type | None) -> typed.Expression:
    return typed.Constant(types.TEXT if isinstance(written.value, str) else types.BOOL, written.span, written.value)


def _range(body: Body, written: tree.Range, hint: types.Type | None) -> typed.Expression:
    raise CompileError("a range is not a value: it stands in `for`, in a slice or before `.contains`", written.span)


def _path(body: Body, written: tree.Path, hint: types.Type | None) -> typed.Expression:
    entity = paths.resolve(body.checker, body.scope, written)
    span = written.span
    if isinstance(entity, typed.Variable):
        return typed.Local(current(entity.type) if body.pins is None else entity.type, span, entity)
    if isinstance(entity, types.Hole) or (isinstance(entity, types.Known) and is_open(entity)):
        raise OpenValueError(f"`{span.text}` is not known here", span)
    if isinstance(entity, declared.Untyped):
        return untyped.use(body, written, entity)
    if isinstance(entity, types.Known):
        return expressions.known(entity, span)
    if isinstance(entity, paths.Builtin) and entity.segment.name in paths.BUILTIN_VALUES:
        return builtins.builtin_value(body, entity.segment)
    if isinstance(entity, paths.VariantOf | types.Struct):
        return aggregates.construct(body, entity, (), None, hint, span)
    raise CompileError(f"`{span.text}` is not a value", span)


def _member(body: Body, written: tree.Member, hint: types.Type | None) -> typed.Expression:
    base = places.dereferenced(expressions.check(body, written.base))
    name, span = written.segment[:2]
    if base.type is types.TARGET:
        return builtins.target_field(body, written.segment)
    names: tuple[str, ...] = ()
    if isinstance(base.type, types.Struct):
        names = base.type.names
    elif isinstance(base.type, types.Tuple):
        names = tuple(map(str, range(len(base.type.items))))
    if name not in names:
        is_method = name in methods.names_of(body.checker, current(base.type, settle=True), span)
        advice = f"call it, as in `.{name}()`" if is_method else did_you_mean(name, names)
        raise CompileError(f"`{base.type}` has no field `{name}`", span, advice)
    return typed.Field(base.type.parts[names.index(name)], written.span, base, names.index(name))


def _index(body: Body, written: tree.Index, hint: types.Type | None) -> typed.Expression:
    base = places.dereferenced(expressions.check(body, written.base))
    if view := views.as_view(base):
        indices = views.indices_of(body, view, written.indices, written.span)
    elif len(written.indices) == 1 and isinstance(written.indices[0], tree.Range):
        return _slice(body, base, written.indices[0], written.span)
    else:
        indices = [expressions.as_index(body, each) for each in written.indices]
    if body.checker.knows_blocks and any(index.type.holds_block for index in indices):
        return block_access.gather(body, base, indices, written.span)
    if view:
        return views.element(body, view, indices, written.span)
    return places.element(body, base, indices, written.span)


def _binary(body: Body, written: tree.Binary, hint: types.Type | None) -> typed.Expression:
    if written.operator != "@":
        return operators.binary(body, written, hint)
    left, right = operators.operands(body, [written.left, written.right], None)
    return blocks.product(body, left, right, written.span)


def _slice(body: Body, base: typed.Expression, bounds: tree.Range, span: Span) -> typed.Expression:
    if not isinstance(base.type, types.Array | types.Buffer):
        hint = "slice its `.buffer()`" if isinstance(base.type, types.Tensor) else None
        raise CompileError(f"`{base.type}` cannot be sliced", span, hint)
    start, end = (
        places.integer(expressions.as_index(body, bound)) if bound else None for bound in (bounds.start, bounds.end)
    )
    if bounds.inclusive and end:
        # In a type that holds every length, so that saturating loses nothing.
        scalar = types.scalar_of(current(end.type))
        scalar = scalar if scalar.bits >= body.usize.bits else types.SIGNED[body.usize.bits]
        operands = operators.convert(end, scalar, span), typed.Constant(scalar, span, 1)
        end = typed.Apply(scalar, end.span, "saturating_add", operands)
    return typed.Slice(types.Buffer(base.type.element), span, base, start, end)


class TypeChecker(Checker):
    rules: ClassVar[dict[type, Rule]] = {
        tree.Number: _number,
        tree.Literal: _literal,
        tree.Path: _path,
        tree.Range: _range,
        tree.Unary: operators.unary,
        tree.Binary: _binary,
        tree.Cast: operators.cast,
        tree.Assign: assignment.assign,
        tree.Call: _call,
        tree.Member: _member,
        tree.Index: _index,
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
        blocks.Checked: lambda body, written, hint: written.value,
    }
    written_type = paths.written_type
    associated_type = paths.associated_type
    check_bounds = impls.check_bounds
    declared_constant = untyped.declared_constant
    call_member = staticmethod(methods.call_member)
