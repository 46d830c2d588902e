"""`cubec check` finds mistakes in generic code with no launch, and does not blame a file for a poor sample."""

from pathlib import Path

import pytest
from support.paths import EXAMPLE_SOURCES

from cubec.cli import main

LAUNCH = "#[launch(units = 1)] kernel fn k"
OPS = "trait Op { fn f(x: f32) -> f32; } struct A; struct B; impl Op for A { fn f(x: f32) -> f32 { x } }"
ROWS = (
    "struct Rows { cols: i32 } impl Layout for Rows { type Coords = (i32, i32); type Source = i32;"
    "fn to_source(&self, p: (i32, i32)) -> i32 { p.0 * self.cols + p.1 } fn shape(&self) -> (i32, i32) { (2, 2) } }"
)
CUBES = "#[launch(cubes = 1, cube_dim = 32)] kernel fn k"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(source, *others):
        Path("k.cube").write_text(source, encoding="utf-8")
        status = main(["check", "k.cube", *others])
        out, err = capsys.readouterr()
        assert out == ""
        return status, err

    return run


@pytest.mark.parametrize("file", EXAMPLE_SOURCES, ids=lambda path: path.name)
def test_the_examples_are_clean(file, capsys):
    assert (main(["check", str(file)]), *capsys.readouterr()) == (0, "", "")


@pytest.mark.parametrize(
    "source",
    [
        "",
        "enum Side { Lhs, At(u32) } struct Both<T> { a: T, b: Side } type Pair = Both<f32>; const N: usize = 2;",
        LAUNCH + "<I: Int>(x: &mut Array<I>) { x[0] = x[0] << 1 & x[1]; }",
        LAUNCH + "(x: &Tensor<f32>, y: &mut Tensor<f32>) { y[0, 1, 2] = x[0, 1]; }",
        LAUNCH + "(x: &mut Tensor<f32>) { x[0, 0, 0, 0, 0, 0] = 1.0; }",
        LAUNCH + '<const N: usize>(x: &mut Array<u32>) { static_assert(N == 24, "24"); x[0] = N as u32; }',
        LAUNCH + "<const N: usize>(x: &mut Array<f32>) { let a: [f32; N] = [1.0, 2.0, 3.0]; x[0] = a[2]; }",
        LAUNCH + "(x: &mut Array<f32>) { comptime if false { x[0] = true; } }",
        "kernel fn k(x: &mut Array<u32>) { shared s: [u32; CUBE_DIM]; s[UNIT_POS] = 1; sync_cube(); x[0] = s[1]; }",
        LAUNCH + "<F: Float>(x: &View<Line<F>, (i32, i32)>, y: &mut View<Line<F>, usize>) { y[0] = x[0, 1]; }",
        LAUNCH + "<T, C>(x: &View<T, C>, y: &mut View<T, C>, at: C) { y[at] = x[at]; }",
        ROWS + LAUNCH + "(x: &mut TypedView<f32, Rows>) { x[0, 1] = x.layout().cols as f32; }",
        ROWS + LAUNCH + "<L: Layout>(x: &mut Array<f32>, l: L) { x.view(l)[0, 1] = 1.0; }",
        LAUNCH + "<V: VirtualTensor<f32>>(x: &V, y: &mut Array<f32>) { y[0] = x.read(0); }",
        LAUNCH + "(x: &impl VirtualTensor<Line<f16>>, y: &mut Array<Line<f16>>) { y[0] = x.read(0); }",
        LAUNCH + "<F: Float, V: VirtualTensor<Line<F>>>(x: &V, y: &mut Array<Line<F>>) { y[0] = x.read(0); }",
        "fn first<F: Float>(x: View<F, usize>, y: &mut View<F, usize>) { y[0] = x[0]; }",
        CUBES
        + "<F: Float>(x: &mut TensorMap<F>) { shared t: [F; 1024]; x.load(&mut t, (0, 0)); x.store(&t, (0, 32)); }",
        "#[launch(cubes = 2, cube_dim = 32, cluster = 2)] kernel fn k(x: &mut Array<f32>) { x[0] = 1.0; }",
        OPS + "fn twice<O: Op>(x: f32) -> f32 { O::f(O::f(x)) }",
        "trait Area { const SIDES: u32; fn one(&self) -> f32; fn two(&self) -> f32 { 2.0 * self.one() } } struct S;"
        "impl Area for S { const SIDES: u32 = 4; fn one(&self) -> f32 { 1.0 } }",
    ],
)
def test_right_code_passes_in_silence(check, source):
    assert check(source) == (0, "")


