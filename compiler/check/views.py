"""The syntax of views: `v[i, j]`, assigning to it, and `x.view(layout)`. Each becomes a call into std/view.cube."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cubec.compiler import typed, types
from cubec.compiler.check import calls, declared, expressions, impls, operators, paths, places
from cubec.compiler.check.context import Body, Checker, Scope
from cubec.compiler.check.inference import current
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.syntax import tree
from cubec.compiler.types import UNIT, Type, is_std

_WRITERS = ("write", "write_unchecked", "store_box")


def is_handle(type_: Type) -> bool:
    """Whether it is a view or a tensor map, whose memory has a type that only the caller knows."""
    return any(is_std(type_, name) for name in ("View", "TypedView", "TensorMap"))


def as_view(place: typed.Expression) -> typed.Expression | None:
    return places.fields(place)[0] if is_std(place.type, "TypedView") else place if is_std(place.type, "View") else None


def rank_of(coordinates: Type) -> int | None:
    """None if they are not an integer or a tuple of integers."""
    axes = coordinates.items if isinstance(coordinates, types.Tuple) else (coordinates,)
    return len(axes) if all(isinstance(axis, types.Scalar) and axis.is_integer for axis in axes) else None


def layout_coordinates(checker: Checker, layout: Type, span: Span) -> tuple[Type, Type]:
    """Its `Coords` and its `Source`."""
    if impls.implements(checker, layout, "view", "Layout", span) is None:
        raise CompileError(f"`{layout}` is not a layout", span, f"write `impl Layout for {layout}`")
    coordinates, source = (
        paths.associated_type(checker, layout, tree.Segment(name, span)) for name in ("Coords", "Source")
    )
    for each in coordinates, source:
        if not rank_of(each):
            raise CompileError(
                f"the coordinates of `{layout}` must be an integer or a tuple of them, not `{each}`", span
            )
    return coordinates, source


def is_library(layout: Type) -> bool:
    """The library's layouts and plain memory take coordinates of any integer type. A user's take just their own."""
    definition = layout.declaration if isinstance(layout, types.Nominal) else None
    return isinstance(definition, Definition) and definition.module.is_library


def chains(given: Type, wanted: Type, converts: bool) -> bool:
    return rank_of(given) == rank_of(wanted) if converts else given == wanted


def why_read_only(type_: Type) -> str | None:
    while not isinstance(type_, types.Reference):
        if is_std(type_, "Quantized"):
            return "a quantized view cannot be written"
        if is_std(type_, "ReadOnly"):
            break
        type_ = type_.parts[0]
    return None if isinstance(type_, types.Reference) and type_.mutable else "this view is of memory that is read-only"


def for_writing(view: typed.Expression, span: Span) -> typed.Expression:
    if places.is_behind_shared(view):
        places.require_mutable(view)
    if reason := why_read_only(view.type):
        raise CompileError(reason, span)
    return _borrowable(view)


def _borrowable(view: typed.Expression) -> typed.Expression:
    """Like `&mut`, a view needs no `let mut` to be written through. But one behind `&` is read-only."""
    return view if places.is_behind_shared(view) or places.is_mutable(view) else places.copied(view)


def borrowed(view: typed.Expression, span: Span) -> typed.Expression:
    """A reference that allows what the place does."""
    return typed.Borrow(types.Reference(view.type, not places.is_behind_shared(view)), span, _borrowable(view))


def coordinates_of(view: typed.Expression) -> Type:
    assert isinstance(view.type, types.Struct)
    _, coordinates = (each for each in view.type.arguments if isinstance(each, Type))
    return coordinates


def indices_of(
    body: Body, view: typed.Expression, written: Sequence[tree.Expression], span: Span
) -> list[typed.Expression]:
    wanted = coordinates_of(view)
    if any(isinstance(index, tree.Range) for index in written):
        raise CompileError("a view cannot be indexed by a range", span, "use `.slice(origin, size)`")
    hints = wanted.items if isinstance(wanted, types.Tuple) and len(wanted.items) == len(written) else None
    return [expressions.operand(body, index, hints[at] if hints else wanted) for at, index in enumerate(written)]


def _position(view: typed.Expression, indices: Sequence[typed.Expression], span: Span) -> typed.Expression:
    """From one tuple, or an index for each axis. They may have any integer types."""
    wanted = coordinates_of(view)
    given = types.Tuple(tuple(index.type for index in indices))
    position = indices[0] if len(indices) == 1 else typed.Aggregate(given, span, tuple(indices))
    if rank_of(position.type) != rank_of(wanted):
        raise CompileError(f"this view's coordinates are `{wanted}`, not `{current(position.type)}`", span)
    return position


def element(body: Body, view: typed.Expression, indices: Sequence[typed.Expression], span: Span) -> typed.Expression:
    """A read, as a block that `assign` can take apart again."""
    let_view, held = places.hold(borrowed(view, span), "view")
    let_position, position = places.hold(_position(view, indices, span), "position")
    held = places.dereferenced(held)
    message = f"the position is out of range for `{view.span.text}`"
    check = typed.Assert(UNIT, span, body.call(held, "contains", span, position), message)
    read = body.call(held, "read", span, position)
    return typed.Block(read.type, span, (let_view, let_position, check), read, typed.Label(places.VIEW_ELEMENT))


def assign(body: Body, written: tree.Assign, place: typed.Expression) -> typed.Expression:
    assert isinstance(place, typed.Block) and place.result
    span, steps = written.span, list(place.statements)
    reference, position = (places.local(let.variable) for let in steps if isinstance(let, typed.Let))
    view = for_writing(typed.Deref(reference.type.parts[0], place.span, reference), place.span)
    if written.operator is None:
        value = expressions.of_type(body, written.value, place.type)
    else:
        operand, operation = operators.compound(body, written, place)
        let, operand = places.hold(operand, "operand")
        steps.append(let)
        value = typed.Apply(place.type, span, operation, (place.result, operand))
    return typed.Block(UNIT, span, (*steps, body.call(view, "write", span, position, value)))


def method(
    body: Body, receiver: typed.Expression, segment: tree.Segment, written: tree.Call, hint: Type | None
) -> typed.Expression | None:
    """The methods that need the checker's help. None for any other."""
    name, checker, arguments, span = segment.name, body.checker, written.arguments, written.span
    if name == "view" and not impls.find_member(checker, body.scope, current(receiver.type, settle=True), segment):
        expressions.require_count(name, arguments, 1, span)
        return _stacked(body, receiver, expressions.operand(body, arguments[0]), span)
    if name == "get" and (isinstance(receiver.type, types.Tensor) or as_view(receiver)):
        subject = current((as_view(receiver) or receiver).type, settle=True)
        if not impls.find_member(checker, body.scope, subject, segment):
            paths.refuse_arguments(segment)
            return _optional_item(body, receiver, arguments, span)
    if name == "shape" and arguments and types.is_std(receiver.type, "Tile"):
        return checker.call_member(body, receiver, segment._replace(name="extent"), arguments, hint, span)
    view = as_view(receiver)
    if view is None or (view is not receiver and name == "layout"):
        return None
    assert isinstance(view.type, types.Struct)
    if name == "shape" and arguments:
        segment = segment._replace(name="extent")
    elif name == "shape" and isinstance(view.type.arguments[0], types.Line):
        advice = "write `.lines()` or `.elements()` for the innermost axis, or `.shape_in_lines()` for all of them"
        raise CompileError(f"`.shape()` is ambiguous for `{view.type}`", span, advice)
    elif name in _WRITERS:
        view = for_writing(view, span)
    elif name in ("slice", "as_slice") and (places.is_behind_shared(view) or why_read_only(view.type)):
        view = body.call(view, "read_only", span)
    elif name == "as_slice":
        view, segment = for_writing(view, span), segment._replace(name="as_mut_slice")
    given: Sequence[calls.Argument] = arguments
    if name in ("read", "read_or", "read_unchecked", "write", "write_unchecked", "in_bounds"):
        count = max(len(arguments) - (name in ("read_or", *_WRITERS)), 0)
        given = [_position(view, indices_of(body, view, arguments[:count], span), span), *arguments[count:]]
    return body.checker.call_member(body, view, segment, given, hint, span)


