"""`ops.sort`, `argsort`, `topk` and `compress` against PyTorch and CuPy, by the host's clock, since some of them wait.

Needs an NVIDIA GPU, PyTorch and CuPy. PyTorch's `sort` always makes indices too.
"""

from functools import partial

import cupy
import figures
import torch
from figures import attempt, report

from cubec import ops
from cubec.runtime import timing

LONG, LOGITS = 1 << 26, (256, 128256)
I32, I64, F32, BF16 = torch.int32, torch.int64, torch.float32, torch.bfloat16


def keys(shape, dtype, below=None):
    """Normal floats, or integers from the whole range or from 0 up to `below`."""
    shape = shape if isinstance(shape, tuple) else (shape,)
    if dtype.is_floating_point:
        return torch.randn(shape, device="cuda").to(dtype)
    bounds = (0, below) if below else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(*bounds, shape, dtype=dtype, device="cuda")


def compare(name, x, ours, peers, bar, detail=""):
    times = timing.Clock(torch.cuda.synchronize, seconds=0.01).medians({"ours": ours, **peers}, rounds=5)
    rates = {each: x.numel() / seconds / 1e9 for each, seconds in times.items()}
    size = " x ".join(f"{extent:,}" for extent in x.shape)
    detail = f"{size} {str(x.dtype).removeprefix('torch.')} {detail}".strip()
    for peer in peers:
        report(name, "Gkey/s", rates["ours"], peer, rates[peer], bar, detail)


def sorting(name, x, function="sort", bar=None, detail=""):
    with attempt(name):
        ours, expected = partial(getattr(ops, function), x), x.sort(stable=True)
        assert torch.equal(ours(), expected.values if function == "sort" else expected.indices)
        peers = {"PyTorch": partial(getattr(torch, function), x, stable=True)}
        if x.dtype is not BF16:
            peers["CuPy"] = partial(getattr(cupy, function), cupy.asarray(x))
        compare(name, x, ours, peers, bar, detail)


def selecting(name, x, k, bar=None):
    with attempt(name):
        for ours, expected in zip(ops.topk(x, k), x.sort(stable=True, descending=True), strict=True):
            assert torch.equal(ours, expected[..., :k])
        compare(name, x, partial(ops.topk, x, k), {"PyTorch": partial(torch.topk, x, k)}, bar, f"k={k}")


def sort():
    for dtype in I32, F32:
        sorting("Sorting 2²⁶ 32-bit keys", keys(LONG, dtype), bar=1.0)
    for below in 1, 1000:
        sorting("Sorting keys with few values", keys(LONG, I32, below), detail=f"below {below}")
    for dtype in BF16, I64:
        sorting("Sorting 16- and 64-bit keys", keys(LONG, dtype))
    for length in 1000, 100_000, 3_000_000:
        sorting("Sorting fewer keys", keys(length, I32))
    for dtype in I32, F32:
        sorting("argsort of 2²⁶ keys", keys(LONG, dtype), "argsort")
    for length in 20, 300, 3000, 30_000:
        sorting("argsort of many rows", keys(((1 << 23) // length, length), F32), "argsort")


def topk():
    for dtype in F32, BF16:
        selecting("Top 50 of 256 rows of 128,256", keys(LOGITS, dtype), 50, bar=2.0)
    for shape, k in (LOGITS, 2000), ((1, 50257), 40), ((30_000, 160), 6), ((3000, 3000), 100), (LONG, 1000):
        selecting("topk of other shapes", keys(shape, F32), k)


def compress():
    for length, share in (LONG, 0.5), (LONG, 0.01), (100_000, 0.5):
        x, condition = keys(length, F32), torch.rand(length, device="cuda") < share
        assert torch.equal(ops.compress(condition, x), x[condition])
        peers = {
            "PyTorch": partial(x.__getitem__, condition),
            "CuPy": partial(cupy.asarray(x).__getitem__, cupy.asarray(condition)),
        }
        compare("compress", x, partial(ops.compress, condition, x), peers, None, f"keeping {share:.0%}")


if __name__ == "__main__":
    figures.main(__doc__, sort, topk, compress)
