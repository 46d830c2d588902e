"""DLPack, both ways."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.errors import LaunchError
from cubec.compiler.host.arrays import contiguous_strides
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.memory import Region, phantom

if TYPE_CHECKING:
    from cubec.runtime.devices.base import Device

CPU = 1
# Host memory, pinned host memory, and that of each API with pointers. 13 is CUDA's managed memory.
HOST_KINDS = (CPU, 3, 11)
API_OF_KIND = {2: "cuda", 13: "cuda", 10: "hip"}
_KIND_OF_API = {"cuda": 2, "hip": 10}
_READ_ONLY, _COPIED = 1, 2
# What libraries raise for an array that they will not share.
ERRORS = BufferError, RuntimeError, ValueError, TypeError, AttributeError


class Borrowed(NamedTuple):
    """The capsule is kept and never consumed, so its own destructor tells the library when we are done."""

    source: Any
    capsule: Any


def _code(scalar: types.Scalar) -> int:
    by_kind = {"signed": 0, "unsigned": 1, "float": 2, "void": 5, "bool": 6}
    return {"bf16": 4, "e4m3": 10, "e5m2": 12}.get(scalar.name) or by_kind[scalar.kind]


_SCALARS = {(_code(scalar), scalar.bits, 1): scalar for scalar in (*types.SCALARS.values(), *dtypes.COMPLEX)}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_kind", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name != b"dltensor_versioned":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    return versioned.tensor, versioned.flags


def refusal(name: str, error: Exception) -> LaunchError:
    return LaunchError(f"`{name}` could not be shared through DLPack: {error}")


def numbered(device: Device | None, stream: int | None) -> int | None:
    """To DLPack, CUDA's default stream is 1."""
    return 1 if stream == 0 and device and device.api == "cuda" else stream


def capsule_of(source: Any, device: Device | None, stream: int | None) -> Any:
    """Asking for it also makes `stream` wait for the work that the array's library has queued."""
    ready_for = numbered(device, stream)
    try:
        return source.__dlpack__(stream=ready_for, max_version=(1, 0))
    except TypeError:
        return source.__dlpack__(stream=ready_for)


def borrow(source: Any, device: Device | None, stream: int | None) -> Region | None:
    """Describes another library's array, which is then ready for `stream`. None if its dtype is not a scalar."""
    capsule = capsule_of(source, device, stream)
    tensor, flags = _opened(capsule)
    scalar = _SCALARS.get((tensor.code, tensor.bits, tensor.lanes))
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else contiguous_strides(shape)
    address, read_only = (tensor.data or 0) + tensor.byte_offset, bool(flags & (_READ_ONLY | _COPIED))
    if scalar is None:
        return None
    return Region(scalar, shape, strides, address, device, read_only=read_only, owner=Borrowed(source, capsule))


def device_of(device: Device) -> tuple[int, int]:
    if device.api not in _KIND_OF_API:
        raise BufferError(f"a tensor on {device.name} cannot be shared through DLPack; copy it with `.numpy()`")
    return _KIND_OF_API[device.api], device.index


def export(region: Region, stream: int | None) -> Any:
    """NumPy makes the capsule, so that its deleter is compiled code. Then the device and the dtype are put right."""
    assert region.device and region.allocation
    kind, index = device_of(region.device)
    if region.dtype not in _SCALARS.values():
        raise BufferError('DLPack has no structured dtypes; share a field, as in `t["mass"]`, or `t.view("u8")`')
    region.allocation.block.exported = True
    if stream != -1:
        region.device.order(region.allocation.block, 0 if stream in (None, 1) else stream)
    capsule = phantom(region).__dlpack__()
    tensor, _ = _opened(capsule)
    tensor.device_kind, tensor.device_index, tensor.code = kind, index, _code(region.dtype)
    return capsule
