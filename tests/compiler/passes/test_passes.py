"""What the passes must achieve, read from the generated source. Random programs check that they keep the meaning."""

import cProfile
import itertools
import pstats
import re

import numpy as np
import pytest

import cubec
from cubec.compiler import arithmetic, limits
from cubec.compiler.errors import Source, Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir import ranges
from cubec.compiler.ir.verify import verify
from cubec.compiler.types import BOOL, F32, I8, I32, U8, U32

TARGETS = ("cuda", "hip", "wgsl", "opencl")


def body_of(statements, target="cuda", items="", launch="cubes = 1, cube_dim = 64"):
    kernel = cubec.compile(f"""{items}
        #[launch({launch})]
        kernel fn main(x: &Array<f32>, out: &mut Array<f32>, n: i32) {{ {statements} }}
    """).main
    source = kernel.emit(target, np.ones(64, "f4"), np.ones(64, "f4"), 3)
    return source.partition("main_kernel(")[2].partition(") {\n")[2]


def is_checked(statements):
    """Whether the read of `s`, a shared array of 64, has a bounds check."""
    body = body_of(f"shared s: [f32; 64]; s[UNIT_POS] = 1.0; sync_cube(); let mut y = 0.0; {statements} out[0] = y;")
    line = "".join(re.findall(r".*\bs\[.*", body)[1:])
    assert line
    return "] : 0.0f" in line


@pytest.mark.parametrize(
    "statements",
    [
        "y = s[UNIT_POS];",
        "y = s[CUBE_DIM - 1 - UNIT_POS];",
        "y = s[n & 63];",
        "y = s[n as u32 % 64];",
        "y = s[mod_floor(n, 64)];",
        "y = s[min(n as u32, 63)];",
        "y = s[clamp(n, 0, 63)];",
        "y = s[n as u32 >> 26];",
        "y = s[n as u8 / 4];",
        "y = s[UNIT_POS % 8 * 8 + UNIT_POS / 8];",
        "y = s[UNIT_POS ^ 5];",
        "y = s[UNIT_POS_PLANE * 2 + PLANE_POS];",
        "if UNIT_POS < 32 { y = s[UNIT_POS + 32]; }",
        "if UNIT_POS > 0 { y = s[UNIT_POS - 1]; }",
        "if n >= 0 && n < 64 { y = s[n]; }",
        "if n < 0 || n > 63 { return; } y = s[n];",
        "for i in 0..64 { y += s[i]; }",
        "for i in (0..64).rev() { y += s[i]; }",
        "for i in (0..64).step_by(4) { y += s[i + 3]; }",
        "for i in 0..min(n, 64) { y += s[i]; }",
    ],
)
def test_a_check_that_can_be_proved_is_gone(statements):
    assert not is_checked(statements)


@pytest.mark.parametrize(
    "statements",
    [
        "y = s[UNIT_POS + 1];",
        "y = s[UNIT_POS - 1];",
        "y = s[n % 64];",
        "y = s[min(n, 63)];",
        "y = s[abs(n) % 64];",
        "if UNIT_POS <= 32 { y = s[UNIT_POS + 32]; }",
        "if n < 64 { y = s[n]; }",
        "for i in 0..=64 { y += s[i]; }",
        "for i in (0..64).step_by(3) { y += s[i + 1]; }",
    ],
)
def test_a_check_that_can_fail_stays(statements):
    assert is_checked(statements)


@pytest.mark.parametrize(
    ("statements", "launch"),
    [
        ("out[ABSOLUTE_POS] = 1.0;", "units = out.len()"),
        ("for i in 0..out.len() { out[i] = 1.0; }", "units = 1"),
        ("if ABSOLUTE_POS < out.len() { out[ABSOLUTE_POS] += 1.0; }", "cubes = 9, cube_dim = 64"),
    ],
)
def test_a_length_is_compared_once(statements, launch):
    assert body_of(statements, launch=launch).count("out_len") == 1


@pytest.mark.parametrize("name", "add sub mul div rem mod_floor and or xor shl shr min max".split())
@pytest.mark.parametrize("scalar", [I8, U8], ids=str)
def test_an_interval_holds_every_result(name, scalar):
    ends = [each for each in (-128, -3, 0, 1, 7, 8, 127, 255) if scalar.lowest <= each <= scalar.highest]
    for left, right in itertools.product(itertools.combinations_with_replacement(ends, 2), repeat=2):
        bounds = ranges.result(name, scalar, [left, right])
        if bounds and scalar.lowest <= bounds[0] and bounds[1] <= scalar.highest:
            inside = [[each for each in ends if low <= each <= high] for low, high in (left, right)]
            for pair in itertools.product(*inside):
                assert bounds[0] <= arithmetic.apply(name, scalar, scalar, pair) <= bounds[1], (left, right, pair)


