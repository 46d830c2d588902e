"""matmul.cube in Triton, for operands that TMA can describe. `b` is stored by rows or by columns."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

CONFIGS = [
    triton.Config({"M": m, "N": n}, num_warps=warps, num_stages=stages)
    for m, n, warps, stages in [(128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 4, 3)]
]


@triton.jit
def matmul_kernel(a, b, c, depth, BY_COLUMNS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    down, across = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    sums = tl.zeros((M, N), tl.float32)
    for k in range(0, depth, 64):
        right = b.load([across * N, k]).T if BY_COLUMNS else b.load([k, across * N])
        sums = tl.dot(a.load([down * M, k]), right, sums)
    c.store([down * M, across * N], sums.to(c.dtype))


def matmul(a, b, c, config):
    m, n, by_columns = config.kwargs["M"], config.kwargs["N"], b.stride(1) != 1
    boxes = (a, [m, 64]), (b.T, [n, 64]) if by_columns else (b, [64, n]), (c, [m, n])
    kernel = matmul_kernel[triton.cdiv(c.shape[1], n), triton.cdiv(c.shape[0], m)]
    kernel(*(TensorDescriptor.from_tensor(*box) for box in boxes), a.shape[1], by_columns, **config.all_kwargs())
