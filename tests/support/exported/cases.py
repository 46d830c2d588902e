"""Calls of kernels.cube, with what NumPy says that each does to memory, or the words with which it is refused.

All memory is one arena, cut into pools. A pool is one GPUBuffer in a browser. An argument is a NumPy view of a pool.
"""

import itertools
import re
import struct
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from support import tile_references as reference
from support.paths import ROOT

import cubec
from cubec.cli import main

KERNELS = Path(__file__).with_name("kernels.cube")
MATMUL = ROOT / "examples/tiled_matmul/tiled_matmul.cube"
SETTINGS = [
    *("--set", "bias=Some", "absent=None", "feed=From", "x.rank=2", "out.rank=2", "laid.layout=Columns"),
    *("pairs.layout=Shifted", "from.box=4,8", "to.box=4,8", "right.transposed=true", "--in-place", "x,y"),
    "spaced.layout=std::layout::Strided<(usize, usize)>",
    "inner.layout=std::layout::Clamped<(usize, usize)>",
    "held=8",
]


def export(folder, *options):
    """Writes the exports. `cube_dim` would reach every kernel, so the one without `#[launch]` has its own."""
    others = [
        f"--kernel={name}" for name in re.findall(r"kernel fn (\w+)", KERNELS.read_text("utf-8")) if name != "locate"
    ]
    for file, words in [
        (KERNELS, [*others, *SETTINGS]),
        (KERNELS, ["--kernel=locate", "--name=grid", "--set", "cube_dim=2"]),
        (MATMUL, ["--name=product", "--set", "F=f32", "a.rank=3", "b.rank=3", "out.rank=3"]),
        (reference.LINEAR_GELU, [f"--plan={reference.LINEAR_GELU_PLAN}", "--set", "T=f32", "b.transposed=true"]),
        (reference.TILES, [*(f"--plan={each}" for each in reference.PLANS.iterdir()), "--in-place=before,after"]),
    ]:
        assert main(["export", str(file), "-o", str(folder), *options, *words]) == 0
    return "kernels", "grid", "product", "linear_gelu", "tiles"


def documented(language):
    """The example of docs/export.md."""
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.S)[1]


class Flat(NamedTuple):
    """For an `Array`. A bare view is for a tensor."""

    view: np.ndarray


class Variant(NamedTuple):
    enum: str
    name: str
    payload: Any = None


class Half(NamedTuple):
    value: float


class Only(NamedTuple):
    """An argument as one language spells it."""

    code: Any


class Case(NamedTuple):
    title: str
    kernel: str
    arguments: tuple
    # A pattern for its refusal, or the whole refusal of a launch from Python.
    refusal: re.Pattern | str | None


