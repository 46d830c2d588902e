"""What follows from a space and its levels: each level's window, the overhangs, the grid and the cube."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf, prod

from cubec.compiler.check.tiles import TAKERS
from cubec.compiler.host import tracing
from cubec.runtime.arguments.tile.refusal import Reason, Refusal, one_of
from cubec.runtime.arguments.tile.space import Level, Space
from cubec.runtime.devices.base import Device

_USUAL_PLANE = 32


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@dataclass(frozen=True)
class Cut:
    """The regions at one depth. Depth 0 is the whole space."""

    taker: str
    # Who works together on one region.
    team: str
    axes: frozenset[str]
    # A region's extent along each axis, or 0 where only the launch knows it.
    window: dict[str, int]
    counts: dict[str, int]
    # The axes along which a region may reach past the space, and those along which it may reach into its neighbour.
    overhangs: frozenset[str]
    ragged: frozenset[str]
    stages: int = 1


class Plan:
    """`planned` makes one for each space, levels and device, so that its identity can be a key."""

    def __init__(
        self, space: Space, levels: tuple[Level, ...], device: Device, units: int | None, cubes: int | None
    ) -> None:
        self.space, self.device = space, device
        # Of the parts of a merged axis, only the first can pass its extent, and only the last steps as the whole does.
        self.outermost = {each.name for axis in space.axes for each in (axis, *axis.parts[:1])}
        self.innermost = {each.name for axis in space.axes for each in (axis, *axis.parts[-1:])}
        takers = [level.taker for level in levels]
        shared = [taker for taker in takers if taker != "loop"]
        if shared != sorted(set(shared), key=TAKERS.index) or "cubes" in takers[1:]:
            advice = "cubes come first, then planes, then units, each at most once, with loops anywhere after the cubes"
            raise Refusal(Reason.LEVEL_ORDER, f"the levels are {', '.join(takers)}; {advice}")
        window = {axis.name: 0 if axis.is_dynamic else axis.extent for axis in space.axes}
        self.cuts = [Cut("loop", "cubes", frozenset(), window, {}, frozenset(), frozenset())]
        for level in levels:
            self.cuts.append(self._cut(level))
        self.overhangs = self.cuts[-1].overhangs
        # A stage holds a region of the cube's innermost loop, or else the cube's own.
        self.stage_depth = max(depth for depth, cut in enumerate(self.cuts) if cut.team == "cubes")
        self.stage = self.cuts[self.stage_depth]
        self.looped = {name for cut in self.cuts[: self.stage_depth + 1] if cut.taker == "loop" for name in cut.axes}
        self.grid = tuple(self.cuts[1].counts.values()) if "cubes" in takers else ()
        self.cubes = tracing.minimum(prod(self.grid), cubes) if cubes else prod(self.grid)
        self.units = units or self._units()
        self._check_limits("planes" in takers)

    def _cut(self, level: Level) -> Cut:
        above, tiles = self.cuts[-1], dict(level.tiles)
        for name in tiles:
            if self.space.wholes.get(name, name) != name:
                advice = f"cut `{self.space.wholes[name]}`, which it is merged into"
                raise Refusal(Reason.UNKNOWN_AXIS, f"a level cannot cut `{name}`; {advice}")
            one_of(f"an axis of the level for {level.taker}", name, above.window, Reason.UNKNOWN_AXIS)
        counts = {
            name: tracing.div_ceil(given or self.space.named[name].extent, tiles[name])
            for name, given in above.window.items()
            if name in tiles
        }
        uneven = {name for name, size in tiles.items() if (above.window[name] or 1) % size}
        ragged = above.ragged | {name for name in uneven if any(name in cut.axes for cut in self.cuts)}
        team = above.team if level.taker == "loop" else level.taker
        stages = level.stages if level.taker == "loop" else 1
        overhangs = above.overhangs | uneven
        return Cut(level.taker, team, frozenset(tiles), above.window | tiles, counts, overhangs, ragged, stages)

    def _units(self) -> int:
        target = self.device.target
        workers = next((cut for cut in self.cuts if cut.team != "cubes"), None)
        # With a count that only the launch knows, the workers take turns.
        if workers is None or not all(self.stage.window[name] for name in workers.axes):
            return target.default_cube_dim
        count = prod(workers.counts.values())
        if workers.taker == "units":
            return count
        plane = min(max(_USUAL_PLANE, target.min_plane_dim), target.max_plane_dim)
        return -(-count * plane // target.max_plane_dim) * target.max_plane_dim

    def _check_limits(self, has_planes: bool) -> None:
        target, name = self.device.target, self.device.name
        if self.units > target.max_cube_dim:
            problem = f"a cube of {self.units} units is past the limit of {target.max_cube_dim} on {name}"
            raise Refusal(Reason.CUBE_LIMIT, f"{problem}; give its workers larger tiles, or state fewer `units`")
        if has_planes and self.units % target.max_plane_dim:
            problem = f"a cube of {self.units} units is not whole planes on {name}"
            raise Refusal(Reason.CUBE_LIMIT, f"{problem}; state a multiple of {target.max_plane_dim}")
        # In an export the count has no value yet, and the launcher checks the grid.
        if tracing.decided(self.cubes > prod(target.max_cubes)) is True:
            problem = f"a grid of {self.grid} is past the limit of {prod(target.max_cubes):,} cubes on {name}"
            raise Refusal(Reason.GRID_LIMIT, f"{problem}; give each cube a larger tile, or state fewer `cubes`")

    def mask(self, names: Iterable[str]) -> int:
        """A set of axes, as a kernel has it."""
        order = list(self.space.named)
        return sum(1 << order.index(name) for name in set(names))

    def shared_out(self, depth: int) -> set[str]:
        """The axes along which the workers of a level take different regions.

        Cubes count as sharing any dynamic axis that they cut, so that one kernel serves a grid of any size.
        """
        cut, above = self.cuts[depth], self.cuts[depth - 1].window
        if cut.taker == "loop":
            return set()
        sizes = {
            name: above[name] or (inf if cut.taker == "cubes" else self.space.named[name].largest) for name in cut.axes
        }
        return {name for name, size in sizes.items() if size > cut.window[name]}

    def padded(self, name: str) -> int:
        """No position that a region holds along this axis, or along the axis that it is a part of, reaches this."""
        whole = self.space.named[self.space.wholes[name]]
        return whole.extent + sum(cut.window[whole.name] for cut in self.cuts if whole.name in cut.axes)

    def __str__(self) -> str:
        levels = self.cuts[1:]
        titles = [f"{cut.taker} (ring of {cut.stages})" if cut.taker == "loop" else cut.taker for cut in levels]
        rows: list[list[object]] = [["axis", "extent", *titles, "overhangs"]]
        for axis in self.space.axes:
            name = axis.name + f" = {' x '.join(part.name for part in axis.parts)}" * bool(axis.parts)
            tiles = [
                f"{cut.counts[axis.name]} x {cut.window[axis.name]}" if axis.name in cut.axes else "" for cut in levels
            ]
            overhangs = "no" if axis.name not in self.overhangs else "may" if axis.is_dynamic else "yes"
            rows.append([name, f"{axis.extent}{' (dynamic)' * axis.is_dynamic}", *tiles, overhangs])
        grid = " x ".join(map(str, self.grid or (1,)))
        title = f"plan on {self.device.name}: a grid of {grid}, for {self.cubes} cubes of {self.units} units"
        return f"{title}\n{table(rows)}"


planned = tracing.cached_untraced(Plan)
