"""Compiles CUDA C++ with NVRTC. It needs no GPU and no driver."""

from __future__ import annotations

from typing import Any

from cuda.bindings import nvrtc

from cubec.compiler.errors import DeviceError


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def version() -> str:
    try:
        return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is missing; install nvidia-cuda-nvrtc ({str(error).splitlines()[0]})") from None


def compile_source(source: str, arch: str, form: str = "CUBIN") -> bytes:
    """A cubin, or with `form="PTX"` the PTX."""
    options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"-w", b"--minimal"] + [b"-lineinfo"] * (
        "#line " in source
    )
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
