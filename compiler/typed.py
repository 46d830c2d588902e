"""The typed AST: one kernel with concrete types, and with no generics or comptime left.

Operands are evaluated left to right, each once. Nothing is folded, so that the interpreter can judge the folder.
`match`, `while`, `&&`, `break`, `continue` and `return` all arrive as `If`, `Loop`, `Block` and `Leave`.

`Local`, `Field`, `Payload`, `Index`, `Slice`, `Storage` and `Deref` are places. A place is a value where it is used as
one, and any other expression is a temporary where it is used as a place. A place out of range reads as zero and drops
writes. A value that holds a reference is never assigned to or chosen at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from cubec.compiler.errors import Span
from cubec.compiler.types import Known, Type


@dataclass(frozen=True, eq=False, repr=False)
class Variable:
    name: str
    type: Type
    mutable: bool
    span: Span


@dataclass(frozen=True, eq=False, repr=False)
class Label:
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    type: Type
    span: Span

    def children(self) -> Iterator[Expression]:
        for value in vars(self).values():
            if isinstance(value, Expression):
                yield value
            elif type(value) is tuple and not isinstance(self, Constant):
                yield from (item for item in value if isinstance(item, Expression))


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expression):
    """`value` has the form that `types.Choice` describes. A float is exactly a value of its type."""

    value: Any


@dataclass(frozen=True, eq=False, repr=False)
class Local(Expression):
    variable: Variable


@dataclass(frozen=True, eq=False, repr=False)
class Builtin(Expression):
    """One of `ops.POSITIONS`, or `POS`."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expression):
    """A row of `ops.OPERATIONS`, or one of `ops.CONVERSIONS`. `splat` has made every operand the same shape.

    `cast` to `bool` does not occur. `bitcast` keeps the total size, with lane 0 in the lowest bits.
    """

    operation: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate(Expression):
    """A tuple, struct, array or line, from its items."""

    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Expression):
    item: Expression


@dataclass(frozen=True, eq=False, repr=False)
class MakeVariant(Expression):
    variant: int
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class IsVariant(Expression):
    base: Expression
    variant: int


@dataclass(frozen=True, eq=False, repr=False)
class Field(Expression):
    base: Expression
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class Payload(Expression):
    """A field of an enum that is known to be `variant`."""

    base: Expression
    variant: int
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expression):
    """Into an array, a buffer, a tensor or a line. Indices have any integer type."""

    base: Expression
    indices: tuple[Expression, ...]
    checked: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Expression):
    """Of an array or a buffer. A bound past the end is the end; a negative one, or start > end, gives an empty run."""

    base: Expression
    start: Expression | None = None
    end: Expression | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Storage(Expression):
    """A tensor's memory from its first element to its last, as a buffer."""

    base: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Extent(Expression):
    """Of a buffer or a tensor. `length` and `shape` count what indexing counts, which may be lines.

    A tensor's `length` is the product of its shape. `stride` counts scalars. An `axis` is a `usize`, and gives zero
    if it is not below the rank.
    """

    base: Expression
    measure: Literal["length", "shape", "stride"]
    axis: Expression | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Borrow(Expression):
    place: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Deref(Expression):
    reference: Expression


@dataclass(frozen=True, eq=False, repr=False)
class AtomicAccess(Expression):
    """A row of `ops.ATOMICS`."""

    operation: str
    place: Expression
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Let(Expression):
    """The variable lasts until the enclosing branch, loop round or call ends."""

    variable: Variable
    value: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Shared(Expression):
    """Each chain of call spans that reaches this span, with this type, has memory of its own."""

    variable: Variable


@dataclass(frozen=True, eq=False, repr=False)
class Assign(Expression):
    """Evaluates the place, then the value. With an `operation`, it then reads the place and combines the two."""

    place: Expression
    value: Expression
    operation: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Block(Expression):
    statements: tuple[Expression, ...]
    result: Expression | None = None
    label: Label | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Leave(Expression):
    """Ends the enclosing block that has this label, which then has `value`."""

    label: Label
    value: Expression | None = None


@dataclass(frozen=True, eq=False, repr=False)
class If(Expression):
    condition: Expression
    then: Expression
    otherwise: Expression | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Expression):
    body: Expression


@dataclass(frozen=True, eq=False, repr=False)
class For(Expression):
    """Counts in exact arithmetic, so it never wraps. A step below 1 gives no rounds."""

    variable: Variable
    start: Expression
    end: Expression
    step: Expression
    inclusive: bool
    body: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Print(Expression):
    """`texts` surround `values`, which are scalars or lines, so there is one more of them."""

    texts: tuple[str, ...]
    values: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Assert(Expression):
    """Without debugging it does nothing, and its condition is not evaluated."""

    condition: Expression
    message: str


@dataclass(eq=False, repr=False)
class Function:
    """One specialisation. The body is set last, since a function that is called at compile time may recurse."""

    name: str
    span: Span
    parameters: tuple[Variable, ...]
    result: Type
    # Holds for the functions that it calls too.
    fast_math: bool
    body: Expression = field(init=False)


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expression):
    function: Function
    arguments: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Primitive(Expression):
    """A call of a `#[primitive]` function of the library, by its name, with its generics and comptime parameters.

    The function's body is native code, so the interpreter has a form of its own for each name.
    """

    name: str
    operands: tuple[Expression, ...]
    constants: dict[str, Type | Known]
    function: Function


@dataclass(frozen=True, eq=False, repr=False)
class Native(Expression):
    """`ptx(...)` or `native(...)`. `pieces` are text, and positions in `operands`."""

    language: Literal["ptx", "native"]
    pieces: tuple[str | int, ...]
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Address(Expression):
    """For native code: where a place starts, or where the descriptor of a tensor with this box and swizzle does."""

    space: Literal["shared", "buffer", "descriptor"]
    place: Expression
    box: tuple[int, ...] = ()
    swizzle: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Requirement:
    condition: Expression
    text: str
    reason: str
    # The parts whose values a refusal quotes.
    quoted: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """`counts` and `requirements` are evaluated on the host, where `host_parameters` stand for the function's.

    `counts` is one count of units, a shape, or up to three counts of cubes. It is empty if the caller gives them.
    """

    function: Function
    host_parameters: tuple[Variable, ...]
    mode: Literal["units", "over", "cubes"]
    counts: tuple[Expression, ...]
    cube_dim: tuple[int, int, int]
    requirements: tuple[Requirement, ...]
    # Consecutive cubes that run together and can reach each other's barriers.
    cluster: int = 1
    # Cubes that should fit on one processor at once, which caps the registers of a unit. Zero leaves it open.
    resident: int = 0


def walk(root: Expression) -> Iterator[Expression]:
    """Every expression under `root`, in source order, without entering calls."""
    waiting = [root]
    while waiting:
        yield (current := waiting.pop())
        waiting += reversed(list(current.children()))
