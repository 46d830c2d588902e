"""The time of a cold compile and of a new process's first result, against Triton.

Needs a Hopper GPU, PyTorch and Triton.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from functools import partial

import figures
import first_result
import torch
import triton_peers
from common import check
from figures import report
from matmul import operands

from cubec import ops
from cubec.runtime import timing


def empty_caches(folder):
    return {name: os.path.join(folder, name) for name in ("CUBEC_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}


def compile_times(sample, rounds):
    """`sample` takes a compiler's name. A first sample of each does not count."""
    samplers = {compiler: partial(sample, compiler) for compiler in first_result.SOURCES}
    for sampler in samplers.values():
        sampler()
    return timing.medians(samplers, rounds)


def compare(name, sample, rounds, bar):
    times = compile_times(sample, rounds)
    report(name, "ms", times["cubec"] * 1e3, "Triton", times["triton"] * 1e3, bar)


def elementwise():
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder:
        compare("A cold elementwise compile", lambda name: first_result.seconds(name, next(numbers), folder), 41, 1.0)


def matmul():
    """Each sample has a type and an order that no cache holds."""
    kinds = list(itertools.product((torch.bfloat16, torch.float16), (False, True)))
    remaining = {name: iter(kinds) for name in first_result.SOURCES}
    triton = partial(triton_peers.matmul, configuration=triton_peers.CONFIGURATIONS[0])

    def sample(name):
        a, b = operands(4096, 4096, 4096, *next(remaining[name]))
        out = torch.full_like(a, torch.nan)
        work = partial(ops.matmul if name == "cubec" else triton, a, b, out=out)
        seconds = timing.Clock(torch.cuda.synchronize, warms_up=False).sample(work, 1)
        check(out, a.double() @ b.double(), 3e-3)
        return seconds

    compare("A cold compile of one Hopper matmul", sample, len(kinds) - 1, 1.5)


def new_process():
    """Both start with PyTorch imported and CUDA ready. The time includes importing the compiler.

    The first sample leaves the bytecode that an installed package has.
    """

    def sample(name):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | empty_caches(folder)
            return float(
                subprocess.check_output([sys.executable, first_result.__file__, name, folder], env=environment)
            )

    compare("A new process's first result, with an empty cache", sample, 3, 0.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(empty_caches(caches))
        figures.main(__doc__, elementwise, matmul, new_process)
