"""How a product is made, and how its operands lie in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from cubec.compiler import types
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder

Engine = Literal["wgmma", "instruction", "registers"]
PIECE_BYTES = 16
# The period of the widest swizzle, which every stage starts at a multiple of.
_SWIZZLE_PERIOD = 1024


@dataclass(eq=False)
class Tile:
    """It holds `value`, padded with zeros to `shape`, in rows that run along the axis `inner`.

    With a `swizzle`, it is columns of that many bytes, one after another, as TMA and wgmma have them. Otherwise each
    row is followed by `padding`, against bank conflicts.
    """

    value: ir.Value
    element: types.Scalar
    inner: int
    shape: tuple[int, int] = (1, 1)
    swizzle: int = 0
    padding: int = 0
    # Where the value is computed; by a copy that starts some rounds before; by TMA; or a part at a time, at each use.
    filling: Literal["at once", "ahead", "stream", "in parts"] = "at once"
    stages: int = 1
    # If it holds a part of k at a time: how many there are, and along which axis.
    parts: int = 1
    k_axis: int = 0
    users: list[blocks.Product] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.value.name or _source_name(self.value)}_tile"

    @property
    def rows(self) -> int:
        return self.shape[1 - self.inner]

    @property
    def pitch(self) -> int:
        return self.swizzle // self.element.size if self.swizzle else self.shape[self.inner] + self.padding

    @property
    def length(self) -> int:
        """Of one stage, in elements."""
        length = self.rows * (self.shape[self.inner] + self.padding)
        return length + -length % ((_SWIZZLE_PERIOD if self.swizzle else 64) // self.element.size)

    def start(self, build: Builder, row: ir.Value, along: ir.Value) -> ir.Value:
        """Where an element would be with no exchange of pieces, which is how wgmma and TMA are given it."""
        index = build.apply("mul", row, self.pitch)
        if not self.swizzle:
            return build.apply("add", index, along)
        column = build.apply("mul", build.apply("div", along, self.pitch), self.rows * self.pitch)
        return build.apply("add", build.apply("add", index, column), build.apply("rem", along, self.pitch))

    def index(self, build: Builder, position: tuple[ir.Value, ir.Value]) -> ir.Value:
        row = position[1 - self.inner]
        index = self.start(build, row, position[self.inner])
        if not self.swizzle:
            return index
        turn = build.apply("rem", build.apply("div", row, 128 // self.swizzle), self.swizzle // PIECE_BYTES)
        return build.apply("xor", index, build.apply("mul", turn, PIECE_BYTES // self.element.size))


@dataclass
class Multiplication:
    engine: Engine
    element: types.Scalar
    # How much of k one instruction takes, and how much is in the tiles at a time.
    step: int
    chunk: int
    # The left one is None if it stays in registers.
    tiles: list[Tile | None]
    # The variable that the sums are made in.
    destination: ir.Variable | None = None
    # Whether it is still under way when the next round of its loop starts.
    overlaps: bool = False


def _source_name(value: ir.Value) -> str:
    if isinstance(value, blocks.Gather):
        return value.tensor.name if value.tensor else value.memory.name
    return "operand"
