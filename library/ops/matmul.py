"""`ops.matmul`: checks a call, picks its kernels, and remembers them so that a repeated call costs little."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.errors import LaunchError, did_you_mean
from cubec.compiler.types import Scalar
from cubec.library.ops import matmul_choices
from cubec.library.ops.matmul_launches import ACTIVATIONS, SUM_TYPES, Product, Step, family_for
from cubec.library.ops.matmul_thin import thin_step
from cubec.library.ops.matrices import Matrices, collapsed
from cubec.library.ops.placement import Placement, torch_dtype
from cubec.runtime import aliasing, autotune, dtypes
from cubec.runtime.arguments import Buffer
from cubec.runtime.devices.base import Device
from cubec.runtime.regions import is_torch
from cubec.runtime.replay import opened
from cubec.runtime.tensor import Tensor
from cubec.runtime.views import View

_MOST_REMEMBERED = 1024
# Takes a, b, bias and out. Gives the result, or None if the call must be looked at anew.
_Repeat = Callable[[Any, Any, Any, Any], Any]
_repeats: dict[Hashable, _Repeat] = {}


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    activation: str | None = None,
    *,
    out: Any = None,
    dtype: Any = None,
    tf32: bool = False,
    device: str | Device | None = None,
) -> Any:
    """`activation(a @ b + bias)`, with NumPy's rules for shapes. Either operand may be a view, such as a quantized one.

    Sums are kept in f32, or in i32 for i8. The result has the operands' type, or the sums' type if theirs has 8 bits,
    unless `dtype` or `out` says otherwise. `tf32` lets f32 operands be cut to 10 bits for the tensor cores.
    """
    try:
        key = _key(a), _key(b), _key(bias), _key(out), activation, dtype, tf32, autotune.generation()
        repeat = _repeats.get(key)
    except (TypeError, RuntimeError):
        key = repeat = None
    if repeat and (result := repeat(a, b, bias, out)) is not None:
        return result
    result, repeat = _first_call(a, b, bias, activation, out, dtype, tf32, device)
    if repeat and key:
        if len(_repeats) >= _MOST_REMEMBERED:
            _repeats.clear()
        _repeats[key] = repeat
    return result


def _key(array: Any) -> Hashable:
    """All that a call's kernels depend on. Only device tensors have one."""
    if array is None:
        return None
    if type(array) is Tensor:
        return array.geometry, array.region.address & 63
    if isinstance(array, View):
        layers, arrays = opened(array)
        return layers, *map(_key, arrays)
    torch = sys.modules.get("torch")
    if not (torch and type(array) in (torch.Tensor, torch.nn.Parameter)):
        raise TypeError
    is_odd = (array.requires_grad and torch.is_grad_enabled()) or array.is_neg()
    return array.shape, array.stride(), array.dtype, array.get_device(), array.data_ptr() & 63, is_odd


def _types(left: Matrices, right: Matrices, bias: Matrices | None, wanted: Scalar | None) -> tuple[Scalar, Scalar]:
    """Of the operands and of the result."""
    operands = left.dtype or right.dtype or types.F32
    if right.dtype not in (None, operands):
        raise LaunchError(f"`a` holds {operands} and `b` holds {right.dtype}; cast one of them")
    if operands not in SUM_TYPES:
        raise LaunchError(f"a matmul takes {', '.join(map(str, SUM_TYPES))}, and `a` holds {operands}")
    sums = SUM_TYPES[operands]
    result = wanted or (sums if operands.bits == 8 else operands)
    if result.is_float != sums.is_float or result is types.BOOL:
        raise LaunchError(f"a matmul of {operands} cannot give {result}")
    if bias and bias.dtype not in (allowed := dict.fromkeys((operands, result, sums))):
        raise LaunchError(f"`bias` holds {bias.dtype}, and must hold {' or '.join(map(str, allowed))}")
    return operands, result


