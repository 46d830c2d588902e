"""Spells the accesses of `ir/vectors.py` in OpenCL C, as calls of the helpers in `c/lines.j2`."""

from __future__ import annotations

from cubec.compiler import types
from cubec.compiler.emit import c_vectors, text
from cubec.compiler.emit.c_vectors import Speller
from cubec.compiler.emit.text import Text
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.vectors import SpacedLoad, SpacedStore, signed
from cubec.compiler.types import BOOL, F32, F64, U8, Line

_SPACES = {"buffer": "__global ", "constant": "__constant ", "local": ""}
# Up to this step, whole lines and shuffles beat a load for each lane.
_WIDEST_SHUFFLED = 4


def loose_type(c: Speller, line: types.Type) -> str:
    scalar = types.scalar_of(line)
    return c.helper("line_loose", f"loose_x{types.lanes_of(line)}_{scalar}", c.type(line), scalar.size)


def is_by_lanes(access: ir.Load | ir.Store) -> bool:
    return isinstance(access, SpacedLoad | SpacedStore) or isinstance(access.index.type, Line)


class _Access:
    """What the helpers for one kind of access are written from."""

    def __init__(self, c: Speller, access: ir.Load | ir.Store) -> None:
        element, index = types.scalar_of(access.memory.element), types.scalar_of(access.index.type)
        self.c, self.lanes, self.scalar = c, types.lanes_of(access.type), U8 if element is BOOL else element
        self.space, self.size, self.index = _SPACES[access.memory.space], self.scalar.size, c.type(index)
        self.signed_index = self.index.removeprefix("u")
        self.line, self.loose = c.type(line := Line(self.scalar, self.lanes)), loose_type(c, line)
        self.cell = c.helper("line_cell", f"cell_{self.scalar}", c.type(self.scalar))
        self.kind = f"{access.memory.space}{'_wide' * (index.bits == 64)}_x{self.lanes}_{self.scalar}"
        # AVX2 has masked loads, stores and gathers of wide lanes, a register of floats at a time.
        self.register = None
        if self.size >= 4:
            floats, count = F32 if self.size == 4 else F64, 32 // self.size
            self.register, self.floats = c.type(Line(floats, count)), c.type(Line(floats, self.lanes))
            self.suffix, self.lane_mask = ("ps", "") if floats is F32 else ("pd", "convert_long4")
            digits = "0123456789abcdef"
            self.pieces = [f".s{digits[at : at + count]}" for at in range(0, self.lanes, count)]

    def bits(self) -> str:
        return c_vectors.bits(self.c, self.lanes)

    def is_run(self) -> str:
        return self.c.helper("line_is_run", f"is_run_x{self.lanes}_{self.index}", self)

    def gather(self) -> str:
        return self.c.helper("line_gather", f"gather_{self.kind}", self)

    def scatter(self) -> str:
        return self.c.helper("line_scatter", f"scatter_{self.kind}", self)

    def call(self, access: ir.Load | ir.Store, start: str, operands: list[Text]) -> Text:
        is_store, helper = isinstance(access, ir.Store), self.c.helper
        verb = "store" if is_store else "load"
        if not isinstance(access, SpacedLoad | SpacedStore):
            return text.call(self.scatter() if is_store else self.gather(), start, *operands)
        if access.guard is not ir.TRUE:
            return text.call(helper("line_masked", f"{verb}_some_{self.kind}", self, is_store), start, *operands[:-1])
        step = signed(access.step) if isinstance(access.step, ir.Constant) else 0
        if step == 1 or (0 < abs(step) <= _WIDEST_SHUFFLED and not is_store):
            name = f"{verb}{'_back' * (step < 0)}{f'_by{abs(step)}' * (step != 1)}_{self.kind}"
            return text.call(helper(f"line_spaced_{verb}", name, self, step), start, *operands[1:-1])
        return text.call(helper(f"line_spaced_{verb}", f"{verb}_apart_{self.kind}", self, None), start, *operands[1:])


def load(c: Speller, node: ir.Load, start: str, operands: list[Text]) -> Text:
    """`start` names the memory."""
    access, scalar = _Access(c, node), types.scalar_of(node.type)
    cells = access.call(node, start, operands)
    lanes = cells if scalar is access.scalar else text.call(f"convert_{c.type(node.type)}", cells)
    return text.minus(lanes) if scalar is BOOL else lanes


def store(c: Speller, node: ir.Store, start: str, operands: list[Text]) -> Text:
    access, scalar, (guard, index, lanes, *step) = _Access(c, node), types.scalar_of(node.type), operands
    lanes = text.minus(lanes) if scalar is BOOL else lanes
    cells = lanes if scalar is access.scalar else text.call(f"convert_{access.line}", lanes)
    return access.call(node, start, [guard, index, cells, *step])