class Cases:
    def __init__(self, language):
        self.language, self.cases, self.pools, self.used = language, [], [], 0
        self.before, self.after = np.zeros((2, 1 << 20), np.uint8)
        self.random = np.random.default_rng(0)
        # The numbers of the pools of f32 whose results are rounded.
        self.inexact = set()
        for add in _lines, _aggregates, _tensors, _views, _overlaps, _geometry, _matmul, _blocks, _records:
            add(self)
        for add in _linear_gelu, _convolution, _stored_tiles, _arithmetic:
            add(self)

    def pool(self, *shape, dtype="f4"):
        """Of small whole numbers, whose sums and products are exact."""
        values = self.random.integers(0, 200 if dtype == "u1" else 9, shape).astype(dtype)
        place = slice(self.used, self.used + values.nbytes)
        self.before[place] = self.after[place] = values.reshape(-1).view(np.uint8)
        self.pools.append((self.used, values.nbytes))
        self.used += values.nbytes // 256 * 256 + 256
        return self.after[place].view(dtype).reshape(shape)

    def holding(self, values):
        pool = self.pool(*values.shape, dtype=values.dtype)
        pool[...], place = values, slice(start := self.pools[-1][0], start + values.nbytes)
        self.before[place] = self.after[place]
        return pool

    def locate(self, view):
        """Its pool's number, and its offset in the arena, in bytes."""
        offset = view.ctypes.data - self.after.ctypes.data
        return max(at for at, (start, _) in enumerate(self.pools) if start <= offset), offset

    def call(self, title, kernel, *arguments, refused=None, only=None):
        """The caller then changes the pools as the launch should."""
        if only in (None, self.language):
            self.cases.append(Case(title, kernel, arguments, refused and re.compile(refused)))

    def check(self, messages, memory):
        assert len(messages) == len(self.cases)
        for case, message in zip(self.cases, messages, strict=True):
            if isinstance(case.refusal, str):
                _compare_values(case.title, message, case.refusal)
            else:
                assert case.refusal.search(message) if case.refusal else message == "", (case.title, message)
        for number, (start, size) in enumerate(self.pools):
            views = (each for case in self.cases for each in _views_in(case.arguments, case.title))
            users = {title for view, title in views if self.locate(view)[0] == number}
            found = np.frombuffer(memory, np.uint8, size, start)
            expected = self.after[start : start + size]
            if number in self.inexact:
                np.testing.assert_allclose(found.view("f4"), expected.view("f4"), 1e-5, 1e-5, err_msg=str(users))
            else:
                np.testing.assert_array_equal(found, expected, str(users))


def _views_in(value, title):
    if isinstance(value, np.ndarray):
        yield value, title
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
        yield from _views_in(item, title)


def _compare_values(title, found, expected):
    """Languages spell floats differently, so these compare as numbers, with the sign of a zero."""
    found, expected = (re.split(r"([(), ]+)", each) for each in (found, expected))
    assert len(found) == len(expected), (title, "".join(found))
    for at, (one, other) in enumerate(zip(found, expected, strict=True)):
        is_float = re.fullmatch(r"-?(inf|nan|\d[\d.]*e[-+]\d+|\d+\.\d+)", other)
        assert (repr(float(one)) if is_float else one) == other, (title, "".join(expected[:at]))


def _lines(cases):
    for title, start, stop in ("wide", 0, 1000), ("odd length", 0, 999), ("odd address", 1, 1001), ("empty", 0, 0):
        x, y = cases.pool(1004)[start:stop], cases.pool(1004)[start:stop]
        cases.call(title, "saxpy", 2.5, Flat(x), Flat(y))
        y += 2.5 * x
    x, y = Flat(cases.pool(8)), Flat(cases.pool(4))
    quoted = (
        r"^`saxpy` requires `x.elements\(\) == y.elements\(\)` \(each line needs a mate\), but x.elements\(\) = 8, "
    )
    cases.call("requirement", "saxpy", 1.0, x, y, refused=quoted + r"y.elements\(\) = 4$")
    for title, code, refused in [
        ("null", "{nullptr, 4}", "`x` is a null pointer"),
        ("long", "{(float*)arena, 1ull << 31}", "`x` is too large for 32-bit positions; export with --set usize=u64"),
        ("crooked", "{(float*)(arena + 2), 4}", "`x` cannot be read in lines of 4: its address is not a multiple of 4"),
    ]:
        cases.call(title, "saxpy", 1.0, Only(code), y, refused=refused, only="cpp")
    pool = cases.locate(x.view)[0]
    for title, code, refused in [
        (
            "past the end",
            {"buffer": {"pool": pool}, "offset": 6, "length": 4},
            "`x` ends at element 10, and its buffer",
        ),
        ("misspelt", {"buffer": {"pool": pool}, "lenght": 4}, "`x` has no field `lenght`"),
        ("negative", {"buffer": {"pool": pool}, "offset": -4}, "`x.offset` must be a whole number from 0 up, not -4"),
        ("no buffer", [1, 2, 3, 4], "`x` must be a GPUBuffer"),
    ]:
        cases.call(title, "saxpy", 1.0, Only(code), y, refused=refused, only="js")
    cases.call("text", "saxpy", Only("2"), x, x, refused='`a` must be `f32`, not "2"', only="js")
    cases.call("huge", "saxpy", 1e39, x, x, refused="`a`: 1e.39 does not fit in `f32`", only="js")
    cases.call("too few", "saxpy", 1.0, x, refused="`saxpy` takes a, x, y, perhaps an encoder", only="js")

    data, counts, total = cases.pool(3001, dtype="u1")[3:], cases.pool(16, dtype="u4"), cases.pool(1)
    cases.call("atomics", "histogram", Flat(data), Flat(counts), Flat(total))
    counts += np.bincount(data % 16).astype("u4")
    total += data.sum()


