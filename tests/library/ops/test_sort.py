"""`sort`, `argsort`, `topk` and `compress`, against NumPy and bit for bit."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import ops_cases
from support.ops_cases import BF16, floats, integers

import cubec
from cubec import ops
from cubec.library.ops import topk
from cubec.library.ops.sort import launches

INTEGERS = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
TYPES = [*INTEGERS, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, "f2", BF16, "f4", "f8"]


def bits(x):
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def awkward(*shape, dtype="f4"):
    """Any bits, mixed with many ties: both zeros, the extremes, and NaNs of both signs."""
    random, size = np.random.default_rng(shape), np.dtype(dtype).itemsize
    words = random.integers(0, 256**size, shape, dtype=f"u{size}")
    sign = 256**size // 2
    special = np.array([0, 1, sign - 2, sign - 1, sign, sign + 1, 2 * sign - 1], words.dtype)
    if dtype not in INTEGERS:
        special = np.concatenate([special, bits(np.array([np.inf, -np.inf]).astype(dtype))])
    words = np.where(random.random(shape) < 0.3, random.choice(special, shape), words)
    return words > 127 if dtype == "?" else words.view(dtype)


def order_of(x, axis=-1, descending=False):
    with np.errstate(invalid="ignore"):
        x = x if x.dtype.kind in "biu" and x.dtype.isbuiltin == 1 else x.astype("f8")
    if not descending:
        return x.argsort(axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.flip(x, axis).argsort(axis, kind="stable"), axis)


def assert_same(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(bits(got), bits(expected))


def check_sort(x, device, axis=-1, descending=False):
    expected = np.take_along_axis(x, order_of(x, axis, descending), axis)
    assert_same(ops.sort(x, axis, descending, device=device), expected)


def check_argsort(x, device, axis=-1, descending=False):
    np.testing.assert_array_equal(ops.argsort(x, axis, descending, device=device), order_of(x, axis, descending))


def check_topk(x, k, device, axis=-1):
    (values, indices), order = ops.topk(x, k, axis, device=device), order_of(x, axis, True).take(range(k), axis)
    np.testing.assert_array_equal(indices, order)
    assert_same(values, np.take_along_axis(x, order, axis))


def test_sorting_is_stable_with_nan_last(fast_device):
    x = np.random.default_rng(0).integers(-50, 50, (3, 5001)).astype("f4")
    x[:, ::97] = np.nan
    assert (ops.argsort(x, device=fast_device) == x.argsort(kind="stable")).all()
    values, indices = ops.topk(np.float32([1, 5, 5, 2]), 3, device=fast_device)
    assert (values.tolist(), indices.tolist()) == ([5, 5, 2], [1, 2, 3])


def test_short_rows_keep_the_bits_of_zeros_and_nans(device):
    for descending in False, True:
        check_sort(awkward(19, 50), device, descending=descending)


def test_long_rows_keep_them_too(fast_device):
    for descending in False, True:
        check_sort(awkward(2, 33001, dtype="f2"), fast_device, descending=descending)


@pytest.mark.parametrize("dtype", ["?", "i1", BF16, "u4", "i8", "f8"])
def test_types_of_each_size(dtype):
    check_topk(awkward(2, 13, dtype=dtype), 13, "interp")


@pytest.mark.parametrize("arch, dtype", [("sm_90", "i2"), ("gfx942", "i1")])
def test_parts_rank_by_ballots_and_on_cuda_hand_on_their_counts(arch, dtype, launched, monkeypatch):
    monkeypatch.setattr(launches, "_LONGEST_NETWORK", 64)
    monkeypatch.setattr(launches, "_SMALL_TILE", (256, 2, 1))
    x = awkward(2, 1100, dtype=dtype)
    x[1, :600] = 7
    check_argsort(x, cubec.device("interp", arch=arch), descending=True)
    assert ("count_digits" in launched) == (arch == "sm_90") and "distribute" in launched


def test_a_round_of_bytes_works_in_place(monkeypatch):
    monkeypatch.setattr(launches, "_LONGEST_NETWORK", 64)
    monkeypatch.setattr(launches, "_SMALL_TILE", (256, 1, 1))
    x = cubec.device("interp").tensor(host := awkward(300, dtype="u1"))
    assert ops.sort(x, out=x) is x
    assert_same(x.numpy(), np.sort(host))


def test_topk_looks_only_in_the_chunks_with_the_largest_maxima(device):
    x = np.stack([awkward(9001), np.zeros(9001, "f4"), np.arange(9001, dtype="f4"), np.full(9001, -np.inf, "f4")])
    check_topk(x, 4, device)


def test_topk_splits_long_rows(launched, monkeypatch):
    monkeypatch.setattr(topk, "_EACH", 1)
    monkeypatch.setattr(topk, "_SPLIT_TILES", 1)
    check_topk(np.stack([floats(700, dtype="f2"), integers(700, dtype="f2")]), 60, "interp")
    assert launched.count("select_parts") == 4


def test_any_axis_and_strides():
    host = integers(3, 8, 6)
    x = cubec.device("interp").tensor(host)[:, ::2, 1:5].transpose(2, 0, 1)
    host = host[:, ::2, 1:5].transpose(2, 0, 1)
    check_argsort(host[::-1], "interp", 0)
    assert_same(ops.sort(x, None).numpy(), np.sort(host, None))
    assert_same(ops.topk(x, 2, 1)[0].numpy(), -np.sort(-host, 1)[:, :2])
    assert ops.sort(x, 0, out=x) is x
    assert_same(x.numpy(), np.sort(host, 0))


def test_empty_shapes(device):
    for shape in (0,), (0, 3), (3, 0):
        x = np.zeros(shape, "f4")
        assert ops.sort(x, device=device).shape == ops.argsort(x, device=device).shape == shape
        assert [each.shape for each in ops.topk(x, 0, device=device)] == [(*shape[:-1], 0)] * 2
    assert ops.compress(np.zeros(0, "?"), np.zeros((0, 3), "f4"), device=device).shape == (0, 3)


def test_compress(device):
    x = awkward(9001)
    for condition in floats(9001) > 0, np.zeros(9001, "?"), np.ones(9001, "?"):
        assert_same(ops.compress(condition, x, device=device), x[condition])


def test_compress_takes_the_shapes_of_boolean_indexing_and_of_numpy_compress():
    x = floats(3, 4, 6).transpose(1, 0, 2)
    flags = np.where(x > 0, x, -0.0)
    flags[0, 0, 0] = np.nan
    for condition in flags, flags[:, :, 0], flags[:, 0, 0]:
        assert_same(ops.compress(condition, x, device="interp"), x[condition != 0])
    for condition, axis in (flags.ravel(), None), (flags[1, 1], -1):
        assert_same(ops.compress(condition, x, axis, device="interp"), np.compress(condition, x, axis))


def test_results_are_like_x_or_go_to_out(fast_device):
    x = torch.tensor([1.0, 5, 5, 2])
    for _ in range(2):
        values, indices = ops.topk(x, 3, device=fast_device)
        assert torch.equal(values, x[1:]) and torch.equal(indices, torch.tensor([1, 2, 3]))
        assert torch.equal(ops.compress(x > 1, x, device=fast_device), x[1:])
    out = np.zeros(6, "f4")[::2], np.zeros(3, "i8")
    assert ops.topk(x.numpy(), 3, out=out, device=fast_device) is out
    assert [each.tolist() for each in out] == [[5, 5, 2], [1, 2, 3]]
    assert ops.compress(x < 5, x, out=out[0][1:], device=fast_device).tolist() == [1, 2]


def test_repeats_follow_k_and_the_count(fast_device):
    gpu, host = cubec.device(fast_device), np.float32([1, 5, 4, 2])
    x = gpu.tensor(host)
    for k in 1, 3, 2, 3:
        assert ops.topk(x, k)[1].numpy().tolist() == [1, 2, 3][:k]
        assert_same(ops.compress(gpu.tensor(host > k), x).numpy(), host[host > k])


def test_a_recording_sorts_what_the_tensor_holds_now(fast_device):
    gpu, host = cubec.device(fast_device), integers(3, 5001)
    x = gpu.zeros(host.shape)
    with gpu.record() as step:
        order = ops.argsort(x)
    ops.contiguous(gpu.tensor(host), out=x)
    step.run(times=2)
    np.testing.assert_array_equal(order.numpy(), order_of(host))
    with pytest.raises(cubec.LaunchError, match="`compress`"), gpu.record():
        ops.compress(x, x)


def test_mistakes():
    x = cubec.device("interp").tensor(integers(2, 4))
    indices = x.device.zeros((2, 4), "i64")
    for call, message in [
        (lambda: ops.topk(x, 5), "`k` is 5, and `x` has 4 elements"),
        (lambda: ops.topk(x, -1), "`k` is -1"),
        (lambda: ops.topk(x, 2, out=x), "tuple of two arrays"),
        (lambda: ops.topk(x, 4, out=(x, indices)), "same memory as `x`"),
        (lambda: ops.sort(x, 2), "no axis 2"),
        (lambda: ops.argsort(x, out=x), "`out` must hold i64"),
        (lambda: ops.compress(x[0], x), r"`condition` must have the shape of `x`, which is \(2, 4\)"),
        (lambda: ops.compress(x[0], x, 0), r"`condition` must have shape \(2,\)"),
        (lambda: ops.compress(x, x, out=x), "`out` must hold f32 of shape"),
    ]:
        with pytest.raises(cubec.LaunchError, match=message):
            call()


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_at_every_size(device, dtype):
    gpu = ops_cases.gpu(device)
    if np.dtype(dtype).itemsize == 8 and not {"i64", "f64"} <= gpu.features:
        pytest.skip("no 64-bit types")
    for turn, shape in enumerate([(3001, 1), (7, 3000), (300, 5001), (2, 1_000_003)]):
        x = awkward(*shape, dtype=dtype)
        check_sort(x, gpu, descending=turn % 2 == 0)
        check_argsort(x, gpu, descending=turn % 2 == 1)
        for k in {min(40, shape[1]), shape[1] // 3}:
            check_topk(x, k, gpu)
        condition = floats(*shape) > 0
        assert_same(ops.compress(condition, x, device=gpu), x[condition])
