import numpy as np
import pytest

import cubec

HEAD = "#[launch(cubes = 2, cube_dim = 64)]\nkernel fn main(out: &mut Array<i32>) { shared s: [i32; 64];\n"


@pytest.mark.parametrize(
    "body, word",
    [
        ("s[UNIT_POS] = 1; sync_cube(); s[UNIT_POS] = 2; out[ABSOLUTE_POS] = s[63 - UNIT_POS];", "race"),
        ("if UNIT_POS == 0 { out[0] += 1; }", "race"),
        ("out[ABSOLUTE_POS] = s[UNIT_POS];", "unwritten"),
        ("out.write_unchecked(ABSOLUTE_POS + 1, 1);", "128"),
    ],
)
def test_the_interpreter_finds_it(body, word):
    with pytest.raises(cubec.KernelError, match=word) as error:
        cubec.compile(HEAD + body + "\n}", device="interp").main(np.zeros(128, "i4"))
    assert error.value.line == 3


@pytest.mark.parametrize(
    "body, word",
    [
        ("out[ABSOLUTE_POS + 1] = 1;", "128"),
        ('assert(ABSOLUTE_POS != 70, "bad label");', "bad label"),
    ],
)
def test_debug_mode_finds_it_on_any_device(build, body, word):
    with pytest.raises(cubec.KernelError, match=word) as error:
        build(HEAD + body + "\n}").main.using(debug=True)(np.zeros(128, "i4"))
    assert error.value.line == 3


def test_a_failed_check_of_the_library_is_reported_at_the_innermost_line_of_the_users():
    source = """use std::fault::check;
        fn inner(unit: usize) { check(unit < 3, "too far"); }
        fn outer() { inner(UNIT_POS); }
        #[launch(cubes = 1, cube_dim = 4)] kernel fn main() { outer(); }"""
    with pytest.raises(cubec.KernelError, match="unit 3: too far") as error:
        cubec.compile(source, device="interp").main()
    assert [error.value.line, *(span.line for _, span in error.value.notes)] == [2, 3, 4]


def test_print_works_on_any_device_and_its_text_stays_text(build, capfd):
    build(HEAD + 'if ABSOLUTE_POS == 70 { print("100%s */ {} {}", UNIT_POS, 1.5); }\n}').main(np.zeros(1, "i4"))
    assert "100%s */ 6 1.5" in capfd.readouterr().out


TEXTS = r"""#[launch(units = 2)]
kernel fn main(fails: bool) {
    if ABSOLUTE_POS == 1 { print("\"q\" 'r' {{b}} {{{}}} \\n \\ */ // /* %d {{{{ x }}}} {{% #}} é漢😀\tz\nnext", 7); }
    assert(!fails, "\"q\" {} \\ */ %s {{ x }} é漢😀");
}"""


def test_any_text_comes_through_unchanged(build, capfd):
    with pytest.raises(cubec.KernelError) as error:
        build(TEXTS).main.using(debug=True)(True)
    assert capfd.readouterr().out == "\"q\" 'r' {b} {7} \\n \\ */ // /* %d {{ x }} {% #} é漢😀\tz\nnext\n"
    assert error.value.message.endswith(': "q" {} \\ */ %s {{ x }} é漢😀') and error.value.line == 4


def test_print_shows_each_type_alike_on_every_device(build, device, capfd):
    wide = {"f64", "i64"} <= cubec.device(device).features
    kernel = build(f"""#[launch(units = 3)]
        kernel fn main(i: i32, x: f32) {{
            print("unit {{}}", ABSOLUTE_POS);
            if ABSOLUTE_POS > 0 {{ return; }}
            print("{{}} {{}} {{}} {{}} {{}}", i < 0, i as i8, i as u8, i as i16, i as u32);
            print("{{}} {{}} {{}} {{}} {{}}", x, x as f16, x as bf16, x as e4m3, x as e5m2);
            print("{{}} {{}}", Line::<f32, 2>::new(x, -x), Line::<i32, 2>::new(i, 1) > 0);
            comptime if {str(wide).lower()} {{ print("{{}} {{}}", i as u64, x as f64); }}
        }}""").main
    kernel(-3, 0.1)
    expected = ["true -3 253 -3 4294967293", "0.1 0.099975586 0.100097656 0.1015625 0.09375"]
    expected += ["[0.1, -0.1] [false, true]", *["18446744073709551613 0.10000000149011612"] * wide]
    lines = capfd.readouterr().out.splitlines()
    assert [line for line in lines if "unit" not in line] == expected
    assert sorted(line for line in lines if "unit" in line) == ["unit 0", "unit 1", "unit 2"]


