"""The bounds of docs/accuracy.md, on a smaller sample than scripts/math_error.py takes."""

import functools
import importlib.util
import re

import numpy as np
import pytest
from support.paths import ROOT

import cubec

spec = importlib.util.spec_from_file_location("math_error", ROOT / "scripts" / "math_error.py")
math_error = importlib.util.module_from_spec(spec)
spec.loader.exec_module(math_error)


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_every_function_keeps_to_its_bound(device, kind):
    if kind not in math_error.kinds_on(device):
        pytest.skip(f"this device has no {kind}, or NumPy has nothing wider")
    measured = math_error.measure(device, kind, 1 << 15)
    assert not {name: worst for name, worst in measured.items() if worst.ulp > math_error.BOUNDS[name]}


def test_so_does_every_function_of_a_block_on_a_cpu(device):
    if device != "opencl":
        pytest.skip("elsewhere a block's functions are those of scalars")
    measured = math_error.measure(device, "f32", 1 << 15, in_blocks=True)
    assert not {name: worst for name, worst in measured.items() if worst.ulp > math_error.BOUNDS[name]}


def test_the_page_states_the_bounds_that_are_tested():
    rows = re.findall(r"(?m)^\| `(\w+)` \| ([\d.]+) \|", (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8"))
    assert {name: float(bound) for name, bound in rows} == math_error.BOUNDS


@pytest.mark.parametrize(
    "result, exact, ulp",
    [
        (1 + 2.0**-22, 1, 2), (1, 1 - 2.0**-25, 0.5), (0, 2.0**-149, 1), (np.inf, 1e300, 0), (np.nan, np.nan, 0),
        (np.inf, 2.0**128 - 2.0**106, 4), (-0.0, 0, np.inf), (np.nan, 1, np.inf), (1, np.nan, np.inf),
        (3.4e38, np.inf, np.inf),
    ],
)  # fmt: skip
def test_how_an_error_is_counted(result, exact, ulp):
    assert math_error.errors(np.array([result], "f4"), np.array([exact], "f8")) == ulp


def test_the_references_from_c():
    x = np.array([1e-300, 0.3, -1.5, 2.5, 5.5, 6.99, 7, np.inf])
    for name in "erf", "erfc", "lgamma":
        expected = [getattr(math_error.math, name)(each) for each in x]
        assert np.allclose(math_error.REFERENCES[name](x), expected, rtol=1e-14, atol=0), name


def test_results_that_programs_expect_to_be_exact(build):
    n, out = np.arange(-126, 128).astype("f4"), np.zeros((6, 254), "f4")
    build("""
        #[launch(units = x.len())]
        kernel fn main(x: &Array<f32>, two: f32, out: &mut Tensor<f32>) {
            let (n, zero) = (x[ABSOLUTE_POS], two - 2.0);
            let results = [exp2(n), log2(exp2(n)), pow(-two, n), exp(zero), cos(zero), tanh(n * 100.0)];
            for at in 0..6 { out[at, ABSOLUTE_POS] = results[at]; }
        }
    """).main(n, 2.0, out)
    assert out.tolist() == [each.tolist() for each in (2**n, n, (-2) ** n, n**0, n**0, np.sign(n))]


@pytest.mark.parametrize("dtype, count", [("f4", 11), ("f8", 23)])
def test_powers_of_ten_and_cubes_give_whole_numbers(build, device, dtype, count):
    if dtype == "f8" and "f64" not in cubec.device(device).features:
        pytest.skip("this device has no f64")
    out = np.zeros((2, count), dtype)
    build("""
        #[launch(units = out.shape(1))]
        kernel fn main<F: Float>(x: &Tensor<F>, out: &mut Tensor<F>) {
            (out[0, ABSOLUTE_POS], out[1, ABSOLUTE_POS]) = (log10(x[0, ABSOLUTE_POS]), cbrt(x[1, ABSOLUTE_POS]));
        }
    """).main(np.array([(float(10**n), n**3) for n in range(count)], dtype).T.copy(), out)
    assert out.tolist() == [list(range(count))] * 2


def test_fma_rounds_once_even_if_the_drivers_does_not(device, monkeypatch):
    if device.startswith("wgpu"):
        monkeypatch.setattr(cubec.device(device), "fma_is_fused", False)
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((2, 4096)) * 2.0 ** random.integers(-20, 20, (2, 4096))).astype("f4")
    # With so much cancelling, the sum is exact in float64.
    c = (-a * b * random.choice([1, 1.5, -1, 2.0**-4], 4096)).astype("f4")
    expected = (a.astype("f8") * b + c).astype("f4")
    source = """
        #[launch(units = c.len())]
        kernel fn main(a: &Array<f32>, b: &Array<f32>, c: &mut Array<f32>) {
            c[ABSOLUTE_POS] = fma(a[ABSOLUTE_POS], b[ABSOLUTE_POS], c[ABSOLUTE_POS]);
        }
    """
    cubec.compile(source, device=device).main(a, b, c)
    assert np.array_equal(c, expected)


def test_a_sum_in_an_argument_does_not_spoil_its_reduction(build):
    """A driver that merged the 0.5 with a constant inside the function would reduce by the wrong multiple."""
    x, out = np.arange(-2000, 2000).astype("f4") / 128, np.zeros((3, 4000), "f4")
    build("""
        #[launch(units = x.len())]
        kernel fn main(x: &Array<f32>, out: &mut Tensor<f32>) {
            let a = x[ABSOLUTE_POS] + 0.5;
            let results = [exp2(a), exp(a), sin(a)];
            for at in 0..3 { out[at, ABSOLUTE_POS] = results[at]; }
        }
    """).main(x, out)
    for results, name in zip(out, ("exp2", "exp", "sin"), strict=True):
        exact = math_error.REFERENCES[name](x.astype("f8") + 0.5)
        assert math_error.errors(results, exact).max() <= math_error.BOUNDS[name], name


@functools.cache
def nearly_halfway(count):
    """Dividends, divisors and squares whose results are very near the middle of two floats, at many scales."""
    random = np.random.default_rng(0)
    divisors, misses = random.integers(2**22, 2**23, count) * 2 + 1, random.integers(-40, 40, count) * 2 + 1
    middles = np.array([pow(each, -1, 2**25) for each in divisors.tolist()]) * misses % 2**25
    dividends = (middles * divisors - misses) >> 25
    squares = np.arange(2**24 + 1, 2**25, 2) ** 2 / 2.0**48
    squares = squares[np.argpartition(np.abs(squares.astype("f4") - squares), count)[:count]]
    signs, scales = random.choice([-1, 1], (2, count)), 2.0 ** random.integers(-110, 70, (2, count))
    return np.array([*(np.array([dividends, divisors]) * signs * scales), squares * scales[0] ** 2], "f4")


@np.errstate(all="ignore")
@pytest.mark.parametrize("trusts_fma", [True, False])
def test_quotients_and_roots_that_are_hard_to_round(device, monkeypatch, trusts_fma):
    if not trusts_fma:
        if not device.startswith("wgpu"):
            pytest.skip("elsewhere `fma` always rounds once")
        monkeypatch.setattr(cubec.device(device), "fma_is_fused", False)
    x, out = nearly_halfway(1 << 14), np.zeros((7, 1 << 14), "f4")
    source = """
        #[launch(units = x.shape(1))]
        kernel fn main(x: &Tensor<f32>, out: &mut Tensor<f32>) {
            let (a, b, c) = (x[0, ABSOLUTE_POS], x[1, ABSOLUTE_POS], x[2, ABSOLUTE_POS]);
            // A driver must not merge an operand's own arithmetic with the correction.
            let (u, v) = (x[3, ABSOLUTE_POS], x[4, ABSOLUTE_POS]);
            let results = [a / b, sqrt(c), 1.0 / b, a / 3.0, (u + v) / (u * v), sqrt(u * v), sqrt(u + v)];
            for at in 0..7 { out[at, ABSOLUTE_POS] = results[at]; }
        }
    """
    (a, b, c), (u, v) = x, np.random.default_rng(0).uniform(1, 9, (2, 1 << 14)).astype("f4")
    cubec.compile(source, device=device).main(np.array([a, b, c, u, v]), out)
    expected = a / b, np.sqrt(c), 1 / b, a / 3, (u + v) / (u * v), np.sqrt(u * v), np.sqrt(u + v)
    assert (out != expected).sum(axis=1).tolist() == [0] * 7


def test_comparisons_with_constants(build):
    limits = ["0.0", "-0.0", "1e-45", "-1e-45", "1.0", "-3.0", "3.4028235e38", "-3.4028235e38"]
    symbols = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal}
    x, out = math_error.edges(np.float32), np.zeros((len(limits), len(math_error.edges(np.float32)), 10), "u4")
    tests = [
        f"out[{row}, ABSOLUTE_POS, {2 * at + side}] = ({test}) as u32;"
        for row, limit in enumerate(limits)
        for at, symbol in enumerate(symbols)
        for side, test in enumerate([f"a {symbol} {limit}", f"{limit} {symbol} a"])
    ]
    build(f"""
        #[launch(units = x.len())]
        kernel fn main(x: &Array<f32>, out: &mut Tensor<u32>) {{ let a = x[ABSOLUTE_POS]; {" ".join(tests)} }}
    """).main(x, out)
    for limit, results in zip(map(np.float32, limits), out, strict=True):
        expected = [compare(*pair) for compare in symbols.values() for pair in ((x, limit), (limit, x))]
        assert np.array_equal(results.T, expected), limit


def test_extremes_and_comparisons_with_either_sign_of_nan(build):
    bits = np.array([0, 1, 0x3F800000, 0x7F800000, 0x7FC00000, 0x7FFFFFFF], "u4")
    a, b = (each.ravel().view("f4") for each in np.meshgrid(*[np.concatenate([bits, bits | 1 << 31])] * 2))
    out = np.zeros((5, len(a)), "f4")
    build("""
        #[launch(units = x.len())]
        kernel fn main(x: &Array<f32>, y: &Array<f32>, out: &mut Tensor<f32>) {
            let (a, b) = (x[ABSOLUTE_POS], y[ABSOLUTE_POS]);
            let results = [min(a, b), max(a, b), (a < b) as f32, (a <= b) as f32, (a == b) as f32];
            for at in 0..5 { out[at, ABSOLUTE_POS] = results[at]; }
        }
    """).main(a, b, out)
    a, b = (np.where(np.isnan(each), np.nan, each) for each in (a, b))
    assert np.array_equal(out, [np.fmin(a, b), np.fmax(a, b), a < b, a <= b, a == b], equal_nan=True)
