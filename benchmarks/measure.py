"""Timing and reporting that the benchmarks share. Rivals take turns within one run, since a GPU's speed drifts."""

import functools
import statistics
import time
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_stream(work, repeats):
    """Seconds for one call, by CUDA events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def by_clock(sync):
    """A timer like `on_stream` for another API, which includes its submission and its wait."""

    def timer(work, repeats):
        work()
        sync()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        sync()
        return (time.perf_counter() - start) / repeats

    return timer


def alternate(rivals, rounds=9, repeats=10):
    """The median seconds of each rival. A rival is a function, or a function and its timer."""
    times = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            work, timer = rival if isinstance(rival, tuple) else (rival, on_stream)
            times[name].append(timer(work, repeats))
    return {name: statistics.median(samples) for name, samples in times.items()}


def device_copy(size):
    """A rival that copies `size` bytes on the device, and the bytes that it moves."""
    source = torch.randint(0, 255, (size,), dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    return (lambda: destination.copy_(source)), 2 * size


def report(what, ours, theirs, ratio, bar, at_most=False):
    met = ratio <= bar if at_most else ratio >= bar
    sign = "<=" if at_most else ">="
    print(
        f"{what:44} {ours:>14} {theirs:>22} {ratio:6.3f}  (bar {sign} {bar:.2f}: {'met' if met else 'MISSED'})",
        flush=True,
    )


def report_bandwidth(what, moved, seconds, copied, copy_seconds, bar):
    ours, theirs = moved / seconds / 1e9, copied / copy_seconds / 1e9
    report(what, f"{ours:.0f} GB/s", f"copy {theirs:.0f} GB/s", ours / theirs, bar)


def in_rotation(works):
    """A rival that takes each of `works` in turn, so that no call finds its data in the L2. The calls are replayed
    from a graph, which hides the host's time."""
    graph = torch.cuda.CUDAGraph()
    for work in works:
        work()
    with torch.cuda.graph(graph):
        for work in works:
            work()
    return graph.replay, lambda replay, repeats: on_stream(replay, repeats) / len(works)


@functools.cache
def _past_the_cache():
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def from_cold_cache(work, repeats):
    """The median seconds of single calls, each after the L2 has been overwritten, which also hides the host's time."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        _past_the_cache().zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
