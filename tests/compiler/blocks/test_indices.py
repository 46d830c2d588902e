"""Index arithmetic, mapped or written on blocks: where it is a box, where it is wide, and what it reads."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import cubec
from cubec.runtime.devices import ptxas

PRODUCT = """
    FUNCTIONS
    #[launch(over = c.shape(), block = (64, 64))]
    kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, c: &mut Tensor<f32>, limit: usize) {
        let (top, left) = POS;
        let mut sums = Block::<f32, 64, 64>::splat(0.0);
        for start in (0..b.shape(0)).step_by(DEPTH) {
            let (m, k) = (top + iota::<64, 1>(), start + iota::<1, DEPTH>());
            sums += a[INDICES] @ b.load::<DEPTH, 64>((start, left));
        }
        c.store(sums, POS);
    }"""
FUNCTIONS = """
    fn row(m: usize, k: usize) -> usize { let at = [m, k]; let mut sum = 0usize; sum += 1 * at[0]; sum }
    fn column(m: usize, k: usize, end: usize) -> usize { if k >= end { return usize::MAX; } k }
    fn part(k: usize) -> usize { select(k > usize::MAX / 2, k, k / 64) }"""


@pytest.fixture(autouse=True)
def no_ptxas(monkeypatch):
    monkeypatch.setattr(ptxas, "_report", lambda *_: [])


def whole_numbers(*shape, dtype="f2"):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def gathered(x, *indices):
    """Outside is zero."""
    indices = np.broadcast_arrays(*indices)
    inside = np.all([(at >= 0) & (at < extent) for at, extent in zip(indices, x.shape, strict=True)], axis=0)
    return np.where(inside, x[tuple(np.where(inside, at, 0) for at in indices)], 0)


def line_of(report, words):
    return next(" ".join(line.split()) for line in report.splitlines() if words in line)


OPERANDS = {
    "identity": (
        "map(row, m, k), map(column, m, k, 128)",
        (70, 192),
        64,
        "TMA",
        lambda m, k: (m, k + (k >= 128) * 999),
    ),
    "guard": ("m, select(k < limit * 64, k, usize::MAX)", (70, 192), 64, "TMA", lambda m, k: (m, k + (k >= 128) * 999)),
    "parts": ("k / 64, m, k % 64", (3, 70, 64), 32, "TMA", lambda m, k: (k // 64, m, k % 64)),
    "odd parts": ("k / 96, m, k % 96", (2, 70, 96), 48, "TMA", lambda m, k: (k // 96, m, k % 96)),
    "before": ("map(part, k - 64), m, (k - 64) & 63", (3, 70, 64), 64, "TMA", lambda m, k: (k // 64 - 1, m, k % 64)),
    "tiles": (
        "m >> 6, k / 64, m & 63, k % 64",
        (2, 3, 64, 64),
        64,
        "TMA",
        lambda m, k: (m >> 6, k >> 6, m & 63, k & 63),
    ),
    "several tiles": (
        "m / 16, k / 64, m % 16, k % 64",
        (5, 3, 16, 64),
        192,
        "TMA",
        lambda m, k: (m >> 4, k >> 6, m & 15, k & 63),
    ),
    "image rows": (
        "m / 32 - 1, m % 32 + k / 64 - 1, k % 64",
        (2, 32, 64),
        64,
        "TMA",
        lambda m, k: (m // 32 - 1, m % 32 + k // 64 - 1, k % 64),
    ),
    "groups": ("k / 24, m, k % 24", (8, 70, 24), 64, "cp.async", lambda m, k: (k // 24, m, k % 24)),
    "small tiles": (
        "m / 8, k / 8, m % 8, k % 8",
        (9, 24, 8, 8),
        64,
        "cp.async",
        lambda m, k: (m >> 3, k >> 3, m & 7, k & 7),
    ),
    "guarded groups": (
        "m, map(column, m, k, limit * 40)",
        (70, 192),
        64,
        "cp.async",
        lambda m, k: (m, k + (k >= 80) * 999),
    ),
    "any guard": ("m, map(column, m, k, limit)", (70, 192), 64, "plain copies", lambda m, k: (m, k + (k >= 2) * 999)),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_an_operand(name, device_as):
    indices, shape, depth, filling, expected = OPERANDS[name]
    source = PRODUCT.replace("FUNCTIONS", FUNCTIONS).replace("INDICES", indices).replace("DEPTH", str(depth))
    kernel = cubec.compile(source, device=device_as("sm_90a", "tma")).k
    a, b, c = whole_numbers(*shape), whole_numbers(192, 64), np.zeros((70, 64), "f4")
    assert f"filled by {filling}" in line_of(kernel.explain("cuda:sm_90a", a, b, c, 2), "left, `a`")
    kernel(a, b, c, 2)
    assert_array_equal(c, gathered(a, *expected(*np.ogrid[:70, :192])).astype("f4") @ b)


CONVOLUTION = """
    fn row(m: usize, k: usize) -> usize { m / 6 % 7 + k / 72 - 1 }
    fn column(m: usize, k: usize) -> usize { m % 6 + k / 24 % 3 - 1 }
    fn channel(k: usize) -> usize { select(k < 9 * 24, k % 24, usize::MAX) }

    #[launch(over = 2 * 7 * 6, block = 64)]
    kernel fn k(x: &Tensor<f16>, w: &Tensor<f16>, y: &mut Tensor<f32>, width: usize) {
        let (m, n) = (POS + iota::<64, 1>(), iota::<1, 32>());
        let mut sums = Block::<f32, 64, 32>::splat(0.0);
        for start in (0..w.shape(0)).step_by(32) {
            let k = start + iota::<1, 32>();
            sums += x[m / 42, map(row, m, k), map(column, m, k), map(channel, k)] @ w.load::<32, 32>((start, 0));
        }
        y[m / 42, n / 8, m % 42, n % 8] = sums;
    }"""


def convolution():
    x, w = whole_numbers(2, 7, 6, 24), whole_numbers(9 * 24, 32)
    patches = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    y = np.einsum("npqcrs,rscbk->nbpqk", patches.astype("f4"), w.reshape(3, 3, 24, 4, 8)).reshape(2, 4, 42, 8)
    return x, w, np.ascontiguousarray(y)


def test_a_convolution(build):
    x, w, expected = convolution()
    build(CONVOLUTION).k(x, w, y := np.zeros_like(expected), 0)
    assert_array_equal(y, expected)


@pytest.mark.parametrize(("stages", "width"), [(2, 0), (3, 0), (4, 1 << 33)])
def test_a_convolution_copies_its_input_under_the_products(device_as, stages, width):
    """A `width` past 32 bits gives every `usize` 64."""
    (x, w, expected), kernel = convolution(), cubec.compile(CONVOLUTION, device=device_as("sm_90a", "tma")).k
    kernel, y = kernel.using(stages=stages), np.zeros_like(expected)
    kernel(x, w, y, width)
    assert_array_equal(y, expected)
    report = kernel.explain("cuda:sm_90a", x, w, y, width)
    assert ("left under way" in line_of(report, "by wgmma")) == (stages > 2)
    assert "filled by cp.async" in line_of(report, "left, `x`") and "filled by TMA" in line_of(report, "right, `w`")
    assert line_of(report, "load from `x`").endswith("16 bytes at a time") and "stored along its rows" in report
    assert line_of(report, "store to `y`").endswith("16 bytes at a time")


@pytest.mark.parametrize(
    ("rows", "way", "expected"),
    [
        ("m / 32, m % 32", "by TMA", lambda m: (m // 32, m % 32)),
        ("1 - m / 16, m % 16", "by TMA", lambda m: (1 - m // 16, m % 16)),
        ("m / 32, m % 32 - 16 * (m / 32)", "by TMA", lambda m: (m // 32, m % 32 - 16 * (m // 32))),
        ("m / 32, m % 32 - m / 32", "along its rows", lambda m: (m // 32, m % 32 - m // 32)),
    ],
)
def test_sums_go_to_stored_tiles(device_as, rows, way, expected):
    source = """
        #[launch(over = a.shape(0), block = 64)]
        kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, c: &mut Tensor<f32>) {
            let (m, n) = (POS + iota::<64, 1>(), iota::<1, 64>());
            c[n / 32, ROWS, n % 32] = a.load::<64, 16>((POS, 0)) @ b.load::<16, 64>((0, 0));
        }"""
    kernel = cubec.compile(source.replace("ROWS", rows), device=device_as("sm_90a", "tma")).k
    a, b, c = whole_numbers(128, 16), whole_numbers(16, 64), np.full((2, 3, 30, 32), 99, "f4")
    wanted = c.copy()
    for m, sums in enumerate(a.astype("f4") @ b):
        tile, row = expected(m)
        if 0 <= tile < 3 and 0 <= row < 30:
            wanted[:, tile, row] = sums.reshape(2, 32)
    kernel(a, b, c)
    assert_array_equal(c, wanted)
    assert f"stored {way}" in kernel.explain("cuda:sm_90a", a, b, c)


COPY = """
    #[launch(over = y.shape(), block = (4, 192))]
    kernel fn k(x: &Tensor<f32>, y: &mut Tensor<f32>) {
        let (m, k) = (POS.0 + iota::<4, 1>(), POS.1 + iota::<1, 192>());
        y.store(x[INDICES], POS);
    }"""
ROWS = {
    "m, k / 12, k % 12": (16, lambda m, k: (m, k // 12, k % 12)),
    "m, k / 6, k % 6": (8, lambda m, k: (m, k // 6, k % 6)),
    "m, (k + 1) / 12, (k + 1) % 12": (4, lambda m, k: (m, (k + 1) // 12, (k + 1) % 12)),
    # Below zero, a multiple of 192 is no longer one of 3.
    "m, k.wrapping_sub(192) / 192 % 32, k.wrapping_sub(192) % 192": (
        16,
        lambda m, k: (m, wrapped(k) // 192 % 32, wrapped(k) % 192),
    ),
    # A quotient of integers with a sign is rounded toward zero.
    "m, (k as i32 - 8) / 8 + 1, k % 8": (4, lambda m, k: (m, np.trunc((k - 8) / 8).astype(int) + 1, k % 8)),
}


def wrapped(k):
    return (k - 192) % 2**32


@pytest.mark.parametrize("indices", ROWS)
@pytest.mark.in_turn
def test_runs_within_a_row(indices, build):
    (size, expected), kernel = ROWS[indices], build(COPY.replace("INDICES", indices)).k
    x, y = whole_numbers(5, 30, 192, dtype="f4"), np.ones((6, 380), "f4")
    kernel(x, y)
    assert_array_equal(y, gathered(x, *expected(*np.ogrid[:6, :380])))
    assert f" {size} bytes at a time" in line_of(kernel.explain("cuda:sm_90a", x, y), "load from `x`")


def test_a_layout_that_keeps_pieces_whole(build):
    module = build("""
        struct Tiles { rows: usize }
        impl Layout for Tiles {
            type Coords = (usize, usize);
            type Source = usize;
            fn to_source(&self, pos: (usize, usize)) -> usize { (pos.1 / 8 * self.rows + pos.0) * 8 + pos.1 % 8 }
            fn shape(&self) -> (usize, usize) { (self.rows, 40) }
        }
        #[launch(over = y.shape(), block = (32, 32))]
        kernel fn k(x: &View<f32, (usize, usize)>, y: &mut View<f32, (usize, usize)>) {
            y.store(x.load_or::<32, 32>((POS.0 - 1, POS.1 + 4), 9.0), POS);
        }""")
    x, y = whole_numbers(5, 37, 8, dtype="f4"), np.ones((5, 37, 8), "f4")
    views = [cubec.view(each.ravel(), module.Tiles(rows=37)) for each in (x, y)]
    module.k(*views)
    expected = np.pad(np.hstack(x)[:-1, 4:], [(1, 0), (0, 4)], constant_values=9)
    assert_array_equal(np.hstack(y), expected)
    assert module.k.explain("cuda:sm_90a", *views).count("16 bytes at a time") == 2


def test_an_index_that_uses_each_value_twice_compiles(build):
    kernel = build("""
        fn mixed(mut at: usize) -> usize { comptime for _ in 0..40 { at = at ^ at >> 1; } at }
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Array<f32>, y: &mut Array<f32>) { y.store(x[map(mixed, iota::<1, 32>())], 0); }""").k
    at, y = np.arange(32), np.zeros(32, "f4")
    kernel(at.astype("f4"), y)
    for _ in range(40):
        at ^= at >> 1
    assert_array_equal(y, at)
