"""Computes a block's elements in any frame, as functions that write one register's code when they are called."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks import division, exchange, lifting, loose
from cubec.compiler.blocks.access import Accessor
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.units import Elements, Index, Storage, Units, Width
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.memory import vector


class Evaluator(Rewriter):
    """It copies scalars as they are, since every unit computes them."""

    def __init__(self, units: Units) -> None:
        super().__init__()
        self.build, self.units, self.schedule, self.facts = units.build, units, units.schedule, units.schedule.facts
        self.stored: dict[ir.Value, Storage] = {}
        self.numbers: list[ir.Value] = []
        self.is_in_region = self._reloads = False
        # While the elements of one block are being found: those of the index arithmetic under it.
        self._shared: dict[tuple[ir.Value, Frame], Elements] | None = None

    def block_number(self, old: blocks.BlockNumber) -> ir.Value:
        return self.numbers[old.axis]

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """Meanwhile what can come from memory does, even if it is in registers too."""
        outer, self._reloads = self._reloads, True
        yield
        self._reloads = outer

    def elements(self, node: ir.Value, frame: Frame) -> Elements:
        """Broadcast to the frame, but a scalar may stand for a line. What needs the whole cube is done in this call."""
        if not is_block(node):
            value = self.value(node)
            return lambda *_: value
        rows, columns = shape_of(node)
        own = self._without_padding(node, frame.of((rows, columns)))
        if frame == frame.of((rows, columns)):
            return own
        return lambda i, j, lane: own(i if rows > 1 else 0, j if columns > 1 else 0, lane)

    def _without_padding(self, node: ir.Value, frame: Frame) -> Elements:
        """Zeros for the registers that are padding in every unit, so that nothing computes them."""
        own, last = self._own(node, frame), [spread.registers - 1 for spread in frame]
        if not frame.is_padding(*last):
            return own

        def elements(i: Index, j: Index, lane: int | None) -> ir.Value:
            if frame.is_padding(i, j):
                return self.build.constant(vector(element_of(node), frame.lanes if lane is None else 1), 0)
            return own(i, j, lane)

        return elements

    def lines(self, node: ir.Value, frame: Frame) -> Elements:
        """The same, with every line whole."""
        elements = self.elements(node, frame)
        if is_block(node) and frame.of(shape_of(node)).lanes == frame.lanes:
            return elements
        return lambda i, j, lane: self.units.splat(elements(i, j, lane), frame.lanes if lane is None else 1)

    def first(self, node: ir.Value) -> ir.Value:
        """Of a block that follows from positions."""
        return self.elements(node, Frame())(0, 0, None)

    def _own(self, node: ir.Value, frame: Frame) -> Elements:
        if isinstance(node, blocks.Transpose):
            turned = self.elements(node.operand, frame.turned())
            return lambda i, j, lane: turned(j, i, lane)
        is_pure, stored = self.facts.is_pure(node), self.stored.get(node)
        if node not in self.schedule.held or (is_pure and self._reloads):
            return self._recomputed(node, frame)
        home = self.schedule.frames[node]
        if home != frame and is_pure and min(shape_of(node)) == 1:
            return self._recomputed(node, frame)
        elements = stored.get if stored else self.computed(node, home)
        return elements if home == frame else exchange.convert(self.units, elements, home, frame, element_of(node)).get

    def _recomputed(self, node: ir.Value, frame: Frame) -> Elements:
        """Index arithmetic is done once for all the ways that lead to it, whose count may double at each operation."""
        if not isinstance(node, ir.Operation) or element_of(node).is_float:
            return self.computed(node, frame)
        outer = self._shared
        shared = self._shared = {} if outer is None else outer
        if (node, frame) not in shared:
            own = self.computed(node, frame)
            shared[node, frame] = lambda *at: self.build.once((own, *at), partial(own, *at))
        self._shared = outer
        return shared[node, frame]

    def computed(self, node: ir.Value, frame: Frame) -> Elements:
        units, build, element = self.units, self.build, element_of(node)
        if isinstance(node, blocks.Gather):
            return self.accessor(node, frame).gather(self.value(node.fill))
        if isinstance(node, blocks.Each):
            return units.kept(frame, element, self.region(node, frame)).get
        if isinstance(node, blocks.Iota):

            def number(i: Index, j: Index, lane: int) -> ir.Value:
                row, column = units.positions(frame, i, j, lane)
                return build.cast(units.add(units.times(row, shape_of(node)[1]), column), element)

            def numbers(i: Index, j: Index, lane: int | None) -> ir.Value:
                if lane is not None or frame.lanes == 1 or not units.target.is_cpu:
                    return units.line(frame.lanes, lane, lambda at: number(i, j, at))
                step = self.facts.slope(node, frame.line_axis) or 0
                steps = build.line([build.constant(element, at * step) for at in range(frame.lanes)])
                return build.apply("add", units.splat(number(i, j, 0), frame.lanes), steps)

            return numbers
        assert isinstance(node, ir.Operation)
        operands = {each: self.elements(each, frame) for each in dict.fromkeys(node.operands)}
        name = "mul" if node.fast_math and division.shares_divisor(node, frame) else node.operation
        rise = self._rise(node, frame)

        def ends(i: Index, j: Index) -> tuple[ir.Value, ir.Value]:
            first, limit = (operands[each](i, j, 0) for each in node.operands[::rise])
            return first, limit

        def apply(i: Index, j: Index, lane: int | None) -> ir.Value:
            if rise and lane is None and units.leads(frame, i, j, ends):
                return units.splat(
                    build.constant(types.BOOL, (node.operation in ("lt", "le")) == (rise > 0)), frame.lanes
                )
            found = {each: elements(i, j, lane) for each, elements in operands.items()}
            values = [found[each] for each in node.operands]
            lanes, build.fast_math = max(types.lanes_of(each.type) for each in values), node.fast_math
            if name != node.operation:
                values[1] = build.apply("div", 1, values[1])
            if name != "splat":
                spread = tuple([units.splat(each, lanes) for each in values])
                values = [build.operation(name, vector(element, lanes), spread)]
            return units.splat(values[0], frame.lanes if lane is None else 1)

        return apply

    def _rise(self, node: ir.Operation, frame: Frame) -> int:
        """Of an ordering of positions: 1 if its left side counts up along a line, -1 if its right does, or else 0."""
        if node.operation not in ("lt", "le", "gt", "ge") or frame.lanes == 1 or not self.facts.is_positional(node):
            return 0
        slopes = [self.facts.slope(each, frame.line_axis) for each in node.operands]
        return 1 if slopes == [1, 0] else -1 if slopes == [0, 1] else 0

    def accessor(self, access: blocks.BlockAccess, frame: Frame) -> Accessor:
        scalars = self.all((access.offset, access.end, *access.shape, *access.strides))
        kind = loose.LooseAccessor if loose.suits(self.units, access, frame) else Accessor
        made = kind(self.units, access, frame, scalars, [self.elements(each, frame) for each in access.indices])
        self.units.widths.append(Width(access, frame, made.width, made.is_whole))
        return made

    def _counted(self, node: ir.Value, elements: Elements, frame: Frame) -> Elements:
        """Consecutive integers as their line's first plus a constant, which shows the builder what lanes can share."""
        axis, build = frame.line_axis, self.build
        if frame.lanes == 1 or frame[axis].shift or self.facts.slope(node, axis) != 1:
            return elements
        multiple = min(self.facts.multiple(node, axis), frame.lanes)

        def counted(i: Index, j: Index, lane: int | None) -> ir.Value:
            base = first = elements(i, j, 0)
            match first:
                case ir.Operation(operation="add", operands=(inner, ir.Constant(value=added))) if added % multiple == 0:
                    base = inner
            base.multiple = max(base.multiple, multiple)
            return build.apply("add", first, lane or 0)

        return counted

    def region(self, node: blocks.Each, frame: Frame) -> Elements:
        """Padding must not loop or reach memory, and only one copy may write."""
        units, build, operands = self.units, self.build, [self.elements(each, frame) for each in node.operands]
        is_plain = not any(isinstance(each, ir.Access | ir.Loop | ir.For) for each in ir.walk(node.body))

        # Neighbouring lanes may share the work that follows from a position.
        is_counted = any(self.facts.slope(each, frame.line_axis) == 1 for each in node.operands)
        if units.target.is_cpu and frame.lanes > 1 and not is_counted and lifting.can_lift(node):
            return lambda i, j, lane: units.lane(
                lifting.Lifter(units, frame.lanes, self.value).result(node, [each(i, j, None) for each in operands]),
                lane,
            )
        operands = [self._counted(*pair, frame) for pair in zip(node.operands, operands, strict=True)]

        def one(i: Index, j: Index, lane: int) -> ir.Value:
            self.values.update(zip(node.parameters, [each(i, j, lane) for each in operands], strict=True))
            runs = ir.TRUE if is_plain else units.holds(frame, i, j, lane)
            runs = runs if node.results else units.all_of(runs, units.owns(frame))
            result = build.declare(None, build.constant(element_of(node) if node.results else types.BOOL, 0))

            def body() -> None:
                self.block(node.body)
                if node.results and not build.ended:
                    build.write(result, self.value(node.results[0]))

            outer, self.is_in_region = self.is_in_region, True
            units.when(runs, body)
            self.is_in_region, build.ended = outer, False
            return build.read(result)

        return lambda i, j, lane: units.line(frame.lanes, lane, lambda at: one(i, j, at))
