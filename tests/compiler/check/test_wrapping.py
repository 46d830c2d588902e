"""Positions that wrap around below zero: what is refused, what is reported while running, and what is left alone."""

import numpy as np
import pytest

import cubec

SOURCE = """
    fn before(i: usize) -> usize { i - 1 }
    fn ring(i: usize, n: usize) -> usize { i % n }
    fn pair(i: usize) -> Option<(usize, usize)> { Some((i - 1, i + 1)) }
    struct Grid { width: usize, radius: usize }

    #[launch(over = min(out.len(), x.len()))] ATTRIBUTE
    kernel fn k(x: &Array<u32>, out: &mut Array<u32>, radius: usize, grid: Grid, flag: bool, which: u32) {
        let (i, n) = (POS, x.len());
        BODY
    }
"""
REFUSED = [
    "x[(i - 1) % n]",
    "x[(i - 1) % 5]",
    "x[clamp(i - 1, 0, n - 1)]",
    "x[(i - 1).max(0)]",
    "x[min(i - radius, n - 1)]",
    "x[clamp(3, i - grid.radius, i + 1)]",
    "x[(i - 1) / 2]",
    "x[div_ceil(2 * i - 3, 2)]",
    "x[mod_floor(i - 1, n)]",
    "x[(i - 1).rem_euclid(n)]",
    "x[(i - n / 2) % n]",
    "x[(ABSOLUTE_POS % grid.width - 1) % grid.width]",
    "x[(i as i32 - 1) as usize % n]",
    "x[(i as u32 - 1) % 5]",
    "(i - 1) as f32",
    "(i - 1) as i64",
    "x[ring(before(i), n)]",
    "{ let left = i - 1; let at = left % n; x[at] }",
    "{ let mut at = i; at -= 1; at %= n; x[at] }",
    "{ let (left, _) = (i - 1, i); x[left % n] }",
    "{ let mut sum = 0; for dx in 0..2 * radius + 1 { sum += x[clamp(i + dx - radius, 0, n - 1)]; } sum }",
    "{ let mut sum = 0; for dx in -1..=1 { sum += x[(i + dx as usize) % n]; } sum }",
    "{ let mut sum = 0; #[unroll] for j in 0..3usize { sum += x[(j - 1) % n]; } sum }",
    "{ let mut sum = 0; for j in 0..3 { sum += (i - j) % n; } sum }",
    "{ if i >= n { return; } if flag && i < n - 1 { x[(i - 1) % n] } else { 0 } }",
    "select(i < n, x[(i - 1) % n], 0)",
    "(i as u32 - 4) as f32",
    "if (i - 1) % 3 == 0 { 1 } else { 2 }",
    "{ if (i - 1) % 3 == 0 && i < n { return; } 1 }",
    "{ let mut at = 0; if (i - 1) % 3 == 1 || i > 5 { at = 1; } at }",
    "{ let mut at = (i - 1) % n; for _ in 0..3 { at += 1; } at }",
    "{ let mut both = [0; 2]; both[0] = x[(i - 1) % n]; both[0] }",
    "x[i] as f32 * (i - 1) as f32",
    "{ let mut v = x[(i - 1) % n]; if x[i] > 3 { v += 1; } v }",
]
# With what they give at i = 0, where x is 10, 11, 12, 13, 14 and the radius is 2.
RIGHT = {
    "if i > 0 { x[(i - 1) % n] } else { 7 }": 7,
    "if i % 2 == 1 { x[(i - 1) / 2] } else { 7 }": 7,
    "if i >= radius { x[(i - radius) % n] } else { 7 }": 7,
    "if i - 1 < n { x[(i - 1) % n] } else { 7 }": 7,
    "if x[i] != 10 { x[(i - 1) % n] } else { 7 }": 7,
    "match i { 0 => 7, _ => x[(i - 1) % n] }": 7,
    "'early: { if flag { if i == 0 { break 'early 7; } } else { break 'early 8; } x[(i - 1) % n] }": 7,
    "x[(i + n - 1) % n]": 14,
    "x[(i - 1 + n) % n]": 14,
    "x[ring(before(i) + n, n)]": 14,
    "x[(i + n - radius) % n]": 13,
    "x[(i + n - 2 * radius) % n]": 11,
    "x[select(i > 0, (i - 1) % n, n - 1)]": 14,
    "x[select(i > 0, i - 1, n - 1) % n]": 14,
    "select(x[i] != 10, x[(i - 1) % n], 7)": 7,
    "{ let parent = (i - 1) / 2; if i != 0 { x[parent] } else { 7 } }": 7,
    "{ let mut at = (i - 1) % n; if i == 0 { at = n - 1; } x[at] }": 14,
    "{ let mut at = i - 1; if i == 0 { at = n - 1; } x[at % n] }": 14,
    "((i > 0) & (x[(i - 1) % n] > 0)) as u32": 0,
    "x[min(i.wrapping_sub(1), n - 1)]": 14,
    "(i - 1) % 256": 255,
    "(i - 1) % (1 << radius)": 3,
    "(i - 1) % n.next_power_of_two()": 7,
    "x[min(i, n - 1)]": 10,
    "x[saturating_sub(i, 1) % n]": 10,
    "x[i - min(i, radius)] / 2": 5,
    "x[clamp((i - 1) as i32, 0, 4)]": 10,
    "x[mod_floor(i as i32 - 1, n as i32) as usize % n]": 14,
    "min(select(i == 0, usize::MAX, i - 1), 9)": 9,
    "((i as u32 - 1) * 2654435761) % 1000": (2**32 - 2654435761) % 1000,
    "(x[i] - 11) % 1000": 295,
    "{ let h = i as u32 + 1; (h - (h << 6)) % 1000 }": 233,
    "((x[i] as i32 - 11 + i as i32) as usize % 1000 < 1000) as u32": 1,
    "((!x[i]) as usize - 1) % 1000": 284,
    "x.get(i - 1).unwrap_or(7) / 2": 3,
    "x.view(std::layout::Clamped { shape: n, before: 0, source_shape: n }).read(i - 1)": 0,
    "{ let mut sum = 7; for j in 1..n { sum += (j - 1) / 2; } sum }": 9,
    "{ let mut sum = 7; for j in 0..i { sum += (i - 1) % n + (i - j) / 2; } sum }": 7,
    "{ let mut sum = 7; for j in (0..i).step_by(2).rev() { sum += j / 2; } sum }": 7,
    "{ let mut sum = 7; for j in 0..3 { sum += (i - j) % n; if j == i { break; } } sum }": 7,
    "{ let mut sum = 7; for j in 0..3 { if j > i { continue; } sum += (i - j) % n; } sum }": 7,
    "{ let (mut j, mut sum) = (i, 7); while j > 0 { sum += (j - 1) % n; j -= 1; } sum }": 7,
    "if (i - 1) % 3 == 0 && i > 0 { 1 } else { 7 }": 7,
    "{ let t = i - 1; if t % radius != 1 || t / radius >= n { 7 } else { x[t / radius] } }": 7,
    "{ let mut sum = 7; for j in 0..4 { if (i - j) % 3 == 0 { if i >= j { sum += x[(i - j) / 3]; } } } sum }": 17,
    "{ let (mut j, mut up) = (i, (i - 1) / 2); while j > 0 { j = up; up = (up - 1) / 2; } j }": 0,
    "{ let mut both = ((i - 1) % n, 1); if i == 0 { both.0 = 7; } both.0 }": 7,
    "{ let mut both = [7; 2]; both[0] = x[(i - 1) % n]; if i > 0 { both[0] } else { 7 } }": 7,
    "(i > 0) as u32 * x[(i - 1) % n]": 0,
}
# No example of a launch shows these.
REPORTED = {
    "if i > 0 { x[(i - 2) % n] } else { 0 }": ("%", 1),
    "x[min(x[i] as usize - 13, n - 1)]": ("min", 0),
    "x[max(3 - i, 1)]": ("max", 4),
    "x[clamp(radius - i, 0, n - 1)]": ("clamp", 3),
    "{ let mut at = i + 2; for _ in 0..3 { at -= 1; } at /= 2; at }": ("/", 0),
    "{ let Some((left, _)) = pair(x[i] as usize - 10) else { return; }; ring(left, n) }": ("%", 0),
    "{ let mut sum = 0; for at in [i - 1, i + 1] { sum += at.rem_euclid(n); } sum }": ("rem_euclid", 0),
    "(radius - i) as f32": ("as f32", 3),
}


