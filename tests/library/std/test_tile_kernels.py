"""Kernels over tile operands against NumPy. The interpreter also reports any unchecked access that leaves a buffer."""

import copy
import pickle
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.contractions import integers
from support.devices import GPUS
from support.paths import EXAMPLES, SUPPORT

import cubec
from cubec import ops, tile
from cubec.cli import main
from cubec.compiler.check import tiles
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.views import library_type
from cubec.compiler.targets import default_target
from cubec.compiler.types import U32, Array, Known

KERNELS = cubec.load(SUPPORT / "tiles.cube")
EXAMPLE = EXAMPLES / "linear_gelu/linear_gelu.cube"


def devices(arch=None):
    return [cubec.device("interp", arch=arch), *map(cubec.device, GPUS)]


def test_a_convolution_is_a_gathered_sum(device):
    plan, out = tile.Launcher(tile.Space(p=3, r=3), [tile.cubes(p=2)], device, units=2), np.zeros(3, "f4")
    x = plan.arg(np.arange(1, 6, dtype="f4")).gathered(2 * tile.axis("p") + "r" - 1).build()
    weights = plan.arg(np.array([1, 10, 100], "f4")).axes("r").build()
    KERNELS.weighted_sums(x, weights, plan.arg(out).axes("p").build())
    assert out.tolist() == [210, 432, 54]


def test_an_operand_that_cannot_overhang_has_no_bounds_test():
    plan = tile.Launcher(tile.Space(m=200, n=256, k=512), [tile.cubes(m=64, n=64), tile.loop(k=16)], "interp")
    shapes = {"mk": (200, 512), "kn": (512, 256), "mn": (200, 256)}
    source = KERNELS.product.emit(
        "opencl", *(plan.arg(np.empty(each, "f4")).axes(*axes).build() for axes, each in shapes.items())
    )
    assert set(re.findall(r"\b(a|b|out)\w*_shape\w*", source)) == {"a", "out"}


@pytest.mark.parametrize(
    "level", [tile.planes(row=1), tile.units(row=1), tile.loop(row=1)], ids=lambda each: each.taker
)
@pytest.mark.in_turn
def test_rows_are_reduced_by_whoever_has_them(device, level):
    x = np.random.default_rng(0).normal(-50, 4, (7, 44)).astype("f4")
    space, out = tile.Space(row=7, column=44).dynamic(), np.zeros_like(x)
    plan = tile.Launcher(space, [tile.cubes(row=2), level], device, units=6 if level.taker == "loop" else None)
    KERNELS.softmax(*(plan.arg(each).axes("row", "column").build() for each in (x, out)))
    powers = np.exp(x.astype("f8"))
    assert_allclose(out, powers / powers.sum(1, keepdims=True), rtol=2e-5)


def multiply(plan, a, b, dtype="f2", deliveries=(None, None)):
    """`b` may be an operand already."""
    out = np.full((a.shape[0], plan.space.named["n"].extent), 99, dtype)
    started = [plan.arg(a).axes("m", "k"), b if isinstance(b, tile.Arg) else plan.arg(b).axes("k", "n")]
    operands = [(each.delivery(how) if how else each) for each, how in zip(started, deliveries, strict=True)]
    KERNELS.product(*(each.in_stride_order().build() for each in operands), plan.arg(out).axes("m", "n").build())
    return out


@pytest.mark.parametrize(
    "arch, dtype, orders, deliveries, depth, stages",
    [
        ("sm_90a", "f2", "FF", ("tma", "tma"), 128, 3),
        ("sm_90a", "f2", "CC", ("async", "registers"), 64, 4),
        ("sm_90a", "f4", "CC", ("tma", "async"), 8, 1),
        ("sm_80", "f2", "CC", ("async", "async"), 32, 3),
        ("gfx942", "f2", "CC", ("registers", "registers"), 32, 2),
    ],
)
def test_one_kernel_takes_every_delivery(arch, dtype, orders, deliveries, depth, stages):
    k = depth * stages + 8
    a, b = (
        integers(72 if stages > 1 else 24, k, dtype=dtype).copy(orders[0]),
        integers(k, 56, dtype=dtype).copy(orders[1]),
    )
    for device in devices(arch):
        if "tma" in device.features or "tma" not in deliveries:
            levels = [tile.cubes(m=64, n=64), tile.loop(k=depth).in_ring(stages)]
            plan = tile.Launcher(tile.Space(m=len(a), n=56, k=k), levels, device, units=128, cubes=1)
            assert_array_equal(multiply(plan, a, b, dtype, deliveries), a @ b)


