"""Device memory: a pool of blocks, and the strided regions of memory that arguments and tensors describe."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import DeviceError
from cubec.compiler.host.arrays import Strided
from cubec.compiler.host.symbols import ALIGNMENT
from cubec.compiler.host.tracing import abandon, attribute, example

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device

_SMALLEST_BLOCK = 256


class OutOfMemoryError(DeviceError):
    pass


@dataclass(eq=False)
class Block:
    # The API's buffer, or an address.
    handle: Any
    size: int
    # Where the API has streams: the last one that used this block. It outlasts a stay in the pool.
    stream: int | None = None
    # Whether another library has seen it, and may have work in flight that we cannot order.
    exported: bool = False
    # Whether it is a caller's memory, which no pool holds.
    is_foreign: bool = False
    # Whether it is a host array's memory, which a device on the CPU uses for one call.
    is_borrowed: bool = False
    # Whether a launch that uses it must have run when it returns.
    is_awaited: bool = False


class Allocation:
    """Holds a block for as long as anything refers to it, by holding its `owner`."""

    def __init__(self, block: Block, owner: Any) -> None:
        self.block, self.owner = block, owner


class _Pooled(Allocation):
    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool, self.block = pool, block

    def __del__(self) -> None:
        # At exit the driver may be gone already, and then so is its memory.
        with suppress(Exception):
            self.pool.give_back(self.block)


class Borrowed(Allocation):
    """Holds a host array until the launches on it have run, though an error or Ctrl-C has cut its call short."""

    def __init__(self, block: Block, host: np.ndarray[Any, Any], device: Device) -> None:
        self.block, self.owner, self.device = block, host, device

    def __del__(self) -> None:
        with suppress(Exception):
            self.device.sync()


class Pool:
    """Keeps freed blocks for reuse, up to `capacity` bytes. Sizes are rounded up by at most an eighth."""

    def __init__(
        self, create: Callable[[int], Any], destroy: Callable[[Block], None], capacity: int, largest: int
    ) -> None:
        self.create, self.destroy, self.capacity, self.largest = create, destroy, capacity, largest
        self.idle: dict[int, list[Block]] = defaultdict(list)
        self.idle_bytes = 0
        # The garbage collector can give a block back in the middle of any call.
        self.lock = threading.RLock()

    def take(self, size: int, may_reuse: bool = True) -> Allocation:
        if size > self.largest:
            raise OutOfMemoryError(
                f"out of device memory: asked for {size:,} bytes, and a buffer holds {self.largest:,}"
            )
        step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 4, 0))
        size = min(max(-(-size // step) * step, _SMALLEST_BLOCK), self.largest)
        with self.lock:
            if may_reuse and self.idle.get(size):
                self.idle_bytes -= size
                return _Pooled(self, self.idle[size].pop())
        return _Pooled(self, Block(self.create(size), size))

    def give_back(self, block: Block) -> None:
        with self.lock:
            if not block.exported and self.idle_bytes + block.size <= self.capacity:
                self.idle_bytes += block.size
                return self.idle[block.size].append(block)
        self.destroy(block)

    def release(self) -> None:
        with self.lock:
            idle, self.idle, self.idle_bytes = self.idle, defaultdict(list), 0
        for blocks in idle.values():
            for block in blocks:
                self.destroy(block)


class InHostMemory(Strided):
    space = "host"


@dataclass(eq=False, slots=True)
class Region(Strided):
    """An array argument.

    `address` is absolute where the device has pointers, and otherwise from the start of `allocation`. A `host` array is
    described as the contiguous copy that will stand in for it, and gets its address when that is made.
    """

    device: Device | None = None
    allocation: Allocation | None = None
    host: np.ndarray[Any, Any] | None = None
    # The object that it came from, and whatever else must live while it is in use.
    owner: Any = None
    # Its `Library`, where the array is another library's, on a device.
    library: Any = None
    # In a trace, what stands for `holder`.
    symbol: Any = None
    # Whether this call has allocated it, so that it overlaps no other.
    is_new: bool = False
    # In a trace, where a host array lies. `host` is then a symbol.
    in_host: Strided | None = None

    @property
    def holder(self) -> Any:
        """What keeps its memory alive."""
        return self.symbol if self.symbol is not None else self.owner if self.owner is not None else self.allocation

    @property
    def block(self) -> Block:
        block: Block = attribute(self.allocation if self.symbol is None else self.symbol, "block")
        return block

    @property
    def is_foreign(self) -> bool:
        """Whether it is a tensor of ours over a caller's memory."""
        return bool(self.allocation and self.allocation.block.is_foreign)

    @property
    def space(self) -> Any:
        if self.is_new:
            return self.owner
        return self.block if self.device and not self.device.has_pointers else None

    @property
    def encoding(self) -> object:
        return self.dtype if self.host is None else example(self.host).dtype

    @property
    def footprint(self) -> Strided:
        if (host := self.host) is None or self.in_host:
            return self.in_host or self
        # In bytes, since a stride in the host's memory need not be a whole number of elements.
        address = host.__array_interface__["data"][0]
        return InHostMemory(types.U8, (*host.shape, host.itemsize), (*host.strides, 1), address)

    @property
    def alignment(self) -> int:
        """Lines of any width that divides this can start at its address."""
        is_absolute = self.device and self.device.has_pointers
        return (self.address % ALIGNMENT if is_absolute else self.address) // self.dtype.size

    def arranged(self, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> Region:
        """Another way to look at its memory, from `offset` elements further on."""
        address = self.address + offset * self.dtype.size
        return replace(self, shape=tuple(shape), strides=tuple(strides), address=address)

    def transposed(self, order: Sequence[int]) -> Region:
        return self.arranged((self.shape[axis] for axis in order), (self.strides[axis] for axis in order))

    @property
    def contents(self) -> np.ndarray[Any, Any] | None:
        """A host array, for code that looks at its values, which no trace can repeat."""
        if self.host is not None:
            abandon(for_good=True)
        return example(self.host)

    def untraced(self) -> Region:
        """As it is in this call."""
        plain: dict[str, Any] = {name: example(getattr(self, name)) for name in ("shape", "strides", "address", "host")}
        return replace(self, **plain, symbol=None, in_host=None)


def phantom(region: Region) -> np.ndarray[Any, Any]:
    """A NumPy array with the region's geometry and address. Unless that is the host's, it must never be read."""
    owner, is_void = (region.allocation, region.owner), region.dtype.kind == "void"
    return at_address(region.address, region.shape, region.strides, region.dtype.size, owner, "c" if is_void else "u")


def at_address(
    address: int, shape: tuple[int, ...], strides: Sequence[int], size: int, owner: Any, kind: str = "u"
) -> np.ndarray[Any, Any]:
    """It keeps `owner` alive. The strides count elements of `size` bytes."""
    if 0 in shape:
        return np.empty(shape, f"<{kind}{size}")
    steps = tuple([stride * size for stride in strides])
    interface = {"version": 3, "data": (address, False), "typestr": f"<{kind}{size}", "shape": shape, "strides": steps}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
