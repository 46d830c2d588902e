"""Stores sums through shared memory. As they lie in registers, one access would touch a few bytes of eight rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks import frames
from cubec.compiler.blocks.engines import TILE
from cubec.compiler.blocks.facts import extents_of
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.library import Held, Library
from cubec.compiler.blocks.schedule import BOX_BYTES, BOX_ROW_BYTES
from cubec.compiler.blocks.streams import Boxes
from cubec.compiler.blocks.units import Elements, Index
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of
from cubec.compiler.passes.memory import vector
from cubec.compiler.types import U32, Scalar, Type


class _Box(NamedTuple):
    """A plane's part of a block: where it starts in that, and its pairs of neighbours in the order of the sums."""

    row: ir.Value
    column: ir.Value
    pair: Type
    pairs: Held


class Drain:
    """Each plane writes its rows of sums to its own boxes of shared memory in turn.

    From there TMA stores them, or else the plane does, along the rows.
    """

    def __init__(self, values: Evaluator, library: Library) -> None:
        self.values, self.library, self.units, self.build = values, library, values.units, values.build
        self.each, self.turn = values.schedule.boxes, self.build.declare("turn", self.units.number(0))
        # Words, so that stores of any type can share it.
        self.memory = ir.Memory("boxes", "shared", U32, self.units.count // 32 * self.each * BOX_BYTES // 4)

    @property
    def _plane(self) -> ir.Value:
        return self.build.apply("div", self.units.unit, 32)

    def flush(self) -> None:
        if self.values.schedule.stores_by_tma:
            self.library.call("drain", "wait_for_boxes", 0)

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
                bits = vector(U32, types.size_of(pairs[0].type) // 4)
                listed = self.library.listed("pairs", *(self.build.bitcast(pair, bits) for pair in pairs))
                row, column = (
                    units.add(units.base(spread, first), spread.offset(at))
                    for spread, at in zip(frame, (i, j), strict=True)
                )
                yield _Box(row, column, bits, listed.borrowed(False))

    def _own(self, turn: Index, pair: Type) -> Held:
        """One of this plane's boxes."""
        units = self.units
        start = units.times(units.add(units.times(self._plane, self.each), turn), BOX_BYTES // types.size_of(pair))
        return self.library.slice(self.memory, pair, units.number(start), True)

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
        own = self._own(turn, box.pair)
        library.call("drain", "fill_for_tma", own, box.pairs, self.each)
        inside = [build.apply("lt", at, spread.extent) for at, spread in zip(corner, frame, strict=True)]
        is_inside = units.all_of(*inside, *boxes.can_store(*corner))
        library.call("drain", "send", own, boxes.tensor, boxes.shape, boxes.corner(*corner), is_inside)

    def _by_planes(self, scatter: blocks.Scatter, frame: Frame, elements: Elements) -> None:
        units, facts, element = self.units, self.values.facts, element_of(scatter.value)
        columns = BOX_ROW_BYTES // element.size
        lanes = facts.whole_lanes(scatter) if scatter.memory.aligned and not scatter.memory.atomic else 1
        lines = frames.in_lines((TILE, columns), 1, 32, lanes, 32)
        self.flush()
        for box in self._boxes(frame, elements, columns):
            own = self._own(0, box.pair)
            self.library.call("drain", "fill_for_plane", own, box.pairs)
            rows = units.kept(lines, element, partial(self._read, own, lines, element))
            window = Frame(
                lines.rows.window(box.row, frame.rows.extent), lines.columns.window(box.column, frame.columns.extent)
            )
            self.values.accessor(scatter, window).scatter(rows.get, scatter.adds, units.owns(frame))

    def _read(self, box: Held, lines: Frame, element: Scalar, i: Index, j: Index, _: int | None) -> ir.Value:
        build, type_ = self.build, types.Line(element, lines.lanes)
        model = Held(type_, build.constant(type_, 0))
        line = self.library.call("drain", "read", box, *self.units.positions(lines, i, j), model)
        assert isinstance(line, ir.Value)
        return build.from_lanes(vector(element, lines.lanes), build.lanes(line))
