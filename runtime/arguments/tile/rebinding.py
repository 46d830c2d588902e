"""Puts other arrays behind an operand's view."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import prod
from operator import attrgetter, call
from typing import Any

import numpy as np

from cubec.compiler.errors import LaunchError
from cubec.runtime.arguments import views
from cubec.runtime.arguments.tile.derivation import Derivation
from cubec.runtime.arguments.tile.refusal import Reason
from cubec.runtime.arguments.values import parts_of, with_parts
from cubec.runtime.arrays.libraries import is_array, region_of
from cubec.runtime.arrays.pytorch import guard_like, is_torch
from cubec.runtime.arrays.tensor import Tensor

geometry_of_tensor = attrgetter("region.device", "region.dtype", "region.shape", "region.strides")
_geometry_on_host = attrgetter("dtype", "shape")


class _Place:
    """What one array of the view must be like. It does not keep the array that it was made for."""

    def __init__(self, derivation: Derivation, view: Any, array: Any, title: str) -> None:
        region = region_of(array, derivation.statement.name, None)
        assert region
        self.statement, self.title = derivation.statement, title
        self.device, self.dtype, self.shape, self.strides = region.device, region.dtype, region.shape, region.strides
        # The other arrays are read one value at a time.
        is_in_lines = array is views.memory_of(view)
        self.alignment = derivation.alignment_for(derivation.width) if is_in_lines else region.dtype.size
        quantized = (each for each in parts_of(view, with_wholes=True) if isinstance(each, views.Quantized))
        self.scheme = next((each.scheme for each in quantized if views.memory_of(each.scales) is array), None)
        self.is_alike = self._quick_test(array)

    def _quick_test(self, array: Any) -> Callable[[Any], bool]:
        """What passes this needs no other check."""
        kind, alignment = type(array), self.alignment
        if kind is Tensor:
            own = geometry_of_tensor(array)
            return lambda it: type(it) is kind and geometry_of_tensor(it) == own and not it.region.address % alignment
        if kind is np.ndarray:
            on_host = _geometry_on_host(array)
            return lambda it: type(it) is kind and _geometry_on_host(it) == on_host
        if is_torch(array):
            guard = guard_like(array)
            return lambda it: type(it) is kind and guard(it) and not it.data_ptr() % alignment
        return lambda it: False

    def fitted(self, array: Any) -> Any:
        """The array as the view holds it."""
        if self.scheme and not isinstance(array, views.View):
            with suppress(LaunchError):
                array, _ = views.stored_scales(array, self.scheme)
        refusal, region = self.statement.refusal, region_of(array, self.statement.name, None)
        if region is None or region.dtype is not self.dtype or region.device is not self.device:
            where = self.device.name if self.device else "the host"
            problem = f"was built with an array of {self.dtype} on {where} as {self.title}"
            raise refusal(Reason.BUFFER_KIND, problem, "pass another such array, or build it again")
        # A layout may have been made from the strides. A host array's are those of its contiguous copy.
        if (region.shape, region.strides) != (self.shape, self.strides):
            problem = f"needs the shape {self.shape} and the strides {self.strides} in {self.title}"
            reason = Reason.BUFFER_SIZE if region.size < prod(self.shape) else Reason.BUFFER_KIND
            raise refusal(reason, f"{problem}, not {region.shape} and {region.strides}", "build it again")
        if region.address % self.alignment and region.size:
            problem = f"needs the address of {self.title} to be a multiple of {self.alignment} bytes"
            raise refusal(Reason.BUFFER_ALIGNMENT, problem, "pass a copy")
        return array


def _emptied(view: Any) -> Any:
    """With `...` for each array. Views are then equal if their layouts are."""
    return with_parts(view, (... if is_array(each) else each for each in parts_of(view)))


def _filled(parts: Iterable[Any], arrays: Iterable[Any]) -> Iterator[Any]:
    given = iter(arrays)
    return (next(given) if each is ... else each for each in parts)


class Rebinding:
    """The view of an operand, without its arrays. All the operands that are rebound from it share this."""

    def __init__(self, derivation: Derivation, view: Any) -> None:
        self.derivation, self._view = derivation, _emptied(view)
        source, order = views.unpermuted(view)
        self._source, self._order = _emptied(source), list(order)
        key, sizes, others = source._opened
        self._key, self._sizes, self._others = key, sizes, _emptied(others)
        arrays = list(filter(is_array, others))
        titles = [f"its array {at + 1} of {len(arrays)}" for at in range(len(arrays))] if arrays[1:] else ["its array"]
        self._places = [_Place(derivation, view, *each) for each in zip(arrays, titles, strict=True)]
        self._tests = [place.is_alike for place in self._places]

    def are_alike(self, arrays: Sequence[Any]) -> bool:
        """A quick test that these fit as they are."""
        return len(arrays) == len(self._tests) and all(map(call, self._tests, arrays))

    def arrays_of(self, view: views.View) -> Sequence[Any]:
        """Those of a view like the one that the operand was built over."""
        statement, shape = self.derivation.statement, views.shape_of(view)
        if shape == statement.memory.shape:
            source, order = views.unpermuted(view)
            key, sizes, others = source._opened
            # The quick test knows nothing of floats, and tells the classes of arrays apart.
            is_same = key == self._key and sizes == self._sizes and len(others) == len(self._places)
            if [order[each.source or 0] for each in self.derivation.dimensions] == self._order:
                if is_same:
                    return list(others)
                if _emptied(source) == self._source:
                    return list(filter(is_array, others))
        elif shape is not None:
            reason = Reason.BUFFER_SIZE if prod(shape) < prod(statement.memory.shape) else Reason.BUFFER_KIND
            problem = f"is a view of shape {statement.memory.shape}, not {shape}"
            raise statement.refusal(reason, problem, "build it again")
        problem = "was built over a view with other layouts or another scheme"
        raise statement.refusal(Reason.BUFFER_KIND, problem, "pass just the new arrays, or build it again")

    def fitted(self, arrays: Sequence[Any]) -> list[Any]:
        if len(arrays) != len(self._places):
            problem = f"is a view with {len(self._places)} array{'s' * (len(self._places) > 1)}, not {len(arrays)}"
            raise self.derivation.statement.refusal(Reason.BUFFER_KIND, problem, "pass each in order, or one view")
        return [place.fitted(array) for place, array in zip(self._places, arrays, strict=True)]

    def others(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """As in `Record._opened`: with the floats of its layouts among them."""
        return tuple(_filled(self._others, arrays)) if len(self._others) > len(arrays) else tuple(arrays)

    def view_of(self, arrays: Sequence[Any]) -> Any:
        return with_parts(self._view, _filled(parts_of(self._view), arrays))
