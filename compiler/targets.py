"""What the compiler, and `TARGET` in a kernel, knows about where code will run."""

import re
from dataclasses import dataclass

from cubec.compiler.errors import UnsupportedError, did_you_mean

NAMES = ("cuda", "hip", "wgsl", "opencl")
FEATURES = ("f64", "i64", "planes", "mma", "fp8_mma", "async_copy", "tma", "clusters", "wgmma", "mfma", "wmma")
# The first CUDA architecture that has each.
_CUDA_FEATURES = {"planes": 75, "mma": 80, "async_copy": 80, "fp8_mma": 89, "tma": 90, "clusters": 90}


@dataclass(frozen=True)
class Target:
    """A device fills this in from its driver; `default_target` serves when there is no device."""

    name: str
    arch: str
    features: frozenset[str]
    min_plane_dim: int
    max_plane_dim: int
    max_cube_dim: int
    max_cubes: tuple[int, int, int]
    shared_bytes: int
    max_buffers: int
    # The widest access worth making, which caps LINE_SIZE.
    line_bytes: int = 16
    # The width of a CPU's vector registers, if that is more.
    vector_bytes: int = 16
    # False where a device says that it flushes `f32` subnormals, or may misround `f32` division and `sqrt`.
    has_subnormals: bool = True
    rounds_division: bool = True

    @property
    def has_pointers(self) -> bool:
        """Whether a buffer is passed as an address. Otherwise it is a whole allocation and an offset."""
        return self.name in ("cuda", "hip")

    @property
    def vector_lanes(self) -> int:
        """Lanes in the widest float vector that has arithmetic."""
        return {"opencl": 16, "wgsl": 4}.get(self.name, 1)

    @property
    def default_cube_dim(self) -> int:
        return min(256, self.max_cube_dim)

    @property
    def fingerprint(self) -> str:
        return repr({**vars(self), "features": sorted(self.features)})


def default_target(name: str, arch: str | None = None) -> Target:
    wide = frozenset({"f64", "i64"})
    if name == "cuda":
        arch = arch or "sm_80"
        version = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)
        if not version or int(version[1]) < 75:
            raise UnsupportedError(f"`{arch}` is not a CUDA architecture from sm_75 on, such as sm_80 or sm_90a")
        shared = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227}.get(int(version[1]), 99) * 1024
        features = {feature for feature, first in _CUDA_FEATURES.items() if int(version[1]) >= first}
        features |= {"wgmma"} if arch == "sm_90a" else set()
        return Target(name, arch, wide | features, 32, 32, 1024, (2**31 - 1, 65535, 65535), shared, 256)
    if name == "hip":
        arch = arch or "gfx942"
        if not re.fullmatch(r"gfx[0-9]{1,2}[0-9a-f]{2}", arch):
            raise UnsupportedError(f"`{arch}` is not an AMD architecture, such as gfx942 or gfx1100")
        plane = 32 if len(arch) == len("gfx1100") else 64
        matrices = {"mfma"} if re.fullmatch("gfx9(0a|4.|50)", arch) else {"wmma"} if arch[:5] == "gfx11" else set()
        features = {"planes", *matrices}
        # HIP counts a grid in units, in 32 bits.
        return Target(name, arch, wide | features, plane, plane, 1024, (2**22 - 1, 65535, 65535), 65536, 256)
    if name in NAMES and arch:
        raise UnsupportedError(f"the {name} target has no architectures to choose from")
    if name == "wgsl":
        # WebGPU's default limits, so that the output runs in any browser.
        return Target(name, "", frozenset({"planes"}), 4, 128, 256, (65535, 65535, 65535), 16384, 8)
    if name == "opencl":
        return Target(name, "", wide, 1, 1, 1024, (2**22 - 1, 65535, 65535), 32768, 64)
    raise UnsupportedError(f"there is no target `{name}`; {did_you_mean(name, NAMES) or 'use ' + ', '.join(NAMES)}")
