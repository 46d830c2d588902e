"""What a tuning result depends on, as text that is the same in every process."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from cubec.runtime.devices.base import Device


class Subject(NamedTuple):
    """What one result is for."""

    name: str
    device: str
    toolchain: str
    key: tuple[str | int, ...]


def bucket(size: int) -> int:
    """The size rounded up to a power of two. Sizes in one bucket share a tuning result."""
    return 1 << (int(size) - 1).bit_length() if size > 0 else 0


def subject(name: str, device: Device, key: tuple[str | int, ...]) -> Subject:
    return Subject(name, f"{device.api}: {device.description}", _toolchain(device), tuple(key))


@functools.cache
def _toolchain(device: Any) -> str:
    """The compilers between a .cube file and the device."""
    from cubec import __version__

    parts = [f"cubec {__version__}"]
    if device.api == "cuda":
        from cubec.runtime.devices import nvrtc

        parts += [device.target.arch, f"NVRTC {nvrtc.version()}"]
    elif device.api == "hip":
        from cubec.runtime.devices import hip

        parts += [device.full_arch, f"HIP {hip._runtime_version()}"]
    elif device.api == "opencl":
        parts += [device.handle.platform.name, device.handle.driver_version]
    elif device.api == "wgpu":
        import wgpu

        parts += [f"wgpu {wgpu.__version__}", device.handle.adapter.info["description"]]
    return ", ".join(parts)
