"""The stages in order: from a program and a specialisation to source text and its description."""

from __future__ import annotations

import operator
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

from cubec.compiler import abi, limits, targets, typed, types
from cubec.compiler.check.kernels import check_kernel
from cubec.compiler.check.modules import Program
from cubec.compiler.emit.printer import Module
from cubec.compiler.emit.text import comment
from cubec.compiler.errors import CompileError, Span, UnsupportedConstructError
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.verify import verify
from cubec.compiler.lower.kernel import LoweredKernel, lower_host, lower_kernel
from cubec.compiler.passes.addresses import split_addresses
from cubec.compiler.passes.barriers import check_barriers
from cubec.compiler.passes.collectives import expand_collectives
from cubec.compiler.passes.float_support import require_float_support
from cubec.compiler.passes.group_exits import group_exits
from cubec.compiler.passes.memory import legalise_memory
from cubec.compiler.passes.optimiser import Optimiser
from cubec.compiler.passes.plane_barriers import widen_plane_barriers
from cubec.compiler.passes.prune import prune
from cubec.compiler.passes.simplify import simplify
from cubec.compiler.passes.split_arrays import split_arrays
from cubec.compiler.passes.split_lines import split_lines, with_whole_lines
from cubec.compiler.passes.strict_floats import keep_floats_strict
from cubec.compiler.passes.structure import structure
from cubec.compiler.passes.vectorise import vectorise
from cubec.compiler.passes.vectorise.cube import Cube
from cubec.compiler.passes.widen import widen
from cubec.compiler.passes.wrapping_exits import hide_wrapping_exits
from cubec.compiler.specialisation import Specialisation
from cubec.compiler.targets import Target

if TYPE_CHECKING:
    from cubec.compiler.blocks.kernel import BlockKernel


@dataclass
class Accepted:
    """A kernel in which no mistake is left. Only a target's limits can still refuse it."""

    kernel: typed.Kernel
    plan: abi.Plan
    lowered: LoweredKernel
    specialisation: Specialisation
    target: Target
    # Of a block kernel, on any target but the plain interpreter.
    blocks: BlockKernel | None = None


@dataclass(frozen=True)
class Generated:
    source: str
    description: abi.Description


@contextmanager
def located(span: Span) -> Iterator[None]:
    """Gives the tree walkers their depth, and turns running out of it into an error at `span`."""
    try:
        with limits.deep_recursion():
            yield
    except RecursionError:
        raise CompileError("expressions and calls nest too deeply in this kernel", span) from None


@limits.with_large_stack
def accept(program: Program, target: Target, wanted: Specialisation) -> Accepted:
    with located(program.kernels[wanted.kernel].item.span):
        kernel = check_kernel(program, target, wanted)
        plan = _plan(kernel, wanted)
        lowered = lower_kernel(kernel, wanted, target, plan)
        accepted = Accepted(kernel, plan, lowered, wanted, target)
        if not kernel.block:
            check_barriers(lowered.body)
            prospects = Optimiser(lowered, plan, target, kernel.function.span).prospects
            accepted.plan = replace(plan, cube_shape=lowered.cube_shape, prospects=prospects)
        elif target.name in targets.NAMES:
            # Imported here, since most programs have no block kernel.
            from cubec.compiler.blocks.kernel import BlockKernel

            accepted.blocks = BlockKernel(program, kernel, lowered, wanted, target)
            schedule = accepted.blocks.schedule
            accepted.plan = replace(plan, cube_dim=(schedule.cube_dim, 1, 1), resident_cubes=schedule.resident_cubes)
    return accepted


@limits.with_large_stack
def interpreted(accepted: Accepted) -> typed.Kernel:
    """What the interpreter runs. As a GPU, it runs a block kernel's units, unless the kernel prints or is debugged."""
    if accepted.blocks is None or accepted.lowered.sites:
        return accepted.kernel
    with limits.COMPILER_LOCK, located(accepted.kernel.function.span):
        return accepted.blocks.as_unit_kernel()


