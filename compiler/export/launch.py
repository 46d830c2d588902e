"""Traces an exported kernel's launcher: the rules of `compiler/host`, run on symbols that have no examples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cubec.compiler import pipeline, records, types
from cubec.compiler.export.kernels import Kernel, Variant
from cubec.compiler.export.tiles import BoundTile, Condition, Tiles
from cubec.compiler.host import aliasing, buffers, geometry, packing, tailoring, tma, tracing
from cubec.compiler.host.arrays import Buffer, Strided
from cubec.compiler.host.evaluate import typed
from cubec.compiler.host.symbols import Stage, Symbol, Trace, learn
from cubec.compiler.host.views import ViewChecks
from cubec.compiler.specialisation import NARROW_EXTENT

_COUNTS = {"units": ["units"], "cubes": ["cubes_x", "cubes_y", "cubes_z"], None: []}


@dataclass(eq=False, slots=True)
class Region(Strided):
    """It stands for a `Region` of the templates, in the variable `name`."""

    name: str = ""
    # In JavaScript, the GPUBuffer that it takes memory from.
    bound: Any = None

    @property
    def space(self) -> Any:
        return self.bound


def input_names(kernel: Kernel) -> list[str]:
    """What a launcher's caller passes it: each leaf of the arguments, and then any stated counts."""
    return [*(name for name, _ in kernel.variants[0].parameters.inputs), *_COUNTS[kernel.stated_count]]


def traced(kernel: Kernel, names: Sequence[str]) -> Trace:
    """`names` are the variables for `input_names`. The statements are `if`, `end`, `refuse`, `return` and `start`."""
    with tracing.into(trace := Trace(is_exported=True)), pipeline.located(kernel.accepted.kernel.function.span):
        _Launch(trace, kernel, names).run()
    return trace


def _buffer(name: str, region: Region, type_: types.Reference) -> Buffer[Region]:
    return Buffer(name, region, type_, placement=records.usual_placement(type_.target))


