"""Orders work between the streams of CUDA or HIP, ours and other libraries', and holds its arrays until it has run."""

from __future__ import annotations

import sys
import threading
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.compiler.host import packing, tma
from cubec.compiler.host.tracing import attribute, effect, observe
from cubec.runtime.arrays import pytorch
from cubec.runtime.arrays.libraries import CUPY
from cubec.runtime.arrays.library import Library
from cubec.runtime.arrays.memory import Block, Region
from cubec.runtime.devices.base import Grid, Launch
from cubec.runtime.devices.driver import DriverDevice
from cubec.runtime.devices.graphs import Graphs

_UNKNOWN_STREAM = -1
# Asking which launches have ended costs as much as one. So it waits until this much is held, or for 16 launches.
_HELD_BYTES, _BYTES_PER_LAUNCH = 4 << 20, 256 << 10


class StreamedDevice(DriverDevice):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lock = threading.Lock()
        # The default stream and PyTorch's own, which are never destroyed.
        self._lasting = {0}
        # Arrays that came through DLPack or by address, each with an event after the launch that uses it.
        self._borrowed: deque[tuple[Any, Any]] = deque()
        # By stream, those that have no event yet, by `id`.
        self._waiting: defaultdict[int, dict[int, tuple[Any, Any]]] = defaultdict(dict)
        self._held_bytes = 0
        self._spare_events: list[Any] = []
        self._graphs = Graphs(self.index, self.watch_graph)

    def descriptor(self, encoding: tma.Encoding) -> Any:
        """It is traced. Only CUDA kernels have descriptors."""
        raise AssertionError(encoding)

    @abstractmethod
    def has_passed(self, event: Any) -> bool:
        """Under `current`."""

    @abstractmethod
    def capture_number(self, stream: int) -> int:
        """Tells the capture that the stream is in from the others."""

    def watch_graph(self, stream: int) -> Callable[[], bool]:
        """A test of whether the graph that the stream is capturing can no longer run, nor any copy of it.

        Only CUDA promises to tell. Elsewhere a graph's memory is kept for good.
        """
        return lambda: False

    def keep_for_graph(self, stream: int | None, owners: Iterable[Any]) -> None:
        assert stream
        self._graphs.keep(self.capture_number(stream), stream, owners)

    def current_stream(self) -> int:
        """PyTorch's unless that is the default stream, and else CuPy's."""
        if stream := self._torch_stream():
            return stream
        cupy = sys.modules.get("cupy")
        return int(cupy.cuda.get_current_stream(self.index).ptr) if cupy else 0

    def stream_for(self, regions: Iterable[Region]) -> int:
        libraries = {region.library for region in regions}
        if CUPY in libraries and (pytorch.PYTORCH in libraries or observe(self._torch_stream)):
            # The launch would be left out of one library's graph, or would not wait for the other's work.
            both = observe(self._torch_stream), self.cupy_stream()
            if both[0] != both[1] and any(observe(self.is_capturing, each) for each in both):
                advice = "make the capturing stream current in both"
                raise LaunchError(f"a graph is being captured, and PyTorch's current stream is not CuPy's; {advice}")
        if libraries == {pytorch.PYTORCH}:
            return observe(pytorch.stream_getter(), self.index)
        if pytorch.PYTORCH in libraries:
            return observe(self._torch_stream)
        return self.cupy_stream() if CUPY in libraries else observe(self.current_stream)

    def _torch_stream(self) -> int:
        """It also notes the streams that last, which `order` needs to know for our own tensors."""
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized()):
            return 0
        stream = pytorch.stream_getter()(self.index)
        if stream not in self._lasting and pytorch.owns_current_stream(self.index, stream):
            self._lasting.add(stream)
        return stream

    def cupy_stream(self) -> int:
        stream: int = attribute(observe(sys.modules["cupy"].cuda.get_current_stream, self.index), "ptr")
        return stream

    def event_after(self, stream: int) -> Any:
        with self._lock:
            event = self._spare_events.pop() if self._spare_events else None
        self.signal(event := self.create_event() if event is None else event, stream)
        return event

    def follow(self, stream: int, earlier: int) -> None:
        """Makes one stream wait for another. A capture cannot wait for work outside it, nor be waited for."""
        if stream != earlier and not self.is_capturing(stream) and not self.is_capturing(earlier):
            self.wait(stream, event := self.event_after(earlier))
            self._spare_events.append(event)

    def order(self, block: Block, stream: int | None) -> None:
        if block.stream == stream and stream is not None:
            return
        if block.stream in self._lasting:
            self.follow(stream or 0, block.stream or 0)
        elif block.stream not in (None, stream) and not self.is_capturing(stream):
            # That stream may be gone by now, so it cannot be asked.
            self.finish()
        # A capture could not wait for the earlier stream, so the next use outside it waits for the whole device.
        is_pending = block.stream not in (None, stream) and self.is_capturing(stream)
        block.stream = _UNKNOWN_STREAM if is_pending else stream or 0

    def arguments(self, launch: Launch) -> tuple[Any, Grid, Sequence[Block], Sequence[Any]]:
        description, buffers = launch.variant.generated.description, launch.buffers
        values = [self.descriptor(tma.encoding(buffers[each.buffer], each)) for each in description.descriptors]
        values += packing.parameters(description, launch.bindings, launch.inputs)
        return launch.variant.loaded[self], description.grid(launch.geometry.grid), (), values

    def dispatch(self, launch: Launch) -> None:
        arguments, buffers = self.arguments(launch), launch.buffers
        stream = 0 if launch.stream is None else launch.stream
        for region in launch.bindings:
            if region.allocation:
                effect(self.order, region.block, stream)
        if is_captured := bool(stream and observe(self.is_capturing, stream)):
            effect(self.keep_for_graph, stream, [each.region.holder for each in buffers])
        foreign = [(each.name, each.region, library) for each in buffers if (library := each.region.library)]
        held = [
            effect(self._borrow, library, name, region.holder, stream)
            for name, region, library in foreign
            if library.lends and not is_captured
        ]
        of_cupy = [region.holder for _, region, library in foreign if library is CUPY and not is_captured]
        # On CuPy's own stream, its work and its reuse of memory are in order already.
        if crosses := bool(of_cupy and self.cupy_stream() != stream):
            effect(self.follow, stream, self.cupy_stream())
            held += [(each, None) for each in of_cupy]
        # The owner of a caller's memory may free it as soon as the tensor is dropped.
        lent = [each.region for each in buffers if each.region.is_foreign and not is_captured]
        held += [(region.holder, None) for region in lent]
        self.enqueue(*arguments, stream)
        if crosses:
            effect(self.follow, self.cupy_stream(), stream)
        if held:
            regions = [*lent, *(region for _, region, _ in foreign)]
            effect(self._hold, held, sum(region.size * region.dtype.size for region in regions), stream)

    def _borrow(self, library: Library, name: str, holder: Any, stream: int) -> tuple[Any, Any]:
        """An immutable array that is still held needs no second handshake."""
        known = library.is_immutable and self._waiting[stream].get(id(holder))
        return known or (holder, library.handshake(name, holder, self, stream))

    def _hold(self, held: Sequence[tuple[Any, Any]], size: int, stream: int) -> None:
        """Keeps arrays from being freed and reused before the launch ends."""
        with self._lock:
            waiting = self._waiting[stream]
            count = len(waiting)
            for each in held:
                waiting[id(each[0])] = each
            self._held_bytes += (size + _BYTES_PER_LAUNCH) * (len(waiting) > count)
            # One event serves for several launches, on a stream that will still be there to record it.
            if stream in self._lasting and self._held_bytes <= _HELD_BYTES:
                return
            del self._waiting[stream]
        self._borrowed.append((self.event_after(stream), waiting))
        self.drop_finished()

    def keep_until(self, event: Any, owner: Any) -> None:
        """It takes the event over. The garbage collector can call this at any time, so it takes no lock."""
        with suppress(Exception), self.current():
            if self.has_passed(event):
                self._spare_events.append(event)
            else:
                self._borrowed.append((event, owner))

    def drop_finished(self) -> None:
        finished, self._held_bytes = [], 0
        with self.current(), self._lock:
            while self._borrowed and self.has_passed(self._borrowed[0][0]):
                finished.append(self._borrowed.popleft())
        self._spare_events += [event for event, _ in finished]

    def sync(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, defaultdict(dict)
        super().sync()
        del waiting
        self.drop_finished()
        self._graphs.drop_destroyed()

    def release_memory(self) -> None:
        self.drop_finished()
        self._graphs.drop_destroyed()
        super().release_memory()
