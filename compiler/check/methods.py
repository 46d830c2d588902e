"""Method calls: those of the builtin types, and those that impls add."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cubec.compiler import limits, ops, typed, types
from cubec.compiler.check import (
    block_access,
    blocks,
    builtins,
    calls,
    comptime,
    declared,
    expressions,
    impls,
    iteration,
    operators,
    paths,
    places,
    views,
)
from cubec.compiler.check.context import Body, Checker
from cubec.compiler.check.inference import closeness, current
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import CompileError, Span, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import Line, Type


class _Call(NamedTuple):
    body: Body
    receiver: typed.Expression
    name: str
    arguments: Sequence[tree.Expression]
    span: Span

    def takes(self, count: int) -> None:
        expressions.require_count(self.name, self.arguments, count, self.span)

    def size(self, number: int) -> typed.Expression:
        return typed.Constant(self.body.usize, self.span, number)

    @property
    def element(self) -> Type:
        return self.receiver.type.parts[0]


def call(body: Body, callee: tree.Member, written: tree.Call, hint: Type | None) -> typed.Expression:
    segment, arguments, span = callee.segment, written.arguments, written.span
    if iteration.is_iterator(callee.base):
        return iteration.method(body, callee, arguments, span)
    receiver = places.dereferenced(expressions.check(body, callee.base))
    if access := block_access.method(body, receiver, segment, written):
        return access
    if isinstance(receiver.type, types.Block):
        return _block_method(body, receiver, segment, written, hint)
    if special := views.method(body, receiver, segment, written, hint):
        return special
    own = _builtin_methods(receiver.type)
    is_assumed = impls.assumed(body.scope, current(receiver.type), segment.name)
    is_overridable = segment.name in paths.OVERRIDABLE and not body.scope.module.is_library
    is_overridden = is_overridable and blocks.has_own_method(body, receiver.type, segment)
    if segment.name in own and not (segment.arguments or is_assumed or is_overridden):
        return own[segment.name](_Call(body, receiver, segment.name, arguments, span))
    return call_member(body, receiver, segment, arguments, hint, span)


def _block_method(
    body: Body, receiver: typed.Expression, segment: tree.Segment, written: tree.Call, hint: Type | None
) -> typed.Expression:
    """A user's comes first, then a block's own, and then the library's for its scalars."""
    name, arguments, span = segment.name, written.arguments, written.span
    if (body.scope.module.is_library and name in paths.MATH) or not blocks.has_own_method(body, receiver.type, segment):
        own, element = _METHODS[types.Block], types.scalar_of(current(receiver.type))
        if name in own and not (name == "pow" and element.is_integer):
            paths.refuse_arguments(segment)
            return own[name](_Call(body, receiver, name, arguments, span))
        if name in paths.in_library(body.checker, element):
            return blocks.mapped(
                body,
                [blocks.Checked(receiver.span, receiver), *arguments],
                lambda given: tree.Call(span, tree.Member(span, given[0], segment), given[1:]),
                span,
            )
    return call_member(body, receiver, segment, arguments, hint, span)


def call_through_type(body: Body, owner: Type, segment: tree.Segment, written: tree.Call) -> typed.Expression:
    """`f32::max(a, b)` is `a.max(b)`."""
    name, arguments = segment.name, written.arguments
    if not arguments or segment.arguments:
        raise CompileError(f"write `{owner}::{name}(x, ...)`", written.span)
    receiver = expressions.coerce(expressions.operand(body, arguments[0], owner), owner)
    return _builtin_methods(receiver.type)[name](_Call(body, receiver, name, arguments[1:], written.span))


