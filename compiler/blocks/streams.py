"""TMA: the rings through which a producer streams tiles, that producer, and stores by boxes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from cubec.compiler import types
from cubec.compiler.blocks.engines import TILE
from cubec.compiler.blocks.facts import extents_of, moved_by
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.library import Held, Library
from cubec.compiler.blocks.schedule import BOX_ROW_BYTES
from cubec.compiler.blocks.tiles import PIECE_BYTES, Tile
from cubec.compiler.blocks.units import Elements
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block
from cubec.compiler.lower.places import Cell, Group, Run, Strided
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.types import I32, I64, U32

_MOST_BOX_ROWS = 256
# Named barriers: one for all the consumers, and then one for the turn of each group.
CONSUMERS, _FIRST_TURN = 1, 2


class Ring:
    """A tile's `std::matmul::ring::Ring`."""

    def __init__(self, library: Library, tile: Tile, memory: ir.Memory) -> None:
        self.library, self.tile, self.memory = library, tile, memory
        self.type = library.type("matmul::ring", "Ring", tile.stages)
        self.barriers = Held(self.type, library.places.allocate(self.type, f"{tile.name}_ring", "shared"))

    def call(self, name: str, *arguments: object) -> None:
        self.library.call(self.type, name, self.barriers.borrowed(), *arguments)

    def full_barrier(self, stage: ir.Value) -> Held:
        places, barriers = self.library.places, self.barriers.place
        full = barriers.items[0] if isinstance(barriers, Group) else None
        assert isinstance(full, Run)
        barrier = places.shifted(full.first, places.build.cast(stage, places.index_type), ir.TRUE)
        return Held(self.type.items[0].parts[0], barrier).borrowed()


class Cursors:
    """Where one unit is in each ring. Rings that always advance together share a counter, which saves registers."""

    def __init__(self, library: Library, tiles: Iterable[Tile], is_for_plane: bool = False) -> None:
        self.is_for_plane = is_for_plane
        self.library, self.build, facts = library, library.units.build, library.units.schedule.facts
        together: dict[object, list[Tile]] = {}
        for tile in sorted(tiles, key=lambda tile: facts.place[tile.value]):
            earlier = facts.home[tile.value][: facts.place[tile.value]]
            exits = sum(isinstance(each, ir.Leave) for each in ir.walk(earlier))
            together.setdefault((id(facts.home[tile.value]), exits, tile.stages), []).append(tile)
        self.counters: dict[Tile, ir.Variable] = {}
        for group in together.values():
            self.counters |= dict.fromkeys(group, self.build.declare("turns", self.build.constant(U32, 0)))
        self.last = {group[-1] for group in together.values()}

    def next(self, tile: Tile) -> tuple[ir.Value, Held]:
        """The stage, and the same as a `Cursor`. A counter goes twice round its ring, once with each parity."""
        build, stages, places = self.build, tile.stages, self.library.places
        count = build.read(self.counters[tile])
        count.bounds = 0, 2 * stages - 1
        if tile in self.last:
            build.write(self.counters[tile], build.apply("rem", build.apply("add", count, 1), 2 * stages))
        stage, parity = build.apply("rem", count, stages), build.apply("div", count, stages)
        if stages > 1 and self.is_for_plane:
            stage = self.library.units.for_plane(stage)
        cursor = Group((build.cast(stage, places.index_type), parity))
        return stage, Held(self.library.type("matmul::ring", "Cursor"), cursor).borrowed(False)


