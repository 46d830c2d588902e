"""A sum of products over named axes, which is what a matmul, an einsum and a convolution all are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf, prod

from cubec.compiler.host.tracing import example
from cubec.runtime.arguments.tile.space import Projection
from cubec.runtime.arguments.values import untraced
from cubec.runtime.arguments.views import View
from cubec.runtime.arrays.memory import Region


@dataclass
class Term:
    """An array or a view, with the coordinate of each of its dimensions."""

    array: Region | View
    coordinates: tuple[Projection, ...]

    def __post_init__(self) -> None:
        self.axes = [name for each in self.coordinates for name, _ in each.terms]
        self.is_view = isinstance(self.array, View)
        # An array with one axis for each dimension, whose dimensions can be merged and reordered.
        self.is_plain = not self.is_view and all(each.label for each in self.coordinates)

    @staticmethod
    def of(array: Region | View, coordinates: Iterable[Projection | str | int]) -> Term:
        return Term(array, tuple(map(Projection.of, coordinates)))

    @property
    def region(self) -> Region:
        assert isinstance(self.array, Region)
        return self.array

    def stride(self, name: str) -> int:
        """How far a step along an axis moves in memory. A view counts as being in C order."""
        strides = range(len(self.coordinates), 0, -1) if self.is_view else self.region.strides
        return sum(dict(each.terms).get(name, 0) * step for each, step in zip(self.coordinates, strides, strict=True))

    def densest(self, extents: Mapping[str, int]) -> str | None:
        stepped = [name for name in self.axes if extents[name] > 1 and self.stride(name)]
        return min(reversed(stepped), key=lambda name: abs(self.stride(name)), default=None)

    def over(self, names: Sequence[str], extents: Mapping[str, int]) -> Term:
        """A plain term with one dimension for each of these axes. It repeats along those that it lacks."""
        return Term.of(self.region.arranged((extents[name] for name in names), map(self.stride, names)), names)

    def _with_dimensions(self, order: Sequence[int]) -> Term:
        return Term(self.region.transposed(order), tuple(self.coordinates[at] for at in order))

    def without(self, names: Iterable[str]) -> Term:
        dropped = set(names)
        return self._with_dimensions([at for at, each in enumerate(self.coordinates) if each.label not in dropped])

    def in_order(self, names: Sequence[str]) -> Term:
        """A gathered dimension stands where its last axis does."""
        places = [max((names.index(name) for name, _ in each.terms), default=0) for each in self.coordinates]
        return self._with_dimensions(sorted(range(len(places)), key=places.__getitem__))


@dataclass
class Contraction:
    """`out = a * b + bias`, summed over the axes that `out` lacks. Within each group, `extents` has the order."""

    extents: Mapping[str, int]
    a: Term
    b: Term
    out: Term
    bias: Term | None = None

    def __post_init__(self) -> None:
        self.terms = [term for term in (self.a, self.b, self.out, self.bias) if term]
        kept = [name for name in self.extents if name in self.out.axes]
        self.rows = [name for name in kept if name in self.a.axes and name not in self.b.axes]
        self.columns = [name for name in kept if name in self.b.axes and name not in self.a.axes]
        self.batch = [name for name in kept if name not in self.rows + self.columns]
        self.sums = [name for name in self.extents if name not in kept]

    def size(self, names: Iterable[str]) -> int:
        return prod(self.extents[name] for name in names)

    def untraced(self) -> Contraction:
        terms = (replace(term, array=untraced(term.array)) for term in self.terms)
        return Contraction({name: example(extent) for name, extent in self.extents.items()}, *terms)

    def simplified(self) -> Contraction:
        """With as few axes as the strides allow, and each group's densest last. No element moves."""
        work = self._without_repeats()
        if all(term.is_plain for term in work.terms) and work.out.densest(work.extents) in work.rows:
            work = replace(work, a=work.b, b=work.a)
        work = work._sorted()
        for group in work.batch, work.rows, work.columns, work.sums:
            for outer, inner in pairwise(group):
                work = work._merged(outer, inner)
        return work

    def _without_repeats(self) -> Contraction:
        """An axis of extent 1 goes. So does one along which an operand repeats, if the other one spans it."""
        fixed = {name for term in self.terms if not term.is_plain for name in term.axes}
        # Against a view, such as quantized weights, one contiguous row then shares the trace of a few.
        arrays = (term.region for term in (self.a, self.out) if term.is_plain)
        if self.b.is_view and len(self.rows) == 1 and all(each.is_contiguous for each in arrays):
            fixed.update(self.rows)
        single = {name for name, extent in self.extents.items() if name not in fixed and extent == 1}
        a, b, out, *bias = (term.without(single) if term.is_plain else term for term in self.terms)
        if a.is_plain:
            a = a.without(name for name in out.axes if not a.stride(name) and b.stride(name))
        if b.is_plain:
            b = b.without(name for name in out.axes if not b.stride(name) and a.stride(name))
        bias = [each.without(it for it in each.axes if self.extents[it] == 1 or not each.stride(it)) for each in bias]
        return Contraction({name: each for name, each in self.extents.items() if name not in single}, a, b, out, *bias)

    def _sorted(self) -> Contraction:
        """Each group takes the order of the first or larger term whose lines run along it. A gather keeps its own."""

        def order(group: list[str], terms: list[Term]) -> list[str]:
            if len(group) < 2 or not all(term.is_plain for term in terms):
                return group
            if group is self.sums and self.size(self.a.axes) < self.size(self.b.axes):
                terms.reverse()
            leader = next((term for term in terms if term.densest(self.extents) in group), terms[-1])
            return sorted(group, key=lambda name: -(abs(leader.stride(name)) or inf))

        names = order(self.batch, [self.out]) + order(self.rows, [self.a, self.out])
        names += order(self.columns, [self.b, self.out]) + order(self.sums, [self.a, self.b])
        return replace(self, extents={name: self.extents[name] for name in names})

    def _merged(self, outer: str, inner: str) -> Contraction:
        """If every term steps through the two as through one, which keeps the inner's name."""
        having = [term for term in self.terms if outer in term.axes or inner in term.axes]
        if not all(term.is_plain and term.stride(outer) == term.stride(inner) * self.extents[inner] for term in having):
            return self
        extents = {name: extent for name, extent in self.extents.items() if name != outer}
        extents[inner] *= self.extents[outer]
        terms = (term.over(term.without([outer]).axes, extents) if term.is_plain else term for term in self.terms)
        return Contraction(extents, *terms)

    def as_matrices(self) -> Contraction:
        """With an axis of extent 1 for each of the rows, the columns and the sum that has none.

        Names are compiled in, so each axis is named for its role. Then like contractions share their kernels.
        """
        groups = {"batch": self.batch, "m": self.rows, "n": self.columns, "k": self.sums}
        names = {name: f"{role}{at}" for role, group in groups.items() for at, name in enumerate(group)}

        def renamed(coordinate: Projection) -> Projection:
            return replace(coordinate, terms=tuple((names[name], step) for name, step in coordinate.terms))

        terms = [Term.of(term.array, map(renamed, term.coordinates)) for term in self.terms]
        extents = {new: self.extents[old] for old, new in names.items()}
        for name, having in ("m0", (0, 2)), ("n0", (1, 2)), ("k0", (0, 1)):
            if name not in extents:
                extents[name] = 1
                for at in having:
                    terms[at] = terms[at].over([*terms[at].axes, name], extents)
        return Contraction(extents, *terms)

    def is_k_major(self, term: Term) -> bool:
        """Whether an array's elements lie closer along the sum than along its rows or columns."""
        own = (self.rows if term is self.a else self.columns)[-1]
        across, along = (
            abs(term.stride(name)) or inf if self.extents[name] > 1 else 1.5 for name in (own, self.sums[-1])
        )
        return along <= across

    def has_lines(self, term: Term) -> bool:
        """Whether its densest axis is the last of a group, so that neighbouring units touch neighbouring memory."""
        groups = [self.columns] if term is self.out else [self.rows, self.columns, self.sums]
        return term.densest(self.extents) in (None, *(group[-1] for group in groups if group))
