"""Tile operands against Triton and PyTorch, with the L2 overwritten before each call.

Needs a Hopper GPU, PyTorch, Triton and nvcc.
"""

import ctypes
import itertools
import re
import subprocess
import sys
import tempfile
from functools import partial
from math import prod
from pathlib import Path

import figures
import torch
import triton_peers
from block_cases import SOFTMAX, load_twin
from common import check, cold_times, device_times, report_operations
from figures import ROOT, example, report
from matmul import operands, order_of_b

import cubec
from cubec import ops, tile
from cubec.runtime import timing

SIZE = 4096
# The outer and the inner tile of twice-tiled storage.
TILINGS = [((256, 256), (64, 64)), ((512, 512), (256, 64)), ((256, 128), (16, 64))]
TILINGS += [((256, 64), (32, 32)), ((256, 64), (16, 16)), ((256, 64), (8, 8))]
CONTIGUOUS = [
    ("mk,kn->mn", {"m": 4096, "n": 4096, "k": 4096}),
    ("bhqd,bhkd->bhqk", {"b": 8, "h": 16, "q": 1024, "k": 1024, "d": 128}),
    ("bhqk,bhkd->bhqd", {"b": 8, "h": 16, "q": 1024, "k": 1024, "d": 128}),
    ("bsd,dhe->bshe", {"b": 4, "s": 1024, "d": 4096, "h": 32, "e": 128}),
]
DOTS = [("bd,bd->b", {"b": 16384, "d": 4096})]
# PyTorch copies an operand of each, since its axes do not merge into a batch of matrices.
COPIED = [
    ("bqhd,bkhd->bhqk", {"b": 8, "h": 16, "q": 1024, "k": 1024, "d": 128}),
    ("bhqk,bkhd->bqhd", {"b": 8, "h": 16, "q": 1024, "k": 1024, "d": 128}),
    ("acbd,cedf->abef", dict.fromkeys("abcdef", 64)),
    ("abk,kcb->ca", {"a": 4096, "b": 64, "k": 64, "c": 4096}),
]

PRODUCT = """
use std::tile::Tile;

#[launch(cubes = out.cubes(), cube_dim = out.units())]
kernel fn tiled(a: &Tile<f32>, b: &Tile<f32>, out: &mut Tile<f32>) {
    for block in out.walk() {
        for one in block.walk() { out.write(one.first(), a.read(one.first()) * b.read(one.first())); }
    }
}

#[launch(over = (out.shape(0), out.shape(1)))]
kernel fn plain(a: &Tensor<f32>, b: &Tensor<f32>, out: &mut Tensor<f32>) { out[POS] = a[POS] * b[POS]; }
"""

CALLER = """
#include "linear_gelu.h"

extern "C" void launch(__nv_bfloat16* a, __nv_bfloat16* b, __nv_bfloat16* bias, __nv_bfloat16* out, size_t n) {
    linear_gelu_kernels::linear_gelu({a, {1, n, n}}, {b, {n, n}}, {bias, {n}}, {out, {1, n, n}});
}
"""


def hopper_plan():
    levels = [tile.cubes(m=128, n=256), tile.loop(k=64).in_ring(4)]
    return tile.Launcher(tile.Space(m=SIZE, n=SIZE, k=SIZE), levels, "cuda", 256, cubec.device("cuda").processors)


def linear_gelu():
    """Triton's kernel has no epilogue, and the example has its bias and GELU."""
    size, kernel, plan = SIZE, example("linear_gelu"), hopper_plan()
    for k_major in False, True:
        a, b = operands(size, size, size, torch.bfloat16, k_major)
        b, bias = b / 64, torch.randn(size, device="cuda").bfloat16()
        ours, theirs = (torch.full_like(a, torch.nan) for _ in range(2))
        labelled = (a, "mk", 8), (b, "kn", 8), (bias, "n", 1), (ours, "mn", 8)
        bound = [
            plan.arg(each).axes(*axes).in_stride_order().vectorize(width).build() for each, axes, width in labelled
        ]
        times = cold_times({"ours": partial(kernel, *bound), "Triton": triton_peers.fastest_matmul(a, b, theirs)})
        product = a.double() @ b.double()
        check(ours, torch.nn.functional.gelu(product + bias), 3e-3)
        check(theirs, product, 3e-3)
        report_operations(f"linear_gelu.cube, {order_of_b(k_major)}", 2 * size**3, times, {"Triton": 1.0})


