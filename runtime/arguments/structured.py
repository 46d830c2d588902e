"""Arrays as buffers of records: which axes and which fields of an array are the parts of a struct."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubec.compiler import limits, records, types
from cubec.compiler.check import declared
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.inference import Bindings, is_unbound, unify
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import LaunchError, advice_for
from cubec.compiler.host import tracing
from cubec.compiler.host.arrays import Buffer, Strided
from cubec.compiler.records import Placement
from cubec.compiler.types import Type
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.memory import Region

DType = np.dtype[Any]
Shape = tuple[int, ...]


def declared_dtype(definition: Definition) -> DType:
    """Of a struct or an alias."""
    with limits.COMPILER_LOCK, limits.deep_recursion():
        type_ = declared.instantiate(TypeChecker(definition.module.program), definition, {}, definition.item.span)
    if is_unbound(type_):
        raise LaunchError(f"`{definition.name}` is generic, so it has no dtype; name a `type` alias that completes it")
    if part := records.unstorable(type_):
        raise LaunchError(f"`{definition.name}` has no dtype, since a buffer cannot hold `{part}`")
    return dtype_of(type_)


def dtype_of(type_: Type) -> DType:
    """Laid out as `records.aligned` has it."""
    if isinstance(type_, types.Array) or types.is_sequence(type_):
        item = dtype_of(type_.parts[0])
        return np.dtype((item.base, (_count(type_), *item.shape)))
    if not records.is_record(type_):
        return dtypes.to_numpy(types.scalar_of(type_))
    if types.is_std(type_, "Complex") and types.size_of(type_.parts[0]) >= 4:
        return np.dtype(f"c{records.aligned(type_).size}")
    names = [f"f{name}" if name.isdecimal() else name for name in records.names_of(type_)]
    return np.dtype(list(zip(names, map(dtype_of, type_.parts), strict=True)), align=True)


def _count(type_: Type) -> int:
    return type_.length if isinstance(type_, types.Array) else len(type_.parts)


def _shape_of(type_: Type, of_scalars: bool) -> Shape:
    """As an array of scalars, or else of structs."""
    if isinstance(type_, types.Array):
        return type_.length, *_shape_of(type_.element, of_scalars)
    if not (of_scalars and records.is_record(type_)):
        return ()
    shapes = {_shape_of(part, of_scalars) for part in type_.parts}
    return (len(type_.parts), *shapes.pop()) if len(shapes) == 1 else (type_.value_count,)


def record_shape(name: str, record: Type, region: Region, extent: Callable[[int], int]) -> Shape:
    """The last extents of an array, which lie within one record. `extent` reads one by its negative axis."""
    of_scalars = not isinstance(region.dtype, dtypes.Structured)
    shape, rank = _shape_of(record, of_scalars), len(region.shape)
    is_open = any(isinstance(each, types.OpenSize) for each in shape)
    if of_scalars and rank and not is_open and extent(-1) == record.value_count:
        return (record.value_count,)
    if rank >= len(shape):
        given = tuple(map(extent, range(-len(shape), 0)))
        if all(isinstance(one, types.OpenSize) or one == other for one, other in zip(shape, given, strict=True)):
            return given
    _require_one_type(name, record, region.dtype)
    wanted = dict.fromkeys([shape, *[(record.value_count,)] * (of_scalars and not is_open)])
    endings = " or ".join(f"(..., {', '.join(map(repr, each))})" for each in wanted)
    raise LaunchError(f"`{name}` has the shape {region.untraced().shape}, and an array of `{record}` has {endings}")


def _require_one_type(name: str, record: Type, given: types.Scalar) -> None:
    if not isinstance(given, dtypes.Structured) and len({each for each in record.walk() if not each.parts}) > 1:
        advice = "pass a structured array with its fields"
        raise LaunchError(f"`{name}` holds {given}, and `{record}` has several types; {advice}")


def placed(name: str, record: Type, given: types.Scalar, shape: Shape, found: Bindings | None = None) -> Placement:
    """Where the record's parts lie in an array of this dtype and shape. It notes any generics in `found`."""
    if not any(isinstance(each, types.Hole) for each in record.walk()):
        _require_one_type(name, record, given)
    placement = _Matching(name, record, found).place("", record, dtypes.to_numpy(given), shape)
    if found is None:
        for field in records.fields(record, placement):
            if isinstance(field.type, types.Atomic) and field.alignment < (size := types.size_of(field.type)):
                problem = (
                    f"the field `{field.path[1:]}` of `{name}` is atomic, so it must lie at multiples of {size} bytes"
                )
                raise LaunchError(f"{problem}; make the dtype with `align=True`")
    return placement


