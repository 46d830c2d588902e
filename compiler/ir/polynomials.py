"""Polynomials with integer coefficients. Their unknowns are numbered."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import gcd, prod

from cubec.compiler.ir import ranges

# The unknowns that are multiplied, in rising order.
Monomial = tuple[int, ...]


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = tuple(sorted([term for term in sums.items() if term[1]]))

    @staticmethod
    def of(number: Polynomial | int) -> Polynomial:
        return number if isinstance(number, Polynomial) else Polynomial([((), number)])

    @staticmethod
    def unknown(number: int) -> Polynomial:
        return Polynomial([((number,), 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial(self.terms + Polynomial.of(other).terms)

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial([*self.terms, *[(monomial, -c) for monomial, c in Polynomial.of(other).terms]])

    def __neg__(self) -> Polynomial:
        return self * -1

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        if isinstance(other, int):
            return Polynomial([(monomial, coefficient * other) for monomial, coefficient in self.terms])
        return Polynomial([(tuple(sorted(a + b)), c * d) for a, c in self.terms for b, d in other.terms])

    @property
    def constant(self) -> int:
        return self.terms[0][1] if self.terms and not self.terms[0][0] else 0

    @property
    def varying(self) -> Polynomial:
        """Without its constant."""
        return Polynomial(self.terms[1:]) if self.constant else self

    @property
    def unknowns(self) -> set[int]:
        return {unknown for monomial, _ in self.terms for unknown in monomial}

    @property
    def is_small(self) -> bool:
        return len(self.terms) <= 12 and all([len(monomial) <= 3 for monomial, _ in self.terms])

    def slope(self, unknown: int) -> Polynomial | None:
        """What the unknown is multiplied by. None if that includes itself."""
        if any([monomial.count(unknown) > 1 for monomial, _ in self.terms]):
            return None
        return Polynomial([(tuple([x for x in each if x != unknown]), c) for each, c in self.terms if unknown in each])

    def modulo(self, bits: int) -> Polynomial:
        """With each coefficient as the signed number of that width, so that adding the highest is subtracting 1."""
        half = 1 << bits - 1
        if all([-half <= coefficient < half for _, coefficient in self.terms]):
            return self
        return Polynomial([(monomial, (c + half) % (2 * half) - half) for monomial, c in self.terms])

    def span(self, bounds: Callable[[int], ranges.Bounds]) -> ranges.Bounds:
        """Its lowest and highest, from those of each unknown."""
        lowest = highest = 0
        for monomial, coefficient in self.terms:
            low = high = coefficient
            for unknown in monomial:
                least, most = bounds(unknown)
                corners = low * least, low * most, high * least, high * most
                low, high = min(corners), max(corners)
            lowest, highest = lowest + low, highest + high
        return lowest, highest

    def divisor(self, multiple: Callable[[int], int]) -> int:
        """A number that divides it, from one that divides each unknown. Zero if it is zero."""
        return gcd(*[coefficient * prod(map(multiple, monomial)) for monomial, coefficient in self.terms])
