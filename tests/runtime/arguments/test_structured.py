"""Buffers of structs, tuples and arrays, over structured, complex and plain arrays."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.devices import torch_on_cuda

import cubec
from cubec import ops
from cubec.compiler.targets import default_target
from cubec.runtime.launch.launcher import Launcher
from cubec.runtime.launch.options import Options

SOURCE = """
use std::complex::Complex;
use std::vector::{Mat3, Vec3};

struct Inner { flag: bool, half: f16, pairs: [(i16, f32); 2] }
struct Cell { at: Vec3<f32>, kind: u8, inner: Inner, grid: [[u32; 2]; 3], z: Complex<f32> }
struct Bin { tag: u8, count: Atomic<u32>, sums: [Atomic<f32>; 2], lowest: Atomic<i32> }
struct Wide<F> { small: u16, x: F, y: f32, n: i64 }
type Widest = Wide<f64>;
struct Pair<A, B> { a: A, b: B }
type Row = Vec3<f32>;

fn turn(cells: &mut [Cell]) { cells.swap(0, 1); }

#[launch(units = cells.len())]
kernel fn change(cells: &mut Array<Cell>, old: &Array<Cell>) {
    let i = ABSOLUTE_POS;
    let mut copy = old[i + 1];
    copy.grid[i % 3][1] += 7;
    cells[i].grid = copy.grid;
    let cell = &mut cells[i];
    cell.at += old[i].at * 2.0;
    cell.kind += 1;
    cell.z *= Complex::i();
    cell.inner.flag = !cell.inner.flag;
    cell.inner.half = -cell.inner.half;
    for pair in cell.inner.pairs.iter_mut() { *pair = (pair.0 - 300, pair.1 * 0.5); }
    // Both are past the end.
    cell.inner.pairs[i + 2].0 = 1;
    cells[i + cells.len()].kind = 9;
}

#[launch(units = 1)]
kernel fn swap_two(cells: &mut Array<Cell>) { turn(&mut cells[2..]); }

#[launch(units = x.len())]
kernel fn count(x: &Array<i32>, bins: &mut Array<Bin>) {
    let (value, bin) = (x[ABSOLUTE_POS], &mut bins[ABSOLUTE_POS % bins.len()]);
    bin.count.fetch_add(1);
    bin.sums[value & 1].fetch_add(value as f32);
    bin.lowest.fetch_min(value);
    if ABSOLUTE_POS < bins.len() { bin.tag += 1; }
}

#[launch(units = w.len())]
kernel fn widen<F: Float>(w: &mut Array<Wide<F>>) {
    let it = w[ABSOLUTE_POS];
    w[ABSOLUTE_POS] = Wide { small: it.small + 1, x: it.x / 4.0, y: it.y + 1.0, n: it.n << 20 };
}

#[launch(over = out.shape())]
kernel fn apply<F: Float>(m: &Tensor<Mat3<F>>, v: &Tensor<Vec3<F>>, out: &mut Tensor<Vec3<F>>) {
    out[POS] = m[POS] * v[POS];
}

#[launch(over = out.shape())]
kernel fn copy<T>(x: &Tensor<T>, out: &mut Tensor<T>) { out[POS] = x[POS]; }

#[launch(units = out.len())]
kernel fn ends<T: Numeric, const N: usize>(x: &Array<[T; N]>, out: &mut Array<(T, T)>) {
    out[ABSOLUTE_POS] = (x[ABSOLUTE_POS][N - 1], x[ABSOLUTE_POS][0]);
}

#[launch(units = p.len())]
kernel fn bump<A: Numeric, B: Numeric>(p: &mut Array<Pair<A, B>>) { p[ABSOLUTE_POS].a += p[ABSOLUTE_POS].b as A; }

#[launch(units = z.len())]
kernel fn scale<F: Float>(z: &mut Array<Complex<F>>, by: Complex<F>) { z[ABSOLUTE_POS] *= by; }

