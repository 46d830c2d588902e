"""A built operand: what a kernel takes as a `Tile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from math import prod
from typing import Any

import numpy as np

from cubec.compiler import types
from cubec.compiler.check.inference import is_unbound, unify
from cubec.compiler.errors import LaunchError
from cubec.compiler.host import tma
from cubec.compiler.host.symbols import ALIGNMENT
from cubec.compiler.host.tracing import cached_untraced, gcd
from cubec.compiler.types import is_std
from cubec.runtime.arguments.tile import compiled
from cubec.runtime.arguments.tile.derivation import Derivation
from cubec.runtime.arguments.tile.plan import table
from cubec.runtime.arguments.tile.rebinding import Rebinding, geometry_of_tensor
from cubec.runtime.arguments.tile.refusal import Reason
from cubec.runtime.arguments.tile.statement import WIDEST_ALIGNMENT, Memory, Statement
from cubec.runtime.arguments.values import Opened, Record
from cubec.runtime.arguments.view_types import Matcher
from cubec.runtime.arguments.views import View
from cubec.runtime.arrays.libraries import region_of
from cubec.runtime.arrays.memory import Region
from cubec.runtime.arrays.pytorch import guard_like, is_torch
from cubec.runtime.arrays.tensor import Tensor


def memory_of_array(region: Region) -> Memory:
    if region.host is None:
        # Where the device has pointers, no access needs more than the alignment that a trace knows of.
        start = region.address % ALIGNMENT if region.device and region.device.has_pointers else region.address
        return Memory("device", region.dtype, region.shape, region.strides, gcd(WIDEST_ALIGNMENT, start))
    return Memory("host", region.dtype, region.shape, tuple(each // region.dtype.size for each in region.host.strides))


class Spec(Derivation):
    """All that was derived of an operand. Operands that differ only in their address share one."""

    def __init__(self, statement: Statement) -> None:
        super().__init__(statement)
        self.bound_width = self.stored_width(self.width)
        # The coordinates and the axes that are tested.
        coordinates = map(str, compress(self.projections, self.is_checked))
        self.checked = tuple(dict.fromkeys([*coordinates, *sorted(self.guarded)]))
        self.constants, self.space_record = compiled.bound_constants(self), compiled.space_record(self)
        self.alignment = max(self.alignment_for(self.width), tma.GRAIN * (self.delivery == "tma"))
        self.home = self.plan.device if statement.memory.kind == "device" else None

    def require_fit(self, buffer: Any) -> Region:
        statement, own = self.statement, self.statement.memory
        if own.kind not in ("device", "host"):
            raise statement.refusal(Reason.NO_MEMORY, "has no buffer to exchange", "build it again over the new one")
        region = region_of(buffer, statement.name, None)
        if region is None or region.dtype is not own.dtype or region.device is not self.home:
            where = self.home.name if self.home else "the host"
            problem = f"was built over an array of {own.dtype} on {where}"
            raise statement.refusal(Reason.BUFFER_KIND, problem, "pass another such array, or build it again")
        given, (low, high) = memory_of_array(region), Region(region.dtype, self.shape, self.strides).reach
        # A host array is copied at each launch, so its strides matter only where dimensions are folded.
        has_any_strides = not self.home and self.bound_shape == self.shape
        steps = zip(own.shape, own.strides, given.strides, strict=True)
        is_alike = given.shape == own.shape and (has_any_strides or all(it == to or n == 1 for n, it, to in steps))
        is_flat = self.home and given.strides == (1,) and low == 0
        if not (is_alike or (is_flat and high <= region.size)):
            problem = f"has the shape {own.shape} and the strides {own.strides}, not {given.shape} and {given.strides}"
            advice = "pass the same" + f", or a flat buffer of {high:,} elements or more" * bool(self.home)
            is_smaller = region.size < (high if is_flat else prod(own.shape))
            raise statement.refusal(Reason.BUFFER_SIZE if is_smaller else Reason.BUFFER_KIND, problem, advice)
        if given.alignment < self.alignment and region.size:
            problem = f"needs an address that is a multiple of {self.alignment} bytes, not just of {given.alignment}"
            raise statement.refusal(Reason.BUFFER_ALIGNMENT, problem, "build it again, which picks a narrower line")
        return region

    def laid_over(self, buffer: Any, region: Region | None = None) -> Any:
        """The buffer with the bound shape and strides. `region` describes it, if it is known to fit."""
        region = region or self.require_fit(buffer)
        if region.host is not None:
            order = [each.source for each in self.dimensions if each.source is not None]
            dropped = [at for at in range(region.host.ndim) if at not in order]
            if is_torch(buffer):
                # It stays a tensor, so that a launch sees whether it needs a gradient, and tells autograd of a write.
                return buffer.permute([*dropped, *order]).view(self.bound_shape)
            return np.reshape(region.host.transpose(*dropped, *order), self.bound_shape)
        return region.arranged(self.bound_shape, self.bound_strides)

    def __str__(self) -> str:
        statement = self.statement
        rows: list[list[object]] = [["coordinate", "extent", "stride", "checked"]]
        for each, is_checked in zip(self.dimensions, self.is_checked, strict=True):
            stride = "" if statement.memory.kind == "view" else each.stride
            rows.append([each.projection, each.extent, stride, statement.boundary if is_checked else "no"])
        facts = [f"{statement.packing or statement.memory.dtype or 'quantized values'} in lines of {self.width}"]
        facts += [f"bound in lines of {self.bound_width} u32"] * bool(statement.packing)
        facts += [f"delivered by {self.delivery}"]
        facts += [f"zero past the end of {', '.join(sorted(self.guarded))}"] * bool(self.guarded)
        facts += [f"one run for each region of level {' and '.join(map(str, self.runs))}"] * bool(self.runs)
        facts += ["with no memory"] * (statement.memory.kind == "none")
        return f"{statement.name}: {', '.join(facts)}\n{table(rows)}"

    __repr__ = __str__


# A launch tells operands apart by their spec's identity, so one that is built again must find the same.
spec_for = cached_untraced(Spec)


class Operand(Record):
    """An argument for a kernel's `&Tile<T>` or `&mut Tile<T>`. It refers to its array and copies nothing."""

    __setattr__, __delattr__ = object.__setattr__, object.__delattr__
    # By identity, since arrays compare element by element.
    __eq__, __hash__ = object.__eq__, object.__hash__
    _definition, _variant, _names = compiled.TILE, None, ("store", "region")
    spec: Spec
    # Those of a view that has been rebound.
    _arrays: Sequence[Any]

    @staticmethod
    def of(spec: Spec, memory: Any) -> Operand:
        """Over a view, or over `()` for no memory."""
        bound = Record(compiled.BOUND, None, ("view",), (memory,), spec.constants)
        operand = Operand(compiled.TILE, None, ("store", "region"), (bound, spec.space_record))
        operand.spec = spec
        return operand

    @property
    def _facts(self) -> dict[str, Any]:
        """As `compiled.bound_constants` names them."""
        return dict(self.store._constants)

    @cached_property
    def _rebinding(self) -> Rebinding:
        return Rebinding(self.spec, self.store.view)

    @cached_property
    def _items(self) -> tuple[Any, ...]:
        """Only `rebound` leaves these out, since a traced launch reads nothing but `_opened`."""
        return Operand.of(self.spec, self._rebinding.view_of(self._arrays))._items

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_items": self._items}
        return {name: value for name, value in state.items() if name not in ("_rebinding", "_arrays")}

    def rebound(self, buffer: Any, *more: Any) -> Operand:
        """The same operand over another buffer: one of the same shape and strides, or a flat one that has room.

        One over a view takes each of the view's arrays in order, or another view with the same layouts.
        """
        spec = self.spec
        if spec.statement.memory.kind != "view":
            if more:
                raise spec.statement.refusal(Reason.BUFFER_KIND, "was built over one array", "pass just one")
            return over(spec, buffer)
        rebinding, (key, sizes, _) = self._rebinding, self._opened
        arrays = rebinding.arrays_of(buffer) if isinstance(buffer, View) and not more else [buffer, *more]
        if not rebinding.are_alike(arrays):
            arrays = rebinding.fitted(arrays)
        operand, opened = object.__new__(Operand), (key, sizes, rebinding.others(arrays))
        operand.__dict__ = {"spec": spec, "_rebinding": rebinding, "_arrays": arrays, "_opened": opened}
        return operand

    def _require_like(self, name: str, other_name: str, other: Operand) -> None:
        """The compiler tells plans apart, but for what they pass at launch."""
        own, theirs = self.region, other.region
        if own.extents != theirs.extents and own._constants == theirs._constants:
            problem = f"`{name}` and `{other_name}` are of plans whose dynamic extents differ"
            raise LaunchError(f"{problem}; build a kernel's operands with one launcher")

    def _infer(
        self, matcher: Matcher, name: str, pattern: types.Type, found: dict[str, Any], with_numbers: bool
    ) -> None:
        target = pattern.target if isinstance(pattern, types.Reference) else None
        # The kernel chooses the type of packed or quantized values.
        element = self._facts["element"] or (types.F32 if with_numbers else None)
        if element and isinstance(pattern, types.Reference) and isinstance(target, types.Hole):
            unify(target, compiled.tile_type(matcher, name, element, self, pattern.mutable), found)
        elif element and isinstance(target, types.Struct) and is_std(target, "Tile"):
            hole = target.arguments[0]
            if isinstance(hole, types.Hole) and hole.name not in found:
                unify(hole, element, found)

    def _concrete(self, matcher: Matcher, name: str, pattern: types.Type) -> types.Type:
        target = pattern.target if isinstance(pattern, types.Reference) else None
        if not (isinstance(pattern, types.Reference) and isinstance(target, types.Struct) and is_std(target, "Tile")):
            raise LaunchError(f"`{name}` is a tile operand, which a kernel takes as `&Tile<T>`, not as `{pattern}`")
        element, spec = target.arguments[0], self._facts["spec"]
        if not isinstance(element, types.Scalar) or is_unbound(element):
            raise LaunchError(f"`{name}` is a tile, which holds a scalar type, not `{element}`")
        if pattern.mutable and spec.packing.variant:
            raise LaunchError(f"`{name}` is packed, which is read-only, and the kernel writes it")
        if pattern.mutable and self._facts["broadcasts"]:
            raise LaunchError(f"`{name}` is written, and is broadcast along a batch; give it the batch's full extent")
        if pattern.mutable and (scattered := self._facts["scattered"]):
            axes, coordinates = " and ".join(f"`{axis}`" for axis in scattered), ", ".join(self._facts["labels"])
            problem = f"`{name}` is written, and its coordinates ({coordinates}) can repeat an element along {axes}"
            advice = "give each position an element of its own, and combine those in a second launch"
            raise LaunchError(f"{problem}; {advice}")
        return types.Reference(compiled.tile_type(matcher, name, element, self, pattern.mutable), pattern.mutable)

    def __repr__(self) -> str:
        return str(self.spec) if hasattr(self, "spec") else "a tile operand"


