"""What CUDA and HIP have in common: addresses, streams, and arrays that other libraries own."""

from __future__ import annotations

import sys
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from cubec.compiler import abi
from cubec.runtime.aliasing import byte_range
from cubec.runtime.arguments import Buffer
from cubec.runtime.devices.base import CompilingDevice, Launch
from cubec.runtime.memory import Block, Region

# Takes a stream, and then the values of the parameter block.
Launcher = Callable[..., None]


class StreamedDevice(CompilingDevice):
    has_pointers = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lock = threading.Lock()
        # The default stream and PyTorch's, which are never destroyed.
        self._lasting = {0}
        # Arrays that came through DLPack, each with an event after the launch that uses it.
        self._borrowed: deque[tuple[Any, list[Any]]] = deque()

    @abstractmethod
    def launcher(self, loaded: Any, description: abi.Description, grid: tuple[int, int, int]) -> Launcher: ...

    def launch_source(
        self,
        loaded: Any,
        description: abi.Description,
        grid: tuple[int, int, int],
        block: str,
        name: Callable[[Any], str],
    ) -> list[str]:
        """Python that launches on `stream`. `block` spells the parameters, and `name` makes a name for any object."""
        return [f"{name(self.launcher(loaded, description, grid))}(stream, {block})"]

    def describer(self, buffer: Buffer, descriptor: abi.Descriptor) -> Callable[[int], Any]:
        """Gives the descriptor of a tensor like this one at any address. Only CUDA kernels have descriptors."""
        raise AssertionError(descriptor)

    @abstractmethod
    def record(self, stream: int) -> Any:
        """A new event, after what the stream has been given so far."""

    @abstractmethod
    def wait(self, stream: int, event: Any) -> None: ...

    @abstractmethod
    def has_passed(self, event: Any) -> bool: ...

    @abstractmethod
    def discard(self, event: Any) -> None: ...

    def current_stream(self) -> int:
        """PyTorch's, else CuPy's, else the default one."""
        torch, stream = sys.modules.get("torch"), 0
        if torch and torch.cuda.is_initialized():
            stream = torch._C._cuda_getCurrentRawStream(self.index)
            self._lasting.add(stream)
        return stream or self._cupy_stream()

    def _cupy_stream(self) -> int:
        cupy = sys.modules.get("cupy")
        return int(cupy.cuda.get_current_stream(self.index).ptr) if cupy else 0

    def follow(self, stream: int, earlier: int) -> None:
        """Makes one stream wait for another. A capture cannot wait for work outside it, nor be waited for."""
        if stream != earlier and not self.is_capturing(stream) and not self.is_capturing(earlier):
            event = self.record(earlier)
            self.wait(stream, event)
            self.discard(event)

    def order(self, block: Block, stream: int | None) -> None:
        if block.stream in self._lasting:
            self.follow(stream or 0, block.stream or 0)
        elif block.stream not in (None, stream) and not self.is_capturing(stream):
            # That stream may be gone by now, so it cannot be asked.
            self.finish()
        block.stream = stream or 0

    def dispatch(
        self, loaded: Any, description: abi.Description, bindings: list[Region], fields: list[Any], launch: Launch
    ) -> None:
        stream, values = launch.stream or 0, iter(fields)
        for region in bindings:
            if region.allocation:
                self.order(region.allocation.block, stream)
        buffers = [leaf for leaf in launch.leaves if isinstance(leaf, Buffer)]
        block = [
            self.describer(buffers[each.buffer], each)(buffers[each.buffer].region.address)
            for each in description.descriptors
        ]
        block += [
            next(values) if isinstance(each, abi.Field) else byte_range(bindings[each.number])[0]
            for each in description.parameters
        ]
        self.launcher(loaded, description, launch.geometry.grid)(stream, *block)
        if borrowed := [region.owner for region in bindings if isinstance(region.owner, tuple)]:
            self._hold(borrowed, stream)

    def _hold(self, owners: list[Any], stream: int) -> None:
        """Keeps arrays from being freed and reused before the launch ends, and makes CuPy's later work wait for it."""
        if self.is_capturing(stream):
            return
        if any(type(source).__module__.partition(".")[0] == "cupy" for source, _ in owners):
            self.follow(self._cupy_stream(), stream)
        with self._lock:
            self._borrowed.append((self.record(stream), owners))
        self.drop_finished()

    def drop_finished(self) -> None:
        with self._lock:
            while self._borrowed and self.has_passed(self._borrowed[0][0]):
                self.discard(self._borrowed.popleft()[0])

    def sync(self) -> None:
        super().sync()
        self.drop_finished()
