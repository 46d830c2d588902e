"""A few rows of bf16 times quantized weights, against cuBLAS on the same weights in bf16.

Needs an NVIDIA GPU and PyTorch. Run: python benchmarks/quantized.py
"""

import torch
from measure import alternate, from_cold_cache, report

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
    weights = torch.randn(28672, 8192, device="cuda").bfloat16()
    for format_, block, rows, bar in CASES:
        q = ops.quantize(weights, cubec.QuantScheme(format_, (1, block)))
        x, transposed = torch.randn(rows, 8192, device="cuda").bfloat16(), q.T
        expected = x.double() @ ops.dequantize(q).double().T
        assert (ops.matmul(x, transposed) - expected).norm() / expected.norm() < 3e-3
        works = {"ours": lambda x=x, b=transposed: ops.matmul(x, b), "cuBLAS": lambda x=x: x @ weights.T}
        times = alternate({name: (work, from_cold_cache) for name, work in works.items()})
        shown = f"{times['ours'] * 1e6:.1f} us", f"cuBLAS {times['cuBLAS'] * 1e6:.1f} us"
        report(f"{rows} x 8192 x 28672, {format_} in blocks of {block}", *shown, times["cuBLAS"] / times["ours"], bar)


if __name__ == "__main__":
    main()
