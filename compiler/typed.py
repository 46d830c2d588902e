"""The typed AST: one kernel with concrete types, and with no generics or comptime left.

Operands are evaluated left to right, each once. Nothing is folded, so that the interpreter can judge the folder.
`match`, `while`, `&&`, `break`, `continue` and `return` all arrive as `If`, `Loop`, `Block` and `Leave`.

`Local`, `Field`, `Payload`, `Index`, `Slice`, `Storage` and `Deref` are places. A place is a value where it is used as
one, and any other expression is a temporary where it is used as a place. A place out of range reads as zero and drops
writes. A value that holds a reference is never assigned to or chosen at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field
from typing import Any, Literal, NamedTuple

from cubec.compiler.errors import Span
from cubec.compiler.node import FrozenNode, Node
from cubec.compiler.types import Known, Type


class Variable(FrozenNode):
    name: str
    type: Type
    mutable: bool
    span: Span


class Label(FrozenNode):
    name: str


class Expression(FrozenNode):
    type: Type
    span: Span

    def children(self) -> Iterator[Expression]:
        for value in vars(self).values():
            if isinstance(value, Expression):
                yield value
            elif type(value) is tuple and not isinstance(self, Constant):
                yield from (item for item in value if isinstance(item, Expression))


class Constant(Expression):
    """`value` has the form that `types.Choice` describes. A float is exactly a value of its type. It holds no block."""

    value: Any


class Local(Expression):
    variable: Variable


class Builtin(Expression):
    """One of `ops.POSITIONS`, or `POS`."""

    name: str


class Apply(Expression):
    """A row of `ops.OPERATIONS`, or one of `ops.CONVERSIONS`. `splat` has made every operand the same shape.

    `cast` to `bool` does not occur. `bitcast` keeps the total size, with lane 0 in the lowest bits. Where the result
    is a block, the operands are scalars and blocks that broadcast to it.
    """

    operation: str
    operands: tuple[Expression, ...]
    # The operator or the function, where the source has one. The checker's own arithmetic has none.
    written: str = ""


class Aggregate(Expression):
    """A tuple, struct, array or line, from its items."""

    items: tuple[Expression, ...]


class Repeat(Expression):
    item: Expression


class MakeVariant(Expression):
    variant: int
    items: tuple[Expression, ...]


class IsVariant(Expression):
    base: Expression
    variant: int


class Field(Expression):
    base: Expression
    position: int


class Payload(Expression):
    """A field of an enum that is known to be `variant`."""

    base: Expression
    variant: int
    position: int


class Index(Expression):
    """Into an array, a buffer, a tensor or a line. Indices have any integer type."""

    base: Expression
    indices: tuple[Expression, ...]
    checked: bool = True


class Slice(Expression):
    """Of an array or a buffer. A bound past the end is the end; a negative one, or start > end, gives an empty run."""

    base: Expression
    start: Expression | None = None
    end: Expression | None = None


class Storage(Expression):
    """A tensor's memory from its first element to its last, as a buffer."""

    base: Expression


class Extent(Expression):
    """Of a buffer or a tensor. `length` and `shape` count what indexing counts, which may be lines.

    A tensor's `length` is the product of its shape. `stride` counts scalars. An `axis` is a `usize`, and gives zero
    if it is not below the rank.
    """

    base: Expression
    measure: Literal["length", "shape", "stride"]
    axis: Expression | None = None


class Borrow(Expression):
    place: Expression


class Deref(Expression):
    reference: Expression


class AtomicAccess(Expression):
    """A row of `ops.ATOMICS`."""

    operation: str
    place: Expression
    operands: tuple[Expression, ...]


class Let(Expression):
    """The variable lasts until the enclosing branch, loop round or call ends."""

    variable: Variable
    value: Expression


class Shared(Expression):
    """Each chain of call spans that reaches this span, with this type, has memory of its own."""

    variable: Variable


class Assign(Expression):
    """Evaluates the place, then the value. With an `operation`, it then reads the place and combines the two."""

    place: Expression
    value: Expression
    operation: str | None = None


class Block(Expression):
    statements: tuple[Expression, ...]
    result: Expression | None = None
    label: Label | None = None


class Leave(Expression):
    """Ends the enclosing block that has this label, which then has `value`."""

    label: Label
    value: Expression | None = None


class If(Expression):
    condition: Expression
    then: Expression
    otherwise: Expression | None = None


class Loop(Expression):
    body: Expression


class For(Expression):
    """Counts in exact arithmetic, so it never wraps. A step below 1 gives no rounds."""

    variable: Variable
    start: Expression
    end: Expression
    step: Expression
    inclusive: bool
    body: Expression


