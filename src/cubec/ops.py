"""The kernel library. Each operation takes NumPy arrays, PyTorch tensors or `cubec.Tensor`s, and returns that kind."""

from cubec.library.ops.matmul import matmul
from cubec.library.ops.quantize import dequantize, quantize

__all__ = ["dequantize", "matmul", "quantize"]
