"""Index arithmetic, mapped or written on blocks: where it is a box, where it is wide, and what it reads."""

import numpy as np
import pytest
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