class Print(Expression):
    """`texts` surround `values`, which are scalars or lines, so there is one more of them."""

    texts: tuple[str, ...]
    values: tuple[Expression, ...]


class Assert(Expression):
    """Without debugging it does nothing, and its condition is not evaluated."""

    condition: Expression
    message: str


class Function(Node):
    """One specialisation. The body is set last, since a function that is called at compile time may recurse."""

    name: str
    span: Span
    parameters: tuple[Variable, ...]
    result: Type
    # Holds for the functions that it calls too.
    fast_math: bool
    body: Expression = field(init=False)


class Call(Expression):
    function: Function
    arguments: tuple[Expression, ...]


class Primitive(Expression):
    """A call of a `#[primitive]` function of the library, by its name, with its generics and comptime parameters.

    The function's body is native code, so the interpreter has a form of its own for each name.
    """

    name: str
    operands: tuple[Expression, ...]
    constants: dict[str, Type | Known]
    function: Function


class Native(Expression):
    """`ptx(...)` or `native(...)`. `pieces` are text, and positions in `operands`."""

    language: Literal["ptx", "native"]
    pieces: tuple[str | int, ...]
    operands: tuple[Expression, ...]


class Address(Expression):
    """For native code: where a place starts, or where the descriptor of a tensor with this box and swizzle does."""

    space: Literal["shared", "buffer", "descriptor"]
    place: Expression
    box: tuple[int, ...] = ()
    swizzle: int = 0


class Iota(Expression):
    """A block of the `usize`s from 0, row by row."""


class Transpose(Expression):
    operand: Expression


class Product(Expression):
    """The matrix product of two blocks of one element type. With `tf32`, `f32` operands may lose their low 13 bits."""

    left: Expression
    right: Expression
    tf32: bool = False


class Reduce(Expression):
    """Combines a block's elements, in their own type. The `axis` is left with an extent of 1; None leaves a scalar."""

    operation: Literal["add", "min", "max", "and", "or"]
    operand: Expression
    axis: int | None


class Scan(Expression):
    """A block's running sums along an axis, in its own type."""

    operand: Expression
    axis: int


class Gather(Expression):
    """A block of the elements of `base`, which is an array, a buffer or a tensor, with `fill` for those out of range.

    There is an index for each axis: an integer or a block of them, of any type. They broadcast to the result's shape,
    and count elements even where `base` holds lines. `fill` is a scalar.
    """

    base: Expression
    indices: tuple[Expression, ...]
    fill: Expression


class Scatter(Expression):
    """The reverse, to a buffer or a tensor. `value` broadcasts with the indices. It `adds` to atomics, or stores."""

    base: Expression
    indices: tuple[Expression, ...]
    value: Expression
    adds: bool = False


class Each(Expression):
    """Evaluates `body` for each element of `operands`, blocks or scalars that broadcast, and gives a block of results.

    The elements are in `parameters`. The body holds no block, and may read the scalars around it but not change them.
    Only if the type is `()` may it write buffers, and then in no fixed order.
    """

    parameters: tuple[Variable, ...]
    operands: tuple[Expression, ...]
    body: Expression


class Requirement(FrozenNode):
    condition: Expression
    text: str
    reason: str
    # The parts whose values a refusal quotes.
    quoted: tuple[Expression, ...]


class Watch(NamedTuple):
    """An unsigned operand that is a fault if its highest bit is set, once a difference has wrapped in its unit."""

    operand: int
    problem: str
    remedy: str


Source = Literal["input", "binding", "tensor"]


class Kernel(FrozenNode):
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
    # Of a block kernel: the size of a block along each axis of the shape. Its `cube_dim` is one unit.
    block: tuple[int, ...] = ()
    # What `#[launch]` or the caller suggests, unless the mode is `cubes`. Zero leaves it to the compiler.
    hinted_units: int = 0
    hinted_stages: int = 0
    # Of a block kernel that has been made a unit kernel, for each parameter: an input, a binding or an array argument.
    sources: tuple[tuple[Source, int], ...] | None = None
    # By `Apply`, `Assign` or `Call`. The differences are subtractions, and casts of signed numbers.
    watches: dict[Expression, tuple[Watch, ...]] = field(default_factory=dict)
    differences: frozenset[Expression] = frozenset()


def walk(root: Expression) -> Iterator[Expression]:
    """Every expression under `root`, in source order, without entering calls."""
    waiting = [root]
    while waiting:
        yield (current := waiting.pop())
        waiting += reversed(list(current.children()))