@pytest.mark.parametrize(
    "arch, sizes, levels",
    [
        (None, (32, 16, 16), [tile.cubes(m=16)]),
        (None, (40, 12, 24), [tile.cubes(m=16, n=16), tile.loop(k=16)]),
        ("sm_80", (24, 40, 16), [tile.cubes(m=16, n=16)]),
        ("sm_90a", (128, 64, 64), [tile.cubes(m=64)]),
    ],
)
def test_a_stage_may_be_larger_than_the_region_of_the_sums(arch, sizes, levels):
    m, n, k = sizes
    a, b = integers(m, k, dtype="f2"), integers(k, n, dtype="f2")
    for device in devices(arch):
        units, out = 128 if m == 128 else 32 if "mma" in device.features else 16, np.zeros((m, n), "f2")
        if m < 128 or device.target.shared_bytes > 64 << 10:
            plan = tile.Launcher(tile.Space(m=m, n=n, k=k), levels, device, units)
            labelled = (a, "mk"), (b, "kn"), (out, "mn")
            KERNELS.product_of_wholes(*(plan.arg(each).axes(*axes).build() for each, axes in labelled))
            assert_array_equal(out, a @ b)


def test_a_region_may_overhang_the_stage_that_it_is_copied_from():
    plan, x = tile.Launcher(tile.Space(m=6, n=12), [tile.cubes(m=4, n=8)], "interp", 8), integers(6, 12)
    out = np.zeros_like(x)
    KERNELS.copy_of_whole.using(debug=True)(*(plan.arg(each).axes("m", "n").build() for each in (x, out)))
    assert_array_equal(out, x)


STEP = "let (left, right) = ring.next(); sums.mma(left, right);"


@pytest.mark.parametrize(
    "body, error, words",
    [
        ("let (left, right) = ring.next(); sums.mma(right, left);", cubec.CompileError, "in the order"),
        ("sums.mma(a.at(block).stage(), b.at(block).stage());", cubec.CompileError, "several steps of the loop"),
        ("a.at(block).stage().copy_from(&ring.next().0);", cubec.CompileError, "only a part of the region"),
        ("let whole = ring.next().0.at(block).reduce(Sum, Same);", cubec.CompileError, "only a part of the region"),
        (f"for _ in 0..3 {{ {STEP} }}", cubec.KernelError, "another region than the sums"),
        (
            "let s = a.at(block).stage(); for other in a.walk() { s.at(other).copy_from(a); }",
            cubec.KernelError,
            "made for another region",
        ),
        ("for _ in 0..3 { ring.next(); }", cubec.KernelError, "one stage for each region"),
    ],
)
def test_a_stage_that_does_not_fit_its_use_is_refused(body, error, words):
    kernel = cubec.compile(f"""use std::tile::{{Same, Sum, Tile, accumulator}};
        #[launch(cubes = a.cubes(), cube_dim = a.units())]
        kernel fn misuse(a: &Tile<f32>, b: &Tile<f32>) {{
            let mut ring = a.walk().ring((a, b));
            for block in a.walk() {{ let mut sums = accumulator(a, b, block); {body} }}
        }}""").misuse
    plan = tile.Launcher(tile.Space(m=32, n=16, k=32), [tile.cubes(m=16), tile.loop(k=16)], "interp", 16, cubes=1)
    with pytest.raises(error, match=words):
        kernel(plan.arg(integers(32, 32)).axes("m", "k").build(), plan.arg(integers(32, 16)).axes("k", "n").build())


def test_a_batch_that_is_not_cut_into_tiles_of_one_is_refused():
    plan = tile.Launcher(tile.Space(b=2, m=16, n=16, k=16), [tile.cubes(m=16), tile.loop(b=1, k=16)], "interp", 16)
    with pytest.raises(cubec.CompileError, match="cut each batch axis"):
        KERNELS.product(*(plan.arg(integers(2, 16, 16)).axes(*axes).build() for axes in ("bmk", "bkn", "bmn")))


@pytest.mark.parametrize(
    "level", [tile.planes(row=1), tile.units(row=1), tile.loop(row=1)], ids=lambda each: each.taker
)
@pytest.mark.in_turn
def test_a_nan_wins_the_largest_and_the_smallest(device, level):
    x, out = integers(4, 44), np.zeros(4, "f4")
    x[0, 0] = x[1, 43] = np.nan
    plan = tile.Launcher(tile.Space(row=4, column=44), [tile.cubes(row=2), level], device)
    for largest in True, False:
        KERNELS.extremes(plan.arg(x).axes("row", "column").build(), plan.arg(out).axes("row").build(), largest)
        assert_array_equal(out, x.max(1) if largest else x.min(1))


