"""Streams, graphs, two devices and failures on HIP. test_hip.py runs these against the shim.

The shim runs work as late as HIP allows, so a missing wait gives a wrong result.
"""

import gc
import importlib.util
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import cubec
from cubec import ops
from cubec.runtime import devices

if "hip_shim" not in str(importlib.util.find_spec("hip")):
    pytest.skip("test_hip.py runs these", allow_module_level=True)

from hip import hip, machine

SOURCE = """
    #[launch(units = y.len())]
    kernel fn saxpy(a: f32, x: &Array<f32>, y: &mut Array<f32>) { y[ABSOLUTE_POS] += a * x[ABSOLUTE_POS]; }
    #[launch(cubes = 1, cube_dim = 128)]
    kernel fn width(out: &mut Array<u32>) { out[UNIT_POS] = plane_sum(1); }
    #[launch(units = 1)]
    kernel fn wild(at: usize, out: &mut Array<u32>) { let a = [1, 2, 3, 4]; out[0] = a.read_unchecked(at); }
    #[launch(units = 1)]
    kernel fn nothing() {}
"""


@pytest.fixture
def k(build):
    yield build(SOURCE)
    assert hip.hipGetDevice() == (0, 0)
    assert hip.hipGetLastError() == (0,)
    assert machine.thread.capture_mode == hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal


def ones(name="hip"):
    return cubec.device(name).tensor(np.ones(8, "f4"))


def new_stream():
    return hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking)[1]


class Foreign:
    """Another library's array on the same device."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class CupyArray(Foreign):
    __module__ = "cupy"
    _c_contiguous = True

    def __init__(self, tensor):
        super().__init__(tensor)
        self.shape, self.size, self.ndim, self.dtype = tensor.shape, tensor.size, tensor.ndim, tensor.dtype
        self.itemsize, self.strides = self.dtype.itemsize, tuple(each * self.dtype.itemsize for each in tensor.strides)
        self.data = SimpleNamespace(ptr=tensor.region.address, device_id=tensor.device.index)


@pytest.fixture
def cupy_stream(monkeypatch):
    """Stands in for CuPy, whose current stream is this one's `ptr`."""
    stream = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(get_current_stream=lambda _: stream, runtime=SimpleNamespace(is_hip=True))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, ndarray=CupyArray))
    return stream


def captured(stream, work):
    """A function that runs the graph of the work, and waits for it."""
    hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
    try:
        work()
    finally:
        graph = hip.hipGraphInstantiateWithFlags(hip.hipStreamEndCapture(stream)[1], 0)[1]
    return lambda: (hip.hipGraphLaunch(graph, stream), cubec.device("hip").sync())


def test_each_device_gets_code_for_its_own_architecture(k):
    for name, width in [("hip", 64), ("hip:1", 32)] * 2:
        out = cubec.device(name).zeros(128, "u32")
        k.width(out)
        assert out.numpy().tolist() == [width] * 128
    with pytest.raises(cubec.LaunchError, match=r"`x` is on hip, but `y` is on hip:1"):
        k.saxpy(1.0, ones(), ones("hip:1"))
    with pytest.raises(cubec.DeviceError, match="has 2"):
        cubec.device("hip:2")


def test_a_card_that_hiprtc_does_not_know_is_not_listed(monkeypatch):
    def crash(source, arch):
        raise cubec.DeviceError(f"hiprtc crashed while compiling for {arch}")

    cubec.devices()
    monkeypatch.setattr(machine.devices[1], "arch", b"gfx950")
    monkeypatch.setattr("cubec.runtime.devices.hiprtc.compile_source", crash)
    monkeypatch.delitem(devices._adapters, "hip")
    monkeypatch.delitem(devices._opened, ("hip", 1))
    assert [each.name for each in cubec.devices() if each.api == "hip"] == ["hip"]
    with pytest.raises(cubec.DeviceError, match=r"hip:1 cannot be used.*gfx950"):
        cubec.device("hip:1")


def test_a_kernel_without_parameters(k):
    stream = new_stream()
    k.nothing.using(stream=stream)()
    assert machine.streams[stream].given == 1
    cubec.device("hip").sync()


def test_tensors_are_ordered_between_streams(k):
    first, second, y = new_stream(), new_stream(), ones()
    for _ in range(3):
        x = cubec.device("hip").zeros(8, "f32")
        k.saxpy.using(stream=first)(2.0, ones(), x)
        k.saxpy.using(stream=second)(1.0, x, y)
    assert y.numpy().tolist() == [7] * 8


def test_a_launch_does_not_wait(k):
    x, y, queue = ones(), ones(), machine.devices[0].null_stream.queue
    for _ in range(3):
        k.saxpy(1.0, x, y)
    assert len(queue) == 3
    cubec.device("hip").sync()
    assert not queue


