"""Copies a block through the simplifying builder. A pass overrides the statements that it changes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Emitted
from cubec.compiler.ir.simplifying import SimplifyingBuilder

# The method for a statement is named after its class, unless Python reserves that name.
_RENAMED = {"if": "branch", "for": "count"}
# For each class of rewriter, the method for each class of statement that it has met.
_RULES: dict[type, dict[type, Any]] = defaultdict(dict)


class Rewriter:
    # Whether `Below` and `Coordinate` stay, for a later pass.
    keeps_hints = False

    def __init__(self) -> None:
        self.build = SimplifyingBuilder()
        self.values: dict[ir.Value, ir.Value] = {}
        self.variables: dict[ir.Variable, ir.Variable] = {}
        self.memories: dict[ir.Memory, ir.Memory] = {}
        self.labels: dict[ir.Label, ir.Label] = {}

    def run(self, block: ir.Block) -> ir.Block:
        self.block(block)
        return self.build.block

    def block(self, block: ir.Block) -> None:
        build, rules = self.build, _RULES[type(self)]
        for statement in block:
            if build.ended:
                return
            if (rule := rules.get(type(statement))) is None:
                name = _RENAMED.get(statement.snake_name, statement.snake_name)
                rule = rules[type(statement)] = getattr(type(self), name, type(self).copy)
            result = rule(self, statement)
            if result is not None and isinstance(statement, ir.Value):
                self.values[statement] = result
                if statement.name:
                    pass_name(statement, result)

    def value(self, old: ir.Value) -> ir.Value:
        new = self.values.get(old)
        if new is None:
            new = self.values[old] = self.leaf(old)
        return self.build.constant_if_known(new) if new in self.build.known else new

    def leaf(self, old: ir.Value) -> ir.Value:
        """A constant or an input, which no block holds."""
        if isinstance(old, ir.Constant):
            return self.build.constant(old.type, old.value)
        assert isinstance(old, ir.Input), old
        return old

    def all(self, olds: tuple[ir.Value, ...]) -> tuple[ir.Value, ...]:
        return tuple(map(self.value, olds))

    def memory(self, old: ir.Memory) -> ir.Memory:
        return self.memories.get(old, old)

    def copy(self, old: Emitted, **changes: object) -> Emitted:
        """What becomes of a statement that has no method, since the builder can make nothing simpler of it."""
        parts = {each.name: ir.changed(getattr(old, each.name), self.value) for each in fields(old)}
        return self.build.emit(type(old)(**parts | changes))

    def operation(self, old: ir.Operation) -> ir.Value | None:
        self.build.fast_math = old.fast_math
        return self.build.operation(old.operation, old.type, self.all(old.operands))

    def native(self, old: ir.Native) -> None:
        self.build.emit(ir.Native(old.language, old.pieces, tuple(map(self.all, old.groups))))

    def position(self, old: ir.Position) -> ir.Value | None:
        assert old.bounds
        return self.build.position(old.which, old.bounds[1], old.bounds[0])

    def declare(self, old: ir.Declare) -> None:
        self.variables[old.variable] = self.build.declare(old.variable.name, self.value(old.value))

    def read(self, old: ir.Read) -> ir.Value | None:
        return self.build.read(self.variables[old.variable])

    def write(self, old: ir.Write) -> None:
        self.build.write(self.variables[old.variable], self.value(old.value))

    def declare_array(self, old: ir.DeclareArray) -> None:
        # A copy, since an unrolled loop declares it many times.
        self.memories[old.memory] = self.build.emit(ir.DeclareArray(replace(self.memory(old.memory)))).memory

    def guard(self, old: ir.Access) -> ir.Value:
        return self.value(old.guard)

    def load(self, old: ir.Load) -> ir.Value | None:
        return self.build.load(old.type, self.memory(old.memory), self.value(old.index), self.guard(old))

    def store(self, old: ir.Store) -> None:
        self.build.store(self.memory(old.memory), self.value(old.index), self.guard(old), self.value(old.value))

    def atomic(self, old: ir.Atomic) -> ir.Value | None:
        memory, index, guard = self.memory(old.memory), self.value(old.index), self.guard(old)
        return self.build.atomic(old.operation, old.type, memory, index, guard, *self.all(old.operands))

    def address(self, old: ir.Address) -> ir.Value | None:
        memory, index = self.memory(old.memory), self.value(old.index)
        return self.build.emit(ir.Address(old.type, memory, index, old.element, old.count))

    def prefetch(self, old: ir.Prefetch) -> None:
        self.copy(old, memory=self.memory(old.memory))

    def branch(self, old: ir.If) -> None:
        condition = self.value(old.condition)
        self.build.branch(condition, old.span, lambda: self.block(old.then), lambda: self.block(old.otherwise))

    def loop(self, old: ir.Loop) -> None:
        self.build.loop(old.span, lambda: self.block(old.body))

    def count(self, old: ir.For) -> None:
        def fill(counter: ir.Counter) -> None:
            self.values[old.counter], counter.name = counter, old.counter.name
            self.block(old.body)

        start, end, step = self.all(old.inputs)
        if self.build.bounds(start)[0] < self.build.bounds(end)[1]:
            self.build.count(start, end, step, old.span, fill, old.stays_rolled)

    def each(self, old: blocks.Each) -> ir.Value | None:
        operands, body = self.all(old.operands), ir.Block()
        parameters = tuple([ir.Counter(each.type) for each in old.parameters])
        self.values.update(zip(old.parameters, parameters, strict=True))
        with self.build.inside(body):
            self.block(old.body)
            # A body that never ends has no result.
            zeros = (self.build.constant(each.type, 0) for each in old.results)
            results = tuple(zeros) if self.build.ended else self.all(old.results)
        return self.build.emit(blocks.Each(old.type, old.span, operands, parameters, body, results))

    def scope(self, old: ir.Scope) -> None:
        def fill(label: ir.Label) -> None:
            self.labels[old.label] = label
            self.block(old.body)

        self.build.scope(old.span, fill)

    def leave(self, old: ir.Leave) -> None:
        self.build.leave(self.labels[old.label])

    def below(self, old: ir.Below) -> None:
        value, limit = self.all(old.inputs)
        if self.keeps_hints:
            self.build.emit(ir.Below(value, limit))
        self.build.assume(self.build.apply("lt", value, limit), True)

    def coordinate(self, old: ir.Coordinate) -> ir.Value | None:
        position = self.value(old.position)
        if not self.keeps_hints:
            return position
        # It does not take the position's bounds, since `coarsen` moves it past them.
        return self.build.emit(ir.Coordinate(old.type, position, self.value(old.limit), old.axis))

    def source_line(self, old: ir.SourceLine) -> None:
        self.build.emit(old)


class Legaliser(Rewriter):
    """For a pass that changes few operations. It copies the others as they are, since later passes simplify them."""

    def operation(self, old: ir.Operation) -> ir.Value | None:
        operands = self.all(old.operands)
        self.build.fast_math = old.fast_math
        if [*map(type, operands)] != [*map(type, old.operands)]:
            return self.build.operation(old.operation, old.type, operands)
        new = ir.Operation(old.type, old.operation, operands, old.fast_math, old.exact)
        new.bounds = old.bounds
        return self.build.emit(new)


def pass_name(old: ir.Value, new: ir.Value, suffix: str = "") -> None:
    is_computed = not isinstance(new, (ir.Constant, ir.Input, ir.Counter))
    if old.name and is_computed and (not new.name or old.stated > new.stated):
        new.name, new.stated = old.name + suffix, old.stated
