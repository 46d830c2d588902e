"""Products over tiled storage and over operands that a kernel binds itself, and what delivers their stages."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import integers
from support.devices import GPUS
from support.paths import SUPPORT

import cubec
from cubec import layout, tile

KERNELS = cubec.load(SUPPORT / "tiles.cube")
LEVELS = [tile.cubes(m=64, n=128), tile.loop(k=64).in_ring(3)]


def devices(arch):
    return [cubec.device("interp", arch=arch), *map(cubec.device, GPUS)]


def stored(matrix, outer, inner):
    """Twice tiled, with NaN past its ends."""
    padding = [(0, -extent % size) for extent, size in zip(matrix.shape, outer, strict=True)]
    padded = np.pad(matrix, padding, constant_values=np.nan)
    shape = np.stack([np.floor_divide(padded.shape, outer), np.floor_divide(outer, inner), inner], 1).ravel()
    return np.ascontiguousarray(padded.reshape(shape).transpose(0, 3, 1, 4, 2, 5))


@pytest.mark.parametrize(
    "outer, inner, rows, delivery",
    [
        ((128, 128), (64, 64), 128, "tma"),
        ((128, 128), (64, 128), 100, "tma"),
        ((64, 128), (16, 64), 64, "tma"),
        ((64, 128), (8, 64), 100, "tma"),
        ((64, 64), (32, 32), 64, "tma"),
        ((128, 128), (16, 16), 100, "tma"),
        ((32, 128), (8, 8), 64, "tma"),
        ((256, 64), (128, 16), 64, "tma"),
        ((32, 32), (16, 16), 64, "async"),
        ((16, 16), (8, 8), 64, "async"),
        ((96, 64), (12, 32), 96, "async"),
    ],
)
def test_a_product_of_twice_tiled_operands(outer, inner, rows, delivery):
    a, b = integers(rows, 256).astype("f2"), integers(256, 128).astype("f2")
    for device in devices("sm_90a"):
        plan = tile.Launcher(tile.Space(m=rows, n=128, k=256), LEVELS, device, units=128)
        out = np.full_like(expected := stored(a @ b, outer, inner), np.nan)
        bound = [
            plan.arg(each).axes(*axes).tiled(*axes * 2).build()
            for each, axes in ((stored(a, outer, inner), "mk"), (stored(b, outer, inner), "kn"), (out, "mn"))
        ]
        assert bound[0].spec.delivery == delivery or "tma" not in device.features
        KERNELS.product(*bound)
        assert_array_equal(out, expected)


def test_channels_are_tiled_beside_a_merged_axis():
    x, out = integers(3, 2, 5, 4).astype("f4"), np.zeros((3, 5, 8), "f4")
    space = tile.Space(n=3, p=5, c=8).merged(m=["n", "p"])
    for device in devices("sm_80"):
        plan = tile.Launcher(space, [tile.cubes(m=4, c=4)], device, units=32)
        KERNELS.staged_copy(plan.arg(x).axes(*"ncp").tiled("c").build(), plan.arg(out).axes(*"npc").build())
        assert_array_equal(out, x.transpose(0, 2, 1, 3).reshape(out.shape))


def test_each_level_reads_the_stored_tile_that_it_matches():
    plan = tile.Launcher(
        tile.Space(m=128, n=128), [tile.cubes(m=64, n=64), tile.planes(m=16, n=32), tile.units(m=4, n=4)], "interp"
    )
    nested = np.empty((2, 2, 4, 2, 4, 8, 4, 4), "f4")
    assert plan.arg(nested).axes("m", "n").tiled(*"mnmnmn").build().spec.runs == (1, 2, 3)
    with_gaps = np.empty((2, 2, 4, 3, 4, 8, 4, 4), "f4")[:, :, :, :2]
    assert plan.arg(with_gaps).axes("m", "n").tiled(*"mnmnmn").build().spec.runs == (2, 3)


def test_tiles_nest_past_the_rank_of_a_tensor(device):
    x, out = np.arange(256, dtype="f4").reshape(1, 1, *[2, 1, 1, 2] * 4), np.zeros((16, 16), "f4")
    plan = tile.Launcher(tile.Space(m=16, n=16), [tile.cubes(m=8, n=16)], device, units=32)
    KERNELS.staged_copy(plan.arg(x).axes("m", "n").tiled(*"mn" * 8).build(), plan.arg(out).axes("m", "n").build())
    assert_array_equal(out, x.squeeze().transpose(0, 2, 4, 6, 1, 3, 5, 7).reshape(16, 16))


@pytest.mark.parametrize("arch, instruction", [("sm_90a", "cp.async.bulk.tensor"), ("sm_80", "cp.async.cg")])
@pytest.mark.parametrize("kind", ["plain", "shorter", "layout", "broadcast", "reversed"])
def test_an_unbound_operand_keeps_its_delivery_over_plain_memory(arch, instruction, kind):
    for device in devices(arch):
        a, b = integers(40 if kind == "shorter" else 100, 128).astype("f2"), integers(128, 128).astype("f2")
        left, right, out = device.tensor(a), device.tensor(b), device.zeros((100, 128), "f16")
        if kind == "layout":
            left, right = (cubec.view(each, layout.permuted(each.shape, (0, 1))) for each in (left, right))
        elif kind in ("broadcast", "reversed"):
            step, start = (0, 0) if kind == "broadcast" else (-128, 99 * 128)
            left, a = cubec.Tensor(left.region.arranged(a.shape, (step, 1), start)), a[::-1] if step else a[[0] * 100]
        plan = tile.Launcher(tile.Space(m=100, n=128, k=128), LEVELS, device, units=128)
        shapes = {"mk": (100, 128), "kn": (128, 128), "mn": (100, 128)}
        forms = [plan.unbound(shape, "f16").axes(*axes).build_spec() for axes, shape in shapes.items()]
        KERNELS.product_of_views(*forms, left, right, out)
        assert_array_equal(out, np.pad(a, [(0, 100 - len(a)), (0, 0)]) @ b)
        if device.name == "interp" and kind != "broadcast":
            source = KERNELS.product_of_views.emit(f"cuda:{arch}", *forms, left, right, out)
            loads = [line for line in source.splitlines() if instruction in line and ".global.shared" not in line]
            assert bool(loads) == (kind in ("plain", "shorter"))


SCRATCH = """
use std::tile::Tile;
#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn through<U>(form: &Tile<f32>, x: &Tile<f32>, v: &mut View<Line<U, 4>, (usize, usize)>, out: &mut Tile<f32>) {
    let mut scratch = form.over(*v);
    for block in out.walk() {
        scratch.at(block).copy_from(x);
        sync_cube();
        let mut stage = scratch.at(block).stage();
        stage.copy_from(&scratch);
        out.at(block).copy_from(&stage);
    }
}
"""


def test_an_unbound_operand_stages_what_was_written_and_ends_with_its_axes():
    kernel, x = cubec.compile(SCRATCH).through, integers(13, 32).astype("f4")
    for device in devices("sm_90a"):
        plan = tile.Launcher(tile.Space(m=13, n=32), [tile.cubes(m=16, n=32)], device, units=32)
        form, longer = plan.unbound(x.shape, "f32").axes("m", "n").build_spec(), device.zeros((20, 32), "f32")
        out = np.zeros_like(x)
        source, result = (plan.arg(each).axes("m", "n").build() for each in (x, out))
        kernel(form, source, longer, result)
        assert_array_equal(out, x)
        assert_array_equal(longer, np.pad(x, [(0, 7), (0, 0)]))
        with pytest.raises(cubec.CompileError, match="the view must hold the tile's type"):
            kernel(form, source, device.zeros((20, 32), "i32"), result)


def test_one_row_of_a_wider_array(device):
    wide, out = cubec.device(device).tensor(np.arange(64, dtype="f4").reshape(4, 16)), np.zeros((1, 8), "f4")
    plan = tile.Launcher(tile.Space(m=1, n=8), [tile.cubes(m=1, n=8)], device, units=32)
    row = cubec.Tensor(wide.region.arranged((1, 8), (16, 1), 16))
    KERNELS.staged_copy(*(plan.arg(each).axes("m", "n").build() for each in (row, out)))
    assert_array_equal(out[0], np.arange(16, 24))
