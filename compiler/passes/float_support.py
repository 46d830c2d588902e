"""Makes up for what a device says that its `f32` lacks, or refuses the kernel. Only OpenCL lets a device say so."""

from __future__ import annotations

from cubec.compiler.errors import Span, UnsupportedConstructError
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.targets import Target
from cubec.compiler.types import BF16, F32, F64, scalar_of

_ON_BITS = frozenset({"select", "line", "splat", "lane", "with_lane", "bitcast", "neg", "abs", "is_nan", "is_inf"})
_ADVICE = "use another device, or mark the kernel `#[fast_math]` to accept that"


def require_float_support(body: ir.Block, target: Target, span: Span) -> ir.Block:
    if target.has_subnormals and target.rounds_division:
        return body
    operations = [each for each in ir.walk(body) if isinstance(each, ir.Operation)]
    if not target.has_subnormals and any(map(_needs_subnormals, operations)):
        message = "this kernel computes with floats, and this device flushes `f32` subnormals to zero"
        raise UnsupportedConstructError(message, span, _ADVICE)
    if target.rounds_division or not any(map(_needs_rounding, operations)):
        return body
    if "f64" not in target.features:
        message = "this kernel needs float division or `sqrt`, which this device does not round correctly"
        raise UnsupportedConstructError(message, span, _ADVICE)
    return _ThroughDoubles().run(body)


def _needs_subnormals(operation: ir.Operation) -> bool:
    """No `f16` is subnormal as an `f32`, and a cast to or from an integer cannot tell a subnormal from zero."""
    if operation.fast_math or operation.operation in _ON_BITS:
        return False
    ends = scalar_of(operation.operands[0].type), scalar_of(operation.type)
    if operation.operation == "cast" and not all(each.is_float for each in ends):
        return False
    return F32 in ends or BF16 in ends


def _needs_rounding(operation: ir.Operation) -> bool:
    scalar = scalar_of(operation.type)
    return operation.operation in ("div", "sqrt") and scalar.is_float and scalar is not F64 and not operation.fast_math


class _ThroughDoubles(Rewriter):
    """`f64` has more than twice the precision, so rounding its result again is like rounding once."""

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if not _needs_rounding(old):
            return super().operation(old)
        self.build.fast_math = False
        wide = self.build.apply(old.operation, *(self.build.cast(each, F64) for each in self.all(old.operands)))
        return self.build.cast(wide, scalar_of(old.type))
