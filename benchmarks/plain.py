"""Unit kernels as a newcomer writes them, with their bounds checks, against the same algorithms in CUDA C from nvcc.

Each twin runs with several shapes of block, and the fastest counts. Needs an NVIDIA GPU, PyTorch, CuPy and nvcc.
"""

import functools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cupy
import figures
import numpy as np
import torch
from common import check, events
from figures import report

import cubec

FOLDER = Path(__file__).with_name("plain")
PEER = "CUDA C"
BLOCKS = {1: [(128,), (256,), (512,)], 2: [(16, 16), (32, 8), (128, 2), (8, 16)]}
CASES = {}


class Case(NamedTuple):
    title: str
    ours: Callable
    # Ours takes these, and the twin the same or its own, and then its sizes.
    arguments: tuple
    out: torch.Tensor
    sizes: tuple
    # The twin's threads along x, y and z.
    threads: tuple
    tolerance: float = 1e-5
    block: tuple | None = None
    twin_arguments: tuple | None = None


def case(function):
    CASES[function.__name__] = function
    return function


@functools.cache
def module(name):
    return cubec.load(FOLDER / f"{name}.cube")


@functools.cache
def twins():
    return cupy.RawModule(code=(FOLDER / "twins.cu").read_text(), backend="nvcc", options=("-O3",))


def normal(*shape):
    return torch.randn(shape, device="cuda")


def integers(end, *shape, dtype=torch.uint8):
    return torch.randint(0, end, shape, device="cuda", dtype=dtype)


def blank(*shape, dtype=torch.float32):
    return torch.zeros(shape, device="cuda", dtype=dtype)


@case
def heat(n=512):
    u, out = normal(n, n, n), blank(n, n, n)
    return Case(f"7-point stencil, {n}³", module("stencil").heat, (u, out, 0.1), out, u.shape, u.shape)


@case
def forces(n=65_536):
    p, out = normal(n, 8).abs(), blank(n, 3)
    return Case(f"n-body on rows of 8, {n:,}", module("nbody").forces, (p, out, 0.01), out, (n,), (n,), 1e-4)


@case
def forces_tiled(n=65_536):
    p, out, kernel = normal(n, 4).abs(), blank(n, 4), module("nbody").forces_tiled
    return Case(f"n-body through shared memory, {n:,}", kernel, (p, out, 0.01), out, (n,), (n,), 1e-4, (256,))


@case
def trace(h=1080, w=1920, count=16, samples=16):
    spheres, out, kernel = torch.rand(count, 8, device="cuda"), blank(h, w, 3), module("trace")
    spheres[:, :3] = spheres[:, :3] * torch.tensor([8, 4, 4], device="cuda") - torch.tensor([4, 2, 9], device="cuda")
    camera = kernel.Mat3(*(kernel.Vec3(*row) for row in np.eye(3).tolist()))
    # Rounding sends a few rays another way.
    case = Case(f"Path tracer, {h}p", kernel.trace, (spheres, out, camera, samples), out, (count, h, w), (w, h), 2e-2)
    return case._replace(
        twin_arguments=(spheres, out, np.eye(3, dtype="f4").ravel().view([("rows", "f4", 9)]), samples)
    )


@case
def convolve(h=4320, w=7680):
    image, weights, out = (
        integers(256, h, w, 3),
        torch.rand(5, 5, device="cuda") / 13,
        blank(h, w, 3, dtype=torch.uint8),
    )
    kernel = module("conv").convolve
    return Case(f"5 x 5 filter on RGB bytes, {w} x {h}", kernel, (image, weights, out), out, (h, w), (w, h), 1e-4)


@case
def axpy(n=100_000_007):
    x, y = normal(n), normal(n)
    return Case(f"axpy, {n:,}", module("more").axpy, (0.5, x, y), y, (n,), (n,))


@case
def transpose(h=8000, w=9000):
    x, out = normal(h, w), blank(w, h)
    return Case(f"Transpose, {h} x {w}", module("more").transpose, (x, out), out, (h, w), (w, h))


@case
def matmul(n=2000):
    a, b, c = normal(n, n), normal(n, n), blank(n, n)
    return Case(f"Matmul by dot products, {n}³", module("more").matmul, (a, b, c), c, (n, n, n), (n, n))


@case
def matmul_shared(n=2000):
    title = f"Matmul through shared memory, {n}³"
    return matmul(n)._replace(title=title, ours=module("more").matmul_shared, block=(16, 16))


@case
def sparse(n=4_000_000):
    starts = torch.cat([blank(1, dtype=torch.int32), integers(16, n, dtype=torch.int32).cumsum(0, dtype=torch.int32)])
    count, y = int(starts[-1]), blank(n)
    near = torch.arange(count, device="cuda") * (n - 1000) // count + integers(1000, count, dtype=torch.int32)
    arguments = starts, near.int(), normal(count), normal(n), y
    return Case(f"Sparse matrix times vector, {n:,} rows", module("more").sparse, arguments, y, (n,), (n,))


