"""Gives an innermost loop a version without the checks that one test before it can make for all its rounds."""

from __future__ import annotations

from functools import partial, reduce

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.ir.induction import Induction
from cubec.compiler.passes.barriers import has_divergent_barrier
from cubec.compiler.passes.checks import Premises, Prover, informed
from cubec.compiler.passes.prune import prune
from cubec.compiler.types import UNSIGNED, scalar_of

_LARGEST_LOOP = 600
# The test adds a level, and targets limit the depth.
_DEEPEST = 12


def version_loops(body: ir.Block, premises: Premises) -> ir.Block:
    checks = {loop: found for loop in _innermost(body, 0) if (found := _hoistable(Induction(loop)))}
    if not checks:
        return body
    versioned = prune(_Versioner(premises, checks).run(body))
    # Units may take different versions, and then browsers no longer see that they agree on what a loop leaves behind.
    return body if has_divergent_barrier(versioned) else versioned


def checks_of(guard: ir.Value) -> list[ir.Operation]:
    """The parts of a guard that hold an unsigned index below a limit."""
    checks, seen, waiting = [], set(), [guard]
    while waiting:
        if (part := waiting.pop()) not in seen:
            seen.add(part)
            match part:
                case ir.Operation(operation="and"):
                    waiting += reversed(part.operands)
                case ir.Operation(operation="lt", operands=(index, _)) if index.type in UNSIGNED.values():
                    checks.append(part)
    return checks


def _innermost(block: ir.Block, depth: int) -> list[ir.For]:
    """Every unit must reach the same collective, and a second local array would count against the limit."""
    found = []
    for statement in block if depth < _DEEPEST else ():
        found += [loop for inner in statement.blocks for loop in _innermost(inner, depth + 1)]
        if isinstance(statement, ir.For) and not statement.stays_rolled:
            inside, unsuited = list(ir.walk(statement.body)), (ir.For, ir.Loop, ir.Collective, ir.DeclareArray)
            if len(inside) <= _LARGEST_LOOP and not any(isinstance(each, unsuited) for each in inside):
                found.append(statement)
    return found


def _hoistable(induction: Induction) -> list[ir.Operation]:
    """Not checks against the loop's own end, or those that a program makes itself: they mark an edge that is meant."""
    guards = dict.fromkeys(each.guard for each in induction.inside if isinstance(each, ir.Access))
    tests = [each.inputs[0] for each in induction.inside if isinstance(each, ir.If) or _is_select(each)]
    meant, result = {check for test in tests for check in checks_of(test)}, []
    for check in dict.fromkeys(check for guard in guards for check in checks_of(guard) if check not in meant):
        index, limit = check.operands
        steps = index in induction.stepping and limit not in induction.varying and limit is not induction.loop.end
        result += [check] * (steps or check not in induction.varying)
    return result


def _is_select(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Operation) and statement.operation == "select"


class _Versioner(Prover):
    def __init__(self, premises: Premises, checks: dict[ir.For, list[ir.Operation]]) -> None:
        super().__init__(informed(premises))
        self.checks = checks
        self.passed: set[ir.Value] = set()

    def value(self, old: ir.Value) -> ir.Value:
        return ir.TRUE if old in self.passed else super().value(old)

    def count(self, old: ir.For) -> None:
        plain = partial(super().count, old)
        if old not in self.checks:
            return plain()

        def unchecked() -> None:
            self.passed = set(self.checks[old])
            plain()
            self.passed = set()

        induction = Induction(old)
        tests = [self._holds_throughout(induction, *check.operands) for check in self.checks[old]]
        if not old.exact:
            # Then the counter can be stepped by plain addition.
            half = scalar_of(old.counter.type).highest // 2
            tests += [self.build.apply("le", self.value(each), half) for each in (old.end, old.step)]
        self.build.branch(reduce(partial(self.build.apply, "and"), tests), old.span, unchecked, plain)

    def _holds_throughout(self, induction: Induction, *check: ir.Value) -> ir.Value:
        build, (start, end, step) = self.build, self.all(induction.loop.inputs)
        first, limit = (induction.ahead(self, start, each) for each in check)
        second, scalar = induction.ahead(self, build.apply("add", start, 1), check[0]), scalar_of(first.type)
        slope = (build.form(second) - build.form(first)).modulo(scalar.bits)
        starts_inside = build.apply("lt", first, limit)
        if not slope.terms:
            return starts_inside
        travel = build.cast(build.apply("sub", build.apply("sub", end, start), 1), UNSIGNED[scalar_of(start.type).bits])
        if isinstance(step, ir.Constant):
            travel = build.apply("sub", travel, build.apply("rem", travel, step.value))
        room = build.apply("sub", build.apply("sub", limit, first), 1)
        if slope.unknowns:
            stays = _product_fits(build, build.cast(travel, scalar), build.apply("sub", second, first), room)
        else:
            most = build.apply("div", room if slope.constant > 0 else first, abs(slope.constant))
            stays = build.apply("le", build.cast(travel, scalar), most)
        return build.apply("and", starts_inside, stays)


def _product_fits(build: Builder, a: ir.Value, b: ir.Value, most: ir.Value) -> ir.Value:
    is_whole = build.apply("eq", build.apply("mul_hi", a, b), 0)
    return build.apply("and", is_whole, build.apply("le", build.apply("mul", a, b), most))
