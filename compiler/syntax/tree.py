"""The syntax tree: what the file says, with no names resolved."""

from __future__ import annotations

from dataclasses import field
from fractions import Fraction
from typing import NamedTuple

from cubec.compiler import node
from cubec.compiler.errors import Span


class Node(node.Node):
    span: Span


class Expression(Node):
    pass


class Pattern(Node):
    @property
    def bare_name(self) -> str | None:
        return self.path.name if isinstance(self, NamePattern) else None


class Segment(NamedTuple):
    name: str
    span: Span
    arguments: tuple[Node, ...] = ()


class Path(Expression):
    """Names a value or a type."""

    segments: tuple[Segment, ...]

    @property
    def name(self) -> str | None:
        """Its text, if it is one bare name."""
        return self.segments[0].name if len(self.segments) == 1 and not self.segments[0].arguments else None


# Types. A named type is a Path.


class ReferenceType(Node):
    target: Node
    mutable: bool


class OpaqueType(Node):
    """`impl Trait`: the value decides the type."""

    bound: Path


class ArrayType(Node):
    element: Node
    length: Expression | None


class TupleType(Node):
    items: tuple[Node, ...]


class AssociatedBinding(Node):
    name: str
    type: Node


# Expressions


class Number(Expression):
    # Exact, so that a literal is rounded once, to the type that it ends up with.
    magnitude: int | Fraction
    suffix: str | None
    negative: bool = False


class Literal(Expression):
    value: bool | str


class Unary(Expression):
    operator: str
    operand: Expression


class Binary(Expression):
    operator: str
    left: Expression
    right: Expression
    # Made of unsuffixed numbers alone, so that it takes its type from its context.
    untyped: bool


class Cast(Expression):
    operand: Expression
    type: Path


class Call(Expression):
    callee: Expression
    arguments: tuple[Expression, ...]


class Member(Expression):
    base: Expression
    segment: Segment


class Index(Expression):
    base: Expression
    indices: tuple[Expression, ...]


class Range(Expression):
    start: Expression | None
    end: Expression | None
    inclusive: bool


class TupleLiteral(Expression):
    items: tuple[Expression, ...]


class ArrayLiteral(Expression):
    items: tuple[Expression, ...]


class Repeat(Expression):
    item: Expression
    count: Expression


class StructLiteral(Expression):
    path: Path
    fields: tuple[tuple[Segment, Expression], ...]
    rest: Expression | None


class Assign(Expression):
    place: Expression
    operator: str | None
    value: Expression


class Jump(Expression):
    keyword: str
    label: str | None
    value: Expression | None


class Block(Expression):
    statements: tuple[Node, ...]
    result: Expression | None


class LabelledBlock(Expression):
    label: str
    block: Block


class Try(Expression):
    """`option?`."""

    operand: Expression


class If(Expression):
    condition: Expression
    then: Block
    otherwise: Expression | None
    comptime: bool


class Arm(NamedTuple):
    pattern: Pattern
    guard: Expression | None
    body: Expression


class Match(Expression):
    subject: Expression
    arms: tuple[Arm, ...]
    comptime: bool


class Loop(Expression):
    """`loop`, or `while` if it has a condition."""

    condition: Expression | None
    body: Block
    label: str | None = None


class For(Expression):
    pattern: Pattern
    values: Expression
    body: Block
    unrolled: bool
    label: str | None = None


class Let(Node):
    pattern: Pattern
    type: Node | None
    value: Expression | None
    otherwise: Block | None


class Shared(Node):
    name: str
    type: Node


def is_untyped(expression: Expression) -> bool:
    while isinstance(expression, Unary) and expression.operator in ("-", "!"):
        expression = expression.operand
    if isinstance(expression, Number):
        return expression.suffix is None
    return isinstance(expression, Binary) and expression.untyped


# Patterns


class Wildcard(Pattern):
    pass


class Rest(Pattern):
    pass


class NamePattern(Pattern):
    """Binds a name, unless the path is a constant or a variant."""

    path: Path
    mutable: bool


class RangePattern(Pattern):
    """One literal is the inclusive range from it to itself."""

    low: Expression | None
    high: Expression | None
    inclusive: bool


class NamingPattern(Pattern):
    """`name @ inner`."""

    name: NamePattern
    inner: Pattern


class ReferencePattern(Pattern):
    inner: Pattern


class SequencePattern(Pattern):
    """`(a, b)`, `[a, b]` or `Some(a)`."""

    path: Path | None
    items: tuple[Pattern, ...]


class StructPattern(Pattern):
    path: Path
    fields: tuple[tuple[Segment, Pattern], ...]
    open: bool


class Alternatives(Pattern):
    options: tuple[Pattern, ...]


# Items


class Attribute(NamedTuple):
    name: str
    span: Span
    arguments: tuple[tuple[str | None, Expression], ...]


class Generic(NamedTuple):
    name: str
    span: Span
    bounds: tuple[Path, ...]
    const_type: Node | None
    default: Node | None = None


class Predicate(NamedTuple):
    subject: Path
    bounds: tuple[Path, ...]


class Parameter(NamedTuple):
    pattern: Pattern
    type: Node
    comptime: bool
    default: Expression | None

    @property
    def name(self) -> str:
        return self.pattern.bare_name or "_"


class Field(NamedTuple):
    name: str
    span: Span
    type: Node


class Item(Node):
    """Its span is its name."""

    name: str
    generics: tuple[Generic, ...]
    public: bool = field(default=False, kw_only=True)
    attributes: tuple[Attribute, ...] = field(default=(), kw_only=True)
    # What `where` says about types other than the item's own generics, which have their bounds with them.
    predicates: tuple[Predicate, ...] = field(default=(), kw_only=True)


class Function(Item):
    parameters: tuple[Parameter, ...]
    result: Node | None
    body: Block | None
    is_kernel: bool

    @property
    def has_receiver(self) -> bool:
        return bool(self.parameters) and self.parameters[0].name == "self"


class Const(Item):
    type: Node | None
    value: Expression | None


class TypeAlias(Item):
    type: Node | None


class Struct(Item):
    fields: tuple[Field, ...]


class Variant(Item):
    fields: tuple[Field, ...]
    discriminant: Expression | None


class Enum(Item):
    variants: tuple[Variant, ...]


class Trait(Item):
    supertraits: tuple[Path, ...]
    members: tuple[Item, ...]


class Impl(Item):
    trait: Path | None
    subject: Node
    members: tuple[Item, ...]


class Import(NamedTuple):
    """A last segment of `*` imports everything public."""

    path: tuple[Segment, ...]
    name: str


class Use(Item):
    imports: tuple[Import, ...]
