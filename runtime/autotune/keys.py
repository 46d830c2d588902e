"""What a tuning result depends on, as text that is the same in every process."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler.errors import LaunchError
from cubec.compiler.host.aliasing import in_one_space
from cubec.compiler.host.symbols import ALIGNMENT
from cubec.compiler.host.tracing import call, pinned
from cubec.compiler.types import Scalar
from cubec.runtime.arguments.conversion import described
from cubec.runtime.arguments.signature import Signature
from cubec.runtime.arguments.values import Constructor, NamedType, Record
from cubec.runtime.arguments.views import LibraryLayout, View
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device
from cubec.runtime.launch.options import Options


class Subject(NamedTuple):
    """What one result is for."""

    name: str
    device: str
    toolchain: str
    key: tuple[str | int, ...]


def bucket(size: int) -> int:
    """The size rounded up to a power of two. Sizes in one bucket share a tuning result."""
    try:
        return 1 << (int(size) - 1).bit_length() if size > 0 else 0
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise LaunchError(f"`bucket` takes a size, not {described(size)}") from None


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


def text(value: Any) -> str:
    """A comptime value or a generic."""
    if isinstance(value, Region):
        value = value.host
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return f"({', '.join(map(text, value))})"
    if isinstance(value, Constructor | NamedType):
        return value.title if isinstance(value, Constructor) else value._definition.name
    return value.__name__ if isinstance(value, type) else str(value)


@functools.lru_cache(maxsize=1024)
def _array(dtype: Scalar, shape: tuple[int, ...], strides: tuple[int, ...], address: int) -> str:
    """Its buckets, the order of its axes in memory, and how its rows are aligned, which limits their lines."""
    axes = sorted((axis for axis, extent in enumerate(shape) if extent > 1), key=lambda axis: -abs(strides[axis]))
    row = shape[axes[-1]] if axes and strides[axes[-1]] == 1 else 1
    steps = row, *(strides[axis] for axis in axes[:-1])
    alignment = math.gcd(ALIGNMENT, address, *(step * dtype.size for step in steps))
    order = f" order {','.join(map(str, axes))}" * (axes != sorted(axes))
    return f"{dtype}[{_buckets(shape)}]{order}" + f" align {alignment}" * (alignment < ALIGNMENT)


def _buckets(sizes: tuple[int, ...]) -> str:
    return ",".join([str(bucket(size)) for size in sizes])


def _start_together(one: Region, other: Region) -> bool:
    ours, theirs = one.footprint, other.footprint
    return bool(in_one_space(ours, theirs) and ours.address - theirs.address == 0)


def _argument(name: str, value: Any, earlier: list[tuple[str, Region]]) -> str:
    """Empty for a value with no array or layout in it."""
    if isinstance(value, Region):
        # What is right out of place can be wrong in place.
        twin = next((f" is {first}" for first, other in earlier if _start_together(value, other)), "")
        earlier.append((name, value))
        described: str = pinned(call(_array, value.dtype, value.shape, value.strides, value.address % ALIGNMENT))
        return described + twin
    if isinstance(value, tuple):
        return " ".join(filter(None, [_argument(name, item, earlier) for item in value]))
    if not isinstance(value, Record):
        return ""
    # A constant with a private name is no part of the stored format.
    constants = (f"{key}={text(each)}" for key, each in value._constants if not key.startswith("_"))
    parts = [_argument(name, value._items, earlier), *constants]
    if isinstance(value, View):
        parts += [item._definition.name for item in value._items if type(item) is Record]
    elif isinstance(value, LibraryLayout):
        parts.append(pinned(call(_buckets, value.shape)))
    return f"{value._definition.name}({' '.join(filter(None, parts))})" if any(parts) else ""


def of_call(signature: Signature, given: Mapping[str, Any], sizes: Collection[str], options: Options) -> list[str]:
    """`given` is as `Signature.adapt` gives it. Of the run-time numbers, only those in `sizes` count."""
    key, earlier = [], list[tuple[str, Region]]()
    for name in *signature.generics, *signature.names:
        if name not in given:
            continue
        if name in signature.comptime or name in signature.generics:
            key.append(f"{name}={text(given[name])}")
        elif name in sizes:
            key.append(f"{name}={pinned(call(size_bucket, given[name]))}")
        elif described := _argument(name, given[name], earlier):
            key.append(f"{name}={described}")
    if options.units is not None:
        key.append(f"units={bucket(options.units)}")
    if options.cubes is not None:
        key.append(f"cubes={_buckets(options.cubes) if isinstance(options.cubes, tuple) else 'array'}")
    stated = "line_size", "cube_dim", "stages", "debug", "plan"
    return key + [f"{name}={text(value)}" for name in stated if (value := getattr(options, name))]


def size_bucket(value: Any) -> int:
    """Anything but an integer is left for the launch to refuse."""
    return bucket(min(int(value), 2**64)) if isinstance(value, int | np.integer) else 0
