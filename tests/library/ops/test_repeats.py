"""A repeated call of an operation must launch what a first call would, also on a Hopper card that runs nothing."""

import pytest
from support.recorder import CARD, empty

import cubec
from cubec import ops
from cubec.library.ops import calls
from cubec.runtime.launch.launcher import Launcher


def with_weights(x, values, scales):
    return ops.matmul(x, cubec.quantized(values, scales, cubec.QuantScheme("q4", (1, 128))).T)


def weights():
    return empty(2048, 128, dtype="u32"), empty(2048, 8, dtype="f32")


# The call, its arguments on each turn, and its kernels.
CASES = {
    "matmul": (
        lambda a, b, bias, out: ops.matmul(a, b, bias, "relu", out=out),
        lambda turn: [empty(64, 16384), empty(16384, 128), empty(128), empty(128, 64).T],
        "pipelined add_parts",
    ),
    "few rows": (with_weights, lambda turn: [empty(16, 1024), *weights()], "on_tensor_cores"),
    "many rows": (with_weights, lambda turn: [empty(2048, 1024), *weights()], "in_stages"),
    "attention": (
        lambda q, k, v, length: ops.attention(q, k, v, True, key_length=length),
        lambda turn: [empty(8, 1, 128), empty(2, 4096, 128), empty(2, 4096, 128), 100 + turn],
        "pipelined merge",
    ),
    "einsum": (
        lambda a, b: ops.einsum("ij,ij->i", a, b),
        lambda turn: [empty(32, 100_000), empty(32, 100_000)],
        "dots reduce",
    ),
    "conv2d": (
        lambda x, w: ops.conv2d(x, w, padding=1),
        lambda turn: [empty(8, 64, 32, 32), empty(128, 64, 3, 3)],
        "transpose transpose pipelined",
    ),
    "layer_norm": (
        ops.layer_norm,
        lambda turn: [empty(1025, 4097), empty(4097), empty(4097, skipped=1)],
        "shifted_copies shifted_copies ragged",
    ),
    "argmax": (ops.argmax, lambda turn: [empty(300, 3000)[:, 1:]], "copy reduce reduce"),
    "cumsum": (lambda x: ops.cumsum(x, out=x), lambda turn: [empty(1 << 22)], "clear in_one_pass"),
    "sort": (ops.sort, lambda turn: [empty(3, 100_000)], "clear count_digits distribute distribute"),
    "topk": (
        lambda x, k: ops.topk(x, k)[1],
        lambda turn: [empty(256, 128256), 50 + turn],
        "chunk_maxima select_rows select_rows sort_rows",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_repeat_plans_nothing_and_launches_the_same(name, monkeypatch):
    call, arguments, kernels = CASES[name]
    first, second = arguments(0), arguments(1)
    planned = CARD.trace(call, second)
    assert [launch[0].removesuffix("_kernel") for launch in planned[1]] == kernels.split()
    monkeypatch.setattr(calls, "_tracers", {})
    call(*first)
    monkeypatch.delattr(Launcher, "launch")
    assert CARD.trace(call, second) == planned


def test_a_call_that_differs_is_no_repeat():
    x, weight, out = empty(8, 64), empty(64), empty(8, 64)
    variants = [
        (x, weight, 1e-6, out),
        (x, weight, 1e-3, out),
        (x, weight, 1e-6, x),
        (x, weight, 1e-6, None),
        (x, weight, 1e-6, empty(8, 128)[:, :64]),
        (x, empty(64, dtype="f16"), 1e-6, out),
        (empty(8, 64, skipped=1), weight, 1e-6, out),
    ]

    def trace(variant):
        return CARD.trace(lambda x, weight, eps, out: ops.rms_norm(x, weight, eps, out=out), variant)

    warm = [trace(variant) for variant in variants * 2]
    for variant, first, second in zip(variants, warm, warm[len(variants) :], strict=False):
        calls._tracers.clear()
        assert trace(variant) == first == second
