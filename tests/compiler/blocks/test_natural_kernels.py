"""Other ways to write attention's loop. The groups take turns at its products, so a wrong schedule would hang."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec


@pytest.fixture
def device():
    return cubec.device("interp", arch="sm_90a")


def small(*shape):
    """Whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype("f2")


def chain(build, round_):
    return build(f"""
        #[launch(over = 1, block = 1)]
        kernel fn k(q: &Tensor<f16>, k: &Tensor<f16>, out: &mut Tensor<f32>) {{
            let queries = q.load::<128, 32>((0, 0));
            let mut sums = Block::<f32, 128, 32>::splat(0.0);
            for at in (0..k.shape(0)).step_by(32) {{ {round_} }}
            out.store(sums, (0, 0));
        }}""").k


@pytest.mark.parametrize(
    ("loads", "column"),
    [
        ("let (keys, values) = (k.load::<32, 32>((at, 0)), k.load::<32, 32>((at, 32)));", 32),
        ("let keys = k.load::<32, 32>((at, 0)); let values = keys;", 0),
    ],
    ids=["two loads", "one load"],
)
def test_one_stage_of_values_that_load_before_the_first_product(build, loads, column):
    q, k, out = small(128, 32), small(96, 64), np.zeros((128, 32), "f4")
    chain(build, loads + "sums += ((queries @ keys.t()) as f16) @ values;").using(stages=1)(q, k, out)
    assert_array_equal(out, q.astype("f4") @ k[:, :32].T @ k[:, column : column + 32])


def test_sums_that_are_overwritten_between_the_products(build):
    q, k, out = small(128, 32), small(96, 64), np.zeros((128, 32), "f4")
    round_ = """
        let scores = queries @ k.load::<32, 32>((at, 0)).t();
        sums = scores;
        sums = scores + (scores as f16) @ k.load::<32, 32>((at, 32));"""
    chain(build, round_)(q, k, out)
    scores = q.astype("f4") @ k[64:, :32].T
    assert_array_equal(out, scores + scores @ k[64:, 32:])
