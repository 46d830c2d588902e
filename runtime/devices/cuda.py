"""CUDA, through cuda-bindings. It uses each device's primary context, as PyTorch, CuPy and JAX do."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from cuda.bindings import driver

from cubec.compiler import abi
from cubec.compiler.errors import DeviceError
from cubec.compiler.host import packing, tma
from cubec.compiler.host.arrays import Buffer
from cubec.compiler.host.tracing import call, effect
from cubec.compiler.pipeline import Generated
from cubec.compiler.targets import default_target
from cubec.runtime.arrays.memory import Block, OutOfMemoryError, Region
from cubec.runtime.devices import Adapter, nvrtc
from cubec.runtime.devices.base import Grid, Launch
from cubec.runtime.devices.driver import Scratch
from cubec.runtime.devices.graphs import Latch
from cubec.runtime.devices.recording import Command
from cubec.runtime.devices.replay import GraphDevice
from cubec.runtime.devices.variant import Variant
from cubec.runtime.storage import cache

_Result = driver.CUresult
# CUlaunchConfig (grid, block, shared bytes, stream, no attributes), then the size of the parameters that follow.
_HEADER = *"IIIIIII", "4x", "Q", "16x", "Q"
_BLOCK_OFFSET = struct.calcsize("<" + "".join(_HEADER))
_SIZE_OFFSET = _BLOCK_OFFSET - 8
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
# An early start saves a microsecond or two. A launch on more bytes than this has more to gain from `restrict`.
_OVERLAPPED_BYTES = 64 << 20


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0] == _Result.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"out of device memory while {action}")
    if result[0]:
        raise DeviceError(f"CUDA failed while {action}: {_Result(result[0]).name}")
    return result[1] if len(result) > 1 else None


def adapters() -> list[Adapter]:
    try:
        _checked(driver.cuInit(0), "starting")
    except RuntimeError:
        raise DeviceError("the NVIDIA driver is not installed") from None
    return [_adapter(index) for index in range(_checked(driver.cuDeviceGetCount(), "listing devices"))]


def _adapter(index: int) -> Adapter:
    handle = _checked(driver.cuDeviceGet(index), "listing devices")
    name = _checked(driver.cuDeviceGetName(128, handle), "listing devices").split(b"\0")[0].decode()
    return Adapter(name, True, handle, _why_unusable(handle))


def _why_unusable(handle: Any) -> str | None:
    capability, compiler = _capability(handle), nvrtc.release()
    number = _checked(driver.cuDriverGetVersion(), "starting")
    supported = number // 1000, number % 1000 // 10
    has = f"its driver is for CUDA {nvrtc.spelled(supported)}"
    if capability < 75:
        return f"it is sm_{capability}, and cubec needs sm_75 or later on CUDA; the `wgpu` device may serve it"
    if _attribute(handle, "COMPUTE_MODE") == driver.CUcomputemode.CU_COMPUTEMODE_PROHIBITED:
        return "its compute mode is set to prohibited"
    # A kernel with TMA descriptors is asked where its parameters lie, which is new in 12.4.
    if supported < (oldest := (12, 4) if capability >= 90 else (12, 0)):
        return f"{has}, and this card needs {nvrtc.spelled(oldest)} or later; update the driver"
    if compiler[0] > supported[0]:
        # Of two that are installed, cuda-bindings loads the newer.
        older = "uninstall nvidia-cuda-nvrtc and install cubec's `cuda12` extra (pip install '.[cuda12]' in its folder)"
        return f"{has}, and cannot run what NVRTC {nvrtc.spelled(compiler)} compiles; update the driver, or {older}"
    if capability not in nvrtc.architectures():
        return f"NVRTC {nvrtc.spelled(compiler)} does not know sm_{capability}; upgrade {nvrtc.package()}"
    return None


def _attribute(handle: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_checked(driver.cuDeviceGetAttribute(attribute, handle), "asking about the device"))


def _capability(handle: Any) -> int:
    return 10 * _attribute(handle, "COMPUTE_CAPABILITY_MAJOR") + _attribute(handle, "COMPUTE_CAPABILITY_MINOR")


def open_device(index: int, adapter: Adapter) -> CudaDevice:
    return CudaDevice(index, adapter)


class _Loaded(NamedTuple):
    handle: Any
    # The same, for ctypes.
    function: Any
    description: abi.Description
    # Of the parameter block, for `struct`.
    codes: list[str]


class _Scratch(Scratch):
    """With room for a TMA descriptor."""

    def __init__(self) -> None:
        super().__init__(_BLOCK_OFFSET, end=0)
        room = ctypes.create_string_buffer(2 * abi.DESCRIPTOR_BYTES)
        skipped = -ctypes.addressof(room) % abi.DESCRIPTOR_BYTES
        self.descriptor = memoryview(room)[skipped:][: abi.DESCRIPTOR_BYTES], ctypes.byref(room, skipped)


_scratch = _Scratch()
_as_pointer = ctypes.c_void_p.from_param


@functools.cache
def _bare(name: bytes) -> Any:
    """The driver's function. The binding converts each argument on every call, which would double a launch's cost."""
    address = _checked(driver.cuGetProcAddress(name, 12000, 0), "starting")
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    function.argtypes = None  # type: ignore[assignment]
    return function


@functools.lru_cache(maxsize=256)
def _capture_query(stream: int) -> tuple[Callable[[], int], ctypes.c_int]:
    """A call that never blocks, so it keeps the interpreter's lock, and where it answers. Any thread gets the same."""
    function, status = ctypes.cast(_bare(b"cuStreamIsCapturing"), ctypes.PYFUNCTYPE(ctypes.c_int)), ctypes.c_int()
    function.argtypes = None  # type: ignore[assignment]
    return functools.partial(function, _as_pointer(stream), ctypes.byref(status)), status


