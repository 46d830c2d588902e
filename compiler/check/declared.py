"""Turns written types into types, and instantiates structs, enums and aliases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cubec.compiler import limits, types
from cubec.compiler.check import comptime, expressions
from cubec.compiler.check.context import Checker, OpenValueError, Scope
from cubec.compiler.check.inference import Bindings, current, is_open, settled
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import CompileError, LocatedError, Span, counted, keep_out_of_library
from cubec.compiler.syntax import tree
from cubec.compiler.syntax.hints import CONSTANT_SIZE
from cubec.compiler.types import Hole, Known, OpenSize, Type

CONTAINERS = ("Line", "Array", "Tensor", "Atomic", "Block")
_ATOMIC_ELEMENTS = types.I32, types.U32, types.F32, types.I64, types.U64, types.F64
TYPE_NAMES = (*types.SCALARS, "usize", "str", *CONTAINERS)
_BLOCK_FORM = "write `Block<T, rows, columns>`"


def resolve(checker: Checker, scope: Scope, written: tree.Node) -> Type:
    checker.count(1, written.span)
    checker.depth += 1
    try:
        if checker.depth > limits.EXPRESSION_DEPTH:
            raise CompileError(f"types nest more than {limits.TYPE_DEPTH} deep", written.span)
        return within_limits(checker.written_type(scope, written), written.span)
    except LocatedError as error:
        keep_out_of_library(error, written.span)
        raise
    finally:
        checker.depth -= 1


def within_limits(type_: Type, span: Span) -> Type:
    if type_.depth > limits.TYPE_DEPTH:
        raise CompileError(f"types nest more than {limits.TYPE_DEPTH} deep", span)
    if type_.part_count > limits.TYPE_PARTS:
        raise CompileError(f"this type has more than {limits.TYPE_PARTS:,} parts", span)
    if type_.value_count > limits.ARRAY_VALUES:
        raise CompileError(f"this type holds more than {limits.ARRAY_VALUES:,} values", span)
    return type_


def array_of(element: Type, length: int, span: Span) -> Type:
    if element.holds_reference or any(isinstance(part, types.Buffer | types.Tensor) for part in element.walk()):
        raise CompileError(f"an array cannot hold `{element}`", span, "a tuple or a struct can hold references")
    array = within_limits(types.Array(element, length), span)
    if _cells(array) > limits.ARRAY_VALUES:
        raise CompileError(f"this type holds more than {limits.ARRAY_VALUES:,} values", span)
    return array


def _cells(type_: Type) -> int:
    """Like `value_count`, but even `()` and an empty array take room at compile time."""
    repeats = type_.length if isinstance(type_, types.Array) else 1
    return max(repeats, 1) * max(sum([_cells(part) for part in type_.parts]), 1)


def size(checker: Checker, scope: Scope, written: tree.Node) -> int:
    try:
        argument = const_argument(checker, scope, written, checker.usize)
    except comptime.NotConstantError as error:
        error.help = CONSTANT_SIZE
        raise
    return argument.value if isinstance(argument, Known) else OpenSize(str(argument))


def const_argument(checker: Checker, scope: Scope, written: tree.Node, type_: Type) -> Known | Hole:
    if not isinstance(written, tree.Expression):
        raise CompileError(f"expected a constant of type `{type_}`, found a type", written.span)
    if isinstance(written, tree.Path) and written.name:
        meaning = Hole() if written.name == "_" else scope.find(written.name)
        if isinstance(meaning, Hole):
            return meaning
        is_typed = not isinstance(meaning, Untyped)
        if isinstance(meaning, Known) and is_typed and (is_open(meaning) or meaning.type == type_):
            return meaning
        if meaning is None and written.name == "LINE_SIZE" and type_ is checker.usize:
            return Known(type_, checker.line_size)
    try:
        known = expressions.constant(checker, scope, written, type_)
    except OpenValueError:
        return Hole()
    return Known(current(known.type, settle=True), known.value)


def container(checker: Checker, scope: Scope, segment: tree.Segment) -> Type:
    name, span, arguments = segment
    if name == "Block":
        if len(arguments) not in (0, 3):
            raise CompileError(f"`Block` does not take {counted(len(arguments), 'argument')}", span, _BLOCK_FORM)
        rows, columns = [size(checker, scope, each) for each in arguments[1:]] or [OpenSize()] * 2
        return block_of(checker, resolve(checker, scope, arguments[0]) if arguments else Hole(), rows, columns, span)
    if len(arguments) > (2 if name == "Line" else 1):
        raise CompileError(f"`{name}` does not take {counted(len(arguments), 'argument')}", span)
    element = resolve(checker, scope, arguments[0]) if arguments else Hole()
    if name in ("Array", "Tensor"):
        return types.Buffer(element) if name == "Array" else types.Tensor(element)
    if name == "Atomic":
        if not isinstance(element, Hole) and element not in _ATOMIC_ELEMENTS:
            raise CompileError(f"an atomic holds `i32`, `u32`, `f32`, `i64`, `u64` or `f64`, not `{element}`", span)
        return types.Atomic(element)
    lanes = size(checker, scope, arguments[1]) if arguments[1:] else checker.line_size if arguments else OpenSize()
    return line_of(element, lanes, span)


def line_of(element: Type, lanes: int, span: Span) -> types.Line:
    if not isinstance(element, types.Scalar | Hole):
        raise CompileError(f"a line holds scalars, not `{element}`", span)
    if not isinstance(lanes, OpenSize) and lanes not in types.LINE_SIZES:
        raise CompileError(f"a line has 1, 2, 4, 8 or 16 lanes, not {lanes}", span)
    return types.Line(element, lanes)


def block_of(checker: Checker, element: Type, rows: int, columns: int, span: Span) -> types.Block:
    if not isinstance(element, types.Scalar | Hole):
        raise CompileError(f"a block holds scalars, not `{element}`", span)
    if min(rows, columns) < 1:
        raise CompileError(f"a block has at least one row and one column, not {rows} by {columns}", span)
    if rows * columns > limits.BLOCK_VALUES:
        message = f"a block of {rows} by {columns} holds more than {limits.BLOCK_VALUES:,} values"
        raise CompileError(message, span, "loop over smaller blocks")
    checker.knows_blocks = True
    return types.Block(element, rows, columns)


def explicit_arguments(
    checker: Checker,
    scope: Scope,
    definition: Definition,
    written: Sequence[tree.Node],
    outer: Bindings,
    span: Span,
    defaults: bool = False,
) -> Bindings:
    """Binds an item's generics to the arguments that were written, leaving out each `_`.

    Defaults complete a list that was begun. With `defaults` they also stand for a list that was not.
    """
    generics = definition.item.generics
    omitted = [generic for generic in generics[len(written) :] if generic.default]
    is_complete = len(written) + len(omitted) == len(generics)
    if not (written or (generics and defaults and is_complete)):
        return dict(outer)
    if not is_complete:
        wanted = counted(len(generics), "generic argument")
        raise CompileError(f"`{definition.name}` takes {wanted}, not {len(written)}", span)
    bindings = dict(outer)
    for generic, argument in zip(generics, written, strict=False):
        bindings[generic.name] = _argument(checker, scope, argument, definition, generic, bindings)
    for generic in omitted:
        bindings[generic.name] = default_argument(checker, definition, generic, bindings)
    return {name: value for name, value in bindings.items() if value != Hole()}


def default_argument(
    checker: Checker, definition: Definition, generic: tree.Generic, bindings: Bindings
) -> Type | Known:
    assert generic.default
    return _argument(checker, item_scope(checker, definition, bindings), generic.default, definition, generic, bindings)


def _argument(
    checker: Checker, scope: Scope, written: tree.Node, owner: Definition, generic: tree.Generic, bindings: Bindings
) -> Type | Known:
    if generic.const_type is None:
        return settled(resolve(checker, scope, written))
    wanted = resolve(checker, item_scope(checker, owner, bindings), generic.const_type)
    return const_argument(checker, scope, written, wanted)


def generic_names(definition: Definition) -> list[str]:
    """Everything that a use of the item must bind."""
    names = [generic.name for generic in definition.item.generics]
    if isinstance(definition.item, tree.Function):
        names += [parameter.name for parameter in definition.item.parameters if parameter.comptime]
    return generic_names(definition.owner) + names if definition.owner else names


def item_scope(checker: Checker, definition: Definition, bindings: Bindings) -> Scope:
    """The scope inside an item. A generic that `bindings` lacks is a hole of that name."""
    scope = Scope(definition.module, {name: Hole(name) for name in generic_names(definition)}, item=definition)
    for name, value in bindings.items():
        # A size that was inferred from a type is always a 32-bit `usize`, so it gets this checker's width here.
        is_size = isinstance(value, Known) and value.type is types.USIZE[32]
        scope.names[name] = Known(checker.usize, value.value) if is_size and isinstance(value, Known) else value
    if definition.owner and isinstance(definition.owner.item, tree.Impl):
        owner = definition.owner
        key = "Self", owner, *(scope.names[name] for name in generic_names(owner))
        if key not in checker.memo:
            checker.memo[key] = resolve(checker, scope, definition.owner.item.subject)
        scope.names["Self"] = checker.memo[key]
    return scope


def instantiate(checker: Checker, definition: Definition, bindings: Bindings, span: Span, named: bool = False) -> Type:
    """A struct, an enum or an alias. Missing generics become holes, which are `named` if they are to be inferred."""
    missing = {name: Hole(name if named else "_") for name in generic_names(definition)}
    scope = item_scope(checker, definition, missing | {name: settled(value) for name, value in bindings.items()})
    key = definition, tuple(scope.names.items())
    return checker.once(key, definition.name, span, lambda: _instantiate(checker, definition, scope, span))


def _instantiate(checker: Checker, definition: Definition, scope: Scope, span: Span) -> Type:
    item = definition.item
    bindings = {name: value for name, value in scope.names.items() if isinstance(value, Type | Known)}
    checker.check_bounds(definition, bindings, span)
    arguments = tuple(bindings[generic.name] for generic in item.generics)

    def fields(written: tuple[tree.Field, ...]) -> tuple[tuple[str, ...], tuple[Type, ...]]:
        items = tuple([stored_type(checker, scope, each.type) for each in written])
        return tuple(each.name for each in written), items

    if isinstance(item, tree.Struct):
        return types.Struct(definition, arguments, *fields(item.fields))
    if isinstance(item, tree.Enum):
        variants, discriminant = [], -1
        owners: dict[int, str] = {}
        for variant in item.variants:
            written = variant.discriminant
            discriminant = (
                expressions.constant(checker, scope, written, types.I64).value if written else discriminant + 1
            )
            if discriminant > types.I64.highest:
                raise CompileError(f"`{variant.name}` would have the number {discriminant}, past `i64`", variant.span)
            if owners.setdefault(discriminant, variant.name) != variant.name:
                raise CompileError(f"`{owners[discriminant]}` has the number {discriminant} too", variant.span)
            variants.append(types.Variant(variant.name, *fields(variant.fields), discriminant))
        return types.Enum(definition, arguments, tuple(variants))
    assert isinstance(item, tree.TypeAlias) and item.type
    return resolve(checker, scope, item.type)


def stored_type(checker: Checker, scope: Scope, written: tree.Node) -> Type:
    """The type of a field, an item of a tuple, a parameter or a result."""
    type_ = resolve(checker, scope, written)
    if isinstance(type_, types.Buffer | types.Tensor):
        raise CompileError(f"`{type_}` cannot be held by value", written.span, f"write `&{type_}` or `&mut {type_}`")
    return type_


def complete_type(checker: Checker, scope: Scope, written: tree.Node) -> Type:
    """A type that nothing later will fill in."""
    type_ = stored_type(checker, scope, written)
    if is_open(type_):
        raise CompileError(f"`{type_}` is not a complete type", written.span, "spell out its generic arguments")
    return type_


@dataclass(frozen=True, eq=False, repr=False)
class Untyped(Known):
    """A `const` made of unsuffixed literals. `type` has 64 bits where each use picks the width, and `usual` has 32."""

    usual: Type
    # The value in each type that a use has asked for.
    rounded: dict[Type, Any] = field(default_factory=dict)
    is_mask: bool = False
