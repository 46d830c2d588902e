"""Throws particles that are kept in a NumPy structured array."""

from pathlib import Path

import numpy as np

import cubec

GRAVITY, DRAG, DT, STEPS = (0.0, -9.81, 0.0), 0.02, 0.01, 100

kernels = cubec.load(Path(__file__).with_name("particles.cube"))
random = np.random.default_rng(0)
# Fields are found by name, and the kernel leaves `name` alone. `kernels.Particle.dtype` has just the kernel's own.
fields = [("name", "S6"), ("bounces", "u2"), ("mass", "f4"), ("at", "f4", 3), ("velocity", "f4", 3)]
particles = np.zeros(1000, fields)
particles["name"] = np.arange(1000)
particles["mass"] = random.uniform(0.5, 2, 1000)
particles["at"], particles["velocity"] = random.uniform(0, 3, (1000, 3)), random.normal(0, 3, (1000, 3))

device = cubec.device()
resident = device.tensor(particles)
with device.record() as step:
    kernels.advance(resident, GRAVITY, DRAG, DT)
step.run(times=STEPS)
result = resident.numpy()

at, velocity, mass = (particles[name].astype("f8") for name in ("at", "velocity", "mass"))
for _ in range(STEPS):
    velocity += (GRAVITY - velocity * (DRAG * np.linalg.norm(velocity, axis=1) / mass)[:, None]) * DT
    at += velocity * DT
    is_below = at[:, 1] < 0
    at[is_below, 1] *= -1
    velocity[is_below, 1] *= -1
    particles["bounces"] += is_below
np.testing.assert_allclose(result["at"], at, atol=1e-3)
np.testing.assert_array_equal(result[["name", "bounces"]], particles[["name", "bounces"]])
print(f"after {result['bounces'].sum()} bounces, the particles on {device.name} match NumPy")