#[launch(units = v.len())]
kernel fn lengths(v: &mut Array<Vec3<f32>>, same: &Tensor<f32>) { v[ABSOLUTE_POS].z = same[ABSOLUTE_POS, 0]; }

#[launch(over = out.len(), block = 1)]
kernel fn in_blocks(bins: &Array<Bin>, rows: &Array<(u8, [f32; 8])>, out: &mut Array<f32>) {
    out[POS] = rows[POS].1.load::<1, 8>(0).sum() + (rows[POS].0 + bins[POS].tag) as f32;
}

#[launch(units = out.len())]
kernel fn nudge(out: &mut Array<Pair<f32, u8>>, comptime by: u32) { out[ABSOLUTE_POS].a *= 1.0 + by as f32 * 1e-7; }

#[launch(units = 2)]
kernel fn race(cells: &mut Array<Cell>, at: usize) {
    if ABSOLUTE_POS == 0 { cells[1].kind = 1; cells[1].inner.pairs[1].1 = 1.0; }
    else { cells[1].inner.pairs[at].1 = 2.0; }
}
"""
INNER = [("pairs", [("f0", "i2"), ("f1", "f4")], 2), ("half", "f2"), ("flag", "?")]
CELL = [
    ("name", "S3"),
    ("z", "c8"),
    ("kind", "u1"),
    ("grid", "u4", (3, 2)),
    ("inner", INNER),
    ("at", "f4", 3),
    ("tail", "u1"),
]
BIN = [("lowest", "i4"), ("tag", "u1"), ("other", "u1"), ("sums", "f4", 2), ("count", "u4")]
_modules = {}


@pytest.fixture
def k(device):
    return _modules.get(device) or _modules.setdefault(device, cubec.compile(SOURCE, device=device))


@pytest.fixture(scope="module")
def interpreted():
    return cubec.compile(SOURCE, device="interp")


def filled(shape, dtype, seed=0):
    """Small numbers in every field, and a pattern in the padding."""
    array, random = np.zeros(shape, dtype), np.random.default_rng(seed)
    array.view("u1")[...] = 0xA5

    def fill(part):
        for name in part.dtype.names or ():
            fill(part[name])
        if not part.dtype.names:
            part[...] = random.integers(0, 2 if part.dtype == bool else 90, part.shape)
            if part.dtype.kind == "c":
                part.imag = random.integers(1, 9, part.shape)

    fill(array)
    return array


def raw_copy(array):
    return array.view("u1").copy().view(array.dtype)


def changed(cells, old):
    want = raw_copy(cells)
    want["grid"][:-1], want["grid"][-1] = old["grid"][1:], 0
    want["grid"][np.arange(len(want)), np.arange(len(want)) % 3, 1] += 7
    want["at"] += 2 * old["at"]
    want["kind"] += 1
    want["z"] *= 1j
    inner = want["inner"]
    inner["flag"], inner["half"] = ~inner["flag"], -inner["half"]
    inner["pairs"]["f0"] -= 300
    inner["pairs"]["f1"] /= 2
    return want


def test_a_packed_structured_array(build):
    particles = np.zeros(5, [("kind", "u1"), ("mass", "f4"), ("note", "i2"), ("at", "f4", 3)])
    particles["mass"], particles["note"], particles["kind"] = np.arange(5), -9, 2
    build("""use std::vector::Vec3;
    struct Particle { at: Vec3<f32>, mass: f32, kind: u8 }
    #[launch(units = p.len())] kernel fn k(p: &mut Array<Particle>, step: Vec3<f32>) {
        p[ABSOLUTE_POS].at += step * p[ABSOLUTE_POS].mass;
        p[ABSOLUTE_POS].kind += 1;
    }""").k(particles, (1.0, 0.0, 2.0))
    assert (particles["at"] == np.arange(5)[:, None] * [1, 0, 2]).all()
    assert (particles["note"] == -9).all() and (particles["kind"] == 3).all()


def test_complex_numbers_and_rows_as_vectors(build):
    z, v = np.array([1 + 2j, 3j], "c8"), np.float32([[3, 4, 0], [0, 0, 2]])
    build("""use std::complex::Complex;
    use std::vector::Vec3;
    #[launch(units = z.len())] kernel fn k(z: &mut Array<Complex<f32>>, v: &Array<Vec3<f32>>) {
        z[ABSOLUTE_POS] = z[ABSOLUTE_POS] * z[ABSOLUTE_POS];
        z[ABSOLUTE_POS].re += v[ABSOLUTE_POS].length();
    }""").k(z, v)
    assert z.tolist() == [2 + 4j, -7]


@pytest.mark.parametrize("align", [False, True])
def test_nested_fields_change_and_no_other_byte_does(k, gpu, align):
    cells, old = filled(301, np.dtype(CELL, align=align)), filled(299, np.dtype(CELL, align=not align), 1)
    want = raw_copy(cells)
    want[1:-1].view("u1")[...] = changed(cells[1:-1], old).view("u1")
    resident = gpu.tensor(cells)
    k.change(resident[1:-1], old)
    assert resident.dtype == cells.dtype and resident.numpy().tobytes() == want.view("u1").tobytes()
    k.change(cells[1:-1], old)
    assert cells.view("u1").tobytes() == want.view("u1").tobytes()


def test_a_slice_of_records_in_a_recording(k, gpu):
    start = filled(5, k.Cell.dtype)
    cells = gpu.tensor(start)
    with gpu.record() as step:
        k.swap_two(cells)
    step.run(times=3)
    assert (cells.numpy() == start[[0, 1, 3, 2, 4]]).all()


def test_atomic_fields_beside_narrow_ones(k):
    x, bins = np.arange(-500, 700, dtype="i4"), np.zeros(3, np.dtype(BIN, align=True))
    bins["other"] = 5
    k.count(x, bins)
    for at, found in enumerate(bins):
        own = x[at::3]
        assert (found["count"], found["lowest"], found["tag"], found["other"]) == (400, own[0], 1, 5)
        assert found["sums"].tolist() == [own[own % 2 == 0].sum(), own[own % 2 == 1].sum()]


def test_wide_fields(k, gpu):
    if "i64" not in gpu.features:
        pytest.skip("no 64-bit integers")
    fields = [("small", "u2"), ("n", "i8"), ("x", "f8" if "f64" in gpu.features else "f4"), ("y", "f4")]
    for align in False, True:
        start = filled(70, np.dtype(fields, align=align))
        k.widen(w := start.copy())
        assert (w["small"] == start["small"] + 1).all() and (w["y"] == start["y"] + 1).all()
        assert (w["x"] == start["x"] / 4).all() and (w["n"] == start["n"] << 20).all()


def test_plain_arrays_with_any_outer_strides(k, gpu):
    random = np.random.default_rng(0)
    m, rows = (random.integers(-9, 9, shape).astype("f4") for shape in ((5, 4, 3, 3), (4, 5, 8)))
    v, out = rows.transpose(1, 0, 2)[..., 1:4], gpu.zeros((5, 9, 3), "f32")
    k.apply(gpu.tensor(m), gpu.tensor(rows).transpose(1, 0, 2)[..., 1:4], out[:, 1::2])
    assert (out.numpy()[:, 1::2] == np.einsum("...ij,...j", m, v)).all() and not out.numpy()[:, ::2].any()


def test_the_last_extents_decide_the_rank_and_the_generics(interpreted):
    k, v = interpreted, np.float32([[1, 2, 3]] * 3)
    for m in np.arange(81, dtype="f4").reshape(3, 3, 9), np.arange(27, dtype="f4").reshape(3, 3, 3):
        given = v if m.shape[-1] == 3 else np.stack([v] * 3)
        k.apply(m, given, out := np.zeros_like(given))
        assert (out == m.reshape(*given.shape, 3) @ v[0]).all()
    for width in 3, 5, 3:
        x, out = np.arange(4 * width, dtype="i2").reshape(4, width), np.zeros(4, [("last", "i2"), ("first", "i2")])
        k.ends(x, out)
        assert (out["last"] == x[:, -1]).all() and (out["first"] == x[:, 0]).all()


def test_host_arrays_with_gaps_other_byte_orders_and_chosen_fields(interpreted):
    table = filled(9, [("b", ">i2"), ("when", "f8"), ("a", ">f4")])
    want = table.copy()
    want["a"][::-2] += 2 * want["b"][::-2]
    interpreted.bump(table[::-2].view(np.recarray))
    interpreted.bump(table[["a", "b"]][::-2])
    assert (table == want).all()


def test_a_field_with_a_shape_in_another_byte_order_and_fields_renamed_in_place(build, gpu):
    k = build("""struct S { at: [f32; 2] }
        #[launch(over = s.len())] kernel fn add(s: &mut Array<S>) { s[POS].at[1] += s[POS].at[0]; }""")
    table = np.ones(64, [("at", ">f4", 2)])
    k.add(table)
    assert (table["at"] == (1, 2)).all()
    tensor = gpu.tensor(table)
    tensor.numpy().dtype.names = table.dtype.names = ("other",)
    assert tensor.dtype.names == ("at",)
    with pytest.raises(cubec.LaunchError, match="no field `at`"):
        k.add(table)


