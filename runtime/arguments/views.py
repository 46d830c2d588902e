"""`cubec.view`, `cubec.quantized` and `cubec.tensor_map`: what a caller can put behind a kernel's view."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.check.native import box_problem
from cubec.compiler.errors import LaunchError
from cubec.compiler.host.views import require_scales
from cubec.runtime.arguments.values import LibraryStruct, Record, Size
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.libraries import is_array
from cubec.runtime.arrays.pytorch import dtype_of, is_torch
from cubec.runtime.parameters import count, counts, number, one_of, refusal

LAYERED, QUANTIZED = LibraryStruct("view", "Layered"), LibraryStruct("quant", "Quantized")
STORAGE = LibraryStruct("source", "Storage")
TENSOR_MAP, BOXING = LibraryStruct("tensor_map", "TensorMap"), LibraryStruct("tensor_map", "Boxing")

# In the order of `Format` in std/quant.cube, with each one's bits.
FORMATS = {"q8": 8, "q4": 4, "q2": 2, "q8s": 8, "q4s": 4, "q2s": 2, "e4m3": 8, "e5m2": 8, "e2m1": 4}
SCALE_TYPES = {"f32": types.F32, "f16": types.F16, "bf16": types.BF16, "e4m3": types.E4M3, "e8m0": types.U8}


def values_per_word(format: str | None) -> int:
    """One where there is no format."""
    return 32 // FORMATS[format] if format else 1


def coordinates(numbers: Sequence[int]) -> Any:
    """As the language spells them: one axis is no tuple."""
    return Size(numbers[0]) if len(numbers) == 1 else tuple(map(Size, numbers))


@dataclass(frozen=True)
class QuantScheme:
    """How values are stored. `block` counts the values that share a scale, along the last axes; None is all of them.

    `scale` is the type that `ops.quantize` gives the scales, and what scales that are given as bytes mean: f32, f16,
    bf16, e4m3, or e8m0 for a power of two.
    """

    format: str
    block: tuple[int, ...] | None = None
    scale: str = "f32"

    def __post_init__(self) -> None:
        one_of("format", self.format, FORMATS, "a quantized format")
        one_of("scale", self.scale, SCALE_TYPES, "a quantized scale type")
        if self.block is not None:
            object.__setattr__(self, "block", counts("block", self.block, 1))
            if max(self.block) >= 2**31:
                raise LaunchError(f"each extent of `block` must be below 2**31, not {self.block}")

    @property
    def per_word(self) -> int:
        return values_per_word(self.format)

    def block_for(self, rank: int) -> tuple[int, ...] | None:
        if self.block and len(self.block) > rank:
            raise LaunchError(f"the `block` {self.block} has more axes than the quantized values, of rank {rank}")
        return self.block and (1,) * (rank - len(self.block)) + self.block

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        block = self.block_for(len(shape))
        return tuple(-(-extent // each) for extent, each in zip(shape, block, strict=True)) if block else (1,)


@dataclass(frozen=True, repr=False)
class LibraryLayout(Record):
    """A layout of `cubec.layout`, with what follows from its fields."""

    shape: tuple[int, ...] = ()
    # The shape of the source that it was made for, if it names one.
    made_for: tuple[int, ...] | None = None
    _varying = "_items", "shape", "made_for"


def library_layout(name: str, shape: Sequence[int], fields: dict[str, Any], **constants: Any) -> LibraryLayout:
    parts = tuple(fields), tuple(fields.values()), tuple(constants.items())
    return LibraryLayout(LibraryStruct("layout", name), None, *parts, tuple(shape))


def permutation(extents: tuple[int, ...], order: Sequence[int]) -> LibraryLayout:
    fields, shape = {"source_shape": coordinates(extents)}, [extents[axis] for axis in order]
    return replace(library_layout("Permuted", shape, fields, AXES=coordinates(order)), made_for=extents)


@dataclass(frozen=True, repr=False)
class View(Record):
    """An argument for a kernel's `View`. It refers to its arrays and copies nothing."""

    @property
    def shape(self) -> tuple[int, ...]:
        if (shape := shape_of(self)) is None:
            raise LaunchError("only a launch can work out the shape of a view that ends in a layout from a .cube file")
        return shape

    @functools.cached_property
    def T(self) -> Any:
        """With its axes reversed."""
        # Over a copy, or the two would keep each other and their arrays alive.
        return view(replace(self), permutation(self.shape, range(len(self.shape))[::-1]))


