"""`ops.softmax`, `rms_norm` and `layer_norm`."""

from __future__ import annotations

import math
import numbers
from typing import Any

from cubec.compiler.errors import LaunchError
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.contiguous import packed
from cubec.library.ops.geometry import Operand, div_ceil, power_of_two
from cubec.library.ops.placement import kernels
from cubec.library.ops.reduce_launches import accumulator
from cubec.runtime import dtypes
from cubec.runtime.devices.base import Device

_NAMES = "x", "weight", "bias"


def softmax(x: Any, axis: int = -1, *, out: Any = None, device: str | Device | None = None) -> Any:
    """`exp(x)` over its sum along the axis. As in PyTorch, a row with NaN, +inf or nothing but -inf gives NaN."""
    return perform(_plan, _NAMES, (x, None, None), ("Softmax", axis, 0.0), out, device)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, out: Any = None, device: str | Device | None = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis. `weight` may be None."""
    return perform(_plan, _NAMES, (x, weight, None), ("RmsNorm", -1, eps), out, device)


def layer_norm(
    x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, out: Any = None, device: str | Device | None = None
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis. `weight` and `bias` may be None."""
    return perform(_plan, _NAMES, (x, weight, bias), ("LayerNorm", -1, eps), out, device)


def _plan(call: Call, x: Operand, weight: Operand | None, bias: Operand | None, kind: str, axis: int, eps: Any) -> None:
    axis = geometry.checked_axis(axis, len(x.shape))
    for name, each in zip(_NAMES, (x, weight, bias), strict=True):
        if each and not each.dtype.is_float:
            raise LaunchError(f"`{name}` must hold floats, not {each.dtype}")
        if each and each is not x and each.shape != x.shape[-1:]:
            raise LaunchError(f"`{name}` must have the shape {x.shape[-1:]} of a row of `x`, not {each.shape}")
    if not (isinstance(eps, numbers.Real) and 0 <= float(eps) < math.inf):
        raise LaunchError(f"`eps` must be a finite number from 0 up, not {eps!r}")
    out = call.result(x.shape, x.dtype)
    if not out.size:
        return
    x, out = geometry.as_rows(x, out, axis)
    weight, bias = (packed(call, each) if each and each.strides != (1,) else each for each in (weight, bias))
    module, sums = kernels("normalize"), accumulator(x.dtype)
    lanes = geometry.lanes_for(call.device, x, out, *filter(None, (weight, bias)))
    call.launch(
        module.strided,
        lanes,
        *(x, out, weight, bias),
        geometry.numbering((*x.shape[:-1], 1)),
        dtypes.to_numpy(sums).type(eps),
        W=(weight or x).dtype,
        B=(bias or x).dtype,
        kind=getattr(module.Kind, kind),
        plan=module.Holding(**_holding(call.device, x, lanes)),
    )


def _holding(device: Device, x: Operand, lanes: int) -> dict[str, Any]:
    lines, usual = x.shape[-1] // lanes, geometry.cube_units(device, 128)
    kept = 4 if lanes > 1 else 8
    width = min(power_of_two(x.shape[-2]), 32, usual) if geometry.is_across_rows(x) else 1
    team = min(power_of_two(div_ceil(lines, kept)), geometry.cube_units(device, 1024) // width)
    units = max(team * width, usual)
    kept = min(kept, div_ceil(lines, team))
    teams = geometry.teams(team, units // team if width > 1 else 1)
    return {"units": units, "teams": teams, "kept": kept, "stashed": 0, "batch": 4, "has_rest": lines > team * kept}
