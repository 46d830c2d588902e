"""Compares the interpreter with devices and with the constant folder, on random programs.

    python scripts/random_programs.py --count 10000 --device opencl --device wgpu --jobs 16

Batch n of a run has the seed `--seed` + n, so `--seed` with `--count 1` repeats one batch.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from multiprocessing import connection, get_context
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.random_programs import batch, compare


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="programs to run")
    parser.add_argument("--device", action="append", required=True, help="as in `cuda`, or `cuda=2000` for fewer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--batch", type=int, default=4, help="programs in each kernel")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop then, and report what was done")
    parser.add_argument("--no-shrink", action="store_true", help="print a failing kernel at once, as it is")
    parser.add_argument("--shrink-seconds", type=float, default=120, help="for each failure")
    options = parser.parse_args()
    pairs = [each.partition("=") for each in options.device]
    options.counts = {name: int(count or options.count) for name, _, count in pairs}
    return options


def _work(options: argparse.Namespace, pipe: connection.Connection) -> None:
    """Answers each batch's number with the devices that ran it and a report of each failure."""
    wide = compare.is_wide(list(options.counts))
    while True:
        number = pipe.recv()
        # A device with a smaller count takes batches evenly from the whole run.
        devices = [name for name, count in options.counts.items() if number * count % options.count < count]
        programs = batch.generate(Random(options.seed + number), options.batch, wide)
        failures = compare.check(programs, devices)
        reports = [f"On {each.device}: {each.detail}" for each in failures[1:]]
        if failures:
            first = failures[0] if options.no_shrink else compare.shrink(programs, failures[0], options.shrink_seconds)
            reports.insert(0, compare.describe(programs, first))
        ran = [] if failures and failures[0][0] == "interp" and failures[0].kind != "differs" else devices
        pipe.send((ran, [each.device for each in failures], "\n".join(reports)))


def _run(options: argparse.Namespace) -> tuple[Counter[str], Counter[str]]:
    """Each worker has a pipe of its own, so that a driver that crashes costs one batch and is reported."""
    context, deadline = get_context("spawn"), time.monotonic() + options.seconds
    numbers = iter(range(-(-options.count // options.batch)))
    ran, failed, busy, workers = Counter(), Counter(), {}, []

    def assign(pipe: connection.Connection | None) -> None:
        if (number := next(numbers, None)) is None:
            return
        if pipe is None:
            pipe, theirs = context.Pipe()
            workers.append((context.Process(target=_work, args=(options, theirs), daemon=True), pipe))
            workers[-1][0].start()
            theirs.close()
        pipe.send(number)
        busy[pipe] = number

    for _ in range(options.jobs):
        assign(None)
    while busy and time.monotonic() < deadline:
        for pipe in connection.wait(list(busy), timeout=0.5):
            seed = options.seed + busy.pop(pipe)
            try:
                devices, failures, report = pipe.recv()
            except (EOFError, ConnectionError):
                devices, failures, report, pipe = [], ["crashes"], "The worker died.", None
            ran.update(dict.fromkeys(devices, options.batch))
            failed.update(failures)
            if report:
                print(f"--- seed {seed}\n{report}\n", flush=True)
            if ran or failed["crashes"] < 2 * options.jobs:
                assign(pipe)
    if busy:
        print(f"Out of time, with the seeds {sorted(options.seed + number for number in busy.values())} unfinished.")
    for worker, _ in workers:
        worker.kill()
        worker.join()
    return ran, failed


def main() -> int:
    options, start = _options(), time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # No kernel is ever seen twice, so caches would only fill up.
        os.environ.update(CUBEC_CACHE_DIR=folder, CUBEC_CACHE_MEGABYTES="0", POCL_CACHE_DIR=folder)
        os.environ.update(CUDA_CACHE_DISABLE="1", MESA_SHADER_CACHE_DISABLE="true", __GL_SHADER_DISK_CACHE="0")
        ran, failed = _run(options)
    for name in dict.fromkeys([*options.counts, *failed]):
        print(f"{name}: {f'{ran[name]:,} programs, ' * (name in options.counts)}{failed[name]} failing batches")
    print(f"{time.monotonic() - start:.0f} s")
    return int(bool(failed) or not ran)


if __name__ == "__main__":
    sys.exit(main())
