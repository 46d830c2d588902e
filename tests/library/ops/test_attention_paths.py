"""Every kernel of attention, on the interpreter as each architecture and on a GPU that has it, with small tiles."""

import numpy as np
import pytest
from support.attention_reference import assert_close, normal, poison, reference

import cubec
from cubec import ops
from cubec.library.ops.attention.launches import Choice, Heads

HOPPER = {"groups": 2, "keys": 32, "size": 64, "stages": 3}
STRIPS = {"planes": 2, "strips": 2, "keys": 16, "size": 32}
ROWS = {"rows": 2, "keys": 16, "teams": 4, "team_units": 2, "lines": 2, "loads": 2}
BLOCKS = {"m": 16, "n": 16, "depth": 16, "width": 16, "is_deep": False}

# No operation launches `std::attention::tiled`, which is for users' own kernels.
IN_TILES = """
use std::attention::problem::Problem;
use std::attention::softmax::Totals;
use std::attention::tiled::{Tiling, attend};
use std::matmul::operands::matrices;
use std::mma::Best;

type Heads<T: Scalar> = View<Line<T, 1>, (usize, usize, usize, usize)>;

#[launch(cubes = problem.jobs(tiling.rows), cube_dim = tiling.units::<Best<T>>())]
kernel fn in_tiles<T: Float>(
    q: &Heads<T>, k: &Heads<T>, v: &Heads<T>, out: &mut Heads<T>, totals: Totals, length: u32, scale: f32,
    problem: Problem, comptime tiling: Tiling,
) {
    let job = problem.numbered_job(CUBE_POS, tiling.rows, tiling.keys, &(), length as usize);
    attend::<Best<T>, _, _, _, _>(
        &matrices(q, true), &matrices(k, true), &matrices(v, false), out, totals, problem, job, 0, scale, tiling,
    );
}
"""


@pytest.fixture
def check(monkeypatch):
    """Two batches of a cache, one of which is shorter than the queries. Scores rise, so that peaks must move."""

    def run(device, choice, name, queries, size, keys=75):
        monkeypatch.setattr(Heads, "choice", lambda _: choice)
        # Each of Hopper's cubes then takes several jobs.
        monkeypatch.setattr(device, "processors", 2)
        q, k, v = normal(name, (2, 1, queries, size), (2, 1, keys + 9, size), (2, 1, keys + 9, size))
        q[..., 0], k[..., 0] = 2, np.arange(keys + 9) % 40 * size**0.5 / 8
        lengths = np.array([keys, 3])
        poison(k, lengths), poison(v, lengths)
        result = ops.attention(q, k, v, True, key_length=lengths, device=device)
        assert_close(result, reference(q, k, v, True, key_length=lengths), name)

    return run


@pytest.mark.parametrize("plane_dim", [1, 64])
def test_rows_at_any_plane_width(check, plane_dim):
    check(cubec.device("interp", plane_dim=plane_dim), Choice("by_rows", ROWS, 2), "f32", 3, 20, keys=35)


@pytest.mark.parametrize(
    ("arch", "name", "teams"),
    [(None, "f32", (4, 4)), ("sm_80", "bf16", (1, 1)), ("gfx942", "f16", (1, 1)), ("gfx1100", "f16", (1, 1))],
)
def test_tiles_in_a_users_kernel(arch, name, teams):
    module, device = cubec.compile(IN_TILES), cubec.device("interp", arch=arch)
    q, k, v = normal(name, (1, 1, 9, 18), (1, 1, 24, 18), (1, 1, 24, 15))
    poison(k, 20), poison(v, 20)
    out, problem = np.empty((1, 1, 9, 15), q.dtype), module.Problem(1, 1, 1, 9, 18, 15, 1, True, True)
    tiling = module.Tiling(rows=16, keys=16, depth=16, columns=16, teams=teams)
    module.in_tiles.using(device=device)(q, k, v, out, None, 20, 0.25 * np.log2(np.e), problem, tiling=tiling)
    assert_close(out, reference(q, k, v, True, 0.25, 20), name)


@pytest.mark.parametrize(("arch", "splits"), [("gfx942", 1), ("gfx1100", 2)])
def test_blocks_on_amd_matrix_cores(check, arch, splits):
    check(cubec.device("interp", arch=arch), Choice("in_blocks", BLOCKS, splits), "f16", 9, 16, keys=20)


def test_blocks_on_tensor_cores(check, device_as):
    check(device_as("sm_80", "mma"), Choice("in_blocks", BLOCKS, 2), "bf16", 18, 15, keys=20)


def test_blocks_of_heads_that_are_deeper_and_wider(check):
    check(cubec.device("interp"), Choice("in_blocks", {**BLOCKS, "is_deep": True}, 3), "f32", 18, 40)


def test_strips(check, device_as):
    check(device_as("sm_80", "mma"), Choice("in_strips", STRIPS, 2), "f16", 40, 24)


def test_hopper(check, device_as):
    check(device_as("sm_90a", "wgmma"), Choice("pipelined", HOPPER, 1), "bf16", 135, 56, keys=140)


def test_hopper_in_parts(check, device_as):
    check(
        device_as("sm_90a", "wgmma"),
        Choice("pipelined", {**HOPPER, "groups": 1, "size": 128}, 2),
        "f16",
        3,
        72,
    )


@pytest.mark.parametrize(
    "choice",
    [
        Choice("in_strips", STRIPS, 2),
        Choice("by_rows", ROWS, 2),
        Choice("in_blocks", {**BLOCKS, "depth": 32, "width": 32}, 2),
    ],
    ids=lambda each: each.kernel,
)
def test_huge_scores_pick_one_value_and_nan_spreads(monkeypatch, device_as, choice):
    monkeypatch.setattr(Heads, "choice", lambda _: choice)
    q, k, v = normal("f16", (1, 1, 4, 24), (1, 1, 40, 24), (1, 1, 40, 24))
    q, k = q * 9000, k * 9000
    q[0, 0, 2, 5] = np.nan
    result = ops.attention(q, k, v, key_length=np.array([40]), device=device_as("sm_80", "mma"))
    np.testing.assert_array_equal(result, reference(q, k, v).astype("f2"))
    assert np.isnan(result[0, 0, 2]).all()
