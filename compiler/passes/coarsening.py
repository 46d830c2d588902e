"""Has each of a GPU's threads run several independent units at once, so that they share what they load and compute.

One unit that moves a few bytes also keeps too few of them in flight to fill the memory's bandwidth. Where all of a
thread's units lie inside the grid and the buffers, they run in step. Elsewhere they run in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.proving import ProvingBuilder
from cubec.compiler.lower.tiling import is_crosswise
from cubec.compiler.passes.checks import Premises, Prover, informed
from cubec.compiler.passes.merging import WIDEST_BYTES, WORD_BYTES, merge_accesses
from cubec.compiler.passes.predication import predicated
from cubec.compiler.passes.prune import prune, reachable
from cubec.compiler.passes.share_loads import COSTLY
from cubec.compiler.passes.versioning import checks_of

# In instructions, roughly. A light unit waits for memory, and a heavier one gains only from what is shared.
_LIGHT, _HEAVIEST, _HEAVIEST_THREAD = 120, 800, 3200
_LOOPS_AND_ARRAYS = ir.For, ir.Loop, ir.DeclareArray, ir.Native, ir.Address, ir.SourceLine


class Coarsening(NamedTuple):
    """A thread runs `units` along an axis of the grid: neighbours, or else one from each of as many cubes."""

    axis: int
    units: int
    are_neighbours: bool = True


def coarsen(
    body: ir.Block, premises: Premises, cube_shape: Sequence[int], casts_pointers: bool, span: Span
) -> tuple[ir.Block, Coarsening | None]:
    """The body must have its hints."""
    statements = list(ir.walk(body))
    if any(isinstance(each, _LOOPS_AND_ARRAYS) for each in statements) or _weight(statements) > _HEAVIEST:
        return body, None
    # Every unit would pay for each branch.
    if _weight([*{inner for each in statements if isinstance(each, ir.If) for inner in ir.walk([each])}]) > _LIGHT:
        return body, None
    unit = _Unit(predicated(body), premises, cube_shape)
    if not (way := unit.best_way(casts_pointers)):
        return body, None
    return prune(_Thread(unit, way).whole(body, span)), way


def _weight(statements: list[ir.Statement]) -> int:
    def weight(each: ir.Statement) -> int:
        if not isinstance(each, ir.Operation):
            return 2 * isinstance(each, ir.Access)
        return types.lanes_of(each.type) * (15 if each.operation in COSTLY else 1)

    return sum(map(weight, statements))


def _of_buffers(block: ir.Block) -> list[ir.Access]:
    return [each for each in block if isinstance(each, ir.Access) and each.memory.space == "buffer"]


class _Unit:
    """One unit's predicated statements."""

    def __init__(self, body: ir.Block, premises: Premises, cube_shape: Sequence[int]) -> None:
        self.body, self.premises, self.cube_shape = body, premises, cube_shape
        self.coordinates = {each.axis: each for each in body if isinstance(each, ir.Coordinate)}
        # What follows from positions and the launch's numbers alone, and what differs along the first axis of the grid.
        self.pure: set[ir.Statement] = set()
        self.along_x: set[ir.Statement] = set()
        for each in body:
            if isinstance(each, ir.Operation | ir.Position | ir.Coordinate) and all(map(self._is_pure, each.inputs)):
                self.pure.add(each)
            if each is self.coordinates.get(0) or not self.along_x.isdisjoint(each.inputs):
                self.along_x.add(each)

    def _is_pure(self, value: ir.Value) -> bool:
        return value in self.pure or isinstance(value, ir.Constant | ir.Input)

    def own_checks(self) -> Iterator[ir.Operation]:
        """Those of the unit's own elements, which fail only by mistake. A neighbour's fail at every edge."""
        algebra, operations = ProvingBuilder(), (each for each in self.body if isinstance(each, ir.Operation))
        tested = {each.operands[0] for each in operations if each.operation in ("not", "select")}
        for check in dict.fromkeys(check for each in _of_buffers(self.body) for check in checks_of(each.guard)):
            if self._is_pure(check):
                index, limit = map(algebra.form, check.operands)
                is_own = not index.unknowns or 0 <= index.constant < algebra.divisor(index.varying)
                if is_own and check not in tested and limit.constant * len(limit.unknowns) == 0:
                    yield check

    def best_way(self, casts_pointers: bool) -> Coarsening | None:
        moved = [each for each in _of_buffers(self.body) if each in self.along_x]
        if not moved or 0 not in self.coordinates:
            return None
        weight, sizes = _weight(self.body), [types.size_of(each.type) for each in moved]
        # Four heavy units would take too many registers.
        units = 4 if 2 * weight <= _HEAVIEST else 2
        apart = Coarsening(1, units) if 1 in self.coordinates else Coarsening(0, units, False)
        # Without casts, the version that runs the units in turn keeps every memory in words.
        widest = WIDEST_BYTES if casts_pointers else WORD_BYTES
        side_by_side = Coarsening(0, min(widest // max(sizes), 1 << (_HEAVIEST_THREAD // weight).bit_length() - 1))

        def merged_share(way: Coarsening) -> float:
            narrow = _Thread(self, way).together()
            return len(_of_buffers(merge_accesses(narrow, casts_pointers))) / max(len(_of_buffers(narrow)), 1)

        # Neighbours in memory that stay narrow would spread a plane's access over more of the cache's lines.
        if side_by_side.units > 1 and all(each.memory.aligned for each in moved) and merged_share(side_by_side) <= 0.5:
            return side_by_side
        if apart.axis and is_crosswise(self.body, self.coordinates[0], self.coordinates[1]):
            return apart if min(sizes) < widest and merged_share(apart) < 1 else None
        loaded = sum(types.size_of(each.type) for each in moved if isinstance(each, ir.Load))
        is_waiting = weight <= _LIGHT and loaded < 2 * WIDEST_BYTES and max(sizes) < WIDEST_BYTES
        return apart if is_waiting or 5 * _weight(_Thread(self, apart).together()) <= 4 * units * weight else None


class _Copy(Prover):
    """One of a thread's units. `moved` gives its coordinate along the axis from the thread's own."""

    def __init__(self, unit: _Unit, build: ProvingBuilder, axis: int, moved: Callable[[ir.Value], ir.Value]) -> None:
        super().__init__(build)
        self.axis, self.moved = axis, moved
        self.inside: list[ir.Value] = []

    def coordinate(self, old: ir.Coordinate) -> ir.Value | None:
        position = self.value(old.position)
        position = self.moved(position) if old.axis == self.axis else position
        self.inside.append(self.build.apply("lt", position, self.value(old.limit)))
        return position


class _Thread:
    def __init__(self, unit: _Unit, way: Coarsening) -> None:
        self.unit, self.way = unit, way
        self.build = informed(unit.premises, reassociates=True)

    def copy(self, which: ir.Value | int) -> _Copy:
        return _Copy(self.unit, self.build, self.way.axis, partial(self._moved, which))

    def _moved(self, which: ir.Value | int, own: ir.Value) -> ir.Value:
        build, units, scalar = self.build, self.way.units, types.scalar_of(own.type)
        # The grid is smaller by as much, and reaches little past the largest extent.
        build.assume(build.apply("lt", own, (3 << scalar.bits - 2) // units), True)
        if self.way.are_neighbours:
            return build.apply("add", build.apply("mul", own, units), which)
        cube_dim = self.unit.cube_shape[self.way.axis]
        skipped = build.apply("mul", build.apply("div", own, cube_dim), cube_dim * (units - 1))
        step = which * cube_dim if isinstance(which, int) else build.apply("mul", which, cube_dim)
        return build.apply("add", build.apply("add", own, skipped), step)

    def is_inside(self) -> ir.Value:
        """The last unit comes first, since its tests usually prove those of the others."""
        build, checks, tests = self.build, list(self.unit.own_checks()), list[ir.Value]()
        used = reachable([*checks, *self.unit.coordinates.values()], lambda each: getattr(each, "inputs", ()))
        for which in reversed(range(self.way.units)):
            copy = self.copy(which)
            copy.block([each for each in self.unit.body if each in used])
            tests += [*copy.inside, *map(copy.value, checks)]
        needed: list[ir.Value] = []
        with build.inside([]):
            for test in tests:
                if not all(build.less(*each[1:]) for each in build.comparisons(test)) or test is ir.FALSE:
                    needed.append(test)
                    build.assume(test, True)
        return reduce(partial(build.apply, "and"), [ir.TRUE, *needed])

    def run_together(self) -> None:
        copies = [self.copy(which) for which in range(self.way.units)]
        for statement in self.unit.body:
            for copy in copies:
                copy.block([statement])

    def together(self) -> ir.Block:
        """Just that version, to be judged."""
        self.build.assume(self.is_inside(), True)
        self.run_together()
        return prune(self.build.block)

    def whole(self, body: ir.Block, span: Span) -> ir.Block:
        build, index_type = self.build, self.unit.coordinates[0].type

        def in_turn() -> None:
            start, end, step = (build.constant(index_type, each) for each in (0, self.way.units, 1))
            build.count(start, end, step, span, lambda which: self.copy(which).block(body), stays_rolled=True)

        build.branch(self.is_inside(), span, self.run_together, in_turn)
        return build.block
