"""A GPU kernel language that compiles to CUDA, HIP, WGSL and OpenCL."""

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

# In a checkout, this folder links to the top-level ones. Where git makes no links, as on Windows, each is a text file.
if os.path.isfile(os.path.join(__path__[0], "compiler")):
    __path__.append(os.path.dirname(os.path.dirname(os.path.realpath(__path__[0]))))

from cubec.compiler.errors import CompileError, DeviceError, Error, KernelError, LaunchError, UnsupportedError
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.api.module import Module, compile, load
from cubec.runtime.arguments.views import QuantScheme, View, quantized, tensor_map, view
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.devices import device, devices
from cubec.runtime.devices.base import Device
from cubec.runtime.devices.recording import Recording

if TYPE_CHECKING:
    from cubec import layout, ops, tile
    from cubec.runtime import autotune as tuning
    from cubec.runtime.autotune.tuned import TunedKernel, autotune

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
    "Recording",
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
    "tile",
    "tuning",
    "view",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext cubec` adds the `%%cube` cell."""
    importlib.import_module("cubec.editor.notebook").register(shell)


# Imported on first use, so that a process's first kernel does not wait for them.
Tensor.kernel_methods = functools.cache(lambda: importlib.import_module("cubec.library.ops.contiguous.assignment"))
_MODULES = {"layout": "cubec.layout", "ops": "cubec.ops", "tile": "cubec.tile", "tuning": "cubec.runtime.autotune"}
_MEMBERS = dict.fromkeys(("TunedKernel", "autotune"), "cubec.runtime.autotune.tuned")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(_MODULES[name])
        if name in _MEMBERS:
            return getattr(importlib.import_module(_MEMBERS[name]), name)
        raise AttributeError(f"module 'cubec' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
