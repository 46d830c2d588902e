"""`cubec.autotune` and `choose` on devices. The clock is made up: each launch moves it on by its candidate's `cost`."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.hip_suite import run_suite

import cubec
from cubec import tuning
from cubec.runtime.arrays.memory import OutOfMemoryError
from cubec.runtime.autotune import scratch, selection, settings, store

SOURCE = """
    trait Op { fn apply(x: f32) -> f32; }
    struct Twice;
    impl Op for Twice { fn apply(x: f32) -> f32 { x * 2.0 } }
    struct Thrice;
    impl Op for Thrice { fn apply(x: f32) -> f32 { x * 3.0 } }
    struct Sum;
    impl Op for Sum { fn apply(x: f32) -> f32 { x + x } }
    struct Ends { source: &Array<f32>, target: &mut Array<f32> }

    #[launch(units = y.lines())]
    #[require(x.elements() == y.elements() && y.elements() % multiple == 0)]
    kernel fn add<T: Numeric>(x: &Array<Line<T>>, y: &mut Array<Line<T>>, comptime cost: u32 = 1,
                              comptime off: u32 = 0, comptime multiple: usize = 1) {
        static_assert(cost < 100, "too dear");
        y[ABSOLUTE_POS] += x[ABSOLUTE_POS] + off as T;
    }
    #[launch(units = out.len())]
    #[require(out.len() % multiple == 0)]
    kernel fn mark(out: &mut Array<u32>, comptime cost: u32, comptime multiple: usize = 1, comptime flag: u32 = 0) {
        out[ABSOLUTE_POS] = cost;
    }
    #[launch(units = n)]
    kernel fn counted(n: u32, rounds: usize, seed: u32, out: &mut Array<u32>, comptime cost: u32) { out[0] = cost; }
    #[launch(units = out.len() / share)]
    kernel fn copy<T: Scalar>(x: &Array<T>, out: &mut Array<T>, comptime cost: u32, comptime share: usize = 1) {
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS];
    }
    #[launch(units = ends.target.len())]
    kernel fn apply<O: Op>(ends: Ends, comptime cost: u32) {
        ends.target[ABSOLUTE_POS] = O::apply(ends.source[ABSOLUTE_POS]);
    }
    #[launch(over = out.shape())]
    kernel fn blend(x: &View<f32, (i32, i32)>, weights: [f32; 2], out: &mut View<f32, (i32, i32)>, comptime cost: u32) {
        out[POS] = out[POS] * weights[0] + x[POS] * weights[1];
    }
    #[launch(units = 1)]
    kernel fn append(count: &mut Array<u32>, list: &mut Array<u32>, comptime cost: u32) {
        list.write_unchecked(count[0] as usize, 7);
        count[0] += 1;
    }
    // Each of these leaves out what does not fill a group of `each`.
    #[launch(units = y.len() / each)]
    kernel fn grouped(x: &Array<f32>, y: &mut Array<f32>, comptime cost: u32, comptime each: usize) {
        for i in 0..each { y[ABSOLUTE_POS * each + i] += x[ABSOLUTE_POS * each + i]; }
    }
    #[launch(units = out.len())]
    kernel fn rows(x: &Tensor<f32>, out: &mut Array<f32>, comptime cost: u32, comptime each: usize) {
        let mut sum = 0.0;
        for i in 0..x.shape(1) / each * each { sum += x[ABSOLUTE_POS, i]; }
        out[ABSOLUTE_POS] = sum;
    }
    #[launch(units = (y.len() - 2) / each)]
    kernel fn interior(y: &mut Array<f32>, comptime cost: u32, comptime each: usize) {
        for i in 0..each { y[1 + ABSOLUTE_POS * each + i] += 1.0; }
    }
    fn count_to(limit: u32) -> u32 { let mut count = 0; for _ in 0..limit { count += 1; } count }
    #[launch(units = 1)]
    kernel fn rounded(a: usize, b: u32, c: (u32, u32), seed: u32, out: &mut Array<u32>, comptime cost: u32,
                      comptime each: u32) {
        let limit = b - b % each;
        out[0] = (a as u32 / each + c.1 / each) * each + count_to(limit) + seed;
    }
    kernel fn bare(out: &mut Array<u32>, comptime cost: u32 = 1) { out[ABSOLUTE_POS] += 1; }
