"""Random calls, which the Python, C++ and JavaScript launchers must refuse alike, or launch alike.

No kernel runs. Each export is compared with Python for its own target, on a stand-in for its API that notes launches.
"""

import functools
import json
import random
import re
import shutil
import struct
import subprocess
import tomllib
from dataclasses import replace
from itertools import chain
from typing import NamedTuple
from unittest import mock

import pytest
from support.paths import SUPPORT
from support.tile_references import LINEAR_GELU, LINEAR_GELU_PLAN

import cubec
from cubec.cli import files, settings
from cubec.compiler import abi, arithmetic, types
from cubec.compiler.export import cpp, js, kernels, launch_printer
from cubec.compiler.export.cpp_printer import CppLaunchPrinter
from cubec.compiler.export.js_printer import JsLaunchPrinter
from cubec.compiler.host import aliasing, packing, tailoring, tma
from cubec.compiler.host.arrays import contiguous_strides
from cubec.compiler.targets import default_target
from cubec.runtime.arguments.views import coordinates, library_layout
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.launch.options import Options

SOURCE = SUPPORT / "exported/random.cube"
CALLS = 300
SETTINGS = [
    *("x.rank=2", "y.rank=2", "pairs.rank=2", "cells.rank=3", "from.box=4,8", "to.box=4,8", "right.transposed=true"),
    *("spaced.layout=std::layout::Strided<(usize, usize)>", "inner.layout=std::layout::Clamped<(usize, usize)>"),
]
SPELLINGS = {"f32": "float", "f16": "__half", "u8": "uint8_t", "i32": "int32_t", "usize": "size_t"}
# An export says these where it holds no variant for a call, and so perhaps before it finds what Python objects to.
UNHELD = "is too large$|for 32-bit positions|--in-place|the innermost stride of|does not fit in `usize`"
RULES = [
    *("requires `x.elements", "requires `count", "overlaps", "`cells` repeats", "`y` repeats", "`spaced` repeats"),
    *("its address is not", "the innermost extent", "its innermost stride is", r"its stride \d", "is negative or too"),
    *("made for a source", "coordinates `u8` cannot hold", "--in-place"),
]
NARROW_RULES = [*RULES, "`x` is too large for 32", "a grid of", "reaches too far"]
HOPPER_RULES = ["clusters of 2", "it is empty, or", "`: its address", "a stride is not", "its rows are not"]


class Argument(NamedTuple):
    """As each language takes it. In C++, the expression `cpp` reads it from `words`."""

    python: object
    js: object
    words: list
    cpp: str


