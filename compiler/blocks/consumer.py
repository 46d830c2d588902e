"""Rewrites a block kernel's statements for the units that hold its blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

from cubec.compiler import types
from cubec.compiler.blocks import division, exchange, masks, products, reductions
from cubec.compiler.blocks.facts import extents_of, untransposed
from cubec.compiler.blocks.frames import Frame, Spread
from cubec.compiler.blocks.library import Library
from cubec.compiler.blocks.products import Operand, Sums
from cubec.compiler.blocks.schedule import Multiplication
from cubec.compiler.blocks.staging import Stage, Stager
from cubec.compiler.blocks.streams import Cursors, Drain, Ring
from cubec.compiler.blocks.tiles import Tile
from cubec.compiler.blocks.units import Barrier, Index, Storage
from cubec.compiler.blocks.values import Evaluator
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of


class Consumer(Evaluator):
    def __init__(self, library: Library, memories: dict[Tile, ir.Memory], rings: dict[Tile, Ring]) -> None:
        super().__init__(library.units)
        self.library, self.tile_memories, self.rings = library, memories, rings
        self.stager, self.frames = Stager(self, library), self.schedule.frames
        self.cursors = Cursors(library, rings)
        self.drain = Drain(self, library) if self.schedule.stores else None
        self.arenas = {
            each: ir.Memory(f"tiles_{each}", "shared", each, length) for each, length in self.schedule.arenas.items()
        }
        self.homes: dict[ir.Variable, Storage] = {}
        self.stages: dict[Tile, Stage] = {}
        # The stages of rings that this plane has not released yet.
        self.taken: dict[Tile, ir.Value] = {}
        # In a loop whose products overlap: for each ring, one more than the stage that a batch may still read, or 0.
        self.owed: dict[Tile, ir.Variable] = {}
        self.is_lazy, self.last_use = cache(self._is_lazy), cache(self._last_use)
        self.tiles_of: dict[ir.Statement, list[Tile]] = defaultdict(list)
        self.releases: dict[ir.Statement, list[Tile]] = defaultdict(list)
        for tile in self.schedule.tiles:
            self.tiles_of[tile.value].append(tile)
            if tile in rings:
                last = max(
                    (self.facts.beside(user, tile.value) for user in tile.users), key=self.facts.place.__getitem__
                )
                self.releases[last].append(tile)

    def _is_lazy(self, node: ir.Statement) -> bool:
        """Whether each of its elements is computed where its one user needs it, and never kept."""
        if isinstance(node, blocks.Transpose):
            return True
        if not (isinstance(node, ir.Value) and is_block(node) and node in self.schedule.held) or node in self.tiles_of:
            return False
        is_load = isinstance(node, blocks.Gather) and self.schedule.is_rolled and self.facts.is_pure(node)
        users = self.facts.users[node]
        if not ((is_load or isinstance(node, ir.Operation)) and len(users) == 1):
            return False
        if self._kept_side(node) or self._divides(node):
            return False
        user = users[0]
        if self.facts.home[user] is not self.facts.home[node] or isinstance(user, blocks.Transpose):
            return False
        if isinstance(user, blocks.Product):
            return node not in user.operands[:2] and node.type == user.type
        if isinstance(user, blocks.BlockAccess) and node in user.indices:
            return False
        return isinstance(user, blocks.Reduce) or not isinstance(user, ir.Value) or extents_of(user) == shape_of(node)

    def _kept_side(self, node: ir.Value) -> int | None:
        return None if self.schedule.is_rolled else masks.kept_side(self.facts, node, self.frames[node])

    def _divides(self, node: ir.Value) -> bool:
        """Whether it takes the exact short way, which needs a fused `fma` that costs no more than a product."""
        is_exact = isinstance(node, ir.Operation) and not node.fast_math
        is_suited = not (self.schedule.is_rolled or self.units.target.reassociates_floats)
        return is_exact and is_suited and division.shares_divisor(node, self.frames[node])

    def _last_use(self, node: ir.Value) -> int:
        """The place in its block of the last statement that may read its registers."""
        facts, last = self.facts, self.facts.place[node]
        for user in facts.users[node]:
            is_beside = facts.home[user] is facts.home[node]
            last = max(
                last, self.last_use(user) if is_beside and self.is_lazy(user) else facts.place[facts.beside(user, node)]
            )
        return last

    def block(self, block: ir.Block) -> None:
        if self.is_in_region:
            return super().block(block)
        for statement in block:
            if self.build.ended:
                return
            self.units.span = getattr(statement, "span", self.units.span)
            if statement in self.schedule.held:
                self._compute(statement)
            elif not (isinstance(statement, ir.Value) and is_block(statement)):
                super().block([statement])
            for tile in self.tiles_of.get(statement, ()):
                self._fill(tile)
            for tile in self.releases.get(statement, ()):
                self._release(tile, self.taken.pop(tile))

    def _compute(self, node: ir.Statement) -> None:
        assert isinstance(node, ir.Value)
        if self.is_lazy(node):
            return
        units, frame = self.units, self.frames[node]
        for access in ir.walk([node]):
            if isinstance(access, ir.Access | blocks.BlockAccess) and node not in self.schedule.stores:
                self._touch(access)
        match node:
            case blocks.Scatter():
                self._scatter(node, frame)
            case blocks.Each() if not node.results:
                elements = self.region(node, frame)
                units.each(frame, lambda i, j: elements(i, j, None))
            case blocks.Reduce():
                whole, axes = self.frames[node, "operand"], (0, 1) if node.axis is None else (node.axis,)
                result = reductions.reduce(
                    units, node.operation, self.elements(node.operand, whole), whole, axes, element_of(node)
                )
                if is_block(node):
                    self.stored[node] = result
                else:
                    self.values[node] = result.get(0, 0)
            case blocks.Scan():
                self.stored[node] = reductions.scan(
                    units, self.elements(node.operand, frame), frame, node.axis, element_of(node), node.name
                )
            case blocks.Product():
                self.stored[node] = self._product(node, self.schedule.products[node])
            case ir.Read():
                self.stored[node] = self._read(node)
            case ir.Operation() if side := self._kept_side(node):
                self.stored[node] = self._masked(node, frame, side)
            case ir.Operation() if self._divides(node):
                dividends, divisors = self.lines(node.operands[0], frame), self.elements(node.operands[1], frame)
                self.stored[node] = division.divide(units, dividends, divisors, frame, node.name)
            case _:
                elements = self.region(node, frame) if isinstance(node, blocks.Each) else self.computed(node, frame)
                self.stored[node] = units.kept(frame, element_of(node), elements, node.name)

    def _touch(self, access: ir.Access | blocks.BlockAccess) -> None:
        if access.memory.space != "buffer" or access.memory not in self.facts.written:
            return
        if isinstance(access, ir.Load | blocks.Gather):
            return self.units.touch(access.memory, "read")
        adds = isinstance(access, blocks.Scatter) and access.adds
        self.units.touch(access.memory, "add" if adds else "write")

    def _scatter(self, node: blocks.Scatter, frame: Frame) -> None:
        elements, accessor = self.lines(node.value, frame), self.accessor(node, frame)
        if self.drain and node in self.schedule.stores:
            self.drain.store(node, frame, elements, partial(accessor.scatter, elements, False))
        else:
            accessor.scatter(elements, node.adds)

    def _masked(self, node: ir.Operation, frame: Frame, side: int) -> Storage:
        operands = [self.lines(each, frame) for each in node.operands]
        result = self.units.kept(frame, element_of(node), operands[side], node.name, changes=True)
        operands[side] = result.get

        def select() -> None:
            result.fill(lambda i, j, _: self.build.apply("select", *(each(i, j, None) for each in operands)))

        is_skipped = masks.is_always(self, node.operands[0], frame, side == 1)
        if self.schedule.matrix:
            # A branch that a whole plane takes lets the compiler keep what is common to it in uniform registers.
            is_skipped = self.build.emit(ir.Collective(types.BOOL, "plane_all", (is_skipped,), self.units.span))
        self.units.when(self.build.apply("not", is_skipped), select)
        return result

    # Variables

    def _storage(self, frame: Frame, element: types.Scalar, name: str | None, plan: Multiplication | None) -> Storage:
        if plan and plan.engine != "registers":
            return Sums(self.library, frame, element, name, plan.engine == "wgmma")
        return self.units.storage(frame, element, name, changes=True)

    def declare(self, old: ir.Declare) -> None:
        if not is_block(old.value):
            return super().declare(old)
        variable, frame = old.variable, self.frames[old.variable]
        plans = (
            plan
            for plan in self.schedule.products.values()
            if plan.destination is variable and plan.engine != "registers"
        )
        self.homes[variable] = self._storage(frame, element_of(old.value), variable.name, next(plans, None))
        self.homes[variable].fill(self.elements(old.value, frame))

    def write(self, old: ir.Write) -> None:
        if not is_block(old.value):
            return super().write(old)
        self.homes[old.variable].fill(self.elements(old.value, self.frames[old.variable]))

    def _read(self, node: ir.Read) -> Storage:
        """The variable's own registers, unless they change while this value is still needed."""
        facts, home, last = self.facts, self.homes[node.variable], self.last_use(node)
        for writer in facts.writers[node.variable]:
            around = next(
                (each for each in (writer, *facts.ancestors(writer)) if facts.home[each] is facts.home[node]), None
            )
            if around and facts.place[node] < facts.place[around] <= last - (around is writer):
                return self.units.kept(home.frame, home.element, home.get, node.name)
        return home

    # Scalars in buffers: the first unit writes for all

    def load(self, old: ir.Load) -> ir.Value | None:
        if not self.is_in_region:
            self._touch(old)
        return super().load(old)

    def guard(self, old: ir.Access) -> ir.Value:
        if self.is_in_region or isinstance(old, ir.Load) or old.memory.space != "buffer":
            return super().guard(old)
        self._touch(old)
        return self.units.all_of(super().guard(old), self.units.is_first)

    def atomic(self, old: ir.Atomic) -> ir.Value | None:
        result = super().atomic(old)
        return (
            exchange.from_first(self.units, result)
            if result and self.facts.users[old] and not self.is_in_region
            else result
        )

    # Control flow

    def _agree_on(self, old: ir.If | ir.For) -> None:
        """A driver cannot tell that every unit got the same from a reduction, or from memory that changes."""
        if not self.units.target.checks_uniformity or self.is_in_region:
            return
        for value in old.inputs:
            if not all(map(self.facts.is_foreseeable, self.facts.slice([value]))):
                self.values[value] = self.build.emit(
                    ir.Collective(value.type, "cube_uniform", (self.value(value),), old.span)
                )

    def branch(self, old: ir.If) -> None:
        earlier = self.value(old.condition)
        self._agree_on(old)
        super().branch(old)
        self.values[old.condition] = earlier

    def leave(self, old: ir.Leave) -> None:
        for tile, stage in self.taken.items():
            if any(isinstance(each, ir.Scope) and each.label is old.label for each in self.facts.ancestors(tile.value)):
                self._release(tile, stage)
        super().leave(old)

    def count(self, old: ir.For) -> None:
        if self.is_in_region:
            return super().count(old)
        build, earlier = self.build, self.all(old.inputs)
        self._agree_on(old)
        (start, end, step), ahead = (
            self.all(old.inputs),
            [tile for tile in self.schedule.tiles if tile.filling == "ahead" and self.facts.parent[tile.value] is old],
        )
        self.values.update(zip(old.inputs, earlier, strict=True))
        overlapped = [
            product
            for product, plan in self.schedule.products.items()
            if plan.overlaps and self.facts.parent[product] is old
        ]
        owed = {
            tile: build.declare("owed", self.units.number(0))
            for tile in self.rings
            if overlapped and self.facts.parent[tile.value] is old
        }
        self.owed |= owed
        begin_round = self._run_ahead(old, ahead, start, end) if ahead else None

        def fill(counter: ir.Counter) -> None:
            counter.name = old.counter.name
            end_round = begin_round(counter) if begin_round else None
            self.values[old.counter] = counter
            self.block(old.body)
            if end_round and not build.ended:
                end_round()

        build.count(start, end, step, old.span, fill)
        for product in overlapped:
            sums = self.stored[product]
            assert isinstance(sums, Sums)
            sums.wait()
        self._pay()
        self.owed = {tile: stage for tile, stage in self.owed.items() if tile not in owed}

    # Tiles

    def _fill(self, tile: Tile) -> None:
        if tile.filling == "stream":
            self.taken[tile], cursor = self.cursors.next(tile)
            self.rings[tile].call("wait_until_full", cursor)
            self.stages[tile] = self._stage(tile, self.taken[tile])
        elif tile.filling == "at once":
            self.stages[tile] = self._stage(tile, 0)
            self.stager.fill(self.stages[tile])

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

    def _run_ahead(
        self, loop: ir.For, tiles: list[Tile], start: ir.Value, end: ir.Value
    ) -> Callable[[ir.Value], Callable[[], None]]:
        """Fills the stages of the first rounds. Each round then fills the stage that the round before it read."""
        units, build, depth = self.units, self.build, tiles[0].stages - 1
        slot, copies = build.declare("stage", units.number(0)), "async_copy" in units.target.features

        def begin(counter: ir.Value, rounds: int, number: Index) -> list[Callable[[], None]]:
            """For the round this far after `counter`. Past the end it reads this one's again, which is harmless."""
            distance = build.apply("mul", self.value(loop.step), rounds)
            left, unsigned = build.apply("sub", end, counter), types.UNSIGNED[element_of(counter).bits]
            exists = build.apply("gt", build.cast(left, unsigned), build.cast(distance, unsigned))
            self.values[loop.counter], writes = build.select(exists, build.apply("add", counter, distance), counter), []
            for tile in tiles:
                Evaluator.block(
                    self,
                    [
                        each
                        for each in self.schedule.round_slice(tile)
                        if not (isinstance(each, ir.Value) and is_block(each))
                    ],
                )
                if copier := self.stager.copier(stage := self._stage(tile, number)):
                    units.when(exists, copier)
                else:
                    writes.append(self.stager.begin(stage, is_early=True))
            if copies:
                self.library.call("ampere", "commit_copies")
            return writes

        def first_rounds() -> None:
            for tile in tiles:
                units.touch(self.tile_memories[tile], "write")
            for number in range(depth):
                for write in begin(start, number, number):
                    write()

        def begin_round(counter: ir.Value) -> Callable[[], None]:
            if copies:
                self.library.call("ampere", "wait_for_copies", depth - 1)
            self.stager.publish(max(tiles, key=lambda tile: tile.swizzle))
            build.emit(Barrier())
            now = build.read(slot)
            writes = begin(counter, depth, build.apply("rem", units.add(now, depth), depth + 1))
            self.stages |= {tile: self._stage(tile, now) for tile in tiles}

            def end_round() -> None:
                for write in writes:
                    write()
                build.write(slot, build.apply("rem", units.add(now, 1), depth + 1))

            return end_round

        units.when(build.apply("lt", start, end), first_rounds)
        return begin_round

    # Products

    def _product(self, node: blocks.Product, plan: Multiplication) -> Storage:
        units, frame, (left, _, *addend) = self.units, self.frames[node], node.operands
        start = self.lines(addend[0], frame) if addend else None
        sums = (
            self.homes[plan.destination]
            if plan.destination
            else self._storage(frame, element_of(node), node.name, plan)
        )
        if start or plan.engine != "wgmma":
            sums.fill(start or (lambda *_: self.build.constant(sums.type, 0)))
        if not plan.chunk:
            units.loop(shape_of(left)[1], partial(self._outer_product, node, sums))
            return sums
        held = (
            None
            if plan.tiles[0]
            else products.fragments(self.library, self.elements(left, self.frames[left]), self.frames[left])
        )

        def multiply(part: Index) -> None:
            operands = self._operands(node, plan, units.number(units.times(part, plan.chunk)))
            if not isinstance(sums, Sums) or plan.engine == "registers":
                products.in_registers(units, plan, sums, *operands)
            elif plan.engine == "wgmma":
                products.start_wgmma(self.library, plan, sums, held or operands[0], operands[-1], bool(addend))
            else:
                products.by_instruction(
                    self.library,
                    plan,
                    sums,
                    held or operands[0],
                    operands[-1],
                    part * plan.chunk if isinstance(part, int) else 0,
                )

        (units.repeat if held else units.loop)(-(-shape_of(left)[1] // plan.chunk), multiply)
        if plan.overlaps:
            self.library.call("hopper", "wait_for_batches", 1)
            self._pay()
        elif isinstance(sums, Sums) and plan.engine == "wgmma":
            sums.wait()
        return sums

    def _operands(self, node: blocks.Product, plan: Multiplication, first_k: ir.Value) -> list[Operand]:
        """Those in shared memory, ready to read."""
        operands, used, parts = [], 0, []
        for side, tile in enumerate(plan.tiles):
            if tile:
                k_axis = (1 - side) ^ untransposed(node.operands[side])[1]
                if tile.filling == "in parts":
                    starts = (None, first_k) if k_axis else (first_k, None)
                    self.stages[tile] = Stage(tile, self.arenas[tile.element], self.units.number(used), starts)
                    parts.append(self.stager.begin(self.stages[tile]))
                    used += tile.length
                operands.append(Operand(self.stages[tile], k_axis))
        if parts:
            self.units.touch(self.arenas[plan.element], "write")
        for write in parts:
            write()
        for operand in operands:
            if operand.stage.tile.filling != "stream":
                self.units.touch(operand.stage.memory, "read")
        return operands

    def _outer_product(self, node: blocks.Product, sums: Storage, k: Index) -> None:
        build, (rows, columns), lanes = self.build, sums.frame, sums.frame.lanes
        one = Spread(start=self.units.number(k))
        with self.reloading():
            left, right = (
                self.elements(node.operands[0], Frame(rows, one)),
                self.elements(node.operands[1], Frame(one, columns)),
            )

        def added(i: Index, j: Index, _: int | None) -> ir.Value:
            factors = (
                self.units.splat(build.cast(each, sums.element), lanes)
                for each in (left(i, 0, None), right(0, j, None))
            )
            return build.apply("add", sums.line(i, j), build.apply("mul", *factors))

        sums.fill(added)
