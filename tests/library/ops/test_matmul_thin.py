"""A few rows times weights. Inputs are small integers and scales powers of two, so results must be exact."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import DEVICES

import cubec
from cubec import ops
from cubec.library.ops.matmul import thin

BF16 = ml_dtypes.bfloat16


def check(device, dtype, scheme, rows, columns=40, depth=384, batch=()):
    random = np.random.default_rng(rows)
    words = random.integers(0, 2**32, (columns, depth // scheme.per_word), "u4")
    # Small floats only, and so no NaN.
    words &= {"e4m3": 0xBCBCBCBC, "e5m2": 0xBFBFBFBF}.get(scheme.format, 0xFFFFFFFF)
    words |= {"e4m3": 0x30303030, "e5m2": 0x38383838}.get(scheme.format, 0)
    scales = 2.0 ** random.integers(-1, 2, scheme.scales_shape((columns, depth))).astype("f4")
    weights = ops.dequantize(cubec.quantized(words, scales, scheme), device="interp")
    q, bias = cubec.quantized(device.tensor(words), device.tensor(scales), scheme).T, np.arange(columns, dtype="f4")
    for _ in range(2):
        x = random.integers(-2, 3, (*batch, rows, depth)).astype("f4")
        product = ops.matmul(device.tensor(x.astype(dtype)), q, device.tensor(bias), "relu", dtype="f32")
        assert_array_equal(product.numpy(), np.maximum(x @ weights.T + bias, 0))


@pytest.mark.parametrize("name", ["sm_80", "sm_90a", *(["cuda"] if "cuda" in DEVICES else [])])
@pytest.mark.parametrize(
    "dtype, format_, block, rows, depth",
    [
        (BF16, "q4", (1, 128), 1, 1152),
        (BF16, "q4", (1, 64), 3, 5248),
        ("f2", "q4s", (1, 256), 16, 384),
        (BF16, "q4", (2, 32), 9, 128),
        (BF16, "q8", (1, 128), 27, 192),
        ("f2", "e4m3", None, 3, 128),
        (BF16, "e2m1", (1, 16), 2, 128),
        (BF16, "q4", (1, 8), 2, 128),
        (BF16, "q2", (1, 256), 2, 512),
    ],
)
def test_on_tensor_cores(name, dtype, format_, block, rows, depth):
    device = cubec.device(name) if name == "cuda" else cubec.device("interp", arch=name)
    check(device, dtype, cubec.QuantScheme(format_, block), rows, depth=depth)


@pytest.mark.parametrize("format_, block, rows", [("q4", (1, 32), 1), ("q8s", (4, 8), 6)])
@pytest.mark.in_turn
def test_in_registers(device, format_, block, rows):
    check(cubec.device(device), "f4", cubec.QuantScheme(format_, block), rows)


@pytest.mark.parametrize("plane_dim", [1, 8, 64])
def test_at_any_plane_width_and_with_a_batch(plane_dim):
    check(cubec.device("interp", plane_dim=plane_dim), "f2", cubec.QuantScheme("q4", (1, 64)), 1, batch=(3,))


def test_more_rows_and_odd_blocks_take_the_staged_kernel():
    device = cubec.device("interp", arch="sm_80")
    check(device, BF16, cubec.QuantScheme("q4", (1, 32)), 40, depth=64)
    check(device, BF16, cubec.QuantScheme("q4", (1, 12)), 2, depth=48)


@pytest.mark.parametrize("dtype, rows", [("f4", 1), ("f4", 6), ("f2", 3)])
def test_plain_weights(device, dtype, rows, monkeypatch):
    if device != "interp" and (dtype == "f2" or (rows > 1 and cubec.device(device).is_cpu)):
        pytest.skip("the interpreter covers it")
    device, random, used = cubec.device(device), np.random.default_rng(rows), []
    step = thin.step_of
    monkeypatch.setattr(thin, "step_of", lambda *given, **named: used.append(given[1]) or step(*given, **named))
    columns, depth = max(4 * device.processors, 72) + 3, 560
    stored = random.integers(-2, 3, (columns, depth + 16)).astype(dtype)
    # What lies past a row must not be read.
    stored[:, depth:] = np.nan
    weights, bias = device.tensor(stored)[:, :depth], np.arange(columns, dtype="f4")
    for _ in range(2):
        x = random.integers(-2, 3, (rows, depth)).astype(dtype)
        expected = x.astype("f4") @ stored[:, :depth].T
        product = ops.matmul(device.tensor(x), weights.T, device.tensor(bias), "relu", dtype="f32")
        assert_array_equal(product.numpy(), np.maximum(expected + bias, 0))
        assert_array_equal(ops.matmul(weights, device.tensor(x[0]), dtype="f32").numpy(), expected[0])
    assert set(used) == {"with_plain_weights"}


@pytest.mark.parametrize("name", ["sm_80", "sm_90a", *(["cuda"] if "cuda" in DEVICES else [])])
def test_planes_of_many_tiles(name):
    device = cubec.device(name) if name == "cuda" else cubec.device("interp", arch=name)
    check(device, BF16, cubec.QuantScheme("q4", (1, 128)), 11, columns=(16 * 13 - 5) * device.processors, depth=256)


def test_scales_of_a_wrong_type_are_refused_as_in_any_view():
    weights = cubec.quantized(np.ones((4, 4), "u4"), np.ones(1, "i1"), cubec.QuantScheme("q4"))
    with pytest.raises(cubec.LaunchError, match="hold i8, and must hold f32"):
        ops.matmul(np.ones((1, 32), "f4"), weights.T, device="interp")


def test_byte_scales_mean_what_the_scheme_says(device):
    """Each value is 1, and the bytes are 0.5, 3, 448 and 2**-9 in e4m3."""
    gpu, scheme = cubec.device(device), cubec.QuantScheme("e2m1", (1, 16), "e4m3")
    words, scales = np.full((2, 4), 0x22222222, "u4"), np.array([[0x30, 0x44], [0x7E, 0x01]], "u1")
    q = cubec.quantized(gpu.tensor(words), gpu.tensor(scales), scheme)
    assert ops.matmul(gpu.tensor(np.eye(32, dtype="f4")[15:17]), q.T).numpy().tolist() == [[0.5, 448], [3, 2**-9]]
