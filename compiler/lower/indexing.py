"""Lowers indexing, slicing and extents to index arithmetic and a guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from cubec.compiler import typed, types
from cubec.compiler.errors import LaunchError
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.lower.places import Lane, Place, Places, Run, Strided

# Called for each checked index with its axis, its value, its limit, and whether it is below that limit.
Watcher = Callable[[int, ir.Value, ir.Value, ir.Value], None]


def comparable(build: Builder, index: ir.Value, limit: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Both as unsigned numbers of one width, in which a negative index is past every limit."""
    wide = types.UNSIGNED[max(types.scalar_of(index.type).bits, types.scalar_of(limit.type).bits)]
    return build.cast(index, wide), build.cast(limit, wide)


def element(
    places: Places, base: Place, container: types.Type, indices: Sequence[ir.Value], checked: bool, watch: Watcher
) -> Place:
    build = places.build
    limits: Sequence[ir.Value]
    if isinstance(base, Run | Strided):
        limits = base.shape if isinstance(base, Strided) else [base.length]
    else:
        limits = [places.size(types.lanes_of(container))]
    guard: ir.Value = ir.TRUE
    for axis, (index, limit) in enumerate(zip(indices, limits, strict=True) if checked else ()):
        inside = build.apply("lt", *comparable(build, index, limit))
        watch(axis, index, limit, inside)
        guard = build.apply("and", guard, inside)
    offsets = [build.cast(index, places.index_type) for index in indices]
    if isinstance(base, Strided):
        steps = [build.apply("mul", offset, stride) for offset, stride in zip(offsets, base.strides, strict=True)]
        offset = reduce(lambda a, b: build.apply("add", a, b), steps) if steps else places.size(0)
        return places.item_at(base, offset, guard)
    return places.item_at(base, offsets[0], guard) if isinstance(base, Run) else Lane(base, offsets[0], guard)


def window(places: Places, base: Run, start: ir.Value | None, end: ir.Value | None) -> Place:
    build = places.build

    def clamped(bound: ir.Value) -> ir.Value:
        return build.cast(build.apply("min", *comparable(build, bound, base.length)), places.index_type)

    if end is not None and types.scalar_of(end.type).is_signed:
        end = build.apply("max", end, 0)
    last = base.length if end is None else clamped(end)
    if start is None:
        return Run(base.first, last, pitch=base.pitch)
    first = build.apply("min", clamped(start), last)
    return Run(places.item_at(base, first, ir.TRUE), build.apply("sub", last, first), pitch=base.pitch)


def storage(base: Strided) -> Place:
    _refuse_reversed(base, "`.buffer()`")
    return Run(base.first, base.storage_length, pitch=base.pitch)


def extent(places: Places, base: Place, expression: typed.Extent, axis: ir.Value | None) -> ir.Value:
    build = places.build
    if isinstance(base, Run):
        return base.length
    assert isinstance(base, Strided)
    if axis is None:
        return reduce(lambda a, b: build.apply("mul", a, b), base.shape, places.size(1))
    options = base.shape
    if expression.measure == "stride":
        _refuse_reversed(base, "`.stride(d)`")
        lanes = types.lanes_of(expression.base.type.parts[0])
        options = (*(build.apply("mul", stride, lanes) for stride in base.strides[:-1]), *base.strides[-1:])
    if isinstance(axis, ir.Constant) and axis.value < len(options):
        return options[int(axis.value)]
    result = places.size(0)
    for at, option in enumerate(options):
        result = build.apply("select", build.apply("eq", axis, at), option, result)
    return result


def _refuse_reversed(tensor: Strided, use: str) -> None:
    if tensor.form.reversed:
        raise LaunchError(
            f"`{tensor.name}` has a negative stride, which the kernel's {use} cannot express; pass a copy"
        )
