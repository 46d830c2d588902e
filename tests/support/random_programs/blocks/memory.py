"""The sizes of a kernel's blocks, its launch, the origins of its accesses, and the arrays that those reach."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from math import prod
from random import Random
from typing import NamedTuple

import numpy as np

from cubec.compiler import types
from cubec.compiler.types import Scalar

from ..context import Choices
from ..values import dtype_of
from .kernel import Laid

Shape = tuple[int, int]
# A `pipelined` kernel is aligned too, and most of it is a loop over products of plain loads.
# In a `chained` one each product feeds another.
STYLES = ("unaligned",) * 5 + ("aligned", "pipelined") * 2 + ("chained",)
MOST_VALUES = 131_072
_FRIENDLY = 16, 16, 32, 32, 64, 64, 64, 64, 128, 128, 192, 256, 48, 96, 8
_AWKWARD = 1, 2, 3, 4, 5, 7, 9, 12, 15, 17, 20, 24, 31, 33, 40, 63, 65, 72, 100, 129
_ROWS = 37, 255, 512, 1000, 1024, 1031, 2500, 4096
_LARGE = (1, MOST_VALUES), (1, 50_257), (3, 40_000), (512, 256), (362, 361), (2, 8192), (1, 5001), (8, 4096), (1024, 16)
_MOST_ELEMENTS = 1 << 19
# Of 16 bytes or more, in any type.
_GRAIN = 16


class Position(NamedTuple):
    """A `usize` or an `i32` that is the same across the cube."""

    text: str
    most: int
    # What it grows by, in elements. With 1 it counts blocks or rounds.
    step: int = 1


@dataclass(eq=False)
class Memory:
    name: str
    element: Scalar
    shape: list[int]
    # Of what it may hold.
    bound: int
    # Of the parameter.
    type: str
    # The coordinates that keep blocks apart, by axis. Along the last two, each comes with the extent of a block's part.
    owners: dict[int, tuple[Position, int]] = field(default_factory=dict)

    def takes(self, shape: Shape) -> bool:
        extents = dict(zip((-2, -1), shape, strict=True))
        fits = all(extents.get(axis, 0) <= extent for axis, (_, extent) in self.owners.items())
        return fits and (len(self.shape) > 1 or shape[0] == 1)


class Memories(Choices):
    def __init__(self, random: Random, style: str, is_heavy: bool) -> None:
        super().__init__(random)
        self.is_aligned, self.is_chained = style != "unaligned", style == "chained"
        self.is_pipelined = style in ("pipelined", "chained")
        self.is_large = is_heavy and not self.is_pipelined and self.one_in(2)
        menus = [_FRIENDLY] * 4 + [_FRIENDLY + _AWKWARD] if self.is_aligned else [_AWKWARD, _FRIENDLY + _AWKWARD]
        menu = _FRIENDLY[:-1] if self.is_chained else self.pick(menus)
        self.sizes = list(self.pick(_LARGE)) if self.is_large else [self.pick(menu) for _ in range(3)]
        if not (self.is_large or self.is_pipelined) and self.one_in(6):
            self.sizes[:2] = 1, self.pick(_ROWS)
        self.main_shape = self.sizes[0], self.sizes[1]
        if self.is_large and self.one_in(4):
            self.main_shape = self.sizes[1], self.sizes[0]
        self.memories: list[Memory] = []
        self.aliases: dict[str, Memory] = {}
        self.scalars: dict[str, int] = {}
        # The counters of the loops around, from the outermost.
        self.counters: list[Position] = []
        # Small numbers that earlier statements have found in blocks.
        self.found: list[Position] = []
        self._plan_launch()

    def _plan_launch(self) -> None:
        rank, block = self.pick([1, 1, 2, 2, 2, 3]), (1, *self.main_shape)
        counts = [self.pick([1, 1, 2, 2, 3]) for _ in range(rank)]
        while prod(counts) > (2 if self.is_large else 6):
            counts[self.below(rank)] = 1
        # More than a GPU has processors, or than a band of them has rows.
        if prod(self.main_shape) <= 4096 and self.one_in(30):
            counts[self.below(rank)] = self.pick([19, 19, 300 // prod(counts)])
        names, block = ("batch", "top", "left")[-rank:], block[-rank:]
        axes = list(zip(names, counts, block, strict=True))
        self.launch = [Position(name, (count - 1) * size, size) for name, count, size in axes]
        extents = [self.argument(count * size - self.below(size) * self.below(2)) for _, count, size in axes]
        number = " + ".join(f"{name} / {size} * {prod(counts[at + 1 :])}" for at, (name, _, size) in enumerate(axes))
        self.me = Position("me", prod(counts) - 1)
        self.geometry = f"over = {listed(extents)}, block = {listed(block)}"
        self.opening = f"let {listed(names)} = POS;\nlet me = {number};\n"
        self.memory("picks", types.I32, [8], 3, "&Array<i32>")

    def argument(self, value: int) -> str:
        self.scalars[name := self.fresh("n")] = value
        return name

    def size(self, *others: int) -> int:
        """One that makes a block with each of the others."""
        return self.pick([size for size in self.sizes if size * max(others, default=1) <= MOST_VALUES] or [1])

    def shape(self) -> Shape:
        if self.one_in(3):
            rows = self.size()
            return self.pick([(rows, self.size(rows))] * 3 + [(rows, 1), (1, rows)])
        return self.main_shape

    def picked(self) -> Position:
        """From a buffer."""
        return Position(f"picks[({self.pick([self.me, *self.counters]).text} + {self.below(8)}) % 8] as usize", 3)

    def small_position(self) -> Position:
        counters = [each for each in self.counters if each.step == 1]
        return self.pick([Position("0", 0), Position("1", 1), self.me, self.picked(), *counters * 2, *self.found * 4])

    def _start(self, extent: int, counter: Position | None) -> Position:
        along = [each for each in self.launch if each.step == extent]
        terms = [counter] if counter else self.pick([[], [], *([each] for each in along * 3 + self.launch[-1:])])
        if self.one_in(3 if self.found else 8):
            terms = [*terms, self.small_position()]
        scales = [extent if term.step == 1 else 1 for term in terms]
        texts = [term.text + f" * {scale}" * (scale > 1) for term, scale in zip(terms, scales, strict=True)]
        start = Position(" + ".join(texts), sum(term.most * scale for term, scale in zip(terms, scales, strict=True)))
        return self._shifted(start)

    def _shifted(self, start: Position) -> Position:
        if not self.one_in(20 if self.is_pipelined else 6 if self.is_aligned else 2):
            return start._replace(text=start.text or "0")
        shift = self.pick([16, -16, 32, 8, -8, 4, 1, -3] if self.is_aligned else [1, -1, 2, 3, -3, 5, -7, 4, 16])
        # Below zero, a `usize` wraps and an `i32` does not.
        text = f"({start.text}) as i32" if start.text and self.one_in(2) else start.text
        return Position(f"{text} {'+-'[shift < 0]} {abs(shift)}" if text else f"{shift}i32", start.most + shift)

    def origin(self, shape: Shape, rank: int, memory: Memory | None = None) -> list[Position]:
        moving = self.pick([0, 1, 0, 1, None]) if self.counters else None
        starts = [self._start(shape[axis], self.counters[-1] if axis == moving else None) for axis in (0, 1)]
        origin = ([self.small_position() for _ in range(rank - 2)] + starts)[-rank:]
        for axis, (owner, _) in memory.owners.items() if memory else ():
            origin[axis] = owner
        if memory and memory.shape:
            memory.shape = list(map(max, memory.shape, self.reach(origin, shape)))
        return origin

    def rank(self, shape: Shape) -> int:
        return self.pick([2, 2, 2, 2, 2, 3, 3, 4] + [1] * 3 * (shape[0] == 1))

    def reach(self, origin: Sequence[Position], shape: Shape) -> list[int]:
        """The shape of an array for this access, which often ends inside the block."""
        extents = []
        for start, size in zip(origin, (1, 1, *shape)[-len(origin) :], strict=True):
            change = self.pick([0, 0, 0, 1 + self.below(20) % size, -self.below(size), -self.below(min(size, 9))])
            extents.append(max(start.most + size + change, 1))
        if self.is_aligned and not self.one_in(3):
            extents[-1] += -extents[-1] % _GRAIN
        if self.one_in(100):
            extents[self.below(len(extents))] = 0
        return extents

    def input(self, element: Scalar, shape: list[int], bound: int = 3) -> Memory:
        """Only `load` reads it, which counts elements even among lines."""
        container = self._container(element, shape)
        if self.is_aligned and element is not types.BOOL and self.one_in(20):
            container = container.replace(f"<{element}", f"<Line<{element}, {self.pick([2, 4, 8])}>")
        return self.memory(self.fresh("x"), element, shape, bound, f"&{container}")

    def output(
        self, element: Scalar, shape: Shape, bound: int, is_atomic: bool = False
    ) -> tuple[Memory, list[Position]]:
        """With a part for each block, and the origin of a block in that part."""
        rank, owners = self.rank(shape), {}
        is_tiled = shape == self.main_shape and len(self.launch) > 1 and not self.one_in(3)
        if is_tiled:
            rank = max(rank, len(self.launch))
            owners = {axis: (self._shifted(self.launch[axis]), shape[axis]) for axis in (-2, -1)}
            owners |= {-3: (self.launch[0], 0)} if len(self.launch) == 3 else {}
        elif rank > 2 and self.me.most:
            owners = {-rank: (self.me, 0)}
        elif self.me.most:
            axis = -1 - self.below(rank)
            owners = {axis: (self._shifted(Position(f"me * {shape[axis]}", self.me.most * shape[axis])), shape[axis])}
        origin = self.origin(shape, rank, Memory("", element, [], bound, "", owners))
        extents = self.reach(origin, shape)
        container = f"Tensor<Atomic<{element}>>" if is_atomic else self._container(element, extents)
        memory = self.memory(self.fresh("y"), element, extents, bound, f"&mut {container}")
        memory.owners = owners
        return memory, origin

    def alias(self, memory: Memory) -> str:
        """Passes a buffer again, to be read under another name."""
        self.aliases[name := self.fresh("same")] = memory
        return name

    def _container(self, element: Scalar, shape: list[int]) -> str:
        if len(shape) == 1 and self.one_in(2):
            return f"Array<{element}>"
        if len(shape) == 2 and self.one_in(40 if self.is_pipelined else 12):
            return f"View<{element}, (usize, usize)>"
        return f"Tensor<{element}>"

    def memory(self, name: str, element: Scalar, shape: list[int], bound: int, type_: str) -> Memory:
        self.memories.append(Memory(name, element, shape, bound, type_))
        return self.memories[-1]

    def parameters(self) -> list[str]:
        buffers = [f"{each.name}: {each.type}" for each in self.memories]
        aliases = [f"{name}: {each.type.replace('&mut ', '&')}" for name, each in self.aliases.items()]
        return buffers + aliases + [f"{name}: usize" for name in self.scalars]

    def arrays(self) -> tuple[dict[str, np.ndarray], dict[str, Laid]]:
        """Made last, when every access has had its say in the shapes."""
        storages, arrays, data = {}, {}, np.random.default_rng(self.below(2**32))
        for memory in self.memories:
            name, shape, dtype, top = memory.name, memory.shape, dtype_of(memory.element), min(memory.bound, 2**62)
            while prod(shape) > _MOST_ELEMENTS:
                shape[shape.index(max(shape))] = max(shape) * 2 // 3
            shape[-1] += -shape[-1] % (8 if "Line" in memory.type else 1)
            strides, offset, length = self._layout(shape, memory.type)
            storages[name] = np.full(length, np.nan if memory.element.is_float else 99, "f4").astype(dtype)
            arrays[name] = Laid(name, tuple(shape), tuple(strides), offset)
            lowest = 0 if dtype.kind in "bu" or name == "picks" else -top
            arrays[name].of(storages[name])[...] = data.integers(lowest, top + 1, shape).astype(dtype)
            # Some devices bind the arguments of one allocation as one buffer.
            if (host := next(each for each in storages if storages[each].dtype == dtype)) != name and self.one_in(5):
                before = np.pad(storages[host], (0, -len(storages[host]) % (4 * _GRAIN)), "edge")
                storages[host] = np.concatenate([before, storages.pop(name)])
                arrays[name] = arrays[name]._replace(storage=host, offset=offset + len(before))
        return storages, arrays | {name: arrays[memory.name] for name, memory in self.aliases.items()}

    def _layout(self, shape: list[int], type_: str) -> tuple[list[int], int, int]:
        """The strides, the offset, and the length of the storage."""
        kinds = ["rows"] * 3 + ["columns"] if self.is_aligned else ["rows"] * 4 + ["columns", "spaced", "reversed"]
        kinds += ["broadcast"] * (not self.is_aligned and "mut" not in type_)
        kind = "rows" if "Array" in type_ or "Line" in type_ else self.pick(kinds)
        order = list(range(len(shape)))
        if kind == "columns":
            order[-2:] = order[:-3:-1]
        if len(shape) > 2 and "Line" not in type_ and self.one_in(5):
            order[:2] = order[1::-1]
        strides, length = [0] * len(shape), 2 if kind == "spaced" else 1
        for axis in reversed(order):
            strides[axis], length = length, length * max(shape[axis], 1)
            if length < 4 and prod(shape) > 4096:
                continue
            length += -length % _GRAIN + self.pick([0, 0, _GRAIN]) if self.is_aligned else self.pick([0, 0, 1, 3])
        offset = self.pick([0, 0, 4 * _GRAIN] if self.is_aligned else [0, 1, 2, 3, 4, 8])
        length, axis = length + offset + _GRAIN, self.below(len(shape))
        if kind == "reversed" and "Tensor" in type_:
            offset, strides[axis] = offset + strides[axis] * max(shape[axis] - 1, 0), -strides[axis]
        if kind == "broadcast":
            strides[axis] = 0
        return strides, offset, length


def listed(items: Sequence[object]) -> str:
    """One item, or a tuple."""
    texts = [each.text if isinstance(each, Position) else str(each) for each in items]
    return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"


def all_elements(wide: Set[str]) -> list[Scalar]:
    lacking = [types.I64, types.U64] * ("i64" not in wide) + [types.F64] * ("f64" not in wide)
    return [each for each in types.SCALARS.values() if each not in lacking]
