"""A few rows of bf16 times quantized weights, against cuBLAS on the same weights in bf16.

Needs an NVIDIA GPU and PyTorch. Run: python benchmarks/quantized.py
"""

from functools import partial

import torch
from measure import alternate, in_rotation, report

import cubec
from cubec import ops

# Format, block, rows and bar. Those with a bar of 1 only have to be worth quantizing.
CASES = [
    ("q4", 128, 1, 2.5),
    ("q4", 128, 16, 2.5),
    ("q4", 128, 32, 1),
    ("q4", 32, 16, 1),
    ("q8", 128, 1, 1),
    ("q8", 128, 16, 1),
]


def main():
    print(torch.cuda.get_device_name())
    layers = [torch.randn(28672, 8192, device="cuda").bfloat16() for _ in range(4)]
    for format_, block, rows, bar in CASES:
        quantized = [ops.quantize(weights, cubec.QuantScheme(format_, (1, block))) for weights in layers]
        x = torch.randn(rows, 8192, device="cuda").bfloat16()
        expected = x.double() @ ops.dequantize(quantized[0]).double().T
        assert (ops.matmul(x, quantized[0].T) - expected).norm() / expected.norm() < 3e-3
        ours = in_rotation([partial(ops.matmul, x, q.T) for q in quantized])
        times = alternate({"ours": ours, "cuBLAS": in_rotation([partial(torch.mm, x, each.T) for each in layers])})
        shown = f"{times['ours'] * 1e6:.1f} us", f"cuBLAS {times['cuBLAS'] * 1e6:.1f} us"
        report(f"{rows} x 8192 x 28672, {format_} in blocks of {block}", *shown, times["cuBLAS"] / times["ours"], bar)


if __name__ == "__main__":
    main()
