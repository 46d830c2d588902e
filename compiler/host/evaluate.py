"""Runs a launch's expressions on the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cubec.compiler import arithmetic, limits, types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host.symbols import UNKNOWN, Stage, Symbol, apply, resolved
from cubec.compiler.host.tracing import call, div_ceil
from cubec.compiler.ir import nodes as ir

# What an operation is on whole numbers, where they are from 0 up and a divisor is more.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(apply, name) for name in ("min", "max", "select", "and", "or")},
    **dict.fromkeys(("div", "div_floor"), operator.floordiv),
    **dict.fromkeys(("rem", "mod_floor"), operator.mod),
    "div_ceil": div_ceil,
    "cast": lambda value: value + 0,
}
_DIVISIONS = "div", "div_floor", "rem", "mod_floor", "div_ceil"


def evaluate(program: ir.Block, inputs: Sequence[Any]) -> list[Any]:
    """With no examples to follow through its branches, the trace gets one step that calls the program."""
    if traces := [each.trace for each in inputs if type(each) is Symbol and each.trace.is_exported]:
        operands = program, *(resolved(inputs[each.source]) for each in ir.inputs_of(program))
        results = traces[0].append("program", operands, Stage.SIZES, UNKNOWN)
        return [typed(results[at], types.scalar_of(each.type)) for at, each in enumerate(program[-1].inputs)]
    run = _Run(inputs)
    run.block(program)
    return run.outputs


def range_of(scalar: types.Scalar) -> tuple[int, int]:
    """On the host, `usize` has 64 bits. A value past 32 bits makes the launch use them."""
    return scalar.lowest, (types.U64 if scalar.name == "usize" else scalar).highest


def typed(symbol: Symbol, scalar: types.Scalar) -> Any:
    """Tells a symbol with no example what it stands for."""
    if scalar.is_integer:
        symbol.bounds = range_of(scalar)
    else:
        symbol.kind, symbol.bounds = (float, symbol.bounds) if scalar.is_float else (bool, (0, 1))
    return symbol


class _Run:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        self.state: dict[object, Any] = {}
        self.outputs: list[Any] = []
        self.steps = 0

    def value(self, value: ir.Value) -> Any:
        if isinstance(value, ir.Input):
            given, scalar = self.inputs[value.source], types.scalar_of(value.type)
            # A traced float is only rounded when it is packed.
            return call(arithmetic.cast, scalar, given) if scalar.is_float and type(given) is Symbol else given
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
    name, result, source = operation.operation, operation.type, operation.operands[-1].type
    if any(type(each) is Symbol for each in inputs) and (exact := _exact(name, result, source, inputs)) is not None:
        return exact
    value = call(arithmetic.apply, name, result, source, inputs)
    return tuple(value) if isinstance(result, types.Line) else value


def _exact(name: str, result: types.Type, source: types.Type, inputs: list[Any]) -> Any:
    """The operation as Python's own, under guards that it does not wrap around. None if it is no such operation."""
    if not all(isinstance(each, types.Scalar) and not each.is_float for each in (result, source)):
        return None
    assert isinstance(result, types.Scalar)
    if result is types.BOOL and name in ("not", "cast"):
        return inputs[0] == 0 if name == "not" else inputs[0] != 0
    if name in ("shl", "shr") and type(inputs[1]) is int:
        name, inputs = "mul" if name == "shl" else "div", [inputs[0], 1 << inputs[1] % result.bits]
    if name not in _EXACT or (name in _DIVISIONS and not (inputs[0] >= 0) & (inputs[1] > 0)):
        return None
    value = _EXACT[name](*inputs)
    return value if result is types.BOOL or (result.lowest <= value) & (value <= result.highest) else None
