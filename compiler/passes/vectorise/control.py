"""Rewrites a unit's statements for a vector of units.

The *mask* has the lanes that are running. Code runs only while one is, so whatever is the same in all lanes stays the
scalar code that it was, and relies on the same checks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import pass_name
from cubec.compiler.passes.vectorise.accesses import Accesses
from cubec.compiler.passes.vectorise.cube import Cube, UnitLoop, is_unit
from cubec.compiler.passes.vectorise.divergence import Divergence
from cubec.compiler.passes.vectorise.values import Lanes, Spread, Varying
from cubec.compiler.types import BOOL, UNSIGNED, Line, scalar_of


class Vectoriser(UnitLoop):
    def __init__(self, body: ir.Block, cube: Cube, width: int) -> None:
        super().__init__(cube, width)
        self.found, self.span = Divergence(body, cube), cube.span
        self.lanes = Lanes(self.build, width)
        self.accesses = Accesses(self.lanes, self.span)
        # Of each value that may vary: its parts, as `Accesses` has them.
        self.parts: dict[ir.Value, list[Spread]] = {}
        self.mask: Spread = ir.TRUE
        # Where to go when no lane is left running.
        self.resume = ir.Label()
        # For each divergent scope, the lanes that have not left it.
        self.staying: dict[ir.Label, ir.Variable] = {}

    def units(self, body: ir.Block) -> None:
        self.region(ir.TRUE, lambda: self.block(body))

    def consecutive(self, first: ir.Value) -> Spread:
        return self.lanes.stepping(first, self.build.constant(first.type, 1))

    def parts_of(self, old: ir.Value) -> list[Spread]:
        return self.parts.get(old) or [*self.build.lanes(self.value(old))]

    def spread(self, old: ir.Value) -> Spread:
        return self.parts_of(old)[0]

    def keep(self, old: ir.Value, *parts: Spread) -> ir.Value | None:
        """Gives no one value to stand for the old."""
        self.parts[old] = list(parts)
        if isinstance(first := parts[0], Varying) and len(parts) == 1 and not (first.steps or first.agreement):
            pass_name(old, self.lanes.line(first))
        return None

    def position(self, old: ir.Position) -> ir.Value | None:
        return self.keep(old, self.consecutive(self.first_unit())) if is_unit(old) else super().position(old)

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if old not in self.found.varying:
            return super().operation(old)
        name, lanes, scalar = old.operation, self.lanes, scalar_of(old.type)
        if name == "lane":
            assert isinstance(old.operands[1], ir.Constant)
            return self.keep(old, self.parts_of(old.operands[0])[old.operands[1].value])
        operands = list(map(self.spread, old.operands))
        if isinstance(old.type, Line):
            return self.keep(old, *operands * (old.type.lanes if name == "splat" else 1))
        self.build.fast_math = old.fast_math
        if self.cube.splits_unit(old, "rem"):
            return self.keep(old, self.consecutive(self.build.cast(self.column, scalar)))
        if name in ("div", "rem") and scalar.is_integer and _may_trap(operands[1]):
            operands[1] = lanes.apply("select", scalar, self.mask, operands[1], self.build.constant(scalar, 1))
        return self.keep(old, lanes.apply(name, scalar, *operands))

    def declare(self, old: ir.Declare) -> None:
        if old.variable not in self.found.varying:
            return super().declare(old)
        self.variables[old.variable] = self.build.declare(old.variable.name, self.lanes.line(self.spread(old.value)))

    def read(self, old: ir.Read) -> ir.Value | None:
        value = self.build.read(self.variables[old.variable])
        return self.keep(old, self.lanes.of(value)) if old in self.found.varying else value

    def write(self, old: ir.Write) -> None:
        if old.variable not in self.found.varying:
            return super().write(old)
        build, variable, line = self.build, self.variables[old.variable], self.lanes.line(self.spread(old.value))
        if old in self.found.partial and self.mask is not ir.TRUE:
            line = build.apply("select", self.lanes.line(self.mask), line, build.read(variable))
        build.write(variable, line)

    def declare_array(self, old: ir.DeclareArray) -> None:
        self.memories[old.memory] = self.build.emit(ir.DeclareArray(self.accesses.local(old.memory))).memory

    def load(self, old: ir.Load) -> ir.Value | None:
        if old not in self.found.varying:
            return super().load(old)
        index, guard = self.spread(old.index), self.spread(old.guard)
        return self.keep(old, *self.accesses.load(old, self.memory(old.memory), index, guard, self.mask))

    def store(self, old: ir.Store) -> None:
        if self.found.varying.isdisjoint(old.inputs) and old.memory.space != "local":
            return super().store(old)
        index, guard = self.spread(old.index), self.spread(old.guard)
        self.accesses.store(self.memory(old.memory), index, guard, self.mask, self.parts_of(old.value))

    def atomic(self, old: ir.Atomic) -> ir.Value | None:
        guard, index, *operands = map(self.spread, old.inputs)
        return self.keep(old, self.accesses.atomic(old, index, self.lanes.both(self.mask, guard), operands))

    def block(self, block: ir.Block) -> None:
        """What holds a block sees to the lanes that its last statement loses."""
        entering = self.mask
        for statement in block:
            if self.build.ended:
                break
            if statement in self.found.divergent and (exit_ := _plain_exit(statement)):
                self.exit_if(*exit_)
            else:
                super().block([statement])
                self.drop_leavers(statement)
            if statement in self.found.exits and statement is not block[-1]:
                self.require_some(self.resume)
        self.mask = entering

    def drop_leavers(self, statement: ir.Statement) -> None:
        for label in () if self.build.ended else self.found.exits.get(statement, ()):
            self.mask = self.lanes.both(self.mask, self.lanes.of(self.build.read(self.staying[label])))

    def require_some(self, otherwise: ir.Label) -> None:
        if not (build := self.build).ended:
            build.branch(build.apply("not", self.accesses.some(self.mask)), self.span, lambda: build.leave(otherwise))

    def region(self, mask: Spread, fill: Callable[[], Any]) -> None:
        """Code after which other lanes may be waiting."""
        outer = self.mask, self.resume

        def inside(label: ir.Label) -> None:
            self.mask, self.resume = mask, label
            fill()

        self.build.scope(self.span, inside)
        self.mask, self.resume = outer

    def note_leavers(self, label: ir.Label, leaving: Spread) -> None:
        build, staying = self.build, self.staying[label]
        build.write(staying, build.apply("and", build.read(staying), self.lanes.line(self.lanes.negated(leaving))))

    def exit_if(self, condition: ir.Value, holds: bool, label: ir.Label) -> None:
        """In this form, what is known of the condition is known of the mask."""
        lanes, test = self.lanes, self.spread(condition)
        leaves, stays = (test, lanes.negated(test))[:: 1 if holds else -1]
        self.note_leavers(label, lanes.both(self.mask, leaves))
        self.mask = lanes.both(self.mask, stays)

    def leave(self, old: ir.Leave) -> None:
        if old not in self.found.divergent:
            return super().leave(old)
        self.note_leavers(old.label, self.mask)
        self.build.leave(self.resume)

    def scope(self, old: ir.Scope) -> None:
        if old not in self.found.divergent:
            return super().scope(old)
        self.staying[old.label] = self.build.declare("staying", self.lanes.line(ir.TRUE))

        def fill() -> None:
            self.labels[old.label] = self.resume
            self.block(old.body)

        self.region(self.mask, fill)

    def branch(self, old: ir.If) -> None:
        if old not in self.found.divergent:
            return super().branch(old)
        test, tests = self.spread(old.condition), self.accesses.tests
        start = len(tests)
        self.arm(old.then, test)
        middle = len(tests)
        self.arm(old.otherwise, self.lanes.negated(test))
        # No vector is whole in both arms. The one with fewer accesses is most likely for an edge.
        tests[start:] = tests[start:middle] if middle - start >= len(tests) - middle else tests[middle:]

    def arm(self, block: ir.Block, test: Spread) -> None:
        if block and not self.build.ended:
            mask = self.lanes.both(self.mask, test)
            self.build.branch(self.accesses.some(mask), self.span, lambda: self.region(mask, lambda: self.block(block)))

    def round(self, loop: ir.Loop | ir.For) -> None:
        entering = self.mask
        if loop in self.found.exits:
            self.drop_leavers(loop)
            self.require_some(self.resume)
        self.block(loop.body)
        self.mask = entering

    def loop(self, old: ir.Loop) -> None:
        self.build.loop(old.span, lambda: self.round(old))

    def count(self, old: ir.For) -> None:
        if old in self.found.divergent:
            return self.region(self.mask, lambda: self.count_apart(old))

        def fill(counter: ir.Counter) -> None:
            self.values[old.counter], counter.name = counter, old.counter.name
            self.round(old)

        start, end, step = self.all(old.inputs)
        if self.build.bounds(start)[0] < self.build.bounds(end)[1]:
            self.build.count(start, end, step, old.span, fill, old.stays_rolled)

    def count_apart(self, old: ir.For) -> None:
        """A loop in which each lane has its own number of rounds."""
        build, lanes, scalar = self.build, self.lanes, scalar_of(old.counter.type)
        start, end, step = map(self.spread, old.inputs)
        zero, is_even = build.constant(scalar, 0), isinstance(step, ir.Value)
        running = build.declare("running", lanes.line(self.mask))
        travelled = build.declare(None, zero if is_even else lanes.line(zero))

        def fill() -> None:
            distance = build.read(travelled)
            counter = lanes.apply("add", scalar, start, distance if is_even else lanes.of(distance))
            if old.counter in self.found.varying:
                self.keep(old.counter, counter)
            else:
                assert isinstance(counter, ir.Value)
                self.values[old.counter] = counter
            self.mask = going_on = lanes.both(lanes.of(build.read(running)), lanes.apply("lt", BOOL, counter, end))
            self.drop_leavers(old)
            self.require_some(self.resume)
            if not (old.exact or ir.is_constant(old.step, 1)):
                wide = UNSIGNED[scalar.bits]
                room, stride = (
                    lanes.apply("cast", wide, it) for it in (lanes.apply("sub", scalar, end, counter), step)
                )
                going_on = lanes.both(going_on, lanes.apply("gt", BOOL, room, stride))
            build.write(running, lanes.line(going_on))
            build.write(
                travelled, build.apply("add", distance, step if isinstance(step, ir.Value) else lanes.line(step))
            )
            self.region(self.mask, lambda: self.block(old.body))

        build.loop(old.span, fill)


def _may_trap(divisor: Spread) -> bool:
    """In a lane that is not running, where the checks that led here need not hold."""
    if isinstance(divisor, ir.Constant):
        return bool(divisor.value <= 0)
    return isinstance(divisor, Varying) or scalar_of(divisor.type).is_signed


def _plain_exit(statement: ir.Statement) -> tuple[ir.Value, bool, ir.Label] | None:
    """Of `if c { leave }`: the condition, the value with which it leaves, and what it leaves."""
    match statement:
        case ir.If(then=[ir.Leave(label)], otherwise=[]):
            return statement.condition, True, label
        case ir.If(then=[], otherwise=[ir.Leave(label)]):
            return statement.condition, False, label
    return None
