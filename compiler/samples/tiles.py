"""A plan and operands for checking a tile kernel with no launch: those of a small matmul."""

from __future__ import annotations

import re
from dataclasses import replace

from cubec.compiler import types
from cubec.compiler.check import tiles
from cubec.compiler.check.context import Checker
from cubec.compiler.check.views import library_type, sizes_type
from cubec.compiler.samples.picks import Picks

# The first axis is for the parts of a split sum. Only `m` overhangs.
_EXTENTS = {"part": 1, "m": 100, "n": 64, "k": 64}
_CUBES = "cubes", {"part": 1, "m": 32, "n": 32}
_LOOP, _PLANES, _UNITS = ("loop", {"k": 16}), ("planes", {"m": 16}), ("units", {"n": 4})
_LEVELS = (
    (_CUBES, _LOOP, _PLANES, _UNITS),
    (_CUBES, _LOOP, ("loop", {"k": 16}), _UNITS),
    (_CUBES, _PLANES, _UNITS, _LOOP),
)
_CUBE_UNITS, _OTHER_EXTENT = 64, 4
_LABELS = ("mn", "mk", "kn", "m", "n")
_NAMED_AXIS = re.compile(r'\.(?:get|moved|extent)\(\s*"([^"\\\n]*)"')
_MULTIPLIES = re.compile(r"\b(?:accumulator|roles)\(")
_MOST_AXES = 32


class TileSamples:
    """All the tiles of one item have one plan."""

    def __init__(self, checker: Checker, text: str, picks: Picks) -> None:
        """`text` is the item's own."""
        self.checker, self.picks = checker, picks
        sources = "\n".join(module.source.text for module in checker.program.user_modules)
        extents = _EXTENTS | {name: _OTHER_EXTENT for name in _NAMED_AXIS.findall(sources) if name not in _EXTENTS}
        self.extents = dict(list(extents.items())[:_MOST_AXES])
        self.space = self._space()
        self.type = tiles.space_type(checker, self.space, types.Tuple((types.UNIT,) * len(self.extents)))
        # The labels that the next tiles most likely want.
        self._likely = ["mk", "kn"] if _MULTIPLIES.search(text) else []

    def _mask(self, names: str | dict[str, int]) -> int:
        return sum(1 << at for at, name in enumerate(self.extents) if name in list(names))

    def _space(self) -> tiles.Space:
        chosen = self.picks.pick("levels", "listed", _LEVELS, lambda each: " > ".join(taker for taker, _ in each))
        window, team, levels = self.extents, "cubes", []
        for taker, sizes in ("loop", {}), *chosen:
            window, team = window | sizes, team if taker == "loop" else taker
            takers = tiles.Variant.among(tiles.TAKERS, taker), tiles.Variant.among(tiles.TAKERS, team)
            overhangs = self._mask("m") * bool(sizes)
            cuts = self._mask(sizes)
            levels.append(tiles.Level(*takers, tuple(window.values()), cuts, 0, overhangs, 0, 2))
        axes = [tiles.Axis(name, tiles.option(extent), at) for at, (name, extent) in enumerate(self.extents.items())]
        stage_depth = sum(level.team == levels[0].team for level in levels) - 1
        return tiles.Space(tuple(axes), tuple(levels), stage_depth, _CUBE_UNITS)

    def point(self, declared: types.Struct) -> types.Type:
        depth, is_moved = types.Known(self.checker.usize, 1), types.Known(types.BOOL, False)
        kind = library_type(self.checker, "tile::space", "Provenance", depth, is_moved)
        return tiles.with_fields(declared, space=self.type, at=tiles.position_type(self.checker, self.space), kind=kind)

    def tile(self, name: str, element: types.Scalar, mutable: bool) -> types.Type:
        likely = [self._likely.pop(0)] if self._likely and not mutable else []
        labels = self.picks.pick(f"{name}.axes", "listed", list(dict.fromkeys([*likely, *_LABELS])))
        # A tile without memory gets a view from `over`, which must have the tile's width, so every width is tried.
        has_memory = self.picks.pick(f"{name}.memory", "listed", (True, False), lambda each: "none" * (not each))
        width = self.picks.pick(f"{name}.width", "listed", types.LINE_SIZES if not has_memory else (4, 1), lambda _: "")
        names, axes, last = list(self.extents), self._mask(labels), self._mask(labels[-1])
        spec = tiles.Spec(
            dimensions=tuple(
                tiles.Dimension(tuple(int(axis == label) for axis in names), 0, 1, 0, at)
                for at, label in enumerate(labels)
            ),
            axes=axes, stepped=axes, minor=last, guardable=0, guarded=0, checked=int(labels[0] == "m"), clamped=0,
            line_axis=last.bit_length() - 1, width=width, packing=tiles.option(None),
            boundary=tiles.Variant.among(tiles.BOUNDARIES, "zero"),
            delivery=tiles.Variant.among(tiles.DELIVERIES, "registers"),
            even_depths=0, pitch=0, runs=(0,) * len(names), is_plain=has_memory, is_storable=False,
            writes=tiles.Writes.distinct(len(names)),
        )  # fmt: skip
        # A block's position may have more axes, which the tile is broadcast along.
        rank = min(max(self.picks.rank(name), 1), len(names)) if self.checker.knows_blocks else 0
        positions = [*[0] * rank, *map(names.index, labels)][len(labels) :]
        order = tiles.Order.of(tuple(positions), len(names), (0,) * len(labels))
        item = types.Line(element, width)
        view = library_type(self.checker, "view", "View", item, sizes_type(self.checker, len(labels)))
        view = replace(view, items=(types.Reference(types.Tensor(item, len(labels)), mutable),))
        return tiles.tile_type(self.checker, element, self.type, spec, view if has_memory else types.UNIT, order)
