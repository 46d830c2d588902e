"""dropout.cube in Triton, for contiguous tensors. It draws other numbers."""

import triton
import triton.language as tl

CONFIGS = [triton.Config({"N": n}, num_warps=warps) for n, warps in [(1024, 4), (2048, 4), (2048, 8), (4096, 8)]]


@triton.jit
def dropout_kernel(x, out, chance, seed, count, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    # One round of Philox serves four elements.
    a, b, c, d = tl.rand4x(seed, tl.program_id(0) * (N // 4) + tl.arange(0, N // 4))
    is_kept = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)) >= chance
    values = tl.load(x + at, at < count).to(tl.float32)
    tl.store(out + at, tl.where(is_kept, values * (1 / (1 - chance)), 0.0), at < count)


def dropout(x, out, chance, seed, config):
    dropout_kernel[triton.cdiv(x.numel(), config.kwargs["N"]),](x, out, chance, seed, x.numel(), **config.all_kwargs())
