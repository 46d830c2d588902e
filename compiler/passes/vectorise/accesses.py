"""Loads, stores and atomics for a vector of units: one element, a run of them, or a gather where they lie anyhow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.vectors import SpacedLoad, SpacedStore
from cubec.compiler.passes.vectorise.values import Lanes, Spread, Steps, Varying
from cubec.compiler.types import U32, Line, lanes_of, scalar_of


class Accesses:
    """A value is given as its *parts*: the lanes of a cell that is a line, or else just itself."""

    def __init__(self, lanes: Lanes, span: Span) -> None:
        self.lanes, self.build, self.span = lanes, lanes.build, span
        # For each access so far, the test of whether it is whole.
        self.tests: list[ir.Value] = []

    def local(self, array: ir.Memory) -> ir.Memory:
        """The units' arrays, interleaved."""
        length = array.length * lanes_of(array.element) * self.lanes.width
        return replace(array, element=scalar_of(array.element), length=length)

    def some(self, test: Spread) -> ir.Value:
        """Whether any lane is true."""
        build, lanes = self.build, self.lanes
        if not isinstance(test, Varying):
            return test
        if not test.agreement:
            return build.apply("line_any", lanes.line(test))
        result = build.declare(None, build.apply("and", test.agreement[1], build.apply("not", test.agreement[0])))
        is_mixed = build.apply("not", build.apply("or", *test.agreement))
        build.branch(is_mixed, self.span, lambda: build.write(result, build.apply("line_any", lanes.line(test))))
        return build.read(result)

    def _indices(self, memory: ir.Memory, index: Spread, count: int) -> list[Spread]:
        """Of each part, in scalars."""
        lanes, scalar = self.lanes, scalar_of(index.type)

        def number(value: int) -> ir.Value:
            return self.build.constant(scalar, value)

        width = lanes.width if memory.space == "local" else 1
        start = lanes.apply("mul", scalar, index, number(count * width)) if count * width > 1 else index
        if memory.space == "local":
            start = lanes.apply("add", scalar, start, lanes.stepping(number(0), number(1)))
        return [lanes.apply("add", scalar, start, number(at * width)) if at else start for at in range(count)]

    def _either(
        self, index: Spread, wanted: Spread, whole: Callable[[Steps], None], partly: Callable[[], None]
    ) -> None:
        if not (steps := self.lanes.steps(index)):
            return partly()
        is_whole = self.build.apply("and", steps.holds, self.lanes.surely_all(wanted))
        self.tests.append(is_whole)
        self.build.branch(is_whole, self.span, lambda: whole(steps), partly)

    def _run(self, index: Spread) -> Steps | None:
        steps = self.lanes.steps(index)
        return steps if steps and steps.holds is ir.TRUE and ir.is_constant(steps.step, 1) else None

    def load(self, old: ir.Load, memory: ir.Memory, index: Spread, guard: Spread, mask: Spread) -> list[Spread]:
        build, lanes, scalar = self.build, self.lanes, scalar_of(old.type)
        type_ = Line(scalar, lanes.width)
        if isinstance(index, ir.Value) and memory.space != "local":
            is_wanted = guard if isinstance(guard, ir.Value) else self.some(lanes.both(mask, guard))
            parts = build.lanes(build.load(old.type, memory, index, is_wanted))
            return [lanes.apply("select", scalar, guard, part, build.constant(scalar, 0)) for part in parts]
        # Where one unit has an element of its array, so have the others.
        is_safe = isinstance(index, ir.Value) and isinstance(guard, ir.Value)
        wanted, indices = (
            guard if is_safe else lanes.both(mask, guard),
            self._indices(memory, index, lanes_of(old.type)),
        )
        results = [build.declare(None, build.constant(type_, 0)) for _ in indices]

        def whole(_: Steps) -> None:
            for result, steps in zip(results, filter(None, map(lanes.steps, indices)), strict=True):
                build.write(result, build.emit(SpacedLoad(type_, memory, steps.first, ir.TRUE, steps.step)))

        def partly() -> None:
            for result, each in zip(results, indices, strict=True):
                if run := self._run(each):
                    load: ir.Load = SpacedLoad(type_, memory, run.first, lanes.line(wanted), run.step)
                else:
                    load = ir.Load(type_, memory, lanes.line(each), lanes.line(wanted))
                build.write(result, build.emit(load))

        self._either(indices[0], wanted, whole, (lambda: None) if is_safe else partly)
        return [lanes.of(build.read(result)) for result in results]

    def store(self, memory: ir.Memory, index: Spread, guard: Spread, mask: Spread, parts: Sequence[Spread]) -> None:
        build, lanes = self.build, self.lanes
        wanted, indices = lanes.both(mask, guard), self._indices(memory, index, len(parts))
        lines = list(map(lanes.line, parts))
        if memory.space == "local" and isinstance(index, ir.Value) and isinstance(guard, ir.Value):
            return build.branch(guard, self.span, lambda: self._blend(memory, indices, mask, lines))

        def whole(steps: Steps) -> None:
            if len(parts) > 1 and ir.is_constant(steps.step, len(parts)) and memory.space != "local":
                return self._interleave(memory, steps.first, lines)
            for line, each in zip(lines, filter(None, map(lanes.steps, indices)), strict=True):
                build.emit(SpacedStore(memory, each.first, ir.TRUE, line, each.step))

        def partly() -> None:
            for line, each in zip(lines, indices, strict=True):
                if run := self._run(each):
                    build.emit(SpacedStore(memory, run.first, lanes.line(wanted), line, run.step))
                else:
                    build.emit(ir.Store(memory, lanes.line(each), lanes.line(wanted), line))

        self._either(indices[0], wanted, whole, partly)

    def _blend(self, array: ir.Memory, indices: list[Spread], mask: Spread, lines: list[ir.Value]) -> None:
        build = self.build
        for line, run in zip(lines, filter(None, map(self._run, indices)), strict=True):
            if mask is not ir.TRUE:
                before = build.emit(SpacedLoad(line.type, array, run.first, ir.TRUE, run.step))
                line = build.apply("select", self.lanes.line(mask), line, before)
            build.emit(SpacedStore(array, run.first, ir.TRUE, line, run.step))

    def _interleave(self, memory: ir.Memory, first: ir.Value, lines: list[ir.Value]) -> None:
        build, width = self.build, self.lanes.width
        scalars = [lane for unit in zip(*map(build.lanes, lines), strict=True) for lane in unit]
        for at in range(0, len(scalars), width):
            line, one = build.line(scalars[at : at + width]), build.constant(first.type, 1)
            build.emit(SpacedStore(memory, build.apply("add", first, at), ir.TRUE, line, one))

    def atomic(self, old: ir.Atomic, index: Spread, wanted: Spread, operands: Sequence[Spread]) -> Spread:
        """One lane after another."""
        build, lanes, scalar = self.build, self.lanes, scalar_of(old.type)
        result = build.declare(None, build.constant(Line(scalar, lanes.width), 0))
        zero, one = build.constant(U32, 0), build.constant(U32, 1)
        inputs = [lanes.line(each) if isinstance(each, Varying) else each for each in (index, wanted, *operands)]

        def in_lane(at: ir.Counter) -> None:
            own = [build.lane(each, at) if isinstance(each.type, Line) else each for each in inputs]
            before = build.atomic(old.operation, scalar, old.memory, *own)
            if old.operation != "store":
                is_own = build.apply("eq", lanes.line(lanes.stepping(zero, one)), lanes.line(at))
                build.write(result, build.apply("select", is_own, lanes.line(before), build.read(result)))

        build.count(zero, build.constant(U32, lanes.width), one, self.span, in_lane, stays_rolled=True)
        return lanes.of(build.read(result))