class CudaDevice(GraphDevice):
    def __init__(self, index: int, adapter: Adapter) -> None:
        self.handle, capability = adapter.handle, _capability(adapter.handle)
        # Programmatic edges need CUDA 12.3, and these cards are refused with a driver before 12.4.
        self.can_overlap = capability >= 90
        target = default_target("cuda", f"sm_{capability}{'a' * (capability == 90)}")
        self.processors = _attribute(self.handle, "MULTIPROCESSOR_COUNT")
        shared_bytes = _attribute(self.handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        target = replace(target, shared_bytes=shared_bytes, processors=self.processors)
        memory = _checked(driver.cuDeviceTotalMem(self.handle), "opening the device")
        super().__init__("cuda", index, adapter.description, target, memory, memory)

    @functools.cached_property
    def context(self) -> Any:
        return _checked(driver.cuDevicePrimaryCtxRetain(self.handle), "opening the device")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the thread's own device as it was. Relaxed capture lets kernels load while a graph is recorded."""
        self.check_process()
        # To CUDA's runtime, no context already means the first device. With none, each launch would fail once.
        if self.index == 0 and not int(_checked(driver.cuCtxGetCurrent(), "selecting the device")):
            _checked(driver.cuCtxSetCurrent(self.context), "selecting the device")
        _checked(driver.cuCtxPushCurrent(self.context), "selecting the device")
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def call(self, action: str, name: str, *arguments: Any) -> Any:
        with self.current():
            return _checked(getattr(driver, name)(*arguments), action)

    def pointer_attribute(self, name: str, address: int) -> int:
        # Attributes have several widths, and this holds any of them.
        value, attribute = ctypes.c_uint64(), getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
        status = _bare(b"cuPointerGetAttribute")(ctypes.byref(value), int(attribute), ctypes.c_uint64(address))
        if status == _Result.CUDA_ERROR_INVALID_VALUE:
            return 0
        _checked((status,), "asking about an address")
        return value.value

    def end_of_allocation(self, address: int) -> int:
        """`cuMemGetAddressRange` would give only one piece of a segment that PyTorch has mapped in pieces."""
        return self.pointer_attribute("RANGE_START_ADDR", address) + self.pointer_attribute("RANGE_SIZE", address)

    def is_capturing(self, stream: int | None) -> bool:
        if not stream:
            return False
        # Every launch on a stream asks, so the binding is left for when the thread has no context.
        ask, status = _capture_query(stream)
        if ask():
            return bool(self.call("asking about a stream", "cuStreamIsCapturing", stream))
        return status.value != 0

    def _capture(self, stream: int) -> tuple[int, Any]:
        """Its number and its graph."""
        with self.current():
            _checked(result := driver.cuStreamGetCaptureInfo(stream), "asking about a capture")
        if result[1] != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            raise DeviceError("an earlier error has invalidated the graph that this stream is capturing")
        return int(result[2]), result[3]

    def capture_number(self, stream: int) -> int:
        return self._capture(stream)[0]

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """A graph and its copies share a user object, which is destroyed when the last of them is and has finished."""
        action, latch = "keeping a graph's memory", Latch()
        with self.current():
            handle, create = ctypes.c_void_p(), _bare(b"cuUserObjectCreate")
            _checked((create(ctypes.byref(handle), latch.argument, latch.opener, 1, _NO_DESTRUCTOR_SYNC),), action)
            _checked(driver.cuGraphRetainUserObject(self._capture(stream)[1], handle.value, 1, _MOVE_REFERENCE), action)
        return latch.is_open

    def signal(self, event: Any, stream: int) -> None:
        # It fails if the thread has another context or none, and that is rare.
        if driver.cuEventRecord(event, stream)[0]:
            super().signal(event, stream)

    def has_passed(self, event: Any) -> bool:
        return bool(driver.cuEventQuery(event)[0] != _Result.CUDA_ERROR_NOT_READY)

    def variant_to_record(self, variant: Variant, buffers: Iterable[Buffer[Region]]) -> Variant:
        size = sum(each.region.size * each.region.dtype.size for each in buffers)
        if not self.can_overlap or size > _OVERLAPPED_BYTES:
            return variant
        # A kernel's own non-coherent loads could be moved above its wait.
        return variant if re.search(r"\.nc\b|__ldg", variant.overlapping.generated.source) else variant.overlapping

    def build_graph(self, commands: Sequence[Command]) -> Any:
        """Node by node, since a capture would fail if another thread synchronised the device meanwhile."""
        # cuda-bindings 13 gives the second version the first one's name.
        action, link = "building a graph", getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)
        early = driver.CUgraphEdgeData()
        early.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        early.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        with self.current():
            graph, last, follows_kernel = _checked(driver.cuGraphCreate(0), action), list[Any](), False
            try:
                for command in commands:
                    if isinstance(command, Region):
                        node = _checked(self._add_clear(graph, last, command.block), action)
                    elif follows_kernel and command.variant.specialisation.overlaps:
                        node = _checked(self._add_kernel(graph, [], command), action)
                        _checked(link(graph, last, [node], [early], 1), action)
                    else:
                        node = _checked(self._add_kernel(graph, last, command), action)
                    last, follows_kernel = [node], isinstance(command, Launch)
                return _checked(driver.cuGraphInstantiate(graph, 0), action)
            finally:
                driver.cuGraphDestroy(graph)

    def _add_clear(self, graph: Any, after: list[Any], block: Block) -> Any:
        node = driver.CUDA_MEMSET_NODE_PARAMS()
        node.dst, node.elementSize, node.width, node.height = block.handle, 1, block.size, 1
        return driver.cuGraphAddMemsetNode(graph, after, len(after), node, self.context)

    def _add_kernel(self, graph: Any, after: list[Any], launch: Launch) -> Any:
        loaded, grid, _, values = self.arguments(launch)
        node, description = driver.CUDA_KERNEL_NODE_PARAMS(), loaded.description
        node.func, node.sharedMemBytes = loaded.handle, description.dynamic_shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = grid
        node.blockDimX, node.blockDimY, node.blockDimZ = description.units_per_cube, 1, 1
        if block := struct.pack("<" + "".join(loaded.codes), *values):
            struct.pack_into(f"<Q{len(block)}s", _scratch.parts[0], _SIZE_OFFSET, len(block), block)
            node.extra = _scratch.extra_address
        return driver.cuGraphAddKernelNode(graph, after, len(after), node)

    def launch_graph(self, graph: Any, stream: int) -> None:
        # It fails without running if the thread has another context or none, and that is rare.
        if driver.cuGraphLaunch(graph, stream)[0]:
            super().launch_graph(graph, stream)

    def binary(self, generated: Generated) -> bytes:
        source, arch = generated.source, self.target.arch
        toolchain = "cubin", arch, nvrtc.version()
        return cache.remember_binary(source, toolchain, lambda: nvrtc.compile_source(source, arch))

    def load(self, generated: Generated) -> Any:
        description, action = generated.description, "loading a kernel"
        function = self.function_in(self.binary(generated), description.entry)
        if description.dynamic_shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call(action, "cuFuncSetAttribute", function, limit, description.dynamic_shared_bytes)
        # A descriptor is aligned in the device's constant memory, where the block itself may not be.
        start = self.call(action, "cuFuncGetParamInfo", function, 0) if description.descriptors else 0
        return _Loaded(function, _as_pointer(int(function)), description, [f"{start}x", *description.block_codes])

    def descriptor(self, encoding: tma.Encoding) -> bytes:
        kind, address, extents, strides, box, *modes = encoding
        rank = len(extents)
        numbers = call(struct.Struct(f"<{rank}Q").pack, *extents), call(struct.Struct(f"<{rank}Q").pack, *strides, 0)
        settings = struct.pack(f"<{rank}I", *box), struct.pack(f"<{rank}I", *[1] * rank), *modes, 0
        return call(_described, address, (self, kind, rank, *numbers, *settings))

    def enqueue(self, loaded: Any, grid: Grid, blocks: Sequence[Block], values: Sequence[Any], stream: Any) -> None:
        """Each step is an effect of its own, so that generated code calls the driver directly."""
        _, function, description, codes = loaded
        size = struct.calcsize("<" + "".join(codes))
        geometry = *grid, description.units_per_cube, 1, 1, description.dynamic_shared_bytes
        packer, packed = packing.packer([*_HEADER, *codes], [*geometry, stream, size, *values])
        memory, config, extra = effect(getattr, _scratch, "parts")
        effect(packer.pack_into, memory, 0, *packed)
        arguments = config, function, None, extra if size else None
        # It fails without running if the thread has another context or none, and that is rare.
        effect(self._launch_in_context, *arguments, when=effect(_bare(b"cuLaunchKernelEx"), *arguments))

    def _launch_in_context(self, *arguments: Any) -> None:
        with self.current():
            _checked((_bare(b"cuLaunchKernelEx")(*arguments),), "launching a kernel")


@functools.lru_cache(maxsize=4096)
def _described(address: int, rest: tuple[Any, ...]) -> bytes:
    (room, start), encode = _scratch.descriptor, _bare(b"cuTensorMapEncodeTiled")
    arguments = start, *rest[1:3], _as_pointer(address), *rest[3:]
    if encode(*arguments):
        with rest[0].current():
            _checked((encode(*arguments),), "describing a tensor")
    return bytes(room)
