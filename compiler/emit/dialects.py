"""How CUDA C++, HIP C++ and OpenCL C spell types and primitives. In a spelling, `{0}` and so on are the operands."""

import math
import re
from dataclasses import dataclass, replace

_MATH = """
    fma sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh erf erfc lgamma hypot floor ceil trunc
    """.split()
_RENAMED = {"abs": "fabs", "min": "fmin", "max": "fmax", "round": "rint", "rem": "fmod"}
FLOAT_FUNCTIONS = {name: name for name in _MATH} | _RENAMED

# What C leaves undefined where a signed integer overflows.
WRAPPING = ("add", "sub", "mul", "neg", "shl")

_KEYWORDS = frozenset(
    """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char16_t char32_t char8_t
    class co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for friend
    goto i386 if imaginary inline int linux long main math_errhandling mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short
    signed sizeof static static_assert static_cast stderr stdin stdout struct switch template this thread_local
    throw true try typedef typeid typename typeof union unix unsigned using virtual void volatile wchar_t while xor
    xor_eq blockDim blockIdx dim3 gridDim threadIdx warpSize shared_memory shared_offset shared_start
    barrier clz constant generic global half
    isinf isnan kernel local max min mul_hi pipe popcount quad read_only read_write uchar uint ulong uniform ushort
    vec_step write_only copysign copysignf frexp frexpf ldexp isfinite
    """.split()
) | {name + suffix for name in FLOAT_FUNCTIONS.values() for suffix in ("", "f")}
_VECTOR = "u?(?:char|short|int|long|longlong)|float|double|half|bool|quad"
_RESERVED = re.compile(
    rf"(?:{_VECTOR})\d+(?:x\d+)?|\w+_t|atomic[A-Z]\w*|(?:hip|cuda)[A-Z]\w*"
    r"|(?:as_|atom_|atomic_|cl_|cles_|convert_|get_|make_|memory_order|memory_scope|native_|vload|vstore)\w*[a-z0-9]"
)


def is_reserved(name: str) -> bool:
    # A trailing number or underscore is how a refused name is changed, so that must always help.
    return name in _KEYWORDS or (bool(_RESERVED.fullmatch(name)) and not re.search(r"_\d*$", name))


@dataclass(frozen=True)
class Dialect:
    types: dict[str, str]
    # The stem of a vector type's name, by its lanes' type.
    vector_stems: dict[str, str]
    vector_literal: str
    long_suffix: str
    float_suffix: str
    function_prefix: str
    # By operation and operand type, or by operation alone. A bitcast is by result type.
    spellings: dict[str, str]
    # What `#[fast_math]` changes for `f32`.
    fast_spellings: dict[str, str]
    # The macro of `c/helpers.j2` that stands in for a float function that a vendor gets wrong.
    workarounds: dict[str, str]
    # The statements that turn the `bits` of an `f16` into a float, and a float `x` into those bits.
    decode_half: tuple[str, ...]
    encode_half: tuple[str, ...]
    positions: dict[str, str]
    # By address space: what goes before the type in a pointer cast.
    spaces: dict[str, str]
    restrict: str = "__restrict__ "
    # Whether a vector literal with one lane gives that value to every lane.
    splats: bool = False
    # Whether NVIDIA's compiler may get the code, and so some loops must be kept from unrolling (`c_loops`).
    limits_unrolling: bool = True
    # Past this, shared memory must be asked for at launch.
    static_shared_bytes: float = math.inf


_ATOMIC_NAMES = {"fetch_add": "Add", "fetch_sub": "Sub", "fetch_min": "Min", "fetch_max": "Max"}
_ATOMIC_NAMES |= {"fetch_and": "And", "fetch_or": "Or", "fetch_xor": "Xor"}

CUDA = Dialect(
    types={
        "bool": "bool", "u8": "unsigned char", "u16": "unsigned short", "i32": "int", "u32": "unsigned",
        "i64": "long long", "u64": "unsigned long long", "f32": "float", "f64": "double",
    },
    vector_stems={"i32": "int", "u32": "uint", "i64": "longlong", "u64": "ulonglong", "f32": "float", "f64": "double"},
    vector_literal="make_{type}({lanes})",
    long_suffix="ll",
    float_suffix="f",
    function_prefix="static __device__ __forceinline__",
    spellings={
        "min": "min({0}, {1})", "max": "max({0}, {1})", "is_nan": "isnan({0})", "is_inf": "isinf({0})",
        "mul_hi u32": "__umulhi({0}, {1})", "mul_hi u64": "__umul64hi({0}, {1})",
        "count_ones u32": "(unsigned)__popc({0})", "count_ones u64": "(unsigned)__popcll({0})",
        "leading_zeros u32": "(unsigned)__clz((int){0})", "leading_zeros u64": "(unsigned)__clzll((long long){0})",
        "reverse_bits u32": "__brev({0})", "reverse_bits u64": "__brevll({0})",
        "bitcast u32": "__float_as_uint({0})", "bitcast i32": "__float_as_int({0})",
        "bitcast i64": "__double_as_longlong({0})", "bitcast u64": "(unsigned long long)__double_as_longlong({0})",
        "bitcast f32": "__uint_as_float({0})", "bitcast f64": "__longlong_as_double({0})",
        "cast f32 i32": "__float2int_rz({0})", "cast f32 u32": "__float2uint_rz({0})",
        "sync_cube": "__syncthreads()", "sync_plane": "__syncwarp()",
        "shuffle": "__shfl_sync(0xffffffffu, {0}, {1})", "ballot": "__ballot_sync(0xffffffffu, {0})",
        "swap": "atomicExch({0}, {1})", "compare_exchange": "atomicCAS({0}, {1}, {2})",
        **{name: f"atomic{theirs}({{0}}, {{1}})" for name, theirs in _ATOMIC_NAMES.items()},
    },
    fast_spellings={
        "div": "__fdividef({0}, {1})", **{name: f"__{name}f({{0}})" for name in ("exp", "log", "log2", "sin", "cos")},
    },
    workarounds={"hypot f64": "bounded_hypot", "log10": "exact_decades", "fetch_add f32": "exact_fetch_add"},
    decode_half=("float x;", 'asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));', "return x;"),
    encode_half=("unsigned short narrow;", 'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));', "return narrow;"),
    positions={
        "unit": "threadIdx.x", "cube_x": "blockIdx.x", "cube_y": "blockIdx.y", "cube_z": "blockIdx.z",
        "cubes_x": "gridDim.x", "cubes_y": "gridDim.y",
    },
    spaces={"buffer": "", "shared": ""},
    static_shared_bytes=48 << 10,
)  # fmt: skip