def _plan(kernel: typed.Kernel, wanted: Specialisation) -> abi.Plan:
    def program(*expressions: typed.Expression) -> ir.Block:
        return simplify(lower_host(kernel.host_parameters, kernel.function.span, wanted, expressions))

    main = program(*(each.condition for each in kernel.requirements), *kernel.counts)
    requirements = tuple(
        abi.Requirement(
            each.text, each.reason, program(*each.quoted), tuple((q.span.text, q.type) for q in each.quoted)
        )
        for each in kernel.requirements
    )
    count_text = ", ".join(dict.fromkeys(count.span.text for count in kernel.counts))
    return abi.Plan(kernel.mode, kernel.cube_dim, main, requirements, count_text, kernel.cluster, kernel.block)


@limits.with_large_stack
def generate(accepted: Accepted, observe: Callable[[str, ir.Block], None] | None = None) -> Generated:
    """`observe` is shown the IR after each stage, with the stage's name."""
    # The IR is freed inside, so that the cycle collector never scans it.
    with located(accepted.kernel.function.span):
        return _generate(accepted, observe)


def _generate(accepted: Accepted, observe: Callable[[str, ir.Block], None] | None) -> Generated:
    target, plan, span = accepted.target, accepted.plan, accepted.kernel.function.span
    is_tiled = plan.is_tiled and not accepted.specialisation.folded
    cube_shape = plan.cube_shape if is_tiled else plan.cube_dim if plan.mode == "cubes" else (plan.units_per_cube, 1, 1)
    units = prod(cube_shape)
    declared, blocks = accepted.lowered.declared, accepted.blocks
    target = with_whole_lines(target) if blocks and target.is_cpu else target
    # A block kernel shapes its own accesses.
    is_tuned = target.name in ("cuda", "hip") and not blocks
    is_narrow = accepted.specialisation.index_bits == 32
    optimiser = Optimiser(accepted.lowered, plan, target, span)

    def in_vectors(body: ir.Block) -> ir.Block:
        nonlocal units
        count, *shape = accepted.lowered.extents
        cube = Cube(cube_shape, (shape[-1], shape[-2]) if is_tiled else (), span)
        if (loop := vectorise(body, target, cube, count)) is None:
            return body
        units = 1
        return loop

    stages: dict[str, Callable[[ir.Block], ir.Block]] = {
        "lower": lambda body: body,
        **(_block_stages(blocks) if blocks else optimiser.stages(accepted.specialisation.coarsened, cube_shape)),
        "collectives": lambda body: expand_collectives(body, target, units),
        "plane-barriers": lambda body: body if target.has_plane_barrier else widen_plane_barriers(body, units),
        "memory": lambda body: legalise_memory(body, target, span),
        "float-support": lambda body: require_float_support(body, target, span),
        "split-lines": lambda body: split_lines(body, target),
        "widen": lambda body: widen(body, narrow_cells=target.least_cell_bytes < 4),
        "simplify": simplify,
        "vectorise": lambda body: in_vectors(body) if target.is_cpu and not blocks else body,
        "addresses": lambda body: split_addresses(body, not optimiser.applies) if is_tuned and is_narrow else body,
        "strict-floats": lambda body: keep_floats_strict(body, declared) if target.reassociates_floats else body,
        "wrapping-exits": lambda body: hide_wrapping_exits(body, declared) if target.name == "wgsl" else body,
        "group-exits": lambda body: group_exits(body, span) if target.nests_exits else body,
        "structure": structure,
    }
    body = accepted.lowered.body
    for name, stage in stages.items():
        earlier, body = body, stage(body)
        if os.environ.get("CUBEC_VERIFY") and (not blocks if name == "lower" else body is not earlier):
            verify(body)
        if observe:
            observe(name, body)
    kernel, signature = accepted.kernel, _signature(accepted, body)
    resident = blocks.schedule.resident if blocks else kernel.resident or optimiser.resident
    scheduling = kernel.cluster, resident, accepted.specialisation.overlaps
    module = Module(
        kernel.function.name,
        comment(summary(accepted, optimiser.cubes_in_one)),
        body,
        signature,
        units,
        target,
        *scheduling,
    )
    source, description = _emit(module)
    description = replace(description, sites=accepted.lowered.sites, local_bytes=_bytes_in("local", body))
    description = replace(description, cubes_in_one=optimiser.cubes_in_one)
    _check_limits(module, description, span)
    return Generated(source, description)


