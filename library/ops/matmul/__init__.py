"""`ops.matmul`: checks a call and picks its kernels."""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from cubec.compiler.errors import LaunchError, UnsupportedError
from cubec.compiler.types import BOOL, F32, I32, I64, U32, U64, Scalar
from cubec.library.ops.calls import Call, perform
from cubec.library.ops.matmul.contraction import Contraction, Term
from cubec.library.ops.matmul.contraction_launches import ACTIVATIONS, SUM_TYPES, Multiplication
from cubec.library.ops.matmul.family import family_for
from cubec.library.ops.matmul.thin import thin_step
from cubec.library.ops.operands import common_type, described, refuse_overlap, sharing_memory
from cubec.runtime import autotune, parameters
from cubec.runtime.arguments import views
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

_NAMES = "a", "b", "bias"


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
    options = activation, dtype, tf32, autotune.generation()
    return perform(_plan, _NAMES, (a, b, bias), options, out, device, _NAMES)


def _element_type(name: str, operand: Any) -> Scalar | None:
    """A quantized view has none."""
    if isinstance(operand, views.View) and not 2 <= (rank := len(operand.shape)) <= 4:
        raise LaunchError(f"`{name}` is a view of rank {rank}, and a matmul takes views of rank 2 to 4")
    if isinstance(memory := views.memory_of(operand), views.Quantized):
        memory.check_types(name)
        return None
    return described(name, memory).dtype


def _types(left: Scalar | None, right: Scalar | None, bias: Region | None, wanted: Scalar | None) -> tuple[Scalar, ...]:
    """Of the operands and of the result."""
    operands = left or right or F32
    common_type("a matmul", SUM_TYPES, a=operands, b=right or operands)
    if None in (left, right) and not (operands.is_float and operands.bits > 8):
        raise LaunchError(f"{operands} cannot hold the values of a quantized view; cast the other operand to bf16")
    sums = SUM_TYPES[operands]
    result = wanted or (sums if operands.bits == 8 else operands)
    if result.is_float != sums.is_float or result is BOOL:
        raise LaunchError(f"a matmul of {operands} cannot give {result}")
    if operands in (I32, I64) and result is not operands:
        raise LaunchError(f"sums of {operands} wrap as in NumPy, so a matmul of {operands} cannot give {result}")
    if bias and bias.dtype not in (allowed := dict.fromkeys((operands, sums if result is U64 else result, sums))):
        raise LaunchError(f"`bias` holds {bias.dtype}, and must hold {' or '.join(map(str, allowed))}")
    return operands, result


def _batch(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """What the batches of two shapes broadcast to."""

    def refusal(problem: str) -> LaunchError:
        return LaunchError(f"`a` has the shape {a} and `b` has {b}{problem}")

    if not (a and b):
        raise refusal("; a matmul needs at least one axis in each")
    if a[-1] != b[-2:][0]:
        raise refusal(", so the axes that are summed over differ")
    pairs = list(zip_longest(a[:-2][::-1], b[:-2][::-1], fillvalue=1))[::-1]
    if any(one != other and one != 1 and other != 1 for one, other in pairs):
        raise refusal(", so their batches do not broadcast")
    return tuple(other if one == 1 else one for one, other in pairs)


def _plan(call: Call, a: Any, b: Any, bias: Any, activation: str | None, dtype: Any, tf32: bool, _: int) -> None:
    if activation is not None:
        parameters.one_of("activation", activation, [*filter(None, ACTIVATIONS)], "an activation")
    tf32 = parameters.flag("tf32", tf32)
    left, right, out = _element_type("a", a), _element_type("b", b), call.out
    if isinstance(bias, views.View):
        raise LaunchError("`bias` must be an array, not a view")
    added = None if bias is None else described("bias", bias)
    wanted = None if out is None else described("out", out).dtype
    wanted = wanted if dtype is None else dtypes.parse(dtype, "`dtype`")
    operand_type, result_type = _types(left, right, added, wanted)
    if activation not in (None, "relu") and not operand_type.is_float:
        raise LaunchError(f"{activation} needs floats, and the operands hold {operand_type}")
    if added and result_type is U32 and "i64" not in call.device.features:
        raise UnsupportedError(f"{call.device.name} has no 64-bit integers, so it cannot add `bias` for a u32 result")
    batch, has_rows, has_columns = _batch(a.shape, b.shape), len(a.shape) > 1, len(b.shape) > 1
    shape = *batch, *a.shape[-2:-1], *b.shape[-1:] * has_columns
    pairs = zip(added.shape[::-1], shape[::-1], strict=False) if added else ()
    if added and (len(added.shape) > len(shape) or any(own not in (whole, 1) for own, whole in pairs)):
        wanted_shape = f"an array that broadcasts to the result's shape {shape}"
        raise LaunchError(f"`bias` must be {wanted_shape}, and has {added.shape}")
    written = call.result(shape, result_type)
    refuse_overlap(written, a=a, b=b)
    # A launch takes one array twice only in one geometry, and extents of 1 could leave the bias another.
    is_in_place = added and sharing_memory(written, [("bias", added)])
    if written.is_empty:
        return
    work = _contraction(a, b, written, added, "m" * has_rows, "n" * has_columns)
    work = replace(work, bias=work.out) if is_in_place else work
    product = Multiplication(call.device, work, operand_type, family_for(call.device, operand_type, tf32), activation)
    product.run(call, thin_step(product))


def _contraction(a: Any, b: Any, out: Region, bias: Region | None, rows: str, columns: str) -> Contraction:
    """`rows` and `columns` name their axes, and are empty for an operand that is a vector."""
    batch = [f"batch{at}" for at in range(len(out.shape) - len(rows + columns))]
    extents = dict(zip([*batch, *rows, *columns], out.shape, strict=True)) | {"k": a.shape[-1]}

    def term(array: Any, axes: str) -> Term:
        labels = [*batch, *axes][len(batch) + len(axes) - len(array.shape) :]
        pairs = list(zip(labels, array.shape, strict=True))
        if isinstance(array, views.View):
            return Term.of(array, (0 if name in batch and extent == 1 else name for name, extent in pairs))
        return Term.of(array, labels).without(name for name, extent in pairs if extent != extents[name])

    results = [term(each, rows + columns) for each in (out, bias) if each]
    return Contraction(extents, term(a, rows + "k"), term(b, "k" + columns), *results).simplified().as_matrices()
