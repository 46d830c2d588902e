"""Softmax of rows whose length is odd."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("softmax.cube"))
# `exp` of these would overflow, had the kernel not subtracted each row's largest.
x = np.random.default_rng(0).normal(loc=100, scale=4, size=(5, 1001)).astype("f4")
out = np.empty_like(x)
kernels.softmax(x, out)

powers = np.exp(x.astype("f8"))
np.testing.assert_allclose(out, powers / powers.sum(axis=1, keepdims=True), rtol=1e-5)

print(f"softmax on {cubec.device().name} matches NumPy")
