"""The memory-bound operations plan and compile for classes of shapes. Nothing here runs a kernel."""

import random

import pytest
from support.recorder import CARD, empty

import cubec
from cubec import ops
from cubec.library.ops import calls
from cubec.runtime.launch import tracer
from cubec.runtime.launch.launcher import Launcher

SCHEME = cubec.QuantScheme("q4", (1, 32))
# Each takes a matrix and a vector as long as its rows.
OPERATIONS = {
    "softmax": lambda x, _: ops.softmax(x),
    "layer_norm": lambda x, weight: ops.layer_norm(x, weight, weight),
    "sum": lambda x, _: ops.sum(x, -1),
    "sum of all": lambda x, _: ops.sum(x),
    "argmax": lambda x, _: ops.argmax(x, -1),
    "cumsum": lambda x, _: ops.cumsum(x, -1),
    "contiguous": lambda x, _: ops.contiguous(x),
    "normal": lambda x, _: ops.normal(x.shape, x.shape[-1] << 30, out=x),
    "quantize": lambda x, _: ops.quantize(x, SCHEME).values,
    "dequantize": lambda x, _: ops.dequantize(ops.quantize(x, SCHEME), out=x),
}


@pytest.fixture
def idle(request, monkeypatch):
    """A device that notes the variant of each launch that is planned, and does no more."""
    monkeypatch.setattr(calls, "_tracers", {})
    try:
        model = CARD if request.param == "cuda" else cubec.device("wgpu")
    except cubec.DeviceError as error:
        pytest.skip(str(error))
    # `copy.copy` would give the very same device.
    vars(device := object.__new__(type(model))).update(vars(model))
    if request.param == "wgpu as a GPU":
        device.is_cpu = False
    device.planned = []
    device.prepare, device.run = device.planned.append, lambda launch: None
    return device


@pytest.mark.parametrize(
    ("idle", "dtype"),
    [("cuda", "f32"), ("cuda", "bf16"), ("wgpu", "bf16"), ("wgpu as a GPU", "f32")],
    indirect=["idle"],
)
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "sum", "sum of all"])
def test_all_short_lengths_take_few_variants(idle, name, dtype):
    memory, weights = idle.empty(8000 * 4096, dtype), idle.empty(4096, dtype)
    for rows in 1, 1500, 8000:
        idle.planned.clear()
        calls._tracers.clear()
        # Steps of five meet every remainder of a line. benchmarks/variants.py takes each length.
        for length in *range(1, 600), *range(601, 4097, 5):
            OPERATIONS[name](memory[: rows * length].reshape(rows, length), weights[:length])
        assert 0 < len(set(idle.planned)) <= 16
        assert len(idle.planned) <= 48


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_new_shape_in_a_class_plans_nothing(name, monkeypatch):
    monkeypatch.setattr(calls, "_tracers", {})
    OPERATIONS[name](empty(40, 2048), empty(2048))
    monkeypatch.delattr(Launcher, "launch")
    for rows, length in (3, 2048), (50, 1984), (41, 1600):
        rows = 39 if name == "sum of all" else rows * 10
        assert CARD.trace(OPERATIONS[name], [empty(rows, length), empty(length)])[1]


def strided(draw):
    """Of rank 3, as a part of a larger array, with its axes in any order."""
    shape = [draw.choice([1, 2, draw.randint(3, 9)]), draw.choice([1, 8, draw.randint(2, 40)])]
    shape.append(draw.choice([1, draw.randint(2, 60), 8 * draw.randint(100, 128), draw.randint(60_000, 70_000)]))
    gap, skipped = draw.choice([0, 0, 0, 3, 8]), draw.choice([0, 0, 0, 1, 8])
    x = empty(*shape[:2], shape[2] + gap, skipped=skipped)[:, :, : shape[2]]
    return x.transpose(*draw.choice([(0, 1, 2), (0, 1, 2), (1, 0, 2), (0, 2, 1)]))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_trace_launches_what_plain_numbers_would(name, monkeypatch):
    def refuse(*_):
        raise tracer.UntraceableError

    monkeypatch.setattr(calls, "_tracers", {})
    draw = random.Random(name)
    cases = [(x := strided(draw), empty(x.shape[-1])) for _ in range(36)]
    traced = [CARD.trace(OPERATIONS[name], case) for case in cases * 2]
    monkeypatch.setattr(calls, "_tracers", {})
    monkeypatch.setattr(tracer, "Reader", refuse)
    assert traced == [CARD.trace(OPERATIONS[name], case) for case in cases] * 2