@case
def bitonic(n=1 << 24):
    x, out, title = normal(n), blank(n), "Bitonic sort in shared memory, runs of 1,024"
    return Case(title, module("more").bitonic, (x, out), out, (), (n // 2,), block=(512,))


@case
def fourier(rows=32_768, n=1024):
    x, out, angles = normal(rows, n, 2), blank(rows, n, 2), torch.arange(n // 2, device="cuda") * (-2 * math.pi / n)
    arguments, title = (x, torch.stack([angles.cos(), angles.sin()], 1), out, n), f"FFT in shared memory, rows of {n:,}"
    return Case(title, module("more").fourier, arguments, out, (), (256 * rows,), block=(256,))


@case
def life(h=10_000, w=12_000):
    cells, out = integers(2, h, w), blank(h, w, dtype=torch.uint8)
    return Case(f"Life on a torus, {h} x {w}", module("more").life, (cells, out), out, (h, w), (w, h), 0)


@case
def wave(h=7001, w=9001):
    arguments = normal(h, w), normal(h, w), (out := blank(h, w)), h, w, 0.1
    return Case(f"Wave equation on flat arrays, {h} x {w}", module("more").wave, arguments, out, (), (w, h))


@case
def gray(h=8640, w=15_360):
    image, out = integers(256, h, w, 3), blank(h, w, dtype=torch.uint8)
    return Case(f"RGB to gray, {w} x {h}", module("more").gray, (image, out), out, (h, w), (w, h), 1e-3)


@case
def resize(h=8000, w=8000):
    x, out, title = normal(3000, 5000), blank(h, w), f"Bilinear resize, to {h} x {w}"
    return Case(title, module("more").resize, (x, out, 2999 / h, 4999 / w), out, (*x.shape, h, w), (w, h), 1e-3)


@case
def search(n=20_000_000, length=5000):
    arguments = normal(length).sort().values, normal(n), (out := blank(n, dtype=torch.int32))
    return Case(f"Binary search in {length:,}", module("more").search, arguments, out, (length, n), (n,), 0)


@case
def nearest(n=2_000_000, count=64, width=8):
    arguments = normal(n, width), normal(count, width), (out := blank(n, dtype=torch.int32))
    title = f"Nearest of {count} centres in {width} dimensions"
    return Case(title, module("more").nearest, arguments, out, (n, count, width), (n,), 2e-3)


@case
def fir(n=20_000_000, count=63):
    arguments = normal(n + count - 1), normal(count), (out := blank(n))
    return Case(f"FIR filter of {count} taps", module("more").fir, arguments, out, (count, n), (n,))


@case
def blend(n=100_000_001):
    arguments = normal(n).bfloat16(), normal(n), (out := blank(n, dtype=torch.bfloat16))
    return Case(f"Lines of bf16 beside f32, {n:,}", module("more").blend, arguments, out, (n,), (n,))


def twin_calls(name, case):
    """One for each shape of block."""

    def passed(value):
        if isinstance(value, torch.Tensor):
            return np.uint64(value.data_ptr())
        return {float: np.float32, int: np.int32}.get(type(value), np.asarray)(value)

    kernel, calls = twins().get_function(name), {}
    arguments = tuple(map(passed, (*(case.twin_arguments or case.arguments), *case.sizes)))
    for block in [case.block] if case.block else BLOCKS[min(len(case.threads), 2)]:
        grid = tuple(-(-threads // size) for threads, size in zip(case.threads, (*block, 1), strict=False))
        calls[block] = functools.partial(kernel, grid, block, arguments)
    return calls


def compare(name, case):
    """The milliseconds of ours and of the twin."""
    calls, before = twin_calls(name, case), case.out.clone()
    next(iter(calls.values()))()
    expected = case.out.clone()
    case.out.copy_(before)
    (ours := functools.partial(case.ours, *case.arguments))()
    check(case.out, expected, case.tolerance)
    times = events().medians({"ours": ours, **calls}, rounds=5, calls=3)
    return times.pop("ours") * 1e3, min(times.values()) * 1e3


def cuda():
    torch.manual_seed(0)
    rates = []
    for name in filter(figures.is_chosen, CASES):
        with figures.attempt(name):
            case = CASES[name]()
            ours, theirs = compare(name, case)
            report(case.title, "runs/s", 1e3 / ours, PEER, 1e3 / theirs, 0.85)
            rates.append((1e3 / ours, 1e3 / theirs))
    ours, theirs = map(statistics.geometric_mean, zip(*rates, strict=True))
    report("Geometric mean", "runs/s", ours, PEER, theirs, 0.95)


if __name__ == "__main__":
    figures.main(__doc__, cuda, cases=CASES)
