"""WebGPU, through wgpu: on Vulkan, Metal or Direct3D 12."""

from __future__ import annotations

import re
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import wgpu
from wgpu.backends import wgpu_native
from wgpu.backends.wgpu_native import extras
from wgpu.backends.wgpu_native._api import libf

from cubec.compiler.errors import DeviceError, UnsupportedError
from cubec.compiler.host.tracing import as_effect
from cubec.compiler.pipeline import Generated
from cubec.compiler.targets import Target, default_target
from cubec.runtime.arrays.memory import Allocation, Block, OutOfMemoryError
from cubec.runtime.devices import Adapter, environment, recording
from cubec.runtime.devices.base import Bytes, CompilingDevice, Grid, Launch
from cubec.runtime.devices.webgpu_queue import Dispatch, Pipeline, Queue

# Not "shader-f64": it has no math functions beyond the square root, and no browser has it.
_FEATURES = {
    "subgroup": "planes", "subgroups": "planes", "shader-int64": "i64", "shader-int64-atomic-all-ops": "atomic64",
}  # fmt: skip
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# WebGPU does not tell how much memory there is. The pool keeps an eighth of this.
_ASSUMED_MEMORY = 8 << 30
# Mesa 22 cuts loops short without a word. This is the oldest release that is known not to.
_OLDEST_LAVAPIPE = 26
_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_FMA_PROBE = """
    @group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @compute @workgroup_size(1) fn probe() { x[0] = fma(x[0], x[1], x[2]); }
"""
_PLANE_PROBE = """
    @group(0) @binding(0) var<storage, read_write> x: array<vec4<u32>>;
    @compute @workgroup_size(%d) fn probe(
        @builtin(local_invocation_index) unit: u32,
        @builtin(subgroup_id) plane: u32,
        @builtin(subgroup_invocation_id) lane: u32,
        @builtin(subgroup_size) width: u32,
    ) { x[unit] = vec4(plane, lane, width, 0u); }
"""
# lavapipe's optimiser compares an integer that went round a loop as a float, and takes a small one for zero.
_OPTIMISER_PROBE = """
    @group(0) @binding(0) var<storage, read_write> x: array<u32>;
    @compute @workgroup_size(8) fn probe(@builtin(local_invocation_index) unit: u32) {
        var n = x[unit];
        for (var i = 1u; i < x[unit + 8u]; i++) { n = x[i]; }
        x[unit] = u32(n + n > 0u);
    }
"""


@contextmanager
def _driver(action: str) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in reason.lower():
            raise OutOfMemoryError(f"out of device memory while {action}: {reason}") from None
        raise DeviceError(f"wgpu failed while {action}: {reason}") from None


def _is_lavapipe(info: Mapping[str, Any]) -> bool:
    return "llvmpipe" in info["device"]


def _optimiser_off() -> AbstractContextManager[None]:
    """lavapipe reads this once, when the process first opens one of its devices. It keys its disk cache by it."""
    return environment.temporarily({"GALLIVM_PERF": "nopt"})


def why_unfit(info: Mapping[str, Any]) -> str | None:
    """Why an adapter could give wrong results."""
    if info["backend_type"].startswith("OpenGL"):
        return f"{info['device']} is reached through OpenGL"
    mesa = re.search(r"Mesa (\d+)", info["description"])
    if _is_lavapipe(info) and mesa and int(mesa[1]) < _OLDEST_LAVAPIPE:
        return f"the lavapipe of Mesa {mesa[1]} may stop loops after 65,535 rounds; use {_OLDEST_LAVAPIPE} or later"
    return None


def adapters() -> list[Adapter]:
    # Starting OpenGL is slow and writes to stderr. This fails if the program has used wgpu already.
    with suppress(RuntimeError):
        extras.set_instance_extras(backends=["Primary"])
    with _driver("listing adapters"), _optimiser_off():
        listed = wgpu.gpu.enumerate_adapters_sync()
    fit = [each for each in listed if not why_unfit(each.info)]
    if listed and not fit:
        raise DeviceError("; ".join(str(why_unfit(each.info)) for each in listed))
    order = {kind: at for at, kind in enumerate(_KINDS)}
    fit.sort(key=lambda each: order.get(each.info["adapter_type"], order["Unknown"]))
    return [
        Adapter(f"{each.info['device']} on {each.info['backend_type']}", each.info["adapter_type"] != "CPU", each)
        for each in fit
    ]


