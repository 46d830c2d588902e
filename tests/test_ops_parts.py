"""`std::reduce` and `std::scan` in a user's kernel."""

import dawn
import numpy as np
from numpy.testing import assert_array_equal
from ops_cases import at_each_plane_width, integers

import cubec

SOURCE = """
use std::reduce::{Combine, First, Max, Sum, Teams, cube_reduce, plane_reduce, team_reduce};
use std::scan::{cube_scan, plane_scan, team_scan};

struct Xor;
impl Combine for Xor {
    fn identity<V>(&self) -> V { 0 as V }
    fn pair<V>(&self, a: V, b: V) -> V { a ^ b }
}

#[launch(cubes = 2, cube_dim = 128)]
kernel fn main(x: &Array<i32>, out: &mut Tensor<i32>) {
    let own = x[ABSOLUTE_POS];
    let results = [
        PLANE_DIM as i32,
        plane_reduce(Sum, own),
        plane_scan(own).0,
        cube_reduce(Xor, own),
        cube_reduce(First { of: Max }, (own, UNIT_POS as i32)).1,
        team_reduce(Sum, own, Teams { size: 16, apart: 1 }),
        team_reduce(Sum, own, Teams { size: 8, apart: 4 }),
        cube_scan(own).0,
        team_scan(own, 16).1,
    ];
    for at in 0..results.len() { out[at, ABSOLUTE_POS] = results[at]; }
}
"""


def check(device):
    x, out = integers(256, dtype="i4"), np.zeros((9, 256), "i4")
    cubec.compile(SOURCE, device=device).main(x, out)
    width = out[0, 0]
    planes, cubes, teams = x.reshape(-1, width), x.reshape(2, 128), x.reshape(16, 16)
    expected = [
        planes.sum(1).repeat(width),
        (planes.cumsum(1) - planes).ravel(),
        np.bitwise_xor.reduce(cubes, 1).repeat(128),
        cubes.argmax(1).repeat(128),
        teams.sum(1).repeat(16),
        x.reshape(8, 8, 4).sum(1, keepdims=True).repeat(8, 1).ravel(),
        (cubes.cumsum(1) - cubes).ravel(),
        teams.sum(1).repeat(16),
    ]
    assert_array_equal(out[1:], expected)


def test_on_each_device(device):
    check(device)


def test_browsers_accept_them():
    source = cubec.compile(SOURCE).main.emit("wgsl", np.zeros(256, "i4"), np.zeros((9, 256), "i4"))
    assert dawn.check([source]) == [""]


@at_each_plane_width
def test_no_race_at_any_plane_width(plane_dim):
    check(cubec.device("interp", plane_dim=plane_dim))
