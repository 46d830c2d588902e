"""softmax.cube in Triton, for contiguous tensors."""

import triton
import triton.language as tl

CONFIGS = [triton.Config({}, num_warps=warps) for warps in (4, 8, 16, 32)]


@triton.jit
def softmax_kernel(x, out, columns, WIDTH: tl.constexpr):
    first, at = tl.program_id(0).to(tl.int64) * columns, tl.arange(0, WIDTH)
    row = tl.load(x + first + at, at < columns, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + first + at, weights * (1 / tl.sum(weights)), at < columns)


def softmax(x, out, config):
    rows, columns = x.shape
    softmax_kernel[rows,](x, out, columns, triton.next_power_of_2(columns), **config.all_kwargs())
