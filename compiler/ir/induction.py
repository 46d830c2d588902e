"""How the values of a counted loop change from round to round."""

from __future__ import annotations

from functools import partial

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.types import scalar_of


class Induction:
    def __init__(self, loop: ir.For) -> None:
        self.loop, self.inside = loop, dict.fromkeys(ir.walk(loop.body))
        # What may differ from round to round, and of that, what changes by the same amount in each.
        self.varying: set[ir.Statement] = {loop.counter}
        self.stepping: set[ir.Statement] = {loop.counter}
        changed = {each.variable for each in self.inside if isinstance(each, ir.Declare | ir.Write)}
        for each in self.inside:
            if isinstance(each, ir.Operation):
                if not self.varying.isdisjoint(each.operands):
                    self.varying.add(each)
                    self.stepping.update([each] * self._steps(each))
            elif not (isinstance(each, ir.Read) and each.variable not in changed):
                self.varying.add(each)
            if isinstance(each, ir.For):
                self.varying.add(each.counter)

    def _steps(self, operation: ir.Operation) -> bool:
        varying = [each for each in operation.operands if each in self.varying]
        if not self.stepping.issuperset(varying):
            return False
        match operation.operation:
            case "mul":
                return len(varying) == 1
            case "shl":
                return operation.operands[1] not in self.varying
            case "cast":
                result = scalar_of(operation.type)
                return result.is_integer and result.bits == scalar_of(varying[0].type).bits
        return operation.operation in ("add", "sub", "neg")

    def ahead(self, rewriter: Rewriter, counter: ir.Value, old: ir.Value) -> ir.Value:
        """Computes before the loop what a value that steps, or that does not vary, is for this counter."""
        build, done = rewriter.build, dict[ir.Value, ir.Value]({self.loop.counter: counter})

        def computed(value: ir.Value) -> ir.Value:
            if value in done:
                return done[value]
            if value not in self.inside:
                return rewriter.value(value)
            if isinstance(value, ir.Read):
                return build.once((self, value.variable), partial(build.read, rewriter.variables[value.variable]))
            assert isinstance(value, ir.Operation)
            operands, build.fast_math = tuple(map(computed, value.operands)), value.fast_math
            return done.setdefault(value, build.operation(value.operation, value.type, operands))

        return computed(old)