@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_captures_launches_even_the_first(k, warm):
    stream, x, y = new_stream(), ones(), ones()
    saxpy = k.saxpy.using(stream=stream)
    if warm:
        saxpy(0.0, x, y)
    cubec.device("hip").sync()

    def work():
        saxpy(2.0, x, y)
        saxpy(3.0, x, y)
        with pytest.raises(cubec.LaunchError, match="graph"):
            saxpy(1.0, np.ones(8, "f4"), y)

    replay = captured(stream, work)
    assert y.numpy().tolist() == [1] * 8
    replay()
    replay()
    assert y.numpy().tolist() == [11] * 8


@pytest.mark.parametrize("warm", [False, True])
def test_nothing_that_a_graph_uses_is_reused(k, cupy_stream, warm):
    """Neither an operation's scratch, nor a result that was dropped, nor zeros, nor an input that has been deleted."""
    gpu, cupy_stream.ptr, count = cubec.device("hip"), new_stream(), 100_000 + warm
    inputs, total, y = [gpu.tensor(np.ones(count, "f4")), ones(), Foreign(ones())], gpu.zeros((), "f32"), ones()

    def work():
        ops.sum(inputs[0], out=total)
        k.saxpy(1.0, ops.cumsum(inputs[1]), y)
        k.saxpy(1.0, inputs[2], y)
        gpu.zeros(8, "f32")

    if warm:
        work()
        y = ones()
    gpu.sync()
    replay = captured(cupy_stream.ptr, work)
    inputs.clear()
    gc.collect()
    sevens = [gpu.tensor(np.full(size, 7, "f4")) for size in [8, 128, 256, 512, count] * 6]
    replay()
    assert all((each == 7).all() for each in sevens)
    assert (float(total), y.numpy().tolist()) == (count, list(range(3, 11)))


