"""Blocks, and the declarations inside them."""

from __future__ import annotations

from cubec.compiler import typed, types
from cubec.compiler.check import declared, expressions, impls, matching, places, untyped
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import is_open, needs_value
from cubec.compiler.errors import CompileError
from cubec.compiler.syntax import tree


def block(body: Body, written: tree.Block, hint: types.Type | None) -> typed.Expression:
    done: list[typed.Expression] = []
    leaves = False
    with body.nested():
        body.scope.module = body.checker.program.inside(body.scope.module, written)
        for statement in written.statements:
            checked = _statement(body, statement)
            done += [] if leaves else checked
            if any(each.type is types.NEVER for each in checked):
                leaves = True
                # What follows a comptime `return` is an untaken branch.
                if isinstance(statement, tree.If | tree.Match) and statement.comptime:
                    return typed.Block(types.NEVER, written.span, tuple(done))
        result = expressions.value(body, written.result, hint) if written.result else None
    if leaves:
        return typed.Block(types.NEVER, written.span, tuple(done))
    if result and not done:
        return places.copied(result)
    return typed.Block(result.type if result else types.UNIT, written.span, tuple(done), result)


def _statement(body: Body, written: tree.Node) -> list[typed.Expression]:
    checker, scope = body.checker, body.scope
    match written:
        case tree.Let():
            return _let(body, written)
        case tree.Shared():
            checker.require_units("`shared`", written.span, "keep the values in a block, with `let`")
            type_ = expressions.storable(declared.complete_type(checker, scope, written.type), written.span)
            if type_.holds_reference:
                raise CompileError("shared memory cannot hold a reference", written.type.span)
            if type_.holds_block:
                raise CompileError("shared memory cannot hold a block", written.type.span)
            if needs_value(type_):
                raise CompileError(f"shared memory has no value from which to complete `{type_}`", written.type.span)
            scope.names[written.name] = variable = typed.Variable(written.name, type_, True, written.span)
            return [typed.Shared(types.UNIT, written.span, variable)]
        case tree.Const():
            scope.names[written.name] = untyped.declared_constant(checker, scope, written)
        case tree.TypeAlias():
            if written.generics or written.type is None:
                raise CompileError("inside a function, write `type Name = Type;` with no generics", written.span)
            scope.names[written.name] = declared.resolve(checker, scope, written.type)
        case tree.Impl():
            impls.validate(checker, next(impl for impl in checker.program.impls if impl.item is written))
        case tree.Expression():
            expression = expressions.value(body, written)
            return [] if isinstance(expression, typed.Constant) else [expression]
    return []


def _let(body: Body, written: tree.Let) -> list[typed.Expression]:
    wanted = declared.stored_type(body.checker, body.scope, written.type) if written.type else None
    if written.value is not None:
        value = expressions.of_type(body, written.value, wanted)
        expressions.storable(value.type, value.span)
        if written.otherwise:
            return matching.bind_or_leave(body, written.pattern, value, written.otherwise)
        return matching.bind_irrefutable(body, written.pattern, value)
    pattern = written.pattern
    if not (wanted and isinstance(pattern, tree.NamePattern) and pattern.path.name):
        raise CompileError("a variable without a value needs a name and a type", written.span, "write `let x: f32;`")
    if is_open(wanted) or needs_value(wanted) or wanted.holds_reference or not wanted.is_value:
        raise CompileError(f"a variable of type `{wanted}` needs a value", written.span)
    if wanted.holds_block:
        body.checker.require_blocks(written.span)
    zero = places.zero(expressions.storable(wanted, written.span), written.span)
    return matching.bind_irrefutable(body, tree.NamePattern(pattern.span, pattern.path, True), zero)
