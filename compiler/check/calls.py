"""Calls: infers generics from the arguments, and checks the function's body once for each specialisation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from cubec.compiler import limits, typed, types
from cubec.compiler.check import comptime, declared, expressions, impls, matching, places, scoped
from cubec.compiler.check.context import Body, Checker, Exit, LevelError, Scope
from cubec.compiler.check.inference import Bindings, current, needs_value, settled, unify
from cubec.compiler.check.modules import Definition
from cubec.compiler.check.widening import in_two_passes
from cubec.compiler.errors import CompileError, LocatedError, Span, UnsupportedConstructError, blame_caller
from cubec.compiler.syntax import tree

Argument = tree.Expression | typed.Expression


def infer_arguments(
    body: Body,
    definition: Definition,
    bindings: Bindings,
    written: Sequence[Argument],
    wanted: Callable[[int], types.Type],
    result: Callable[[], types.Type],
    hint: types.Type | None,
    span: Span,
) -> list[typed.Expression]:
    """Checks arguments against `wanted` types, which change as `bindings` gains the definition's generics."""
    item, names = definition.item, declared.generic_names(definition)
    hinted: Bindings = {}
    if hint is not None and any(name not in bindings for name in names) and not unify(result(), hint, hinted):
        hinted = {}
    values: dict[int, typed.Expression] = {}

    def is_flexible(position: int) -> bool:
        argument = written[position]
        is_none = isinstance(argument, tree.Path) and argument.name == "None"
        return is_none or (isinstance(argument, tree.Expression) and tree.is_untyped(argument))

    for position in sorted(range(len(written)), key=is_flexible):
        argument, pattern = written[position], wanted(position)
        if isinstance(argument, tree.Expression):
            guide = types.rebuild(pattern, lambda part: _filled(part, hinted)) if hinted else pattern
            argument = expressions.value(body, argument, guide)
        values[position] = expressions.coerce(argument, pattern, bindings)
        if isinstance(item, tree.Function) and item.parameters[position].comptime:
            bindings[item.parameters[position].name] = comptime.evaluate(body.checker, values[position])
    if names:
        for name in hinted:
            # The result's context types a variable that is still open, as in `let y: Option<u8> = Some(x);`.
            if name in bindings:
                unify(bindings[name], hinted[name])
        bindings.update({name: settled(value) for name, value in bindings.items()})
        impls.check_bounds(body.checker, definition, bindings, span)
        bindings.update({name: settled(value) for name, value in hinted.items() if name not in bindings})
        impls.check_bounds(body.checker, definition, bindings, span)
    for generic in (*(definition.owner.item.generics if definition.owner else ()), *item.generics):
        if generic.default and generic.name not in bindings:
            bindings[generic.name] = declared.default_argument(body.checker, definition, generic, bindings)
    for name in names:
        if name not in bindings:
            advice = f"write `{definition.name}::<...>`, or give the variable a type"
            raise CompileError(f"cannot infer `{name}` of `{definition.name}`", span, advice)
    # Types that depend on the generics, such as `T::Item` or `[f32; 2 * N]`, can only be compared now.
    return [expressions.coerce(values[at], wanted(at)) if names else values[at] for at in range(len(written))]


def _filled(part: types.Type, hinted: Bindings) -> types.Type:
    known = hinted.get(part.name) if isinstance(part, types.Hole) else None
    return known if isinstance(known, types.Type) else part


def call_function(
    body: Body, callee: impls.Bound, arguments: Sequence[Argument], hint: types.Type | None, span: Span
) -> typed.Expression:
    checker, definition, bindings = body.checker, callee.definition, dict(callee.bindings)
    item = definition.item
    assert isinstance(item, tree.Function)
    if item.is_kernel:
        raise CompileError(f"`{item.name}` is a kernel, so only the host can call it", span, "move the work to a `fn`")
    omitted = item.parameters[len(arguments) :]
    if len(arguments) > len(item.parameters) or any(parameter.default is None for parameter in omitted):
        is_method = bool(arguments) and isinstance(arguments[0], typed.Expression) and item.has_receiver
        expressions.require_count(item.name, arguments[is_method:], len(item.parameters) - is_method, span)

    made: list[tuple[list[types.Type | types.Known], Scope]] = []

    def scope() -> Scope:
        values = list(bindings.values())
        if not (made and len(values) == len(made[-1][0]) and all(map(operator.is_, values, made[-1][0]))):
            made.append((values, declared.item_scope(checker, definition, bindings)))
        return made[-1][1]

    def wanted(position: int) -> types.Type:
        return declared.stored_type(checker, scope(), item.parameters[position].type)

    def result() -> types.Type:
        return _result_type(checker, scope(), item)

    # A default may depend on generics that the other arguments decide.
    bindings |= {parameter.name: types.Known(types.UNIT, types.OpenSize()) for parameter in omitted}
    values = infer_arguments(body, definition, bindings, arguments, wanted, result, hint, span)
    for parameter in omitted:
        bindings[parameter.name] = default_value(checker, scope(), parameter)
    if omitted:
        # A size that is a default could not be compared before.
        values = [expressions.coerce(value, wanted(position)) for position, value in enumerate(values)]
    values = [value for value, parameter in zip(values, item.parameters, strict=False) if not parameter.comptime]
    given = tuple(expressions.storable(current(value.type, settle=True), value.span) for value in values)
    is_primitive = _is_primitive(body, item, span)
    function = specialise(checker, definition, bindings, given, span)
    if is_primitive:
        name = f"{given[0].parts[0]}::{item.name}" if item.has_receiver else item.name
        return typed.Primitive(function.result, span, name, tuple(values), bindings, function)
    return typed.Call(function.result, span, function, tuple(values))


