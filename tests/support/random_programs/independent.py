"""Random programs in a launch by `units` or `over`, with accesses whose indices are computed from the position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from random import Random
from unittest import mock

import numpy as np

import cubec
from cubec.compiler.passes import vectorise

from .batch import Assembler, Batch
from .compare import Results, by_features
from .tree import Node, code, joined, replaceable

_ACCESSES, _LENGTH = 6, 150
_SHAPES = (5,), (24,), (43,), (2, 16), (3, 13), (5, 3), (2, 2, 19)


class InVectors(Batch):
    """On a CPU it runs as vectors, whether or not they would pay."""

    def run(self, module: cubec.Module, device: cubec.Device) -> Results:
        with mock.patch.multiple(vectorise, _pays=lambda *_: True, _MOST_STATEMENTS=10**6, _MOST_DEPTH=24):
            return super().run(module, device)


def seeded(seed: int, count: int, devices: Sequence[str]) -> Iterator[tuple[Batch, list[str]]]:
    for wide, names in by_features(seed, devices).items():
        yield _Independent(Random(seed), count, wide).batch(), names


class _Independent(Assembler):
    has_barriers = False

    def __init__(self, random: Random, count: int, wide: Set[str]) -> None:
        self.shape = random.choice(_SHAPES)
        super().__init__(random, count, wide, int(np.prod(self.shape)))
        self.integers = ["usize", "i32", "u32", *["i64"] * ("i64" in wide)]
        self.elements["long"] = self._element_type()

    def launch(self) -> str:
        return f"over = {self.shape}" if len(self.shape) > 1 else f"units = {self.units}"

    def batch(self) -> Batch:
        element, plain = self.elements["long"], super().batch()
        column, row = (f"POS.{len(self.shape) - 1}", "POS.0") if len(self.shape) > 1 else ("ABSOLUTE_POS", "1")
        start = f"let (flat, column, row): (usize, usize, usize) = (ABSOLUTE_POS, {column}, {row});\n"
        accesses = joined("", [replaceable(self._access(at), "") for at in range(_ACCESSES)])
        parameters = f"long: &Array<{element}>, picked: &mut Tensor<{element}>, agreed: u32"
        attributes = f"#[launch({self.launch()})]\n#[allow(wrapping)]"
        kernel = code(f"{attributes}\nkernel fn indexed({parameters}) {{\n{start}$}}\n", accesses)
        picked = self._array("long", _ACCESSES, _LENGTH)
        arguments = plain.arguments | {"long": self._array("long", _LENGTH), "picked": picked}
        return InVectors(code("$$", plain.tree, kernel), arguments, plain.count, plain.pieces)

    def _access(self, number: int) -> Node:
        """No two units write one element."""
        step, offset = self.pick([1, 1, 1, 2, 3, 5]), self.pick([0, 0, 3, 120])
        place = self.pick(
            [f"flat * {step} + {offset}", f"flat - {offset}", f"{offset} + 20 - flat", "flat * (agreed as usize + 1)"]
        )
        copy = f"picked[{number}, {place}] = long[{self._index(self.pick(self.integers), 3)}];\n"
        scalar = self.pick(self.integers)
        if self.one_in(4):
            start, end, by = (self._index(scalar, 1) for _ in range(3))
            rounds = f"({start} % 50..{end} % 50).step_by({self.pick(['1', '3', f'{by} as usize % 4'])})"
            copy = f"for at in {rounds} {{ if at % 3 != 1 {{ picked[{number}, {place}] = long[at]; }} }}\n"
        return code(f"if {self._test(scalar, 2)} {{ {copy} }}\n" if self.one_in(3) else copy)

    def _level(self, scalar: str) -> str:
        """The same in all lanes, and now and then beside where the type wraps."""
        number = self.pick([1, 2, 3, 4, 7, 8, 15, 16, 20, 31, 64])
        edges = [f"({scalar}::MAX - {number})", f"({scalar}::MIN + {number})"] * (scalar != "usize")
        return self.pick([f"({number} as {scalar})"] * 6 + [f"(agreed as {scalar})", f"(row as {scalar})"] * 2 + edges)

    def _test(self, scalar: str, depth: int) -> str:
        sides = [self._index(scalar, depth - 1), self._index(scalar, 0) if self.one_in(4) else self._level(scalar)]
        test = f" {self.pick(['<', '<=', '>', '>=', '==', '!='])} ".join(sides[:: self.pick([1, -1])])
        return f"({test}) {self.pick(['&', '|'])} ({self._test(scalar, 1)})" if self.one_in(4) else test

    def _index(self, scalar: str, depth: int) -> str:
        if depth <= 0:
            return f"({self.pick(['flat', 'column'])} as {scalar})"
        inner, level = self._index(scalar, depth - 1), self._level(scalar)
        other = self.pick(self.integers)
        forms = [
            lambda: f"({inner} {self.pick(['+', '*', '&'])} {level})",
            lambda: f"{inner}.wrapping_sub({level})",
            lambda: f"{level}.wrapping_sub({inner})",
            lambda: f"({inner} {self.pick(['/', '%'])} {level})",
            lambda: f"({inner} {self.pick(['<<', '>>'])} {self.below(5)})",
            lambda: f"({inner} + {self._index(scalar, depth - 1)})",
            lambda: "{}({}, {})".format(self.pick(["min", "max"]), *[inner, level][:: self.pick([1, -1])]),
            lambda: f"select({self._test(scalar, depth)}, {self.pick([level, self._index(scalar, 0)])}, {inner})",
            lambda: f"({self._index(other, depth - 1)} as {scalar})",
        ]
        return self.pick(forms)()
