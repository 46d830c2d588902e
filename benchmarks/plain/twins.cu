// The plain kernels' algorithms in CUDA C, with no bounds checks, exact math, and every pointer restricted.
#include <cuda_bf16.h>

#define KERNEL extern "C" __global__ void
#define IN(type) const type* __restrict__
#define OUT(type) type* __restrict__
#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define Y (int)(blockIdx.y * blockDim.y + threadIdx.y)

KERNEL heat(IN(float) u, OUT(float) out, float c, int d, int h, int w) {
    int x = X, y = Y, z = blockIdx.z;
    if (x >= w || y >= h) return;
    int i = (z * h + y) * w + x;
    float mid = u[i];
    float around = (z > 0 ? u[i - h * w] : 0.f) + (z < d - 1 ? u[i + h * w] : 0.f) + (y > 0 ? u[i - w] : 0.f)
        + (y < h - 1 ? u[i + w] : 0.f) + (x > 0 ? u[i - 1] : 0.f) + (x < w - 1 ? u[i + 1] : 0.f);
    out[i] = mid + c * (around - 6.f * mid);
}

__device__ float3 operator+(float3 a, float3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ float3 operator-(float3 a, float3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
__device__ float3 operator*(float3 a, float3 b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
__device__ float3 operator*(float3 a, float s) { return {a.x * s, a.y * s, a.z * s}; }
__device__ float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ float3 normalized(float3 a) { return a * rsqrtf(dot(a, a)); }
__device__ float3 xyz(float4 a) { return {a.x, a.y, a.z}; }

__device__ float3 pull(float4 other, float3 me, float soft) {
    float3 d = xyz(other) - me;
    float inv = rsqrtf(dot(d, d) + soft);
    return d * (other.w * inv * inv * inv);
}

KERNEL forces(IN(float4) p, OUT(float3) acc, float soft, int n) {
    int i = X;
    if (i >= n) return;
    float3 me = xyz(p[2 * i]), a = {};
    for (int j = 0; j < n; j++) a = a + pull(p[2 * j], me, soft);
    acc[i] = a;
}

KERNEL forces_tiled(IN(float4) p, OUT(float4) acc, float soft, int n) {
    __shared__ float4 tile[256];
    float3 me = xyz(p[X]), a = {};
    for (int base = 0; base < n; base += 256) {
        tile[threadIdx.x] = p[base + threadIdx.x];
        __syncthreads();
        for (int j = 0; j < 256; j++) a = a + pull(tile[j], me, soft);
        __syncthreads();
    }
    acc[X] = {a.x, a.y, a.z, 0.f};
}

__device__ float draw(unsigned& state) {
    state = state * 747796405u + 2891336453u;
    unsigned w = ((state >> ((state >> 28) + 4)) ^ state) * 277803737u;
    return (((w >> 22) ^ w) >> 8) / 16777216.f;
}

struct Camera { float3 a, b, c; };

KERNEL trace(IN(float4) spheres, OUT(float3) image, Camera camera, unsigned samples, int count, int h, int w) {
    int col = X, row = Y;
    if (col >= w || row >= h) return;
    unsigned state = (row * w + col) * 9781u + 1;
    float3 total = {};
    for (unsigned sample = 0; sample < samples; sample++) {
        float u = (col + draw(state) - 0.5f * w) / h;
        float v = (0.5f * h - row - draw(state)) / h;
        float3 o = {}, d = normalized(camera.a * u + camera.b * v - camera.c), through = {1.f, 1.f, 1.f};
        for (int bounce = 0; bounce < 5; bounce++) {
            int hit = -1;
            float nearest = 1e30f;
            for (int i = 0; i < count; i++) {
                float4 sphere = spheres[2 * i];
                float3 oc = o - xyz(sphere);
                float b = dot(oc, d), disc = b * b - dot(oc, oc) + sphere.w * sphere.w;
                if (disc > 0.f) {
                    float t = -b - sqrtf(disc);
                    if (t > 1e-3f && t < nearest) nearest = t, hit = i;
                }
            }
            if (hit < 0) {
                total = total + through * float3{0.5f, 0.7f, 1.f};
                break;
            }
            o = o + d * nearest;
            float3 n = normalized(o - xyz(spheres[2 * hit]));
            float4 surface = spheres[2 * hit + 1];
            total = total + through * surface.w;
            through = through * xyz(surface);
            float z = 2.f * draw(state) - 1.f, phi = 6.2831855f * draw(state), r = sqrtf(1.f - z * z);
            d = normalized(n * 1.001f + float3{r * cosf(phi), r * sinf(phi), z});
        }
    }
    image[row * w + col] = total * (1.f / samples);
}

KERNEL convolve(IN(unsigned char) image, IN(float) weights, OUT(unsigned char) out, int h, int w) {
    int col = X, row = Y;
    if (col >= w || row >= h) return;
    float sum[3] = {};
    for (int dy = -2; dy <= 2; dy++) {
        int y = min(max(row + dy, 0), h - 1);
        for (int dx = -2; dx <= 2; dx++) {
            int x = min(max(col + dx, 0), w - 1);
            for (int c = 0; c < 3; c++) sum[c] += weights[(dy + 2) * 5 + dx + 2] * image[(y * w + x) * 3 + c];
        }
    }
    for (int c = 0; c < 3; c++) out[(row * w + col) * 3 + c] = min(__float2uint_rn(sum[c]), 255u);
}

KERNEL axpy(float a, IN(float) x, OUT(float) y, int n) {
    if (X < n) y[X] += a * x[X];
}

KERNEL transpose(IN(float) x, OUT(float) out, int h, int w) {
    if (X < w && Y < h) out[X * h + Y] = x[Y * w + X];
}

KERNEL matmul(IN(float) a, IN(float) b, OUT(float) c, int m, int n, int depth) {
    int j = X, i = Y;
    if (j >= n || i >= m) return;
    float sum = 0.f;
    for (int k = 0; k < depth; k++) sum += a[i * depth + k] * b[k * n + j];
    c[i * n + j] = sum;
}

KERNEL matmul_shared(IN(float) a, IN(float) b, OUT(float) c, int m, int n, int depth) {
    __shared__ float left[16][16], right[16][16];
    int x = threadIdx.x, y = threadIdx.y;
    float sum = 0.f;
    for (int start = 0; start < depth; start += 16) {
        left[y][x] = Y < m && start + x < depth ? a[Y * depth + start + x] : 0.f;
        right[y][x] = start + y < depth && X < n ? b[(start + y) * n + X] : 0.f;
        __syncthreads();
        for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    if (Y < m && X < n) c[Y * n + X] = sum;
}

KERNEL sparse(IN(int) starts, IN(int) columns, IN(float) values, IN(float) x, OUT(float) y, int n) {
    int row = X;
    if (row >= n) return;
    float sum = 0.f;
    for (int at = starts[row]; at < starts[row + 1]; at++) sum += values[at] * x[columns[at]];
    y[row] = sum;
}

KERNEL bitonic(IN(float) x, OUT(float) out) {
    __shared__ float keys[1024];
    int t = threadIdx.x, base = blockIdx.x * 1024;
    keys[t] = x[base + t];
    keys[t + 512] = x[base + t + 512];
    for (int size = 2; size <= 1024; size *= 2) {
        for (int gap = size / 2; gap > 0; gap /= 2) {
            __syncthreads();
            int i = 2 * t - (t & (gap - 1));
            float a = keys[i], b = keys[i + gap];
            if ((a > b) == ((i & size) == 0)) keys[i] = b, keys[i + gap] = a;
        }
    }
    __syncthreads();
    out[base + t] = keys[t];
    out[base + t + 512] = keys[t + 512];
}

KERNEL fourier(IN(float2) x, IN(float2) twiddles, OUT(float2) out, int n) {
    __shared__ float re[2][1024], im[2][1024];
    for (int i = threadIdx.x; i < n; i += 256) {
        float2 z = x[blockIdx.x * n + i];
        re[0][i] = z.x, im[0][i] = z.y;
    }
    int from = 0;
    for (int span = 1, step = n / 2; span < n; span *= 2, step /= 2, from = 1 - from) {
        __syncthreads();
        for (int j = threadIdx.x; j < n / 2; j += 256) {
            int k = j & (span - 1), to = 2 * j - k;
            float2 w = twiddles[k * step];
            float ar = re[from][j], ai = im[from][j], br = re[from][j + n / 2], bi = im[from][j + n / 2];
            float tr = w.x * br - w.y * bi, ti = w.x * bi + w.y * br;
            re[1 - from][to] = ar + tr, im[1 - from][to] = ai + ti;
            re[1 - from][to + span] = ar - tr, im[1 - from][to + span] = ai - ti;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += 256) out[blockIdx.x * n + i] = {re[from][i], im[from][i]};
}

KERNEL life(IN(unsigned char) cells, OUT(unsigned char) next, int h, int w) {
    int col = X, row = Y, around = 0;
    if (col >= w || row >= h) return;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++) around += cells[(row + h + dy) % h * w + (col + w + dx) % w];
    next[row * w + col] = around == 3 || (around == 4 && cells[row * w + col] == 1);
}

KERNEL wave(IN(float) before, IN(float) now, OUT(float) next, int h, int w, float c) {
    int x = X, y = Y, i = y * w + x;
    if (x >= w || y >= h) return;
    if (x == 0 || y == 0 || x == w - 1 || y == h - 1) {
        next[i] = 0.f;
        return;
    }
    next[i] = 2.f * now[i] - before[i] + c * (now[i - 1] + now[i + 1] + now[i - w] + now[i + w] - 4.f * now[i]);
}

KERNEL gray(IN(uchar3) image, OUT(unsigned char) out, int h, int w) {
    if (X >= w || Y >= h) return;
    uchar3 pixel = image[Y * w + X];
    out[Y * w + X] = 0.299f * pixel.x + 0.587f * pixel.y + 0.114f * pixel.z;
}

KERNEL resize(IN(float) x, OUT(float) out, float down, float across, int rows, int columns, int h, int w) {
    if (X >= w || Y >= h) return;
    float v = Y * down, u = X * across;
    int top = v, left = u, bottom = min(top + 1, rows - 1), right = min(left + 1, columns - 1);
    float s = u - left, t = v - top;
    float upper = x[top * columns + left] + s * (x[top * columns + right] - x[top * columns + left]);
    float lower = x[bottom * columns + left] + s * (x[bottom * columns + right] - x[bottom * columns + left]);
    out[Y * w + X] = upper + t * (lower - upper);
}

KERNEL search(IN(float) table, IN(float) x, OUT(int) out, int length, int n) {
    if (X >= n) return;
    int low = 0, high = length;
    while (low < high) {
        int middle = (low + high) / 2;
        if (table[middle] < x[X]) low = middle + 1;
        else high = middle;
    }
    out[X] = low;
}

KERNEL nearest(IN(float) points, IN(float) centres, OUT(int) out, int n, int count, int width) {
    int i = X, best = 0;
    if (i >= n) return;
    float least = INFINITY;
    for (int k = 0; k < count; k++) {
        float distance = 0.f;
        for (int d = 0; d < width; d++) {
            float gap = points[i * width + d] - centres[k * width + d];
            distance += gap * gap;
        }
        if (distance < least) best = k, least = distance;
    }
    out[i] = best;
}

KERNEL fir(IN(float) x, IN(float) taps, OUT(float) out, int count, int n) {
    int i = X;
    if (i >= n) return;
    float sum = 0.f;
    for (int k = 0; k < count; k++) sum += taps[k] * x[i + k];
    out[i] = sum;
}

KERNEL blend(IN(__nv_bfloat16) x, IN(float) y, OUT(__nv_bfloat16) out, int n) {
    if (X < n) out[X] = __float2bfloat16(__bfloat162float(x[X]) * 0.5f + y[X]);
}
