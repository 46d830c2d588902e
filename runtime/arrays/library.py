"""What cubec needs to know of a library's arrays. This class does it all through DLPack, and others do it faster."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tracing
from cubec.compiler.host.arrays import contiguous_strides
from cubec.compiler.host.symbols import is_symbol
from cubec.runtime.arrays import dlpack, dtypes
from cubec.runtime.arrays.memory import Region, phantom

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device

# Gives generated code a name for any object.
Naming = Callable[[Any], str]


def scalar_of(name: str, dtype: Any) -> types.Scalar:
    if (scalar := dtypes.of_elements(dtype)) is None:
        raise _unusable(name, dtype)
    return scalar


def _unusable(name: str, dtype: Any) -> LaunchError:
    if isinstance(dtype, np.dtype) and dtype.names and dtype.hasobject:
        advice = "copy the others with `numpy.lib.recfunctions.repack_fields`"
        return LaunchError(f"`{name}` has a field of Python objects, which no device can hold; {advice}")
    return LaunchError(f"`{name}` has the dtype {dtype}, which is none of {', '.join(types.SCALARS)}")


def of_numpy(array: np.ndarray[Any, Any], name: str, owner: Any) -> Region:
    scalar = scalar_of(name, array.dtype)
    if not dtypes.is_native(array.dtype) and dtypes.overlap(dtypes.spans_of(array.dtype)):
        raise LaunchError(f"`{name}` has fields that overlap, so its bytes cannot be swapped; select those you need")
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise LaunchError(f"`{name}` is a masked array, and a kernel would ignore its mask; pass `.filled(...)`")
        array = np.asarray(array)
    strides = contiguous_strides(array.shape)
    return Region(scalar, array.shape, strides, host=array, read_only=not array.flags.writeable, owner=owner)


def order_of(host: np.ndarray[Any, Any]) -> str | None:
    """As NumPy names the two ways to lie with no gaps."""
    return "C" if host.flags.c_contiguous else "F" if host.flags.f_contiguous else None


def new_region(made: Any, example: Region, address: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Region:
    """For an array that the call has just allocated. In a trace, `made` and its address are symbols."""
    if is_symbol(address):
        # Every allocator aligns this well.
        address.low_bits = 0
    holders = {"owner": tracing.example(made), "symbol": made if is_symbol(made) else None}
    return replace(example, shape=shape, strides=strides, address=address, is_new=True, **holders)


def on_host(region: Region, name: str) -> Region:
    """Host memory that another library described."""
    bits = phantom(region) if region.size else np.empty(region.shape, f"V{region.dtype.size}")
    return replace(of_numpy(bits.view(dtypes.to_numpy(region.dtype)), name, region.owner), read_only=region.read_only)


class Library:
    # Opens a device by its API and its number. The devices' package sets this.
    open_device: ClassVar[Callable[[str, int], Device]]

    # Python that reads the array `{0}` on each launch. `length` is for rank 1, and `holder` is as in `Region`.
    address, shape, length, strides, holder = "{0}.address", "{0}.shape", "{0}.shape[0]", "{0}.strides", "{0}.owner"
    # Whether `recognition` tells a contiguous array from others, whose strides then need not be read.
    knows_contiguity = False
    has_negative_strides, has_strides_in_bytes = True, False
    # Whether a launch needs a `handshake`, and must hold what that gives until it has run.
    lends = True
    # Whether its arrays never change, so that one handshake serves all later launches.
    is_immutable = False
    # A capture cannot wait for other work, and -1 asks for no wait.
    stream_in_a_capture: int | None = -1

    def describe(self, array: Any, name: str, stream: int | None) -> Region:
        """`stream` is the one that the caller asked for, if any."""
        try:
            kind, index = map(int, array.__dlpack_device__())
            if kind not in dlpack.HOST_KINDS and kind not in dlpack.API_OF_KIND:
                raise BufferError(f"its device, of DLPack kind {kind}, is not one of cubec's")
            device = Library.open_device(dlpack.API_OF_KIND[kind], index) if kind in dlpack.API_OF_KIND else None
            if device and device.is_capturing(stream := device.current_stream() if stream is None else stream):
                stream = self.stream_in_a_capture
            region = dlpack.borrow(array, device, stream if device else None)
        except dlpack.ERRORS as error:
            raise dlpack.refusal(name, error) from None
        if region is None:
            raise _unusable(name, getattr(array, "dtype", "that it has"))
        region.read_only |= self.is_immutable
        return replace(region, library=self) if device else on_host(region, name)

    def in_elements(self, name: str, strides: tuple[int, ...], unit: int) -> tuple[int, ...]:
        is_whole = tracing.all_of(*(stride % unit == 0 for stride in strides))
        tracing.require(is_whole, lambda: [f"`{name}` has a stride that is not a whole number of elements"])
        return tuple(stride // unit for stride in strides)

    def can_trace(self, array: Any, region: Region) -> bool:
        return region.host is None

    def host_of(self, array: Any, region: Region) -> Any:
        """In a trace, the NumPy array over a host array's memory."""
        return array

    def recognition(self, arrays: Mapping[str, Region], naming: Naming) -> list[str]:
        """Python tests that each variable's array, whose class is right, has this one's device, dtype and rank."""
        return [
            f"({each}.device, {each}.dtype, len({each}.shape), {each}.read_only) == "
            + naming((region.device, region.dtype, len(region.shape), region.read_only))
            for each, region in arrays.items()
        ]

    def handshake(self, name: str, holder: Any, device: Device, stream: int) -> Any:
        """Makes the stream wait for the library. The array was described before the stream was known."""
        try:
            return dlpack.capsule_of(holder.source, device, stream)
        except dlpack.ERRORS as error:
            raise dlpack.refusal(name, error) from None


class ReadDirectly(Library):
    """For arrays whose own attributes say all that a launch needs. Any other is described on each launch."""

    holder, lends = "{0}", False
