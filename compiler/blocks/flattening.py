"""Runs the function of an `Each` on many elements at once. Operations are total, so it takes both sides of a branch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of
from cubec.compiler.ir.simplifying import SimplifyingBuilder

_FLAT = ir.Operation | ir.Declare | ir.Write | ir.Read | ir.If | ir.Scope | ir.Leave | ir.SourceLine
_WRAPPING = "splat", "line", "lane"
# The operations that compute nothing with the value that they give.
PASSING = "select", "cast", *_WRAPPING


def can_flatten(statement: ir.Statement) -> bool:
    return isinstance(statement, _FLAT) and is_on_scalars(statement)


def is_on_scalars(statement: ir.Statement) -> bool:
    """A line of one lane counts as one, if it is only passed on."""
    kinds = [each.type for each in (statement, *statement.inputs) if isinstance(each, ir.Value)]
    if isinstance(statement, ir.Operation) and statement.operation not in PASSING:
        return all(isinstance(each, types.Scalar) for each in kinds)
    return all(isinstance(each, types.Scalar | types.Line) and types.lanes_of(each) == 1 for each in kinds)


class Path(NamedTuple):
    """One way to a statement: the conditions that hold on it, and what the variables then hold."""

    taken: tuple[tuple[ir.Value, bool], ...]
    variables: dict[ir.Variable, ir.Value]


class Flattener(ABC):
    """`outer` gives the scalars that the function takes from around it."""

    def __init__(self, build: SimplifyingBuilder, outer: Callable[[ir.Value], ir.Value]) -> None:
        self.build, self.outer = build, outer
        self.values: dict[ir.Value, ir.Value] = {}
        self.exits: dict[ir.Label, list[Path]] = defaultdict(list)

    @abstractmethod
    def operation(self, name: str, element: types.Scalar, *operands: ir.Value) -> ir.Value: ...

    def access(self, old: ir.Load | ir.Store, path: Path) -> None:
        raise AssertionError("it cannot reach memory")

    def value(self, old: ir.Value) -> ir.Value:
        value = self.values.get(old) or self.outer(old)
        is_wrapped = isinstance(value.type, types.Line) and value.type.lanes == 1
        return self.build.lane(value, 0) if is_wrapped else value

    def run(self, node: blocks.Each, arguments: Sequence[ir.Value]) -> None:
        self.values.update(zip(node.parameters, arguments, strict=True))
        self._block(node.body, Path((), {}))

    def result(self, node: blocks.Each, arguments: Sequence[ir.Value]) -> ir.Value:
        self.run(node, arguments)
        return self.value(node.results[0])

    def _block(self, block: ir.Block, path: Path) -> Path | None:
        """None if every element has left it."""
        for statement in block:
            ends: list[Path | None] = [path]
            match statement:
                case ir.Operation(_, name, operands) if name in _WRAPPING:
                    self.values[statement] = self.value(operands[0])
                case ir.Operation(_, name, operands):
                    self.build.fast_math = statement.fast_math
                    self.values[statement] = self.operation(name, element_of(statement), *map(self.value, operands))
                case ir.Declare(variable, value) | ir.Write(variable, value):
                    path.variables[variable] = self.value(value)
                case ir.Read(_, variable):
                    self.values[statement] = path.variables.get(variable) or self.outer(statement)
                case ir.Load() | ir.Store():
                    self.access(statement, path)
                case ir.If(condition, then, otherwise):
                    ends = [
                        self._block(side, Path((*path.taken, (self.value(condition), holds)), dict(path.variables)))
                        for side, holds in ((then, True), (otherwise, False))
                    ]
                case ir.Scope(label, body):
                    ends = [self._block(body, path), *self.exits.pop(label, ())][::-1]
                case ir.Leave(label):
                    self.exits[label].append(path)
                    return None
            if not (left := [each for each in ends if each]):
                return None
            path = left.pop()
            while left:
                path = self._joined(left.pop(), path)
        return path

    def _joined(self, one: Path, other: Path) -> Path:
        """No element takes both."""
        common = tuple([each for each in one.taken if each in other.taken])
        own, others = ([each for each in path.taken if each not in common] for path in (one, other))
        is_one, variables = self.all_of(own), {}
        for variable, value in one.variables.items():
            if alternative := other.variables.get(variable):
                is_same = value is alternative
                variables[variable] = (
                    value if is_same else self.operation("select", element_of(value), is_one, value, alternative)
                )
        if len(own) == 1 and others == [(own[0][0], not own[0][1])]:
            return Path(common, variables)
        return Path((*common, (self.operation("or", types.BOOL, is_one, self.all_of(others)), True)), variables)

    def all_of(self, conditions: Sequence[tuple[ir.Value, bool]]) -> ir.Value:
        result = self.value(ir.TRUE)
        for at, (condition, holds) in enumerate(conditions):
            test = condition if holds else self.operation("not", types.BOOL, condition)
            result = self.operation("and", types.BOOL, result, test) if at else test
        return result
