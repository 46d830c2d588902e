"""Plain kernels against parallel Numba, and operations against PyTorch, through OpenCL on the CPU.

Both sides take the same host arrays, and a call's whole time counts. Needs an idle machine, and `pip install numba`.
"""

from functools import cache, partial

import figures
import numpy as np

import cubec
from cubec import ops
from cubec.runtime import timing

RANDOM = np.random.default_rng(0)
# The pause lets the other side's threads stop spinning.
CLOCK = timing.Clock(wait=lambda: None, seconds=0.015, pause=0.02)
ROUNDS = 21
CACHED_BYTES = 16 << 20


@cache
def device():
    return next(each for each in cubec.devices() if each.api == "opencl" and each.is_cpu)


def floats(*shape, dtype="f4"):
    return RANDOM.random(shape, dtype)


def compare(name, detail, ours, peer, theirs, bar):
    times = CLOCK.medians({"ours": ours, peer: theirs}, ROUNDS)
    figures.report(name, "calls/s", 1 / times["ours"], peer, 1 / times[peer], bar, detail)


def against_numba(title, detail, file, name, arguments, written, tolerance, bar=None):
    """`written` is the place of the result among the arguments."""
    import numba_peers

    if not figures.is_chosen(name):
        return
    kernel = getattr(cubec.load(figures.ROOT / "benchmarks" / f"{file}.cube"), name).using(device=device())
    ours, theirs = partial(kernel, *arguments), partial(getattr(numba_peers, name), *arguments)
    theirs()
    expected = arguments[written].astype("f8")
    arguments[written][...] = 0
    ours()
    error = np.linalg.norm(arguments[written] - expected) / np.linalg.norm(expected)
    assert error <= tolerance, f"the relative error of {name} is {error}"
    compare(title, detail, ours, "Numba", theirs, bar)


def first_drafts():
    for side, dtype in (256, "f4"), (101, "f4"), (200, "f8"):
        u = floats(side, side, side, dtype=dtype)
        arguments = u, np.empty_like(u), u.dtype.type(0.1)
        against_numba("7-point stencil", f"{side}^3 {u.dtype}", "plain/stencil", "heat", arguments, 1, 1e-6, 0.7)
    arguments = floats(8192, 8), np.empty((8192, 3), "f4"), np.float32(0.01)
    against_numba("n-body", "8,192", "plain/nbody", "forces", arguments, 1, 1e-4, 0.7)
    image, weights = RANDOM.integers(0, 256, (1080, 1920, 3), "u1"), floats(5, 5)
    arguments = image, weights / weights.sum(), np.empty_like(image)
    against_numba("5x5 filter on RGB bytes", "1080p", "plain/conv", "convolve", arguments, 2, 1e-3, 0.7)


def kernels():
    count = 1 << 21
    against_numba("Mandelbrot", "1024 x 768", "cpu", "mandelbrot", (np.empty((768, 1024), "i4"), 100), 0, 2e-2)
    for t in 20 * floats(count), 20 * floats(count, dtype="f8"):
        against_numba("exp, sin and log", str(t.dtype), "cpu", "damped", (t, np.empty_like(t)), 1, 1e-6)
    table, indices = floats(1 << 16), RANDOM.integers(0, 1 << 16, count, "i4")
    against_numba("A gather", "from 65,536", "cpu", "look_up", (table, indices, np.empty(count, "f4")), 2, 0)
    starts = np.cumsum([0, *RANDOM.integers(0, 32, count // 32)], dtype="i4")
    arguments = starts, indices, floats(count), table, np.empty(count // 32, "f4")
    against_numba("A sparse product", "rows of 0 to 31", "cpu", "sparse_product", arguments, 4, 1e-6)
    arguments = floats(4096, 1024), np.empty(4096, "f4")
    against_numba("Norms of rows", "4096 x 1024", "cpu", "row_norms", arguments, 1, 1e-6)


def operations():
    import torch

    cases = {
        "sum": (ops.sum, torch.sum),
        "sum of rows": (partial(ops.sum, axis=1), partial(torch.sum, dim=1)),
        "sum of columns": (partial(ops.sum, axis=0), partial(torch.sum, dim=0)),
        "softmax": (ops.softmax, partial(torch.softmax, dim=-1)),
        "transposed copy": (lambda x, device: ops.contiguous(x.T, device=device), lambda x: x.T.contiguous()),
    }
    for name, (ours, theirs) in cases.items():
        for shape in ((4096, 4096), (1001, 1531), (100000, 30), (256, 256)) if figures.is_chosen(name) else ():
            tensor = torch.from_numpy(floats(*shape))
            # The two libraries take turns as our argument.
            x = tensor if shape[0] % 2 else tensor.numpy()
            np.testing.assert_allclose(ours(x, device=device()), theirs(tensor.double()), rtol=1e-5)
            works = partial(ours, x, device=device()), "PyTorch", partial(theirs, tensor)
            title = f"{name.capitalize()} on the CPU{', in the cache' * (tensor.nbytes < CACHED_BYTES)}"
            compare(title, "{:,} x {:,}".format(*shape), *works, 0.9)


if __name__ == "__main__":
    figures.main(__doc__, first_drafts, kernels, operations, on_cpu=["first_drafts", "kernels", "operations"])
