"""Compiles CUDA C++ with NVRTC. It needs no GPU and no driver."""

from __future__ import annotations

from typing import Any

from cuda import bindings
from cuda.bindings import nvrtc

from cubec.compiler.errors import DeviceError

# The first that has `--minimal`.
_OLDEST = 12, 4
_FIRST_WITH_CACHE = 12, 9


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def package() -> str:
    """The NVRTC that goes with the cuda-bindings that is installed."""
    return "nvidia-cuda-nvrtc-cu12" if bindings.__version__.startswith("12.") else "nvidia-cuda-nvrtc"


def spelled(release: tuple[int, int]) -> str:
    return "{}.{}".format(*release)


def version() -> str:
    return spelled(release())


def release() -> tuple[int, int]:
    try:
        found: tuple[int, int] = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is missing; install {package()} ({str(error).splitlines()[0]})") from None
    if found < _OLDEST:
        raise DeviceError(
            f"NVRTC is {spelled(found)}, and cubec needs {spelled(_OLDEST)} or later; upgrade {package()}"
        )
    return found


def architectures() -> list[int]:
    """As in 90 for sm_90."""
    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


def compile_source(source: str, arch: str, form: str = "CUBIN") -> bytes:
    """A cubin, or with `form="PTX"` the PTX."""
    return _compiled(source, arch, form)


def ptxas_log(source: str, arch: str) -> str:
    """What the assembler says of the same cubin."""
    return _compiled(source, arch, "ProgramLog", b"--ptxas-options=-v").decode(errors="replace")


def _compiled(source: str, arch: str, form: str, *extra: bytes) -> bytes:
    options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"-w", b"--minimal", *extra]
    # cubec has a cache of its own, and a result from NVRTC's would have no log.
    options += [b"--no-cache"] * (release() >= _FIRST_WITH_CACHE)
    options += [b"-lineinfo"] * ("#line " in source)
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))

    def fetched(part: str) -> bytes:
        contents = bytes(_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, contents))
        return contents

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            raise DeviceError(f"NVRTC refused a generated kernel:\n{fetched('ProgramLog').decode(errors='replace')}")
        return fetched(form)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
