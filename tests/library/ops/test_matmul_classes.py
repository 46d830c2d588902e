"""Matmul, einsum and conv2d plan for a class of shapes, and compile few kernels. The devices here run nothing."""

import random
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from support.recorder import CARD, Recorder, empty

import cubec
from cubec import ops
from cubec.compiler import abi
from cubec.compiler.host import geometry, tracing
from cubec.compiler.targets import default_target
from cubec.library.ops import calls
from cubec.library.ops.matmul import boxes, choices
from cubec.library.ops.matmul.contraction_launches import Multiplication
from cubec.runtime.autotune import keys, store
from cubec.runtime.devices.variant import Variant
from cubec.runtime.launch.launcher import Launcher
from cubec.runtime.launch.tracer import Tracer

Q4 = cubec.QuantScheme("q4", (1, 128))
# The cost model rounds to multiples of 32. Below each, these have every width of line.
LENGTHS = sorted({*range(1, 65), *(top - less for top in range(64, 4097, 32) for less in (0, 1, 2, 4, 8))})


@pytest.fixture(autouse=True)
def fresh_traces(monkeypatch):
    monkeypatch.setattr(calls, "_tracers", {})


@pytest.fixture
def planned(monkeypatch):
    """Grows by one whenever a planner runs."""
    runs, run = [], calls._planned
    monkeypatch.setattr(calls, "_planned", lambda *given: runs.append(None) or run(*given))
    return runs


@pytest.fixture
def noted(monkeypatch):
    """For each launch: its variant, which is not compiled, and every number that it is given."""

    def launch(self, positional, named, options):
        given, key = self.adapted(positional, named, options)
        plan = self.plan(given, key, options, self.device(given, options).target)
        addresses = [each.region.address for each in plan.buffers]
        tracing.effect(lambda *launch: CARD.launches.append(launch), plan.variant, *addresses, *plan.inputs)

    monkeypatch.setattr(Launcher, "launch", launch)
    monkeypatch.setattr(Variant, "plan", abi.Plan("cubes", (1, 1, 1), [], (), ""))
    monkeypatch.setattr(geometry, "work_out", lambda *_: geometry.Geometry((1, 1, 1), 1, (), (1, 1, 1), False, False))
    return CARD.launches


def webgpu(is_cpu):
    device = Recorder()
    device.target = replace(default_target("wgsl"), shared_bytes=32768, max_cube_dim=1024, has_pointers=True)
    device.is_cpu, device.processors = is_cpu, 4 if is_cpu else 64
    return device


