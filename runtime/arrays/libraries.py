"""Recognises the arrays of each library, and describes them as regions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cubec.compiler.errors import LaunchError
from cubec.runtime.arrays import dlpack, dtypes
from cubec.runtime.arrays.library import Library, Naming, ReadDirectly, of_numpy, order_of, scalar_of
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.pytorch import PYTORCH, is_torch
from cubec.runtime.arrays.tensor import Tensor

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device


class _Own(ReadDirectly):
    address, shape, length, strides = (f"{{0}}.region.{each}" for each in ("address", "shape", "shape[0]", "strides"))

    def describe(self, array: Tensor, name: str, stream: int | None) -> Region:
        return array.region

    def recognition(self, arrays: Mapping[str, Region], naming: Naming) -> list[str]:
        return [f"{each}.kind == {naming(Tensor(region).kind)}" for each, region in arrays.items()]


class _NumPy(ReadDirectly):
    address, length, knows_contiguity = "{0}.ctypes.data", "{0}.size", True

    def describe(self, array: Any, name: str, stream: int | None) -> Region:
        return of_numpy(array, name, array)

    def recognition(self, arrays: Mapping[str, Region], naming: Naming) -> list[str]:
        facts = f"({{0}}.dtype, {{0}}.ndim, {naming(order_of)}({{0}}), {{0}}.flags.writeable)"
        kinds = {
            each: (dtypes.unshared(it.owner.dtype), len(it.shape), order_of(it.owner), not it.read_only)
            for each, it in arrays.items()
        }
        return [f"{facts.format(each)} == {naming(kind)}" for each, kind in kinds.items()]

    def can_trace(self, array: Any, region: Region) -> bool:
        return type(array) is np.ndarray and order_of(array) is not None


class _CuPy(ReadDirectly):
    address, length = "{0}.data.ptr", "{0}.size"
    knows_contiguity = has_strides_in_bytes = True

    def describe(self, array: Any, name: str, stream: int | None) -> Region:
        if not dtypes.is_native(array.dtype):
            raise LaunchError(f"`{name}` has its bytes in another order than the device's")
        api = "hip" if sys.modules["cupy"].cuda.runtime.is_hip else "cuda"
        # An empty array has no memory, and so no device.
        device = Library.open_device(api, array.data.device_id if array.size else array.device.id)
        scalar, strides = scalar_of(name, array.dtype), self.in_elements(name, array.strides, array.itemsize)
        return Region(scalar, array.shape, strides, array.data.ptr, device, owner=array, library=self)

    def recognition(self, arrays: Mapping[str, Region], naming: Naming) -> list[str]:
        return [
            f"{each}.dtype == {naming(dtypes.unshared(region.owner.dtype))} and {each}.ndim == {len(region.shape)} and "
            f"{each}._c_contiguous is {region.is_contiguous} and {each}.data.device_id == {region.owner.data.device_id}"
            for each, region in arrays.items()
        ]

    def can_trace(self, array: Any, region: Region) -> bool:
        return bool(array._c_contiguous == region.is_contiguous)


class _Jax(Library):
    # It does not say so through DLPack.
    is_immutable = True
    # Without a stream JAX waits on the host.
    stream_in_a_capture = None


class _PlainJax(ReadDirectly, _Jax):
    """A contiguous array on one device. JAX's `__dlpack__` takes as long as a launch, so this calls what that wraps."""

    address, knows_contiguity, lends = "{0}.unsafe_buffer_pointer()", True, True

    def __init__(self, export: Any) -> None:
        self._export = export

    def recognition(self, arrays: Mapping[str, Region], naming: Naming) -> list[str]:
        facts = "({0}.dtype, {0}.sharding, {0}._pjrt_layout)"
        examples = {each: region.owner.source for each, region in arrays.items()}
        return [
            f"{facts.format(each)} == {naming((it.dtype, it.sharding, it._pjrt_layout))}"
            for each, it in examples.items()
        ]

    def can_trace(self, array: Any, region: Region) -> bool:
        return super().can_trace(array, region) and region.is_contiguous and array._pjrt_layout is not None

    def handshake(self, name: str, holder: Any, device: Device, stream: int) -> Any:
        array = holder.source if type(holder) is dlpack.Borrowed else holder
        try:
            return self._export(array, stream=dlpack.numbered(device, stream))
        except dlpack.ERRORS as error:
            raise dlpack.refusal(name, error) from None


CUPY, _OWN, _NUMPY, _DLPACK, _JAX = _CuPy(), _Own(), _NumPy(), Library(), _Jax()


@functools.lru_cache(maxsize=256)
def _library_of_class(class_: type) -> Library | None:
    packages = {each.__module__.partition(".")[0] for each in class_.__mro__}
    if "cupy" in packages and issubclass(class_, sys.modules["cupy"].ndarray):
        return CUPY
    if packages & {"jax", "jaxlib"} and hasattr(class_, "__dlpack__"):
        export = getattr(sys.modules.get("jaxlib._jax"), "buffer_to_dlpack_managed_tensor", None)
        return _PlainJax(export) if export and hasattr(class_, "_pjrt_layout") else _JAX
    return _OWN if issubclass(class_, Tensor) else _NUMPY if issubclass(class_, np.ndarray) else None


def library_of(value: Any) -> Library | None:
    """None for what is no array."""
    if isinstance(value, type):
        return None
    known = PYTORCH if is_torch(value) else _library_of_class(type(value))  # type: ignore[arg-type]
    return known or (_DLPACK if hasattr(value, "__dlpack__") else None)


def is_array(value: Any) -> bool:
    return isinstance(value, Region) or (hasattr(value, "__dlpack__") and not isinstance(value, type))


def region_of(value: Any, name: str, stream: int | None) -> Region | None:
    """Of an array of scalars."""
    if region := any_region_of(value, name, stream):
        require_scalars(name, region)
    return region


def require_scalars(name: str, region: Region) -> None:
    if isinstance(region.dtype, dtypes.Structured):
        advice = "pass `.real` or `.imag`" if region.dtype in dtypes.COMPLEX else "pass one of its fields"
        raise LaunchError(f"`{name}` has the dtype {region.dtype}, and only scalars will do here; {advice}")


def any_region_of(value: Any, name: str, stream: int | None) -> Region | None:
    """None if it is no array. `stream` is the one that the caller asked for, if any."""
    if isinstance(value, Region):
        return value
    library = library_of(value)
    return library.describe(value, name, stream) if library else None