_remembered = functools.lru_cache(maxsize=1024)(placed)


class _Matching:
    def __init__(self, name: str, record: Type, found: Bindings | None) -> None:
        self.name, self.record, self.found = name, record, found

    def place(self, path: str, type_: Type, dtype: DType, shape: Shape) -> Placement:
        size = dtype.itemsize * math.prod(shape)
        if not records.is_record(type_):
            scalar = dtypes.from_library(dtype)
            if shape or scalar is None or not unify(types.lane_type(type_), scalar, self.found):
                raise self.mismatch(path, type_, dtype, shape)
            return Placement(size)
        if not shape:
            return Placement(size, parts=self.by_name(path, type_, dtype))
        is_flat = len(shape) == 1 and not dtypes.fields_of(dtype) and shape[0] == type_.value_count
        if not (is_flat or unify(types.Array(types.Hole(), _count(type_)), types.Array(type_, shape[0]), self.found)):
            raise self.mismatch(path, type_, dtype, shape)
        is_open = isinstance(_count(type_), types.OpenSize)
        parts, offset = [], 0
        for item in type_.parts:
            inner = (item.value_count,) * records.is_record(item) if is_flat and not is_open else shape[1:]
            # The caller's array has no name for these parts.
            parts.append(self.place(path, item, dtype, inner)._replace(offset=offset))
            offset += parts[-1].size
        return Placement(size, parts=tuple(parts))

    def by_name(self, path: str, type_: Type, dtype: DType) -> tuple[Placement, ...]:
        fields, names = dtypes.fields_of(dtype), records.names_of(type_)
        if not fields or isinstance(type_, types.Array):
            raise self.mismatch(path, type_, dtype, ())
        if names and names[0].isdecimal() and not set(names) <= set(fields):
            # A tuple's items have NumPy's own names, or else they are all the fields in order.
            names = tuple(f"f{name}" for name in names)
            names = tuple(fields) if len(fields) == len(names) and not set(names) <= set(fields) else names
        parts = []
        for name, item in zip(names, type_.parts, strict=True):
            own = f"{path}.{name}" if path else name
            if name not in fields:
                problem = f"`{self.name}` has no field `{own}`, which `{self.record}` needs"
                raise LaunchError(f"{problem}; {advice_for(name, [*fields], 'it has')}")
            field, offset = fields[name]
            parts.append(self.place(own, item, field.base, field.shape)._replace(offset=offset))
        if dtypes.overlap((each.offset, each.offset + each.size) for each in parts if each.size):
            raise LaunchError(f"the fields of `{self.name}` that `{type_}` needs overlap each other")
        return tuple(parts)

    def mismatch(self, path: str, type_: Type, dtype: DType, shape: Shape) -> LaunchError:
        subject = f"the field `{path}` of `{self.name}`" if path else f"`{self.name}`"
        given = f"{dtypes.from_library(dtype) or dtype}" + f" of shape {shape}" * bool(shape)
        if isinstance(wanted := types.lane_type(type_), types.Hole) and self.found:
            wanted = self.found.get(wanted.name, wanted)  # type: ignore[assignment]
        return LaunchError(f"{subject} holds {given}, but must hold `{wanted}` for `{self.record}`")


def buffer(name: str, region: Region, reference: types.Reference) -> Buffer[Region]:
    record = reference.target.parts[0]
    shape = record_shape(name, record, region, lambda axis: tracing.pinned(region.shape[axis]))
    placement = _remembered(name, record, region.dtype, shape)
    if shape:
        placement = placement._replace(size=_step(name, record, region, shape) * region.dtype.size)
    return Buffer(name, region, reference, placement=placement, record_rank=len(shape))


def _step(name: str, record: Type, region: Region, shape: Shape) -> int:
    """The elements that the strides between records are multiples of: a record's own, unless it is part of a row."""
    count, rank = math.prod(shape), len(region.shape) - len(shape)
    if tracing.decided(region.is_contiguous):
        return count
    inner = Strided(region.dtype, shape, region.strides[rank:])
    problem = [f"each `{record}` of `{name}` has gaps or is out of order (strides ", *tracing.listed(region.strides)]
    tracing.require(inner.is_contiguous, lambda: [*problem, "); pass a contiguous copy"])
    strides = [tracing.select(it > 1, step, 0) for it, step in zip(region.shape[:rank], region.strides, strict=False)]
    common = tracing.call(math.gcd, *strides)
    return count if common % count == 0 else int(tracing.pinned(common))