class Draws:
    """Arguments that are mostly plausible, often near a limit, and lie close together in three blocks of memory."""

    def __init__(self, target, seed):
        self.random, self.has_pointers = random.Random(seed), target.has_pointers
        self.device, self.blocks = Device(target.has_pointers), [Block(), Block(), Block()]
        # JavaScript holds no larger whole number.
        self.huge = [
            2**16 - 1,
            2**16,
            2**31 - 1,
            2**31,
            2**32,
            2**33,
            2**52,
            *[2**56, 2**57, 2**62] * self.has_pointers,
        ]
        self.arrays = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self):
        return self.pick(*self.huge) if self.random.random() < 0.08 else self.pick(0, 1, 1, 2, 3, 4, 4, 6, 8, 8, 12, 16)

    def count(self):
        return self.pick(
            self.size(), self.size(), 65535, 65536, 65535 * 256 + 1, 2**24, 2**31 - 256, 2**31 - 255, self.long()
        )

    def array(self, dtype, rank=None, written=False, shape=None):
        scalar = types.SCALARS[dtype]
        shape = shape or tuple(self.size() for _ in range(rank or 1))
        strides = [min(each, self.huge[-1]) for each in contiguous_strides(shape)]
        for axis in range(rank or 0):
            if self.random.random() < 0.3:
                strides[axis] = self.pick(self.size(), self.pick(2, 3, 5, 7), min(2 * strides[axis], self.huge[-1]))
        place = self.pick(0, 1, 2), self.pick(0, 0, 0, 4, 16, 32, 64, 1, 2, 3, 6) * scalar.size
        if self.has_pointers and self.random.random() < 0.03:
            place = place[0], place[1] + 1
        alike = [each for each in self.arrays if each[:2] == (dtype, rank)]
        if alike and self.random.random() < 0.4:
            # The very same array, or one that differs only in its place.
            *_, shape, strides, earlier = alike[0]
            place = self.pick(earlier, earlier, place, (earlier[0], place[1]))
        self.arrays.append((dtype, rank, shape, strides, place))
        return self.placed(dtype, rank, written, shape, strides, *place)

    def of_one_alignment(self, rows, side):
        """For a block kernel: such that Python wants the very variants that an export holds."""
        odd, step, start = self.pick((0, 1, 0), (1, 1, 0), (0, 2, 4))
        k, n = side + odd, 8 + odd
        return [
            self.placed("f16", 2, False, (8, k), [k * step, step], 0, start),
            self.placed("f16", 2, False, (k, n), [step, k * step], 1, start),
            self.placed("f32", 2, True, (rows, n), [n * step, step], 2, start),
        ]

    def placed(self, dtype, rank, written, shape, strides, number, start):
        scalar = types.SCALARS[dtype]
        address = start + ((number + 1) << 46) * self.has_pointers
        # To JavaScript, an empty array is in no buffer.
        block = self.blocks[number] if all(shape) else Block()
        region = Tensor(Region(scalar, shape, tuple(strides), address, self.device, block))
        block.number = number if all(shape) else -1
        given = {"buffer": {"number": number}, "offset": start // scalar.size}
        element = "const " * (not written) + SPELLINGS[dtype]
        if rank is None:
            return Argument(region, given | {"length": shape[0]}, [address, *shape], f"read<Array<{element}>>()")
        given |= {"shape": shape, "strides": strides}
        return Argument(region, given, [address, *shape, *strides], f"read<Tensor<{element}, {rank}>>()")

    def scalar(self, dtype, value):
        bits = value if dtype == "usize" else arithmetic.to_bits(types.SCALARS[dtype], value)
        return Argument(value, value, [bits], f"read<{SPELLINGS[dtype]}>()")

    def view(self, source, name, **fields):
        words = [*source.words, *chain(*(each if isinstance(each, tuple) else [each] for each in fields.values()))]
        given = {"source": source.js, "layout": fields}
        parts = {key: coordinates(each if isinstance(each, tuple) else (each,)) for key, each in fields.items()}
        python = cubec.view(source.python, library_layout(name, fields["shape"], parts))
        reads = ", ".join("pair()" if isinstance(each, tuple) else "read<size_t>()" for each in fields.values())
        return Argument(python, given, words, f"View<decltype({source.cpp}), {name}>{{{source.cpp}, {{{reads}}}}}")

    def pair(self):
        return tuple(min(self.size(), 2**32 - 1) for _ in range(2))

    def long(self):
        """An extent that may need coarsened units, or a folded grid."""
        return self.pick(2**20, 2**21 + 1, 2**24 + 4, 2**26 + 4, 2**31 - 4, 2**40, 2**42, 2**43)

    def arguments(self, kernel):
        self.arrays, array, is_long = [], self.array, self.random.random() < 0.2
        shape = (self.long(), 1) if is_long else self.pair()
        count = self.scalar("i32", min(self.count(), 2**31 - 1) * self.pick(1, 1, 1, -1))
        size = self.scalar("usize", self.count())
        match kernel:
            case "flat" | "rows":
                rank = 2 if kernel == "rows" else None
                shape = (1, self.long() - self.pick(0, 1))[-(rank or 1) :] if is_long else None
                return [array("f32", rank, written, shape) for written in (False, True)]
            case "mixed":
                return [
                    array("f32", 2),
                    array("u8", None, True),
                    array("f16", 3, True),
                ]
            case "blocks":
                return self.of_one_alignment(2**23 if is_long else self.pick(8, 72, 200), self.pick(8, 64, 136))
            case "scalars":
                floats = [self.scalar(each, self.pick(0.0, -0.0, 0.5, 2.0, -3.0)) for each in ("f32", "f16")]
                return [count, size, *floats, array("f32", None, True)]
            case "clustered":
                return [count, size, array("f32", None, True)]
            case "by_units":
                return [array("f32", None, True), size]
            case "by_cubes":
                cubes = self.count(), self.count(), self.size()
                return [array("f32", None, True), Argument(cubes, cubes, list(cubes), "read<Cubes>()")]
            case "spread":
                fields = {"shape": shape, "strides": self.pair(), "offset": self.pair()[0]}
                short = array("f32", 1, shape=(self.pick(3, 3, 255, 256),))
                return [self.view(array("f32", 1, True), "Strided", **fields), short]
            case "frame":
                source = array("f32", 2, shape=self.pair())
                stated = self.pick(*[source.python.shape] * 3, self.pair())
                fields = {"shape": shape, "before": (1, 0), "source_shape": stated}
                return [self.view(source, "Clamped", **fields), array("f32", None, True)]
        maps = [array("f32", 2, each, (self.size(), self.pick(self.size(), 4, 8))) for each in (False, True)]
        return [each._replace(python=cubec.tensor_map(each.python, (4, 8))) for each in maps]


class Device(NamedTuple):
    has_pointers: bool


class Block:
    """It stands for an allocation and its block."""

    number, is_foreign = 0, False
    block = property(lambda self: self)


@functools.cache
def module():
    return cubec.load(SOURCE, device="interp")


class Export:
    """With random calls of its kernels, and what Python makes of each. Each code is reduced to noting its number."""

    def __init__(self, target, *words):
        # Python does not remember that a variant failed to compile, which 64-bit integers spare it.
        self.target, program = replace(target, features=target.features | {"i64"}), files.load(SOURCE)
        self.kernels, self.codes, self.calls = {}, [], []
        for name in program.kernels:
            if name not in (("boxed", "clustered") if not target.has_pointers else ("blocks",) if words else ()):
                own = {"by_units": ["launch=units"], "by_cubes": ["cube_dim=2"]}.get(name, [])
                stated = settings.Settings([*SETTINGS, *words, *own], None, is_for_export=True)
                accepted = settings.alternatives(program, name, target, stated)
                kernel = kernels.exported(program, accepted, False, [["x", "y"]])
                for each in kernel.variants:
                    each.code, each.folded = self.noting(each.code), each.folded and self.noting(each.folded)
                    each.tailored = [it._replace(code=self.noting(it.code)) for it in each.tailored]
                self.kernels[name], draws = kernel, Draws(target, name)
                count = CALLS // 10 if name == "blocks" else CALLS
                self.calls += [(name, draws.arguments(name)) for _ in range(count * len(kernel.variants))]
        self.expected = [self.in_python(*call) for call in self.calls]

    def noting(self, code):
        description, source = code.description, str(len(self.codes))
        if self.target.has_pointers:
            sizes = [str(struct.calcsize(each)) for each in description.block_codes if not each.endswith("x")]
            body = f"note({source}, grid, arguments, {{{', '.join(sizes)}}});"
            source = f"void {description.entry}(dim3 grid, void** arguments) {{ {body} }}"
        self.codes.append(replace(code, source=source))
        return self.codes[-1]

    def in_python(self, name, arguments):
        """The launch as the stand-ins note it, or else Python's refusals, or else None if no variant is held for it."""
        kernel, launcher = self.kernels[name], getattr(module(), name)._launcher
        values, options = [each.python for each in arguments], Options()
        if mode := kernel.stated_count:
            options = options.changed({mode: values.pop(), "cube_dim": 2 if mode == "cubes" else None})

        def plan(line_size):
            try:
                given = launcher.adapted(tuple(values), {}, options)
                # An export has tailored its code beforehand.
                with mock.patch.object(tailoring, "tailored", lambda forms, *_: (forms, False)):
                    return launcher.plan(*given, options._replace(line_size=line_size), self.target)
            except cubec.Error as error:
                return str(error)

        if isinstance(planned := plan(None), str):
            return {planned, str(plan(1))}
        # An export holds only the widest lines and the narrowest.
        if planned.variant.specialisation.line_size == 2 and isinstance(planned := plan(1), str):
            return {planned}
        wanted = planned.variant.specialisation
        variant = next((each for each in kernel.variants if serves(each.accepted.specialisation, wanted)), None)
        try:
            return variant and self.noted(variant.folded if wanted.folded else self.code_for(variant, planned), planned)
        except cubec.LaunchError as error:
            return {str(error)}

    def code_for(self, variant, planned):
        is_long = variant.accepted.plan.prospects.repeats or tailoring.is_large(planned.geometry.units, self.target)
        fitting = (
            it.code for it in variant.tailored if is_long and all(map(tailoring.fits, planned.buffers, it.forms))
        )
        return next(fitting, variant.code)

    def noted(self, code, planned):
        if not planned.geometry.units:
            return []
        description, inputs, bindings = code.description, planned.inputs, planned.bindings
        numbers = [next(at for at, each in enumerate(self.codes) if each is code)]
        numbers += description.grid(planned.geometry.grid)
        for each in description.descriptors:
            encoding = tma.encoding(planned.buffers[each.buffer], each)
            numbers += [*chain(*(part if isinstance(part, tuple) else [part] for part in encoding)), *[0] * 16][:16]
        if self.target.has_pointers:
            parameters, values = description.parameters, packing.parameters(description, bindings, inputs)
        else:
            parameters, values = description.fields, packing.fields(description, inputs)
            numbers += [each.allocation.number for each in bindings]
        passed = (abi.passed_as(each.type) if isinstance(each, abi.Field) else types.U64 for each in parameters)
        return numbers + list(map(arithmetic.to_bits, passed, values))

    def write(self, language, folder, names):
        for name, text in language.files("random", [self.kernels[each] for each in names]).items():
            (folder / name).write_text(text, "utf-8")
        return [call for call in self.calls if call[0] in names]

    def in_js(self, folder, names):
        calls = [[name, [each.js for each in arguments]] for name, arguments in self.write(js, folder, names)]
        command = ["node", SUPPORT / "exported/noting.mjs", (folder / "random.js").rename(folder / "random.mjs")]
        return json.loads(subprocess.run(command, input=json.dumps(calls).encode(), stdout=subprocess.PIPE).stdout)

    def in_cpp(self, folder, names):
        calls, cases = self.write(cpp, folder, names), []
        for number, (name, arguments) in enumerate(dict(calls).items()):
            reads = [f"auto a{at} = {each.cpp};" for at, each in enumerate(arguments)]
            passed = ", ".join(f"a{at}" for at in range(len(arguments)))
            cases.append(f"if (kernel == {number}) {{ {' '.join(reads)} {name}({passed}); }}")
        (folder / "main.cpp").write_text(PROGRAM.replace("CASES", "\n".join(cases)))
        checks = "-std=c++17 -fsanitize=undefined -fsanitize-undefined-trap-on-error"
        subprocess.run(["g++", *checks.split(), "-I", SUPPORT / "exported/cuda", "main.cpp"], cwd=folder, check=True)
        words = [[names.index(name), *chain(*(each.words for each in arguments))] for name, arguments in calls]
        given = b"".join(struct.pack(f"{len(each)}Q", *each) for each in words)
        printed = subprocess.run([folder / "a.out"], input=given, stdout=subprocess.PIPE, check=True).stdout
        return [json.loads(f"[{line}]") if re.match(r"\d|$", line) else line for line in printed.decode().splitlines()]

    def outcomes(self, folder, names):
        """Each call, with what Python and the export make of it."""
        tool, run = ("g++", self.in_cpp) if self.target.has_pointers else ("node", self.in_js)
        if not shutil.which(tool):
            pytest.skip(f"missing driver: {tool}, which runs exported launchers")
        pairs = [pair for pair in zip(self.calls, self.expected, strict=True) if pair[0][0] in names]
        return [(*pair, found) for pair, found in zip(pairs, run(folder, names), strict=True)]


PROGRAM = """
#include "random.cu"
using namespace cubec;
using namespace random_kernels;

// Each argument is a run of words, which are its bits.
template <class T> T read() {
    uint64_t words[(sizeof(T) + 7) / 8];
    if (!std::fread(words, sizeof words, 1, stdin)) { std::exit(0); }
    alignas(T) char bytes[sizeof(T)];
    return *(T*)std::memcpy(bytes, words, sizeof(T));
}

std::tuple<size_t, size_t> pair() { return {read<size_t>(), read<size_t>()}; }

int main() {
    for (;; noted.clear(), std::puts("")) {
        const int kernel = read<int>();
        try {
            CASES
        } catch (const cubec::LaunchError& error) {
            std::fputs(error.what(), stdout);
        }
        for (size_t at = 0; at < noted.size(); at++) { std::printf(at ? ",%lu" : "%lu", noted[at]); }
    }
}
"""


def serves(held, wanted):
    """Whether it is the variant that Python wants, or differs only in taking more strides or wider positions."""
    pairs = zip(held.buffers, wanted.buffers, strict=True)
    forms = tuple(ours._replace(dense=theirs.dense or ours.dense) for ours, theirs in pairs)
    return (forms, held.line_size) == (wanted.buffers, wanted.line_size) and held.index_bits >= wanted.index_bits


def agree(expected, found):
    if isinstance(expected, list) or isinstance(found, list):
        return found == expected
    # Languages spell floats differently.
    found, *spelled = (re.sub(r"\.0\b", "", each) for each in (found, *(expected or ())))
    return found in spelled or bool(re.search(UNHELD, found))


@functools.cache
def export(name):
    target = default_target("wgsl") if name == "js" else default_target("cuda", "sm_90a")
    return Export(target, *["usize=u64"] * (name == "wide cpp"))


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("js", NARROW_RULES),
        ("cpp", [*NARROW_RULES, *HOPPER_RULES, "`size` is too large"]),
        ("wide cpp", [*RULES, *HOPPER_RULES, "`x` is too large$"]),
    ],
)
def test_an_export_refuses_and_launches_as_python_does(name, rules, tmp_path):
    outcomes = export(name).outcomes(tmp_path, list(export(name).kernels))
    for (kernel, arguments), expected, found in outcomes:
        assert agree(expected, found), f"{kernel} of {[each.js for each in arguments]}: {found}, not {expected}"

    refusals = "\n".join(found for *_, found in outcomes if isinstance(found, str))
    assert [rule for rule in rules if not re.search(rule, refusals, re.M)] == []
    launches = [(call, found) for call, _, found in outcomes if isinstance(found, list)]
    started = {export(name).codes[found[0]].source if found else None for _, found in launches}
    variants = [variant for kernel in export(name).kernels.values() for variant in kernel.variants]
    assert started >= {None, *(code.source for each in variants for code in (each.code, each.folded) if code)}
    tailored = [it for each in variants for it in each.tailored if it.code.source in started]
    assert {any(form.alignment for form in each.forms) for each in tailored} == {False, name != "js"}
    # Some calls must pass only after a search: axes that interleave, and arrays whose ranges of bytes meet.
    pairs = [[each.python.region for each in call[1]] for call, found in launches if found and call[0] == "rows"]
    assert any(interleaves(y) for _, y in pairs)
    assert any(aliasing.may_meet(x, y) and x.address != y.address for x, y in pairs)