@dataclass(frozen=True, repr=False)
class Quantized(View):
    """It has `.values`, `.scales` and `.scheme`."""

    @staticmethod
    def of(values: Any, scales: Any, scheme: QuantScheme, unused: int) -> Quantized:
        """Of arrays that are known to suit the scheme."""
        names = "values", "scales", "unused"
        return Quantized(QUANTIZED, None, names, (values, scales, Size(unused)), (("scheme", scheme),))

    @property
    def scheme(self) -> QuantScheme:
        scheme: QuantScheme = dict(self._constants)["scheme"]
        return scheme

    def check_types(self, name: str) -> None:
        for title, allowed in ("values", [types.U32]), ("scales", list(SCALE_TYPES.values())):
            part = getattr(self, title)
            if (scalar := _element_type(title, part)) not in allowed:
                wanted = " or ".join(map(str, allowed))
                raise LaunchError(f"the {title} of `{name}` hold {scalar}, and must hold {wanted}")
            if isinstance(inner := memory_of(part), Quantized):
                inner.check_types(name)


@dataclass(frozen=True, repr=False)
class TensorMap(View):
    """It has `.tensor`, `.box` and `.swizzle`."""

    @property
    def box(self) -> tuple[int, ...]:
        box: tuple[int, ...] = dict(self._constants)["box"]
        return box

    @property
    def swizzle(self) -> int:
        return int(dict(self._constants)["swizzle"])


def shape_of(source: Any) -> tuple[int, ...] | None:
    """None where a user's layout decides it."""
    if isinstance(source, Quantized):
        words = shape_of(source.values)
        return words and (*words[:-1], words[-1] * source.scheme.per_word - source.unused)
    if isinstance(source, TensorMap):
        return shape_of(source.tensor)
    if isinstance(source, View):
        return source.layout.shape if isinstance(source.layout, LibraryLayout) else None
    return tuple(source.shape)


def memory_of(value: Any) -> Any:
    """The array or the quantized view at the end of a chain."""
    while isinstance(value, View) and not isinstance(value, Quantized):
        value = value._items[0]
    return value


def unpermuted(view: Any) -> tuple[Any, tuple[int, ...]]:
    """What lies under a view's outermost transposes, and which of its axes each of the view's is."""
    order = tuple(range(len(view.shape)))
    while isinstance(layout := getattr(view, "layout", None), LibraryLayout):
        axes = dict(layout._constants).get("AXES")
        shape = shape_of(view.source)
        if not (isinstance(axes, tuple) and shape and len(shape) == len(axes)):
            break
        if layout.shape != tuple(shape[axis] for axis in axes) or not isinstance(view.source, View):
            break
        view, order = view.source, tuple(axes[axis] for axis in order)
    return view, order


def _require_array(name: str, value: Any, or_view: bool) -> None:
    has_shape = is_array(value) and hasattr(value, "shape") and hasattr(value, "dtype")
    if not (has_shape or (or_view and isinstance(value, View))):
        raise LaunchError(f"`{name}` must be an array{' or a view' * or_view}, not a {type(value).__name__}")


