"""`ops.matmul` through OpenCL on the CPU against NumPy's BLAS.

Run on an idle machine: python benchmarks/matmul_cpu.py
"""

import statistics
import time

import numpy as np

import cubec
from cubec import ops

SIZE, ROUNDS, REPEATS = 1536, 9, 3


def main():
    device = next(each for each in cubec.devices() if each.api == "opencl" and each.is_cpu)
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), "f4")
    left, right, ours, theirs = device.tensor(a), device.tensor(b), device.zeros(a.shape), np.empty_like(a)
    rivals = {
        "ours": lambda: (ops.matmul(left, right, out=ours), device.sync()),
        "NumPy": lambda: np.matmul(a, b, out=theirs),
    }
    times = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, work in rivals.items():
            # BLAS keeps its threads spinning for a moment, which would slow the next rival.
            time.sleep(0.2)
            work()
            start = time.perf_counter()
            for _ in range(REPEATS):
                work()
            times[name].append((time.perf_counter() - start) / REPEATS)
    np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-3)
    speeds = {name: 2 * SIZE**3 / statistics.median(each) / 1e9 for name, each in times.items()}
    print(device.description)
    ratio = speeds["ours"] / speeds["NumPy"]
    print(f"f32 {SIZE}^3: {speeds['ours']:.0f} GFLOP/s, NumPy {speeds['NumPy']:.0f}, ratio {ratio:.2f} (bar 0.60)")


if __name__ == "__main__":
    main()
