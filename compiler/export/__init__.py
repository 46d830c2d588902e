"""Kernels with launchers that need no Python: in C++ for CUDA and HIP, and in JavaScript for WebGPU."""