def test_complex_arrays_and_arguments(k, gpu, monkeypatch):
    start = np.complex64([1 + 2j, -3j, 4])
    z = gpu.tensor(start)
    k.scale(z, 2j)
    if gpu.api != "interp":
        monkeypatch.setattr(Launcher, "plan", None)
    k.scale(z, 0.5 - 1j)
    monkeypatch.undo()
    k.scale(z, 3)
    assert z.dtype == "c8" and (z.numpy() == start * 2j * (0.5 - 1j) * 3).all()


def test_generics_come_from_complex_arrays_and_pytorch(interpreted):
    torch = pytest.importorskip("torch")
    z = torch.tensor([[1 + 2j, 3j], [4, 5 - 1j]], dtype=torch.complex128)
    interpreted.copy(z.T, out := torch.zeros_like(z))
    interpreted.scale(out, np.complex64(1j))
    assert torch.equal(out, z.T * 1j)
    with pytest.raises(cubec.LaunchError, match="`x` is conjugated lazily"):
        interpreted.copy(z.conj(), out)


@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_other_libraries_arrays_on_a_gpu(library):
    torch, module = torch_on_cuda(), pytest.importorskip(library)
    k, gpu = cubec.compile(SOURCE), cubec.device("cuda")
    make = partial(torch.tensor, device="cuda") if library == "torch" else module.asarray
    z, rows = np.complex64([[1 + 2j, 3j], [4, 5 - 1j]]), np.arange(32, dtype="f4").reshape(4, 8)
    # The later rounds are traced.
    for turn in range(3):
        k.copy(make(z + turn).T, out := gpu.zeros((2, 2), "c8"))
        k.apply(make(np.stack([np.eye(3, dtype="f4") * turn] * 4)), make(rows)[:, 4:7], v := gpu.zeros((4, 3)))
        assert (gpu.on_host(module.from_dlpack(out)) == z.T + turn).all() and (v.numpy() == rows[:, 4:7] * turn).all()
    if library == "torch":
        with pytest.raises(cubec.LaunchError, match="conjugated lazily"):
            k.copy(make(z).T.conj(), out)
    if library != "jax.numpy":
        k.scale(wide := make(z.astype("c16")), 1j)
        assert (gpu.on_host(module.from_dlpack(gpu.tensor(wide))) == z * 1j).all()