def view(buffer: Any, *layouts: Record) -> Any:
    """An array, a tensor map or a view behind any number of layouts, the one nearest the memory first."""
    _require_array("buffer", buffer, or_view=True)
    for layout in layouts:
        if not isinstance(layout, Record) or isinstance(layout, View):
            advice = "make one with a module's struct or with `cubec.layout`"
            raise LaunchError(f"a view takes layouts, not a {type(layout).__name__}; {advice}")
        if isinstance(layout, LibraryLayout) and (wanted := layout.made_for):
            shape = shape_of(buffer)
            is_flattened = not isinstance(buffer, View) and wanted == (prod(shape or ()),)
            if shape not in (None, wanted) and not is_flattened:
                problem = f"this `{layout._definition.name}` layout was made for a source of shape {wanted}"
                raise LaunchError(f"{problem}, and stands on one of {shape}")
        buffer = View(LAYERED, None, ("source", "layout"), (buffer, layout))
    return buffer


def _element_type(name: str, part: Any) -> types.Scalar:
    memory = memory_of(part)
    return types.F32 if isinstance(memory, Quantized) else dtypes.parse(getattr(memory, "dtype", None), f"`{name}`")


def _reinterpreted(scales: Any, scalar: types.Scalar) -> Any:
    """The same bytes as another type of 8 bits."""
    if isinstance(scales, View):
        return replace(scales, _items=(_reinterpreted(scales._items[0], scalar), *scales._items[1:]))
    return scales.view(dtype_of(scalar) if is_torch(scales) else dtypes.to_numpy(scalar))


def stored_scales(scales: Any, scheme: QuantScheme) -> tuple[Any, QuantScheme]:
    """The scales as an array or a view of a type that kernels have, and the scheme that then describes them."""
    if isinstance(scales, float):
        scales = np.float32(number("scales", scales, -types.F32.largest_finite, types.F32.largest_finite))
    if isinstance(scales, np.generic):
        scales = np.array([scales])
    _require_array("scales", scales, or_view=True)
    if "e8m0" in str(getattr(scales, "dtype", "")):
        scales, scheme = _reinterpreted(scales, types.U8), replace(scheme, scale="e8m0")
    if _element_type("scales", scales) is types.U8 and scheme.scale != "e8m0":
        if scheme.scale != "e4m3":
            advice = 'give the scheme `scale="e8m0"` for powers of two, or `scale="e4m3"`'
            raise LaunchError(f"`scales` holds bytes, and the scheme's `scale` is {scheme.scale}; {advice}")
        scales = _reinterpreted(scales, types.E4M3)
    return scales[None] if shape_of(scales) == () else scales, scheme


def quantized(values: Any, scales: Any, scheme: QuantScheme, columns: int | None = None) -> Quantized:
    """A read-only view of value times scale. `columns` is the length of a row, if its last word is not full."""
    if not isinstance(scheme, QuantScheme):
        raise refusal("scheme", "a `cubec.QuantScheme`", scheme)
    _require_array("values", values, or_view=True)
    scales, scheme = stored_scales(scales, scheme)
    words, unused = shape_of(values), 0
    if words == () or (columns is not None and words is None):
        raise LaunchError("quantized `values` need a last axis whose length is known")
    if words and columns is not None:
        unused = words[-1] * scheme.per_word - count("columns", columns)
        if not 0 <= unused < scheme.per_word:
            raise LaunchError(
                f"{columns} `columns` of {scheme.format} do not fill rows of {words[-1]} words in `values`"
            )
    result = Quantized.of(values, scales, scheme, unused)
    if words and (given := shape_of(scales)):
        require_scales(scheme.block_for(len(words)), result.shape, given)
    return result


def tensor_map(tensor: Any, box: Sequence[int] | int, swizzle: int | None = None) -> TensorMap:
    """A tensor that a kernel moves a box at a time. `swizzle` is 32, 64 or 128 bytes, the length of a box's row."""
    _require_array("tensor", tensor, or_view=False)
    extents, size = counts("box", box), dtypes.parse(tensor.dtype, "`tensor`").size
    swizzle = 0 if swizzle is None else count("swizzle", swizzle)
    if problem := box_problem(extents, swizzle, len(tensor.shape), size):
        raise LaunchError(problem)
    constants = ("box", extents), ("swizzle", swizzle)
    return TensorMap(TENSOR_MAP, None, ("tensor", "boxing"), (tensor, Record(BOXING, None, (), ())), constants)
