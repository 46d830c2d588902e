"""Dropout with no stored mask. It draws the numbers that `ops.uniform` gives for the same seed."""

from pathlib import Path

import numpy as np

import cubec
from cubec import ops

kernels = cubec.load(Path(__file__).with_name("dropout.cube"))
x = np.random.default_rng(0).normal(size=(7, 701)).astype("f4")
out = np.empty_like(x)
kernels.dropout(x, out, 0.25, 42)

np.testing.assert_allclose(out, np.where(ops.uniform(x.shape, 42) >= 0.25, x / 0.75, 0), rtol=1e-6)

print(f"dropout on {cubec.device().name} matches NumPy")
