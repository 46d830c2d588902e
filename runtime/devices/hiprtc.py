"""Compiles HIP C++ with hiprtc. It needs no GPU."""

from __future__ import annotations

from typing import Any

from hip import hiprtc

from cubec.compiler.errors import DeviceError

# The language's results rest on these. They are hiprtc's defaults too, but a later release may differ.
OPTIONS = ("-O3", "-std=c++17", "-w", "-fno-gpu-flush-denormals-to-zero", "-fhip-fp32-correctly-rounded-divide-sqrt")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"hiprtc failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def version() -> str:
    """That of hiprtc's interface, which many releases of ROCm share."""
    try:
        return "{}.{}".format(*_checked(hiprtc.hiprtcVersion()))
    except RuntimeError:
        raise DeviceError("hiprtc is missing; put ROCm's libhiprtc.so on the library path") from None


def compile_source(source: str, arch: str) -> bytes:
    """A code object. `arch` may have feature suffixes, as in `gfx942:sramecc+:xnack-`."""
    options = [f"--offload-arch={arch}", *OPTIONS] + ["-gline-tables-only"] * ("#line " in source)
    program = _checked(hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []))

    def fetched(part: str) -> bytes:
        contents = bytearray(_checked(getattr(hiprtc, f"hiprtcGet{part}Size")(program)))
        if contents:
            _checked(getattr(hiprtc, f"hiprtcGet{part}")(program, contents))
        return bytes(contents)

    try:
        if hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"hiprtc refused a generated kernel for {arch}:\n{log}")
        return fetched("Code")
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())
