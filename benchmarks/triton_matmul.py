"""The Triton rival of the matmul benchmark: a tiled kernel with a banded order, tuned over the usual configurations."""

import triton
import triton.language as tl

CONFIGURATIONS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": 64}, num_warps=warps, num_stages=stages)
    for rows, columns, warps, stages in [
        (128, 256, 8, 3),
        (128, 256, 8, 4),
        (256, 128, 8, 4),
        (128, 128, 4, 4),
        (128, 128, 8, 4),
    ]
]


@triton.jit
def kernel(a, b, out, m, n, k, b_down, b_across, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Sizes are multiples of the tile, so nothing is masked."""
    per_band = 8 * (n // COLUMNS)
    first, within = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = min(m // ROWS - first, 8)
    rows = (first + within % height) * ROWS + tl.arange(0, ROWS)
    columns = within // height * COLUMNS + tl.arange(0, COLUMNS)
    left = a + rows[:, None] * k + tl.arange(0, DEPTH)[None, :]
    right = b + tl.arange(0, DEPTH)[:, None] * b_down + columns[None, :] * b_across
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(0, k, DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += DEPTH
        right += DEPTH * b_down
    tl.store(out + rows[:, None] * n + columns[None, :], sums.to(out.dtype.element_ty))


def matmul(a, b, out, configuration):
    (m, k), n, tile = a.shape, b.shape[1], configuration.kwargs
    grid = (m // tile["ROWS"] * (n // tile["COLUMNS"]),)
    kernel[grid](a, b, out, m, n, k, *b.stride(), **configuration.all_kwargs())