def kernel(body, device="interp", attribute=""):
    return cubec.compile(SOURCE.replace("BODY", body).replace("ATTRIBUTE", attribute), device=device)


def run(module, out, which=0, debug=False):
    module.k.using(debug=debug)(np.arange(10, 15, dtype="u4"), out, 2, module.Grid(5, 2), True, which)
    return out


def cases(values):
    return "\n".join(f"if which == {at} {{ out[i] = ({value}) as u32; }}" for at, value in enumerate(values))


@pytest.mark.parametrize("value", REFUSED)
def test_what_can_be_seen_is_refused(value):
    with pytest.raises(cubec.CompileError, match=r"(?s)is unsigned and wraps around below zero.*wrapping_sub"):
        run(kernel(f"out[i] = ({value}) as u32;"), np.zeros(5, "u4"))


def test_a_refusal_says_where_and_what_to_write():
    with pytest.raises(cubec.CompileError) as caught:
        run(kernel("out[i] = x[ring(before(i), n)];"), np.zeros(5, "u4"))
    error = caught.value
    assert (error.line, [span.text for _, span in error.notes]) == (3, ["i - 1", "ring(before(i), n)"])
    assert "(i + n - 1) % n" in error.help


def test_a_block_of_positions_is_refused():
    source = """#[launch(over = x.len(), block = 8)] kernel fn k(x: &Array<f32>, out: &mut Array<f32>) {
        out.store(x[(POS + iota::<1, 8>() SHIFT - 1) % x.len()], POS); }"""
    x, out = np.arange(5, dtype="f4"), np.zeros(5, "f4")
    with pytest.raises(cubec.CompileError, match="wraps around"):
        cubec.compile(source.replace("SHIFT", ""), device="interp").k(x, out)
    cubec.compile(source.replace("SHIFT", "+ x.len()"), device="interp").k(x, out)
    assert (out == np.roll(x, 1)).all()


