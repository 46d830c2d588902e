"""Finds what a unit kernel would gain from being compiled for more of a launch, so that no variant is made in vain."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from cubec.compiler import abi, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.static import repeats, static_values
from cubec.compiler.passes.merging import WIDEST_BYTES


def prospects(
    body: ir.Block, shapes: Sequence[tuple[ir.Memory, tuple[ir.Value, ...]]], may_coarsen: bool
) -> abi.Prospects:
    """From the lowered body. `shapes` has each array argument's memory, and its extents if it is a tensor."""
    statements, static = list(ir.walk(body)), static_values(body)
    is_long = repeats(body)
    coarsens = may_coarsen and not is_long
    indices: dict[ir.Value, set[ir.Value]] = defaultdict(set)
    narrow: dict[ir.Memory, list[ir.Load | ir.Store]] = defaultdict(list)
    for each in statements:
        if isinstance(each, ir.Operation) and each.operation == "lt":
            indices[each.operands[1]].add(each.operands[0])
        elif isinstance(each, ir.Load | ir.Store) and types.size_of(each.type) < WIDEST_BYTES:
            narrow[each.memory].append(each)
    stepped = {each for each, counters in static.items() if counters}
    for each in statements:
        if isinstance(each, ir.Operation) and not stepped.isdisjoint(each.operands):
            stepped.add(each)

    def has_fields(extent: ir.Value) -> bool:
        """Whether an axis is read as a struct would be."""
        own = indices[extent]
        is_static = all(isinstance(each, ir.Constant) or each in static for each in own)
        return isinstance(extent, ir.Constant) or (is_static and (len(own) > 1 or any(each in stepped for each in own)))

    def has_neighbours(accesses: list[ir.Load | ir.Store]) -> bool:
        scalars = [each for each in accesses if isinstance(each.type, types.Scalar)]
        return len(scalars) > len(set(map(type, scalars))) or any(each.index in stepped for each in scalars)

    aligned = [bool(narrow[memory]) and (coarsens or has_neighbours(narrow[memory])) for memory, _ in shapes]
    fixed = [len(list(takewhile(has_fields, shape[:0:-1]))) for _, shape in shapes]
    return abi.Prospects(tuple(aligned), tuple(fixed), coarsens, is_long)
