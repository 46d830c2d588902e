"""cross_entropy.cube in Triton, for contiguous tensors."""

import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"CHUNK": chunk}, num_warps=warps)
    for chunk, warps in [(2048, 8), (4096, 8), (4096, 16), (8192, 16), (8192, 32), (16384, 32), (32768, 32)]
]


@triton.jit
def cross_entropy_kernel(logits, labels, loss, gradient, classes, CHUNK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * classes
    gradient += row * classes
    label = tl.load(labels + row)
    largest, total = -3e38, 0.0
    for start in range(0, classes, CHUNK):
        at = start + tl.arange(0, CHUNK)
        part = tl.load(logits + at, at < classes, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        following = tl.maximum(largest, tl.max(part))
        total, largest = total * tl.exp(largest - following) + tl.sum(tl.exp(part - following)), following
    log_total = largest + tl.log(total)
    tl.store(loss + row, log_total - tl.load(logits + label).to(tl.float32))
    # Backwards, since the end of the row is the likeliest to be in a cache.
    for left in range(tl.cdiv(classes, CHUNK), 0, -1):
        at = (left - 1) * CHUNK + tl.arange(0, CHUNK)
        chances = tl.exp(tl.load(logits + at, at < classes, eviction_policy="evict_first").to(tl.float32) - log_total)
        tl.store(gradient + at, tl.where(at == label, chances - 1, chances), at < classes, cache_modifier=".cs")


def cross_entropy(logits, labels, loss, gradient, config):
    cross_entropy_kernel[len(logits),](logits, labels, loss, gradient, logits.shape[1], **config.all_kwargs())