@pytest.mark.parametrize(
    "source",
    [
        LAUNCH + "<F: Float>(x: &mut Array<F>, n: i32) { x[0] = «x[0] + n»; }",
        LAUNCH + "<I: Int>(x: &mut Array<Line<I>>) { x[0] = «totl»; }",
        LAUNCH + "(x: &mut Tensor<f32>) { x[0, 1, 2] = 1.0; x[0, 1, 2] = «true»; }",
        LAUNCH + "(x: &mut Array<f32>, comptime fast: bool = false) { comptime if fast { x[0] = «true»; } }",
        LAUNCH + "(x: &mut Array<f32>, b: Option<&Array<i32>>) { if let Some(b) = b { x[0] = «b[0]»; } }",
        LAUNCH + '(x: &mut Array<f32>) { comptime if TARGET.name == "wgsl" { x[0] = «true»; } }',
        LAUNCH + '<const N: usize>(x: &mut Array<u32>) { static_assert(N == 24, "24"); x[0] = «N»; }',
        "kernel fn k(x: &mut Array<u32>) { if UNIT_POS == 0 { «sync_cube()»; } }",
        LAUNCH + "(x: &mut View<f32, (i32, i32)>) { x[0, 1] = «true»; }",
        LAUNCH + "(x: &mut View<f32, (i32, i32)>) { «x[0]» = 1.0; }",
        CUBES + "(x: &TensorMap<f32>) { shared t: [f32; 1024]; x.load(&mut t, (0, 0)); t[0] = «true»; }",
        LAUNCH + '(x: &mut Array<f32>) { comptime if TARGET.has("wgmma") { x[0] = «true»; } }',
        "fn unused<F: Float>(x: F) -> F { x * «scale» }",
        OPS + "impl Op for B { fn f(x: f32) -> f32 { «true» } }",
        "#[launch(units = «y.len()»)] kernel fn k<const N: usize>(y: &mut Array<Line<f32, N>>) { y[0] = y[1]; }",
        CUBES + "<T>(x: &mut Array<T>) { if UNIT_POS == 0 { «sync_cube()»; } x[0] = sqrt(x[1]); }",
        "struct Unused { a: «f33» }",
        "enum Unused { A(«f33») }",
        "const UNUSED: u8 = «256»;",
    ],
)
def test_a_mistake_is_found_at_its_place(check, source):
    status, told = check(source.replace("«", "").replace("»", ""))
    assert status == 1
    assert told.count("error:") == 1
    assert f"--> k.cube:1:{source.index('«') + 1}\n" in told


@pytest.mark.parametrize(
    "source, sample",
    [
        (LAUNCH + "<F: Float>(x: &mut Array<F>, scale: f32) { x[0] *= scale; }", "F = f16"),
        (LAUNCH + "<N: Numeric>(x: &mut Array<N>) { x[0] = 1.5; }", "N = i32"),
    ],
)
def test_a_kernel_that_is_narrower_than_its_bound_gets_a_warning(check, source, sample):
    status, told = check(source)
    assert status == 0 and told.startswith("warning: ") and f"found with {sample}," in told


def team_sums(size, units=64, first=""):
    return f"""use std::reduce::{{Sum, Teams, team_reduce}};
    #[launch(cubes = 1, cube_dim = {units})] kernel fn k(n: &Array<u32>, x: &mut Array<f32>) {{ {first}
        for i in 0..n[0] {{ x[UNIT_POS] = «team_reduce»(Sum, x[UNIT_POS], Teams {{ size: {size}, apart: 1 }}); }}
    }}"""


@pytest.mark.parametrize(
    "source, target",
    [
        (team_sums(16), "opencl"),
        (team_sums(2), "opencl"),
        (team_sums(16, first='static_assert(TARGET.has("planes"), "shuffles");'), "wgsl"),
        (team_sums(16, 512, 'static_assert(TARGET.has("planes"), "shuffles");'), "wgsl"),
        (team_sums(64, first='static_assert(TARGET.name == "hip", "AMD");'), "hip:gfx1100"),
        (team_sums("TEAM").replace("f32>)", "f32>, comptime TEAM: usize = 16)"), "opencl"),
        (CUBES + "() { shared s: [f32; 4]; if PLANE_DIM == 1 && s[0] > 0.0 { «sync_cube»(); } }", "opencl"),
        (
            "#[launch(cubes = 1, cube_dim = 32)] kernel fn «k»(x: &mut Array<f32>) {"
            "shared s: [f32; 100000]; s[UNIT_POS] = 1.0; sync_cube(); x[0] = s[x.len()]; }",
            "cuda:sm_90a",
        ),
    ],
)
def test_a_mistake_that_only_some_targets_meet_names_one(check, source, target):
    status, told = check(source.replace("«", "").replace("»", ""))
    before = source[: source.index("«")].split("\n")
    assert status == 1 and told.count("error:") == 1
    assert f"--> k.cube:{len(before)}:{len(before[-1]) + 1}\n" in told and f"TARGET = {target}" in told