def exported():
    """The example and its written plan, as C++ that nvcc builds, against the same launched from Python."""
    source, plan = (ROOT / f"examples/linear_gelu/linear_gelu.{suffix}" for suffix in ("cube", "toml"))
    with tempfile.TemporaryDirectory() as folder:
        export = ["export", source, "--plan", plan, "--for", "cpp", "--arch", "sm_90a", "--set", "T=bf16", "-o", folder]
        subprocess.run([sys.executable, "-m", "cubec", *export], check=True)
        Path(folder, "caller.cu").write_text(CALLER, encoding="utf-8")
        flags = "-std=c++17 -O2 -gencode arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC"
        subprocess.run(["nvcc", *flags.split(), "-o", "both.so", "caller.cu", "linear_gelu.cu"], check=True, cwd=folder)
        launch = ctypes.CDLL(str(Path(folder, "both.so"))).launch
    launch.argtypes, launch.restype = [*[ctypes.c_void_p] * 4, ctypes.c_size_t], None
    a, b = operands(SIZE, SIZE, SIZE, torch.bfloat16, False)
    b, bias = b / 64, torch.randn(SIZE, device="cuda").bfloat16()
    ours, theirs = (torch.full_like(a, torch.nan) for _ in range(2))
    works = {
        "ours": partial(launch, *(each.data_ptr() for each in (a, b, bias, ours)), SIZE),
        "Python": partial(example("linear_gelu").using(plan=plan), a[None], b, bias, theirs[None]),
    }
    times = cold_times(works)
    for result in ours, theirs:
        check(result, torch.nn.functional.gelu(a.double() @ b.double() + bias), 3e-3)
    report_operations("linear_gelu.cube, exported to C++", 2 * SIZE**3, times, {"Python": 0.98})


def tiled_storage():
    """The example with A, B and the result all twice tiled, against itself on strided ones."""
    kernel, plan = example("linear_gelu"), hopper_plan()
    a, b = operands(SIZE, SIZE, SIZE, torch.bfloat16, False)
    b, out = b / 64, torch.empty_like(a)
    bias = plan.arg(torch.randn(SIZE, device="cuda").bfloat16()).axes("n").vectorize(1).build()
    labelled = (a, "mk"), (b, "kn"), (out, "mn")
    left, right, result = (plan.arg(each).axes(*axes).build() for each, axes in labelled)
    strided = partial(kernel, left, right, bias, result)
    for (height, width), (rows, columns) in TILINGS:
        shape = SIZE // height, height // rows, rows, SIZE // width, width // columns, columns
        stored = [each.view(shape).permute(0, 3, 1, 4, 2, 5).contiguous() for each, _ in labelled]
        stored[2].fill_(torch.nan)
        bound = [
            plan.arg(it).axes(*axes).tiled(*axes * 2).build() for it, (_, axes) in zip(stored, labelled, strict=True)
        ]
        times = cold_times({"ours": partial(kernel, *bound[:2], bias, bound[2]), "strided": strided})
        check(stored[2].permute(0, 2, 4, 1, 3, 5).reshape(out.shape), out, 0)
        detail = f"{rows} x {columns} in {height} x {width}"
        report_operations("Twice-tiled storage", 2 * SIZE**3, times, {"strided": 0.95}, detail=detail)


def softmax():
    """The kernel of docs/tiles.md, with a cube to each row, against the best of Triton's configurations."""
    source = re.search(r"// softmax.cube\n(.*?)```", (ROOT / "docs/tiles.md").read_text(encoding="utf-8"), re.S)[1]
    kernel, twin = cubec.compile(source).softmax, load_twin(SOFTMAX)
    for columns, dtype in itertools.product((5000, 5001), (torch.float32, torch.bfloat16)):
        x = torch.randn(32768, columns, device="cuda").to(dtype)
        ours, theirs = torch.empty_like(x), torch.empty_like(x)
        plan = tile.Launcher(tile.Space(row=len(x), column=columns), [tile.cubes(row=1), tile.loop(row=1)], "cuda")
        bound = [plan.arg(each).axes("row", "column").build() for each in (x, ours)]
        works = {at: partial(twin.softmax, x, theirs, config) for at, config in enumerate(twin.CONFIGS)}
        times = device_times(works | {"ours": partial(kernel, *bound)})
        for result in ours, theirs:
            check(result, torch.softmax(x.float(), 1), 4 * torch.finfo(dtype).eps)
        rates = 2 * x.nbytes / times.pop("ours") / 1e9, 2 * x.nbytes / min(times.values()) / 1e9
        report(f"Softmax of rows of {columns:,}", "GB/s", rates[0], "Triton", rates[1], 0.95, str(dtype))