@pytest.mark.parametrize(
    "device, dtype",
    [(CARD, "bf16"), (CARD, "f32"), (webgpu(False), "f32"), (webgpu(True), "f32")],
    ids=["cuda bf16", "cuda f32", "wgpu", "wgpu on a cpu"],
)
def test_a_sweep_takes_at_most_16_variants(device, dtype, noted, planned):
    def counts(operands):
        noted.clear(), planned.clear()
        for length in LENGTHS:
            ops.matmul(*operands(length))
        return len({launch[0] for launch in noted}), len(planned)

    def array(*shape, dtype=dtype):
        return device.empty(shape, dtype)

    found = {"all": counts(lambda x: (array(x, x), array(x, x)))}
    for size in 256, 1024, 4096:
        q = cubec.quantized(array(size, size // 8, dtype="u32"), array(size, size // 128, dtype="f32"), Q4)
        found["m", size] = counts(lambda x, size=size: (array(x, size), array(size, size)))
        found["n", size] = counts(lambda x, size=size: (array(size, size), array(size, x)))
        found["k", size] = counts(lambda x, size=size: (array(size, x), array(x, size)))
        found["q4", size] = counts(lambda x, size=size, q=q: (array(x, size), q.T))
    assert all(1 <= kernels <= 16 and plans <= 24 for kernels, plans in found.values()), found


def channels_last(images, channels, height, width):
    return empty(images, height, width, channels).transpose(0, 3, 1, 2)


def weights(n, k):
    return cubec.quantized(empty(n, k // 8, dtype="u32"), empty(n, k // 128, dtype="f32"), Q4).T


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.matmul(empty(x, 128), empty(128, 128).T, empty(128), "gelu"),
        lambda x: ops.matmul(empty(64, 64 * x), empty(64 * x, 64)),
        lambda x: ops.matmul(empty(x, 256), weights(x + 1 & -2, 256)),
        lambda x: ops.einsum("bqd,bkd->bqk", empty(2, x, 64), empty(2, 64, 64)),
        lambda x: ops.conv2d(channels_last(1, 16, 4, x), channels_last(16, 16, 3, 3), padding=1),
    ],
    ids=["linear", "split", "q4", "einsum", "conv2d"],
)
def test_a_new_shape_of_a_class_plans_nothing(call, planned):
    for length in 296, 304, 312:
        call(length)
    assert len(planned) == 1


def test_one_row_against_quantized_weights_shares_the_trace_of_a_few(planned):
    for rows in 4, 1, 7:
        ops.matmul(empty(rows, 256), weights(256, 256))
    assert len(planned) == 1


def strewn(chance, *shape):
    """With its axes in any order, and perhaps with gaps between its rows or an address that is not aligned."""
    order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.3 else list(range(len(shape)))
    *outer, last = (shape[axis] for axis in order)
    stored = empty(*outer, last + chance.choice([0, 0, 0, 8, 3]), skipped=chance.choice([0, 0, 0, 8, 1]))
    return stored[..., :last].transpose(*np.argsort(order).tolist())


def random_call(chance):
    m, n, k = (chance.choice([1, 8 * chance.randint(1, 200), 8 * chance.randint(1, 200), 70]) for _ in range(3))
    match chance.randrange(6):
        case 0:
            given = strewn(chance, 3, m, k), strewn(chance, 3, n, k)
            return lambda a, b: ops.einsum("bmk,bnk->bmn", a, b), given
        case 1:
            given = channels_last(2, 64, chance.randint(3, 40), m), channels_last(n, 64, 3, 3)
            return lambda x, w: ops.conv2d(x, w, padding=1), given
        case 2:
            q = weights(n, 256)
            return lambda x, *_: ops.matmul(x, q), (strewn(chance, m, 256), q.source.values, q.source.scales)
    return ops.matmul, (strewn(chance, m, k), strewn(chance, k, n), strewn(chance, n))


def test_a_trace_launches_what_a_fresh_plan_would(monkeypatch, noted, planned):
    chance = random.Random(0)
    cases = [random_call(chance) for _ in range(150)]
    traced = [CARD.trace(*case) for case in cases]
    assert len(planned) < 0.9 * len(cases)
    calls._tracers.clear()
    monkeypatch.setattr(Tracer, "_trace", lambda self, given, keep: self._untraced(given))
    for case, expected in zip(cases, traced, strict=True):
        assert CARD.trace(*case) == expected


def test_one_trace_gives_right_products_of_other_sizes(device, planned):
    device, chance = cubec.device(device), np.random.default_rng(0)
    for m, n, k in (9, 11, 13), (11, 13, 15), (10, 15, 9):
        a, b, bias = (chance.integers(-3, 4, shape).astype("f4") for shape in [(m, k), (k, n), (n,)])
        assert (ops.matmul(*map(device.tensor, (a, b, bias))).numpy() == a @ b + bias).all()
    # The interpreter's launches are not traced.
    assert len(planned) == (3 if device.api == "interp" else 1)


def test_boxes_overhang_least():
    chance = random.Random(0)
    for _ in range(300):
        extents, narrowest = [chance.randint(1, 70) for _ in range(3)], chance.choice([1, 64])
        sides = [1 << power for power in range(8)]
        every = [(a, b, 128 // (a * b)) for a in sides for b in sides if a * b * narrowest <= 128]
        costs = {box: prod(-(-extent // side) for extent, side in zip(extents, box, strict=True)) for box in every}
        assert boxes.fitted(extents, 128, narrowest) == min(every, key=lambda box: (costs[box], -box[2], -box[1]))


@pytest.fixture
def tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "folder", lambda: tmp_path)
    earlier = cubec.tuning.configure(mode="all", seconds=0.0, progress=False)
    yield
    cubec.tuning.configure(**earlier)


@pytest.fixture
def launched(monkeypatch):
    """The choice of each planned call."""
    found, choose = [], Multiplication.chosen
    monkeypatch.setattr(Multiplication, "chosen", lambda self: found.append(choose(self)) or found[-1])
    return found


def test_tuning_runs_outside_the_trace(tuning, launched, planned):
    device, chance = cubec.device("interp"), np.random.default_rng(0)
    for rows in 11, 11, 13:
        a, b = (chance.integers(-2, 3, shape).astype("f4") for shape in [(rows, 8), (8, 12)])
        assert (ops.matmul(device.tensor(a), device.tensor(b)).numpy() == a @ b).all()
    (result,) = cubec.tuning.results("matmul")
    assert result.key == (1, 16, 16, 8, "f32", "f32", "Registers", "False", "(True, False)", "None")
    assert launched == [result.choice] * len(launched)


def test_a_stored_choice_serves_its_own_sizes_only(tuning, launched, monkeypatch):
    cubec.tuning.configure(mode="on")
    monkeypatch.setattr(keys, "_toolchain", lambda device: "any")
    key = 1, 512, 128, 128, "bf16", "bf16", "MmaSync", "True", "(True, False)", "None"
    tiling, parts = choices.ranked(
        choices.tilings(CARD, 132, empty(1).region.dtype, "MmaSync", "tma", False), 1, 320, 128, 128, 1, 1
    )[3]
    stored = {**tiling.settings, "splits": parts}
    store.keep(store.Result(*keys.subject("matmul", CARD, key), (store.Trial(stored, store.TIMED),)))

    def call(rows):
        return CARD.trace(ops.matmul, (empty(rows, 128), empty(128, 128)))[1][0][1]

    usual = call(256)
    # During a capture the choice cannot be checked, so it is passed over for that call alone.
    with monkeypatch.context() as capture:
        capture.setattr("cubec.runtime.autotune.settings.is_capturing", lambda *_: True)
        assert call(320) == usual
    monkeypatch.setattr("cubec.runtime.autotune.selection._Verdicts.found_by", lambda *_: store.TIMED)
    assert call(320) != usual and launched[-1] == stored
    assert call(248) == call(520) == usual
