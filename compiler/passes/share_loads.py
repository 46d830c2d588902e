"""Keeps what was loaded under a condition, and what was computed from it, for later code under the same condition.

The simplifying builder reuses a value only within the block that made it. Here values are numbered through branches and
variables too. A later one with an earlier one's number is that value, or reads it from a variable if a branch hides it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from cubec.compiler import ops
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.guard_loads import trust_guards
from cubec.compiler.passes.simplify import simplify

# What is better kept in a register than computed again.
COSTLY = {"div", *(name for name, row in ops.FUNCTIONS.items() if row.domain == "float")}
COSTLY -= {"fma", "floor", "ceil", "trunc", "round", "is_nan", "is_inf"}
# How many earlier values of one number are looked at, which bounds the time.
_MOST_TRIED = 4


def share_loads(body: ir.Block) -> ir.Block:
    numbering = _Numbering(body := trust_guards(body))
    return simplify(_Sharer(numbering).run(body)) if numbering.hidden else body


@dataclass(frozen=True)
class _Step:
    """Into a block of `owner`. For a branch, `test` has its condition's number and whether that holds."""

    owner: ir.Statement
    test: tuple[int, bool] | None


def _is_costly(value: ir.Value) -> bool:
    return isinstance(value, ir.Load) or (isinstance(value, ir.Operation) and value.operation in COSTLY)


class _Numbering:
    def __init__(self, body: ir.Block) -> None:
        self.recipes: dict[Hashable, int] = {}
        self.numbers: dict[ir.Value, int] = {}
        self.held: dict[ir.Variable, int] = {}
        # The numbers that depend on a buffer which the kernel does not write.
        self.loaded: set[int] = set()
        self.places: dict[int, list[tuple[ir.Value, tuple[_Step, ...]]]] = defaultdict(list)
        self.earlier: dict[ir.Value, ir.Value] = {}
        # For each value that is needed beyond its block, the outermost branch that it must get out of, by its depth.
        self.hidden: dict[ir.Value, tuple[int, ir.Statement]] = {}
        self.block(body, ())

    def number(self, recipe: Hashable, *operands: int) -> int:
        number = self.recipes.setdefault((recipe, operands), len(self.recipes))
        if not self.loaded.isdisjoint(operands):
            self.loaded.add(number)
        return number

    def of(self, value: ir.Value) -> int:
        return self.numbers[value] if value in self.numbers else self.number(value)

    def block(self, block: ir.Block, path: tuple[_Step, ...]) -> None:
        for statement in block:
            match statement:
                case ir.Operation(operation=name):
                    recipe = name, statement.type, statement.fast_math
                    self.define(statement, self.number(recipe, *map(self.of, statement.operands)), path)
                case ir.Load(memory=memory) if memory.space == "buffer" and not memory.writable:
                    self.loaded.add(number := self.number((memory, statement.type), *map(self.of, statement.inputs)))
                    self.define(statement, number, path)
                case ir.Read():
                    self.define(statement, self.held[statement.variable], path)
                case ir.Declare() | ir.Write():
                    self.held[statement.variable] = self.of(statement.value)
                case ir.If():
                    self.branch(statement, path)
                case ir.For() | ir.Loop() | ir.Scope():
                    self.forget(statement)
                    self.block(statement.body, (*path, _Step(statement, None)))
                    self.forget(statement)

    def written(self, statement: ir.Statement) -> set[ir.Variable]:
        return {each.variable for each in ir.walk([statement]) if isinstance(each, ir.Write)} & self.held.keys()

    def forget(self, statement: ir.Statement) -> None:
        self.held |= {variable: self.number(object()) for variable in self.written(statement)}

    def branch(self, branch: ir.If, path: tuple[_Step, ...]) -> None:
        condition, outcomes = self.of(branch.condition), []
        before = {variable: self.held[variable] for variable in self.written(branch)}
        for block, holds in (branch.then, True), (branch.otherwise, False):
            self.block(block, (*path, _Step(branch, (condition, holds))))
            outcomes.append([self.held[variable] for variable in before])
            self.held |= before
        for variable, *either in zip(before, *outcomes, strict=True):
            self.held[variable] = self.number("if", condition, *either)

    def define(self, value: ir.Value, number: int, path: tuple[_Step, ...]) -> None:
        self.numbers[value] = number
        if number not in self.loaded:
            return
        tests = {step.test for step in path if step.test}
        for other, place in self.places[number][-_MOST_TRIED:]:
            depth = next((at for at, step in enumerate(place) if path[at : at + 1] != (step,)), len(place))
            if apart := place[depth:]:
                if not (_is_costly(value) and all(step.test in tests for step in apart)):
                    continue
                if other not in self.hidden or depth < self.hidden[other][0]:
                    self.hidden[other] = depth, apart[0].owner
            self.earlier[value] = other
            return
        self.places[number].append((value, path))


class _Sharer(Rewriter):
    def __init__(self, numbering: _Numbering) -> None:
        super().__init__()
        self.earlier, self.numbers = numbering.earlier, numbering.numbers
        self.kept: dict[ir.Value, ir.Variable] = {}
        self.hidden_by: dict[ir.Statement, list[ir.Value]] = defaultdict(list)
        for value, (_, branch) in numbering.hidden.items():
            self.hidden_by[branch].append(value)

    def block(self, block: ir.Block) -> None:
        build = self.build
        for statement in block:
            if build.ended:
                return
            # Equal values in the arms of one branch take one register.
            variables: dict[int, ir.Variable] = {}
            for value in self.hidden_by.get(statement, ()):
                if (number := self.numbers[value]) not in variables:
                    variables[number] = build.declare(value.name, build.constant(value.type, 0))
                self.kept[value] = variables[number]
            if isinstance(statement, ir.Value) and (other := self.earlier.get(statement)):
                self.values[statement] = build.read(self.kept[other]) if other in self.kept else self.value(other)
                continue
            super().block([statement])
            if isinstance(statement, ir.Value) and statement in self.kept:
                build.write(self.kept[statement], self.value(statement))
