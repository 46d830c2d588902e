"""What every device does, and what each API's file has to supply."""

from __future__ import annotations

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from cubec.compiler import abi, types
from cubec.compiler.errors import DeviceError, LaunchError, UnsupportedError
from cubec.compiler.host import packing, tracing
from cubec.compiler.host.arrays import Buffer, contiguous_strides
from cubec.compiler.host.geometry import Geometry
from cubec.compiler.pipeline import Generated
from cubec.compiler.targets import Target
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.libraries import any_region_of
from cubec.runtime.arrays.library import Library, new_region
from cubec.runtime.arrays.memory import Allocation, Block, Borrowed, OutOfMemoryError, Pool, Region
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.devices import recording, report
from cubec.runtime.devices.variant import Variant
from cubec.runtime.parameters import count, refusal, shown

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Grid = tuple[int, int, int]
# As in NumPy 1, which a tensor is read into.
_MOST_AXES = 32


def _one_for_each_axis(name: str, value: Any) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, value)) if isinstance(value, Sequence) else (operator.index(value),)
    except TypeError:
        counts = (-1,)
    if min(counts, default=0) < 0:
        raise refusal(name, "a count or a sequence of counts", value)
    return counts


def _extents(shape: Any) -> tuple[int, ...]:
    extents = _one_for_each_axis("shape", shape)
    if len(extents) > _MOST_AXES or prod(filter(None, extents)) >= 2**60:
        raise LaunchError(f"`shape` has more axes or elements than an array can: {shown(shape)}")
    return extents


@dataclass
class Launch:
    """A launch that has passed every check. Its numbers may be symbols. A device gets it with no host array."""

    variant: Variant
    # The array arguments, in the order of `specialisation.leaves`.
    buffers: list[Buffer[Region]]
    # For each buffer, the first that is the very same array.
    twins: list[int]
    # As `abi` describes them.
    inputs: list[Any]
    geometry: Geometry
    stream: int | None = None
    # Where a kernel that prints or checks itself writes.
    report: Region | None = None

    @property
    def bindings(self) -> list[Region]:
        """By binding number: one region of each."""
        pairs = zip(self.variant.specialisation.buffers, self.buffers, strict=True)
        return [*{form.binding: buffer.region for form, buffer in pairs}.values(), *filter(None, [self.report])]

    def uploaded(self, device: Device, stream: int | None, may_borrow: bool = False) -> Launch:
        """On that stream, with a copy on the device in place of each host array, or if it may, the array itself."""
        placed: list[Buffer[Region]] = []
        place = device.borrow if may_borrow else device.upload
        for buffer, twin in zip(self.buffers, self.twins, strict=True):
            region = placed[twin].region if twin < len(placed) else buffer.region
            placed.append(buffer._replace(region=region if region.host is None else place(region, stream)))
        return replace(self, buffers=placed, stream=stream)

    def untraced(self) -> Launch:
        """For a launch that a trace cannot repeat."""
        tracing.abandon(for_good=True)
        buffers = [each._replace(region=each.region.untraced()) for each in self.buffers]
        inputs, geometry = list(tracing.example(self.inputs)), Geometry._make(map(tracing.example, self.geometry))
        return replace(self, buffers=buffers, inputs=inputs, geometry=geometry, stream=tracing.example(self.stream))


