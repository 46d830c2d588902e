"""grouped_matmul.cube in Triton, for contiguous operands that TMA can describe, and a power of two of experts."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

CONFIGS = [
    triton.Config({"M": m, "N": n, "PERSISTENT": is_persistent}, num_warps=warps, num_stages=stages)
    for m, n, is_persistent, warps, stages in [
        (128, 256, False, 8, 3),
        (128, 256, False, 8, 4),
        (128, 256, True, 8, 3),
        (128, 128, False, 4, 3),
        (128, 128, True, 8, 4),
    ]
]


@triton.jit
def grouped_matmul_kernel(
    a, b, offsets, out, columns, depth,
    EXPERTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    each = tl.arange(0, EXPERTS)
    blocks = tl.cdiv(tl.load(offsets + each + 1) - tl.load(offsets + each), M)
    block_ends, height, width = tl.cumsum(blocks, 0), tl.sum(blocks), tl.cdiv(columns, N)
    for tile in tl.range(tl.program_id(0), height * width, tl.num_programs(0), flatten=PERSISTENT):
        down, across = tl.swizzle2d(tile // width, tile % width, height, width, 8)
        expert = tl.sum((block_ends <= down).to(tl.int32))
        top = tl.load(offsets + expert) + (down - tl.sum(tl.where(each < expert, blocks, 0))) * M
        sums = tl.zeros((M, N), tl.float32)
        for k in range(0, depth, 64):
            sums = tl.dot(a.load([top, k]), b.load([expert * columns + across * N, k]).T, sums)
        rows, at = top + tl.arange(0, M)[:, None], across * N + tl.arange(0, N)[None, :]
        inside = (rows < tl.load(offsets + expert + 1)) & (at < columns)
        tl.store(out + rows.to(tl.int64) * columns + at, sums, inside)


def grouped_matmul(a, b, offsets, out, config):
    (experts, columns, depth), m, n = b.shape, config.kwargs["M"], config.kwargs["N"]
    programs = (len(a) + experts * (m - 1)) // m * triton.cdiv(columns, n)
    if config.kwargs["PERSISTENT"]:
        programs = torch.cuda.get_device_properties(a.device).multi_processor_count
    boxes = TensorDescriptor.from_tensor(a, [m, 64]), TensorDescriptor.from_tensor(b.view(-1, depth), [n, 64])
    grouped_matmul_kernel[programs,](*boxes, offsets, out, columns, depth, experts, **config.all_kwargs())
