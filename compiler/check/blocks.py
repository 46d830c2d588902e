"""Blocks as values: making them, products, reductions and `map`. `operators` has the elementwise rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from cubec.compiler import ops, typed, types
from cubec.compiler.check import declared, expressions, impls, operators, paths, places, purity
from cubec.compiler.check.context import Body, OpenValueError
from cubec.compiler.check.inference import at_defaults, current, unify
from cubec.compiler.errors import CompileError, Span, brief
from cubec.compiler.syntax import tree
from cubec.compiler.types import BOOL, F32, Block, OpenSize, Type, scalar_of

_Combiner = Literal["add", "min", "max", "and", "or"]

_COMBINERS: dict[str, tuple[_Combiner, ops.Domain]] = {
    "sum": ("add", "number"),
    "cumsum": ("add", "number"),
    "min": ("min", "number"),
    "max": ("max", "number"),
    "argmin": ("min", "number"),
    "argmax": ("max", "number"),
    "all": ("and", "bool"),
    "any": ("or", "bool"),
}
# Each method's kind, and the axis that it runs along.
REDUCTIONS: dict[str, tuple[str, int | None]] = {
    prefix + kind: (kind, axis)
    for prefix, axis in (("row_", 1), ("column_", 0), ("", None))
    for kind in _COMBINERS
    if prefix or kind != "cumsum"
}
_SUMS = dict.fromkeys((types.F16, types.BF16, types.E4M3, types.E5M2, F32), F32)
_SUMS |= {types.F64: types.F64, types.I8: types.I32, types.I32: types.I32}


class Checked(tree.Expression):
    """Stands in the syntax tree for a value that is checked already."""

    value: typed.Expression


def has_own_method(body: Body, subject: Type, segment: tree.Segment) -> bool:
    """Whether an impl of the user's gives it this method. Unlike a call, this fixes no literal's type."""
    return impls.user_defines(body.checker, at_defaults(subject), segment)


def is_function(callee: paths.Builtin) -> bool:
    return isinstance(callee.owner, Block) or callee.segment.name in paths.BLOCK_FUNCTIONS


def call(body: Body, callee: paths.Builtin, written: tree.Call, hint: Type | None) -> typed.Expression:
    segment, arguments, span = callee.segment, written.arguments, written.span
    if isinstance(callee.owner, Block):
        expressions.require_count("splat", arguments, 1, span)
        return _splat(body, callee.owner, arguments[0], hint, span)
    if segment.name == "iota":
        expressions.require_count("iota", arguments, 0, span)
        return iota(body, *shape_in(body, segment), span)
    paths.refuse_arguments(segment)
    if len(arguments) < 2 or not isinstance(arguments[0], tree.Path):
        raise CompileError("`map` takes a function's name, and then its arguments", span, "write `map(f, block)`")
    return mapped(body, arguments[1:], lambda given: tree.Call(span, arguments[0], given), span)


def shape_in(body: Body, segment: tree.Segment) -> tuple[int, int]:
    """From `name::<R, C>`."""
    name, span, arguments = segment
    if len(arguments) != 2:
        raise CompileError(f"`{name}` needs the block's shape", span, f"write `{name}::<rows, columns>`")
    rows, columns = (declared.size(body.checker, body.scope, each) for each in arguments)
    if isinstance(rows, OpenSize) or isinstance(columns, OpenSize):
        raise OpenValueError(f"the shape of this `{name}` is not known here", span)
    declared.block_of(body.checker, BOOL, rows, columns, span)
    return rows, columns


def iota(body: Body, rows: int, columns: int, span: Span) -> typed.Expression:
    return typed.Iota(declared.block_of(body.checker, body.usize, rows, columns, span), span)


def _splat(body: Body, block: Block, written: tree.Expression, hint: Type | None, span: Span) -> typed.Expression:
    guide = hint if isinstance(hint, Block) else block
    rows, columns = (guide.shape[axis] if isinstance(size, OpenSize) else size for axis, size in enumerate(block.shape))
    if isinstance(rows, OpenSize) or isinstance(columns, OpenSize):
        raise CompileError("cannot infer this block's shape", span, "write `Block::<T, rows, columns>::splat(x)`")
    value = expressions.operand(
        body, written, guide.element if isinstance(block.element, types.Hole) else block.element
    )
    given = value.type
    value = expressions.coerce(value, Block(block.element, *given.shape) if isinstance(given, Block) else block.element)
    element = given.element if isinstance(given, Block) else value.type
    result = declared.block_of(body.checker, current(element), rows, columns, span)
    require_broadcast(value, result)
    return typed.Apply(result, span, "splat", (value,))


def require_broadcast(value: typed.Expression, block: Block) -> None:
    shape = value.type.shape if isinstance(value.type, Block) else (1, 1)
    if any(size not in (1, wanted) for size, wanted in zip(shape, block.shape, strict=True)):
        message = f"`{current(value.type)}` does not broadcast to {block.rows} by {block.columns}"
        raise CompileError(message, value.span, "along each axis its extent must be the same, or 1")


def transposed(block: typed.Expression, span: Span) -> typed.Expression:
    assert isinstance(block.type, Block)
    return typed.Transpose(Block(block.type.element, block.type.columns, block.type.rows), span, block)


def product(
    body: Body, left: typed.Expression, right: typed.Expression, span: Span, tf32: bool = False
) -> typed.Expression:
    one, other, shown = current(left.type), current(right.type), "matmul_tf32" if tf32 else "@"
    if not (isinstance(one, Block) and isinstance(other, Block)):
        odd = right if isinstance(one, Block) else left
        hint = "multiply by a scalar with `*`" if isinstance(odd.type, types.Scalar) else None
        raise CompileError(f"`{shown}` takes two blocks, not `{current(odd.type)}`", odd.span, hint)
    if one.columns != other.rows:
        message = f"cannot multiply a block of {one.rows} by {one.columns} with one of {other.rows} by {other.columns}"
        hint = "the left needs as many columns as the right has rows"
        raise CompileError(message, span, hint + "; `.t()` transposes" * (one.columns == other.columns))
    if not unify(one.element, other.element):
        narrow, wide = sorted((left, right), key=lambda each: scalar_of(current(each.type)).bits)
        hint = f"write `({places.quoted(wide.span)} as {scalar_of(current(narrow.type))})`"
        raise operators.cannot("multiply", [left, right], span, hint)
    element = scalar_of(current(one, settle=True))
    if element not in ([F32] if tf32 else _SUMS):
        wanted = "`f32`" if tf32 else "floats, `i8` or `i32`"
        raise CompileError(f"`{shown}` takes blocks of {wanted}, not `{element}`", span, "convert them with `as`")
    result = declared.block_of(body.checker, _SUMS[element], one.rows, other.columns, span)
    return typed.Product(result, span, left, right, tf32)


def reduction(body: Body, block: typed.Expression, name: str, span: Span) -> typed.Expression:
    """A row of `REDUCTIONS`."""
    kind, axis = REDUCTIONS[name]
    (operation, domain), element = _COMBINERS[kind], scalar_of(current(block.type))
    if operation == "add" and element.is_float and element.bits < 32:
        block = operators.convert(block, F32, span)
    if operation == "add" and element is BOOL:
        raise CompileError(f"`{name}` takes numbers, not `{block.type}`", span, "to count, cast it with `as u32`")
    operators.require_domain(domain, current(block.type), name, span)
    if kind == "cumsum":
        assert axis is not None
        return typed.Scan(current(block.type), span, block, axis)
    if kind.startswith("arg"):
        return _first_extreme(body, block, operation, axis, span)
    return _reduced(block, operation, axis, span)


def _reduced(block: typed.Expression, operation: _Combiner, axis: int | None, span: Span) -> typed.Expression:
    type_ = current(block.type)
    assert isinstance(type_, Block)
    rows, columns = (1 if at == axis else size for at, size in enumerate(type_.shape))
    result = type_.element if axis is None else Block(type_.element, rows, columns)
    return typed.Reduce(result, span, operation, block, axis)


def _first_extreme(
    body: Body, block: typed.Expression, operation: _Combiner, axis: int | None, span: Span
) -> typed.Expression:
    """The least position whose element equals the extreme. Where all are NaN none does, and it is 0."""
    assert isinstance(block.type, Block)
    let_block, held = places.hold(block, "block")
    rows, columns = (size if axis in (at, None) else 1 for at, size in enumerate(block.type.shape))
    zero, nowhere = (typed.Constant(body.usize, span, number) for number in (0, rows * columns))

    def chosen(one: typed.Expression, other: typed.Expression, *options: typed.Expression) -> typed.Expression:
        equal = operators.apply(body, ops.OPERATORS["eq"], [one, other], "==", span)
        return typed.Apply(types.shaped_like(equal.type, body.usize), span, "select", (equal, *options))

    positions = chosen(held, _reduced(held, operation, axis, span), iota(body, rows, columns, span), nowhere)
    let_first, first = places.hold(_reduced(positions, "min", axis, span), "first")
    return typed.Block(first.type, span, (let_block, let_first), chosen(first, nowhere, zero, first))


def each(
    body: Body,
    operands: Sequence[typed.Expression],
    rule: Callable[[list[typed.Expression]], typed.Expression],
    span: Span,
) -> typed.Expression:
    """`rule` is given an element of each operand. At least one of those is a block."""
    parameters = tuple(typed.Variable("element", scalar_of(one.type), False, one.span) for one in operands)
    shape = operators.joint_shape(operands, "broadcast", span)
    assert shape
    inner = rule([places.local(parameter) for parameter in parameters])
    result = declared.block_of(body.checker, BOOL if inner.type == types.UNIT else current(inner.type), *shape, span)
    return typed.Each(types.UNIT if inner.type == types.UNIT else result, span, parameters, tuple(operands), inner)


def mapped(
    body: Body,
    arguments: Sequence[tree.Expression],
    call: Callable[[tuple[tree.Expression, ...]], tree.Call],
    span: Span,
) -> typed.Expression:
    """Makes the `call` for each element of the blocks among the arguments. The others are the same for all."""
    given, lets = list(arguments), list[typed.Let]()
    blocks: dict[int, typed.Expression] = {}
    for position, argument in enumerate(arguments):
        # A literal or a constant stays in the call, where it may take its type or be `comptime`.
        if tree.is_untyped(argument) or (isinstance(argument, tree.Path) and argument.name == "None"):
            continue
        value = expressions.value(body, argument)
        if isinstance(value.type, types.Reference) and isinstance(value.type.target, Block):
            value = places.dereferenced(value)
        if value.type.holds_block or not _is_constant(value):
            expressions.storable(value.type, value.span)
            let, value = places.hold(value, "argument")
            lets.append(let)
        if isinstance(value.type, Block):
            blocks[position] = value
        elif value.type.holds_block:
            raise CompileError(f"`map` cannot look inside `{value.type}`", value.span, "pass each block by itself")
        given[position] = Checked(argument.span, value)

    def rule(elements: list[typed.Expression]) -> typed.Expression:
        for position, element in zip(blocks, elements, strict=True):
            given[position] = Checked(element.span, element)
        inner = expressions.value(body, written := call(tuple(given)))
        if not isinstance(inner.type, types.Scalar):
            message = (
                f"`map` needs a function that gives a scalar, and `{brief(written.callee.span)}` gives `{inner.type}`"
            )
            raise CompileError(message, span)
        purity.require_pure(inner, [let.variable for let in lets])
        return inner

    result = each(body, list(blocks.values()), rule, span) if blocks else rule([])
    return typed.Block(result.type, span, tuple(lets), result)


def _is_constant(value: typed.Expression) -> bool:
    kinds = typed.Constant | typed.Apply | typed.Aggregate | typed.MakeVariant | typed.Field
    return all(isinstance(part, kinds) for part in typed.walk(value))
