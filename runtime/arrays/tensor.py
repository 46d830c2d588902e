"""`cubec.Tensor`: an array that stays on its device."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Number
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import LaunchError, advice_for
from cubec.compiler.host.arrays import contiguous_strides
from cubec.runtime.arrays import dlpack, dtypes
from cubec.runtime.arrays.memory import Region
from cubec.runtime.parameters import refusal, shown

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device


class TensorValueError(LaunchError, ValueError):
    """These three are also what NumPy raises for the same mistake, which Python's own protocols rely on."""


class TensorIndexError(LaunchError, IndexError):
    pass


class TensorTypeError(LaunchError, TypeError):
    pass


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """On the host, as NumPy compares. Python would otherwise say that no tensor equals any number."""

    def method(self: Tensor, other: Any) -> Any:
        if not (isinstance(other, Number | Sequence | np.generic) or hasattr(other, "__dlpack__")):
            return NotImplemented
        if hasattr(other, "__dlpack__") and not isinstance(other, np.ndarray):
            other = self.device.on_host(other)
        values = self.numpy()
        try:
            return compare(values, other)
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise TensorValueError(f"the tensor cannot be compared with that: {error}") from None

    return method


class Tensor:
    """Made by a device's `tensor`, `empty`, `zeros` or `from_address`. Slices and views of it share its memory."""

    # The module of the methods that run kernels, which lies above this layer. The package sets this.
    kernel_methods: ClassVar[Callable[[], ModuleType]]

    def __init__(self, region: Region) -> None:
        assert region.device and region.allocation
        self.region = region
        self.device: Device = region.device
        self.block = region.allocation.block
        self.kind = region.device, region.dtype, len(region.shape), self.block.is_foreign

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
        # Of an array whose extents are the numbers of its axes, the transpose's shape is the order.
        axes = self._like_numpy("transpose", range(self.ndim), order)
        return Tensor(self.region.transposed(axes))

    def reshape(self, *shape: Any) -> Tensor:
        """Another shape for a contiguous tensor. One extent may be -1."""
        if not self.region.is_contiguous:
            raise TensorValueError("only a contiguous tensor can be reshaped; `ops.contiguous` makes one")
        extents = self._like_numpy("reshape", [self.size], shape)
        return Tensor(self.region.arranged(extents, contiguous_strides(extents)))

    def view(self, dtype: Any) -> Tensor:
        """The same bytes as another type. As in NumPy, a type of another size changes the last extent."""
        region, (scalar, inner) = self.region, dtypes.parse_elements(dtype, "`dtype`")
        if inner:
            raise TensorValueError(f"a tensor cannot be viewed as a dtype with axes; view it as {scalar}, and reshape")
        if dtypes.names_other_byte_order(dtype):
            raise TensorValueError("a tensor's bytes are little-endian; view `.numpy()` in another byte order")
        self.device.require_type(scalar)
        shape, strides, old, new = self.shape, self.strides, region.dtype.size, scalar.size
        if new != old:
            if problem := self._why_not_in_elements_of(scalar):
                raise TensorValueError(f"a tensor of {region.dtype} cannot be viewed as {scalar}: {problem}")
            shape, strides = (*shape[:-1], shape[-1] * old // new), (*(each * old // new for each in strides[:-1]), 1)
        # Only an empty tensor moves.
        address = region.address - region.address % _alignment(scalar)
        return Tensor(replace(region, dtype=scalar, shape=shape, strides=strides, address=address))

    def _why_not_in_elements_of(self, scalar: types.Scalar) -> str | None:
        own, size, advice = self.region.dtype.size, scalar.size, "`ops.contiguous` makes a copy that can be"
        if not self.shape:
            return "it has no axis to resize; give it one with `[None]`"
        if self.shape[-1] * own % size:
            return f"its last axis has {self.shape[-1] * own} bytes, which is not a multiple of {size}"
        if not self.size:
            return None
        if not self.region.is_dense:
            return f"its last axis has the stride {self.strides[-1]}, not 1; {advice}"
        for axis, (extent, stride) in enumerate(zip(self.shape[:-1], self.strides, strict=False)):
            if extent > 1 and stride * own % size:
                return f"a step along axis {axis} is {stride * own} bytes, which is not a multiple of {size}; {advice}"
        is_aligned = self.region.address % _alignment(scalar) == 0
        return None if is_aligned else f"its address is not a multiple of {size} bytes; {advice}"

    @property
    def real(self) -> Tensor:
        return self._field("re") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Tensor:
        if self.dtype.kind != "c":
            raise AttributeError(f"a tensor of {self.region.dtype} has no imaginary part")
        return self._field("im")

    def _field(self, name: str) -> Tensor:
        region, fields = self.region, dtypes.fields_of(self.dtype)
        if name not in fields:
            advice = advice_for(name, [*fields], "it has") if fields else "it is indexed by integers and slices"
            raise TensorIndexError(f"a tensor of {region.dtype} has no field {shown(name)}; {advice}")
        field, address = fields[name][0], region.address + fields[name][1]
        scalar = dtypes.of_elements(field.base)
        if scalar is None or region.dtype.size % scalar.size or address % _alignment(scalar):
            problem = "does not lie at multiples of its size" if scalar else f"holds {field.base}"
            raise TensorValueError(f"the field `{name}` {problem}, so it is no tensor; take it from `.numpy()`")
        strides = *(each * region.dtype.size // scalar.size for each in self.strides), *contiguous_strides(field.shape)
        return Tensor(replace(region, dtype=scalar, shape=self.shape + field.shape, strides=strides, address=address))

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Tensor:
        """Its values as another type, converted as by `as`. Its axes keep their order in memory, or take C's."""
        scalar, inner = dtypes.parse_elements(dtype, "`dtype`")
        if inner:
            raise TensorValueError(f"a tensor cannot be converted to a dtype with axes; name {scalar}")
        if not (isinstance(order, str) and order in ("K", "C")):
            raise refusal("order", '"K" or "C"', order)
        if not copy and scalar is self.region.dtype and (order == "K" or self.region.is_contiguous):
            return self
        result: Tensor = Tensor.kernel_methods().converted(self, scalar, order == "K")
        return result

    def fill(self, value: Any) -> None:
        Tensor.kernel_methods().assign(self, value, is_one_value=True)

    def __setitem__(self, index: Any, value: Any) -> None:
        Tensor.kernel_methods().assign(self[index], value)

    def _like_numpy(self, method: str, shape: Sequence[int], arguments: tuple[Any, ...]) -> tuple[int, ...]:
        """The shape that NumPy's method makes of this one."""
        try:
            return tuple(getattr(np.broadcast_to(np.uint8(0), tuple(shape)), method)(*arguments).shape)
        except (ValueError, TypeError, OverflowError) as error:
            raise TensorValueError(f"cannot {method} a tensor of shape {self.shape}: {error}") from None

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, once the launches so far have finished."""
        return self.device.read(self.region)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise TensorValueError("a device tensor cannot be viewed from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A contiguous copy, as for a NumPy array."""
        return self.device.tensor, (self.numpy(),)

    def __bool__(self) -> bool:
        """Python would otherwise go by the length, so that a flag that a kernel has cleared would be true."""
        return bool(self._item())

    def __int__(self) -> int:
        if not math.isfinite(value := self._item()):
            raise TensorValueError(f"the tensor holds {value}, which is no integer")
        return int(value)

    def __float__(self) -> float:
        return float(self._item())

    def _item(self) -> Any:
        if self.size != 1:
            raise TensorValueError(f"a tensor of {self.size} elements is not one value; use `.numpy()`")
        return self.numpy().item()

    def __len__(self) -> int:
        if not self.shape:
            raise TensorTypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, str):
            return self._field(index)
        parts = list(index) if isinstance(index, tuple) else [index]
        unnamed = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        if unnamed < 0:
            raise TensorIndexError(f"too many indices for a tensor of rank {self.ndim}")
        gap = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[gap : gap + 1] = [slice(None)] * unnamed
        axes, kept, offset = iter(zip(self.shape, self.strides, strict=True)), [], 0
        for part in parts:
            extent, stride = (1, 0) if part is None else next(axes, (0, 0))
            if part is None or isinstance(part, slice):
                chosen = _sliced(extent, part or slice(None))
                kept.append((len(chosen), stride * min(chosen.step, max(extent, 1))))
                offset += stride * chosen.start
            else:
                offset += stride * _position(extent, part)
        shape, strides = tuple(extent for extent, _ in kept), tuple(stride for _, stride in kept)
        return Tensor(self.region.arranged(shape, strides, 0 if 0 in shape else offset))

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


def _alignment(scalar: types.Scalar) -> int:
    """That of a struct depends on which of its fields a kernel uses, so the launch checks it."""
    return 1 if isinstance(scalar, dtypes.Structured) else scalar.size


def _sliced(extent: int, part: slice) -> range:
    with suppress(TypeError, ValueError):
        if (chosen := range(extent)[part]).step > 0:
            return chosen
    bounds = shown((part.start, part.stop, part.step))
    raise TensorIndexError(f"a tensor is sliced with integers and positive steps only, not with {bounds}")


def _position(extent: int, part: Any) -> int:
    with suppress(TypeError):
        if not isinstance(part, bool | np.bool_):
            if not -extent <= (at := operator.index(part)) < extent:
                raise TensorIndexError(f"index {shown(at)} is out of range for an extent of {extent}")
            return at % extent
    raise TensorIndexError(f"a tensor is indexed by integers and slices, not by {type(part).__name__}")
