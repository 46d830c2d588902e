"""swiglu.cube in Triton, for contiguous tensors."""

import triton
import triton.language as tl

CONFIGS = [triton.Config({"N": n}, num_warps=warps) for n, warps in [(1024, 4), (2048, 4), (2048, 8), (4096, 8)]]


@triton.jit
def swiglu_kernel(gate, up, out, count, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    gates = tl.load(gate + at, at < count).to(tl.float32)
    ups = tl.load(up + at, at < count).to(tl.float32)
    tl.store(out + at, gates * tl.sigmoid(gates) * ups, at < count)


def swiglu(gate, up, out, config):
    swiglu_kernel[triton.cdiv(out.numel(), config.kwargs["N"]),](gate, up, out, out.numel(), **config.all_kwargs())
