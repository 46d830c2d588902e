"""The interpreter as a device. Its memory is the host's, and a launch has ended when the call returns."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from cubec.compiler import limits, pipeline
from cubec.compiler.errors import DeviceError, UnsupportedConstructError, UnsupportedError
from cubec.compiler.targets import Target, default_target
from cubec.runtime.arrays.memory import Allocation, Block, OutOfMemoryError
from cubec.runtime.devices.base import Bytes, Device, Launch
from cubec.runtime.devices.variant import Variant
from cubec.runtime.interpreter.analysis import needs_of
from cubec.runtime.interpreter.launch import Program, run
from cubec.runtime.parameters import is_whole, shown

_PLANE_DIMS = (1, 2, 4, 8, 16, 32, 64, 128)
_DEFAULT_PLANE_DIM = 32
# The most that any GPU target has, so that a kernel that runs on one of them runs here.
_SHARED_BYTES = 227 * 1024
# Sets how much freed memory is kept. What can be allocated is up to the system.
_NOMINAL_MEMORY = 1 << 30
_LARGEST_BUFFER = 1 << 40
# Without an `arch`, library code must take its portable path.
_PORTABLE_FEATURES = frozenset({"f64", "i64", "atomic64", "planes"})

_opened: dict[Target, Interpreter] = {}


def interpreter(plane_dim: int | None = None, arch: str | None = None) -> Interpreter:
    """With an `arch`, kernels see that GPU's `TARGET`, and so take the path that they take there."""
    if not isinstance(arch, str | None):
        raise DeviceError(f'{shown(arch)} is not a CUDA architecture or an AMD one, such as "sm_90a" or "gfx942"')
    if plane_dim is not None and not (is_whole(plane_dim) and plane_dim in _PLANE_DIMS):
        raise DeviceError(f"`plane_dim` must be a power of two from 1 to 128, not {shown(plane_dim)}")
    width = operator.index(plane_dim or _DEFAULT_PLANE_DIM)
    if arch is None:
        cubes = (2**31 - 1, 65535, 65535)
        target = Target("interp", "", _PORTABLE_FEATURES, width, width, 1024, cubes, _SHARED_BYTES, 256)
    else:
        try:
            target = default_target("hip" if arch.startswith("gfx") else "cuda", arch or repr(arch))
        except UnsupportedError as error:
            raise DeviceError(str(error)) from None
        if plane_dim not in (None, target.max_plane_dim):
            raise DeviceError(
                f"{arch} has planes of {target.max_plane_dim} units, so `plane_dim` cannot be {plane_dim}"
            )
    return _opened.get(target) or _opened.setdefault(target, Interpreter(target))


class Interpreter(Device):
    def __init__(self, target: Target) -> None:
        manner = f"as {target.arch}" if target.arch else f"with planes of {target.max_plane_dim}"
        super().__init__("interp", 0, f"the interpreter, {manner}", target, _NOMINAL_MEMORY, _LARGEST_BUFFER)

    def __reduce__(self) -> tuple[Any, ...]:
        return interpreter, (self.target.max_plane_dim, self.target.arch or None)

    def check_process(self) -> None:
        """It has no driver, so it works after a fork."""

    def create(self, size: int) -> Any:
        try:
            return np.zeros(size, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"out of device memory while allocating {size:,} bytes") from None

    def destroy(self, block: Block) -> None:
        block.handle = None

    def clear(self, block: Block, stream: int | None) -> None:
        block.handle.fill(0)

    def copy_in(self, block: Block, contents: Bytes, stream: int | None) -> None:
        block.handle[: len(contents)] = contents

    def copy_out(self, allocation: Allocation | None, address: int, contents: Bytes, stream: int | None) -> None:
        assert allocation
        contents[:] = allocation.block.handle[address : address + len(contents)]

    def finish(self) -> None:
        """Nothing is ever in flight."""

    def prepare(self, variant: Variant) -> None:
        if self in variant.loaded:
            return
        kernel = pipeline.interpreted(variant.accepted)
        with limits.deep_recursion():
            found = needs_of(kernel.function, {})
        if found.shared_bytes > self.target.shared_bytes:
            limit = f"this {self.target.name} target's limit is {self.target.shared_bytes}"
            message = f"this kernel needs {found.shared_bytes} bytes of shared memory, and {limit}"
            raise UnsupportedConstructError(message, kernel.function.span)
        variant.loaded[self] = Program(kernel, found)

    def reports(self, variant: Variant) -> bool:
        return bool(variant.accepted.lowered.sites)

    def run(self, launch: Launch) -> None:
        try:
            run(launch.variant.loaded[self], launch.untraced())
        except MemoryError:
            raise OutOfMemoryError("out of device memory while interpreting a kernel") from None