@pytest.mark.parametrize("dtype, row, total", [(ml_dtypes.float8_e5m2, [1, np.inf], np.inf), ("i1", [100, 100], 127)])
@pytest.mark.in_turn
def test_a_narrow_result_of_a_reduction_does_not_hide_an_overflow(device, dtype, row, total):
    kernel = cubec.compile("""use std::tile::*;
        #[launch(cubes = out.cubes(), cube_dim = out.units())]
        kernel fn sums<T>(x: &Tile<T>, out: &mut Tile<T>) { out.reduce_from(x, Sum, Same); }""").sums
    plan, x, out = tile.Launcher(tile.Space(m=1, k=2), [], device), np.array([row], dtype), np.zeros(1, dtype)
    kernel(plan.arg(x).axes("m", "k").build(), plan.arg(out).axes("m").build())
    assert out.astype("f4") == total


def test_a_reduction_of_ones_own():
    kernel = cubec.compile("""use std::reduce::*;
        use std::tile::*;
        struct Product;
        impl Reduction for Product {
            fn identity<V>(&self, model: V) -> V { Sum.identity(model) + 1 as V }
            fn combine<V>(&self, a: V, b: V) -> V { a * b }
            fn across_plane<V>(&self, value: V) -> V { plane_prod(value) }
        }
        #[launch(cubes = out.cubes(), cube_dim = out.units())]
        kernel fn products(x: &Tile<f32>, out: &mut Tile<f32>) { out.reduce_from(x, Product, Same); }""").products
    plan, x, out = tile.Launcher(tile.Space(m=2, k=3), [], "interp"), np.arange(1, 7, dtype="f4"), np.zeros(2, "f4")
    kernel(plan.arg(x.reshape(2, 3)).axes("m", "k").build(), plan.arg(out).axes("m").build())
    assert out.tolist() == [6, 120]


def small_plan(device, **options):
    levels = [tile.cubes(m=16, n=16), tile.loop(k=16)]
    return tile.Launcher(tile.Space(m=20, n=12, k=40), levels, device, units=16, **options)


def test_packed_and_quantized_weights(device):
    a, fields = integers(20, 40), np.random.default_rng(0).integers(-8, 8, (12, 40))
    words = ((fields.reshape(12, 5, 8) & 15) << np.arange(0, 32, 4)).sum(-1).astype("u4")
    plan = small_plan(device)
    assert_array_equal(multiply(plan, a, plan.arg(words.T).axes("k", "n").packed("q4"), "f4"), a @ fields.T)
    if device == "interp":
        weights = cubec.quantized(words, np.full((12, 5), 2, "f4"), cubec.QuantScheme("q4", (1, 8)))
        assert_array_equal(multiply(plan, a, weights.T, "f4"), a @ ops.dequantize(weights, device=device).T)


def test_an_operand_without_memory_can_be_staged():
    a, b, largest = np.abs(integers(20, 40)) + 1, -np.abs(integers(40, 12)) - 1, np.zeros(20, "f4")
    for device in devices():
        plan = small_plan(device, cubes=1)
        left, right, out = (plan.arg(each).axes(*axes).build() for each, axes in ((a, "mk"), (b, "kn"), (largest, "m")))
        KERNELS.largest_products(left, right, plan.unbound((20, 12), "f32").axes("m", "n").build_spec(), out)
        assert_array_equal(largest, (a @ b).max(1))


def test_a_clamped_neighbour_and_a_view_behind_a_spec():
    plan, x, out = (
        tile.Launcher(tile.Space(i=5), [tile.cubes(i=4)], "interp"),
        np.arange(1, 6, dtype="f4") ** 2,
        np.zeros(5, "f4"),
    )
    KERNELS.slopes(
        plan.arg(x).axes("i").boundary("clamp").build(), plan.unbound([5], "f32").axes("i").build_spec(), out
    )
    assert out.tolist() == [0, 103, 205, 307, 409]


@pytest.mark.parametrize("sizes", [(8, 8), (16, 6)])
def test_tiled_storage(sizes):
    matrix, out = integers(16, 24), np.zeros((13, 20), "f4")
    blocks = np.ascontiguousarray(matrix.reshape(2, 8, 3, 8).swapaxes(1, 2))
    plan = tile.Launcher(tile.Space(m=13, n=20), [tile.cubes(m=sizes[0], n=sizes[1])], "interp", units=8)
    x = plan.arg(blocks).axes("m", "n").tiled().build()
    assert x.spec.runs == ((1,) if sizes == (8, 8) else ())
    KERNELS.staged_copy(x, plan.arg(out).axes("m", "n").build())
    assert_array_equal(out, matrix[:13, :20])