def staged(units, floats, first=""):
    return f"""#[launch(cubes = 1, cube_dim = {units})] kernel fn k(x: &mut Array<f32>) {{ {first}
        shared s: [f32; {floats}]; s[UNIT_POS] = x[1]; sync_cube(); x[0] = s[x.len()];
    }}"""


@pytest.mark.parametrize("units, floats", [(512, 512), (64, 6000)])
def test_a_limit_of_some_targets_gets_a_warning_unless_the_kernel_is_not_for_them(check, units, floats):
    status, told = check(staged(units, floats))
    assert status == 0 and told.startswith("warning: ") and "found with TARGET = wgsl;" in told
    for need in (
        'ptx("fence.sc.cta;");',
        "x[2] = sqrt(x[2] as f64) as f32;",
        'static_assert(TARGET.has("mma"), "fast");',
    ):
        assert check(staged(units, floats, need)) == (0, "")


def test_a_barrier_that_every_unit_reaches_passes(check):
    source = team_sums(16).replace("«", "").replace("»", "")
    assert check(source.replace("0..n[0]", "0..cube_uniform(n[0])")) == (0, "")


def test_an_item_that_no_sample_fits_gets_a_warning(check):
    status, told = check("trait Op { fn f(x: f32) -> f32; } fn apply<O: Op>(x: f32) -> f32 { O::f(x) }")
    assert status == 0 and told.startswith("warning: no sample gets through `apply`")


def test_each_mistake_is_told_once_and_every_file_is_checked(check):
    Path("shared_part.cube").write_text("pub fn half(x: f32) -> f32 { x / two }")
    Path("other.cube").write_text("use shared_part::half; fn f() -> u32 { 1.5 } fn g() -> f32 { half(true) }")
    status, told = check("use shared_part::half; fn f() -> f32 { half(1.0) }", "absent.cube", "other.cube")
    assert status == 1
    assert [told.count(each) for each in ("cannot find `two`", "cannot read absent.cube", "error:")] == [1, 1, 4]


def test_a_parameter_of_any_type_may_need_one_that_is_no_sample(check):
    status, told = check(LAUNCH + "<X>(x: &X, y: &mut Array<f32>) { y[0] = x.read(0); }")
    assert status == 0 and told.startswith("warning: no sample gets through `k`")
    assert check(LAUNCH + "<T>(x: &Array<T>, y: &mut Array<f32>) { y[0] = x[0].read(0); }")[0] == 1


@pytest.mark.parametrize(
    "source",
    [
        # A sample that the alias refuses has not got further than one that reaches the body.
        "type Lines<T> = Array<Line<T>>;" + LAUNCH + "<T, X>(x: &X, y: &mut Lines<T>) { y[0] = x.read(0); }",
        "use std::coordinates::Coordinates;" + LAUNCH + "<C: Coordinates, X>(at: C, x: &X, y: &mut Tensor<f32>) {"
        "comptime if C::RANK > 1 { x.read(0); } y[0, 0] = y[at]; }",
    ],
)
def test_a_poor_sample_is_not_taken_for_a_mistake(check, source):
    status, told = check(source)
    assert status == 0 and told.startswith("warning: no sample gets through `k`")


def test_a_tuple_is_a_sample(check):
    assert check("fn first<T: Tuple>(t: T) -> usize { t[2] }") == (0, "")
    assert check("fn first<T: Tuple>(t: T) -> usize { t[0] + absent }")[0] == 1


def test_a_constant_generic_needs_a_whole_type(check):
    assert "`_` is not a complete type" in check(LAUNCH + "<const N: _>() { let a = [1; N]; }")[1]


def test_a_search_that_runs_out_of_time_does_not_blame_a_call_of_the_library(check, monkeypatch):
    monkeypatch.setattr("cubec.compiler.samples.search._SEARCH_SECONDS", -1)
    source = "use std::coordinates::volume;" + LAUNCH + "<C>(shape: C) { %s }"
    status, told = check(source % "volume(shape);")
    assert status == 0 and told.startswith("warning: no sample gets through `k`")
    assert check(source % "absent(0);")[0] == 1


def test_each_part_of_a_comptime_value_gets_a_sample(check):
    types = "struct Step { gain: f32, taps: [u8; 2], pair: (bool, u8) } enum Mode { Off, On { step: Step } }"
    body = "comptime match mode { Mode::Off => {} Mode::On { step } => { comptime if step.pair.0 { absent; } } }"
    status, told = check(f"{types} {LAUNCH}(comptime mode: Mode) {{ {body} }}")
    assert status == 1 and "cannot find `absent`" in told
    assert "mode = On, mode.On.step.gain = 1.0, mode.On.step.taps[..] = 4, mode.On.step.pair.0 = true" in told