def interleaves(region):
    (short, extent), (long, other) = sorted(zip(region.strides, region.shape, strict=True))
    return other > 1 and long <= short * (extent - 1)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        ("js", launch_printer, "_OPERATORS", {"add": "+", "sub": "+", "mul": "*", "and": "&&", "or": "||"}),
        ("js", JsLaunchPrinter, "comparisons", (("eq", "===", "!=="), ("lt", "<=", ">"), ("le", "<=", ">"))),
        ("cpp", CppLaunchPrinter, "comparisons", (("eq", "==", "!="), ("lt", "<", ">="), ("le", "<", ">="))),
    ],
    ids=["a sum for a difference", "<= for <", "< for <="],
)
def test_a_fault_in_a_printer_is_caught(name, owner, attribute, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, attribute, fault)
    assert not all(agree(expected, found) for _, expected, found in export(name).outcomes(tmp_path, ["rows"]))


class TileExport(Export):
    """linear_gelu for Hopper, with calls that are mostly fit for TMA."""

    def __init__(self, plan=LINEAR_GELU_PLAN, chosen=("b.transposed=true",)):
        self.target, self.codes, program = default_target("cuda", "sm_90a"), [], files.load(LINEAR_GELU)
        stated = settings.Settings(["T=f16", *chosen], None, is_for_export=True)
        stated.plans = [cubec.tile.load(plan)]
        kernel = kernels.exported(
            program, settings.alternatives(program, "linear_gelu", self.target, stated), False, []
        )
        self.sources = [each.source for each in kernel.codes]
        for each in kernel.variants:
            each.code = self.noting(each.code)
        self.kernels, draws = {"linear_gelu": kernel}, Draws(self.target, "tiles")
        self.calls = [("linear_gelu", self.arguments(draws)) for _ in range(60)]
        self.kernel = cubec.load(LINEAR_GELU).linear_gelu.using(plan=plan)

    def arguments(self, draws):
        batches, m = draws.pick(1, 2, 5), draws.pick(1, 100, 4096)
        n, k = (draws.pick(8, 72, 256, 4096, 4096, 260) for _ in range(2))
        pitch, start = k + draws.pick(0, 0, 0, 8, 4), draws.pick(0, 0, 0, 0, 16, 2)
        return [
            draws.placed("f16", 3, False, (batches, m, k), [m * pitch, pitch, 1], 0, start),
            draws.placed("f16", 2, False, (k, n), [1, k], 1, 0),
            draws.placed("f16", 1, False, (n,), [1], 1, 1 << 40),
            draws.placed("f16", 3, True, (batches, m, n), [m * n, n, 1], 2, 0),
        ]


