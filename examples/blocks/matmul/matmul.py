"""A matrix product whose sides are no multiple of the block."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("matmul.cube"))
random = np.random.default_rng(0)
# Small integers, so that the sums are exact.
a, b = (random.integers(-3, 4, shape).astype("f2") for shape in [(130, 72), (72, 264)])
c = np.empty((130, 264), "f2")
kernels.matmul(a, b, c)

np.testing.assert_array_equal(c, a.astype("f4") @ b)

print(f"matmul on {cubec.device().name} matches NumPy")