def open_device(index: int, adapter: Adapter) -> WebGpuDevice:
    with _driver("opening the device"), _optimiser_off():
        device = WebGpuDevice(index, adapter)
        if _is_lavapipe(adapter.handle.info) and not device.probed(_OPTIMISER_PROBE, np.ones(16, np.uint32)).all():
            raise DeviceError(
                "this process started lavapipe with its optimiser on, which gives wrong results. Call "
                'cubec.device("wgpu") before anything else opens a WebGPU or Vulkan device, or start Python with '
                "GALLIVM_PERF=nopt"
            )
        return device


def _plane_dims(adapter: Any) -> tuple[int, int]:
    """The narrowest and the widest subgroup. The Python package does not pass on what the library reports."""
    info = wgpu_native.ffi.new("WGPUAdapterInfo *")
    wgpu_native.lib.wgpuAdapterGetInfo(adapter._internal, info)
    narrowest, widest = info.subgroupMinSize, info.subgroupMaxSize
    wgpu_native.lib.wgpuAdapterInfoFreeMembers(info[0])
    return (narrowest, widest) if 1 <= narrowest <= widest <= 128 else (4, 128)


def _are_packed(places: list[list[int]]) -> bool:
    """Whether units, each given as its plane, its lane and the width, fill all planes but one, and that from lane 0."""
    width = places[0][2]
    full, rest = divmod(len(places), width)
    expected = [list(range(rest))] * bool(rest) + [list(range(width))] * full
    planes = [sorted(lane for plane, lane, *_ in places if plane == at) for at in range(len(expected))]
    return sorted(planes) == expected


def _trusted_shader(device: Any, source: str) -> Any:
    """A shader without wgpu's clamp on each index and its counter in each loop. Generated code has its own checks."""
    ffi, lib = wgpu_native.ffi, wgpu_native.lib
    code = ffi.from_buffer(source.encode())
    wgsl = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": {"data": code, "length": len(code)}}
    chain = ffi.new("WGPUShaderSourceWGSL *", wgsl)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(chain.chain)})
    handle = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, lib.WGPUShaderRuntimeChecks_None)
    return wgpu_native.GPUShaderModule("", handle, device)


def _target(adapter: Any) -> Target:
    limits, features = adapter.limits, frozenset(_FEATURES[each] for each in adapter.features if each in _FEATURES)
    narrowest, widest = _plane_dims(adapter) if "planes" in features else (1, 1)
    cubes = limits["max-compute-workgroups-per-dimension"]
    return replace(
        default_target("wgsl"),
        features=features,
        min_plane_dim=narrowest,
        max_plane_dim=widest,
        max_cube_dim=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], 1024),
        max_cubes=(cubes, cubes, cubes),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_buffers=min(limits["max-storage-buffers-per-shader-stage"], limits["max-bindings-per-bind-group"] - 1, 256),
    )


