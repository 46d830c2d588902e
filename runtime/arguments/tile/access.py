"""Where an operand's positions lie in its buffer: its dimensions, its width, its checks and its stored tiles."""

from __future__ import annotations

from itertools import takewhile
from math import prod

from cubec.compiler import types
from cubec.compiler.host.tracing import example, maximum, minimum
from cubec.runtime.arguments.tile.labels import Dimension, dimensions_of, folded
from cubec.runtime.arguments.tile.refusal import Reason
from cubec.runtime.arguments.tile.space import Projection
from cubec.runtime.arguments.tile.statement import Statement
from cubec.runtime.arguments.views import values_per_word

LINE_BYTES = 16


class Access:
    """It raises the refusal where there is one. Strides and dynamic extents may be symbols, which no text may pin.

    What it decides from a number of the launch, an exported launcher must check: see `assumptions`.
    """

    def __init__(self, statement: Statement) -> None:
        self.statement, self.plan, self.space = statement, statement.plan, statement.plan.space
        self.lay_out(dimensions_of(statement))
        self.fields = values_per_word(statement.packing)
        # Of a value in a stage. A kernel may take packed or quantized values as any float, of at least two bytes.
        self.size = 2 if statement.packing or not statement.memory.dtype else statement.memory.dtype.size
        self.named = [name for each in self.projections for name, _ in each.terms]
        self.stepped = {self.space.wholes[name] for name in self.named}
        self.axes = self.stepped | {self.space.wholes[name] for name in statement.batches}
        # The axis that lines run along.
        terms = self.projections[-1].terms
        self.line_axis = max(terms, key=self._promise)[0] if terms else None
        self.minor = self._minor()
        self.width = self._width()
        self.unended = self.stepped - self._ended()
        self.guardable = {"zero": self.unended, "clamp": self.stepped, "unchecked": set()}[statement.boundary]
        self.guarded = {name for name in self.guardable if self._overhangs(name)}
        self.is_checked = self._checks()
        self.even_depths = [depth for depth in range(len(self.plan.cuts)) if self._cuts_evenly(depth)]
        self.runs, self.run_along = self._runs(), {name: self._run_along(name) for name in self.space.named}

    def lay_out(self, dimensions: list[Dimension]) -> None:
        self.dimensions = dimensions
        self.shape = tuple(each.extent for each in dimensions)
        self.strides = tuple(each.stride for each in dimensions)
        self.projections = tuple(each.projection for each in dimensions)
        # The tensor that the kernel gets.
        self.folds = folded(dimensions)
        self.bound_shape = tuple(prod(each.extent for each in fold) for fold in self.folds)
        self.bound_strides = tuple(fold[-1].stride for fold in self.folds)

    def _stage_extent(self, name: str) -> int:
        return self.plan.stage.window[self.space.wholes[name]]

    def _promise(self, term: tuple[str, int]) -> tuple[bool, bool, bool, int]:
        """How likely neighbours in a stage are to be neighbours in the buffer, along this term's axis."""
        name, coefficient = term
        return self._stage_extent(name) != 1, name in self.plan.innermost, coefficient == 1, self._stage_extent(name)

    def _minor(self) -> set[str]:
        """A stage is a matrix. Its rows run along the axes that a loop cuts, or along the others."""
        line = self.space.wholes[self.line_axis] if self.line_axis else None
        looped, others = self.stepped & self.plan.looped, self.stepped - self.plan.looped
        if looped and others:
            return looped if line in looped else others
        return {line} if line else set(self.stepped)

    def _width(self) -> int:
        stated = self.statement.width
        if stated and not self.statement.or_narrower:
            if why := self.why_not_served(stated):
                served = max(width for width in types.LINE_SIZES if not self.why_not_served(width))
                advice = f"the widest that it serves is {served}"
                raise self.statement.refusal(Reason.WIDTH, f"cannot be read in lines of {stated}: {why}", advice)
            return stated
        most = stated or max(self.plan.device.target.line_bytes // self.size, 1)
        return next(width for width in types.LINE_SIZES[::-1] if width <= most and not self.why_not_served(width))

    def stored_width(self, width: int) -> int:
        return max(1, width // self.fields)

    def alignment_for(self, width: int) -> int:
        """In bytes."""
        dtype = self.statement.memory.dtype
        line = self.stored_width(width) * (dtype.size if dtype else 1)
        return min(line, LINE_BYTES) if self.plan.device.target.has_pointers else line

    def why_not_served(self, width: int) -> str | None:
        if width == 1:
            return None
        memory, last, stored = self.statement.memory, self.dimensions[-1], self.stored_width(width)
        if width > memory.widest:
            return f"it is a view that keeps lines of {memory.widest} whole"
        if last.stride != 1 and (last.extent > 1 or not self.statement.packing):
            return f"its innermost stride is {example(last.stride)}, not 1"
        if last.extent % stored:
            return f"its innermost extent, {example(last.extent)}, is not a multiple of {stored}"
        for each in self.dimensions[:-1]:
            if each.extent > 1 and each.stride % stored:
                return f"its stride {example(each.stride)} is not a multiple of {stored}"
        if memory.alignment < self.alignment_for(width):
            return f"its address is not a multiple of {self.alignment_for(width)} bytes"
        return self._why_no_runs(width)

    def _why_no_runs(self, width: int) -> str | None:
        """Whether `width` steps along the line axis, from a multiple of that many, are such a run in the buffer."""
        name, last = self.line_axis, self.projections[-1]
        others = [coefficient for other, coefficient in last.terms if other != name]
        if (
            name is None
            or (name, 1) not in last.terms
            or last.divisor != 1
            or any(each % width for each in (*others, last.offset, last.modulus))
        ):
            return f"its innermost coordinate, `{last}`, does not run in whole lines"
        if self.statement.boundary == "clamp" and (self.statement.any_extent or not (last.label or last.modulus)):
            return f"its innermost coordinate, `{last}`, is clamped value by value"
        whole = self.space.named[self.space.wholes[name]]
        is_reused = self.named.count(name) > 1 + (
            self.statement.tiles.count(name) if self.statement.tiles else self.statement.is_tiled
        )
        is_mixed = whole.name in self.named and any(part.name in self.named for part in whole.parts)
        if name not in self.plan.innermost or is_reused or is_mixed:
            return f"a step along `{whole.name}` is not a step along its innermost dimension alone"
        if self.space.named[name].extent % width:
            return f"the extent of `{name}`, {example(self.space.named[name].extent)}, is not a multiple of {width}"
        for cut in self.plan.cuts[: self.plan.stage_depth + 1]:
            if whole.name in cut.axes and cut.window[whole.name] % width:
                return f"a tile's extent along `{whole.name}`, {cut.window[whole.name]}, is not a multiple of {width}"
        return None

    def _overhangs(self, name: str) -> bool:
        return self.space.wholes[name] in self.plan.overhangs and name in self.plan.outermost

    def values_along(self, at: int) -> int:
        return self.shape[at] * (self.fields if at == len(self.shape) - 1 else 1)

    def _ended(self) -> set[str]:
        """The axes that need no test of their own, since a dimension of the buffer ends where they do."""
        # The view that a kernel puts behind an unbound operand may be longer than its shape.
        ended, may_be_longer = set(), self.statement.any_extent or self.statement.memory.kind == "none"
        for at, each in enumerate(() if may_be_longer else self.projections):
            name = each.terms[0][0] if self.statement.is_tiled and each.terms and not each.modulus else each.label
            if name not in self.plan.outermost or (each.divisor > 1 and self.space.named[name].is_dynamic):
                continue
            if self.values_along(at) * each.divisor == self.space.named[name].extent:
                ended.add(self.space.wholes[name])
        return ended

    def reach(self, projection: Projection) -> tuple[int, int]:
        """The lowest and the highest sum, before any division, at the positions that pass the tests of the axes."""
        low = high = projection.offset
        for name, coefficient in projection.terms:
            is_unguarded = self._overhangs(name) and self.space.wholes[name] not in self.guarded
            last = coefficient * ((self.plan.padded(name) if is_unguarded else self.space.named[name].extent) - 1)
            low, high = low + minimum(last, 0), high + maximum(last, 0)
        return low, high

    def _checks(self) -> list[bool]:
        return [self.statement.boundary != "unchecked" and self._can_leave(at) for at in range(len(self.dimensions))]

    def _can_leave(self, at: int) -> bool:
        projection = self.projections[at]
        if self.statement.memory.kind == "view" or (self.statement.any_extent and not projection.modulus):
            return True
        if 0 in self.shape:
            return True
        if projection.modulus:
            return False
        low, high = self.reach(projection)
        is_dynamic = any(self.space.named[name].is_dynamic for name, _ in projection.terms)
        return is_dynamic or low < 0 or high // projection.divisor >= self.values_along(at)

    def _cuts_evenly(self, depth: int) -> bool:
        """Whether each region lies within one stored tile, or is whole ones, however they nest.

        A position's offset is then that of the region's origin plus one that is the same in all regions.
        """
        cut, digits = self.plan.cuts[depth], [each for each in self.projections if each.modulus]

        def nests(name: str, size: int) -> bool:
            extent = cut.window.get(name)
            return extent is not None and name not in cut.ragged and (extent % size == 0 or size % extent == 0)

        # A step along a merged axis carries from one part to the next.
        is_linear = all(name in cut.window or cut.window[self.space.wholes[name]] == 1 for name in self.named)
        return (
            bool(digits) and is_linear and all(nests(each.terms[0][0], each.divisor * each.modulus) for each in digits)
        )

    def _runs(self) -> tuple[int, ...]:
        """The levels whose regions are each one stored tile with no gaps."""
        tile, found = dict.fromkeys(self.stepped, 1), set()
        for each in reversed([each.projection for each in self.dimensions if each.is_gapless]):
            tile[each.terms[0][0]] = each.divisor * each.modulus
            found |= {depth for depth in self.even_depths if tile.items() <= self.plan.cuts[depth].window.items()}
        return tuple(sorted(found))

    def _run_along(self, name: str) -> int:
        """How many steps along an axis, from a multiple of that many, follow one bound dimension. 0 for all."""

        def is_own(each: Dimension) -> bool:
            return each.projection.terms == ((name, 1),)

        for fold in reversed(self.folds):
            digits = [each for each in reversed(fold) if each.projection.modulus != 1]
            if any(map(is_own, digits)):
                return prod(each.projection.modulus for each in takewhile(is_own, digits))
        return 0
