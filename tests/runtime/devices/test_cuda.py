"""What only an NVIDIA GPU can show: other libraries' arrays, streams, threads, graphs and very large buffers."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.devices import torch_on_cuda
from support.paths import SUPPORT

import cubec
from cubec import ops, tile

torch = torch_on_cuda()

SOURCE = """
    #[launch(units = y.lines())]
    #[require(x.elements() == y.elements())]
    kernel fn saxpy<F: Numeric>(a: F, x: &Array<Line<F>>, y: &mut Array<Line<F>>) {
        y[ABSOLUTE_POS] += a * x[ABSOLUTE_POS];
    }
    #[launch(over = out.shape())]
    kernel fn copy<T: Scalar>(x: &Tensor<T>, out: &mut Tensor<T>) { out[POS] = x[POS]; }
    #[launch(units = x.len())]
    kernel fn number(x: &mut Array<u8>) { x[ABSOLUTE_POS] = (ABSOLUTE_POS % 251) as u8; }
    #[launch(units = 1)]
    kernel fn slowly(rounds: u32, out: &mut Array<f32>) {
        let mut state: u32 = 1;
        for i in 0..rounds { state = (state * state + i) | 1; }
        for i in 0..out.len() { out[i] = (state & 1) as f32; }
    }
    #[launch(cubes = 1, cube_dim = 256)]
    kernel fn reverse(x: &mut Array<f32>) {
        shared staged: [f32; 40000];
        for i in (UNIT_POS..40000).step_by(CUBE_DIM) { staged[i] = x[i]; }
        sync_cube();
        for i in (UNIT_POS..40000).step_by(CUBE_DIM) { x[i] = staged[39999 - i]; }
    }
