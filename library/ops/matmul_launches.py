"""Launches the kernels of one matmul whose operands have at most two batch axes."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler import types
from cubec.compiler.types import Scalar
from cubec.library.ops import matmul_choices
from cubec.library.ops.matrices import Matrices
from cubec.library.ops.placement import kernels
from cubec.runtime import descriptors, dtypes
from cubec.runtime.devices.base import Device
from cubec.runtime.kernel import Kernel

SUM_TYPES = dict.fromkeys((types.F16, types.BF16, types.E4M3, types.E5M2, types.F32), types.F32)
SUM_TYPES |= {types.F64: types.F64, types.I8: types.I32, types.I32: types.I32, types.I64: types.I64}
ACTIVATIONS = {None: "Identity", "relu": "Relu", "gelu": "Gelu", "gelu_tanh": "GeluTanh", "silu": "Silu"}

_WGMMA_TYPES = (types.F16, types.BF16, types.E4M3, types.I8, types.F32)
_NARROW = (types.F16, types.BF16, types.E4M3, types.E5M2, types.I8)
_LINE_BYTES = 16


class Step(NamedTuple):
    kernel: Kernel
    # For each array argument, in order: "a", "b", "out", "bias", "parts", or the "values" and "scales" of `b`.
    roles: tuple[str, ...]
    arguments: list[Any]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Product:
    """`a` and `b` are as they lie in memory. `bias` is a vector of columns, or is shaped like `out`."""

    device: Device
    a: Matrices
    b: Matrices
    out: Matrices
    bias: Matrices | None
    k_major: tuple[bool, bool]
    dtype: Scalar
    activation: str | None
    family: str

    @property
    def sizes(self) -> dict[str, int]:
        outer, inner, m, n = (1, 1, *self.out.shape)[-4:]
        return {"outer": outer, "inner": inner, "m": m, "n": n, "k": self.a.shape[-1 if self.k_major[0] else -2]}

    @property
    def is_boxed(self) -> bool:
        is_possible = "wgmma" in self.device.features and self.family == "MmaSync" and self.dtype in _WGMMA_TYPES
        return (
            is_possible
            and (self.dtype.bits == 16 or all(self.k_major))
            and all(is_described(each, stores=False) for each in (self.a, self.b))
        )

    @property
    def tile_lanes(self) -> int:
        """As the instruction's `LANES`."""
        size = 2 if self.dtype in (types.E4M3, types.E5M2) else self.dtype.size
        return {"Registers": 4, "Mfma": 1 if size == 4 else 4}.get(self.family, _LINE_BYTES // size)

    def keeps_order(self, k_major: bool) -> bool:
        """As the instruction's `reads`."""
        if self.family == "Registers":
            return not k_major
        return k_major or (self.family == "MmaSync" and self.tile_lanes == 8)

    @property
    def asynchronous(self) -> tuple[bool, ...]:
        is_possible = "async_copy" in self.device.features and self.tile_lanes * self.dtype.size == _LINE_BYTES
        return tuple(
            is_possible and each.strides is not None and min(each.strides) >= 0 and self.keeps_order(k_major)
            and each.lanes(self.tile_lanes) == self.tile_lanes
            for each, k_major in zip((self.a, self.b), self.k_major, strict=True)
        )  # fmt: skip

    @property
    def facts(self) -> matmul_choices.Facts:
        outer, inner, m, n, k = self.sizes.values()
        aligned = tuple(not each.strides or each.strides[-2] * self.dtype.size % 128 == 0 for each in (self.a, self.b))
        paths = self.family, self.is_boxed, all(self.asynchronous), aligned
        return matmul_choices.Facts(outer * inner, m, n, k, self.dtype, *paths)

    def parts_shape(self, splits: int) -> tuple[int, ...]:
        outer, inner, m, n, _ = self.sizes.values()
        return splits * outer, inner, m, n

    def steps(self, choice: Mapping[str, Any], allocate: Callable[[tuple[int, ...], Scalar], Any]) -> list[Step]:
        splits, multiply = choice["splits"], _hopper_step if choice["kernel"] == "hopper" else _staged_step
        if splits == 1:
            return [multiply(self, choice)]
        parts = Matrices.of("parts", allocate(self.parts_shape(splits), SUM_TYPES[self.dtype]))
        first = multiply(replace(self, out=parts, bias=None, activation=None), choice, self.sizes)
        module, lanes = kernels("matmul_parts"), min(parts.lanes(4), self.out.lanes(4))
        last = self.step(module.add_parts, module, {"parts": parts}, self.sizes, splits, LANES=lanes)
        return [first._replace(roles=("a", "b", "parts")), last]

    def step(
        self,
        kernel: Kernel,
        module: Any,
        inputs: dict[str, Matrices],
        sizes: dict[str, int],
        splits: int,
        **settings: Any,
    ) -> Step:
        arrays = inputs | {"out": self.out} | ({"bias": self.bias} if self.bias else {})
        arguments = [each.argument for each in arrays.values()] + [()] * (self.bias is None)
        settings["activation"] = getattr(module.Activation, ACTIVATIONS[self.activation])
        return Step(kernel, tuple(arrays), [*arguments, module.Problem(**sizes, splits=splits)], settings)


def is_described(matrices: Matrices, stores: bool = False) -> bool:
    return matrices.strides is not None and not descriptors.why_undescribed(matrices.region, (_LINE_BYTES,), stores)


def _hopper_step(product: Product, choice: Mapping[str, Any], sizes: dict[str, int] | None = None) -> Step:
    module, out = kernels("matmul_hopper"), product.out
    pipeline = module.Pipeline(*(choice[name] for name in ("groups", "strips", "columns", "stages", "cluster")))
    settings = {
        "processors": product.device.processors,
        "pipeline": pipeline,
        "k_major": product.k_major,
        "band": choice["band"],
    }
    is_boxed = out.dtype is not None and out.dtype.size in (2, 4) and is_described(out, stores=True)
    kernel = module.through_boxes if is_boxed else module.direct
    settings |= {} if is_boxed else {"LANES": out.lanes(2)}
    return product.step(
        kernel, module, {"a": product.a, "b": product.b}, sizes or product.sizes, choice["splits"], **settings
    )


def _staged_step(product: Product, choice: Mapping[str, Any], sizes: dict[str, int] | None = None) -> Step:
    module, is_blocked = kernels("matmul"), choice["kernel"] == "blocked"
    settings: dict[str, Any] = {"k_major": product.k_major, **dict.fromkeys("TAB", product.dtype)}
    if is_blocked:
        kernel, lanes = module.in_blocks, choice["lanes"]
        settings["blocking"] = module.Blocking(
            *(choice[name] for name in ("rows", "columns", "depth", "strip", "lanes"))
        )
        widest = [16 if product.k_major[0] else 4, 4 if product.k_major[1] else lanes, lanes]
    else:
        kernel, tile = module.in_stages, [choice[name] for name in ("rows", "columns", "depth")]
        settings["tiling"] = module.Tiling(
            *tile, (choice["down"], choice["across"]), choice["stages"], product.asynchronous
        )
        settings |= {"family": getattr(module.Family, product.family), "resident": choice["resident"]}
        # A unit transposes a block whose sides are the two kinds of line, so that block must stay small.
        transposing = 2 if product.dtype.size >= 4 else 4
        widest = [product.tile_lanes if product.keeps_order(each) else transposing for each in product.k_major]
        widest.append({"Registers": 4, "MmaSync": 2}.get(product.family, 1))
    for name, operand, most in zip(
        ("A_LANES", "B_LANES", "LANES"), (product.a, product.b, product.out), widest, strict=True
    ):
        settings[name] = operand.lanes(most)
    return product.step(
        kernel, module, {"a": product.a, "b": product.b}, sizes or product.sizes, choice["splits"], **settings
    )


def family_for(device: Device, dtype: Scalar, tf32: bool) -> str:
    """As `std::mma::best_family`, but AMD's instructions must first pass a trial on the card."""
    features, is_narrow = device.features, dtype in _NARROW
    if "mma" in features and (is_narrow or (tf32 and dtype is types.F32)):
        return "MmaSync"
    family = (
        "Mfma"
        if "mfma" in features and (is_narrow or dtype is types.F32)
        else "Wmma"
        if "wmma" in features and is_narrow
        else None
    )
    return family if family and _passes_trial(device, dtype, family) else "Registers"


@functools.cache
def _passes_trial(device: Device, dtype: Scalar, family: str) -> bool:
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 64))
    left, right = (
        Matrices.of("trial", device.tensor(each.astype(np.float32).astype(dtypes.to_numpy(dtype)))) for each in (a, b)
    )
    out = device.zeros((64, 64), SUM_TYPES[dtype])
    product = Product(device, left, right, Matrices.of("out", out), None, (True, False), dtype, None, family)
    for step in product.steps(matmul_choices.choices(device, product.facts)[0], device.empty):
        step.kernel(*step.arguments, **step.settings)
    passes = np.array_equal(out.numpy(), a @ b)
    if not passes:
        message = (
            f"{family.upper()} gave a wrong product of {dtype} on {device.description}, so plain registers are used"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return passes
