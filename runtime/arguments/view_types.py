"""The type of a view or tensor-map argument: which layers, memory and formats get compiled in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

from cubec.compiler import types
from cubec.compiler.check import declared, views
from cubec.compiler.check.context import Checker
from cubec.compiler.check.inference import Bindings, is_unbound, unify
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import CompileError, LaunchError
from cubec.compiler.types import Type
from cubec.runtime.arguments import conversion
from cubec.runtime.arguments.views import STORAGE, Quantized, TensorMap, View, memory_of
from cubec.runtime.arrays.libraries import require_scalars
from cubec.runtime.arrays.memory import Region


class Matcher(Protocol):
    """What `signature` is asked about the parts of a view."""

    checker: Checker
    kernel: Definition
    given: dict[str, Any]

    def type_of(self, name: str, value: Any) -> Type: ...
    def concrete(self, name: str, type_: Type, value: Any) -> Type: ...
    def container(self, name: str, container: types.Buffer | types.Tensor, value: Any) -> Type: ...


class ViewTypes:
    def __init__(self, matcher: Matcher, name: str) -> None:
        self.matcher, self.checker, self.name = matcher, matcher.checker, name
        self.span = matcher.kernel.item.span

    def infer(self, pattern: types.Struct, value: Any, found: Bindings, with_numbers: bool) -> None:
        item, *others = pattern.arguments
        element, memory = item.element if isinstance(item, types.Line) else item, memory_of(value)
        if isinstance(memory, Region):
            require_scalars(self.name, memory)
            unify(element, memory.dtype, found)
        elif with_numbers and isinstance(element, types.Hole) and element.name not in found:
            unify(element, types.F32, found)
        if types.is_std(pattern, "TypedView") and (layout := self.top_layout(value)):
            unify(others[0], layout, found)
        elif types.is_std(pattern, "View") and is_unbound(others[0]):
            # The library's coordinates convert, so another argument may decide first.
            layout = self.top_layout(value)
            if with_numbers or (layout and not views.is_library(layout)):
                is_bound = isinstance(others[0], types.Hole) and others[0].name in found
                unify(others[0], self.coordinates(value), None if is_bound else found)

    def top_layout(self, value: Any) -> Type | None:
        is_layered = type(value) is View and value._definition != STORAGE
        return self.matcher.type_of(self.name, value.layout) if is_layered else None

    def layout_coordinates(self, layout: Type) -> tuple[Type, Type]:
        try:
            return views.layout_coordinates(self.checker, layout, self.span)
        except CompileError as error:
            if error.span is not self.span:
                raise
            raise LaunchError(f"`{self.name}`: {error.message}") from None

    def coordinates(self, value: Any) -> Type:
        if layout := self.top_layout(value):
            return self.layout_coordinates(layout)[0]
        if isinstance(value, Quantized | TensorMap):
            return views.sizes_type(self.checker, views.rank_of(self.coordinates(value._items[0])) or 0)
        if not isinstance(value, Region | View):
            raise LaunchError(f"`{self.name}` must be an array or a view, not {conversion.described(value)}")
        return views.sizes_type(self.checker, len(value.shape) if isinstance(value, Region) else 1)

    def concrete(self, pattern: types.Struct, value: Any, mutable: bool) -> Type:
        item = pattern.arguments[0]
        if not isinstance(item, Type) or not types.scalar_or_none(item) or is_unbound(pattern):
            raise LaunchError(f"`{self.name}` must hold scalars or lines of a known width, and is a `{pattern}`")
        if types.is_std(pattern, "TensorMap"):
            if not isinstance(value, TensorMap):
                raise conversion.refusal(self.name, pattern, value, "make one with `cubec.tensor_map(tensor, box)`")
            return self.tensor_map(item, value, mutable)
        if types.is_std(pattern, "TypedView"):
            layout = self.top_layout(value)
            if layout is None or not unify(pattern.arguments[1], layout):
                ending = f"ends in `{layout}`" if layout else "has no layout"
                raise LaunchError(
                    f"`{self.name}` must be a view that ends in `{pattern.arguments[1]}`, and it {ending}"
                )
            (inner,) = (each for each in pattern.items if isinstance(each, types.Struct))
            return replace(pattern, items=(self.concrete(inner, value, mutable),))
        coordinates = pattern.arguments[1]
        if not isinstance(coordinates, Type) or not views.rank_of(coordinates):
            raise LaunchError(f"the coordinates of `{self.name}` must be an integer or a tuple of them: `{pattern}`")
        return replace(pattern, items=(self.source(item, coordinates, None, value, mutable),))

    def source(self, item: Type, wanted: Type, above: Type | None, value: Any, mutable: bool) -> Type:
        """What serves positions of the type `wanted`, which the layout `above` gives, or else the kernel."""
        given, layout = self.coordinates(value), self.top_layout(value)
        if above and isinstance(value, Region) and views.rank_of(wanted) == 1 != len(value.shape):
            return self.memory(types.Buffer(item), value, mutable)
        converts = layout is None or views.is_library(layout) or (above is not None and views.is_library(above))
        if not views.chains(wanted, given, converts):
            user = f"`{above}`" if above else "the kernel"
            below = f"`{layout}` takes `{given}`" if layout else f"its memory has rank {views.rank_of(given)}"
            raise LaunchError(f"the coordinates of `{self.name}` do not chain: {user} gives `{wanted}`, and {below}")
        if layout:
            source = self.source(item, self.layout_coordinates(layout)[1], layout, value.source, mutable)
            layout = self.matcher.concrete(self.name, layout, value.layout)
            return views.layered_type(self.checker, source, layout, self.span)
        if isinstance(value, Quantized):
            return self.quantized(item, value, mutable)
        if isinstance(value, TensorMap):
            return self.tensor_map(item, value, mutable)
        if isinstance(value, View):
            tensor = self.memory(types.Tensor(item), value.tensor, mutable)
            return views.library_type(self.checker, "source", "Storage", tensor)
        return self.memory(types.Tensor(item), value, mutable)

    def memory(self, container: types.Buffer | types.Tensor, value: Any, mutable: bool) -> Type:
        return types.Reference(self.matcher.container(self.name, container, value), mutable)

    def tensor_map(self, item: Type, value: TensorMap, mutable: bool) -> Type:
        tensor = self.memory(types.Tensor(item), value.tensor, mutable)
        suits_tma = dict(value._constants)["storable" if mutable else "loadable"]
        return views.tensor_map_type(self.checker, tensor, value.box, value.swizzle, suits_tma)

    def quantized(self, item: Type, value: Quantized, mutable: bool) -> Type:
        checker, scheme = self.checker, value.scheme
        if mutable:
            raise LaunchError(f"`{self.name}` is a quantized view, which is read-only, and the kernel writes it")
        if not types.scalar_of(item).is_float:
            raise LaunchError(f"`{self.name}` is a quantized view, which gives floats, not {types.scalar_of(item)}")
        value.check_types(self.name)
        values, scales = self.part(value.values), self.part(value.scales)
        rank = views.rank_of(self.coordinates(value.values)) or 0
        block = views.known_sizes(checker, scheme.block_for(rank) or (0,) * rank)
        if scheme.block and views.rank_of(self.coordinates(value.scales)) != rank:
            raise LaunchError(f"the scales of `{self.name}` need one axis for each of its {rank}")
        formats = declared.instantiate(checker, checker.program.library("quant").definitions["Format"], {}, self.span)
        settings = block.type, views.library_variant(formats, scheme.format), block
        generics = values.arguments[1], *scales.arguments, *settings
        return views.library_type(checker, "quant", "Quantized", values, scales, *generics)

    def part(self, value: Any) -> types.Struct:
        memory = memory_of(value)
        scalar = memory.dtype if isinstance(memory, Region) else types.F32
        pattern = views.library_type(self.checker, "view", "View", scalar, self.coordinates(value))
        view = self.concrete(pattern, value, False)
        assert isinstance(view, types.Struct)
        return view
