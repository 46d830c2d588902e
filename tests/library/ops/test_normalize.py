"""`softmax`, `rms_norm` and `layer_norm` against their formulas in f64."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ops_cases import BF16, at_each_plane_width, floats, gpu, strided_pairs

import cubec
from cubec import ops
from cubec.library.ops import normalize
from cubec.runtime.interpreter.device import Interpreter

# Half a step of the type, or what summing in it may cost.
TOLERANCES = {"bfloat16": 2**-8 + 1e-5, "float16": 2**-11 + 1e-5, "float32": 1e-5, "float64": 1e-13}


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def layer_norm(x, weight, bias, eps=1e-5):
    return rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias


def check(formula, x, device="interp"):
    weights = list(floats(2, x.shape[-1], dtype=x.dtype))[: [softmax, rms_norm, layer_norm].index(formula)]
    result = getattr(ops, formula.__name__)(x, *weights, device=device)
    assert result.dtype == x.dtype
    least = 1e-7 * (x.dtype == "f2") if formula is softmax else TOLERANCES["float64" if x.itemsize == 8 else "float32"]
    expected = formula(*(each.astype("f8") for each in (x, *weights)))
    assert_allclose(result.astype("f8"), expected, rtol=TOLERANCES[x.dtype.name], atol=least)


@pytest.mark.parametrize("formula, dtype", [(softmax, "f2"), (rms_norm, BF16), (layer_norm, "f4")])
@pytest.mark.in_turn
def test_they_follow_their_formulas(device, formula, dtype):
    check(formula, floats(3, 7, 776, dtype=dtype), device)


@pytest.mark.parametrize("length, dtype", [(1, "f4"), (5, "f8"), (64, BF16), (1025, BF16), (130, "f4")])
def test_lengths_and_types(length, dtype):
    for formula in softmax, layer_norm:
        check(formula, floats(19, length, dtype=dtype))


@at_each_plane_width
def test_no_race_at_any_plane_width(plane_dim, monkeypatch):
    """The rows are ragged, they are overwritten, and the longest fill the registers and the shared memory."""
    monkeypatch.setattr(normalize, "_FEWEST_SHIFTED_ELEMENTS", 0)
    usual = cubec.device("interp", plane_dim=plane_dim).target
    device = Interpreter(replace(usual, max_cube_dim=128, shared_bytes=24576))
    check(layer_norm, floats(17, 131), device)
    for shape, axis in ((3, 7001), 1), ((70, 6), 0):
        x = device.tensor(host := floats(*shape))
        ops.softmax(x, axis, out=x)
        assert_allclose(x, softmax(host.astype("f8"), axis), rtol=1e-5)


@pytest.mark.parametrize("dtype", [BF16, "f4"])
@pytest.mark.in_turn
def test_rows_at_both_ends_of_their_classes(device, dtype):
    for length in 63, 65, 254, 258, 776, 1023, 1025, 4094:
        check(softmax, floats(5, length, dtype=dtype), device)


def test_softmax_with_masks_large_values_and_nan(device):
    x = floats(6, 4097) * 50
    x[:, 1::2], x[0, :3000] = -np.inf, -np.inf
    x[1] -= 1e30
    x[2], x[3, 8], x[4, 4096] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_allclose(ops.softmax(x, device=device), softmax(x.astype("f8")), rtol=2e-5, atol=1e-30)


def test_a_large_mean_costs_layer_norm_no_more_than_its_rounding(device):
    x, (weight, bias) = floats(3, 7, 776) + 1e4, floats(2, 776)
    assert_allclose(ops.layer_norm(x, weight, bias, device=device), layer_norm(x.astype("f8"), weight, bias), atol=1e-2)


def test_any_strides_and_axis():
    for tensor, host in strided_pairs("interp"):
        for axis in 0, 2, -1:
            assert_allclose(ops.softmax(tensor, axis), softmax(host, axis), rtol=1e-5)
        weight = floats(2 * host.shape[-1])
        result = ops.rms_norm(tensor, tensor.device.tensor(weight)[::2], 0.5)
        assert_allclose(result, rms_norm(host, weight[::2], 0.5), rtol=1e-5)


def test_weights_may_be_absent_or_wider():
    x, bias = floats(4, 16, dtype="f2"), floats(16)
    result = ops.layer_norm(x, None, bias, device="interp")
    assert_allclose(result, layer_norm(x.astype("f8"), 1, bias), rtol=TOLERANCES["float16"])
    for shape in (0, 4), (4, 0):
        assert ops.rms_norm(np.ones(shape, "f4"), None, device="interp").shape == shape


@pytest.mark.parametrize("dtype", [BF16, "f4"])
@pytest.mark.parametrize("shape", [(301, 4096), (1101, 4095), (1101, 4097), (97, 50257), (9, 131072), (2, 1000003)])
def test_large_ones(device, shape, dtype):
    for formula in softmax, layer_norm:
        check(formula, floats(*shape, dtype=dtype), gpu(device))


def test_torch_tensors_repeat(device):
    torch = pytest.importorskip("torch")
    if device not in ("interp", "cuda"):
        pytest.skip("the same path as on the interpreter")
    where = "cuda" if device == "cuda" else "cpu"
    for eps, start in (1e-5, 0), (1e-5, 0), (0.5, 0), (0.5, 1), (0.5, 1):
        x, weight = torch.randn(20, 131, device=where)[start:], torch.randn(131, device=where)
        expected = torch.nn.functional.layer_norm(x, (131,), weight, weight, eps)
        torch.testing.assert_close(ops.layer_norm(x, weight, weight, eps, device=device), expected)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"x": np.ones((3, 4), "i4")}, "`x` must hold floats"),
        ({"x": np.ones((), "f4")}, "no axis"),
        ({"weight": floats(3)}, r"`weight` must have the shape \(4,\)"),
        ({"bias": floats(1, 4)}, "`bias`"),
        ({"eps": -1.0}, "`eps`"),
        ({"eps": "small"}, "`eps`"),
    ],
)
def test_a_wrong_call_is_refused(arguments, words):
    out = np.zeros((3, 4), "f4")
    with pytest.raises(cubec.LaunchError, match=words):
        ops.layer_norm(**{"x": floats(3, 4), "weight": None, "bias": None} | arguments, out=out, device="interp")
    assert_array_equal(out, 0)
