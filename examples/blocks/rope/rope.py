"""Rotary position embedding, checked as a product of complex numbers."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("rope.cube"))
x = np.random.default_rng(0).normal(size=(5, 35, 48)).astype("f4")
positions = np.int32([0, 1, 2, 99, 40])
angles = np.arange(100)[:, None] * 10000.0 ** (-np.arange(24) / 24)
out = np.empty_like(x)
kernels.rope(x, positions, np.cos(angles).astype("f4"), np.sin(angles).astype("f4"), out)

turned = (x[..., :24] + 1j * x[..., 24:]) * np.exp(1j * angles[positions, None])
np.testing.assert_allclose(out, np.concatenate([turned.real, turned.imag], axis=2), atol=1e-6)

print(f"rope on {cubec.device().name} matches NumPy")
