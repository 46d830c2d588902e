// As much of CUDA as an exported launcher uses. A kernel here is a host function that notes what it is passed.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <vector>

using __half = _Float16;
using cudaStream_t = struct Stream*;
struct dim3 { unsigned x, y, z; };
enum cudaError_t { cudaSuccess };
enum { cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize };

// Of the last launch: the kernel's number, the grid, and the parameters. A descriptor gives 16 numbers.
inline std::vector<uint64_t> noted;

inline void note(int number, dim3 grid, void** arguments, std::initializer_list<size_t> sizes) {
    noted = {uint64_t(number), grid.x, grid.y, grid.z};
    for (size_t size : sizes) {
        const size_t at = noted.size();
        noted.resize(at + (size + 7) / 8);
        std::memcpy(&noted[at], *arguments++, size);
    }
}

inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3, void** arguments, size_t, cudaStream_t) {
    ((void (*)(dim3, void**))kernel)(grid, arguments);
    return cudaSuccess;
}

// The descriptor holds what was asked for.
inline int encode_tiled(
    uint64_t* out, int kind, uint32_t rank, void* address, const uint64_t* extents, const uint64_t* strides,
    const uint32_t* box, const uint32_t*, int interleave, int swizzle, int promotion, int
) {
    std::vector<uint64_t> numbers = {uint64_t(kind), uint64_t(address)};
    numbers.insert(numbers.end(), extents, extents + rank);
    numbers.insert(numbers.end(), strides, strides + rank - 1);
    numbers.insert(numbers.end(), box, box + rank);
    numbers.insert(numbers.end(), {uint64_t(interleave), uint64_t(swizzle), uint64_t(promotion)});
    numbers.resize(16);
    std::memcpy(out, numbers.data(), 128);
    return 0;
}

inline cudaError_t cudaGetDriverEntryPoint(const char*, void** address, int) { return *address = (void*)encode_tiled, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
