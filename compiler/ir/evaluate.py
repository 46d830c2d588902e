"""Runs a launch's expressions on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubec.compiler import arithmetic, limits, types
from cubec.compiler.errors import LaunchError
from cubec.compiler.ir import nodes as ir


def evaluate(program: ir.Block, inputs: Sequence[Any]) -> list[Any]:
    run = _Run(inputs)
    run.block(program)
    return run.outputs


class _Run:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        self.state: dict[object, Any] = {}
        self.outputs: list[Any] = []
        self.steps = 0

    def value(self, value: ir.Value) -> Any:
        if isinstance(value, ir.Input):
            return self.inputs[value.source]
        return value.value if isinstance(value, ir.Constant) else self.state[value]

    def block(self, block: ir.Block) -> ir.Label | None:
        """Returns the label that is being left, if any."""
        self.steps += 1 + len(block)
        if self.steps > limits.COMPTIME_STEPS:
            raise LaunchError(f"the launch's expressions take more than {limits.COMPTIME_STEPS:,} steps")
        for statement in block:
            if leaving := self.statement(statement, [self.value(each) for each in statement.inputs]):
                return leaving
        return None

    def statement(self, statement: ir.Statement, inputs: list[Any]) -> ir.Label | None:
        state = self.state
        match statement:
            case ir.Operation():
                state[statement] = _operation(statement, inputs)
            case ir.Output():
                self.outputs = inputs
            case ir.Declare() | ir.Write():
                state[statement.variable] = inputs[0]
            case ir.Read():
                state[statement] = state[statement.variable]
            case ir.Store() if inputs[0]:
                state[statement.memory, inputs[1]] = inputs[2]
            case ir.Load():
                state[statement] = self.load(statement, inputs[1]) if inputs[0] else types.zero_of(statement.type)
            case ir.If():
                return self.block(statement.then if inputs[0] else statement.otherwise)
            case ir.Scope():
                leaving = self.block(statement.body)
                return None if leaving is statement.label else leaving
            case ir.Leave():
                return statement.label
            case ir.Loop():
                while not (leaving := self.block(statement.body)):
                    pass
                return leaving
            case ir.For():
                for state[statement.counter] in range(*inputs):
                    if leaving := self.block(statement.body):
                        return leaving
        return None

    def load(self, load: ir.Load, index: int) -> Any:
        lanes = types.lanes_of(load.type)
        if items := load.memory.data[index * lanes : (index + 1) * lanes]:
            return tuple(items) if isinstance(load.type, types.Line) else items[0]
        return self.state.get((load.memory, index), types.zero_of(load.type))


def _operation(operation: ir.Operation, inputs: list[Any]) -> Any:
    match operation.operation:
        case "line":
            return tuple(inputs)
        case "lane":
            return inputs[0][inputs[1] % len(inputs[0])]
        case "with_lane":
            return tuple(inputs[2] if at == inputs[1] else lane for at, lane in enumerate(inputs[0]))
    return arithmetic.apply(operation.operation, operation.type, operation.operands[-1].type, inputs)
