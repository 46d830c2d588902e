"""A CPU computes blocks in whole vectors, by code of its own. Its bits must be the interpreter's."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubec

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


def test_many_blocks_of_the_largest_size_fit_on_a_threads_stack(build):
    x, out = np.random.default_rng(0).integers(0, 9, 262_000).astype("u4"), np.zeros(262_000, "u4")
    steps = "let row = row * 3; let row = row ^ row.sum();" * 12
    build(f"""
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Array<u32>, out: &mut Array<u32>) {{
            let row = x.load::<1, 262000>(0);
            {steps}
            out.store(row, 0);
        }}""").k(x, out)
    for _ in range(12):
        x = x * 3 ^ (x * 3).sum(dtype="u4")
    assert_array_equal(out, x)