class DeviceOperand(Operand):
    """Over an array on the device. A loop makes one for each launch, so it holds one tuple and works out the rest."""

    __slots__ = ("_checked",)
    __init__ = object.__init__
    # Its spec, the array, and PyTorch's test for a tensor like it.
    _checked: tuple[Spec, Any, Callable[[Any], bool] | None]

    @property
    def spec(self) -> Spec:  # type: ignore[override]
        return self._checked[0]

    @property
    def _items(self) -> tuple[Any, ...]:
        return self._over(self._checked[1])._items

    @property
    def _opened(self) -> Opened:
        return self.spec, (), (self._checked[1],)

    def _over(self, buffer: Any) -> Operand:
        return Operand.of(self.spec, self.spec.laid_over(buffer))

    def _reopened(self, sizes: Iterator[int], others: Iterator[Any]) -> Record:
        return self._over(next(others))

    def _replace(self, **changes: Any) -> Record:
        return self._over(self._checked[1])._replace(**changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return over, self._checked[:2]

    # With `*more` or `super()`, Python would take a slower path for each call.
    def rebound(self, buffer: Any, another: Any = None) -> Operand:
        if another is not None:
            return Operand.rebound(self, buffer, another)
        # Comparing with the last buffer costs less than the full checks.
        spec, last, guard = self._checked
        if guard and guard(buffer):
            address = buffer.data_ptr()
        elif type(buffer) is type(last) is Tensor and geometry_of_tensor(buffer) == geometry_of_tensor(last):
            address = buffer.region.address
        else:
            return over(spec, buffer)
        if address % spec.alignment:
            return over(spec, buffer)
        operand: DeviceOperand = DeviceOperand()
        operand._checked = spec, buffer, guard
        return operand


def over(spec: Spec, buffer: Any, region: Region | None = None) -> Operand:
    """`region` describes the buffer, if it is known to fit."""
    region = region or spec.require_fit(buffer)
    if not region.device or isinstance(buffer, Region):
        return Operand.of(spec, spec.laid_over(buffer, region))
    operand: DeviceOperand = DeviceOperand()
    operand._checked = spec, buffer, guard_like(buffer) if is_torch(buffer) else None
    return operand
