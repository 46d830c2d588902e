"""`--explain`. After a change to the schedule, review what `pytest --update-golden` makes of tests/golden/blocks."""

import sys

import numpy as np
import pytest
from support.devices import compiler
from support.paths import EXAMPLES, SUPPORT

import cubec
from cubec.cli import main
from cubec.runtime import devices
from cubec.runtime.devices import ptxas

PAGE = SUPPORT / "blocks.cube"
SMALL = """
    #[launch(over = c.shape(0), block = 16)]
    kernel fn small(a: &Tensor<f16>, b: &Tensor<f16>, c: &mut Tensor<f32>) {
        let sums = a.load::<16, 16>((POS, 0)) @ b.load::<16, 16>((0, 0));
        c.store(sums - sums.row_max(), (POS, 0));
    }"""
LOOP = """
    #[launch(over = c.shape(), block = (64, 64))]
    kernel fn k(a: &Tensor<f16>, b: &Tensor<f16>, c: &mut Tensor<f32>, shift: usize) {
        let (mut sums, mut at) = (Block::<f32, 64, 64>::splat(0.0), 0usize);
        for k in (0..a.shape(1)).step_by(32) { sums += LEFT @ b.load::<32, 64>((k, 0)); LAST }
        c.store(sums, POS);
    }"""
HALVES, SUMS = np.zeros((64, 64), "f2"), np.zeros((64, 64), "f4")


@pytest.fixture
def no_ptxas(monkeypatch):
    """Its figures change with NVRTC's version."""
    monkeypatch.setattr(ptxas, "_report", lambda *_: ["(left out)"])


@pytest.mark.parametrize(
    "name, options",
    [
        ("sm_90a", "cuda --arch sm_90a --set F=bf16 width=4096 size=128"),
        ("two_groups", "cuda --arch sm_90a --kernel attention --set size=64 m=128 n=64"),
        ("sm_80", "cuda --set F=bf16 width=4096 size=32 m=64 n=32"),
        ("hip", "hip --set F=bf16 width=4096 size=32 m=64 n=32"),
        ("wgsl", "wgsl --set F=bf16 width=4096 size=32 m=64 n=32"),
    ],
)
def test_the_report_is_as_recorded(name, options, no_ptxas, golden, capsys):
    assert main(["build", str(PAGE), "--explain", "--target", *options.split(), "T=bf16"]) == 0
    golden(f"blocks/explain.{name}.txt", capsys.readouterr().out)


@pytest.mark.parametrize("target, suffix", [("cuda", "cu"), ("hip", "hip"), ("wgsl", "wgsl"), ("opencl", "cl")])
def test_the_source_is_as_recorded(target, suffix, golden):
    golden(f"blocks/small.{suffix}", cubec.compile(SMALL).small.emit(target, HALVES, HALVES, SUMS))


@pytest.mark.parametrize(
    "arch, left, last, reason",
    [
        ("sm_90a", "a.load_or::<64, 32>((0, k), 1.0)", "", "its fill is not zero"),
        ("sm_90a", "a.load::<64, 32>((0, k + shift))", "", "its origin is not known to be a multiple of 16 bytes"),
        ("sm_90a", "(a.load::<64, 32>((0, k)) * 2.0)", "", "it is computed from what is loaded"),
        (
            "sm_90a",
            "a.load::<64, 32>((sums.max() as usize, k))",
            "",
            "where or whether it is loaded depends on a block",
        ),
        ("sm_80", "a.load::<64, 32>((0, at))", "at += 32;", "it depends on a variable"),
        ("sm_80", "a.load::<64, 32>((0, k))", "if k == shift { break; }", "its loop can be left early"),
    ],
)
def test_why_an_operand_takes_a_slower_copy(arch, left, last, reason, no_ptxas):
    kernel = cubec.compile(LOOP.replace("LEFT", left).replace("LAST", last)).k
    lines = kernel.explain(f"cuda:{arch}", HALVES, HALVES, SUMS, 0).splitlines()
    (line,) = (each for each in lines if each.strip().startswith("left"))
    assert f", since {reason}" in line
    assert ("cp.async" if "sums" in left or arch == "sm_80" else "plain copies") in line