class WebGpuDevice(CompilingDevice):
    def __init__(self, index: int, adapter: Adapter) -> None:
        limits = adapter.handle.limits
        # A buffer is always bound whole.
        largest = min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"]) // 256 * 256
        super().__init__("wgpu", index, adapter.description, _target(adapter.handle), _ASSUMED_MEMORY, largest)
        # WebGPU does not tell. Too high a guess only splits work more finely.
        self.is_cpu, self.processors = not adapter.is_gpu, 64 if adapter.is_gpu else 4
        features = sorted(_FEATURES.keys() & set(adapter.handle.features))
        self.handle = adapter.handle.request_device_sync(required_features=features)
        self.queue = Queue(self.handle)
        self.lock = threading.RLock()
        # Or the garbage collector would finalise a tensor's buffer along with it, though the pool takes it back.
        self.buffers: set[Any] = set()
        self.has_garbage = False
        self.failure: str | None = None
        # The sizes of cube that the driver is known to pack into planes.
        self.packed_cubes: set[int] = set()

    @contextmanager
    def _queued(self, action: str) -> Iterator[Queue]:
        with self.lock:
            if self.failure:
                raise DeviceError(f"{self.name} lost work to an earlier failure, and cannot go on: {self.failure}")
            try:
                with _driver(action):
                    yield self.queue
            except DeviceError as error:
                # The launches of the failed batch may not have run, so no buffer can be trusted.
                self.failure = str(error)
                raise

    def create(self, size: int) -> Any:
        if self.has_garbage:
            self.finish()
        with self.lock, _driver(f"allocating {size:,} bytes"):
            buffer = self.handle.create_buffer(size=size, usage=_STORAGE)
        self.buffers.add(buffer)
        return buffer

    def destroy(self, block: Block) -> None:
        # wgpu frees a buffer once nothing refers to it and the commands that use it are known to have run.
        self.buffers.discard(block.handle)
        block.handle, self.has_garbage, self.queue.has_stale_groups = None, True, True

    def release_memory(self) -> None:
        super().release_memory()
        self.sync()

    def clear(self, block: Block, stream: int | None) -> None:
        with self._queued("clearing a buffer") as queue:
            queue.add(block.handle)

    def copy_in(self, block: Block, contents: Bytes, stream: int | None) -> None:
        with self._queued("copying to the device") as queue:
            queue.write(block.handle, contents)

    def copy_out(self, allocation: Allocation | None, address: int, contents: Bytes, stream: int | None) -> None:
        assert allocation
        with self.lock, _driver("allocating room for a copy"):
            self.queue.reserve_staging(contents.size)
        with self._queued("copying from the device") as queue:
            queue.read(allocation.block.handle, address, contents)

    def finish(self) -> None:
        with self._queued("waiting for the device") as queue:
            self.has_garbage = False
            queue.wait()

    def shader(self, source: str) -> Any:
        """Compiles WGSL as browsers take it. wgpu has subgroups without being asked."""
        source = re.sub(r"(?m)^(enable subgroups|diagnostic\(off, subgroup_uniformity\));$", "", source)
        with self.lock, _driver("compiling a generated kernel"):
            return _trusted_shader(self.handle, source)

    def pipeline(
        self, source: str, entry: str, writable: list[bool], parameter_bytes: int, **constants: bool
    ) -> Pipeline:
        kinds: list[dict[str, Any]] = [{"type": "storage" if each else "read-only-storage"} for each in writable]
        kinds += [{"type": "uniform", "has_dynamic_offset": True}] * bool(parameter_bytes)
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
            for number, kind in enumerate(kinds)
        ]
        stage = {"module": self.shader(source), "entry_point": entry, "constants": constants}
        with self.lock, _driver("building a generated kernel"):
            layout = self.handle.create_bind_group_layout(entries=entries)
            whole = self.handle.create_pipeline_layout(bind_group_layouts=[layout])
            handle = self.handle.create_compute_pipeline(layout=whole, compute=stage)
        return Pipeline(handle, layout, -(-parameter_bytes // 16) * 16)

    @recording.paused()
    def probed(self, source: str, given: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """What one cube of the shader's `probe` leaves in its one buffer."""
        values, probe = self.tensor(given), self.pipeline(source, "probe", [True], 0)
        with self._queued("probing the driver") as queue:
            queue.add(Dispatch(probe, [values.block.handle], b"", (1, 1, 1)))
        return values.numpy()

    @cached_property
    def fma_is_fused(self) -> bool:
        """Whether the driver's `fma` keeps the part of a product that rounding it would lose."""
        small = 2.0**-13
        return bool(self.probed(_FMA_PROBE, np.array([1 + small, 1 - small, -1], np.float32))[0] == -small * small)

    def _require_packed_planes(self, units: int) -> None:
        """Generated code takes the units of a plane in any order, but cannot close the gaps that Vulkan allows."""
        if units not in self.packed_cubes:
            if not _are_packed(self.probed(_PLANE_PROBE % units, np.zeros((units, 4), np.uint32)).tolist()):
                raise UnsupportedError(
                    f"{self.name} ({self.description}) leaves gaps in the planes of a cube of {units} units, so plane "
                    f"operations would be wrong; use a `cube_dim` that is a multiple of {self.target.max_plane_dim}, "
                    "or another device"
                )
            self.packed_cubes.add(units)

    def load(self, generated: Generated) -> tuple[Pipeline, struct.Struct]:
        source, description = generated.source, generated.description
        if "\nenable subgroups;" in source:
            self._require_packed_planes(description.units_per_cube)
        constants = {"fma_is_fused": self.fma_is_fused} if "\noverride fma_is_fused" in source else {}
        writable = [binding.writable for binding in description.bindings]
        packer = struct.Struct(description.block_format)
        return self.pipeline(source, description.entry, writable, packer.size, **constants), packer

    def replay_of(self, commands: Sequence[recording.Command]) -> recording.Replay:
        work = [_dispatch(*self.arguments(it)) if isinstance(it, Launch) else it.block.handle for it in commands]
        with self.lock, _driver("preparing a recording"):
            prepared = self.queue.prepared(work)

        def replay(times: int, stream: int | None) -> None:
            with self._queued("running a recording") as queue:
                queue.replay(prepared, times)

        return replay

    @as_effect
    def enqueue(self, loaded: Any, grid: Grid, blocks: Sequence[Block], values: Sequence[Any], stream: None) -> None:
        self.check_process()
        with self._queued("launching a kernel") as queue:
            queue.add(_dispatch(loaded, grid, blocks, values))


def _dispatch(loaded: Any, grid: Grid, blocks: Sequence[Block], values: Sequence[Any]) -> Dispatch:
    pipeline, packer = loaded
    return Dispatch(pipeline, [block.handle for block in blocks], packer.pack(*values), grid)
