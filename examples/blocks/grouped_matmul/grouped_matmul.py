"""The products of eight experts in one launch. The host need not know how many rows each has."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("grouped_matmul.cube"))
random, counts = np.random.default_rng(0), [0, 130, 1, 0, 0, 128, 20, 0]
# Small integers, so that the sums are exact.
a, b = (random.integers(-3, 4, shape).astype("f2") for shape in [(sum(counts), 72), (8, 40, 72)])
out = np.empty((len(a), 40), "f2")
kernels.grouped_matmul(a, b, np.cumsum([0, *counts], dtype="i4"), out)

np.testing.assert_array_equal(out, np.einsum("rk,rnk->rn", a.astype("f4"), b.repeat(counts, axis=0)))

print(f"grouped_matmul on {cubec.device().name} matches NumPy")
