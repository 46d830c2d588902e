"""The block kernels of examples/blocks against their Triton twins and the libraries. `block_cases.py` has the cases.

`cpu` needs PyTorch and an OpenCL driver for the CPU. The other sections need a Hopper GPU, PyTorch and Triton.
"""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
from dataclasses import replace

import figures
import torch
from block_cases import CASES, COMPILED, FLEX, MEMORY_BOUND, TRITON, Trial, load_twin, resized
from common import same_card
from figures import attempt, is_chosen, report

import cubec
from cubec.runtime import timing

_SPAWN = multiprocessing.get_context("spawn")
# After this many seconds a case counts as hung.
_PATIENCE = 40


class Worker(contextlib.AbstractContextManager):
    """Another process. A kernel that faults or hangs spoils every later launch there, so then it is replaced."""

    pool = None

    def call(self, function, *arguments):
        self.pool = self.pool or _SPAWN.Pool(1, _set_up)
        try:
            return self.pool.apply_async(_with_plain_errors, (function, *arguments)).get(_PATIENCE)
        except Exception:
            (probe := self.pool.apply_async(_wait_for_card)).wait(2)
            if not (probe.ready() and probe.successful()):
                self.__exit__()
            raise

    def __exit__(self, *_):
        if self.pool:
            self.pool.terminate()
        self.pool = None


def _set_up():
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def _with_plain_errors(function, *arguments):
    """Not every error can be pickled."""
    try:
        return function(*arguments)
    except Exception as error:
        raise RuntimeError(figures.summary(error)) from error


def _wait_for_card():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _forget_tuning():
    """torch.compile would keep the configurations that it chose while other processes shared the card."""
    import torch._inductor.config

    torch._inductor.config.autotune_local_cache = False


def _configs(case, peer):
    return range(len(getattr(load_twin(case.job), case.job.configs)) if peer == TRITON else 1)


def _compile_peer(name, peer, config):
    """Fills the caches on disk. A failure comes again when the case is measured, and is reported then."""
    with contextlib.suppress(Exception):
        _forget_tuning()
        Trial(CASES[name]).theirs(peer, config)()
    torch.cuda.empty_cache()


def _compile_peers(names):
    slowest_first = [(name, peer) for peer in (FLEX, COMPILED, TRITON) for name in names if peer in CASES[name].bars]
    tasks = [(name, peer, config) for name, peer in slowest_first for config in _configs(CASES[name], peer)]
    if tasks:
        with _SPAWN.Pool(min(len(tasks), os.cpu_count()), _set_up) as pool:
            pool.starmap_async(_compile_peer, tasks, chunksize=1).wait(2 * _PATIENCE)


def _device(name):
    if name == "opencl":
        return next(each for each in cubec.devices() if each.api == name and each.is_cpu)
    return same_card(name)


def _rates(name):
    """Ours and each peer's, a line with those of the twin's configurations, and what went wrong with any peer."""
    case = CASES[name]
    trial, faults, notes = Trial(case, _device(case.device)), [], []
    works = {"ours": trial.checked(trial.ours())}
    if case.device == "cuda":
        _forget_tuning()
    for peer in case.bars:
        candidates = {}
        for config in _configs(case, peer):
            try:
                candidates[config] = trial.checked(trial.theirs(peer, config))
            except Exception as error:
                faults.append(f"{peer}, configuration {config}: {figures.summary(error)}")
        if len(candidates) > 1:
            times = trial.times(candidates, rounds=3)
            works[peer] = candidates[min(times, key=times.get)]
            notes.append(f"{peer}'s configurations: " + " ".join(f"{trial.rate(each):.0f}" for each in times.values()))
        elif candidates:
            (works[peer],) = candidates.values()
    times = trial.times(works)
    # A race may spoil only some launches.
    trial.checked(works["ours"])
    return {who: trial.rate(seconds) for who, seconds in times.items()}, notes, faults


def _chosen(device):
    return [name for name, case in CASES.items() if case.device == device and is_chosen(name)]


def _measure(names):
    """Gives the rates of each case that had no fault."""
    measured = {}
    with Worker() as worker:
        for name in names:
            with attempt(name):
                case, (rates, notes, faults) = CASES[name], worker.call(_rates, name)
                for note in notes:
                    print(f"{name}: {note}")
                for peer in filter(rates.__contains__, case.bars):
                    report(case.title, case.unit, rates["ours"], peer, rates[peer], case.bars[peer])
                assert not faults, "; ".join(faults)
                measured[name] = rates
    return measured


def cuda():
    _compile_peers(names := _chosen("cuda"))
    measured = _measure(names)
    if measured.keys() >= MEMORY_BOUND.keys():
        ours = statistics.geometric_mean(measured[name]["ours"] for name in MEMORY_BOUND)
        best = statistics.geometric_mean(max(measured[name][TRITON], measured[name][COMPILED]) for name in MEMORY_BOUND)
        report("Geometric mean of those that memory bounds", "GB/s", ours, "the better peer", best, 1.15)


def wgpu():
    _measure(_chosen("wgpu"))


def cpu():
    _measure(_chosen("opencl"))


def _cold_times(name, folder):
    """From the source to the first result. Each sample has a type and a layout that no cache holds."""
    import latency

    os.environ.update(latency.empty_caches(folder))
    layouts = {"matmul": [{"by_columns": False}, {"by_columns": True}], "attention": [{"size": 64}, {"size": 128}]}
    kinds = list(itertools.product(layouts[name], (torch.float16, torch.bfloat16)))
    cases = [replace(resized(name, **layout), dtype=dtype) for layout, dtype in kinds]
    remaining = {"cubec": iter(cases), "triton": iter(cases)}

    def sample(compiler):
        trial, works = Trial(next(remaining[compiler])), []

        def first_result():
            works.append(trial.ours() if compiler == "cubec" else trial.theirs(TRITON))
            works[0]()

        seconds = timing.Clock(torch.cuda.synchronize, warms_up=False).sample(first_result, 1)
        trial.checked(works[0])
        return seconds

    return latency.compile_times(sample, len(cases) - 1)


def compiling():
    # The worker is new, so it has loaded nothing from the usual caches.
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        for name in filter(is_chosen, ("matmul", "attention")):
            with attempt(f"compiling {name}"):
                times = worker.call(_cold_times, name, folder)
                report(f"A cold compile of the {name}", "ms", times["cubec"] * 1e3, TRITON, times["triton"] * 1e3, 1.0)


if __name__ == "__main__":
    figures.main(__doc__, cuda, wgpu, compiling, cpu, on_cpu=["cpu"], cases=CASES)