"""
on_the_interpreter = pytest.mark.parametrize("device", ["interp"])


class Clock:
    def __init__(self):
        self.now, self.launches = 0.0, 0

    def __call__(self):
        return self.now

    def spend(self, cost):
        self.now += cost / 1000
        self.launches += 1


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    for name in "CUBEC_AUTOTUNE", "CUBEC_AUTOTUNE_SECONDS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "tuning")
    clock, launch = Clock(), cubec.Kernel.__call__

    def charged(kernel, *positional, **named):
        launch.__get__(kernel)(*positional, **named)
        clock.spend(named.get("cost", 1))

    monkeypatch.setattr(cubec.Kernel, "__call__", property(charged.__get__, launch.__set__))
    earlier = tuning.configure(clock=clock, mode=None, seconds=None, progress=None)
    yield clock
    tuning.configure(**earlier)


@pytest.fixture
def k(build):
    return build(SOURCE)


def outcomes():
    (result,) = tuning.results()
    return [(trial.candidate.get("cost"), trial.outcome) for trial in result.trials]


def marked(tuned, gpu, size=8, **named):
    out = gpu.zeros(size, "u32")
    tuned(out, **named)
    return out.numpy()[0]


def test_the_fastest_right_candidate_wins_and_the_data_is_written_once(k, gpu, clock):
    candidates = [{"cost": 4}, {"cost": 1, "off": 1}, {"cost": 100}, {"cost": 3, "multiple": 7}, {"cost": 2}]
    tuned, ramp = cubec.autotune(k.add, candidates), np.arange(64, dtype="f4")
    x, y = gpu.tensor(ramp), gpu.tensor(ramp)
    tuned(x, y)
    assert_array_equal(y.numpy(), 2 * ramp)
    assert outcomes() == [(2, "timed"), (4, "timed"), (1, "differs"), (100, "refused"), (3, "refused")]
    (result,) = tuning.results()
    assert [trial.seconds for trial in result.trials[:2]] == pytest.approx([0.002, 0.004])
    assert result.trials[2].reason == "`y[0]` is 1.0, not 0.0"
    assert "too dear" in result.trials[3].reason
    clock.launches = 0
    for _ in range(3):
        tuned(x, y=y)
    cubec.autotune(k.add, candidates)(x, y)
    assert_array_equal(y.numpy(), 6 * ramp)
    assert not clock.launches


def test_host_arrays_are_written_once_even_in_place(k):
    tuned, x = cubec.autotune(k.add, {"cost": [4, 2]}), np.arange(128, dtype="f4")
    y = np.ones(128, "f4")
    tuned(x[::2], y[::-2])
    assert_array_equal(y[::-2], x[::2] + 1)
    assert_array_equal(y[::2], 1)
    tuned(x[:64], x[:64])
    assert_array_equal(x, [*range(0, 128, 2), *range(64, 128)])
    assert {result.key[-1] for result in tuning.results()} == {"y=f32[64]", "y=f32[64] is x"}


def test_warm_calls_follow_the_size_the_settings_and_the_stored_results(k, gpu, tmp_path):
    tuned = cubec.autotune(k.mark, [{"cost": 3}, {"cost": 2}, {"cost": 1, "multiple": 16}], check=False)
    tuning.configure(mode="off")
    assert [marked(tuned, gpu) for _ in range(3)] == [3] * 3
    assert not tuning.results()
    tuning.configure(mode="on")
    # 64 and 56 share a bucket, whose best candidate refuses 56.
    assert [marked(tuned, gpu, size) for size in (8, 64, 56) * 3] == [2, 1, 2] * 3
    assert tuning.export_results(tmp_path / "kept.json") == 2
    tuning.configure(mode="off")
    assert marked(tuned, gpu) == 2
    tuning.clear()
    assert marked(tuned, gpu) == 3
    tuning.import_results(tmp_path / "kept.json")
    assert marked(tuned, gpu) == 2


def plain_and(*groups):
    """The larger its group, the faster a candidate."""
    return [{"cost": 9 - 2 * at, "each": each} for at, each in enumerate((1, *groups))]


def added(tuned, gpu, size):
    y = gpu.tensor(np.ones(size, "f4"))
    tuned(gpu.tensor(np.ones(size, "f4")), y)
    return set(y.numpy().tolist())


def forget_the_process():
    store._in_memory.clear()
    selection._remembered.clear()
    tuning.configure()


@pytest.mark.parametrize(
    ("each", "whole", "ragged"), [(16, 64, 56), (48, 240, 160), (3, 60, 64), (1024, 2048, 1536), (11, 44, 52)]
)
def test_a_choice_is_checked_once_for_each_class_of_sizes(k, gpu, clock, each, whole, ragged):
    if each > 100 and gpu.api == "interp":
        pytest.skip("too large for the interpreter")
    tuned = cubec.autotune(k.grouped, plain_and(each))
    for size in whole, ragged:
        assert added(tuned, gpu, size) == {2}
    clock.launches = 0
    for size in whole, ragged, whole, ragged:
        assert added(tuned, gpu, size) == {2}
    forget_the_process()
    assert [tuned.tune(gpu.zeros(size), gpu.zeros(size))["each"] for size in (whole, ragged)] == [each, 1]
    assert (clock.launches, len(tuning.results())) == (0, 1)


def test_a_ragged_interior_is_checked(k, gpu):
    tuned = cubec.autotune(k.interior, plain_and(16))
    # Each is twice a prime.
    for size in [82, 86, 94] * 2:
        tuned(y := gpu.zeros(size))
        assert y.numpy().tolist() == [0] + [1] * (size - 2) + [0]
    assert tuned.tune(gpu.zeros(82))["each"] == 16


def test_imported_results_fall_to_the_next_best_with_tuning_off(k, gpu, tmp_path, monkeypatch):
    tuned = cubec.autotune(k.grouped, plain_and(8, 16))
    added(tuned, gpu, 64)
    tuning.export_results(tmp_path / "kept.json")
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "elsewhere")
    forget_the_process()
    tuning.configure(mode="off")
    tuning.import_results(tmp_path / "kept.json")
    assert [added(tuned, gpu, size) for size in (56, 60, 48)] == [{2}] * 3
    assert [tuned.tune(gpu.zeros(size), gpu.zeros(size))["each"] for size in (56, 60, 48)] == [8, 1, 16]


def test_an_input_that_is_blank_or_padded_hides_nothing(k, gpu):
    tuned, out = cubec.autotune(k.rows, plain_and(16)), gpu.zeros(2)
    tuned(gpu.zeros((2, 64)), out)
    assert outcomes() == [(7, "timed"), (9, "timed")]
    for size, filled in (56, 0), (60, 48):
        tuned(x := gpu.tensor(np.tile(np.arange(size) < filled, (2, 1)).astype("f4")), out)
        assert out.numpy().tolist() == x.numpy().sum(1).tolist() == [filled] * 2
        tuned(gpu.tensor(np.ones((2, size), "f4")), out)
        assert out.numpy().tolist() == [size] * 2


def test_integers_that_count_are_checked_on_warm_calls_and_a_seed_is_not(k, gpu, clock):
    tuned, out = cubec.autotune(k.rounded, plain_and(16)), gpu.zeros(1, "u32")
    for a, b, c in [(64, 64, 64), (56, 64, 64), (64, 56, 64), (64, 64, 56), (np.int64(60), 64, 64)] * 2:
        tuned(a, b, (0, c), 1, out)
        assert out.numpy()[0] == a + b + c + 1
    clock.launches = 0
    tuned(64, 64, (0, 64), 48, out)
    assert (out.numpy()[0], clock.launches) == (240, 0)


@on_the_interpreter
@pytest.mark.parametrize(
    "body",
    [
        "let mut end = 0; end = n - n % each; for _ in 0..end { count += 1; }",
        "for _ in 0..(if each > 1 { n - n % each } else { n }) { count += 1; }",
        "while count != n - n % each { count += 1; }",
        "for _ in 0..n >> (each >> 2) << (each >> 2) { count += 1; }",
        "for _ in 0..rounded_down(n, each) { count += 1; }",
        "count = Steps { each }.within(n);",
        "if let Some(end) = Some(n & !(each - 1)) { for _ in 0..end { count += 1; } }",
        "let mut groups = n; groups /= each; count = groups * each;",
    ],
)
def test_a_count_is_found_however_it_is_written(gpu, clock, body):
    source = """
        use std::random::philox;
        fn rounded_down(value: u32, step: u32) -> u32 { return value - value % step; }
        fn hash(value: u32) -> u32 { (value ^ value >> 16) * 77 }
        struct Steps { each: u32 }
        impl Steps { fn within(self, limit: u32) -> u32 { limit / self.each * self.each } }
        #[launch(units = 1)]
        kernel fn k(n: u32, seed: u32, out: &mut Array<u32>, comptime cost: u32, comptime each: u32) {
            let mut count = 0u32;
            BODY
            out[0] = count;
            if hash(seed) < 9 || philox([0; 4], (seed, 0))[0] < 9 { out[out.len() - 1] = seed; }
        }"""
    tuned = cubec.autotune(cubec.compile(source.replace("BODY", body)).k, plain_and(16))
    out = gpu.zeros(2, "u32")
    for n in 64, 56:
        tuned(n, 1, out)
        assert out.numpy()[0] == n
    clock.launches = 0
    assert (tuned.tune(64, 48, out)["each"], clock.launches) == (16, 0)


def test_choose_checks_its_choice_on_the_arrays_and_the_sizes(k, gpu):
    def chosen(size, used=None):
        def run(candidate, x, y):
            k.grouped(x[:used], y[:used], **candidate)

        arrays = [gpu.tensor(np.ones(size, "f4")), gpu.zeros(size)]
        return tuning.choose("add", gpu, (64,), plain_and(8, 16), run, arrays, [1], True, sizes=[used or 0])["each"]

    assert [chosen(64), chosen(56), chosen(60), chosen(48), chosen(64, 40)] == [16, 8, 1, 16, 8]


def test_a_registered_operator_is_checked(k, gpu):
    torch = pytest.importorskip("torch", reason="missing driver: PyTorch")
    import cubec.torch

    add = cubec.torch.register("tuned::grouped", cubec.autotune(k.grouped, plain_and(16)), outputs={"y": "x"})
    place = "cuda" if gpu.api == "cuda" else "cpu"
    assert [add(torch.ones(size, device=place)).sum() for size in (64, 56, 56)] == [64, 56, 56]


@on_the_interpreter
def test_where_nothing_can_be_checked_only_what_is_right_runs(k, gpu, monkeypatch):
    def add(x, y):
        y += x

    plain = cubec.compile(SOURCE).add
    tuned = [cubec.autotune(k.grouped, plain_and(16))]
    tuned += [cubec.autotune(k.grouped, plain_and(16)[::-1], reference=each) for each in (plain, add)]
    assert [added(each, gpu, 64) for each in tuned] == [{2}] * 3
    with monkeypatch.context() as patch:
        patch.setattr(settings, "is_capturing", lambda *_: True)
        assert [added(each, gpu, size) for each in tuned[:2] for size in (64, 56)] == [{2}] * 4
        assert [tuned[0].tune(gpu.zeros(size), gpu.zeros(size))["each"] for size in (64, 48)] == [16, 1]
        with pytest.raises(cubec.LaunchError, match=r"call `.tune"):
            added(tuned[2], gpu, 56)
    assert tuned[0].tune(gpu.zeros(48), gpu.zeros(48))["each"] == 16
    assert [added(tuned[2], gpu, size) for size in (56, 8)] == [{2}] * 2
    only_wide = cubec.autotune(k.grouped, plain_and(16)[1:], reference=add)
    added(only_wide, gpu, 64)
    with pytest.raises(cubec.LaunchError, match="reference's result on these sizes"):
        added(only_wide, gpu, 56)


def test_sizes_are_part_of_the_key_and_other_numbers_are_not(k, gpu):
    tuned, out = cubec.autotune(k.counted, {"cost": [2, 1]}, check=False), gpu.zeros(4, "u32")
    for rounds, seed in (5, 1), (5, 1), (8, 900), (5, 1), (9, 1), (9, 1):
        tuned(1, rounds, seed, out)
    assert [result.key[1:3] for result in tuning.results()] == [("n=1", "rounds=16"), ("n=1", "rounds=8")]
    tuning.clear()
    cubec.autotune(k.counted, {"cost": [2, 1]}, check=False, sizes=["seed"])(1, 5, seed=900, out=out)
    assert tuning.results()[0].key[1:] == ("seed=1024", "out=u32[4]")


def test_stand_ins_keep_strides_alignment_and_aliasing(gpu):
    values = np.arange(600, dtype="f4").reshape(20, 30)
    whole, other = gpu.tensor(values), gpu.tensor(values)
    out, beside = whole[1:9, 3::2].T, whole[1:9, 2::2]
    seen = []

    def run(candidate, *arrays):
        seen.append(arrays)

    arrays = [None, out, cubec.view(beside, cubec.layout.permuted((8, 14), (1, 0))), other, out]
    assert tuning.choose("look", gpu, (), [{"a": 1}, {"a": 2}], run, arrays, [1], True) == {"a": 1}
    nothing, new_out, view, same, again = seen[0]
    assert nothing is None and same is other
    assert new_out.block is view.source.block is again.block is not whole.block
    assert (new_out.shape, new_out.strides) == (out.shape, out.strides)
    assert new_out.region.address % 256 == out.region.address % 256 == 132
    assert new_out.region.address == again.region.address == view.source.region.address + 4
    assert_array_equal(new_out.numpy(), values[1:9, 3::2].T)
    assert_array_equal(view.source.numpy(), values[1:9, 2::2])


def test_choose_measures_only_when_asked_and_allowed(k, gpu):
    x, y = gpu.tensor(np.ones(64, "f4")), gpu.zeros(64)
    candidates = [{"cost": 4}, {"cost": 1, "off": 1}, {"cost": 2}]

    def run(candidate, x, y):
        k.add(x, y, **candidate)
        k.add(x, y, **candidate)

    def chosen(measure, among=candidates, key=("f32", 64)):
        return tuning.choose("twice", gpu, key, among, run, [x, y], [1], measure)

    assert chosen(False) is candidates[0]
    tuning.configure(mode="off")
    assert chosen(True) is candidates[0]
    tuning.configure(mode="all")
    assert chosen(True) is chosen(False) is candidates[2]
    assert chosen(False, candidates[:2]) is chosen(False, key=("f32", 128)) is candidates[0]
    assert not y.numpy().any()


def test_options_are_candidates_too(k, gpu):
    shapes = [{"cube_dim": 4096, "cubes": 1}, {"cube_dim": 8, "cubes": 2, "cost": 3}, {"cube_dim": (16,), "cubes": 1}]
    tuned, out = cubec.autotune(k.bare, [*shapes, {"cube_dim": 8, "cubes": 1, "cost": 3}]), gpu.zeros(16, "u32")
    for _ in range(3):
        tuned(out)
    assert out.numpy().tolist() == [3] * 16
    assert outcomes() == [(None, "timed"), (3, "timed"), (3, "differs"), (None, "refused")]
    assert tuned.tune(out) == shapes[2]


def test_nothing_is_tuned_while_a_graph_is_captured(k, gpu, clock):
    tuned, out = cubec.autotune(k.mark, {"cost": [3, 2]}, check=False), gpu.zeros(8, "u32")
    gpu.sync()
    if gpu.api == "cuda":
        torch = pytest.importorskip("torch")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tuned(out)
            tuned(out)
            assert tuning.choose("idle", gpu, (), [{"a": 1}, {"a": 2}], pytest.fail, [out], [0], True) == {"a": 1}
        graph.replay()
    elif gpu.api == "hip":
        from hip import hip

        stream = hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking)[1]
        tuned = tuned.using(stream=int(stream))
        hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
        tuned(out)
        tuned(out)
        hip.hipGraphLaunch(hip.hipGraphInstantiateWithFlags(hip.hipStreamEndCapture(stream)[1], 0)[1], stream)
    else:
        pytest.skip("only CUDA and HIP have graphs")
    gpu.sync()
    assert (out.numpy()[0], clock.launches, tuning.results()) == (3, 0, [])
    tuned(out)
    assert out.numpy()[0] == 2


def test_torch_tensors_on_a_side_stream(k, gpu):
    if gpu.api != "cuda":
        pytest.skip("needs PyTorch's GPU tensors")
    torch = pytest.importorskip("torch")
    tuned = cubec.autotune(k.add, [{"cost": 4}, {"cost": 1, "off": 1}, {"cost": 2}])
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.ones(1 << 20, device="cuda"), torch.zeros((1 << 20) + 1, device="cuda")
        for _ in range(3):
            tuned(x, y[1:])
        assert y[0] == 0 and (y[1:] == 3).all()
    assert outcomes() == [(2, "timed"), (4, "timed"), (1, "differs")]


def test_streams_and_replays_on_the_hip_shim():
    run_suite("hip", "tuned", "hip and (fastest or warm or sizes or stand_ins or graph)")


@on_the_interpreter
def test_generics_and_arrays_inside_structs(k, gpu):
    candidates = [{"O": k.Twice, "cost": 3}, {"O": k.Thrice, "cost": 1}, {"O": k.Sum, "cost": 2}]
    tuned, x = cubec.autotune(k.apply, candidates), gpu.tensor(np.arange(8, dtype="f4"))
    assert tuned.tune(k.Ends(x, x)) == candidates[2]
    assert x.numpy().tolist() == list(range(8))
    tuned(k.Ends(x, x))
    assert x.numpy().tolist() == list(range(0, 16, 2))
    assert tuning.results()[0].choice == {"O": "Sum", "cost": 2}


@on_the_interpreter
def test_views_and_a_host_array_that_is_no_buffer(k):
    words, out = np.array([[0x76543210], [0x01234567]], "u4"), np.ones(16, "f4")
    x = cubec.quantized(words, 0.5, cubec.QuantScheme("q4"))
    tuned = cubec.autotune(k.blend, {"cost": [2, 1]})
    tuned(x, np.array([10, 2], "f4"), cubec.view(out, cubec.layout.strided((2, 8), (8, 1))))
    assert out.tolist() == [*range(10, 18), *range(17, 9, -1)]
    assert outcomes() == [(1, "timed"), (2, "timed")]


@on_the_interpreter
def test_what_a_result_is_keyed_by(k, gpu, build):
    def count_after(tuned, size=16, dtype="u32", start=0, **named):
        tuned(gpu.zeros(size, dtype), gpu.zeros(size + start, dtype)[start:], **named)
        return len(tuning.results())

    tuned = cubec.autotune(k.add, {"cost": [2, 1]})
    assert count_after(tuned) == count_after(tuned, 12) == count_after(cubec.autotune(k.add, {"cost": (2, 1)})) == 1
    assert count_after(cubec.autotune(build(SOURCE).add, [{"cost": 2}, {"cost": 1}])) == 1
    assert [count_after(tuned, 20), count_after(tuned, 15), count_after(tuned, start=1)] == [2, 3, 4]
    assert [count_after(tuned, dtype="f32"), count_after(tuned, off=1)] == [5, 6]
    assert count_after(tuned.using(line_size=1)) == 7
    assert count_after(cubec.autotune(k.add, {"cost": [2, 3]})) == 8
    assert count_after(cubec.autotune(build(SOURCE.replace("too dear", "dear")).add, {"cost": [2, 1]})) == 9
    tuned.using(device=cubec.device("interp", plane_dim=8))(np.zeros(16, "u4"), np.zeros(16, "u4"))
    assert len(tuning.results()) == 10
    assert count_after(tuned, 0) == 10


@on_the_interpreter
def test_a_result_holds_wherever_the_file_lies(tmp_path, gpu):
    for name in "here.cube", "there.cube":
        (tmp_path / name).write_text(SOURCE)
        assert marked(cubec.autotune(cubec.load(tmp_path / name).mark, {"cost": [3, 2]}, check=False), gpu) == 2
        tuning.configure(mode="off")


@on_the_interpreter
@pytest.mark.parametrize("dtype", ["f4", "i4", "f2", "?"])
def test_a_candidate_that_skips_work_is_dropped_though_the_output_held_the_result(k, dtype):
    x = np.arange(1, 17).astype(dtype)
    cubec.autotune(k.copy, [{"cost": 2}, {"cost": 1, "share": 2}])(x, x.copy())
    assert outcomes() == [(2, "timed"), (1, "differs")]


@on_the_interpreter
def test_each_timed_launch_starts_from_the_callers_counter(k):
    """The interpreter raises if an unchecked write leaves the list."""
    count, items = np.array([1], "u4"), np.zeros(2, "u4")
    cubec.autotune(k.append, {"cost": [2, 1]})(count, items)
    assert (count.tolist(), items.tolist(), outcomes()) == ([2], [0, 7], [(1, "timed"), (2, "timed")])


@on_the_interpreter
def test_a_reference_judges_the_first_candidate_too(k):
    def add(x, y):
        y += x

    x, y, candidates = np.arange(8, dtype="f4"), np.ones(8, "f4"), [{"cost": 1, "off": 1}, {"cost": 2}]
    for reference in add, k.add:
        tuning.clear()
        cubec.autotune(k.add, candidates, reference=reference)(x, y=y)
        assert outcomes() == [(2, "timed"), (1, "differs")]
    with pytest.raises(cubec.LaunchError, match=r"reference's result: with cost=1 off=1, `y\[0\]` is 2.0, not 1.0"):
        cubec.autotune(k.add, candidates[:1], reference=add)(x, y)
    assert_array_equal(y, 2 * x + 1)


@on_the_interpreter
def test_a_dropped_candidate_is_no_fallback(k):
    tuned = cubec.autotune(k.add, [{"multiple": 16}, {"off": 1}])
    tuned(np.ones(32, "f4"), np.ones(32, "f4"))
    with pytest.raises(cubec.LaunchError, match="requires"):
        tuned(np.ones(24, "f4"), np.ones(24, "f4"))


@on_the_interpreter
def test_a_stated_tolerance_is_for_floats_only(k):
    tuned = cubec.autotune(k.add, [{"cost": 2}, {"cost": 1, "off": 1}], tolerance=0.01)
    assert [tuned.tune(np.full(8, 1000, dtype), np.ones(8, dtype))["cost"] for dtype in ("f4", "i4")] == [1, 2]


@on_the_interpreter
def test_the_budget_leaves_later_candidates_untried(k, gpu, monkeypatch):
    monkeypatch.setenv("CUBEC_AUTOTUNE_SECONDS", "0.012")
    assert marked(cubec.autotune(k.mark, {"cost": [9, 8, 1]}, check=False), gpu) == 8
    assert outcomes() == [(8, "timed"), (9, "timed"), (1, "untried")]
    tuning.clear()
    assert marked(cubec.autotune(k.mark, {"cost": [9, 8, 1]}, check=False, seconds=5), gpu) == 1
    tuning.clear()
    cubec.autotune(k.add, {"cost": [100, 9, 1]}, seconds=0)(np.ones(4, "f4"), np.ones(4, "f4"))
    assert outcomes() == [(9, "timed"), (100, "refused"), (1, "untried")]


@on_the_interpreter
def test_switched_off_it_takes_the_first_candidate_that_runs(k, clock, monkeypatch):
    monkeypatch.setenv("CUBEC_AUTOTUNE", "off")
    tuned, y = cubec.autotune(k.add, [{"cost": 100}, {"off": 5}, {"off": 0}]), np.zeros(4, "f4")
    tuned(y.copy(), y)
    tuned(np.zeros(4, "f4"), y)
    assert (y.tolist(), clock.launches) == ([10] * 4, 0)


@on_the_interpreter
def test_without_room_for_copies_the_first_candidate_runs(k, gpu, monkeypatch):
    def no_room(*_):
        raise OutOfMemoryError("out of device memory")

    monkeypatch.setattr(scratch.Scratch, "__init__", no_room)
    assert marked(cubec.autotune(k.mark, {"cost": [3, 2]}, check=False), gpu) == 3
    assert tuning.choose("none", gpu, (), [{"a": 1}, {"a": 2}], pytest.fail, [gpu.zeros(1)], [0], True) == {"a": 1}
    assert not tuning.results()


@on_the_interpreter
def test_an_interruption_changes_and_stores_nothing(k):
    def interrupted(x, y):
        y.fill(9)
        raise KeyboardInterrupt

    y = np.ones(8, "f4")
    with pytest.raises(KeyboardInterrupt):
        cubec.autotune(k.add, {"cost": [2, 1]}, reference=interrupted)(y, y)
    assert (y.tolist(), tuning.results()) == ([1] * 8, [])


@on_the_interpreter
def test_threads_tune_once(k, gpu):
    tuned, before = cubec.autotune(k.mark, {"cost": [3, 2]}, check=False), tuning.generation()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: marked(tuned, gpu), range(8))) == [2] * 8
    assert tuning.generation() == before + 1


@on_the_interpreter
@pytest.mark.parametrize(("is_terminal", "setting"), [(True, None), (True, False), (False, None)])
def test_only_a_terminal_gets_a_progress_bar(k, gpu, monkeypatch, is_terminal, setting):
    pytest.importorskip("tqdm")
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    tuning.configure(progress=setting)
    marked(cubec.autotune(k.mark, {"cost": [3, 2]}, check=False), gpu)
    assert ("tuning mark" in stderr.getvalue()) if is_terminal and setting is None else not stderr.getvalue()


@on_the_interpreter
@pytest.mark.parametrize(
    ("candidates", "more", "message"),
    [
        ([], {}, "is empty"),
        ({"cost": []}, {}, "is empty"),
        ({"cost": 4}, {}, "a list of values for `cost`"),
        ({"T": "f32"}, {}, "a list of values for `T`"),
        ([1, 2], {}, "must be as in"),
        (None, {}, "must be as in"),
        ({"cots": [1]}, {}, "did you mean `cost`"),
        ({"x": [1]}, {}, "declare it `comptime`"),
        ({"device": ["interp"]}, {}, "cannot be tuned"),
        ({"line_size": [3]}, {}, "must be 1, 2, 4, 8 or 16"),
        ({"cubes": [np.ones(3, "u4")]}, {}, "not an array"),
        ([{}], {"seconds": -1}, "`seconds` must be a number"),
        ([{}], {"tolerance": float("nan")}, "`tolerance` must be a number"),
        ([{}], {"reference": 3}, "a kernel or a function"),
        ([{}], {"reference": print, "check": False}, "nothing is compared"),
        ([{}], {"sizes": ["x"]}, "no run-time integer `x`"),
        ([{}], {"sizes": "x"}, "a list of names"),
        ([{}], {"sizes": [["x"]]}, "no run-time integer"),
        ([{}], {"check": np.ones(2)}, "`check` must be True or False"),
        ({"cost": np.array(1)}, {}, "a list of values for `cost`"),
        ({"cost": [10**5000]}, {}, "too large"),
    ],
)
def test_wrong_candidates_and_rules(k, candidates, more, message):
    with pytest.raises(cubec.Error, match=message):
        cubec.autotune(k.add, candidates, **more)


@on_the_interpreter
@pytest.mark.parametrize(
    "name", ["name", "device", "key", "candidates", "run", "arrays", "written", "measure", "tolerance", "sizes"]
)
def test_choose_names_an_odd_argument(gpu, name):
    given = {"name": "idle", "device": gpu, "key": (), "candidates": [{"a": 1}, {"a": 2}], "run": lambda *_: None}
    given |= {"arrays": [gpu.zeros(1)], "written": [0], "measure": True}
    for odd in np.ones(2, "f4"), *([object(), [object()]] if name not in ("measure", "arrays") else []):
        with pytest.raises(cubec.Error, match=f"`{name}`"):
            tuning.choose(**given | {name: odd})


@on_the_interpreter
def test_other_odd_arguments(k):
    x = np.ones(8, "f4")
    for call in (
        lambda: tuning.bucket("8"),
        lambda: tuning.bucket(float("inf")),
        lambda: tuning.configure("off"),
        lambda: tuning.results(np.ones(2)),
        lambda: tuning.clear(3),
        lambda: tuning.export_results(None),
        lambda: tuning.import_results("a\0b"),
        lambda: cubec.autotune(k.add, [{}], reference=lambda: None)(x, x),
        lambda: [tuning.configure(clock=lambda: "noon"), cubec.autotune(k.add, {"cost": [1, 2]})(x, x)],
    ):
        with pytest.raises(cubec.Error, match=r"take|must"):
            call()


@on_the_interpreter
def test_a_wrong_call_gets_the_kernels_own_error(k):
    tuned, x = cubec.autotune(k.add, {"cost": [2, 1], "line_size": [1, 2]}), np.ones(8, "f4")
    for call, message in [
        (lambda: tuned(x), "needs its parameter `y`"),
        (lambda: tuned(x, x, of=1), "did you mean `off`"),
        (lambda: tuned(x, np.ones(8, "i4")), "`y` holds i32"),
        (lambda: tuned(x, np.ones(4, "f4")), "requires"),
        (lambda: tuned(x[:4], x[2:6]), "overlaps"),
        (lambda: tuned(x, x, cost=1), "`cost` of `add` is tuned"),
        (lambda: tuned(x, x, 1), "`cost` of `add` is tuned"),
        (lambda: tuned.using(line_size=4), "both to `using` and in a candidate"),
        (lambda: tuned.using(stream=1)(x, x), "is for CUDA and HIP"),
        (lambda: cubec.autotune(k, [{}]), "takes a kernel"),
    ]:
        with pytest.raises(cubec.LaunchError, match=message):
            call()
    with pytest.raises(cubec.CompileError, match="too dear"):
        cubec.autotune(k.add, {"cost": [100, 101]})(x, x)
    assert (x.tolist(), tuning.results()) == ([1] * 8, [])
