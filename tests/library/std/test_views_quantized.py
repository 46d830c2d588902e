"""Quantized views, `ops.quantize` and `ops.dequantize`, against values decoded by NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubec
from cubec import QuantScheme, layout, ops

SMALL_FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
SCALES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "e8m0": np.uint8}
SCALES["e4m3"] = ml_dtypes.float8_e4m3fn
# Every format, and between them every scale type and kind of block.
SCHEMES = {
    "q8": ((7, 96), (1, 32), "bf16"),
    "q4": ((5, 64), (32,), "f32"),
    "q2": ((3, 5, 37), (2, 2, 8), "f16"),
    "q8s": ((9, 50), (4, 3), "e8m0"),
    "q4s": ((601,), None, "f16"),
    "q2s": ((4, 8), (100, 100), "f32"),
    "e4m3": ((40, 48), (32, 32), "f32"),
    "e5m2": ((6, 20), None, "bf16"),
    "e2m1": ((4, 64), (1, 32), "e8m0"),
}


def table(format_):
    """The value of each field."""
    if format_ in SMALL_FLOATS:
        return np.arange(16 if format_ == "e2m1" else 256, dtype="u1").view(SMALL_FLOATS[format_]).astype("f4")
    half = 2 ** (int(format_[1]) - 1)
    return np.r_[0:half, -half:0].astype("f4")


def fields(words, scheme, columns=None):
    bits = 32 // scheme.per_word
    codes = words[..., None] >> np.arange(0, 32, bits, dtype="u4") & (2**bits - 1)
    return table(scheme.format)[codes.reshape(*words.shape[:-1], -1)[..., :columns]]


def block_numbers(shape, scheme):
    block = scheme.block_for(len(shape)) or shape
    which = np.indices(shape) // np.reshape(block, (-1,) + (1,) * len(shape))
    return np.ravel_multi_index(tuple(which), [-(-extent // each) for extent, each in zip(shape, block, strict=True)])


def spread(scales, shape, scheme):
    exact = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
    return exact.astype("f4").ravel()[block_numbers(shape, scheme)]


def decoded(words, scales, scheme, columns=None):
    values = fields(words, scheme, columns)
    return values * spread(scales, values.shape, scheme)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype("f4")


def check_quantized(q, x):
    """The scales fit the blocks, and each value is the nearest for its scale as stored."""
    scheme, allowed = q.scheme, table(q.scheme.format)
    words, stored = np.asarray(q.values), np.asarray(q.scales)
    assert (q.shape, stored.dtype, stored.shape) == (x.shape, SCALES[scheme.scale], scheme.scales_shape(x.shape))
    allowed = allowed[np.isfinite(allowed)].astype("f8")
    blocks, scales, largest = block_numbers(x.shape, scheme), spread(stored, x.shape, scheme), np.zeros(stored.size)
    np.maximum.at(largest, blocks, np.abs(x.astype("f8")))
    ideal = largest[blocks] / allowed.max()
    if scheme.scale == "e8m0":
        assert_array_equal(scales, 2 ** np.ceil(np.log2(ideal)))
    else:
        # A device's division may be a few units in the last place off.
        limits = ml_dtypes.finfo(SCALES[scheme.scale])
        assert_allclose(scales, ideal, rtol=float(limits.eps) / 2 + 4e-7, atol=float(limits.smallest_subnormal))
    ratio = x.astype("f8") / scales
    nearest = np.abs(ratio[..., None] - allowed).min(-1)
    assert (np.abs(fields(words, scheme, x.shape[-1]) - ratio) <= nearest + np.abs(ratio) * 1e-6).all()


@pytest.mark.parametrize("format_", SCHEMES)
@pytest.mark.in_turn
def test_each_format_is_written_and_read(device, format_):
    shape, block, scale = SCHEMES[format_]
    x, scheme = normal(*shape), QuantScheme(format_, block, scale)
    q = ops.quantize(x, scheme, device=device)
    check_quantized(q, x)
    # Every field, also those that `quantize` never gives.
    q.values[...] = np.resize(np.arange(256, dtype="u1"), q.values.nbytes).view("u4").reshape(q.values.shape)
    assert_array_equal(ops.dequantize(q, device=device), decoded(q.values, q.scales, scheme, shape[-1]))


def test_ties_go_to_even(device):
    x = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6] * 8], "f4")
    q = ops.quantize(x, QuantScheme("e2m1", (1, 32), "e8m0"), device=device)
    assert_array_equal(decoded(q.values, q.scales, q.scheme), x.astype(ml_dtypes.float4_e2m1fn).astype("f4"))


@pytest.mark.parametrize("scale", ["f16", "e8m0"])
@pytest.mark.in_turn
def test_zeros_stay_zeros_and_nothing_else_becomes_a_wrong_number(device, scale):
    x = normal(7, 32)
    x[0], x[1, 3], x[2, 31], x[3, 0] = 0, np.nan, -np.inf, 8e6
    x[4] *= 3e-6
    x[5] *= 1e-20
    q = ops.quantize(x, QuantScheme("q8", (1, 32), scale), device=device)
    result, lost = ops.dequantize(q, device=device), [1, 2]
    assert not result[0].any()
    assert np.isnan(result[lost]).all()
    error = np.abs(result - x) - spread(q.scales, x.shape, q.scheme) * 0.5001
    assert (np.delete(error, lost, 0) <= 0).all()


def check_ends(device, source, format_, scale):
    """Blocks whose largest magnitudes run up to the largest of their type."""
    top = min(float(ml_dtypes.finfo(source).max), 3.4e38)
    peaks = top * np.array([1, 0.999, 0.96, 0.9, 0.77, 0.6])
    x = (peaks[:, None] * [1, -1, 0.99, -0.98, 0.4, -0.2, 0.01, 0]).astype(source)
    q = ops.quantize(x, QuantScheme(format_, (1, 8), scale), device=device)
    assert np.isfinite(ops.dequantize(q, source, device=device).astype("f4")).all()
    # Each value is the nearest of those that its scale offers and its type holds.
    offered = table(format_)[np.isfinite(table(format_))].astype("f8") * spread(q.scales, x.shape, q.scheme)[..., None]
    offered[np.abs(offered) > float(ml_dtypes.finfo(source).max)] = 0
    nearest = np.abs(offered - x.astype("f8")[..., None]).min(-1)
    error = np.abs(decoded(q.values, q.scales, q.scheme, 8) - x.astype("f8"))
    if not format_.endswith("s"):
        assert (error <= nearest + top * 1e-6).all()
    step = {"q8": 1 / 60, "q4": 1 / 7, "q2": 0.51, "e4": 1 / 15, "e5": 1 / 7, "e2": 1 / 3}[format_[:2]]
    assert (error[:, :2] <= step * peaks[:, None]).all()


@pytest.mark.parametrize(
    "source, format_, scale",
    [
        ("f2", "q8", "f16"),
        ("f2", "q8", "bf16"),
        ("f2", "e2m1", "e8m0"),
        ("f2", "q2", "e8m0"),
        ("f2", "e4m3", "e8m0"),
        ("f4", "q4", "e8m0"),
        ("f4", "q8", "f32"),
        ("f4", "q2s", "bf16"),
        (ml_dtypes.bfloat16, "e5m2", "e8m0"),
        (ml_dtypes.float8_e4m3fn, "q4", "e4m3"),
    ],
)
@pytest.mark.in_turn
def test_finite_values_read_back_finite(device, source, format_, scale):
    check_ends(device, source, format_, scale)


@pytest.mark.parametrize(
    "value, dtype, scale, words",
    [
        (1e6, "f4", "f16", 'above 458528, out of the range of q4 with f16 scales; use `scale="bf16"`'),
        (-4000, "f2", "e4m3", "above 3136"),
        (1e-9, "f4", "f16", "below 2.98"),
        (1e300, "f8", "f32", "above 3.4.*rescale `x`"),
        (1e-300, "f8", "e8m0", "below.*rescale `x`"),
    ],
)
def test_what_no_scale_can_hold_is_refused_and_nothing_is_written(device, value, dtype, scale, words):
    gpu, scheme, x = cubec.device(device), QuantScheme("q4", (1, 8), scale), np.zeros((300, 8), dtype)
    if dtype == "f8" and "f64" not in gpu.features:
        pytest.skip("the device has no f64")
    x[0, 0], x[299, 5] = np.inf, value
    out = ops.quantize(gpu.tensor(np.ones_like(x)), scheme)
    before = out.values.numpy(), out.scales.numpy()
    # The refused call is then a repeat.
    ops.quantize(gpu.tensor(np.ones_like(x)), scheme, out=out)
    with pytest.raises(cubec.LaunchError, match=words):
        ops.quantize(gpu.tensor(x), scheme, out=out)
    assert (out.values.numpy() == before[0]).all()
    assert (out.scales.numpy() == before[1]).all()


@pytest.mark.parametrize("size, scale, step", [(1e-6, "f16", 2**-24), (0.02, "e4m3", 2**-9), (0, "f16", 0)])
def test_small_values_get_the_least_scale(device, size, scale, step):
    x = normal(4, 32) * np.float32(size)
    q = ops.quantize(x, QuantScheme("q8", (1, 32), scale), device=device)
    assert np.abs(ops.dequantize(q, device=device) - x).max() <= step / 2


@pytest.mark.parametrize("dtype, scale", [("f4", "f32"), ("f4", "bf16"), ("f4", "e8m0"), ("f2", "f16")])
def test_scales_with_room_for_any_value_do_not_wait(dtype, scale, monkeypatch):
    gpu = cubec.device("interp")
    monkeypatch.setattr(type(gpu), "read", lambda *_: pytest.fail("it read from the device"))
    assert ops.quantize(gpu.tensor(np.ones((2, 8), dtype)), QuantScheme("q2", (1, 8), scale)).shape == (2, 8)


def test_a_subnormal_scale_keeps_small_values(device):
    x = normal(2, 32) * np.float32(1e-37)
    error = np.abs(ops.dequantize(ops.quantize(x, QuantScheme("q8", (1, 32)), device=device), device=device) - x)
    assert error.max() <= (2**-126 if device == "wgpu" else np.abs(x).max() / 253)


def test_byte_scales_mean_what_the_scheme_says(device):
    gpu, words = cubec.device(device), np.random.default_rng(3).integers(0, 2**32, (2, 4), "u4")
    scales = np.array([[0.5, 3], [448, 2**-9]], SCALES["e4m3"])
    scheme, as_bytes = QuantScheme("e2m1", (1, 16), "e4m3"), scales.view("u1")
    expected = decoded(words, scales, scheme)
    for given in scales, as_bytes, gpu.tensor(as_bytes), cubec.view(as_bytes, layout.slice(0, (2, 2))):
        q = cubec.quantized(gpu.tensor(words), given, scheme)
        assert_array_equal(ops.dequantize(q).numpy(), expected)


def test_scales_of_the_type_e8m0_need_no_word_in_the_scheme():
    q = cubec.quantized(np.ones((1, 1), "u4"), np.array([4], ml_dtypes.float8_e8m0fnu), QuantScheme("q8"))
    assert ops.dequantize(cubec.quantized(q.values, q.scales, q.scheme), device="interp").tolist() == [[4, 0, 0, 0]]


def test_device_tensors_with_any_strides(device):
    gpu, scheme = cubec.device(device), QuantScheme("q4", (1, 32))
    x = normal(128, 6).astype(ml_dtypes.bfloat16)
    q = ops.quantize(gpu.tensor(x)[::2].T, scheme)
    assert isinstance(q.values, cubec.Tensor)
    check_quantized(q, x[::2].T)
    expected = decoded(q.values.numpy(), q.scales.numpy(), scheme)
    assert_array_equal(ops.dequantize(q, "bf16").numpy(), expected.astype(x.dtype))
    whole = gpu.zeros((64, 8), "f16")
    part = whole[:, 1:7]
    assert ops.dequantize(q.T, out=part) is part
    assert_array_equal(whole.numpy(), np.pad(expected.T.astype("f2"), ((0, 0), (1, 1))))


def test_quantizing_into_given_arrays(device):
    x, scheme = normal(5, 64), QuantScheme("q4", (32,))
    out = cubec.quantized(np.zeros((8, 5), "u4").T, np.zeros((5, 2), "f4")[::-1], scheme)
    assert ops.quantize(x, scheme, device=device, out=out) is out
    check_quantized(out, x)


def test_one_scale_for_many_values(device):
    x = normal(70_001)
    x[-1] = -9
    check_quantized(ops.quantize(x, QuantScheme("q4s", None, "f16"), device=device), x)


@pytest.mark.parametrize(("shape", "block"), [((0, 64), (32,)), ((5, 0), (32,)), ((0,), None)])
def test_nothing_to_quantize(device, shape, block):
    scheme = QuantScheme("q4" if block else "q4s", block, "f32" if block else "f16")
    q = ops.quantize(np.zeros(shape, "f4"), scheme, device=device)
    assert ops.dequantize(q, device=device).shape == shape


def test_values_and_scales_are_views_of_their_own(device):
    scheme, words = QuantScheme("q4", (2, 16)), np.random.default_rng(2).integers(0, 2**32, (6, 4), "u4")
    tiles, scales = words.reshape(2, 3, 2, 2).transpose(0, 2, 1, 3).ravel(), np.array([0.5, -3], "f2")
    values = cubec.view(tiles, layout.tiled((6, 4), (3, 2)))
    q = cubec.quantized(values, cubec.view(scales, layout.broadcast(2, (3, 2))), scheme, columns=29)
    expected = decoded(words, np.tile(scales, (3, 1)), scheme, 29)
    bordered = cubec.view(q, layout.padded(q.shape, 1))
    assert_array_equal(ops.dequantize(bordered, device=device), np.pad(expected, 1))


WORDS, ONES = np.zeros((4, 2), "u4"), np.ones((4, 2), "f4")
EIGHTS = QuantScheme("q4", (1, 8))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: QuantScheme("q3"), "not a quantized format"),
        (lambda: QuantScheme("q4", scale="f64"), "not a quantized scale type"),
        (lambda: QuantScheme("q4", (1, 0)), "`block` must be a whole number from 1"),
        (lambda: QuantScheme("q4", (1, 2**32)), "`block` must be below"),
        (lambda: cubec.quantized(WORDS, ONES.T, EIGHTS), r"`scales` has the shape \(2, 4\).*need the shape \(4, 2\)"),
        (lambda: cubec.quantized(WORDS, ONES, QuantScheme("q4")), "need one scale"),
        (lambda: cubec.quantized(WORDS, ONES, QuantScheme("q4", (1, 1, 8))), "more axes"),
        (lambda: cubec.quantized(WORDS, ONES, EIGHTS, columns=8), "do not fill rows of 2 words"),
        (lambda: cubec.quantized(WORDS, ONES, "q4"), "`scheme` must be"),
        (lambda: cubec.quantized(WORDS, ONES.astype("u1"), EIGHTS), 'holds bytes.*is f32.*`scale="e8m0"`'),
        (lambda: cubec.quantized([1], ONES, EIGHTS), "`values` must be an array"),
        (lambda: ops.dequantize(cubec.quantized(ONES, ONES, EIGHTS), device="interp"), "hold f32, and must hold u32"),
        (lambda: ops.dequantize(cubec.quantized(WORDS, WORDS, EIGHTS), device="interp"), "scales of `q` hold u32"),
        (lambda: ops.dequantize(cubec.quantized(WORDS, ONES, EIGHTS), "i32"), "gives floats, not i32"),
        (lambda: ops.dequantize(cubec.quantized(WORDS, ONES, EIGHTS), device="interp", out=ONES), "`out` must hold"),
        (lambda: ops.dequantize(ONES), "`q` must come from"),
        (lambda: ops.quantize(WORDS, EIGHTS), "`x` must hold floats"),
        (lambda: ops.quantize(np.ones((), "f4"), EIGHTS), "at least one axis"),
        (lambda: ops.quantize(ONES, EIGHTS, out=ONES), "`out` must be a quantized view"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(cubec.LaunchError, match=cause):
        call()
