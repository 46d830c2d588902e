"""Calls kernels through a typed module. Write that module first:

cubec bindings examples/bindings/filters.cube -o examples/bindings/filters.py
"""

import filters
import numpy as np

signal = np.arange(8, dtype=np.float32)
filters.adjust(signal, filters.Affine(gain=2.0, offset=-7.0))
np.testing.assert_array_equal(signal, 2 * np.arange(8) - 7)

out = np.empty_like(signal)
filters.smooth(signal, out, filters.Edge.Nearest, radius=2, A=filters.Relu)
means = np.convolve(np.pad(signal, 2, mode="edge"), np.ones(5) / 5, mode="valid")
np.testing.assert_allclose(out, np.maximum(means, 0), rtol=1e-6)

print("the filters match NumPy")
