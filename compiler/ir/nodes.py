"""The IR: structured control flow over scalars and lines, with no pointers, calls or aggregates.

A value is computed once, where it stands, and is visible in the rest of its block. Memory is reached through a
declared root and an index, which counts in units of the type being accessed. A false `guard` makes a read zero and
drops a write. Every pure operation is total and has the language's meaning. `usize` has become `u32` or `u64`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import field, fields
from itertools import chain
from typing import Any, ClassVar, Literal

from cubec.compiler.errors import Span
from cubec.compiler.node import Node
from cubec.compiler.types import BOOL, Scalar, Type


class Statement(Node):
    # The fields that are declared as values, with a guard first, and those that are declared as blocks.
    inputs: ClassVar[tuple[Value, ...]]
    blocks: ClassVar[tuple[Block, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.inputs, cls.blocks = _collector(cls, "Value"), _collector(cls, "Block")


def _collector(cls: Any, kind: str) -> Any:
    """A property that lists the fields annotated as `kind`. It is compiled, since every pass calls it often."""
    forms = {
        kind: "self.{},",
        f"tuple[{kind}, ...]": "*self.{},",
        f"tuple[tuple[{kind}, ...], ...]": "*chain(*self.{}),",
    }
    ordered = sorted(fields(cls), key=lambda each: each.name != "guard")
    items = "".join(forms[each.type].format(each.name) for each in ordered if each.type in forms)
    return property(eval(f"lambda self: ({items})", {"chain": chain})) if items else ()


Block = list[Statement]


class _Annotations:
    """Facts that are set on a value after it is made, and so are not fields."""

    # The lowest and highest that an integer or a bool can be.
    bounds: tuple[int, int] | None = None
    name: str | None = None
    # Whether a `let` or a kernel's parameter gave the name, in which case the output keeps it.
    stated: bool = False
    # A power of two that divides an integer.
    multiple: int = 1


class Value(Statement, _Annotations):
    type: Type


class Constant(Value):
    """Always a scalar. Like `Input` and `Counter`, it stands in no block."""

    value: Any


class Input(Value):
    """A scalar passed at launch. `source` is its place among the launch's inputs: see `abi`."""

    source: int


class Counter(Value):
    pass


class Position(Value):
    """Where the hardware put this unit, as a `u32`. Cubes are always launched one-dimensional."""

    which: Literal["unit", "cube_x", "cube_y", "cube_z", "cubes_x", "cubes_y", "plane_dim", "lane"]


class Coordinate(Value):
    """An independent unit's place along one axis of the grid. It is `position`, marked for `coarsen` to find."""

    position: Value
    # How far the units go.
    limit: Value
    axis: int


class Operation(Value):
    """A pure row of `ops`, one of `ops.CONVERSIONS`, or `line`, `lane` or `with_lane`. Legalising adds a few more.

    One that gives a block works on each element, and its operands broadcast.
    """

    operation: str
    operands: tuple[Value, ...]
    fast_math: bool = False
    # Whether it is known not to wrap around.
    exact: bool = False


class Collective(Value):
    """A barrier or a plane operation."""

    operation: str
    operands: tuple[Value, ...]
    span: Span
    # The calls that led here, for the error if only some units reach it.
    callers: tuple[Span, ...] = ()


class Variable(Node):
    name: str | None
    type: Type


class Memory(Node):
    name: str
    space: Literal["buffer", "shared", "local", "constant"]
    element: Type
    # In elements. Zero for a buffer.
    length: int = 0
    writable: bool = True
    atomic: bool = False
    binding: int = 0
    # Of constant memory: its scalars in order.
    data: list[Any] = field(default_factory=list)
    # Whether native code is given its address.
    addressed: bool = False
    # The memory that this one shows in wider cells.
    base: Memory | None = None
    # Whether a buffer is known to start at a multiple of 16 bytes.
    aligned: bool = False
    # Whether it is a buffer of records with fields of several types. Each byte is accessed as only one of them.
    mixed: bool = False
    # Whether it shows `base` in lines that start at any element. Its indices then count elements.
    loose: bool = False
    # Whether it shows `base` for accesses whose data a GPU's cache should drop first.
    transient: bool = False
    # Whether it holds the sums of wgmma, which the CUDA printer keeps in registers that PTX declares.
    in_ptx: bool = False


class Declare(Statement):
    variable: Variable
    value: Value


class Write(Statement):
    variable: Variable
    value: Value