def test_an_operand_can_be_copied(device):
    gpu, values = cubec.device(device), np.arange(8, dtype="f4")
    plan = tile.Launcher(tile.Space(m=8), [tile.cubes(m=8), tile.units(m=1)], gpu)
    x, out = (plan.arg(gpu.tensor(values)).axes("m").build() for _ in range(2))
    for copied in copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x)):
        KERNELS.copy(copied, out.rebound(result := gpu.zeros(8, "f32")))
        assert_array_equal(result.numpy(), values)


def test_rebound_changes_only_the_address(device):
    gpu = cubec.device(device)
    plan = tile.Launcher(tile.Space(m=6, n=8), [tile.cubes(m=4), tile.units(m=1)], gpu)
    x = plan.arg(gpu.zeros((8, 6), "f32").T).axes("m", "n").in_stride_order().build()
    out = plan.arg(gpu.zeros((6, 8), "f32")).axes("m", "n").build()
    values = np.arange(256, dtype="f4")
    flat = gpu.tensor(values)
    for step, start in enumerate([0, 0, 64, 64, 16, 80]):
        result, expected = gpu.zeros((6, 8), "f32"), values[start : start + 48].reshape(8, 6).T
        KERNELS.copy(x.rebound(flat[start:] if step % 2 else flat[start:][:48].reshape(8, 6).T), out.rebound(result))
        assert_array_equal(result.numpy(), expected)


def test_a_dynamic_space_needs_one_kernel_for_every_size():
    def source(size):
        plan = tile.Launcher(tile.Space(m=size).dynamic(), [tile.cubes(m=16), tile.units(m=4)], "interp")
        return KERNELS.copy.emit("opencl", *(plan.arg(np.empty(size, "f4")).axes("m").build() for _ in range(2)))

    assert source(64) == source(100)


def test_operands_agree_on_the_dynamic_extents():
    def operand(size):
        space = tile.Space(m=2, n=size).merged(all=["m", "n"]).dynamic()
        plan = tile.Launcher(space, [tile.cubes(all=4), tile.units(all=1)], "interp")
        return plan.arg(np.zeros((2, size), "f4")).axes("m", "n").vectorize(1).build()

    KERNELS.copy(operand(4), operand(4))
    with pytest.raises(cubec.LaunchError, match="dynamic extents differ"):
        KERNELS.copy(operand(4), operand(8))


def test_an_operand_that_the_kernel_cannot_take_is_refused():
    plan = tile.Launcher(tile.Space(b=2, m=8), [tile.cubes(m=4), tile.units(m=1)], "interp")
    whole, x = plan.arg(np.zeros((2, 8), "f4")).axes("b", "m").build(), np.zeros(8, "f4")
    other = tile.Launcher(tile.Space(b=2, m=8), [tile.cubes(m=2), tile.units(m=1)], "interp")
    for arguments, error, words in [
        ((x, whole), cubec.LaunchError, "bind it with `plan.arg"),
        ((whole, plan.arg(x).axes("m").batches("b").build()), cubec.LaunchError, "broadcast along a batch"),
        ((whole, plan.arg(np.zeros(1, "u4")).axes("m").packed("q4").build()), cubec.LaunchError, "read-only"),
        ((plan.arg(x.astype("f2")).axes("m").build(), whole), cubec.LaunchError, "holds f32, but must hold f16"),
        ((whole, plan.arg(x).axes("m").build()), cubec.CompileError, "reduce it"),
        ((other.arg(x).axes("m").build(), whole), cubec.CompileError, "another plan"),
    ]:
        with pytest.raises(error, match=words):
            KERNELS.copy(*arguments)


@pytest.mark.parametrize(
    "kernel, operands, levels",
    [
        ("product", "mk kn mn", [tile.cubes(b=1, k=16), tile.loop(k=16)]),
        ("product", "bmk kn mn", [tile.cubes(b=1), tile.loop(k=16)]),
        ("weighted_sums", "mk k m", [tile.cubes(k=16)]),
        ("copy", "mk m", [tile.cubes(m=4), tile.units(k=1)]),
    ],
)
def test_workers_cannot_overwrite_each_other_along_an_axis_that_the_output_lacks(kernel, operands, levels):
    extents = {"b": 2, "m": 16, "n": 16, "k": 32}
    plan = tile.Launcher(tile.Space(**extents), levels, "interp", units=16)
    built = [plan.arg(np.ones([extents[a] for a in axes], "f4")).axes(*axes).build() for axes in operands.split()]
    with pytest.raises(cubec.CompileError, match="overwrite the others"):
        getattr(KERNELS, kernel).emit("opencl", *built)


