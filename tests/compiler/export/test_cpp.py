"""`cubec export --for cpp`: built by nvcc and run where there is a GPU, and built for HIP and run on the host."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import tile_references as reference
from support.devices import DEVICES
from support.exported.cases import Cases, Flat, Half, Only, Variant, documented, export
from support.paths import EXAMPLES, SUPPORT

import cubec
from cubec.cli import main

# Calls that differ only in their numbers are read from a file, which keeps the program quick to compile.
PROGRAM = """
#include <cstdio>
#include <{runtime}>
#include "kernels.h"
#include "grid.h"
#include "product.h"
#include "linear_gelu.h"
#include "tiles.h"
using namespace kernels_kernels;
using namespace grid_kernels;
using namespace product_kernels;
using namespace linear_gelu_kernels;
using namespace tiles_kernels;

int main() {{
    char* arena;
    if ({api}MallocManaged((void**)&arena, {size}) || !std::fread(arena, {size}, 1, stdin)) {{ return 1; }}
    uint32_t n[5];
    for (int turn = 0;; turn++) {{
        try {{
            switch (turn) {{
{calls}
            default:
                if (!std::fread(n, sizeof n, 1, stdin)) {{
                    return {api}DeviceSynchronize() || !std::fwrite(arena, {size}, 1, stdout);
                }}
                (n[0] ? floats : integers)({{{{n[1], n[2]}}, {{n[3], n[4]}}}}, nullptr);
            }}
        }} catch (const cubec::LaunchError& error) {{
            std::fputs(error.what(), stdout);
        }}
        std::fputc(0, stdout);
    }}
}}
"""
# Reads A and B, and writes their product.
BLOCK_PROGRAM = """
#include <cstdio>
#include <string>
#include <cuda_runtime.h>
#include "matmul.h"

