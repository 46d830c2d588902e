"""Sums that TMA cannot store go through shared memory too, and leave along the buffer's rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SOURCE = """
    #[launch(over = (a.shape(0), b.shape(1)), block = (m, n))]
    kernel fn k<T: Float>(a: &Tensor<f16>, b: &Tensor<f16>, OUTPUTS, comptime m: usize, comptime n: usize) {
        let (top, left) = POS;
        let sums = (a.load::<m, 16>((top, 0)) @ b.load::<16, n>((0, left))) as T;
        STORES
    }"""


@pytest.fixture
def device(device_as):
    return device_as("sm_90a", "tma")


def source(stores, outputs="c: &mut Tensor<T>"):
    return SOURCE.replace("OUTPUTS", outputs).replace("STORES", stores)


def operands(rows, columns):
    """Whole numbers, so that sums are exact in any order."""
    random = np.random.default_rng(columns)
    a, b = (random.integers(-3, 4, shape).astype("f2") for shape in [(rows, 16), (16, columns)])
    return a, b, a.astype("f4") @ b


@pytest.mark.parametrize(
    ("dtype", "columns", "size"), [("f2", 77, 2), ("f2", 78, 4), ("f2", 76, 8), ("f4", 77, 4), ("f4", 78, 8)]
)
def test_rows_of_any_length(build, dtype, columns, size):
    (a, b, product), c = operands(70, columns), np.zeros((70, columns), dtype)
    kernel = build(source("c.store(sums, POS);")).k
    kernel(a, b, c, m=64, n=64)
    assert_array_equal(c, product)
    report = kernel.explain("cuda:sm_90a", a, b, c, m=64, n=64)
    assert "stored along its rows" in report and f"{size} bytes at a time" in report


@pytest.mark.parametrize(("m", "n"), [(48, 64), (64, 256), (192, 64)])
def test_a_block_that_starts_before_the_buffer(build, m, n):
    (a, b, product), c = operands(m + 5, 130), np.full((m + 7, 131), 99, "f2")
    build(source("c.store(sums, (top - 2, left - 3));")).k(a, b, c, m=m, n=n)
    assert_array_equal(c, np.pad(product[2:, 3:], [(0, 4), (0, 4)]))


def test_a_slice_of_the_output(build, device):
    (a, b, product), c = operands(70, 77), device.tensor(np.full((140, 80), 99, "f2"))
    build(source("c.store(sums, POS);")).k(a, b, c[::2, 1:78], m=64, n=64)
    expected = np.full((140, 80), 99, "f2")
    expected[::2, 1:78] = product
    assert_array_equal(c.numpy(), expected)


def test_each_sum_is_added_once(build):
    (a, b, product), c = operands(100, 70), np.ones((48, 70), "f4")
    build(source("c.add(sums, (0, left));", "c: &mut Tensor<Atomic<T>>")).k(a, b, c, m=48, n=64)
    assert_array_equal(c, 1 + np.pad(product, [(0, 44), (0, 0)]).reshape(3, 48, 70).sum(0))


def test_in_place_and_between_stores_by_tma(build):
    a, b, product = operands(70, 128)
    c, first, last = np.ones((70, 128), "f2"), np.zeros((70, 128), "f2"), np.zeros((70, 128), "f2")
    stores = """
        first.store(sums, POS);
        c.store(sums + c.load::<m, n>(POS), POS);
        last.store(c.load::<m, n>(POS) + sums, POS);"""
    outputs = "first: &mut Tensor<T>, c: &mut Tensor<T>, last: &mut Tensor<T>"
    build(source(stores, outputs)).k(a, b, first, c, last, m=64, n=128)
    assert_array_equal([first, c, last], [product, product + 1, 2 * product + 1])
