"""Merges loads, and stores, of neighbouring elements into wide ones, where their address is sure to be aligned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.polynomials import Polynomial
from cubec.compiler.ir.proving import ProvingBuilder
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.passes.prune import prune

WIDEST_BYTES, WORD_BYTES = 16, 4
_Moved = ir.Load | ir.Store
# What the accesses of a run share: the index but for its constant, the type, the kind and the guard.
_Key = tuple[Polynomial, types.Type, type, ir.Value]


def merge_accesses(body: ir.Block, casts_pointers: bool) -> ir.Block:
    merges = _Finder(body, WIDEST_BYTES).merges
    if merges and not casts_pointers:
        # A memory has one type there, so one narrow access would split the wide ones into words again.
        narrow = {each.memory for each in ir.walk(body) if isinstance(each, ir.Access) and each not in merges}
        merges = {each: merge for each, merge in merges.items() if each.memory not in narrow}
        merges |= {each: merge for each, merge in _Finder(body, WORD_BYTES).merges.items() if each.memory in narrow}
    return prune(_Merger(merges).run(body)) if merges else body


@dataclass(eq=False)
class _Merge:
    """Its members are in the program's order, each with its place among the `count` that the wide access holds."""

    members: dict[_Moved, int]
    count: int


def _is_aligned(memory: ir.Memory) -> bool:
    return memory.base is None and not memory.atomic and (memory.space == "shared" or memory.aligned)


class _Finder:
    def __init__(self, body: ir.Block, widest: int) -> None:
        self.widest, self.merges = widest, dict[_Moved, _Merge]()
        # It builds nothing, and knows only what holds wherever a value is visible.
        self.algebra = ProvingBuilder()
        self.block(body)

    def block(self, block: ir.Block) -> None:
        runs: dict[ir.Memory, dict[_Key, dict[_Moved, int]]] = defaultdict(dict)
        for statement in block:
            if isinstance(statement, ir.For):
                self.algebra.note_multiple(statement)
            if statement.blocks or isinstance(statement, ir.Collective | ir.Atomic | ir.Native):
                for memory in [each for each in runs if each.writable or statement.blocks]:
                    self.close(*runs.pop(memory).values())
                for inner in statement.blocks:
                    self.block(inner)
            elif isinstance(statement, _Moved) and _is_aligned(statement.memory):
                self.add(statement, runs[statement.memory])
        self.close(*(run for each in runs.values() for run in each.values()))

    def add(self, access: _Moved, runs: dict[_Key, dict[_Moved, int]]) -> None:
        """A merged load moves up to the first, and a merged store down to the last. Neither may pass a conflict."""
        form = self.algebra.form(access.index)
        key = form.varying, access.type, type(access), access.guard
        for other, run in list(runs.items()) if access.memory.writable else ():
            is_apart = other[:2] == key[:2] and form.constant not in run.values()
            if other[2] is ir.Store and not is_apart:
                self.close(runs.pop(other))
            elif other[2] is ir.Load and isinstance(access, ir.Store):
                # A later member could be at the very place that this writes.
                self.close(runs.pop(other))
        runs.setdefault(key, {})[access] = form.constant

    def close(self, *runs: dict[_Moved, int]) -> None:
        for run in runs:
            if len(run) > 1:
                for merge in self._cut(run):
                    self.merges |= dict.fromkeys(merge.members, merge)

    def _cut(self, run: dict[_Moved, int]) -> Iterator[_Merge]:
        first, left = next(iter(run)), dict(run)
        base: Polynomial = self.algebra.form(first.index).varying
        size = types.size_of(first.type)
        for count in (each // size for each in (WIDEST_BYTES, 8, WORD_BYTES) if size < each <= self.widest):
            groups: dict[int, dict[_Moved, int]] = defaultdict(dict)
            for access, offset in left.items() if self.algebra.divisor(base) % count == 0 else ():
                groups[offset // count][access] = offset % count
            for members in groups.values():
                places = set(members.values())
                # What lies between two elements that are read is in range too.
                if len(places) == count or (isinstance(first, ir.Load) and {0, count - 1} <= places):
                    yield _Merge(members, count)
                    left = {access: offset for access, offset in left.items() if access not in members}


class _Merger(Legaliser):
    def __init__(self, merges: dict[_Moved, _Merge]) -> None:
        super().__init__()
        self.merges = merges
        self.loaded: dict[_Merge, ir.Value] = {}

    def _index(self, member: _Moved, merge: _Merge) -> ir.Value:
        return self.build.apply("div", self.value(member.index), merge.count)

    def load(self, old: ir.Load) -> ir.Value | None:
        if (merge := self.merges.get(old)) is None:
            return super().load(old)
        build, lanes = self.build, types.lanes_of(old.type)
        if merge not in self.loaded:
            line = types.Line(types.scalar_of(old.type), lanes * merge.count)
            self.loaded[merge] = build.load(line, old.memory, self._index(old, merge), self.guard(old))
        at = merge.members[old] * lanes
        return build.from_lanes(old.type, [build.lane(self.loaded[merge], at + lane) for lane in range(lanes)])

    def store(self, old: ir.Store) -> None:
        if (merge := self.merges.get(old)) is None:
            return super().store(old)
        if old is next(reversed(merge.members)):
            stores = sorted(merge.members, key=merge.members.__getitem__)
            lanes = [lane for each in stores for lane in self.build.lanes(self.value(each.inputs[-1]))]
            self.build.store(old.memory, self._index(stores[0], merge), self.guard(old), self.build.line(lanes))
