"""Moves blocks to and from memory: `load`, `load_or`, `store`, `add`, and indexing by blocks.

Plain memory gets a `Gather` or a `Scatter`, also behind a tile operand. Any other source is reached one element at a
time, through std/block.cube.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from cubec.compiler import typed, types
from cubec.compiler.check import blocks, calls, comptime, expressions, impls, operators, places, tiles, views
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import current, unify
from cubec.compiler.errors import CompileError, Span, counted
from cubec.compiler.syntax import tree
from cubec.compiler.types import UNIT, Block, Scalar, Type, is_std, scalar_of

# How many arguments each takes.
METHODS = {"load": 1, "load_or": 2, "store": 2, "add": 2}
_PLAIN = (types.Array, types.Buffer, types.Tensor)


class _Source(NamedTuple):
    kind: Literal["plain", "view", "virtual", "tile"]
    # What the user named, and the place behind it that is read and written.
    whole: typed.Expression
    place: typed.Expression
    item: Type
    # None if it is not known at compile time.
    rank: int | None

    @property
    def element(self) -> Scalar:
        return scalar_of(current(self.item))


def _source(body: Body, whole: typed.Expression) -> _Source | None:
    place = whole
    while views.is_handle(place.type) or is_std(place.type, "ReadOnly"):
        place = places.dereferenced(places.fields(place)[0])
    if isinstance(place.type, _PLAIN):
        rank = place.type.rank if isinstance(place.type, types.Tensor) else 1
        is_of_scalars = isinstance(types.lane_type(place.type.element), Scalar)
        return _Source("plain", whole, place, place.type.element, rank) if is_of_scalars else None
    if view := views.as_view(whole):
        return _Source("view", whole, view, _argument(view.type, 0), views.rank_of(views.coordinates_of(view)))
    if is_std(whole.type, "Tile") and is_std((bound := _field(whole, "store")).type, "Bound"):
        return _Source("tile", whole, whole, _argument(whole.type, 0), tiles.block_rank(bound.type))
    is_own = isinstance(whole.type, types.Nominal)
    items = is_own and impls.implements(body.checker, whole.type, "tensor", "VirtualTensor", whole.span)
    return _Source("virtual", whole, whole, items[0], _virtual_rank(body, whole)) if items else None


def _virtual_rank(body: Body, tensor: typed.Expression) -> int | None:
    checker, span = body.checker, tensor.span
    trait = checker.program.library_item("tensor", "VirtualTensor")
    rank = comptime.attempt(
        checker, checker.call_member(body, tensor, tree.Segment("rank", span), [], None, span, trait)
    )
    return rank.value if rank else None


def _argument(struct: Type, position: int) -> Type:
    argument = struct.arguments[position] if isinstance(struct, types.Struct) else None
    assert isinstance(argument, Type)
    return argument


def _field(struct: typed.Expression, name: str) -> typed.Expression:
    assert isinstance(struct.type, types.Struct)
    return places.fields(struct)[struct.type.names.index(name)]


def _held(body: Body, whole: typed.Expression, span: Span) -> tuple[typed.Let, _Source]:
    """Finds the source once, before the other operands are evaluated."""
    view = views.as_view(whole)
    reference = views.borrowed(view, span) if view else places.borrow(whole, places.is_mutable(whole), span)
    let, held = places.hold(reference, "source")
    source = _source(body, typed.Deref(held.type.parts[0], whole.span, held))
    if source is None:
        hint = "blocks come from arrays and tensors of numbers, views, virtual tensors and tile operands"
        raise CompileError(f"`{current(whole.type)}` cannot be indexed by a block", span, hint)
    return let, source


def method(
    body: Body, receiver: typed.Expression, segment: tree.Segment, written: tree.Call
) -> typed.Expression | None:
    """None if the call is no block's load or store."""
    name, arguments, span, checker = segment.name, written.arguments, written.span, body.checker
    if name not in METHODS or not (checker.knows_blocks or checker.level == "blocks" or segment.arguments):
        return None
    # A tensor map has a `load` and a `store` of its own, for units.
    is_box = name == "store" and checker.level != "blocks" and not _is_block(body, arguments[:1])
    if is_std(receiver.type, "TensorMap") and (is_box or (name == "load" and len(arguments) == 2)):
        return None
    if blocks.has_own_method(body, receiver.type, segment) or _source(body, receiver) is None:
        return None
    checker.require_blocks(span)
    expressions.require_count(name, arguments, METHODS[name], span)
    let, source = _held(body, receiver, span)
    lets: list[typed.Expression] = [let]
    if name.startswith("load"):
        indices = _box(body, source, arguments[0], blocks.shape_in(body, segment), lets)
        element = source.element
        fill = expressions.of_type(body, arguments[1], element) if arguments[1:] else places.zero(element, span)
        result = _read(body, source, indices, fill, span)
    else:
        value = _stored_block(body, source, segment, arguments[0])
        assert isinstance(value.type, Block)
        held = _kept(value, "block", lets)
        indices = _box(body, source, arguments[1], value.type.shape, lets)
        result = _write(body, source, indices, held, name == "add", span)
    return typed.Block(result.type, span, tuple(lets), result)


