"""Layer norm, and its gradients from the statistics that the forward pass keeps."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("layer_norm.cube"))
random = np.random.default_rng(0)
x, dout = random.normal(loc=1, size=(2, 70, 301)).astype("f4")
weight, bias = random.normal(size=(2, 301)).astype("f4")

out, mean, scale = np.empty_like(x), np.empty(70, "f4"), np.empty(70, "f4")
kernels.layer_norm(x, weight, bias, out, mean, scale, 1e-5)
dx, dweight, dbias = np.empty_like(x), np.zeros_like(weight), np.zeros_like(bias)
kernels.layer_norm_backward(dout, x, weight, mean, scale, dx, dweight, dbias)

deviation = np.sqrt(x.var(axis=1, keepdims=True, dtype="f8") + 1e-5)
normal, weighted = (x - x.mean(axis=1, keepdims=True, dtype="f8")) / deviation, dout * weight
change = weighted - weighted.mean(axis=1, keepdims=True) - normal * (normal * weighted).mean(axis=1, keepdims=True)
np.testing.assert_allclose(out, normal * weight + bias, atol=1e-5)
np.testing.assert_allclose(dx, change / deviation, atol=1e-5)
np.testing.assert_allclose(dweight, (dout * normal).sum(axis=0), atol=1e-4)
np.testing.assert_allclose(dbias, dout.sum(axis=0, dtype="f8"), atol=1e-4)

print(f"layer_norm on {cubec.device().name} matches NumPy")
