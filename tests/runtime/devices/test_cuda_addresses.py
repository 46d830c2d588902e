"""`from_address` over the memory of PyTorch's and CuPy's allocators."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
from support.devices import torch_on_cuda

import cubec
from cubec import ops

torch = torch_on_cuda()
cupy = pytest.importorskip("cupy")
# About 50 ms.
CYCLES = 100_000_000

EXPANDABLE = """
import torch, cubec

gpu, x = cubec.device("cuda"), torch.ones(50 << 20, dtype=torch.int32, device="cuda")
print(int(cubec.ops.sum(gpu.from_address(x.data_ptr(), x.shape, x.dtype, owner=x))) == x.numel())
try:
    gpu.from_address(x.data_ptr(), 4 * x.numel(), x.dtype)
except cubec.LaunchError as error:
    print(error)
"""


def over(tensor):
    return cubec.device("cuda").from_address(tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.stride(), tensor)


def test_a_matmul_on_pytorchs_memory_goes_back_through_dlpack():
    a, b = (torch.randint(-2, 3, (256, 256), device="cuda").half() for _ in range(2))
    out = torch.empty_like(a)
    for _ in range(3):
        result = torch.from_dlpack(ops.matmul(over(a), over(b.T), out=over(out.zero_())))
        assert result.data_ptr() == out.data_ptr() and torch.equal(result, a @ b.T)
    assert torch.equal(torch.from_dlpack(over(a).view("i32")), a.view(torch.int32))


@pytest.mark.parametrize("allocator", ["alloc", "malloc_managed", "malloc_async"])
def test_each_of_cupys_allocators(allocator):
    gpu, memory = cubec.device("cuda"), getattr(cupy.cuda, allocator)(4096)
    theirs = cupy.ndarray(1024, "f4", memory)
    theirs[:] = 3
    x = gpu.from_address(memory.ptr, 1024, "f32", owner=memory)
    ops.cumsum(x[:512], out=x[512:])
    assert theirs[512:].tolist() == list(range(3, 1537, 3))
    with pytest.raises(cubec.LaunchError, match="the tensor spans"):
        gpu.from_address(memory.ptr, 1 << 40, "f32")


def test_a_segment_that_is_mapped_in_pieces():
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    done = subprocess.run([sys.executable, "-c", EXPANDABLE], env=environment, capture_output=True, text=True)
    assert done.stdout.startswith("True\nthe tensor spans"), done.stdout + done.stderr


def test_pinned_and_freed_memory_is_refused():
    with pytest.raises(cubec.LaunchError, match="pinned memory of the host"):
        over(torch.ones(8).pin_memory())
    cupy.cuda.runtime.free(address := cupy.cuda.runtime.malloc(64 << 20))
    with pytest.raises(cubec.LaunchError, match="have been freed"):
        cubec.device("cuda").from_address(address, 8, "f32")


def test_another_stream_waits_for_the_owners_and_the_owner_outlives_the_launch():
    stream = torch.cuda.Stream()
    for value in 1, 2, 3:
        owner = torch.zeros(1024, device="cuda")
        torch.cuda._sleep(CYCLES)
        x, owner = over(owner.fill_(value)), weakref.ref(owner)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES // 10)
            total = ops.sum(x)
        del x
        # It would get the same memory, if that had been let go.
        torch.zeros(1024, device="cuda")
        assert float(total) == 1024 * value
    cubec.device("cuda").sync()
    gc.collect()
    assert owner() is None


def test_a_graph_captures_it():
    x, out, graph = torch.ones(1024, device="cuda"), torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.sum(over(x), out=over(out))
    x.fill_(2)
    graph.replay()
    assert out.item() == 2048