def test_one_array_as_records_and_as_scalars(k):
    v = np.arange(12, dtype="f4").reshape(4, 3)
    k.lengths(v, v)
    assert (v[:, 2] == v[:, 0]).all() and v[:, 1].tolist() == [1, 4, 7, 10]


def test_the_dtype_of_a_struct_is_what_c_would_make(interpreted):
    k, gpu = interpreted, cubec.device("interp")
    inner = np.dtype([("flag", "?"), ("half", "f2"), ("pairs", [("f0", "i2"), ("f1", "f4")], 2)], align=True)
    fields = [("at", "f4", 3), ("kind", "u1"), ("inner", inner), ("grid", "u4", (3, 2)), ("z", "c8")]
    assert k.Cell.dtype == np.dtype(fields, align=True) == np.zeros(1, k.Cell).dtype
    assert k.Bin.dtype.itemsize == 20 and k.Widest.dtype.itemsize == 32
    assert gpu.zeros(4, k.Row.dtype).shape == (4, 3) and gpu.zeros(2, "complex64").dtype == "c8"
    cells = pickle.loads(pickle.dumps(gpu.zeros((2, 3), k.Cell)))
    assert cells.shape == (2, 3) and cells.dtype == k.Cell.dtype and not cells.numpy().view("u1").any()
    with pytest.raises(cubec.LaunchError, match="`Pair` is generic"):
        _ = k.Pair.dtype


