"""Compares the interpreter with devices and with the constant folder, on random programs.

    python scripts/random_programs.py --devices opencl,wgpu --count 10000 --jobs 16
    python scripts/random_programs.py --blocks --devices opencl,sm_90a --count 1000

Programs run in batches, one kernel each, and a block kernel is a batch by itself. Batch n has the seed `--seed` + n, so
`--seed` with `--count 1` repeats one.
A failing batch is shrunk and written to a folder of its own, which `--replay` runs again.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from multiprocessing import connection, get_context
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.random_programs import batch, checks, compare, independent
from support.random_programs.blocks import statements
from support.random_programs.blocks.kernel import BlockKernel

import cubec

# The seeds that failed, by device and kind.
_Failed = dict[tuple[str, str], list[int]]
# No kernel is ever seen twice, so caches would only fill up. PoCL would compile each once more, for its cube size.
_ENVIRONMENT = {
    "CUBEC_CACHE_MEGABYTES": "0",
    "CUDA_CACHE_DISABLE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "__GL_SHADER_DISK_CACHE": "0",
    "POCL_WORK_GROUP_SPECIALIZATION": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


class _Task(NamedTuple):
    worker: BaseProcess
    seed: int
    deadline: float
    has_answered: bool = False


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    devices = "as in `cuda,wgpu`. An architecture, such as `sm_90a` or `gfx942`, is the interpreter as that GPU"
    parser.add_argument("--devices", type=lambda text: text.split(","), required=True, help=devices)
    parser.add_argument("--blocks", action="store_true", help="block kernels, in place of unit kernels")
    parser.add_argument("--independent", action="store_true", help="launches by `units` and `over`: vectors on a CPU")
    parser.add_argument("--checks", action="store_true", help="indices near an edge, with all the optimiser's passes")
    parser.add_argument("--show", action="store_true", help="print the seed's source and arguments, and run nothing")
    parser.add_argument("--count", type=int, default=200, help="programs for each device")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=8, help="programs in each kernel")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop then, and report what was done")
    parser.add_argument("--timeout", type=float, default=300, help="seconds after which a batch counts as hung")
    parser.add_argument("--shrink-seconds", type=float, default=30, help="for each failure; 0 keeps it as it is")
    parser.add_argument("--most-failures", type=int, default=20, help="stop after this many")
    parser.add_argument("--failures", type=Path, default=Path("out/random-failures"), help="where they are written")
    parser.add_argument("--replay", type=Path, nargs="+", metavar="FOLDER", help="run these failures, and no others")
    options = parser.parse_args()
    if min(options.count, options.jobs, options.batch, options.most_failures) < 1:
        parser.error("--count, --jobs, --batch and --most-failures must be at least 1")
    options.batch = 1 if options.blocks or options.checks else options.batch
    return options


def _seeded(options: argparse.Namespace, seed: int) -> Iterator[tuple[compare.Program, list[str]]]:
    if options.blocks:
        return statements.seeded(seed, options.devices)
    if options.checks:
        return checks.seeded(seed, options.devices)
    return (independent if options.independent else batch).seeded(seed, options.batch, options.devices)


def _record(options: argparse.Namespace, seed: int, program: compare.Program, failure: compare.Failure) -> Path:
    folder = options.failures / f"{'blocks-' * options.blocks}{seed}-{failure.device.replace(':', '-')}"
    program.save(folder)
    (folder / "failure.txt").write_text(f"On {failure.device}: {failure.detail}\n", encoding="utf-8")
    return folder


def _is_driver_fault(failure: compare.Failure) -> bool:
    """After one, such as a bad address on CUDA, the process may be unable to run any kernel."""
    return failure.kind.startswith("DeviceError")


def _run_seed(options: argparse.Namespace, seed: int, pipe: connection.Connection) -> None:
    """Sends the devices that were compared and the failures, and then None once it has shrunk one."""
    ran, failed = [], []
    for program, devices in _seeded(options, seed):
        failures = compare.check(program, devices)
        ran += [] if any(each.device == "interp" and each.kind != "differs" for each in failures) else devices
        failed += [(program, each) for each in failures]
    # They are written before any shrinking, which could crash a driver or run out of time.
    for program, failure in failed:
        print(f"{_record(options, seed, program, failure)}: {failure.detail}", flush=True)
    pipe.send((ran, [failure for _, failure in failed]))
    if any(_is_driver_fault(failure) for _, failure in failed):
        sys.exit()
    for program, failure in failed[:1]:
        _record(options, seed, program, compare.shrink(program, failure, options.shrink_seconds))
    pipe.send(None)


def _work(options: argparse.Namespace, pipe: connection.Connection) -> None:
    while True:
        seed = pipe.recv()
        try:
            _run_seed(options, seed, pipe)
        except cubec.DeviceError as error:
            pipe.send(error.args[0])


def _run(options: argparse.Namespace) -> tuple[Counter[str], _Failed]:
    """Each worker has a pipe of its own, so that a driver that crashes or hangs costs one batch and is reported."""
    context, end = get_context("spawn"), time.monotonic() + options.seconds
    seeds = iter(range(options.seed, options.seed - (-options.count // options.batch)))
    ran, failed, busy, workers = Counter(), defaultdict(list), {}, {}

    def assign(pipe: connection.Connection | None) -> None:
        if (seed := next(seeds, None)) is None or sum(map(len, failed.values())) >= options.most_failures:
            return
        if pipe is None:
            pipe, theirs = context.Pipe()
            workers[pipe] = context.Process(target=_work, args=(options, theirs), daemon=True)
            workers[pipe].start()
            theirs.close()
        pipe.send(seed)
        busy[pipe] = _Task(workers[pipe], seed, time.monotonic() + options.timeout)

    try:
        for _ in range(options.jobs):
            assign(None)
        while busy and time.monotonic() < end:
            for task in busy.values():
                if time.monotonic() > task.deadline:
                    task.worker.kill()
            for pipe in connection.wait(list(busy), timeout=0.5):
                task = busy.pop(pipe)
                try:
                    answer = pipe.recv()
                except (EOFError, ConnectionError):
                    if not task.has_answered:
                        kind = "hung" if time.monotonic() > task.deadline else "died"
                        print(f"The worker {kind} on the seed {task.seed}.", flush=True)
                        failed["a worker", kind].append(task.seed)
                    answer = pipe = None
                if isinstance(answer, str):
                    sys.exit(f"error: {answer}")
                if answer is None:
                    assign(pipe)
                    continue
                ran.update(dict.fromkeys(answer[0], options.batch))
                for failure in answer[1]:
                    failed[failure.device, failure.kind].append(task.seed)
                deadline = time.monotonic() + options.timeout + options.shrink_seconds
                busy[pipe] = task._replace(deadline=deadline, has_answered=True)
    except KeyboardInterrupt:
        pass
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()
    if busy:
        print(f"Stopped with the seeds {sorted(task.seed for task in busy.values())} unfinished.")
    return ran, failed


def _replay(options: argparse.Namespace) -> int:
    plain = checks.Kernel if options.checks else independent.InVectors if options.independent else batch.Batch
    kinds = {folder: BlockKernel if (folder / "blocks.json").exists() else plain for folder in options.replay}
    failures = {folder: compare.check(kind.load(folder), options.devices) for folder, kind in kinds.items()}
    for folder, found in failures.items():
        print(f"{folder}:", "\n".join(f"on {each.device}: {each.detail}" for each in found) or "passes")
    return int(any(failures.values()))


def main() -> int:
    options, start = _options(), time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update({**_ENVIRONMENT, **os.environ, "CUBEC_CACHE_DIR": folder, "POCL_CACHE_DIR": folder})
        if options.replay:
            return _replay(options)
        if options.show:
            for program, devices in _seeded(options, options.seed):
                print(f"// For {', '.join(devices)}\n{program.source}")
            return 0
        ran, failed = _run(options)
    for name in options.devices:
        count = sum(len(seeds) for (device, _), seeds in failed.items() if device == name)
        print(f"{name}: {ran[name]:,} programs, {count} failing batches")
    for (device, kind), seeds in sorted(failed.items()):
        print(f"{device}, {kind}: seeds {' '.join(map(str, sorted(seeds)))}")
    print(f"{time.monotonic() - start:.0f} s")
    return int(bool(failed) or not ran)


if __name__ == "__main__":
    sys.exit(main())
