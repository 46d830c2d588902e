// A libamdhip64 for the real hip-python to load. It prints each call as it arrives in C, and runs no kernel.
// The parameters are those of HIP's API reference.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), 0)

// hipDeviceProp_t, from ROCm 6 on.
struct Properties {
    char name[256], identifiers[32];
    size_t memory, shared_bytes;
    int registers, wavefront;
    size_t pitch;
    int most_threads, block[3], grid[3];
    char unused[812], arch[256];
};

enum { OUT_OF_MEMORY = 2, NOT_READY = 600, MODULE = 11, FUNCTION = 12, EVENT = 13, STREAM = 14, GRAPH = 15, EXECUTABLE = 16 };
enum { INVALID_VALUE = 1, MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, MAPPED = 13, DEVICE_MEMORY = 2 };
static int device, capture_mode, is_ready;
// The last allocation.
static size_t start, length;

static int exchange_capture_mode(int* mode) {
    const int old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return 0;
}

int hipGetProcAddress(const char* name, void** function, int version, unsigned long flags, int* status) {
    *function = exchange_capture_mode;
    *status = 0;
    return SAY("address of %s in %d, flags %lu", name, version, flags);
}

int hipGetDevicePropertiesR0600(struct Properties* properties, int index) {
    *properties = (struct Properties){"Recorder", "", 1ul << 36, 65536, 0, 64, 0, 1024, {0}, {1 << 30, 65536, 65536}};
    strcpy(properties->arch, "gfx90a:sramecc+:xnack-");
    return 0;
}

int hipGetLastError(void) { return 0; }
int hipRuntimeGetVersion(int* version) { return *version = 60342134, 0; }
int hipGetDeviceCount(int* count) { return *count = 2, 0; }
int hipGetDevice(int* index) { return *index = device, 0; }
int hipSetDevice(int index) { return device = index, 0; }
int hipDeviceSynchronize(void) { return is_ready = 1, SAY("synchronize device %d", device); }
int hipStreamSynchronize(size_t stream) { return SAY("synchronize stream %zu", stream); }
int hipStreamIsCapturing(size_t stream, int* status) { return *status = 0; }
int hipStreamGetCaptureInfo(size_t stream, int* status, unsigned long long* id) { return *id = *status = 0; }

int hipMalloc(void** memory, size_t size) {
    *memory = size >> 32 ? NULL : aligned_alloc(256, size);
    start = (size_t)*memory, length = size;
    return *memory ? SAY("allocate %zu on %d in mode %d", size, device, capture_mode) : OUT_OF_MEMORY;
}
int hipFree(void* memory) { return free(memory), SAY("free"); }

int hipPointerGetAttribute(unsigned* value, int attribute, size_t address) {
    if (address - start >= length) { return INVALID_VALUE; }
    *value = attribute == MEMORY_TYPE ? DEVICE_MEMORY : attribute == DEVICE_ORDINAL ? device : attribute == MAPPED;
    return SAY("attribute %d at %zu", attribute, address - start);
}
int hipMemGetAddressRange(size_t* base, size_t* size, size_t address) {
    return *base = start, *size = length, SAY("range at %zu", address - start);
}

int hipMemsetAsync(void* to, int value, size_t size, size_t stream) {
    return memset(to, value, size), SAY("set %zu in stream %zu", size, stream);
}
int hipMemcpyHtoDAsync(void* to, void* from, size_t size, size_t stream) {
    return memcpy(to, from, size), SAY("copy %zu in, in stream %zu", size, stream);
}
int hipMemcpyDtoHAsync(void* to, void* from, size_t size, size_t stream) {
    return memcpy(to, from, size), SAY("copy %zu out, in stream %zu", size, stream);
}

int hipEventCreateWithFlags(size_t* event, unsigned flags) { return *event = EVENT, SAY("event with flags %u", flags); }
int hipEventRecord(size_t event, size_t stream) { return SAY("record %zu in stream %zu", event, stream); }
int hipEventQuery(size_t event) { return SAY("query %zu", event), is_ready ? 0 : NOT_READY; }
int hipStreamWaitEvent(size_t stream, size_t event, unsigned flags) {
    return SAY("stream %zu waits for %zu, flags %u", stream, event, flags);
}

int hipStreamCreateWithFlags(size_t* stream, unsigned flags) { return *stream = STREAM, SAY("stream with flags %u", flags); }
int hipStreamBeginCapture(size_t stream, int mode) { return SAY("capture stream %zu in mode %d", stream, mode); }
int hipStreamEndCapture(size_t stream, size_t* graph) { return *graph = GRAPH, SAY("end capture of %zu", stream); }
int hipGraphInstantiateWithFlags(size_t* executable, size_t graph, unsigned long long flags) {
    return *executable = EXECUTABLE, SAY("instantiate %zu, flags %llu", graph, flags);
}
int hipGraphDestroy(size_t graph) { return SAY("destroy graph %zu", graph); }
int hipGraphLaunch(size_t executable, size_t stream) { return SAY("run %zu in stream %zu", executable, stream); }
int hipGraphExecDestroy(size_t executable) { return SAY("destroy executable %zu", executable); }

int hipModuleLoadData(size_t* module, const char* image) { return *module = MODULE, SAY("load %.3s", image + 1); }
int hipModuleGetFunction(size_t* function, size_t module, const char* name) {
    return *function = FUNCTION, SAY("find %s in %zu", name, module);
}

// Prints the parameters as those of `(float, const float*, unsigned, float*)`, with each buffer's first element.
int hipModuleLaunchKernel(size_t function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                          unsigned block_z, unsigned shared_bytes, size_t stream, void** parameters, void** extra) {
    if (parameters || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3) { return 1; }
    const struct { float a, *x; unsigned count; float* y; }* block = extra[1];
    return SAY("launch %zu on %d in stream %zu: %u %u %u of %u %u %u, %u shared, %zu bytes: %g %g %u %g", function,
               device, stream, x, y, z, block_x, block_y, block_z, shared_bytes, *(size_t*)extra[3], block->a,
               *block->x, block->count, *block->y);
}