def _records(cases):
    fields = [("kind", "u1"), ("at", "f4", 3), ("marks", [("f0", "u2"), ("f1", "u1")], 2), ("hits", "u4")]
    body, turn = np.dtype(fields, align=True), ((0.0, 1.0, 0.0), (2.0, 0.0, 0.0), (0.0, 3.0, 1.0))
    by_name = {"x": turn[0], "y": {"x": 2.0, "y": 0.0, "z": 0.0}, "z": turn[2]}
    in_order = Only(np.ravel(turn).tolist()) if cases.language == "js" else turn
    for title, part, given in ("records", slice(1, None), by_name), ("strided records", slice(2, None, 3), in_order):
        start = np.zeros(9, body)
        start["kind"], start["at"] = np.arange(9), 5
        bodies, by = cases.holding(start)[part], cases.pool(10, 3)[1:]
        cases.call(title, "carry", bodies, Flat(by.view([("at", "f4", 3)])), given)
        bodies["at"] += by[: len(bodies)] @ np.transpose(turn)
        bodies["marks"]["f1"][:, 1] = bodies["kind"]
        bodies["hits"][0] += len(bodies)
    crooked, refused = Only("{(Vec3*)(arena + 2), 4}"), "`by` cannot be read as `Vec3<f32>`: its address"
    cases.call("crooked records", "carry", bodies, crooked, turn, refused=refused, only="cpp")


def _aggregates(cases):
    parts = 65535, (-3, 4)
    for shape, first, extra, second in [
        (Variant("Shape", "Point"), -1, None, -2),
        (
            Variant("Shape", "Pair", ({"a": -3, "b": 0.5},)),
            -1.5,
            Variant("Option", "Some", ({"a": 7, "b": 0.25},)),
            7.25,
        ),
        (Variant("Shape", "Scaled", (-128, Half(0.1))), -128 * float(np.float16(0.1)), None, -2),
        (Variant("Shape", "Moded", {"mode": Variant("Mode", "Keep"), "flag": True}), 17, None, -2),
        (Variant("Shape", "Moded", {"mode": Variant("Mode", "Double"), "flag": False}), 3, None, -2),
    ]:
        out = cases.pool(4)
        cases.call(shape.name, "scalars", shape, extra, parts, 2**32 - 256, Flat(out))
        out[:] = first, second, 65523, 2**32 - 256
    point, out = Variant("Shape", "Point"), Flat(cases.pool(4))
    cases.call("wide usize", "scalars", point, None, parts, 2**32, out, refused="`size`.* (too large|does not fit)")
    for title, shape, refused, only in [
        ("bad tag", Only("Shape::Moded{Mode(1), true}"), "`shape.mode` is 1, which is none of its enum's", "cpp"),
        ("bad variant", Only("Line"), '`shape` must be "Point" or { Pair: ... } or', "js"),
        ("narrow", Variant("Shape", "Scaled", (128, 1.0)), r"`shape\[0\]`: 128 does not fit in `i8`", "js"),
        ("fraction", Variant("Shape", "Scaled", (0.5, 1.0)), r"`shape\[0\]` must be `i8`, not 0.5", "js"),
        ("overflow", Variant("Shape", "Scaled", (1, 65520.0)), r"`shape\[1\]`: 65520 does not fit in `f16`", "js"),
        ("no field", Variant("Shape", "Pair", ({"a": 1},)), "`shape.b` must be `f32`, not undefined", "js"),
    ]:
        cases.call(title, "scalars", shape, None, parts, 1, out, refused=refused, only=only)

    source, target, bias, fed = (cases.pool(9) for _ in range(4))
    both, feed = {"source": Flat(source), "target": Flat(target)}, Variant("Feed", "From", (Flat(fed),))
    cases.call("buffers in aggregates", "optional", both, Flat(bias), None, feed)
    target[:] = source + bias + 1000 + fed[0]
    cases.call(
        "not compiled in", "optional", both, Flat(bias), Flat(bias), feed, refused="`absent` must be null", only="js"
    )

    out, fields = cases.pool(1, dtype="i4"), {"int": 1, "EOF": 2, "größe": 3, "__proto__": 4}
    then = "then" if cases.language == "cpp" else "then_"
    cases.call("reserved names", then, fields, 5, Flat(out))
    out[0] = 54321
    reason = re.escape('(100% "sure" \\ */ `${x}` ??/ é\n), but delete.int = -1')
    cases.call("text stays text", then, fields | {"int": -1}, 5, Flat(out), refused=reason)


