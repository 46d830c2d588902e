"""rope.cube in Triton, for contiguous tensors whose heads have a size that is a power of two."""

import triton
import triton.language as tl

CONFIGS = [triton.Config({"HEADS": heads}, num_warps=warps) for heads, warps in [(8, 2), (16, 4), (32, 4), (32, 8)]]


@triton.jit
def rope_kernel(x, positions, cosines, sines, out, heads, HALF: tl.constexpr, HEADS: tl.constexpr):
    token = (tl.program_id(0) // tl.cdiv(heads, HEADS)).to(tl.int64)
    head = tl.program_id(0) % tl.cdiv(heads, HEADS) * HEADS + tl.arange(0, HEADS)[:, None]
    angle = tl.load(positions + token) * HALF + tl.arange(0, HALF)[None, :]
    cosine, sine = tl.load(cosines + angle), tl.load(sines + angle)
    at = (token * heads + head) * 2 * HALF + tl.arange(0, HALF)[None, :]
    low = tl.load(x + at, head < heads).to(tl.float32)
    high = tl.load(x + at + HALF, head < heads).to(tl.float32)
    tl.store(out + at, low * cosine - high * sine, head < heads)
    tl.store(out + at + HALF, high * cosine + low * sine, head < heads)


def rope(x, positions, cosines, sines, out, config):
    tokens, heads, size = x.shape
    kernel = rope_kernel[tokens * triton.cdiv(heads, config.kwargs["HEADS"]),]
    kernel(x, positions, cosines, sines, out, heads, size // 2, **config.all_kwargs())