def _block_stages(blocks: BlockKernel) -> dict[str, Callable[[ir.Block], ir.Block]]:
    # Its loops were unrolled before it was distributed, and those that came since are meant.
    return {"blocks": lambda _: blocks.distribute().body, "unroll": prune, "split-arrays": split_arrays}


def _emit(module: Module) -> tuple[str, abi.Description]:
    # Imported here, since Jinja is slow to load and a warm cache never needs it.
    from cubec.compiler.emit import c_family, dialects, wgsl

    return c_family.emit(module) if module.target.name in dialects.DIALECTS else wgsl.emit(module)


def summary(accepted: Accepted, cubes_in_one: tuple[int, int, int] = (1, 1, 1)) -> str:
    wanted = accepted.specialisation
    settings = [f"{name} = {value}" for name, value in wanted.bindings]
    settings += [f"LINE_SIZE = {wanted.line_size}"] * (wanted.line_size > 1)
    settings += ["64-bit usize"] * (wanted.index_bits == 64) + ["a folded grid"] * wanted.folded
    if accepted.plan.is_tiled and not wanted.folded:
        covered = map(operator.mul, accepted.plan.cube_shape, cubes_in_one)
        settings.append("cubes that cover {} x {} x {} positions, last axis first".format(*covered))
    elif cubes_in_one[0] > 1:
        settings.append(f"cubes that cover {cubes_in_one[0] * accepted.plan.units_per_cube} positions")
    return f"{wanted.kernel}, with {', '.join(settings)}" if settings else wanted.kernel


def _signature(accepted: Accepted, body: ir.Block) -> list[ir.Input | ir.Memory]:
    """Every buffer and every scalar of the user's, and the lengths, strides and counts that are read."""
    used = {each.source for each in ir.inputs_of(body)}
    buffers = {memory.binding: memory for memory in ir.memories(body) if memory.space == "buffer"}
    signature: list[ir.Input | ir.Memory] = []
    for parameter in accepted.lowered.declared:
        if isinstance(parameter, ir.Memory):
            signature.append(buffers.get(parameter.binding) or replace(parameter, element=types.U32, atomic=False))
        elif parameter.source in used or parameter.stated:
            signature.append(parameter)
    return signature


def _bytes_in(space: str, body: ir.Block) -> int:
    def size(cell: types.Type) -> int:
        is_mask = isinstance(cell, types.Line) and cell.element is types.BOOL
        return types.size_of(cell) * (4 if is_mask else 1)

    return sum(each.length * size(each.element) for each in ir.memories(body) if each.space == space)


def _check_limits(module: Module, description: abi.Description, span: Span) -> None:
    target = module.target
    shared = description.helper_shared_bytes
    shared += abi.shared_offsets(ir.memories(module.body), target.least_cell_bytes)[1]
    block = struct.calcsize(description.block_format) + target.buffer_handle_bytes * len(description.bindings)
    for what, needed, limit in (
        ("buffers", len(description.bindings), target.max_buffers),
        ("bytes of shared memory", shared, target.shared_bytes),
        ("bytes of parameters", block, target.parameter_bytes),
        ("bytes of local arrays", description.local_bytes, target.local_bytes),
        ("bytes of constant arrays", _bytes_in("constant", module.body), target.constant_bytes),
    ):
        if limit is not None and needed > limit:
            message = f"this kernel needs {needed} {what}, and this {target.name} target's limit is {limit}"
            raise UnsupportedConstructError(message, span)
