"""Gives every block a frame.

Axes that an operation joins become one *axis class*, and blocks that share a class are a *family*, which splits the
units once. One class of each block is *major*, and the other *minor*: that one has the lines. Where an operation
would break this, its operand keeps its own frame, and goes through shared memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from cubec.compiler import types
from cubec.compiler.blocks.facts import Facts, extents_of, moved_by
from cubec.compiler.blocks.frames import ONE, Frame, Spread
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import is_block, shape_of

MAJOR, MINOR = 0, 1
# A block with a shorter side is read or written across its lines, sooner than go through shared memory.
_WORTH_TURNING = 8


@dataclass(eq=False)
class Axis:
    extent: int
    role: int | None = None
    merged: Axis | None = None
    # The other axes of the blocks that have this one.
    partners: list[Axis] = field(default_factory=list)

    @property
    def leader(self) -> Axis:
        return self.merged.leader if self.merged else self


Axes = tuple[Axis | None, Axis | None]


@dataclass(eq=False)
class Family:
    members: dict[Hashable, Axes] = field(default_factory=dict)
    # The largest extent in each role.
    shape: tuple[int, int] = (1, 1)

    def of_kind(self, kind: type) -> list[ir.Value]:
        return [each for each in self.members if isinstance(each, kind) and isinstance(each, ir.Value)]

    @property
    def is_reduced(self) -> bool:
        """Whether a reduction takes a block of it."""
        return any(isinstance(each, tuple) and isinstance(each[0], blocks.Reduce) for each in self.members)

    def role_of(self, member: Hashable, axis: int) -> int | None:
        found = self.members[member][axis]
        return found.leader.role if found else None


class Layouts:
    """`held` are the values that live in registers. `feeds` says whether a product can take its left operand there."""

    def __init__(self, facts: Facts, held: set[ir.Value], feeds: Callable[[blocks.Product], bool]) -> None:
        self.facts, self.feeds = facts, feeds
        self.axes: dict[Hashable, Axes] = {}
        self.has_conversions = False
        for statement in facts.statements:
            if isinstance(statement, ir.Declare | ir.Write) and is_block(statement.value):
                if isinstance(statement, ir.Declare):
                    self.axes[statement.variable] = _fresh(shape_of(statement.value))
                self._join(self.axes[statement.variable], statement.value)
            elif isinstance(statement, ir.Value) and statement in held:
                self.axes[statement] = self._axes_of(statement)
        self.families = self._families()
        self.frames: dict[Hashable, Frame] = {}

    def _axes_of(self, node: ir.Value) -> Axes:
        match node:
            case ir.Read():
                return self.axes[node.variable]
            case blocks.Transpose():
                return self.axes[node.operand][::-1]
            case blocks.Reduce() | blocks.Scan():
                # These have the frame of their operand, and a reduction's result lacks an axis of it.
                axes = self.axes.get(node.operand) or _fresh(shape_of(node.operand))
                self.axes[node, "operand"] = axes
                if isinstance(node, blocks.Scan):
                    return axes
                return axes[0] if node.axis == 1 else None, axes[1] if node.axis == 0 else None
        axes = _fresh(extents_of(node))
        if isinstance(node, blocks.Product):
            _assign(axes[0], MAJOR)
            left, _, *addend = node.operands
            if self.feeds(node):
                self._join(_paired(axes[0], Axis(shape_of(left)[1])), left)
            operands = addend
        else:
            operands = list(node.inputs)
        run = self.facts.run_of(node) if isinstance(node, blocks.BlockAccess) else None
        if run and min(extents_of(node)) >= _WORTH_TURNING:
            _assign(axes[run[0]], MINOR)
        # The widest first, so that it is never the one to be moved.
        for operand in sorted(operands, key=lambda each: min(shape_of(each)) == 1):
            self._join(axes, operand)
        if run and all(axes):
            _assign(axes[run[0]], MINOR)
        return axes

    def _join(self, axes: Axes, operand: ir.Value) -> None:
        if operand not in self.axes:
            return
        pairs = [(ours, theirs) for ours, theirs in zip(axes, self.axes[operand], strict=True) if ours and theirs]
        if _can_merge(pairs):
            for ours, theirs in pairs:
                _merge(ours.leader, theirs.leader)
        else:
            self.has_conversions = True

    def _families(self) -> list[Family]:
        for rows, columns in sorted(self.axes.values(), key=lambda axes: not all(axes)):
            _assign(columns or rows, MINOR)
        family_of: dict[Axis, Family] = {}
        families: dict[Family, None] = {}
        for member, axes in self.axes.items():
            first = next((axis.leader for axis in axes if axis), None)
            family = family_of.get(first) if first else None
            if family is None:
                family, extents = Family(), defaultdict[int | None, int](lambda: 1)
                for axis in _component(first) if first else ():
                    family_of[axis], extents[axis.role] = family, max(extents[axis.role], axis.extent)
                family.shape = extents[MAJOR], extents[MINOR]
            family.members[member], families[family] = axes, None
        return list(families)

    def settle(self, family: Family, spread: Callable[[int, int], Spread], shift: ir.Value | None = None) -> None:
        """`spread` takes an extent and a role."""

        def of(axis: Axis | None) -> Spread:
            if axis is None:
                return ONE
            return replace(spread(axis.extent, axis.leader.role or MAJOR), shift=shift if axis.leader.role else None)

        self.frames |= {member: Frame(of(rows), of(columns)) for member, (rows, columns) in family.members.items()}

    def runs(self, family: Family) -> list[tuple[blocks.BlockAccess, types.Scalar]]:
        """The accesses whose neighbours in memory lie along the family's lines."""
        found = []
        for access in family.of_kind(blocks.BlockAccess):
            assert isinstance(access, blocks.BlockAccess)
            run = self.facts.run_of(access)
            if run and family.role_of(access, run[0]) == MINOR and not access.memory.atomic:
                found.append((access, blocks.element_of(moved_by(access))))
        return found


