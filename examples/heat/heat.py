"""Spreads a hot square over a plate. Two steps are recorded once, and then replayed without Python in between."""

from pathlib import Path

import numpy as np

import cubec

STEPS, RATE = 100, 0.2

kernels = cubec.load(Path(__file__).with_name("heat.cube"))
device = cubec.device()
plate = np.zeros((48, 64), np.float32)
plate[4:20, 8:24] = 100
a, b = device.tensor(plate), device.empty(plate.shape, "f32")

# A recording fixes its arguments, so it holds one step each way.
with device.record() as two_steps:
    kernels.heat(a, b, RATE)
    kernels.heat(b, a, RATE)
two_steps.run(times=STEPS // 2)

expected = plate.astype(np.float64)
for _ in range(STEPS):
    padded = np.pad(expected, 1, mode="edge")
    expected += RATE * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * expected)
np.testing.assert_allclose(a.numpy(), expected, atol=1e-3)
print(f"{STEPS} steps on {device.name} leave a peak of {a.numpy().max():.1f} degrees, which matches NumPy")
