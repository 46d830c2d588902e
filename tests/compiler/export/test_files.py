"""`cubec export`: the files that it writes, and what it refuses. Its launchers run in the files beside this."""

import shlex
from pathlib import Path

import pytest
from support.paths import EXAMPLES, SUPPORT

from cubec.cli import generated, main

SAXPY = "export saxpy.cube --set F=f32 -o out"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUBEC_TRACEBACK", raising=False)
    Path("saxpy.cube").write_bytes((EXAMPLES / "saxpy/saxpy.cube").read_bytes())


def written():
    return {path.name: path.read_text("utf-8") for path in sorted(Path("out").iterdir())}


@pytest.mark.parametrize(
    ("kind", "options", "names"),
    [
        ("cuda", "--for cpp --set F=bf16", ["bias.cu", "bias.h"]),
        ("hip", "--for cpp --arch gfx1100 --line-size 2 --set F=f32", ["bias.h", "bias.hip"]),
        ("js", "--for js --set F=f32", ["bias.add_bias.wgsl", "bias.d.ts", "bias.js"]),
    ],
)
def test_golden(kind, options, names, golden):
    words = f"{options} --set bias=Some --name bias -o out".split()
    assert main(["export", str(SUPPORT / "exported/golden.cube"), *words]) == 0
    assert list(written()) == names
    for name, text in written().items():
        golden(f"export/{kind}/{name}", generated.without_checksum(text))


COARSENED = ", cubes that cover 1024 positions"


@pytest.mark.parametrize(
    ("options", "summaries"),
    [
        ("", [", LINE_SIZE = 4", "", *[COARSENED] * 2]),
        (
            "--line-size 2",
            [", LINE_SIZE = 2", ", LINE_SIZE = 2, cubes that cover 512 positions", f", LINE_SIZE = 2{COARSENED}"],
        ),
        ("--line-size 1 --set usize=u64", [f", 64-bit usize{it}" for it in ("", ", a folded grid", *[COARSENED] * 2)]),
        ("--line-size 1 --in-place x,y", ["", COARSENED, COARSENED] * 2),
    ],
)
def test_only_variants_that_a_launch_can_need_are_written(options, summaries):
    assert main(f"{SAXPY} --for cpp {options}".split()) == 0
    start, lines = "// saxpy, with F = f32", written()["saxpy.cu"].split("\n")
    assert [line.removeprefix(start) for line in lines if line.startswith(start)] == summaries


@pytest.mark.parametrize(
    "declaration",
    [
        'kernel fn wide(y: &mut Array<Line<f32>>) { static_assert(LINE_SIZE == 4, "four"); }',
        "kernel fn wide(y: &mut Array<Line<f32>>, lanes: Line<f32>) { y[ABSOLUTE_POS] = lanes; }",
    ],
    ids=["does not compile", "takes other arguments"],
)
def test_a_kernel_that_cannot_be_narrowed_has_only_its_widest_lines(declaration):
    Path("wide.cube").write_text(f"#[launch(units = y.lines())] {declaration}")
    assert main("export wide.cube --for cpp -o out".split()) == 0
    assert written()["wide.cu"].count("__global__") == 1


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (SAXPY, 2, "--for"),
        ("export saxpy.cube --for js -o out", 2, "`saxpy` needs `F`; add, for example, --set F=f32"),
        (f"{SAXPY} --for js --arch sm_80", 2, "--target and --arch go with --for cpp"),
        (f"{SAXPY} --for cpp --target cuda --arch gfx942", 2, "`gfx942` is not a CUDA architecture"),
        (f"{SAXPY} --for cpp --kernel saxpi", 2, "did you mean `saxpy`"),
        (f"{SAXPY} --for cpp --set G=f32", 2, "there is no `G` to set"),
        (f"{SAXPY} --for cpp --name ../up", 2, "cannot name the exported files"),
        (f"{SAXPY} --for cpp --name 'a\"b'", 2, "cannot name the exported files"),
        (f"{SAXPY} --for cpp --in-place x", 2, "--in-place takes two or more buffers"),
        (f"{SAXPY} --for cpp --in-place x,z", 2, "no kernel has all these buffers"),
        (f"{SAXPY}.js --for js", 2, "-o takes a folder"),
        (f"{SAXPY} --for js --set usize=u64", 1, "has no 64-bit integers"),
        ("export other.cube --for js --kernel prints -o out", 1, "cannot print; run it from Python"),
        ("export other.cube --for js --kernel roomy -o out", 1, "this wgsl target's limit is 16384"),
        ("export other.cube --for js --kernel gaussian -o out", 1, "JavaScript has no `erf`"),
        ("export other.cube --for cpp --kernel mixed --in-place x,y -o out", 1, "they hold different types"),
    ],
)
def test_a_refused_export_says_why_and_writes_nothing(line, status, message, capsys):
    Path("other.cube").write_text(
        """
        #[launch(units = 1)] kernel fn prints(x: f32) { print("{}", x); }
        #[launch(cubes = 1, cube_dim = 1)]
        kernel fn roomy(y: &mut Array<f32>) { shared s: [f32; 5000]; y[0] = s[y.len()]; }
        #[launch(units = 1)] #[require(erf(x) > 0.5)] kernel fn gaussian(x: f32) {}
        #[launch(units = 1)] kernel fn mixed(x: &Array<u32>, y: &mut Array<f32>) { y[0] = x[0] as f32; }
        """
    )
    assert main(shlex.split(line)) == status
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("layout", ["Broadcast<C, C>", "Clamped<C>", "Wrapped<C>", "Reflected<C>", "Im2col<usize>"])
def test_a_layout_is_tested_for_repeats_only_where_it_is_written(layout):
    Path("k.cube").write_text(
        "use std::layout::*; type C = (usize, usize); #[launch(over = out.shape())]"
        "kernel fn k(x: &View<f32, C>, out: &mut View<f32, C>) { out[POS] = x[POS]; }"
    )
    assert main([*"export k.cube --for js -o out --set".split(), f"x.layout={layout}", f"out.layout={layout}"]) == 0
    assert ["`out` repeats" in written()["k.js"], "`x` repeats" in written()["k.js"]] == [True, False]
