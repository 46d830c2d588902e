"""`ops.matmul` as a user calls it. Operands are small integers, so every result must be exact."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubec
from cubec import layout, ops

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def integers(*shape, dtype="f4"):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype("f4").astype(dtype)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def gelu(x):
    return 0.5 * x * np.vectorize(math.erfc)(-x.astype("f8") / math.sqrt(2))


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("m, n, k", [(1, 1, 1), (128, 256, 64), (200, 131, 77), (5, 7, 0)])
@pytest.mark.in_turn
def test_matmul_in_every_layout(fast_device, m, n, k, dtype):
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype)
    # Each pair of orders is a kernel to compile, so on a CPU the two types share them out.
    shared_out = {"f4": ["CF", "FC"], "f2": ["CC", "FF"]}
    for left, right in shared_out[dtype] if cubec.device(fast_device).is_cpu else ["CC", "CF", "FC", "FF"]:
        assert_array_equal(ops.matmul(a.copy(left), b.copy(right), device=fast_device), a @ b)


def test_matmul_broadcasts_and_fuses(device):
    a, b, bias = integers(3, 1, 17, 40), integers(2, 40, 24), integers(24)
    assert_array_equal(ops.matmul(a, b, bias, "relu", device=device), np.maximum(a @ b + bias, 0))


def test_matmul_keeps_every_bit_of_f32(device):
    a = np.full((128, 128), 1 + 2**-12, "f4")
    assert_array_equal(ops.matmul(a, np.eye(128, dtype="f4"), device=device), a)


def test_matmul_with_quantized_weights(device):
    x, w = floats(3, 256), floats(64, 256)
    q = ops.quantize(w, cubec.QuantScheme("q4s", block=(1, 32)), device=device)
    rounded = ops.dequantize(q, device=device)
    assert np.abs(rounded - w).max() <= np.abs(w).max() / 14 * 1.01
    assert_allclose(ops.matmul(x, q.T, device=device), x @ rounded.T, atol=1e-3)


@pytest.mark.parametrize("dtype, result", [(BF16, BF16), (E4M3, "f4"), ("i1", "i4")])
@pytest.mark.in_turn
def test_narrow_types_are_summed_in_wide_ones(device, dtype, result):
    a, b = np.abs(integers(40, 1024)), np.abs(integers(48, 1024)).T
    product = ops.matmul(a.astype(dtype), b.astype(dtype), device=device)
    assert product.dtype == result
    assert_array_equal(product, (a @ b).astype(result))


def test_long_sums_of_e4m3_lose_no_small_terms(fast_device):
    a = np.ones((64, 4096), "f4")
    a[:, :128] = 256
    product = ops.matmul(a.astype(E4M3), a.astype(E4M3).T, device=fast_device)
    assert_array_equal(product, a @ a.T)


@pytest.mark.parametrize(
    "left, right",
    [
        ((7,), (7,)),
        ((7,), (3, 7, 5)),
        ((3, 5, 7), (7,)),
        ((2, 3, 5, 7), (7, 4)),
        ((5, 7), (2, 3, 7, 4)),
        ((4, 1, 7), (4, 7, 3)),
        ((2, 1, 3, 1, 5, 7), (1, 2, 1, 2, 7, 4)),
        ((0, 7), (7, 4)),
        ((0, 5, 7), (7, 4)),
        ((2, 5, 0), (0, 4)),
    ],
)
def test_shapes_follow_numpy(left, right):
    a, b = integers(*left), integers(*right)
    product = ops.matmul(a, b, device="interp")
    assert product.shape == (a @ b).shape
    assert_array_equal(product, a @ b)


def test_device_tensors_with_any_strides(device):
    gpu, a, b = cubec.device(device), integers(4, 3, 20, 34), integers(3, 4, 18, 21)
    left, right = gpu.tensor(a)[:, :, 1:, ::2], gpu.tensor(b).transpose(1, 0, 2, 3)[:, :, 1:, 2:]
    expected = a[:, :, 1:, ::2] @ b.transpose(1, 0, 2, 3)[:, :, 1:, 2:]
    whole = gpu.tensor(np.full((4, 3, 21, 20), 9, "f4"))
    out = whole[:, :, 1:20, :19].transpose(0, 1, 3, 2)
    assert ops.matmul(left, right, out=out) is out
    padded = np.pad(expected.transpose(0, 1, 3, 2), [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=9)
    assert_array_equal(whole.numpy(), padded)


def test_a_repeated_call_uses_its_own_arrays(device):
    gpu = cubec.device(device)
    for m, k in (32, 64), (8, 4096):
        # The interpreter remembers no launches.
        for scale in (1,) if device == "interp" else (1, 2, 3):
            a, b, bias = scale * integers(m, k), integers(k, 16) + scale, scale * integers(16)
            product = ops.matmul(gpu.tensor(a), gpu.tensor(b), gpu.tensor(bias))
            assert isinstance(product, cubec.Tensor)
            assert_array_equal(product.numpy(), a @ b + bias)


def test_a_thin_product_is_the_same_on_every_run(fast_device):
    a, b = floats(4, 16384), floats(16384, 8)
    first, *others = (ops.matmul(a, b, device=fast_device) for _ in range(3))
    assert_allclose(first, a.astype("f8") @ b, atol=2e-3)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("shape", [(6,), (5, 1), (1,), (), (2, 1, 6), (2, 5, 6)])
def test_a_bias_broadcasts(shape):
    a, b, bias = integers(2, 5, 7), integers(7, 6), np.asarray(integers(*shape))
    assert_array_equal(ops.matmul(a, b, bias, device="interp"), a @ b + bias)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.in_turn
def test_activations(device, dtype):
    x = np.linspace(-24, 24, 1024).astype(dtype).reshape(64, 16)
    eye, wide, tolerance = np.eye(16, dtype=dtype), x.astype("f8"), {"f4": 2e-6, "f2": 6e-4}[dtype]
    by_tanh = wide / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)))
    for name, expected in ("gelu", gelu(wide)), ("gelu_tanh", by_tanh), ("silu", wide / (1 + np.exp(-wide))):
        assert_allclose(ops.matmul(x, eye, None, name, device=device), expected, rtol=tolerance, atol=3e-7)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_an_activation_keeps_nan_and_infinity(activation, dtype):
    x = np.array([[np.nan], [np.inf]], dtype)
    assert_array_equal(ops.matmul(x, np.ones((1, 1), dtype), None, activation, device="interp"), x)


def test_views_are_operands(device):
    a, b = integers(6, 5), integers(12 * 8)
    padded, tiled = cubec.view(a, layout.padded(a.shape, (0, 1), (2, 2))), cubec.view(b, layout.tiled((8, 12), 4))
    expected = np.pad(a, [(0, 2), (1, 2)]) @ b.reshape(2, 3, 4, 4).transpose(0, 2, 1, 3).reshape(8, 12)
    assert_array_equal(ops.matmul(padded, tiled, device=device), expected)


def test_torch_tensors_come_back_as_torch_tensors():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(integers(*shape)).bfloat16() for shape in [(5, 8), (8, 3)])
    assert torch.equal(ops.matmul(a, b, device="interp"), a @ b)
    with pytest.raises(cubec.UnsupportedError, match="gradient"):
        ops.matmul(a.requires_grad_(), b, device="interp")


QUANTIZED = cubec.quantized(np.zeros((4, 1), "u4"), 1000.0, cubec.QuantScheme("q8"))


@pytest.mark.parametrize(
    "change, words",
    [
        ({"b": integers(5, 4)}, "summed over"),
        ({"a": integers(2, 3, 4), "b": integers(3, 4, 4)}, "broadcast"),
        ({"a": np.float32(1)[None][0, ...]}, "at least one axis"),
        ({"b": integers(4, 4, dtype="f2")}, "f32 and `b` holds f16"),
        ({"a": integers(3, 4, dtype="i2"), "b": integers(4, 4, dtype="i2")}, "i16"),
        ({"a": [[1.0]]}, "`a` must be an array"),
        ({"bias": integers(5)}, "`bias`"),
        ({"bias": integers(4, dtype="f8")}, "`bias` holds f64"),
        ({"activation": "rellu"}, "did you mean `relu`"),
        ({"out": integers(4, 4)}, "`out`"),
        ({"dtype": "i32"}, "cannot give i32"),
        ({"out": np.lib.stride_tricks.as_strided(integers(4), (3, 4), (0, 4))}, "`out` repeats an element"),
        ({"a": integers(3, 4, dtype=E4M3), "b": QUANTIZED}, "e4m3 cannot hold the values"),
    ],
)
def test_a_wrong_call_is_refused(change, words):
    with pytest.raises(cubec.LaunchError, match=words):
        ops.matmul(**{"a": integers(3, 4), "b": integers(4, 4), "device": "interp"} | change)


@pytest.mark.parametrize(
    "left, right",
    [
        ((1, 64), (64, 64)),
        ((5, 64), (64, 1)),
        ((64,), (64, 8)),
        ((64,), (64,)),
        ((3, 1, 64), (3, 64, 8)),
        ((1, 4, 64), (1, 64, 8)),
        ((1, 4096), (4096, 8)),
    ],
)
@pytest.mark.in_turn
def test_a_residual_is_added_in_place(device, left, right):
    gpu, a, b = cubec.device(device), integers(*left), integers(*right)
    # Every stride of `x` is odd, those of its extents of 1 too.
    x, rounds = gpu.tensor(np.ones((*(a @ b).shape, 3), "f4"))[..., 1], 1 if device == "interp" else 3
    for _ in range(rounds):
        assert ops.matmul(gpu.tensor(a), gpu.tensor(b), bias=x, out=x) is x
    assert_array_equal(x.numpy(), 1 + rounds * (a @ b))


@pytest.mark.parametrize("rows, is_quantized", [(1, False), (1, True), (3, True)])
@pytest.mark.in_turn
def test_a_residual_is_added_in_place_by_the_thin_kernels(device, rows, is_quantized):
    gpu = cubec.device(device)
    a, w = integers(rows, 64), integers(max(4 * gpu.processors, 16), 64)
    weights, x = gpu.tensor(w), gpu.zeros((rows, len(w)), "f32")
    weights = ops.quantize(weights, cubec.QuantScheme("q4", (1, 32), "e8m0")) if is_quantized else weights
    for _ in range(2):
        ops.matmul(gpu.tensor(a), weights.T, bias=x, out=x)
    other = ops.matmul(gpu.tensor(a), weights.T, bias=x, out=gpu.zeros(x.shape, "f32"))
    assert_array_equal(x.numpy(), 2 * a @ w.T)
    assert_array_equal(other.numpy(), 3 * a @ w.T)


def test_the_output_cannot_be_an_operand(device):
    a, b = (cubec.device(device).tensor(integers(8, 8) + shift) for shift in (0, 1))
    ops.matmul(a, b, out=cubec.device(device).zeros((8, 8)))
    for out in a, b, a.T:
        with pytest.raises(cubec.LaunchError, match="`out`"):
            ops.matmul(a, b, out=out)
    for view in cubec.tensor_map(a, (8, 8)), cubec.view(a, layout.slice(0, (8, 8))):
        with pytest.raises(cubec.LaunchError, match="`out` is the same memory as `a`"):
            ops.matmul(view, b, out=a)
    with pytest.raises(cubec.LaunchError, match="`bias` overlaps `out`"):
        ops.matmul(b, b, a[0], out=a)
    assert_array_equal(a.numpy(), integers(8, 8))
