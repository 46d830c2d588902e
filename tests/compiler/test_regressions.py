"""Shrunk cases of the faults that random programs and the operation tests have found."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import dawn

import cubec

EXCHANGE = "s[UNIT_POS] = v; sync_cube(); v = v * 3 + s[(UNIT_POS + 1) % 8]; sync_cube();"
DIVERGE = "if x[UNIT_POS] & 1 == 1 { v += x[UNIT_POS + 1]; }"


@pytest.mark.parametrize(
    ("statements", "exchanges"),
    [
        (f"if n > 1 {{ {EXCHANGE} {DIVERGE} }}", 1),
        (f"if n < 1 {{ return; }} {EXCHANGE} {DIVERGE}", 1),
        (f"for i in 0..n {{ if i != 2 {{ {EXCHANGE} {DIVERGE} }} }}", 4),
        (f"if n > 1 {{ {EXCHANGE} if x[UNIT_POS] & 1 == 1 {{ for i in 4..n {{ v += x[UNIT_POS + 1]; }} }} }}", 1),
    ],
    ids=["branch", "return", "loop", "inner loop"],
)
def test_units_may_part_after_a_barrier_that_can_be_skipped(build, statements, exchanges):
    """PoCL sent every unit the way of the first."""
    x, out = np.arange(9, dtype="u4"), np.zeros(8, "u4")
    build(f"""
        #[launch(cubes = 1, cube_dim = 8)]
        kernel fn main(x: &Array<u32>, out: &mut Array<u32>, n: u32) {{
            shared s: [u32; 8];
            let mut v = x[UNIT_POS];
            {statements}
            out[UNIT_POS] = v;
        }}
    """).main(x, out, 5)
    expected = x[:8]
    for _ in range(exchanges):
        expected = expected * 3 + np.roll(expected, -1) + x[:8] % 2 * x[1:]
    assert out.tolist() == expected.tolist()


def test_units_may_differ_in_the_rounds_of_an_outer_loop(build):
    """PoCL gave every unit the same count."""
    x = np.arange(35, dtype="i4")
    build("""
        #[launch(cubes = 1, cube_dim = 35)]
        kernel fn main(x: &mut Array<i32>) {
            let mut v = 1;
            for i in 100 - (x[UNIT_POS] & 3)..101 { for j in 0..4 { v = v * 3 ^ j; } }
            x[UNIT_POS] = v;
        }
    """).main(x)
    steps = list(itertools.accumulate(range(16), lambda v, j: v * 3 ^ j % 4, initial=1))
    assert x.tolist() == [steps[unit % 4 * 4 + 4] for unit in range(35)]


def test_arithmetic_on_constant_lines_beside_fma(build):
    """`fma` brings an `override` into WGSL, and then wgpu folds vectors again, and wrongly."""
    out = np.full(4, 2, "f4")
    build("""
        #[launch(units = 1)]
        kernel fn main(out: &mut Array<Line<f32, 4>>) {
            let one = Line::<f32, 4>::splat(1.0);
            out[0] = fma(out[0], out[0], round((abs(one * one) - one) * 0.25 + 3.0));
        }
    """).main(out)
    assert out.tolist() == [7.0] * 4


def test_the_lowest_i64_in_a_table(build, device):
    if "i64" not in cubec.device(device).features:
        pytest.skip("this device has no i64")
    out = np.zeros(2, "i8")
    build("""
        const TABLE: [i64; 2] = [5, i64::MIN];
        #[launch(units = 2)]
        kernel fn main(out: &mut Array<i64>) { out[ABSOLUTE_POS] = TABLE[ABSOLUTE_POS]; }
    """).main(out)
    assert out.tolist() == [5, -(2**63)]


@pytest.mark.parametrize(("dtype", "step"), [(np.float16, 2.0**-10), (ml_dtypes.bfloat16, 2.0**-7)])
def test_a_narrow_fma_rounds_once(build, dtype, step):
    """The product lies halfway between two floats, and the addend is too small for an `f32` sum to hold."""
    x = np.array([-(2.0**-24), 2.0**-24], dtype)
    build("""
        #[launch(units = 2)]
        kernel fn main<F: Float>(a: F, b: F, x: &mut Array<F>) { x[ABSOLUTE_POS] = fma(a, b, x[ABSOLUTE_POS]); }
    """).main(3.0, 1 + step, x)
    assert x.astype("f8").tolist() == [3 + 2 * step, 3 + 4 * step]


def test_a_changed_file_that_only_a_body_imports_is_compiled_again(tmp_path):
    (tmp_path / "main.cube").write_text(
        "#[launch(units = 1)] kernel fn main(x: &mut Array<i32>) { if true { use parts::value; x[0] = value(); } }"
    )
    for value in 1234, 5678:
        (tmp_path / "parts.cube").write_text(f"pub fn value() -> i32 {{ {value} }}")
        assert str(value) in cubec.load(tmp_path / "main.cube").main.emit("cuda", np.zeros(1, "i4"))


def test_an_optional_tensor_may_be_absent(build):
    kernel = build("""
        #[launch(units = 1)]
        kernel fn main(extra: Option<&Tensor<i32>>, out: &mut Array<i32>) {
            if let Some(extra) = extra { out[0] = extra[1, extra.shape(1) - 1]; }
        }
    """).main
    for extra, expected in (None, -1), (np.arange(6, dtype="i4").reshape(2, 3), 5):
        kernel(extra, out := np.full(1, -1, "i4"))
        assert out[0] == expected


def test_a_comptime_one_or_true_is_not_taken_for_the_line_size():
    source = """
        struct Flagged<const ON: bool> { x: f32 }
        impl<const ON: bool> Flagged<ON> { fn value(&self) -> f32 { self.x * ON as u32 as f32 } }
        #[launch(units = y.lines())]
        kernel fn fill(y: &mut Array<Line<f32>>, flagged: Flagged<true>, comptime scale: f32, comptime on: bool) {
            y[ABSOLUTE_POS] = Line::splat(scale + on as u32 as f32 * 10.0 + flagged.value());
        }
    """
    kernels, y = cubec.compile(source, device="interp"), np.zeros(4, "f4")
    kernels.fill(y, kernels.Flagged(x=100.0), scale=1.0, on=True)
    assert y.tolist() == [111] * 4


def test_local_arrays_that_would_overflow_the_stack_of_pocl_are_refused(device):
    """PoCL ended the process."""
    precautions = getattr(cubec.device(device), "precautions", None)
    if not precautions or precautions.most_local_bytes is None:
        pytest.skip("this device does not keep a cube on a stack")
    kernel = cubec.compile("""
        kernel fn main<const N: usize>(at: usize, out: &mut Array<Atomic<i32>>) {
            let mut own = [1i32; N];
            own[at + UNIT_POS % 2] = 3;
            out[0].fetch_add(own[at]);
        }
    """).main.using(device=device, cubes=1, cube_dim=1024)
    out, most = np.zeros(1, "i4"), precautions.most_local_bytes // (4 * 1024)
    if most >= 16384:
        pytest.skip("the stack holds the largest array")
    with pytest.raises(cubec.UnsupportedError, match="smaller `cube_dim`"):
        kernel(5, out, N=most + 1)
    kernel(5, out, N=most)
    assert out[0] == 2048


EXITS = 90
MANY_EXITS = f"""
    fn square(x: i32) -> i32 {{ match x {{ {"".join(f"{at} => x * {at}, " for at in range(EXITS))} _ => -1 }} }}

    #[launch(cubes = 1, cube_dim = 4)]
    kernel fn main(x: &Array<i32>, last: i32, out: &mut Tensor<i32>) {{
        let own = x[UNIT_POS];
        out[0, UNIT_POS] = square(own);
        'rounds: for round in 0..last {{
            sync_cube();
            if round == last - 1 {{ break; }}
            let mut seen = [0; 2];
            comptime for at in 0..{EXITS} {{
                if own == at + round {{ continue 'rounds; }}
                seen[own & 1] += 1;
                out[1, UNIT_POS] = seen[own & 1];
            }}
        }}
    }}
