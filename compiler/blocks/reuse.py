"""Lets local arrays that are never alive together share their memory, which a CPU's thread has on its stack."""

from __future__ import annotations

from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Rewriter

# A smaller array may end up in registers.
_LEAST_BYTES = 1024


def share_arrays(body: ir.Block) -> ir.Block:
    lives = _Lives(body)
    # Each shared array, with the place after which it is free.
    ends: dict[ir.Memory, int] = {}
    homes: dict[ir.Memory, ir.Memory] = {}
    for memory, start in lives.starts.items():
        if memory in lives.ends and memory.length * types.size_of(memory.element) >= _LEAST_BYTES:
            free = [each for each, end in ends.items() if end < start and each.element == memory.element]
            home = min(free, key=lambda each: abs(each.length - memory.length), default=None) or replace(memory)
            home.length = max(home.length, memory.length)
            homes[memory], ends[home] = home, lives.ends[memory]
    return _Sharer(homes).run(body) if len(ends) < len(homes) else body


class _Lives:
    """Places count statements in the order of the text."""

    def __init__(self, body: ir.Block) -> None:
        self.starts: dict[ir.Memory, int] = {}
        self.ends: dict[ir.Memory, int] = {}
        self.place = 0
        self._block(body)

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            self.place = first = self.place + 1
            if isinstance(statement, ir.DeclareArray):
                self.starts[statement.memory] = first
            elif isinstance(statement, ir.Access) and statement.memory in self.starts:
                self.ends[statement.memory] = first
            for inner in statement.blocks:
                self._block(inner)
            if isinstance(statement, ir.For | ir.Loop):
                # What is older than a loop, and used in it, lasts through every round.
                self.ends |= {each: self.place for each, end in self.ends.items() if self.starts[each] < first < end}


class _Sharer(Rewriter):
    def __init__(self, homes: dict[ir.Memory, ir.Memory]) -> None:
        super().__init__()
        self.homes, self.memories = homes, dict(homes)
        for home in dict.fromkeys(homes.values()):
            self.build.emit(ir.DeclareArray(home))

    def declare_array(self, old: ir.DeclareArray) -> None:
        if old.memory not in self.homes:
            super().declare_array(old)
