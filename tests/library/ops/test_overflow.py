"""A result that its type cannot hold: an 8-bit float is infinite or NaN, as in NumPy, and an integer saturates."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec
from cubec import ops

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LONG = 2**17 + 24


def assert_same(result, expected):
    assert result.dtype == expected.dtype
    assert_array_equal(result.astype("f4"), expected.astype("f4"))


def saturated(exact, dtype):
    limits = np.iinfo(dtype)
    return np.clip(exact, limits.min, min(limits.max, 2**62)).astype(dtype)


def need_i64(device):
    if "i64" not in cubec.device(device).features:
        pytest.skip("the device has no 64-bit integers")


@pytest.mark.parametrize("op", ["max", "min", "sum", "mean"])
@pytest.mark.in_turn
def test_e5m2_reductions_keep_an_infinity(device, op):
    x = np.array([[1, np.inf], [1, -np.inf], [np.inf, -np.inf], [57344, 57344], [1, np.nan]], "f4")
    with np.errstate(invalid="ignore"):
        assert_same(getattr(ops, op)(x.astype(E5M2), 1, device=device), getattr(np, op)(x, 1).astype(E5M2))


@pytest.mark.parametrize("dtype, largest, step", [(E4M3, 448, 16), (E5M2, 57344, 4096)])
@pytest.mark.in_turn
def test_sums_overflow_where_a_cast_in_numpy_does(device, dtype, largest, step):
    x = np.array([[largest, more * step] for more in (0.5, 0.75, 1, 1.25, 2)], "f4")
    x = np.concatenate([x, -x])
    expected, ones = x.sum(1).astype(dtype), np.ones((2, 1), "f4")
    assert_same(ops.sum(x.astype(dtype), 1, device=device), expected)
    assert_same(ops.matmul(x, ones, dtype=dtype, device=device)[:, 0], expected)
    q = cubec.quantized(np.ones((10, 1), "u4"), x.sum(1, keepdims=True), cubec.QuantScheme("q8", (1, 4)))
    assert_same(ops.dequantize(q, dtype, device=device)[:, 0], expected)


@pytest.mark.parametrize("dtype, largest", [(E4M3, 448), (E5M2, 57344)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.in_turn
def test_running_sums_and_norms_overflow_too(device, dtype, largest, axis):
    x = np.array([[largest, largest, 0], [largest, -largest, -largest]], "f4")
    assert_same(ops.cumsum(x.astype(dtype), axis, device=device), x.cumsum(axis).astype(dtype))
    weight = np.array([1, 4 * largest, -4 * largest], "f4")
    assert_same(ops.rms_norm(np.ones(3, dtype), weight, 0, device=device), weight.astype(dtype))


def test_e5m2_operands_keep_an_infinity(device):
    x = np.array([[np.inf, 1], [-np.inf, 1], [np.nan, 2]], E5M2)
    assert_same(ops.contiguous(x.T, device=device), x.T)
    assert_array_equal(ops.matmul(x, np.ones((2, 1), E5M2), device=device)[:, 0], [np.inf, -np.inf, np.nan])
    assert_array_equal(ops.argmax(np.array([57344, np.inf], E5M2), device=device), 1)


@pytest.mark.parametrize("dtype, k", [("i1", 2), ("u1", 2), ("i2", 2048), ("u4", 2), ("u8", 2)])
@pytest.mark.in_turn
def test_an_integer_product_saturates(device, dtype, k):
    if dtype == "u8":
        need_i64(device)
    a, b = np.repeat(np.array([[100], [-100], [1], [0]], "i1"), k, 1), np.tile(np.array([1, 2], "i1"), (k, 1))
    out = ops.matmul(a, b, out=np.zeros((4, 2), dtype), device=device)
    assert_array_equal(out, saturated(a.astype("i8") @ b, dtype))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8"])
@pytest.mark.in_turn
def test_an_integer_bias_is_added_exactly(device, dtype):
    if dtype != "i4":
        need_i64(device)
    bias = saturated(np.array([2**31 - 5, 5 - 2**31, 2**32 - 5, 2**40]), dtype)
    a, b = np.array([[3], [-3]], "i1"), np.full((1, 4), 3, "i1")
    product = ops.matmul(a, b, bias, dtype=np.dtype(dtype), device=device)
    assert_array_equal(product, saturated(a.astype("i8") @ b + bias, dtype))


@pytest.mark.parametrize("dtype", ["i2", "u4"])
def test_hopper_saturates_as_it_stores_boxes(device_as, dtype):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 64, 128), "i1")
    product = ops.matmul(a, b.T, dtype=np.dtype(dtype), device=device_as("sm_90a", "wgmma"))
    assert_array_equal(product, saturated(a.astype("i8") @ b.T, dtype))


def test_long_sums_of_i8_do_not_wrap(fast_device):
    need_i64(fast_device)
    a = np.repeat(np.array([[-128], [127], [1]], "i1"), LONG + 2048, 1)
    exact = a.astype("i8") @ a.T
    expected = saturated(exact, "i4")
    assert_array_equal(ops.matmul(a, a.T, device=fast_device), expected)
    assert_array_equal(ops.matmul(a, a.T, dtype="i64", device=fast_device), exact)
    assert_array_equal(ops.einsum("ik,ik->i", a, a, device=fast_device), expected.diagonal())
    assert_array_equal(ops.conv2d(a[..., None, None], a[..., None, None], device=fast_device)[..., 0, 0], expected)
    short = a[:, :400]
    exact = np.outer(*[short.sum(1, "i8")] * 2)
    assert_array_equal(ops.einsum("ik,jl->ij", short, short, device=fast_device), saturated(exact, "i4"))


def test_what_could_wrap_is_refused(monkeypatch):
    gpu, row = cubec.device("interp", plane_dim=4), np.ones((1, LONG), "i1")
    with pytest.raises(cubec.LaunchError, match="a matmul of i32 cannot give i64"):
        ops.matmul(np.ones((1, 1), "i4"), np.ones((1, 1), "i4"), dtype="i64", device=gpu)
    monkeypatch.setattr(type(gpu), "features", gpu.features - {"i64"})
    with pytest.raises(cubec.UnsupportedError, match="131,096 products of i8 could overflow"):
        ops.matmul(row, row.T, device=gpu)
    with pytest.raises(cubec.UnsupportedError, match="`bias` for a u32"):
        ops.matmul(row[:, :1], row[:, :1], row[0, :1], dtype="u32", device=gpu)
