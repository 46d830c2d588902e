"""A matmul with a fused bias and GELU, from tile operands. The same kernel takes a batch and transposed weights."""

import math
from pathlib import Path

import numpy as np

import cubec

folder = Path(__file__).parent
linear_gelu = cubec.load(folder / "linear_gelu.cube").linear_gelu.using(plan=folder / "linear_gelu.toml")
random = np.random.default_rng(0)
x, weights, bias = (random.normal(size=shape).astype("f2") / 4 for shape in [(2, 100, 96), (72, 96), (72,)])
result = np.empty((2, 100, 72), "f2")

linear_gelu(x, weights.T, bias, result)

linear = x.astype("f8") @ weights.T.astype("f8") + bias
np.testing.assert_allclose(result, linear / 2 * (1 + np.vectorize(math.erf)(linear / 2**0.5)), atol=2e-3)
print(f"linear_gelu on {cubec.device().name} matches NumPy")
