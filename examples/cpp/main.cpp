// Calls two exported kernels and checks their results. The Makefile builds it.

#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "matmul.h"
#include "saxpy.h"

static void check(cudaError_t status) {
    if (status != cudaSuccess) { throw std::runtime_error(cudaGetErrorString(status)); }
}

// Small whole numbers on the host and on the device. Sums of their products are exact in `float`, in any order.
template <class T> struct Numbers {
    std::vector<T> host;
    T* device = nullptr;

    explicit Numbers(size_t count) : host(count) {
        static std::mt19937 random;
        for (T& each : host) { each = T(float(random() % 9) - 4); }
        check(cudaMalloc((void**)&device, count * sizeof(T)));
        check(cudaMemcpy(device, host.data(), count * sizeof(T), cudaMemcpyHostToDevice));
    }
    Numbers(const Numbers&) = delete;
    ~Numbers() { cudaFree(device); }

    // Whether the device now holds `expected(index)` everywhere.
    bool holds(const std::function<float(size_t)>& expected) const {
        std::vector<T> result(host.size());
        check(cudaMemcpy(result.data(), device, host.size() * sizeof(T), cudaMemcpyDeviceToHost));
        for (size_t index = 0; index < result.size(); index++) {
            if (float(result[index]) != float(T(expected(index)))) { return false; }
        }
        return true;
    }
};

static bool saxpy(size_t count) {
    Numbers<float> x(count), y(count);
    saxpy_kernels::saxpy(2.5f, {x.device, count}, {y.device, count});
    const bool is_right = y.holds([&](size_t index) { return 2.5f * x.host[index] + y.host[index]; });
    std::printf("saxpy of %zu: %s\n", count, is_right ? "right" : "WRONG");
    return is_right;
}

static bool matmul(size_t m, size_t n, size_t k, size_t processors) {
    Numbers<__nv_bfloat16> a(m * k), b(k * n), out(m * n);
    matmul_kernels::matmul({a.device, {m, k}}, {b.device, {k, n}}, {out.device, {m, n}}, processors);
    const std::vector<float> left(a.host.begin(), a.host.end()), right(b.host.begin(), b.host.end());
    std::vector<float> sums(m * n);
    for (size_t row = 0; row < m; row++) {
        for (size_t step = 0; step < k; step++) {
            for (size_t column = 0; column < n; column++) {
                sums[row * n + column] += left[row * k + step] * right[step * n + column];
            }
        }
    }
    const bool is_right = out.holds([&](size_t index) { return sums[index]; });
    std::printf("matmul of %zu x %zu x %zu: %s\n", m, n, k, is_right ? "right" : "WRONG");
    return is_right;
}

// A launcher checks its arguments before it calls CUDA, so these need no GPU.
static void show_refusals() {
    alignas(16) static float x[8], y[8];
    alignas(16) static __nv_bfloat16 a[64], b[64], out[64];
    const std::function<void()> mistakes[] = {
        [] { saxpy_kernels::saxpy(1, {x, 8}, {y, 4}); },
        [] { saxpy_kernels::saxpy(1, {x, 4}, {x + 2, 4}); },
        [] { matmul_kernels::matmul({a, {8, 8}}, {b, {4, 8}}, {out, {8, 8}}, 2); },
        [] { matmul_kernels::matmul({a, {8, 7}}, {b, {7, 8}}, {out, {8, 8}}, 2); },
    };
    for (const auto& mistake : mistakes) {
        try {
            mistake();
        } catch (const cubec::LaunchError& error) {
            std::printf("refused: %s\n", error.what());
        }
    }
}

int main() try {
    show_refusals();
    cudaDeviceProp gpu;
    check(cudaGetDeviceProperties(&gpu, 0));
    // The second length is no multiple of a line, so the launcher picks its other variant.
    bool is_right = saxpy(1 << 22) & saxpy(1001);
    if (gpu.major == 9) {
        is_right &= matmul(1000, 1032, 520, gpu.multiProcessorCount) & matmul(777, 640, 72, 4);
    } else {
        std::printf("the matmul needs a Hopper GPU, and this is %s\n", gpu.name);
    }
    return is_right ? 0 : 1;
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
