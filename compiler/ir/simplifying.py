"""A builder that reuses equal values, applies integer identities, and decides comparisons from bounds and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import Any

from cubec.compiler import ops
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir import ranges
from cubec.compiler.ir.builder import Builder
from cubec.compiler.ir.lanes import constant_lanes
from cubec.compiler.types import BOOL, SCALARS, UNSIGNED, Line, Scalar, Type, lanes_of, scalar_of, size_of

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "min", "max", "eq", "ne"})
_OPPOSITE = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}
# Each comparison as `a < b` or `a == b`: which of the two, whether the operands swap, and whether it is negated.
_CANONICAL = {
    "lt": ("lt", False, False), "gt": ("lt", True, False), "ge": ("lt", False, True), "le": ("lt", True, True),
    "eq": ("eq", False, False), "ne": ("eq", False, True),
}  # fmt: skip


def _is_exact(type_: Type) -> bool:
    return isinstance(type_, Scalar) and not type_.is_float


def _operands(value: ir.Value, name: str) -> tuple[ir.Value, ...]:
    """The operands, if the value is that operation."""
    return value.operands if isinstance(value, ir.Operation) and value.operation == name else ()


def _parts(condition: ir.Value, holds: bool) -> Iterator[tuple[ir.Value, bool]]:
    """A condition and what it is made of, as far as their values follow from its. The first 32 bound the time."""
    waiting = [(condition, holds)]
    for _ in range(32):
        if not waiting:
            return
        condition, holds = waiting.pop()
        yield condition, holds
        waiting += [(part, holds) for part in _operands(condition, "and" if holds else "or")]
        waiting += [(part, not holds) for part in _operands(condition, "not")]


class SimplifyingBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        # What holds here, or None: computed values by their recipe, narrowed bounds by value, and decided comparisons.
        self.known: dict[Any, Any] = {}
        self._undo: list[tuple[Any, Any]] = []

    def remember(self, key: Any, fact: Any) -> None:
        """Records a fact until the end of the current block."""
        self._undo.append((key, self.known.get(key)))
        self.known[key] = fact

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        mark = len(self._undo)
        with super().inside(block):
            yield
        self.known.update(reversed(self._undo[mark:]))
        del self._undo[mark:]

    def once(self, recipe: Any, make: Callable[[], ir.Value]) -> ir.Value:
        if not (value := self.known.get(recipe)):
            self.remember(recipe, value := make())
        return value

    def bounds(self, value: ir.Value) -> ranges.Bounds:
        return self.known.get(value) or value.bounds or ranges.whole(scalar_of(value.type))

    def assume(self, condition: ir.Value, holds: bool) -> None:
        for part, is_true in _parts(condition, holds):
            self.remember(part, (int(is_true), int(is_true)))
        for comparison in self.comparisons(condition, holds):
            self.assume_comparison(*comparison)

    def comparisons(self, condition: ir.Value, holds: bool = True) -> Iterator[tuple[str, ir.Value, ir.Value]]:
        """Those of integers and of bools that hold if the condition is so."""
        for part, is_true in _parts(condition, holds):
            if isinstance(part, ir.Operation) and part.operation in _CANONICAL and _is_exact(part.operands[0].type):
                yield part.operation if is_true else _OPPOSITE[part.operation], part.operands[0], part.operands[1]

    def assume_comparison(self, name: str, left: ir.Value, right: ir.Value) -> None:
        kind, swapped, negated = _CANONICAL[name]
        left, right, holds = *((right, left) if swapped else (left, right)), not negated
        self.remember((kind, left, right), holds)
        (low, high), (other_low, other_high) = self.bounds(left), self.bounds(right)
        if kind == "lt" and holds:
            narrowed = (low, min(high, other_high - 1)), (max(other_low, low + 1), other_high)
        elif kind == "lt":
            narrowed = (max(low, other_low), high), (other_low, min(other_high, high))
        elif holds:
            narrowed = ((max(low, other_low), min(high, other_high)),) * 2
        else:
            narrowed = (low + (low == other_low == other_high), high), (other_low, other_high)
        for value, bounds in zip((left, right), narrowed, strict=True):
            if bounds[0] <= bounds[1] and not isinstance(value, ir.Constant):
                self.remember(value, bounds)

    def begin_counting(self, loop: ir.For) -> None:
        (low, first_high), last = self.bounds(loop.start), self.bounds(loop.end)[1] - 1
        if low == first_high and isinstance(loop.step, ir.Constant) and last >= low:
            last -= (last - low) % loop.step.value
        loop.counter.bounds = low, max(low, last)
        loop.exact = last + self.bounds(loop.step)[1] <= scalar_of(loop.start.type).highest
        self.remember(("lt", loop.counter, loop.end), True)
        self.remember(("lt", loop.counter, loop.start), False)

    def position(self, which: Any, highest: int, lowest: int = 0) -> ir.Value:
        return self.once(which, partial(super().position, which, highest, lowest))

    def constant_if_known(self, value: ir.Value) -> ir.Value:
        """A constant, if the value can be only one thing here."""
        bounds = self.known.get(value)
        return self.constant(value.type, bounds[0]) if bounds and bounds[0] == bounds[1] else value

    def computed(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> ir.Value:
        if name in _COMMUTATIVE and isinstance(operands[0], ir.Constant) and _is_exact(operands[0].type):
            operands = operands[::-1]
        if simpler := self._simplified(name, type_, operands):
            return simpler
        key = name, type_, operands, self.fast_math
        if value := self.known.get(key):
            return self.constant_if_known(value)
        operation = ir.Operation(type_, name, operands, self.fast_math)
        if isinstance(type_, Scalar) and type_.is_integer:
            operation.bounds = self._bounds_of(name, type_, operands)
            operation.exact = operation.bounds is not None
            if operation.bounds and operation.bounds[0] == operation.bounds[1]:
                return self.constant(type_, operation.bounds[0])
        self.remember(key, operation)
        return self.emit(operation)

    def _bounds_of(self, name: str, type_: Scalar, operands: tuple[ir.Value, ...]) -> ranges.Bounds | None:
        if name.startswith("encode_") and len(operands) == 1:
            return ranges.whole(UNSIGNED[SCALARS[name.removeprefix("encode_")].bits])
        if not all([_is_exact(each.type) for each in operands]):
            return None
        bounds = ranges.result(name, type_, [self.bounds(each) for each in operands])
        if bounds and name == "sub" and self.less(*operands) is False:
            bounds = max(bounds[0], 0), max(bounds[1], 0)
        return bounds if bounds and type_.lowest <= bounds[0] and bounds[1] <= type_.highest else None

    def _simplified(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> ir.Value | None:
        first, last = operands[0], operands[-1]
        if name == "select":
            return self._selection(type_, *operands)
        if name == "lane":
            parts = _operands(first, "line")
            if parts and isinstance(last, ir.Constant):
                return parts[last.value] if last.value < len(parts) else self.constant(type_, 0)
            return next(iter(_operands(first, "splat")), None)
        if name == "line":
            sources = [_operands(lane, "lane") for lane in operands]
            whole = sources[0][0] if sources[0] and sources[0][0].type == type_ else None
            in_order = all(each and each[0] is whole and ir.is_constant(each[1], at) for at, each in enumerate(sources))
            return whole if in_order else None
        if name == "bitcast" and (inner := _operands(first, "bitcast")):
            return self.bitcast(inner[0], type_)
        if isinstance(type_, Line) and name in ops.OPERATIONS and all(map(constant_lanes, operands)):
            # Left to WGSL, this could be a compile error: it refuses an overflow, and wgpu misfolds some vectors.
            return self.line([self.apply(name, *lanes) for lanes in zip(*map(self.lanes, operands), strict=True)])
        if not _is_exact(first.type):
            return None
        if name in _CANONICAL:
            return self._comparison(name, first, last)
        if name == "cast" and isinstance(type_, Scalar) and type_.is_integer and (inner := _operands(first, "cast")):
            keeps_low_bits = size_of(first.type) >= type_.size and first.type is not BOOL
            is_removable = keeps_low_bits or (isinstance(first, ir.Operation) and first.exact)
            return self.cast(inner[0], type_) if is_removable and _is_exact(inner[0].type) else None
        if name == "not" and isinstance(first, ir.Operation):
            if first.operation in _OPPOSITE and _is_exact(first.operands[0].type):
                return self.operation(_OPPOSITE[first.operation], type_, first.operands)
            return next(iter(_operands(first, "not")), None)
        return self._identity(name, first, last) if len(operands) == 2 else None

    def _selection(self, type_: Type, *operands: ir.Value) -> ir.Value | None:
        test, if_true, if_false = operands
        if isinstance(test, ir.Constant) or if_true is if_false:
            return if_false if test is ir.FALSE else if_true
        if type_ is BOOL and isinstance(if_false, ir.Constant):
            if if_false.value:
                return self.apply("or", self.apply("not", test), if_true)
            return self.apply("and", test, if_true)
        if type_ is BOOL and isinstance(if_true, ir.Constant):
            if if_true.value:
                return self.apply("or", test, if_false)
            return self.apply("and", self.apply("not", test), if_false)
        return None

    def less(self, left: ir.Value, right: ir.Value) -> bool | None:
        """Whether the first is below the second, if that is known."""
        (low, high), (other_low, other_high) = self.bounds(left), self.bounds(right)
        if high < other_low or low >= other_high or left is right:
            return high < other_low
        decided: bool | None = self.known.get(("lt", left, right))
        if decided is None and self.known.get(("lt", right, left)):
            return False
        if decided is None and right in _operands(left, "rem")[1:] and min(low, other_low - 1) >= 0:
            return True
        return decided

    def _comparison(self, name: str, *operands: ir.Value) -> ir.Value | None:
        kind, swapped, negated = _CANONICAL[name]
        left, right = operands[:: -1 if swapped else 1]
        if kind == "lt":
            decided = self.less(left, right)
        elif self.less(left, right) or self.less(right, left):
            decided = False
        else:
            decided = True if left is right else self.known.get(("eq", left, right))
        if decided is not None:
            return self.constant(BOOL, decided ^ negated)
        # `a * n < b * n` is `a < b`. It arises where two lengths in lines are compared in elements.
        ours, theirs = (_operands(each, "mul") if getattr(each, "exact", False) else () for each in operands)
        if ours and theirs and ours[1] is theirs[1] and self.bounds(ours[1])[0] > 0:
            return self.apply(name, ours[0], theirs[0])
        return None

    def _identity(self, name: str, left: ir.Value, right: ir.Value) -> ir.Value | None:
        type_ = scalar_of(left.type)
        if name in ("min", "max"):
            if self.less(right, left) is False or self.less(left, right):
                return left if name == "min" else right
            if self.less(left, right) is False:
                return right if name == "min" else left
        if left is right and name in ("and", "or", "sub", "xor"):
            return left if name in ("and", "or") else self.constant(type_, 0)
        if name == "sub" and right in (terms := _operands(left, "add")) and left.type == right.type == terms[0].type:
            return terms[terms[0] is right]
        if not isinstance(right, ir.Constant):
            return None
        number, (low, high) = right.value, self.bounds(left)
        if number == 0 and name in ("add", "sub", "or", "xor", "shl", "shr"):
            return left
        if number == 0 and name == "mul":
            return right
        if (number == 1 and name in ("mul", "div")) or (name == "rem" and 0 <= low <= high < number):
            return left
        if name == "and" and (number == 0 or (number & number + 1 == 0 and 0 <= low <= high <= number)):
            return left if number else right
        if name == "or" and right is ir.TRUE:
            return right
        if name in ("div", "rem") and not type_.is_signed and (simpler := self._in_multiples(name, left, number)):
            return simpler
        inner = _operands(left, name) if name in ("add", "mul") and not left.stated else ()
        if inner and isinstance(inner[1], ir.Constant):
            return self.apply(name, inner[0], self.apply(name, inner[1], right))
        return None

    def _in_multiples(self, name: str, dividend: ir.Value, divisor: int) -> ir.Value | None:
        """`(x + 3) / 4` is `x / 4` where 4 divides `x`, and `(x + 8) / 4` is `x / 4 + 2` for any `x`.

        So neighbouring lanes, and the rounds of an unrolled loop, share what follows from `x`.
        """
        match dividend:
            case ir.Operation(operation="mul", exact=True, operands=(factor, ir.Constant(value=scale))):
                if divisor and scale % divisor == 0:
                    return self.apply("mul", factor, scale // divisor if name == "div" else 0)
        base, *rest = _operands(dividend, "add") or (dividend,)
        if divisor == 0 or not all(isinstance(each, ir.Constant) for each in rest):
            return None
        added, common = sum(each.value for each in rest if isinstance(each, ir.Constant)), gcd(base.multiple, divisor)
        if name == "rem" and common == divisor > 1:
            return self.constant(base.type, added % divisor)
        if added and added % divisor == 0 and isinstance(dividend, ir.Operation) and dividend.exact:
            part = self.apply(name, base, divisor)
            return part if name == "rem" else self.apply("add", part, added // divisor)
        if name == "rem":
            return None
        if common == divisor <= added and isinstance(dividend, ir.Operation) and dividend.exact:
            return self.apply("add", self.apply("div", base, divisor), added // divisor)
        return self.apply("div", self.apply("add", base, added - added % common), divisor) if added % common else None

    def load(self, type_: Type, memory: ir.Memory, index: ir.Value, guard: ir.Value = ir.TRUE) -> ir.Value:
        if self._misses(type_, memory, index, guard):
            return self.constant(type_, 0)
        if memory.space == "constant" and isinstance(index, ir.Constant) and guard is ir.TRUE:
            lanes = lanes_of(type_)
            items = memory.data[index.value * lanes : (index.value + 1) * lanes]
            return self.constant(type_, tuple(items) if isinstance(type_, Line) else items[0])
        if memory.writable:
            return super().load(type_, memory, index, guard)
        return self.once((memory, type_, index, guard), partial(super().load, type_, memory, index, guard))

    def store(self, memory: ir.Memory, index: ir.Value, guard: ir.Value, value: ir.Value) -> None:
        if not self._misses(value.type, memory, index, guard):
            super().store(memory, index, guard, value)

    def atomic(
        self, operation: str, type_: Type, memory: ir.Memory, index: ir.Value, guard: ir.Value, *operands: ir.Value
    ) -> ir.Value:
        if self._misses(type_, memory, index, guard):
            return self.constant(type_, 0)
        return super().atomic(operation, type_, memory, index, guard, *operands)

    def _misses(self, type_: Type, memory: ir.Memory, index: ir.Value, guard: ir.Value) -> bool:
        """Targets refuse a constant index past an array's end, even where it can never be reached."""
        if guard is ir.FALSE or memory.space == "buffer":
            return guard is ir.FALSE
        length = memory.length
        count = length if type_ is memory.element else length * lanes_of(memory.element) // lanes_of(type_)
        return bool((index.value if type(index) is ir.Constant else self.bounds(index)[0]) >= count)