"""


def test_a_long_run_of_early_exits(build):
    """Lavapipe nested them, and ignored the conditions past the 80th."""
    x, out = np.array([3, 81, 89, 200], "i4"), np.zeros((2, 4), "i4")
    build(MANY_EXITS).main(x, 3, out)
    assert out.tolist() == [[9, 81 * 81, 89 * 89, -1], [2, 80, 88, EXITS]]


def test_browsers_take_a_long_run_of_early_exits():
    source = cubec.compile(MANY_EXITS).main.emit("wgsl", np.zeros(4, "i4"), 3, np.zeros((2, 4), "i4"))
    assert dawn.check([source]) == [""]


def test_exits_that_cannot_stand_side_by_side_are_refused_on_wgsl():
    body = "if x[0] > 0 { if x[1] == 0 { return; } x[1] -= 1; x[0] -= 1; " * 40 + "}" * 40
    kernel = cubec.compile(f"#[launch(units = 1)] kernel fn main(x: &mut Array<i32>) {{ {body} }}").main
    with pytest.raises(cubec.UnsupportedError, match="more than 64 deep"):
        kernel.emit("wgsl", np.zeros(2, "i4"))


@pytest.mark.parametrize(
    ("target", "count", "kind"), [("cuda", 4, "local"), ("hip", 1, "local"), ("opencl", 1, "constant")]
)
def test_arrays_past_the_limit_of_a_vendor_get_our_error(target, count, kind):
    start = "let mut a = [0; 16384]; a[at] = x[1];" if kind == "local" else "const a: [i64; 8193] = [1; 8193];"
    body = f"{{ {start} x[0] += a[x[2]]; }}" * count
    kernel = cubec.compile(f"#[launch(units = 1)] kernel fn main(at: u32, x: &mut Array<i64>) {{ {body} }}").main
    with pytest.raises(cubec.UnsupportedError, match=f"bytes of {kind} arrays"):
        kernel.emit(target, 0, np.zeros(3, "i8"))


def test_a_constant_can_be_lent_as_a_temporary():
    kernel = cubec.compile("""
        const THREE: u32 = 3;
        const TABLE: [u32; 2] = [0, 9];
        fn bump(x: &mut u32) -> u32 { *x += 1; *x }
        #[launch(units = 1)] kernel fn main(out: &mut Array<u32>) {
            out[0] = bump(&mut THREE) * bump(&mut 5) + THREE + bump(&mut (TABLE[out[0]] as u32)) + TABLE[0];
        }
    """, device="interp").main  # fmt: skip
    kernel(out := np.zeros(1, "u4"))
    assert out[0] == 28


def test_a_variant_cannot_count_on_past_i64():
    with pytest.raises(cubec.CompileError, match="`B` would have the number 9223372036854775808"):
        cubec.compile("enum E { A = i64::MAX, B } #[launch(units = 1)] kernel fn main(e: E) {}", device="interp")


def test_a_string_in_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "k.cube").write_bytes('const NAME: str = "café";'.encode("latin-1"))
    with pytest.raises(cubec.CompileError, match="not UTF-8"):
        cubec.load(path)


@pytest.mark.parametrize(
    "loop",
    [
        "for n in (-1623505891..=x * x).step_by(2035797858) { hash = hash * 31 ^ n as u32; }",
        "for n in (-1623505891..x * x).step_by(2035797858) { hash = hash * 31 ^ n as u32; }",
        "let mut n = -1623505891; loop { hash = hash * 31 ^ n as u32;"
        "if ((x * x - n) as u32) < 2035797858 { break; } n += 2035797858; }",
    ],
    ids=["inclusive", "exclusive", "by hand"],
)
def test_a_loop_with_a_huge_step(build, loop):
    """NVIDIA's assembler ran four rounds for one."""
    kernel = build(f"""
        #[launch(units = 2)]
        kernel fn main(given: &Array<i32>, out: &mut Array<u32>) {{
            let (x, mut hash) = (given[ABSOLUTE_POS], 0u32);
            {loop}
            out[ABSOLUTE_POS] = hash;
        }}
    """).main
    given, out, first = np.array([1131194812, 30000], "i4"), np.zeros(2, "u4"), -1623505891 % 2**32
    assert "#pragma unroll 1" in kernel.emit("cuda", given, out)
    kernel(given, out)
    assert out.tolist() == [first, first * 31 % 2**32 ^ 412291967]


