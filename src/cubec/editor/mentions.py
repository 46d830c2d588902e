"""Finds each name in a syntax tree, with the part that it plays and the declarations around it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from cubec.compiler.errors import Span
from cubec.compiler.syntax import tree

# A `callee` is a value that no variable hides. A `field` is named in a struct's literal or pattern.
Role = Literal["value", "callee", "type", "member", "field", "import", "binding", "declaration"]
_TYPE_FIELDS = {"type", "bounds", "const_type", "supertraits", "trait", "predicates", "result", "subject"}


class Local(NamedTuple):
    name: str
    span: Span
    # A generic, a parameter, a statement, a `for` or a `match`. For `Self`, the trait or the impl.
    declaration: Any


@dataclass(eq=False)
class Frame:
    """An item, a block, or something that declares locals. Of a `match` it holds only the arm in hand."""

    node: tree.Node
    parent: Frame | None
    locals: tuple[Local, ...] = ()

    def outward(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent

    @property
    def is_item(self) -> bool:
        """Among statements, `const` and `type` see the locals before them, as `let` does."""
        return isinstance(self.node, tree.Item) and not isinstance(self.node, tree.Const | tree.TypeAlias)

    def visible(self) -> Iterator[tuple[Local, Frame]]:
        for frame in self.outward():
            yield from ((local, frame) for local in frame.locals)
            if frame.is_item and not (frame.parent and isinstance(frame.parent.node, tree.Trait | tree.Impl)):
                return


class Mention(NamedTuple):
    segment: tree.Segment
    role: Role
    frame: Frame
    # The segments before it in its path.
    before: tuple[tree.Segment, ...] = ()
    # A member's base, a field's struct, or what a declaration declares.
    subject: Any = None


class _Visit(NamedTuple):
    node: Any
    frame: Frame
    role: Role = "value"


_Steps = Iterator[Mention | _Visit]


def mention_at(items: Iterable[tree.Item], offset: int) -> Mention | None:
    """The name that holds the offset, or ends there."""
    for item in items:
        for mention in mentions(item):
            name, span, _ = mention.segment
            # The parser makes up some names, such as the `Self` of `&self`.
            if span.start <= offset <= span.end and span.text == name:
                return mention
    return None


def mentions(node: tree.Node) -> Iterator[Mention]:
    # With a stack of its own, since a long sum is a deep tree.
    waiting = [_Visit(node, Frame(tree.Node(node.span), None))]
    while waiting:
        for step in _steps(*waiting.pop()):
            if isinstance(step, Mention):
                yield step
            else:
                waiting.append(step)


def _steps(node: Any, frame: Frame, role: Role) -> _Steps:
    match node:
        case tree.Use():
            for path, _ in node.imports:
                yield from (Mention(segment, "import", frame, path[:at]) for at, segment in enumerate(path))
        case tree.Generic() | tree.Field() | tree.Variant():
            yield Mention(tree.Segment(node.name, node.span), "declaration", frame, subject=node)
            yield from _children(node, frame, role)
        case tree.Item():
            yield from _item(node, frame)
        case tree.Path(segments=segments):
            for at, segment in enumerate(segments):
                yield Mention(segment, role if at + 1 == len(segments) else "type", frame, segments[:at])
                yield _Visit(segment.arguments, frame, "type")
        case tree.NamePattern(path=path):
            yield Mention(path.segments[0], "binding", frame) if path.name else _Visit(path, frame)
        case tree.Block():
            yield from _block(node, Frame(node, frame))
        case tree.For():
            yield _Visit(node.values, frame)
            yield _Visit((node.pattern, node.body), Frame(node, frame, _bound(node.pattern, node)))
        case tree.Match():
            yield _Visit(node.subject, frame)
            for arm in node.arms:
                yield _Visit(arm, Frame(replace(node, arms=(arm,)), frame, _bound(arm.pattern, node)))
        case tree.Member():
            yield Mention(node.segment, "member", frame, subject=node.base)
            yield from (_Visit(node.base, frame), _Visit(node.segment.arguments, frame, "type"))
        case tree.Call():
            yield from (_Visit(node.callee, frame, "callee"), _Visit(node.arguments, frame))
        case tree.StructLiteral() | tree.StructPattern():
            yield from (Mention(name, "field", frame, subject=node.path) for name, _ in node.fields)
            yield _Visit(node.path, frame, "type")
            yield _Visit((*(value for _, value in node.fields), getattr(node, "rest", None)), frame)
        case _:
            yield from _children(node, frame, role)


def _children(node: Any, frame: Frame, role: Role) -> Iterator[_Visit]:
    is_record = hasattr(node, "_asdict") and not isinstance(node, Span)
    parts = vars(node) if isinstance(node, tree.Node) else node._asdict() if is_record else {}
    role = "value" if role == "callee" else role
    yield from (_Visit(part, frame, "type" if name in _TYPE_FIELDS else role) for name, part in parts.items())
    if type(node) is tuple:
        yield from (_Visit(part, frame, role) for part in node)


def _item(item: tree.Item, outer: Frame) -> _Steps:
    declared = [Local(generic.name, generic.span, generic) for generic in item.generics]
    if isinstance(item, tree.Function):
        declared += [local for each in item.parameters for local in _bound(each.pattern, each)]
    if isinstance(item, tree.Trait | tree.Impl):
        declared.append(Local("Self", item.subject.span if isinstance(item, tree.Impl) else item.span, item))
    frame = Frame(item, outer, tuple(declared))
    if not isinstance(item, tree.Impl):
        yield Mention(tree.Segment(item.name, item.span), "declaration", frame, subject=item)
    yield from _children(item, frame, "value")


def _block(block: tree.Block, frame: Frame) -> _Steps:
    for statement in block.statements:
        before = frame
        if isinstance(statement, tree.Let):
            frame = Frame(statement, before, _bound(statement.pattern, statement))
            yield from (_Visit(statement.pattern, frame), _Visit(statement.type, before, "type"))
            yield _Visit((statement.value, statement.otherwise), before)
            continue
        if isinstance(statement, tree.Shared | tree.Const | tree.TypeAlias):
            frame = Frame(statement, before, (Local(statement.name, statement.span, statement),))
        if isinstance(statement, tree.Shared):
            yield Mention(tree.Segment(statement.name, statement.span), "binding", frame)
        yield _Visit(statement, before)
    yield _Visit(block.result, frame)


def _bound(pattern: tree.Pattern, declaration: Any) -> tuple[Local, ...]:
    names = (mention.segment for mention in mentions(pattern) if mention.role == "binding")
    return tuple(Local(name, span, declaration) for name, span, _ in names)
