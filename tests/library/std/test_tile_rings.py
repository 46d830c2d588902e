"""Rings whose loops skip steps or end early, against NumPy. The interpreter also reports whatever is left in flight."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import integers
from support.devices import DEVICES, GPUS

import cubec
from cubec import tile

HEAD = """use std::tile::{Ring, Same, Tile, accumulator};

fn add(ring: &mut Ring, sums: &mut impl Sized) { let (left, right) = ring.next(); sums.mma(left, right); }
fn add_all(mut ring: Ring, sums: &mut impl Sized, block: impl Sized, skipped: usize) {
    for (k, _) in block.walk().enumerate() { if k != skipped { add(&mut ring, sums); } }
}
fn ring_of<T>(region: impl Sized, a: &Tile<T>, b: &Tile<T>) -> Ring { region.walk().ring((a, b)) }
fn second_ring<T>(region: impl Sized, a: &Tile<T>, b: &Tile<T>) -> Option<Ring> {
    let (mut unused, used) = (ring_of(region, a, b), ring_of(region, a, b));
    unused.next();
    return Some(used);
}
fn add_some<T>(sums: &mut impl Sized, block: impl Sized, a: &Tile<T>, b: &Tile<T>, last: usize) -> usize {
    let mut ring = block.walk().ring((a, b));
    for (k, _) in block.walk().enumerate() { add(&mut ring, sums); if k == last { return k; } }
    99
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn main<T>(a: &Tile<T>, b: &Tile<T>, out: &mut Tile<f32>, orders: &Tensor<u32>) {"""
BLOCKS, STEPS = 3, 5
RUN, SKIP, IGNORE, BREAK, BREAK_AFTER, NEXT_BLOCK, BREAK_BLOCKS, RETURN, RETURN_AFTER, SKIP_BLOCK = range(10)
BY_ORDERS = f"""CHAINED
    'blocks: for (at, block) in out.walk().enumerate() {{
        WITHIN
        if cube_uniform(orders[at, 0]) == {SKIP_BLOCK} {{ continue; }}
        let mut sums = accumulator(a, b, block);
        for (k, _) in block.walk().enumerate() {{
            let order = cube_uniform(orders[at, k]);
            match order {{
                {SKIP} => continue,
                {BREAK} => break,
                {NEXT_BLOCK} => continue 'blocks,
                {BREAK_BLOCKS} => break 'blocks,
                {RETURN} => return,
                _ => {{}}
            }}
            let (left, right) = ring.next();
            if order == {IGNORE} {{ continue; }}
            sums.mma(left, right);
            if order == {BREAK_AFTER} {{ break; }}
            if order == {RETURN_AFTER} {{ return; }}
        }}
        sums.drain(out, Same);
    }}"""
UNWRITTEN = 12345


def kernel_of(body, is_chained):
    outer, inner = "let mut ring = out.walk().ring((a, b));", "let mut ring = block.walk().ring((a, b));"
    body = body.replace("CHAINED", outer * is_chained).replace("WITHIN", inner * (not is_chained))
    return cubec.compile(f"{HEAD} {body} }}").main


def steps_taken(orders):
    """For each block that is written, the steps that it sums."""
    written = {}
    for block, row in enumerate(orders):
        taken = []
        for step, order in enumerate(row):
            if order in (BREAK_BLOCKS, RETURN, RETURN_AFTER):
                return written
            taken += [step] * (order in (RUN, BREAK_AFTER))
            if order in (BREAK, BREAK_AFTER, NEXT_BLOCK, SKIP_BLOCK):
                break
        if order not in (NEXT_BLOCK, SKIP_BLOCK):
            written[block] = taken
    return written


class Problem:
    """One cube takes all the blocks. With `wide`, Hopper multiplies by wgmma."""

    def __init__(self, device, deliveries, stages, wide=False):
        self.size, units, dtype = (64, 128, "f2") if wide else (16, 32 if "mma" in device.features else 16, "f4")
        size, dtype = self.size, "f2" if "mma" in device.features else dtype
        self.a, self.b = integers(BLOCKS * size, STEPS * size, dtype=dtype), integers(STEPS * size, size, dtype=dtype)
        space = tile.Space(m=BLOCKS * size, n=size, k=STEPS * size)
        plan = tile.Launcher(space, [tile.cubes(m=size), tile.loop(k=size).in_ring(stages)], device, units, cubes=1)
        self.out = np.empty((BLOCKS * size, size), "f4")
        self.operands = [
            plan.arg(self.a).axes("m", "k").delivery(deliveries[0]).build(),
            plan.arg(self.b).axes("k", "n").delivery(deliveries[1]).build(),
            plan.arg(self.out).axes("m", "n").build(),
        ]

    def check(self, kernel, written, orders=((0,),)):
        self.out[:] = UNWRITTEN
        kernel(*self.operands, np.array(orders, "u4"))
        a = self.a.astype("f8").reshape(BLOCKS, self.size, STEPS, self.size)
        products = np.einsum("bmsk,skn->bsmn", a, self.b.astype("f8").reshape(STEPS, self.size, self.size))
        wanted = np.full((BLOCKS, self.size, self.size), UNWRITTEN, "f8")
        for block, steps in written.items():
            wanted[block] = products[block, list(steps)].sum(0)
        assert_array_equal(self.out.reshape(wanted.shape), wanted, f"with the orders {orders}")


def devices_for(arch, deliveries):
    names = GPUS if arch else [name for name in DEVICES if name != "interp"]
    needed = {{"tma": "tma", "async": "async_copy"}.get(each) for each in deliveries} - {None}
    found = [cubec.device("interp", arch=arch), *map(cubec.device, names)]
    return [device for device in found if needed <= set(device.features)]


def one_order(order, block, step):
    orders = np.full((BLOCKS, STEPS), RUN)
    orders[block, step * (order != SKIP_BLOCK)] = order
    return orders.tolist()


EVERY_ORDER = [one_order(*each) for each in product(range(10), range(BLOCKS), range(STEPS))]
SOME_ORDERS = [
    [[RUN, IGNORE, RUN, SKIP, RUN], [SKIP, SKIP, RUN, BREAK, RUN], [BREAK_AFTER, RUN, RUN, RUN, RUN]],
    [[SKIP_BLOCK, RUN, RUN, RUN, RUN], [RUN, RUN, RUN, RUN, BREAK], [RUN, RETURN_AFTER, RUN, RUN, RUN]],
    [[RUN, NEXT_BLOCK, RUN, RUN, RUN], [BREAK, RUN, RUN, RUN, RUN], [BREAK_BLOCKS, RUN, RUN, RUN, RUN]],
    [[RUN, RUN, RUN, RUN, BREAK_AFTER], [RETURN, RUN, RUN, RUN, RUN], [RUN, RUN, RUN, RUN, RUN]],
]


@pytest.mark.parametrize(
    "arch, deliveries, stages, wide, is_chained",
    [
        ("sm_90a", ("tma", "tma"), 4, True, True),
        ("sm_90a", ("tma", "tma"), 3, True, False),
        ("sm_90a", ("async", "tma"), 3, True, True),
        ("sm_90a", ("tma", "tma"), 1, False, True),
        ("sm_90a", ("tma", "tma"), 2, False, True),
        ("sm_90a", ("tma", "registers"), 2, False, False),
        ("sm_80", ("async", "async"), 3, False, True),
        (None, ("registers", "registers"), 2, False, True),
    ],
)
def test_a_ring_follows_any_way_through_its_loops(arch, deliveries, stages, wide, is_chained):
    kernel = kernel_of(BY_ORDERS, is_chained)
    for device in devices_for(arch, deliveries):
        if "wgmma" in device.features or not wide:
            problem = Problem(device, deliveries, stages, wide)
            for orders in SOME_ORDERS + EVERY_ORDER * (device.name in GPUS):
                problem.check(kernel, steps_taken(orders), orders)


def in_each_block(steps, after=""):
    return f"""CHAINED
        for (at, block) in out.walk().enumerate() {{
            WITHIN let mut sums = accumulator(a, b, block); {steps} sums.drain(out, Same);
        }} {after}"""


ADD = "add(&mut ring, &mut sums);"
FORMS = {
    "causal": (True, f"for _ in block.walk().take(at + 1) {{ {ADD} }}", lambda at: range(at + 1)),
    "while": (True, f"let mut k = 0; while k < 2 * at {{ {ADD} k += 1; }}", lambda at: range(2 * at)),
    "a range with a test": (True, f"for k in 0..9 {{ if k <= at {{ {ADD} }} }}", lambda at: range(at + 1)),
    "adapters": (True, f"for _ in block.walk().skip(at).step_by(2).rev() {{ {ADD} }}", lambda at: range(at, 5, 2)),
    "twice": (
        False,
        f"{ADD} for region in block.walk().take(2) {{ {ADD} }} for _ in block.walk() {{}} {ADD}",
        lambda at: [0, 0, 1, 2],
    ),
    "counted": (
        True,
        f"{ADD} for _ in block.walk().take(1) {{ {ADD} {ADD} }} for _ in block.walk().take(2) {{ {ADD} }}",
        lambda at: range(5),
    ),
    "unused": (False, "", lambda at: []),
    "passed by value": (True, "add_all(ring, &mut sums, block, at);", lambda at: {0, 1, 2, 3, 4} - {at}),
    "made for the whole walk, in a block": (
        False,
        f"let mut ring = ring_of(out, a, b); for _ in block.walk().skip(3) {{ {ADD} }}",
        lambda at: [3, 4],
    ),
    "returned in an option": (
        True,
        "let Some(mut own) = second_ring(block, a, b) else { return; }; add_all(own, &mut sums, block, 0);",
        lambda at: [1, 2, 3, 4],
    ),
    "left with a value": (
        True,
        "let last = add_some(&mut sums, block, a, b, at); add_all(ring_of(block, a, b), &mut sums, block, last);",
        lambda at: [*range(at + 1), *({0, 1, 2, 3, 4} - {at})],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_ring_gives_the_steps_of_each_form_of_loop(name):
    is_chained, steps, taken = FORMS[name]
    # Only some units reach the end of the kernel, which must not keep the ring from closing.
    kernel = kernel_of(in_each_block(steps, "if UNIT_POS > 0 { return; }"), is_chained)
    problems = [Problem(device, ("tma", "async"), 3) for device in devices_for("sm_90a", ("tma", "async"))]
    if name in ("returned in an option", "left with a value"):
        # These take rings and values out of scopes, and the interpreter runs no lowered code.
        problems += [Problem(device, ("registers",) * 2, 2) for device in devices_for(None, ())[1:2]]
    for problem in problems:
        problem.check(kernel, {at: taken(at) for at in range(BLOCKS)})


@pytest.mark.parametrize(
    "steps, words",
    [
        ("for _ in block.walk() { add_all(ring, &mut sums, block, 0); }", "make the ring inside the outer loop"),
        (f"for _ in block.walk().zip(block.walk().skip(1)) {{ {ADD} }}", "two places of one level"),
        (
            "fn again(ring: Ring) { again(ring); } for _ in block.walk() { again(ring); }",
            "calls itself",
        ),
        ("let pair = (ring_of(block, a, b), if at == 0 { return; });", "in a `let` of its own"),
    ],
)
def test_a_loop_that_a_ring_cannot_follow_is_refused(steps, words):
    with pytest.raises(cubec.CompileError, match=words):
        Problem(cubec.device("interp"), ("registers",) * 2, 2).check(kernel_of(in_each_block(steps), True), {})
