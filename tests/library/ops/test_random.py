"""`ops.uniform`, `ops.normal` and `std::random`."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ops_cases import BF16

import cubec
from cubec import ops

SEED = 0x123456789ABCDEF


def test_philox_gives_its_published_answers(build):
    """They are the known-answer vectors of Random123."""
    words = np.array([[0] * 6, [2**32 - 1] * 6], "u4")
    build("""
        use std::random::philox;
        #[launch(units = x.shape(0))]
        kernel fn main(x: &mut Tensor<u32>) {
            let row = ABSOLUTE_POS;
            let words = philox([x[row, 0], x[row, 1], x[row, 2], x[row, 3]], (x[row, 4], x[row, 5]));
            for at in 0..4 { x[row, at] = words[at]; }
        }
    """).main(words)
    assert words[:, :4].tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
    ]


@pytest.mark.parametrize("draw, dtype", [(ops.uniform, "f16"), (ops.normal, "f32")])
def test_every_device_gives_the_same_bits(fast_device, draw, dtype):
    assert draw(40000, SEED, dtype, device=fast_device).tobytes() == draw(40000, SEED, dtype, device="interp").tobytes()


def test_normal_pairs_follow_box_and_muller():
    words = np.random.default_rng(0).integers(0, 2**32, (2, 20000), "u4")
    words[0, :65] = [0, *2 ** np.arange(32), *(2**32 - 2 ** np.arange(32))]
    pairs = np.zeros(words.shape, "f4")
    module = cubec.compile("""
        use std::random::normal_pair;
        #[launch(units = words.shape(1))]
        kernel fn main(words: &Tensor<u32>, out: &mut Tensor<f32>) {
            (out[0, ABSOLUTE_POS], out[1, ABSOLUTE_POS]) = normal_pair(words[0, ABSOLUTE_POS], words[1, ABSOLUTE_POS]);
        }
    """)
    module.main.using(device="interp")(words, pairs)
    squares = -2 * np.log((words[0] | 1) / 2**32)
    assert_allclose((pairs.astype("f8") ** 2).sum(0), squares, rtol=3e-7, atol=1e-7)
    angles = np.arctan2(*np.sort(np.abs(pairs), 0))
    assert_allclose(angles[squares > 0.01], (words[1] % 2**29 / 2**31 * np.pi)[squares > 0.01], atol=3e-7)


@pytest.mark.parametrize(
    "draw, dtype, below",
    [
        (ops.uniform, "f32", float),
        (ops.uniform, "f64", float),
        (ops.normal, "f32", lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    ],
)
def test_distributions(draw, dtype, below):
    """Kolmogorov's test at the level of 0.001, and the correlation of neighbours."""
    count = 40000
    x = draw(count, SEED, dtype, device="interp")
    assert np.abs(np.array([*map(below, np.sort(x))]) - np.arange(count) / count).max() < 1.95 / math.sqrt(count)
    for lag in 1, 2, 4:
        for power in 1, 2:
            assert abs(np.corrcoef(x[lag:] ** power, x[:-lag] ** power)[0, 1]) < 4 / math.sqrt(count)


def test_a_narrow_uniform_never_rounds_up_to_one():
    assert np.unique(ops.uniform(40000, 1, BF16, device="interp").astype("f4") * 256).tolist() == list(range(256))


def test_a_number_depends_only_on_the_seed_and_its_place():
    stream = ops.uniform(64, SEED, device="interp")
    for shape in (), (0, 3), (3, 7):
        assert_array_equal(ops.uniform(shape, SEED, device="interp"), stream[: math.prod(shape)].reshape(shape))
    out = cubec.device("interp").empty((8, 8)).T
    assert ops.uniform((8, 8), SEED, out=out) is out
    assert_array_equal(out, stream.reshape(8, 8))
    for other in SEED + 1, SEED + 2**32:
        assert not np.isin(ops.uniform(64, other, device="interp"), stream).any()


@pytest.mark.parametrize(
    "arguments, words",
    [({"shape": -1}, "`shape`"), ({"seed": 2**64}, "`seed`"), ({"seed": 1.0}, "`seed`"), ({"dtype": "i32"}, "not i32")],
)
def test_a_wrong_call_is_refused(arguments, words):
    with pytest.raises(cubec.LaunchError, match=words):
        ops.normal(**{"shape": 4, "seed": 0, "device": "interp"} | arguments)


def test_numbers_at_positions_are_those_of_the_operations(build):
    out, words = np.zeros((3, 70), "f4"), np.zeros(70, "u4")
    build("""
        use std::random::{normal_at, uniform_at, word_at};
        #[launch(units = out.shape(1))]
        kernel fn k(out: &mut Tensor<f32>, words: &mut Array<u32>, seed: (u32, u32)) {
            let at = ABSOLUTE_POS;
            (out[0, at], out[1, at]) = (uniform_at(seed, at), normal_at(seed, at));
            (out[2, at], words[at]) = (uniform_at(7, at as i32), word_at(seed, at));
        }""").k(out, words, (SEED % 2**32, SEED >> 32))
    for row, (draw, seed) in zip(out, [(ops.uniform, SEED), (ops.normal, SEED), (ops.uniform, 7)], strict=True):
        assert row.tolist() == draw(70, seed, device="interp").tolist()
    assert ((words >> 8) / 2**24 == out[0]).all()


def test_blocks_of_numbers_at_positions():
    out = np.zeros((2, 5, 13), "f4")
    source = """
        use std::random::{normal_at, uniform_at};
        #[launch(over = (out.shape(1), out.shape(2)), block = (2, 8))]
        kernel fn k(out: &mut Tensor<f32>, seed: u64) {
            let at = (POS.0 + iota::<2, 1>()) * out.shape(2) + POS.1 + iota::<1, 8>();
            out.store(uniform_at(seed, at), (0, POS.0, POS.1));
            out.store(normal_at(seed, at), (1, POS.0, POS.1));
        }"""
    cubec.compile(source, device="interp").k(out, SEED)
    assert out.tolist() == [draw((5, 13), SEED, device="interp").tolist() for draw in (ops.uniform, ops.normal)]