def _tensors(cases):
    for title, x, out in [
        ("contiguous", cases.pool(5, 12), cases.pool(5, 12)),
        ("windows", cases.pool(7, 16)[1:6, 4:12], cases.pool(5, 20)[:, 8:16]),
        ("odd stride", cases.pool(5, 9)[:, :8], cases.pool(5, 8)),
        ("transposed", cases.pool(8, 4).T, cases.pool(4, 16)[:, ::2]),
        ("broadcast", np.broadcast_to(cases.pool(8), (3, 8)), cases.pool(3, 8)),
        ("one row", as_strided(cases.pool(8), (1, 8), (4 << 40, 4)), cases.pool(1, 8)),
        ("no rows", cases.pool(2, 8)[:0], cases.pool(2, 8)[:0]),
    ]:
        cases.call(title, "copy", x, out)
        out[...] = x
    x, out = cases.pool(3, 8), cases.pool(3, 8)
    for strides in (0, 4), (16, 4):
        cases.call("repeats", "copy", x, as_strided(out, (3, 8), strides), refused="`out` repeats an element")
    interleaved = as_strided(cases.pool(16), (3, 2), (8, 12))
    cases.call("interleaved", "copy", x[:, :2], interleaved)
    interleaved[...] = x[:, :2]
    cases.call("far", "copy", as_strided(x, (3, 8), (4 << 30, 4)), out, refused="`x` is too large for 32-bit")
    wrapping = Only("{(float*)arena, {1ull << 32, 1ull << 32}, {0, 0}}")
    cases.call("size wraps around", "copy", wrapping, out, refused="`x` is too large", only="cpp")
    cases.call(
        "rank", "copy", cases.pool(8), out, refused="`x.shape` must be an array of 2, not an array of 1", only="js"
    )


