"""One module for each family of `cubec.ops`. The kernels are in library/kernels."""