def contract():
    """The one block kernel of examples/contract, bound three ways."""
    kernel, functional = example("contract"), torch.nn.functional

    def compare(name, space, bind, out, peer, theirs, **sizes):
        plan = tile.Launcher(space, device="cuda")
        works = {"ours": partial(kernel, *(each.build() for each in bind(plan)), **sizes), peer: theirs}
        times, operations = cold_times(works), 2 * prod(axis.extent for axis in space.axes)
        check(out, theirs(), 4e-3)
        report_operations(f"contract.cube as {name}", operations, times, {peer: None})

    def labelled(*given, batches=()):
        return lambda plan: [plan.arg(each).axes(*axes).batches(*batches).in_stride_order() for each, axes in given]

    def random(*shape):
        return torch.randn(shape, device="cuda").bfloat16()

    a, b, out = (random(SIZE, SIZE) for _ in range(3))
    space, bind = tile.Space(b=1, m=SIZE, n=SIZE, k=SIZE), labelled((a, "mk"), (b, "kn"), (out, "mn"), batches="b")
    compare("a matmul", space, bind, out, "cuBLAS", partial(torch.matmul, a, b), n=256)

    a, b, out = random(8, 1024, 16, 128), random(8, 1024, 16, 128), random(8, 16, 1024, 1024)
    space = tile.Space(b=8, h=16, q=1024, k=1024, d=128).merged(heads=["b", "h"])
    bind = labelled((a, "bqhd"), (b.permute(0, 2, 3, 1), "bhdk"), (out, "bhqk"))
    compare("bqhd,bkhd->bhqk", space, bind, out, "torch.einsum", partial(torch.einsum, "bqhd,bkhd->bhqk", a, b), n=256)

    x, w, out = random(64, 56, 56, 256), random(256, 3, 3, 256), random(64, 28, 28, 256)
    space = tile.Space(g=1, n=64, p=28, q=28, o=256, r=3, s=3, c=256).merged(m=[*"npq"], k=[*"rsc"])
    taps = "g", "n", 2 * tile.axis("p") + "r" - 1, 2 * tile.axis("q") + "s" - 1, "c"

    def convolved(plan):
        others = labelled((w.permute(1, 2, 3, 0), "rsco"), (out, "npqo"), batches="g")
        return [plan.arg(x[None]).gathered(*taps), *others(plan)]

    cudnn = partial(functional.conv2d, x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), stride=2, padding=1)
    compare("a 3 x 3 convolution at stride 2", space, convolved, out.permute(0, 3, 1, 2), "cuDNN", cudnn, n=256)


def einsum():
    for name, cases, bar in [
        ("einsum, contiguous products of matrices", CONTIGUOUS, 0.90),
        ("einsum of dot products", DOTS, 0.90),
        ("einsum, where PyTorch copies an operand", COPIED, 1.0),
    ]:
        for equation, extents in cases:
            shapes = [[extents[label] for label in term] for term in equation.split("->")[0].split(",")]
            given = equation, *(torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
            works = {"ours": partial(ops.einsum, *given), "torch.einsum": partial(torch.einsum, *given)}
            check(works["ours"](), works["torch.einsum"](), 4e-3)
            times, operations = cold_times(works), 2 * prod(extents.values())
            report_operations(name, operations, times, {"torch.einsum": bar}, detail=equation)


def rebound():
    """Host time for each launch of a kernel too small to fill the queue. All three operands change each time."""
    module = cubec.compile(PRODUCT)
    plan = tile.Launcher(tile.Space(m=8, n=32), [tile.cubes(m=8, n=32), tile.units(m=1, n=1)], "cuda")
    sets = [[torch.randn(8, 32, device="cuda") for _ in range(3)] for _ in range(2)] * 500
    left, right, result = (plan.arg(each).axes("m", "n").build() for each in sets[0])
    tiled, plain = module.tiled, module.plain

    def plainly():
        for a, b, out in sets:
            plain(a, b, out)

    def rebinding():
        for a, b, out in sets:
            tiled(left.rebound(a), right.rebound(b), result.rebound(out))

    for work in rebinding, plainly:
        sets[1][2].zero_()
        work()
        assert torch.equal(sets[1][2], sets[1][0] * sets[1][1])
    clock = timing.Clock(torch.cuda.synchronize, warms_up=False, is_host_only=True)
    times = clock.medians({"ours": rebinding, "plain": plainly}, rounds=15, calls=1)
    ours, theirs = (seconds / len(sets) * 1e6 for seconds in times.values())
    report("The host's time for a launch that rebinds three operands", "µs", ours, "a plain launch", theirs, 1.2)


if __name__ == "__main__":
    figures.main(__doc__, linear_gelu, exported, tiled_storage, softmax, contract, einsum, rebound)
