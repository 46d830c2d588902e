"""Under `debug=True`, reports a position that has wrapped around below zero where the checker asks for that."""

from __future__ import annotations

from collections.abc import Sequence

from cubec.compiler import abi, typed, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.positions import Positions
from cubec.compiler.lower.report import Report


class Watcher:
    def __init__(self, kernel: typed.Kernel, report: Report, positions: Positions) -> None:
        self.kernel, self.report, self.positions = kernel, report, positions
        # Whether a difference has gone below zero in this unit. Until one has, a large number is just that.
        self.has_wrapped = report.build.declare("has_wrapped", ir.FALSE)

    def see(self, expression: typed.Expression, operands: Sequence[object]) -> None:
        build, values = self.report.build, [each for each in operands if isinstance(each, ir.Value)]
        if expression in self.kernel.differences:
            is_below = build.apply("lt", values[0], values[1] if values[1:] else 0)
            build.write(self.has_wrapped, build.apply("or", build.read(self.has_wrapped), is_below))
        for watch in self.kernel.watches.get(expression, ()):
            value = values[watch.operand]
            is_small = build.apply("le", value, types.scalar_of(value.type).highest // 2)
            holds = build.apply("or", is_small, build.apply("not", build.read(self.has_wrapped)))
            site = abi.Site("wrap", expression.span, (watch.problem, watch.remedy))
            self.report.fault(site, holds, [self.positions["ABSOLUTE_POS"]])