def _as_matrices(left: Matrices, right: Matrices) -> tuple[Matrices, Matrices, tuple[int, ...]]:
    """With a vector as a row on the left or a column on the right, and the batch that they broadcast to."""
    shapes = f"`a` has the shape {left.shape} and `b` has {right.shape}"
    if not (left.shape and right.shape):
        raise LaunchError(f"{shapes}; a matmul needs at least one axis in each")
    left, right = (
        left.with_axis(0) if len(left.shape) == 1 else left,
        right.with_axis(1) if len(right.shape) == 1 else right,
    )
    if left.shape[-1] != right.shape[-2]:
        raise LaunchError(f"{shapes}, so the axes that are summed over differ")
    try:
        return left, right, np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise LaunchError(f"{shapes}, so their batches do not broadcast") from None


def _spread(bias: Matrices, shape: tuple[int, ...]) -> Matrices:
    """With the result's shape, by strides of zero."""
    extra = len(shape) - len(bias.shape)
    if (
        bias.strides is None
        or extra < 0
        or any(own not in (1, whole) for own, whole in zip(bias.shape, shape[extra:], strict=True))
    ):
        raise LaunchError(
            f"`bias` must be an array that broadcasts to the result's shape {shape}, and has {bias.shape}"
        )
    strides = [stride * (extent != 1) for extent, stride in zip(bias.shape, bias.strides, strict=True)]
    return replace(bias, shape=shape, strides=(*[0] * extra, *strides))


def _refuse_overlap(out: Matrices, **operands: Matrices) -> None:
    """A kernel may work in place, but a matmul reads each element after it has written others."""
    kind = types.Tensor(types.U8)
    buffers = [Buffer("out", out.region, types.Reference(kind, True))]
    buffers += [
        Buffer(name, each.region, types.Reference(kind, False))
        for name, each in operands.items()
        if each.strides is not None
    ]
    if twin := next(
        (each for each, first in zip(buffers[1:], aliasing.twins(buffers)[1:], strict=True) if first == 0), None
    ):
        raise LaunchError(f"`out` is the same memory as `{twin.name}`, which a matmul cannot overwrite")


def _first_call(
    a: Any, b: Any, bias: Any, activation: str | None, out: Any, dtype: Any, tf32: bool, device: str | Device | None
) -> tuple[Any, _Repeat | None]:
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        names = [name for name in ACTIVATIONS if name]
        advice = did_you_mean(str(activation), names) or f"use {', '.join(names)}"
        raise LaunchError(f"there is no activation {activation!r}; {advice}")
    placement = Placement({"a": a, "b": b, "bias": bias, "out": out}, device)
    left, right = Matrices.of("a", placement.resident(a)), Matrices.of("b", placement.resident(b))
    added = None if bias is None else Matrices.of("bias", placement.resident(bias))
    wanted = (
        dtypes.parse(dtype, "`dtype`") if dtype is not None else None if out is None else Matrices.of("out", out).dtype
    )
    operand_type, result_type = _types(left, right, added, wanted)
    if activation not in (None, "relu") and not operand_type.is_float:
        raise LaunchError(f"{activation} needs floats, and the operands hold {operand_type}")
    has_rows, has_columns = len(left.shape) > 1, len(right.shape) > 1
    left, right, batch = _as_matrices(left, right)
    shape = *batch, *left.shape[-2:-1] * has_rows, *right.shape[-1:] * has_columns

    def with_both_axes(matrices: Matrices) -> Matrices:
        matrices = matrices if has_rows else matrices.with_axis(len(batch))
        return matrices if has_columns else matrices.with_axis(len(batch) + 1)

    spread = [with_both_axes(_spread(added, shape))] if added else []
    written = placement.result(shape, result_type, out)
    result = with_both_axes(Matrices.of("out", written))
    _refuse_overlap(result, a=left, b=right)
    launched: list[list[tuple[Step, Any]]] = []
    groups = collapsed([left, right, *spread, result], batch, [True, False, *[True] * len(spread), True])
    for left, right, *spread, result in groups if 0 not in shape else ():
        (left, is_a_transposed), (right, is_b_transposed) = left.stored(), right.stored()
        family, k_major = family_for(placement.device, operand_type, tf32), (not is_a_transposed, is_b_transposed)
        each = next(map(_as_vector, spread), None)
        product = Product(placement.device, left, right, result, each, k_major, operand_type, activation, family)
        thin = thin_step(product)
        steps = [thin] if thin else product.steps(_chosen(product, placement), placement.empty)
        launched.append([(step, step.kernel.launch_for_repeats(step.arguments, step.settings)) for step in steps])
    # A repeat passes each array by its role, and so cannot pass a view.
    arrays = [a, bias, out, *(opened(b)[1] if launched and thin else [b])]
    is_plain = all(each is None or type(each) is Tensor or (is_torch(each) and each.is_cuda) for each in arrays)
    can_repeat = is_plain and len(launched) == 1 and all(run for _, run in launched[0])
    repeat = _repeater(placement, launched[0], shape, result_type) if can_repeat else None
    return placement.deliver(written, out), repeat


