"""`ops.matmul` with default settings against cuBLAS and Triton, on random data, with the rivals taking turns.

Needs a Hopper GPU, PyTorch and Triton. Run: python benchmarks/matmul.py [large] [other] [fused] [wgpu] [compile]
"""

import os
import statistics
import sys
import tempfile
import time

import torch
import triton_matmul
from measure import alternate, by_clock, from_cold_cache, on_stream, report

import cubec
from cubec import ops

LARGE = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (4096, 14336, 4096)]
# Of the same kind, and not among those that the defaults were chosen on.
UNSEEN = [(3072,) * 3, (6144, 5120, 3584), (8192, 2048, 11008), (2560, 7680, 2560)]


def operands(m, n, k, dtype, k_major=False, batch=()):
    a = torch.randn(*batch, m, k, device="cuda").to(dtype)
    b = torch.randn(*batch, n, k, device="cuda").to(dtype).mT
    return a, b if k_major else b.contiguous()


def check(result, a, b, finish=lambda product: product, tolerance=3e-3):
    expected = finish(a.double() @ b.double())
    error = ((result.double() - expected).norm() / expected.norm()).item()
    assert error < tolerance, error


def race(rivals):
    for work in rivals.values():
        work()
    return alternate({name: (work, from_cold_cache) for name, work in rivals.items()}, rounds=7, repeats=10)


def show(what, operations, times, peer, bar):
    speeds = [f"{operations / times[name] / 1e12:.1f} TFLOP/s" for name in ("ours", peer)]
    report(what, speeds[0], f"{peer} {speeds[1]}", times[peer] / times["ours"], bar)
    return times[peer] / times["ours"]


def against_both(shape, dtype, k_major):
    a, b = operands(*shape, dtype, k_major)
    ours, theirs = (torch.full(shape[:2], torch.nan, device="cuda", dtype=dtype) for _ in range(2))
    tried = {each: lambda each=each: triton_matmul.matmul(a, b, theirs, each) for each in triton_matmul.CONFIGURATIONS}
    tuned = alternate({each: (work, on_stream) for each, work in tried.items()}, rounds=2, repeats=3)
    triton = tried[min(tuned, key=tuned.get)]
    times = race(
        {"ours": lambda: ops.matmul(a, b, out=ours), "cuBLAS": lambda: torch.mm(a, b, out=theirs), "Triton": triton}
    )
    check(ours, a, b)
    check(theirs, a, b)
    what = f"{'x'.join(map(str, shape))} {str(dtype)[6:]}, B by {'columns' if k_major else 'rows'}"
    operations = 2 * shape[0] * shape[1] * shape[2]
    ratio = show(what, operations, times, "cuBLAS", 0.90)
    show("", operations, times, "Triton", 1.0)
    return ratio


def large():
    kinds = [(dtype, k_major) for dtype in (torch.bfloat16, torch.float16) for k_major in (False, True)]
    ratios = [against_both(shape, *kind) for shape in LARGE for kind in kinds]
    report("geometric mean", "", "cuBLAS", statistics.geometric_mean(ratios), 0.97)
    ratios = [against_both(shape, *kind) for shape in UNSEEN for kind in kinds[::3]]
    report("geometric mean of other sizes", "", "cuBLAS", statistics.geometric_mean(ratios), 0.97)


def against_cublas(what, a, b, bar, dtype=None, peer=torch.matmul, tolerance=3e-3):
    ours, theirs = (
        torch.full((*a.shape[:-1], b.shape[-1]), torch.nan, device="cuda", dtype=dtype or a.dtype) for _ in range(2)
    )
    times = race({"ours": lambda: ops.matmul(a, b, out=ours), "cuBLAS": lambda: peer(a, b, out=theirs)})
    check(ours, a, b, tolerance=tolerance)
    show(what, 2 * ours.numel() * a.shape[-1], times, "cuBLAS", bar)


