"""Reductions and `cumsum` against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ops_cases import BF16, at_each_plane_width, floats, gpu, integers, strided_pairs

import cubec
from cubec import ops
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.interpreter.device import Interpreter


def check(name, x, device="interp", given=None, **options):
    result = np.asarray(getattr(ops, name)(x if given is None else given, device=device, **options))
    expected = np.asarray(getattr(np, name)(x, **options))
    if name == "mean":
        assert_allclose(result, expected, rtol=1e-6, strict=True)
    else:
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("axis", [None, 1, -1])
@pytest.mark.parametrize("name", ["sum", "argmax", "cumsum"])
@pytest.mark.in_turn
def test_they_follow_numpy(device, name, axis):
    check(name, integers(7, 300, 5), device, axis=axis)


@at_each_plane_width
@pytest.mark.parametrize("shape, axis", [((20001,), 0), ((3, 200), 1), ((2500, 12), 0)])
def test_no_race_at_any_plane_width(plane_dim, shape, axis):
    for name in "argmin", "cumsum":
        check(name, integers(*shape), cubec.device("interp", plane_dim=plane_dim), axis=axis)


@pytest.mark.parametrize("dtype", [bool, "u1", "i2", "u4", "i8", "f2", "f8"])
def test_types_follow_numpy(dtype):
    x = integers(5, 16, dtype=dtype)
    for name in "sum", "max", "argmin", "cumsum", *["mean"] * (dtype != "f2"):
        check(name, x, axis=1)


def test_nan_wins_and_the_first_of_equals_is_taken(device):
    x = integers(6, 600)
    x[0, [77, 300]], x[1], x[2], x[3], x[4, -1] = np.nan, -np.inf, np.inf, 0.0, np.nan
    x[0, 5], x[3, ::2] = np.inf, -0.0
    for name in "max", "argmin":
        check(name, x, device, axis=1)
    for name in "min", "argmax":
        check(name, x.T, axis=0)
        check(name, x.T.copy(), axis=0)


def test_sums_are_wide_and_stable(device):
    assert ops.sum(np.ones(4096, BF16), device=device) == 4096
    tenths = np.full(1 << (16 if device == "interp" else 22), 0.1, "f4")
    assert_allclose(ops.mean(tenths, device=device), tenths[0], rtol=3e-6)
    assert_allclose(ops.cumsum(tenths, device=device), np.cumsum(tenths, dtype="f8"), rtol=1e-5)


def test_an_infinity_changes_only_the_sums_after_it():
    x = integers(3000)
    x[1500] = np.inf
    check("cumsum", x)


@pytest.mark.parametrize("shape, dtype", [((2, 70_001), "f4"), ((2, 40_000), "i4"), ((1, 40_003), "f4")])
def test_cubes_hand_on_their_totals(device_as, shape, dtype):
    device = device_as("sm_90a", "planes")
    for shift in range(2):
        host = integers(*shape, dtype=dtype) + shift
        x = device.tensor(host)
        assert_array_equal(ops.cumsum(x, 1, out=x if dtype == "f4" else None), host.cumsum(1))


def test_a_long_row_that_runs_backwards(device_as):
    host = integers(40_004)
    region = device_as("sm_90a", "planes").tensor(host).region
    backwards = Tensor(replace(region, strides=(-1,), address=region.address + host.nbytes - 4))
    assert_array_equal(ops.cumsum(backwards), host[::-1].cumsum())


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i4"])
@pytest.mark.parametrize("shape", [(1, 70_000_001), (3, 1 << 23), (37, 300_000)])
def test_long_running_sums(device, shape, dtype):
    device, x = gpu(device), integers(*shape, dtype=dtype)
    if dtype != "f4" and f"{dtype[0]}64" not in device.features:
        pytest.skip(f"{device} has no {dtype[0]}64")
    check("cumsum", x, device, axis=1)
    if dtype == "f4":
        x[0, 200_000], x[-1, -9999] = np.inf, np.nan
        in_place, noise = device.tensor(x), device.tensor(floats(*shape))
        assert_array_equal(ops.cumsum(in_place, 1, out=in_place), x.cumsum(1))
        assert len({hash(ops.cumsum(noise, 1).numpy().tobytes()) for _ in range(3)}) == 1


@pytest.mark.parametrize("name", ["sum", "argmax", "cumsum"])
def test_any_strides(name):
    for tensor, host in strided_pairs("interp"):
        for axis in None, 0, 2:
            check(name, host, given=tensor, axis=axis)


@pytest.mark.parametrize("axis", [(0, 2), (-1, 1), (), None])
def test_several_axes_and_keepdims(axis):
    check("sum", integers(3, 4, 5), axis=axis)
    check("mean", integers(3, 4, 5) + 10, axis=axis, keepdims=True)


def test_empty_and_single_elements(device):
    for shape, axis in ((0, 3), 0), ((0, 3), 1), ((3, 0), None), ((), None):
        for name in "sum", "cumsum":
            check(name, np.ones(shape, "f4"), device, axis=axis)
    assert np.isnan(ops.mean(np.ones(0, "f4"), device=device))
    assert ops.argmax(np.ones((0, 3), "f4"), 1, device=device).shape == (0,)


def test_results_go_to_out_and_repeat(device):
    device = cubec.device(device)
    for shift in range(3):
        host = integers(7, 300, 5) + shift
        x, wide = device.tensor(host), device.zeros((300, 14))
        assert_array_equal(ops.sum(x), host.sum())
        assert_array_equal(ops.argmax(x), host.argmax())
        ops.sum(x, -1, out=wide[:, 1::2].T)
        assert_array_equal(wide, np.stack([np.zeros((300, 7)), host.sum(-1).T], -1).reshape(300, 14))
        assert ops.cumsum(x, 1, out=x) is x
        assert_array_equal(x, host.cumsum(1))


def test_a_device_without_64_bits():
    device = Interpreter(replace(cubec.device("interp").target, features=frozenset({"planes"})))
    x = integers(100, dtype="i2")
    for name, dtype in ("sum", "i4"), ("cumsum", "i4"), ("argmax", "i4"), ("mean", "f4"):
        assert_array_equal(getattr(ops, name)(x, device=device), getattr(np, name)(x).astype(dtype), strict=True)
    for name in "sum", "cumsum":
        with pytest.raises(cubec.UnsupportedError, match="overflow"):
            getattr(ops, name)(np.ones(70000, "i2"), device=device)


@pytest.mark.parametrize("shape", [(1 << 24,), (4099, 1031), (3, 1 << 20), (1 << 20, 3), (64, 1024, 64)])
def test_large_ones(device, shape):
    device, x = gpu(device), integers(*shape)
    for axis in range(min(len(shape), 2)):
        for name in "sum", "argmax", "cumsum":
            check(name, x, device, axis=axis)
    noise = device.tensor(floats(*shape))
    assert len({ops.sum(noise).numpy().tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize(
    "name, arguments, words",
    [
        ("sum", {"axis": 2}, "no axis 2"),
        ("sum", {"axis": (0, -2)}, "twice"),
        ("argmax", {"axis": (0, 1)}, "whole number"),
        ("cumsum", {"axis": 1.0}, "whole number"),
        ("max", {"x": integers(3, 0), "axis": 1}, "no max of nothing"),
        ("mean", {"x": [1.0]}, "`x` must be an array"),
        ("mean", {"x": None}, "`x` must be an array"),
        ("argmin", {"out": np.zeros((), "f4")}, "`out` must hold i64"),
    ],
)
def test_a_wrong_call_is_refused(name, arguments, words):
    with pytest.raises(cubec.LaunchError, match=words):
        getattr(ops, name)(**{"x": integers(3, 4), "device": "interp"} | arguments)
