"""Causal attention and three variants, at a length that is no multiple of a block."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("attention.cube"))
variants = cubec.load(Path(__file__).with_name("variants.cube"))
q, k, v = np.random.default_rng(0).normal(size=(3, 2, 210, 64)).astype("f2")
log2_e, cap, window = np.log2(np.e), 2.0, 50
scores = q.astype("f8") @ k.swapaxes(1, 2) / 8
distance = np.arange(210)[:, None] - np.arange(210)

for kernel, scalars, shown, is_seen in [
    (kernels.attention, [], scores, distance >= 0),
    (variants.full_attention, [], scores, True),
    (variants.capped_attention, [cap * log2_e], cap * np.tanh(scores / cap), distance >= 0),
    (variants.windowed_attention, [window], scores, (distance >= 0) & (distance < window)),
]:
    out = np.full_like(q, np.nan)
    kernel(q, k, v, out, log2_e / 8, *scalars)

    weights = np.exp(shown) * is_seen
    np.testing.assert_allclose(out, weights / weights.sum(axis=2, keepdims=True) @ v, atol=4e-3)

print(f"attention on {cubec.device().name} matches NumPy")
