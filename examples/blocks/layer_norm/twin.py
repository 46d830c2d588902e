"""layer_norm.cube in Triton, for contiguous tensors."""

import triton
import triton.language as tl

CONFIGS = [triton.Config({}, num_warps=warps) for warps in (2, 4, 8, 16)]
BACKWARD_CONFIGS = [
    triton.Config({"ROWS": rows, "STAGES": stages}, num_warps=warps)
    for rows, stages, warps in [(32, 1, 8), (64, 1, 16), (64, 3, 8), (128, 3, 8), (128, 3, 16), (256, 4, 16)]
]


@triton.jit
def layer_norm_kernel(x, weight, bias, out, mean, scale, eps, columns, WIDTH: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = at < columns
    values = tl.load(x + row * columns + at, inside, 0.0).to(tl.float32)
    middle = tl.sum(values) / columns
    centered = tl.where(inside, values - middle, 0.0)
    factor = tl.rsqrt(tl.sum(centered * centered) / columns + eps)
    weights = tl.load(weight + at, inside).to(tl.float32)
    biases = tl.load(bias + at, inside).to(tl.float32)
    tl.store(out + row * columns + at, centered * factor * weights + biases, inside)
    tl.store(mean + row, middle)
    tl.store(scale + row, factor)


@triton.jit
def layer_norm_backward_kernel(
    dout, x, weight, mean, scale, dx, dweight, dbias, rows, columns,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    top, at = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, WIDTH)
    inside = at < columns
    weights = tl.load(weight + at, inside, 0.0).to(tl.float32)
    weight_sums, bias_sums = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for row in tl.range(top, tl.minimum(top + ROWS, rows), num_stages=STAGES):
        change = tl.load(dout + row * columns + at, inside, 0.0).to(tl.float32)
        values, factor = tl.load(x + row * columns + at, inside, 0.0).to(tl.float32), tl.load(scale + row)
        normal, weighted = (values - tl.load(mean + row)) * factor, change * weights
        along, level = tl.sum(normal * weighted) / columns, tl.sum(weighted) / columns
        tl.store(dx + row * columns + at, (weighted - normal * along - level) * factor, inside)
        weight_sums += change * normal
        bias_sums += change
    tl.atomic_add(dweight + at, weight_sums, inside, sem="relaxed")
    tl.atomic_add(dbias + at, bias_sums, inside, sem="relaxed")


def layer_norm(x, weight, bias, out, mean, scale, eps, config):
    (rows, columns), width = x.shape, triton.next_power_of_2(x.shape[1])
    layer_norm_kernel[rows,](x, weight, bias, out, mean, scale, eps, columns, width, **config.all_kwargs())


def layer_norm_backward(dout, x, weight, mean, scale, dx, dweight, dbias, config):
    kernel = layer_norm_backward_kernel[triton.cdiv(len(x), config.kwargs["ROWS"]),]
    width = triton.next_power_of_2(x.shape[1])
    kernel(dout, x, weight, mean, scale, dx, dweight, dbias, *x.shape, width, **config.all_kwargs())
