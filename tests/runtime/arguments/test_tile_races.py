"""No two workers write one element of a tile operand, and none reads what another writes through other labels."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import integers

import cubec
from cubec import tile
from cubec.runtime.arguments.tile.writes import writes_of

KERNELS = cubec.compile("""
use std::tile::{Map, Point, Same, Sum, Tile, accumulator};

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn copy(x: &Tile<f32>, out: &mut Tile<f32>) { for block in out.walk() { out.at(block).copy_from(x); } }

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn sums(x: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() { out.at(block).reduce_from(x, Sum, Same); }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn inner_sums(x: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() { for part in block.walk() { out.at(part).reduce_from(x, Sum, Same); } }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn written_sums(x: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() {
        for row in block.walk() { out.write(row.first(), x.at(row).reduce(Sum, Same)); }
    }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn staged_sums(x: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() {
        let mut stage = out.at(block).stage();
        for part in block.walk() { stage.at(part).reduce_from(x, Sum, Same); }
        sync_cube();
        out.at(block).copy_from(&stage);
    }
}

/// The cube that has the largest value of a row writes where that lies.
#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn places(x: &Tile<f32>, largest: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() {
        let mut best = block.first().detached();
        for cell in block.walk() { if x.read(cell.first()) > x.read(best) { best = cell.first().detached(); } }
        if x.read(best) == largest.read(best) && UNIT_POS == 0 { out.write(best, best.get("k") as f32); }
    }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn places_in_a_loop(x: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() {
        let mut best = block.first();
        for cell in block.walk() { if x.read(cell.first()) > x.read(best) { best = cell.first(); } }
        if UNIT_POS == 0 { out.write(best, best.get("k") as f32); }
    }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn product_by_steps(a: &Tile<f32>, b: &Tile<f32>, out: &mut Tile<f32>, comptime adds: bool) {
    for block in out.walk() {
        let mut ring = block.walk().ring((a, b));
        for step in block.walk() {
            let (mut sums, (left, right)) = (accumulator(a, b, step), ring.next());
            sums.mma(left, right);
            sums.drain(out, comptime if adds { Plus { other: *out } } else { Same });
        }
    }
}

struct Plus { other: Tile<f32> }

impl Map for Plus {
    fn apply<V>(&self, value: V, at: Point) -> V { value + self.other.read(at) }
}

struct Times { other: Tile<f32> }

impl Map for Times {
    fn apply<V>(&self, value: V, at: Point) -> V { value * self.other.read(at) }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn times(x: &Tile<f32>, y: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() { out.at(block).map_from(x, Times { other: *y }); }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn times_with_no_walk(x: &Tile<f32>, y: &Tile<f32>, out: &mut Tile<f32>) {
    out.map_from(x, Times { other: *y });
}

#[launch(cubes = x.cubes(), cube_dim = x.units())]
kernel fn copy_over(x: &Tile<f32>, form: &Tile<f32>, out: &mut View<Line<f32, 1>, usize>) {
    for block in x.walk() { form.over(*out).at(block).copy_from(x); }
}

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn product(a: &Tile<f32>, b: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() {
        let (mut sums, mut ring) = (accumulator(a, b, block), block.walk().ring((a, b)));
        for _ in block.walk() {
            let (left, right) = ring.next();
            sums.mma(left, right);
        }
        sums.drain(out, Same);
    }
}
""")
M, K = tile.axis("m"), tile.axis("k")
OVERWRITES = "overwrite the others"
# Each gives a worker 16 positions of k.
SUMS = {
    "cubes": ("sums", [tile.cubes(m=2, k=16)]),
    "planes": ("inner_sums", [tile.cubes(m=2), tile.planes(k=16)]),
    "units": ("inner_sums", [tile.cubes(m=2), tile.units(m=1, k=16)]),
    "write by cubes": ("written_sums", [tile.cubes(m=2, k=16), tile.units(m=1)]),
    "write by units": ("written_sums", [tile.cubes(m=2), tile.units(m=1, k=16)]),
    "stage by cubes": ("staged_sums", [tile.cubes(m=2, k=16), tile.units(m=1)]),
    "stage by units": ("staged_sums", [tile.cubes(m=2), tile.units(m=1, k=16)]),
}


def row_sums(device, how, x, out, *coordinates):
    kernel, levels = SUMS[how]
    plan = tile.Launcher(tile.Space(m=x.shape[0], k=x.shape[1]).dynamic("k"), levels, device)
    getattr(KERNELS, kernel)(plan.arg(x).axes("m", "k").build(), plan.arg(out).gathered(*coordinates).build())


@pytest.mark.parametrize("how", SUMS)
@pytest.mark.in_turn
def test_a_sum_over_a_dynamic_axis_runs_only_where_one_worker_has_it_all(device, how):
    gpu = cubec.device(device)
    short, long, out = integers(4, 12), integers(4, 20), gpu.zeros(4, "f32")
    for _ in range(2):
        row_sums(gpu, how, gpu.tensor(short), out, M)
        with pytest.raises(cubec.CompileError, match=OVERWRITES):
            row_sums(gpu, how, gpu.tensor(long), out, M)
        assert_array_equal(out.numpy(), short.sum(1))


@pytest.mark.parametrize("how", [how for how in SUMS if "stage" not in how])
@pytest.mark.in_turn
def test_a_sum_is_split_by_a_divisor_that_matches_the_workers(device, how):
    x, parts = integers(4, 40), np.zeros((4, 3), "f4")
    row_sums(device, how, x, parts, M, K // 16)
    assert_array_equal(parts, np.add.reduceat(x, [0, 16, 32], 1))
    for divisor in 32, 24:
        with pytest.raises(cubec.CompileError, match="divide the axis"):
            row_sums(device, how, x, parts, M, K // divisor)


def test_the_steps_of_a_loop_do_not_overwrite_each_others_sums():
    def sums(x, out, *coordinates):
        plan = tile.Launcher(tile.Space(m=4, k=x.shape[1]).dynamic("k"), [tile.cubes(m=2), tile.loop(k=16)], "interp")
        KERNELS.inner_sums(plan.arg(x).axes("m", "k").build(), plan.arg(out).gathered(*coordinates).build())
        return out

    x = integers(4, 32)
    assert_array_equal(sums(x[:, :16], np.zeros(4, "f4"), M), x[:, :16].sum(1))
    assert_array_equal(sums(x, np.zeros((4, 2), "f4"), M, K // 16).sum(1), x.sum(1))
    with pytest.raises(cubec.CompileError, match="each step would overwrite"):
        sums(x, np.zeros(4, "f4"), M)


def test_the_steps_of_a_product_drain_to_one_place_only_through_a_map():
    plan = tile.Launcher(tile.Space(m=16, n=16, k=32), [tile.cubes(m=16), tile.loop(k=16)], "interp", 16)
    a, b, out = integers(16, 32), integers(32, 16), np.zeros((16, 16), "f4")
    operands = [plan.arg(each).axes(*axes).build() for each, axes in [(a, "mk"), (b, "kn"), (out, "mn")]]
    with pytest.raises(cubec.CompileError, match="each step would overwrite"):
        KERNELS.product_by_steps(*operands, False)
    KERNELS.product_by_steps(*operands, True)
    assert_array_equal(out, a @ b)


def test_a_kernel_picks_its_own_writer_with_a_detached_point(device):
    x, out = np.random.default_rng(0).permutation(48).astype("f4").reshape(4, 12), np.zeros(4, "f4")
    plan = tile.Launcher(tile.Space(m=4, k=12), [tile.cubes(m=1, k=5), tile.units(k=1)], device, units=1)
    source, largest, places = (plan.arg(each).axes(*"mk"[: each.ndim]).build() for each in (x, x.max(1), out))
    KERNELS.places(source, largest, places)
    assert_array_equal(out, x.argmax(1))


def test_one_variable_holds_the_points_of_a_region_and_of_its_loop():
    def places(level):
        plan, out = tile.Launcher(tile.Space(m=4, k=12), [level, tile.loop(k=1)], "interp", 2), np.zeros(4, "f4")
        KERNELS.places_in_a_loop(plan.arg(x).axes("m", "k").build(), plan.arg(out).axes("m").build())
        return out

    x = integers(4, 12)
    assert_array_equal(places(tile.cubes(m=1)), x.argmax(1))
    with pytest.raises(cubec.CompileError, match=r"point\.detached\(\)"):
        places(tile.cubes(m=1, k=4))


def test_points_of_two_levels_in_one_variable_get_advice():
    mixed = cubec.compile("""use std::tile::Tile;
        #[launch(cubes = x.cubes(), cube_dim = x.units())]
        kernel fn mixed(x: &Tile<f32>) {
            for block in x.walk() { let mut at = block.first(); for cell in block.walk() { at = cell.first(); } }
        }""").mixed
    plan = tile.Launcher(tile.Space(m=4), [tile.cubes(m=2), tile.units(m=1)], "interp")
    with pytest.raises(cubec.CompileError, match=r"different levels.*detached"):
        mixed(plan.arg(integers(4)).axes("m").build())


def test_a_region_is_not_reduced_into_several_parts():
    with pytest.raises(cubec.CompileError, match="repeat an element within this region"):
        row_sums("interp", "cubes", integers(4, 40), np.zeros((4, 5), "f4"), M, K // 8)


@pytest.mark.parametrize("k", [1, 20, 72])
@pytest.mark.in_turn
def test_a_product_is_split_along_its_sum(device, k):
    a, b, parts = integers(16, k), integers(k, 16), np.zeros((-(-k // 32), 16, 16), "f4")
    levels = [tile.cubes(m=16, n=16, k=32), tile.loop(k=16)]
    plan = tile.Launcher(tile.Space(m=16, n=16, k=k).dynamic(), levels, device, units=16)
    operands = plan.arg(a).axes("m", "k").build(), plan.arg(b).axes("k", "n").build()
    KERNELS.product(*operands, plan.arg(parts).gathered(K // 32, M, "n").build())
    assert_array_equal(parts.sum(0), a @ b)
    if k > 32:
        with pytest.raises(cubec.CompileError, match=OVERWRITES):
            KERNELS.product(*operands, plan.arg(parts[0]).axes("m", "n").build())


def test_a_part_of_a_merged_axis_is_reduced_where_a_tile_is_one_row():
    def sums(size, kept, **options):
        space, out = tile.Space(m=4, k=8).merged(all=["m", "k"]).dynamic(), np.zeros(x.shape["mk".index(kept)], "f4")
        plan = tile.Launcher(space, [tile.cubes(all=size)], "interp", **options)
        KERNELS.sums(plan.arg(x).axes("m", "k").build(), plan.arg(out).axes(kept).build())
        return out

    x = integers(4, 8)
    assert_array_equal(sums(8, "m"), x.sum(1))
    for options in {}, {"cubes": 1}:
        with pytest.raises(cubec.CompileError, match=OVERWRITES):
            sums(4, "m", **options)
    with pytest.raises(cubec.LaunchError, match="repeat an element along `all`"):
        sums(8, "k")


def test_a_map_may_differ_along_any_axis():
    plan = tile.Launcher(tile.Space(m=4, k=8).dynamic(), [tile.cubes(k=4)], "interp")
    x, out = (plan.arg(np.ones(4, "f4")).axes("m").build() for _ in range(2))
    y = plan.arg(np.ones((4, 8), "f4")).axes("m", "k").build()
    with pytest.raises(cubec.CompileError, match=OVERWRITES):
        KERNELS.times(x, y, out)
    with pytest.raises(cubec.CompileError, match="every cube would write all"):
        KERNELS.times_with_no_walk(y, y, y)


def test_a_written_projection_must_not_repeat_an_element(device):
    plan = tile.Launcher(tile.Space(m=8, k=8), [tile.cubes(m=4, k=4)], device)
    x, out = np.arange(64, dtype="f4").reshape(8, 8), np.zeros(64, "f4")
    source = plan.arg(x).axes("m", "k").build()
    KERNELS.copy(source, plan.arg(out).gathered(M + 8 * K).build())
    for repeating in M + K, 7 * M + K, (8 * M + K + 1) // 2:
        with pytest.raises(cubec.LaunchError, match=r"`out` is written.* can repeat an element along .*`k`"):
            KERNELS.copy(source, plan.arg(out).gathered(repeating).build())
    with pytest.raises(cubec.CompileError, match=OVERWRITES):
        KERNELS.copy_over(source, plan.unbound([64], "f32").gathered(M + K).vectorize(1).build_spec(), out)
    with pytest.raises(cubec.LaunchError, match="`out` repeats an element"):
        KERNELS.copy(source, plan.arg(cubec.view(out, cubec.layout.strided((8, 8), (1, 1)))).axes("m", "k").build())
    assert_array_equal(out, x.T.ravel())


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.in_turn
def test_one_buffer_works_in_place_only_under_the_same_labels(device, on_host):
    gpu, values = cubec.device(device), integers(8, 8)
    plan = tile.Launcher(tile.Space(m=8, k=8), [tile.cubes(m=4, k=4)], gpu)
    x, other = (values.copy() if on_host else gpu.tensor(values) for _ in range(2))
    out, same = plan.arg(x).axes("m", "k").build(), plan.arg(x).gathered(M, K).build()
    started = plan.arg(other)
    for arg in started.axes("k", "m"), started.gathered(7 - M, K), started.gathered(M + 1, K):
        source = arg.build()
        # The second launch is a replay, and must not make the third one.
        for _ in range(2):
            KERNELS.copy(source, out)
        with pytest.raises(cubec.LaunchError, match=r"writes `out` as \(m, k\), and `x` is the same array as"):
            KERNELS.copy(source.rebound(x), out)
    with pytest.raises(cubec.LaunchError, match="same array as"):
        KERNELS.copy(plan.arg(x.T).axes("m", "k").in_stride_order().build(), out)
    KERNELS.copy(started.axes("m", "k").build(), out)
    KERNELS.times(same, same, out)
    assert_array_equal(x if on_host else x.numpy(), values**2)


def random_operand(random):
    def pick(*options):
        return options[random.integers(len(options))]

    extents = {name: pick(1, 2, 4, 6, 8, 12) for name in "ijk"}
    space, names, cut = tile.Space(**extents), [*"ijk"], "ijk"
    if random.random() < 0.3:
        space, names, cut = space.merged(m=["j", "k"]), [*"ijkm"], "im"
    takers = pick([tile.cubes], [tile.cubes, tile.units], [tile.cubes, tile.loop, tile.units], [tile.loop, tile.planes])
    levels = [taker(**{name: pick(1, 2, 3, 4, 8) for name in cut if random.random() < 0.6}) for taker in takers]
    projections = [
        (sum(pick(1, 1, 1, -1, 2, 3, 8, 12) * tile.axis(pick(*names)) for _ in range(pick(1, 1, 2))) + pick(0, 0, 0, 3))
        // pick(1, 1, 1, 2, 4)
        for _ in range(pick(1, 2, 3, 3))
    ]
    plan = tile.Launcher(space.dynamic() if pick(0, 1) else space, levels, "interp", units=32)
    return plan.unbound([8] * len(projections), "f32").gathered(*projections).build_spec().spec


def count(*keys):
    """Of the different positions, where each key is a list of numbers for every position."""
    return np.unique(np.stack([*itertools.chain(*keys)]), axis=1).shape[1]


def test_what_is_allowed_gives_each_element_one_worker():
    allowed = split = 0
    for seed in range(600):
        derivation = random_operand(np.random.default_rng(seed))
        (writes, _), space = writes_of(derivation), derivation.space
        at = dict(zip("ijk", np.indices([space.named[name].extent for name in "ijk"]).reshape(3, -1), strict=True))
        at["m"] = at["j"] * space.named["k"].extent + at["k"]
        projections, nowhere = [each.projection for each in derivation.dimensions], 0 * at["i"]
        elements = [sum((at[name] * by for name, by in p.terms), nowhere + p.offset) // p.divisor for p in projections]
        within, workers, regions = dict(at), [], [nowhere]
        for depth, cut in enumerate(derivation.plan.cuts):
            for name in cut.axes:
                number, within[name] = divmod(within[name], cut.window[name])
                regions.append(number)
                workers += [number] * (cut.taker != "loop")
            if min(writes.shared_from) <= depth:
                break
            assert count(elements, workers) == count(elements), seed
            if min(writes.looped_from) > depth:
                assert count(elements, regions) == count(elements), seed
            allowed += bool(workers)
            single = [axis.name for axis, first in zip(space.axes, writes.single_from, strict=False) if first <= depth]
            split += bool(single)
            if all(first <= depth for place, first in enumerate(writes.single_from) if writes.repeated >> place & 1):
                distinct = [at[name] for name in derivation.stepped if name not in single]
                assert count(regions, elements) == count(regions, distinct) == count(regions, elements, distinct), seed
    assert min(allowed, split) >= 50
