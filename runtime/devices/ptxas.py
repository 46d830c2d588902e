"""Adds to a kernel's explanation what only NVIDIA's assembler knows: registers, spills and serialised wgmma."""

from __future__ import annotations

import re

from cubec.compiler import explain, pipeline
from cubec.compiler.errors import DeviceError


def explained(accepted: pipeline.Accepted) -> str:
    text, generated = explain.explain(accepted)
    if accepted.target.name != "cuda":
        return text
    return text + explain.section("ptxas", [(line,) for line in _report(generated.source, accepted.target.arch)])


def _report(source: str, arch: str) -> list[str]:
    try:
        from cubec.runtime.devices import nvrtc

        nvrtc.release()
    except ImportError:
        return ["not run, since NVRTC is missing; install cubec's `cuda` extra"]
    except DeviceError as error:
        return [f"not run: {error}"]
    log = nvrtc.ptxas_log(source, arch)
    registers = re.search(r"Used (\d+) registers", log)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    if not (registers and frames):
        return [f"NVRTC {nvrtc.version()} gave no report"]
    stack, stores, loads = (sum(map(int, column)) for column in zip(*frames, strict=True))
    lines = [f"{registers[1]} registers a unit"]
    lines.append(f"SPILLS: {stores:,} bytes stored and {loads:,} loaded" if stores or loads else "no spills")
    lines += [f"{stack:,} bytes of local memory a unit"] * bool(stack)
    for notice in re.findall(r"Potential Performance Loss: (.*?)(?: in (?:the )?function '.*)?$", log, re.MULTILINE):
        lines.append(re.sub(r"^wgmma\S* instructions are serialized", "wgmma is SERIALISED", notice))
    lines += ["ptxas has added a wait for wgmma"] * bool(re.search(r"wait(_group)? is injected", log))
    return list(dict.fromkeys(lines))
