"""One trace serves a class of calls, and launches what planning each of them afresh would."""

import gc
import inspect
import weakref
from random import Random

import pytest
from support.recorder import CARD, empty

import cubec
from cubec import layout, ops, tile
from cubec.compiler.host import python_printer
from cubec.runtime.launch.options import Options

SOURCE = """
    #[launch(over = (out.shape(0), out.lines()))]
    #[require(x.shape(0) >= out.shape(0) && (n - 1) / 3 < 20)]
    kernel fn strided(x: &Tensor<Line<f32>>, out: &mut Tensor<Line<f32>>, n: u32) { out[POS] = x[POS]; }
    #[launch(over = (out.shape(0), out.lines()))]
    kernel fn viewed(x: &View<Line<f32>, (usize, usize)>, out: &mut Tensor<Line<f32>>, n: u32) { out[POS] = x[POS]; }
    #[launch(units = y.lines())]
    kernel fn flat(x: &Array<Line<f32>>, y: &mut Array<Line<f32>>) { y[ABSOLUTE_POS] = x[ABSOLUTE_POS]; }
    kernel fn bare(y: &mut Array<f32>) { y[ABSOLUTE_POS] = 1.0; }
"""


@pytest.fixture
def traces(monkeypatch):
    made, compiled = [], python_printer.compiled
    monkeypatch.setattr(python_printer, "compiled", lambda *given: made.append(None) or compiled(*given))
    return made


def test_tile_operands_that_swap_their_alignments_keep_each_number_in_its_place(traces):
    kernel = cubec.compile("""
        use std::tile::Tile;
        #[launch(cubes = out.cubes(), cube_dim = out.units())]
        kernel fn shift(x: &Tile<f32>, by: (i32, i32), out: &mut Tile<f32>) {
            for block in out.walk() {
                for unit in block.walk() { out.write(unit.first(), x.read(unit.first()) * by.0 as f32 + by.1 as f32); }
            }
        }
    """).shift
    plan = tile.Launcher(tile.Space(m=64), [tile.cubes(m=64), tile.units(m=1)], CARD)
    aligned, odd = (plan.arg(empty(64, dtype="f32", skipped=each)).axes("m").build() for each in (0, 1))
    for x, out in [(aligned, odd), (odd, aligned)] * 3:
        kernel(x, (1000, 2000), out)
        assert [each for each in CARD.launches[-1][3:] if each in (1000, 2000)] == [1000, 2000]
    assert len(traces) == 2
    assert aligned in {aligned} and aligned != odd


def outcome(launch):
    CARD.launches.clear()
    try:
        launch()
    except cubec.LaunchError as error:
        return str(error)
    return list(CARD.launches)


@pytest.mark.parametrize("name", ["strided", "viewed"])
def test_random_calls_launch_what_an_untraced_plan_does(name, traces):
    random, kernel = Random(name), getattr(cubec.compile(SOURCE), name)
    blocks, kinds = [empty(24, 24, dtype="f32") for _ in range(2)], []

    def cut():
        starts, sizes = ([random.choice(each) for _ in range(2)] for each in ([0, 0, 4, 9], [0, 1, 3, 4, 4, 8, 8, 8]))
        part = random.choice(blocks)[starts[0] :, starts[1] :: random.choice([1, 1, 2])][: sizes[0], : sizes[1]]
        return part.T if random.random() < 0.2 else part

    for _ in range(1200):
        x, out, n = cut(), cut(), random.choice([0, 1, 5, 60, 61, -1, *range(2, 40)])
        x = out if random.random() < 0.1 else x
        if name == "viewed":
            x = cubec.view(x, layout.slice((0, random.choice([0, 1, 4])), out.shape))
        expected = outcome(lambda x=x, out=out, n=n: kernel._launcher.launch((x, out, n), {}, Options()))
        assert outcome(lambda x=x, out=out, n=n: kernel(x, out, n)) == expected
        kinds.append(type(expected))
    assert kinds.count(str) > 50 and kinds.count(list) > 3 * len(traces) > 0


def test_new_lengths_and_counts_need_no_new_trace(traces):
    k = cubec.compile(SOURCE)
    for length in range(1, 600):
        k.flat(empty(length, dtype="f32"), y := empty(length, dtype="f32"))
        k.bare.using(units=length)(y)
        assert CARD.launches[-1][2] == (-(-length // 256), 1, 1)
    # Lines of 1, 2 and 4, and the other kernel.
    assert len(traces) == 4


def test_attention_has_few_variants_for_all_lengths(traces):
    sources = set()
    for length in range(1, 4097, 37):
        CARD.launches.clear()
        ops.attention(*(empty(1, 2, length, 64) for _ in range(3)), True)
        sources |= {launch[1] for launch in CARD.launches}
    assert len(sources) <= 6 and len(traces) <= 6


def test_a_trace_keeps_no_array_alive():
    k, x, y = cubec.compile(SOURCE), empty(8, 8, dtype="f32"), empty(8, 8, dtype="f32")
    k.viewed(cubec.view(x, layout.slice(0, (8, 8))).T, y, 1)
    result = ops.softmax(x)
    kept = [weakref.ref(each.region.allocation) for each in (x, y, result)]
    gc.disable()
    try:
        del x, y, result
        assert not any(each() for each in kept)
    finally:
        gc.enable()


def test_a_kernel_is_an_ordinary_callable():
    kernel = cubec.compile(SOURCE).flat
    assert callable(kernel) and str(inspect.signature(kernel)) == "(*positional, **named)"