def test_names_in_functions_and_structs_and_a_narrow_load():
    report = cubec.compile("""
        struct Running { total: Block<f32, 8, 1> }
        fn sums(x: &Tensor<f32>, column: usize) -> Block<f32, 8, 1> {
            let part = x[iota::<8, 1>(), column + 2 * iota::<1, 32>()];
            part.row_sum()
        }
        #[launch(over = 1, block = 1)]
        kernel fn k(x: &Tensor<f32>, out: &mut Tensor<f32>) {
            let mut running = Running { total: Block::splat(0.0) };
            for column in 0..x.shape(1) { running.total += sums(x, column); }
            out.store(running.total, (0, 0));
        }""").k.explain("wgsl", SUMS, SUMS.copy())
    rows = [" ".join(line.split()) for line in report.splitlines()]
    for start in "line 4 part Block<f32, 8, 32>", "line 9 running_total Block<f32, 8, 1>":
        assert any(row.startswith(start) for row in rows), report
    assert (
        "line 4 8 x 32 load from `x` 4 bytes at a time, since its elements are not known to be neighbours in `x`"
        in rows
    )


def test_a_loop_prefetches_only_what_no_other_cube_loads(no_ptxas):
    kernel = cubec.compile("""
        #[launch(over = x.shape(0), block = 4)]
        kernel fn k(x: &Tensor<f32>, v: &Array<f32>, out: &mut Array<f32>) {
            let mut sums = Block::<f32, 4, 256>::splat(0.0);
            for k in (0..x.shape(1)).step_by(256) { sums += x.load::<4, 256>((POS, k)) * v.load::<1, 256>(k); }
            out.store(sums.row_sum().t(), POS);
        }""").k
    arguments = SUMS, np.zeros(64, "f4"), np.zeros(64, "f4")
    report = kernel.explain("cuda:sm_90a", *arguments)
    assert "4 x 256 prefetched load from `x`" in report and "1 x 256 load from `v`" in report
    # Without the second bound, ptxas waits for each load before it starts the next.
    assert "__launch_bounds__(128, 1)" in kernel.emit("cuda:sm_90a", *arguments)


def test_a_spill_shows():
    compiler("nvrtc")
    kernel, x = cubec.load(PAGE).softmax, np.zeros((1, 4096), "f4")
    assert "no spills" in kernel.explain("cuda", x, x)
    # 1,024 units have 64 registers each.
    assert "SPILLS: " in kernel.using(cube_dim=1024).explain("cuda", x, x, width=80 << 10)


def test_a_serialised_wgmma_shows():
    compiler("nvrtc")
    source = cubec.compile(LOOP.replace("LEFT", "a.load::<64, 32>((0, k))").replace("LAST", "")).k
    source = source.emit("cuda:sm_90a", HALVES, HALVES, SUMS, 0)
    assert not any("SERIALISED" in line for line in ptxas._report(source, "sm_90a"))
    calling = source.replace('asm volatile("wgmma.commit', 'printf("!"); asm volatile("wgmma.commit')
    assert ptxas._report(calling, "sm_90a")[-1].startswith("wgmma is SERIALISED due to")
    hasty = source.replace("wgmma.wait_group.sync.aligned", "//")
    assert ptxas._report(hasty, "sm_90a")[-1] == "ptxas has added a wait for wgmma"


def test_a_unit_kernel_without_nvrtc(monkeypatch, capsys):
    monkeypatch.delattr(devices, "nvrtc", raising=False)
    monkeypatch.setitem(sys.modules, "cubec.runtime.devices.nvrtc", None)
    words = [
        "build",
        str(EXAMPLES / "softmax/softmax.cube"),
        "--target",
        "cuda",
        "--set",
        "F=f32",
        "kept=1",
        "--explain",
    ]
    assert main(words) == 0
    report = capsys.readouterr().out
    assert "Cubes\n  128 units\n" in report and "32  `partial`" in report and "NVRTC is missing" in report
    assert main([*words, "--dump", "ir"]) == 2 and "does not go with --dump" in capsys.readouterr().err
