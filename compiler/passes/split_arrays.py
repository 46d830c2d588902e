"""Turns a local array whose indices are all constant into plain variables, which WGSL drivers do not do themselves."""

from __future__ import annotations

from collections.abc import Iterator

from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.ir.rewriter import Rewriter
from cubec.compiler.passes.simplify import fits_registers, simplify


def split_arrays(body: ir.Block) -> ir.Block:
    accesses = [each for each in ir.walk(body) if isinstance(each, ir.Access) and each.memory.space == "local"]
    fixed = {each.memory for each in accesses if fits_registers(each.memory) and not each.memory.addressed}
    split = fixed - {each.memory for each in accesses if not isinstance(each.index, ir.Constant)}
    if split:
        return simplify(_Splitter(split, set(_changed_in_inner_blocks(body))).run(body))
    return body


def _changed_in_inner_blocks(block: ir.Block) -> Iterator[ir.Memory]:
    """The arrays that are written in a nested block. Only their elements outlive forwarding, and so need names."""
    own = {each.memory for each in block if isinstance(each, ir.DeclareArray)}
    for statement in block:
        if isinstance(statement, ir.Store) and statement.memory not in own:
            yield statement.memory
        for inner in statement.blocks:
            yield from _changed_in_inner_blocks(inner)


class _Splitter(Rewriter):
    keeps_hints = True

    def __init__(self, split: set[ir.Memory], named: set[ir.Memory]) -> None:
        super().__init__()
        self.split, self.named = split, named
        self.homes: dict[ir.Memory, ir.Block] = {}
        self.elements: dict[tuple[ir.Memory, int], ir.Variable] = {}

    def declare_array(self, old: ir.DeclareArray) -> None:
        if old.memory in self.split:
            self.homes[old.memory] = self.build.block
        else:
            super().declare_array(old)

    def element(self, access: ir.Load | ir.Store) -> ir.Variable:
        assert isinstance(access.index, ir.Constant)
        memory, index = key = access.memory, access.index.value
        if key not in self.elements:
            # A fresh builder, since nothing computed in the current block is visible in the array's.
            home = Builder()
            home.block = self.homes[memory]
            name = f"{memory.name}_{index}" if memory in self.named else None
            self.elements[key] = home.declare(name, home.constant(memory.element, 0))
        return self.elements[key]

    def load(self, old: ir.Load) -> ir.Value | None:
        if old.memory not in self.split:
            return super().load(old)
        return self.build.select(self.guard(old), self.build.read(self.element(old)), self.build.constant(old.type, 0))

    def store(self, old: ir.Store) -> None:
        if old.memory not in self.split:
            return super().store(old)
        variable, value = self.element(old), self.value(old.value)
        if (guard := self.guard(old)) is not ir.TRUE:
            value = self.build.select(guard, value, self.build.read(variable))
        self.build.write(variable, value)