def test_fields_and_assignment_on_a_device(k, gpu):
    want = filled((2, 3), k.Bin.dtype)
    bins, z = gpu.tensor(want), gpu.tensor(np.complex64([1 + 2j, 3j]))
    for each in bins, want:
        each["sums"][1] = 0.5
        each[0, :2] = each[1, 1:]
        each[1, 2] = (1, 2, (3, 4), 5)
    z[1:].fill(4 - 1j)
    assert (bins.numpy() == want).all() and (bins.view("u8").view(want.dtype)["lowest"] == want["lowest"]).all()
    assert (z.real.numpy().tolist(), z.imag.numpy().tolist()) == ([1, 4], [2, -1])
    with pytest.raises(cubec.LaunchError, match="`count` does not lie at multiples of its size"):
        gpu.zeros(2, BIN)["count"]


def test_a_block_kernel_reads_records(interpreted, device_as):
    bins, rows = filled(5, interpreted.Bin.dtype), filled(5, np.dtype([("f0", "u1"), ("f1", "f4", 8)], align=True))
    interpreted.in_blocks.using(device=device_as("sm_90a", "planes"))(bins, rows, out := np.zeros(5, "f4"))
    assert (out == rows["f1"].sum(1) + rows["f0"] + bins["tag"]).all()


def test_tuning_compares_each_field_as_its_own_type(k, fast_device):
    start = filled(100, [("b", "u1"), ("a", "f4"), ("name", "S2")])

    def reference(out):
        out["a"] *= np.float32(1 + 3e-7)

    cubec.autotune(k.nudge, {"by": [10**6, 1]}, reference=reference)(out := start.copy())
    assert (out["a"] == start["a"] * np.float32(1 + 1e-7)).all() and (out["name"] == start["name"]).all()


