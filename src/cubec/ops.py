"""The kernel library. Each operation takes NumPy arrays, PyTorch tensors or `cubec.Tensor`s, and returns that kind."""

__all__: list[str] = []
