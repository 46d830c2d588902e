"""`std::reduce`, `std::scan` and `std::ledger` in a user's kernel."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import dawn
from support.ops_cases import at_each_plane_width, integers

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


def test_first_of_lines_is_that_of_each_lane(device):
    source = """use std::reduce::*;
    #[launch(cubes = 1, cube_dim = 64)]
    kernel fn main(x: &Array<Line<f32, 2>>, out: &mut Array<Line<u32, 2>>) {
        out[UNIT_POS] = cube_reduce(First { of: Min }, (x[UNIT_POS], Line::<u32, 2>::splat(UNIT_POS as u32))).1;
    }"""
    x, out = integers(64, 2, dtype="f4"), np.zeros((64, 2), "u4")
    x[[40, 50], 1] = np.nan
    cubec.compile(source, device=device).main(x, out)
    assert (out == x.argmin(0)).all()
    with pytest.raises(cubec.CompileError, match="of `Max` or of `Min`"):
        cubec.compile(source.replace("Min", "Sum"), device=device).main(x, out)


COMPOUND = """
use std::reduce::{Max, Min, Sum, Teams, cube_reduce, plane_reduce, team_reduce};

#[launch(cubes = 2, cube_dim = 64)]
kernel fn main(x: &Array<f32>, out: &mut Tensor<f32>) {
    const TEAMS = Teams { size: 4, apart: 2 };
    let own = x[ABSOLUTE_POS];
    let (sum, count) = cube_reduce(Sum, (own, 2u32));
    let largest = cube_reduce(Max, Line::new(own, -own));
    let (smallest, (place, _)) = team_reduce(Min, (Line::new(own, -own), (UNIT_POS, own)), TEAMS);
    let results = [
        sum, count as f32, largest[0], largest[1], smallest[0], smallest[1], place as f32,
        plane_reduce(Sum, Line::new(1.0, 3.0)).sum() / PLANE_DIM as f32,
        TEAMS.team() as f32, TEAMS.team_in_cube() as f32,
    ];
    for at in 0..results.len() { out[at, ABSOLUTE_POS] = results[at]; }
}
"""


def test_tuples_and_lines_are_reduced_part_by_part(build):
    x, out, unit = integers(128), np.zeros((10, 128), "f4"), np.arange(128)
    x[70] = np.nan
    build(COMPOUND).main(x, out)
    cubes, teams, team = x.reshape(2, 64), x.reshape(16, 4, 2), unit // 8 * 2 + unit % 2
    of_cubes = cubes.sum(1), [128, 128], cubes.max(1), (-cubes).max(1)
    assert_array_equal(out[:4], np.repeat(of_cubes, 64, 1))
    assert_array_equal(out[4:6], [each.min(1).ravel()[team] for each in (teams, -teams)])
    assert_array_equal(out[6:], [unit % 64 & ~6, np.full(128, 4), team, team % 16])


def launched(device, units, value):
    source = f"""use std::reduce::{{Sum, Teams, cube_reduce, plane_reduce, team_reduce}};
    use std::scan::{{cube_scan, plane_scan, team_scan}};
    #[launch(cubes = 1, cube_dim = {units})]
    kernel fn main(out: &mut Tensor<u32>) {{
        let x = UNIT_POS as u32 + 1;
        let results = [PLANE_DIM as u32, {value}];
        for at in 0..results.len() {{ out[at, UNIT_POS] = results[at]; }}
    }}"""
    out = np.zeros((4, units), "u4")
    cubec.compile(source, device=device).main(out)
    return out


@pytest.mark.parametrize("units", [2, 27, 44])
def test_the_last_plane_of_a_cube_may_be_short(device, units):
    out = launched(device, units, "plane_reduce(Sum, x), plane_scan(x).0, plane_scan(x).1")
    planes = np.split(np.arange(1, units + 1), range(out[0, 0], units, out[0, 0]))
    totals = np.concatenate([np.full_like(each, each.sum()) for each in planes])
    assert_array_equal(out[1:], [totals, np.concatenate([each.cumsum() - each for each in planes]), totals])


@pytest.mark.parametrize("units", [3, 44, 96])
def test_a_cube_of_any_size_is_reduced(device, units):
    out = launched(device, units, "cube_reduce(Sum, x), cube_reduce(Sum, 2 * x), 0")
    assert_array_equal(out[1:3], np.repeat([[1], [2]], units, 1) * units * (units + 1) // 2)


@at_each_plane_width
def test_teams_may_divide_a_cube_that_is_no_power_of_two(plane_dim):
    values = "team_reduce(Sum, x, Teams { size: 16, apart: 1 }), team_scan(x, 16).0, team_scan(x, 16).1"
    out, teams = launched(cubec.device("interp", plane_dim=plane_dim), 48, values), np.arange(1, 49).reshape(3, 16)
    assert_array_equal(out[1:], [teams.sum(1).repeat(16), (teams.cumsum(1) - teams).ravel(), teams.sum(1).repeat(16)])


@pytest.mark.parametrize(
    "value",
    [
        "cube_scan(x).0",
        "team_scan(x, 12).0",
        "team_scan(x, 32).0",
        "team_reduce(Sum, x, Teams { size: 3, apart: 1 })",
        "team_reduce(Sum, x, Teams { size: 16, apart: 2 })",
        "team_reduce(Sum, x, Teams { size: 0, apart: 1 })",
    ],
)
def test_other_sizes_do_not_compile(value):
    with pytest.raises(cubec.CompileError, match="power of two"):
        launched("interp", 48, value)


SCAN = cubec.compile("""
use std::ledger::{sum_before, take_ticket};