def call_member(
    body: Body,
    receiver: typed.Expression,
    segment: tree.Segment,
    arguments: Sequence[calls.Argument],
    hint: Type | None,
    span: Span,
    trait: Definition | None = None,
) -> typed.Expression:
    checker = body.checker
    subject = current(receiver.type, settle=True)
    arguments = list(arguments)
    fit = partial(_fit, body, arguments)
    member = impls.find_member(checker, body.scope, subject, segment, trait, fit)
    if member is None and isinstance(subject, types.Array):
        member = impls.find_member(checker, body.scope, types.Buffer(subject.element), segment, trait, fit)
    if member is None and trait:
        raise CompileError(f"`{subject}` does not implement `{trait.name}`", receiver.span)
    if member is None and segment.name == "clone" and not arguments:
        return places.copied(expressions.as_value(receiver))
    if member is None and segment.name in iteration.ADAPTERS:
        raise iteration.misplaced(segment)
    if member is None:
        if segment.name not in (spare := paths.in_library(checker, subject)):
            advice = paths.left_out(subject, segment.name) or did_you_mean(
                segment.name, names_of(checker, subject, span)
            )
            if isinstance(subject, types.Struct) and segment.name in subject.names:
                advice = "it is a field: leave out the `()`"
            elif segment.name in ops.ATOMICS and isinstance(subject, types.Scalar):
                advice = f"declare the memory's items as `Atomic<{subject}>`"
            raise CompileError(f"`{subject}` has no method `{segment.name}`", segment.span, advice)
        member = impls.Bound(spare[segment.name], {})
    item = member.definition.item
    if not (isinstance(item, tree.Function) and (item.has_receiver or not member.definition.owner)):
        raise CompileError(f"`{segment.name}` takes no `self`", segment.span, f"write `{subject}::{segment.name}`")
    wanted = item.parameters[0].type
    if isinstance(wanted, tree.ReferenceType):
        receiver = places.borrow(receiver, wanted.mutable, receiver.span)
    bindings = declared.explicit_arguments(
        checker, body.scope, member.definition, segment.arguments, member.bindings, segment.span
    )
    callee = impls.Bound(member.definition, bindings)
    return calls.call_function(body, callee, [expressions.as_value(receiver), *arguments], hint, span)


def names_of(checker: Checker, subject: Type, span: Span) -> list[str]:
    return [
        *_builtin_methods(subject),
        *impls.member_names(checker, subject, span),
        *paths.in_library(checker, subject),
    ]


def _fit(body: Body, arguments: list[calls.Argument], member: impls.Bound) -> int:
    """The `closeness` of the arguments to a method's parameters. It leaves the arguments checked."""
    values = [each if isinstance(each, typed.Expression) else expressions.value(body, each) for each in arguments]
    arguments[:] = values
    scope, parameters = declared.item_scope(body.checker, *member), getattr(member.definition.item, "parameters", ())
    if not sum(not each.default for each in parameters[1:]) <= len(values) <= len(parameters[1:]):
        return 0
    wanted = [declared.resolve(body.checker, scope, parameter.type) for parameter in parameters[1:]]
    return min(map(closeness, wanted, (value.type for value in values)), default=1)


def _builtin_methods(type_: Type) -> _Methods:
    if type_ is types.TARGET:
        return {"has": lambda it: builtins.target_has(it.body, it.arguments, it.span)}
    return _METHODS.get(types.Scalar if isinstance(type_, types.Scalar) else type(type_), {})


def _item_count(it: _Call) -> typed.Expression:
    it.takes(0)
    type_ = it.receiver.type
    return _after(it.receiver, it.size(type_.lanes if isinstance(type_, Line) else len(type_.parts)))


def _after(receiver: typed.Expression, constant: typed.Expression) -> typed.Expression:
    """A constant that comes from the receiver's type. It stays comptime unless the receiver has effects."""
    if any(isinstance(part, typed.Call | typed.Block | typed.AtomicAccess) for part in typed.walk(receiver)):
        return typed.Block(constant.type, constant.span, (places.borrow(receiver, False, receiver.span),), constant)
    return constant


def _ambiguous(it: _Call, shown: str, kind: type[CompileError] = CompileError) -> CompileError:
    hint = "write `.lines()` to count lines, or `.elements()` to count their lanes"
    return kind(f"{shown} is ambiguous for `{it.receiver.type}`", it.span, hint)


