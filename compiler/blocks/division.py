"""Divides many `f32`s by one, with one reciprocal and the same bits as `/`.

Given `1 / d` correctly rounded, one step of fused arithmetic corrects `x * (1 / d)` to the rounded quotient
(Brisebarre, Muller and Raina, 2004). Every term must be a normal number, so a unit with extreme values divides plainly.
"""

from __future__ import annotations

from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.units import Array, Elements, Index, Storage, Units
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, shape_of
from cubec.compiler.types import F32, U32

# Powers of two that bound a dividend and a divisor, both ways.
_DIVIDEND, _DIVISOR = 90, 32
_WORTH_SHARING = 8


def shares_divisor(node: ir.Value, frame: Frame) -> bool:
    if not (isinstance(node, ir.Operation) and node.operation == "div" and element_of(node) is F32):
        return False
    return frame.values >= _WORTH_SHARING * frame.of(shape_of(node.operands[1])).values


def applies(units: Units, node: ir.Value, frame: Frame) -> bool:
    """It needs an `fma` that costs no more than a product, which WGSL lacks."""
    is_suited = not (units.schedule.is_rolled or units.target.reassociates_floats)
    return is_suited and isinstance(node, ir.Operation) and not node.fast_math and shares_divisor(node, frame)


def divide(units: Units, dividends: Elements, divisors: Elements, frame: Frame, name: str | None) -> Storage:
    build, held = units.build, units.kept(frame, F32, dividends)
    build.fast_math = False
    # Doubled bits have no sign. Less one, a zero is the highest of them, and so never counts as too small.
    # A sum bounds the largest, and adding is cheaper than comparing.
    ends = [build.constant(U32, U32.highest), build.constant(F32, 0)]
    seen: dict[ir.Value, None] = {}

    def measure(i: Index, j: Index) -> None:
        if frame.is_padding(i, j):
            return
        seen.update(dict.fromkeys(build.lanes(divisors(i, j, None))))
        for lane in build.lanes(held.line(i, j)):
            doubled = build.apply("sub", build.apply("mul", build.bitcast(lane, U32), 2), 1)
            ends[:] = build.apply("min", ends[0], doubled), build.apply("add", ends[1], build.apply("abs", lane))

    def power(exponent: int) -> ir.Value:
        return build.constant(F32, 2.0**exponent)

    units.each(frame, measure)
    tests = [build.apply("ge", ends[0], 127 - _DIVIDEND << 24), build.apply("le", ends[1], power(_DIVIDEND))]
    for each in seen:
        tests += [build.apply("ge", each, power(-_DIVISOR)), build.apply("le", each, power(_DIVISOR))]
    result = units.storage(frame, F32, name, changes=True)

    def corrected(i: Index, j: Index, _: int | None) -> ir.Value:
        x, divisor = held.line(i, j), divisors(i, j, None)
        if frame.is_padding(i, j):
            return x
        reciprocal = units.splat(build.apply("div", 1, divisor), frame.lanes)
        guess = build.apply("mul", x, reciprocal)
        # With these signs a zero keeps its own.
        excess = build.apply("fma", guess, units.splat(divisor, frame.lanes), build.apply("neg", x))
        return build.apply("fma", build.apply("neg", excess), reciprocal, guess)

    def plainly() -> None:
        # In a loop over memory, since it is rare, and each division is long to compile.
        tops, bottoms = (Array(units, frame, F32, None) for _ in range(2))
        tops.fill(held.get)
        bottoms.fill(lambda i, j, _: units.splat(divisors(i, j, None), frame.lanes))

        def one(at: Index) -> None:
            operands = (build.load(tops.type, each.memory, units.number(at)) for each in (tops, bottoms))
            build.store(tops.memory, units.number(at), ir.TRUE, build.apply("div", *operands))

        units.loop(frame.registers, one, stays_rolled=True)
        result.fill(tops.get)

    build.branch(units.all_of(*tests), units.span, lambda: result.fill(corrected), plainly)
    return result