FAULTS = """fn third(x: &Array<i32>, i: i32) -> i32 { x[i] }
#[launch(cubes = 2, cube_dim = 4)]
kernel fn main(which: i32, i: i32, x: &Array<i32>, t: &mut Tensor<i32>) {
    shared s: [i32; 5];
    let mut local = [1, 2, 3];
    if ABSOLUTE_POS != 6 { return; }
    if which == 0 { local[0] = third(x, i); }
    if which == 1 { t[1, i] = 1; }
    if which == 2 { s[i] = 1; }
    if which == 3 { local[i] = 1; }
    if which == 4 { local[0] = Line::<i32, 2>::splat(1)[i]; }
    if which == 5 { let part = &x[2..4]; local[0] = part[i]; }
    if which == 6 { assert(i < 0); }
    t[0, 0] = local[0];
}"""


def test_debug_mode_names_the_index_the_length_and_the_unit(build):
    kernel, x = build(FAULTS).main, np.ones(8, "i4")
    for which, (index, line, message) in enumerate(
        [
            (-1, 1, "index -1 is out of range for `x`, of length 8, in unit 6"),
            (4, 8, "index 4 of axis 1 is out of range for `t`, of length 4, in unit 6"),
            (5, 9, "index 5 is out of range for `s`, of length 5, in unit 6"),
            (3, 10, "index 3 is out of range for `local`, of length 3, in unit 6"),
            (2, 11, "index 2 is out of range for `Line::<i32, 2>::splat(1)`, of length 2, in unit 6"),
            (2, 12, "index 2 is out of range for `part`, of length 2, in unit 6"),
            (0, 13, "assertion failed in unit 6: i < 0"),
        ]
    ):
        t = np.full((2, 4), 9, "i4")
        with pytest.raises(cubec.KernelError) as error:
            kernel.using(debug=True)(which, index, x, t)
        assert (error.value.message, error.value.line) == (message, line) and (t == 9).all()
        kernel(which, index, x, t)
        assert t[0, 0] == (which not in (0, 4, 5))
    kernel.using(debug=True)(1, 3, x, t)
    assert t[1, 3] == 1


ASSERTING = """fn bump(n: &mut i32) -> bool { *n += 1; true }
#[launch(units = 1)]
kernel fn main(out: &mut Array<i32>) { let mut n = 0; assert(bump(&mut n)); out[0] = n; }"""


def test_an_assertion_is_evaluated_only_when_debugging(build):
    for debug in False, True:
        build(ASSERTING).main.using(debug=debug)(out := np.full(1, 9, "i4"))
        assert out[0] == debug


@pytest.mark.parametrize("target", ["cuda", "hip", "wgsl", "opencl"])
def test_an_assertion_leaves_no_trace_without_debugging(target):
    sources = ASSERTING, ASSERTING.replace("assert(bump(&mut n));", "")
    with_it, without = (cubec.compile(source).main.emit(target, np.zeros(1, "i4")) for source in sources)
    assert with_it == without


def test_line_information_points_cuda_at_the_source(tmp_path):
    path = tmp_path / '"é" x.cube'
    path.write_text("#[launch(units = 1)]\nkernel fn main(out: &mut Array<i32>) {\n\n    out[0] = 5;\n}")
    kernel, out = cubec.load(path).main, np.zeros(1, "i4")
    lines = kernel.using(line_information=True).emit("cuda", out).splitlines()
    marker = lines[next(at for at, line in enumerate(lines) if "] = 5;" in line) - 1].strip()
    assert marker.startswith('#line 4 "') and marker.endswith(' x.cube"')
    assert "#line" not in kernel.emit("cuda", out)
    assert "\\042" not in marker, "ptxas refuses a quotation mark in a file's name"


def test_line_information_marks_each_round_of_an_unrolled_loop():
    kernel = cubec.compile("""#[launch(units = 1)] kernel fn main(out: &mut Array<i32>) {
        let steps = [out[0], out[1], out[2]];
        for i in 0..3 { out[i + 3] = steps[i]; }
    }""").main
    lines = kernel.using(line_information=True).emit("cuda", np.zeros(6, "i4")).splitlines()
    markers = [lines[at - 1].split()[:2] for at, line in enumerate(lines) if "] = " in line]
    assert markers == [["#line", "3"]] * 3
