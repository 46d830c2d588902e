"""The report of `cubec build --explain`: what the compiler decided for a kernel."""

from __future__ import annotations

from collections import Counter
from itertools import zip_longest

from cubec.compiler import abi, limits, pipeline, types
from cubec.compiler.blocks.explain import Explainer, Row
from cubec.compiler.errors import counted
from cubec.compiler.ir import nodes as ir


@limits.with_large_stack
def explain(accepted: pipeline.Accepted) -> tuple[str, pipeline.Generated]:
    """Also gives the source that the report is about."""
    stages: dict[str, ir.Block] = {}
    generated, target = pipeline.generate(accepted, stages.__setitem__), accepted.target
    with pipeline.located(accepted.kernel.function.span):
        blocks = accepted.blocks and Explainer(accepted.blocks)
        units: list[Row] = [(counted(accepted.plan.units_per_cube, "unit"),)]
        sections = blocks.sections() if blocks else {"Cubes": units}
    offsets, total = abi.shared_offsets(ir.memories([*stages.values()][-1]), target.least_cell_bytes)
    sizes = Counter({"plane operations": generated.description.helper_shared_bytes})
    for memory in offsets:
        cell = max(types.size_of(memory.element), target.least_cell_bytes)
        sizes[blocks.use_of(memory) if blocks else f"`{memory.name}`"] += memory.length * cell
    total += generated.description.helper_shared_bytes
    sections[f"Shared memory: {total:,} of {target.shared_bytes:,} bytes"] = [
        (f"{size:,}".rjust(len(f"{total:,}")), use) for use, size in sizes.most_common() if size
    ] or [("none",)]
    title = f"{pipeline.summary(accepted)}, for {' '.join(filter(None, (target.name, target.arch)))}\n"
    return title + "".join(section(name, rows) for name, rows in sections.items() if rows), generated


def section(title: str, rows: list[Row]) -> str:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return f"\n{title}\n" + "".join(f"  {line}\n" for line in lines)
