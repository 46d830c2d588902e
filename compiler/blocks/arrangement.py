"""Chooses how many units a cube has, and how each family of blocks is spread over them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cubec.compiler import types
from cubec.compiler.blocks import frames
from cubec.compiler.blocks.engines import GROUP_PLANES, TILE, Instruction
from cubec.compiler.blocks.facts import Facts, extents_of, moved_by, sources_of
from cubec.compiler.blocks.frames import Digit, Spread, covering
from cubec.compiler.blocks.layouts import MAJOR, Family, Layouts
from cubec.compiler.blocks.tiles import PIECE_BYTES
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, shape_of
from cubec.compiler.targets import Target

# One wgmma's sums must fit a unit's registers. A fourth group leaves too few, and a third enough for this many columns.
_MOST_COLUMNS_OF_THREE_GROUPS = 192
# Lines in each unit: enough to have several loads in flight, and few enough for many resident units.
_LINES_A_UNIT, _NARROW_LINES_A_UNIT = 4, 16
_SUMS_A_UNIT = 64
_FEWEST_UNITS = 128


def _ceil(count: int, step: int) -> int:
    return -(-count // step)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Arranger:
    """`matrix` are the products that go to the `instruction`, or with `has_groups` to wgmma where that can."""

    def __init__(
        self, facts: Facts, layouts: Layouts, target: Target, instruction: Instruction | None,
        matrix: Sequence[blocks.Product], has_groups: bool,
    ) -> None:  # fmt: skip
        self.facts, self.layouts, self.target = facts, layouts, target
        self.instruction, self.matrix, self.has_groups = instruction, matrix, has_groups
        # Neighbouring units whose accesses coalesce.
        self.plane = 64 if target.min_plane_dim == 64 else 32

    def arrange(self, hint: int) -> int:
        """Settles every frame, and gives the count of units."""
        units = 1 if self.target.is_cpu else self._fitted(hint or self._units())
        for family in self.layouts.families:
            products = family.of_kind(blocks.Product)
            if self.instruction and any(each in self.matrix for each in products):
                self.layouts.settle(family, partial(self.instruction.spread, planes=self._planes(family, units)))
            else:
                lanes, across = self._tiles(family, units) if products else self._lines(family, units)
                spread = partial(_spread, Digit(units // across, across), Digit(across, 1), lanes)
                self.layouts.settle(family, spread, None if products or lanes == 1 else self._shift(family))
        return units

    def _fitted(self, units: int) -> int:
        step = self.plane * GROUP_PLANES if self.has_groups else self.plane
        most = self._most_groups() * step if self.has_groups else self.target.max_cube_dim
        return min(_ceil(units, step) * step, most // step * step or most)

    def _most_groups(self) -> int:
        return 3 if all(shape_of(each)[1] <= _MOST_COLUMNS_OF_THREE_GROUPS for each in self.matrix) else 2

    def _units(self) -> int:
        if self.matrix:
            rows, columns = max(map(shape_of, self.matrix), key=lambda shape: shape[0] * shape[1])
            is_chain = any(map(self.layouts.feeds, self.matrix))
            if self.has_groups:
                strips = _ceil(rows, TILE * GROUP_PLANES)
                groups = 2 if strips == 1 and columns > 128 and not is_chain else strips if strips <= 3 else 2
                return groups * GROUP_PLANES * self.plane
            if is_chain and rows <= 12 * TILE:
                return _ceil(rows, TILE) * self.plane
            return min(max(_power_of_two(rows * columns) // _SUMS_A_UNIT, _FEWEST_UNITS), 256)
        return max([self._units_for(family) for family in self.layouts.families], default=1)

    def _units_for(self, family: Family) -> int:
        rows, columns = family.shape
        if family.of_kind(blocks.Product):
            return min(max(_power_of_two(rows * columns) // _SUMS_A_UNIT, 64), 256)
        lines = rows * _ceil(columns, self._lanes(family))
        # Blocks that are carried round a loop take registers all the while.
        carried = sum(isinstance(each, ir.Variable) for each in family.members)
        is_wide = self._lanes(family) > 2
        share = (_LINES_A_UNIT if is_wide else _NARROW_LINES_A_UNIT) // (2 if carried > 1 else 1)
        if rows == 1 and is_wide and family.is_reduced:
            # Each plane adds a turn to a reduction, so a short row has few. The count that pads it least is best.
            counts = (self._fitted(_ceil(lines, each)) for each in (share, share + 1, max(share - 1, 2)))
            return min(counts, key=lambda units: units * _ceil(lines, units))
        units = max(_ceil(lines, share), min(lines, _FEWEST_UNITS))
        return units if rows == 1 else _power_of_two(units)

    def _planes(self, family: Family, units: int) -> tuple[int, int]:
        """Down and across."""
        count, (rows, columns) = units // self.plane, family.shape
        products = [each for each in family.of_kind(blocks.Product) if isinstance(each, blocks.Product)]
        keeps_rows = any(map(self.layouts.feeds, products))

        def cost(down: int) -> tuple[int, int]:
            height, width = _ceil(rows, TILE * down), _ceil(columns, TILE * count // down)
            loads = 0 if self.has_groups else height + width
            return (4 * height * width + loads) * (2 if keeps_rows and down < count else 1), -down

        step = GROUP_PLANES if self.has_groups else 1
        down = min((each for each in range(step, count + 1, step) if count % each == 0), key=cost)
        return down, count // down

    def _tiles(self, family: Family, units: int) -> tuple[int, int]:
        """Each unit's sums are as near to a square as can be, since it loads a row and a column of operands."""
        rows, columns = family.shape
        size = max(element_of(each).size for each in family.of_kind(blocks.Product))
        lanes = min(self.target.vector_bytes // size, _power_of_two(columns), types.LINE_SIZES[-1])

        def cost(across: int) -> tuple[int, int]:
            height, width = _ceil(rows, units // across), _ceil(columns, across * lanes) * lanes
            return height * width + 2 * (height + width), -across

        return lanes, min((each for each in range(1, units + 1) if units % each == 0), key=cost)

    def _lines(self, family: Family, units: int) -> tuple[int, int]:
        return frames.lines(family.shape, units, self._lanes(family), self.plane)

    def _lanes(self, family: Family) -> int:
        """16 bytes of the narrowest type that can move in lines, but no more than 32 of the widest."""
        if self.target.is_cpu:
            return min(self.target.vector_bytes // 4, types.LINE_SIZES[-1])
        runs = self.layouts.runs(family)
        if any(min(extents_of(each)) > 1 for each in family.of_kind(blocks.BlockAccess)):
            runs = [(access, element) for access, element in runs if min(extents_of(access)) > 1]
        if any(self._drifts(access) for access, _ in runs):
            return 1
        sizes = [element.size for access, element in runs if self._can_be_wide(access, element, family)]
        return min(16 // min(sizes), 32 // max(sizes)) if sizes else 1

    def _drifts(self, access: blocks.BlockAccess) -> bool:
        """Whether a loop takes it over rows that start anywhere, so that no one shift aligns their lines."""
        run = self.facts.whole_run_of(access)
        rows = [index for axis, index in enumerate(access.indices) if run and axis != run[1]]
        is_ragged = not access.tensor and self.facts.alignment(access) * element_of(moved_by(access)).size < PIECE_BYTES
        return is_ragged and any(map(self.facts.changes_by_round, sources_of(rows)))

    def _can_be_wide(self, access: blocks.BlockAccess, element: types.Scalar, family: Family) -> bool:
        if self.target.has_pointers and not access.memory.aligned:
            return False
        if self.target.casts_pointers and self.facts.whole_run_of(access):
            return bool(access.tensor) or family.shape[MAJOR] == 1 or len(access.indices) == 1
        return self.facts.whole_lanes(access) > 1

    def _shift(self, family: Family) -> blocks.BlockAccess | None:
        """The access whose row the lines should be aligned to, where rows start anywhere."""
        if family.shape[MAJOR] > 1 or self.target.is_cpu or family.of_kind(blocks.Scan):
            return None
        of_rows = [access for access, _ in self.layouts.runs(family) if len(access.indices) > 1]
        ragged = [access for access in of_rows if not access.tensor and self.facts.whole_run_of(access)]
        return ragged[0] if ragged and 2 * len(ragged) >= len(of_rows) else None


def _spread(major: Digit, minor: Digit, lanes: int, extent: int, role: int) -> Spread:
    return covering(extent, major) if role == MAJOR else covering(extent, minor, lanes=lanes)
