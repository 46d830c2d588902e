"""What the optimiser achieves on plain kernels, read from their CUDA source, and that each device's results stay."""

import re

import numpy as np
import pytest
from support import dawn
from support.paths import ROOT
from support.random_programs import checks, compare

import cubec
from cubec.compiler.host import tailoring

LARGE = 1 << 20


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def source_of(kernel, *arguments):
    return kernel.emit("cuda", *arguments).partition("__global__")[2]


def draft(file, name):
    return getattr(cubec.load(ROOT / f"benchmarks/plain/{file}.cube"), name)


def checked_reads(statements, attributes=""):
    """How many reads of `x` have a bounds check."""
    kernel = cubec.compile(f"""#[launch(over = out.shape())] {attributes}
        kernel fn main(x: &Array<f32>, t: &Tensor<f32>, out: &mut Tensor<f32>, n: usize) {{
            let ((row, col), (h, w)) = (POS, out.shape());
            let mut y = 0.0;
            {statements}
            out[POS] = y;
        }}""").main
    source = source_of(kernel, zeros(16), zeros(1, 14), zeros(1, 14), 4)
    assert re.search(r"\b[xt]\[", source)
    return len(re.findall(r"\? [xt]\[", source))


SAME = "#[require(t.shape() == out.shape())]"
FLAT = "#[require(x.len() >= out.shape(0) * out.shape(1))]"


@pytest.mark.parametrize(
    ("statements", "attributes"),
    [
        ("y = x[row * w + col];", FLAT),
        ("y = x[col + 2];", "#[require(x.len() == out.shape(1) + 2)]"),
        ("y = t[clamp(row as i32 - 2, 0, h as i32 - 1), min(col + 1, w - 1)];", SAME),
        ("if col > 0 && row + 1 < h { y = t[row + 1, col - 1]; }", SAME),
        ("if col == 0 || col == w - 1 { return; } y = t[row, col - 1] + t[row, col + 1];", SAME),
        ("y = t[(row + h - 1) % h, if col + 1 == w { 0 } else { col + 1 }];", SAME),
        ("y = t[row / 2, col & 12] + t[row.saturating_sub(1), w - 1 - col];", SAME),
        ("for k in 1..x.len() { y += x[k - 1]; }", ""),
        ("for k in (0..n).step_by(4) { y += x[k + 3]; }", "#[require(n % 4 == 0 && n <= x.len())]"),
        ("let (mut a, mut b) = (0, x.len()); while a < b { let m = (a + b) / 2; if x[m] < 1.0 { a = m + 1; } else { b = m; } } y = a as f32;", ""),  # noqa: E501
    ],
)  # fmt: skip
def test_a_check_that_follows_from_what_is_known_is_gone(statements, attributes):
    assert checked_reads(statements, attributes) == 0


@pytest.mark.parametrize(
    ("statements", "attributes"),
    [
        ("y = x[row * w + col + 1];", FLAT),
        ("y = x[col + 3];", "#[require(x.len() == out.shape(1) + 2)]"),
        ("y = t[row, clamp(col as i32, 0, w as i32) + 1];", SAME),
        ("if col + n < w { y = t[row, col + n - 1]; }", SAME),
        ("for k in 0..x.len() { y += x[k + 1]; }", ""),
        ("let mut k = col; while k > 0 { y += t[row, k]; k = k / 2 + (y > 9.0) as usize * 99; }", SAME),
    ],
)
def test_a_check_that_can_fail_stays(statements, attributes):
    assert checked_reads(statements, attributes) == 1


def test_a_loop_has_a_version_without_checks():
    unchecked, checked = source_of(draft("more", "matmul"), *[zeros(9, 9)] * 2, zeros(9, 9)).split("} else {")
    assert "b_at +=" in unchecked and "?" not in unchecked and checked.count("?") == 2


def test_rows_of_fields_are_loaded_whole_with_no_check():
    source = source_of(draft("nbody", "forces"), zeros(9, 8), zeros(9, 3), 0.1)
    assert "((const float4*)p)[(unsigned long long)j * 2ull]" in source and "?" not in source


