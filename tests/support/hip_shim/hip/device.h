// What hiprtc declares for every kernel, for the host's compiler. It includes nothing, which keeps a compile short.
// An overload that ROCm 6.3 lacks is left out here too.

#define __HIPCC_RTC__ 1
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
// One cube runs at a time. The scheduler fills this section with rubbish before each.
#define __shared__ static __attribute__((section("shim_shared")))

#include "scheduler.h"

#define threadIdx (shim_position.thread)
#define blockIdx (shim_position.block)
#define blockDim (shim_position.block_dim)
#define gridDim (shim_position.grid_dim)
constexpr int warpSize = SHIM_WAVEFRONT;

#define SHIM_VECTORS(stem, T) \
    struct alignas(2 * sizeof(T)) stem##2 { T x, y; }; \
    struct alignas(4 * sizeof(T)) stem##4 { T x, y, z, w; }; \
    inline stem##2 make_##stem##2(T x, T y) { return {x, y}; } \
    inline stem##4 make_##stem##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SHIM_VECTORS(int, int)
SHIM_VECTORS(uint, unsigned)
SHIM_VECTORS(longlong, long long)
SHIM_VECTORS(ulonglong, unsigned long long)
SHIM_VECTORS(float, float)
SHIM_VECTORS(double, double)

#define SHIM_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define SHIM_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
SHIM_UNARY(sqrt) SHIM_UNARY(exp) SHIM_UNARY(exp2) SHIM_UNARY(expm1) SHIM_UNARY(log) SHIM_UNARY(log2) SHIM_UNARY(log1p)
SHIM_UNARY(sin) SHIM_UNARY(cos) SHIM_UNARY(tan) SHIM_UNARY(asin) SHIM_UNARY(acos) SHIM_UNARY(atan) SHIM_UNARY(sinh)
SHIM_UNARY(cosh) SHIM_UNARY(tanh) SHIM_UNARY(erf) SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(trunc) SHIM_UNARY(rint)
SHIM_UNARY(cbrt) SHIM_UNARY(log10) SHIM_UNARY(asinh) SHIM_UNARY(acosh) SHIM_UNARY(atanh) SHIM_UNARY(erfc) SHIM_UNARY(lgamma)
SHIM_UNARY(fabs) SHIM_BINARY(pow) SHIM_BINARY(atan2) SHIM_BINARY(hypot) SHIM_BINARY(fmod) SHIM_BINARY(copysign)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);

// As v_min_f32 and v_max_f32 do, and C need not, these put -0.0 below 0.0.
#define SHIM_FLOATS(T, suffix) \
    inline T fmin##suffix(T a, T b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; } \
    inline T fmax##suffix(T a, T b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; } \
    inline T rsqrt##suffix(T x) { return 1 / sqrt(x); } \
    inline bool isnan(T x) { return x != x; } \
    inline bool isinf(T x) { return __builtin_isinf(x); }
SHIM_FLOATS(float, f)
SHIM_FLOATS(double, )

inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float x) { return exp2f(x * 1.442695f); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; bit++) { reversed = reversed << 1 | (x >> bit & 1); }
    return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline void __syncthreads() { shim_wait(SHIM_BARRIER, 0, 0); }
inline void __builtin_amdgcn_wave_barrier() { shim_wait(SHIM_WAVE_BARRIER, 0, 0); }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline unsigned long long __ballot(int vote) { return shim_wait(SHIM_BALLOT, vote != 0, 0); }
inline unsigned __shfl(unsigned x, int lane) { return shim_wait(SHIM_SHUFFLE, x, lane & (warpSize - 1)); }
inline int __shfl(int x, int lane) { return __shfl((unsigned)x, lane); }
inline float __shfl(float x, int lane) { return __uint_as_float(__shfl(__float_as_uint(x), lane)); }

// Threads take turns, so a plain update is atomic.
#define SHIM_ATOMIC(name, T, updated) \
    inline T atomic##name(T* place, T x) { const T old = *place; *place = updated; return old; }
#define SHIM_EXTREMES(T) SHIM_ATOMIC(Min, T, min(old, x)) SHIM_ATOMIC(Max, T, max(old, x))
// Other threads get a turn before a compare-and-swap, so that the loop around it has to retry.
#define SHIM_ATOMICS(T, Unsigned) \
    SHIM_ATOMIC(Add, T, (Unsigned)old + x) SHIM_ATOMIC(Sub, T, (Unsigned)old - x) SHIM_ATOMIC(Exch, T, x) \
    SHIM_ATOMIC(And, T, old & x) SHIM_ATOMIC(Or, T, old | x) SHIM_ATOMIC(Xor, T, old ^ x) SHIM_EXTREMES(T) \
    inline T atomicCAS(T* place, T expected, T x) { \
        shim_wait(SHIM_READY, 0, 0); \
        return atomicExch(place, *place == expected ? x : *place); \
    }
SHIM_ATOMICS(int, unsigned)
SHIM_ATOMICS(unsigned, unsigned)
SHIM_ATOMICS(unsigned long long, unsigned long long)
SHIM_EXTREMES(long long)
SHIM_ATOMIC(Add, float, old + x)
SHIM_ATOMIC(Add, double, old + x)

// Reads a kernel's parameters from a block in which each has its natural alignment.
template <class T> T shim_next(const char* block, unsigned long& offset) {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    T value{};
    if (block) { __builtin_memcpy(&value, block + offset - sizeof(T), sizeof(T)); }
    return value;
}

// Gives the block's size, and with a block also runs the kernel.
template <class... Parameters> unsigned long shim_call(void (*kernel)(Parameters...), const char* block) {
    // Only braces evaluate their operands in order.
    struct Call {
        Call(void (*run)(Parameters...), Parameters... values) { if (run) { run(values...); } }
    };
    unsigned long offset = 0;
    Call{block ? kernel : nullptr, shim_next<Parameters>(block, offset)...};
    return offset;
}

extern "C" __attribute__((weak, visibility("hidden"))) char __start_shim_shared[], __stop_shim_shared[];

#define SHIM_EXPORT(kernel) \
    extern "C" const ShimKernel shim_##kernel = { \
        [](const char* block) { return shim_call(kernel, block); }, __start_shim_shared, __stop_shim_shared, warpSize};
