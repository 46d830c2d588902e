"""attention.cube and variants.cube in Triton, for operands that TMA can describe."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# N divides M.
CONFIGS = [
    triton.Config({"M": m, "N": n}, num_warps=warps, num_stages=stages)
    for m, n, warps, stages in [
        (128, 128, 8, 3),
        (128, 128, 8, 2),
        (128, 64, 8, 3),
        (128, 64, 4, 2),
        (64, 64, 4, 2),
        (64, 64, 4, 3),
    ]
]


@triton.jit
def absorb(scores, values, scale, sums, largest, total):
    following = tl.maximum(largest, tl.max(scores, 1) * scale)
    weights, kept = tl.exp2(scores * scale - following[:, None]), tl.exp2(largest - following)
    sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None])
    return sums, following, total * kept + tl.sum(weights, 1)


@triton.jit
def tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def attention_kernel(q, k, v, out, length, scale, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head, top = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    queries = q.load([head, top, 0]).reshape(M, SIZE)
    largest = tl.full((M,), -float("inf"), tl.float32)
    total = tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for start in range(top if masked else 0, top + M if masked else top, N):
            scores = tl.dot(queries, k.load([head, start, 0]).reshape(N, SIZE).T)
            if masked:
                is_seen = start + tl.arange(0, N)[None, :] <= top + tl.arange(0, M)[:, None]
                scores = tl.where(is_seen, scores, -float("inf"))
            values = v.load([head, start, 0]).reshape(N, SIZE)
            sums, largest, total = absorb(scores, values, scale, sums, largest, total)
    out.store([head, top, 0], (sums / total[:, None]).to(out.dtype).reshape(1, M, SIZE))


@triton.jit
def full_attention_kernel(q, k, v, out, length, scale, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head, top = tl.program_id(1), tl.program_id(0) * M
    queries = q.load([head, top, 0]).reshape(M, SIZE)
    largest = tl.full((M,), -float("inf"), tl.float32)
    total = tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, SIZE), tl.float32)
    whole = length // N * N
    for masked in tl.static_range(2):
        for start in range(whole if masked else 0, length if masked else whole, N):
            scores = tl.dot(queries, k.load([head, start, 0]).reshape(N, SIZE).T)
            if masked:
                scores = tl.where(start + tl.arange(0, N)[None, :] < length, scores, -float("inf"))
            values = v.load([head, start, 0]).reshape(N, SIZE)
            sums, largest, total = absorb(scores, values, scale, sums, largest, total)
    out.store([head, top, 0], (sums / total[:, None]).to(out.dtype).reshape(1, M, SIZE))


@triton.jit
def capped_attention_kernel(q, k, v, out, length, scale, cap, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head, top = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    queries = q.load([head, top, 0]).reshape(M, SIZE)
    largest = tl.full((M,), -float("inf"), tl.float32)
    total = tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for start in range(top if masked else 0, top + M if masked else top, N):
            scores = tanh(tl.dot(queries, k.load([head, start, 0]).reshape(N, SIZE).T) * (scale / cap))
            if masked:
                is_seen = start + tl.arange(0, N)[None, :] <= top + tl.arange(0, M)[:, None]
                scores = tl.where(is_seen, scores, -float("inf"))
            values = v.load([head, start, 0]).reshape(N, SIZE)
            sums, largest, total = absorb(scores, values, cap, sums, largest, total)
    out.store([head, top, 0], (sums / total[:, None]).to(out.dtype).reshape(1, M, SIZE))


@triton.jit
def windowed_attention_kernel(
    q, k, v, out, length, scale, window, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    head, top = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    queries = q.load([head, top, 0]).reshape(M, SIZE)
    largest = tl.full((M,), -3e38, tl.float32)
    total = tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, SIZE), tl.float32)
    for start in range(tl.maximum(top + 1 - window, 0), tl.minimum(top + M, length), N):
        scores = tl.dot(queries, k.load([head, start, 0]).reshape(N, SIZE).T)
        if start + N > top or start + window < top + M:
            distance = top + tl.arange(0, M)[:, None] - start - tl.arange(0, N)[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        values = v.load([head, start, 0]).reshape(N, SIZE)
        sums, largest, total = absorb(scores, values, scale, sums, largest, total)
    out.store([head, top, 0], (sums / total[:, None]).to(out.dtype).reshape(1, M, SIZE))


def launcher(kernel):
    def launch(q, k, v, out, config, **scalars):
        (heads, queries, size), m, n = q.shape, config.kwargs["M"], config.kwargs["N"]
        boxes = [TensorDescriptor.from_tensor(t, [1, rows, size]) for t, rows in ((q, m), (k, n), (v, n), (out, m))]
        kernel[triton.cdiv(queries, m), heads](*boxes, k.shape[1], **scalars, SIZE=size, **config.all_kwargs())

    return launch


attention = launcher(attention_kernel)
full_attention = launcher(full_attention_kernel)
capped_attention = launcher(capped_attention_kernel)
windowed_attention = launcher(windowed_attention_kernel)
