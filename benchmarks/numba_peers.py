"""Numba's twins of the plain kernels that `cpu.py` times. Each inner loop runs along memory, with no bounds checks."""

import math

import numba
import numpy as np

parallel = numba.njit(parallel=True, error_model="numpy")
inlined = numba.njit(inline="always", error_model="numpy")
f32 = np.float32


@inlined
def _at(u, z, y, x):
    return u[z, y, x] if 0 <= z < u.shape[0] and 0 <= y < u.shape[1] and 0 <= x < u.shape[2] else u.dtype.type(0)


@inlined
def _heat_at_an_edge(u, out, c, z, y, x):
    around = _at(u, z - 1, y, x) + _at(u, z + 1, y, x) + _at(u, z, y - 1, x) + _at(u, z, y + 1, x)
    out[z, y, x] = u[z, y, x] + c * (around + _at(u, z, y, x - 1) + _at(u, z, y, x + 1) - f32(6) * u[z, y, x])


@parallel
def heat(u, out, c):
    """The interior has a loop of its own, which LLVM turns into vectors."""
    depth, height, width = u.shape
    for z in numba.prange(depth):
        for y in range(height):
            if 0 < z < depth - 1 and 0 < y < height - 1:
                row, result = u[z, y], out[z, y]
                front, back, up, down = u[z - 1, y], u[z + 1, y], u[z, y - 1], u[z, y + 1]
                for x in range(width - 2):
                    around = front[x + 1] + back[x + 1] + up[x + 1] + down[x + 1] + row[x] + row[x + 2]
                    result[x + 1] = row[x + 1] + c * (around - f32(6) * row[x + 1])
                _heat_at_an_edge(u, out, c, np.int64(z), y, 0)
                _heat_at_an_edge(u, out, c, np.int64(z), y, width - 1)
            else:
                for x in range(width):
                    _heat_at_an_edge(u, out, c, np.int64(z), y, x)


@numba.njit(parallel=True, error_model="numpy", fastmath=True)
def forces(p, acc, soft):
    """With `fastmath`, without which the sums could not be vectors."""
    for i in numba.prange(len(p)):
        x, y, z = p[i, 0], p[i, 1], p[i, 2]
        ax = ay = az = f32(0)
        for j in range(len(p)):
            dx, dy, dz = p[j, 0] - x, p[j, 1] - y, p[j, 2] - z
            inverse = f32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + soft)
            pull = p[j, 3] * inverse * inverse * inverse
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        acc[i, 0], acc[i, 1], acc[i, 2] = ax, ay, az


@parallel
def convolve(image, weights, out):
    height, width, _ = image.shape
    for row in numba.prange(height):
        for col in range(width):
            red = green = blue = f32(0)
            for dy in range(5):
                y = np.uint32(min(max(np.int64(row) + dy - 2, 0), height - 1))
                for dx in range(5):
                    x, w = np.uint32(min(max(col + dx - 2, 0), width - 1)), weights[dy, dx]
                    red += w * f32(image[y, x, 0])
                    green += w * f32(image[y, x, 1])
                    blue += w * f32(image[y, x, 2])
            out[row, col, 0], out[row, col, 1], out[row, col, 2] = np.rint(red), np.rint(green), np.rint(blue)


@parallel
def mandelbrot(counts, most):
    height, width = counts.shape
    for row in numba.prange(height):
        for col in range(width):
            cx, cy = f32(col) * (f32(3) / f32(width)) - f32(2), f32(row) * (f32(2) / f32(height)) - f32(1)
            x, y, count = f32(0), f32(0), 0
            while count < most and x * x + y * y <= f32(4):
                x, y, count = x * x - y * y + cx, f32(2) * x * y + cy, count + 1
            counts[row, col] = count


@parallel
def damped(t, out):
    for i in numba.prange(len(t)):
        out[i] = math.exp(t.dtype.type(-0.1) * t[i]) * math.sin(t[i]) + math.log(f32(1) + t[i])


@parallel
def look_up(table, indices, out):
    for i in numba.prange(len(out)):
        out[i] = table[indices[i]]


@parallel
def sparse_product(starts, columns, values, x, y):
    for i in numba.prange(len(y)):
        total = f32(0)
        for at in range(starts[i], starts[i + 1]):
            total += values[at] * x[columns[at]]
        y[i] = total


@parallel
def row_norms(x, out):
    for i in numba.prange(len(out)):
        total = f32(0)
        for j in range(x.shape[1]):
            total += x[i, j] * x[i, j]
        out[i] = np.sqrt(total)
