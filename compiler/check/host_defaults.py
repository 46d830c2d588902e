"""A kernel's comptime defaults that read its arguments, such as `width: usize = x.shape(1)`. Each launch runs them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cubec.compiler import typed, types
from cubec.compiler.check import calls, declared, expressions, kernels, places
from cubec.compiler.check.context import Checker, OpenValueError
from cubec.compiler.check.inference import Bindings
from cubec.compiler.check.modules import Definition
from cubec.compiler.check.widening import in_two_passes
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.syntax import tree


class CheckedDefault(NamedTuple):
    parameters: list[typed.Variable]
    type: types.Type
    # A tuple of the value's scalars. For each variant an enum has a flag, and then the fields.
    scalars: typed.Expression


def check(
    checker: Checker, kernel: Definition, parameter: tree.Parameter, given: Bindings, read: Mapping[str, types.Type]
) -> CheckedDefault:
    """`given` and `read`, the types of `arguments_read`, are as a signature has them: LINE_SIZE is still open."""
    written, bindings = parameter.default, kernels.concrete_bindings(checker, given.items())
    assert written
    every = kernels.function_of(kernel).parameters
    earlier, later = every[: every.index(parameter)], every[every.index(parameter) :]
    for each in later:
        bindings.pop(each.name, None)
    for each in earlier:
        if each.comptime and each.name not in bindings:
            bindings[each.name] = calls.default_value(checker, declared.item_scope(checker, kernel, bindings), each)
    scope = declared.item_scope(checker, kernel, bindings).child()
    type_ = declared.complete_type(checker, scope, parameter.type)
    variables = [
        typed.Variable(each.name, kernels.concrete_type(checker, read[each.name]), False, each.pattern.span)
        for each in kernels.arguments_read(kernel, parameter)
    ]
    scope.names.update({variable.name: variable for variable in variables})
    checker.level = "units"
    try:
        value = in_two_passes(checker, scope, lambda body: expressions.of_type(body, written, type_))
    except OpenValueError as error:
        advice = "a default can use the arguments, and the comptime parameters before it"
        raise CompileError(error.message, error.span, advice) from None
    let, held = places.hold(value, parameter.name)
    scalars = tuple(_scalars(held, span := written.span))
    result = typed.Aggregate(types.Tuple(tuple(each.type for each in scalars)), span, scalars)
    return CheckedDefault(variables, type_, typed.Block(result.type, span, (let,), result))


def _scalars(value: typed.Expression, span: Span) -> Iterator[typed.Expression]:
    parts: list[typed.Expression] = []
    match type_ := value.type:
        case types.Scalar():
            yield value
        case types.Struct() | types.Tuple():
            parts = places.fields(value)
        case types.Array() | types.Line():
            positions = (typed.Constant(types.U32, span, at) for at in range(type_.length))
            parts = [typed.Index(type_.element, span, value, (at,)) for at in positions]
        case types.Enum():
            for at, variant in enumerate(type_.variants):
                parts.append(typed.IsVariant(types.BOOL, span, value, at))
                parts += [typed.Payload(item, span, value, at, field) for field, item in enumerate(variant.items)]
        case _:
            raise CompileError(f"a default of type `{type_}` cannot depend on the arguments", span, "use an enum")
    for part in parts:
        yield from _scalars(part, span)
