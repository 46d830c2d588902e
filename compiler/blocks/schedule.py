"""Decides what a block kernel leaves open: units, frames, instructions, tiles, rings and the order of the blocks."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import Literal

from cubec.compiler import typed, types
from cubec.compiler.blocks import engines
from cubec.compiler.blocks.arrangement import Arranger
from cubec.compiler.blocks.engines import GROUP_PLANES, MMA_SYNC, TILE
from cubec.compiler.blocks.facts import Facts, extents_of, followed_axis, moved_by, untransposed
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.layouts import MINOR, Layouts
from cubec.compiler.blocks.tiles import PIECE_BYTES, Tile
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.passes.prune import reachable
from cubec.compiler.targets import Target

Engine = Literal["wgmma", "instruction", "registers"]
# Past this many values of one block in a unit, blocks are arrays in memory, and the code loops over them.
_MOST_UNROLLED = 256
# A plane's box for a TMA store: 16 rows of 128 bytes.
BOX_ROW_BYTES = 128
_BOX_BYTES = TILE * BOX_ROW_BYTES
# For barriers, and for what generated helpers declare.
_RESERVED_BYTES = 512
# What a processor should have in flight to hide the memory's latency.
_RING_BYTES = 160 << 10
_MOST_STAGES = 8
_MOST_SCRATCH_BYTES = 32 << 10
# How much of k the products in plain registers take at a time.
REGISTER_DEPTH = 4


@dataclass
class Multiplication:
    engine: Engine
    element: types.Scalar
    # How much of k one instruction takes, and how much is in the tiles at a time.
    step: int
    chunk: int
    # The left one is None if it stays in registers.
    tiles: list[Tile | None]
    # The variable that the sums are made in.
    destination: ir.Variable | None = None
    # Whether it is still under way when the next round of its loop starts.
    overlaps: bool = False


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
        self.is_rolled = target.is_cpu or any(frame.values > _MOST_UNROLLED for frame in self.frames.values())
        if self.is_rolled and self.matrix:
            raise _DoesNotFit

        self.tiles: list[Tile] = []
        self.products = {
            each: self._multiplication(each, engine if each in self.matrix else "registers") for each in products
        }
        self.free_bytes = target.shared_bytes - _RESERVED_BYTES - 8 * self.units
        # The length of the memory that holds the tiles that are filled in parts, for each type.
        self.arenas: dict[types.Scalar, int] = {}
        self._fit(engine)
        self.stores: list[blocks.Scatter] = []
        self.boxes = 0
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
            element = engines.input_type(product, instruction) or element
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
        if (needed := sum(map(self.bytes_of, self.tiles))) <= self.free_bytes:
            self.free_bytes -= needed
            return
        if engine == "wgmma":
            raise _DoesNotFit
        room = self.free_bytes // len({plan.element for plan in self.products.values()})
        self.tiles = []
        for product, plan in self.products.items():
            whole = plan.chunk
            for plan.chunk in (size for size in range(whole, 0, -plan.step) if whole % size == 0):  # noqa: B020
                plan.tiles = [
                    each and self._tile(product, plan, side, is_own=True) for side, each in enumerate(plan.tiles)
                ]
                tiles, self.tiles = self.tiles, []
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

    def _pipeline(self, hint: int) -> None:
        facts = self.facts
        for tile in self.tiles:
            if self._can_stream(tile):
                tile.filling = "stream"
            elif self.can_run_ahead(tile):
                tile.filling = "ahead"
        stores = [each for each in facts.statements if isinstance(each, blocks.Scatter) and self._can_store(each)]
        ringed = [tile for tile in self.tiles if tile.filling != "at once" and facts.loops(tile.value)]
        stage, boxes = sum(map(self.bytes_of, ringed)), self.units // self.plane * _BOX_BYTES
        spare = self.free_bytes - (min(self.free_bytes // 4, 8 << 10) if self.layouts.has_conversions else 0)
        if stores and spare >= stage + boxes:
            self.stores, self.boxes = stores, 1
        spare -= self.boxes * boxes
        if stage:
            usual = -(-_RING_BYTES // stage) if self.streams else 3 if "async_copy" in self.target.features else 2
            stages = max(min(hint or max(usual, 2), _MOST_STAGES, 1 + spare // stage), 1)
            for tile in ringed:
                tile.stages = stages
                tile.filling = "at once" if stages == 1 and tile.filling == "ahead" else tile.filling
            spare -= (stages - 1) * stage
            self.free_bytes -= (stages - 1) * stage
        self.boxes *= 2 if spare >= boxes else 1
        self.free_bytes -= self.boxes * boxes
        for loop in {facts.parent[product] for product in self.products}:
            self._overlap(loop)

    def box_axes(self, access: blocks.BlockAccess, inner: int) -> tuple[int, int] | None:
        """The buffer's axes that a box's rows and its columns follow, if TMA can move it."""
        facts, run = self.facts, self.facts.run_of(access)
        if not (access.tensor and run and run[0] == inner and len(access.indices) <= 5):
            return None
        outer = followed_axis([facts.slope(index, 1 - inner) for index in access.indices])
        is_aligned = facts.alignment(access) * element_of(moved_by(access)).size == PIECE_BYTES
        is_placed = all(map(facts.is_positional, access.indices))
        return (outer, run[1]) if outer is not None and outer != run[1] and is_aligned and is_placed else None

    def _can_stream(self, tile: Tile) -> bool:
        value, facts = tile.value, self.facts
        if not (tile.swizzle and isinstance(value, blocks.Gather) and self.is_copy(tile)):
            return False
        # A box would bring data where a product needs zeros.
        if any(shape_of(user.operands[0])[1] != self.products[user].chunk for user in tile.users):
            return False
        return bool(self.box_axes(value, tile.inner)) and all(map(facts.is_foreseeable, facts.slice([value]) - {value}))

    def is_copy(self, tile: Tile) -> bool:
        """Whether the tile has the bits of a buffer that nothing writes, and zeros outside it."""
        value = tile.value
        if not (isinstance(value, blocks.Gather) and self.facts.is_pure(value) and element_of(value) is tile.element):
            return False
        return isinstance(value.fill, ir.Constant) and repr(value.fill.value) in ("0", "0.0")

    def can_run_ahead(self, tile: Tile) -> bool:
        """Whether a later round's value can be computed in this one."""
        facts, loop = self.facts, self.facts.parent[tile.value]
        if self.target.is_cpu or not (isinstance(loop, ir.For) and facts.is_pure(tile.value)):
            return False
        if not (isinstance(loop.step, ir.Constant) and loop.step.value < 1 << 20 and element_of(loop.step).bits >= 32):
            return False
        changed = {each.variable for each in ir.walk(loop.body) if isinstance(each, ir.Write | ir.Declare)}

        def is_steady(node: ir.Statement) -> bool:
            if isinstance(node, ir.Read):
                return node.variable not in changed
            if isinstance(node, ir.Load):
                return node.memory.space != "local" and node.memory not in facts.written
            return facts.is_pure(node) if isinstance(node, ir.Value) and is_block(node) else _is_plain(node)

        is_small = tile.length <= 64 * self.units or ("async_copy" in self.target.features and self.is_copy(tile))
        return is_small and not facts.is_left_early(loop) and all(map(is_steady, self.round_slice(tile)))

    def round_slice(self, tile: Tile) -> list[ir.Statement]:
        """The statements beside a tile's value that it is computed from, in order."""
        facts, home = self.facts, self.facts.home[tile.value]

        def sources(node: object) -> list[ir.Value]:
            assert isinstance(node, ir.Statement)
            used = [value for each in ir.walk([node]) for value in each.inputs]
            return [value for value in used if facts.home.get(value) is home]

        needed = reachable([tile.value], sources)
        return [each for each in home if each in needed]

    def _can_store(self, scatter: blocks.Scatter) -> bool:
        """Whether TMA can write it. Nothing would order that with another access to the same buffer."""
        facts, frame, (rows, columns) = self.facts, self.frames[scatter], extents_of(scatter)
        size = element_of(scatter.value).size
        if "tma" not in self.target.features or not self.matrix or scatter.adds or size not in (2, 4):
            return False
        others = [each for each in facts.accesses if each.memory is scatter.memory and each is not scatter]
        if facts.loops(scatter) or not all(facts.are_exclusive(each, scatter) for each in others):
            return False
        is_sums = frame.rows.digits[:2] == MMA_SYNC.rows and frame.columns.digits[:1] == MMA_SYNC.columns[:1]
        width = BOX_ROW_BYTES // size
        if not (
            is_sums and frame.lanes == 2 and rows % TILE == columns % width == frame.columns.registers * 8 % width == 0
        ):
            return False
        axes = self.box_axes(scatter, 1)
        return bool(axes and facts.multiple(scatter.shape[axes[1]]) * size >= PIECE_BYTES)

    def _overlap(self, loop: ir.Statement | None) -> None:
        """Where a loop only adds products of streamed tiles to variables, one batch of wgmma is always under way."""
        facts = self.facts
        if not isinstance(loop, ir.For) or facts.is_left_early(loop):
            return
        inner = list(ir.walk(loop.body))
        products = [each for each in inner if isinstance(each, blocks.Product)]
        for product in products:
            plan, addend = self.products[product], product.operands[-1]
            uses = [
                each for each in inner if isinstance(each, ir.Read | ir.Write) and each.variable is plan.destination
            ]
            is_alone = len(uses) == 2 and uses[0] is addend and facts.users[addend] == [product]
            if not (
                plan.engine == "wgmma" and facts.parent[product] is loop and is_alone and len(product.operands) == 3
            ):
                return
            if facts.writers[plan.destination][0] in inner or not all(
                self._outlasts_a_round(each, loop) for each in plan.tiles
            ):
                return
        for product in products:
            self.products[product].overlaps = True

    def _outlasts_a_round(self, tile: Tile | None, loop: ir.For) -> bool:
        if tile is None:
            return False
        return (tile.filling == "stream" and tile.stages > 1) or loop not in self.facts.loops(tile.value)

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
        self.resident = together if self.streams else 0
        self.resident_cubes = self.target.processors * together if self.streams and not self.is_uneven else 0
        # Blocks go in bands, so that those that run together share the operands that follow each axis.
        looped = [
            tile.value for plan in self.products.values() for tile in plan.tiles if tile and facts.loops(tile.value)
        ]
        axes = {each.axis for each in reachable(looped, sources) if isinstance(each, blocks.BlockNumber)}
        self.band = 8 if self.is_uneven else 16 if len(axes) > 1 and not self.target.is_cpu else 1


def _is_plain(node: ir.Statement) -> bool:
    return isinstance(node, ir.Operation | blocks.BlockNumber)


def _pair(sizes: list[int]) -> tuple[int, int]:
    return sizes[0], sizes[1]
