"""Reads past an edge that are meant: `get`, and borders that wrap or reflect."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.paths import ROOT

import cubec
from cubec import layout, ops

COPY = """#[launch(over = out.shape_in_lines())]
    kernel fn k(x: &View<Line<i32>, (usize, usize)>, out: &mut View<Line<i32>, (usize, usize)>) { out[POS] = x[POS]; }
"""


def test_edges_that_are_meant(build):
    x, out = np.arange(5, dtype="f4"), np.zeros(5, "f4")
    k = build("""#[launch(over = out.len())]
        kernel fn k(x: &Tensor<f32>, ring: &View<f32, usize>, out: &mut Array<f32>) {
        out[POS] = x.get(POS + 1).unwrap_or(100.0) + 10.0 * ring[POS]; }""").k
    k.using(debug=True)(x, cubec.view(x, layout.padded((5,), (1,), mode="wrap")), out)
    assert out.tolist() == [41, 2, 13, 24, 130]


def test_get_on_everything_that_is_indexed(build):
    x, out = np.arange(1, 13, dtype="i4").reshape(3, 4), np.zeros((8, 3, 4), "i4")
    k = build("""#[launch(over = x.shape())]
        kernel fn k(
            x: &Tensor<i32>, lines: &Tensor<Line<i32, 2>>, flat: &Array<i32>, v: &View<i32, (usize, usize)>,
            out: &mut Tensor<i32>,
        ) {
            let (i, j) = POS;
            let pairs = [(1, 2), (3, 4)];
            out[0, i, j] = x.get(i - 1, j + 1).unwrap_or(-1);
            out[1, i, j] = x.get((i as i8 - 1, j as i32 - 2)).unwrap_or(0);
            out[2, i, j] = if let Some(line) = lines.get(i, j - 1) { line[1] } else { -1 };
            out[3, i, j] = flat.get(4 * i + j - 1).unwrap_or(-1);
            out[4, i, j] = flat[2..4].get(j as i32 - 1).unwrap_or(-1);
            out[5, i, j] = v.get(i - 1, j).unwrap_or(-1);
            out[6, i, j] = pairs.get(j - 1).unwrap_or((0, -1)).1;
            out[7, i, j] = (x.get(POS) == Some(6)) as i32 + v.get((7, 0)).is_some() as i32;
        }""").k
    k.using(debug=True)(x, x, x, cubec.view(x, layout.padded(x.shape, 1)), out)
    around = np.pad(x, 2, constant_values=-1)
    assert_array_equal(out[0], around[1:4, 3:7])
    assert_array_equal(out[1], np.maximum(around[1:4, :4], 0))
    assert_array_equal(out[2], np.pad(x[:, 1::2], [(0, 0), (1, 1)], constant_values=-1))
    assert out[3].ravel().tolist() == [-1, *range(1, 12)]
    assert_array_equal(out[5], around[:3, 1:5])
    assert (out[4] == [-1, 3, 4, -1]).all() and (out[6] == [-1, 2, 4, -1]).all() and (out[7] == (x == 6)).all()


@pytest.mark.parametrize(
    ("kind", "got", "plain"),
    [
        ("Tensor<f32>", "x.get(POS - 1, 2).unwrap_or(0.0)", "x[POS - 1, 2]"),
        ("Array<Line<f32, 4>>", "x.get(POS - 1).unwrap_or(Line::<f32, 4>::splat(0.0)).sum()", "x[POS - 1].sum()"),
        ("View<f32, (usize, usize)>", "x.get(POS - 1, 2).unwrap_or(0.0)", "x[POS - 1, 2]"),
    ],
)
def test_get_costs_what_an_index_does(kind, got, plain):
    def operators(read):
        source = f"#[launch(over = out.len())] kernel fn k(x: &{kind}, out: &mut Array<f32>) {{ out[POS] = {read}; }}"
        text = cubec.compile(source).k.emit("cuda", np.zeros((4, 4), "f4"), np.zeros(4, "f4"))
        return sorted(re.findall(r"\bif\b|\?|&&| < |==", text))

    assert operators(got) == operators(plain)


def test_get_needs_an_index_for_each_axis_and_gives_way_to_a_users_own():
    x, kernel = np.ones((2, 2), "i4"), "#[launch(units = 1)] kernel fn k(x: &mut Tensor<i32>) { x[0, 0] = x.get(1); }"
    with pytest.raises(cubec.CompileError, match="rank 2, but is given 1 index"):
        cubec.compile(kernel, device="interp").k(x)
    own = "trait Get { fn get(&self, n: i32) -> i32 { n + 6 } } impl Get for Tensor<i32> {}"
    cubec.compile(own + kernel, device="interp").k(x)
    assert x[0, 0] == 7


def test_the_tutorials_blur_passes_debugging(build):
    source = re.search(r"```rust\n(// blur\.cube.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S)[1]
    out = np.zeros((2, 4), "f4")
    build(source).blur.using(debug=True)(np.full((2, 4), 3, "f4"), out)
    np.testing.assert_allclose(out, [[2, 3, 3, 2]] * 2, rtol=1e-6)


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_borders_are_numpys(build, mode):
    k = build(COPY).k
    for shape, before, after in [
        ((3, 5), (1, 2), (2, 0)), ((3, 5), (3, 5), (3, 5)), ((2, 3), (9, 4), (4, 17)), ((1, 1), (1, 3), (4, 1)),
        ((2, 4), (1, 4), (0, 8)), ((0, 3), (0, 1), (0, 1)),
    ]:  # fmt: skip
        x = np.arange(1, 1 + np.prod(shape), dtype="i4").reshape(shape)
        expected = np.pad(x, np.transpose([before, after]), mode)
        k.using(debug=True)(cubec.view(x, layout.padded(shape, before, after, mode)), out := np.zeros_like(expected))
        assert_array_equal(out, expected)


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_only_a_border_longer_than_its_axis_divides(mode):
    k = cubec.compile("""#[launch(units = 9)]
        kernel fn k(x: &View<f32, usize>, y: &mut Array<f32>) { y[ABSOLUTE_POS] = x[ABSOLUTE_POS]; }""").k
    views = [cubec.view(np.zeros(3, "f4"), layout.padded(3, width, mode=mode)) for width in (3, 4)]
    assert [" % " in k.emit("cuda", each, np.zeros(9, "f4")) for each in views] == [False, True]


def test_the_files_own_struct_serves_for_any_border():
    module = cubec.compile(COPY + "pub use std::layout::Wrapped;", device="interp")
    x, out = np.int32([[1, 2]]), np.zeros((1, 8), "i4")
    module.k(cubec.view(x, module.Wrapped(shape=(1, 8), before=(0, 3), source_shape=(1, 2))), out)
    assert out.tolist() == [[2, 1] * 4]


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_borders_are_read_by_operations_and_never_written(mode):
    x, k = np.arange(12, dtype="f4").reshape(3, 4), cubec.compile(COPY, device="interp").k
    border = layout.padded(x.shape, 2, mode=mode)
    product = ops.matmul(cubec.view(x, border), np.eye(8, dtype="f4"), device="interp")
    assert_array_equal(product, np.pad(x, 2, mode))
    with pytest.raises(cubec.LaunchError, match="`out` repeats an element"):
        k(np.zeros((7, 8), "i4"), cubec.view(x.astype("i4"), border))
    with pytest.raises(cubec.LaunchError, match=f"nothing to {mode}"):
        layout.padded((0, 3), 1, mode=mode)
