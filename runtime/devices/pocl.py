"""What keeps PoCL, the usual OpenCL driver for a CPU, from giving wrong results."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from pathlib import Path

Variables = dict[str, str | None]

# By default PoCL sends all units of a cube the way of one of them: at a branch after a barrier that can be skipped,
# and in a loop that holds another loop with a fixed count. Each setting is beside the first release that has it.
_SETTINGS = [
    (4, "POCL_WORK_GROUP_METHOD", "cbs"),
    (0, "POCL_FORCE_PARALLEL_OUTER_LOOP", "0"),
    (0, "POCL_EXTRA_BUILD_FLAGS", None),
]
# PoCL compiles a kernel once for grids with fewer units than this on each axis, and once for the rest.
_LARGE_GRID = 65535
# Of a thread's stack, for its own frames and the units' plain variables.
_RESERVED_STACK_BYTES = 256 << 10

# Earlier releases of LLVM miscompile `select(c, a & MASK | b & ~MASK, a)` for AVX-512 (llvm-project#157929).
_FIRST_SOUND_LLVM = 23
_LIBRARY, _NARROW_LIBRARY, _NARROW_PROCESSOR = "POCL_KERNELLIB_NAME", "avx2", "haswell"
# In PoCL 7, one call into that library gives the whole kernel the library's instructions.
_WIDENED = """\
#undef min
#undef max
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) < (b) ? (b) : (a))
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
{}
#pragma clang attribute pop
"""
_KERNEL = re.compile(r"(?m)^(__kernel .*\(\n?)([^()]*)\) \{\n((?:    __local .*\n)*)")
_POSITIONS = re.compile(r"(get_group_id|get_local_id|get_num_groups)\((\d)\)")
_PLAIN_CALLS = frozenset(
    ["__attribute__", "__builtin_prefetch", "aligned", "max", "min", "min_vector_width", "reqd_work_group_size"]
)


def start_up_variables() -> Variables:
    """PoCL picks its library, and the instructions with it, when the platforms are first listed."""
    # It sets this one itself, and child processes would inherit that.
    variables = {"HWLOC_PLUGINS_PATH": os.environ.get("HWLOC_PLUGINS_PATH")}
    return variables if _has_avx512() is False else variables | {_LIBRARY: _NARROW_LIBRARY}


@functools.cache
def _has_avx512() -> bool | None:
    """None where the system does not tell."""
    listing = Path("/proc/cpuinfo")
    return b"avx512f" in listing.read_bytes() if listing.exists() else None


def _is_wide_arithmetic(source: str) -> bool:
    """Whether it has lines of 64 bytes, all of floats, and calls nothing that could merge their bits."""
    source = re.sub(r"//.*", "", source)
    calls = set(re.findall(r"(\w+)\(", _POSITIONS.sub("", source))) - set(re.findall(r"(\w+)\([^()]*\) \{", source))
    is_wide = re.search(r"\b(float16|double8)\b", source) and not re.search(r"\bu?(int|long)(8|16)\b", source)
    return bool(is_wide) and calls <= _PLAIN_CALLS


def _widened(source: str) -> str:
    """Lets it use AVX-512. The body moves to a function, since PoCL 3 drops that attribute from a kernel."""
    before, opening, parameters, arrays, body = _KERNEL.split(source)
    # Each declaration of the function's, with what the kernel passes for it.
    passed = {each.strip(): each.split()[-1] for each in parameters.split(",") if each.strip()}
    passed |= {f"{kind}* restrict {name}": name for kind, name in re.findall(r"(__local [\w ]+) (\w+)\[", arrays)}
    passed |= {f"size_t __{name}_{axis}": f"{name}({axis})" for name, axis in _POSITIONS.findall(body)}
    function = f"__attribute__((noinline)) void __widened({', '.join(passed)}) {{\n"
    kernel = f"{opening}{parameters}) {{\n{arrays}    __widened({', '.join(passed.values())});\n}}\n"
    return _WIDENED.format(before + function + _POSITIONS.sub(r"__\1_\2", body) + kernel)


def _thread_stack_bytes() -> int:
    """What a new thread gets. That follows `ulimit -s`, but is only 2 MiB where that is unlimited."""
    library, attributes, size = ctypes.CDLL(None), (ctypes.c_uint64 * 16)(), ctypes.c_size_t()
    library.pthread_attr_init(attributes)
    library.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    library.pthread_attr_destroy(attributes)
    return size.value


class Precautions:
    """For one device, by its name and its platform's version. Another driver's has none."""

    def __init__(self, version: str, name: str, is_cpu: bool) -> None:
        pocl, llvm = re.search(r"PoCL (\d+)", version, re.IGNORECASE), re.search(r"LLVM (\d+)", version)
        release = int(pocl[1]) if pocl else -1
        self.is_pocl = bool(pocl)
        # PoCL reads them when it compiles, which is in a build and again in a kernel's first launch.
        self.variables: Variables = {key: value for first, key, value in _SETTINGS if release >= first}
        self.variables |= start_up_variables() if pocl else {}
        # PoCL keeps the local arrays of a whole cube on one thread's stack, and overflowing it ends the process.
        is_on_stack = pocl and is_cpu and os.name == "posix"
        self.most_local_bytes = _thread_stack_bytes() - _RESERVED_STACK_BYTES if is_on_stack else None
        self._began_large: dict[int, bool] = {}
        self._lacks_cbs = 0 <= release < 4
        should_narrow = bool(pocl) and is_cpu and bool(_has_avx512())
        self._is_narrowed = should_narrow and _NARROW_PROCESSOR in name
        # The setting does nothing to a PoCL that was built for one processor, or that the process had started already.
        self._is_exposed = should_narrow and not self._is_narrowed and not (llvm and int(llvm[1]) >= _FIRST_SOUND_LLVM)

    def needs_second_build(self, source: str, units: tuple[int, int, int]) -> bool:
        """Whether a grid with so many units on each axis is in the other class than the source's first one was.

        With one build for each class, only a build's first launch compiles. In one build, PoCL would run small grids
        on the code for large ones, and compile theirs at any later launch, once it had dropped that from memory.
        """
        is_large = max(units) >= _LARGE_GRID
        return self.is_pocl and is_large != self._began_large.setdefault(hash(source), is_large)

    def applied(self, source: str, is_second: bool) -> tuple[str, list[str]]:
        """The source to build, and options for it. Either fault shows only in optimised code."""
        is_unsafe = (self._lacks_cbs and "barrier(" in source) or (self._is_exposed and not _is_wide_arithmetic(source))
        is_widened = self._is_narrowed and _is_wide_arithmetic(source)
        # PoCL's caches are keyed by the options and not by all of the variables, so this keeps our builds apart.
        options = ["-cl-opt-disable"] * is_unsafe + [f"-DCUBEC_BUILD={is_second:d}"] * self.is_pocl
        return _widened(source) if is_widened else source, options
