"""Kernels as PyTorch operators. Importing this module imports PyTorch."""

from cubec.runtime.pytorch import register

__all__ = ["register"]
