"""All that is compiled in of an operand: its `Access`, and who delivers its stages."""

from __future__ import annotations

from math import prod

from cubec.compiler.host import tma
from cubec.compiler.host.tracing import minimum
from cubec.compiler.limits import TMA_EXTENT, TMA_RANK
from cubec.runtime.arguments.tile.access import LINE_BYTES, Access
from cubec.runtime.arguments.tile.boxes import COLUMN_BYTES, arranged
from cubec.runtime.arguments.tile.refusal import Reason
from cubec.runtime.arguments.tile.statement import Statement
from cubec.runtime.arrays.memory import Region

TMA_REACH = 2**30
# Sums are stored in boxes of this many rows.
_STORED_ROWS = 16


class Derivation(Access):
    def __init__(self, statement: Statement) -> None:
        super().__init__(statement)
        given = self.dimensions
        self.delivery = self._delivery() if statement.is_staged else "registers"
        # Trying TMA rearranges tiled storage, which only TMA keeps.
        if statement.is_tiled and self.delivery == "tma":
            self.is_checked = self._checks()
        elif statement.is_tiled:
            self.lay_out(given)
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
        """It binds tiled storage anew, as TMA would take it."""
        if why := self.why_not_copied("tma") or self._why_undescribed(False):
            return why
        if self.statement.boundary == "clamp":
            return "it does not clamp"
        window = {name: extent for name, extent in self.plan.stage.window.items() if name in self.stepped}
        if not all(0 < extent <= TMA_EXTENT for extent in window.values()) or self.plan.stage.ragged & self.stepped:
            return f"a stage must be an even cut with static extents of at most {TMA_EXTENT}"
        # A product sums over the axes of the loop, or with no loop over any, so then TMA must be asked for.
        if summed := self.guarded & (self.plan.looped or (set() if self._asks_for_boxes() else self.guarded)):
            return f"a level overhangs `{min(summed)}`, past which it would not give zeros"
        spanned = sorted((name for name, extent in window.items() if extent > 1), key=self.minor.__contains__)
        if self.statement.is_tiled:
            if isinstance(dimensions := arranged(self, spanned), str):
                return dimensions
            self.lay_out(dimensions)
        if len(self.bound_shape) > TMA_RANK:
            return f"it has more than {TMA_RANK} dimensions"
        return self._why_undescribed(False) if self.statement.is_tiled else self._why_no_box(spanned)

    def _asks_for_boxes(self) -> bool:
        return self.statement.delivery == "tma" and self.statement.projections is not None

    def _why_no_box(self, spanned: list[str]) -> str | None:
        """Whether a stage is a box of the buffer, with its dimensions in the stage's order."""
        found = []
        for each in self.projections:
            terms = [term for term in each.terms if self.space.wholes[term[0]] in spanned]
            is_one_step = terms[1:] == [] and all(name in spanned and step == 1 for name, step in terms)
            low, high = self.reach(each)
            if not is_one_step or each.divisor != 1 or low <= -TMA_REACH or high >= TMA_REACH:
                return f"a stage is not a plain range of the coordinate `{each}`"
            found += [name for name, _ in terms]
        if found != spanned or found[-1:] != [self.line_axis]:
            order = ", ".join(spanned)
            return f"its last dimension must span a stage, and those that do must come in the order {order}"
        last = self.projections[-1]
        steps = [step * self._stage_extent(name) for name, step in last.terms]
        if any(each * self.size % tma.GRAIN for each in (*steps, last.offset)):
            return f"the rows of its stages do not start at multiples of {tma.GRAIN} bytes"
        return None

    def _is_storable(self) -> bool:
        """Whether TMA can store boxes of sums. It stops at the buffer's end, and nowhere before."""
        if self.statement.projections is not None or self.guarded or self._why_undescribed(True):
            return False
        rows = [name for name in self.stepped - {self.line_axis} if self._stage_extent(name) > 1]
        is_wide = self.run_along[self.line_axis or ""] * self.size % COLUMN_BYTES == 0
        return is_wide and all(self.run_along[name] % _STORED_ROWS == 0 for name in rows)