def test_a_branch_with_a_remainder_by_zero_stays(build):
    """PoCL took the other branch."""
    given, out = np.array([38348, 1], "u4"), np.zeros(4, "u4")
    build("""
        #[launch(units = 2)]
        kernel fn main(given: &Array<u32>, out: &mut Array<u32>) {
            let (x, mut branch, mut bits) = (given[ABSOLUTE_POS] as u16, 5, 0);
            if x & 1 == 0 {
                let rest = -1.25f16 % ((x << 15) as f16);
                bits = select(is_nan(rest), 1, bitcast::<u16>(rest) as u32);
                branch = 7;
            }
            out[2 * ABSOLUTE_POS] = branch;
            out[2 * ABSOLUTE_POS + 1] = bits;
        }
    """).main(given, out)
    assert out.tolist() == [7, 1, 5, 0]


def test_floor_keeps_its_bits_when_a_loop_is_vectorised(build):
    """With AVX-512, PoCL merged the sign into the result wrongly."""
    given, out = np.linspace(-6.25, 6.25, 32, dtype="f4"), np.zeros(96, "u4")
    build("""
        #[launch(cubes = 2, cube_dim = 16)]
        kernel fn main(given: &Array<f32>, steps: &Array<i32>, out: &mut Array<u32>) {
            let (x, mut hash, mut other) = (given[ABSOLUTE_POS], 1u32, 1u32);
            for _ in (1i16..=32766).step_by(max(steps[ABSOLUTE_POS] as i16, 10922)) {
                let floors = floor(max(Line::<f32, 4>::splat(x), Line::new(x, 32766.0, x, 9.223372036854776e18)));
                for at in 0..4 { hash = hash * 16777619 ^ select(is_nan(floors[at]), 1, bitcast::<u32>(floors[at])); }
                comptime for _ in 0..16 { other = other * 16777619 ^ 1; }
            }
            out[3 * ABSOLUTE_POS] = other;
            out[3 * ABSOLUTE_POS + 1] = hash;
            out[3 * ABSOLUTE_POS + 2] = 0;
        }
    """).main(given, np.zeros(32, "i4"), out)
    expected = np.ones(32, "u4")
    for value in [np.floor(given), 32766, np.floor(given), 2.0**63] * 3:
        expected = expected * np.uint32(16777619) ^ np.asarray(value, "f4").view("u4")
    assert out[1::3].tolist() == expected.tolist()


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_extreme_arguments_that_only_the_driver_knows_to_be_constant(build, device, kind):
    """PoCL gave other values, skipped the store, or never ended."""
    if kind == "f64" and kind not in cubec.device(device).features:
        pytest.skip("this device has no f64")
    functions = {name: getattr(np, name) for name in "floor ceil trunc round exp exp2 expm1 sinh cosh tanh".split()}
    functions |= {"erf": np.sign, "erfc": lambda x: 1 - np.sign(x), "sigmoid": lambda x: (1 + np.sign(x)) / 2}
    values, word = np.array([np.nan, 1e19, -3e38], f"float{kind[1:]}"), f"u{kind[1:]}"
    cases = itertools.product(functions, values.view(f"u{values.itemsize}"))
    statements = (
        f"if ABSOLUTE_POS == {at} {{ out[{at}] = {name}(bitcast::<{kind}>({bits} | zero)); }}"
        for at, (name, bits) in enumerate(cases)
    )
    out = np.full((len(functions), len(values)), 77, values.dtype)
    build(f"""
        #[launch(units = out.len())]
        kernel fn main(out: &mut Array<{kind}>, n: u32) {{
            let zero = (n * n & 2) as {word};
            {" ".join(statements)}
        }}
    """).main(out.ravel(), 3)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, [function(values) for function in functions.values()])