"""
# About 50 ms, so that a launch on the wrong stream would overtake it.
LONG = 10_000_000


@pytest.fixture(scope="module")
def k():
    return cubec.compile(SOURCE)


def ones(count=1024, dtype=torch.float32):
    return torch.ones(count, device="cuda", dtype=dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.int64]
)
def test_torch_tensors_are_used_in_place_on_first_and_later_launches(k, dtype):
    x, y = ones(1000, dtype), ones(1000, dtype)
    for a in 1, 2, 3:
        k.saxpy(float(a) if dtype.is_floating_point else a, x, y)
    assert (y == 7).all()


def test_a_repeated_launch_is_checked_as_the_first_was(k):
    whole = ones(4096)
    for _ in range(3):
        k.saxpy(1.0, whole[:1024], whole[1024:2048])
        k.saxpy(0.0, whole[:1024], whole[:1024])
        k.saxpy(1.0, whole[1:1025], whole[2049:3073])
        for x, y, word in [
            (whole[:1024], whole[512:1536], "overlap"),
            (whole[:2048:2], whole[2048:3072], "gaps"),
            (whole[:1024].double(), whole[1024:2048], "f64"),
            (whole[:1020], whole[1024:2048], "requires"),
            (torch._neg_view(whole[:1024]), whole[1024:2048], "negated"),
        ]:
            with pytest.raises(cubec.LaunchError, match=word):
                k.saxpy(1.0, x, y)
        with pytest.raises(cubec.LaunchError, match="does not fit"):
            k.saxpy(1e39, whole[:1024], whole[1024:2048])
    assert whole.tolist() == [1] * 1024 + [4] * 1024 + [1] + [4] * 1023 + [10] + [1] * 1023


def test_a_tile_operand_follows_its_tensor_to_other_memory_that_fits():
    plan = tile.Launcher(tile.Space(m=64), [tile.cubes(m=64), tile.units(m=1)], "cuda")
    copy, x, y = cubec.load(SUPPORT / "tiles.cube").copy, ones(64), ones(64)
    source, target = (plan.arg(each).axes("m").build() for each in (x, y))
    for value in range(2, 6):
        x.data = value * ones(64)
        copy.using(debug=value == 5)(source, target.rebound(y))
        assert (y == value).all()
    for other, word in (x[:8], "has the shape"), (ones(65)[1:], "multiple of"), (ones(64).double(), "array of f32"):
        x.data = other
        with pytest.raises(cubec.LaunchError, match=word):
            copy(source, target)


def test_a_repeated_launch_on_tile_operands_is_checked_as_the_first_was():
    plan = tile.Launcher(tile.Space(m=64), [tile.cubes(m=64), tile.units(m=1)], "cuda")
    copy, tensors = cubec.load(SUPPORT / "tiles.cube").copy, [ones(64), ones(65)[1:]]
    operands = [plan.arg(each).axes("m").build() for each in tensors]
    for value, (read, written) in enumerate([(0, 1), (1, 0), (0, 0)] * 3):
        tensors[read].fill_(value)
        copy(operands[read], operands[written])
        assert (tensors[written] == value).all()
    weights = operands[0].rebound(torch.nn.Parameter(ones(64)))
    for _ in range(3):
        with torch.no_grad():
            copy(weights, operands[1])
        with pytest.raises(cubec.UnsupportedError, match="needs a gradient"):
            copy(weights, operands[1])
    assert (tensors[1] == 1).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16])
def test_strided_tensors_of_storage_types(k, dtype):
    x = torch.rand(6, 10, 4, device="cuda").mul(3).floor().to(dtype).permute(2, 0, 1)[:, ::2]
    out = torch.empty(x.shape, device="cuda", dtype=dtype)
    k.copy(x, out)
    assert torch.equal(out.float(), x.float())


def test_launches_follow_the_current_stream(k):
    y = torch.zeros(1024, device="cuda")
    for _ in range(3):
        x = torch.zeros(1024, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            x.fill_(1)
            k.saxpy(1.0, x, y)
        torch.cuda.synchronize()
    assert (y == 3).all()


def test_our_own_tensors_are_ordered_between_streams(k):
    gpu, streams = cubec.device("cuda"), [torch.cuda.Stream() for _ in range(2)]
    y = gpu.zeros(1024, "f32")
    for _ in range(3):
        x = gpu.zeros(1024, "f32")
        k.slowly.using(stream=streams[0])(LONG, x)
        k.saxpy.using(stream=streams[1])(1.0, x, y)
    assert (y.numpy() == 3).all()


def test_any_thread_can_launch(k):
    def work(a):
        x, y = pairs[a]
        for _ in range(500):
            k.saxpy(float(a), x, y)

    pairs = [(ones(), ones()) for _ in range(8)]
    k.saxpy(0.0, *pairs[0])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    assert [set(y.tolist()) for _, y in pairs] == [{1 + 500 * a} for a in range(8)]


@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_captures_launches_even_the_first(warm):
    k, x, y = cubec.compile(SOURCE), ones(), ones()
    own = cubec.device("cuda").tensor(np.ones(1024, "f4"))
    if warm:
        k.saxpy(0.0, x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        k.saxpy(2.0, x, y)
        k.saxpy(3.0, own, y)
        with pytest.raises(cubec.LaunchError, match="graph"):
            k.saxpy(1.0, np.ones(1024, "f4"), y)
    assert (y == 1).all()
    graph.replay()
    graph.replay()
    assert (y == 11).all()
    assert (own.numpy() == 1).all()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def captured(stream, work):
    """By CuPy, which unlike PyTorch gives a graph no memory of its own."""
    with stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("library", ["cubec", "cupy", "torch"])
def test_nothing_that_a_graph_uses_is_reused(k, cupy, library, blocking, warm):
    """Neither an operation's scratch, nor a result that was dropped, nor an input that has been deleted."""
    gpu, stream, count = cubec.device("cuda"), cupy.cuda.Stream(non_blocking=not blocking), 2**22 + 4 * warm
    make = {"cubec": gpu.tensor, "cupy": cupy.asarray, "torch": lambda host: torch.tensor(host).cuda()}[library]
    in_torch = torch.cuda.ExternalStream(stream.ptr) if library == "torch" else None

    def work():
        ops.sum(inputs[0], out=total)
        k.saxpy(1.0, ops.cumsum(inputs[1]), y)

    with stream, torch.cuda.stream(in_torch):
        inputs = [make(np.ones(count, "f4")), make(np.ones(8, "f4"))]
        total, y = make(np.zeros((), "f4")), make(np.zeros(8, "f4"))
        if warm:
            work()
            y = make(np.zeros(8, "f4"))
        gpu.sync()
        graph = captured(stream, work)
        inputs.clear()
        gc.collect()
        sizes = [8, 128, 256, 512, 1024, 2048, 4096, count] * 4
        sevens = [each(np.full(size, 7, "f4")) for size in sizes for each in (make, gpu.tensor)]
        graph.launch(stream)
        gpu.sync()
        assert all(bool((each == 7).all()) for each in sevens)
        assert (float(total), gpu.tensor(y).numpy().tolist()) == (count, list(range(1, 9)))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_graphs_memory_is_freed_with_it(k, cupy, library):
    gpu, y = cubec.device("cuda"), cubec.device("cuda").zeros(8, "f32")
    inputs = [gpu.tensor(np.ones(8, "f4"))]
    memory = weakref.ref(inputs[0].region.allocation)
    if library == "cupy":
        graph = captured(cupy.cuda.Stream(), lambda: k.saxpy(1.0, inputs.pop(), y))
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            k.saxpy(1.0, inputs.pop(), y)
    for _ in range(3):
        graph.launch() if library == "cupy" else graph.replay()
        gpu.sync()
        assert memory() is not None
    del graph
    # The driver says so from a thread of its own.
    deadline = time.monotonic() + 10
    while memory() is not None and time.monotonic() < deadline:
        gpu.sync()
    assert memory() is None and (y == 3).all()