def other():
    for k_major in False, True:
        for shape, batch in ((4097, 4104, 4088), ()), ((1024,) * 3, ()), ((16, 14336, 4096), ()), ((512,) * 3, (64,)):
            what = f"{'x'.join(map(str, batch + shape))} bfloat16, B by {'columns' if k_major else 'rows'}"
            against_cublas(what, *operands(*shape, torch.bfloat16, k_major, batch), 0.80)
        what = f"4096x4096x4096 float32, B by {'columns' if k_major else 'rows'}"
        against_cublas(what, *operands(4096, 4096, 4096, torch.float32, k_major), 0.80, tolerance=1e-5)
    one = torch.ones((), device="cuda")

    def scaled(a, b, out):
        torch._scaled_mm(a, b, one, one, out_dtype=out.dtype, out=out)

    for size in 4096, 8192:
        a, b = operands(size, size, size, torch.float8_e4m3fn, k_major=True)
        against_cublas(f"{size}x{size}x{size} e4m3 to bfloat16", a, b, 0.85, torch.bfloat16, scaled)


def fused():
    a, b = operands(4096, 4096, 4096, torch.bfloat16, k_major=True)
    b, bias, functional = b / 64, torch.randn(4096, device="cuda").bfloat16(), torch.nn.functional
    weight = b.T
    times = race(
        {
            "ours": lambda: ops.matmul(a, b, bias, "gelu"),
            "PyTorch": lambda: functional.gelu(functional.linear(a, weight, bias)),
        }
    )
    check(ops.matmul(a, b, bias, "gelu"), a, b, lambda product: functional.gelu(product + bias))
    show("4096x4096x4096 bfloat16, bias and GELU", 2 * 4096**3, times, "PyTorch", 1.03)


def wgpu():
    device, (a, b) = cubec.device("wgpu"), operands(4096, 4096, 4096, torch.float32)
    assert torch.cuda.get_device_name() in device.description, f"{device} is not the same card"
    left, right, ours, theirs = (
        device.tensor(a.cpu()),
        device.tensor(b.cpu()),
        device.zeros((4096, 4096)),
        torch.empty_like(a),
    )
    rivals = {
        "ours": (lambda: ops.matmul(left, right, out=ours), by_clock(device.sync)),
        "cuBLAS": lambda: torch.mm(a, b, out=theirs),
    }
    times = alternate(rivals, rounds=5, repeats=20)
    check(torch.from_numpy(ours.numpy()).cuda(), a, b, tolerance=1e-5)
    show("4096x4096x4096 float32, wgpu", 2 * 4096**3, times, "cuBLAS", 0.55)


def cold_compile():
    """Each compiler is already loaded, and each sample is a configuration that no cache holds."""
    samples = {"ours": [], "Triton": []}
    for dtype in torch.bfloat16, torch.float16:
        for k_major in False, True:
            a, b = operands(4096, 4096, 4096, dtype, k_major)
            out, configuration = torch.empty_like(a), triton_matmul.CONFIGURATIONS[0]
            for name, work in (
                ("ours", ops.matmul),
                ("Triton", lambda a, b, out, each=configuration: triton_matmul.matmul(a, b, out, each)),
            ):
                torch.cuda.synchronize()
                start = time.perf_counter()
                work(a, b, out=out)
                torch.cuda.synchronize()
                samples[name].append(time.perf_counter() - start)
                check(out, a, b)
    ours, theirs = (statistics.median(each[1:]) for each in samples.values())
    report("cold compile of a matmul", f"{ours:.2f} s", f"Triton {theirs:.2f} s", ours / theirs, 1.5, at_most=True)


def main(names):
    print(torch.cuda.get_device_name())
    parts = {"compile": cold_compile, "large": large, "other": other, "fused": fused, "wgpu": wgpu}
    with tempfile.TemporaryDirectory() as folder:
        if "compile" in (names or parts):
            os.environ.update({name: os.path.join(folder, name) for name in ("CUBEC_CACHE_DIR", "TRITON_CACHE_DIR")})
        for name, part in parts.items():
            if name in (names or parts):
                part()


if __name__ == "__main__":
    main(sys.argv[1:])
