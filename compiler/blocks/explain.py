"""Says what the schedule decided, in the user's terms and at the user's lines."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from cubec.compiler import typed, types
from cubec.compiler.blocks import boxing, engines
from cubec.compiler.blocks.facts import extents_of, moved_by, untransposed
from cubec.compiler.blocks.frames import Frame
from cubec.compiler.blocks.kernel import BlockKernel
from cubec.compiler.blocks.tiles import PIECE_BYTES, Tile
from cubec.compiler.blocks.units import Width
from cubec.compiler.errors import Span, counted
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, shape_of
from cubec.compiler.specialisation import Alignment

Row = tuple[str, ...]
_INSTRUCTIONS = {"MmaSync": "mma.sync", "Mfma": "MFMA", "Wmma": "WMMA"}


class Explainer:
    def __init__(self, kernel: BlockKernel) -> None:
        self.function, self.schedule, self.facts = kernel.kernel.function, kernel.schedule, kernel.schedule.facts
        self.distributed, self.rank = kernel.distribute(), len(kernel.kernel.block)
        self.hinted_stages = kernel.kernel.hinted_stages
        self.lets = list(_lets(self.function, set()))

    def sections(self) -> dict[str, list[Row]]:
        return {
            "Cubes": [(self._units(),), (self._cubes(),), (self._order(),)],
            "Blocks": self._values(),
            "Products": [row for product in self.schedule.products for row in self._product(product)],
            "Loads and stores": self._accesses(),
            "Trips through shared memory": [(self._at(span), what) for span, what in self.distributed.trips],
        }

    def use_of(self, memory: ir.Memory) -> str:
        """What a shared memory is for."""
        for tile in self.schedule.tiles:
            if memory.name == tile.name:
                return f"tiles of {self._name(tile.value) or 'computed operands'}"
            if memory.name.startswith(f"{tile.name}_ring"):
                return "barriers of rings"
        uses = {f"tiles_{element}": f"parts of {element} operands" for element in self.schedule.arenas}
        return (uses | {"scratch": "trips", "boxes": "stores of sums"}).get(memory.name, memory.name)

    def _at(self, *spans: Span) -> str:
        first = spans[0].source
        lines = ", ".join(dict.fromkeys(str(span.line) for span in spans if span.source == first))
        return f"line {lines}" if first == self.function.span.source else f"{first.name}:{lines}"

    def _units(self) -> str:
        plan = self.schedule
        units, extra = counted(plan.units, "unit"), plan.cube_dim - plan.units
        if any(each.engine == "wgmma" for each in plan.products.values()):
            units += f" in {counted(plan.groups, 'group')}"
        return f"{units}, and {extra} more of which one is the producer" if extra else units

    def _cubes(self) -> str:
        count = self.schedule.resident_cubes
        return f"up to {count} cubes stay resident, and share the blocks" if count else "a cube for each block"

    def _order(self) -> str:
        plan = self.schedule
        order = "from the last to the first, since their work differs" if plan.is_uneven else "in order"
        if plan.band > 1 and self.rank > 1:
            order += f", in bands of {plan.band} along the next to last axis"
        return f"blocks go {order}"

    # Blocks

    def _values(self) -> list[Row]:
        rows: dict[Row, tuple[bool, int]] = {}
        for statement in self.facts.statements:
            node = statement.variable if isinstance(statement, ir.Declare) else statement
            if not isinstance(node, ir.Variable | ir.Value) or not isinstance(node.type, types.Block):
                continue
            if node.name and (spans := self._declarations(node.name, node.type)):
                row = self._at(*spans), node.name, str(node.type), *self._home(node)
                rows[row] = spans[0].source != self.function.span.source, spans[0].start
        heading = "", "name", "type", "units", "each has", "registers", "layout"
        return [heading, *sorted(rows, key=rows.__getitem__)] if rows else []

    def _declarations(self, name: str, type_: types.Block) -> list[Span]:
        """The IR keeps only names. A part of a struct or an array has the name of the whole, and a suffix."""
        own = [each.span for each in self.lets if (each.name, each.type) == (name, type_)]
        return own or [
            each.span for each in self.lets if name.startswith(f"{each.name}_") and type_ in each.type.walk()
        ]

    def _home(self, node: ir.Variable | ir.Value) -> Row:
        plan = self.schedule
        if node not in plan.frames:
            is_tile = any(tile.value is node for tile in plan.tiles)
            return "", "", "", "in a tile" if is_tile else "not kept"
        assert isinstance(node.type, types.Block)
        frame, size = plan.frames[node], types.size_of(node.type.element)
        down, across = (prod(digit.size for digit in spread.unit_digits) for spread in frame)
        each = " x ".join(str(spread.registers * spread.lanes) for spread in frame)
        registers = "in memory" if plan.is_rolled else str(-(-frame.values * size // 4))
        copies = plan.units // (down * across)
        return f"{down} x {across}", each, registers, self._layout(node, frame) + f", {copies} copies" * (copies > 1)

    def _layout(self, node: ir.Variable | ir.Value, frame: Frame) -> str:
        family = next(each for each in self.schedule.layouts.families if node in each.members)
        if any(product in family.members for product in self.schedule.matrix):
            return "sums"
        if frame.lanes == 1:
            return "scalars"
        return f"lines of {frame.lanes}" + " down the columns" * (frame.line_axis == 0)

    def _name(self, value: ir.Value) -> str | None:
        name = _buffer(value) if isinstance(value, blocks.Gather) else value.name and f"`{value.name}`"
        return name or None

    # Products

    def _product(self, product: blocks.Product) -> list[Row]:
        plan, instruction = self.schedule.products[product], self.schedule.instruction
        (rows, depth), columns = shape_of(product.operands[0]), shape_of(product)[1]
        if plan.engine == "registers" or not instruction:
            how = "in plain registers" + _because(self._why_plain(product))
        else:
            how = "by " + ("wgmma" if plan.engine == "wgmma" else _INSTRUCTIONS[instruction.name])
            how += f" on {'tf32' if product.tf32 and instruction is engines.MMA_SYNC else plan.element}"
            if plan.engine != "wgmma" and "wgmma" in self.schedule.target.features:
                how += _because("the tiles or the sums are too large for wgmma")
            how += ", left under way into the next round" * plan.overlaps
            for chain in self.schedule.chains.values():
                how += ", with the groups taking turns" * (product is chain.first and self.schedule.groups > 1)
                how += ", started with the next round's first" * (product is chain.last and chain.is_rotated)
        found: list[Row] = [(self._at(product.span), f"{rows} x {depth} @ {depth} x {columns} {how}")]
        for side, operand, tile in zip(("left", "right"), product.operands, plan.tiles, strict=False):
            name = self._name(untransposed(operand)[0])
            if not plan.chunk:
                source = "a row or a column at a time, since no tile fits"
            elif tile is None:
                source = "in registers"
            elif tile.filling == "in parts":
                source = f"in parts of depth {plan.chunk}, since the whole tiles do not fit in shared memory"
            else:
                source = self._tile(tile)
            found.append(("", f"  {side}{f', {name}' if name else ''}: {source}"))
        return found

    def _why_plain(self, product: blocks.Product) -> str | None:
        instruction, element = engines.instruction_of(self.schedule.target), element_of(product.operands[0])
        if instruction is None:
            return None
        if engines.input_type(product, instruction):
            return "the blocks are too large for the matrix instruction"
        is_offered = element is types.F32 and instruction is engines.MMA_SYNC
        return (
            "only `matmul_tf32` lets tensor cores round f32" if is_offered else f"no instruction is used for {element}"
        )

    def _tile(self, tile: Tile) -> str:
        place = f"a ring of {tile.stages} stages" if tile.stages > 1 else "a tile"
        place += f" of depth {tile.shape[tile.k_axis]}" * (tile.parts > 1)
        if tile.filling == "stream":
            return f"{place}, filled by TMA"
        if tile in self.distributed.copied:
            explained = self._why_not_copied if tile.swizzle else self._why_not_ahead
            is_best = not tile.swizzle and tile.filling == "ahead"
            return f"{place}, filled by cp.async" + _because(None if is_best else explained(tile))
        if not isinstance(tile.value, blocks.Gather) and not self.facts.is_pure(tile.value):
            return f"{place}, filled from registers"
        if tile.swizzle or (tile.filling == "ahead" and "async_copy" in self.schedule.target.features):
            why = self._why_not_copied(tile)
        else:
            why = None if tile.filling == "ahead" or self.schedule.target.is_cpu else self._why_not_ahead(tile)
        return f"{place}, filled by plain copies" + _because(why)

    def _why_not_copied(self, tile: Tile) -> str | None:
        """By TMA where it has a swizzle, and otherwise by `cp.async`."""
        value, plan = tile.value, self.schedule
        if not isinstance(value, blocks.Gather):
            return "it is computed from what is loaded"
        if value.memory in self.facts.written:
            return f"the kernel also writes {_buffer(value)}"
        if element_of(value) is not tile.element:
            return f"it is converted to {tile.element}"
        if why := self._why_narrow(value, tile.inner) or self._why_late(tile):
            return why
        if not plan.is_copy(tile):
            return "its fill is not zero"
        if not tile.swizzle or (
            value.memory.writable and value.tensor and value.tensor.form.alignment < Alignment.ENDS
        ):
            return f"the rows of {_buffer(value)} do not end at multiples of {PIECE_BYTES} bytes"
        if not boxing.of_tile(self.facts, tile):
            return "it is no rectangle of a tensor"
        ragged = [each for each in tile.users if shape_of(each.operands[0])[1] != plan.products[each].chunk]
        return f"the product's depth is no multiple of {plan.products[ragged[0]].step}" if ragged else None

    def _why_late(self, tile: Tile) -> str | None:
        sources = self.facts.slice([tile.value]) - {tile.value}
        if all(map(self.facts.is_foreseeable, sources)) or not isinstance(tile.value, blocks.Gather):
            return None
        return "where or whether it is loaded depends on a block, or on memory that the kernel writes"

    def _why_not_ahead(self, tile: Tile) -> str | None:
        value, facts = tile.value, self.facts
        if not facts.loops(value):
            return None
        if self.schedule.can_run_ahead(tile):
            return "`stages` is 1" if self.hinted_stages == 1 else "a second stage does not fit in shared memory"
        if isinstance(value, blocks.Gather) and value.memory in facts.written:
            return f"the kernel also writes {_buffer(value)}"
        if not facts.is_pure(value):
            return "it depends on a block that is in registers"
        if not isinstance(loop := facts.parent[value], ir.For):
            return "it does not stand directly in a `for`"
        if facts.is_left_early(loop):
            return "its loop can be left early"
        if not isinstance(loop.step, ir.Constant):
            return "its loop's step is no constant"
        if any(isinstance(each, ir.Read) for each in facts.round_slice(value)):
            return "it depends on a variable, and not only on the loop's counter"
        return self._why_late(tile) or "it is too large to wait in registers for a round"

    # Loads and stores

    def _accesses(self) -> list[Row]:
        rows: dict[Row, None] = {}
        widths = self.distributed.widths
        for access in self.facts.statements:
            if not isinstance(access, blocks.BlockAccess):
                continue
            verb = "load from" if isinstance(access, blocks.Gather) else "store to"
            verb = "add to" if isinstance(access, blocks.Scatter) and access.adds else verb
            verb = "prefetched load from" if access in self.schedule.prefetched else verb
            what = self._at(access.span), "{} x {} {} {}".format(*extents_of(access), verb, _buffer(access))
            if access in self.schedule.stores_by_tma or any(tile.value is access for tile in self.schedule.streams):
                rows[*what, "by TMA"] = None
            else:
                rows |= {(*what, self._width(access, each)): None for each in widths if each.access is access}
        return list(rows)

    def _width(self, access: blocks.BlockAccess, width: Width) -> str:
        lanes, is_whole, axis = width.lanes, width.is_whole, width.frame.line_axis
        size = lanes * element_of(moved_by(access)).size
        if size >= PIECE_BYTES and is_whole:
            return f"{size} bytes at a time"
        why = (
            "they are atomics"
            if access.memory.atomic
            else self._why_narrow(access, axis if lanes < width.frame.lanes else None)
        )
        if lanes == width.frame.lanes:
            why = why or f"a unit holds {f'only {lanes}' if lanes > 1 else 'no'} neighbours"
        return f"{counted(size, 'byte')} at a time" + (_because(why) if is_whole else ", with a test of each address")

    def _why_narrow(self, access: blocks.BlockAccess, axis: int | None) -> str | None:
        """Why it cannot move in aligned pieces along the block's `axis`."""
        run, name = self.facts.run_of(access), _buffer(access)
        if run is None:
            return f"its elements are not known to be neighbours in {name}"
        if self.schedule.target.has_pointers and not access.memory.aligned:
            return f"{name} does not start at a multiple of {PIECE_BYTES} bytes"
        if len(access.indices) > 1 and not access.tensor:
            return f"the rows of {name} do not start at multiples of {PIECE_BYTES} bytes"
        if self.facts.alignment(access) * element_of(moved_by(access)).size < PIECE_BYTES:
            return f"its origin is not known to be a multiple of {PIECE_BYTES} bytes"
        return f"{name} is contiguous along the other axis" if axis not in (None, run[0]) else None


def _because(reason: str | None) -> str:
    return f", since {reason}" if reason else ""


def _buffer(access: blocks.BlockAccess) -> str:
    return f"`{access.tensor.name if access.tensor else access.memory.name}`"


def _lets(function: typed.Function, seen: set[typed.Function]) -> Iterator[typed.Variable]:
    """The user's variables, in this function and in those that it calls."""
    seen.add(function)
    for each in typed.walk(function.body):
        if isinstance(each, typed.Let):
            # A temporary of the checker has the span of its whole expression.
            if not each.variable.span.in_library and each.variable.span.text == each.variable.name:
                yield each.variable
        elif isinstance(each, typed.Call) and each.function not in seen:
            yield from _lets(each.function, seen)