def test_memory_can_go_back_to_the_driver_during_a_capture(k, cupy):
    gpu, stream = cubec.device("cuda"), cupy.cuda.Stream(non_blocking=True)
    y, inputs = gpu.zeros(8, "f32"), [gpu.tensor(np.ones(8, "f4")) for _ in range(3)]
    for each in inputs:
        # Once another library has seen it, it is freed and not pooled.
        torch.from_dlpack(each)
    del each
    gpu.sync()
    while inputs:
        graph = captured(stream, lambda: k.saxpy(1.0, inputs.pop(), y))
        graph.launch(stream)
        stream.synchronize()
        del graph
        time.sleep(0.1)
    assert (y == 3).all()


def test_pytorchs_own_graph_still_reuses_its_memory(k):
    x = ones(2**20)
    ops.cumsum(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        addresses = {ops.cumsum(x).data_ptr() for _ in range(8)}
    assert len(addresses) == 1


def test_the_stream_follows_from_the_arguments(cupy):
    """A graph shows which stream a launch took: in a capture on that stream, nothing is written."""
    k, gpu, stream = cubec.compile(SOURCE), cubec.device("cuda"), cupy.cuda.Stream(non_blocking=True)
    for _ in range(3):
        x, y, total = ones(2**20), ones(2**20), torch.zeros((), device="cuda")
        own, theirs = gpu.tensor(x), cupy.ones(2**20, "f4")
        gpu.sync()
        captured(stream, partial(k.saxpy, 1.0, x, y))
        captured(stream, partial(k.saxpy, 1.0, own, y))
        captured(stream, partial(ops.sum, x, out=total))
        captured(stream, partial(k.saxpy, 1.0, own, own))
        captured(stream, partial(k.saxpy, 1.0, own, theirs))
        gpu.sync()
        assert (y == 3).all() and total == 2**20 and (own == 1).all() and (theirs == 1).all()


def test_launches_wait_for_the_library_of_each_argument(cupy):
    k, gpu = cubec.compile(SOURCE), cubec.device("cuda")
    for torch_stream in [None, torch.cuda.Stream()] * 2:
        x, y, theirs, also = torch.zeros(64, device="cuda"), ones(64), cupy.zeros(64, "f4"), cupy.zeros(64, "f4")
        gpu.sync()
        with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch_stream):
            torch.cuda._sleep(50_000_000)
            x.fill_(1)
            k.saxpy(1.0, x, y)
            assert (gpu.tensor(y) == 2).all()
            k.slowly(LONG, theirs)
            theirs += 1
            k.saxpy(1.0, theirs, y)
            torch.cuda._sleep(50_000_000)
            k.saxpy(1.0, y, also)
            assert float(also.sum()) == 4 * 64


def test_cupy_arrays_are_not_left_out_of_pytorchs_graph(k, cupy):
    x, y, theirs = ones(), ones(), cupy.ones(1024, "f4")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for arguments in (theirs, theirs), (theirs, y):
            with pytest.raises(cubec.LaunchError, match="current in both"):
                k.saxpy(1.0, *arguments)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            k.saxpy(1.0, x, theirs)
    graph.replay()
    torch.cuda.synchronize()
    assert (theirs == 2).all() and (y == 1).all()


def test_autograd_notices_a_saved_tensor_that_a_kernel_changed(k):
    for _ in range(3):
        weights, saved = ones().requires_grad_(), ones()
        loss = (weights * saved).sum()
        k.saxpy(1.0, ones(), saved)
        with pytest.raises(RuntimeError, match="modified"):
            loss.backward()