class NarrowTileExport(TileExport):
    """B is stored in tiles that TMA moves in its interleaved mode."""

    def __init__(self):
        plan = tomllib.loads(LINEAR_GELU_PLAN.read_text(encoding="utf-8"))
        plan["space"]["k"], plan["operands"]["b"] = 256, {"axes": ["k", "n"], "tiled": [{"k": 16, "n": 16}]}
        super().__init__(plan, ())

    def arguments(self, draws):
        batches, m, n = draws.pick(1, 2, 5), draws.pick(1, 100, 4096), draws.pick(32, 80, 4096)
        return [
            draws.placed("f16", 3, False, (batches, m, 256), [m * 256, 256, 1], 0, 0),
            draws.placed("f16", 4, False, (16, n // 16, 16, 16), [n * 16, 256, 16, 1], 1, draws.pick(0, 2)),
            draws.placed("f16", 1, False, (n,), [1], 1, 1 << 40),
            draws.placed("f16", 3, True, (batches, m, n), [m * n, n, 1], 2, 0),
        ]


@pytest.mark.skipif(not shutil.which("g++"), reason="missing driver: g++, which runs exported launchers")
@pytest.mark.parametrize("kind", [TileExport, NarrowTileExport])
def test_exported_tiles_launch_the_code_that_python_does_wherever_tma_can_move_them(kind, tmp_path):
    tiles, matched = kind(), []
    launcher, options, best = tiles.kernel._launcher, tiles.kernel._options, tiles.kernels["linear_gelu"].variants[0]
    for (_, arguments), found in zip(tiles.calls, tiles.in_cpp(tmp_path, ["linear_gelu"]), strict=True):
        given = launcher.adapted(tuple(each.python for each in arguments), {}, options, tiles.target)
        wanted = types.Tuple(launcher.signature.match(*given, tiles.target).parameters)
        if types.fingerprint(wanted) == types.fingerprint(types.Tuple(best.accepted.specialisation.parameters)):
            planned = launcher.plan(*given, options, tiles.target)
            assert found == tiles.noted(best.code, planned)
            matched.append(planned.variant)
        else:
            assert found[0] == 1
    assert 15 < len(matched) < 45 and len(set(matched)) == 1
    assert matched[0].generated.source == tiles.sources[0]
    assert "wgmma.mma_async" in tiles.sources[0] and "cp.async.bulk.tensor" in tiles.sources[0]
    assert ("tensor.5d" in tiles.sources[0]) == (kind is NarrowTileExport)
