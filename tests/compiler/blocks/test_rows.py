"""Kernels that take one row in each cube."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.paths import EXAMPLES

import cubec

WEIGHTED = """
    #[launch(over = x.shape(), block = (1, width))]
    kernel fn k<T: Numeric>(x: &Tensor<T>, weights: &Array<T>, out: &mut Tensor<T>, comptime width: usize) {
        out.store(x.load::<1, width>(POS) + weights.load_or::<1, width>(POS.1, 3), POS);
    }
"""


@pytest.mark.parametrize("dtype", ["u1", ml_dtypes.bfloat16, "f4"])
@pytest.mark.parametrize("missing", [0, 41])
@pytest.mark.in_turn
def test_aligned_weights_beside_rows_that_start_anywhere(build, dtype, missing):
    random = np.random.default_rng(0)
    x, weights = (random.integers(0, 100, shape).astype(dtype) for shape in [(17, 601), 601 - missing])
    out = np.zeros_like(x)
    build(WEIGHTED).k(x, weights, out, width=512)
    assert_array_equal(out, x + np.append(weights, np.full(missing, 3, dtype)))


@pytest.mark.parametrize(("columns", "units"), [(768, 32), (1024, 32), (1280, 32), (2560, 64), (4096, 128)])
def test_a_reduced_row_has_few_planes_and_little_padding(columns, units):
    x = np.zeros((2, columns), "f2")
    softmax = cubec.load(EXAMPLES / "blocks/softmax/softmax.cube", device="interp").softmax
    assert f"Cubes\n  {units} units\n" in softmax.explain("cuda:sm_90a", x, x.copy())


@pytest.mark.parametrize(("columns", "how"), [(1024, "16 bytes at a time\n"), (1001, "2 bytes at a time, since")])
@pytest.mark.parametrize(
    ("loop", "step"), [("for row in 0..x.shape(0)", ""), ("let mut row = 0; while row < x.shape(0)", "row += 1;")]
)
def test_a_loop_over_ragged_rows_takes_them_by_elements(columns, how, loop, step):
    kernel = cubec.compile(f"""
        #[launch(over = out.len(), block = 1024)]
        kernel fn k(x: &Tensor<f16>, out: &mut Array<f16>) {{
            let mut sums = Block::<f32, 1, 1024>::splat(0.0);
            {loop} {{ sums += x.load::<1, 1024>((row, POS)) as f32; {step} }}
            out.store(sums as f16, POS);
        }}
    """).k
    report = kernel.explain("cuda:sm_90a", np.zeros((3, columns), "f2"), np.zeros(columns, "f2"))
    assert report.partition("load from `x`")[2].lstrip().startswith(how)


def test_a_ragged_row_beside_aligned_blocks_leaves_them_wide():
    kernel = cubec.compile("""
        #[launch(over = out.shape(), block = (32, 256))]
        kernel fn k(x: &Tensor<f16>, scale: &Tensor<f16>, out: &mut Tensor<f16>) {
            let mut sums = Block::<f16, 32, 256>::splat(0.0);
            for i in 0..x.shape(0) { sums += x.load::<32, 256>((i, POS.0, POS.1)) * scale.load::<1, 256>((i, POS.1)); }
            out.store(sums, POS);
        }
    """).k
    report = kernel.explain("hip:gfx942", *(np.zeros(each, "f2") for each in [(3, 64, 1024), (3, 1025), (64, 1024)]))
    assert report.partition("load from `x`")[2].lstrip().startswith("16 bytes at a time\n")
