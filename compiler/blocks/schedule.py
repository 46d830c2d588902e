"""Decides what a block kernel leaves open: units, frames, instructions, tiles, rings and the order of the blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import gcd, prod

from cubec.compiler import typed, types
from cubec.compiler.blocks import boxing, engines, pipelining
from cubec.compiler.blocks.arrangement import Arranger
from cubec.compiler.blocks.engines import GROUP_PLANES, MMA_SYNC, TILE
from cubec.compiler.blocks.facts import Facts, extents_of, untransposed
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.layouts import MINOR, Layouts
from cubec.compiler.blocks.tiles import Engine, Multiplication, Tile
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.passes.prune import reachable
from cubec.compiler.targets import Target

# Past this many values of one block in a unit, blocks are arrays in memory, and the code loops over them.
# Matrix instructions need registers, and are worth twice as many.
_MOST_UNROLLED = 128
# A plane's box for a store of sums: 16 rows of 128 bytes.
BOX_ROW_BYTES = 128
BOX_BYTES = TILE * BOX_ROW_BYTES
# For barriers, and for what generated helpers declare.
_RESERVED_BYTES = 512
# What a processor should have in flight to hide the memory's latency.
_RING_BYTES = 160 << 10
_MOST_STAGES = 8
_PARTIAL_WORDS = 128
# A round that loads this much keeps the memory busy by itself.
_MOST_PREFETCHED_BYTES = 24 << 10
# For a larger cube, a few more registers would cost much of a processor's units.
_MOST_UNITS_UNCAPPED = 256
# Registers of a unit that two products may hold at once, of the 232 that each of two groups has.
_MOST_IN_FLIGHT = 200
# With one group, so many cubes should share a processor, to cover one another's waits.
_SMALL_CUBES = 4
_MOST_SCRATCH_BYTES = 32 << 10
# What a unit may hold of the next part of its operands, beside its sums.
_HELD_BYTES = {"registers": 80, "instruction": 144}
# Past this many multiplications of a unit in one part, their operands take the registers of a second cube.
_MOST_UNROLLED_TERMS = 1024
# How much of k the products in plain registers take at a time.
REGISTER_DEPTH = 4


class _DoesNotFit(Exception):
    pass


def schedule(facts: Facts, kernel: typed.Kernel, target: Target) -> Schedule:
    """With the fastest instructions whose operands and sums fit."""
    faster: list[Engine] = ["wgmma", "instruction"] if "wgmma" in target.features else ["instruction"]
    for engine in faster:
        try:
            return Schedule(facts, kernel, target, engine)
        except _DoesNotFit:
            continue
    return Schedule(facts, kernel, target, "registers")


class Schedule:
    def __init__(self, facts: Facts, kernel: typed.Kernel, target: Target, engine: Engine) -> None:
        self.facts, self.target = facts, target
        self.instruction = None if engine == "registers" else engines.instruction_of(target)
        products = [each for each in facts.statements if isinstance(each, blocks.Product)]
        self.matrix = [each for each in products if engines.input_type(each, self.instruction)]
        if engine != "registers" and not self.matrix:
            raise _DoesNotFit
        self.held = self._held()
        self.layouts = Layouts(facts, self.held, self._feeds)
        arranger = Arranger(facts, self.layouts, target, self.instruction, self.matrix, engine == "wgmma")
        # Without the producer's.
        self.units, self.plane = arranger.arrange(kernel.hinted_units), arranger.plane
        self.frames = self.layouts.frames
        most = _MOST_UNROLLED * (2 if self.matrix else 1)
        self.is_rolled = target.is_cpu or any(frame.values > most for frame in self.frames.values())
        if self.is_rolled and self.matrix:
            raise _DoesNotFit

        self.tiles: list[Tile] = []
        self.products = {
            each: self._multiplication(each, engine if each in self.matrix else "registers") for each in products
        }
        self.partial_words = _PARTIAL_WORDS * any(isinstance(each, blocks.Reduce) for each in facts.statements)
        # Each array of partial results starts at a multiple of 16 bytes.
        self.free_bytes = target.shared_bytes - _RESERVED_BYTES - 8 * (self.units + self.partial_words)
        # The length of the memory that holds the tiles that are filled in parts, for each type.
        self.arenas: dict[types.Scalar, int] = {}
        self._fit(engine)
        # Those that go through boxes of shared memory.
        self.stores: list[blocks.Scatter] = []
        self.stores_by_tma: list[blocks.Scatter] = []
        self.boxes = 0
        self.chains: dict[ir.Statement | None, pipelining.Chain] = {}
        self.prefetched: list[blocks.Gather] = []
        self.transient = pipelining.transient(facts) if "ptx" in target.native_languages else []
        self._pipeline(kernel.hinted_stages)
        self.scratch_words = 2 * self.units + max(min(self.free_bytes, _MOST_SCRATCH_BYTES), 0) // 4
        self._order()

    @property
    def streams(self) -> list[Tile]:
        return [tile for tile in self.tiles if tile.filling == "stream"]

    @property
    def groups(self) -> int:
        return self.units // (GROUP_PLANES * self.plane)

    @property
    def cube_dim(self) -> int:
        """A producer is one plane, or a whole group where it must hand its registers to the others."""
        return self.units + (0 if not self.streams else self.plane * (GROUP_PLANES if self.groups > 1 else 1))

    def _held(self) -> set[ir.Value]:
        """What is computed in registers: all but what follows from positions, or only goes from memory to a product."""
        facts, held = self.facts, set[ir.Value]()
        for node in reversed(facts.statements):
            if not (isinstance(node, ir.Value) and (is_block(node) or isinstance(node, blocks.BlockOperation))):
                continue
            if not is_block(node) or not facts.is_pure(node):
                held.add(node)
            elif not facts.is_positional(node):
                for user in facts.users[node]:
                    is_addend = not isinstance(user, blocks.Product) or node in user.operands[2:]
                    if is_addend and (user in held or not isinstance(user, ir.Value)):
                        held.add(node)
        return held

    def _feeds(self, product: blocks.Product) -> bool:
        """Whether its left operand can stay in registers, if it is laid out as sums are."""
        left = product.operands[0]
        is_half = element_of(left) in (types.F16, types.BF16)
        return self.instruction is MMA_SYNC and is_half and not self.facts.is_pure(left)

    def _multiplication(self, product: blocks.Product, engine: Engine) -> Multiplication:
        instruction, frame = self.instruction, self.frames[product]
        element, step = element_of(product), REGISTER_DEPTH
        if engine != "registers" and instruction:
            element = engines.input_type(product, instruction, engine == "wgmma") or element
            step = engines.depth(instruction, element)
        depth = shape_of(product.operands[0])[1]
        plan = Multiplication(engine, element, step, depth + -depth % step, [])
        stays = engine != "registers" and self._feeds(product)
        stays = stays and self.frames[product.operands[0]] == Frame(frame.rows, MMA_SYNC.spread(depth, 1, (1, 1)))
        plan.tiles = [None if stays else self._tile(product, plan, 0), self._tile(product, plan, 1)]
        following = self.facts.home[product][self.facts.place[product] + 1 :][:1]
        if self.facts.users[product] == following and isinstance(write := following[0], ir.Write):
            factors = [untransposed(each)[0] for each in product.operands[:2]]
            is_factor = any(isinstance(each, ir.Read) and each.variable is write.variable for each in factors)
            plan.destination = write.variable if self.frames[write.variable] == frame and not is_factor else None
        return plan

    def _tile(self, product: blocks.Product, plan: Multiplication, side: int, is_own: bool = False) -> Tile:
        value, is_turned = untransposed(product.operands[side])
        k_axis, across = (1 - side) ^ is_turned, self.frames[product][side]
        if plan.engine == "registers" or not self.instruction:
            inner = 1 - k_axis if side else self.natural_axis(value)
            padding = self.target.vector_bytes // plan.element.size
        else:
            inner = self.natural_axis(value) if engines.reads_across_k(self.instruction, plan.element) else k_axis
            padding = 0 if plan.engine == "wgmma" else engines.tile_lanes(self.instruction, plan.element)
        key = value, plan.element, inner, padding
        tile = next((each for each in self.tiles if (each.value, each.element, each.inner, each.padding) == key), None)
        if tile is None or is_own:
            self.tiles.append(tile := Tile(value, plan.element, inner, padding=padding))
        shape = (across.padded, plan.chunk) if k_axis else (plan.chunk, across.padded)
        # A row is whole lines, so that each starts at a multiple of one.
        grain = padding or 1
        tile.shape = _pair(
            [
                max(old, new + -new % (grain if axis == inner else 1))
                for axis, (old, new) in enumerate(zip(tile.shape, shape, strict=True))
            ]
        )
        if plan.engine == "wgmma":
            # Each wgmma's part of a row that runs across k starts a column of the tile.
            run = plan.chunk if inner == k_axis else across.registers * 8 if side else GROUP_PLANES * TILE
            tile.swizzle = gcd(tile.swizzle or 128, run * plan.element.size, tile.shape[inner] * plan.element.size)
        tile.k_axis = k_axis
        tile.users.append(product)
        return tile

    def natural_axis(self, value: ir.Value) -> int:
        """The one along which it is cheapest to copy."""
        if not self.facts.is_pure(value):
            axes = self.layouts.axes[value]
            return 0 if axes[0] and axes[0].leader.role == MINOR else 1
        if isinstance(value, blocks.Transpose):
            return 1 - self.natural_axis(value.operand)
        if isinstance(value, blocks.Gather):
            return (self.facts.run_of(value) or (1,))[0]
        loaded = [each for each in value.inputs if min(shape_of(each)) > 1 and not self.facts.is_positional(each)]
        return self.natural_axis(loaded[0]) if loaded else 1

    def bytes_of(self, tile: Tile) -> int:
        """Of one stage."""
        return tile.length * max(tile.element.size, self.target.least_cell_bytes)

    def _fit(self, engine: Engine) -> None:
        """If the tiles do not fit whole, each product takes its operands a part of k at a time."""
        if engine != "wgmma":
            self._split_for_ring()
        if (needed := sum(map(self.bytes_of, self.tiles))) <= self.free_bytes:
            self.free_bytes -= needed
            return
        if engine == "wgmma":
            raise _DoesNotFit
        room = self.free_bytes // len({plan.element for plan in self.products.values()})
        self.tiles = []
        for product, plan in self.products.items():
            for tiles in self._parts(product, plan):
                if sum(map(self.bytes_of, tiles)) <= room:
                    break
            else:
                if engine != "registers":
                    raise _DoesNotFit
                # Not even that fits, so it is a sum of outer products.
                plan.chunk, tiles = 0, []
            for tile in tiles:
                tile.filling = "in parts"
            self.arenas[plan.element] = max(self.arenas.get(plan.element, 0), sum(tile.length for tile in tiles))
        least = self.target.least_cell_bytes
        self.free_bytes -= sum(length * max(element.size, least) for element, length in self.arenas.items())

    def _parts(self, product: blocks.Product, plan: Multiplication) -> Iterator[list[Tile]]:
        """Gives the product tiles of its own, for smaller and smaller parts of k."""
        depth = shape_of(product.operands[0])[1]
        depth += -depth % plan.step
        for chunk in (size for size in range(depth, 0, -plan.step) if depth % size == 0):
            plan.chunk, self.tiles = chunk, []
            plan.tiles = [each and self._tile(product, plan, side, is_own=True) for side, each in enumerate(plan.tiles)]
            tiles, self.tiles = self.tiles, []
            for tile in tiles:
                tile.parts = depth // chunk
            yield tiles

    def _split_for_ring(self) -> None:
        """A loop's only product takes k in parts, if then the next part can load while this one is multiplied."""
        if len(self.products) != 1 or len(self.tiles) < 2 or self.target.is_cpu:
            return
        facts, ((product, plan),) = self.facts, self.products.items()
        if not all(
            facts.parent[tile.value] is facts.parent[product] and pipelining.can_run_ahead(facts, tile.value)
            for tile in self.tiles
        ):
            return
        for tiles in self._parts(product, plan):
            held = sum(tile.length * tile.element.size for tile in tiles if not self._is_copied_early(tile))
            if plan.engine == "registers" and plan.chunk * self.frames[product].values > _MOST_UNROLLED_TERMS:
                continue
            if 2 * sum(map(self.bytes_of, tiles)) <= self.free_bytes and held <= _HELD_BYTES[plan.engine] * self.units:
                for tile in tiles:
                    tile.filling = "ahead"
                self.tiles = tiles
                return
        self.tiles = next(self._parts(product, plan))

    def _pipeline(self, hint: int) -> None:
        facts = self.facts
        for tile in self.tiles:
            if self._can_stream(tile):
                tile.filling = "stream"
            elif tile.parts == 1 and self.can_run_ahead(tile):
                tile.filling = "ahead"
        stores = [each for each in facts.statements if isinstance(each, blocks.Scatter) and self._can_drain(each)]
        ringed = [tile for tile in self.tiles if tile.filling != "at once" and facts.loops(tile.value)]
        stage, boxes = sum(map(self.bytes_of, ringed)), self.units // self.plane * BOX_BYTES
        spare = self.free_bytes - (min(self.free_bytes // 4, 8 << 10) if self.layouts.has_conversions else 0)
        if stores and spare >= stage + boxes:
            self.stores, self.stores_by_tma, self.boxes = stores, list(filter(self._can_send, stores)), 1
        spare -= self.boxes * boxes
        if stage:
            usual = -(-_RING_BYTES // stage) if self.streams else 3 if "async_copy" in self.target.features else 2
            # Where a second cube would not fit anyway, wgmma can use more, since two stages are being read.
            if ringed[0].swizzle and 2 * usual * stage > self.target.shared_bytes:
                usual = max(usual, -(-_RING_BYTES // stage))
            if self.streams and self.groups == 1:
                used = self.target.shared_bytes - spare - stage
                usual = min(usual, max((self.target.shared_bytes // _SMALL_CUBES - used) // stage, 3))
            stages = max(min(hint or max(usual, 2), _MOST_STAGES, 1 + spare // stage), 1)
            # Tiles that are split for a ring have room for two stages.
            stages = max(stages, *(min(tile.parts, 2) for tile in ringed))
            for tile in ringed:
                tile.stages = stages
                tile.filling = "at once" if stages == 1 and tile.filling == "ahead" else tile.filling
            spare -= (stages - 1) * stage
            self.free_bytes -= (stages - 1) * stage
        self.boxes *= 2 if self.stores_by_tma and spare >= boxes else 1
        self.free_bytes -= self.boxes * boxes
        for loop in dict.fromkeys(facts.parent[product] for product in self.products):
            for product in pipelining.overlapping(facts, self.products, loop):
                self.products[product].overlaps = True
            inside = [each for each in self.products if facts.parent[each] is loop]
            live = (
                sum(self.frames[each].values for each in inside) + max(self.frames[each].values for each in inside) // 2
            )
            has_registers = self.groups < 3 and live <= _MOST_IN_FLIGHT
            if chain := pipelining.chain(facts, self.products, loop, has_registers, self.layouts.has_conversions):
                self.chains[loop] = chain
        if "async_copy" in self.target.features and not self.products:
            self.prefetched = [
                each
                for each in facts.statements
                if isinstance(each, blocks.Gather) and self._is_worth_prefetching(each)
            ]

    def _is_worth_prefetching(self, load: blocks.Gather) -> bool:
        # A request for each element costs more than it saves.
        if load not in self.held or load in self.transient or self.frames[load].lanes == 1:
            return False
        # What several cubes load is in the cache already, and their requests would queue for the same lines.
        if _axes_in(self.facts.slice([load])) != _axes_in(self.facts.statements):
            return False
        size = prod(shape_of(load)) * element_of(load).size
        return size <= _MOST_PREFETCHED_BYTES and pipelining.can_run_ahead(self.facts, load)

    def _can_stream(self, tile: Tile) -> bool:
        value, facts = tile.value, self.facts
        if not (tile.swizzle and isinstance(value, blocks.Gather) and self.is_copy(tile)):
            return False
        # A box would bring data where a product needs zeros.
        if any(shape_of(user.operands[0])[1] != self.products[user].chunk for user in tile.users):
            return False
        return bool(boxing.of_tile(facts, tile)) and all(map(facts.is_foreseeable, facts.slice([value]) - {value}))

    def is_copy(self, tile: Tile) -> bool:
        """Whether the tile has the bits of a buffer that nothing writes, and zeros outside it."""
        value = tile.value
        if not (isinstance(value, blocks.Gather) and self.facts.is_pure(value) and element_of(value) is tile.element):
            return False
        return blocks.is_zero(value.fill)

    def _is_copied_early(self, tile: Tile) -> bool:
        """Whether `cp.async` is likely to fill it, so that no registers hold it on the way."""
        if not ("async_copy" in self.target.features and self.is_copy(tile) and isinstance(tile.value, blocks.Gather)):
            return False
        return self.facts.alignment(tile.value) * tile.element.size >= 4 and self.natural_axis(tile.value) == tile.inner

    def can_run_ahead(self, tile: Tile) -> bool:
        is_small = tile.length <= 64 * self.units or self._is_copied_early(tile)
        return is_small and not self.target.is_cpu and pipelining.can_run_ahead(self.facts, tile.value)

    def _can_drain(self, scatter: blocks.Scatter) -> bool:
        """Whether it writes sums, in whole boxes whose rows lie along the buffer's."""
        facts, frame, (rows, columns) = self.facts, self.frames[scatter], extents_of(scatter)
        size, run = element_of(scatter.value).size, facts.run_of(scatter)
        if "tma" not in self.target.features or not self.matrix or size not in (2, 4):
            return False
        if not (run and run[0] == 1 and all(map(facts.is_positional, scatter.indices))):
            return False
        is_sums = frame.rows.digits[:2] == MMA_SYNC.rows and frame.columns.digits[:1] == MMA_SYNC.columns[:1]
        width = BOX_ROW_BYTES // size
        return (
            is_sums and frame.lanes == 2 and rows % TILE == columns % width == frame.columns.registers * 8 % width == 0
        )

    def boxing_of(self, scatter: blocks.Scatter) -> boxing.Boxing | None:
        return boxing.of_access(self.facts, scatter, 1, [TILE], BOX_ROW_BYTES // element_of(scatter.value).size)

    def _can_send(self, scatter: blocks.Scatter) -> bool:
        """Whether TMA can write its boxes. Nothing would order that with another access to the same buffer."""
        return not scatter.adds and self.facts.is_only_use(scatter) and bool(self.boxing_of(scatter))

    def _loads_round_by_round(self) -> bool:
        """Unless told that one resident cube will do, ptxas saves registers by waiting for each load in turn."""
        if self.products or self.units > _MOST_UNITS_UNCAPPED:
            return False
        return any(isinstance(each, blocks.Gather) and self.facts.loops(each) for each in self.facts.statements)

    def _order(self) -> None:
        """Where every block is equal work, cubes stay resident, and the next block loads while one is being stored."""
        facts = self.facts

        def sources(node: object) -> list[object]:
            if isinstance(node, ir.Read):
                return [*facts.writers[node.variable]]
            assert isinstance(node, ir.Statement)
            return [facts.loop_of[node]] if isinstance(node, ir.Counter) and node in facts.loop_of else [*node.inputs]

        loops = {loop for product in self.products for loop in facts.loops(product)}
        bounds = reachable(loops, sources)
        self.is_uneven = any(isinstance(each, ir.Loop | blocks.BlockNumber | ir.Load) for each in bounds)
        used = self.target.shared_bytes - self.free_bytes
        together = 2 if self.groups == 1 and 2 * used <= self.target.shared_bytes else 1
        # Handing registers over needs their count to be capped.
        self.resident = together if self.streams else 1 if self._loads_round_by_round() else 0
        self.resident_cubes = self.target.processors * together if self.streams and not self.is_uneven else 0
        # Blocks go in bands, so that those that run together share the operands that follow each axis.
        looped = [
            tile.value for plan in self.products.values() for tile in plan.tiles if tile and facts.loops(tile.value)
        ]
        axes = _axes_in(reachable(looped, sources))
        self.band = 8 if self.is_uneven else 16 if len(axes) > 1 and not self.target.is_cpu else 1


def _axes_in(nodes: Iterable[object]) -> set[int]:
    """The axes of the launch whose block numbers are among these."""
    return {each.axis for each in nodes if isinstance(each, blocks.BlockNumber)}


def _pair(sizes: list[int]) -> tuple[int, int]:
    return sizes[0], sizes[1]
