"""One step of decoding from a cache in pages of 16. Four query heads share each key head."""

from pathlib import Path

import numpy as np

import cubec

kernels = cubec.load(Path(__file__).with_name("paged_decoding.cube"))
random = np.random.default_rng(0)
q, k, v = (random.normal(size=shape).astype("f2") for shape in [(3, 8, 64), (18, 2, 16, 64), (18, 2, 16, 64)])
table, lengths = random.permutation(18).astype("i4").reshape(3, 6), np.int32([91, 1, 32])
out = np.empty_like(q)
kernels.paged_decoding(q, k, v, table, lengths, out, np.log2(np.e) / 8)

for sequence, head in np.ndindex(3, 8):
    keys, values = (each[table[sequence], head // 4].reshape(-1, 64)[: lengths[sequence]] for each in (k, v))
    weights = np.exp(keys.astype("f8") @ q[sequence, head] / 8)
    np.testing.assert_allclose(out[sequence, head], weights / weights.sum() @ values, atol=2e-3)

print(f"paged_decoding on {cubec.device().name} matches NumPy")
