"""The memory-bound operations against a device copy, PyTorch eager and torch.compile, with data far past the L2.

Needs an NVIDIA GPU and PyTorch. Run: python benchmarks/memory_bound.py [part ...]

Each part has a process of its own, since torch.compile is slow to start. All get ready together, and then they take
turns on the GPU. Bandwidth counts one read of the input and one write of the result.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from measure import alternate, by_clock, device_copy, report, report_bandwidth
from torch.nn import functional

import cubec
from cubec import ops

BYTES = 1 << 30


class Work(NamedTuple):
    """`ours` and `theirs` take the same arguments."""

    ours: Callable
    theirs: Callable
    dtype: torch.dtype
    weights: int = 0


WORKS = {
    "softmax": Work(ops.softmax, lambda x: torch.softmax(x, -1), torch.bfloat16),
    "rms_norm": Work(ops.rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), torch.bfloat16, 1),
    "layer_norm": Work(ops.layer_norm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b), torch.bfloat16, 2),
    "sum": Work(ops.sum, torch.sum, torch.float32),
    "transpose": Work(lambda x: ops.contiguous(x.T), lambda x: x.T.contiguous(), torch.float32),
    "cumsum": Work(ops.cumsum, lambda x: torch.cumsum(x.view(-1), 0), torch.float32),
}
NORMS = "softmax", "rms_norm", "layer_norm"
# The work, the length of its rows, and its bars against a copy and against the better peer.
PARTS = {
    **{name: (name, 4096, 0.85, 0.98) for name in NORMS},
    **{f"{name}_long": (name, 131072, None, 1.2) for name in NORMS},
    "sum": ("sum", 4096, 0.85, 0.98),
    "transpose": ("transpose", 16384, 0.85, 0.98),
    "cumsum": ("cumsum", 4096, None, 1.0),
}


def checked(result, work, arguments):
    """The bytes that it moved. The reference is large, so one part at a time may hold it."""
    expected = work.theirs(*(each.double() for each in arguments))
    error = (result - expected).norm() / expected.norm()
    del expected
    torch.cuda.empty_cache()
    assert error < (4e-3 if result.dtype == torch.bfloat16 else 1e-4), f"the relative error is {error}"
    return arguments[0].nbytes + result.nbytes


def operands(work, length):
    shapes = [(BYTES // work.dtype.itemsize // length, length), *[(length,)] * work.weights]
    return [torch.randn(shape, device="cuda", dtype=work.dtype) for shape in shapes]


def on_cuda(part):
    name, length, copy_bar, peer_bar = PARTS[part]
    work, (copy, copied) = WORKS[name], device_copy(BYTES)
    arguments, compiled = operands(work, length), torch.compile(work.theirs, dynamic=False)
    rivals = {
        "ours": lambda: work.ours(*arguments),
        "eager": lambda: work.theirs(*arguments),
        "compiled": lambda: compiled(*arguments),
        "copy": copy,
    }
    if part in NORMS:
        ragged = operands(work, length + 1)
        rivals["ragged"] = lambda: work.ours(*ragged)
    compiled(*arguments)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()

    def measure():
        moved = checked(work.ours(*arguments), work, arguments)
        times = alternate(rivals, rounds=5)
        speeds = {rival: moved / seconds / 1e9 for rival, seconds in times.items()}
        what, ours = f"{name}, rows of {length:,}", f"{speeds['ours']:.0f} GB/s"
        if copy_bar:
            report_bandwidth(what, moved, times["ours"], copied, times["copy"], copy_bar)
        peers = f"eager {speeds['eager']:.0f}, compiled {speeds['compiled']:.0f}"
        report(what, ours, peers, speeds["ours"] / max(speeds["eager"], speeds["compiled"]), peer_bar)
        if "ragged" in times:
            speed = checked(work.ours(*ragged), work, ragged) / times["ragged"] / 1e9
            report(f"{name}, rows of {length + 1:,}", f"{speed:.0f} GB/s", ours, speed / speeds["ours"], 0.80)

    return measure


def on_wgpu():
    device, (copy, copied) = cubec.device("wgpu"), device_copy(BYTES)
    assert torch.cuda.get_device_name() in device.description, f"{device} is not the same card"
    x = torch.randn(BYTES // 4 // 4096, 4096, device="cuda")
    ours, rivals, results = device.tensor(x.cpu()), {"copy": copy}, {}
    for name in "sum", "softmax":
        run, out = WORKS[name].ours, WORKS[name].ours(ours)
        results[name] = out
        rivals[name] = (lambda run=run, out=out: run(ours, out=out)), by_clock(device.sync)

    def measure():
        times = alternate(rivals, rounds=5, repeats=50)
        for name, out in results.items():
            size = checked(torch.from_numpy(out.numpy()).cuda(), WORKS[name], [x])
            report_bandwidth(f"{name} f32, wgpu", size, times[name], copied, times["copy"], 0.75)

    return measure


def run_part(part, ready, turn):
    try:
        measure = on_wgpu() if part == "wgpu" else on_cuda(part)
    finally:
        ready.wait()
    with turn:
        measure()
        torch.cuda.empty_cache()


def main(parts):
    if unknown := set(parts) - {*PARTS, "wgpu"}:
        sys.exit(f"there is no part {', '.join(unknown)}; use {', '.join(PARTS)} or wgpu")
    # Otherwise each part starts a pool of compilers.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    ready, turn = context.Barrier(len(parts)), context.Lock()
    processes = [context.Process(target=run_part, args=(part, ready, turn)) for part in parts]
    for process in processes:
        process.start()
    print(torch.cuda.get_device_name(), flush=True)
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main(sys.argv[1:] or [*PARTS, "wgpu"])
