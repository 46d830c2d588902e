"""The calls that CUDA's driver and HIP have in common, under CUDA's names."""

from __future__ import annotations

import ctypes
import threading
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.runtime.arrays.memory import Allocation, Block
from cubec.runtime.devices.base import Bytes, CompilingDevice

_BUFFER_POINTER, _BUFFER_SIZE, _EVENT_DISABLE_TIMING = 1, 2, 2
_MEMORY_TYPE_DEVICE = 2
_MOST_PARAMETER_BYTES = 4096


class Scratch(threading.local):
    """Each thread packs its launches into memory of its own: a header that ends with their size, then the parameters.

    A launch's `extra` points to both, and `end` is the API's mark for the end of that list.
    """

    def __init__(self, header_bytes: int, end: int) -> None:
        memory = ctypes.create_string_buffer(header_bytes + _MOST_PARAMETER_BYTES)
        parameters = ctypes.addressof(memory) + header_bytes
        extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, parameters, _BUFFER_SIZE, parameters - 8, end)
        self.parts = memoryview(memory), ctypes.byref(memory), ctypes.byref(extra)
        self.extra_address = ctypes.addressof(extra)


class DriverDevice(CompilingDevice):
    has_pointers = True

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Selects the device, and allows calls that a capture would otherwise forbid."""

    @abstractmethod
    def call(self, action: str, name: str, *arguments: Any) -> Any:
        """The function's result, under `current`. An error says that it came while doing `action`."""

    @abstractmethod
    def pointer_attribute(self, name: str, address: int) -> int:
        """Under `current`. It is 0 where the driver does not know the address."""

    @abstractmethod
    def end_of_allocation(self, address: int) -> int:
        """Under `current`, for an address that the driver knows."""

    def require_memory(self, address: int, size: int) -> None:
        ask, what = self.pointer_attribute, f"`address` {address:#x}"
        with self.current():
            if not (kind := ask("MEMORY_TYPE", address)):
                raise LaunchError(f"{what} is not memory of {self.name}; it may be the host's, or have been freed")
            # Any device can use managed memory.
            if not (is_managed := ask("IS_MANAGED", address)):
                if kind != _MEMORY_TYPE_DEVICE:
                    raise LaunchError(f"{what} is pinned memory of the host, not memory of {self.name}")
                if (index := ask("DEVICE_ORDINAL", address)) != self.index:
                    raise LaunchError(f"{what} is memory of {self.api}:{index}, not of {self.api}:{self.index}")
            problem = f"the tensor spans {size:,} bytes from {what}"
            if size > (room := self.end_of_allocation(address) - address):
                raise LaunchError(f"{problem}, and its allocation ends after {room:,}")
            # An allocator may reserve addresses, and map memory to them only as it grows.
            if not (is_managed or ask("MAPPED", address + size - 1)):
                raise LaunchError(f"{problem}, and no memory is mapped to the last of them")

    def create(self, size: int) -> int:
        return int(self.call(f"allocating {size:,} bytes", "cuMemAlloc", size))

    def destroy(self, block: Block) -> None:
        self.call("freeing memory", "cuMemFree", block.handle)

    def clear(self, block: Block, stream: int | None) -> None:
        self.order(block, stream)
        self.call("clearing a buffer", "cuMemsetD8Async", block.handle, 0, block.size, stream)

    def copy_in(self, block: Block, contents: Bytes, stream: int | None) -> None:
        self.order(block, stream)
        action = "copying to the device"
        self.call(action, "cuMemcpyHtoDAsync", block.handle, contents.ctypes.data, contents.size, stream)
        # Pinned memory would be read later.
        self.call(action, "cuStreamSynchronize", stream)

    def copy_out(self, allocation: Allocation | None, address: int, contents: Bytes, stream: int | None) -> None:
        if allocation:
            self.order(allocation.block, stream)
        self.call("copying from the device", "cuMemcpyDtoHAsync", contents.ctypes.data, address, contents.size, stream)
        self.call("waiting for the device", "cuStreamSynchronize", stream)

    def finish(self) -> None:
        self.call("waiting for the device", "cuCtxSynchronize")

    def function_in(self, binary: bytes, entry: str) -> Any:
        module = self.call("loading a kernel", "cuModuleLoadData", binary)
        return self.call("loading a kernel", "cuModuleGetFunction", module, entry.encode())

    def create_event(self) -> Any:
        return self.call("ordering streams", "cuEventCreate", _EVENT_DISABLE_TIMING)

    def signal(self, event: Any, stream: int) -> None:
        """The event then stands after what the stream has been given so far."""
        self.call("ordering streams", "cuEventRecord", event, stream)

    def wait(self, stream: int, event: Any) -> None:
        self.call("ordering streams", "cuStreamWaitEvent", stream, event, 0)

    def launch_graph(self, graph: Any, stream: int) -> None:
        self.call("running a recording", "cuGraphLaunch", graph, stream)
