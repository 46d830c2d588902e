"""Compiles HIP C++ with hiprtc. It needs no GPU.

hiprtc runs in a child process. It ends a process in which a Vulkan or OpenCL driver has loaded another LLVM, and also
one that asks for an architecture that it does not know, or in which it cannot find comgr.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from hip import hiprtc

from cubec.compiler.errors import DeviceError

# The language's results rest on these. They are hiprtc's defaults too, but a later release may differ.
_OPTIONS = ("-O3", "-std=c++17", "-w", "-fno-gpu-flush-denormals-to-zero", "-fhip-fp32-correctly-rounded-divide-sqrt")

# Kept, since loading the compiler is slow. They are by process id, so that a fork starts its own.
_idle: dict[int, list[subprocess.Popen[bytes]]] = defaultdict(list)


def toolchain() -> tuple[str, ...]:
    """What shapes a code object. The version is that of hiprtc's interface, which many releases of ROCm share."""
    try:
        _, major, minor = hiprtc.hiprtcVersion()
    except RuntimeError:
        raise DeviceError("hiprtc is missing; put ROCm's libhiprtc.so on the library path") from None
    return f"{major}.{minor}", os.environ.get("ROCM_PATH", ""), *_OPTIONS


def _start() -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if root := os.environ.get("ROCM_PATH"):
        folders = os.path.join(root, "lib"), os.environ.get("LD_LIBRARY_PATH")
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    # Without -P, hip.py in this folder would hide hip-python. In a session of its own, it does not see a Ctrl-C.
    command, pipe = [sys.executable, "-P", str(Path(__file__).with_name("hiprtc_worker.py"))], subprocess.PIPE
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
    except OSError as error:
        raise DeviceError(f"a process for hiprtc could not be started: {error}") from None


def _take() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (worker := _idle[os.getpid()].pop()).poll() is not None:
            _stop(worker)
        return worker
    return _start()


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _stop_idle() -> None:
    for worker in _idle.pop(os.getpid(), []):
        _stop(worker)


def compile_source(source: str, arch: str, *more_options: str) -> bytes:
    """A code object. `arch` may have feature suffixes, as in `gfx942:sramecc+:xnack-`."""
    options = [f"--offload-arch={arch}", *_OPTIONS, *more_options] + ["-gline-tables-only"] * ("#line " in source)
    worker, answer = _take(), None
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((source, options), worker.stdin)
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        advice = "it must know that architecture, and find comgr on the library path or under ROCM_PATH"
        raise DeviceError(f"hiprtc crashed while compiling for {arch}; {advice}") from None
    finally:
        # One that was interrupted would give this kernel's code in answer to the next.
        if answer is None:
            _stop(worker)
    _idle[os.getpid()].append(worker)
    if not isinstance(answer, bytes):
        raise DeviceError(f"hiprtc refused a generated kernel for {arch}: {answer}")
    return answer