def without(name, **other):
    return np.zeros(2, [each for each in CELL if each[0] != name] + [(own, *form) for own, form in other.items()])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k.swap_two(without("kind", kinds=["u1"])), "`cells` has no field `kind`.*`kinds`"),
        (lambda k: k.swap_two(without("kind", kind=["i1"])), "field `kind` of `cells` holds i8, but must hold `u8`"),
        (lambda k: k.swap_two(without("at", at=["f4", 4])), r"field `at` of `cells` holds f32 of shape \(4,\)"),
        (lambda k: k.swap_two(without("at", at=["f8", 3])), "field `at` of `cells` holds f64, but must hold `f32`"),
        (lambda k: k.swap_two(without("inner", inner=[INNER[1:]])), "no field `inner.pairs`"),
        (lambda k: k.swap_two(without("tail", tail=["O"])), "Python objects"),
        (lambda k: k.scale(np.zeros(2, {"re": ("f4", 0), "im": ("f4", 2)}), 1), "overlap each other"),
        (lambda k: k.scale(np.zeros(2, {"re": (">f4", 0), "im": (">f4", 4), "z": (">u8", 0)}), 1), "cannot be swapped"),
        (lambda k: k.swap_two(np.zeros((2, 18), "f4")), "several types; pass a structured array"),
        (lambda k: k.count(np.zeros(1, "i4"), np.zeros(1, BIN)), "`count` of `bins` is atomic.*align=True"),
        (lambda k: k.count(without(""), np.zeros(1, k.Bin)), "`x` holds {name, z.*must hold i32"),
        (lambda k: k.lengths(np.zeros(6, "f4"), np.zeros((2, 3), "f4")), r"shape \(6,\).*\(\.\.\., 3\)"),
        (lambda k: k.lengths(cubec.device("interp").zeros((3, 2)).T, np.zeros((2, 3), "f4")), "has gaps"),
        (lambda k: k.lengths((v := np.zeros((3, 3), "f4"))[1:], v[:2]), "`same` overlaps `v`"),
        (lambda k: k.change((cells := without(""))[1:], cells), "`old` overlaps `cells`"),
        (lambda k: k.scale(np.zeros(2, "c8"), "1j"), "`by` must be `Complex<f32>`"),
        (lambda k: k.copy(without(""), without("")), "name one for the generic"),
        (lambda k: ops.sum(without(""), device="interp"), "has the dtype"),
        (lambda k: ops.contiguous(cubec.device("interp").zeros(2, "c8")), "has the dtype complex64"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(interpreted, call, message):
    with pytest.raises(cubec.LaunchError, match=message):
        call(interpreted)


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ("(f32, usize)", r"cannot hold `usize`, whose width varies, in `\(f32, usize\)`"),
        ("[Option<f32>; 2]", "cannot hold `Option<f32>`"),
        ("(f32, Line<f32, 4>)", "cannot hold `Line<f32, 4>`"),
        ("(f32, &Array<f32>)", "cannot hold `&Array<f32>`"),
        ("[f32; 0]", "which is empty"),
    ],
)
def test_what_has_no_layout_cannot_be_in_a_buffer(element, message):
    with pytest.raises(cubec.CompileError, match=message):
        cubec.compile(f"#[launch(units = 1)] kernel fn k(x: &Array<{element}>) {{}}")


def test_a_launch_attribute_cannot_read_a_record():
    k = cubec.compile("#[launch(units = x[0].1)] kernel fn k(x: &Array<(u32, u32)>) {}", device="interp")
    with pytest.raises(cubec.CompileError, match="a launch attribute or a default cannot use this"):
        k.k(np.ones((1, 2), "u4"))


def test_races_are_found_field_by_field(interpreted):
    interpreted.race(np.zeros(2, CELL), 0)
    with pytest.raises(cubec.KernelError, match=r"data race on `inner.pairs\[1\].1` of element 1 of `cells`"):
        interpreted.race(np.zeros(2, CELL), 1)


def test_debugging_checks_an_index_inside_a_record(k):
    with pytest.raises(cubec.KernelError, match=r"`cells\[1\].inner.pairs`"):
        k.race.using(debug=True)(np.zeros(2, k.Cell), 2)


def test_positions_widen_by_the_narrowest_access(interpreted):
    launcher, target = interpreted.bump._launcher, default_target("cuda")
    for dtype, bits in ([("a", "f4"), ("b", "f4")], 32), ([("a", "f4"), ("b", "u1")], 64):
        region = replace(cubec.device("interp").zeros(1, dtype).region, shape=(2**29,))
        assert launcher.variant(target, (region,), {}, Options()).specialisation.index_bits == bits
