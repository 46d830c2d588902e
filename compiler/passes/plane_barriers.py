"""Turns each `sync_plane` into a `sync_cube`, since no barrier of WGSL orders memory for a plane alone.

Browsers have no subgroup barrier, and the one that wgpu adds orders neither shared memory nor buffers. Where only some
planes reach the barrier, control flow is predicated: the whole cube goes through each branch, and through each loop
until its last unit is done, and a unit that would not have taken that path has no effect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.barriers import has_divergent_barrier
from cubec.compiler.types import U32, UNIT, UNSIGNED, scalar_of


def widen_plane_barriers(body: ir.Block, units: int) -> ir.Block:
    if not any(isinstance(each, ir.Collective) and each.operation == "sync_plane" for each in ir.walk(body)):
        return body
    body = _Widener().run(body)
    return _Predicator(units).run(body) if has_divergent_barrier(body) else body


class _Widener(Rewriter):
    def collective(self, old: ir.Collective) -> ir.Value | None:
        return self.copy(old, operation="sync_cube" if old.operation == "sync_plane" else old.operation)


class _Plain(Rewriter):
    """Copies a statement without barriers into predicated code. To leave a predicated scope is to go to `end`."""

    def __init__(self, outer: _Predicator, end: ir.Label) -> None:
        self.build, self.values, self.variables = outer.build, outer.values, outer.variables
        self.memories, self.labels, self.is_inside, self.end = outer.memories, outer.labels, outer.is_inside, end

    def leave(self, old: ir.Leave) -> None:
        if old.label in self.is_inside:
            self.build.write(self.is_inside[old.label], ir.FALSE)
        self.build.leave(self.end if old.label in self.is_inside else self.labels[old.label])


class _Predicator(Rewriter):
    """Values are computed by all units, since no pure operation can fail."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units
        # A unit is active while all of these hold.
        self.conditions: list[ir.Value | ir.Variable] = []
        # For each predicated scope, whether the unit has not left it.
        self.is_inside: dict[ir.Label, ir.Variable] = {}
        # WGSL starts it at zero.
        self.votes = ir.Memory("votes", "shared", U32, 1, atomic=True)

    @contextmanager
    def under(self, condition: ir.Value | ir.Variable) -> Iterator[None]:
        self.conditions.append(condition)
        yield
        self.conditions.pop()

    def active(self, guard: ir.Value = ir.TRUE) -> ir.Value:
        for each in self.conditions:
            guard = self.build.apply("and", guard, self.build.read(each) if isinstance(each, ir.Variable) else each)
        return guard

    def block(self, block: ir.Block) -> None:
        for statement in block:
            if statement.blocks and not any(map(ir.is_barrier, ir.walk([statement]))):
                self.plain(statement)
            else:
                super().block([statement])

    def plain(self, statement: ir.Statement) -> None:
        """A branch, a loop or a scope with no barrier stays what it is, and only the active units enter it."""
        assert isinstance(statement, ir.If | ir.Loop | ir.For | ir.Scope)

        def fill(end: ir.Label) -> None:
            self.build.branch(self.active(), statement.span, lambda: _Plain(self, end).block([statement]))

        self.build.scope(statement.span, fill)

    def assign(self, variable: ir.Variable, value: ir.Value) -> None:
        if (active := self.active()) is not ir.TRUE:
            value = self.build.select(active, value, self.build.read(variable))
        self.build.write(variable, value)

    def write(self, old: ir.Write) -> None:
        self.assign(self.variables[old.variable], self.value(old.value))

    def guard(self, old: ir.Access) -> ir.Value:
        return self.active(self.value(old.guard))

    def branch(self, old: ir.If) -> None:
        condition = self.value(old.condition)
        for block, holds in (old.then, condition), (old.otherwise, self.build.apply("not", condition)):
            with self.under(holds):
                self.block(block)

    def scope(self, old: ir.Scope) -> None:
        self.is_inside[old.label] = self.build.declare("is_active", ir.TRUE)
        with self.under(self.is_inside[old.label]):
            self.block(old.body)

    def leave(self, old: ir.Leave) -> None:
        self.assign(self.is_inside[old.label], ir.FALSE)

    def loop(self, old: ir.Loop) -> None:
        self.while_any_is_active(old.span, lambda: self.block(old.body))

    def count(self, old: ir.For) -> None:
        build, (start, end, step) = self.build, self.all(old.inputs)
        counter = build.declare(old.counter.name, start)
        has_rounds = build.declare("has_rounds", build.apply("lt", start, end))
        unsigned = UNSIGNED[scalar_of(start.type).bits]

        def round_() -> None:
            self.values[old.counter] = now = build.read(counter)
            self.block(old.body)
            # Adding the step could wrap around.
            left = build.cast(build.apply("sub", end, now), unsigned)
            self.assign(has_rounds, build.apply("gt", left, build.cast(step, unsigned)))
            build.write(counter, build.apply("add", now, step))

        with self.under(has_rounds):
            self.while_any_is_active(old.span, round_)

    def while_any_is_active(self, span: Span, fill: Callable[[], None]) -> None:
        build, zero = self.build, self.build.constant(U32, 0)

        def round_(done: ir.Label) -> None:
            build.atomic("store", U32, self.votes, zero, self.active(), build.constant(U32, 1))
            build.emit(ir.Collective(UNIT, "sync_cube", (), span))
            is_first = build.apply("eq", build.position("unit", self.units - 1), 0)
            seen = build.atomic("swap", U32, self.votes, zero, is_first, zero)
            votes = build.emit(ir.Collective(U32, "cube_uniform", (seen,), span))
            build.branch(build.apply("eq", votes, 0), span, lambda: build.leave(done))
            fill()

        build.scope(span, lambda done: build.loop(span, lambda: round_(done)))
