"""The shrunk case of each fault that random block kernels have found."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec


def small(*shape, dtype="f4"):
    """Whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def test_a_device_tensor_with_a_negative_stride(build, gpu):
    x, out = small(5, 8), np.zeros((5, 8), "f4")
    mirrored = cubec.Tensor(gpu.tensor(x).region.arranged((5, 8), (8, -1), 7))
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Tensor<f32>) { out.store(x.load::<5, 8>((0, 0)), (0, 0)); }
    """).k(mirrored, out)
    assert_array_equal(out, x[:, ::-1])


def test_a_tile_is_not_refilled_while_a_product_with_a_later_tile_reads_it(build):
    x, out = small(4, 32, 32, dtype="f2"), np.zeros((32, 32), "f4")
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f16>, out: &mut Tensor<f32>, stop: usize) {
            let mut sums = Block::<f32, 32, 32>::splat(0.0);
            for i in 0..x.shape(0) {
                if i == stop { break; }
                let (a, b) = (x.load::<32, 32>((i, 0, 1)), x.load::<32, 32>((0, 0, 1)));
                sums += a @ ((b @ b.t()) as f16);
            }
            out.store(sums, (0, 0));
        }""").k(x, out, 3)
    shifted = np.pad(x[..., 1:], [(0, 0), (0, 0), (0, 1)]).astype("f4")
    assert_array_equal(out, shifted[:3].sum(0) @ shifted[0] @ shifted[0].T)


def test_a_load_waits_for_a_store_whose_block_changed_its_layout(build):
    x, y = small(32, 32), np.zeros((32, 32), "f4")
    expected = (x + x.T)[::-1]
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &mut Tensor<f32>, y: &mut Tensor<f32>) {
            let block = x.load::<32, 32>((0, 0));
            y.store(block + block.t(), (0, 0));
            x.store(y[31 - iota::<32, 1>(), iota::<1, 32>()], (0, 0));
        }""").k(x, y)
    assert_array_equal(x, expected)


PRODUCT = """
    #[launch(over = c.shape(), block = (64, 64))]
    kernel fn k<T: Scalar>(a: &mut Tensor<T>, b: &Tensor<T>, c: &mut Tensor<f32>) {
        let mut sums = Block::<f32, 64, 64>::splat(0.0);
        for k in (0..a.shape(1)).step_by(32) { sums += a.load::<64, 32>((POS.0, k)) @ b.load::<32, 64>((k, POS.1)); }
        c.store(sums, POS);
    }"""


@pytest.mark.parametrize(("pitch", "depth"), [(40, 37), (36, 36), (38, 34)])
def test_a_product_of_rows_that_tma_cannot_move(build, device, pitch, depth):
    a, b, c = small(50, pitch, dtype="f2"), small(depth, 60, dtype="f2"), np.zeros((50, 60), "f4")
    narrowed = (cubec.device(device) if isinstance(device, str) else device).tensor(a)[:, :depth]
    build(PRODUCT).k(narrowed, b, c)
    assert_array_equal(c, a[:, :depth].astype("f4") @ b)


@pytest.mark.parametrize("attribute", ["", "#[fast_math]"])
def test_a_product_of_8_bit_floats_whose_right_operand_lies_across_the_depth(build, attribute):
    a, b = (small(*shape).astype(ml_dtypes.float8_e4m3fn) for shape in [(64, 48), (48, 64)])
    c = np.zeros((64, 64), "f4")
    build(attribute + PRODUCT).k(a, b, c)
    assert_array_equal(c, a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize(("m", "n"), [(8, 64), (48, 8)])
def test_pending_sums_with_registers_of_padding_stay_in_place(build, m, n):
    a, b, out = small(m, 48, dtype="f2"), small(48, n, dtype="f2"), np.zeros((m, n), "f4")
    build("""
        #[launch(over = 1, block = 1)]
        kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, out: &mut Tensor<f32>, comptime m: usize, comptime n: usize) {
            let mut sums = Block::<f32, m, n>::splat(2.0);
            for k in (0..a.shape(1)).step_by(16) { sums += a.load::<m, 16>((0, k)) @ b.load::<16, n>((k, 0)); }
            out.store(sums, (0, 0));
        }""").k(a, b, out, m=m, n=n)
    assert_array_equal(out, 2 + a.astype("f4") @ b)


def test_a_group_with_no_row_to_store_still_fills_tiles_that_come_in_parts(build):
    a, b, out = small(5, 1024, dtype="f2"), small(1024, 16, dtype="f2"), np.zeros((5, 16), "f4")
    build("""
        #[launch(over = 1, block = 1, cube_dim = 256)]
        kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, out: &mut Tensor<f32>) {
            out.store(a.load::<128, 1024>((0, 0)) @ b.load::<1024, 16>((0, 0)), (0, 0));
        }""").k(a, b, out)
    assert_array_equal(out, a.astype("f4") @ b)
