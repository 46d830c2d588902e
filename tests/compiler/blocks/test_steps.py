"""What `Steps` claims of random integer arithmetic on positions, against the values."""

from functools import cache
from random import Random

import pytest

from cubec.compiler import arithmetic, types
from cubec.compiler.blocks.indices import smallest
from cubec.compiler.blocks.steps import Steps, last_block
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import element_of, is_block, shape_of
from cubec.compiler.ir.simplifying import SimplifyingBuilder

INTEGERS = types.U32, types.U32, types.I32, types.U64, types.I64
NUMBERS = 0, 1, 2, 3, 4, 6, 7, 8, 12, 15, 16, 23, 24, 48, 96, -1, -8, -24, -48, 2**31 - 1, 2**31, 2**32 - 16
NAMES = *("add", "sub", "div", "rem") * 2, "mul", "and", "shr", "shl", "div_floor", "mod_floor", "min", "max"
LENGTH = 24


def arithmetic_on_positions(random, size):
    """Its values, from a block's number on."""
    build, number = SimplifyingBuilder(), blocks.BlockNumber(types.U32, 0)
    origin = build.apply("mul", number, size)
    iota = blocks.Iota(types.Block(types.U32, 1, LENGTH), None)
    values = [number, origin, smallest(build, "add", types.U32, origin, iota)]
    for _ in range(5):
        first, kind = random.choice(values[-2:]), random.randrange(8)
        element = element_of(first)
        others = [each for each in values if element_of(each) is element]
        second = random.choice(others) if random.randrange(4) == 0 else build.constant(element, random.choice(NUMBERS))
        if kind == 0:
            values.append(smallest(build, "cast", random.choice(INTEGERS), first))
        elif kind == 1:
            test = smallest(
                build, random.choice(["lt", "le", "gt", "ge"]), types.BOOL, *random.sample([first, second], 2)
            )
            values.append(smallest(build, "select", element, test, *random.choices([*others, second], k=2)))
        else:
            values.append(smallest(build, random.choice(NAMES), element, first, second))
    return values


def evaluator(number):
    @cache
    def row(value):
        match value:
            case ir.Constant():
                return [value.value] * LENGTH
            case blocks.BlockNumber():
                return [number] * LENGTH
            case blocks.Iota():
                return list(range(LENGTH))
        name, kinds = value.operation, (element_of(value), element_of(value.operands[-1]))
        return [arithmetic.apply(name, *kinds, each) for each in zip(*map(row, value.operands), strict=True)]

    return row


@pytest.mark.parametrize("size", [8, 24, 48, 64])
def test_steps_factors_and_bounds_hold(size):
    random, last, only_in_groups = Random(size), last_block(32, size), 0
    for _ in range(100):
        values, steps = arithmetic_on_positions(random, size), Steps({}, {}, (size,))
        for row in map(evaluator, (0, 1, random.randrange(last), last)):
            for value in filter(is_block, values):
                found, (low, high) = row(value), steps.bounds(value)
                assert low <= min(found) and max(found) <= high
                for group in None, 2, 8, 16, shape_of(value)[1]:
                    step, factor = steps.step(value, 1, group), steps.factor(value, 1, group)
                    only_in_groups += step is not None and steps.step(value, 1) is None
                    for start in range(0, LENGTH, group or LENGTH):
                        first, *rest = found[start:][:group]
                        assert (first % factor if factor else first) == 0
                        for at, each in enumerate(rest if step is not None else (), 1):
                            assert each == arithmetic.wrap(element_of(value), first + step * at)
    assert only_in_groups > 200