@pytest.mark.parametrize("shape", [(16, 256, 256), (4, 4, 64, 1024), (LARGE // 3, 3), (9, 7)])
def test_a_grid_needs_no_division(shape):
    kernel = cubec.compile("#[launch(over = x.shape())] kernel fn main(x: &mut Tensor<f32>) { x[POS] += 1.0; }").main
    assert not re.search(r" [/%] (?!\d)", source_of(kernel, zeros(*shape)))


def test_a_large_launch_moves_sixteen_bytes_at_once_and_a_small_one_stays_plain():
    heat = draft("stencil", "heat")
    assert source_of(heat, zeros(16, 256, 256), zeros(16, 256, 256), 0.1).count("float4*)u)") == 5
    assert "float4" not in source_of(heat, zeros(16, 32, 32), zeros(16, 32, 32), 0.1)


def test_lines_stay_wide_on_an_odd_length_and_beside_a_wider_type():
    kernel = cubec.compile("""#[launch(units = x.lines())]
        kernel fn main(x: &Array<Line<f16>>, y: &mut Array<Line<f32>>) { y[ABSOLUTE_POS] = x[ABSOLUTE_POS] as f32; }""")
    assert "float4*)y)" in source_of(kernel.main, zeros(LARGE + 1, dtype="f2"), zeros(LARGE + 1))
    assert "const uint4* __restrict__ x" in source_of(kernel.main, zeros(64, dtype="f2"), zeros(64))


@pytest.mark.parametrize("hint", ["", ", cube_dim = (8, 4, 2)", ", cube_dim = (64, 64)"])
def test_the_builtins_number_units_in_a_row_however_cubes_tile_them(build, hint):
    kernel = build(f"""#[launch(over = out.shape(){hint})] kernel fn main(out: &mut Tensor<u32>) {{
        let same = CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X == ABSOLUTE_POS_X && CUBE_COUNT * CUBE_DIM >= out.len();
        out[POS] = select(same, ABSOLUTE_POS as u32, 0);
    }}""").main
    # The second is too narrow to be tiled.
    for shape in (3, 40, 70), (300, 5, 3):
        kernel(out := zeros(*shape, dtype="u4"))
        assert (out.ravel() == np.arange(out.size)).all()


def test_a_new_size_of_the_same_kind_compiles_nothing_new(monkeypatch):
    monkeypatch.setattr(tailoring, "UNITS_PER_PROCESSOR", 1)
    kernel = draft("more", "gray")
    sizes = (64, 128), (80, 256), (800, 1024)
    assert len({source_of(kernel, zeros(*it, 3, dtype="u1"), zeros(*it, dtype="u1")) for it in sizes}) == 1


@pytest.mark.parametrize("rows", [1, 8])
def test_a_thread_runs_no_unit_past_a_constant_extent(build, monkeypatch, rows):
    monkeypatch.setattr(tailoring, "UNITS_PER_PROCESSOR", 0)
    kernel = build(f"""#[launch(over = ({rows}, x.shape(1)))]
        kernel fn main(x: &mut Tensor<u32>) {{ x[POS] += 1; }}""").main
    kernel(x := zeros(40, 257, dtype="u4"))
    assert (x[:rows] == 1).all() and not x[rows:].any()


def test_browsers_take_a_barrier_that_depends_on_what_a_loop_counted():
    kernel = cubec.compile("""#[launch(cubes = 1, cube_dim = 4)] kernel fn main(x: &mut Array<f32>, n: usize) {
        let (mut sum, mut rounds) = (0.0, 0);
        for k in 0..n { sum += x[UNIT_POS + k]; rounds += 1; }
        if rounds > 3 { sync_cube(); }
        x[UNIT_POS] = sum;
    }""").main
    assert dawn.check([kernel.emit("wgsl", zeros(4), 3)]) == [""]


def test_a_condition_that_reuses_its_parts_is_walked_once():
    kernel = cubec.compile("""#[launch(units = x.len())] kernel fn main(x: &mut Array<u32>) {
        let (v, mut holds) = (x[ABSOLUTE_POS], true);
        comptime for k in 0..40 { holds = (holds & (v != k)) & (holds & (v != k + 50)); }
        if holds { x[ABSOLUTE_POS] = 1; }
    }""").main
    assert "89u" in source_of(kernel, zeros(LARGE, dtype="u4"))


def test_many_short_loops_stay_loops():
    kernel = cubec.compile("""#[launch(units = 1)] kernel fn main(x: &Array<f32>, out: &mut Array<f32>) {
        comptime for k in 0..30 { for i in 0..16 { for j in 0..12 { out[k] += x[ABSOLUTE_POS + i * 40 + j]; } } }
    }""").main
    assert source_of(kernel, zeros(9), zeros(9)).count("for (") >= 60


@pytest.mark.parametrize("seed", range(100, 106))
def test_random_kernels_keep_their_meaning(fast_device, seed):
    ((kernel, devices),) = checks.seeded(seed, [fast_device])
    for failure in compare.check(kernel, devices):
        pytest.fail(compare.describe(kernel, compare.shrink(kernel, failure, 30)), pytrace=False)
