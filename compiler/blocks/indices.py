"""Rewrites the indices of accesses so that the schedule can see how they step."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks.facts import Facts, sources_of
from cubec.compiler.errors import Span
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.passes.simplify import simplify

# An index of only these shows its steps as it is.
_LINEAR = frozenset({"add", "sub", "mul", "splat", "cast"})


def straighten(body: ir.Block, sizes: tuple[int, ...]) -> ir.Block:
    """An index that steps evenly only because of where its block lies becomes its first element plus those steps."""
    operations = (each for each in under_indices(body) if isinstance(each, ir.Operation) and is_block(each))
    if all(each.operation in _LINEAR for each in operations):
        return body
    return simplify(_Straightener(Facts(body, sizes)).run(body))


def under_indices(body: ir.Block) -> set[Hashable]:
    return sources_of(index for each in ir.walk(body) if isinstance(each, blocks.BlockAccess) for index in each.indices)


def smallest(build: SimplifyingBuilder, name: str, element: types.Scalar, *operands: ir.Value) -> ir.Value:
    """An operation, at the smallest shape that the operands broadcast to."""
    if name == "select" and isinstance(operands[0], ir.Constant):
        return operands[1 if operands[0].value else 2]
    if name == "cast" and element_of(operands[0]) is element:
        return operands[0]
    type_ = types.Block(element, *shape_of(*operands)) if any(map(is_block, operands)) else element
    return build.once(
        (name, type_, operands, build.fast_math, "spread"), partial(build.operation, name, type_, operands)
    )


def broadcast(build: SimplifyingBuilder, value: ir.Value, type_: types.Type) -> ir.Value:
    return value if value.type == type_ else build.operation("splat", type_, (value,))


class _Straightener(Rewriter):
    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.steps = facts.steps

    def _access(self, old: blocks.BlockAccess) -> ir.Value:
        indices = []
        for index, extent in zip(old.indices, old.shape, strict=True):
            tests, inside = _guards(index, element_of(extent).bits)
            new = self._straight(inside, old.span)
            outside = self._outside(inside, old.span) if tests else new
            for test, holds in reversed(tests):
                sides = (new, outside) if holds else (outside, new)
                new = smallest(self.build, "select", element_of(index), self._straight(test, old.span), *sides)
            indices.append(broadcast(self.build, new, index.type))
        return self.copy(old, indices=tuple(indices))

    gather = scatter = _access

    def _straight(self, old: ir.Value, span: Span) -> ir.Value:
        steps = {
            axis: step
            for axis, extent in enumerate(shape_of(old))
            if self.steps.step(old, axis) is None and (step := self.steps.step(old, axis, extent)) is not None
        }
        return self._stepped(self._first(old, frozenset(steps)), shape_of(old), steps, span)

    def _outside(self, inside: ir.Value, span: Span) -> ir.Value:
        """Past any extent, with the steps of the index that it stands in for, so that a choice of either has them."""
        element, steps = element_of(inside), {axis: 1 for axis in (0, 1) if self.steps.step(inside, axis, 2) == 1}
        return self._stepped(self.build.constant(element, 1 << element.bits - 1), shape_of(inside), steps, span)

    def _stepped(self, first: ir.Value, shape: tuple[int, int], steps: dict[int, int], span: Span) -> ir.Value:
        build, element = self.build, element_of(first)
        for axis, step in steps.items():
            if step:
                iota = self._iota(element, (1, shape[1]) if axis else (shape[0], 1), step, span)
                first = smallest(build, "add", element, first, iota)
        return first

    def _iota(self, element: types.Scalar, shape: tuple[int, int], step: int, span: Span) -> ir.Value:
        iota = self.build.emit(blocks.Iota(types.Block(element, *shape), span))
        return iota if step == 1 else smallest(self.build, "mul", element, iota, self.build.constant(element, step))

    def _first(self, old: ir.Value, axes: frozenset[int]) -> ir.Value:
        """Its elements that come first along these axes, along which its steps are known."""
        shape = shape_of(old)
        if not (axes := frozenset(axis for axis in axes if shape[axis] > 1)):
            return self.value(old)
        return self.build.once((old, axes), partial(self._computed_first, old, axes))

    def _computed_first(self, old: ir.Value, axes: frozenset[int]) -> ir.Value:
        build, element, (rows, columns) = self.build, element_of(old), shape_of(old)
        if isinstance(old, blocks.Iota):
            shape = 1 if 0 in axes else rows, 1 if 1 in axes else columns
            step = columns if 1 in axes else 1
            return build.constant(element, 0) if shape == (1, 1) else self._iota(element, shape, step, old.span)
        if isinstance(old, blocks.Transpose):
            first = self._first(old.operand, frozenset(1 - axis for axis in axes))
            turned = blocks.Transpose(types.Block(element, *shape_of(first)[::-1]), old.span, first)
            return build.emit(turned) if is_block(first) else first
        assert isinstance(old, ir.Operation)
        operands = [self._first(each, axes) for each in old.operands]
        build.fast_math = old.fast_math
        return operands[0] if old.operation == "splat" else smallest(build, old.operation, element, *operands)


def _guards(index: ir.Value, index_bits: int) -> tuple[list[tuple[ir.Value, bool]], ir.Value]:
    """What must hold for an index not to be replaced by a negative one, and what it then is."""
    element = element_of(index)
    can_be_negative = element.bits >= (32 if element.is_signed else index_bits)
    if not (isinstance(index, ir.Operation) and is_block(index) and can_be_negative):
        return [], index
    if index.operation == "splat":
        return _guards(index.operands[0], index_bits)
    if index.operation == "select":
        test, *sides = index.operands
        for holds, (inside, outside) in (True, sides), (False, sides[::-1]):
            if _is_negative(outside, test, not holds):
                tests, inside = _guards(inside, index_bits)
                return [(test, holds), *tests], inside
    return [], index


def _is_negative(value: ir.Value, test: ir.Value, holds: bool) -> bool:
    """Where the test gives this. The upper half of an unsigned type stands for the negative numbers."""
    half = 1 << element_of(value).bits - 1
    match value, test:
        case ir.Operation(operation="splat", operands=(inner,)), _:
            return _is_negative(inner, test, holds)
        case ir.Constant(value=number), _:
            return not 0 <= number < half
        case _, ir.Operation(operation="gt", operands=(same, ir.Constant(value=limit))):
            return holds and same is value and limit >= half - 1
    return False