def _is_block(body: Body, arguments: Sequence[tree.Expression]) -> bool:
    if body.checker.level == "units" or not arguments:
        return False
    return isinstance(expressions.check(body, arguments[0]).type, Block)


def _kept(value: typed.Expression, name: str, lets: list[typed.Expression]) -> typed.Expression:
    let, held = places.hold(value, name)
    lets.append(let)
    return held


def _stored_block(body: Body, source: _Source, segment: tree.Segment, written: tree.Expression) -> typed.Expression:
    shape = blocks.shape_in(body, segment) if segment.arguments else (types.OpenSize(),) * 2
    value = expressions.operand(body, written, Block(source.element, *shape))
    if not isinstance(value.type, Block):
        hint = f"write `.{segment.name}(block, origin)`; for one scalar, index with scalars, as in `t[i, j] = x`"
        raise CompileError(f"expected a block, found `{current(value.type)}`", value.span, hint)
    return expressions.coerce(value, Block(source.element, *(shape if segment.arguments else value.type.shape)))


def _require_rank(source: _Source, count: int, noun: str, span: Span) -> None:
    if not count or source.rank not in (None, count):
        has_rank = f"`{source.whole.span.text}` has rank {source.rank}, but " * (source.rank is not None)
        kind = places.RankError if isinstance(source.place.type, types.Tensor) else CompileError
        hint = "give one for each axis" if source.rank != 0 else "a block needs at least one axis"
        raise kind(f"{has_rank}the {noun} has {counted(count, 'coordinate')}", span, hint)


def _box(
    body: Body, source: _Source, written: tree.Expression, shape: tuple[int, int], lets: list[typed.Expression]
) -> list[typed.Expression]:
    """The indices of the block that starts at an origin, and lies along the last two axes."""
    span = written.span
    if isinstance(written, tree.TupleLiteral):
        origin = [_kept(expressions.as_index(body, item), "origin", lets) for item in written.items]
    else:
        whole = _kept(expressions.as_index(body, written), "origin", lets)
        if isinstance(whole.type, types.Array):
            raise CompileError("an origin is an integer or a tuple", span, "write `(row, column)`")
        origin = places.fields(whole) if isinstance(whole.type, types.Tuple) else [whole]
    _require_rank(source, len(origin), "origin", span)
    rows, columns = shape
    if len(origin) == 1 and rows != 1:
        hint = "`.t()` turns a row into a column, and back" if columns == 1 else None
        kind = places.RankError if isinstance(source.place.type, types.Tensor) else CompileError
        raise kind(f"`{source.whole.span.text}` has one axis, so its blocks have 1 row, not {rows}", span, hint)
    indices = [_wrapping(body, places.integer(each), _counter(body, source, at)) for at, each in enumerate(origin)]
    for axis, sizes in ((-2, (rows, 1)), (-1, (1, columns)))[-len(origin) :]:
        steps = operators.convert(blocks.iota(body, *sizes, span), scalar_of(indices[axis].type), span)
        indices[axis] = typed.Apply(steps.type, span, "add", (indices[axis], steps))
    return indices


