"""The variants of a kernel that an export holds, of which its launcher takes the first that suits the arguments."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from cubec.compiler import pipeline, types
from cubec.compiler.check.context import OPEN_LINE_SIZE
from cubec.compiler.check.modules import Program
from cubec.compiler.errors import Error, LocatedError, UnsupportedConstructError
from cubec.compiler.export import forms
from cubec.compiler.export.tailored import Tailored, tailored
from cubec.compiler.export.tiles import Stated, Tiles
from cubec.compiler.export.wording import documentation
from cubec.compiler.ir import nodes as ir
from cubec.compiler.specialisation import NARROW_EXTENT, WIDE_EXTENT, Alignment, Specialisation


@dataclass
class Variant:
    accepted: pipeline.Accepted
    parameters: forms.Parameters
    code: pipeline.Generated
    # For a grid past the target's limits, if a launch can ask for one.
    folded: pipeline.Generated | None
    tiles: Tiles | None
    tailored: list[Tailored]

    @property
    def codes(self) -> list[pipeline.Generated]:
        return [self.code, *filter(None, [self.folded]), *(each.code for each in self.tailored)]

    @property
    def bound_with(self) -> list[int]:
        """For each buffer, the first that has the same binding."""
        numbers = [each.binding for each in self.accepted.specialisation.buffers]
        return list(map(numbers.index, numbers))


@dataclass
class Kernel:
    program: Program
    name: str
    documentation: tuple[str, ...]
    variants: list[Variant]

    @property
    def accepted(self) -> pipeline.Accepted:
        return self.variants[0].accepted

    @property
    def members(self) -> dict[str, forms.Form]:
        return self.variants[0].parameters.members

    @property
    def stated_count(self) -> str | None:
        """`units` or `cubes`, where the kernel has no `#[launch]` and the caller gives that."""
        return self.accepted.specialisation.caller_mode

    @property
    def largest(self) -> int:
        """The most that an extent or a count of units can be."""
        return _largest(self.accepted)

    @property
    def codes(self) -> list[pipeline.Generated]:
        return [code for variant in self.variants for code in variant.codes]

    def number_of(self, code: pipeline.Generated) -> int:
        return next(at for at, each in enumerate(self.codes) if each is code)

    def works_in_place(self, group: Collection[str]) -> bool:
        return _sharing(self.variants[0], group) is not None

    @property
    def notes(self) -> list[str]:
        """The doc comment, and then what a caller cannot see in the signature."""
        settings = ", ".join(f"{name} = {value}" for name, value in self.accepted.specialisation.bindings)
        facts = [f"Compiled with {settings}."] * bool(settings)
        facts += [f"Requires `{each.text}`." for each in self.accepted.plan.requirements]
        return [*self.documentation, *[""] * bool(self.documentation and facts), *facts]


def exported(
    program: Program, stated: Sequence[Stated], keeps_line_size: bool, in_place: Sequence[Collection[str]]
) -> Kernel:
    """`stated` has the kernel, and then perhaps the same with tiles that assume less.

    `in_place` are groups of buffers, by name, for which a caller may pass one array.
    """
    wanted, target = stated[0].accepted.specialisation, stated[0].accepted.target
    assert wanted.requires_defaults, "a launcher must refuse the arguments that give another default"
    variants = [first := _variant(program, *stated[0])]
    loosest, tiles = stated[-1]
    generals = [_with_rows_of_any_length(loosest.specialisation)] * bool(loosest.kernel.block)
    for general in *generals, _most_general(loosest.specialisation, first, keeps_line_size):
        last = variants[-1]
        # Where this does not compile, or takes other arguments, the launcher refuses what only it would have suited.
        with suppress(LocatedError):
            if general != (earlier := last.accepted.specialisation):
                other = _variant(program, pipeline.accept(program, target, general), tiles)
                is_new = other.parameters.buffers != last.parameters.buffers or general.buffers != earlier.buffers
                is_new |= bool(tiles) and general.parameters != earlier.parameters
                if other.parameters.members == first.parameters.members and is_new:
                    variants.append(other)
    separate = list(variants)
    for group in in_place:
        for variant in separate:
            if shared := _sharing(variant, group):
                variants.append(_variant(program, pipeline.accept(program, target, shared), variant.tiles))
    return Kernel(program, wanted.kernel, documentation(program.kernels[wanted.kernel]), variants)


def _largest(accepted: pipeline.Accepted) -> int:
    return NARROW_EXTENT if accepted.specialisation.index_bits == 32 else WIDE_EXTENT


def _variant(program: Program, accepted: pipeline.Accepted, tiles: Tiles | None) -> Variant:
    if sites := accepted.lowered.sites:
        raise UnsupportedConstructError(
            "an exported kernel cannot print; run it from Python to debug it", sites[0].span
        )
    parameters = forms.Parameters(accepted, tiles.ranks if tiles else {})
    code, folded = pipeline.generate(accepted), None
    if _may_need_folding(accepted):
        wanted = replace(accepted.specialisation, folded=True)
        folded = pipeline.generate(pipeline.accept(program, accepted.target, wanted))
    return Variant(accepted, parameters, code, folded, tiles, [] if tiles else tailored(program, accepted, code))


def _may_need_folding(accepted: pipeline.Accepted) -> bool:
    plan, limits = accepted.plan, accepted.target.max_cubes
    if plan.is_tiled:
        return True
    counts: Sequence[ir.Value | None] = plan.counts or [None] * 3
    for count, limit in zip(counts if plan.mode == "cubes" else [None], limits, strict=False):
        most = count.value if isinstance(count, ir.Constant) else _largest(accepted) // plan.units_per_cube
        if (plan.resident_cubes or most) > limit:
            return plan.cluster == 1
    return False


def _with_rows_of_any_length(wanted: Specialisation) -> Specialisation:
    """Of a block kernel, whose accesses can stay wide where only the start is aligned."""
    most = Alignment.START.value
    buffers = (form._replace(alignment=min(form.alignment, most), row_bytes=0) for form in wanted.buffers)
    return replace(wanted, buffers=tuple(buffers))


def _most_general(wanted: Specialisation, first: Variant, keeps_line_size: bool) -> Specialisation:
    """For any address, length and strides, except that a line and a row that TMA moves are always dense."""
    line_size = wanted.line_size if keeps_line_size else 1
    # A block kernel uses TMA only where its forms allow, and a tile only where its derivation does.
    descriptors = () if first.accepted.kernel.block else first.code.description.descriptors
    tiles = first.tiles.ranks if first.tiles else {}
    described = {each.buffer for each in descriptors if first.parameters.buffers[each.buffer][0] not in tiles}
    buffers = [
        form._replace(alignment=Alignment.UNKNOWN.value, transposed=False, row_bytes=0) for form in wanted.buffers
    ]
    for at, container in enumerate(wanted.containers):
        if isinstance(container, types.Tensor) and container.rank and at not in described:
            lanes = types.lanes_of(container.element)
            buffers[at] = buffers[at]._replace(dense=(line_size if lanes == OPEN_LINE_SIZE else lanes) > 1)
    return replace(wanted, buffers=tuple(buffers), line_size=line_size)


def _sharing(variant: Variant, group: Collection[str]) -> Specialisation | None:
    """The variant with one binding for these buffers. None if the kernel lacks one of them, or writes none."""
    wanted, buffers = variant.accepted.specialisation, variant.parameters.buffers
    chosen = [at for at, (name, _) in enumerate(buffers) if name in group]
    if len(chosen) < len(group) or not any(buffers[at][1].mutable for at in chosen):
        return None
    subject = f"{' and '.join(f'`{each}`' for each in group)} of `{wanted.kernel}` cannot be one array"
    if len({types.lane_type(buffers[at][1].target.parts[0]) for at in chosen}) > 1:
        raise Error(f"{subject}: they hold different types")
    if variant.parameters.layered.intersection(group):
        raise Error(f"{subject}: a view with a layout is never exported to work in place")
    numbers: dict[int, int] = {}
    shared = [
        form._replace(binding=numbers.setdefault(chosen[0] if at in chosen else at, len(numbers)))
        for at, form in enumerate(wanted.buffers)
    ]
    return replace(wanted, buffers=tuple(shared))