def _optional_item(
    body: Body, receiver: typed.Expression, written: Sequence[tree.Expression], span: Span
) -> typed.Expression:
    """`get` takes what indexing does."""
    if view := as_view(receiver):
        function, receiver, position = "of_view", view, _position(view, indices_of(body, view, written, span), span)
    else:
        item = places.element(body, receiver, [expressions.as_index(body, index) for index in written], span)
        assert isinstance(item, typed.Index)
        axes = types.Tuple(tuple(index.type for index in item.indices))
        function, position = "of_tensor", typed.Aggregate(axes, span, item.indices)
    get = impls.Bound(body.checker.program.library_item("get", function), {})
    return calls.call_function(body, get, [places.borrow(receiver, False, span), position], None, span)


def _stacked(body: Body, receiver: typed.Expression, layout: typed.Expression, span: Span) -> typed.Expression:
    checker, layout_type = body.checker, current(layout.type, settle=True)
    _, wanted = layout_coordinates(checker, layout_type, layout.span)
    subject, converts = current(receiver.type, settle=True), True
    source: typed.Expression = places.borrow(receiver, places.is_mutable(receiver), span)
    coordinates: Type = body.usize
    if view := as_view(receiver):
        assert isinstance(view.type, types.Struct)
        item, coordinates = (each for each in view.type.arguments if isinstance(each, Type))
        source = places.fields(body.call(view, "read_only", span) if places.is_behind_shared(view) else view)[0]
        converts = is_library(layout_type)
    elif isinstance(subject, types.Array):
        item, source = subject.element, places.borrow(places.as_buffer(receiver), places.is_mutable(receiver), span)
    elif isinstance(subject, types.Buffer):
        item = subject.element
    elif (tensor := _tensor_in(subject)) and tensor.rank == rank_of(wanted):
        item, coordinates = tensor.element, types.Tuple((body.usize,) * (tensor.rank or 0))
    elif items := impls.implements(checker, subject, "tensor", "VirtualTensor", span):
        trait = checker.program.library_item("tensor", "VirtualTensor")
        flat = tree.Segment("flat_mut" if places.is_mutable(receiver) else "flat", span)
        item, source = items[0], places.fields(body.checker.call_member(body, receiver, flat, [], None, span, trait))[0]
    else:
        hint = "a layout goes on an array, a slice, shared memory, a `VirtualTensor` or another view"
        raise CompileError(f"`{subject}` cannot be viewed", receiver.span, hint)
    if not types.scalar_or_none(item):
        raise CompileError(f"a view holds scalars or lines, not `{item}`", receiver.span)
    if not chains(wanted, coordinates, converts):
        message = (
            f"the coordinates do not chain: `{layout_type}` gives `{wanted}`, and `{subject}` takes `{coordinates}`"
        )
        raise CompileError(message, layout.span)
    stack = impls.Bound(checker.program.library_item("view", "stack"), {"T": item})
    return calls.call_function(body, stack, [source, layout], None, span)


