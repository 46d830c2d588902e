"""Finds what can start early or finish late in a block kernel's loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from cubec.compiler.blocks.facts import Facts
from cubec.compiler.blocks.tiles import Multiplication, Tile
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block

Plans = Mapping[blocks.Product, Multiplication]


class Chain(NamedTuple):
    """A loop's two wgmma products, with other work between them. The groups take turns at the tensor cores.

    If it `is_rotated`, the last starts together with the next round's first, and runs under that round's other work.
    """

    first: blocks.Product
    last: blocks.Product
    is_rotated: bool


def _is_regular(facts: Facts, loop: ir.Statement | None) -> bool:
    """Whether every round runs to its end, and the counter of a later round is easy to tell."""
    if not (isinstance(loop, ir.For) and isinstance(loop.step, ir.Constant)):
        return False
    return loop.step.value < 1 << 20 and element_of(loop.step).bits >= 32 and not facts.is_left_early(loop)


def can_run_ahead(facts: Facts, value: ir.Value) -> bool:
    """Whether a later round's value can be computed in this one."""
    loop = facts.parent[value]
    if not (isinstance(loop, ir.For) and _is_regular(facts, loop) and facts.is_pure(value)):
        return False
    changed = {each.variable for each in ir.walk(loop.body) if isinstance(each, ir.Write | ir.Declare)}

    def is_steady(node: ir.Statement) -> bool:
        if isinstance(node, ir.Read):
            return node.variable not in changed
        if isinstance(node, ir.Load):
            return node.memory.space != "local" and node.memory not in facts.written
        if isinstance(node, ir.Value) and is_block(node):
            return facts.is_pure(node)
        return isinstance(node, ir.Operation | blocks.BlockNumber)

    return all(map(is_steady, facts.round_slice(value)))


def transient(facts: Facts) -> list[blocks.BlockAccess]:
    """Where a later loop reads a buffer again, the cache should keep that. It can drop what the last pass moves."""
    accesses = [each for each in facts.statements if isinstance(each, blocks.BlockAccess) and facts.loops(each)]
    found: list[blocks.BlockAccess] = []
    for memory in dict.fromkeys(each.memory for each in accesses):
        passes = [
            facts.loops(each)[0] for each in accesses if isinstance(each, blocks.Gather) and each.memory is memory
        ]
        if len(set(passes)) > 1:
            last = [each for each in accesses if facts.loops(each)[0] is passes[-1]]
            found += [each for each in last if each.memory is memory or isinstance(each, blocks.Scatter)]
    return found


def _wgmmas(facts: Facts, plans: Plans, loop: ir.Statement | None) -> list[blocks.Product]:
    """The loop's products, if they are all wgmma and each runs once in every round."""
    found = [each for each in plans if loop in facts.loops(each)]
    is_plain = all(plans[each].engine == "wgmma" and facts.parent[each] is loop for each in found)
    return found if is_plain and isinstance(loop, ir.For) and not facts.is_left_early(loop) else []


def _outlasts_a_round(facts: Facts, tile: Tile | None, loop: ir.For) -> bool:
    if tile is None:
        return False
    # Units that fill a ring themselves need a stage for that, beside those of this round and the one before.
    fewest = {"stream": 2, "ahead": 3}.get(tile.filling)
    return (fewest is not None and tile.stages >= fewest) or loop not in facts.loops(tile.value)


def _uses_of_sums(facts: Facts, plan: Multiplication, loop: ir.For) -> list[ir.Statement]:
    """The loop's reads and writes of a variable from outside it that a product is made in."""
    if plan.destination is None or loop in facts.loops(facts.writers[plan.destination][0]):
        return []
    return [
        each
        for each in ir.walk(loop.body)
        if isinstance(each, ir.Read | ir.Write) and each.variable is plan.destination
    ]


def overlapping(facts: Facts, plans: Plans, loop: ir.Statement | None) -> list[blocks.Product]:
    """Where a loop only adds products of tiles in rings to variables, one batch of wgmma is always under way."""
    found = _wgmmas(facts, plans, loop)
    for product in found:
        assert isinstance(loop, ir.For)
        uses, addend = _uses_of_sums(facts, plans[product], loop), product.operands[-1]
        is_alone = (
            len(uses) == 2 and len(product.operands) == 3 and uses[0] is addend and facts.users[addend] == [product]
        )
        if not (is_alone and all(_outlasts_a_round(facts, tile, loop) for tile in plans[product].tiles)):
            return []
    return found


def chain(facts: Facts, plans: Plans, loop: ir.Statement | None, has_registers: bool, converts: bool) -> Chain | None:
    """`has_registers` says whether both products' operands and sums fit in them at once."""
    found = _wgmmas(facts, plans, loop)
    if len(found) != 2 or plans[found[1]].tiles[0] or not isinstance(loop, ir.For):
        return None
    (first, last), right = found, plans[found[1]].tiles[1]
    if not all(tile is None or tile.filling == "stream" for each in found for tile in plans[each].tiles):
        return None
    uses = _uses_of_sums(facts, plans[last], loop)
    is_between = (
        len(uses) == 2
        and isinstance(uses[0], ir.Read)
        and facts.parent[uses[0]] is loop
        and facts.place[first] < facts.place[uses[0]] < facts.place[last]
    )
    is_own = right is not None and right.users == [last] and facts.parent[right.value] is loop and right.stages > 1
    if has_registers and is_between and is_own and len(last.operands) == 3 and _is_regular(facts, loop):
        return Chain(first, last, True)
    # A group keeps its turn from the last to the next first, so nothing there may wait for the other groups.
    held = ir.walk([*loop.body[: facts.place[first]], *loop.body[facts.place[last] + 1 :]])
    # A ring of one stage refills only when every group has had its turn at the last product.
    refilled = right.value if right and right.stages == 1 else None
    is_alone = not converts and all(each is not refilled and _needs_no_barrier(facts, each) for each in held)
    return Chain(first, last, False) if is_alone else None


def _needs_no_barrier(facts: Facts, statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Access | blocks.BlockAccess):
        return statement.memory not in facts.written
    return not isinstance(statement, blocks.Reduce | blocks.Scan)
