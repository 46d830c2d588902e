"""A GPU kernel language that compiles to CUDA, HIP, WGSL and OpenCL."""

from cubec import layout, ops
from cubec.compiler.errors import CompileError, DeviceError, Error, KernelError, LaunchError, UnsupportedError
from cubec.runtime import autotune as tuning
from cubec.runtime.autotune.tuned import TunedKernel, autotune
from cubec.runtime.devices import device, devices
from cubec.runtime.devices.base import Device
from cubec.runtime.kernel import Kernel
from cubec.runtime.module import Module, compile, load
from cubec.runtime.tensor import Tensor
from cubec.runtime.views import QuantScheme, View, quantized, tensor_map, view

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Device",
    "DeviceError",
    "Error",
    "Kernel",
    "KernelError",
    "LaunchError",
    "Module",
    "QuantScheme",
    "Tensor",
    "TunedKernel",
    "UnsupportedError",
    "View",
    "autotune",
    "compile",
    "device",
    "devices",
    "layout",
    "load",
    "ops",
    "quantized",
    "tensor_map",
    "tuning",
    "view",
]
