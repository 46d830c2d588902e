"""Removes the checks that follow from the launch's requirements, its shape, branches, loops and arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.proving import ProvingBuilder, is_integer
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.prune import prune
from cubec.compiler.types import BOOL, U64, scalar_of

# Each failed guess about a variable costs a run of the pass.
_MOST_RUNS = 3
# A variable, with 1 if it never falls below its first value, or -1 if it never passes it.
_Trend = tuple[ir.Variable, int]


@dataclass(frozen=True)
class Premises:
    """What the host has seen to before any launch. Conditions and counts are values of the host's program."""

    conditions: Sequence[ir.Value]
    # Each with the value that the kernel has for it.
    counts: Sequence[tuple[ir.Value, ir.Value]]
    # The kernel's value for each input.
    inputs: Sequence[ir.Value]


def informed(premises: Premises, reassociates: bool = False) -> ProvingBuilder:
    """A builder that knows the premises."""
    build = ProvingBuilder(reassociates)
    # The host's arithmetic must not become the kernel's, whose target may lack its types.
    with build.inside([]):
        facts = list(_Host(build, premises).facts())
    for fact in facts:
        build.add_fact(fact)
    for each in premises.inputs:
        if each in build.known:
            # For the later passes too.
            each.bounds = build.bounds(each)
    return build


class Prover(Rewriter):
    build: ProvingBuilder

    def __init__(self, build: ProvingBuilder) -> None:
        super().__init__()
        self.build = build

    def leaf(self, old: ir.Value) -> ir.Value:
        return self.build.constant_if_known(super().leaf(old))


class _Host:
    def __init__(self, build: ProvingBuilder, premises: Premises) -> None:
        self.build, self.premises = build, premises
        self.values: dict[ir.Value, ir.Value | None] = {}

    def facts(self) -> Iterator[Polynomial]:
        build = self.build
        for condition in self.premises.conditions:
            for name, left, right in build.comparisons(self.value(condition) or ir.TRUE):
                yield from self.given(name, left, right)
        for count, own in self.premises.counts:
            if (value := self.value(count)) and is_integer(value.type):
                # A count is never negative.
                yield from self.given("eq", build.cast(value, U64), build.cast(own, U64))

    def given(self, name: str, left: ir.Value, right: ir.Value) -> Iterator[Polynomial]:
        match name, left, right:
            case "eq", ir.Operation(operation="rem", operands=(whole, ir.Constant(value=by))), ir.Constant(value=0):
                form = self.build.exact(whole)
                if by > 0 and len(form.unknowns) == 1 and form == Polynomial.unknown(number := min(form.unknowns)):
                    value = self.build.unknown(number)
                    value.multiple = max(value.multiple, by & -by)
        if is_integer(left.type):
            self.build.assume_comparison(name, left, right)
            yield from self.build.implied(name, left, right)

    def value(self, old: ir.Value) -> ir.Value | None:
        """From the kernel's inputs. None for what a float, a loop or a variable gives."""
        if old not in self.values:
            self.values[old] = self._computed(old) if old.type is BOOL or is_integer(old.type) else None
        return self.values[old]

    def _computed(self, old: ir.Value) -> ir.Value | None:
        build = self.build
        match old:
            case ir.Constant():
                return build.constant(old.type, old.value)
            case ir.Input():
                return build.cast(self.premises.inputs[old.source], scalar_of(old.type))
            case ir.Operation():
                operands = tuple(filter(None, map(self.value, old.operands)))
                return (
                    build.operation(old.operation, old.type, operands) if len(operands) == len(old.operands) else None
                )
        return None


def remove_checks(body: ir.Block, premises: Premises, keeps_hints: bool) -> ir.Block:
    """Guesses that the variables which reach a check move only one way, and drops each guess that a write refutes."""
    if not any(map(_may_gain, ir.walk(body))):
        return body
    trends, runs = {(variable, sign) for variable in _checked_variables(body) for sign in (1, -1)}, 1
    while True:
        rewriter = _Inductive(premises, trends, keeps_hints)
        result = rewriter.run(body)
        if not rewriter.refuted:
            return prune(result)
        runs += 1
        trends = trends - rewriter.refuted if runs < _MOST_RUNS else set()


def _may_gain(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Operation):
        return statement.operation in ("min", "max", "clamp", "mod_floor", "rem") and is_integer(statement.type)
    return isinstance(statement, ir.For) or (isinstance(statement, ir.Access) and statement.guard is not ir.TRUE)


def _checked_variables(body: ir.Block) -> set[ir.Variable]:
    statements = list(ir.walk(body))
    needed = {each.guard for each in statements if isinstance(each, ir.Access)}
    variables: set[ir.Variable] = set()
    # Twice, since a write in a loop comes after the reads that it feeds.
    for statement in statements[::-1] * 2:
        if isinstance(statement, ir.Read) and statement in needed and is_integer(statement.type):
            variables.add(statement.variable)
        elif isinstance(statement, ir.Declare | ir.Write):
            needed.update([statement.value] * (statement.variable in variables))
        elif isinstance(statement, ir.Operation) and statement in needed:
            needed.update(statement.operands)
    return variables


class _Inductive(Prover):
    def __init__(self, premises: Premises, trends: set[_Trend], keeps_hints: bool) -> None:
        super().__init__(informed(premises))
        self.trends, self.keeps_hints = trends, keeps_hints
        self.refuted: set[_Trend] = set()
        self.first: dict[ir.Variable, ir.Value] = {}

    def _signs(self, variable: ir.Variable) -> list[int]:
        return [sign for sign in (1, -1) if (variable, sign) in self.trends]

    def declare(self, old: ir.Declare) -> None:
        super().declare(old)
        self.first[old.variable] = self.value(old.value)

    def read(self, old: ir.Read) -> ir.Value | None:
        value = self.build.read(self.variables[old.variable])
        for sign in self._signs(old.variable):
            self.build.assume_comparison("ge" if sign > 0 else "le", value, self.first[old.variable])
        return value

    def write(self, old: ir.Write) -> None:
        super().write(old)
        for sign in self._signs(old.variable):
            value, first = self.value(old.value), self.first[old.variable]
            if self.build.less(*(value, first)[::sign]) is not False:
                self.refuted.add((old.variable, sign))
