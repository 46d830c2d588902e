"""Tells at the start of a block how the rows that it moves are aligned, and which groups will store nothing."""

from __future__ import annotations

from cubec.compiler import types
from cubec.compiler.blocks.facts import Facts, followed_axis, sources_of
from cubec.compiler.blocks.multiplier import Multiplier
from cubec.compiler.blocks.schedule import Schedule
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block
from cubec.compiler.specialisation import NARROW_EXTENT


def _is_arithmetic(node: object) -> bool:
    if isinstance(node, ir.Operation):
        return node.operation != "splat" and all(types.lanes_of(each.type) == 1 for each in (node, *node.operands))
    return isinstance(node, ir.Constant | ir.Input | blocks.BlockNumber | blocks.Iota)


def _guess(values: Evaluator, value: ir.Value) -> ir.Value:
    """At the first position, in the first round of every loop. It is exact for arithmetic on `POS` and the inputs."""
    build, facts = values.build, values.facts
    match value:
        case ir.Constant() | ir.Input():
            return values.value(value)
        case blocks.BlockNumber():
            return values.numbers[value.axis]
        case ir.Counter() if value in facts.loop_of:
            return _guess(values, facts.loop_of[value].start)
        case ir.Read():
            return _guess(values, facts.writers[value.variable][0].inputs[0])
        case ir.Operation() if _is_arithmetic(value):
            return build.operation(
                value.operation, element_of(value), tuple([_guess(values, each) for each in value.operands])
            )
        # Only a load that the kernel is sure to make is safe to make early.
        case ir.Load() if value.memory.space == "buffer" and facts.is_foreseeable(value):
            if all(map(_is_arithmetic, facts.slice([value]) - {value})):
                return build.load(value.type, value.memory, _guess(values, value.index), _guess(values, value.guard))
    return build.constant(element_of(value), 0)


def shift_rows(values: Evaluator) -> None:
    """Finds how far each shifted row starts past a whole line. A guess will do, since every access tests itself."""
    build, units = values.build, values.units
    spreads = (spread for frame in values.schedule.frames.values() for spread in frame)
    for access, lanes in {spread.shift: spread.lanes for spread in spreads if spread.shift}.items():
        assert isinstance(access, blocks.BlockAccess)
        address = _guess(values, access.offset)
        for index, stride in zip(access.indices, access.strides, strict=True):
            step = build.apply("mul", build.cast(_guess(values, index), units.index_type), _guess(values, stride))
            address = build.apply("add", address, step)
        units.shifts[access] = build.apply("rem", build.cast(address, types.U32), lanes)


def _row_axis(facts: Facts, scatter: blocks.Scatter) -> int | None:
    """The buffer's axis that the block's rows follow, if its first index is known from the start."""
    axis = followed_axis([facts.slope(index, 0) for index in scatter.indices])
    if axis is None or facts.slope(scatter.indices[axis], 1) != 0 or element_of(scatter.indices[axis]).bits < 32:
        return None
    sources = sources_of([scatter.indices[axis], scatter.shape[axis]])
    return axis if all(map(_is_arithmetic, sources)) else None


def can_idle(schedule: Schedule) -> bool:
    """Whether each group works on its own run of rows from start to end, and so never waits for another."""
    facts, products = schedule.facts, schedule.products
    # Every unit helps to fill a tile that TMA does not.
    fillings = {tile.filling for plan in products.values() for tile in plan.tiles if tile}
    if schedule.groups < 2 or schedule.layouts.has_conversions or fillings != {"stream"}:
        return False
    rows = schedule.frames[next(iter(products))].rows
    if rows.registers > 2 or rows.padded < schedule.units // 2:
        return False

    def stays_in_its_rows(node: ir.Statement) -> bool:
        match node:
            case blocks.Scatter():
                is_alone = facts.is_only_use(node) and not node.memory.atomic
                return is_alone and schedule.frames[node].rows == rows and _row_axis(facts, node) is not None
            case blocks.Reduce():
                return node.axis == 1 and schedule.frames[node, "operand"].rows == rows
            case ir.Store() | ir.Atomic():
                return node.memory.space == "local"
        return not isinstance(node, blocks.Scan)

    control = facts.slice([loop for loop in schedule.chains if loop])
    return all(map(stays_in_its_rows, ir.walk(facts.body))) and all(map(facts.is_foreseeable, control))


def is_idle(values: Evaluator) -> ir.Value:
    """Whether all the rows of this group lie past the end of everything that the block stores."""
    build, units, tests = values.build, values.units, []
    for scatter in (each for each in values.facts.statements if isinstance(each, blocks.Scatter)):
        axis = _row_axis(values.facts, scatter) or 0
        first, limit = (build.cast(_guess(values, each[axis]), types.U64) for each in (scatter.indices, scatter.shape))
        own = build.cast(build.apply("mul", units.group, units.count // 2 // values.schedule.groups), types.U64)
        tests += [build.apply("le", first, NARROW_EXTENT), build.apply("ge", build.apply("add", first, own), limit)]
    return units.all_of(ir.TRUE, *tests)


class Idler(Evaluator):
    """A group with nothing to store only lets the others go on: it releases each stage, and passes each turn."""

    def __init__(self, consumer: Multiplier) -> None:
        super().__init__(consumer.units)
        self.consumer, self.numbers = consumer, consumer.numbers
        self.needed = self.facts.slice([*(tile.value for tile in consumer.rings), *filter(None, self.schedule.chains)])

    def _pass_turn(self) -> None:
        assert self.consumer.turns
        self.consumer.turns.take()
        self.consumer.turns.give()

    def block(self, block: ir.Block) -> None:
        for statement in (each for each in block if each in self.needed):
            if self.build.ended:
                return
            if (chain := self.schedule.chains.get(statement)) and not chain.is_rotated:
                self._pass_turn()
            if not (isinstance(statement, ir.Value) and is_block(statement)):
                super().block([statement])
            for tile in self.consumer.tiles_of.get(statement, ()):
                stage, cursor = self.consumer.cursors.next(tile)
                self.consumer.rings[tile].call("wait_until_full", cursor)
                self.consumer.rings[tile].call("release_by_plane", stage)
        if block and self.facts.parent[block[0]] in self.schedule.chains:
            self._pass_turn()