def test_bindings_embed_the_other_kernels_of_a_file(tmp_path, capsys):
    (file := tmp_path / "k.cube").write_text(
        "use std::tile::Tile; #[launch(units = 1)] kernel fn plain(x: &mut Array<f32>) { x[0] = 1.0; }"
        "#[launch(cubes = x.cubes(), cube_dim = x.units())] kernel fn tiled(x: &Tile<f32>) {}"
    )
    assert main(["bindings", str(file), "-o", str(tmp_path / "k.py"), "--target", "wgsl"]) == 0
    assert capsys.readouterr().err.startswith("note: `tiled` is not embedded")


def test_the_example_uses_wgmma_on_hopper():
    hopper = cubec.device("interp", arch="sm_90a")
    levels = [tile.cubes(m=64, n=64), tile.loop(k=64).in_ring(4)]
    plan = tile.Launcher(tile.Space(m=128, n=128, k=128), levels, hopper, units=128)
    operands = [
        plan.arg(hopper.empty([128] * len(axes), "bf16")).axes(*axes).build() for axes in ("mk", "kn", "n", "mn")
    ]
    source = cubec.load(EXAMPLE).linear_gelu.emit("cuda:sm_90a", *operands)
    assert all(each in source for each in ("wgmma.mma_async", "cp.async.bulk.tensor", "stmatrix"))


@pytest.mark.parametrize(
    "right, wrong, place",
    [("sums.mma(left, right)", "sums.mma(left)", ":18:13"), (".read(at) as S", ".read(at, 1) as S", ":7:")],
)
def test_check_finds_a_mistake_with_no_plan(tmp_path, capsys, right, wrong, place):
    (file := tmp_path / "k.cube").write_text(
        EXAMPLE.read_text(encoding="utf-8").replace(right, wrong), encoding="utf-8"
    )
    assert main(["check", str(file)]) == 1
    assert f"k.cube{place}" in capsys.readouterr().err


def test_a_description_is_matched_to_the_librarys_struct_by_name():
    checker = TypeChecker(KERNELS._program, default_target("cuda"))
    level = library_type(checker, "tile::space", "Level", Known(checker.usize, 1))
    takers = dict(zip(level.names, level.items, strict=True))["taker"]
    reordered = replace(takers, variants=takers.variants[::-1])
    shuffled = replace(level, names=("stages", "team", "window"), items=(checker.usize, reordered, Array(U32, 1)))
    cubes, planes = (tiles.Variant.among(tiles.TAKERS, name) for name in ("cubes", "planes"))
    known = tiles._known(shuffled, tiles.Level(cubes, planes, (64,), 0, 0, 0, 0, stages=3))
    assert repr(known) == "Level { stages: 3, team: Taker::Planes, window: [64] }"


OPTIONAL = """
use std::tile::{Map, Point, Tile};
struct Add { other: Tile<f32> }
impl Map for Add { fn apply<V>(&self, value: V, at: Point) -> V { value + self.other.read(at) } }
fn first(bias: Option<&Tile<f32>>, at: Point) -> f32 { match bias { None => 7.0, Some(tile) => tile.read(at) } }

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn biased(x: &Tile<f32>, bias: Option<&Tile<f32>>, out: &mut Tile<f32>, seen: &mut Array<f32>) {
    for block in out.walk() {
        if let Some(other) = bias { out.at(block).map_from(x, Add { other: *other }); }
        else { out.at(block).copy_from(x); }
        if UNIT_POS == 0 { seen[0] = first(bias, block.first()); }
    }
}
"""


@pytest.mark.parametrize("bias", [None, np.full(8, 2, "f4")])
@pytest.mark.in_turn
def test_a_tile_may_be_optional(device, bias):
    x, out, seen = np.arange(32, dtype="f4").reshape(4, 8), np.zeros((4, 8), "f4"), np.zeros(1, "f4")
    plan = tile.Launcher(tile.Space(m=4, n=8), [tile.cubes(m=4)], device, units=32)
    source, result = (plan.arg(each).axes("m", "n").build() for each in (x, out))
    cubec.compile(OPTIONAL).biased(source, None if bias is None else plan.arg(bias).axes("n").build(), result, seen)
    assert_array_equal(out, x if bias is None else x + bias)
    assert seen[0] == (7 if bias is None else 2)
