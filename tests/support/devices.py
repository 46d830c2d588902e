"""The devices under test, and the compilers that a machine may lack."""

import functools
import importlib
import os

import pytest

import cubec

MISSING_DRIVER = "missing driver:"
LISTED = [name.strip() for name in os.environ.get("CUBEC_TEST_DEVICES", "").split(",") if name.strip()]


@functools.cache
def why_absent(name):
    try:
        cubec.device(name)
    except cubec.DeviceError as error:
        return str(error)
    return None


ON_THE_CPU = "interp", "opencl", "wgpu"
DEVICES = LISTED or [*ON_THE_CPU, *(name for name in ("cuda", "hip") if not why_absent(name))]
GPUS = [name for name in DEVICES if name in ("cuda", "hip")]


def compiler(name):
    try:
        module = importlib.import_module(f"cubec.runtime.devices.{name}")
        (module.version if name == "nvrtc" else module.toolchain)()
    except (ImportError, cubec.DeviceError) as error:
        pytest.skip(f"missing driver: {name} ({error})")
    return module


def torch_on_cuda():
    """PyTorch, for a module whose tests all need an NVIDIA GPU. Without one it skips the module."""
    if "cuda" not in os.environ.get("CUBEC_TEST_DEVICES", "cuda").split(","):
        pytest.skip("cuda is not among the test devices", allow_module_level=True)
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU", allow_module_level=True)
    return torch
