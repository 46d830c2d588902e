"""Runs a mapped function on whole lines, for a CPU. Operations are total, so it can take both sides of a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubec.compiler import types
from cubec.compiler.blocks.units import Units
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir


def can_lift(node: blocks.Each) -> bool:
    inner = list(ir.walk(node.body))
    own = {each.variable for each in inner if isinstance(each, ir.Declare)}
    return bool(node.results) and all(
        isinstance(each, ir.Operation | ir.Declare | ir.Write | ir.If | ir.SourceLine | ir.Read)
        and all(isinstance(value.type, types.Scalar) for value in (each, *each.inputs) if isinstance(value, ir.Value))
        and not (isinstance(each, ir.Read) and each.variable not in own)
        for each in inner
    )


def lifted(
    units: Units, node: blocks.Each, arguments: Sequence[ir.Value], lanes: int, outer: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """`outer` gives the scalars that the function takes from around it."""
    build, values = units.build, dict[ir.Value, ir.Value](zip(node.parameters, arguments, strict=True))

    def line(old: ir.Value) -> ir.Value:
        return units.splat(values.get(old) or outer(old), lanes)

    def run(block: ir.Block, variables: dict[ir.Variable, ir.Value]) -> dict[ir.Variable, ir.Value]:
        for statement in block:
            match statement:
                case ir.Operation(type_, name, operands):
                    build.fast_math = statement.fast_math
                    values[statement] = build.operation(name, types.Line(type_, lanes), tuple(map(line, operands)))
                case ir.Declare(variable, value) | ir.Write(variable, value):
                    variables[variable] = line(value)
                case ir.Read():
                    values[statement] = variables[statement.variable]
                case ir.If(condition, then, otherwise):
                    one, other = run(then, dict(variables)), run(otherwise, dict(variables))
                    for each in variables:
                        variables[each] = build.apply("select", line(condition), one[each], other[each])
        return variables

    run(node.body, {})
    return line(node.results[0])