def _views(cases):
    data, out = cases.pool(14), cases.pool(5, 4).T
    laid = {"source": data, "layout": {"rows": 3, "columns": 4, "first": 2}}
    cases.call("layout", "gather", laid, out)
    out[...] = -1
    out[:3, :4] = data[2:].reshape(4, 3).T
    vast = {"source": data, "layout": {"rows": 1 << 16, "columns": 1 << 16, "first": 0}}
    cases.call("vast layout", "gather", vast, out, refused="the layout of `laid` reaches too far for 32-bit positions")

    def spaced(*strides):
        return {"source": marks, "layout": {"shape": (2, 3), "strides": strides, "offset": 1}}

    marks = cases.pool(8)
    cases.call("ready-made layout", "mark", spaced(4, 1))
    marks[1:4] = marks[5:] = 7
    for strides in (4, 0), (1, 1):
        cases.call(f"repeating layout {strides}", "mark", spaced(*strides), refused="`spaced` repeats an element")

    def clamped(*source_shape):
        return {"source": inner, "layout": {"shape": (4, 5), "before": (1, 1), "source_shape": source_shape}}

    inner, framed = cases.pool(2, 3), cases.pool(4, 5)
    cases.call("source shape", "frame", clamped(2, 3), framed)
    framed[...] = np.pad(inner, 1, "edge")
    mismatch = r"the layout of `inner` was made for a source of shape \(2, 2\), and stands on one of \(2, 3\)"
    cases.call("other source shape", "frame", clamped(2, 2), framed, refused=mismatch)

    def shifted(by, length):
        return {"source": data, "layout": {"by": by, "len": length}}

    sums = cases.pool(5)
    cases.call("layout of lines", "pair_sums", shifted(4, 10), sums)
    sums[:] = data[4:].reshape(5, 2).sum(1)
    for title, pairs, out, refused in [
        ("cut lines", shifted(1, 10), sums, "`pairs` cannot be read in lines of 2: its layout `Shifted` allows 1"),
        ("far layout", shifted(2**32 - 2, 10), sums, "the layout of `pairs` reaches too far"),
        ("fixed lines", shifted(0, 10) | {"source": data[1:11]}, sums, "`pairs` cannot be read in lines of 2: its"),
        ("coordinates", shifted(0, 10), cases.pool(256), r"`sums` has the shape \(256,\), which its coordinates `u8`"),
    ]:
        cases.call(title, "pair_sums", pairs, out, refused=refused)

    source, target = cases.pool(4, 16), cases.pool(6, 12)
    cases.call("tensor maps", "boxed", source, target)
    target[:4, :8] = 0
    target[:3, :8] = source[1:, 4:12]


def _overlaps(cases):
    y = cases.pool(16)
    cases.call("in place", "saxpy", 2.0, Flat(y), Flat(y))
    y *= 3
    overlaps = "`x` overlaps `(y|out)`, which the kernel writes"
    cases.call("shifted", "saxpy", 2.0, Flat(y[:8]), Flat(y[4:12]), refused=overlaps)
    cases.call("one buffer", "saxpy", 2.0, Flat(y[:8]), Flat(y[8:]))
    y[8:] += 2 * y[:8]
    square = cases.pool(4, 4)
    cases.call(
        "not exported in place",
        "copy",
        square,
        square,
        refused="`x` and `out` (are one array|share a GPUBuffer).*--in-place",
    )
    cases.call("transposed onto itself", "copy", square.T, square, refused=overlaps)
    for _ in range(40 if cases.language == "cpp" else 0):
        whole = cases.pool(8, 12)
        starts, steps = cases.random.integers(0, 4, (2, 2)), cases.random.integers(1, 3, (2, 2))
        x, out = (whole[a::c, b::d][:3, :3] for (a, b), (c, d) in zip(starts, steps, strict=True))
        is_shared = np.shares_memory(x, out)
        cases.call("windows of one matrix", "copy", x, out, refused="`x` .*`out`" if is_shared else None)
        out[...] = out if is_shared else x


def _geometry(cases):
    for cubes in (3, 4, 5), (1, 65537, 1), (2, 0, 1):
        place = cases.pool(3, dtype="u4")
        cases.call(f"{cubes} cubes", "locate", Flat(place), cubes)
        place[:] = np.subtract(cubes, 1) if all(cubes) else place
    cases.call("vast grid", "locate", Flat(place), (1 << 16, 1 << 16, 1), refused="too large for 32-bit positions")
    out = cases.pool(400)
    cases.call("exact units", "number", 300, Flat(out))
    out[:300] = np.arange(300)
    cases.call("negative", "number", -1, Flat(out), refused="`number` cannot be launched: `units = count` gives -1, ")


