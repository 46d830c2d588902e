"""How a compiled kernel is called. The emitters, the launcher and the bindings all read this one description.

A launch is a list of buffers and a list of *inputs*. The inputs follow `specialisation.leaves`, parameter by parameter:

- a scalar is one input;
- an `Array` is two: its offset in its binding, and its length;
- a `Tensor` is the offset of its first element, the length of its memory, its shape, and its strides.

Offsets, lengths, the innermost extent and the strides count lines where the elements are lines. Among records,
an offset counts the widest of `records.pieces`. The geometry comes last: three counts of cubes, the count of units
(of blocks, in a block kernel), the shape of a launch `over` one, and for each axis of that shape but the first, the
multiplier and the shift that divide by its extent.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import F32, F64, I32, I64, U32, U64, Scalar, Type, size_of

# The report is a buffer of u32 through which `print`, `assert` and debugging reach the host. It starts zeroed.
REPORT_WORDS = 1 << 18
# Words that prints have claimed, which passes the end if some were dropped.
REPORT_USED = 0
# The first fault's site plus one, then its unit, index and length, as two words each with the low one first.
REPORT_FAULT = 1
# From here, each print is its site plus one and then its lanes, as one word each or two for 64 bits.
REPORT_PRINTS = 8

DESCRIPTOR_BYTES = 128


class Binding(NamedTuple):
    """A buffer parameter. Arguments that share memory share one."""

    name: str
    number: int
    writable: bool


class Field(NamedTuple):
    """A scalar parameter. A type under 32 bits is passed in 32: a bool or an integer by value, a float as its bits."""

    name: str
    type: Scalar
    source: int


class Descriptor(NamedTuple):
    """A TMA descriptor, which the launch makes for one of its array arguments."""

    name: str
    # Counts the launch's array arguments.
    buffer: int
    box: tuple[int, ...]
    swizzle: int
    # Whether it describes the tensor with its last two axes exchanged.
    transposed: bool = False


class Requirement(NamedTuple):
    text: str
    reason: str
    # A program that gives the values to quote, and the source text and the type of each.
    values: ir.Block
    terms: tuple[tuple[str, Type], ...]


class Site(NamedTuple):
    """A place that can write to the report."""

    kind: Literal["print", "assert", "index", "wrap"]
    span: Span
    # Around a print's values; an assertion's message; what was indexed; or a problem and its remedy.
    texts: tuple[str, ...]
    values: tuple[Type, ...] = ()


class Prospects(NamedTuple):
    """What a unit kernel would gain from having more of a launch compiled in."""

    # For each array argument: whether its alignment matters, and how many of its last axes are indexed like fields.
    aligned: tuple[bool, ...] = ()
    fixed_axes: tuple[int, ...] = ()
    coarsens: bool = False
    # Whether it has a loop whose length a launch decides, so that even a few units may run long.
    repeats: bool = False


@dataclass(frozen=True)
class Plan:
    """What the host works out before a launch."""

    mode: Literal["units", "over", "cubes"]
    cube_dim: tuple[int, int, int]
    # Gives whether each requirement holds, and then the counts of `typed.Kernel`.
    program: ir.Block
    requirements: tuple[Requirement, ...]
    count_text: str
    cluster: int = 1
    # Of a block kernel: its block's sizes, and how many cubes take the blocks in turn, or 0 for a cube to each.
    block: tuple[int, ...] = ()
    resident_cubes: int = 0
    # Where cubes tile a shape: a cube's units along the last axis, the one before it, and all the rest.
    cube_shape: tuple[int, int, int] = (1, 1, 1)
    prospects: Prospects = field(default_factory=Prospects)

    @property
    def units_per_cube(self) -> int:
        return prod(self.cube_dim)

    @property
    def counts(self) -> tuple[ir.Value, ...]:
        return self.program[-1].inputs[len(self.requirements) :]

    @property
    def is_tiled(self) -> bool:
        """Whether the cubes tile a shape of several axes, unless they are folded."""
        return self.mode == "over" and not self.block and len(self.counts) > 1


@dataclass(frozen=True)
class Description:
    entry: str
    # In the order of the signature. If there are `sites`, the last binding is the report.
    parameters: tuple[Binding | Field, ...]
    units_per_cube: int
    # Whether the parameter block holds the bindings' addresses.
    has_pointers: bool
    # Shared memory that the launch must ask for.
    dynamic_shared_bytes: int
    sites: tuple[Site, ...] = ()
    # In the signature they stand before the other parameters.
    descriptors: tuple[Descriptor, ...] = ()
    # Of the arrays that each unit has to itself.
    local_bytes: int = 0
    # Shared memory that generated helpers declare, beside the kernel's own.
    helper_shared_bytes: int = 0
    # How many cubes of the launch's grid, along each axis, one of the device's cubes does the work of.
    cubes_in_one: tuple[int, int, int] = (1, 1, 1)

    def grid(self, cubes: Sequence[int]) -> tuple[int, int, int]:
        """What the device is asked for."""
        x, y, z = ((count + (each - 1)) // each for count, each in zip(cubes, self.cubes_in_one, strict=True))
        return x, y, z

    @cached_property
    def bindings(self) -> list[Binding]:
        """By number."""
        return sorted((each for each in self.parameters if isinstance(each, Binding)), key=lambda each: each.number)

    @cached_property
    def fields(self) -> list[Field]:
        return [each for each in self.parameters if isinstance(each, Field)]

    @cached_property
    def block_codes(self) -> list[str]:
        """The parameter block for `struct`, with each member at its natural alignment."""
        codes, size = [f"{DESCRIPTOR_BYTES}s"] * len(self.descriptors), 0
        for parameter in self.parameters if self.has_pointers else self.fields:
            passed = U64 if isinstance(parameter, Binding) else passed_as(parameter.type)
            padding = -size % passed.size
            codes += [*[f"{padding}x"] * bool(padding), PACK_CODES[passed]]
            size += padding + passed.size
        return codes

    @cached_property
    def block_format(self) -> str:
        return "<" + "".join(self.block_codes)


PACK_CODES = {I32: "i", U32: "I", I64: "q", U64: "Q", F32: "f", F64: "d"}


def alignment(memory: ir.Memory) -> int:
    """Of shared memory. TMA and wgmma need up to 1,024 bytes, the period of the widest swizzle."""
    size = memory.length * size_of(memory.element)
    return min(max(1 << size.bit_length() >> 1, 16), 1024) if memory.addressed else 16


def shared_offsets(memories: Iterable[ir.Memory], least_cell: int) -> tuple[dict[ir.Memory, int], int]:
    """Where each shared memory lies in one block, and that block's size."""
    offsets, size = {}, 0
    for memory in sorted((each for each in memories if each.space == "shared"), key=alignment, reverse=True):
        offsets[memory] = size = size + -size % alignment(memory)
        size += memory.length * max(size_of(memory.element), least_cell)
    return offsets, size + -size % 16


def passed_as(type_: Scalar) -> Scalar:
    return type_ if type_.bits >= 32 else I32 if type_.is_signed else U32
