"""Runs a launch: turns its arguments into values, and its grid into batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import numpy as np

from cubec.compiler import limits, typed, types
from cubec.compiler.host.arrays import Buffer
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Launch
from cubec.runtime.interpreter import places, records, values
from cubec.runtime.interpreter.analysis import Needs
from cubec.runtime.interpreter.batch import Batch, Grid, Steps
from cubec.runtime.interpreter.evaluate import Evaluator
from cubec.runtime.interpreter.memory import Memory, Window
from cubec.runtime.interpreter.races import Record
from cubec.runtime.interpreter.strand import Strand

# A batch is large enough to hide Python's overhead, and small enough for the processor's cache.
_BATCH_UNITS = 1 << 14
_BATCH_SCALARS = 1 << 22


@dataclass
class Program:
    kernel: typed.Kernel
    needs: Needs
    constants: dict[typed.Expression, values.Value] = field(default_factory=dict)


def _key(region: Region) -> object:
    """Arguments that share memory share its record. A launch lets no written byte be seen as two types."""
    return region.allocation, region.dtype


def _memories(launch: Launch) -> dict[object, Memory]:
    users: dict[object, list[Buffer[Region]]] = {}
    for buffer in launch.buffers:
        users.setdefault(_key(buffer.region), []).append(buffer)
    memories = {}
    for key, buffers in users.items():
        region = buffers[0].region
        assert region.allocation
        narrowest = types.UNSIGNED[8 * min(buffer.pieces[0] for buffer in buffers)]
        data = region.allocation.block.handle.view(
            values.dtype_of(narrowest if region.dtype.kind == "void" else region.dtype)
        )
        is_written = any(buffer.type.mutable for buffer in buffers)
        can_race = is_written and not all(isinstance(buffer.element, types.Atomic) for buffer in buffers)
        memories[key] = Memory(data, Record(len(data), is_shared=False) if can_race else None)
    return memories


class _Arguments:
    """Takes the parameters' values from a launch's inputs, in the order that `abi` describes."""

    def __init__(self, launch: Launch, memories: dict[object, Memory], strand: Strand) -> None:
        self.memories, self.strand = memories, strand
        self.inputs, self.variants = iter(launch.inputs), iter(launch.variant.specialisation.variants)
        self.buffers = iter(launch.buffers)

    def take(self, type_: types.Type) -> values.Value:
        match type_:
            case types.Scalar():
                return values.uniform(type_, next(self.inputs))
            case types.Reference(types.Buffer() | types.Tensor()):
                return self._buffer(type_.target)
            case types.Reference():
                return places.holding(self.strand, self.take(type_.target))
            case types.Line() | types.Array():
                return values.stack(type_, [self.take(type_.element) for _ in range(type_.length)])
            case types.Enum() if type_.holds_reference:
                variant = next(self.variants)
                return values.variant(type_, variant, tuple(map(self.take, type_.variants[variant].items)))
            case types.Enum():
                return self.take(types.U32), *(tuple(map(self.take, each.items)) for each in type_.variants)
        return tuple(map(self.take, type_.parts))

    def _buffer(self, container: types.Type) -> places.Place:
        # The offset is taken from the region, since on a target with pointers it is part of the address.
        buffer, _, length = next(self.buffers), next(self.inputs), next(self.inputs)
        rank = container.rank or 0 if isinstance(container, types.Tensor) else 0
        shape, strides = (tuple([next(self.inputs) for _ in range(rank)]) for _ in range(2))
        region, element = buffer.region, container.parts[0]
        axes = (length, int(element.lanes)) if isinstance(element, types.Line) else (length,)
        origin, tensor = region.address // region.dtype.size, region if rank else None
        memory = self.memories[_key(region)]
        if buffer.placement:
            window = records.windows(buffer, memory, length)
        else:
            window = Window(buffer.name, memory, origin, axes, tensor=tensor)
        return places.Place(window, 1, length=np.array([length], np.int64), shape=shape, strides=strides)


def _by_source(
    launch: Launch, memories: dict[object, Memory], source: typed.Source, number: int, type_: types.Type
) -> values.Value:
    """A parameter of a block kernel that has been made a unit kernel."""
    if source == "input":
        scalar, given = types.scalar_of(type_), launch.inputs[number]
        # A negative stride is passed as its two's complement.
        return values.uniform(scalar, given % 2**scalar.bits if scalar in types.UNSIGNED.values() else given)
    forms = launch.variant.specialisation.buffers
    at = number if source == "tensor" else [form.binding for form in forms].index(number)
    name, region = launch.buffers[at][:2]
    (low, high), item, first = region.reach, type_.parts[0].parts[0], region.address // region.dtype.size
    if source == "tensor":
        rank = len(region.shape)
        tensor = region.transposed([*range(rank - 2), rank - 1, rank - 2]) if forms[at].transposed else region
        return places.Place(Window(name, memories[_key(region)], first, (high,), tensor=tensor), 1)
    if region.dtype.kind == "void":
        return records.as_items(launch.buffers[at], memories[_key(region)], item)
    length = (high - low) // types.lanes_of(item)
    axes = (length, item.lanes) if isinstance(item, types.Line) else (length,)
    return places.Place(Window(name, memories[_key(region)], first + low, axes), 1, length=np.array([length]))


def _batches(program: Program, grid: Grid) -> Iterator[values.Array]:
    count, size = prod(grid.geometry.cubes), program.kernel.cluster
    if program.kernel.block:
        # Each block runs alone, as a cube of one unit.
        count = grid.geometry.units
    elif not program.needs.apart:
        scalars = grid.cube_size * program.needs.largest_variable + program.needs.shared_bytes
        size *= max(min(_BATCH_UNITS // grid.cube_size, _BATCH_SCALARS // scalars) // size, 1)
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def _strands(batch: Batch) -> Iterator[Strand]:
    """Without those that would only round the count of units up to whole cubes."""
    grid, size = batch.grid, len(batch.slot_of)
    starts = np.flatnonzero(batch.lane_of == 0).tolist() if batch.apart else [0]
    for first, end in zip(starts, [*starts[1:], size], strict=True):
        strand = Strand(batch, first, end - first)
        if (int(batch.cubes[-1]) + 1) * grid.cube_size > grid.geometry.units:
            strand.mask = strand.position("ABSOLUTE_POS") < grid.geometry.units
        if strand.mask.any():
            yield strand


def run(program: Program, launch: Launch) -> None:
    variant, function, memories = launch.variant, program.kernel.function, _memories(launch)
    geometry, sources = launch.geometry, program.kernel.sources
    if sources is not None:
        geometry = geometry._replace(units=prod(geometry.cubes) * prod(program.kernel.cube_dim))
    grid = Grid(program.kernel, geometry, variant.target.max_plane_dim, variant.specialisation.debug)

    def steps(strand: Strand) -> Steps:
        arguments, wanted = _Arguments(launch, memories, strand), [each.type for each in function.parameters]
        if sources is None:
            given = [arguments.take(type_) for type_ in wanted]
        else:
            given = [
                _by_source(launch, memories, *source, type_) for source, type_ in zip(sources, wanted, strict=True)
            ]
        return Evaluator(strand, program.constants).run(function, given)

    with np.errstate(all="ignore"), limits.deep_recursion():
        for cubes in _batches(program, grid):
            batch = Batch(grid, cubes, program.needs.apart)
            batch.run([steps(strand) for strand in _strands(batch)])
