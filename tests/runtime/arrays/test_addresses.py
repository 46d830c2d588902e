"""`from_address`: a tensor over memory that its caller owns. test_hip.py runs these against the shim."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import DEVICES, GPUS

import cubec
from cubec import ops

SOURCE = """
    #[launch(over = out.shape())]
    kernel fn add(x: &Tensor<f32>, out: &mut Tensor<f32>) { out[POS] += x[POS]; }
"""


class Memory:
    """1,024 bytes that hold the floats from 0 up, straight from the driver."""

    def __init__(self, gpu):
        self.address = gpu.create(1024)
        self.free = weakref.finalize(self, gpu.call, "freeing", "cuMemFree", self.address)
        ops.contiguous(gpu.tensor(np.arange(256, dtype="f4")), out=gpu.from_address(self.address, 256, "f32"))
        gpu.sync()


@pytest.fixture
def memory(gpu):
    if not gpu.has_pointers:
        pytest.skip("the device has no addresses")
    return Memory(gpu)


@pytest.mark.parametrize("name", [name for name in DEVICES if name not in GPUS])
def test_a_device_without_addresses_refuses(named_device, name):
    host = np.zeros(4, "f4")
    with pytest.raises(cubec.UnsupportedError, match=f"{name} has no addresses"):
        cubec.device(named_device(name)).from_address(host.ctypes.data, 4, "f32")


def test_it_is_a_tensor_like_any_other(gpu, memory, build):
    k, host = build(SOURCE), np.arange(256, dtype="f4")
    whole, grid = gpu.from_address(memory.address, 256, "f32"), host[1:].reshape(15, 17)[:4, :6:2].T
    x = gpu.from_address(memory.address + 4, (3, 4), np.float32, strides=(2, 17))
    assert_array_equal(x[1:].T.numpy(), grid[1:].T)
    assert_array_equal(x.view("u32").numpy(), grid.view("u4"))
    assert float(ops.sum(x)) == grid.sum()
    assert float(gpu.from_address(memory.address + 1020, (), "f32")) == 255

    class Shared:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    twos = gpu.from_address(memory.address + 8, (3, 4), "f32", strides=(0, 0))
    with gpu.record() as step:
        k.add(twos, x)
    step.run(times=2)
    for out in x, x, Shared():
        k.add(twos, out)
    grid += 10
    assert_array_equal(whole.numpy(), host)
    with pytest.raises(cubec.LaunchError, match="overlaps"):
        k.add(whole[:12].reshape(3, 4), x)
    with pytest.raises(cubec.LaunchError, match="repeats an element"):
        k.add(x, twos)


def test_the_memory_is_neither_freed_nor_reused(gpu, memory):
    gpu.from_address(memory.address, 256, "f32").view("u8")
    gc.collect()
    gpu.zeros(256, "f32")
    gpu.release_memory()
    assert gpu.from_address(memory.address, 256, "f32").numpy().tolist() == list(range(256))


@pytest.mark.parametrize("use", ["first launch", "later launch", "recording"])
@pytest.mark.usefixtures("memory")
def test_the_owner_lives_until_the_work_on_its_memory_has_run(gpu, build, use):
    k, owner, out = build(SOURCE), Memory(gpu), gpu.zeros(8, "f32")
    x, owner = gpu.from_address(owner.address, 256, "u32", owner=owner)[8:16].view("f32"), weakref.ref(owner)
    # Neither a trace for our own tensors nor one for another caller's may drop it.
    for _ in range(3 * (use == "later launch")):
        k.add(gpu.zeros(8, "f32"), out)
        k.add(gpu.from_address(owner().address, 8, "f32", strides=0), out)
    gpu.sync()
    if use == "recording":
        with gpu.record() as step:
            k.add(x, out)
    else:
        k.add(x, out)
    del x
    gc.collect()
    assert owner()
    if use == "recording":
        step.run()
        del step
    assert out.numpy().tolist() == list(range(8, 16))
    gpu.sync()
    gc.collect()
    assert not owner()


def test_an_empty_tensor_needs_no_memory(gpu, memory):
    for address in 0, memory.address + 1024:
        assert gpu.from_address(address, (0, 3), "f32").numpy().shape == (0, 3)


def test_bad_parts_are_refused(gpu, memory):
    start, host = memory.address, np.zeros(4, "f4")
    for address, shape, dtype, strides, words in [
        (0, 4, "f32", None, "is null"),
        *((each, 4, "f32", None, "`address` must be") for each in (-4, 2**64, float(start), None, True, host)),
        (start + 2, 4, "f32", None, "not a multiple of 4 bytes"),
        (host.ctypes.data, 4, "f32", None, "is not memory of"),
        (start, -1, "f32", None, "`shape` must be"),
        (start, (2**40, 2**40), "f32", (0, 0), "`shape` has more"),
        (start, 4, "f33", None, "not a scalar type"),
        *((start, (2, 2), "f32", each, "`strides` must be") for each in (1, (2, -1), (2.0, 1), (2**60, 1), "ab")),
        (start, 257, "f32", None, "1,028 bytes .* ends after 1,024"),
        (start + 4, 256, "f32", None, "ends after 1,020"),
        (start, (2, 2), "f32", (255, 1), "1,028 bytes"),
        (start, 2**59, "f32", 2**59, "ends after"),
    ]:
        with pytest.raises(cubec.LaunchError, match=words):
            gpu.from_address(address, shape, dtype, strides)
    assert gpu.from_address(start, (2, 2), "f32", (254, 1)).numpy().tolist() == [[0, 1], [254, 255]]