def _as_vector(bias: Matrices) -> Matrices:
    """A bias that is the same for every row is cheaper to index."""
    assert bias.strides
    is_vector = not any(stride for extent, stride in zip(bias.shape[:-1], bias.strides, strict=False) if extent > 1)
    return replace(bias, shape=bias.shape[-1:], strides=bias.strides[-1:]) if is_vector else bias


def _chosen(product: Product, placement: Placement) -> Mapping[str, Any]:
    # Working out the steps takes longer than most kernels, so it must not be timed with them.
    prepared: dict[Hashable, list[Step]] = {}

    def run(choice: Mapping[str, Any], out: Any) -> None:
        if (key := (id(out), *choice.values())) not in prepared:
            prepared[key] = replace(product, out=Matrices.of("out", out)).steps(choice, placement.empty)
        for step in prepared[key]:
            step.kernel(*step.arguments, **step.settings)

    facts, choices = product.facts, matmul_choices.choices(product.device, product.facts)
    if not hasattr(out := product.out.argument, "__dlpack__"):
        return choices[0]
    sizes = map(autotune.bucket, (facts.batches, facts.m, facts.n, facts.k))
    kinds = facts.dtype, product.out.dtype, facts.family, facts.is_boxed, product.k_major, product.activation
    key = *sizes, *map(str, kinds)
    return autotune.choose("matmul", product.device, key, choices, run, [out], [0], autotune.library_tunes())


def _repeater(
    placement: Placement, launched: list[tuple[Step, Any]], shape: tuple[int, ...], scalar: Scalar
) -> _Repeat:
    device, last = placement.device, launched[-1][0]
    parts = Matrices.of("parts", last.arguments[0]) if "parts" in last.roles else None
    parts_shape, parts_type = (parts.shape, parts.dtype) if parts else (None, None)
    runs = [(run, step.roles) for step, run in launched]
    is_ours = not is_torch(placement.model)
    result_dtype, parts_dtype = (each if is_ours or not each else torch_dtype(each) for each in (scalar, parts_type))

    def repeat(a: Any, b: Any, bias: Any, out: Any) -> Any:
        empty: Any = device.empty if is_ours else a.new_empty
        arrays = {"a": a, "b": b, "bias": bias, "out": empty(shape, dtype=result_dtype) if out is None else out}
        if isinstance(b, View):
            arrays["values"], arrays["scales"] = opened(b)[1]
        if parts_shape:
            arrays["parts"] = empty(parts_shape, dtype=parts_dtype)
        for run, roles in runs:
            passed = []
            for role in roles:
                array = arrays[role]
                passed += array, array.region.address if type(array) is Tensor else array.data_ptr()
            if not run(*passed):
                return None
        return arrays["out"]

    return repeat