def test_right_programs_compile_and_run():
    module = kernel("\n".join(f"out[{at} * n + i] = ({value}) as u32;" for at, value in enumerate(RIGHT)))
    out = run(module, np.zeros(5 * len(RIGHT), "u4"), debug=True)
    assert dict(zip(RIGHT, out[::5].tolist(), strict=True)) == RIGHT


@pytest.mark.parametrize(
    ("body", "attribute"),
    [
        ("if i == 0 { return; } out[i] = x[(i - 1) % n];", ""),
        ("out[i] = x[(i - 1) % radius];", "#[require(radius.is_power_of_two())]"),
        ("out[i] = x[min(i - 1, n - 1)];", "#[allow(wrapping)]"),
    ],
)
def test_a_return_a_requirement_or_an_attribute_allows_it(body, attribute):
    assert run(kernel(body, attribute=attribute), np.zeros(5, "u4"), debug=True)[1] == 10


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("out[i - 1] = x[(i - 1) / 2];", [10, 10, 11, 11, 0]),
        ("let item = &mut out[i - radius]; *item = ((i - radius) % n) as u32;", [0, 1, 2, 0, 0]),
        ("out[i] = (x[i - 1] as f32 * (i - 1) as f32) as u32;", [0, 0, 11, 24, 39]),
    ],
)
def test_what_an_edge_discards_is_allowed(body, wanted):
    assert run(kernel(body), np.zeros(5, "u4")).tolist() == wanted


def test_a_result_passes_through_many_branches():
    branches = "".join(f"if x[i] > {at} {{ v += 1; }} v = select(x[i] > {at}, v, v + 2);" for at in range(40))
    module = kernel(f"let mut v = x[(i + n - 1) % n]; {branches} out[i] = v;")
    assert run(module, np.zeros(5, "u4"))[0] == 14 + 10 + 2 * 30


def test_the_rest_is_reported_while_running(device):
    module, first_line = kernel(cases(REPORTED), device), SOURCE[: SOURCE.index("BODY")].count("\n") + 1
    for at, (value, (use, unit)) in enumerate(REPORTED.items()):
        with pytest.raises(
            cubec.KernelError, match=f"has wrapped around below zero, which makes `{use}` wrong"
        ) as caught:
            # The last unit is the first that fails. The interpreter needs no debugging.
            run(module, np.zeros(unit + 1, "u4"), at, debug=device != "interp")
        assert caught.value.line == (3 if "ring" in value else first_line + at)
        if unit:
            run(module, np.zeros(unit, "u4"), at, debug=True)
        assert f"in unit {unit}," in caught.value.message and "wrapping_sub" in caught.value.help


def test_in_a_block_kernel_and_with_wide_positions(build, gpu):
    k = build("""#[launch(over = 16, block = 8)] kernel fn k(out: &mut Array<u32>, start: usize, far: usize) {
        out.store(Block::<u32, 1, 8>::splat(min(start - POS, far) as u32), POS); }""").k.using(debug=True)
    far, out = 2**40 if "i64" in gpu.features else 99, np.zeros(16, "u4")
    k(out, 9, far)
    assert out.tolist() == [9] * 8 + [1] * 8
    with pytest.raises(cubec.KernelError, match="in block 1, `start - POS` is unsigned"):
        k(out, 7, far)
