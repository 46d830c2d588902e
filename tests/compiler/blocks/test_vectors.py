"""A CPU computes blocks in whole vectors, by code of its own. Its bits must be the interpreter's."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.paths import ROOT

import cubec
from cubec.runtime.devices import pocl

EDGES = [
    0,
    1,
    0.5,
    1.5,
    2.5,
    255,
    256,
    65504,
    65520,
    6e-8,
    3e-8,
    1e-40,
    2**23 + 1,
    2**31,
    2**32,
    3.4e38,
    np.inf,
    np.nan,
]
DTYPES = {
    "f32": "f4", "f16": "f2", "bf16": ml_dtypes.bfloat16, "i32": "i4", "u32": "u4", "i8": "i1", "u16": "u2",
}  # fmt: skip
COMPARED = [f"select(a {symbol} b, a, b)" for symbol in ("<", ">=", "==", "!=")]
ORDERED = ["a + b", "a - b", "a * b", "min(a, b)", "max(a, b)", "abs(a)", "clamp(a, b, 7)", *COMPARED]
MASKED = ["((a < b) ^ !(b > 1)) as u8 as T", "select((a < b) & (a > 0) | (b == 1), a, 3)", "select(POS > 0, a, b)"]
OF_FLOATS = ["a / b", "-a", "sqrt(a)", "fma(a, b, a)", "floor(a)", "ceil(a)", "trunc(a)", "round(a)"]
OF_FLOATS += ["select(is_nan(a) | is_inf(b), b, 1)"]
OF_INTEGERS = ["a & b", "a | b", "a ^ !b", "a << b", "a >> b", "a / b"]


@pytest.fixture(autouse=True)
def only_opencl(device):
    if device != "opencl":
        pytest.skip("this is about OpenCL")


def operands(dtype):
    """Every pair of edge values, and then random bits."""
    edges = np.array([sign * each for each in EDGES for sign in (1.0, -1.0)])
    with np.errstate(all="ignore"):
        edges = (np.nan_to_num(edges).astype("i8") if np.dtype(dtype).kind in "iu" else edges).astype(dtype)
    noise = np.frombuffer(np.random.default_rng(0).bytes(2 * 999 * edges.itemsize), dtype).reshape(2, -1)
    return np.concatenate([np.stack([np.repeat(edges, len(edges)), np.tile(edges, len(edges))]), noise], axis=1)


@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "i32", "u32", "i8"])
def test_exact_operations_and_casts(device, name):
    exact = ORDERED + MASKED + (OF_FLOATS if "f" in name else OF_INTEGERS)
    # Sixteen bits of each are enough to tell a wrong rounding or a wrong limit.
    exact += [f"a as {other} as T" for other in DTYPES]
    exact += [f"(a as {other} >> 16) as T" for other in ("i32", "u32")]
    source = f"""
        #[launch(over = x.shape(1), block = 60)]
        kernel fn k<T: {"Float" if "f" in name else "Int"}>(x: &Tensor<T>, out: &mut Tensor<T>) {{
            let (a, b) = (x.load::<1, 60>((0, POS)), x.load::<1, 60>((1, POS)));
            {" ".join(f"out.store({each}, ({at}, POS));" for at, each in enumerate(exact))}
        }}"""
    x = operands(DTYPES[name])
    actual, expected = np.zeros((2, len(exact), x.shape[1]), x.dtype)
    cubec.compile(source, device=device).k(x, actual)
    cubec.compile(source, device="interp").k(x, expected)
    with np.errstate(all="ignore"):
        for text, ours, right in zip(exact, actual.astype("f8"), expected.astype("f8"), strict=True):
            assert_array_equal(ours, right, text)
            assert_array_equal(np.signbit(ours[right == 0]), np.signbit(right[right == 0]), text)


def test_many_large_blocks_fit_on_a_threads_stack(build):
    x, out = np.random.default_rng(0).integers(0, 9, 131_073).astype("u4"), np.zeros(131_073, "u4")
    steps = "let row = row * 3; let row = row ^ row.sum();" * 20
    build(f"""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Array<u32>, out: &mut Array<u32>) {{
            let row = x.load::<1, 131073>(0);
            {steps}
            out.store(row, 0);
        }}""").k(x, out)
    for _ in range(20):
        x = x * 3 ^ (x * 3).sum(dtype="u4")
    assert_array_equal(out, x)


@pytest.mark.parametrize("left, width", [(0, 203), (-5, 203), (3, 203), (0, 5), (9, 120), (-300, 203)])
def test_long_rows_have_edges_anywhere(build, left, width):
    """The leading lines of a row skip the tests of its loads, its stores and its comparisons of positions."""
    x = np.arange(1, 3 * width + 1, dtype="f4").reshape(3, width)
    out, copy = np.zeros((4, 197), "f4"), np.zeros_like(x)
    build("""
        fn bend(x: f32, limit: f32) -> f32 { if x > limit { x - limit } else if x < 0.0 { 0.5 } else { -x } }

        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Tensor<f32>, copy: &mut Tensor<f32>, left: i32, limit: i32) {
            let block = x.load_or::<4, 197>((0, left), -1.0);
            let (at, row) = (left + iota::<1, 197>() as i32, iota::<4, 1>() as i32);
            let marks = (at < limit + row) as u8 + 2 * (limit <= at) as u8 + 4 * (at > limit) as u8;
            out.store(map(bend, block, 100.0) * 8.0 + marks as f32 + block.row_max(), (0, 0));
            copy.store(block, (0, left));
        }""").k(x, out, copy, left, 64)
    at = left + np.arange(197)
    inside = (at >= 0) & (at < width)
    block = np.full((4, 197), -1, "f4")
    block[:3, inside] = x[:, at[inside]]
    marks = (at < 64 + np.arange(4)[:, None]) + 2 * (at >= 64) + 4 * (at > 64)
    bent = np.where(block > 100, block - 100, np.where(block < 0, 0.5, -block))
    assert_array_equal(out, bent * 8 + marks + block.max(1, keepdims=True))
    assert_array_equal(copy, np.where(np.isin(np.arange(width), at), x, 0))


def test_a_matmul_can_have_avx512(device):
    if not cubec.device(device).is_cpu:
        pytest.skip("this is about a CPU")
    target, x = replace(cubec.device(device).target, vector_bytes=64), np.zeros((64, 64), "f4")
    kernel = cubec.load(ROOT / "examples/blocks/matmul/matmul.cube").matmul
    variant = kernel._launcher.variant(target, (x, x, x.copy()), {}, kernel._options)
    assert pocl._is_wide_arithmetic(variant.generated.source)