def _counter(body: Body, source: _Source, axis: int) -> Scalar:
    """The type that positions are counted in. A layout with signed coordinates may accept negative ones."""
    if source.kind != "view":
        return body.usize
    coordinates = views.coordinates_of(source.place)
    own = scalar_of(coordinates.items[axis] if isinstance(coordinates, types.Tuple) else coordinates)
    return own if own.bits > body.usize.bits else types.SIGNED[body.usize.bits] if own.is_signed else body.usize


def _wrapping(body: Body, origin: typed.Expression, counter: Scalar) -> typed.Expression:
    """The origin in the counter's type, where the upper half of an unsigned one stands for the negative numbers.

    One that lies further out is held to that range, so that it cannot wrap around to a position inside.
    """
    given, span, signed = scalar_of(current(origin.type)), origin.span, types.SIGNED[counter.bits]
    if given is body.usize and given.bits < counter.bits:
        origin = operators.convert(origin, types.SIGNED[given.bits], span)
    elif given is not body.usize and given.highest > signed.highest:
        bounds = (typed.Constant(given, span, each) for each in (max(given.lowest, signed.lowest), signed.highest))
        origin = typed.Apply(given, span, "clamp", (origin, *bounds))
    return operators.convert(origin, counter, span)


def _through_library(
    body: Body,
    source: _Source,
    verb: str,
    indices: Sequence[typed.Expression],
    value: typed.Expression,
    span: Span,
) -> typed.Expression:
    """Calls `read_view`, `write_tile` or their like for each element. `value` is the fill, or what is written."""
    function = body.checker.program.library_item("block", f"{verb}_{source.kind}")
    reference = places.borrow(source.place, verb == "write", span)

    def rule(elements: list[typed.Expression]) -> typed.Expression:
        arguments = [reference, _position(body, source, elements[:-1], span), elements[-1]]
        return calls.call_function(body, impls.Bound(function, {"T": source.item}), arguments, None, span)

    return blocks.each(body, [*indices, value], rule, span)


def _position(body: Body, source: _Source, axes: list[typed.Expression], span: Span) -> typed.Expression:
    if source.kind != "view":
        axes = [_wrapping(body, axis, body.usize) for axis in axes]
    whole = typed.Aggregate(types.Tuple(tuple(axis.type for axis in axes)), span, tuple(axes))
    return axes[0] if len(axes) == 1 else whole


def _unbound(
    body: Body, source: _Source, indices: Sequence[typed.Expression], reads: bool, span: Span
) -> tuple[_Source, Sequence[typed.Expression]]:
    """A tile operand over plain memory as that memory, with the indices that its projection gives."""
    if source.kind != "tile" or not any(isinstance(each.type, Block) for each in indices):
        return source, indices
    bound = _field(source.place, "store")
    memory = None if tiles.is_packed(bound.type) else _source(body, _field(bound, "view"))
    if memory is None or memory.kind != "plain" or memory.rank is None or memory.element is not source.element:
        return source, indices
    function = impls.Bound(body.checker.program.library_item("block", "tile_coordinate"), {})

    def rule(axis: int, elements: list[typed.Expression]) -> typed.Expression:
        constants = typed.Constant(body.usize, span, axis), typed.Constant(types.BOOL, span, reads)
        arguments = [places.borrow(source.place, False, span), _position(body, source, elements, span), *constants]
        return calls.call_function(body, function, arguments, None, span)

    return memory, [blocks.each(body, indices, partial(rule, axis), span) for axis in range(memory.rank)]


