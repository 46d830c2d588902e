"""The part of a consumer that waits for tiles, multiplies and releases them, and shapes the loops around that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from cubec.compiler.blocks import ahead, products
from cubec.compiler.blocks.ahead import Ahead
from cubec.compiler.blocks.facts import untransposed
from cubec.compiler.blocks.frames import Frame, Spread
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.pipelining import Chain
from cubec.compiler.blocks.products import Fragments, Operand, Sums
from cubec.compiler.blocks.staging import Stage, Stager
from cubec.compiler.blocks.streams import Cursors, Ring, Turns
from cubec.compiler.blocks.tiles import Multiplication, Tile
from cubec.compiler.blocks.units import Index, Storage
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, shape_of
from cubec.compiler.types import Scalar


@dataclass
class _Delayed:
    """A chain's last product, between the round that prepares it and the round that starts it."""

    product: blocks.Product
    left: Fragments
    stage: ir.Variable
    is_prepared: bool = False
    is_running: bool = False


class Multiplier(Evaluator):
    def __init__(self, library: Library, memories: dict[Tile, ir.Memory], rings: dict[Tile, Ring]) -> None:
        super().__init__(library.units)
        self.library, self.tile_memories, self.rings = library, memories, rings
        self.turns = Turns(library) if self.schedule.chains and self.schedule.groups > 1 else None
        self.stager, self.frames, self.cursors = (
            Stager(self, library),
            self.schedule.frames,
            Cursors(library, rings, True),
        )
        self.arenas = {
            each: ir.Memory(f"tiles_{each}", "shared", each, size) for each, size in self.schedule.arenas.items()
        }
        self.homes: dict[ir.Variable, Storage] = {}
        self.stages: dict[Tile, Stage] = {}
        # The stages of rings that this plane has not released yet.
        self.taken: dict[Tile, ir.Value] = {}
        # In a loop whose products overlap: for each ring, one more than the stage that a batch may still read, or 0.
        self.owed: dict[Tile, ir.Variable] = {}
        self.aheads: dict[ir.Statement | None, Ahead] = {}
        self.delayed: _Delayed | None = None
        self.tiles_of: dict[ir.Statement, list[Tile]] = defaultdict(list)
        self.releases: dict[ir.Statement, list[Tile]] = defaultdict(list)
        for tile in self.schedule.tiles:
            self.tiles_of[tile.value].append(tile)
            if tile in rings:
                users = [self.facts.beside(user, tile.value) for user in tile.users]
                self.releases[max(users, key=self.facts.place.__getitem__)].append(tile)

    def after(self, statement: ir.Statement) -> None:
        """Fills the tiles that it defines, and releases those that it was the last to use."""
        for tile in self.tiles_of.get(statement, ()):
            if tile.filling == "stream":
                self.taken[tile], cursor = self.cursors.next(tile)
                self.rings[tile].call("wait_until_full", cursor)
                self.stages[tile] = self._stage(tile, self.taken[tile])
            elif tile.filling == "at once":
                self.stages[tile] = self._stage(tile, 0)
                self.stager.fill(self.stages[tile])
        for tile in self.releases.get(statement, ()):
            if tile in self.taken:
                self._release(tile, self.taken.pop(tile))

    def _stage(self, tile: Tile, number: Index) -> Stage:
        return Stage(tile, self.tile_memories[tile], self.units.number(self.units.times(number, tile.length)))

    def _release(self, tile: Tile, stage: ir.Value) -> None:
        if tile in self.owed:
            self.build.write(self.owed[tile], self.units.add(stage, 1))
        elif not self.build.ended:
            self.rings[tile].call("release_by_plane", stage)

    def _pay(self) -> None:
        """Releases the stages that only finished batches have read."""
        build = self.build
        for tile, variable in self.owed.items():
            owed = build.read(variable)
            release = partial(self.rings[tile].call, "release_by_plane", build.apply("sub", owed, 1))
            self.units.when(build.apply("ne", owed, 0), release)
            build.write(variable, self.units.number(0))

    def leave(self, old: ir.Leave) -> None:
        for tile, stage in self.taken.items():
            if any(isinstance(each, ir.Scope) and each.label is old.label for each in self.facts.ancestors(tile.value)):
                self._release(tile, stage)
        super().leave(old)

    def rounds(self, loop: ir.For, start: ir.Value, end: ir.Value, step: ir.Value) -> None:
        build, parent, chain = self.build, self.facts.parent, self.schedule.chains.get(loop)
        early = {
            tile: memory
            for tile, memory in self.tile_memories.items()
            if tile.filling == "ahead" and parent[tile.value] is loop
        }
        overlapped = [each for each, plan in self.schedule.products.items() if plan.overlaps and parent[each] is loop]
        if early:
            self.aheads[loop] = Ahead(self.stager, loop, early, start, end, bool(overlapped))
        if overlapped:
            self.owed = {
                tile: build.declare("owed", self.units.number(0)) for tile in self.rings if parent[tile.value] is loop
            }

        def round_(counter: ir.Value) -> None:
            self.values[loop.counter], counter.name = counter, counter.name or loop.counter.name
            ahead.prefetch(self, self.library, loop, counter, end)
            with self._step(loop, None):
                self.block(loop.body)

        def rotated(chain: Chain) -> None:
            """The first round has no product to start from the one before, and the last leaves one."""
            fragments = Fragments(self.library, self.frames[chain.last.operands[0]])
            self.delayed = _Delayed(chain.last, fragments, build.declare("stage", self.units.number(0)))
            round_(start)
            build.count(
                build.select(*ahead.later_counter(self, loop, start, end, 1), end), end, step, loop.span, round_
            )
            self._start_delayed()
            self.settle()
            self.delayed = None

        if chain and chain.is_rotated:
            return self.units.when(build.apply("lt", start, end), partial(rotated, chain))
        if chain and self.turns:
            self.turns.take()
        build.count(start, end, step, loop.span, round_)
        if chain and self.turns:
            self.turns.give()
        if overlapped:
            for product in overlapped:
                self._sums_of(product).wait()
            self._pay()
            self.owed = {}
            for memory in early.values():
                self.units.touch(memory, "read", is_settled=True)

    @contextmanager
    def _step(self, loop: ir.Statement | None, part: Index | None) -> Iterator[None]:
        """Around a round or a part of one, whichever the loop's own ring goes by."""
        ring = self.aheads.get(loop)
        with ExitStack() as stack:
            if ring and (ring.parts > 1) == (part is not None):
                self.stages |= stack.enter_context(ring.step(part or 0))
            yield

    def _sums_of(self, product: blocks.Product) -> Sums:
        variable = self.schedule.products[product].destination
        sums = self.homes[variable] if variable else None
        assert isinstance(sums, Sums)
        return sums

    def _start_delayed(self) -> None:
        assert self.delayed
        product, plan = self.delayed.product, self.schedule.products[self.delayed.product]
        assert plan.tiles[1]
        right = Operand(
            self._stage(plan.tiles[1], self.build.read(self.delayed.stage)), int(untransposed(product.operands[1])[1])
        )
        products.start_wgmma(self.library, plan, self._sums_of(product), self.delayed.left, right, adds=True)
        self.delayed.is_running = True

    def settle(self, variable: ir.Variable | None = None) -> None:
        """Waits for a delayed product, or only if it is adding to this variable."""
        if not (self.delayed and self.delayed.is_running):
            return
        plan = self.schedule.products[self.delayed.product]
        if variable in (None, plan.destination) and plan.tiles[1]:
            self._sums_of(self.delayed.product).wait()
            self._release(plan.tiles[1], self.build.read(self.delayed.stage))
            self.delayed.is_running = False

    def storage(self, frame: Frame, element: Scalar, name: str | None, plan: Multiplication | None) -> Storage:
        """For a block that changes, or that this product is made in."""
        if plan and plan.engine != "registers":
            return Sums(self.library, frame, element, name, plan.engine == "wgmma")
        return self.units.storage(frame, element, name, changes=True)

    def assign(self, storage: Storage, node: ir.Value) -> None:
        """Leaves alone a block that is there already, since a wgmma may still be adding to it."""
        if self.stored.get(node) is not storage:
            storage.fill(self.lines(node, storage.frame))

    def multiplied(self, node: blocks.Product) -> Storage:
        units, plan, frame, (left, _, *addend) = (
            self.units,
            self.schedule.products[node],
            self.frames[node],
            node.operands,
        )
        delayed = self.delayed if self.delayed and self.delayed.product is node else None
        self.settle()
        sums = (
            self.homes[plan.destination] if plan.destination else self.storage(frame, element_of(node), node.name, plan)
        )
        if addend:
            self.assign(sums, addend[0])
        elif plan.engine != "wgmma":
            sums.fill(lambda *_: self.build.constant(sums.type, 0))
        held = None
        if not plan.tiles[0]:
            held = delayed.left if delayed else Fragments(self.library, self.frames[left])
            held.fill(self.elements(left, self.frames[left]))
        if delayed and plan.tiles[1]:
            self.build.write(delayed.stage, self.taken.pop(plan.tiles[1]))
            delayed.is_prepared = True
        elif not plan.chunk:
            units.loop(shape_of(left)[1], partial(self._outer_product, node, sums))
        elif plan.engine == "wgmma":
            self._wgmma(node, plan, sums, held)
        else:
            (units.repeat if held else units.loop)(
                -(-shape_of(left)[1] // plan.chunk), partial(self._part, node, sums, held)
            )
        return sums

    def _wgmma(self, node: blocks.Product, plan: Multiplication, sums: Storage, held: Fragments | None) -> None:
        assert isinstance(sums, Sums)
        operands, chain = self._operands(node, plan, 0), self.schedule.chains.get(self.facts.parent[node])
        turns = self.turns if chain else None
        if chain and turns and node is (chain.first if chain.is_rotated else chain.last):
            turns.take()
        products.start_wgmma(self.library, plan, sums, held or operands[0], operands[-1], len(node.operands) > 2)
        follows = bool(chain and self.delayed and self.delayed.is_prepared)
        if follows:
            self._start_delayed()
        if chain and turns and node is chain.first:
            turns.give()
        if plan.overlaps:
            self.library.call("hopper", "wait_for_batches", 1)
            self._pay()
        else:
            sums.wait(pending=int(follows))

    def _part(self, node: blocks.Product, sums: Storage, held: Fragments | None, part: Index) -> None:
        plan = self.schedule.products[node]
        with self._step(self.facts.parent[node], part):
            operands = self._operands(node, plan, part)
            if plan.engine == "registers":
                products.in_registers(self.units, plan, sums, *operands)
            else:
                assert isinstance(sums, Sums)
                first_k = part * plan.chunk if isinstance(part, int) else 0
                products.by_instruction(self.library, plan, sums, held or operands[0], operands[-1], first_k)

    def _operands(self, node: blocks.Product, plan: Multiplication, part: Index) -> list[Operand]:
        """Those in shared memory, ready to read."""
        units, operands, used, writes = self.units, [], 0, []
        for side, tile in enumerate(plan.tiles):
            if tile and tile.filling == "in parts":
                stage = Stage(tile, self.arenas[tile.element], units.number(used))
                self.stages[tile] = stage.part(units.number(units.times(part, plan.chunk)))
                writes.append(self.stager.begin(self.stages[tile]))
                used += tile.length
            if tile:
                operands.append(Operand(self.stages[tile], (1 - side) ^ untransposed(node.operands[side])[1]))
        if writes:
            units.touch(self.arenas[plan.element], "write")
        for write in writes:
            write()
        for is_settled in False, True:
            for operand in operands:
                if operand.stage.tile.filling != "stream":
                    units.touch(operand.stage.memory, "read", is_settled)
        return operands

    def _outer_product(self, node: blocks.Product, sums: Storage, k: Index) -> None:
        build, (rows, columns), one = self.build, sums.frame, Spread(start=self.units.number(k))
        with self.reloading():
            left = self.elements(node.operands[0], Frame(rows, one))
            right = self.elements(node.operands[1], Frame(one, columns))

        def added(i: Index, j: Index, _: int | None) -> ir.Value:
            factors = (build.cast(each, sums.element) for each in (left(i, 0, None), right(0, j, None)))
            term = build.apply("mul", *(self.units.splat(each, sums.frame.lanes) for each in factors))
            return build.apply("add", sums.line(i, j), term)

        sums.fill(added)
