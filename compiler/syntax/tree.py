"""The syntax tree: what the file says, with no names resolved."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from cubec.compiler.errors import Span


@dataclass(eq=False, repr=False)
class Node:
    span: Span


class Expression(Node):
    pass


class Pattern(Node):
    pass


class Segment(NamedTuple):
    name: str
    span: Span
    arguments: tuple[Node, ...] = ()


@dataclass(eq=False, repr=False)
class Path(Expression):
    """Names a value or a type."""

    segments: tuple[Segment, ...]

    @property
    def name(self) -> str | None:
        """Its text, if it is one bare name."""
        return self.segments[0].name if len(self.segments) == 1 and not self.segments[0].arguments else None


# Types. A named type is a Path.


@dataclass(eq=False, repr=False)
class ReferenceType(Node):
    target: Node
    mutable: bool


@dataclass(eq=False, repr=False)
class OpaqueType(Node):
    """`impl Trait`: the value decides the type."""

    bound: Path


@dataclass(eq=False, repr=False)
class ArrayType(Node):
    element: Node
    length: Expression | None


@dataclass(eq=False, repr=False)
class TupleType(Node):
    items: tuple[Node, ...]


@dataclass(eq=False, repr=False)
class AssociatedBinding(Node):
    name: str
    type: Node


# Expressions


@dataclass(eq=False, repr=False)
class Number(Expression):
    # Exact, so that a literal is rounded once, to the type that it ends up with.
    magnitude: int | Fraction
    suffix: str | None
    negative: bool = False


@dataclass(eq=False, repr=False)
class Literal(Expression):
    value: bool | str


@dataclass(eq=False, repr=False)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(eq=False, repr=False)
class Binary(Expression):
    operator: str
    left: Expression
    right: Expression
    # Made of unsuffixed numbers alone, so that it takes its type from its context.
    untyped: bool


@dataclass(eq=False, repr=False)
class Cast(Expression):
    operand: Expression
    type: Path


@dataclass(eq=False, repr=False)
class Call(Expression):
    callee: Expression
    arguments: tuple[Expression, ...]


@dataclass(eq=False, repr=False)
class Member(Expression):
    base: Expression
    segment: Segment


@dataclass(eq=False, repr=False)
class Index(Expression):
    base: Expression
    indices: tuple[Expression, ...]


@dataclass(eq=False, repr=False)
class Range(Expression):
    start: Expression | None
    end: Expression | None
    inclusive: bool


@dataclass(eq=False, repr=False)
class TupleLiteral(Expression):
    items: tuple[Expression, ...]


@dataclass(eq=False, repr=False)
class ArrayLiteral(Expression):
    items: tuple[Expression, ...]


@dataclass(eq=False, repr=False)
class Repeat(Expression):
    item: Expression
    count: Expression


@dataclass(eq=False, repr=False)
class StructLiteral(Expression):
    path: Path
    fields: tuple[tuple[Segment, Expression], ...]
    rest: Expression | None


@dataclass(eq=False, repr=False)
class Assign(Expression):
    place: Expression
    operator: str | None
    value: Expression


@dataclass(eq=False, repr=False)
class Jump(Expression):
    keyword: str
    label: str | None
    value: Expression | None


@dataclass(eq=False, repr=False)
class Block(Expression):
    statements: tuple[Node, ...]
    result: Expression | None


@dataclass(eq=False, repr=False)
class LabelledBlock(Expression):
    label: str
    block: Block


@dataclass(eq=False, repr=False)
class Try(Expression):
    """`option?`."""

    operand: Expression


@dataclass(eq=False, repr=False)
class If(Expression):
    condition: Expression
    then: Block
    otherwise: Expression | None
    comptime: bool


class Arm(NamedTuple):
    pattern: Pattern
    guard: Expression | None
    body: Expression


@dataclass(eq=False, repr=False)
class Match(Expression):
    subject: Expression
    arms: tuple[Arm, ...]
    comptime: bool


@dataclass(eq=False, repr=False)
class Loop(Expression):
    """`loop`, or `while` if it has a condition."""

    condition: Expression | None
    body: Block
    label: str | None = None


@dataclass(eq=False, repr=False)
class For(Expression):
    pattern: Pattern
    values: Expression
    body: Block
    unrolled: bool
    label: str | None = None


@dataclass(eq=False, repr=False)
class Let(Node):
    pattern: Pattern
    type: Node | None
    value: Expression | None
    otherwise: Block | None


@dataclass(eq=False, repr=False)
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


@dataclass(eq=False, repr=False)
class NamePattern(Pattern):
    """Binds a name, unless the path is a constant or a variant."""

    path: Path
    mutable: bool


@dataclass(eq=False, repr=False)
class RangePattern(Pattern):
    """One literal is the inclusive range from it to itself."""

    low: Expression | None
    high: Expression | None
    inclusive: bool


@dataclass(eq=False, repr=False)
class NamingPattern(Pattern):
    """`name @ inner`."""

    name: NamePattern
    inner: Pattern


@dataclass(eq=False, repr=False)
class ReferencePattern(Pattern):
    inner: Pattern


@dataclass(eq=False, repr=False)
class SequencePattern(Pattern):
    """`(a, b)`, `[a, b]` or `Some(a)`."""

    path: Path | None
    items: tuple[Pattern, ...]


@dataclass(eq=False, repr=False)
class StructPattern(Pattern):
    path: Path
    fields: tuple[tuple[Segment, Pattern], ...]
    open: bool


@dataclass(eq=False, repr=False)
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
        return (self.pattern.path.name if isinstance(self.pattern, NamePattern) else None) or "_"


class Fields(NamedTuple):
    names: tuple[Segment, ...] = ()
    types: tuple[Node, ...] = ()


class Variant(NamedTuple):
    name: str
    span: Span
    fields: Fields
    discriminant: Expression | None


@dataclass(eq=False, repr=False)
class Item(Node):
    """Its span is its name."""

    name: str
    generics: tuple[Generic, ...]

    def __post_init__(self) -> None:
        self.public = False
        self.attributes: tuple[Attribute, ...] = ()
        # What `where` says about types other than the item's own generics, which have their bounds with them.
        self.predicates: tuple[Predicate, ...] = ()


@dataclass(eq=False, repr=False)
class Function(Item):
    parameters: tuple[Parameter, ...]
    result: Node | None
    body: Block | None
    is_kernel: bool

    @property
    def has_receiver(self) -> bool:
        return bool(self.parameters) and self.parameters[0].name == "self"


@dataclass(eq=False, repr=False)
class Const(Item):
    type: Node | None
    value: Expression | None


@dataclass(eq=False, repr=False)
class TypeAlias(Item):
    type: Node | None


@dataclass(eq=False, repr=False)
class Struct(Item):
    fields: Fields


@dataclass(eq=False, repr=False)
class Enum(Item):
    variants: tuple[Variant, ...]


@dataclass(eq=False, repr=False)
class VariantItem(Item):
    """An enum's variant, as `use` imports it."""

    position: int


@dataclass(eq=False, repr=False)
class Trait(Item):
    supertraits: tuple[Path, ...]
    members: tuple[Item, ...]


@dataclass(eq=False, repr=False)
class Impl(Item):
    trait: Path | None
    subject: Node
    members: tuple[Item, ...]


class Import(NamedTuple):
    """A last segment of `*` imports everything public."""

    path: tuple[Segment, ...]
    name: str


@dataclass(eq=False, repr=False)
class Use(Item):
    imports: tuple[Import, ...]