def _read(
    body: Body, source: _Source, indices: Sequence[typed.Expression], fill: typed.Expression, span: Span
) -> typed.Expression:
    source, indices = _unbound(body, source, indices, True, span)
    if source.kind != "plain":
        return _through_library(body, source, "read", indices, fill, span)
    result = operators.lifted(body, source.element, indices, "index with", span)
    return typed.Gather(result, span, source.place, tuple(indices), fill)


def _write(
    body: Body, source: _Source, indices: Sequence[typed.Expression], value: typed.Expression, adds: bool, span: Span
) -> typed.Expression:
    if adds and not isinstance(source.item, types.Atomic):
        hint = f"declare the memory's items as `Atomic<{source.element}>`, or `load`, add and `store`"
        raise CompileError(f"`add` is for atomics, not `{current(source.whole.type)}`", span, hint)
    if views.as_view(source.whole):
        views.for_writing(source.whole, source.whole.span)
    places.require_mutable(source.place)
    source, indices = _unbound(body, source, indices, False, span)
    if source.kind != "plain":
        return _through_library(body, source, "write", indices, value, span)
    return typed.Scatter(UNIT, span, source.place, tuple(indices), value, adds)


def gather(body: Body, base: typed.Expression, given: Sequence[typed.Expression], span: Span) -> typed.Expression:
    """`base[rows, columns]`, as a block of statements that `scatter` can take apart again."""
    let, source = _held(body, base, span)
    lets: list[typed.Expression] = [let]
    if len(given) == 1 and isinstance(given[0].type, types.Tuple):
        given = places.fields(_kept(given[0], "position", lets))
    _require_rank(source, len(given), "position", span)
    for index in given:
        if not ((element := types.element_or_none(index.type)) and element.is_integer):
            hint = f"write `{places.quoted(index.span)} as i32`" if element else None
            raise CompileError(f"expected integers, found `{current(index.type)}`", index.span, hint)
    operators.joint_shape(given, "index with", span)
    indices = [_kept(index, "index", lets) for index in given]
    read = _read(body, source, indices, places.zero(source.element, span), span)
    return typed.Block(read.type, span, tuple(lets), read, typed.Label(places.VIEW_ELEMENT))


def scatter(body: Body, written: tree.Assign, gathered: typed.Expression) -> typed.Expression:
    """`base[rows, columns] = value`, or a compound assignment. On atomics `+=` adds each value in turn."""
    assert isinstance(gathered, typed.Block) and isinstance(gathered.type, Block) and gathered.result
    span, lets = written.span, list(gathered.statements)
    reference, *held = (let.variable for let in lets if isinstance(let, typed.Let))
    indices = [places.local(each) for each in held if not isinstance(each.type, types.Tuple)]
    source = _source(body, typed.Deref(reference.type.parts[0], reference.span, places.local(reference)))
    assert source
    is_atomic = isinstance(source.item, types.Atomic)
    if is_atomic and written.operator not in (None, "+"):
        raise CompileError(f"atomics take a block through `=` or `+=`, not `{written.operator}=`", span)
    if written.operator is None or is_atomic:
        value = expressions.operand(body, written.value, gathered.type)
        if not unify(source.element, value.type.element if isinstance(value.type, Block) else value.type):
            wanted = Block(source.element, *value.type.shape) if isinstance(value.type, Block) else source.element
            raise expressions.mismatch(wanted, current(value.type), value.span)
        blocks.require_broadcast(value, gathered.type)
    else:
        operand, operation = operators.compound(body, written, gathered)
        value = typed.Apply(gathered.type, span, operation, (gathered.result, _kept(operand, "operand", lets)))
    write = _write(body, source, indices, value, is_atomic and written.operator is not None, span)
    return typed.Block(UNIT, span, (*lets, write))