class Read(Value):
    variable: Variable


class DeclareArray(Statement):
    """Local memory. Every element is stored before any is loaded."""

    memory: Memory


class Load(Value):
    memory: Memory
    index: Value
    guard: Value


class Store(Statement):
    memory: Memory
    index: Value
    guard: Value
    value: Value

    @property
    def type(self) -> Type:
        return self.value.type


class Atomic(Value):
    """A row of `ops.ATOMICS`. Its type is what it acts on, even for `store`, whose result is never used."""

    memory: Memory
    index: Value
    guard: Value
    operation: str
    operands: tuple[Value, ...]


Access = Load | Store | Atomic


class Prefetch(Statement):
    """Asks a CPU to bring an `element` of a buffer into its cache. The index may be out of range."""

    memory: Memory
    index: Value
    element: Scalar


class Address(Value):
    """Where an `element` is. Of local memory, it can only be an operand of `Native`, which may change `count` there."""

    memory: Memory
    index: Value
    element: Type
    count: int = 1


class Descriptor(Value):
    """The address of a TMA descriptor. `buffer` counts the launch's array arguments."""

    tensor: str
    buffer: int
    box: tuple[int, ...]
    swizzle: int
    transposed: bool = False


class Native(Statement):
    """Text for the target, which may touch any memory. Each group of operands is printed as a list with commas."""

    language: Literal["ptx", "native"]
    # Text, and positions in `groups`.
    pieces: tuple[str | int, ...]
    groups: tuple[tuple[Value, ...], ...]


class If(Statement):
    condition: Value
    then: Block
    otherwise: Block
    span: Span


class Loop(Statement):
    body: Block
    span: Span


class For(Statement):
    """The step is at least 1 and the counter never wraps. `exact` says that adding the step cannot overflow."""

    counter: Counter
    start: Value
    end: Value
    step: Value
    body: Block
    span: Span
    exact: bool = False
    # Whether the target's compiler is asked not to unroll it.
    stays_rolled: bool = False


class Label(Node):
    # How many `Leave`s name it.
    uses: int = 0


class Scope(Statement):
    label: Label
    body: Block
    span: Span


class Leave(Statement):
    label: Label


class Jump(Statement):
    """What the last pass makes of `Scope` and `Leave`."""

    keyword: Literal["break", "continue", "return"]


class Below(Statement):
    """Tells the passes that remove checks that one integer is below another."""

    value: Value
    limit: Value


class SourceLine(Statement):
    """What follows comes from this place in a .cube file."""

    span: Span


class Output(Statement):
    """The results of a program that runs on the host."""

    values: tuple[Value, ...]


def constant(type_: Scalar, value: Any) -> Constant:
    result = Constant(type_, value)
    if not type_.is_float:
        result.bounds = int(value), int(value)
    return result


TRUE, FALSE = constant(BOOL, True), constant(BOOL, False)


def is_constant(value: Value, number: Any) -> bool:
    return isinstance(value, Constant) and value.value == number


def is_barrier(statement: Statement) -> bool:
    return isinstance(statement, Collective) and statement.operation in ("sync_cube", "cube_uniform")


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, in order, each before those inside it."""
    waiting = block[::-1]
    while waiting:
        yield (statement := waiting.pop())
        if blocks := statement.blocks:
            for inner in reversed(blocks):
                waiting += reversed(inner)


def memories(block: Block) -> list[Memory]:
    """Those that are accessed, in order of first use."""
    kinds = Load, Store, Atomic, Address, Prefetch
    used = (each.memory for each in walk(block) if isinstance(each, kinds))
    return list(dict.fromkeys(memory.base or memory for memory in used))


def inputs_of(block: Block) -> list[Input]:
    """Those that are read, in the launch's order."""
    used = dict.fromkeys(each for statement in walk(block) for each in statement.inputs if isinstance(each, Input))
    return sorted(used, key=lambda each: each.source)


def changed(part: Any, change: Callable[[Value], Value]) -> Any:
    """A field of a statement, with `change` applied to each value in it."""
    if type(part) is tuple:
        return tuple([changed(item, change) for item in part])
    return change(part) if isinstance(part, Value) else part


def jumps(block: Block) -> set[str]:
    """The keywords of the jumps in a block and its branches, but not in its loops."""
    inner = (jumps(each.then + each.otherwise) for each in block if isinstance(each, If))
    return {each.keyword for each in block if isinstance(each, Jump)}.union(*inner)
