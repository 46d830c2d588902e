"""Rewrites a block kernel's statements for the units that hold its blocks."""

from __future__ import annotations

from functools import cache

from cubec.compiler.blocks import division, exchange, frames, loose, masks, reductions
from cubec.compiler.blocks.drain import Drain
from cubec.compiler.blocks.facts import extents_of
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.multiplier import Multiplier
from cubec.compiler.blocks.streams import Ring
from cubec.compiler.blocks.tiles import Tile
from cubec.compiler.blocks.units import Storage
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of

# A product is not among them: it may fuse with an addition in one place and not in another, and give other bits.
_CHEAP_OPERATIONS = frozenset({"add", "sub", "neg", "abs", "cast", "select"})
_CHEAP_STEPS = 3
_MOST_REPEATS = 3


class Consumer(Multiplier):
    def __init__(self, library: Library, memories: dict[Tile, ir.Memory], rings: dict[Tile, Ring]) -> None:
        super().__init__(library, memories, rings)
        self.drain = Drain(self, library) if self.schedule.stores else None
        self.is_lazy, self.last_use = cache(self._is_lazy), cache(self._last_use)

    def _is_lazy(self, node: ir.Statement) -> bool:
        """Whether each of its elements is computed where a user needs it, and never kept."""
        if isinstance(node, blocks.Transpose):
            return True
        if not (isinstance(node, ir.Value) and is_block(node) and node in self.schedule.held) or node in self.tiles_of:
            return False
        is_load = isinstance(node, blocks.Gather) and self.schedule.is_rolled and self.facts.is_pure(node)
        users = self.facts.users[node]
        if not (is_load or isinstance(node, ir.Operation)) or not (len(users) == 1 or self._is_cheap(node)):
            return False
        if self._kept_side(node) or division.applies(self.units, node, self.frames[node]):
            return False
        return all(self._takes_lazily(user, node) for user in users)

    def _takes_lazily(self, user: ir.Statement, node: ir.Value) -> bool:
        if self.facts.home[user] is not self.facts.home[node] or isinstance(user, blocks.Transpose):
            return False
        if isinstance(user, blocks.Product):
            return node not in user.operands[:2] and node.type == user.type
        if isinstance(user, blocks.BlockAccess) and node in user.indices:
            return False
        return isinstance(user, blocks.Reduce) or not isinstance(user, ir.Value) or extents_of(user) == shape_of(node)

    def _is_cheap(self, node: ir.Value) -> bool:
        """Whether a CPU computes it again from one load sooner than keep it, which takes room in the cache."""
        if not self.units.target.is_cpu or len(set(self.facts.users[node])) > _MOST_REPEATS:
            return False
        operations, loads, waiting = 0, 0, [node]
        while waiting and operations <= _CHEAP_STEPS:
            each = waiting.pop()
            if not is_block(each) or self.facts.is_positional(each) or shape_of(each) != shape_of(node):
                continue
            if isinstance(each, ir.Operation) and each.operation in _CHEAP_OPERATIONS:
                operations, waiting = operations + 1, [*waiting, *dict.fromkeys(each.operands)]
            elif isinstance(each, blocks.Gather) and loose.suits(self.units, each, self.frames[node]):
                loads += 1
            else:
                return False
        return loads == 1 and operations <= _CHEAP_STEPS

    def _kept_side(self, node: ir.Value) -> int | None:
        return None if self.schedule.is_rolled else masks.kept_side(self.facts, node, self.frames[node])

    def _is_addend(self, node: ir.Value) -> bool:
        """Whether nothing reads its registers until a product starts from them."""
        users = self.facts.users[node]
        if len(users) != 1 or not isinstance(user := users[0], ir.Value):
            return False
        return (
            self._is_addend(user)
            if self.is_lazy(user)
            else isinstance(user, blocks.Product) and node not in user.operands[:2]
        )

    def _last_use(self, node: ir.Value) -> int:
        """The place in its block of the last statement that may read its registers."""
        facts, last = self.facts, self.facts.place[node]
        for user in facts.users[node]:
            is_beside = facts.home[user] is facts.home[node]
            last = max(
                last, self.last_use(user) if is_beside and self.is_lazy(user) else facts.place[facts.beside(user, node)]
            )
        return last

    def block(self, block: ir.Block) -> None:
        if self.is_in_region:
            return super().block(block)
        for statement in block:
            if self.build.ended:
                return
            self.units.span = getattr(statement, "span", self.units.span)
            if statement in self.schedule.held:
                self._compute(statement)
            elif not (isinstance(statement, ir.Value) and is_block(statement)):
                super().block([statement])
            self.after(statement)

    def _compute(self, node: ir.Statement) -> None:
        assert isinstance(node, ir.Value)
        if self.is_lazy(node):
            return
        units, frame = self.units, self.frames[node]
        inner = () if node in self.schedule.stores_by_tma else ir.walk([node])
        accesses = [each for each in inner if isinstance(each, ir.Access | blocks.BlockAccess)]
        for access in accesses:
            self._touch(access)
        match node:
            case blocks.Scatter():
                self._scatter(node, frame)
            case blocks.Each() if not node.results:
                elements = self.region(node, frame)
                units.each(frame, lambda i, j: elements(i, j, None))
            case blocks.Reduce():
                whole, axes = self.frames[node, "operand"], (0, 1) if node.axis is None else (node.axis,)
                result = reductions.reduce(
                    self.library, node.operation, self.elements(node.operand, whole), whole, axes, element_of(node)
                )
                if is_block(node):
                    self.stored[node] = result
                else:
                    self.values[node] = result.get(0, 0)
            case blocks.Scan():
                self.stored[node] = reductions.scan(
                    units, self.elements(node.operand, frame), frame, node.axis, element_of(node), node.name
                )
            case blocks.Product():
                self.stored[node] = self.multiplied(node)
            case ir.Read():
                if not self._is_addend(node):
                    self.settle(node.variable)
                self.stored[node] = self._read(node)
            case ir.Operation() if side := self._kept_side(node):
                self.stored[node] = self._masked(node, frame, side)
            case ir.Operation() if division.applies(units, node, frame):
                dividends, divisors = self.lines(node.operands[0], frame), self.elements(node.operands[1], frame)
                self.stored[node] = division.divide(units, dividends, divisors, frame, node.name)
            case _:
                elements = self.region(node, frame) if isinstance(node, blocks.Each) else self.computed(node, frame)
                self.stored[node] = units.kept(frame, element_of(node), elements, node.name)
        for access in accesses:
            self._touch(access, is_settled=True)

    def _touch(self, access: ir.Access | blocks.BlockAccess, is_settled: bool = False) -> None:
        if access.memory.space != "buffer" or access.memory not in self.facts.written:
            return
        if isinstance(access, ir.Load | blocks.Gather):
            return self.units.touch(access.memory, "read", is_settled)
        adds = isinstance(access, blocks.Scatter) and access.adds
        self.units.touch(access.memory, "add" if adds else "write", is_settled)

    def _scatter(self, node: blocks.Scatter, frame: Frame) -> None:
        if self.drain and node in self.schedule.stores:
            return self.drain.store(node, frame, self.lines(node.value, frame))
        run = self.facts.run_of(node)
        if node.memory.atomic and run and frame.lanes > 2 and not self.schedule.is_rolled:
            # An atomic moves one lane, so neighbouring units should have neighbouring elements.
            frame = frames.in_lines(extents_of(node), run[0], self.units.count, 1, self.schedule.plane)
        elements, accessor = self.lines(node.value, frame), self.accessor(node, frame)
        accessor.scatter(elements, node.adds)

    def _masked(self, node: ir.Operation, frame: Frame, side: int) -> Storage:
        operands = [self.lines(each, frame) for each in node.operands]
        result = self.units.kept(frame, element_of(node), operands[side], node.name, changes=True)
        operands[side] = result.get

        def select() -> None:
            result.fill(lambda i, j, _: self.build.apply("select", *(each(i, j, None) for each in operands)))

        is_skipped = self.units.for_all(masks.is_always(self, node.operands[0], frame, side == 1))
        self.units.when(self.build.apply("not", is_skipped), select)
        return result

    # Variables

    def declare(self, old: ir.Declare) -> None:
        if not is_block(old.value):
            return super().declare(old)
        variable, frame = old.variable, self.frames[old.variable]
        plans = (
            plan
            for plan in self.schedule.products.values()
            if plan.destination is variable and plan.engine != "registers"
        )
        self.homes[variable] = self.storage(frame, element_of(old.value), variable.name, next(plans, None))
        self.homes[variable].fill(self.elements(old.value, frame))

    def write(self, old: ir.Write) -> None:
        if not is_block(old.value):
            return super().write(old)
        self.assign(self.homes[old.variable], old.value)

    def _read(self, node: ir.Read) -> Storage:
        """The variable's own registers, unless they change while this value is still needed."""
        facts, home, last = self.facts, self.homes[node.variable], self.last_use(node)
        for writer in facts.writers[node.variable]:
            around = next(
                (each for each in (writer, *facts.ancestors(writer)) if facts.home[each] is facts.home[node]), None
            )
            if around and facts.place[node] < facts.place[around] <= last - (around is writer):
                return self.units.kept(home.frame, home.element, home.get, node.name)
        return home

    # Scalars in buffers: the first unit writes for all

    def load(self, old: ir.Load) -> ir.Value | None:
        if not self.is_in_region:
            self._touch(old)
        return super().load(old)

    def guard(self, old: ir.Access) -> ir.Value:
        if self.is_in_region or isinstance(old, ir.Load) or old.memory.space != "buffer":
            return super().guard(old)
        self._touch(old)
        return self.units.all_of(super().guard(old), self.units.is_first)

    def atomic(self, old: ir.Atomic) -> ir.Value | None:
        result = super().atomic(old)
        return (
            exchange.from_first(self.units, result)
            if result and self.facts.users[old] and not self.is_in_region
            else result
        )

    # Control flow

    def _agree_on(self, old: ir.If | ir.For) -> None:
        """A driver cannot tell that every unit got the same from a reduction, or from memory that changes."""
        if not self.units.target.checks_uniformity or self.is_in_region:
            return
        for value in old.inputs:
            if not all(map(self.facts.is_foreseeable, self.facts.slice([value]))):
                self.values[value] = self.build.emit(
                    ir.Collective(value.type, "cube_uniform", (self.value(value),), old.span)
                )

    def branch(self, old: ir.If) -> None:
        earlier = self.value(old.condition)
        self._agree_on(old)
        super().branch(old)
        self.values[old.condition] = earlier

    def count(self, old: ir.For) -> None:
        if self.is_in_region:
            return super().count(old)
        earlier = self.all(old.inputs)
        self._agree_on(old)
        bounds = self.all(old.inputs)
        self.values.update(zip(old.inputs, earlier, strict=True))
        self.rounds(old, *bounds)
