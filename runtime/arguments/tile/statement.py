"""All that a derivation reads. Of an address, only its alignment is here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cubec.compiler.types import Scalar
from cubec.runtime.arguments.tile.plan import Plan
from cubec.runtime.arguments.tile.refusal import Reason, Refusal
from cubec.runtime.arguments.tile.space import Projection

# No target's widest line, and no box of TMA, needs more bytes of alignment than this.
WIDEST_ALIGNMENT = 64


class Memory(NamedTuple):
    # "device", "host" for an array that each launch copies, "view", or "none".
    kind: str
    # A quantized view has none.
    dtype: Scalar | None
    shape: tuple[int, ...]
    # For a view, which has none, those that give its order.
    strides: tuple[int, ...]
    alignment: int = WIDEST_ALIGNMENT
    # The widest line that a view serves.
    widest: int = 16


@dataclass(frozen=True)
class Statement:
    plan: Plan
    name: str
    memory: Memory
    axes: tuple[str, ...] | None = None
    batches: tuple[str, ...] = ()
    projections: tuple[Projection, ...] | None = None
    in_stride_order: bool = False
    # For tiled storage, the axis of each dimension within its tiles. None of them means one for each of `axes`.
    tiles: tuple[str, ...] | None = None
    width: int | None = None
    # Whether the width is only a limit.
    or_narrower: bool = False
    boundary: str = "zero"
    # Whether the buffer's extents may differ from those of its axes, so that every coordinate is checked.
    any_extent: bool = False
    packing: str | None = None
    delivery: str | None = None
    # Whether to work out which workers share an element. The answer depends on the extents, and is compiled in.
    checks_writes: bool = True
    # Whether a kernel may stage it. If not, it has no delivery for its strides to change.
    is_staged: bool = True

    @property
    def is_tiled(self) -> bool:
        return self.tiles is not None

    def refusal(self, reason: Reason, problem: str, advice: str) -> Refusal:
        return Refusal(reason, f"`{self.name}` {problem}; {advice}")
