"""What each example's kernels compile to, kept under tests/golden and put through each target's real compiler.

Generics take the first sample that `cubec check` would try. `pytest --update-golden` rewrites the files.
"""

import functools
import importlib
import shutil
import subprocess
from pathlib import Path

import dawn
import pytest

import cubec
from cubec.cli import files, joining
from cubec.cli.build import SUFFIXES
from cubec.compiler import pipeline, targets
from cubec.compiler.sample_search import sample_kernel

ROOT = Path(__file__).parents[1]
PROGRAMS = {path.stem: files.load(path) for path in sorted((ROOT / "examples").glob("*.cube"))}
KERNELS = [f"{file}.{kernel}" for file, program in PROGRAMS.items() for kernel in program.kernels]
# The first is the default. Another has a golden file only where its source differs.
ARCHITECTURES = {"cuda": ("sm_80", "sm_90a"), "hip": ("gfx942", "gfx1100"), "wgsl": (None,), "opencl": (None,)}
# All kernels in one source, as `cubec build` prints those of a file.
JOINED = "joined"


@functools.cache
def generated(kernel, target, arch):
    file, _, name = kernel.partition(".")
    return pipeline.generate(sample_kernel(PROGRAMS[file], name, targets.default_target(target, arch)))


def source(kernel, target, arch=None):
    if kernel == JOINED:
        every = [generated(each, target, arch) for each in KERNELS]
        return joining.join({each.description.entry: each.source for each in every})
    return generated(kernel, target, arch).source


def expected_files(kernel, target):
    default, *others = ARCHITECTURES[target]
    text, suffix = source(kernel, target, default), SUFFIXES[target]
    differing = {arch: other for arch in others if (other := source(kernel, target, arch)) != text}
    return {f"{kernel}.{suffix}": text} | {f"{kernel}.{arch}.{suffix}": other for arch, other in differing.items()}


def compiler(name):
    try:
        module = importlib.import_module(f"cubec.runtime.devices.{name}")
        (module.version if name == "nvrtc" else module.toolchain)()
    except (ImportError, cubec.DeviceError) as error:
        pytest.skip(f"missing driver: {name} ({error})")
    return module


def driver(name):
    try:
        return cubec.device(name)
    except cubec.DeviceError as error:
        pytest.skip(f"missing driver: {error}")


@pytest.mark.parametrize("target", targets.NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_source_is_as_recorded(kernel, target, golden):
    for name, text in expected_files(kernel, target).items():
        golden(f"{target}/{name}", text)


@pytest.mark.parametrize("target", targets.NAMES)
def test_no_golden_file_is_left_over(target, request):
    expected = {name for kernel in KERNELS for name in expected_files(kernel, target)}
    left_over = [path for path in (ROOT / "tests/golden" / target).iterdir() if path.name not in expected]
    while left_over and request.config.getoption("update_golden"):
        left_over.pop().unlink()
    assert not left_over, "no example gives these; run pytest with --update-golden"


@pytest.mark.parametrize(
    "name, target, arch",
    [(name, target, arch) for name, target in (("nvrtc", "cuda"), ("hiprtc", "hip")) for arch in ARCHITECTURES[target]],
)
@pytest.mark.parametrize("kernel", [*KERNELS, JOINED])
def test_run_time_compiler_takes_it(kernel, name, target, arch):
    binary = compiler(name).compile_source(source(kernel, target, arch), arch)
    for each in KERNELS if kernel == JOINED else [kernel]:
        assert generated(each, target, arch).description.entry.encode() in binary


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("kernel", KERNELS)
def test_nvcc_takes_it(kernel, tmp_path):
    (tmp_path / "kernel.cu").write_text(source(kernel, "cuda", "sm_90a"), encoding="utf-8")
    words = ["nvcc", "-std=c++17", "-arch=sm_90a", "-cubin", "kernel.cu"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert generated(kernel, "cuda", "sm_90a").description.entry.encode() in (tmp_path / "kernel.cubin").read_bytes()


@pytest.mark.parametrize("name, target", [("opencl", "opencl"), ("wgpu", "wgsl")])
@pytest.mark.parametrize("kernel", [*KERNELS, JOINED])
def test_driver_takes_it(kernel, name, target):
    description = generated(KERNELS[-1] if kernel == JOINED else kernel, target, None).description
    assert driver(name).load(pipeline.Generated(source(kernel, target), description))


def test_dawn_takes_them():
    complaints = dawn.check([source(kernel, "wgsl") for kernel in KERNELS])
    assert dict(zip(KERNELS, complaints, strict=True)) == dict.fromkeys(KERNELS, "")
