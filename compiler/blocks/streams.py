"""TMA: the rings through which a producer streams tiles, and that producer."""

from __future__ import annotations

from collections.abc import Iterable

from cubec.compiler import types
from cubec.compiler.blocks import boxing
from cubec.compiler.blocks.facts import moved_by
from cubec.compiler.blocks.frames import Frame, Spread
from cubec.compiler.blocks.library import Held, Library
from cubec.compiler.blocks.tiles import Tile
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block
from cubec.compiler.lower.places import Cell, Group, Run, Strided
from cubec.compiler.specialisation import NARROW_EXTENT
from cubec.compiler.types import I32, I64, U32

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
    """An access as TMA takes it."""

    def __init__(
        self, values: Evaluator, library: Library, access: blocks.BlockAccess, cut: boxing.Boxing | None
    ) -> None:
        tensor, element = access.tensor, element_of(moved_by(access))
        assert cut and tensor
        self.library, self.values, self.build, self.indices, self.cut = (
            library,
            values,
            values.build,
            access.indices,
            cut,
        )
        self.order = list(range(len(access.indices)))
        if tensor.form.transposed:
            self.order[-2:] = self.order[:-3:-1]
        self.origin = [values.first(index) for index in access.indices]
        self.shape = tuple([dict(zip(cut.axes, cut.size, strict=True)).get(axis, 1) for axis in self.order])
        zero = library.places.size(0)
        place = Strided(Cell(element, access.memory, zero), zero, (), (), tensor.name, tensor.form, tensor.number)
        self.tensor = Held(types.Tensor(element, len(self.order)), place).borrowed(isinstance(access, blocks.Scatter))

    def _place(self, row: ir.Value, column: ir.Value) -> tuple[list[ir.Value], dict[int, ir.Value]]:
        """Of the box that lies this far into the block: coordinates, and what is added to some."""
        if not self.cut.is_apart:
            return self.origin, dict(zip(self.cut.axes, (row, column), strict=True))
        frame = Frame(Spread(start=row), Spread(start=column))
        frame = frame if self.cut.inner else frame.turned()
        return [self.values.elements(index, frame)(0, 0, None) for index in self.indices], {}

    def are_natural(self, coordinates: list[ir.Value]) -> list[ir.Value]:
        """For each, whether TMA takes it as it is, and not as a negative one."""
        unsigned = [self.build.cast(at, types.UNSIGNED[max(element_of(at).bits, 32)]) for at in coordinates]
        return [self.build.apply("le", at, NARROW_EXTENT) for at in unsigned]

    def can_store(self, row: ir.Value, column: ir.Value) -> list[ir.Value]:
        """What must hold of the box that lies this far into the block, if the block's origin is natural."""
        origin, offsets = self._place(row, column)
        if self.cut.is_apart:
            return self.are_natural(origin)
        add, cast = self.library.units.add, self.build.cast
        return [test for axis, at in offsets.items() for test in self.are_natural([add(cast(origin[axis], U32), at)])]

    def corner(self, row: ir.Value, column: ir.Value) -> Held:
        """Of the box that lies this far into the block. The innermost axis comes first."""
        build, (origin, offsets), coordinates = self.build, self._place(row, column), []
        for axis in reversed(self.order):
            at = origin[axis]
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
        boxes = Boxes(self, library, tile.value, boxing.of_tile(self.facts, tile))
        stage, cursor = self.cursors.next(tile)
        ring.call("claim", cursor, units.number(tile.rows * tile.shape[tile.inner] * tile.element.size))
        for column in map(units.number, range(0, tile.shape[tile.inner], tile.pitch)):
            for row in map(units.number, range(0, tile.rows, boxes.cut.size[0])):
                start = units.add(units.times(stage, tile.length), tile.start(self.build, row, column))
                part, landed = library.slice(ring.memory, tile.element, start, True), ring.full_barrier(stage)
                library.call(
                    "tma", "load_box", part, boxes.tensor, boxes.shape, tile.swizzle, boxes.corner(row, column), landed
                )