def _length(it: _Call) -> typed.Expression:
    it.takes(0)
    container = it.receiver.type
    if it.name == "len" and isinstance(it.element, Line):
        raise _ambiguous(it, "`.len()`")
    scale = types.lanes_of(it.element) if it.name == "elements" else 1
    if isinstance(container, types.Array):
        return _after(it.receiver, it.size(container.length * scale))
    length: typed.Expression = typed.Extent(it.body.usize, it.span, it.receiver, "length")
    if isinstance(container, types.Tensor) and it.name != "len":
        if container.rank == 0:
            raise places.RankError("a tensor of rank 0 has no innermost axis", it.span)
        length = typed.Extent(it.body.usize, it.span, it.receiver, "shape", it.size(_rank_of(it) - 1))
    return length if scale == 1 else typed.Apply(it.body.usize, it.span, "mul", (length, it.size(scale)))


def _rank_of(it: _Call) -> int:
    assert isinstance(it.receiver.type, types.Tensor)
    # An absent tensor has none, and may be asked about any axis.
    return limits.TENSOR_RANK if it.receiver.type.rank is None else it.receiver.type.rank


def _rank(it: _Call) -> typed.Expression:
    it.takes(0)
    return _after(it.receiver, it.size(_rank_of(it)))


def _axis_extent(it: _Call) -> typed.Expression:
    body, rank, span = it.body, _rank_of(it), it.span
    counts_lines = it.name == "shape" and isinstance(it.element, Line)
    if it.name == "shape" and not it.arguments:
        if counts_lines:
            raise _ambiguous(it, "`.shape()`")
        let, tensor = places.hold(places.borrow(it.receiver, False, span), "tensor")
        tensor = places.dereferenced(tensor)
        axes = tuple(typed.Extent(body.usize, span, tensor, "shape", it.size(axis)) for axis in range(rank))
        shape = axes[0] if rank == 1 else typed.Aggregate(types.Tuple((body.usize,) * rank), span, axes)
        return typed.Block(shape.type, span, (let,), shape)
    it.takes(1)
    axis = places.integer(expressions.as_index(body, it.arguments[0]))
    try:
        number = comptime.evaluate(body.checker, axis).value
    except comptime.NotConstantError:
        if counts_lines:
            raise _ambiguous(it, "`.shape(d)` with a run-time axis") from None
        axis = _run_time_axis(it, axis)
    else:
        if not -rank <= number < rank:
            raise places.RankError(f"this tensor has rank {rank}, so it has no axis {number}", span)
        if counts_lines and number % rank == rank - 1:
            raise _ambiguous(it, "the innermost `.shape(d)`", places.RankError)
        axis = it.size(number % rank)
    return typed.Extent(body.usize, span, it.receiver, "shape" if it.name == "shape" else "stride", axis)


def _run_time_axis(it: _Call, axis: typed.Expression) -> typed.Expression:
    """As a `usize`, counted from the end if it is negative."""
    scalar, span = types.scalar_of(axis.type), it.span
    let, axis = places.hold(axis, "axis")
    rank = typed.Constant(scalar, span, _rank_of(it))
    negative = typed.Apply(types.BOOL, span, "lt", (axis, typed.Constant(scalar, span, 0)))
    axis = typed.Apply(scalar, span, "select", (negative, typed.Apply(scalar, span, "add", (axis, rank)), axis))
    # Clamped first, so that narrowing cannot wrap it into range.
    axis = typed.Apply(scalar, span, "clamp", (axis, typed.Constant(scalar, span, -scalar.is_signed), rank))
    return typed.Block(it.body.usize, span, (let,), operators.convert(axis, it.body.usize, span))


def _storage(it: _Call) -> typed.Expression:
    it.takes(0)
    storage = typed.Storage(types.Buffer(it.element), it.span, it.receiver)
    return places.borrow(storage, places.is_mutable(storage), it.span)


def _unchecked(it: _Call) -> typed.Expression:
    writes = it.name == "write_unchecked"
    if not isinstance(it.receiver.type, types.Tensor) or len(it.arguments) < writes:
        it.takes(1 + writes)
    indices = [expressions.as_index(it.body, index) for index in it.arguments[: len(it.arguments) - writes]]
    place = expressions.as_value(places.element(it.body, it.receiver, indices, it.span, checked=False))
    if not writes:
        return typed.Block(place.type, it.span, (), place)
    places.require_mutable(place)
    return typed.Assign(types.UNIT, it.span, place, expressions.of_type(it.body, it.arguments[-1], place.type))