def test_inference_tensors_and_parameters(k):
    with torch.inference_mode():
        x, y = torch.nn.Parameter(ones()), ones()
        for _ in range(3):
            k.saxpy(1.0, x, y)
        assert (y == 4).all()


def test_cupy_arrays_with_negative_strides_and_streams(k, cupy):
    x, out = cupy.arange(24, dtype="f4").reshape(4, 6), cupy.zeros((4, 3), "f4")
    k.copy(x[::-1, ::-2], out[::-1])
    assert out.tolist() == x[:, ::-2].tolist()
    with pytest.raises(cubec.LaunchError, match="`x`"):
        k.saxpy(1.0, x[0, ::-1], x[1])
    with cupy.cuda.Stream(non_blocking=True):
        slow = cupy.zeros(64, "f4")
        k.slowly(LONG, slow)
        assert float(slow.sum()) == 64


def test_jax_arrays_are_read_in_place_and_never_written(k, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax.numpy")
    x, y = jax.arange(1024, dtype="float32"), ones()
    k.saxpy(1.0, x, y)
    assert y.tolist() == list(range(1, 1025))
    with pytest.raises(cubec.LaunchError, match="read-only"):
        k.saxpy(1.0, y, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        k.saxpy(1.0, x, y)
    del x
    jax.zeros(1024, dtype="float32").block_until_ready()
    graph.replay()
    assert y.tolist() == list(range(1, 2049, 2))


def test_each_new_jax_array_is_awaited_and_held(k, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    large = jax.numpy.ones((4096, 4096), "float32")
    slowly, y = jax.jit(lambda a, by: (a @ a @ a)[0, :1024] * (by / 4096**2)), ones()
    for by in range(40):
        x = slowly(large, by)
        k.saxpy(1.0, x.block_until_ready() if by % 2 else x, y)
    x = slowly(large, 1000).block_until_ready()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        k.saxpy(1.0, x, y)
    graph.replay()
    assert y.tolist() == [1001 + sum(range(40))] * 1024
    x.delete()
    with pytest.raises(cubec.LaunchError, match="could not be shared"):
        k.saxpy(1.0, x, y)


def test_our_tensors_go_to_torch_through_dlpack(k):
    ours = cubec.device("cuda").tensor(torch.arange(24).reshape(4, 6).bfloat16())
    theirs = torch.from_dlpack(ours[1:, ::2].T)
    theirs += 100
    assert ours.numpy()[1].tolist() == [106, 7, 108, 9, 110, 11]
    del ours
    gc.collect()
    cubec.device("cuda").zeros((4, 6), "bf16")
    assert theirs.dtype == torch.bfloat16 and theirs[0].tolist() == [106, 112, 118]


def test_a_buffer_past_two_to_the_32_elements(k):
    x = torch.zeros(2**32 + 4096, dtype=torch.uint8, device="cuda")
    k.number(x)
    k.saxpy(1, x, x)
    for start in 0, 2**31 - 100, 2**32 - 100, len(x) - 200:
        assert x[start : start + 200].tolist() == [at % 251 * 2 % 256 for at in range(start, start + 200)]
    out = torch.zeros(3, dtype=torch.uint8, device="cuda")
    k.copy(x[1 :: 2**31], out)
    assert out.tolist() == [at % 251 * 2 % 256 for at in range(1, len(x), 2**31)]


def test_shared_memory_past_48_kilobytes(k):
    x = torch.arange(40000.0, device="cuda")
    k.reverse(x)
    assert torch.equal(x, torch.arange(40000.0, device="cuda").flip(0))


def test_running_out_of_memory_raises_and_the_next_launch_works(k):
    gpu = cubec.device("cuda")
    with pytest.raises(cubec.DeviceError, match="out of device memory"):
        gpu.empty(torch.cuda.mem_get_info()[1] - 2**20, "u8")
    y = ones()
    k.saxpy(1.0, ones(), y)
    assert (y == 2).all()


def test_a_thread_without_a_context_keeps_the_first_device_s():
    """Otherwise each of its launches fails once, which costs time and is an error to compute-sanitizer."""
    from cuda.bindings import driver

    def contexts():
        before = int(driver.cuCtxGetCurrent()[1])
        device.sync()
        return before, int(driver.cuCtxGetCurrent()[1])

    device = cubec.device("cuda")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(contexts).result() == (0, int(device.context))
