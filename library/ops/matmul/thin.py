"""The launch of a matmul of a few rows with weights that run along k, as in `ops.matmul(x, weights.T)`."""

from __future__ import annotations

import functools
from typing import Any

from cubec.compiler import types
from cubec.compiler.host import tma
from cubec.compiler.host.tracing import call, div_ceil, minimum, pinned
from cubec.library.ops.geometry import lanes_up_to
from cubec.library.ops.matmul.contraction_launches import Multiplication, Step, step_of
from cubec.library.ops.operands import described, kernels
from cubec.runtime.arguments import views
from cubec.runtime.arguments.views import unpermuted
from cubec.runtime.arrays.memory import Region

# Past these, staging the weights in shared memory pays.
_MOST_ROWS, _MOST_ROWS_IN_REGISTERS = 32, 8


# A kernel's name, its arguments for the weights, and its settings.
_Fitted = tuple[str, list[Region], dict[str, Any]]


def thin_step(product: Multiplication) -> Step | None:
    """None unless it is one matrix of few rows times the transpose of another, which may be quantized."""
    work = product.work
    if len(work.extents) > 3 or not work.a.is_plain:
        return None
    (row,), (column,) = work.rows, work.columns
    x, out = work.a.in_order([row, *work.sums]).region, work.out.in_order([row, column]).region
    if work.b.is_plain:
        found = _plain(product, x, work.b.in_order([column, *work.sums]).region)
    else:
        weights, order = unpermuted(work.b.array)
        found = _quantized(product, x, weights) if order == (1, 0) and isinstance(weights, views.Quantized) else None
    if not found:
        return None
    (kernel, inputs, settings), bias = found, None
    if work.bias:
        # It is a vector of columns, or is shaped like the result.
        is_vector = len(work.bias.axes) < 2 and not work.bias.stride(row)
        bias = work.bias.over([column] if is_vector else [row, column], work.extents).region
    return step_of("matmul/thin", kernel, [x, *inputs, out, bias or ()], product.activation, **settings)


def _quantized(product: Multiplication, x: Region, weights: views.Quantized) -> _Fitted | None:
    (m, k), scheme, parts = x.shape, weights.scheme, (weights.values, weights.scales)
    if not k or weights.unused or product.dtype.bits not in (16, 32) or any(isinstance(it, views.View) for it in parts):
        return None
    (words, scales), block = map(described, ("values", "scales"), parts), scheme.block_for(2) or (0, 0)
    if lanes_up_to(4, words) < 4 or minimum(*words.strides) < 0 or block[1] % scheme.per_word:
        return None
    module, device, lanes = kernels("matmul/thin"), product.device, min(scheme.per_word, 8)
    inputs = [words, scales if scheme.block else scales.arranged((1, 1), (1, 1))]
    settings: dict[str, Any] = {"format": getattr(module.Format, scheme.format.capitalize()), "block": block}
    has_cores = "mma" in device.features and product.dtype is not types.F32
    if has_cores and m <= _MOST_ROWS and lanes_up_to(lanes, x) == lanes and words.shape[1] % 16 == 0:
        by_tma = "tma" in device.features and not any(tma.why_undescribed(it, (tma.GRAIN,), False) for it in (x, words))
        sizes = device.processors, device.target.shared_bytes, div_ceil(m, 8), div_ceil(words.shape[0], 16), k
        planes = pinned(call(_planes, *sizes, scheme.per_word, block[1], by_tma))
        return "on_tensor_cores", inputs, settings | {"N": lanes, "planes": module.Planes(*planes, by_tma)}
    if m <= _MOST_ROWS_IN_REGISTERS and lanes_up_to(4, x) == 4:
        units, team = (1, 1) if device.is_cpu else (128, 16)
        return "in_registers", inputs, settings | {"units": units, "team": team, "rows": 1 if m == 1 else 4}
    return None


def _plain(product: Multiplication, x: Region, weights: Region) -> _Fitted | None:
    """Only where no matrix instruction applies."""
    device, dtype, m, (n, k) = product.device, product.dtype, x.shape[0], weights.shape
    if product.family != "Registers" or dtype not in (types.F32, types.F16, types.BF16) or weights.strides[-1] != 1:
        return None
    is_lone = device.is_cpu and device.api == "opencl"
    lanes = lanes_up_to(16 if is_lone else 16 // dtype.size, x, weights)
    # A column belongs to one team, so few long columns would leave the device idle.
    if not (m <= _MOST_ROWS_IN_REGISTERS) & (lanes >= 4) & (n >= 4 * device.processors) & (k > 0) & (k <= 8 * n):
        return None
    units, team = (1, 1) if is_lone else (8, 1) if device.is_cpu else (128, 32)
    return "with_plain_weights", [weights], {"N": int(lanes), "units": units, "team": team, "rows": 1 if m == 1 else 4}


@functools.lru_cache(maxsize=1024)
def _planes(
    processors: int, shared_bytes: int, groups: int, strips: int, k: int, per_word: int, block: int, by_tma: bool
) -> tuple[int, ...]:
    """About one cube for each processor, with three stages or more if they fit. Groups have 8 rows, and strips 16."""
    # A box has at most 256 rows, and smaller devices have less shared memory.
    widest = 16 if by_tma else 8
    each = div_ceil(strips, div_ceil(strips, widest * processors) * processors)
    # Wide planes unpack `x` less often, as far as their sums and scales fit in registers. Without TMA, the copies
    # need many planes.
    scales = 4 if block % (16 * per_word) == 0 else 16
    most_tiles, most_planes = (min(96 // (4 * groups + scales), 8), 8) if by_tma else (2, 16)
    across = div_ceil(each, most_tiles)
    tiles = min(div_ceil(each, across), widest // across)
    for parts in 8, 4, 2:
        stages = (shared_bytes - 1024) // (parts * (1024 * tiles * across + 256 * groups * per_word))
        if across * parts <= most_planes and stages >= 3 and 32 * per_word * parts <= k:
            break
    return tiles, groups, across, parts, min(stages, 6)
