"""What the compiler, and `TARGET` in a kernel, knows about where code will run."""

import re
from dataclasses import dataclass

from cubec.compiler.errors import UnsupportedError, advice_for

NAMES = ("cuda", "hip", "wgsl", "opencl")
FEATURES = (
    "f64", "i64", "atomic64", "planes", "mma", "fp8_mma", "async_copy", "tma", "clusters", "wgmma", "mfma", "wmma",
)  # fmt: skip
# The first CUDA architecture that has each.
_CUDA_FEATURES = {"planes": 75, "mma": 80, "async_copy": 80, "fp8_mma": 89, "tma": 90, "clusters": 90}
_WGSL_COLLECTIVES = "plane_ballot", "plane_sum", "plane_prod", "plane_inclusive_sum", "plane_exclusive_sum"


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
    is_cpu: bool = False
    # How many cubes a kernel that keeps them resident launches. Any count gives the same result.
    processors: int = 132
    # False where a device says that it flushes `f32` subnormals, or may misround `f32` division and `sqrt`.
    has_subnormals: bool = True
    rounds_division: bool = True

    # The rest follows from the target's language, whatever the device.
    file_suffix: str = ""
    # What `ptx(...)` and `native(...)` can be written in.
    native_languages: tuple[str, ...] = ()
    parameter_bytes: int | None = None
    # What each buffer takes of those bytes, beside the block of scalars.
    buffer_handle_bytes: int = 0
    local_bytes: int | None = None
    constant_bytes: int | None = None
    # Whether a buffer is passed as an address. Otherwise it is a whole allocation and an offset.
    has_pointers: bool = False
    # False where a buffer that is written can be bound only once, so that its parts must share a binding.
    aliases_bindings: bool = True
    # Without pointer casts a memory has one type, so one narrow access to it makes all of them narrow.
    casts_pointers: bool = True
    # The smallest element that memory can be declared with.
    least_cell_bytes: int = 1
    has_float_atomics: bool = False
    # The types whose vectors have arithmetic, and the most lanes in one.
    vector_types: tuple[str, ...] = ()
    vector_lanes: int = 1
    has_plane_barrier: bool = True
    # The plane operations that the language has for 32-bit types. The others are built from shuffles.
    native_collectives: tuple[str, ...] = ()
    # Whether drivers reorder float arithmetic as if it were exact.
    reassociates_floats: bool = False
    # Whether drivers nest all that follows an early exit, and so run out of depth.
    nests_exits: bool = False
    # Whether a barrier is refused under a condition that the driver cannot prove to be the same for all units.
    checks_uniformity: bool = False

    @property
    def default_cube_dim(self) -> int:
        return min(256, self.max_cube_dim)

    @property
    def fingerprint(self) -> str:
        return repr({**vars(self), "features": sorted(self.features)})


def default_target(name: str, arch: str | None = None) -> Target:
    wide = frozenset({"f64", "i64", "atomic64"})
    if name == "cuda":
        arch = arch or "sm_80"
        version = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)
        if not version or int(version[1]) < 75:
            raise UnsupportedError(f"`{arch}` is not a CUDA architecture from sm_75 on, such as sm_80 or sm_90a")
        shared = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227}.get(int(version[1]), 99) * 1024
        features = {feature for feature, first in _CUDA_FEATURES.items() if int(version[1]) >= first}
        features |= {"wgmma"} if arch == "sm_90a" else set()
        return Target(
            name, arch, wide | features, 32, 32, 1024, (2**31 - 1, 65535, 65535), shared, 256,
            file_suffix="cu", native_languages=("ptx", "native"), has_pointers=True, has_float_atomics=True,
            # A unit's stack is 512 KiB, and spilled registers need some of it.
            parameter_bytes=4096, local_bytes=508 << 10,
        )  # fmt: skip
    if name == "hip":
        arch = arch or "gfx942"
        if not re.fullmatch(r"gfx[0-9]{1,2}[0-9a-f]{2}", arch):
            raise UnsupportedError(f"`{arch}` is not an AMD architecture, such as gfx942 or gfx1100")
        plane = 32 if len(arch) == len("gfx1100") else 64
        matrices = {"mfma"} if re.fullmatch("gfx9(0a|4.|50)", arch) else {"wmma"} if arch[:5] == "gfx11" else set()
        features = {"planes", *matrices}
        return Target(
            # HIP counts a grid in units, in 32 bits.
            name, arch, wide | features, plane, plane, 1024, (2**22 - 1, 65535, 65535), 65536, 256,
            file_suffix="hip", native_languages=("native",), has_pointers=True, has_float_atomics=True,
            # A unit's stack is just under 128 KiB, and spilled registers need some of it.
            parameter_bytes=4096, local_bytes=124 << 10,
        )  # fmt: skip
    if name in NAMES and arch:
        raise UnsupportedError(f"the {name} target has no architectures to choose from")
    if name == "wgsl":
        # WebGPU's default limits, so that the output runs in any browser.
        return Target(
            name, "", frozenset({"planes"}), 4, 128, 256, (65535, 65535, 65535), 16384, 8,
            file_suffix="wgsl", parameter_bytes=16384, aliases_bindings=False, casts_pointers=False,
            least_cell_bytes=4, vector_types=("f32",), vector_lanes=4, has_plane_barrier=False,
            native_collectives=_WGSL_COLLECTIVES, reassociates_floats=True, nests_exits=True, checks_uniformity=True,
        )  # fmt: skip
    if name == "opencl":
        return Target(
            name, "", wide, 1, 1, 1024, (2**22 - 1, 65535, 65535), 32768, 64,
            file_suffix="cl", native_languages=("native",), vector_types=("f32", "f64"), vector_lanes=16,
            # 64 KiB of constants is all that OpenCL promises, and all that NVIDIA's driver has.
            parameter_bytes=1024, buffer_handle_bytes=8, constant_bytes=64 << 10,
        )  # fmt: skip
    raise UnsupportedError(f"there is no target `{name}`; {advice_for(name, NAMES, 'use')}")