class _Launch:
    def __init__(self, trace: Trace, kernel: Kernel, names: Sequence[str]) -> None:
        self.trace, self.kernel, self.target = trace, kernel, kernel.accepted.target
        self.is_narrow = kernel.largest == NARROW_EXTENT
        self.limit = " for 32-bit positions" + "; export with --set usize=u64" * ("i64" in self.target.features)
        self.limit *= self.is_narrow
        inputs = kernel.variants[0].parameters.inputs
        self.values = [(leaf[0], self.read(own, *leaf)) for own, leaf in zip(names, inputs, strict=False)]
        self.stated = tuple(self.number(each, types.U64) for each in names[len(inputs) :])
        # Before any branch, since what a branch works out ends with it.
        self.bound = {each.tiles: self.bind(each.tiles) for each in kernel.variants}

    def bind(self, tiles: Tiles | None) -> Mapping[str, BoundTile]:
        if not tiles:
            return {}
        arrays = {name: value for name, value in self.values if name in tiles.ranks}
        for extent in (each for array in arrays.values() for each in array.shape):
            tracing.within(extent, 0, self.kernel.largest)
        return tiles.bound(arrays)

    def number(self, text: str, scalar: types.Scalar = types.I64, lowest: int | None = None) -> Any:
        symbol = typed(self.trace.input(text, Stage.SIZES), scalar)
        symbol.bounds = symbol.bounds if lowest is None else (lowest, symbol.bounds[1])
        return symbol

    def read(self, own: str, name: str, type_: types.Scalar | types.Reference) -> Any:
        """The size comes first, since the other rules' numbers can be held exactly only once it has passed."""
        if isinstance(type_, types.Scalar):
            value = self.number(own, type_)
            if self.is_narrow:
                fits = tracing.negated(buffers.is_wide((type_, value), self.target))
                tracing.require(fits, lambda: [f"`{name}` is too large{self.limit}"])
            return value
        element, rank = type_.target.parts[0], getattr(type_.target, "rank", None)
        dtype = (
            records.opaque(records.aligned(element).size) if records.is_record(element) else types.scalar_of(element)
        )
        shape, strides = (
            tuple(self.number(f"{own}.{part}[{at}]", lowest=0) for at in range(1 if rank is None else rank))
            for part in ("shape", "strides")
        )
        region = Region(dtype, shape, (1,) if rank is None else strides, name=own)
        if self.target.has_pointers:
            region.address = self.number(f"{own}.address")
        else:
            offset, region.bound = self.number(f"{own}.offset", lowest=0), self.number(f"{own}.bound")
            region.address = offset * dtype.size
        fits = tracing.negated(buffers.exceeds(_buffer(name, region, type_), self.kernel.largest, self.target))
        tracing.require(fits, lambda: [f"`{name}` is too large{self.limit}"])
        if self.target.has_pointers:
            tracing.require(region.is_empty | (region.address != 0), lambda: [f"`{name}` is a null pointer"])
        else:
            end, room = offset + region.reach[1], self.number(f"{own}.capacity")
            tracing.require(end <= room, lambda: [f"`{name}` ends at element ", end, ", and its buffer holds ", room])
        return region

    def leaves(self, variant: Variant) -> list[Any]:
        bound, given, leaves = self.bound[variant.tiles], iter(self.values), list[Any]()
        scalars = {name: iter(tile.scalars) for name, tile in bound.items()}
        for name, type_ in variant.parameters.leaves:
            if isinstance(type_, types.Scalar):
                leaves.append((type_, next(scalars[name]) if name in bound else next(given)[1]))
            elif tile := bound.get(name):
                region = replace(next(given)[1], shape=tile.shape, strides=tile.strides)
                leaves.append(Buffer(name, region, type_, labels=tile.labels))
            else:
                leaves.append(_buffer(name, next(given)[1], type_))
        return leaves

    def arrays(self, variant: Variant) -> list[Buffer[Region]]:
        return [leaf for leaf in self.leaves(variant) if isinstance(leaf, Buffer)]

    def run(self) -> None:
        first = self.kernel.variants[0]
        # A kernel with a layout has one line size, so that these hold for all its variants.
        limits, arrays = self.check_views(first), self.arrays(first)
        firsts = buffers.bound_with(arrays, aliasing.twins(arrays), self.target)
        for wanted, (*preferred, last) in itertools.groupby(self.kernel.variants, lambda each: each.bound_with):
            with self.trace.branch(tracing.all_equal(firsts, wanted)):
                for variant in preferred:
                    with self.trace.branch(self.suits(variant)):
                        self.launch(variant, limits)
                self.launch(last, limits)
        how = "are one array" if self.target.aliases_bindings else "share a GPUBuffer"
        for (at, one), (later, other) in itertools.combinations(enumerate(arrays), 2):
            message = [
                f"`{one.name}` and `{other.name}` {how}, which the kernel writes; --in-place exports it for that"
            ]
            tracing.require(firsts[later] != at, message.copy)

    def require_narrow_tiles(self, variant: Variant) -> None:
        """A space, or an array that is broadcast over it, can be larger than anything that the caller passed."""
        for (name, _), leaf in zip(variant.parameters.leaves, self.leaves(variant), strict=True):
            if name in self.bound[variant.tiles]:
                if isinstance(leaf, Buffer):
                    is_wide = buffers.exceeds(leaf, self.kernel.largest, self.target)
                else:
                    is_wide = self.is_narrow and buffers.is_wide(leaf, self.target)
                tracing.require(tracing.negated(is_wide), [f"the space of `{name}` is too large{self.limit}"].copy)

    def check_views(self, variant: Variant) -> list[buffers.LineLimit]:
        checks, limits = ViewChecks(self.kernel.program, self.target), []
        # Each parameter takes its own share of these.
        variants, leaves = iter(variant.accepted.specialisation.variants), iter(self.leaves(variant))
        for parameter in variant.accepted.kernel.host_parameters:
            findings = checks.run([(parameter.name, parameter.type)], variants, leaves)
            message = [f"the layout of `{parameter.name}` reaches too far for 32-bit positions"]
            tracing.require(tracing.negated(findings.is_wide & self.is_narrow), message.copy)
            limits += findings.limits
        return limits

    def dense_arrays(self, variant: Variant) -> list[Buffer[Region]]:
        forms = variant.accepted.specialisation.buffers
        return [array for array, form in zip(self.arrays(variant), forms, strict=True) if form.dense]

    def suits(self, variant: Variant) -> bool:
        tests = [each.region.is_dense for each in self.dense_arrays(variant)]
        for array in self.arrays(variant):
            lanes = types.lanes_of(array.element)
            tests += [number % lanes == 0 for number, _ in buffers.multiples(array, lanes, self.target)]
        return tracing.all_of(*tests, *(holds for holds, _ in self.conditions(variant)))

    def conditions(self, variant: Variant) -> Iterator[Condition]:
        """Of what is compiled in for tiles and for blocks."""
        for tile in self.bound[variant.tiles].values():
            yield from tile.conditions
        # The kernel may put any of its arrays behind an unbound tile.
        for descriptor in variant.code.description.descriptors if variant.tiles else ():
            yield from tma.demands(self.arrays(variant)[descriptor.buffer], descriptor)
        for array, form in zip(self.arrays(variant), variant.accepted.specialisation.buffers, strict=True):
            yield from buffers.block_conditions(array, form)

    def launch(self, variant: Variant, limits: list[buffers.LineLimit]) -> None:
        name, line_size = self.kernel.name, variant.accepted.specialisation.line_size
        buffers.require_lines(self.arrays(variant), limits, line_size, self.target, is_widest=False)
        for array in self.dense_arrays(variant):
            message = [f"the innermost stride of `{array.name}` is ", *array.region.strides[-1:], ", not 1"]
            tracing.require(array.region.is_dense, message.copy)
        for holds, reason in self.conditions(variant):
            tracing.require(holds, partial(list, reason))
        self.require_narrow_tiles(variant)
        inputs = buffers.inputs(self.leaves(variant), line_size, self.target)
        fitted = geometry.work_out(name, variant.accepted.plan, inputs, self.stated, self.target)
        is_unheld = (fitted.is_wide & self.is_narrow) | (fitted.is_folded & (not variant.folded))
        message = [f"`{name}` cannot be launched: a grid of ", *tracing.listed(fitted.cubes), " cubes is too large"]
        tracing.require(tracing.negated(is_unheld), lambda: [*message, self.limit])
        with self.trace.branch(fitted.units == 0):
            self.trace.statement("return")
        if variant.folded:
            with self.trace.branch(fitted.is_folded):
                self.start(variant.folded, variant, [*inputs, *fitted.inputs], fitted.grid)
            learn(fitted.is_folded, False)
        is_long = variant.accepted.plan.prospects.repeats or tailoring.is_large(fitted.units, self.target)
        for forms, code in variant.tailored:
            with self.trace.branch(tracing.all_of(is_long, *map(tailoring.fits, self.arrays(variant), forms))):
                self.start(code, variant, [*inputs, *fitted.inputs], fitted.grid)
        self.start(variant.code, variant, [*inputs, *fitted.inputs], fitted.grid)

    def start(self, code: pipeline.Generated, variant: Variant, inputs: list[Any], grid: Sequence[Any]) -> None:
        """Its statement has the code, the grid, the bound buffers or the descriptors, and the parameters."""
        description, arrays = code.description, self.arrays(variant)
        bindings = [arrays[at].region for at in sorted(set(variant.bound_with))]
        if self.target.has_pointers:
            first = [tma.encoding(arrays[each.buffer], each) for each in description.descriptors]
            values = packing.parameters(description, bindings, inputs)
        else:
            first, values = [each.bound for each in bindings], packing.fields(description, inputs)
        # By now it is known whether the grid is folded.
        axes = [tracing.select(*e.operands) if type(e) is Symbol and e.operation == "select" else e for e in grid]
        self.trace.statement("start", code, description.grid(axes), first, values)