TILE = """
    let mut acc = [[0.0; 4]; 4];
    for k in 0..x.len() { for i in 0..4 { for j in 0..4 { acc[i][j] += x[k + i] * x[k * j]; } } }
    for i in 0..4 { for j in 0..4 { out[i * 4 + j] = acc[i][j]; } }
"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_register_array_becomes_variables(target):
    body = body_of(TILE, target)
    assert "acc[" not in body
    assert len(set(re.findall(r"acc_\d+", body))) == 16
    assert body.count("for (") == 1


def test_an_array_with_a_run_time_index_stays_an_array():
    body = body_of("let mut a = [0.0; 20]; for i in 0..20 { a[i] = x[i]; } out[0] = a[n];", "wgsl")
    assert "array<f32, 20>" in body
    assert body.count("a[") < 8


@pytest.mark.parametrize("target", TARGETS)
def test_only_a_short_or_a_marked_loop_is_unrolled(target):
    loop = "for i in 0..{} {{ out[i * i] = x[i * i]; }}".format
    assert body_of(loop(5), target).count("out[") == 5
    assert body_of(loop(17), target).count("out[") == 1
    assert body_of(f"#[unroll] {loop(17)}", target).count("out[") == 17


@pytest.mark.parametrize("line_size", [1, 4])
def test_a_variable_starts_with_its_first_value(line_size):
    kernel = cubec.compile("""
        #[launch(units = 1)]
        kernel fn main(x: &mut Array<Line<f32>>) {
            let mut held = [Line::<f32>::splat(7.0); 2];
            for k in 0..x.lines() { for i in 0..2 { held[i] *= x[k + i]; } }
            x[0] = held[0] + held[1];
        }
    """).main.using(line_size=line_size)
    starts = re.findall(r"float held_\w+ = (.*);", kernel.emit("cuda", np.ones(8, "f4")))
    assert starts == ["7.0f"] * 2 * line_size


def test_the_value_of_a_branch_has_the_users_name():
    assert "float chosen" in body_of("let chosen = if n > 0 { out[1] = 1.0; x[0] } else { x[1] }; out[0] = chosen;")


def test_a_return_from_an_inlined_loop_adds_no_loop():
    find = "fn find(x: &Array<f32>) -> usize { for i in 0..x.len() { if x[i] > 0.0 { return i; } } x.len() }"
    body = body_of("out[find(x)] = 1.0;", items=find)
    assert body.count("for (") == 1
    assert "while" not in body


def test_equal_values_are_computed_once_and_unused_ones_never():
    body = body_of("let unused = sin(x[1]); out[0] = exp(x[0]) / (1.0 + exp(x[0]));")
    assert (body.count("expf("), body.count("x["), body.count("sin")) == (1, 1, 0)


def test_float_arithmetic_is_not_rewritten():
    assert "* 0.0f + 0.0f + 1.0f + 2.0f" in body_of("out[0] = x[0] * 0.0 + 0.0 + 1.0 + 2.0;")


def test_a_safe_divisor_or_shift_costs_nothing():
    body = body_of("let u = n as u32; out[0] = (n / 7) as f32 + (u % (UNIT_POS as u32 + 1) << 3) as f32;")
    assert not re.search(r"\?|max\(|& ", body)


def broken_blocks():
    span, one = Span(Source("", ""), 0, 0), ir.constant(U32, 1)
    value, variable, label = ir.Operation(U32, "add", (one, one)), ir.Variable("v", U32), ir.Label()
    table = ir.Memory("table", "buffer", U32, writable=False)
    return {
        "a value used before it is made": [ir.Output((value,)), value],
        "a value used after its block": [ir.If(ir.TRUE, [value], [], span), ir.Output((value,))],
        "a value made twice": [value, value],
        "mixed operands": [ir.Operation(U32, "add", (one, ir.constant(I32, 1)))],
        "a wrong result type": [ir.Operation(F32, "add", (one, one))],
        "a bitcast that changes the size": [ir.Operation(U8, "bitcast", (one,))],
        "an undeclared variable": [ir.Write(variable, one)],
        "a variable of another type": [ir.Declare(variable, ir.TRUE)],
        "an undeclared array": [ir.Load(U32, ir.Memory("a", "local", U32, 2), one, ir.TRUE)],
        "a store to read-only memory": [ir.Store(table, one, ir.TRUE, one)],
        "a signed index": [ir.Load(U32, table, ir.constant(I32, 1), ir.TRUE)],
        "a condition that is not a bool": [ir.If(one, [], [], span)],
        "a counter of another type": [ir.For(ir.Counter(BOOL), one, one, one, [], span)],
        "a leave outside its scope": [ir.Scope(label, [], span), ir.Leave(label)],
        "a statement after a leave": [ir.Scope(label, [ir.Leave(label), value], span)],
    }


@pytest.mark.parametrize("fault", broken_blocks())
def test_the_verifier_refuses(fault):
    with pytest.raises(AssertionError):
        verify(broken_blocks()[fault])


GROWING = {
    "straight": ["total = total * 0.5 + x[{i}];"],
    "branches": ["if x[{i}] > total {{ total += 1.0; }}"],
    "returns": ["if x[{i}] > total {{ return; }}"],
    "locals": ["let mut v{i} = x[{i}];", "if total > {i}.0 {{ v{i} += 1.0; }}", "total += v{i};"],
    "arrays": ["let mut a{i} = [total; 2]; a{i}[1] = x[{i}];", "total += a{i}[0] * a{i}[1];"],
}


@pytest.mark.parametrize("shape", GROWING)
def test_work_grows_linearly(shape):
    def calls(count):
        lines = "\n".join(line.format(i=i) for line in GROWING[shape] for i in range(count))
        with cProfile.Profile() as profile:
            body_of(f"let mut total = x[0]; {lines} out[0] = total;", "wgsl")
        return pstats.Stats(profile).total_calls

    calls(2)
    # Past the limit one more pass runs, so all three counts are on that side of it.
    first = limits.WGSL_DEPTH + 6 if shape == "returns" else 10
    few, more, most = calls(first), calls(first + 40), calls(first + 80)
    assert most - more < 1.05 * (more - few)


@pytest.mark.parametrize(
    ("between", "condition", "count", "times"),
    [
        ("", "near", 1, lambda at: 3 * (at < 40)),
        ("for round in 0..n", "near", 1, lambda at: 7 * (at < 40)),
        ("", "UNIT_POS < 50", 2, lambda at: (at < 40) + 2 * (at < 50)),
        ("", "!near", 2, lambda at: 1 + (at >= 40)),
    ],
)
def test_a_value_is_kept_for_a_later_branch_only_under_the_same_condition(device, between, condition, count, times):
    later = f"if {condition} {{ total += exp(x[UNIT_POS]) * 2.0; }}"
    statements = f"""let (mut total, near) = (0.0, UNIT_POS < 40);
        if near {{ total += exp(x[UNIT_POS]); }}
        sync_cube();
        {between} {{ {later} }}
        out[UNIT_POS] = total;"""
    assert body_of(statements).count("expf(") == count
    head = "#[launch(cubes = 1, cube_dim = 64)] kernel fn main(x: &Array<f32>, out: &mut Array<f32>, n: i32)"
    x, out = np.linspace(0, 1, 64, dtype="f4"), np.zeros(64, "f4")
    cubec.compile(f"{head} {{ {statements} }}", device=device).main(x, out, 3)
    np.testing.assert_allclose(out, np.exp(x) * times(np.arange(64)), rtol=1e-6)


def test_a_buffer_that_is_written_is_loaded_again():
    twice = "if UNIT_POS < 40 { out[UNIT_POS] = exp(out[UNIT_POS]); } sync_cube();" * 2
    assert body_of(twice).count("expf(") == 2


def test_a_run_of_accesses_has_one_address_even_if_its_first_is_out_of_range(device):
    statements = """let (first, mut total) = (UNIT_POS - 3, 0.0);
        comptime for k in 0..8usize { total += x[first + k] * (1 << k) as f32; }
        comptime for k in 0..8usize { out[UNIT_POS + 64 * k] = total + k as f32; }"""
    body = body_of(statements)
    assert len(set(re.findall(r"\bx\[(\w+)", body))) == len(set(re.findall(r"\bout\[(\w+)", body))) == 1
    head = "#[launch(cubes = 1, cube_dim = 64)] kernel fn main(x: &Array<f32>, out: &mut Array<f32>)"
    x, out = np.arange(60, dtype="f4"), np.zeros(300, "f4")
    cubec.compile(f"{head} {{ {statements} }}", device=device).main(x, out)
    totals = np.correlate(np.pad(x, (3, 8)), 2.0 ** np.arange(8))
    np.testing.assert_array_equal(out, (totals + np.arange(8)[:, None]).ravel()[:300])