def default_value(checker: Checker, scope: Scope, parameter: tree.Parameter) -> types.Known:
    assert parameter.default
    if not parameter.comptime:
        raise CompileError("only a `comptime` parameter can have a default", parameter.default.span)
    return expressions.constant(checker, scope, parameter.default, declared.resolve(checker, scope, parameter.type))


def _result_type(checker: Checker, scope: Scope, item: tree.Function) -> types.Type:
    return declared.stored_type(checker, scope, item.result) if item.result else types.UNIT


def specialise(
    checker: Checker, definition: Definition, bindings: Bindings, given: tuple[types.Type, ...], span: Span
) -> typed.Function:
    """The function for these generics, and these types of its run-time parameters."""
    item = definition.item
    assert isinstance(item, tree.Function)
    scope = declared.item_scope(checker, definition, bindings)
    key = definition, tuple(scope.names.items()), given
    if known := checker.memo.get(key):
        assert isinstance(known, typed.Function)
        if not hasattr(known, "body") and needs_value(known.result):
            raise CompileError(f"`{item.name}` calls itself, so the type of its result cannot be found", span)
        return known
    if checker.calls >= limits.CALL_DEPTH:
        raise CompileError(f"calls nest more than {limits.CALL_DEPTH} deep", span)
    checker.calls += 1
    try:
        scope.assumptions = impls.assumptions(checker, scope, definition, given)
        checker.memo[key] = function = _declare(checker, scope, item, given)
        in_two_passes(checker, scope, lambda body: _check_body(body, item, function))
    except LocatedError as error:
        checker.memo.pop(key, None)
        if (definition.module.is_library or isinstance(error, LevelError)) and not item.is_kernel:
            blame_caller(error, span)
        elif bindings and not item.is_kernel:
            shown = ", ".join(f"{name} = {value}" for name, value in bindings.items())
            error.notes.append((f"needed by this call of `{item.name}`, with {shown}", span))
        raise
    finally:
        checker.calls -= 1
    return function


def _declare(checker: Checker, scope: Scope, item: tree.Function, given: tuple[types.Type, ...]) -> typed.Function:
    written = [parameter for parameter in item.parameters if not parameter.comptime]
    for parameter in item.parameters:
        if parameter.default and not parameter.comptime:
            default_value(checker, scope, parameter)
    parameters = tuple(
        typed.Variable(each.name, type_, getattr(each.pattern, "mutable", False), each.pattern.span)
        for each, type_ in zip(written, given, strict=True)
    )
    result = declared.complete_type(checker, scope, item.result) if item.result else types.UNIT
    fast_math = any(attribute.name == "fast_math" for attribute in item.attributes)
    return typed.Function(item.name, item.span, parameters, result, fast_math)


def _check_body(body: Body, item: tree.Function, function: typed.Function) -> typed.Expression:
    assert item.body
    wanted = _result_type(body.checker, body.scope, item)
    body.returns = Exit(typed.Label("return"), wanted, 0)
    unpacked: list[typed.Expression] = []
    written = [parameter for parameter in item.parameters if not parameter.comptime]
    for parameter, variable in zip(written, function.parameters, strict=True):
        if parameter.pattern.bare_name:
            body.scope.names[variable.name] = variable
        else:
            unpacked += matching.bind_irrefutable(body, parameter.pattern, places.local(variable))
    block = expressions.value(body, item.body, wanted)
    if block.type == types.UNIT and not unify(wanted, block.type):
        advice = "the last expression is the result, and takes no `;`"
        raise CompileError(
            f"`{item.name}` ends without a result of type `{wanted}`", (item.result or item).span, advice
        )
    if item.result is None and item.body.result and block.type not in (types.UNIT, types.NEVER):
        found = current(block.type)
        advice = "end it with `;`" + ("" if item.is_kernel else f", or declare the result with `-> {found}`")
        raise CompileError(f"`{item.name}` has no result, but this gives `{found}`", item.body.result.span, advice)
    if block.type is not types.NEVER:
        block = expressions.fitted(block, wanted)
        body.returns.type = expressions.agreed(body.returns.type, block)
    result = current(body.returns.type or wanted, settle=True) if needs_value(wanted) else wanted
    if body.pins is not None or not body.pending:
        function.result = result
        function.body = typed.Block(result, block.span, tuple(unpacked), block, body.returns.label)
        if body.checker.knows_scoped:
            function.body = scoped.with_closes(body, function.body)
    return block


def _is_primitive(body: Body, item: tree.Function, span: Span) -> bool:
    """Refuses a primitive whose feature, as in `#[primitive("tma")]`, the target lacks."""
    attribute = next((each for each in item.attributes if each.name == "primitive"), None)
    if attribute is None:
        return False
    feature, target = expressions.text(body, attribute.arguments[0][1]), body.checker.target
    body.checker.require_units(f"`{item.name}`", span, "`load`, `store` and `@` choose such instructions themselves")
    if feature not in target.features:
        message = f"`{item.name}` needs the feature {feature!r}, which {target.arch or target.name} lacks"
        raise UnsupportedConstructError(message, span, f'choose it with `comptime if TARGET.has("{feature}")`')
    return True
