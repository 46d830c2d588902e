"""Several random programs in one kernel, with its arguments. A driver's time goes mostly on each kernel's set-up."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import cubec
from cubec.compiler import types
from cubec.compiler.types import BOOL, Scalar, Type, lanes_of, scalar_of

from . import values
from .compare import WIDE, Results, by_features
from .context import Scope, Variable
from .statements import Statements
from .tree import Node, code, indented, joined, replaceable

CUBES = 2
# The ways to compute a program: on run-time inputs, on the same inputs as literals, and in a `const`.
FORMS = ("live", "folded", "const")
_ARGUMENTS = "inputs", "traces", "totals", "agreed", "first", "second", "table", "grid"
_PARAMETERS = 3
_OWN_ELEMENTS = 3
_FUEL = 45
# Relative. OpenCL allows `pow` and `erf` 16 ULP. WGSL allows `sin` and `cos` 2^-11, of results from a quarter up.
_TOLERANCE, _WGSL_TOLERANCE = 16 * 2.0**-23, 2.0**-9

_PRELUDE = """
struct Trace { exact: u32, ieee: u32, approximate: f32 }
fn blank() -> Trace { Trace { exact: 1, ieee: 1, approximate: 0.0 } }
fn keep(traces: &mut Array<u32>, at: usize, trace: Trace) {
    traces[at * 3] = trace.exact;
    traces[at * 3 + 1] = trace.ieee;
    traces[at * 3 + 2] = bitcast::<u32>(trace.approximate);
}
"""


@dataclass
class Batch:
    """The kernel is `main`. `traces` has the shape (programs, forms, units, 3); the forms of literals fill unit 0."""

    tree: Node
    arguments: dict[str, Any]
    count: int
    # Of each program: its items, and the kernel's statements that run it.
    pieces: Sequence[tuple[Node, Node]] = ()

    @property
    def source(self) -> str:
        return indented(str(self.tree))

    def run(self, module: cubec.Module, device: cubec.Device) -> Results:
        written = {name: self.arguments[name].copy() for name in ("traces", "totals", "first", "second")}
        module.main.using(device=device)(**{name: written.get(name, self.arguments[name]) for name in _ARGUMENTS})
        if "picked" in self.arguments:
            written["picked"] = self.arguments["picked"].copy()
            module.indexed.using(device=device)(self.arguments["long"], written["picked"], self.arguments["agreed"])
            written["picked"] = written["picked"].ravel()
        return written | {"traces": written["traces"].reshape(self.count, len(FORMS), -1, 3)}

    def difference(self, expected: Results, actual: Results, device: cubec.Device) -> str | None:
        for name in sorted(expected.keys() - {"traces"}):
            if len(wrong := np.flatnonzero(values.bits_of(expected[name]) != values.bits_of(actual[name]))):
                return f"{name}[{wrong[0]}] is {actual[name][wrong[0]]}, not {expected[name][wrong[0]]}"
        return _traces_differ(expected["traces"], actual["traces"], device.target.name == "wgsl")

    def inconsistency(self, expected: Results) -> str | None:
        """Holds the forms with literals, where a program has them, to the live form of unit 0."""
        first = expected["traces"][:, :, :1]
        is_present = first.any(axis=-1, keepdims=True)
        return _traces_differ(np.where(is_present & is_present[:, :1], first[:, :1], first), first, is_wgsl=False)

    def save(self, folder: Path) -> None:
        """A NumPy file cannot name the types of `ml_dtypes`, so it holds bits, and the names stand beside it."""
        folder.mkdir(parents=True, exist_ok=True)
        arrays = {name: each for name, each in self.arguments.items() if isinstance(each, np.ndarray)}
        described = self.arguments | {name: each.dtype.name for name, each in arrays.items()}
        (folder / "main.cube").write_text(self.source, encoding="utf-8")
        (folder / "case.json").write_text(json.dumps([self.count, described]), encoding="utf-8")
        np.savez(folder / "arrays.npz", **{name: each.view(f"u{each.itemsize}") for name, each in arrays.items()})

    @classmethod
    def load(cls, folder: Path) -> Batch:
        count, arguments = json.loads((folder / "case.json").read_text(encoding="utf-8"))
        with np.load(folder / "arrays.npz") as arrays:
            arguments |= {name: bits.view(arguments[name]) for name, bits in arrays.items()}
        return cls(Node([(folder / "main.cube").read_text(encoding="utf-8")]), arguments, count)


def generate(random: Random, count: int, wide: Set[str] = WIDE) -> Batch:
    """`wide` says which of the features `i64` and `f64` it may use."""
    return Assembler(random, count, wide).batch()


def seeded(seed: int, count: int, devices: Sequence[str]) -> Iterator[tuple[Batch, list[str]]]:
    return ((generate(Random(seed), count, wide), names) for wide, names in by_features(seed, devices).items())


def _traces_differ(expected: np.ndarray, actual: np.ndarray, is_wgsl: bool) -> str | None:
    wrong = expected != actual
    wrong[..., 1] &= not is_wgsl
    wanted, got = (np.ascontiguousarray(each[..., 2]).view("f4") for each in (expected, actual))
    wrong[..., 2] = ~np.isclose(got, wanted, rtol=_WGSL_TOLERANCE if is_wgsl else _TOLERANCE, atol=0)
    if not wrong.any():
        return None
    program, form, unit, field = at = tuple(np.argwhere(wrong)[0])
    values = (got[at[:3]], wanted[at[:3]]) if field == 2 else (actual[at], expected[at])
    name = ("exact", "ieee", "approximate")[field]
    return f"program{program}, {FORMS[form]}, unit {unit}: `{name}` is {values[0]}, not {values[1]}"


def _decoded(scalar: Scalar, at: str) -> str:
    """A scalar from two words of `inputs`."""
    if scalar.bits == 64:
        return f"bitcast::<{scalar}>(Line::<u32, 2>::new(inputs[{at}], inputs[{at} + 1]))"
    if scalar.is_float:
        return f"bitcast::<{scalar}>(inputs[{at}] as u{scalar.bits})"
    return f"inputs[{at}] != 0" if scalar is BOOL else f"inputs[{at}] as {scalar}"


class Assembler(Statements):
    def __init__(self, random: Random, count: int, wide: Set[str], units: int | None = None) -> None:
        super().__init__(random, wide)
        self.count = count
        # At least the length of the shared arrays, so that every element of those is written.
        self.cube_dim = self.pick([9, 16, 35])
        self.units = units or CUBES * self.cube_dim
        self.data = Random(self.below(2**32))
        self.inputs = np.zeros((count, self.units, _PARAMETERS), "u8")
        self.elements = {name: self._element_type() for name in ("first", "second", "table", "grid")}

    def _element_type(self) -> Type:
        scalar = self.scalar_type(lambda each: each is not values.USIZE)
        return types.Line(scalar, self.pick([2, 4, 8])) if self.one_in(3) else scalar

    def _array(self, name: str, *shape: int) -> np.ndarray:
        element = self.elements[name]
        scalar, shape = scalar_of(element), (*shape[:-1], shape[-1] * lanes_of(element))
        return values.from_bits(scalar, [values.draw(self.data, scalar) for _ in range(np.prod(shape))]).reshape(shape)

    def _memory(self, number: int) -> list[tuple[str, Type, bool, str]]:
        """What a program may use: each name, its type, whether it is written, and how the kernel passes it."""
        start = f"({number * self.units} + ABSOLUTE_POS) * {_OWN_ELEMENTS}"
        own = f"[{start}..{start} + {_OWN_ELEMENTS}]"
        return [
            ("table", types.Buffer(self.elements["table"]), False, "table"),
            ("grid", types.Tensor(self.elements["grid"]), False, "grid"),
            ("first", types.Buffer(self.elements["first"]), True, f"&mut first{own}"),
            ("second", types.Buffer(self.elements["second"]), True, f"&mut second{own}"),
        ]

    def launch(self) -> str:
        return f"cubes = {CUBES}, cube_dim = {self.cube_dim}"

    def batch(self) -> Batch:
        pieces = [self._program(number) for number in range(self.count)]
        items, calls = (joined("", list(column)) for column in zip(*pieces, strict=True))
        memory = [f"{name}: {types.Reference(type_, mutable)}" for name, type_, mutable, _ in self._memory(0)]
        kernel = code(
            f"#[launch({self.launch()})]\n#[allow(wrapping)]\nkernel fn main(inputs: &Array<u32>, "
            f"traces: &mut Array<u32>, totals: &mut Array<Atomic<u32>>, agreed: u32, {', '.join(memory)}) {{\n$}}\n",
            calls,
        )
        owned = self.count * self.units * _OWN_ELEMENTS
        lanes = lanes_of(self.elements["grid"])
        arguments = {
            "inputs": self.inputs.view("u4").ravel(),
            "traces": np.zeros(self.count * len(FORMS) * self.units * 3, "u4"),
            "totals": np.full(self.count * 2, 0x0F0F_F0F0, "u4"),
            "agreed": self.data.randrange(8),
            "first": self._array("first", owned),
            "second": self._array("second", owned),
            "table": self._array("table", 3),
            "grid": self._array("grid", 3, 4)[:, : 3 * lanes],
        }
        return Batch(code("$$$", _PRELUDE, items, kernel), arguments, self.count, pieces)

    def _program(self, number: int) -> tuple[Node, Node]:
        uses_memory, self.items = self.one_in(3), []
        # With few types in each program, its values meet.
        self.scalars = [self.pick(self.all_scalars) for _ in range(3)]
        self.scalars.append(self.pick([each for each in self.all_scalars if each.is_integer]))
        self.helpers, self.used_types, self.scope = [], [], Scope()
        scalars = [self.scalar_type(), self.scalar_type(), self.integer_type()]
        parameters = ["trace: &mut Trace"] + [f"{self.declare(each, True, 'x')}: {each}" for each in scalars]
        self.inputs[number] = [[values.draw(self.data, each) for each in scalars] for _ in range(self.units)]
        start = f"({number * self.units} + ABSOLUTE_POS) * {2 * _PARAMETERS}"
        live = ["&mut trace", *(_decoded(each, f"at + {2 * at}") for at, each in enumerate(scalars))]
        if uses_memory:
            for name, type_, mutable, passed in self._memory(number):
                self.scope.variables.insert(0, Variable(f"(*{name})", type_, mutable))
                parameters.append(f"{name}: {types.Reference(type_, mutable)}")
                live.append(passed)
                self.scalars.append(scalar_of(type_.element))
            parameters += ["totals: &mut Array<Atomic<u32>>", "agreed: u32"]
            live += [f"&mut totals[{2 * number}..{2 * number + 2}]", "agreed"]
            operation = self.pick(["add", "sub", "min", "max", "and", "or", "xor"])
            self.scope.updates = (f"totals[$].fetch_{operation}($);\n",)
            self.scope.uniform_values = ("agreed", "(CUBE_POS as u32 + 2)")
            self.scope.uniform = self.one_in(2)
        if not self.scope.uniform:
            self.scope.result = types.U32
        first = len(self.scope.variables) - _PARAMETERS
        self.fuel = _FUEL // 2
        for _ in range(self.below(3)):
            self.helper()
        self.fuel = _FUEL
        name, body = f"program{number}", self.body(12, first)
        # After the last barrier, units may leave at different times.
        self.scope.uniform, self.scope.result = False, types.U32
        ending = code("$$", replaceable(self._exit(), ""), replaceable(self._if(), "")) if self.one_in(4) else ""
        self.define(code("fn $($) -> u32 {\n$$0\n}\n", name, ", ".join(parameters), body, ending))

        def run(arguments: list[str]) -> str:
            return f"{{\nlet mut trace = blank();\ntrace.exact ^= {name}({', '.join(arguments)});\ntrace\n}}"

        def place(form: str) -> int:
            return (number * len(FORMS) + FORMS.index(form)) * self.units

        forms = [f"let at = {start};\nkeep(traces, {place('live')} + ABSOLUTE_POS, {run(live)});\n"]
        if not uses_memory:
            literal = run(["&mut trace", *map(values.literal, scalars, self.inputs[number, 0].tolist())])
            forms.append(f"const KNOWN{number}: Trace = {literal};\n")
            forms[-1] += f"if ABSOLUTE_POS == 0 {{ keep(traces, {place('const')}, KNOWN{number}); }}\n"
            # It costs as much as the program itself.
            if self.one_in(3):
                forms.append(f"if ABSOLUTE_POS == 0 {{\nkeep(traces, {place('folded')}, {literal});\n}}\n")
        calls = joined("", [replaceable(form, "") for form in forms])
        return replaceable(joined("", self.items), ""), replaceable(calls, "")
