"""What the planner needs to know of a block kernel's values: who uses them, what they depend on, and how they step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from itertools import product
from math import gcd
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.blocks.steps import Steps
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.passes.prune import reachable

# No line has more lanes, and no access needs more bytes of alignment.
MOST_MULTIPLE = 64
# The lengths of the runs that are looked for, where none is as long as the block.
_GROUPS = 16, 8, 4, 2
Loop = ir.For | ir.Loop


class Run(NamedTuple):
    """The block's `axis` whose neighbours are neighbours in memory too, and the buffer's axis that is `followed`."""

    axis: int
    followed: int
    # If that holds only within groups: their length.
    group: int | None


class Facts:
    def __init__(self, body: ir.Block, sizes: tuple[int, ...]) -> None:
        self.body = body
        # Without those inside an `Each`, which are the work of one element.
        self.statements: list[ir.Statement] = []
        self.users: dict[ir.Value, list[ir.Statement]] = defaultdict(list)
        self.writers: dict[Hashable, list[ir.Declare | ir.Write | ir.Store | ir.DeclareArray]] = defaultdict(list)
        self.leaves: dict[ir.Label, list[ir.Leave]] = defaultdict(list)
        # The statement around each, its block, and its place there.
        self.parent: dict[ir.Statement, ir.Statement | None] = {}
        self.home: dict[ir.Statement, ir.Block] = {}
        self.place: dict[ir.Statement, int] = {}
        self.loop_of: dict[ir.Value, ir.For] = {}
        self._index(body, None, False)
        self.accesses = [each for each in ir.walk(body) if isinstance(each, ir.Access | blocks.BlockAccess)]
        self.written = {each.memory for each in self.accesses if not isinstance(each, ir.Load | blocks.Gather)}
        self.is_positional, self.is_pure = cache(self._is_positional), cache(self._is_pure)
        self.steps, self.run_of = Steps(self.loop_of, self.writers, sizes), cache(self._run_of)
        # The step along a whole axis.
        self.slope = self.steps.step

    def _index(self, block: ir.Block, parent: ir.Statement | None, is_in_region: bool) -> None:
        for at, statement in enumerate(block):
            self.parent[statement], self.home[statement], self.place[statement] = parent, block, at
            self.statements += [] if is_in_region else [statement]
            for value in statement.inputs:
                self.users[value].append(statement)
            match statement:
                case ir.Declare() | ir.Write():
                    self.writers[statement.variable].append(statement)
                case ir.Store() | ir.DeclareArray():
                    self.writers[statement.memory].append(statement)
                case ir.Leave():
                    self.leaves[statement.label].append(statement)
                case ir.For():
                    self.loop_of[statement.counter] = statement
            for inner in statement.blocks:
                self._index(inner, statement, is_in_region or isinstance(statement, blocks.Each))

    def ancestors(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        around = self.parent.get(statement)
        while around:
            yield around
            around = self.parent[around]

    def loops(self, statement: ir.Statement) -> list[Loop]:
        """From the innermost."""
        return [each for each in self.ancestors(statement) if isinstance(each, Loop)]

    def beside(self, statement: ir.Statement, other: ir.Statement) -> ir.Statement:
        """The statement of `other`'s block that is `statement` or holds it."""
        return next(each for each in (statement, *self.ancestors(statement)) if self.home[each] is self.home[other])

    def are_exclusive(self, one: ir.Statement, other: ir.Statement) -> bool:
        """Whether they stand in the two branches of an `if`."""
        homes = {self.parent[each]: self.home[each] for each in (one, *self.ancestors(one))}
        others = (other, *self.ancestors(other))
        return any(homes.get(self.parent[each], self.home[each]) is not self.home[each] for each in others)

    def is_only_use(self, access: blocks.BlockAccess) -> bool:
        """Whether it runs at most once in a block, and then nothing else there reaches its buffer."""
        others = (each for each in self.accesses if each.memory is access.memory and each is not access)
        return not self.loops(access) and all(self.are_exclusive(each, access) for each in others)

    def is_left_early(self, loop: Loop) -> bool:
        inner = list(ir.walk(loop.body))
        own = {each.label for each in inner if isinstance(each, ir.Scope)}
        return any(isinstance(each, ir.Leave) and each.label not in own for each in inner)

    def changes_by_round(self, node: Hashable) -> bool:
        """Whether it is a loop's counter, or reads a variable that a loop writes."""
        writers = self.writers[node.variable] if isinstance(node, ir.Read) else []
        return node in self.loop_of or any(map(self.loops, writers))

    def _is_positional(self, value: ir.Value) -> bool:
        """Whether it follows from scalars and positions alone, so that any unit can compute any element."""
        if not is_block(value) or isinstance(value, blocks.Iota):
            return True
        return isinstance(value, ir.Operation | blocks.Transpose) and all(map(self.is_positional, value.inputs))

    def _is_pure(self, value: ir.Value) -> bool:
        """The same, but it may also read buffers that the kernel never writes."""
        if self.is_positional(value):
            return True
        if isinstance(value, blocks.Each):
            inner = list(ir.walk(value.body))
            own = {each.variable for each in inner if isinstance(each, ir.Declare)}
            arrays = {each.memory for each in inner if isinstance(each, ir.DeclareArray)}
            changes = any(isinstance(each, ir.Read) and each.variable not in own for each in inner) or any(
                isinstance(each, ir.Access) and each.memory in self.written - arrays for each in inner
            )
            return not changes and all(map(self.is_pure, value.operands))
        if isinstance(value, blocks.Gather) and value.memory in self.written:
            return False
        return isinstance(value, ir.Operation | blocks.Transpose | blocks.Gather) and all(
            map(self.is_pure, value.inputs)
        )

    def round_slice(self, value: ir.Value) -> list[ir.Statement]:
        """The statements of a value's own block that it is computed from, in order."""
        home = self.home[value]

        def sources(node: object) -> list[ir.Value]:
            assert isinstance(node, ir.Statement)
            return [used for each in ir.walk([node]) for used in each.inputs if self.home.get(used) is home]

        needed = reachable([value], sources)
        return [each for each in home if each in needed]

    def slice(self, starts: Iterable[Hashable]) -> set[Hashable]:
        """All that decides whether these statements run, and what these values are."""
        return reachable(starts, self._needs)

    def _needs(self, node: Hashable) -> list[Hashable]:
        if isinstance(node, ir.Variable | ir.Memory):
            return list(self.writers.get(node, ()))
        assert isinstance(node, ir.Statement)
        needs: list[Hashable] = [*node.inputs, *filter(None, [self.parent.get(node)])]
        match node:
            case ir.Read() | ir.Write():
                needs.append(node.variable)
            case ir.Load() | ir.Store() if node.memory.space == "local":
                needs.append(node.memory)
            case ir.Scope():
                needs += self.leaves[node.label]
            case ir.Counter() if node in self.loop_of:
                needs.append(self.loop_of[node])
            case blocks.Each():
                needs += ir.walk(node.body)
        return needs

    def is_foreseeable(self, node: Hashable) -> bool:
        """Whether one unit can compute this node of a slice alone, and ahead of the others."""
        if isinstance(node, ir.Load):
            return node.memory.space != "buffer" or node.memory not in self.written
        if isinstance(node, ir.Value) and is_block(node):
            return self.is_positional(node)
        return not isinstance(node, ir.Atomic | blocks.BlockOperation)

    def multiple(self, value: ir.Value, axis: int | None = None, group: int | None = None) -> int:
        """A power of two that divides an integer. In a block, it divides the first of each group along `axis`."""
        return gcd(self.steps.factor(value, axis, group), MOST_MULTIPLE)

    def _run_of(self, access: blocks.BlockAccess) -> Run | None:
        # A piece of a whole run may be read past the block's edge, and for that the buffer's end must be known.
        for group, axis in product(_GROUPS if ir.is_constant(access.end, 0) else (None, *_GROUPS), (1, 0)):
            followed = followed_axis([self.steps.step(index, axis, group) for index in access.indices])
            if followed is not None and ir.is_constant(access.strides[followed], 1):
                return Run(axis, followed, group)
        return None

    def whole_run_of(self, access: blocks.BlockAccess) -> Run | None:
        """Only one that goes from end to end of the block."""
        run = self.run_of(access)
        return None if run and run.group else run

    def alignment(self, access: blocks.BlockAccess) -> int:
        """How many elements, at most those of 16 bytes, divide the address at which each of its runs starts."""
        run, grain = self.run_of(access), 16 // element_of(moved_by(access)).size
        if run is None:
            return 1
        strides = () if access.tensor else (each for axis, each in enumerate(access.strides) if axis != run.followed)
        first = self.multiple(access.indices[run.followed], run.axis, run.group)
        return min(grain, run.group or grain, *map(self.multiple, (access.offset, *strides)), first)

    def whole_lanes(self, access: blocks.BlockAccess) -> int:
        """The most lanes for which each of its pieces is aligned, and all inside or all outside the buffer."""
        run = self.run_of(access)
        return min(self.alignment(access), self.multiple(access.shape[run.followed])) if run else 1


def followed_axis(slopes: list[int | None]) -> int | None:
    """The one index that steps by one, if no other moves."""
    return slopes.index(1) if slopes.count(1) == 1 and slopes.count(0) == len(slopes) - 1 else None


def moved_by(access: blocks.BlockAccess) -> ir.Value:
    return access.value if isinstance(access, blocks.Scatter) else access


def extents_of(node: ir.Value) -> tuple[int, int]:
    """Of its result, or of what it writes."""
    return shape_of(node) if node.type != types.UNIT else shape_of(*node.inputs)


def untransposed(value: ir.Value) -> tuple[ir.Value, bool]:
    """The value under any `.t()`, and whether their count is odd."""
    is_turned = False
    while isinstance(value, blocks.Transpose):
        value, is_turned = value.operand, not is_turned
    return value, is_turned


def sources_of(values: Iterable[ir.Value]) -> set[Hashable]:
    """These values and all that they are computed from. Unlike `Facts.slice`, it follows no variable or branch."""
    return reachable(values, lambda each: getattr(each, "inputs", ()))