int main(int, char** words) {
    size_t m = std::stoul(words[1]), n = std::stoul(words[2]), k = std::stoul(words[3]);
    __half *a, *b, *c;
    if (cudaMallocManaged(&a, 2 * m * k) || cudaMallocManaged(&b, 2 * k * n) || cudaMallocManaged(&c, 2 * m * n) ||
        !std::fread(a, 2 * m * k, 1, stdin) || !std::fread(b, 2 * k * n, 1, stdin)) {
        return 1;
    }
    matmul_kernels::matmul({a, {m, k}}, {b, {k, n}}, {c, {m, n}});
    return cudaDeviceSynchronize() || !std::fwrite(c, 2 * m * n, 1, stdout);
}
"""
ELEMENTS = {"float32": "float", "uint8": "uint8_t", "uint32": "uint32_t", "int32": "int32_t"}
# Structured dtypes, by their bits.
ELEMENTS |= {"void96": "Vec3", "void224": "Body"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"missing driver: {program}, which builds exported C++")


def spelled(cases, value):
    match value:
        case Only():
            return value.code
        case Half():
            return f"__half({value.value})"
        case Flat() | np.ndarray():
            view = value.view if isinstance(value, Flat) else value
            strides = tuple(stride // view.itemsize for stride in view.strides)
            extents = [view.size] if isinstance(value, Flat) else [view.shape, strides]
            return spelled(cases, (Only(f"({ELEMENTS[view.dtype.name]}*)(arena + {cases.locate(view)[1]})"), *extents))
        case Variant(enum="Option"):
            return f"Pair{spelled(cases, value.payload[0])}"
        case Variant():
            return f"{value.enum}::{value.name}" + spelled(cases, value.payload or ()) * (value.enum != "Mode")
        case dict() | tuple():
            items = value.values() if isinstance(value, dict) else value
            return f"{{{', '.join(spelled(cases, item) for item in items)}}}"
    return "std::nullopt" if value is None else str(value).lower()


def check_calls(folder, api, build):
    cases = Cases("cpp")
    spelled_out = [case for case in cases.cases if not isinstance(case.refusal, str)]
    calls = [
        f"case {number}: {case.kernel}({spelled(cases, case.arguments)[1:-1]}); break;"
        for number, case in enumerate(spelled_out)
    ]
    words = [
        [case.kernel == "floats", *each["a"], *each["b"]]
        for case in cases.cases[len(calls) :]
        for each in case.arguments
    ]
    runtime = "cuda_runtime.h" if api == "cuda" else "hip/hip_runtime.h"
    source = PROGRAM.format(api=api, runtime=runtime, size=cases.before.size, calls="\n".join(calls))
    (folder / "main.cpp").write_text(source)
    subprocess.run([*build, "-std=c++17", "main.cpp", "-o", "calls"], cwd=folder, check=True)
    given = cases.before.tobytes() + np.array(words, np.uint32).tobytes()
    printed = subprocess.run([folder / "calls"], input=given, stdout=subprocess.PIPE, check=True).stdout
    cases.check(printed[: -cases.before.size].decode().split("\0")[:-1], printed[-cases.before.size :])


def nvcc_for(arch):
    return ["nvcc", "--threads=3", "-gencode", f"arch={arch.replace('sm', 'compute')},code={arch}"]


def products_of(folder, program, export, arch):
    """Random matrices, each pair with what the program makes of them."""
    (folder / "main.cpp").write_text(program)
    subprocess.run([*nvcc_for(arch), "-std=c++17", "main.cpp", export], cwd=folder, check=True)
    random = np.random.default_rng(0)
    # TMA can describe the rows of the first two. The second has more blocks than the card has processors.
    for m, n, k in (200, 264, 136), (2048, 4096, 64), (199, 263, 131):
        a, b = (random.integers(-3, 4, shape).astype("f2") for shape in [(m, k), (k, n)])
        command = [folder / "a.out", *map(str, (m, n, k))]
        printed = subprocess.run(command, input=a.tobytes() + b.tobytes(), stdout=subprocess.PIPE, check=True).stdout
        yield a, b, np.frombuffer(printed, "f2").reshape(m, n)


@needs("g++")
def test_hip_launchers_match_numpy_on_the_host(tmp_path):
    # It has no matrix instructions, which g++ would not know.
    names = export(tmp_path, "--for", "cpp", "--arch", "gfx906")
    for name in names:
        source = (tmp_path / f"{name}.hip").read_text("utf-8")
        kernels = re.findall(r"^namespace (cubec_device\S+) {.*?^static __global__ void \S+ (\w+)", source, re.M | re.S)
        registered = " && ".join(f"register_kernel<{space}::{entry}>()" for space, entry in kernels)
        (tmp_path / f"{name}.cpp").write_text(f'#include "{name}.hip"\nstatic bool is_known = {registered};\n')
    checks = (
        "-fsanitize=undefined,float-cast-overflow -fsanitize-undefined-trap-on-error -Wall -Wextra -Werror -Wno-unused"
    )
    shim = ["-DSHIM_WAVEFRONT=64", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-isystem", SUPPORT / "exported"]
    sources = [SUPPORT / "hip_shim/hip/scheduler.cpp", *(f"{name}.cpp" for name in names)]
    check_calls(tmp_path, "hip", ["g++", *checks.split(), *shim, *sources])


@needs("nvcc")
@pytest.mark.skipif("cuda" not in DEVICES, reason="it runs on an NVIDIA GPU")
def test_cuda_launchers_match_numpy(tmp_path):
    arch = cubec.device("cuda").target.arch
    names = export(tmp_path, "--for", "cpp", "--arch", arch)
    check_calls(tmp_path, "cuda", [*nvcc_for(arch), *(f"{name}.cu" for name in names)])


@needs("nvcc")
@pytest.mark.skipif("cuda" not in DEVICES, reason="it runs on an NVIDIA GPU")
def test_an_exported_block_matmul_is_right_with_and_without_tma(tmp_path):
    target, source = cubec.device("cuda").target, EXAMPLES / "blocks/matmul/matmul.cube"
    options = "--for", "cpp", "--arch", target.arch, "--set", "T=f16"
    assert main(["export", str(source), "-o", str(tmp_path), *options]) == 0
    assert ("cp.async.bulk.tensor" in (tmp_path / "matmul.cu").read_text("utf-8")) == ("wgmma" in target.features)
    for a, b, found in products_of(tmp_path, BLOCK_PROGRAM, "matmul.cu", target.arch):
        np.testing.assert_array_equal(found, a.astype("f4") @ b.astype("f4"))


@needs("nvcc")
@pytest.mark.skipif("cuda" not in DEVICES, reason="it runs on an NVIDIA GPU")
def test_an_exported_linear_gelu_is_right_with_and_without_tma(tmp_path):
    arch, source = cubec.device("cuda").target.arch, reference.LINEAR_GELU
    options = f"--plan={reference.LINEAR_GELU_PLAN}", "--for=cpp", f"--arch={arch}", "--set", "T=f16", "a.rank=2"
    assert main(["export", str(source), "-o", str(tmp_path), *options, "out.rank=2"]) == 0
    call = "linear_gelu_kernels::linear_gelu({a, {m, k}}, {b, {k, n}}, {b, {n}}, {c, {m, n}});"
    program = re.sub("matmul_kernels::.*", call, BLOCK_PROGRAM).replace("matmul.h", "linear_gelu.h")
    for a, b, found in products_of(tmp_path, program, "linear_gelu.cu", arch):
        np.testing.assert_allclose(found, reference.linear_gelu(a, b, b[0]), rtol=1e-3, atol=1e-3)


@needs("nvcc")
def test_the_example_builds_with_nvcc_alone_and_checks_its_results(tmp_path):
    settings = [f"CUBEC={sys.executable} -m cubec", f"OUT={tmp_path}", "NVCCFLAGS=-Werror all-warnings"]
    subprocess.run(["make", *settings], cwd=EXAMPLES / "cpp", check=True)
    (tmp_path / "documented.cpp").write_text(documented("cpp"))
    subprocess.run(["nvcc", "-std=c++17", "-c", "documented.cpp"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "demo"], capture_output=True, encoding="utf-8")
    lines = done.stdout.splitlines()
    assert lines[:4] == [
        "refused: `saxpy` requires `x.elements() == y.elements()`, but x.elements() = 8, y.elements() = 4",
        "refused: `x` overlaps `y`, which the kernel writes; only the very same array can be passed twice",
        "refused: `matmul` requires `a.shape(1) == b.shape(0)` (the inner extents agree), "
        "but a.shape(1) = 8, b.shape(0) = 4",
        "refused: TMA cannot move `a`: a stride is not a positive multiple of 16 bytes",
    ]
    if "cuda" in DEVICES:
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.count(": right\n") == (4 if "wgmma" in cubec.device("cuda").features else 2)
