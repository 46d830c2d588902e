"""How a team goes through a region: in one batch of loads that passes share, or in several."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.devices import GPUS
from support.paths import SUPPORT

import cubec
from cubec import tile

SOFTMAX = cubec.load(SUPPORT / "tiles.cube").softmax
LEVELS = {
    "cube": [tile.cubes(row=1), tile.loop(row=1)],
    "plane": [tile.cubes(row=2), tile.planes(row=1)],
    "unit": [tile.cubes(row=2), tile.units(row=1)],
}
# Only NVIDIA's and AMD's targets load in batches.
BATCHING = [cubec.device("interp", arch="sm_90a"), *(cubec.device(each) for each in GPUS if each in ("cuda", "hip"))]


def bound(device, team, is_dynamic, *arrays, units=None):
    space = tile.Space(row=len(arrays[0]), column=arrays[0].shape[1])
    plan = tile.Launcher(space.dynamic() if is_dynamic else space, LEVELS[team], device, units)
    return [plan.arg(each).axes("row", "column").build() for each in arrays]


@pytest.mark.parametrize("device", BATCHING, ids=str)
@pytest.mark.parametrize(
    ("team", "length", "dtype", "is_dynamic"),
    [
        ("cube", 5000, ml_dtypes.bfloat16, False),
        ("cube", 1301, "f4", False),
        ("cube", 1301, "f2", True),
        ("plane", 5200, "f4", False),
        ("plane", 2120, "f2", True),
        ("plane", 1101, "f4", True),
        ("plane", 101, "f4", True),
        ("unit", 13, "f4", False),
    ],
)
def test_every_value_of_a_row_is_in_one_batch_or_another(device, team, length, dtype, is_dynamic):
    x = np.random.default_rng(0).normal(-50, 1, (3, length)).astype(dtype)
    out, powers = np.zeros_like(x), np.exp(x.astype("f8"))
    right, tolerance = powers / powers.sum(1, keepdims=True), max(ml_dtypes.finfo(dtype).eps, 1e-5)
    SOFTMAX(*bound(device, team, is_dynamic, x, out))
    assert_allclose(out.astype("f8"), right, rtol=tolerance, atol=ml_dtypes.finfo(dtype).smallest_subnormal)


@pytest.mark.parametrize("device", BATCHING, ids=str)
def test_a_large_cube_has_few_registers_for_a_batch(device):
    x, out = np.ones((2, 2004), "f4"), np.zeros((2, 2004), "f4")
    SOFTMAX(*bound(device, "plane", True, x, out, units=768))
    assert_allclose(out, 1 / 2004, rtol=1e-6)


@pytest.mark.parametrize("device", BATCHING, ids=str)
def test_a_row_with_a_nan_in_place(device):
    x = device.tensor(np.where(np.arange(2 * 700).reshape(2, 700) == 699, np.nan, 1).astype("f4"))
    SOFTMAX(*bound(device, "cube", False, x, x))
    assert_allclose(x.numpy(), [[np.nan] * 700, [1 / 700] * 700], rtol=1e-6)


@pytest.mark.parametrize(("team", "length", "loads"), [("cube", 5000, 3), ("cube", 5001, 20), ("plane", 1000, 4)])
def test_three_passes_load_each_value_once_and_take_one_exponential(team, length, loads):
    x = np.zeros((3, length), ml_dtypes.bfloat16)
    source = SOFTMAX.emit("cuda:sm_90a", *bound(BATCHING[0], team, False, x, x.copy()))
    assert len(re.findall(r"\bx\[", source)) == loads
    assert source.count("expf(") == loads * (1 if length % 8 else 8)
    assert source.count("__syncthreads") == (4 if team == "cube" else 0)


@pytest.mark.parametrize("units", [6, 40, 64])
def test_a_cube_agrees_on_one_of_two_that_tie(device, units):
    kernel = cubec.compile("""use std::tile::*;
        struct Farthest;
        impl Reduction for Farthest {
            fn identity<V>(&self, model: V) -> V { 0 as V }
            fn combine<V>(&self, a: V, b: V) -> V { select(abs(a) >= abs(b), a, b) }
            fn across_plane<V>(&self, value: V) -> V { value }
        }
        #[launch(cubes = x.cubes(), cube_dim = x.units())]
        kernel fn farthest(x: &Tile<f32>, out: &mut Array<f32>) { out[UNIT_POS] = x.reduce(Farthest, Same); }
    """).farthest
    x, out = np.linspace(-1, 1, units, dtype="f4"), np.zeros(units, "f4")
    x[-2:] = 7, -7
    kernel(tile.Launcher(tile.Space(k=units), [], device, units).arg(x).axes("k").vectorize(1).build(), out)
    assert abs(out[0]) == 7
    assert_array_equal(out, out[0])