def test_a_graph_gets_no_memory_that_earlier_launches_still_use(k, cupy_stream):
    gpu, y = cubec.device("hip"), ones()
    k.saxpy(1.0, ones(), y)
    cupy_stream.ptr = new_stream()
    hip.hipStreamBeginCapture(cupy_stream.ptr, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
    gpu.zeros(8, "f32")
    hip.hipGraphLaunch(hip.hipStreamEndCapture(cupy_stream.ptr)[1], cupy_stream.ptr)
    hip.hipStreamSynchronize(cupy_stream.ptr)
    assert y.numpy().tolist() == [2] * 8


def test_a_capture_does_not_hide_earlier_work_from_a_later_launch(k):
    stream, x, y = new_stream(), ones(), ones()
    k.saxpy(1.0, ones(), x)
    captured(stream, lambda: k.saxpy.using(stream=stream)(1.0, x, y))
    k.saxpy.using(stream=stream)(1.0, x, y)
    assert y.numpy().tolist() == [3] * 8


def test_copies_to_and_from_the_host_are_refused_in_a_capture(k, cupy_stream):
    x, cupy_stream.ptr = ones(), new_stream()

    def work():
        for copy in ones, x.numpy, lambda: ops.rms_norm(x, np.ones(8, "f4")):
            with pytest.raises(cubec.LaunchError, match="graph cannot capture a copy"):
                copy()

    captured(cupy_stream.ptr, work)()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_launch_on_another_stream_comes_between_cupys_work(k, cupy_stream, is_recorded):
    x, y, cupy_stream.ptr = ones(), ones(), new_stream()
    theirs, their_stream = CupyArray(x), machine.streams[cupy_stream.ptr]
    with cubec.device("hip").record() as step:
        k.saxpy(1.0, theirs, y)
    cubec.device("hip").sync()
    hip.hipMemsetAsync(x.region.address, 0, 16, cupy_stream.ptr)
    step.run(stream=new_stream()) if is_recorded else k.saxpy.using(stream=new_stream())(1.0, theirs, y)
    hip.hipMemsetAsync(x.region.address, 0, 32, cupy_stream.ptr)
    their_stream.run_until(their_stream.given)
    assert y.numpy().tolist() == [1] * 4 + [2] * 4


def test_a_borrowed_array_is_used_in_place_and_lives_until_its_launch_ends(k):
    x, y = Foreign(ones()), ones()
    assert x.__dlpack_device__() == (10, 0)
    k.saxpy(2.0, x, Foreign(y))
    x = weakref.ref(x)
    gc.collect()
    assert x() is not None
    cubec.device("hip").sync()
    gc.collect()
    assert x() is None
    assert y.numpy().tolist() == [3] * 8


def test_a_tensor_by_address_waits_for_its_callers_stream_and_a_graph_keeps_its_owner(k, cupy_stream):
    gpu, y, cupy_stream.ptr, stream = cubec.device("hip"), ones(), new_stream(), new_stream()
    owner = ones()
    gpu.sync()
    hip.hipMemsetAsync(owner.region.address, 0, 16, cupy_stream.ptr)
    x, owner = gpu.from_address(owner.region.address, 8, "f32", owner=owner), weakref.ref(owner)
    out = gpu.from_address(y.region.address, 8, "f32")
    k.saxpy.using(stream=stream)(1.0, x, out)
    assert out.numpy().tolist() == [1] * 4 + [2] * 4
    replay = captured(stream, partial(k.saxpy.using(stream=stream), 1.0, x, out))
    del x
    gpu.sync()
    gc.collect()
    assert owner() is not None
    replay()
    assert out.numpy().tolist() == [1] * 4 + [3] * 4


def test_an_address_of_another_device_or_a_freed_one_is_refused(k):
    gpu, x, freed = cubec.device("hip"), ones("hip:1"), hip.hipMalloc(64)[1]
    hip.hipFree(freed)
    for address, words in (x.region.address, "memory of hip:1, not of hip:0"), (freed, "have been freed"):
        with pytest.raises(cubec.LaunchError, match=words):
            gpu.from_address(address, 8, "f32")


def test_a_recording_is_ordered_between_streams_and_does_not_wait(k, cupy_stream):
    gpu, x, y, lent, first, second = cubec.device("hip"), ones(), ones(), ones(), new_stream(), new_stream()
    with gpu.record() as step:
        k.saxpy(1.0, x, y)
        k.saxpy(1.0, Foreign(lent), y)
    k.saxpy.using(stream=first)(1.0, ones(), x)
    k.saxpy(2.0, ones(), lent)
    step.run(stream=second)
    assert machine.streams[second].queue
    k.saxpy.using(stream=first)(1.0, y, x)
    cupy_stream.ptr = new_stream()
    step.run()
    assert machine.streams[cupy_stream.ptr].queue
    assert y.numpy().tolist() == [17] * 8


def test_a_dropped_recording_lives_until_its_run_ends(k):
    gpu, x, y = cubec.device("hip"), Foreign(ones()), ones()
    gc.collect()
    gpu.sync()
    graphs = len(machine.executables)
    with gpu.record() as step:
        k.saxpy(2.0, x, y)
    step.run(stream=new_stream())
    step.cycle = step
    x, step = weakref.ref(x), None
    gc.collect()
    assert x() and len(machine.executables) == graphs + 1
    gpu.sync()
    gc.collect()
    assert not x() and len(machine.executables) == graphs
    assert y.numpy().tolist() == [3] * 8


def test_recordings_and_captures_do_not_mix(k, cupy_stream):
    gpu, x, y, cupy_stream.ptr = cubec.device("hip"), ones(), ones(), new_stream()
    with gpu.record() as step:
        k.saxpy(1.0, x, y)

    def work():
        with pytest.raises(cubec.LaunchError, match="cannot capture a recording"):
            step.run()
        with pytest.raises(cubec.LaunchError, match="at once"), gpu.record():
            k.saxpy(1.0, x, y)

    captured(cupy_stream.ptr, work)()
    step.run()
    assert y.numpy().tolist() == [2] * 8


def test_any_thread_can_launch_on_either_device(k):
    pairs, start = [(ones(name), ones(name)) for name in ["hip", "hip:1"] * 2], threading.Barrier(4)

    def work(a):
        start.wait()
        for _ in range(200):
            k.saxpy(float(a), *pairs[a])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [y.numpy()[0] for _, y in pairs] == [1, 201, 401, 601]


def test_a_full_device_gives_up_its_pool_and_then_raises(k, monkeypatch):
    gpu = cubec.device("hip")
    gpu.empty(40 << 20, "u8")
    monkeypatch.setattr(machine.devices[0], "capacity", 64 << 20)
    held = gpu.empty(32 << 20, "u8")
    with pytest.raises(cubec.DeviceError, match="out of device memory"):
        gpu.empty(48 << 20, "u8")
    k.saxpy(1.0, ones(), y := ones())
    assert y.numpy().tolist() == [2] * 8 and held.size == 32 << 20


def test_a_kernel_that_faults_raises_and_changes_no_host_array(k):
    out = np.full(1, 9, "u4")
    with pytest.raises(cubec.DeviceError, match="hipErrorLaunchFailure"):
        k.wild(1000, out)
    assert out[0] == 9


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_warm_launch_after_a_fork_is_refused(k):
    x, y = ones(), ones()
    for _ in range(2):
        k.saxpy(1.0, x, y)
    if not (child := os.fork()):
        try:
            k.saxpy(1.0, x, y)
        except cubec.DeviceError as error:
            os._exit(7 if "forked" in str(error) else 1)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
