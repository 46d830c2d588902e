"""`std::key`, `std::sort` and `std::compact` in a user's kernel."""

import ml_dtypes
import numpy as np
import pytest
from support.ops_cases import BF16, integers

import cubec

KEYS = """
use std::key::{Keyed, from_key, ordered_key};

#[launch(units = x.len())]
kernel fn keys<T: Keyed>(x: &Array<T>, keys: &mut Array<u32>, back: &mut Array<T>) {
    keys[ABSOLUTE_POS] = ordered_key(x[ABSOLUTE_POS]);
    back[ABSOLUTE_POS] = from_key::<T>(keys[ABSOLUTE_POS]);
}
"""

PARTS = """
use std::compact::{cube_count, plane_count};
use std::sort::{cube_sort, plane_sort};

#[launch(cubes = 1, cube_dim = 128)]
kernel fn parts(x: &Array<f32>, sorted: &mut Array<f32>, out: &mut Tensor<u32>) {
    let own = x[UNIT_POS];
    sorted[UNIT_POS] = plane_sort(own);
    out[0, UNIT_POS] = cube_sort((own, UNIT_POS)).1 as u32;
    (out[1, UNIT_POS], out[2, UNIT_POS]) = cube_count(own > 0.0);
    (out[3, UNIT_POS], out[4, UNIT_POS]) = plane_count(own > 0.0);
    out[5, UNIT_POS] = PLANE_DIM as u32;
}
"""


@pytest.mark.parametrize("dtype", ["i1", "u2", "f2", BF16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_keys_order_every_value(dtype):
    size = np.dtype(dtype).itemsize
    x = np.arange(256**size, dtype=f"u{size}").view(dtype)
    keys, back = np.zeros(x.size, "u4"), np.zeros_like(x)
    cubec.compile(KEYS, device="interp").keys(x, keys, back)
    with np.errstate(invalid="ignore"):
        x, back = x.astype("f8"), back.astype("f8")
    np.testing.assert_array_equal(*(np.unique(each, return_inverse=True)[1] for each in (keys, x)))
    np.testing.assert_array_equal(back, x)
    assert (keys.min(), keys.max()) == (0, 256**size - 1)


def test_units_sort_and_count(build):
    x, in_planes, out = integers(128), np.zeros(128, "f4"), np.zeros((6, 128), "u4")
    x[::9], x[1::11] = np.nan, -0.0
    build(PARTS).parts(x, in_planes, out)
    planes = x.reshape(-1, out[5, 0])
    np.testing.assert_array_equal(in_planes, np.sort(planes).ravel())
    assert sorted(in_planes.view("u4")) == sorted(x.view("u4"))
    np.testing.assert_array_equal(out[0], x.argsort(kind="stable"))
    for flags, (before, total) in (x[None] > 0, out[1:3]), (planes > 0, out[3:5]):
        np.testing.assert_array_equal(before, (flags.cumsum(1) - flags).ravel())
        np.testing.assert_array_equal(total, flags.sum(1).repeat(flags.shape[1]))
