"""What exact math costs on WGSL: each kernel as it is written, against the same kernel under `#[fast_math]`.

Needs wgpu and CUDA on one card, and PyTorch. The results are checked against those of the exact kernel on CUDA.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import figures
import numpy as np
import torch
from common import check, same_card
from figures import ROOT, attempt, report

import cubec
from cubec.runtime import timing

FAST = "`#[fast_math]`"


def tracing(module, random):
    spheres = random.uniform((-4, -0.5, -9, 0.3, 0.2, 0.2, 0.2, 0), (4, 2, -4, 0.9, 0.9, 0.9, 0.9, 0.5), (16, 8))
    spheres[0, :4] = 0, -101, -6, 100
    camera = module.Mat3(*(module.Vec3(*axis) for axis in np.eye(3).tolist()))
    return module.trace, (spheres.astype("f4"), np.zeros((1080, 1920, 3), "f4"), camera, 16)


def attracting(module, random):
    return module.forces, (random.random((65536, 8), "f4"), np.zeros((65536, 3), "f4"), 0.01)


def normalising(module, random):
    x = random.standard_normal((16384, 4096), "f4")
    return module.softmax, (x, np.zeros_like(x))


# The file, what gives its kernel and the arguments, the tolerance and the bar. The second argument is the result.
# A ray that grazes a sphere goes another way for the least change, so pictures agree only roughly.
CASES = {
    "Path tracer on wgpu, 1080p, 16 spheres, 16 samples": ("benchmarks/plain/trace.cube", tracing, 0.02, 1.8),
    "n-body on wgpu, 65,536": ("benchmarks/plain/nbody.cube", attracting, 1e-4, None),
    "Softmax on wgpu, f32 16384 x 4096": ("examples/blocks/softmax/softmax.cube", normalising, 1e-5, None),
}


def launched(path, attribute, device, call):
    """Work that launches the file's kernel with this attribute, and the result of doing so once."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(path.parent, folder, dirs_exist_ok=True), path.name)
        source = path.read_text(encoding="utf-8").replace("#[fast_math]", "")
        copy.write_text(source.replace("kernel fn", f"{attribute} kernel fn"), encoding="utf-8")
        kernel, arguments = call(cubec.load(copy, device=device), np.random.default_rng(0))
        arguments = [device.tensor(each) if isinstance(each, np.ndarray) else each for each in arguments]
        kernel(*arguments)
    return partial(kernel, *arguments), torch.from_numpy(arguments[1].numpy())


def webgpu():
    device = same_card("wgpu")
    for name, (file, call, tolerance, bar) in CASES.items():
        with attempt(name):
            works, (_, expected) = {}, launched(ROOT / file, "", same_card("cuda"), call)
            for who, attribute in ("ours", ""), (FAST, "#[fast_math]"):
                works[who], result = launched(ROOT / file, attribute, device, call)
                check(result, expected, tolerance)
            times = timing.Clock(device.sync).medians(works, rounds=7)
            report(name, "ms", times["ours"] * 1e3, FAST, times[FAST] * 1e3, bar)


if __name__ == "__main__":
    figures.main(__doc__, webgpu)
