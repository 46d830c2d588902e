"""From a launch's leaves to what is compiled in (line size, index width, buffer forms) and what is passed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.host import tma
from cubec.compiler.host.aliasing import in_one_space
from cubec.compiler.host.arrays import Buffer, Leaves, Strided, contiguous_strides
from cubec.compiler.host.symbols import ALIGNMENT, pinned
from cubec.compiler.host.tracing import Message, decided, gcd, listed, maximum, minimum, negated, require, select
from cubec.compiler.specialisation import NARROW_EXTENT, WIDE_EXTENT, Alignment, BufferForm
from cubec.compiler.targets import Target


class LineLimit(NamedTuple):
    """How wide the lines of a view can be."""

    name: str
    item: types.Type
    widest: int
    # What keeps them from being wider. None where the kernel checks each line, so that a stated width still works.
    cause: str | None


def _is_open(item: types.Type) -> bool:
    return isinstance(types.lanes_of(item), types.OpenSize)


def lanes_in(item: types.Type, line_size: int) -> int:
    return line_size if _is_open(item) else types.lanes_of(item)


def multiples(buffer: Buffer[Strided], lanes: int, target: Target) -> Iterator[tuple[int, Message]]:
    """The numbers that must be multiples of a line's width, each with what to say if it is not one of `lanes`."""
    region, size = buffer.items, buffer.pieces[1]
    start, alignment = region.address, lanes * size
    if target.has_pointers:
        start, alignment = start % ALIGNMENT, min(alignment, ALIGNMENT)
    yield select(region.is_empty, 0, start // size), [f"its address is not a multiple of {alignment} bytes"]
    ending = f" is not a multiple of {lanes}"
    if not buffer.is_tensor:
        yield region.size, ["its length, ", region.size, f",{ending}"]
        return
    yield (*region.shape[-1:], 1)[0], ["the innermost extent of its shape ", *listed(region.shape), ending]
    if region.shape:
        yield select(region.is_dense, 0, 1), ["its innermost stride is ", region.strides[-1], ", not 1"]
    for extent, stride in zip(region.shape[:-1], region.strides, strict=False):
        yield select((extent > 1) & negated(region.is_empty), stride, 0), ["its stride ", stride, ending]


def fullest_line(items: Sequence[types.Type], target: Target) -> int:
    """The LINE_SIZE for arrays of these, when addresses and lengths allow any."""
    sizes = [types.scalar_of(item).size for item in items if _is_open(item)]
    if not sizes:
        return 1
    # A wider type may take two accesses, so that a narrower one beside it fills one.
    return min(types.LINE_SIZES[-1], target.line_bytes // min(sizes), 2 * target.line_bytes // max(sizes))


def widest_line(buffers: Sequence[Buffer[Strided]], limits: Sequence[LineLimit], target: Target) -> int:
    """The LINE_SIZE that the arguments allow."""
    buffers = [buffer for buffer in buffers if _is_open(buffer.element)]
    limits = [limit for limit in limits if _is_open(limit.item)]
    most = fullest_line([*(each.element for each in buffers), *(each.item for each in limits)], target)
    numbers = (number for buffer in buffers for number, _ in multiples(buffer, most, target))
    return gcd(most, *(limit.widest for limit in limits), *numbers)


def require_lines(
    buffers: Sequence[Buffer[Strided]], limits: Sequence[LineLimit], line_size: int, target: Target, is_widest: bool
) -> None:
    """`is_widest` says that `widest_line` gave the line size, so that only lines of a fixed width are in doubt."""

    def divides(name: str, item: types.Type, number: int, reason: Message) -> None:
        lanes = lanes_in(item, line_size)
        if not (is_widest and _is_open(item)):
            require(number % lanes == 0, lambda: [f"`{name}` cannot be read in lines of {lanes}: ", *reason])

    for limit in limits:
        if limit.cause:
            divides(limit.name, limit.item, limit.widest, [f"{limit.cause} allows ", limit.widest])
    for buffer in buffers:
        _require_array(buffer, lanes := lanes_in(buffer.element, line_size))
        for number, reason in multiples(buffer, lanes, target):
            divides(buffer.name, buffer.element, number, reason)


def _require_array(buffer: Buffer[Strided], lanes: int) -> None:
    name, region, size = buffer.name, buffer.items, buffer.pieces[1]
    advice = ", so it is no `Array`; pass a contiguous copy, or take a `Tensor` in the kernel"
    require(
        buffer.is_tensor or region.is_contiguous,
        lambda: [f"`{name}` has gaps or is out of order (strides ", *listed(buffer.region.strides), f"){advice}"],
    )
    manner = f"as `{buffer.element}`" if buffer.placement else f"in lines of {lanes}"
    require(
        region.is_empty | (region.address % size == 0),
        lambda: [f"`{name}` cannot be read {manner}: its address is not a multiple of {size} bytes"],
    )


def bound_with(buffers: Sequence[Buffer[Strided]], twins: Sequence[int], target: Target) -> list[int]:
    """For each buffer, the first that has the same binding."""
    firsts = list(twins)
    if not target.aliases_bindings:
        # WebGPU cannot bind a written buffer twice, so the parts of one allocation share a binding.
        for written in (each.region for each in buffers if each.type.mutable and each.region.space is not None):
            shared = [in_one_space(written, each.region) for each in buffers]
            lowest = minimum(*(select(is_shared, at, len(shared)) for at, is_shared in enumerate(shared)))
            firsts = [select(is_shared, lowest, first) for is_shared, first in zip(shared, firsts, strict=True)]
    return firsts


def forms(
    buffers: Sequence[Buffer[Strided]], twins: Sequence[int], target: Target, for_blocks: bool = False
) -> tuple[BufferForm, ...]:
    """What the variant for these very buffers is compiled for."""
    firsts = bound_with(buffers, twins, target)
    numbers, result = list(dict.fromkeys(firsts)), []
    for buffer, first in zip(buffers, firsts, strict=True):
        is_reversed = decided(buffer.region.reach[0] < 0)
        is_dense = decided(not buffer.is_tensor or buffer.items.is_dense)
        form = BufferForm(numbers.index(first), is_reversed or not target.has_pointers, is_dense, is_reversed)
        if buffer.placement:
            result.append(form._replace(placement=buffer.placement))
        else:
            result.append(_for_blocks(form, buffer, target) if for_blocks and not is_reversed else form)
    return tuple(result)


def _for_blocks(form: BufferForm, buffer: Buffer[Strided], target: Target) -> BufferForm:
    region = buffer.region
    is_transposed = bool(not form.dense and len(region.shape) > 1 and region.strides[-2] == 1)
    rows = _along_rows(buffer, is_transposed)
    alignment = pinned(tma.alignment(rows))
    has_pieces = "async_copy" in target.features and alignment == Alignment.START and (form.dense or is_transposed)
    return form._replace(
        alignment=alignment, transposed=is_transposed, row_bytes=pinned(_row_bytes(rows)) if has_pieces else 0
    )


def _row_bytes(region: Strided) -> int:
    size = region.dtype.size
    common = gcd(8, *tma.byte_strides(region), region.shape[-1] * size)
    return select(common >= max(4, 2 * size), common, 0)


def _along_rows(buffer: Buffer[Strided], is_transposed: bool) -> Strided:
    region = buffer.region if buffer.is_tensor else buffer.region.as_row()
    return region.swapped() if is_transposed else region


def block_conditions(buffer: Buffer[Strided], form: BufferForm) -> Iterator[tuple[bool, Message]]:
    """What a block kernel that was compiled for this form needs of the buffer, each with what to say if it fails."""
    region = _along_rows(buffer, form.transposed)
    if form.transposed:
        yield region.is_dense, [f"the next to last stride of `{buffer.name}` is ", region.strides[-1], ", not 1"]
    if form.alignment:
        wanted = f"{buffer.name}.alignment={Alignment(form.alignment).name.lower()}"
        yield tma.alignment(region) >= form.alignment, [f"`{buffer.name}` is less aligned than `{wanted}` says"]
    if form.row_bytes:
        yield _row_bytes(region) >= form.row_bytes, [f"the rows of `{buffer.name}` are not whole pieces"]


def _offset(region: Strided, target: Target, unit: int) -> int:
    """Of its first element, from the start of what is bound, in steps of `unit` bytes."""
    return -region.reach[0] * (region.dtype.size // unit) if target.has_pointers else region.address // unit


def is_wide(leaf: Buffer[Strided] | tuple[types.Scalar, Any], target: Target) -> bool:
    """Whether it needs 64-bit positions."""
    if not isinstance(leaf, Buffer):
        return leaf[0].name == "usize" and leaf[1] > types.U32.highest
    if result := exceeds(leaf, NARROW_EXTENT, target):
        require(negated(exceeds(leaf, WIDE_EXTENT, target)), lambda: [f"`{leaf.name}` is too large"])
    return result


def exceeds(buffer: Buffer[Strided], largest: int, target: Target) -> bool:
    region, unit = buffer.region, buffer.pieces[0]
    end = _offset(region, target, unit) + region.reach[1] * (region.dtype.size // unit)
    return (end > largest) | (select(region.is_empty, maximum(0, *region.shape), region.size) > largest)


def passed_strides(region: Strided) -> list[int]:
    """The stride of an axis that is never stepped along may be anything, so it gets one that fits."""
    is_contiguous, high, result = decided(region.is_contiguous), region.reach[1], []
    for extent, stride, step in zip(region.shape, region.strides, contiguous_strides(region.shape), strict=True):
        own = select(extent > 1, stride, maximum(minimum(stride, high), 0))
        result.append(select(is_contiguous, select(region.is_empty, 0, step), own))
    return result


def inputs(leaves: Leaves, line_size: int, target: Target) -> list[Any]:
    """As `abi` describes them, without the geometry."""
    result: list[Any] = []
    for leaf in leaves:
        if not isinstance(leaf, Buffer):
            result.append(leaf[1])
            continue
        region, lanes = leaf.items, lanes_in(leaf.element, line_size)
        low, high = region.reach
        result += [_offset(region, target, leaf.pieces[1]) // lanes, (high - low) // lanes]
        if leaf.is_tensor and region.shape:
            strides = passed_strides(region)
            result += [*region.shape[:-1], region.shape[-1] // lanes]
            result += [*(stride // lanes for stride in strides[:-1]), select(region.is_dense, 1, strides[-1])]
    return result
