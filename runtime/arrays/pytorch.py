"""PyTorch's tensors as arguments, and the private calls of PyTorch that a launch needs.

PyTorch cannot see a launch, so cubec refuses the tensors for which it would need to, and tells it of writes.
PyTorch is no dependency. It has been imported by whoever passes a tensor.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from cubec.compiler.errors import LaunchError, UnsupportedError
from cubec.compiler.host.tracing import abandon, effect, observe, pinned
from cubec.compiler.types import Scalar
from cubec.runtime.arrays import dtypes
from cubec.runtime.arrays.library import Library, Naming, ReadDirectly, on_host, scalar_of
from cubec.runtime.arrays.memory import Region, at_address

# The first whose version counters can be advanced for several tensors at once, and for those of inference mode.
OLDEST = 2, 5


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


@functools.cache
def require_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise UnsupportedError(f"cubec needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, and this is {version}")


def _is_tracing(torch: Any) -> bool:
    """By `torch.jit.trace`, or by `make_fx`. Both run real tensors, and record only PyTorch's operators."""
    core, proxy = torch._C, torch._C._TorchDispatchModeKey.PROXY
    return bool(
        core._is_tracing()
        or (core._len_torch_dispatch_stack() and core._get_dispatch_mode(proxy))
        or (core._len_torch_function_stack() and torch._ops._get_dispatch_mode_pre_dispatch(proxy))
    )


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` follows a plain launch into cubec's own Python, where it cannot make sense of symbols."""
    return lambda *given: (
        sys.modules["torch"].compiler.disable(function) if "torch._dynamo" in sys.modules else function
    )(*given)


def has_tangent(tensor: Any) -> bool:
    forward = sys.modules["torch"].autograd.forward_ad
    return forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None


def require_readable(name: str) -> None:
    """Comes before anything is asked of a tensor."""
    torch = sys.modules["torch"]
    require_version(str(torch.__version__))
    if _is_tracing(torch):
        advice = "make an operator with `cubec.torch.register` or `torch.library.custom_op`, and call that"
        raise UnsupportedError(f"`{name}` is being traced, and the trace would leave out what cubec does; {advice}")


def require_no_gradient(name: str, tensor: Any, subject: str, remedy: str) -> None:
    """`subject` is what gives no gradient, and `remedy` is how to get one."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        advice = f"call it under `torch.no_grad()`, pass `.detach()`, or {remedy}"
        raise UnsupportedError(f"`{name}` needs a gradient, which {subject} does not give; {advice}")
    if has_tangent(tensor):
        advice = "pass `.detach()`, or call it in a `torch.autograd.Function` that has a `jvp`"
        raise UnsupportedError(f"`{name}` has a tangent, and {subject} gives no forward-mode gradient; {advice}")


def without_gradients() -> AbstractContextManager[object]:
    """For launches whose results are thrown away."""
    return sys.modules["torch"].no_grad() if sys.modules.get("torch") else nullcontext()


def note_written(regions: Iterable[Region]) -> None:
    """Tells autograd, so that it raises where it would use a saved tensor that has since changed."""
    if written := [each.holder for each in regions if is_torch(each.owner) and not each.is_new]:
        effect(sys.modules["torch"]._C._increment_version, written)


class Recorded:
    """The tensors of a recording."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[str, Callable[[], int]]] = {}
        self._written: dict[int, Any] = {}

    def add(self, name: str, tensor: Any, is_written: bool) -> Any:
        """Gives what keeps its memory, even if the tensor itself is later given other storage."""
        storage = tensor.untyped_storage()
        self._storages.setdefault(storage.data_ptr(), (name, storage.data_ptr))
        if is_written:
            self._written[id(tensor)] = tensor
        return tensor.detach()

    def require_unmoved(self) -> None:
        for address, (name, address_now) in self._storages.items():
            if address_now() != address:
                raise LaunchError(f"the storage of `{name}` has been resized since it was recorded; record it again")

    def note_written(self) -> None:
        if self._written:
            sys.modules["torch"]._C._increment_version(self._written.values())


def stream_getter() -> Callable[[int], int]:
    """It gives the current stream of the device with that number."""
    getter: Callable[[int], int] = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return getter


def owns_current_stream(index: int, stream: int) -> bool:
    """The number that PyTorch gives another library's stream is its handle."""
    return bool(sys.modules["torch"]._C._cuda_getCurrentStream(index)[0] != stream)


def dtype_of(scalar: Scalar) -> Any:
    return getattr(sys.modules["torch"], dtypes.to_numpy(scalar).name)


def empty_beside(model: Any, shape: tuple[int, ...], strides: tuple[int, ...], scalar: Scalar) -> Any:
    """A tensor on the model's device, from PyTorch's own allocator, so that its graphs and streams work."""
    torch, dtype = sys.modules["torch"], dtype_of(scalar)
    if not _is_plain(model):
        return model.new_empty_strided(shape, strides, dtype=dtype)
    if not model.is_cuda:
        return effect(functools.partial(torch.empty_strided, dtype=dtype, device=model.device), shape, strides)
    # Inductor's allocator takes a third of the time. It knows only the current device.
    if torch.cuda.device_count() == 1 or observe(torch._C._cuda_getDevice) == model.get_device():
        return effect(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)
    return effect(functools.partial(torch.empty_strided, dtype=dtype, device=model.device), shape, strides)


def guard_like(*tensors: Any, is_exact: bool = True) -> Callable[..., bool]:
    """Dynamo's test that as many other tensors would be dispatched as these are, and if exact, are laid out alike.

    That covers the device, the dtype, lazy negation and `torch.jit.trace`. It refuses one tensor twice.
    """
    sizes = [list(each.shape) if is_exact else [None] * each.ndim for each in tensors]
    strides = [list(each.stride()) if is_exact or each.stride() == (1,) else [None] * each.ndim for each in tensors]
    guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def _groups(regions: Collection[Region]) -> list[list[Region]]:
    """Those that one guard can take."""
    are_distinct = regions and len({id(each.owner) for each in regions}) == len(regions)
    return [list(regions)] if are_distinct else [[each] for each in regions]


def require_alike(regions: Collection[Region]) -> None:
    """The trace then holds only for tensors that are like these in all but their addresses and their contents."""
    for group in _groups(regions):
        if not observe(guard_like(*(each.owner for each in group)), *(each.symbol for each in group)):
            abandon()
    if any(each.owner.requires_grad for each in regions):
        pinned(observe(sys.modules["torch"].is_grad_enabled))


def _is_plain(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _order_of(tensor: Any) -> str | None:
    return "C" if tensor.is_contiguous() else "F" if tensor.ndim == 2 and tensor.t().is_contiguous() else None


def host_view(tensor: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Of a tensor on the CPU. Its own `numpy` knows fewer types, and forbids it to be resized ever after."""
    return at_address(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), dtype.itemsize, tensor).view(dtype)


def manages_capture(index: int) -> bool:
    """Whether PyTorch began the capture on its current stream. It then takes new tensors from a pool for that graph."""
    torch = sys.modules["torch"]
    if torch.cuda.get_allocator_backend() != "native":
        return True
    address = torch.empty(1, device=index).data_ptr()
    pools = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
    return any(0 <= address - each["address"] < each["total_size"] for each in pools)


class _PyTorch(ReadDirectly):
    address, length, strides = "{0}.data_ptr()", "{0}.numel()", "{0}.stride()"
    knows_contiguity, has_negative_strides = True, False

    def describe(self, array: Any, name: str, stream: int | None) -> Region:
        require_readable(name)
        scalar = scalar_of(name, array.dtype)
        try:
            region = Region(scalar, tuple(array.shape), array.stride(), array.data_ptr(), owner=array)
        except (RuntimeError, ValueError):
            region = None
        if region is None or not (array.is_cuda or array.is_cpu) or (region.size and not region.address):
            raise LaunchError(f"`{name}` is not a strided tensor in the memory of a CPU, CUDA or ROCm device")
        if array.is_neg():
            raise LaunchError(f"`{name}` is negated lazily; pass `.resolve_neg()`")
        if array.is_conj():
            raise LaunchError(f"`{name}` is conjugated lazily; pass `.resolve_conj()`")
        if array.is_cpu:
            return on_host(region, name)
        region.device = Library.open_device("hip" if sys.modules["torch"].version.hip else "cuda", array.get_device())
        region.library = self
        return region

    def can_trace(self, array: Any, region: Region) -> bool:
        torch = sys.modules["torch"]
        needs_gradient = array.requires_grad and torch.is_grad_enabled()
        is_plain = _is_plain(array) and (array.is_cuda or _order_of(array) is not None)
        return is_plain and not needs_gradient and torch.autograd.forward_ad._current_level < 0

    def host_of(self, array: Any, region: Region) -> Any:
        return observe(host_view, array, dtypes.to_numpy(region.dtype))

    def recognition(self, arrays: Mapping[str, Region], naming: Naming) -> list[str]:
        torch, variables = sys.modules["torch"], {region: each for each, region in arrays.items()}
        tests = [f"{naming(torch.autograd.forward_ad)}._current_level < 0"]
        # `make_fx` always enters a function mode.
        tests.append(f"not ({naming(torch._C._len_torch_function_stack)}() and {naming(_is_tracing)}({naming(torch)}))")
        for group in _groups(variables):
            guard = guard_like(*(each.owner for each in group), is_exact=False)
            tests.append(f"{naming(guard)}({', '.join(variables[each] for each in group)})")
        if any(each.owner.requires_grad for each in variables):
            tests.append(f"not {naming(torch.is_grad_enabled)}()")
        on_host = {each: _order_of(region.owner) for each, region in arrays.items() if not region.device}
        tests += [f"{naming(_order_of)}({each}) == {order!r}" for each, order in on_host.items()]
        unsettled = [each for each, region in arrays.items() if region.device and region.strides not in ((), (1,))]
        return tests + [f"{each}.is_contiguous() is {arrays[each].is_contiguous}" for each in unsettled]


PYTORCH = _PyTorch()
