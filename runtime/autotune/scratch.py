"""Stand-ins for a call's arrays, so that tuning never writes the caller's data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.host import aliasing
from cubec.compiler.host.arrays import contiguous_strides
from cubec.runtime.api import module
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.tensor import Tensor
from cubec.runtime.devices.base import Bytes, Device

# A stand-in's address agrees with the original's up to this power of two. No allocation promises more.
_ALIGNMENT = 256
_COPY = """
    #[launch(units = target.lines())]
    kernel fn copy(source: &Array<Line<u32>>, target: &mut Array<Line<u32>>) {
        target[ABSOLUTE_POS] = source[ABSOLUTE_POS];
    }
"""

# The bytes of each area.
State = list[Bytes]


@functools.cache
def _copier() -> Any:
    return module.compile(_COPY).copy


@dataclass
class Place:
    """Where an array's stand-in lies. Only a written one has a name."""

    name: str | None
    region: Region
    area: int
    offset: int
    # Of a field of a structured array, whose region's own strides cannot express them.
    byte_strides: tuple[int, ...] | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self.byte_strides or tuple(stride * self.region.dtype.size for stride in self.region.strides)

    def fields(self) -> Iterator[Place]:
        """Itself, or else its numeric fields, so that each is compared as its own type."""
        if not isinstance(self.region.dtype, dtypes.Structured):
            yield self
        for name, (field, offset) in dtypes.fields_of(dtypes.to_numpy(self.region.dtype)).items():
            if scalar := dtypes.of_elements(field.base):
                region = replace(self.region, dtype=scalar, shape=self.region.shape + field.shape)
                strides = self.strides + tuple(step * scalar.size for step in contiguous_strides(field.shape))
                yield from Place(f"{self.name}.{name}", region, self.area, self.offset + offset, strides).fields()

    def within(self, state: State) -> np.ndarray[Any, Any]:
        """Its elements as unsigned integers of the same size. They share the state's memory."""
        bits = f"{'V' if isinstance(self.region.dtype, dtypes.Structured) else 'u'}{self.region.dtype.size}"
        return np.ndarray(self.region.shape, bits, state[self.area], self.offset, self.strides)

    def values(self, bits: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return bits.view(dtypes.to_numpy(self.region.dtype))


def _groups(regions: Mapping[int, Region], written: Collection[int]) -> list[list[int]]:
    """The numbers of regions whose memory is shared or interleaved, for each such group that is written."""
    groups: list[list[int]] = []
    for at, region in regions.items():
        met = [group for group in groups if any(aliasing.may_meet(region, regions[other]) for other in group)]
        groups = [group for group in groups if group not in met] + [[*(other for group in met for other in group), at]]
    return [group for group in groups if any(at in written and regions[at].size for at in group)]


def _ends_in_zero(region: Region, device: Device, stream: int | None) -> bool:
    """Whether its last element is zero, as in a float array that is blank or padded."""
    if region.device is not device or not region.dtype.is_float or not region.size:
        return False
    last = sum((extent - 1) * stride for extent, stride in zip(region.shape, region.strides, strict=True))
    element = replace(region, shape=(1,), strides=(1,), address=region.address + last * region.dtype.size)
    return not device.read(element, stream).any()


class Scratch:
    """Copies of the written regions, and of those that meet them, with their strides, alignment and overlaps.

    `written` has a name for the number of each region that is written. Those are on the device. Inputs that end in a
    zero are copied too, so that a check can fill them.
    """

    def __init__(
        self, device: Device, regions: Mapping[int, Region], written: dict[int, str], stream: int | None
    ) -> None:
        self.device, self.stream = device, device.stream_for(regions.values()) if stream is None else stream
        self.stand_ins: dict[int, Tensor] = {}
        self._places: dict[int, Place] = {}
        self.areas: list[Tensor] = []
        self.initial: State = []
        self._marker = device.allocate(types.U32, (1,))
        self._blank = [
            at for at, each in regions.items() if at not in written and _ends_in_zero(each, device, self.stream)
        ]
        for group in _groups(regions, [*written, *self._blank]):
            lows, highs = zip(*(regions[at].byte_range for at in group), strict=True)
            low, high = min(lows), max(highs)
            start = low - low % _ALIGNMENT
            contents = np.zeros(-(-(high - start) // _ALIGNMENT) * _ALIGNMENT, np.uint8)
            # Several libraries can see one allocation, so each of ours is asked to finish first.
            for allocation in {regions[at].allocation for at in group}:
                if allocation:
                    device.order(allocation.block, self.stream)
            device.copy_out(regions[group[0]].allocation, low, contents[low - start : high - start], self.stream)
            area = device.allocate(types.U32, (contents.size // 4,))
            for at in group:
                region, offset = regions[at], regions[at].address - start
                moved = replace(area, dtype=region.dtype, shape=region.shape, strides=region.strides)
                moved.address += offset
                self.stand_ins[at] = Tensor(moved)
                self._places[at] = Place(written.get(at), moved, len(self.areas), offset)
            self.areas.append(Tensor(area))
            self.initial.append(contents)
        self.outputs = [field for place in self._places.values() if place.name for field in place.fields()]

    def on_host(self, state: State) -> dict[int, np.ndarray[Any, Any]]:
        """Like `stand_ins`, as NumPy arrays that share the state's memory."""
        return {at: place.values(place.within(state)) for at, place in self._places.items()}

    def with_inputs_filled(self, state: State) -> State | None:
        """Zeros would hide a candidate that leaves terms out. None if no input is blank."""
        if not self._blank:
            return None
        state, random = [contents.copy() for contents in state], np.random.default_rng(0)
        arrays = self.on_host(state)
        for at in self._blank:
            is_zero = arrays[at] == 0
            # Every float holds these exactly.
            arrays[at][is_zero] = random.integers(2, 8, np.count_nonzero(is_zero), np.uint8) / np.float32(8)
        return state

    def load(self, state: State) -> None:
        for area, contents in zip(self.areas, state, strict=True):
            self.device.copy_in(area.block, contents, self.stream)

    def read(self) -> State:
        return [self.device.read(area.region, self.stream).view(np.uint8) for area in self.areas]

    def wait(self) -> None:
        """For the launches so far. Waiting for a whole device would break a capture on another of its streams."""
        if self.stream is None:
            self.device.sync()
        else:
            # A launch on stand-ins alone may have taken another stream.
            for area in self.areas:
                self.device.order(area.block, self.stream)
            self.device.read(self._marker, self.stream)

    def restorer(self, areas: Sequence[int]) -> Callable[[], None]:
        """Gives a function that queues copies, which put these areas back as the caller had them."""
        copy = _copier().using(stream=self.stream)
        pairs = [(self.device.empty(self.areas[at].shape, types.U32), self.areas[at]) for at in areas]
        for at, (source, _) in zip(areas, pairs, strict=True):
            self.device.copy_in(source.block, self.initial[at], self.stream)

        def restore() -> None:
            for source, target in pairs:
                copy(source, target)

        return restore
