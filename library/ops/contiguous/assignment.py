"""The methods of `cubec.Tensor` that run kernels: `astype`, `fill` and `t[...] = x`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.host import aliasing
from cubec.compiler.host.arrays import merged
from cubec.compiler.host.tracing import all_of, select
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import copy, fill, packed
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.libraries import any_region_of
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.tensor import Tensor, TensorTypeError, TensorValueError
from cubec.runtime.devices.base import Device
from cubec.runtime.parameters import shown

# From this many elements on, wide lines gain more than the launches for a row's ends cost.
_LARGE = 1 << 21
_LONG_ROW = 256


class TensorOverflowError(TensorValueError, OverflowError):
    pass


def converted(tensor: Tensor, scalar: types.Scalar, keeps_order: bool) -> Any:
    if not isinstance(scalar, dtypes.Structured):
        return perform(_convert, ("tensor",), (tensor,), (scalar, keeps_order), None, None)
    order = geometry.in_memory_order(tensor.region, range(tensor.ndim)) if keeps_order else range(tensor.ndim)
    result = tensor.device.empty([tensor.shape[axis] for axis in order], scalar).transpose(np.argsort(order).tolist())
    assign(result, tensor)
    return result


def assign(tensor: Tensor, value: Any, is_one_value: bool = False) -> None:
    region = None if isinstance(value, np.ndarray | np.generic) else any_region_of(value, "value", None)
    if not (region and region.device is tensor.device):
        value, region = _as_host_array(tensor.device.on_host(value) if region else value, tensor), None
    if is_one_value and (shape := (region or value).shape):
        raise TensorValueError(f"`fill` takes one value, not an array of shape {shape}; write `tensor[...] = value`")
    if isinstance(tensor.region.dtype, dtypes.Structured):
        _assign_records(tensor, value)
    elif region or value.shape:
        perform(_assign, ("tensor", "value"), (tensor, value), (), None, None)
    else:
        # As bits, so that all the types of one size share a kernel.
        bits = tensor.view(types.UNSIGNED[8 * value.itemsize])
        perform(_fill, ("tensor", "value"), (bits, value.view(bits.dtype)[()]), (), None, None, ("value",))


def _assign_records(tensor: Tensor, value: Any) -> None:
    """As rows of words, without the bytes that are in no field."""
    if not isinstance(value, Tensor):
        value = tensor.device.tensor(value) if value.shape else _written(tensor.device, tensor.device.on_host(value))
    # It refuses with the caller's own shapes.
    _broadcast(value.region, tensor.shape)
    if value.region.dtype is tensor.region.dtype:
        for start, end in _runs(tensor.dtype):
            size = math.gcd(4, start, end, tensor.dtype.itemsize, tensor.region.address, value.region.address)
            word, cut = types.UNSIGNED[8 * size], slice(start // size, end // size)
            assign(tensor[..., None].view(word)[..., cut], value[..., None].view(word)[..., cut])
    elif tensor.dtype.names or value.dtype.names:
        raise TensorTypeError(f"a tensor of {tensor.dtype} cannot take one of {value.dtype}; assign its fields")
    else:
        assign(tensor.real, value.real)
        assign(tensor.imag, value.imag if value.dtype.kind == "c" else 0)


def _written(device: Device, value: np.ndarray[Any, Any]) -> Tensor:
    """One record, by launches, since a recording cannot hold a copy from the host."""
    record, word, start = device.empty((), value.dtype), types.UNSIGNED[8 * math.gcd(4, value.itemsize)], 0
    for bits, run in groupby(np.frombuffer(value.tobytes(), dtypes.to_numpy(word))):
        end = start + len(list(run))
        assign(record[None].view(word)[start:end], bits)
        start = end
    return record


def _runs(dtype: np.dtype[Any]) -> list[tuple[int, int]]:
    """Of the bytes that are in fields."""
    runs: list[tuple[int, int]] = []
    for start, end in dtypes.spans_of(dtype):
        first, last = runs.pop() if runs and start <= runs[-1][1] else (start, end)
        runs.append((first, max(last, end)))
    return runs


def _as_host_array(value: Any, tensor: Tensor) -> np.ndarray[Any, Any]:
    """Of the tensor's type, by NumPy's own assignment."""
    if isinstance(value, np.ma.MaskedArray):
        raise TensorTypeError("`value` is a masked array, and a tensor has no mask; pass `.filled(...)`")
    if type(value) is np.ndarray and value.dtype == tensor.dtype:
        return value
    try:
        # To a structured dtype, a tuple is one element.
        array = np.zeros(np.shape(np.array(value, tensor.dtype) if tensor.dtype.names else value), tensor.dtype)
        array[...] = value
    except (TypeError, ValueError, OverflowError) as error:
        kinds = {TypeError: TensorTypeError, OverflowError: TensorOverflowError}
        message = f"a tensor of {tensor.region.dtype} cannot hold {shown(value)}: {error}"
        raise kinds.get(type(error), TensorValueError)(message) from None
    return array


def _convert(call: Call, x: Region, scalar: types.Scalar, keeps_order: bool) -> None:
    order = geometry.in_memory_order(x, range(len(x.shape))) if keeps_order else None
    for parts in _in_whole_lines(call, call.result(x.shape, scalar, order), x):
        copy(call, *reversed(parts))


def _fill(call: Call, out: Region, value: Any) -> None:
    for (part,) in _in_whole_lines(call, out):
        fill(call, value, part)


def _assign(call: Call, out: Region, value: Region) -> None:
    x = _broadcast(value, out.shape)
    if not value.is_new and aliasing.overlap(out, value):
        if aliasing.are_one_array(out, x):
            return
        x = _broadcast(packed(call, value), out.shape)
    for parts in _in_whole_lines(call, out, x):
        copy(call, *reversed(parts))


def _broadcast(x: Region, shape: tuple[int, ...]) -> Region:
    """As for NumPy's assignment, which drops leading axes of 1."""
    added, dropped = max(len(shape) - len(x.shape), 0), max(len(x.shape) - len(shape), 0)
    extents, strides = (1,) * added + x.shape, (0,) * added + x.strides
    if not all_of(*((own == 1) | (own == wanted) for own, wanted in zip(extents, (1,) * dropped + shape, strict=True))):
        given, wanted = (tuple(map(int, each)) for each in (x.shape, shape))
        raise TensorValueError(f"`value` has the shape {given}, which cannot be broadcast to {wanted}")
    return x.arranged(shape, [select(own == 1, 0, step) for own, step in zip(extents, strides, strict=True)][dropped:])


def _in_whole_lines(call: Call, out: Region, *others: Region) -> Iterator[list[Region]]:
    """The operands in parts, with the ends of long rows apart where they alone stand in the way of wide lines."""
    whole = [out, *others]
    if out.size < _LARGE:
        yield whole
        return
    whole = geometry.along(whole, merged(whole, geometry.in_memory_order(out, range(len(out.shape)))))
    lanes, length = call.device.target.line_bytes // max(each.dtype.size for each in whole), whole[0].shape[-1]

    def part(start: int, end: int) -> list[Region]:
        return [it.arranged((*it.shape[:-1], end - start), it.strides, start * it.strides[-1]) for it in whole]

    start = (lanes - out.alignment % lanes) % lanes
    end = length - (length - start) % lanes
    if length < _LONG_ROW or geometry.lanes_up_to(lanes, *(it for it in part(start, end) if it.strides[-1])) < lanes:
        yield whole
    else:
        yield from (part(0, start), part(start, end), part(end, length))