class Device(ABC):
    """A place where kernels run. `cubec.device` and `cubec.devices` give them."""

    # Whether a region's address is absolute, which lets other libraries' arrays be used in place.
    has_pointers = False
    is_cpu = False
    # Whether kernels can work on a host array where it lies.
    works_in_place = False
    # How many multiprocessors or cores it has. This stands where the API does not tell.
    processors = 4

    def __init__(
        self, api: str, index: int, description: str, target: Target, memory: int, largest_buffer: int
    ) -> None:
        self.api, self.index, self.description, self.target = api, index, description, target
        self.process = os.getpid()
        self.pool = Pool(self.create, self._destroy_if_ours, memory // 8, largest_buffer)

    @property
    def name(self) -> str:
        return f"{self.api}:{self.index}" if self.index else self.api

    @property
    def features(self) -> set[str]:
        return set(self.target.features)

    def __repr__(self) -> str:
        return f"<cubec device {self.name}: {self.description}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, so that each process opens its own."""
        return Library.open_device, (self.api, self.index)

    def tensor(self, array: Any) -> Tensor:
        """A contiguous copy of an array, on this device."""
        if (region := any_region_of(array, "array", None)) is None:
            try:
                region = any_region_of(np.asarray(array), "array", None)
            except (ValueError, TypeError, RuntimeError) as error:
                raise LaunchError(f"`array` must be an array, or something that NumPy makes one of: {error}") from None
        assert region
        if region.device:
            region = replace(region, host=region.device.read(region), strides=contiguous_strides(region.shape))
        with tracing.into(None):
            tensor: Tensor = self.upload(region).owner
        return tensor

    def on_host(self, array: Any) -> Any:
        """Any library's array as NumPy's. NumPy alone could not read a GPU's array, or PyTorch's `bfloat16`."""
        region = any_region_of(array, "the other side", None)
        return array if region is None else region.device.read(region) if region.device else region.host

    def empty(self, shape: int | Sequence[int], dtype: Any = "f32") -> Tensor:
        """A tensor with whatever its memory held before."""
        extents, (scalar, inner) = _extents(shape), dtypes.parse_elements(dtype, "`dtype`")
        return Tensor(self.allocate(scalar, _extents(extents + inner)))

    def zeros(self, shape: int | Sequence[int], dtype: Any = "f32") -> Tensor:
        tensor = self.empty(shape, dtype)
        if step := self._recording():
            step.add_clear(tensor.region)
            return tensor
        if self.is_capturing(stream := self.current_stream()):
            self.keep_for_graph(stream, [tensor])
        self.clear(tensor.block, stream)
        return tensor

    def from_address(
        self,
        address: int,
        shape: int | Sequence[int],
        dtype: Any,
        strides: int | Sequence[int] | None = None,
        owner: Any = None,
    ) -> Tensor:
        """A tensor over the caller's memory on this device. It keeps `owner` alive. `strides` count elements."""
        if not self.has_pointers:
            advice = "copy the array with `.tensor(...)`"
            raise UnsupportedError(f"`from_address` is for CUDA and HIP, and {self.name} has no addresses; {advice}")
        address, extents = count("address", address), _extents(shape)
        scalar, inner = dtypes.parse_elements(dtype, "`dtype`")
        steps = contiguous_strides(extents) if strides is None else _one_for_each_axis("strides", strides)
        if len(steps) != len(extents) or max(steps, default=0) >= 2**60:
            raise refusal("strides", f"one count below 2**60 for each axis of the shape {extents}", strides)
        extents, steps = extents + inner, (*(step * prod(inner) for step in steps), *contiguous_strides(inner))
        if 0 in extents:
            # Libraries give an empty array any address, often 0.
            return self.empty(extents, scalar)
        if not address:
            raise LaunchError(f"`address` is null, and the shape {extents} is not empty")
        if address % scalar.size and not isinstance(scalar, dtypes.Structured):
            raise LaunchError(f"`address` {address:#x} is not a multiple of {scalar.size} bytes, the size of {scalar}")
        region = Region(scalar, extents, steps, address, self)
        self.require_memory(address, size := region.reach[1] * scalar.size)
        # Work on another stream then waits for what the caller has queued so far.
        region.allocation = Allocation(Block(address, size, self.current_stream(), is_foreign=True), owner)
        return Tensor(region)

    def require_memory(self, address: int, size: int) -> None:
        """Refuses bytes that are not within one allocation on this device, which has pointers."""
        raise AssertionError(address)

    def require_type(self, scalar: types.Scalar) -> None:
        if (
            scalar in (types.I64, types.U64, types.F64)
            and ("f64" if scalar.is_float else "i64") not in self.target.features
        ):
            raise UnsupportedError(f"{self.name} ({self.description}) has no `{scalar}`")

    def record(self) -> recording.Recording:
        """For a `with` block, whose launches and operations are recorded. The recording's `run` then runs them."""
        return recording.Recording(self)

    def _recording(self) -> recording.Recording | None:
        step = recording.current()
        return step if step and step.device is self else None

    def require_immediate(self, stream: int | None, work: str, advice: str) -> None:
        """Refuses work that needs the host, where launches are being kept for later."""
        if self._recording():
            raise LaunchError(f"a recording cannot hold {work}; {advice}")
        if stream and tracing.observe(self.is_capturing, stream):
            raise LaunchError(f"a graph cannot capture {work}; {advice}")

    def require_silence(self, stream: int | None) -> None:
        self.require_immediate(stream, "a kernel that prints or is being debugged", "launch it by itself")

    def require_streams(self) -> None:
        if not self.has_pointers:
            raise LaunchError(f"`stream` is for CUDA and HIP, and this launch is on {self.name}")

    def sync(self) -> None:
        """Waits for every launch so far, and raises if one failed."""
        self.check_process()
        self.finish()

    def release_memory(self) -> None:
        """Gives back to the driver the freed memory that is being kept for reuse."""
        self.pool.release()

    def check_process(self) -> None:
        if self.process != os.getpid():
            advice = "start workers with the `spawn` method, or fork before the first use"
            raise DeviceError(
                f"{self.name} was opened before this process forked, and its driver cannot follow; {advice}"
            )

    def _destroy_if_ours(self, block: Block) -> None:
        if self.process == os.getpid():
            self.destroy(block)

    def allocate(self, scalar: types.Scalar, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Region:
        """`strides` may put the axes in another order, with no gaps."""
        self.check_process()
        self.require_type(scalar)
        # A graph cannot wait for the launches that may still be using a freed block.
        size, may_reuse = prod(shape) * scalar.size, not self.is_capturing(self.current_stream())
        try:
            allocation = self.pool.take(size, may_reuse)
        except OutOfMemoryError:
            self.release_memory()
            allocation = self.pool.take(size)
        address = allocation.block.handle if self.has_pointers else 0
        return Region(scalar, shape, strides or contiguous_strides(shape), address, self, allocation)

    def upload(self, host: Region, stream: int | None = None) -> Region:
        """It is traced."""
        region = self.new(host.dtype, host.shape, contiguous_strides(host.shape))
        tracing.effect(self._fill, region.holder, host.host, stream)
        return region

    def borrow(self, host: Region, stream: int | None = None, is_awaited: bool = True) -> Region:
        """As `upload`, but over the array's own memory where that can be.

        If it `is_awaited`, a launch on that memory waits until it has run. If not, the caller must wait later.
        """
        if not self.works_in_place or self._recording():
            return self.upload(host, stream)
        strides = contiguous_strides(host.shape)
        made = tracing.effect(self._tensor_over, host.dtype, host.host, strides, is_awaited)
        return new_region(made, tracing.example(made).region, 0, host.shape, strides)

    def _tensor_over(
        self, scalar: types.Scalar, host: np.ndarray[Any, Any], strides: tuple[int, ...], is_awaited: bool
    ) -> Tensor:
        if host.flags.c_contiguous and dtypes.is_native(host.dtype) and host.size and (block := self.block_over(host)):
            block.is_awaited = is_awaited
            allocation = Allocation(block, host) if is_awaited else Borrowed(block, host, self)
            return Tensor(Region(scalar, host.shape, strides, 0, self, allocation))
        self._fill(tensor := self._new_tensor(scalar, host.shape, strides), host, None)
        return tensor

    def block_over(self, host: np.ndarray[Any, Any]) -> Block | None:
        """On a device that `works_in_place`, for a contiguous array. None if its address does not suit."""
        raise AssertionError(host)

    def _fill(self, tensor: Tensor, host: np.ndarray[Any, Any], stream: int | None) -> None:
        stream = self.current_stream() if stream is None else stream
        self.require_immediate(stream, "a copy from the host", "put the array on the device beforehand")
        if host.size:
            self.copy_in(tensor.block, np.ascontiguousarray(host, tensor.dtype).reshape(-1).view(np.uint8), stream)

    def new(self, scalar: types.Scalar, shape: tuple[int, ...], strides: tuple[int, ...]) -> Region:
        """`allocate`, for traced code."""
        made = tracing.effect(self._new_tensor, scalar, shape, strides)
        address = tracing.attribute(tracing.attribute(made, "region"), "address") if self.has_pointers else 0
        return new_region(made, tracing.example(made).region, address, shape, strides)

    def _new_tensor(self, scalar: types.Scalar, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        return Tensor(self.allocate(scalar, shape, strides))

    def download(self, pairs: Sequence[tuple[Any, Any]], stream: int | None) -> None:
        """Into each host array, from its array here. All are fetched first, so a failure changes none."""
        if self.works_in_place:
            pairs = [(host, tensor) for host, tensor in pairs if not tensor.block.is_borrowed]
        regions = [any_region_of(array, "out", stream) for _, array in pairs]
        for (host, _), result in zip(pairs, [self.read(each, stream) for each in regions if each], strict=True):
            host[...] = result

    def read(self, region: Region, stream: int | None = None) -> np.ndarray[Any, Any]:
        """A contiguous copy on the host."""
        self.check_process()
        dtype, (low, high) = dtypes.to_numpy(region.dtype), region.reach
        contents = np.empty((high - low) * dtype.itemsize, np.uint8)
        if not region.size:
            return np.empty(region.shape, dtype)
        with tracing.into(None):
            stream = self.stream_for([region]) if stream is None else stream
        self.require_immediate(stream, "a copy to the host", "read the result after it has run")
        self.copy_out(region.allocation, region.address + low * dtype.itemsize, contents, stream)
        strides = [stride * dtype.itemsize for stride in region.strides]
        array = np.ndarray(region.shape, dtype, contents, -low * dtype.itemsize, strides)
        return array if region.is_contiguous else array.copy()

    def current_stream(self) -> int | None:
        """For work on arrays whose library has no current stream, such as ours. None where the API has no streams."""
        return None

    def stream_for(self, regions: Iterable[Region]) -> int | None:
        """For work on these arrays together. In a trace it is a symbol."""
        return None

    def order(self, block: Block, stream: int | None) -> None:
        """Makes the stream wait for what other streams have been asked to do with the block."""
        return None

    def is_capturing(self, stream: int | None) -> bool:
        """Whether the stream records a graph in place of running."""
        return False

    def keep_for_graph(self, stream: int | None, owners: Iterable[Any]) -> None:
        """Holds these, and so their memory, until the graph that the stream is capturing has been destroyed."""
        return None

    def variant_to_record(self, variant: Variant, buffers: Iterable[Buffer[Region]]) -> Variant:
        return variant

    def replay_of(self, commands: Sequence[recording.Command]) -> recording.Replay:
        """What runs a recording. Where there are streams, it must keep the commands' memory until its last run ends."""

        def replay(times: int, stream: int | None) -> None:
            for _ in range(times):
                for command in commands:
                    if isinstance(command, Launch):
                        self.run(command)
                    else:
                        self.clear(command.block, stream)

        return replay

    @abstractmethod
    def reports(self, variant: Variant) -> bool:
        """Whether the kernel prints or checks itself, which the host must wait for."""

    @abstractmethod
    def create(self, size: int) -> Any:
        """A new buffer's handle. Raises `OutOfMemoryError`."""

    @abstractmethod
    def destroy(self, block: Block) -> None:
        """Launches that use the block may still be in flight. The garbage collector can call this at any time."""

    @abstractmethod
    def clear(self, block: Block, stream: int | None) -> None: ...

    @abstractmethod
    def copy_in(self, block: Block, contents: Bytes, stream: int | None) -> None:
        """To the block's start. `contents` may change as soon as this returns."""

    @abstractmethod
    def copy_out(self, allocation: Allocation | None, address: int, contents: Bytes, stream: int | None) -> None:
        """Fills `contents`, after the launches so far. Another library's memory has no allocation."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def prepare(self, variant: Variant) -> None:
        """Does all that can refuse the variant, before any memory is touched."""

    @abstractmethod
    def run(self, launch: Launch) -> None: ...


class CompilingDevice(Device):
    """A device that runs generated source."""

    @abstractmethod
    def load(self, generated: Generated) -> Any:
        """Compiles the source, through the cache where the API can save a binary."""

    @abstractmethod
    def enqueue(self, loaded: Any, grid: Grid, blocks: Sequence[Block], values: Sequence[Any], stream: Any) -> None:
        """Queues one launch of what `load` gave. It is traced, so the arguments may hold symbols.

        Where the device has pointers, `values` are all the parameters. Elsewhere they are the description's fields, and
        `blocks` has the memory of each binding.
        """

    def prepare(self, variant: Variant) -> None:
        self.check_process()
        if self not in variant.loaded:
            variant.loaded[self] = self.load(variant.generated)

    def reports(self, variant: Variant) -> bool:
        return bool(variant.generated.description.sites)

    def arguments(self, launch: Launch) -> tuple[Any, Grid, Sequence[Block], Sequence[Any]]:
        """Those of `enqueue`, before the stream."""
        description = launch.variant.generated.description
        grid, values = description.grid(launch.geometry.grid), packing.fields(description, launch.inputs)
        return launch.variant.loaded[self], grid, [each.block for each in launch.bindings], values

    def dispatch(self, launch: Launch) -> None:
        self.enqueue(*self.arguments(launch), None)

    def run(self, launch: Launch) -> None:
        if not (sites := launch.variant.generated.description.sites):
            return self.dispatch(launch)
        launch = launch.untraced()
        self.require_silence(launch.stream)
        words = self.allocate(types.U32, (abi.REPORT_WORDS,))
        self.clear(words.block, launch.stream)
        self.dispatch(replace(launch, report=words))
        header = self.read(replace(words, shape=(abi.REPORT_PRINTS,)), launch.stream).tolist()
        used = min(abi.REPORT_PRINTS + header[abi.REPORT_USED], abi.REPORT_WORDS)
        prints = self.read(replace(words, shape=(used,)), launch.stream)[abi.REPORT_PRINTS :].tolist()
        report.deliver(header, prints, sites, bool(launch.variant.plan.block))
