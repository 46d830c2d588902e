"""OpenCL 1.2, through pyopencl."""

from __future__ import annotations

import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from cubec.compiler import abi, types
from cubec.compiler.errors import DeviceError, UnsupportedError
from cubec.compiler.host.tracing import as_effect
from cubec.compiler.pipeline import Generated
from cubec.compiler.targets import default_target
from cubec.runtime.arrays.memory import Allocation, Block, OutOfMemoryError, at_address
from cubec.runtime.devices import Adapter, environment, pocl
from cubec.runtime.devices.base import Bytes, CompilingDevice, Grid
from cubec.runtime.storage import cache

# Waiting now and then keeps the driver's queue, and so the host's memory, from growing without end.
_LAUNCHES_IN_FLIGHT = 512
# NVIDIA's driver keeps this much local memory for itself, and still reports it.
_RESERVED_SHARED_BYTES = 16
# What kernels take for granted of a buffer's start.
_BUFFER_ALIGNMENT = 16
# A buffer's first use costs PoCL half as much as a launch, and a loop's arrays come back to the same addresses.
_KEPT_HOST_BUFFERS = 64
_NVIDIA = 0x10DE
# An embedded device may lack these.
_IEEE_BASICS = cl.device_fp_config.INF_NAN | cl.device_fp_config.ROUND_TO_NEAREST

# With a stated byte order, a float that is too large is refused.
_PACKERS = {each: struct.Struct("=" + abi.PACK_CODES[abi.passed_as(each)]) for each in types.SCALARS.values()}


@dataclass
class _Kernel:
    generated: Generated
    handle: Any
    # The scalars that it was last given, by position. It keeps them, and setting one is slow.
    scalars: dict[int, bytes] = field(default_factory=dict)
    has_run: bool = False
    # Where PoCL needs a second build of it.
    second: _Kernel | None = None


def _failure(action: str, error: Exception) -> DeviceError:
    if isinstance(error, cl.MemoryError):
        return OutOfMemoryError(f"out of device memory while {action}: {error}")
    return DeviceError(f"OpenCL failed while {action}: {error}")