def _fresh(shape: tuple[int, int]) -> Axes:
    rows, columns = (Axis(extent) if extent > 1 else None for extent in shape)
    return _paired(rows, columns)


def _paired(rows: Axis | None, columns: Axis | None) -> Axes:
    if rows and columns:
        rows.leader.partners.append(columns)
        columns.partners.append(rows)
        if (role := rows.leader.role) is not None:
            columns.role = 1 - role
    return rows, columns


def _component(start: Axis) -> dict[Axis, int]:
    """The classes of its family, each with whether its role differs from that of `start`."""
    found, waiting = {start.leader: 0}, [start.leader]
    while waiting:
        axis = waiting.pop()
        for partner in (each.leader for each in axis.partners):
            if partner not in found:
                found[partner] = 1 - found[axis]
                waiting.append(partner)
    return found


def _assign(axis: Axis | None, role: int) -> None:
    """It does nothing if the axis has a role. A family has all its roles or none."""
    if axis and axis.leader.role is None:
        for member, differs in _component(axis).items():
            member.role = role ^ differs


def _can_merge(pairs: list[tuple[Axis, Axis]]) -> bool:
    """The two pairs of a whole block agree or clash together, so the first decides."""
    for ours, theirs in pairs[:1]:
        roles = ours.leader.role, theirs.leader.role
        if None not in roles:
            return roles[0] == roles[1]
        return _component(ours).get(theirs.leader, 0) == 0
    return True


def _merge(ours: Axis, theirs: Axis) -> None:
    if ours is theirs:
        return
    for one, other in (ours, theirs), (theirs, ours):
        if one.role is not None:
            _assign(other, one.role)
    # The newer joins the older, which keeps chains short.
    ours.merged = theirs
    theirs.partners += ours.partners
