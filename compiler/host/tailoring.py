"""What more is compiled in for a unit kernel's launch that is long enough to repay a variant of its own."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from cubec.compiler import abi
from cubec.compiler.host import buffers
from cubec.compiler.host.arrays import Buffer, Strided, contiguous_strides
from cubec.compiler.host.symbols import ALIGNMENT, pinned
from cubec.compiler.host.tracing import all_equal, all_of
from cubec.compiler.specialisation import Alignment, BufferForm
from cubec.compiler.targets import Target

# Twice what a GPU's processor runs at once, and what takes a CPU as long as a launch does.
UNITS_PER_PROCESSOR, UNITS_ON_A_CPU = 4096, 16_384
# Each extent up to this is a variant.
_LONGEST_FIXED_AXIS = 16


def is_large(units: int, target: Target) -> bool:
    return units >= (UNITS_ON_A_CPU if target.is_cpu else UNITS_PER_PROCESSOR * target.processors)


def tailored(
    forms: Sequence[BufferForm], arrays: Sequence[Buffer[Strided]], prospects: abi.Prospects, units: int,
    target: Target,
) -> tuple[tuple[BufferForm, ...], bool]:  # fmt: skip
    """The forms, and whether the units are coarsened."""
    coarsened = prospects.coarsens and bool(is_large(units, target))
    has_more = any(prospects.aligned) or any(prospects.fixed_axes)
    if not (has_more and (prospects.repeats or is_large(units, target))):
        return tuple(forms), coarsened
    result = []
    for form, array, aligned, axes in zip(forms, arrays, prospects.aligned, prospects.fixed_axes, strict=True):
        if form.dense and not form.reversed:
            form = form._replace(last_extents=_last_extents(array.items, axes))
            if aligned and array.region.address % ALIGNMENT == 0:
                rows = bool(_has_aligned_strides(array, form))
                form = form._replace(alignment=Alignment.START.value, aligned_strides=rows)
        result.append(form)
    return tuple(result), coarsened


def _last_extents(array: Strided, axes: int) -> tuple[int, ...]:
    for shape in (array.shape[-count:] for count in range(axes, 0, -1)):
        if all_of(_ends_in(array, shape), *map(is_short, shape)):
            return tuple(map(pinned, shape))
    return ()


def is_short(extent: int) -> bool:
    return (extent > 0) & (extent <= _LONGEST_FIXED_AXIS)


def _ends_in(array: Strided, extents: Sequence[int]) -> bool:
    strides = buffers.passed_strides(array)[-len(extents) - 1 :]
    return all_equal((*array.shape[-len(extents) :], *strides), (*extents, prod(extents), *contiguous_strides(extents)))


def _has_aligned_strides(array: Buffer[Strided], form: BufferForm) -> bool:
    """Of those that are not compiled in."""
    items = array.items
    strides = buffers.passed_strides(items)[: -len(form.last_extents) - 1] if array.is_tensor else ()
    return all_of(True, *(stride * items.dtype.size % ALIGNMENT == 0 for stride in strides))


def fits(array: Buffer[Strided], form: BufferForm) -> bool:
    """Whether an array has what a tailored form adds to its own."""
    return all_of(
        not form.last_extents or _ends_in(array.items, form.last_extents),
        not form.alignment or array.region.address % ALIGNMENT == 0,
        not form.aligned_strides or _has_aligned_strides(array, form),
    )
