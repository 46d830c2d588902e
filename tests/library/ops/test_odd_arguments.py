"""Odd arguments to the ops, the layouts and the views raise an error that names the parameter."""

import numpy as np
import pytest

import cubec
from cubec import QuantScheme, layout, ops

X, IMAGE, SCHEME = np.ones((2, 8), "f4"), np.ones((1, 1, 2, 2), "f4"), QuantScheme("q4", (1, 8))
WORDS, SCALES = np.ones((2, 1), "u4"), np.ones((2, 1), "f4")
ODD = [10**5000, -(10**400), float("nan"), 1j, "odd", b"\1\1", [[1], [1, 2]], (1, 10**5000), range(10**30), np.ndarray]
ARRAYS = [np.ones(2), np.ones((1, 1), int), cubec.device("interp").zeros(1, "f32")]

# Each function with arguments that are right. Those that are no arrays are given odd arrays too.
CALLS = [
    (ops.sum, {"x": X, "axis": 0, "keepdims": True, "out": X[:1].copy()}),
    (ops.softmax, {"x": X, "axis": 0}),
    (ops.layer_norm, {"x": X, "weight": X[0], "bias": X[0], "eps": 1.0}),
    (ops.sort, {"x": X, "axis": 0, "descending": True}),
    (ops.topk, {"x": X, "k": 1, "axis": 0}),
    (ops.compress, {"condition": X[0], "x": X, "axis": 1}),
    (ops.uniform, {"shape": 2, "seed": 1, "dtype": "f32"}),
    (ops.matmul, {"a": X, "b": X.T, "bias": X[0, :2], "activation": "relu", "dtype": "f32", "tf32": True}),
    (ops.einsum, {"equation": "ij,ij", "a": X, "b": X}),
    (ops.conv2d, {"x": IMAGE, "w": IMAGE, "stride": 1, "padding": 0, "dilation": 1}),
    (ops.attention, {"q": X, "k": X, "v": X, "causal": True, "scale": 1.0, "key_length": 1}),
    (ops.quantize, {"x": X, "scheme": SCHEME}),
    (ops.dequantize, {"q": cubec.quantized(WORDS, SCALES, SCHEME), "dtype": "f32"}),
    (QuantScheme, {"format": "q4", "block": 8, "scale": "f16"}),
    (cubec.quantized, {"values": WORDS, "scales": SCALES, "scheme": SCHEME, "columns": 8}),
    (cubec.tensor_map, {"tensor": X, "box": (2, 8), "swizzle": 32}),
    (cubec.view, {"buffer": X}),
    (layout.strided, {"shape": 2, "strides": 1, "offset": 0}),
    (layout.tiled, {"shape": 4, "tile": 2}),
    (layout.swizzled, {"length": 64, "bits": 1, "base": 1, "shift": 1}),
    (layout.permuted, {"source_shape": (2, 2), "axes": (1, 0)}),
    (layout.broadcast, {"source_shape": 1, "shape": 2}),
    (layout.slice, {"origin": 0, "shape": 2, "step": 1}),
    (layout.padded, {"source_shape": 2, "before": 1, "after": 1, "mode": "zero"}),
    (layout.im2col, {"source_shape": (1, 4, 4, 2), "kernel": 2, "stride": 1, "padding": 0, "dilation": 1}),
    (layout.linear, {"tensor": X}),
    (layout.divisor, {"value": 3}),
]


@pytest.mark.parametrize("function, arguments", CALLS, ids=[function.__name__ for function, _ in CALLS])
def test_an_odd_argument_is_named(function, arguments):
    where = {"device": "interp"} if function.__name__ in ops.__all__ else {}
    for name, right in arguments.items():
        for odd in ODD if isinstance(right, np.ndarray) else ODD + ARRAYS:
            with pytest.raises(cubec.Error, match=f"`{name}`"):
                function(**arguments | {name: odd}, **where)


def test_a_remembered_call_does_not_take_an_equal_value_of_another_type(fast_device):
    x = cubec.device(fast_device).tensor(X)
    for function, name, right, odd in [
        (lambda **named: ops.sum(x, **named), "axis", (0, 1), (False, 1.0)),
        (lambda **named: ops.sum(x, **named), "keepdims", True, 1.0),
        (lambda **named: ops.matmul(x, x.T, **named), "tf32", False, 0.0),
    ]:
        function(**{name: right})
        with pytest.raises(cubec.LaunchError, match=f"`{name}`"):
            function(**{name: odd})


def test_an_overlap_is_refused_in_the_names_of_the_call():
    gpu = cubec.device("interp")
    x = gpu.tensor(X[0])
    q = ops.quantize(x, QuantScheme("q8", 1))
    for name, call in [
        ("x", lambda: ops.quantize(q.scales, q.scheme, out=q)),
        ("q", lambda: ops.dequantize(q, out=q.scales)),
        ("weight", lambda: ops.rms_norm(x, x, out=x)),
    ]:
        with pytest.raises(cubec.LaunchError, match=f"`out` is the same memory as `{name}`"):
            call()
