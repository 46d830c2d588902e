"""The IR of a block kernel before `compiler/blocks` gives its values to units. Each node follows one of `typed`.

Variables and local arrays can hold blocks too. A scalar is the same for the whole cube.
"""

from __future__ import annotations

from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.errors import Span
from cubec.compiler.ir.nodes import Block, Constant, Counter, Memory, Value
from cubec.compiler.specialisation import BufferForm


class BlockNumber(Value):
    """Which block this is, along one axis of the launch's shape."""

    axis: int


class BlockOperation(Value):
    """It gives a block, or takes one."""

    span: Span


class Iota(BlockOperation):
    pass


class Transpose(BlockOperation):
    operand: Value


class Product(BlockOperation):
    """With a third operand, the product is added to that."""

    operands: tuple[Value, ...]
    tf32: bool
    fast_math: bool


class Reduce(BlockOperation):
    operation: str
    operand: Value
    axis: int | None


class Scan(BlockOperation):
    operand: Value
    axis: int


class Described(NamedTuple):
    """An argument that TMA can describe: all its rows start at multiples of 16 bytes."""

    name: str
    number: int
    form: BufferForm


class BlockAccess(BlockOperation):
    """To a buffer. `offset`, `shape` and `strides` count elements, and none of its own lies at or past `end`.

    That is 0 where it is not known.
    """

    memory: Memory
    offset: Value
    end: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    indices: tuple[Value, ...]
    tensor: Described | None


class Gather(BlockAccess):
    fill: Value


class Scatter(BlockAccess):
    value: Value
    adds: bool


class Each(BlockOperation):
    """Like a loop's counter, `parameters` stand in no block. `results` has the body's scalar, if it gives one."""

    operands: tuple[Value, ...]
    parameters: tuple[Counter, ...]
    body: Block
    results: tuple[Value, ...]


def is_block(value: Value) -> bool:
    return isinstance(value.type, types.Block)


def is_zero(value: Value) -> bool:
    """Whether it is a constant with no bit set, which -0.0 is not."""
    return isinstance(value, Constant) and repr(value.value) in ("0", "0.0", "False")


def shape_of(*values: Value) -> tuple[int, int]:
    """The shape that these broadcast to."""
    shapes = [each.type.shape for each in values if isinstance(each.type, types.Block)] or [(1, 1)]
    return max(rows for rows, _ in shapes), max(columns for _, columns in shapes)


def element_of(value: Value) -> types.Scalar:
    return types.scalar_of(value.type.element if isinstance(value.type, types.Block) else value.type)
