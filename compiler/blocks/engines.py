"""The instructions that can multiply blocks, and how each holds its sums. Their code is in the library."""

from __future__ import annotations

from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks.frames import Digit, Spread, covering
from cubec.compiler.ir import blocks
from cubec.compiler.ir.blocks import element_of
from cubec.compiler.targets import Target

# Of one instruction's sums, and of a wgmma's for each plane.
TILE = 16
GROUP_PLANES = 4
WGMMA_COLUMNS = 256


class Instruction(NamedTuple):
    """One of `std::mma`. A plane holds 16 by 16 sums."""

    module: str
    name: str
    plane: int
    rows: tuple[Digit, ...]
    columns: tuple[Digit, ...]
    lanes: int = 1

    def spread(self, extent: int, axis: int, planes: tuple[int, int]) -> Spread:
        """`planes` lie down and across. Those across each take one run of columns."""
        if axis == 0:
            return covering(extent, *self.rows, Digit(planes[0], self.plane))
        return covering(extent, *self.columns, lanes=self.lanes, last=Digit(planes[1], self.plane * planes[0]))

    def registers(self, axis: int) -> int:
        return Spread(TILE, (self.rows, self.columns)[axis]).registers


MMA_SYNC = Instruction("mma::nvidia", "MmaSync", 32, (Digit(8, 4), Digit(2)), (Digit(4, 1), Digit(2)), lanes=2)
_MFMA = Instruction("mma::amd", "Mfma", 64, (Digit(4), Digit(4, 16)), (Digit(16, 1),))
_WMMA = Instruction("mma::amd", "Wmma", 32, (Digit(2, 16), Digit(8)), (Digit(16, 1),))


def instruction_of(target: Target) -> Instruction | None:
    options = ("mma", MMA_SYNC), ("mfma", _MFMA), ("wmma", _WMMA)
    return next((instruction for feature, instruction in options if feature in target.features), None)


def input_type(product: blocks.Product, instruction: Instruction | None, by_wgmma: bool = False) -> types.Scalar | None:
    """What the instruction takes this product's operands as. None if it cannot multiply them exactly enough."""
    element = element_of(product.operands[0])
    if instruction is None or element in (types.F64, types.I32):
        return None
    if element is types.F32:
        return element if instruction is _MFMA or (product.tf32 and instruction is MMA_SYNC) else None
    # The instructions for 8-bit floats keep few bits of a sum.
    is_widened = element in (types.E4M3, types.E5M2) and not (by_wgmma and product.fast_math)
    return types.F16 if is_widened else element


def depth(instruction: Instruction, element: types.Scalar) -> int:
    """How much of k one instruction takes."""
    if instruction is MMA_SYNC:
        return 32 // element.size
    return 4 if element is types.F32 else 16


def tile_lanes(instruction: Instruction, element: types.Scalar) -> int:
    """Of the lines that `load_tile` reads."""
    return depth(instruction, element) // 4 if instruction is _MFMA else 16 // element.size


def reads_across_k(instruction: Instruction, element: types.Scalar) -> bool:
    """Whether a tile's rows may run across k."""
    return instruction is MMA_SYNC and element.size == 2
