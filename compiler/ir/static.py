"""What is constant once loops are unrolled."""

from __future__ import annotations

from cubec.compiler.ir import nodes as ir

# For each such value, the counters of the loops that must be unrolled.
Static = dict[ir.Value, frozenset[ir.Counter]]


def static_values(body: ir.Block) -> Static:
    static: Static = {}
    for statement in ir.walk(body):
        if isinstance(statement, ir.For | ir.Operation) and (outer := needed(static, *statement.inputs)) is not None:
            value = statement.counter if isinstance(statement, ir.For) else statement
            static[value] = outer | {value} if isinstance(value, ir.Counter) else outer
    return static


def needed(static: Static, *values: ir.Value) -> frozenset[ir.Counter] | None:
    """None if one of the values never becomes constant."""
    if not all([isinstance(each, ir.Constant) or each in static for each in values]):
        return None
    return frozenset().union(*(static.get(each, ()) for each in values))


def repeats(body: ir.Block) -> bool:
    """Whether it has a loop whose length is not known before it runs."""
    static, loops = static_values(body), (each for each in ir.walk(body) if isinstance(each, ir.Loop | ir.For))
    return any(isinstance(each, ir.Loop) or each.counter not in static for each in loops)
