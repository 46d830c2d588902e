"""What the kernels of linear_gelu.cube and exported/tiles.cube compute, in NumPy."""

import math

import numpy as np
from support.paths import EXAMPLES, SUPPORT

LINEAR_GELU = EXAMPLES / "linear_gelu/linear_gelu.cube"
LINEAR_GELU_PLAN = LINEAR_GELU.with_suffix(".toml")
TILES, PLANS = SUPPORT / "exported/tiles.cube", SUPPORT / "exported/plans"


def linear_gelu(a, b, bias):
    linear = np.asarray(a, "f8") @ np.asarray(b, "f8") + np.asarray(bias, "f8")
    return linear / 2 * (1 + np.vectorize(math.erf, "d")(linear / 2**0.5))


def convolved(pixels, taps, height, width):
    padded = np.pad(pixels, [(0, 0), (1, 2 * height), (1, 2 * width), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, : 2 * height : 2, : 2 * width : 2]
    return np.einsum("npqcrs,orsc->npqo", windows, taps)


def unpacked(words, count):
    fields = (words[..., None] >> np.arange(0, 32, 4) & 15).astype("i4")
    return ((fields ^ 8) - 8).reshape(len(words), -1)[:, :count]


def untiled(stored, m, k):
    return stored.transpose(0, 2, 4, 1, 3, 5).reshape(4 * stored.shape[0], 8 * stored.shape[1])[:m, :k]
