"""Readies block IR for the schedule: plain indices, no arrays of blocks or thin products, and fused additions."""

from __future__ import annotations

from collections import Counter
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks import indices, spreading
from cubec.compiler.errors import Span
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.simplify import simplify


def normalise(body: ir.Block, sizes: tuple[int, ...], span: Span) -> ir.Block:
    body = simplify(body, unroll=True)
    if any(isinstance(each.element, types.Block) for each in ir.memories(body)):
        body = simplify(_ArraySplitter(span).run(body))
    body = indices.straighten(spreading.spread(body, sizes), sizes)
    if any(isinstance(each, blocks.Product) for each in ir.walk(body)):
        body = simplify(_Products(body).run(body))
    return body


class _ArraySplitter(Rewriter):
    """An array of blocks becomes variables. A run-time index is compared with each position in turn."""

    def __init__(self, span: Span) -> None:
        super().__init__()
        self.span = span
        self.items: dict[ir.Memory, list[ir.Variable]] = {}

    def declare_array(self, old: ir.DeclareArray) -> None:
        memory, build = old.memory, self.build
        if not isinstance(memory.element, types.Block):
            return super().declare_array(old)
        zero = build.constant(memory.element, 0)
        self.items[memory] = [build.declare(f"{memory.name}_{at}", zero) for at in range(memory.length)]

    def _choices(self, old: ir.Load | ir.Store) -> list[tuple[ir.Value, ir.Variable]]:
        build, index, guard = self.build, self.value(old.index), self.guard(old)
        items = enumerate(self.items[old.memory])
        return [(build.apply("and", guard, build.apply("eq", index, at)), item) for at, item in items]

    def load(self, old: ir.Load) -> ir.Value | None:
        if old.memory not in self.items:
            return super().load(old)
        build, result = self.build, self.build.declare(None, self.build.constant(old.type, 0))
        for is_chosen, item in self._choices(old):
            build.branch(is_chosen, self.span, partial(lambda item: build.write(result, build.read(item)), item))
        return build.read(result)

    def store(self, old: ir.Store) -> None:
        if old.memory not in self.items:
            return super().store(old)
        for is_chosen, item in self._choices(old):
            self.build.branch(is_chosen, self.span, partial(self.build.write, item, self.value(old.value)))


class _Products(Rewriter):
    def __init__(self, body: ir.Block) -> None:
        super().__init__()
        self.uses = Counter(value for statement in ir.walk(body) for value in statement.inputs)

    def product(self, old: blocks.Product) -> ir.Value:
        """With an extent of 1 it is a multiplication, and a sum unless that extent is the depth."""
        build, (left, right), total = self.build, self.all(old.operands), element_of(old)
        (rows, depth), columns = shape_of(left), shape_of(right)[1]
        if min(rows, depth, columns) > 1:
            return self.copy(old)

        def turned(value: ir.Value) -> ir.Value:
            return build.emit(blocks.Transpose(types.Block(element_of(value), *shape_of(value)[::-1]), old.span, value))

        factors = (left, right) if depth == 1 else (turned(left), right) if rows == 1 else (left, turned(right))
        wide = tuple([build.operation("cast", types.Block(total, *shape_of(each)), (each,)) for each in factors])
        build.fast_math = False
        terms = build.operation("mul", types.Block(total, *shape_of(*wide)), wide)
        return terms if depth == 1 else build.emit(blocks.Reduce(old.type, old.span, "add", terms, int(rows > 1)))

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if old.operation == "add" and is_block(old):
            for addend, term in old.operands, old.operands[::-1]:
                product = self.value(term)
                if not (isinstance(product, blocks.Product) and len(product.operands) == 2 and self.uses[term] == 1):
                    continue
                # It moves down to the addition, so that must be in the same loop round and branch.
                if product.type == old.type and product in self.build.block:
                    operands = *product.operands, self.value(addend)
                    return self.build.emit(
                        blocks.Product(old.type, product.span, operands, product.tf32, product.fast_math)
                    )
        return super().operation(old)