#[launch(cubes = out.len(), cube_dim = 224)]
kernel fn scan<A>(ledger: &mut Array<Atomic<u32>>, x: &Array<A>, out: &mut Array<A>, parts: usize) {
    let ticket = take_ticket(ledger);
    let sum = sum_before(ledger, x[ticket], ticket / parts, ticket % parts, parts);
    if UNIT_POS == 0 { out[ticket] = sum; }
}
""").scan


@pytest.mark.parametrize("dtype, words", [("u4", 2), ("i8", 3)])
def test_a_ledger_serves_launch_after_launch(device_as, dtype, words):
    gpu = device_as("sm_90a", "mma")
    ledger, shapes = gpu.zeros(1 + 35 * words, "u32"), [(1, 34), (3, 2), (2, 1), (1, 32)]
    if gpu.name == "cuda":
        ledger, shapes = gpu.zeros(1 << 20, "u32"), [*shapes, (1, 100_000), (7, 1024), (1, 100_000)]
    for rows, parts in shapes:
        x, out = np.abs(integers(rows, parts)).astype(dtype), np.zeros((rows, parts), dtype)
        SCAN(ledger, x, out, parts)
        assert_array_equal(out, x.cumsum(1) - x)
        assert not ledger.numpy().any()


@pytest.mark.parametrize(
    "ledger, words",
    [
        ([], "too short"),
        ([0] * 3, "too short"),
        ([0] * 8, "too short"),
        ([4] + [0] * 8, "must start as zeros"),
        ([1] + [0] * 8, "must start as zeros"),
        ([0] + [1 << 31] * 8, "must start as zeros"),
    ],
)
def test_a_ledger_that_is_short_or_not_zeros_fails_the_launch(ledger, words):
    scan, x = SCAN.using(device=cubec.device("interp", arch="sm_90a")), np.ones(4, "u4")
    with pytest.raises(cubec.KernelError, match=words):
        scan(np.array(ledger, "u4"), x, x.copy(), 4)


def test_on_cuda_a_bad_ledger_stops_the_kernel():
    source = SCAN.emit("cuda:sm_90a", *(np.zeros(9, "u4") for _ in range(3)), 4)
    assert "the ledger is too short" in source
    try:
        nvrtc = importlib.import_module("cubec.runtime.devices.nvrtc")
        nvrtc.version()
    except (ImportError, cubec.DeviceError) as error:
        pytest.skip(f"missing driver: nvrtc ({error})")
    assert b"__assertfail" in nvrtc.compile_source(source, "sm_90a", "PTX")
