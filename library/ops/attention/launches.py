"""Chooses and describes the kernels of one attention whose arrays have rank 4."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler import types
from cubec.compiler.host import tma, tracing
from cubec.compiler.host.tracing import div_ceil, maximum, minimum, select
from cubec.library.ops.calls import Call
from cubec.library.ops.geometry import lanes_up_to, power_of_two
from cubec.library.ops.operands import kernels
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

_LINE_BYTES = 16
_MOST_SPLITS = 64


class Choice(NamedTuple):
    kernel: str
    # The kernel's comptime arguments, or the fields of the struct that holds them.
    shape: Mapping[str, Any]
    # Into how many parts the keys are cut.
    splits: int


def _lanes(most: int, *arrays: Region) -> int:
    """The widest line, up to `most`, in which each can be read along its last axis."""
    return int(lanes_up_to(most, *arrays))


@functools.lru_cache(maxsize=256)
def _even_section(parts: int, tiles: int, cubes: int) -> int:
    """The fewest heads at a time with which Hopper's `Schedule` deals causal jobs out evenly. Few keep the L2 warm."""
    if parts * tiles <= cubes:
        return 1
    number = np.arange(parts * tiles)
    cube = np.where(number // cubes % 2, cubes - 1 - number % cubes, number % cubes)

    def longest(heads: int) -> float:
        section, within = np.divmod(number[::-1], heads * tiles)
        tile = within // np.minimum(heads, parts - section * heads)
        return float(np.bincount(cube, np.where(section % 2, tiles - tile, tile + 1)).max())

    lengths = {heads: longest(heads) for heads in (min(1 << power, parts) for power in range(8))}
    return next(heads for heads, length in lengths.items() if length <= 1.015 * min(lengths.values()))


def _unrepeated(array: Region) -> Region:
    """The kernels broadcast a batch or a head whose extent is 1, and TMA takes no stride of zero."""
    leading = (select(stride == 0, 1, extent) for extent, stride in zip(array.shape[:2], array.strides, strict=False))
    return array.arranged((*leading, *array.shape[2:]), array.strides)


def _heads_as_rows(array: Region, group: int) -> Region:
    """With one query a head, the heads that share keys can be the rows of one job, which reads those keys once."""
    (batches, heads, _, size), (batch, head, _, element) = array.shape, array.strides
    return array.arranged((batches, heads // group, group, size), (batch, head * group, head, element))


class Heads:
    """Each array is (batch, head, position, size). An extent of 1 in the first two of `k` and `v` is broadcast."""

    def __init__(self, device: Device, arrays: list[Region], causal: bool, from_end: bool, scale: float) -> None:
        q, k, v, out = arrays
        group = q.shape[1] // k.shape[1]
        if (from_end or not causal) and (q.shape[2] == 1) & (group > 1):
            q, out, group, causal = _heads_as_rows(q, group), _heads_as_rows(out, group), 1, False
        self.device, self.dtype = device, q.dtype
        self.q, self.k, self.v, self.out = q, _unrepeated(k), _unrepeated(v), out
        self.group, self.causal, self.from_end, self.scale = group, causal, from_end, scale

    def choice(self) -> Choice:
        features, queries, inputs = self.device.features, self.q.shape[2], (self.q, self.k, self.v)
        if "mma" in features and self.dtype.bits == 16 and self.scale >= np.finfo(np.float32).tiny:
            size = int(maximum(self.q.shape[3], self.v.shape[3]))
            obstacles = (tma.why_undescribed(each, (_LINE_BYTES,), each is self.out) for each in (*inputs, self.out))
            if "wgmma" in features and size <= 128 and not any(obstacles):
                return self.pipelined(64 if size <= 64 else 128)
            is_copied = _lanes(8, *inputs) == 8 and all(minimum(*each.strides) >= 0 for each in inputs)
            if 0 < size <= 256 and is_copied and _lanes(2, self.out) == 2:
                return self.in_strips(32 * div_ceil(size, 32))
        return self.by_rows(self.device.is_cpu and self.device.api == "opencl") if queries <= 8 else self.in_blocks()

    def _splits(self, rows: int, keys: int, resident: int) -> int:
        """Enough parts, each of at least `keys`, to give every processor `resident` jobs."""
        batches, heads, queries, _ = self.q.shape
        slots = self.device.processors * (1 if self.device.is_cpu else resident)
        seen = minimum(self.k.shape[2], queries) if self.causal and not self.from_end else self.k.shape[2]
        return maximum(minimum(slots // (batches * heads * div_ceil(queries, rows)), seen // keys, _MOST_SPLITS), 1)

    def pipelined(self, size: int) -> Choice:
        groups, keys = 1 if self.q.shape[2] <= 64 else 2, 128
        # Each plane has two boxes of 16 rows for its results, and the barriers take a little.
        room = self.device.target.shared_bytes - 2 * 64 * groups * 128 - 1024
        shape = {"groups": groups, "keys": keys, "size": size, "stages": min(room // (keys * size * 2), 8)}
        return Choice("pipelined", shape, self._splits(64 * groups, 512, 1))

    def in_strips(self, size: int) -> Choice:
        queries = self.q.shape[2]
        strips = 2 if size <= 128 and queries > 64 else 1
        planes = 2 if queries <= 32 else 4
        shape = {"planes": planes, "strips": strips, "keys": 64 if size <= 128 else 32, "size": size}
        return Choice("in_strips", shape, self._splits(16 * planes * strips, 256, 8 // planes))

    def by_rows(self, is_lone: bool) -> Choice:
        """A CPU does best with a cube of one unit and the widest lines."""
        rows = 1 if self.q.shape[2] == 1 else 4
        lines = power_of_two(int(self.v.shape[3]) // _lanes(self._row_lanes(is_lone), self.v, self.out))
        if is_lone:
            shape = {"keys": 32, "teams": 1, "team_units": 1, "lines": min(lines, 8), "loads": 1}
        else:
            units, loads = min(max(lines, 8), 128), 1 if self.device.is_cpu else 8 if rows == 1 else 4
            shape = {"keys": 128, "teams": 128 // units, "team_units": units, "lines": 1, "loads": loads}
        return Choice("by_rows", {"rows": rows, **shape}, self._splits(rows, 256 if self.device.is_cpu else 128, 8))

    def _row_lanes(self, is_lone: bool) -> int:
        return 16 if is_lone else _LINE_BYTES // self.dtype.size

    def in_blocks(self) -> Choice:
        queries, has_cores = self.q.shape[2], "mma" in self.device.features and self.dtype.bits == 16
        depth, width = (max(16 * div_ceil(int(each.shape[3]), 16), 16) for each in (self.q, self.v))
        width, is_deep = min(width, 256 if has_cores else 128), depth > 256
        m = 64
        if has_cores:
            m = 16 if queries <= 16 else 64 if queries <= 64 or width > 128 else 128
        n = 64 if depth <= 128 else 32
        shape = {"m": m, "n": n, "depth": 64 if is_deep else depth, "width": width, "is_deep": is_deep}
        return Choice("in_blocks", shape, self._splits(m, 256, 8 if m <= 16 else 2))

    def launch(self, call: Call, lengths: Region | tuple[()], length: int) -> None:
        choice, (batches, heads, queries, depth), width = self.choice(), self.q.shape, self.v.shape[3]
        module = kernels("attention/hopper" if choice.kernel == "pipelined" else "attention")
        out, totals, rows = self.out, None, (choice.splits * batches, heads, queries)
        if choice.splits > 1:
            out, totals = call.scratch((*rows, width), types.F32), call.scratch((*rows, 2), types.F32)
        problem = module.Problem(
            batches, heads, self.group, queries, depth, width, choice.splits, self.causal, self.from_end
        )
        arguments = self.q, self.k, self.v, out, totals, lengths, length, self.scale, problem
        call.launch(getattr(module, choice.kernel), None, *arguments, **self._settings(choice, module))
        if totals:
            call.launch(kernels("attention").merge, None, out, totals, self.out)

    def _settings(self, choice: Choice, module: Any) -> dict[str, Any]:
        shape = choice.shape
        if choice.kernel == "pipelined":
            parts, processors = choice.splits * self.q.shape[0] * self.q.shape[1], self.device.processors
            tiles = div_ceil(self.q.shape[2], 64 * shape["groups"])
            section = tracing.call(_even_section, parts, tiles, processors) if self.causal else 1
            sizes = {"section": Size(tracing.within(section, 1, 128)), "processors": Size(processors)}
            return {**sizes, "pipeline": module.Pipeline(**shape)}
        if choice.kernel == "in_strips":
            return {"shape": module.Strips(**shape)}
        if choice.kernel == "by_rows":
            most = self._row_lanes(shape["teams"] * shape["team_units"] == 1)
            lanes = {"K_LANES": _lanes(most, self.q, self.k), "V_LANES": _lanes(most, self.v, self.out)}
            return {"sharing": module.Sharing(**shape), **lanes}
        return dict(shape)
