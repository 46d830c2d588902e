"""The kernel library. Each operation takes NumPy arrays, PyTorch tensors or `cubec.Tensor`s, and returns that kind."""

from cubec.library.ops.attention import attention
from cubec.library.ops.compress import compress
from cubec.library.ops.contiguous import contiguous
from cubec.library.ops.conv2d import conv2d
from cubec.library.ops.cumsum import cumsum
from cubec.library.ops.einsum import einsum
from cubec.library.ops.matmul import matmul
from cubec.library.ops.normalize import layer_norm, rms_norm, softmax
from cubec.library.ops.quantize import dequantize, quantize
from cubec.library.ops.random import normal, uniform
from cubec.library.ops.reduce import argmax, argmin, max, mean, min, sum
from cubec.library.ops.sort import argsort, sort
from cubec.library.ops.topk import topk

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "compress",
    "contiguous",
    "conv2d",
    "cumsum",
    "dequantize",
    "einsum",
    "layer_norm",
    "matmul",
    "max",
    "mean",
    "min",
    "normal",
    "quantize",
    "rms_norm",
    "softmax",
    "sort",
    "sum",
    "topk",
    "uniform",
]
