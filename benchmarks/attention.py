"""`ops.attention` against PyTorch's FlashAttention-2 and cuDNN back ends, on random data, with the rivals taking turns.

Needs a Hopper GPU and PyTorch. Run: python benchmarks/attention.py [bars] [other] [decode]
"""

import functools
import statistics
import sys
import time

import torch
from measure import alternate, from_cold_cache, on_stream, report
from torch.nn.attention import SDPBackend, sdpa_kernel

from cubec import ops

PEERS = {"FA2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def operands(batch, heads, key_heads, queries, keys, size, dtype=torch.bfloat16):
    shapes = [(batch, heads, queries, size), *[(batch, key_heads, keys, size)] * 2]
    return [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]


def theirs(backend, q, k, v, causal):
    with sdpa_kernel(backend):
        is_grouped = q.shape[1] != k.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=is_grouped)


def race(arrays, causal, timer):
    """Checks every row, since a race would spoil only a few."""
    rivals = {name: functools.partial(theirs, backend, *arrays, causal) for name, backend in PEERS.items()}
    rivals["ours"] = functools.partial(ops.attention, *arrays, causal)
    first, expected = rivals["ours"](), rivals["FA2"]().float()
    error = ((first.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    assert error < 2e-2, error
    assert all(torch.equal(first, rivals["ours"]()) for _ in range(20))
    # The card slows as it reaches its power limit, so turns are short and go both ways.
    rivals = {name: (work, timer) for name, work in rivals.items()}
    orders = [alternate(dict(list(rivals.items())[::way]), rounds=10, repeats=4) for way in (1, -1)]
    return {name: statistics.mean(times[name] for times in orders) for name in rivals}


def show(what, times, amount, unit, bars):
    speeds = {name: f"{amount / seconds:.0f} {unit}" for name, seconds in times.items()}
    for peer, bar in zip(PEERS, bars, strict=True):
        report(what, speeds["ours"], f"{peer} {speeds[peer]}", times[peer] / times["ours"], bar)


def prefill(shape, causal, bars=(1, 1), dtype=torch.bfloat16):
    q, k, v = operands(*shape, dtype)
    operations = 4 * q.numel() * k.shape[2] / (1 + causal)
    what = f"{shape} {str(dtype)[6:]}{' causal' * causal}"
    show(what, race((q, k, v), causal, on_stream), operations / 1e12, "TFLOP/s", bars)


def bars():
    for causal in False, True:
        prefill((4, 16, 16, 4096, 4096, 128), causal, (1.4, 0.8))


def other():
    prefill((4, 16, 16, 4096, 4096, 128), False, dtype=torch.float16)
    prefill((1, 32, 8, 16384, 16384, 128), True)
    prefill((16, 16, 16, 1000, 1000, 128), True)
    for causal in False, True:
        prefill((4, 32, 32, 4096, 4096, 64), causal)


def decode():
    for shape in (8, 32, 8, 1, 8192, 128), (1, 32, 8, 1, 32768, 128):
        q, k, v = operands(*shape)
        times = race((q, k, v), False, from_cold_cache)
        show(f"{shape}", times, 4 * k.numel() / 1e9, "GB/s", (1, 1))
    q, k, v = operands(1, 32, 8, 1, 2048, 128)
    ops.attention(q, k, v, True, key_length=1)
    start = time.perf_counter()
    for length in range(200):
        ops.attention(q, k, v, True, key_length=length)
    print(f"host time of a call with a new `key_length`: {(time.perf_counter() - start) / 200 * 1e6:.1f} us")


if __name__ == "__main__":
    for part in bars, other, decode:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
