"""Cross-entropy and its gradient, for rows that are longer than a block."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("cross_entropy.cube"))
logits = np.random.default_rng(0).normal(scale=3, size=(4, 9001)).astype("f4")
# Classes can be ruled out, even a whole chunk of them.
logits[1, :8500] = -np.inf
labels = np.int32([0, 9000, 8192, 77])
loss, gradient = np.empty(4, "f4"), np.empty_like(logits)
kernels.cross_entropy(logits, labels, loss, gradient)

powers = np.exp(logits.astype("f8"))
chances, is_label = powers / powers.sum(axis=1, keepdims=True), np.arange(9001) == labels[:, None]
np.testing.assert_allclose(loss, -np.log(chances[is_label]), rtol=1e-5)
np.testing.assert_allclose(gradient, chances - is_label, rtol=1e-4)

print(f"cross_entropy on {cubec.device().name} matches NumPy")
