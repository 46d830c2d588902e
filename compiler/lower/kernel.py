"""Lowers a whole kernel: the expressions that the host evaluates, and the body that the device runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cubec.compiler import abi, typed, types
from cubec.compiler.errors import Span, UnsupportedConstructError
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.builder import Builder
from cubec.compiler.lower.blocks import BlockLowering
from cubec.compiler.lower.body import Device, Lowering, require_support
from cubec.compiler.lower.independent import IndependentPositions
from cubec.compiler.lower.inputs import Inputs
from cubec.compiler.lower.places import Places
from cubec.compiler.lower.positions import Positions
from cubec.compiler.lower.report import Report
from cubec.compiler.lower.tiling import cube_shape
from cubec.compiler.lower.wrapping import Watcher
from cubec.compiler.specialisation import NARROW_EXTENT, Specialisation
from cubec.compiler.targets import Target


@dataclass
class LoweredKernel:
    body: ir.Block
    # The signature: every buffer, and the inputs that the kernel may read.
    declared: list[ir.Input | ir.Memory]
    sites: tuple[abi.Site, ...]
    # The count of units or of blocks, and then the shape of a launch `over` one.
    extents: tuple[ir.Value, ...]
    inputs: Inputs
    # What it has for each count of `#[launch]`.
    counts: Sequence[ir.Value]
    # As `abi.Plan` has it.
    cube_shape: tuple[int, int, int]


def lower_host(
    parameters: Iterable[typed.Variable], span: Span, wanted: Specialisation, expressions: Iterable[typed.Expression]
) -> ir.Block:
    """A program that outputs these. On the host `usize` always has 64 bits, since it decides the kernel's width."""
    places = Places(Builder(), types.U64, span)
    lowering, inputs = Lowering(places, None), Inputs(places, wanted, {})
    for parameter in parameters:
        lowering.bind(parameter, inputs.parameter(parameter.name, parameter.type))
    places.build.emit(ir.Output(tuple(value for each in expressions for value in lowering.results(each))))
    return places.build.block


def lower_kernel(kernel: typed.Kernel, wanted: Specialisation, target: Target, plan: abi.Plan) -> LoweredKernel:
    function = kernel.function
    if wanted.index_bits == 64 and "i64" not in target.features:
        message = f"this launch needs 64-bit positions, and this {target.name} target has no 64-bit integers"
        raise UnsupportedConstructError(message, function.span)
    build = Builder()
    places = Places(build, types.UNSIGNED[wanted.index_bits], function.span)
    outputs = plan.program[-1].inputs
    equal = dict(_required_equal(outputs[: len(kernel.requirements)]))
    inputs = Inputs(places, wanted, equal)
    arguments = [inputs.parameter(parameter.name, parameter.type) for parameter in function.parameters]
    for parameter in function.parameters:
        require_support(target, parameter.type, parameter.span)
    equal |= _known_geometry(kernel, plan.counts, len(inputs.values))
    if kernel.mode == "cubes" or kernel.block:
        positions = Positions(inputs, kernel, target, wanted.folded)
    else:
        positions = IndependentPositions(inputs, kernel, target, plan, wanted.folded)
    report = Report(build, len(inputs.bindings))
    device = Device(positions, report, target, kernel.mode != "cubes", wanted.debug, wanted.line_information)
    if wanted.debug and kernel.watches:
        device.watcher = Watcher(kernel, report, positions)
    lowering = BlockLowering(places, device, kernel.block) if kernel.block else Lowering(places, device)

    def fill(label: ir.Label) -> None:
        if not kernel.block:
            build.branch(positions.is_idle(), function.span, lambda: build.leave(label))
            positions.assume_inside_grid()
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            lowering.bind(parameter, argument)
        build.fast_math = function.fast_math
        lowering.run(lambda: lowering.value(function.body))

    build.scope(function.span, fill)
    shape = 1, 1, 1
    if isinstance(positions, IndependentPositions):
        if positions.is_tiled:
            shape = wanted.cube_shape or cube_shape(kernel, target, build.block, positions.coordinates)
        positions.place(shape)
    declared = inputs.declared + [report.memory] * bool(report.sites)
    extents = positions.unit_count, *positions.shape
    counts = positions.counts if kernel.mode == "cubes" else extents[1:] if plan.is_tiled else extents[:1]
    return LoweredKernel(build.block, declared, tuple(report.sites), extents, inputs, counts, shape)


def _required_equal(conditions: Iterable[ir.Value]) -> Iterator[tuple[int, ir.Value]]:
    """Where a requirement equates two extents, the kernel can use one for both, which proves their bounds checks."""
    for condition in conditions:
        match condition:
            case ir.Operation(operation="and"):
                yield from _required_equal(condition.operands)
            case ir.Operation(operation="eq", operands=(ir.Input() as one, ir.Input() as other)):
                if one.bounds and other.bounds:
                    earlier, later = sorted((one, other), key=lambda each: each.source)
                    yield later.source, earlier
            case ir.Operation(operation="eq", operands=(ir.Input(bounds=(0, most)) as extent, ir.Constant() as number)):
                if number.value <= min(most, NARROW_EXTENT):
                    yield extent.source, number


def _known_geometry(kernel: typed.Kernel, counts: tuple[ir.Value, ...], first: int) -> dict[int, ir.Value]:
    """A count that is a constant or an extent need not be passed again."""
    sources = list(range(first, first + len(counts)))
    if kernel.mode != "cubes":
        sources = [source + 4 for source in sources]
        if len(counts) == 1 and not kernel.block:
            sources, counts = [first + 3, *sources], counts * 2
    return {
        source: count
        for source, count in zip(sources, counts, strict=True)
        if (isinstance(count, ir.Constant) and count.value > 0) or (isinstance(count, ir.Input) and count.bounds)
    }
