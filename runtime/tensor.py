"""`cubec.Tensor`: an array that stays on its device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cubec.runtime import dlpack, dtypes
from cubec.runtime.memory import Region, contiguous_strides

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device


class Tensor:
    """Made by a device's `tensor`, `empty` or `zeros`. Slices and transposes share its memory."""

    def __init__(self, region: Region) -> None:
        assert region.device and region.allocation
        self.region = region
        self.device: Device = region.device
        self.block = region.allocation.block
        # All that a launch depends on, but for the address.
        self.geometry = region.device, region.dtype, region.shape, region.strides

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self.region.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self.region.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.region.size

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def transpose(self, *order: int | Sequence[int]) -> Tensor:
        """As in NumPy: the axes one by one, as a sequence, or none to reverse them."""
        axes = np.array(order).ravel().tolist() if order else range(self.ndim)[::-1]
        if sorted(axis + self.ndim * (axis < 0) for axis in axes) != list(range(self.ndim)):
            raise ValueError(f"{axes} is not an order of {self.ndim} axes")
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Tensor(replace(self.region, shape=shape, strides=strides))

    def reshape(self, *shape: Any) -> Tensor:
        """Another shape for a contiguous tensor. One extent may be -1."""
        if not self.region.is_contiguous:
            raise ValueError("only a contiguous tensor can be reshaped")
        extents = np.broadcast_to(np.uint8(0), self.size).reshape(*shape).shape
        return Tensor(replace(self.region, shape=extents, strides=contiguous_strides(extents)))

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, once the launches so far have finished."""
        return self.device.read(self.region)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a device tensor cannot be viewed from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A contiguous copy, as for a NumPy array."""
        return self.device.tensor, (self.numpy(),)

    def __bool__(self) -> bool:
        """Python would otherwise go by the length, so that a flag that a kernel has cleared would be true."""
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def _item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"a tensor of {self.size} elements is not one value; use `.numpy()`")
        return self.numpy().item()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        unnamed = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        if unnamed < 0:
            raise IndexError(f"too many indices for a tensor of rank {self.ndim}")
        gap = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[gap : gap + 1] = [slice(None)] * unnamed
        axes, kept, offset = iter(zip(self.shape, self.strides, strict=True)), [], 0
        for part in parts:
            extent, stride = (1, 0) if part is None else next(axes, (0, 0))
            if part is None or isinstance(part, slice):
                chosen = range(extent)[part or slice(None)]
                if chosen.step < 0:
                    raise IndexError("a tensor is sliced with positive steps only")
                kept.append((len(chosen), stride * chosen.step))
                offset += stride * chosen.start
            elif isinstance(part, bool) or not hasattr(part, "__index__"):
                raise IndexError(f"a tensor is indexed by integers and slices, not by {type(part).__name__}")
            elif not -extent <= operator.index(part) < extent:
                raise IndexError(f"index {part} is out of range for an extent of {extent}")
            else:
                offset += stride * (operator.index(part) % extent)
        shape, strides = tuple(extent for extent, _ in kept), tuple(stride for _, stride in kept)
        address = self.region.address + offset * self.region.dtype.size * (0 not in shape)
        return Tensor(replace(self.region, shape=shape, strides=strides, address=address))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.device)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a tensor is exported on its own device, without a copy")
        return dlpack.export(self.region, stream)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.region.dtype}, device={self.device.name!r})"
