"""The names that generated WGSL must not declare."""

import re

_KEYWORDS = """
    alias break case const const_assert continue continuing default diagnostic discard else enable false fn for if let
    loop override requires return struct switch true var while
    """
_RESERVED = """
    abstract active alignas alignof as asm asm_fragment async attribute auto await become binding_array cast catch class
    co_await co_return co_yield coherent column_major common compile compile_fragment concept const_cast consteval
    constexpr constinit crate debugger decltype delete demote demote_to_helper do dynamic_cast enum explicit export
    extends extern external fallthrough filter final finally friend from fxgroup get goto groupshared highp impl
    implements import inline instanceof interface layout lowp macro macro_rules match mediump meta mod module move mut
    mutable namespace new nil noexcept noinline nointerpolation non_coherent noncoherent noperspective null nullptr of
    operator package packoffset partition pass patch pixelfragment precise precision premerge priv protected pub public
    readonly ref regardless register reinterpret_cast require resource restrict self set shared sizeof smooth snorm
    static static_assert static_cast std subroutine super target template this thread_local throw trait try type typedef
    typeid typename typeof union unless unorm unsafe unsized use using varying virtual volatile wgsl where with
    writeonly yield
    """
# A predeclared name may be declared again, but that would hide it from the generated code.
_PREDECLARED = """
    array atomic bool f16 f32 f64 i32 i64 ptr sampler u32 u64 function private read read_write storage uniform workgroup
    abs all any bitcast ceil clamp cos exp exp2 floor fma log log2 max min round select sin sqrt trunc
    countLeadingZeros countOneBits countTrailingZeros inverseSqrt reverseBits storageBarrier
    """
_OURS = "params fma_is_fused"
_WORDS = frozenset(f"{_KEYWORDS} {_RESERVED} {_PREDECLARED} {_OURS}".split())
_FAMILIES = re.compile(r"vec[234][fhiu]?|(?:atomic|subgroup|workgroup)[A-Z][A-Za-z]*")


def is_reserved(name: str) -> bool:
    return name in _WORDS or bool(_FAMILIES.fullmatch(name))
