"""One block kernel as a matmul, as an einsum and as a strided convolution. Only the binding differs."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import cubec
from cubec import tile

contract, device = cubec.load(Path(__file__).with_name("contract.cube")).contract, cubec.device()
random = np.random.default_rng(0)


def halves(*shape):
    return random.integers(-2, 3, shape).astype("f2")


a, b, out = halves(2, 70, 96), halves(96, 40), np.empty((2, 70, 40), "f2")
plan = tile.Launcher(tile.Space(b=2, m=70, n=40, k=96))
given = (a, "mk"), (b, "kn"), (out, "mn")
contract(*(plan.arg(each).axes(*axes).batches("b").build() for each, axes in given), n=64)
np.testing.assert_array_equal(out, a @ b)

# The parts of a merged axis count as that axis, so each operand still has a batch, rows and columns.
queries, keys, out = halves(2, 70, 3, 64), halves(2, 40, 3, 64), np.empty((2, 3, 70, 40), "f2")
plan = tile.Launcher(tile.Space(b=2, h=3, q=70, k=40, d=64).merged(heads=["b", "h"]))
given = (queries, "bqhd"), (keys.transpose(0, 2, 3, 1), "bhdk"), (out, "bhqk")
contract(*(plan.arg(each).axes(*axes).in_stride_order().build() for each, axes in given), n=64)
np.testing.assert_array_equal(out, np.einsum("bqhd,bkhd->bhqk", queries, keys))

# Channels last, with a stride of 2 and a padding of 1. `g` numbers the groups, of which there is one.
x, weights, out = halves(1, 2, 9, 11, 16), halves(3, 3, 16, 24), np.empty((2, 5, 6, 24), "f2")
plan = tile.Launcher(tile.Space(g=1, n=2, p=5, q=6, o=24, r=3, s=3, c=16).merged(m=[*"npq"], k=[*"rsc"]))
contract(
    plan.arg(x).gathered("g", "n", 2 * tile.axis("p") + "r" - 1, 2 * tile.axis("q") + "s" - 1, "c").build(),
    plan.arg(weights).axes(*"rsco").batches("g").build(),
    plan.arg(out).axes(*"npqo").batches("g").build(),
    n=64,
)
windows = sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))[:, ::2, ::2]
np.testing.assert_array_equal(out, np.einsum("npqcrs,rsco->npqo", windows, weights))
print(f"a matmul, an einsum and a convolution on {device.name} match NumPy")
