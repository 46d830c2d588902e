"""`rebound` for operands over views, quantized views and packed words."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.replays import REPLAYING, python_calls

import cubec
from cubec import layout, tile
from cubec.tile import Reason

KERNELS = cubec.compile("""
    use std::tile::Tile;

    #[launch(cubes = out.cubes(), cube_dim = out.units())]
    kernel fn copy(x: &Tile<f32>, out: &mut Tile<f32>) {
        for block in out.walk() {
            for part in block.walk() { out.at(part).copy_from(x); }
        }
    }
    struct Rows { step: f32, table: &Array<u32>, columns: usize }
    impl Layout for Rows {
        type Coords = (usize, usize);
        type Source = (usize, usize);
        fn to_source(&self, pos: (usize, usize)) -> (usize, usize) {
            (self.table[(pos.0 as f32 * self.step) as usize] as usize, pos.1)
        }
        fn shape(&self) -> (usize, usize) { (self.table.len(), self.columns) }
    }
""")
INTERP, WINDOW, SCHEME = cubec.device("interp"), layout.slice((1, 2), (6, 16)), cubec.QuantScheme("q4", (1, 8))


def planned(device):
    return tile.Launcher(tile.Space(m=6, n=16), [tile.cubes(m=4), tile.units(m=1)], device)


def copied(plan, operand):
    KERNELS.copy(operand, plan.arg(out := np.zeros((6, 16), "f4")).axes("m", "n").build())
    return out


def numbers(seed, shape=(8, 20)):
    return np.random.default_rng(seed).integers(-8, 8, shape).astype("f4")


def words_of(values):
    return ((values.astype(int).reshape(len(values), -1, 8) & 15) << np.arange(0, 32, 4)).sum(-1).astype("u4")


@pytest.fixture(params=["host", "device"])
def placed(request, gpu):
    return gpu.tensor if request.param == "device" else np.asarray


@pytest.mark.parametrize("in_stride_order", [False, True])
def test_a_view_keeps_its_layouts(gpu, placed, in_stride_order):
    plan = planned(gpu)
    arg = plan.arg(cubec.view(placed(numbers(0)), WINDOW).T).axes("n", "m")
    operand = first = (arg.in_stride_order() if in_stride_order else arg).build()
    for seed in range(1, 5):
        array = placed(numbers(seed))
        operand = operand.rebound(array if seed % 2 else cubec.view(array, layout.slice((1, 2), (6, 16))).T)
        assert_array_equal(copied(plan, operand), numbers(seed)[1:7, 2:18])
    assert_array_equal(copied(plan, first), numbers(0)[1:7, 2:18])


def test_a_written_view(gpu, placed):
    plan = planned(gpu)
    x = plan.arg(numbers(0, (6, 16))).axes("m", "n").build()
    out = plan.arg(cubec.view(first := placed(numbers(1)), WINDOW)).axes("m", "n").build()
    for seed in 2, 3:
        KERNELS.copy(x, out.rebound(result := placed(numbers(seed))))
        (expected := numbers(seed))[1:7, 2:18] = numbers(0, (6, 16))
        assert_array_equal(result, expected)
    assert_array_equal(first, numbers(1))


def test_a_quantized_view_takes_values_and_scales(gpu, placed):
    plan, values, scales = planned(gpu), numbers(0, (3, 6, 16)), numbers(1, (3, 6, 2))
    parts = [(placed(words_of(each)), placed(by)) for each, by in zip(values, scales, strict=True)]
    operand = plan.arg(cubec.quantized(*parts[0], SCHEME)).axes("m", "n").build()
    operands = operand, operand.rebound(*parts[1]), operand.rebound(cubec.quantized(*parts[2], SCHEME))
    assert_array_equal([copied(plan, each) for each in operands], values * scales.repeat(8, 2))


def test_packed_words(gpu, placed):
    plan, values = planned(gpu), numbers(0, (3, 6, 16))
    operand = plan.arg(placed(words_of(values[0])).T).axes("n", "m").in_stride_order().packed("q4").build()
    for each in values[1:]:
        operand = operand.rebound(placed(words_of(each)).T)
        assert_array_equal(copied(plan, operand), each)


@pytest.mark.parametrize(
    ("scheme", "first", "second", "scale"),
    [
        (cubec.QuantScheme("q4"), 1.0, 0.5, 0.5),
        (cubec.QuantScheme("q4", scale="e4m3"), np.uint8([0x38]), np.uint8([0x40]), 2),
        (cubec.QuantScheme("q4", scale="e4m3"), *(INTERP.tensor(np.uint8([each])) for each in (0x38, 0x40)), 2),
        (cubec.QuantScheme("q4"), *(np.array([each], ml_dtypes.float8_e8m0fnu) for each in (1, 4)), 4),
    ],
)
def test_scales_are_taken_as_quantized_takes_them(scheme, first, second, scale):
    plan, words = planned(INTERP), words_of(values := numbers(0, (6, 16)))
    operand = plan.arg(cubec.quantized(words, first, scheme)).axes("m", "n").build()
    assert_array_equal(copied(plan, operand.rebound(words, second)), values * scale)


def test_a_users_layout_keeps_its_numbers_and_takes_its_array(gpu):
    def gathered(x, table, step=0.5):
        return cubec.view(x, KERNELS.Rows(step, table, 20), layout.slice(0, (6, 16)))

    plan, table = planned(gpu), np.uint32([7, 0, 3, 3, 1, 2])
    operand = plan.arg(gathered(numbers(0), table * 0)).axes("m", "n").build()
    for each in operand.rebound(numbers(1), table), operand.rebound(gathered(numbers(1), table)):
        assert_array_equal(copied(plan, each), numbers(1)[[7, 7, 0, 0, 3, 3], :16])
    with pytest.raises(tile.Refusal, match="other layouts"):
        operand.rebound(gathered(numbers(1), table, 1.0))


def test_an_array_of_another_library():
    torch, plan = pytest.importorskip("torch"), planned(INTERP)
    operand = plan.arg(cubec.view(numbers(0), WINDOW)).axes("m", "n").build()
    of_torch = plan.arg(cubec.view(torch.zeros(8, 20), WINDOW)).axes("m", "n").build()
    x = torch.from_numpy(numbers(1))
    for each in operand.rebound(x), operand.rebound(cubec.view(x, WINDOW)), of_torch.rebound(x):
        assert_array_equal(copied(plan, each), numbers(1)[1:7, 2:18])
    with pytest.raises(tile.Refusal, match="array of f32"):
        of_torch.rebound(x.double())
    with pytest.raises(cubec.UnsupportedError, match="needs a gradient"):
        copied(plan, of_torch.rebound(x.requires_grad_()))


def test_operands_compare_by_identity():
    for first, second in [cubec.view(numbers(each), WINDOW) for each in (0, 1)], np.zeros((2, 6, 16), "f4"):
        operand = planned(INTERP).arg(first).axes("m", "n").build()
        assert operand.rebound(second) != operand and operand in {operand}


def test_a_rebound_operand_lets_the_first_array_go_and_can_be_copied():
    plan, first = planned(INTERP), numbers(0)
    operand = plan.arg(cubec.view(first, WINDOW)).axes("m", "n").build().rebound(numbers(1))
    first = weakref.ref(first)
    gc.collect()
    assert first() is None
    for each in pickle.loads(pickle.dumps(operand)), copy.deepcopy(operand), copy.copy(operand):
        assert_array_equal(copied(plan, each), numbers(1)[1:7, 2:18])
        assert_array_equal(copied(plan, each.rebound(numbers(2))), numbers(2)[1:7, 2:18])


@pytest.mark.parametrize("device", REPLAYING, indirect=True)
def test_a_launch_with_a_rebound_view_is_served_by_the_trace_of_a_built_one(gpu):
    plan, values = planned(gpu), numbers(0, (2, 6, 16))
    (first, second), scales = (gpu.tensor(words_of(each)) for each in values), gpu.tensor(np.ones((6, 2), "f4"))
    x = plan.arg(cubec.quantized(first, scales, SCHEME)).axes("m", "n").build()
    out = plan.arg(cubec.view(gpu.zeros((8, 20)), WINDOW)).axes("m", "n").build()
    for _ in range(3):
        KERNELS.copy(x, out)
    most, result = python_calls(KERNELS.copy, x, out), gpu.zeros((8, 20))
    assert python_calls(KERNELS.copy, x.rebound(second, scales), out.rebound(result)) <= most < 20
    assert_array_equal(result.numpy()[1:7, 2:18], values[1])


def empty(shape=(8, 20), dtype="f32"):
    return INTERP.empty(shape, dtype)


def built(kind):
    plan, words = planned(INTERP), empty((6, 2), "u32")
    if kind == "packed":
        return plan.arg(words).axes("m", "n").packed("q4").build()
    memory = cubec.view(empty(), WINDOW) if kind == "view" else cubec.quantized(words, empty((6, 2)), SCHEME)
    return plan.arg(memory).axes("m", "n").build()


KIND, SIZE = Reason.BUFFER_KIND, Reason.BUFFER_SIZE
WORDS, SCALES = empty((6, 2), "u32"), empty((6, 2))
# Only another library can make one.
MISALIGNED = cubec.Tensor(replace(empty().region, address=2))


@pytest.mark.parametrize(
    ("kind", "given", "reason", "words"),
    [
        ("view", [empty(dtype="i32")], KIND, "array of f32 on interp"),
        ("view", [numbers(0)], KIND, "array of f32 on interp"),
        ("view", [None], KIND, "array of f32"),
        ("view", [empty((7, 20))], SIZE, r"shape \(8, 20\)"),
        ("view", [empty((9, 20))], KIND, r"shape \(8, 20\)"),
        ("view", [empty((20, 8)).T], KIND, r"strides \(20, 1\)"),
        ("view", [MISALIGNED], Reason.BUFFER_ALIGNMENT, "multiple of 4 bytes"),
        ("view", [empty(), empty()], KIND, "1 array, not 2"),
        ("view", [cubec.view(empty((7, 20)), WINDOW)], SIZE, r"shape \(8, 20\)"),
        ("view", [cubec.view(empty(), layout.slice((1, 2), (5, 16)))], SIZE, r"view of shape \(6, 16\)"),
        ("view", [cubec.view(empty(), layout.slice((0, 2), (6, 16)))], KIND, "other layouts"),
        ("view", [cubec.view(empty(), WINDOW, layout.slice(0, (6, 16)))], KIND, "other layouts"),
        ("view", [cubec.view(empty(), KERNELS.Rows(1.0, empty(6, "u32"), 16))], KIND, "other layouts"),
        ("view", [cubec.quantized(WORDS, SCALES, SCHEME)], KIND, "other layouts"),
        ("quantized", [WORDS], KIND, "2 arrays, not 1"),
        ("quantized", [SCALES, WORDS], KIND, "u32 on interp as its array 1 of 2"),
        ("quantized", [WORDS, empty((6, 2), "u8")], KIND, "f32 on interp as its array 2 of 2"),
        ("quantized", [WORDS, "text"], KIND, "array 2 of 2"),
        ("quantized", [WORDS, empty((6, 1))], SIZE, "array 2 of 2"),
        ("quantized", [cubec.quantized(WORDS, SCALES, cubec.QuantScheme("q4s", (1, 8)))], KIND, "another scheme"),
        ("packed", [SCALES], KIND, "array of u32"),
        ("packed", [empty((6, 1), "u32")], SIZE, "shape"),
        ("packed", [WORDS, SCALES], KIND, "one array"),
        ("packed", [cubec.quantized(WORDS, SCALES, SCHEME)], KIND, "array of u32"),
    ],
)
def test_refusals(kind, given, reason, words):
    with pytest.raises(tile.Refusal, match=words) as caught:
        built(kind).rebound(*given)
    assert caught.value.reason is reason


def test_a_square_view_is_not_taken_for_its_transpose():
    plan = tile.Launcher(tile.Space(m=6, n=6), [tile.cubes(m=4), tile.units(m=1)], INTERP)
    square = cubec.view(empty(), layout.slice(0, (6, 6)))
    for own, other in (square, square.T), (square.T, square):
        labelled = plan.arg(own).axes("m", "n")
        for arg in labelled, labelled.in_stride_order():
            with pytest.raises(tile.Refusal, match="other layouts"):
                arg.build().rebound(other)


def test_packed_words_in_lines_need_their_alignment():
    plan = tile.Launcher(tile.Space(m=6, n=16), [tile.cubes(m=4)], INTERP, units=4)
    operand = plan.arg(empty((6, 4), "u32")).axes("m", "n").packed("q8").vectorize(8).build()
    with pytest.raises(tile.Refusal, match="multiple of 8 bytes") as caught:
        operand.rebound(empty(25, "u32")[1:])
    assert caught.value.reason is Reason.BUFFER_ALIGNMENT
