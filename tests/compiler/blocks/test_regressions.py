"""The shrunk case of each fault that random block kernels have found."""

import numpy as np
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