def test_twice_a_small_integer_is_not_zero(build):
    """lavapipe compared it as a subnormal float."""
    kernel = build("""
        fn count(total: &mut u32, x: u32) -> u32 {
            let low = x & 3;
            if low <= 1 { *total = *total * 3 + (low + low > 0) as u32; }
            if x % 6 == 0 {
                for _ in (0..=low).rev() { *total += 1; }
                return 1;
            }
            x
        }
        #[launch(cubes = 2, cube_dim = 35)]
        kernel fn main(given: &Array<u32>, grid: &Tensor<u32>, out: &mut Array<u32>) {
            let mut total = 1u32;
            let next = count(&mut total, given[ABSOLUTE_POS]);
            let last = if given[ABSOLUTE_POS + 70] & 1 == 1 { grid[1, 0] } else { count(&mut total, next); 0 };
            out[ABSOLUTE_POS] = total ^ last;
        }
    """).main
    given, out = np.concatenate([np.ones(70, "u4"), np.arange(70, dtype="u4")]), np.zeros(70, "u4")
    kernel(given, np.zeros((2, 2), "u4"), out)
    assert out.tolist() == [13, 4] * 35


def test_a_loop_is_left_at_a_test_that_wraps_around(build):
    """lavapipe took the exit for one that comes after the loop's end."""
    out = np.zeros(2, "u4")
    build("""#[launch(units = 1)] #[allow(wrapping)] kernel fn main(out: &mut Array<u32>) {
        let (mut one, mut other) = (0, 0);
        for k in -2i32..=2 {
            if (k as usize) < 64 { break; }
            let mut v = 32u32;
            while v > 0 { one += 1; v /= 2; }
        }
        for k in 0u32..5 {
            if k - 2 < 64 { break; }
            let mut v = 32u32;
            while v > 0 { other += 1; v /= 2; }
        }
        (out[0], out[1]) = (one, other);
    }""").main(out)
    assert out.tolist() == [12, 12]


def test_two_bitcasts_in_a_row_keep_the_bits(build):
    """They became one between integers, which CUDA and HIP spelled as one from a float."""
    kernel = build("""#[launch(units = 1)] kernel fn main(out: &mut Array<u32>, x: i32) {
        let floats = bitcast::<Line<f32, 2>>(Line::<i32, 2>::new(5, x));
        for at in 0..2 { out[at] = bitcast::<u32>(floats[at]); }
    }""").main
    kernel(out := np.zeros(2, "u4"), 3)
    assert out.tolist() == [5, 3]
    assert "float_as" not in kernel.emit("cuda", out, 3)
