"""How integers step along a block's axes, what divides them, and between which bounds they lie.

A *group* is so many neighbours along an axis, from a position in the block that is a multiple of their count.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from math import gcd, prod

from cubec.compiler.ir import blocks, ranges
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.specialisation import NARROW_EXTENT, WIDE_EXTENT

_QUOTIENTS, _REMAINDERS = ("div", "div_floor", "shr"), ("rem", "mod_floor", "and")


class Steps:
    """`sizes` are those of the launch's blocks."""

    def __init__(
        self,
        loop_of: Mapping[ir.Value, ir.For],
        writers: Mapping[Hashable, Sequence[ir.Statement]],
        sizes: tuple[int, ...],
    ) -> None:
        self.loop_of, self.writers, self.sizes = loop_of, writers, sizes
        self.step, self.factor = cache(self._step), cache(self._factor)
        self._unwrapped = cache(self._before_wrapping)
        self._assumed: set[ir.Variable] = set()

    def _step(self, value: ir.Value, axis: int, group: int | None = None) -> int | None:
        """How much an integer grows from each element of a group to the next, in wrapping arithmetic.

        None if that varies. Without a `group` it holds along the whole axis, and on into any padding past its end.
        """
        if shape_of(value)[axis] == 1:
            return 0
        if isinstance(value, blocks.Iota):
            return 1 if axis else shape_of(value)[1]
        if isinstance(value, blocks.Transpose):
            return self.step(value.operand, 1 - axis, group)
        if not isinstance(value, ir.Operation):
            return None
        steps = [step for each in value.operands if (step := self.step(each, axis, group)) is not None]
        if len(steps) < len(value.operands):
            return None
        if not any(steps):
            return 0
        if group and value.operation in ("lt", "le", "gt", "ge"):
            return 0 if self._is_decided_together(value, axis, group) else None
        if not (element_of(value).is_integer and element_of(value).bits >= 32):
            return None
        match value.operation, value.operands, steps:
            case "add" | "sub", _, [one, other]:
                return one + other if value.operation == "add" else one - other
            case ("mul", (_, ir.Constant() as by), [step, _]) | ("mul", (ir.Constant() as by, _), [_, step]):
                return step * int(by.value)
            case ("splat", _, [step]) | ("cast", (blocks.Iota(),), [step]):
                return step
            case "select", _, [0, one, other] if one == other:
                return one
            # In a wider type, a value that has wrapped around would jump.
            case "cast", (source,), [step]:
                is_narrower = element_of(source).bits >= element_of(value).bits
                return step if is_narrower or (group and self._crosses_no_multiple(source, 0, axis, group)) else None
            case name, (dividend, _), [step, 0] if group and (divisor := self._divisor(value, axis, group)):
                if self._crosses_no_multiple(dividend, divisor, axis, group):
                    return 0 if name in _QUOTIENTS else step
        return None

    def _divisor(self, value: ir.Operation, axis: int | None, group: int | None) -> int | None:
        """Of a quotient that is rounded down, or of its remainder: a factor of the divisor."""
        if value.operation not in (*_QUOTIENTS, *_REMAINDERS):
            return None
        (dividend, divisor), number = value.operands, getattr(value.operands[1], "value", -1)
        if value.operation == "shr":
            return 1 << number if 0 <= number < element_of(value).bits else None
        if value.operation == "and":
            return number + 1 if number >= 0 and number & number + 1 == 0 else None
        rounds_down = value.operation.endswith("_floor") or self.bounds(dividend)[0] >= 0
        return self.factor(divisor, axis, group) if rounds_down and self.bounds(divisor)[0] > 0 else None

    def _is_decided_together(self, ordering: ir.Operation, axis: int, group: int) -> bool:
        """Whether every group lies on one side of the limit."""
        (counted, limit), is_strict = ordering.operands, ordering.operation in ("lt", "ge")
        if self.step(limit, axis, group):
            counted, limit, is_strict = limit, counted, not is_strict
        if self.step(limit, axis, group) or not (is_strict or isinstance(limit, ir.Constant)):
            return False
        edge = limit.value + (not is_strict) if isinstance(limit, ir.Constant) else self.factor(limit, axis, group)
        return self._crosses_no_multiple(counted, edge, axis, group)

    def _crosses_no_multiple(self, value: ir.Value, number: int, axis: int, group: int) -> bool:
        """Whether every group counts up within one stretch of `number` integers, and does not wrap around."""
        element, step = element_of(value), self.step(value, axis, group)
        assert step is not None
        room, rise = gcd(self.factor(value, axis, group), number), step * (min(group, shape_of(value)[axis]) - 1)
        # A group that wraps around has an element at each end of the type. That is a multiple of any power of two.
        (low, high), half = self.bounds(value), 1 << element.bits - 1
        if not room or high - low + rise >= 2 * half:
            room = gcd(room, half)
        return 0 <= rise < room

    def _factor(self, value: ir.Value, axis: int | None = None, group: int | None = None) -> int:
        """A number that divides an integer, or 0 for zero.

        In a block, it divides the first element of each group along `axis`, or without a `group` the very first.
        """
        if not element_of(value).is_integer:
            return 1
        match value:
            case ir.Constant():
                return abs(int(value.value))
            case ir.Counter() if value in self.loop_of:
                return gcd(self.factor(self.loop_of[value].start), self.factor(self.loop_of[value].step))
            case blocks.Iota():
                steps = [self.step(value, other) or 0 for other in (0, 1)]
                if axis is not None:
                    steps[axis] *= group if group and group < shape_of(value)[axis] else 0
                return gcd(*steps)
            case blocks.Transpose():
                return self.factor(value.operand, None if axis is None else 1 - axis, group)
            case ir.Read() if not is_block(value):
                return _after_wrapping(self._factor_of_variable(value.variable), value)
            case ir.Operation():
                return self._factor_of_result(value, axis, group)
        return value.multiple

    def _factor_of_result(self, value: ir.Operation, axis: int | None, group: int | None) -> int:
        def factors() -> list[int]:
            return [self.factor(each, axis, group) for each in value.operands[value.operation == "select" :]]

        match value.operation, value.operands:
            case "sub", (whole, ir.Operation(operation="rem", operands=(same, ir.Constant() as by))) if (
                whole is same and by.value and not is_block(value)
            ):
                return self.factor(by)
            case "min" | "max" | "splat" | "select" | "clamp" | "rem" | "mod_floor", _:
                return gcd(*factors())
            case "and", _:
                return max(_after_wrapping(each, value) for each in factors())
            case "div" | "div_floor" | "shr", (_, ir.Constant()) if divisor := self._divisor(value, axis, group):
                return factors()[0] // divisor if factors()[0] % divisor == 0 else 1
            case "add" | "sub" | "neg" | "cast", _:
                found = gcd(*factors())
            case "mul", _:
                found = prod(factors())
            case "shl", (_, ir.Constant(value=count)):
                found = factors()[0] << count % element_of(value).bits
            case _:
                return value.multiple
        is_kept = found == _after_wrapping(found, value) or not found or self._unwrapped(value)
        return found if is_kept else _after_wrapping(found, value)

    def _factor_of_variable(self, variable: ir.Variable) -> int:
        """It follows `at += step`, which leaves what divides both. Any other cycle gives up."""
        if variable in self._assumed:
            return 1
        self._assumed.add(variable)
        terms: list[ir.Value] = []
        for writer in self.writers[variable]:
            value = writer.inputs[0]
            is_step = isinstance(value, ir.Operation) and value.operation in ("add", "sub")
            parts = value.inputs if is_step else (value,)
            terms += [each for each in parts if not (isinstance(each, ir.Read) and each.variable is variable)]
        result = gcd(*map(self.factor, terms)) if terms else 1
        self._assumed.remove(variable)
        return result

    def bounds(self, value: ir.Value) -> ranges.Bounds:
        """Of every element."""
        low, high = value.bounds or ranges.whole(element_of(value))
        other_low, other_high = self._unwrapped(value) or (low, high)
        return max(low, other_low), min(high, other_high)

    def _before_wrapping(self, value: ir.Value) -> ranges.Bounds | None:
        """The bounds that follow from its operands, if those fit its type."""
        element, found = element_of(value), None
        match value:
            case blocks.Iota():
                found = 0, prod(shape_of(value)) - 1
            case blocks.BlockNumber():
                found = 0, last_block(element.bits, self.sizes[value.axis])
            case ir.Counter() if loop := self.loop_of.get(value):
                last, factor = self.bounds(loop.end)[1] - 1, self.factor(value) or 1
                found = self.bounds(loop.start)[0], last - last % factor
            case blocks.Transpose():
                found = self.bounds(value.operand)
            case ir.Operation() if all(_is_one_integer(each) for each in value.operands):
                operands = [self.bounds(each) for each in value.operands]
                is_same = value.operation == "splat"
                found = operands[0] if is_same else ranges.result(value.operation, element, operands)
        return found if found and element.lowest <= found[0] <= found[1] <= element.highest else None


def last_block(index_bits: int, size: int) -> int:
    """The highest number that a block of this size can have along an axis of a launch."""
    return ((NARROW_EXTENT if index_bits == 32 else WIDE_EXTENT) - 1) // size


def _is_one_integer(value: ir.Value) -> bool:
    """Or a `bool`, or a block of either."""
    return (is_block(value) or value.type is element_of(value)) and not element_of(value).is_float


def _after_wrapping(factor: int, value: ir.Value) -> int:
    """Only its powers of two still divide."""
    return gcd(factor, 1 << element_of(value).bits)
