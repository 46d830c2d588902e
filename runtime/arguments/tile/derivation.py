"""All that is compiled in of an operand: its `Access`, and who delivers its stages."""

from __future__ import annotations

from itertools import pairwise
from math import prod

from cubec.compiler import types
from cubec.compiler.host import tma
from cubec.compiler.host.tracing import minimum
from cubec.runtime.arguments.tile.access import LINE_BYTES, Access
from cubec.runtime.arguments.tile.labels import COLUMN_BYTES, TMA_RANK, steps_in_stage
from cubec.runtime.arguments.tile.refusal import Reason
from cubec.runtime.arguments.tile.space import Projection
from cubec.runtime.arguments.tile.statement import Statement
from cubec.runtime.arrays.memory import Region

TMA_REACH = 2**30
_TMA_EXTENT = 256
# Sums are stored in boxes of this many rows.
_STORED_ROWS = 16


class Derivation(Access):
    def __init__(self, statement: Statement) -> None:
        super().__init__(statement)
        self.delivery = self._delivery() if statement.is_staged else "registers"
        self.is_storable = self.delivery == "tma" and self._is_storable()

    def _delivery(self) -> str:
        stated, statement = self.statement.delivery, self.statement
        line = self.width * self.size
        odd_line = None if line in (4, 8, 16) else f"its lines have {line} bytes, and a copy moves 4, 8 or 16"
        why_not_async = self.why_not_copied("async_copy") or odd_line
        obstacles = {"registers": None, "async": why_not_async, "tma": self._why_not_tma()}
        if stated is None:
            is_copied = line == LINE_BYTES and not why_not_async
            return "tma" if not obstacles["tma"] else "async" if is_copied else "registers"
        if why := obstacles[stated]:
            advice = f"it can take {' or '.join(name for name, why in obstacles.items() if not why)}"
            raise statement.refusal(Reason.DELIVERY, f"cannot be delivered by {stated}: {why}", advice)
        limit = self.plan.device.target.shared_bytes
        needed = prod(self.plan.stage.window[name] for name in self.stepped) * self.size * self.plan.stage.stages
        if needed > limit:
            problem = f"needs {needed:,} bytes for its stages, and {self.plan.device.name} has {limit:,}"
            raise statement.refusal(Reason.STAGE_LIMIT, problem, "use smaller tiles or a shorter ring")
        return stated

    def why_not_copied(self, feature: str) -> str | None:
        if feature not in self.plan.device.features:
            return f"{self.plan.device.name} lacks it"
        if self.statement.packing or self.statement.memory.kind == "view":
            return "its values are computed, and do not lie in memory"
        if minimum(*self.strides) < 0:
            return "it has a negative stride"
        return None

    def _why_undescribed(self, stores: bool) -> str | None:
        memory = self.statement.memory
        assert memory.dtype
        region = Region(memory.dtype, self.bound_shape, self.bound_strides, memory.alignment)
        return tma.why_undescribed(region, (tma.GRAIN,), stores)

    def _why_not_tma(self) -> str | None:
        if why := self.why_not_copied("tma") or self._why_undescribed(False):
            return why
        if self.statement.boundary == "clamp":
            return "it does not clamp"
        if len(self.bound_shape) > TMA_RANK:
            return f"it has more than {TMA_RANK} dimensions"
        window = {name: extent for name, extent in self.plan.stage.window.items() if name in self.stepped}
        if not all(0 < extent <= _TMA_EXTENT for extent in window.values()) or self.plan.stage.ragged & self.stepped:
            return f"a stage must be an even cut with static extents of at most {_TMA_EXTENT}"
        # A product sums over the axes of the loop, or with no loop over any, so then TMA must be asked for.
        if summed := self.guarded & (self.plan.looped or (set() if self._asks_for_boxes() else self.guarded)):
            return f"a level overhangs `{min(summed)}`, past which it would not give zeros"
        spanned = [name for name, extent in window.items() if extent > 1]
        return self._why_no_box(spanned) or (self._why_tiles_split() if self.statement.is_tiled else None)

    def _asks_for_boxes(self) -> bool:
        return self.statement.delivery == "tma" and self.statement.projections is not None

    def _why_no_box(self, spanned: list[str]) -> str | None:
        """Whether a stage is a box of the buffer, with its dimensions in the stage's order."""
        found: list[str] = []
        for each in self.projections:
            if self.statement.is_tiled and not self._is_in_box(each):
                continue
            terms = [term for term in each.terms if self.space.wholes[term[0]] in spanned]
            is_one_step = terms[1:] == [] and all(name in spanned and step == 1 for name, step in terms)
            low, high = self.reach(each)
            if (
                not is_one_step
                or (each.divisor != 1 and not self.statement.is_tiled)
                or low <= -TMA_REACH
                or high >= TMA_REACH
            ):
                return f"a stage is not a plain range of the coordinate `{each}`"
            found += [name for name, _ in terms if not (self.statement.is_tiled and found[-1:] == [name])]
        wanted = sorted(spanned, key=lambda name: name in self.minor)
        if found != wanted or found[-1:] != [self.line_axis] or self.projections[-1].modulus == 1:
            return f"its last dimension must span a stage, and those that do must come in the order {', '.join(wanted)}"
        last = self.projections[-1]
        steps = [step * self._stage_extent(name) for name, step in last.terms]
        if any(each * self.size % tma.GRAIN for each in (*steps, last.offset)):
            return f"the rows of its stages do not start at multiples of {tma.GRAIN} bytes"
        return None

    def _is_in_box(self, digit: Projection) -> bool:
        """Of tiled storage. Along the line axis a box stays within one stored tile."""
        if digit.terms == self.projections[-1].terms:
            return digit is self.projections[-1]
        return digit.label is not None or steps_in_stage(self.statement, digit)

    def _why_tiles_split(self) -> str | None:
        if self.plan.stage_depth not in self.even_depths:
            return "a stage is neither whole stored tiles nor a part of one"
        for fold in self.folds:
            digits = [each.projection for each in fold if each.projection.modulus != 1]
            if any(self._is_in_box(each) and each.terms != finer.terms for each, finer in pairwise(digits)):
                return f"a stage spans its stored tiles in more than {TMA_RANK} dimensions"
        window, run = self.plan.stage.window, self.run_along(self.line_axis)
        rows = prod(window[name] for name in self.stepped - self.minor)
        is_half = self.statement.memory.dtype in (types.F16, types.BF16)
        has_columns = "wgmma" in self.plan.device.features and is_half and rows % 8 == 0
        if run % self._stage_extent(self.line_axis or "") and not (has_columns and run * self.size % COLUMN_BYTES == 0):
            return f"the rows of its stored tiles have only {run * self.size} bytes"
        return None

    def _is_storable(self) -> bool:
        """Whether TMA can store boxes of sums. It stops at the buffer's end, and nowhere before."""
        if self.statement.projections is not None or self.guarded or self._why_undescribed(True):
            return False
        rows = [name for name in self.stepped - {self.line_axis} if self._stage_extent(name) > 1]
        is_wide = self.run_along(self.line_axis) * self.size % COLUMN_BYTES == 0
        return is_wide and all(self.run_along(name) % _STORED_ROWS == 0 for name in rows)
