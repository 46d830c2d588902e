"""The cubes that run at one time: their positions, their shared memory, their history, and their scheduler."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubec.compiler import ops, typed, types
from cubec.compiler.errors import KernelError, Span, blame_caller
from cubec.compiler.host.geometry import Geometry
from cubec.runtime.interpreter.memory import Memory, Window
from cubec.runtime.interpreter.ordering import AGENT_BITS, AGENT_MASK, Ordering
from cubec.runtime.interpreter.races import Access, AtomicRecord, Conflict, Kind, Record
from cubec.runtime.interpreter.values import Array, Value, dtype_of

_Kept = TypeVar("_Kept")

_INSIDE = "inside this call"
_VERBS: dict[Kind, str] = {
    "read": "reads",
    "write": "writes",
    "atomic load": "atomically reads",
    "atomic store": "atomically writes",
    "atomic update": "atomically updates",
}


class Site(NamedTuple):
    span: Span
    # The calls that led there, outermost first.
    calls: tuple[Span, ...]

    @property
    def notes(self) -> list[tuple[str, Span]]:
        return [(_INSIDE, span) for span in reversed(self.calls)]

    def in_user_code(self) -> Site:
        """Itself, or inside the library the innermost of the user's calls that led there, if there is one."""
        site = self
        while site.span.in_library and site.calls:
            site = Site(site.calls[-1], site.calls[:-1])
        return self if site.span.in_library else site

    def fault(self, message: str, help: str | None = None, *others: tuple[str, Site]) -> KernelError:
        """An error here, with a note for each of the other places."""
        error = KernelError(message, self.span, help)
        error.notes += self.notes
        if (caller := self.in_user_code()) is not self:
            error.notes.remove((_INSIDE, caller.span))
            blame_caller(error, caller.span)
        for note, site in others:
            error.notes += [(note, site.span), *site.notes]
        return error


class Wait(NamedTuple):
    """What a strand yields when it cannot go on."""

    until: Callable[[], bool]
    site: Site
    units: Array
    # Finishes the sentence "These units wait ...".
    what: str | Callable[[], str]


Steps = Generator[Wait, None, Value]


