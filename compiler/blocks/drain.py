"""Stores sums through shared memory. As they lie in registers, one access would touch a few bytes of eight rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks import frames
from cubec.compiler.blocks.engines import TILE
from cubec.compiler.blocks.facts import extents_of
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.schedule import BOX_ROW_BYTES
from cubec.compiler.blocks.streams import Boxes
from cubec.compiler.blocks.tiles import PIECE_BYTES
from cubec.compiler.blocks.units import Elements, Index
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of
from cubec.compiler.passes.memory import vector
from cubec.compiler.types import U32, Scalar

_ROW_WORDS = BOX_ROW_BYTES // 4


class _Box(NamedTuple):
    """A plane's part of a block: where it starts in that, and its pairs of neighbours in the order of the sums."""

    row: ir.Value
    column: ir.Value
    pairs: list[ir.Value]


class Drain:
    """Each plane writes its rows of sums to its own boxes of shared memory in turn.

    From there TMA stores them, or else the plane does, along the rows.
    """

    def __init__(self, values: Evaluator, library: Library) -> None:
        self.values, self.library, self.units, self.build = values, library, values.units, values.build
        self.each, self.turn = values.schedule.boxes, self.build.declare("turn", self.units.number(0))
        # Words, so that stores of any type can share it.
        self.memory = ir.Memory("boxes", "shared", U32, self.units.count // 32 * self.each * TILE * _ROW_WORDS)

    @property
    def _lane(self) -> ir.Value:
        return self.build.apply("rem", self.units.unit, 32)

    @property
    def _plane(self) -> ir.Value:
        return self.build.apply("div", self.units.unit, 32)

    def _by_first_lane(self, action: Callable[[], object]) -> None:
        self.units.when(self.build.apply("eq", self._lane, 0), action)

    def _sync_plane(self) -> None:
        self.build.emit(ir.Collective(types.UNIT, "sync_plane", (), self.units.span))

    def flush(self) -> None:
        if self.values.schedule.stores_by_tma:
            self._by_first_lane(lambda: self.library.call("tma", "wait_for_tiles", 0))

    def store(self, scatter: blocks.Scatter, frame: Frame, elements: Elements) -> None:
        is_by_tma = scatter in self.values.schedule.stores_by_tma
        way = "by TMA" if is_by_tma else "along its rows"
        self.units.note_trip("a {} by {} block is stored {}".format(*extents_of(scatter), way))
        (self._by_tma if is_by_tma else self._by_planes)(scatter, frame, elements)

    def _boxes(self, frame: Frame, elements: Elements, columns: int) -> Iterator[_Box]:
        units, first = self.units, self.build.apply("mul", self._plane, 32)
        for i in range(0, frame.rows.registers, 2):
            for j in range(0, frame.columns.registers, columns // 8):
                pairs = [elements(i + at % 2, j + at // 2, None) for at in range(columns // 4)]
                row, column = (
                    units.add(units.base(spread, first), spread.offset(at))
                    for spread, at in zip(frame, (i, j), strict=True)
                )
                yield _Box(row, column, pairs)

    def _start(self, turn: Index) -> ir.Value:
        """The first word of one of this plane's boxes."""
        units = self.units
        return units.number(units.times(units.add(units.times(self._plane, self.each), turn), TILE * _ROW_WORDS))

    def _word(self, row: ir.Value, piece: ir.Value) -> ir.Value:
        """The swizzle exchanges the pieces of a row by the row's low three bits."""
        units, exchanged = self.units, self.build.apply("xor", piece, self.build.apply("rem", row, 8))
        return units.add(units.times(row, _ROW_WORDS), units.times(exchanged, PIECE_BYTES // 4))

    def _write(self, start: ir.Value, pairs: list[ir.Value]) -> None:
        units, build, library, lane = self.units, self.build, self.library, self._lane
        self._sync_plane()
        if types.size_of(pairs[0].type) == 4:
            for quad in range(len(pairs) // 4):
                words = library.listed("words", *(build.bitcast(pair, U32) for pair in pairs[4 * quad :][:4]))
                at = self._word(build.apply("rem", lane, 16), units.add(build.apply("div", lane, 16), 2 * quad))
                library.call("hopper", "store_matrices", library.slice(self.memory, U32, start, True), at, words, False)
            return
        half = build.apply("div", build.apply("rem", lane, 4), 2)
        for number, pair in enumerate(pairs):
            at = self._word(units.add(build.apply("div", lane, 4), number % 2 * 8), units.add(half, number // 2 * 2))
            index = units.add(build.apply("div", units.add(start, at), 2), build.apply("rem", lane, 2))
            build.store(self.memory, index, ir.TRUE, build.bitcast(pair, types.Line(U32, 2)))

    def _by_tma(self, scatter: blocks.Scatter, frame: Frame, elements: Elements) -> None:
        units, build, columns = self.units, self.build, BOX_ROW_BYTES // element_of(scatter.value).size
        directly = partial(self.values.accessor(scatter, frame).scatter, elements, False)
        boxes = Boxes(self.values, self.library, scatter, self.values.schedule.boxing_of(scatter))

        def by_boxes() -> None:
            for box in self._boxes(frame, elements, columns):
                self._send(boxes, frame, box)

        # TMA stores nothing at a negative coordinate.
        build.branch(units.all_of(*boxes.are_natural(boxes.origin)), units.span, by_boxes, directly)

    def _send(self, boxes: Boxes, frame: Frame, box: _Box) -> None:
        units, build, library, corner = self.units, self.build, self.library, (box.row, box.column)
        turn = build.read(self.turn)
        build.write(self.turn, build.apply("xor", turn, self.each - 1))
        start = self._start(turn)
        self._by_first_lane(lambda: library.call("tma", "wait_for_tiles", self.each - 1))
        self._write(start, box.pairs)
        library.call("tma", "fence_shared")
        self._sync_plane()
        inside = [build.apply("lt", at, spread.extent) for at, spread in zip(corner, frame, strict=True)]
        is_inside = units.all_of(*inside, *boxes.can_store(*corner))

        def send() -> None:
            tile = library.slice(self.memory, U32, start)
            units.when(
                is_inside,
                lambda: library.call(
                    "tma", "store_box", tile, boxes.tensor, boxes.shape, BOX_ROW_BYTES, boxes.corner(*corner)
                ),
            )
            library.call("tma", "commit_stores")

        self._by_first_lane(send)

    def _by_planes(self, scatter: blocks.Scatter, frame: Frame, elements: Elements) -> None:
        units, facts, element = self.units, self.values.facts, element_of(scatter.value)
        columns = BOX_ROW_BYTES // element.size
        lanes = facts.whole_lanes(scatter) if scatter.memory.aligned and not scatter.memory.atomic else 1
        lines, start = frames.in_lines((TILE, columns), 1, 32, lanes, 32), self._start(0)
        self.flush()
        for box in self._boxes(frame, elements, columns):
            self._write(start, box.pairs)
            self._sync_plane()
            rows = units.kept(lines, element, partial(self._read, start, lines, element))
            window = Frame(
                lines.rows.window(box.row, frame.rows.extent), lines.columns.window(box.column, frame.columns.extent)
            )
            self.values.accessor(scatter, window).scatter(rows.get, scatter.adds, units.owns(frame))

    def _read(self, start: ir.Value, lines: Frame, element: Scalar, i: Index, j: Index, _: int | None) -> ir.Value:
        units, build, type_ = self.units, self.build, vector(element, lines.lanes)
        (row, column), words = units.positions(lines, i, j), types.size_of(type_) // 4
        byte = build.apply("mul", column, element.size)
        within = build.apply("div", build.apply("rem", byte, PIECE_BYTES), 4)
        at = units.add(start, self._word(row, build.apply("div", byte, PIECE_BYTES)), within)
        if words:
            return build.bitcast(build.load(vector(U32, words), self.memory, build.apply("div", at, words)), type_)
        half = build.apply("shr", build.load(U32, self.memory, at), build.apply("mul", build.apply("rem", byte, 4), 8))
        return build.bitcast(build.cast(half, types.U16), type_)