HIP = replace(
    CUDA,
    spellings={
        # HIP's float-to-integer intrinsics are plain casts, which do not saturate.
        **{key: spelling for key, spelling in CUDA.spellings.items() if not key.startswith(("cast", "sync_plane"))},
        "shuffle": "__shfl({0}, (int){1})",
        "ballot": "__ballot({0})",
    },
    workarounds={},
    decode_half=("return (float)__builtin_bit_cast(_Float16, (unsigned short)bits);",),
    encode_half=("return __builtin_bit_cast(unsigned short, (_Float16)x);",),
    # They are objects there, which overloaded functions cannot take.
    positions={name: f"(unsigned){spelling}" for name, spelling in CUDA.positions.items()},
    limits_unrolling=False,
    static_shared_bytes=math.inf,
)

_OPENCL_TYPES = {"i32": "int", "u32": "uint", "i64": "long", "u64": "ulong", "f32": "float", "f64": "double"}

OPENCL = Dialect(
    types={"bool": "bool", "u8": "uchar", "u16": "ushort", **_OPENCL_TYPES},
    vector_stems={"bool": "int", "u8": "uchar", "u16": "ushort", **_OPENCL_TYPES},
    vector_literal="({type})({lanes})",
    long_suffix="l",
    float_suffix="",
    function_prefix="static inline",
    spellings={
        "min": "min({0}, {1})", "max": "max({0}, {1})", "is_nan": "isnan({0})", "is_inf": "isinf({0})",
        "mul_hi": "mul_hi({0}, {1})",
        "count_ones u32": "popcount({0})", "count_ones u64": "(uint)popcount({0})",
        "leading_zeros u32": "clz({0})", "leading_zeros u64": "(uint)clz({0})",
        **{f"bitcast {name}": f"as_{theirs}({{0}})" for name, theirs in _OPENCL_TYPES.items()},
        "sync_cube": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
        "swap": "atomic_xchg({0}, {1})", "compare_exchange": "atomic_cmpxchg({0}, {1}, {2})",
        **{name: f"atomic_{theirs.lower()}({{0}}, {{1}})" for name, theirs in _ATOMIC_NAMES.items()},
        "swap u64": "atom_xchg({0}, {1})", "compare_exchange u64": "atom_cmpxchg({0}, {1}, {2})",
        **{
            f"{name} {wide}": f"atom_{theirs.lower()}({{0}}, {{1}})"
            for name, theirs in _ATOMIC_NAMES.items() for wide in ("i64", "u64")
        },
    },
    fast_spellings={
        "div": "native_divide({0}, {1})",
        **{name: f"native_{name}({{0}})" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt")},
    },
    workarounds={
        "min": "ordered_extreme", "max": "ordered_extreme", "rem": "defined_remainder", "pow": "exact_power",
        "tanh": "saturating", "erf": "saturating", "lgamma": "log_gamma", "log10": "exact_decades",
        **dict.fromkeys(("floor", "ceil", "trunc", "round"), "whole_number"),
        **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), "exponential"),
    },
    decode_half=("const ushort narrow = (ushort)bits;", "return vload_half(0, (const __private half*)&narrow);"),
    encode_half=("ushort narrow;", "vstore_half_rte(x, 0, (__private half*)&narrow);", "return narrow;"),
    positions={
        "unit": "(uint)get_local_id(0)",
        **{f"cube_{axis}": f"(uint)get_group_id({at})" for at, axis in enumerate("xyz")},
        **{f"cubes_{axis}": f"(uint)get_num_groups({at})" for at, axis in enumerate("xy")},
    },
    spaces={"buffer": "__global ", "shared": "__local "},
    restrict="restrict ",
    splats=True,
)  # fmt: skip

DIALECTS = {"cuda": CUDA, "hip": HIP, "opencl": OPENCL}