@dataclass
class Grid:
    """What lasts for a whole launch."""

    kernel: typed.Kernel
    geometry: Geometry
    plane_dim: int
    debug: bool
    # By time, which starts at 1.
    accesses: list[tuple[Kind, Site]] = field(default_factory=list)
    # When each batch started, its cubes, and the names of its asynchronous agents.
    batches: list[tuple[int, Array, list[str]]] = field(default_factory=list)

    @property
    def cube_size(self) -> int:
        return prod(self.kernel.cube_dim)

    def position(self, name: str, cube: Array, unit: Array) -> Array:
        """A row of `ops.POSITIONS`, from the flat positions of the cube and of the unit within it."""
        counts, dims = self.geometry.cubes, self.kernel.cube_dim
        axis = ops.AXES.index(name[-2:]) if name.endswith(ops.AXES) else -1
        match name if axis < 0 else name[:-1]:
            case "UNIT_POS" | "UNIT_POS_":
                return unit if axis < 0 else unit // prod(dims[:axis]) % dims[axis]
            case "CUBE_POS" | "CUBE_POS_":
                return cube if axis < 0 else cube // prod(counts[:axis]) % counts[axis]
            case "CUBE_COUNT" | "CUBE_COUNT_":
                return np.array([prod(counts) if axis < 0 else counts[axis]])
            case "ABSOLUTE_POS_":
                within = self.position(f"UNIT_POS{name[-2:]}", cube, unit)
                return np.asarray(self.position(f"CUBE_POS{name[-2:]}", cube, unit) * dims[axis] + within)
            case "ABSOLUTE_POS" if dims[0] == self.cube_size:
                return np.asarray(cube * dims[0] + unit)
            case "ABSOLUTE_POS":
                x, y, z = (self.position(f"ABSOLUTE_POS{each}", cube, unit) for each in ops.AXES)
                return np.asarray((z * (counts[1] * dims[1]) + y) * (counts[0] * dims[0]) + x)
            case "PLANE_DIM":
                return np.array([self.plane_dim])
            case "PLANE_POS":
                return unit // self.plane_dim
        assert name == "UNIT_POS_PLANE", name
        return unit % self.plane_dim

    def position_in_shape(self, number: Array) -> list[Array]:
        """`POS` for the unit or the block of this number."""
        shape = self.geometry.shape
        sizes = self.kernel.block or (1,) * len(shape)
        counts = [-(-extent // size) for extent, size in zip(shape, sizes, strict=True)]
        return [axis * size for axis, size in zip(np.unravel_index(number, counts), sizes, strict=True)]

    def name_units(self, cube: int, units: Sequence[int]) -> str:
        """As in "units 0 to 31, 40 of cube 2". Independent units go by `ABSOLUTE_POS`, and blocks by `POS`."""
        if self.kernel.block:
            first = tuple(map(int, self.position_in_shape(np.array(cube))))
            return f"the block at {first if len(first) > 1 else first[0]}"
        has_cubes = self.kernel.mode == "cubes"
        numbers = np.sort(units) + (0 if has_cubes else cube * self.cube_size)
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        shown = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        listed = ", ".join(shown[:4]) + " and more" * (len(shown) > 4)
        return f"unit{'s' * (len(units) > 1)} {listed}" + f" of cube {cube}" * has_cubes

    def explain(self, stamp: int) -> tuple[str, Site]:
        """Who made an access and what they did, as in "unit 3 of cube 0 reads", and where."""
        time, agent = stamp >> AGENT_BITS, stamp & AGENT_MASK
        kind, site = self.accesses[time - 1]
        _, cubes, names = self.batches[bisect_right(self.batches, time, key=lambda batch: batch[0]) - 1]
        slot, unit = divmod(agent, self.cube_size)
        is_unit = slot < len(cubes)
        who = self.name_units(int(cubes[slot]), [unit]) if is_unit else names[agent - len(cubes) * self.cube_size]
        return f"{who} {_VERBS[kind]}", site


class Batch:
    """`cubes` holds each cube's `CUBE_POS`. A cube's *slot* is its place in that list.

    Units are numbered through the batch, slot after slot. A batch that runs `apart` is one cluster, with a strand for
    each plane. Any other is one strand.
    """

    def __init__(self, grid: Grid, cubes: Array, apart: bool) -> None:
        self.grid, self.cubes, self.apart = grid, cubes, apart
        self.slot_of = np.repeat(np.arange(len(cubes)), grid.cube_size)
        self.unit_of = np.tile(np.arange(grid.cube_size), len(cubes))
        self.lane_of = np.tile(np.arange(grid.cube_size) % grid.plane_dim, len(cubes))
        # A plane goes by its first unit.
        plane_of = np.arange(len(self.slot_of)) - self.lane_of
        self.order = Ordering(self.slot_of, plane_of, len(grid.accesses) + 1, apart)
        grid.batches.append((self.order.start, cubes, self.order.agent_names))
        # The shared variables, and the primitives' barriers and queues, each under a key of its own.
        self.state: dict[Hashable, Any] = {}
        # They run when every strand has ended, and raise if something is left under way.
        self.last_checks: dict[Hashable, Callable[[], None]] = {}
        # Grows with everything that could let a spinning loop end.
        self.changes = 0

    def shared(self, declaration: typed.Shared, calls: tuple[Span, ...]) -> Any:
        """The tree of windows for a shared variable."""
        variable = declaration.variable
        key = declaration.span, variable.type, calls
        return self.kept(key, lambda: self._windows(variable.name, variable.type, (len(self.cubes),)))

    def _windows(self, name: str, type_: types.Type, shape: tuple[int, ...]) -> Any:
        match type_:
            case types.Array() | types.Line():
                return self._windows(name, type_.element, (*shape, type_.length))
            case types.Enum():
                payloads = [self._windows(name, types.Tuple(each.items), shape) for each in type_.variants]
                return self._windows(name, types.U32, shape), *payloads
            case types.Scalar() | types.Atomic():
                size = prod(shape)
                record = AtomicRecord(size) if isinstance(type_, types.Atomic) else Record(size, is_shared=True)
                memory = Memory(np.zeros(size, dtype_of(types.scalar_of(type_))), record)
                return Window(name, memory, 0, shape, is_shared=True)
        return tuple([self._windows(name, part, shape) for part in type_.parts])

    def name_units(self, units: Array) -> str:
        """Those that are in the same cube as the first."""
        slot = self.slot_of[units[0]]
        return self.grid.name_units(int(self.cubes[slot]), self.unit_of[units[self.slot_of[units] == slot]].tolist())

    def kept(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """The entry of `state`, which is made on first use."""
        if key not in self.state:
            self.state[key] = make()
        found: _Kept = self.state[key]
        return found

    def tick(self, site: Site, kind: Kind = "read") -> int:
        """The time of a new event, which comes before every clock that is released later."""
        self.grid.accesses.append((kind, site))
        self.order.now += 1
        return self.order.now - 1

    def touch(
        self, kind: Kind, window: Window, cells: Array | slice, units: Array, site: Site, agent: int | None
    ) -> None:
        """Enters an access in the memory's record, and raises if it is at fault."""
        if window.memory.record:
            access = Access(kind, cells, units, self.tick(site, kind), agent)
            if conflict := window.memory.record.enter(access, self.order):
                raise self._fault(window, access, conflict)

    def _fault(self, window: Window, access: Access, conflict: Conflict) -> KernelError:
        action, site = self.grid.explain(int(access.stamps[conflict.position]))
        what = window.describe(int(access.addresses[conflict.position]))
        if not conflict.stamp:
            help = "shared memory starts with no value" + "; a barrier or a wait may be missing" * self.apart
            return site.fault(f"{action} {what}, which is unwritten", help)
        other_action, other_site = self.grid.explain(conflict.stamp)
        if isinstance(window.memory.record, AtomicRecord):
            message = f"{action} {what}, which may be unwritten: this races with its first store"
        else:
            message = f"data race on {what}: {action} it and {other_action} it, in no fixed order"
        return site.fault(message, self._advice(access, conflict), (f"{other_action} it here", other_site))

    def _advice(self, access: Access, conflict: Conflict) -> str:
        unit, other = access.observers[conflict.position], conflict.stamp & AGENT_MASK
        is_of_batch = conflict.stamp >> AGENT_BITS >= self.order.start
        if is_of_batch and other >= self.order.units:
            return "wait for the asynchronous operation first"
        if is_of_batch and self.slot_of[unit] != self.slot_of[other] and self.apart:
            return "only `sync_cluster()` or a barrier that both use orders two cubes of a cluster"
        if self.grid.kernel.block:
            return "nothing orders two blocks; use an `Atomic`, or give each block elements of its own"
        if self.grid.kernel.mode != "cubes":
            return "nothing orders independent units; use an `Atomic`, or give each unit elements of its own"
        if not is_of_batch or self.slot_of[unit] != self.slot_of[other]:
            return "`sync_cube()` does not order two cubes; use an `Atomic`, or a second launch"
        if conflict.stamp >> AGENT_BITS == access.time:
            return "let one unit write it, or use an `Atomic`"
        return "put a `sync_cube()` between the two"

    def run(self, strands: Sequence[Steps]) -> None:
        """Gives each strand its turn until all have ended."""
        waiting: dict[Steps, Wait | None] = dict.fromkeys(strands)
        while waiting:
            has_moved = False
            for strand, wait in list(waiting.items()):
                if wait is None or wait.until():
                    has_moved = True
                    waiting[strand] = next(strand, None)
                    if waiting[strand] is None:
                        del waiting[strand]
            if not has_moved:
                raise self._deadlock([wait for wait in waiting.values() if wait])
        for check in self.last_checks.values():
            check()

    def _deadlock(self, waits: list[Wait]) -> KernelError:
        groups: dict[tuple[Site, str, int], list[Array]] = {}
        for wait in waits:
            what = wait.what if isinstance(wait.what, str) else wait.what()
            groups.setdefault((wait.site, what, int(self.slot_of[wait.units[0]])), []).append(wait.units)
        places = []
        for (site, what, _), parts in groups.items():
            who = self.name_units(np.concatenate(parts))
            places.append((f"{who} {'wait' if who.startswith('units') else 'waits'} {what}", site))
        (first, site), *others = places
        return site.fault(f"deadlock: {first}, and no other unit can go on", None, *others)