def _tensor_in(subject: Type) -> types.Tensor | None:
    inner = subject.parts[0].parts[0] if is_std(subject, "TensorMap") else subject
    return inner if isinstance(inner, types.Tensor) else None


def library_type(checker: Checker, module: str, name: str, *arguments: Type | types.Known) -> types.Struct:
    """A struct of `std`. `arguments` are the types of its first `impl Trait` fields, if any, and then its generics."""
    definition = checker.program.library_item(module, name)
    names = declared.generic_names(definition)
    fields = tuple(each for each in arguments[: len(arguments) - len(names)] if isinstance(each, Type))
    bindings = dict(zip(names, arguments[len(fields) :], strict=True))
    type_ = declared.instantiate(checker, definition, bindings, definition.item.span)
    assert isinstance(type_, types.Struct)
    return replace(type_, items=fields + type_.items[len(fields) :])


def sizes_type(checker: Checker, rank: int) -> Type:
    """Of a shape or a position."""
    return checker.usize if rank == 1 else types.Tuple((checker.usize,) * rank)


def known_sizes(checker: Checker, sizes: tuple[int, ...]) -> types.Known:
    return types.Known(sizes_type(checker, len(sizes)), sizes[0] if len(sizes) == 1 else sizes)


def layered_type(checker: Checker, source: Type, layout: Type, span: Span) -> Type:
    """Of an argument. The host finds the line size that a layout allows, unless the layout reads a buffer."""
    trait = checker.program.library_item("view", "Layout")
    member = impls.find_member(checker, Scope(trait.module), layout, tree.Segment("line_size", span), trait)
    is_checked = member is not None and member.definition.owner is not trait and not layout.holds_reference
    return library_type(checker, "view", "Layered", source, layout, types.Known(types.BOOL, is_checked))


def tensor_map_type(checker: Checker, tensor: Type, box: tuple[int, ...], swizzle: int, suits_tma: bool) -> Type:
    """`tensor` is a reference."""
    shape, is_described = known_sizes(checker, box), suits_tma and "tma" in checker.target.features
    settings = shape.type, shape, types.Known(checker.usize, swizzle), types.Known(types.BOOL, is_described)
    boxing = library_type(checker, "tensor_map", "Boxing", *settings)
    return library_type(checker, "tensor_map", "TensorMap", tensor, boxing, tensor.parts[0].parts[0])


def library_variant(enum: Type, name: str) -> types.Known:
    """By its name in lower case, as Python spells it."""
    assert isinstance(enum, types.Enum)
    return types.Known(enum, types.Choice([each.name.lower() for each in enum.variants].index(name)))


def with_stand_ins(checker: Checker, type_: Type, span: Span) -> Type:
    """Puts a tensor behind each view in an enum's variant that was not passed, since the arm for it is checked too."""

    def tensor(item: Type | types.Known, coordinates: Type | types.Known) -> Type:
        assert isinstance(item, Type) and isinstance(coordinates, Type)
        return types.Reference(types.Tensor(item, rank_of(coordinates)), True)

    def completed(part: Type) -> Type:
        if isinstance(part, types.Struct) and is_std(part, "View"):
            return replace(part, items=(tensor(*part.arguments),))
        if isinstance(part, types.Struct) and is_std(part, "TypedView"):
            (item, layout), view = part.arguments, part.items[0]
            assert isinstance(layout, Type) and isinstance(view, types.Struct)
            source = tensor(item, layout_coordinates(checker, layout, span)[1])
            layered = library_type(checker, "view", "Layered", source, layout, types.Known(types.BOOL, False))
            return replace(part, items=(replace(view, items=(layered,)),))
        return part

    return types.rebuild(type_, completed)