def _atomic(it: _Call) -> typed.Expression:
    count, domain = ops.ATOMICS[it.name]
    it.takes(count)
    if not ops.accepts(domain, types.scalar_of(it.element)):
        raise CompileError(f"`{it.name}` takes an atomic integer, not `{it.receiver.type}`", it.span)
    if it.name != "load":
        places.require_mutable(it.receiver)
    values = tuple([expressions.of_type(it.body, argument, it.element) for argument in it.arguments])
    return typed.AtomicAccess(types.UNIT if it.name == "store" else it.element, it.span, it.name, it.receiver, values)


def _math(it: _Call) -> typed.Expression:
    if it.name == "pow" and isinstance(it.receiver.type, types.Scalar) and it.receiver.type.is_integer:
        return call_member(it.body, it.receiver, tree.Segment(it.name, it.span), it.arguments, None, it.span)
    return builtins.function(it.body, paths.MATH[it.name], [it.receiver], it.arguments, None, it.span)


def _is_empty(it: _Call) -> typed.Expression:
    length = _length(it._replace(name="lines" if isinstance(it.element, Line) else "len"))
    if isinstance(it.receiver.type, types.Tensor):
        length = typed.Extent(it.body.usize, it.span, it.receiver, "length")
    return typed.Apply(types.BOOL, it.span, "eq", (length, it.size(0)))


def _reduction(it: _Call) -> typed.Expression:
    if it.arguments and it.name in ops.FUNCTIONS:
        return _math(it)
    it.takes(0)
    return operators.apply(it.body, ops.LINE_REDUCTIONS[f"line_{it.name}"], [it.receiver], it.name, it.span)


def _block_reduction(it: _Call) -> typed.Expression:
    if it.arguments and it.name in ops.FUNCTIONS:
        return _math(it)
    if it.arguments and f"row_{it.name}" in blocks.REDUCTIONS:
        raise CompileError(f"`{it.name}` takes no axis", it.span, f"write `.row_{it.name}()` or `.column_{it.name}()`")
    it.takes(0)
    return blocks.reduction(it.body, it.receiver, it.name, it.span)


def _block_extent(it: _Call) -> typed.Expression:
    it.takes(0)
    return _after(it.receiver, it.size(getattr(it.receiver.type, it.name)))


def _transposed(it: _Call) -> typed.Expression:
    it.takes(0)
    return blocks.transposed(it.receiver, it.span)


def _tf32_product(it: _Call) -> typed.Expression:
    it.takes(1)
    right = expressions.operand(it.body, it.arguments[0], it.receiver.type)
    return blocks.product(it.body, it.receiver, right, it.span, tf32=True)


_Methods = dict[str, Callable[[_Call], typed.Expression]]
_CONTAINER: _Methods = dict.fromkeys(("len", "lines", "elements"), _length)
_CONTAINER |= dict.fromkeys(("read_unchecked", "write_unchecked"), _unchecked) | {"is_empty": _is_empty}
_SCALAR: _Methods = dict.fromkeys(paths.MATH, _math)
_METHODS: dict[type, _Methods] = {
    types.Array: _CONTAINER,
    types.Buffer: _CONTAINER,
    types.Tensor: _CONTAINER | {"rank": _rank, "shape": _axis_extent, "stride": _axis_extent, "buffer": _storage},
    types.Atomic: dict.fromkeys(ops.ATOMICS, _atomic),
    types.Scalar: _SCALAR,
    Line: _SCALAR | {name.removeprefix("line_"): _reduction for name in ops.LINE_REDUCTIONS} | {"lanes": _item_count},
    types.Block: _SCALAR
    | dict.fromkeys(blocks.REDUCTIONS, _block_reduction)
    | {"rows": _block_extent, "columns": _block_extent, "t": _transposed, "matmul_tf32": _tf32_product},
    types.Tuple: {"len": _item_count},
}