class Turns:
    """Lets the groups start their products in turn, so that one has the tensor cores while the others do the rest."""

    def __init__(self, library: Library) -> None:
        self.library, self.units, self.build = library, library.units, library.units.build
        self.groups = self.units.schedule.groups
        self.units.when(self.build.apply("eq", self.units.group, self.groups - 1), self.give)

    def _call(self, name: str, group: ir.Value) -> None:
        """A group's barrier is for it and the group before."""
        self.library.call("ampere", name, self.units.add(group, _FIRST_TURN), 2 * self.units.count // self.groups)

    def take(self) -> None:
        self._call("sync_named", self.units.group)

    def give(self) -> None:
        build, following = self.build, self.units.add(self.units.group, 1)
        self._call("arrive_named", build.apply("select", build.apply("eq", following, self.groups), 0, following))


class Boxes:
    """An access as TMA takes it, in boxes of `size` rows and columns. The block's axis `inner` runs along them."""

    def __init__(
        self, values: Evaluator, library: Library, access: blocks.BlockAccess, inner: int, size: tuple[int, int]
    ) -> None:
        self.library, self.build = library, values.build
        axes, tensor, element = values.schedule.box_axes(access, inner), access.tensor, element_of(moved_by(access))
        assert axes and tensor
        self.order = list(range(len(access.indices)))
        if tensor.form.transposed:
            self.order[-2:] = self.order[:-3:-1]
        self.axes, self.origin = axes, [values.first(index) for index in access.indices]
        self.shape = tuple([dict(zip(axes, size, strict=True)).get(axis, 1) for axis in self.order])
        zero = library.places.size(0)
        place = Strided(Cell(element, access.memory, zero), zero, (), (), tensor.name, tensor.form, tensor.number)
        self.tensor = Held(types.Tensor(element, len(self.order)), place).borrowed(isinstance(access, blocks.Scatter))

    def corner(self, row: ir.Value, column: ir.Value) -> Held:
        """Of the box that lies this far into the block. The innermost axis comes first."""
        build, offsets, coordinates = self.build, dict(zip(self.axes, (row, column), strict=True)), []
        for axis in reversed(self.order):
            at = self.origin[axis]
            if element_of(at).bits == 64:
                # So that it stays outside, and stays aligned.
                at = build.apply("min", build.apply("max", build.cast(at, I64), I32.lowest), I32.highest - 15)
            at = build.cast(at, U32)
            coordinates.append(build.cast(build.apply("add", at, offsets[axis]) if axis in offsets else at, I32))
        return self.library.listed("corner", *coordinates)


class Producer(Evaluator):
    """One unit that runs only what the streamed loads need, and starts each as soon as its ring has room."""

    def __init__(self, library: Library, rings: dict[Tile, Ring]) -> None:
        super().__init__(library.units)
        self.library, self.rings = library, rings
        self.needed = self.facts.slice([tile.value for tile in rings])
        self.cursors = Cursors(library, rings)

    def block(self, block: ir.Block) -> None:
        for statement in block:
            if self.build.ended or statement not in self.needed:
                continue
            if not (isinstance(statement, ir.Value) and is_block(statement)):
                super().block([statement])
            for tile in (tile for tile in self.rings if tile.value is statement):
                self._load(tile)

    def _load(self, tile: Tile) -> None:
        units, library, ring = self.units, self.library, self.rings[tile]
        assert isinstance(tile.value, blocks.Gather)
        rows = max(count for count in range(8, _MOST_BOX_ROWS + 1, 8) if tile.rows % count == 0)
        boxes = Boxes(self, library, tile.value, tile.inner, (rows, tile.pitch))
        stage, cursor = self.cursors.next(tile)
        ring.call("claim", cursor, units.number(tile.rows * tile.shape[tile.inner] * tile.element.size))
        for column in map(units.number, range(0, tile.shape[tile.inner], tile.pitch)):
            for row in map(units.number, range(0, tile.rows, rows)):
                start = units.add(units.times(stage, tile.length), tile.start(self.build, row, column))
                part, landed = library.slice(ring.memory, tile.element, start, True), ring.full_barrier(stage)
                library.call(
                    "tma", "load_box", part, boxes.tensor, boxes.shape, tile.swizzle, boxes.corner(row, column), landed
                )


class Drain:
    """Each plane writes its rows of sums to its own boxes of shared memory in turn, from which TMA stores them."""

    def __init__(self, values: Evaluator, library: Library) -> None:
        self.values, self.library, self.units, self.build = values, library, values.units, values.build
        self.each, self.turn = values.schedule.boxes, self.build.declare("turn", self.units.number(0))
        length = self.units.count // 32 * self.each * TILE * BOX_ROW_BYTES // 4
        # Words, so that stores of any type can share it.
        self.memory = ir.Memory("boxes", "shared", U32, length)

    def _by_first_lane(self, action: Callable[[], object], also: ir.Value = ir.TRUE) -> None:
        self.units.when(
            self.units.all_of(self.build.apply("eq", self.build.apply("rem", self.units.unit, 32), 0), also), action
        )

    def flush(self) -> None:
        self._by_first_lane(lambda: self.library.call("tma", "wait_for_tiles", 0))

    def store(self, scatter: blocks.Scatter, frame: Frame, elements: Elements, directly: Callable[[], None]) -> None:
        units, build, columns = self.units, self.build, BOX_ROW_BYTES // element_of(scatter.value).size
        boxes = Boxes(self.values, self.library, scatter, 1, (TILE, columns))
        units.note_trip("a {} by {} block is stored by TMA".format(*extents_of(scatter)))

        def by_boxes() -> None:
            for i in range(0, frame.rows.registers, 2):
                for j in range(0, frame.columns.registers, columns // 8):
                    self._box(
                        boxes, frame, [elements(i + at % 2, j + at // 2, None) for at in range(columns // 4)], i, j
                    )

        # TMA stores nothing at a negative coordinate.
        unsigned = [build.cast(at, types.UNSIGNED[max(element_of(at).bits, 32)]) for at in boxes.origin]
        fits = [build.apply("le", at, NARROW_EXTENT) for at in unsigned]
        build.branch(units.all_of(*fits), units.span, by_boxes, directly)

    def _box(self, boxes: Boxes, frame: Frame, pairs: list[ir.Value], i: int, j: int) -> None:
        units, build, library = self.units, self.build, self.library
        lane, plane, row_words = (
            build.apply("rem", units.unit, 32),
            build.apply("div", units.unit, 32),
            BOX_ROW_BYTES // 4,
        )
        turn = build.read(self.turn)
        build.write(self.turn, build.apply("xor", turn, self.each - 1))
        start = units.number(units.times(units.add(units.times(plane, self.each), turn), TILE * row_words))

        def word(row: ir.Value, piece: ir.Value) -> ir.Value:
            """The swizzle exchanges the pieces of a row by the row's low three bits."""
            return units.add(
                units.times(row, row_words),
                units.times(build.apply("xor", piece, build.apply("rem", row, 8)), PIECE_BYTES // 4),
            )

        self._by_first_lane(lambda: library.call("tma", "wait_for_tiles", self.each - 1))
        build.emit(ir.Collective(types.UNIT, "sync_plane", (), units.span))
        if types.size_of(pairs[0].type) == 4:
            for quad in range(len(pairs) // 4):
                words = library.listed("words", *(build.bitcast(pair, U32) for pair in pairs[4 * quad :][:4]))
                at = word(build.apply("rem", lane, 16), units.add(build.apply("div", lane, 16), 2 * quad))
                library.call("hopper", "store_matrices", library.slice(self.memory, U32, start, True), at, words, False)
        else:
            for number, pair in enumerate(pairs):
                half = build.apply("div", build.apply("rem", lane, 4), 2)
                at = word(units.add(build.apply("div", lane, 4), number % 2 * 8), units.add(half, number // 2 * 2))
                index = units.add(build.apply("div", units.add(start, at), 2), build.apply("rem", lane, 2))
                build.store(self.memory, index, ir.TRUE, build.bitcast(pair, types.Line(U32, 2)))
        library.call("tma", "fence_shared")
        build.emit(ir.Collective(types.UNIT, "sync_plane", (), units.span))
        first = build.apply("mul", plane, 32)
        row, column = (
            units.add(units.base(spread, first), spread.offset(at)) for spread, at in zip(frame, (i, j), strict=True)
        )
        inside = [build.apply("lt", at, spread.extent) for at, spread in zip((row, column), frame, strict=True)]
        for axis, at in zip(boxes.axes, (row, column), strict=True):
            inside.append(build.apply("le", units.add(build.cast(boxes.origin[axis], U32), at), NARROW_EXTENT))
        is_inside = units.all_of(*inside)

        def send() -> None:
            tile = library.slice(self.memory, U32, start)
            units.when(
                is_inside,
                lambda: library.call(
                    "tma", "store_box", tile, boxes.tensor, boxes.shape, BOX_ROW_BYTES, boxes.corner(row, column)
                ),
            )
            library.call("tma", "commit_stores")

        self._by_first_lane(send)