def _matmul(cases):
    for batch, m, k, n in (2, 40, 36, 44), (1, 33, 17, 5):
        a, b, out = cases.pool(batch, m, k), cases.pool(batch, k, n), cases.pool(batch, m, n)
        cases.call("matmul", "matmul", a, b, out)
        out[...] = a @ b


def _blocks(cases):
    pool = partial(cases.pool, dtype="i4")
    for title, left, right, sums in [
        ("aligned blocks", pool(20, 12), pool(24, 12).T, pool(20, 24)),
        ("odd rows", pool(19, 9), pool(17, 9).T, pool(19, 17)),
        ("padded rows", pool(5, 12)[:, :9], pool(7, 12)[:, :9].T, pool(5, 8)[:, :7]),
        ("odd addresses", pool(4, 12)[:, 1:9], pool(4, 8).T, pool(4, 8)[:, 3:7]),
        ("other strides", pool(8, 4).T, pool(8, 20), pool(4, 40)[:, ::2]),
    ]:
        cases.call(title, "blocks", left, right, sums)
        sums[...] = left @ right
    rows, copied = pool(3, 9), pool(3, 9)
    refused = r"requires `held == rows.shape\(1\).next_power_of_two\(\)`.*held = 8, .* = 16$"
    cases.call("another default", "whole_rows", rows, copied, refused=refused)
    cases.call("the exported default", "whole_rows", rows[:, :7], copied[:, :7])
    copied[:, :7] = rows[:, :7]


def _linear_gelu(cases):
    def pool(*shape):
        return cases.holding(cases.random.integers(-3, 4, shape).astype("f4") / 4)

    def usual(batches, m, n, k):
        return pool(batches, m, k), pool(n, k).T, pool(n), pool(batches, m, n)

    for title, a, b, bias, out in [
        ("whole lines", *usual(2, 70, 68, 36)),
        ("odd sizes", *usual(2, 5, 67, 17)),
        ("ones", *usual(1, 1, 1, 1)),
        ("one row and one column", *usual(3, 1, 1, 8)),
        ("no depth", pool(2, 3, 4)[..., :0], pool(4, 4).T[:0], pool(4), pool(2, 3, 4)),
        ("no batch", pool(1, 3, 4), pool(4, 4).T, pool(4), pool(1, 3, 4)[:0]),
        ("broadcast batch", pool(1, 5, 8), pool(4, 8).T, pool(4), pool(3, 5, 4)),
        ("padded rows", pool(2, 5, 12)[..., :8], pool(4, 16)[:, :8].T, pool(4), pool(2, 6, 8)[:, :5, :4]),
        ("odd address", pool(2, 5, 12)[..., 1:9], pool(4, 8).T, pool(4), pool(2, 5, 4)),
        ("other orders", pool(8, 5, 2).T, pool(8, 4), pool(8)[::2], pool(2, 4, 5).swapaxes(1, 2)),
    ]:
        cases.call(title, "linear_gelu", a, b, bias, out)
        out[...] = reference.linear_gelu(a, b, bias)
        cases.inexact.add(cases.locate(out)[0])
    a, b, bias, out = usual(2, 4, 4, 4)
    vast = as_strided(a, (1, 1 << 14, 1 << 16), (0, 0, 0)), as_strided(b, (1 << 16, 0), (0, 0)), bias[:0]
    for arguments, refused in [
        ((a, b[:3], bias, out), r"`b` has the shape \(3, 4\), and its dimension 0 must be 4 for `k` = 4"),
        ((a, b, bias, pool(3, 4, 4)), "`out` has the shape .* must be 2 for `b` = 2"),
        ((a, b, bias, out[:1]), "`out` is written, and is broadcast along a batch"),
        ((a, b, bias, a), r"writes `out` as \(b, m, n\), and `a` is the same array as \(b, m, k\)"),
        ((*vast, as_strided(out, (4, 1 << 14, 0), (0, 0, 0))), "the space of `a` is too large for 32-bit positions"),
    ]:
        cases.call("a refused linear_gelu", "linear_gelu", *arguments, refused=refused)


