"""The code that an export or a typed module holds for a unit kernel's long launches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from cubec.compiler import pipeline
from cubec.compiler.check.modules import Program
from cubec.compiler.host import tailoring
from cubec.compiler.ir import nodes as ir
from cubec.compiler.specialisation import Alignment, BufferForm


class Tailored(NamedTuple):
    forms: tuple[BufferForm, ...]
    code: pipeline.Generated


def tailored(program: Program, accepted: pipeline.Accepted, plain: pipeline.Generated) -> list[Tailored]:
    """For aligned arrays and then for any, as far as each differs from what follows it."""
    result: list[Tailored] = []
    for each in long_launches(program, accepted):
        if (code := pipeline.generate(each)).source != (result[0].code if result else plain).source:
            result.insert(0, Tailored(each.specialisation.buffers, code))
    return result


def long_launches(program: Program, accepted: pipeline.Accepted) -> Iterator[pipeline.Accepted]:
    """The variants for any arrays, and for aligned ones."""
    wanted, plan = accepted.specialisation, accepted.plan
    for forms in dict.fromkeys([wanted.buffers, tuple(_forms(accepted))]):
        if forms != wanted.buffers or plan.prospects.coarsens:
            changed = replace(wanted, buffers=forms, coarsened=plan.prospects.coarsens, cube_shape=plan.cube_shape)
            yield pipeline.accept(program, accepted.target, changed)


def _forms(accepted: pipeline.Accepted) -> Iterator[BufferForm]:
    """With no arrays to look at, only a requirement can fix an extent."""
    prospects, shapes = accepted.plan.prospects, accepted.lowered.inputs.shapes
    for at, form in enumerate(accepted.specialisation.buffers):
        if prospects.aligned and form.dense:
            memory, shape = shapes[at]
            known = (each.value if isinstance(each, ir.Constant) else 0 for each in shape[:0:-1])
            form = form._replace(last_extents=tuple(takewhile(tailoring.is_short, known))[::-1])
            # Results often come in rows of three, and one array that does not fit would cost all their speed.
            if prospects.aligned[at] and (form.last_extents or not (prospects.fixed_axes[at] and memory.writable)):
                form = form._replace(alignment=Alignment.START.value, aligned_strides=True)
        yield form
