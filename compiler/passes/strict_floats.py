"""Hides values from a WGSL driver where an expression cancels, so that it computes each operation as written.

`opaque` adds a zero to a float's bits. That zero is the top bit of one of the launch's extents, which the host keeps
clear and no compiler can know. `opaque_again` uses it another way, so that the two never look equal.
"""

from __future__ import annotations

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.ir.lanes import constant_lanes
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.cancellation import Cancellation, find_cancellation


def keep_floats_strict(body: ir.Block, declared: list[ir.Input | ir.Memory]) -> ir.Block:
    found = find_cancellation(body)
    return _Hider(found, declared).run(body) if found.strict else body


def unknown_zero(build: Builder, declared: list[ir.Input | ir.Memory]) -> ir.Value:
    """As a `u32`."""
    # The geometry comes last, and always has an extent.
    extent = next(each for each in reversed(declared) if isinstance(each, ir.Input))
    top = types.scalar_of(extent.type).bits - 1
    assert extent.bounds and extent.bounds[1] >> top == 0
    # A copy without those bounds, or the builder would fold it.
    return build.cast(build.apply("shr", ir.Input(extent.type, extent.source), top), types.U32)


class _Hider(Rewriter):
    def __init__(self, found: Cancellation, declared: list[ir.Input | ir.Memory]) -> None:
        super().__init__()
        self.found, self.zero = found, self.build.bitcast(unknown_zero(self.build, declared), types.F32)
        self.zero.name, self.zero.stated = "unknown_zero", True

    def hidden(self, value: ir.Value, how: str = "opaque") -> ir.Value:
        is_line = isinstance(value.type, types.Line)
        zero = self.build.operation("splat", value.type, (self.zero,)) if is_line else self.zero
        return self.build.operation(how, value.type, (value, zero))

    def operand(self, value: ir.Value) -> ir.Value:
        is_hidden = isinstance(value, ir.Operation) and value.operation == "opaque"
        # A driver can fold a constant with a hidden value only if it is zero, so other constants stay as they are.
        return value if is_hidden or all(constant_lanes(value) or [0]) else self.hidden(value)

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if old not in self.found.strict:
            return super().operation(old)
        self.build.fast_math = False
        operands = [self.operand(each) for each in self.all(old.operands)]
        if old in self.found.of_equals:
            operands[-1] = self.hidden(operands[-1], "opaque_again")
        return self.hidden(self.build.operation(old.operation, old.type, tuple(operands)))
