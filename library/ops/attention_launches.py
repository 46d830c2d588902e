"""Chooses and describes the kernels of one attention whose arrays have rank 4."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.types import Scalar
from cubec.library.ops.matmul_launches import family_for
from cubec.library.ops.matrices import Matrices
from cubec.library.ops.placement import kernels
from cubec.runtime import descriptors
from cubec.runtime.devices.base import Device
from cubec.runtime.kernel import Kernel

Choice = Mapping[str, Any]

_LINE_BYTES = 16
_MOST_SPLITS = 64
# The keys and values that resident cubes work on at once should stay in the L2 cache.
_SECTION_BYTES = 32 << 20


class Step(NamedTuple):
    kernel: Kernel
    # The name of each argument that changes from call to call. They come first.
    roles: tuple[str, ...]
    settings: dict[str, Any]


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@dataclass(frozen=True)
class Heads:
    """Each array is (batch, head, position, size). An extent of 1 in the first two of `k` and `v` is broadcast."""

    device: Device
    q: Matrices
    k: Matrices
    v: Matrices
    out: Matrices
    group: int
    causal: bool
    from_end: bool
    is_scale_positive: bool

    @property
    def dtype(self) -> Scalar:
        assert self.q.dtype
        return self.q.dtype

    def choice(self) -> Choice:
        if self.is_boxed:
            return self._pipelined()
        is_cpu = self.device.is_cpu and self.device.api == "opencl"
        return self._by_rows(is_cpu) if is_cpu or self.q.shape[2] <= 8 else self._in_tiles()

    @property
    def is_boxed(self) -> bool:
        """Whether Hopper's kernel can do it."""
        return (
            "wgmma" in self.device.features
            and self.dtype.bits == 16
            and self.is_scale_positive
            and max(self.q.shape[3], self.v.shape[3]) <= 128
            and not any(
                descriptors.why_undescribed(each.region, (_LINE_BYTES,), each is self.out)
                for each in (self.q, self.k, self.v, self.out)
            )
        )

    def _splits(self, rows: int, keys: int, slots: int) -> int:
        """Into how many parts the keys are cut, each of at least `keys`, to give `slots` jobs."""
        batches, heads, queries, _ = self.q.shape
        seen = min(self.k.shape[2], queries) if self.causal and not self.from_end else self.k.shape[2]
        return max(min(slots // (batches * heads * _ceiling(queries, rows)), seen // keys, _MOST_SPLITS), 1)

    def _pipelined(self) -> Choice:
        size = 64 if max(self.q.shape[3], self.v.shape[3]) <= 64 else 128
        groups = 1 if self.q.shape[2] <= 64 else 2
        splits = self._splits(64 * groups, 512, self.device.processors)
        return {
            "kernel": "pipelined",
            "groups": groups,
            "keys": 128,
            "size": size,
            "cluster": 1,
            "splits": splits,
            "turns": int(groups > 1),
            "lazy": 1,
        }

    def _by_rows(self, is_cpu: bool) -> Choice:
        rows = 1 if self.q.shape[2] == 1 else 4
        lanes = self._lanes(self.v, self.out, most=16 if is_cpu else _LINE_BYTES // self.dtype.size)
        lines = _power_of_two(self.v.shape[3] // lanes)
        if is_cpu:
            sharing = {"rows": rows, "keys": 32, "teams": 1, "team_units": 1, "lines": min(lines, 8)}
        else:
            units = min(max(lines, 8), 128)
            sharing = {"rows": rows, "keys": 128, "teams": 128 // units, "team_units": units, "lines": 1}
        slots = self.device.processors * (1 if self.device.is_cpu else 8)
        return {"kernel": "by_rows", "sharing": sharing, "lanes": lanes, "splits": self._splits(rows, 256, slots)}

    def _in_tiles(self) -> Choice:
        family, target = family_for(self.device, self.dtype, False), self.device.target
        size = 4 if family == "Registers" else self.dtype.size
        depth, columns = (min(max(_power_of_two(each.shape[3]), 32), 128) for each in (self.q, self.v))
        # Rows, keys and teams. The last fits the least shared memory that a device has.
        if family == "Registers":
            tiles = [(64, 64, (16, 8)), (64, 32, (16, 8)), (32, 32, (8, 8))]
        else:
            tiles = [(64, 64, (4, 1)), (64, 32, (4, 1))]
        shapes = [(*tile, depth, columns) for tile in tiles] + [(*tiles[-1], 32, 32)]
        for rows, keys, teams, depth, columns in shapes:
            padded = [each + _LINE_BYTES // size for each in (rows, keys, depth, columns)]
            elements = padded[0] * (padded[1] + padded[2]) + padded[1] * max(padded[2:])
            if elements * size + rows * 17 * 4 <= min(target.shared_bytes, 72 << 10):
                break
        tiling = {"rows": rows, "keys": keys, "depth": depth, "columns": columns, "teams": teams}
        splits = self._splits(rows, 256, self.device.processors * (1 if self.device.is_cpu else 2))
        return {"kernel": "in_tiles", "family": family, "tiling": tiling, "splits": splits}

    @staticmethod
    def _lanes(*arrays: Matrices, most: int) -> int:
        return min(each.lanes(most) for each in arrays)

    def scratch(self, choice: Choice) -> dict[str, tuple[int, ...]]:
        """The shapes of the f32 arrays that the steps need."""
        batches, heads, queries, width = self.out.shape
        rows = choice["splits"] * batches, heads, queries
        return {"parts": (*rows, width), "totals": (*rows, 2)} if choice["splits"] > 1 else {}

    def steps(self, choice: Choice) -> list[Step]:
        module = kernels("attention_hopper" if choice["kernel"] == "pipelined" else "attention")
        batches, heads, queries, depth = self.q.shape
        sizes = batches, heads, self.group, queries, depth, self.v.shape[3], choice["splits"]
        settings = {"problem": module.Problem(*sizes, self.causal, self.from_end), **self._settings(choice, module)}
        written = "out" if choice["splits"] == 1 else "parts"
        roles = "q", "k", "v", written, "totals", "lengths", "length", "scale"
        first = Step(getattr(module, choice["kernel"]), roles, settings)
        return (
            [first] if written == "out" else [first, Step(kernels("attention").merge, ("parts", "totals", "out"), {})]
        )

    def _settings(self, choice: Choice, module: Any) -> dict[str, Any]:
        if choice["kernel"] == "pipelined":
            groups, keys, size = choice["groups"], choice["keys"], choice["size"]
            # Each plane has two boxes of 16 rows for its results, and the barriers take a little.
            room = self.device.target.shared_bytes - groups * 8 * 16 * 128 - 1024
            stages = choice.get("stages", min(room // (max(64 * groups, keys) * size * 2), 8))
            head_bytes = 4 * size * self.k.shape[2] // (self.group * choice["splits"])
            return {
                "section": choice.get(
                    "section",
                    min(max(_SECTION_BYTES // max(head_bytes, 1), 1), self.q.shape[0] * self.q.shape[1])
                    if self.causal
                    else 1,
                ),
                "processors": self.device.processors,
                "pipeline": module.Pipeline(
                    groups, keys, size, stages, choice["cluster"], choice["turns"], choice["lazy"]
                ),
            }
        if choice["kernel"] == "by_rows":
            most = (
                16
                if choice["sharing"]["teams"] * choice["sharing"]["team_units"] == 1
                else _LINE_BYTES // self.dtype.size
            )
            lanes = {"K_LANES": self._lanes(self.q, self.k, most=most), "V_LANES": choice["lanes"]}
            return {"sharing": module.Sharing(**choice["sharing"]), **lanes}
        # Along k and across it, and of the result. A unit transposes only small blocks.
        narrow = 1 if self.dtype is types.F32 else 4
        widest = {"Registers": (4, 4, 4), "MmaSync": (8, 8, 2), "Mfma": (narrow, 4, 1), "Wmma": (8, 4, 1)}[
            choice["family"]
        ]
        return {
            "family": getattr(module.Family, choice["family"]),
            "tiling": module.Tiling(**choice["tiling"]),
            "K_LANES": self._lanes(self.q, self.k, most=widest[0]),
            "V_LANES": self.v.lanes(widest[1]),
            "LANES": self.out.lanes(widest[2]),
        }
