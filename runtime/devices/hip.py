"""HIP, through hip-python. It shares each device's memory and streams with PyTorch and CuPy for ROCm."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hip import hip

from cubec.compiler.errors import DeviceError
from cubec.compiler.host.tracing import as_effect
from cubec.compiler.pipeline import Generated
from cubec.compiler.targets import Target, default_target
from cubec.runtime.arrays.memory import Block, OutOfMemoryError
from cubec.runtime.devices import Adapter, hiprtc
from cubec.runtime.devices.base import Grid, Launch
from cubec.runtime.devices.driver import Scratch
from cubec.runtime.devices.recording import Command
from cubec.runtime.devices.replay import GraphDevice
from cubec.runtime.storage import cache

_Result = hip.hipError_t
# Any other of CUDA's names only changes its prefix.
_RENAMED = {
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuLaunchKernel": "hipModuleLaunchKernel",
    "cuMemAlloc": "hipMalloc",
    "cuMemFree": "hipFree",
    "cuMemsetD8Async": "hipMemsetAsync",
}
_SIZE_BYTES = 8
_scratch = Scratch(_SIZE_BYTES, hip.HIP_LAUNCH_PARAM_END)


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0]:
        # HIP keeps the error for the thread, where PyTorch would find it and blame its own next launch.
        hip.hipGetLastError()
        if result[0] == _Result.hipErrorOutOfMemory:
            raise OutOfMemoryError(f"out of device memory while {action}")
        raise DeviceError(f"HIP failed while {action}: {result[0].name}")
    return result[1] if len(result) > 1 else None


def _text(field: bytes | str) -> str:
    return field if isinstance(field, str) else field.decode(errors="replace")


def _properties(index: int) -> Any:
    """Up to hip-python 7.2 the caller supplies the structure. Later releases return it."""
    properties = hip.hipDeviceProp_t()
    try:
        _checked(hip.hipGetDeviceProperties(properties, index), "listing devices")
    except TypeError:
        properties = _checked(hip.hipGetDeviceProperties(index), "listing devices")
    return properties


@functools.cache
def _runtime_version() -> int:
    return int(_checked(hip.hipRuntimeGetVersion(), "starting"))


@functools.cache
def _exchange_capture_mode() -> Callable[[Any], int]:
    """The C function. Its binding takes no mode, and hands HIP an uninitialised one."""
    name, version, address = b"hipThreadExchangeStreamCaptureMode", _runtime_version(), ctypes.c_void_p()
    # Here a version is 100 * major + minor.
    version = version // 10**7 * 100 + version // 10**5 % 100
    try:
        _checked(hip.hipGetProcAddress(name, ctypes.addressof(address), version, 0), "starting")
    except TypeError:
        address.value = int(_checked(hip.hipGetProcAddress(name, version, 0), "starting") or 0)
    if not address.value:
        raise DeviceError(f"this HIP runtime has no {name.decode()}")
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))(address.value)


def adapters() -> list[Adapter]:
    try:
        result = hip.hipGetDeviceCount()
    except RuntimeError:
        raise DeviceError("ROCm's libamdhip64.so is not on the library path, or cannot be loaded") from None
    if result[0] == _Result.hipErrorNoDevice:
        return []
    found = [_properties(index) for index in range(_checked(result, "listing devices"))]
    if found:
        hiprtc.toolchain()
    return [Adapter(_text(each.name) or _text(each.gcnArchName), True, each) for each in found]


def open_device(index: int, adapter: Adapter) -> HipDevice:
    device = HipDevice(index, adapter)
    # hiprtc has no list of the architectures that it knows.
    device.binary('extern "C" __global__ void nothing() {}')
    return device


def _target(properties: Any) -> Target:
    # Kernels see the architecture without its feature suffixes.
    target = default_target("hip", _text(properties.gcnArchName).partition(":")[0])
    x, y, z = map(min, target.max_cubes, properties.maxGridSize)
    return replace(
        target,
        min_plane_dim=properties.warpSize,
        max_plane_dim=properties.warpSize,
        max_cube_dim=min(target.max_cube_dim, properties.maxThreadsPerBlock),
        max_cubes=(x, y, z),
        shared_bytes=properties.sharedMemPerBlock,
    )


class HipDevice(GraphDevice):
    def __init__(self, index: int, adapter: Adapter) -> None:
        properties = adapter.handle
        # With its suffixes, such as `:xnack-`, which a code object must agree with.
        self.full_arch, memory = _text(properties.gcnArchName), properties.totalGlobalMem
        self.processors = properties.multiProcessorCount
        # The device cannot be waited for while a recording's graph is being captured.
        self._building = threading.Lock()
        super().__init__("hip", index, adapter.description, _target(properties), memory, memory)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the thread's own device as it was. Relaxed capture lets kernels load while a graph is recorded."""
        self.check_process()
        exchange, own = _exchange_capture_mode(), _checked(hip.hipGetDevice(), "selecting the device")
        if own != self.index:
            _checked(hip.hipSetDevice(self.index), "selecting the device")
        mode = ctypes.c_int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        exchange(mode)
        try:
            yield
        finally:
            exchange(mode)
            if own != self.index:
                hip.hipSetDevice(own)

    def call(self, action: str, name: str, *arguments: Any) -> Any:
        with self.current():
            return _checked(getattr(hip, _RENAMED.get(name) or f"hip{name[2:]}")(*arguments), action)

    def pointer_attribute(self, name: str, address: int) -> int:
        value, attribute = ctypes.c_uint64(), hip.hipPointer_attribute[f"HIP_POINTER_ATTRIBUTE_{name}"]
        result = hip.hipPointerGetAttribute(ctypes.addressof(value), attribute, address)
        if result[0] == _Result.hipErrorInvalidValue:
            hip.hipGetLastError()
            return 0
        _checked(result, "asking about an address")
        return value.value

    def end_of_allocation(self, address: int) -> int:
        _checked(result := hip.hipMemGetAddressRange(address), "asking about an address")
        return int(result[1]) + int(result[2])

    def finish(self) -> None:
        with self._building:
            super().finish()

    def is_capturing(self, stream: int | None) -> bool:
        return bool(stream) and bool(_checked(hip.hipStreamIsCapturing(stream), "asking about a stream"))

    def capture_number(self, stream: int) -> int:
        _checked(result := hip.hipStreamGetCaptureInfo(stream), "asking about a capture")
        return int(result[2])

    def has_passed(self, event: Any) -> bool:
        if is_pending := hip.hipEventQuery(event)[0] == _Result.hipErrorNotReady:
            # Some releases keep even this as the thread's last error.
            hip.hipGetLastError()
        return not is_pending

    @functools.cached_property
    def _own_stream(self) -> int:
        """Under `current`."""
        return int(_checked(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking), "building a graph"))

    def build_graph(self, commands: Sequence[Command]) -> Any:
        """By a capture, which is the documented way to put a module's kernel in a graph."""
        action = "building a graph"
        with self._building, self.current():
            stream = self._own_stream
            _checked(hip.hipStreamBeginCapture(stream, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed), action)
            try:
                for command in commands:
                    if isinstance(command, Launch):
                        self.enqueue(*self.arguments(command), stream)
                    else:
                        _checked(hip.hipMemsetAsync(command.block.handle, 0, command.block.size, stream), action)
            finally:
                graph = _checked(hip.hipStreamEndCapture(stream), action)
            try:
                return _checked(hip.hipGraphInstantiateWithFlags(graph, 0), action)
            finally:
                hip.hipGraphDestroy(graph)

    def binary(self, source: str) -> bytes:
        arch = self.full_arch
        toolchain = "hsaco", arch, str(_runtime_version()), *hiprtc.toolchain()
        return cache.remember_binary(source, toolchain, lambda: hiprtc.compile_source(source, arch))

    def load(self, generated: Generated) -> Any:
        description, binary = generated.description, self.binary(generated.source)
        function = self.function_in(binary, description.entry)
        # HIP does not promise to copy the binary, so it is kept.
        return function, description, struct.Struct("<Q" + description.block_format[1:]), binary

    @as_effect
    def enqueue(self, loaded: Any, grid: Grid, blocks: Sequence[Block], values: Sequence[Any], stream: Any) -> None:
        self.check_process()
        function, description, packer, _ = loaded
        packer.pack_into(_scratch.parts[0], 0, size := packer.size - _SIZE_BYTES, *values)
        cube = description.units_per_cube, 1, 1, description.dynamic_shared_bytes
        arguments = function, *grid, *cube, stream, None, _scratch.extra_address if size else None
        # Stream 0 is that of the thread's device, whichever device the kernel was loaded on.
        if hip.hipGetDevice() == (_Result.hipSuccess, self.index):
            _checked(hip.hipModuleLaunchKernel(*arguments), "launching a kernel")
        else:
            self.call("launching a kernel", "cuLaunchKernel", *arguments)
