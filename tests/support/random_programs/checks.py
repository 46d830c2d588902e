"""Random kernels whose indices come close to an edge, for the passes that prove, version, coarsen and merge.

All arithmetic is on integers, so results are exact. Each array lies inside a larger one that holds no zero, where a
stray read or write shows.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

import cubec
from cubec.compiler.host import tailoring

from .compare import Results
from .tree import Code, Node, code, indented, joined, replaceable

_TYPES = {"u8": "u1", "i16": "i2", "u32": "u4", "i32": "i4", "f32": "f4"}
_MARGIN, _LAUNCHES, _UNITS = 64, 3, 64
_RECORD = np.dtype([("f0", "u4"), ("f1", "f4"), ("f2", "i2"), ("f3", "i2"), ("f4", "u4")])


@dataclass
class Kernel:
    tree: Node
    # For each launch and parameter: a number, or an array's type, shape, distance from an aligned address and whether
    # it is transposed. `twin` names the array that it is: `out` or `other`.
    launches: list[dict]
    pieces = ()

    @property
    def source(self) -> str:
        return indented(str(self.tree))

    def run(self, module: cubec.Module, device: cubec.Device) -> Results:
        results, random = {}, np.random.default_rng(0)
        for number, launch in enumerate(self.launches):
            wholes, arguments = {}, dict(launch)
            for name in (name for name, it in launch.items() if isinstance(it, list)):
                dtype, shape, shift, is_transposed = launch[name]
                items = random.integers(1, 100, prod(shape) + 3 * _MARGIN)
                whole = wholes[name] = device.tensor(items.astype(_RECORD if dtype == "record" else dtype))
                part = whole[_MARGIN + shift :][: prod(shape)]
                arguments[name] = part.reshape(shape[::-1]).T if is_transposed else part.reshape(shape)
            arguments["twin"] = arguments[launch["twin"]]
            del arguments["other"]
            with mock.patch.multiple(tailoring, UNITS_PER_PROCESSOR=0, UNITS_ON_A_CPU=0):
                module.main(**arguments)
            results |= {f"{name} of launch {number}": whole.numpy() for name, whole in wholes.items()}
        return results

    def difference(self, expected: Results, actual: Results, device: cubec.Device) -> str | None:
        for name, wanted in expected.items():
            for at in np.flatnonzero(wanted != actual[name])[:1]:
                return f"{name} has {actual[name][at]} at {at}, not {wanted[at]}; {self.launches[int(name[-1])]}"
        return None

    def inconsistency(self, expected: Results) -> None:
        return None

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "main.cube").write_text(self.source, encoding="utf-8")
        (folder / "launches.json").write_text(json.dumps(self.launches), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Kernel:
        source, launches = ((folder / name).read_text(encoding="utf-8") for name in ("main.cube", "launches.json"))
        return cls(Node([source]), json.loads(launches))


def seeded(seed: int, devices: Sequence[str]) -> Iterator[tuple[Kernel, list[str]]]:
    yield _Writer(Random(seed)).kernel(), list(devices)


class _Writer:
    def __init__(self, random: Random) -> None:
        self.random, self.pick = random, random.choice
        self.has_cubes = self.one_in(6)
        self.rank = 1 if self.has_cubes else self.pick([1, 1, 2, 2, 2, 3, 4])
        # Half of the kernels are regular enough to be coarsened and merged.
        self.is_plain, self.channels, self.fields = self.one_in(2), self.pick([1, 1, 2, 3, 4]), self.pick([2, 3, 4, 8])
        self.types = {name: self.pick(list(_TYPES)) for name in ("a", "rows", "flat", "pairs", "out", "turned")}
        self.positions = [f"p{axis}" for axis in range(self.rank)]
        self.counters: list[str] = []
        self.names = iter(range(10**6))
        self.requires = {name: self.one_in(2) for name in ("a", "rows", "flat", "n")}
        # The extents of the grid that are constants.
        self.fixed = {axis: self.pick([1, 2, 8, 32]) for axis in range(self.rank) if self.one_in(5)}

    def one_in(self, count: int) -> bool:
        return self.random.randrange(count) == 0

    def kernel(self) -> Kernel:
        extents = [f"out.shape({axis})" for axis in range(self.rank)]
        place, shape = ", ".join(self.positions), f"({', '.join(extents)},)"
        if self.has_cubes:
            launch = f"cubes = {extents[0]}.div_ceil({_UNITS}), cube_dim = {_UNITS}"
            start = (
                f"let p0 = ABSOLUTE_POS;\nshared kept: [u32; {_UNITS}];\nkept[UNIT_POS] = a[p0] as u32;\nsync_cube();"
            )
        else:
            launch = f"over = {shape}" + self.pick(["", "", "", ", cube_dim = (8, 4, 2)", ", cube_dim = 48"])
            start = f"let ({place},) = POS;"
        conditions = {
            "a": " && ".join(f"a.shape({at}) {self.pick(['==', '>='])} {it}" for at, it in enumerate(extents)),
            "rows": f"rows.shape(-1) == {self.fields} && rows.shape(0) >= {extents[0]}",
            "flat": f"flat.len() >= {' * '.join(extents)}",
            "n": "n <= 40 && n % 4 == 0",
        }
        required = [replaceable(f"#[require({it})]\n", "") for name, it in conditions.items() if self.requires[name]]
        required += [f"#[require({extents[axis]} == {it})]\n" for axis, it in self.fixed.items()]
        kinds = {"flat": "&Array<{}>", "pairs": "&Array<Line<{}, 2>>"}
        kinds |= dict.fromkeys(("out", "turned"), "&mut Tensor<{}>")
        arrays = [f"{name}: {kinds.get(name, '&Tensor<{}>').format(it)}" for name, it in self.types.items()]
        arrays += [f"twin: &Tensor<{self.types['out']}>", "records: &Array<(u32, f32, i16, i16, u32)>"]
        parameters = ", ".join([*arrays, "wide: usize"])
        stores = [
            f"out[{place}, {at}] {self.pick(['=', '=', '+='])} {self._kept('out', at)};\n"
            for at in range(self.channels)
        ]
        stores += [f"turned[{', '.join(self.positions[::-1])}] = {self._kept('turned', 0)};\n"] * self.one_in(3)
        stores += [f"sum += twin[{place}, {self.random.randrange(self.channels)}] as u32;\n" for _ in stores[1:]]
        self.random.shuffle(stores)
        head = f"#[launch({launch})]\n#[allow(wrapping)]\nkernel fn main({parameters}, n: usize, m: i32) {{\n{start}\n"
        body = joined("", [self._statements(2), *(replaceable(each, "") for each in stores)])
        tree = code(f"${head}let mut sum = 1u32;\n$}}\n", joined("", ["", *required]), body)
        return Kernel(tree, self._launches())

    def _kept(self, name: str, at: int) -> str:
        return f"((sum >> {at}) % 97) as {self.types[name]}"

    def _launches(self) -> list[dict]:
        is_aligned, launches = not self.one_in(4), []
        # A launch with such an argument has a 64-bit `usize`.
        wide, twin = self.one_in(6) << 32, self.pick(["out", "other"])
        transposed = [name for name in ("a", "rows", "out", "turned") if self.one_in(8)]
        for _ in range(_LAUNCHES):
            last = self.pick([16, 32, 48, 64, 144] if is_aligned and self.rank > 1 else [1, 2, 7, 33, 64, 131, 1030])
            shape = [*(self.pick([1, 2, 5, 8, 37] if self.rank < 4 else [1, 3, 7]) for _ in range(self.rank - 1)), last]
            if self.rank > 2 and self.one_in(4):
                # Cubes that tiled this would be mostly idle.
                shape = [150, *[1] * (self.rank - 3), 3, self.pick([3, 16])]
            shape = [self.fixed.get(axis, it) for axis, it in enumerate(shape)]

            def near(name: str, shape: list[int] = shape) -> list[int]:
                grain = 16 if is_aligned else 1
                return [max(it + self.pick([0, 0, 0, -grain, grain]) * (not self.requires[name]), 0) for it in shape]

            shapes = {"a": near("a"), "rows": [*near("rows"), self.fields], "flat": near("flat", [prod(shape)])}
            shapes |= {"out": [*shape, self.channels], "other": [*shape, self.channels], "turned": shape[::-1]}
            shapes |= {"pairs": [2 * near("flat", [prod(shape)])[0]], "records": near("flat", [prod(shape)])}
            dtypes = {name: _TYPES[it] for name, it in self.types.items()}
            dtypes |= {"other": dtypes["out"], "records": "record"}
            arrays = {
                name: [dtypes[name], each, 0 if is_aligned else self.pick([0, 2 if name == "pairs" else 1, 4])]
                for name, each in shapes.items()
            }
            arrays = {name: [*each, name in transposed] for name, each in arrays.items()}
            n = self.pick([0, 4, 8, 40] if self.requires["n"] else [0, 1, 3, 8, 45])
            m = self.pick([-3, -1, 0, 2, 2**31 - 2, -(2**31)])
            launches.append({**arrays, "twin": twin, "wide": wide, "n": n, "m": m})
        return launches

    def _statements(self, depth: int) -> Node:
        return joined("", [replaceable(self._statement(depth), "") for _ in range(self.random.randint(1, 2 + depth))])

    def _statement(self, depth: int) -> Code:
        kind = self.pick(["read"] * (8 if self.is_plain else 3) + ["if", "leave", "for", "for", "while"] * (depth > 0))
        if kind == "if":
            arms = self._statements(depth - 1), self._statements(depth - 1) if self.one_in(2) else ""
            return code(f"if {self._test(2)} {{\n$}} else {{\n$}}\n", *arms)
        if kind == "leave":
            return f"if {self._test(2)} {{ {self.pick(['break', 'continue']) if self._is_in_for else 'return'}; }}\n"
        if kind == "for" or (kind == "while" and not self.is_plain):
            return self._loop(kind, depth)
        return f"sum = sum * 31 + {self._read()} as u32;\n"

    @property
    def _is_in_for(self) -> bool:
        return bool(self.counters) and self.counters[-1].startswith("(k")

    def _loop(self, kind: str, depth: int) -> Code:
        number, axis = next(self.names), self.random.randrange(self.rank)
        if kind == "for":
            short, near = ["0..3", "-2i32..=2", "0..4"], f"min({self._index(axis, 1)}, 50)"
            long = ["0..n", "(0..n).step_by(4)", "1..n / 2", f"{near}..n", f"(0..{near}).step_by(n)", "(0..n).rev()"]
            head, tail = (
                f"for k{number} in {self.pick(short + [*long, 'max(m, -4)..3'] * (not self.is_plain))} {{\n",
                "",
            )
        else:
            first = self.pick([f"a.shape({axis})", "n", "32", self.positions[axis]])
            change = self.pick(["{0} / 2", "{0} >> 2", "{0} / 2 + (t{1} == 1) as usize * 70", "{0} * 3 / 4"])
            head = f"let (mut v{number}, mut t{number}): (usize, u32) = ({first}, 0);\n"
            head += f"while v{number} > 0 && t{number} < 5 {{\n"
            tail = f"t{number} += 1;\nv{number} = {change.format(f'v{number}', number)};\n"
        self.counters.append(f"({'k' if kind == 'for' else 'v'}{number} as usize)")
        body = self._statements(depth - 1)
        self.counters.pop()
        return code(f"{head}${tail}}}\n", body)

    def _read(self) -> str:
        name = self.pick(["a", "a", "a", "rows", "flat", "flat", *["kept"] * (3 * self.has_cubes)])
        indices = [
            self._index(axis, self.pick([0, 0, 1] if self.is_plain else [0, 1, 2, 3])) for axis in range(self.rank)
        ]
        if name == "kept":
            return f"kept[{indices[0].replace('p0', 'UNIT_POS')}]"
        if name == "flat":
            flat = indices[0]
            for axis, index in enumerate(indices[1:], 1):
                flat = f"({flat} * out.shape({axis}) + {index})"
            records = " + ".join(f"records[{flat}].{each} as u32" for each in self.random.sample(range(5), 3))
            return self.pick([f"flat[{flat}]", f"flat[{flat}]", f"pairs[{flat}][{self.pick('01')}]", f"({records})"])
        if name == "a":
            return f"a[{', '.join(indices)}]"
        fields = self.random.sample(range(self.fields + 1), self.pick([1, 2, self.fields]))
        return "({})".format(" + ".join(f"rows[{', '.join(indices)}, {each}] as u32" for each in fields))

    def _limit(self, axis: int) -> str:
        extent = self.pick([f"a.shape({axis})"] * 3 + [f"out.shape({axis})", "n", str(_UNITS)])
        return self.pick([extent] * 3 + [f"({extent} - 1)"] * 2 + [f"({extent} + 1)", f"({extent} - 2)"])

    def _test(self, depth: int) -> str:
        axis, by = self.random.randrange(self.rank), self.pick(["<", "<", "<=", ">", ">=", "==", "!="])
        left, right = self._index(axis, self.pick([0, 0, 1])), self.pick([self._limit(axis), "0", "1", "2"])
        test = f"({left} as i32) {by} ({right} as i32)" if self.one_in(4) else f"{left} {by} {right}"
        return f"({test} {self.pick(['&&', '||'])} {self._test(depth - 1)})" if depth > 1 and self.one_in(2) else test

    def _index(self, axis: int, depth: int) -> str:
        if depth <= 0:
            own, counter = self.positions[axis], self.pick(self.counters or [self.positions[axis]])
            return self.pick([own, counter, f"({own} + {counter})", f"({own} - {counter})"] if self.counters else [own])
        inner, limit, small = self._index(axis, depth - 1), self._limit(axis), self.pick([1, 1, 2, 3, 4])
        edges = [self.pick([limit, "0"]) for _ in range(2)]
        forms = [f"({inner} + {small})", f"({inner} - {small})"] * (8 if self.is_plain else 3)
        forms += [
            f"({inner} * {small + 1} + {self.pick([0, 1, 3])})",
            f"({inner} {self.pick(['/', '%', '&', '>>', '^', '|'])} {small})",
            f"({inner} {self.pick(['/', '%', '&', '*'])} {limit})",
            f"(({inner} + {limit} {self.pick('+-')} {small}) % {limit})",
            f"({limit} - {inner})",
            f"{self.pick(['min', 'max'])}({inner}, {limit})",
            f"(clamp({inner} as i32 {self.pick('+-')} {self.pick([small, 'm'])}, 0, {limit} as i32) as usize)",
            f"(mod_floor({inner} as i32 - {small}, {limit} as i32) as usize)",
            f"((({inner} as i32 - {small}) {self.pick('/%')} {self.pick([small, 'm'])}) as usize)",
            f"{inner}.{self.pick(['saturating_sub', 'saturating_add', 'div_ceil'])}({small})",
            f"select({inner} {self.pick(['==', '<', '>='])} {edges[0]}, {edges[1]}, {inner} {self.pick('+-')} 1)",
            f"({inner} as {self.pick(['u8', 'i8', 'i16'])} as usize)",
            f"({inner} + m as usize)",
            f"({inner} + {self.pick(['2147483648', '4294967295', 'n'])})",
        ]
        return self.pick(forms)
