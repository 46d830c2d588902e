"""The gated activation of a transformer's feed-forward layer."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("swiglu.cube"))
gate, up = np.random.default_rng(0).normal(scale=3, size=(2, 7, 701)).astype("f4")
out = np.empty_like(gate)
kernels.swiglu(gate, up, out)

np.testing.assert_allclose(out, gate / (1 + np.exp(-gate.astype("f8"))) * up, rtol=1e-4, atol=1e-6)

print(f"swiglu on {cubec.device().name} matches NumPy")