def _convolution(cases):
    for n, height, width, c, o in (2, 7, 10, 4, 8), (3, 5, 6, 3, 17), (1, 1, 1, 1, 1), (2, 14, 2, 8, 4):
        pixels, taps = cases.pool(n, height, width, c), cases.pool(o, 3, 3, c)
        image = cases.pool(n, (height + 1) // 2, (width + 1) // 2, o)
        cases.call("convolution", "convolve", pixels, taps, image)
        image[...] = reference.convolved(pixels, taps, *image.shape[1:3])
    cases.call("other channels", "convolve", pixels[..., :4], taps, image, refused="`taps` .* must be 4 for `c` = 4")
    cases.call("other taps", "convolve", pixels, taps[:, :2], image, refused="`taps` .* must be 3 for `r` = 3")
    # Only the general variant checks the coordinate.
    for length in 16, 40, 15, 3, 0:
        line, picked = cases.pool(40)[:length], cases.pool(8)
        cases.call(f"a gather from {length}", "pick", line, picked)
        picked[:] = np.pad(line, (0, 16))[1:16:2]


def _stored_tiles(cases):
    for m, k in (5, 32), (3, 20), (6, 13), (1, 1):
        words = cases.holding(cases.random.integers(0, 2**32, (m, -(-k // 8)), "u4"))
        values, largest = cases.pool(m, k), cases.pool(m, -(-k // 16))
        cases.call(f"{k} packed values", "unpack", words, values, largest)
        values[...] = reference.unpacked(words, k)
        largest[...] = np.maximum.reduceat(values, range(0, k, 16), axis=1)
    cases.call("few words", "unpack", words, cases.pool(1, 9), largest, refused="dimension 1 must be 2 for `k` = 9")

    for m, k, stored in [
        (8, 16, cases.pool(2, 2, 2, 2, 2, 4)),
        (5, 19, cases.pool(2, 3, 2, 2, 2, 4)),
        (7, 12, cases.pool(3, 2, 2, 2, 2, 4)[::2].swapaxes(0, 1)),
    ]:
        cases.call("stored tiles", "untile", stored, rows := cases.pool(m, k))
        rows[...] = reference.untiled(stored, m, k)
    cases.call("few tiles", "untile", stored[:1], rows, refused="dimension 0 must be 2 for `m` = 7")
    cases.call("other tiles", "untile", stored[..., :2], rows, refused="dimension 5 must be 4 in a stored tile")
    cases.call("tiles out of order", "untile", stored.swapaxes(2, 3), rows, refused="must be contiguous")

    whole = cases.pool(12, 16)
    for before, after in (cases.pool(12, 16), whole), (cases.pool(9, 11).T, cases.pool(11, 9)), (whole, whole):
        cases.call("blocks of tiles", "scale", before, after, 3.0)
        after[...] = 3 * before


def _arithmetic(cases):
    module = cubec.load(KERNELS, device="interp")
    integers = [0, 1, -1, 7, -13, -128, 2**31, 2**32 - 1, 2**63, 2**53 + 2**29 + 1, 0x9E3779B97F4A7C15]
    floats = [0.0, -0.0, 2.5, -1.0, -3.5, 1e-7, 65520.0, 3e9, -1e300, np.inf, np.nan]
    for kernel, values in (
        ("integers", integers),
        ("floats", [struct.unpack("Q", struct.pack("d", x))[0] for x in floats]),
    ):
        for pair in itertools.product(values, repeat=2):
            words = {name: divmod(value % 2**64, 2**32) for name, value in zip("ab", pair, strict=True)}
            try:
                getattr(module, kernel)(module.Words(**words))
            except cubec.LaunchError as error:
                cases.cases.append(Case(f"{kernel} of {pair}", kernel, (words,), str(error)))