@contextmanager
def _driver(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise _failure(action, error) from None


def adapters() -> list[Adapter]:
    found = []
    with _driver("listing devices"), environment.temporarily(pocl.start_up_variables()):
        for platform in cl.get_platforms():
            try:
                usable = [each for each in platform.get_devices() if each.available and each.compiler_available]
            except cl.Error:
                continue
            found += [Adapter(each.name.strip(), not each.type & cl.device_type.CPU, each) for each in usable]
    return sorted(found, key=lambda adapter: not adapter.is_gpu)


def open_device(index: int, adapter: Adapter) -> OpenClDevice:
    with _driver("opening the device"):
        return OpenClDevice(index, adapter)


class OpenClDevice(CompilingDevice):
    def __init__(self, index: int, adapter: Adapter) -> None:
        self.handle = handle = adapter.handle
        has_longs = handle.profile == "FULL_PROFILE" or "cles_khr_int64" in handle.extensions
        has_wide_atomics = all(f"cl_khr_int64_{each}_atomics" in handle.extensions for each in ("base", "extended"))
        offered = {"f64": "cl_khr_fp64" in handle.extensions, "i64": has_longs, "atomic64": has_wide_atomics}
        floats = handle.single_fp_config
        if floats & _IEEE_BASICS != _IEEE_BASICS:
            raise DeviceError("its floats lack infinities and NaN, or do not round to nearest")
        target = replace(
            default_target("opencl"),
            features=frozenset(name for name, is_offered in offered.items() if is_offered),
            max_cube_dim=min(handle.max_work_group_size, handle.max_work_item_sizes[0], 1024),
            shared_bytes=handle.local_mem_size - _RESERVED_SHARED_BYTES,
            vector_bytes=16 if adapter.is_gpu else max(4 * handle.native_vector_width_float, 16),
            is_cpu=not adapter.is_gpu,
            has_subnormals=bool(floats & cl.device_fp_config.DENORM),
            rounds_division=bool(floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        )
        super().__init__(
            "opencl", index, adapter.description, target, handle.global_mem_size, handle.max_mem_alloc_size
        )
        self.is_cpu, self.processors = not adapter.is_gpu, handle.max_compute_units
        self.precautions = pocl.Precautions(handle.platform.version, handle.name, self.is_cpu)
        # Another driver may keep a copy of a host array, and write it back only when asked.
        self.works_in_place = self.is_cpu and self.precautions.is_pocl
        with environment.temporarily(self.precautions.variables):
            self.context = cl.Context([handle])
            self.queue = cl.CommandQueue(self.context)
        self.options = ["-cl-std=CL1.2", "-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * target.rounds_division
        # A kernel object holds its arguments until it is queued.
        self.lock = threading.RLock()
        self.launches, self.milestone = 0, None
        self._buffer_at = lru_cache(_KEPT_HOST_BUFFERS)(self._new_buffer_at)

    def create(self, size: int) -> Any:
        with _driver(f"allocating {size:,} bytes"):
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
            # Drivers find the memory only at first use, and running out must show here.
            cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, 1).wait()
            return buffer

    def block_over(self, host: np.ndarray[Any, Any]) -> Block | None:
        self.check_process()
        address, size = host.ctypes.data, host.nbytes
        if address % _BUFFER_ALIGNMENT or size > self.pool.largest:
            return None
        return Block(self._buffer_at(address, size), size, is_borrowed=True)

    def _new_buffer_at(self, address: int, size: int) -> Any:
        """It does not keep the memory alive. PoCL touches that only in a command, so it serves whatever lies there."""
        flags, memory = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, at_address(address, (size,), (1,), 1, None)
        with _driver("using a host array"):
            return cl.Buffer(self.context, flags, hostbuf=memory)

    def destroy(self, block: Block) -> None:
        block.handle.release()

    def clear(self, block: Block, stream: int | None) -> None:
        with _driver("clearing a buffer"):
            cl.enqueue_fill_buffer(self.queue, block.handle, np.uint32(0), 0, block.size // 4 * 4)

    def copy_in(self, block: Block, contents: Bytes, stream: int | None) -> None:
        with _driver("copying to the device"):
            cl.enqueue_copy(self.queue, block.handle, contents)

    def copy_out(self, allocation: Allocation | None, address: int, contents: Bytes, stream: int | None) -> None:
        assert allocation
        with _driver("copying from the device"):
            cl.enqueue_copy(self.queue, contents, allocation.block.handle, src_offset=address)

    def finish(self) -> None:
        try:
            self.queue.finish()
        except cl.Error as error:
            raise _failure("waiting for the device", error) from None

    def _built(self, options: list[str], *code: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self.context, *code).build(options, cache_dir=False)

    def _require_room(self, description: abi.Description) -> None:
        each, units, most = description.local_bytes, description.units_per_cube, self.precautions.most_local_bytes
        if most is not None and each * units > most:
            raise UnsupportedError(
                f"this kernel needs {each:,} bytes of local arrays for each of a cube's {units} units, and PoCL's "
                f"limit for a cube is {most:,}; use a smaller `cube_dim`, or start Python with a larger `ulimit -s`"
            )

    def _require_kernel_fits(self, kernel: Any, units: int) -> None:
        """The registers and the scratch memory that the driver gave a kernel can put it past the device's limits."""
        handle, info = self.handle, cl.kernel_work_group_info
        most = kernel.get_work_group_info(info.WORK_GROUP_SIZE, handle)
        # NVIDIA's driver says 256 for nearly every kernel, though it fits each to its `reqd_work_group_size`.
        if units > most and handle.vendor_id != _NVIDIA:
            raise UnsupportedError(
                f"{self.name} can run this kernel in cubes of at most {most:,} units, not {units:,}; "
                "use a smaller `cube_dim`"
            )
        needed = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, handle)
        if needed > handle.local_mem_size:
            raise UnsupportedError(
                f"as {self.name} compiles it, this kernel needs {needed:,} bytes of shared memory, "
                f"and the limit is {handle.local_mem_size:,}"
            )

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Holds PoCL's variables until all that is queued meanwhile has run."""
        if not self.precautions.variables:
            yield
            return
        # PoCL's threads read the environment at each launch, which is not safe while it changes.
        with self.lock:
            self.queue.finish()
            with environment.temporarily(self.precautions.variables):
                yield
                self.queue.finish()

    def _program(self, source: str, options: list[str]) -> Any:
        handle = self.handle
        key = "opencl", source, handle.platform.version, handle.name, handle.version, handle.driver_version, *options
        if binary := cache.find(key, None):
            return self._built(options, [handle], [binary])
        program = self._built(options, source)
        # PoCL compiles once more to give a binary. So that waits until the source comes again, and is empty till then.
        cache.keep(key, b"" if binary is None and self.precautions.is_pocl else bytes(program.binaries[0]))
        return program

    def _kernel(self, generated: Generated, is_second: bool) -> _Kernel:
        source, options = self.precautions.applied(generated.source, is_second)
        with _driver("building a generated kernel"), self._compiling():
            program = self._program(source, options + self.options)
            kernel = cl.Kernel(program, generated.description.entry)
            self._require_kernel_fits(kernel, generated.description.units_per_cube)
        return _Kernel(generated, kernel)

    def load(self, generated: Generated) -> _Kernel:
        self._require_room(generated.description)
        return self._kernel(generated, is_second=False)

    @as_effect
    def enqueue(self, loaded: Any, cubes: Grid, blocks: Sequence[Block], fields: Sequence[Any], stream: None) -> None:
        self.check_process()
        try:
            self._queue_launch(loaded, cubes, blocks, fields)
        except cl.Error as error:
            raise _failure("launching a kernel", error) from None
        finally:
            # After Ctrl-C too, since the caller may then free its arrays.
            if any([block.is_awaited for block in blocks]):
                self.finish()

    def _queue_launch(self, loaded: Any, cubes: Grid, blocks: Sequence[Block], fields: Sequence[Any]) -> None:
        (x, y, z), description, values = cubes, loaded.generated.description, iter(fields)
        grid, kernel = (x * description.units_per_cube, y, z), loaded
        if self.precautions.needs_second_build(loaded.generated.source, grid):
            kernel = loaded.second = loaded.second or self._kernel(loaded.generated, is_second=True)
        with self.lock, nullcontext() if kernel.has_run else self._compiling():
            for position, parameter in enumerate(description.parameters):
                if isinstance(parameter, abi.Field):
                    if (packed := _PACKERS[parameter.type].pack(next(values))) != kernel.scalars.get(position):
                        kernel.handle.set_arg(position, packed)
                        kernel.scalars[position] = packed
                else:
                    kernel.handle.set_arg(position, blocks[parameter.number].handle)
            event = cl.enqueue_nd_range_kernel(self.queue, kernel.handle, grid, (description.units_per_cube, 1, 1))
            self.queue.flush()
            kernel.has_run = True
            self.launches += 1
            if self.launches % _LAUNCHES_IN_FLIGHT == 0:
                earlier, self.milestone = self.milestone, event
                if earlier:
                    earlier.wait()
