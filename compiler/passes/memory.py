"""Gives each memory one *cell* type that the target can declare, and rewrites every access in cells.

A line is as few wide cells as can hold it, and narrow lanes travel packed in 32-bit words. WGSL has nothing narrower
than a word, so there a narrow write is two atomic operations. Atomics that a target lacks become compare-exchange
loops.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from cubec.compiler import arithmetic, types
from cubec.compiler.errors import Span, UnsupportedConstructError
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.targets import Target
from cubec.compiler.types import BOOL, U32, Line, Scalar, Type, lanes_of, scalar_of, size_of

_WIDEST_CELL = 16


def register_lanes(target: Target, line: Type) -> int:
    """Lanes in each of the pieces that a line is held as."""
    return min(lanes_of(line), target.vector_lanes) if scalar_of(line).name in target.vector_types else 1


def vector(element: Scalar, lanes: int) -> Type:
    return Line(element, lanes) if lanes > 1 else element


def legalise_memory(body: ir.Block, target: Target, span: Span) -> ir.Block:
    accesses: dict[ir.Memory, list[ir.Access]] = defaultdict(list)
    for statement in ir.walk(body):
        if isinstance(statement, ir.Access):
            accesses[statement.memory.base or statement.memory].append(statement)
        elif isinstance(statement, ir.Address | ir.Prefetch):
            accesses.setdefault(statement.memory, [])
    for memory, uses in () if target.casts_pointers else accesses.items():
        if any(map(_is_wide_atomic, uses)) and any(size_of(use.type) < 8 for use in uses):
            message = f"this {target.name} target cannot keep 64-bit atomics and narrower values in one buffer"
            raise UnsupportedConstructError(message, span, f"give the atomics of `{memory.name}` a tensor of their own")
    rewriter = _InCells(target, span)
    rewriter.memories = {memory: _in_cells(memory, uses, target) for memory, uses in accesses.items()}
    return rewriter.run(body)


def _is_wide_atomic(use: ir.Access) -> bool:
    return isinstance(use, ir.Atomic) and size_of(use.type) == 8


def _in_cells(memory: ir.Memory, uses: list[ir.Access], target: Target) -> ir.Memory:
    accessed = {scalar_of(use.type) if use.memory.loose else use.type for use in uses} or {memory.element}
    elements = {scalar_of(type_) for type_ in accessed}
    element, narrowest = min(elements, key=lambda each: each.name), min(map(size_of, accessed))
    is_narrow, atomic = narrowest < target.least_cell_bytes, memory.atomic
    cell: Type
    if element.is_float and not all(map(math.isfinite, memory.data)):
        # No literal spells these, so the table holds bits.
        data = [arithmetic.to_bits(element, value) for value in memory.data]
        return replace(memory, element=types.UNSIGNED[element.bits], length=len(data), data=data)
    if memory.space in ("local", "constant"):
        cell = vector(element, register_lanes(target, memory.element) if memory.space == "local" else 1)
    elif is_narrow and memory.space == "shared":
        # Wider than it need be, but writes to neighbours cannot collide.
        cell = element
    elif not target.casts_pointers and any(map(_is_wide_atomic, uses)):
        cell = types.I64 if elements == {types.I64} else types.U64
    elif is_narrow or (atomic and not target.casts_pointers):
        cell = types.I32 if elements == {types.I32} else U32
        atomic |= any(isinstance(use, ir.Store) and size_of(use.type) < 4 for use in uses)
    elif len(elements) == 1 and element.bits >= 32:
        # A CPU's compiler does not join narrow cells into one register. Only shared memory is sure to be aligned.
        widest = (
            target.vector_bytes if memory.space == "shared" and element.name in target.vector_types else _WIDEST_CELL
        )
        cell = vector(element, min(narrowest, widest) // element.size)
    else:
        cell = vector(U32, min(narrowest, _WIDEST_CELL) // 4) if narrowest >= 4 else types.UNSIGNED[8 * narrowest]
    return replace(memory, element=cell, length=memory.length * size_of(memory.element) // size_of(cell), atomic=atomic)


class _InCells(Legaliser):
    def __init__(self, target: Target, span: Span) -> None:
        super().__init__()
        self.target, self.span = target, span
        self.wider: dict[tuple[ir.Memory, Type], ir.Memory] = {}

    def reached(self, old: ir.Access) -> ir.Memory:
        """In C a pointer can be cast, so one narrow access need not make every access to that memory narrow."""
        memory = self.memory(old.memory.base or old.memory)
        if old.memory.loose:
            element = scalar_of(old.type)
            cell = types.shaped_like(old.type, element if element.bits >= 32 else types.UNSIGNED[element.bits])
            return self.wider.setdefault((old.memory, cell), replace(old.memory, element=cell, base=memory))
        can_cast = self.target.casts_pointers and memory.space in ("buffer", "shared")
        # A word is no vector, so it may alias only bytes, or what nothing writes.
        is_word = size_of(old.type) == 4 > size_of(memory.element)
        is_cast = memory.mixed or (is_word and (size_of(memory.element) == 1 or not memory.writable))
        if not can_cast or (size_of(old.type) < 8 and not is_cast):
            return memory
        alone = _in_cells(old.memory, [old], self.target)
        if old.memory.transient or (is_cast and alone.element != memory.element):
            return self.wider.setdefault((old.memory, alone.element), replace(alone, base=memory))
        # Only a vector type may alias another.
        if size_of(alone.element) <= size_of(memory.element) or not isinstance(alone.element, Line):
            return memory
        return self.wider.setdefault((memory, alone.element), replace(alone, base=memory))

    def cells(self, old: ir.Access) -> list[ir.Value]:
        count, index = size_of(old.type) // size_of(self.reached(old).element), self.value(old.index)
        if count == 1:
            return [index]
        return [self.build.apply("add", self.build.apply("mul", index, count), at) for at in range(count)]

    def within_word(self, old: ir.Access) -> tuple[ir.Value, ir.Value, Scalar]:
        """For an access narrower than its cell: the word, the shift to reach it there, and a type of its size."""
        build, size, index = self.build, size_of(old.type), self.value(old.index)
        shift = build.apply("mul", build.cast(build.apply("rem", index, 4 // size), U32), 8 * size)
        return build.apply("div", index, 4 // size), shift, types.UNSIGNED[8 * size]

    def load(self, old: ir.Load) -> ir.Value | None:
        build, memory, guard = self.build, self.reached(old), self.value(old.guard)
        if cells := self.cells(old):
            loaded = [build.load(memory.element, memory, index, guard) for index in cells]
            stored = (
                loaded[0] if len(loaded) == 1 else build.line([lane for each in loaded for lane in build.lanes(each)])
            )
        else:
            word, shift, bits = self.within_word(old)
            stored = build.cast(build.apply("shr", build.load(U32, memory, word, guard), shift), bits)
        if scalar_of(stored.type) is scalar_of(old.type):
            return stored if stored.type == old.type else build.from_lanes(old.type, build.lanes(stored))
        if scalar_of(old.type) is BOOL:
            return build.apply("ne", build.bitcast(stored, types.shaped_like(old.type, types.U8)), 0)
        return build.bitcast(stored, old.type)

    def store(self, old: ir.Store) -> None:
        build, memory, guard, value = self.build, self.reached(old), self.value(old.guard), self.value(old.value)
        element, width = scalar_of(memory.element), lanes_of(memory.element)
        if scalar_of(value.type) is BOOL and element is not BOOL:
            value = build.cast(value, types.U8)
        cells = self.cells(old)
        if not cells:
            word, shift, bits = self.within_word(old)
            mask = build.apply("not", build.apply("shl", build.constant(U32, bits.highest), shift))
            placed = build.apply("shl", build.cast(build.bitcast(value, bits), U32), shift)
            build.atomic("fetch_and", U32, memory, word, guard, mask)
            build.atomic("fetch_or", U32, memory, word, guard, placed)
            return
        if scalar_of(value.type) is not element:
            value = build.bitcast(value, vector(element, width * len(cells)))
        lanes = build.lanes(value)
        for at, index in enumerate(cells):
            build.store(memory, index, guard, build.from_lanes(memory.element, lanes[at * width : (at + 1) * width]))

    def atomic(self, old: ir.Atomic) -> ir.Value | None:
        build, name, memory = self.build, old.operation, self.reached(old)
        index, guard, operands = self.value(old.index), self.value(old.guard), self.all(old.operands)
        scalar = scalar_of(old.type)
        has_sum = scalar.is_float and self.target.has_float_atomics
        # CUDA has no difference of these.
        if name == "fetch_sub" and (has_sum or (scalar.is_integer and scalar.bits == 64)):
            name, operands = "fetch_add", (build.apply("neg", *operands),)
        if has_sum and name == "fetch_add":
            return build.atomic(name, scalar, memory, index, guard, *operands)
        computes = name.startswith("fetch_") if scalar.is_float else name in ("fetch_min", "fetch_max")
        # The C dialects cast the address. Of the signed 64-bit operations, CUDA has only those that depend on the sign.
        keeps_type = scalar.is_integer and (scalar.bits == 32 or computes)
        bits = (scalar if keeps_type else types.UNSIGNED[scalar.bits]) if self.target.casts_pointers else memory.element
        if bits is old.type or not computes:
            result = build.atomic(name, bits, memory, index, guard, *(build.bitcast(each, bits) for each in operands))
            return build.bitcast(result, old.type)
        seen = build.declare("seen", build.atomic("load", bits, memory, index, guard))

        def attempt(done: ir.Label) -> None:
            expected = build.read(seen)
            wanted = build.apply(name.removeprefix("fetch_"), build.bitcast(expected, old.type), operands[0])
            found = build.atomic("compare_exchange", bits, memory, index, guard, expected, build.bitcast(wanted, bits))
            build.branch(build.apply("eq", found, expected), self.span, lambda: build.leave(done))
            if not build.ended:
                build.write(seen, found)

        build.scope(self.span, lambda done: build.loop(self.span, lambda: attempt(done)))
        return build.bitcast(build.read(seen), old.type)
