"""Turns an `Each` into operations on blocks, where the schedule gains by seeing its indices."""

from __future__ import annotations

from collections.abc import Callable

from cubec.compiler import types
from cubec.compiler.blocks.facts import Facts
from cubec.compiler.blocks.flattening import PASSING, Flattener, Path, can_flatten, is_on_scalars
from cubec.compiler.blocks.indices import broadcast, smallest, under_indices
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.passes.simplify import simplify
from cubec.compiler.passes.split_arrays import split_arrays

# A longer function, such as a hash, has no steps to find.
_MOST_STATEMENTS = 400


def spread(body: ir.Block, sizes: tuple[int, ...]) -> ir.Block:
    """Those that give an index from positions, and those that move neighbours of one buffer, as a view may."""
    indices = under_indices(body)
    if not any(isinstance(each, blocks.Each) and (each in indices or _accesses(each)) for each in ir.walk(body)):
        return body
    # A position may be a small array.
    body = split_arrays(body)
    return simplify(_Spreader(Facts(body, sizes)).run(body))


def _accesses(node: blocks.Each) -> list[ir.Load | ir.Store]:
    """To buffers."""
    inner = ir.walk(node.body)
    return [each for each in inner if isinstance(each, ir.Load | ir.Store) and each.memory.space == "buffer"]


def _is_index_arithmetic(statement: ir.Statement) -> bool:
    """It may pass a float on, but not compute with one."""
    computes = isinstance(statement, ir.Operation) and statement.operation not in PASSING
    return can_flatten(statement) and not (computes and any(element_of(each).is_float for each in statement.inputs))


class _Spreader(Rewriter):
    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts, self.indices = facts, under_indices(facts.body)

    def each(self, old: blocks.Each) -> ir.Value | None:
        operands, function = self.all(old.operands), _OnBlocks(self.build, self._outer, old)
        if not (any(is_block(each) and self.facts.is_positional(each) for each in operands) and self._gains(old)):
            return super().each(old)
        if old.results:
            return broadcast(self.build, function.result(old, operands), old.type)
        function.run(old, operands)
        return None

    def _outer(self, old: ir.Value) -> ir.Value:
        if isinstance(old, ir.Read) and old not in self.values:
            return self.build.read(self.variables[old.variable])
        return self.value(old)

    def _gains(self, node: blocks.Each) -> bool:
        accesses = _accesses(node)
        others = [each for each in ir.walk(node.body) if each not in accesses]
        if len(others) > _MOST_STATEMENTS or not all(map(_is_index_arithmetic, others)):
            return False
        if not accesses:
            return node in self.indices
        if len(accesses) > 1 or accesses[0].memory.atomic or not is_on_scalars(accesses[0]):
            return False
        # On the old values, of which the facts are known.
        trial = _OnBlocks(SimplifyingBuilder(), lambda old: old, node)
        trial.run(node, node.operands)
        return any(self._moves_pairs(*place, axis) for place in trial.places.values() for axis in (0, 1))

    def _moves_pairs(self, index: ir.Value, guard: ir.Value, axis: int) -> bool:
        steps = [self.facts.steps.step(each, axis, 2) for each in (index, guard)]
        return steps == [1, 0] and self.facts.multiple(index, axis, 2) > 1


class _OnBlocks(Flattener):
    def __init__(self, build: SimplifyingBuilder, outer: Callable[[ir.Value], ir.Value], node: blocks.Each) -> None:
        super().__init__(build, outer)
        self.node = node
        # The index and the guard of each access that it has made.
        self.places: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def operation(self, name: str, element: types.Scalar, *operands: ir.Value) -> ir.Value:
        if name == "select":
            # A load gives zero by itself, and then can still be a copy.
            for holds, (loaded, other) in (True, operands[1:]), (False, operands[:0:-1]):
                if loaded in self.places and isinstance(loaded, blocks.Gather) and blocks.is_zero(other):
                    index, guard = self.places[loaded]
                    return self._move(loaded.memory, index, self.all_of([(guard, True), (operands[0], holds)]), other)
        return smallest(self.build, name, element, *operands)

    def access(self, old: ir.Load | ir.Store, path: Path) -> None:
        index, guard = self.value(old.index), self.all_of([*path.taken, (self.value(old.guard), True)])
        if isinstance(old, ir.Load):
            self.values[old] = self._move(old.memory, index, guard, self.build.constant(element_of(old), 0))
        else:
            self._move(old.memory, index, guard, self.value(old.value), is_store=True)

    def _move(
        self, memory: ir.Memory, index: ir.Value, guard: ir.Value, value: ir.Value, is_store: bool = False
    ) -> ir.Value:
        """The guard is the only check, so the buffer is one axis that goes on as far as any can."""
        build, size, span = self.build, element_of(index), self.node.span
        zero, one, far = (build.constant(size, each) for each in (0, 1, 1 << size.bits - 1))
        shape = shape_of(*self.node.operands)
        at = broadcast(build, smallest(build, "select", size, guard, index, far), types.Block(size, *shape))
        fields = span, memory, zero, zero, (far,), (one,), (at,), None, value
        made: ir.Value = build.emit(
            blocks.Scatter(types.UNIT, *fields, False)
            if is_store
            else blocks.Gather(types.Block(element_of(value), *shape), *fields)
        )
        self.places[made] = index, guard
        return made
