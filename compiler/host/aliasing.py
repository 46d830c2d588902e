"""Which arguments share memory: the same array twice works in place, and any other overlap with a write is refused."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from cubec.compiler.host.arrays import Buffer, Strided
from cubec.compiler.host.symbols import Symbol
from cubec.compiler.host.tracing import all_equal, all_of, any_of, call, decided, minimum, negated, require, select

# The steps of a search, after which it says that it has found an overlap.
MOST_WORK = 100_000


@functools.lru_cache(maxsize=1024)
def reachable(distance: int, *axes: int) -> bool:
    """Whether steps along the axes, each given as an extent and a stride from 0 up, can add up to the distance.

    The launch program has no loops, so each language has this function.
    """
    merged: list[list[int]] = []
    for stride, extent in sorted(zip(axes[1::2], axes[::2], strict=True)):
        # An axis that only continues a shorter one joins it, which leaves little to search.
        if merged and stride % merged[-1][0] == 0 and stride // merged[-1][0] <= merged[-1][1]:
            merged[-1][1] += (extent - 1) * (stride // merged[-1][0])
        elif stride and extent > 1:
            merged.append([stride, extent])
    work = MOST_WORK

    def search(count: int, left: int) -> bool:
        nonlocal work
        if not count or left % math.gcd(*(stride for stride, _ in merged[:count])):
            return not left
        stride, extent = merged[count - 1]
        rest = sum(each * (steps - 1) for each, steps in merged[: count - 1])
        for steps in range(max(-((rest - left) // stride), 0), min(extent, left // stride + 1)):
            if (work := work - 1) < 0 or search(count - 1, left - steps * stride):
                return True
        return False

    return search(len(merged), distance)


def _reaches(is_possible: bool, distance: int, axes: Sequence[tuple[int, int]]) -> bool:
    if is_possible is False:
        return False
    return is_possible & (call(reachable, distance, *(number for axis in axes for number in axis)) != 0)


def repeats_an_element(array: Strided) -> bool:
    if decided(array.is_contiguous) is True:
        return False
    axes = [(extent, abs(stride)) for extent, stride in zip(array.shape, array.strides, strict=True)]

    def is_clear(at: int) -> bool:
        """Whether one step along this axis goes past all that the shorter strides cover."""
        extent, stride = axes[at]
        others = axes[:at] + axes[at + 1 :]
        return (extent == 1) | (sum(select(step <= stride, (count - 1) * step, 0) for count, step in others) < stride)

    # Axes that interleave may still be distinct. Two positions first differ on some axis, and then on any later ones.
    may_repeat, repeats = decided(negated(array.is_empty | all_of(*map(is_clear, range(len(axes)))))), []
    for at, (extent, stride) in enumerate(axes):
        later = axes[at + 1 :]
        distance = sum((count - 1) * step for count, step in later) - stride
        steps = [(extent - 1, stride), *((2 * count - 1, step) for count, step in later)]
        repeats.append(_reaches(may_repeat & (extent > 1), distance, steps))
    return any_of(*repeats)


def in_one_space(one: Strided, other: Strided) -> bool:
    ours, theirs = one.space, other.space
    result: bool = ours is theirs or (type(ours) is Symbol and type(theirs) is Symbol and decided(ours == theirs))
    return result


def may_meet(one: Strided, other: Strided) -> bool:
    one, other = one.footprint, other.footprint
    if (is_near := in_one_space(one, other) & negated(one.is_empty | other.is_empty)) is False:
        return False
    (low, high), (other_low, other_high) = ([each * array.dtype.size for each in array.reach] for array in (one, other))
    distance = other.address - one.address
    meets: bool = decided(is_near & (low - other_high < distance) & (distance < high - other_low))
    return meets


def are_one_array(one: Strided, other: Strided) -> bool:
    if one.encoding != other.encoding or len(one.shape) != len(other.shape):
        return False
    one, other = one.footprint, other.footprint
    axes = zip(one.shape, one.strides, other.strides, strict=True)
    strides = all_of(*((ours == theirs) | (extent == 1) for extent, ours, theirs in axes))
    return (other.address - one.address == 0) & all_equal(one.shape, other.shape) & strides


def _share_a_byte(may_share: bool, one: Strided, other: Strided) -> bool:
    """Steps up from one's first byte and down from the other's last must together cover the distance between them."""
    both = one, other = one.footprint, other.footprint
    axes = [(one.dtype.size + other.dtype.size - 1, 1)]
    for each in both:
        axes += [(extent, abs(step) * each.dtype.size) for extent, step in zip(each.shape, each.strides, strict=True)]
    return _reaches(may_share, other.byte_range[1] - one.byte_range[0] - 1, axes)


def overlap(one: Strided, other: Strided) -> bool:
    return _share_a_byte(may_meet(one, other), one, other)


def twins(buffers: Sequence[Buffer[Strided]]) -> list[int]:
    """For each buffer, the first that is the very same array, where one of them is written. Refuses other overlaps."""
    first = list(range(len(buffers)))
    for position, buffer in enumerate(buffers):
        if buffer.type.mutable:
            _require_writable(buffer)
            same = [at == position or _is_twin(buffer, other) for at, other in enumerate(buffers)]
            lowest = minimum(*(select(is_same, at, position) for at, is_same in enumerate(same)))
            first = [select(is_same, lowest, earlier) for is_same, earlier in zip(same, first, strict=True)]
    return first


def _require_writable(buffer: Buffer[Strided]) -> None:
    require(not buffer.region.read_only, lambda: [f"`{buffer.name}` is read-only, and the kernel writes it"])
    require(negated(repeats_an_element(buffer.region.footprint)), lambda: repeated(buffer.name))


def repeated(name: str) -> list[str]:
    return [f"`{name}` repeats an element, as a broadcast does, and the kernel writes it"]


def _is_twin(written: Buffer[Strided], other: Buffer[Strided]) -> bool:
    if (meets := may_meet(written.region, other.region)) is False:
        return False
    is_same: bool = decided(meets & are_one_array(written.region, other.region))
    only = "only the very same {} can be passed twice"
    require(
        negated(_share_a_byte(meets & negated(is_same), written.region, other.region)),
        lambda: [f"`{other.name}` overlaps `{written.name}`, which the kernel writes; {only.format('array')}"],
    )
    if is_same is False:
        return False
    ours, theirs = written.labels, other.labels
    if ours and theirs and ours != theirs:
        # One worker would read or write what another writes.
        problem = f"the kernel writes `{written.name}` as ({', '.join(ours)}), and `{other.name}` is the same array as "
        problem += f"({', '.join(theirs)}); work in place needs the same labels, so pass a copy as one of them"
        require(negated(is_same), lambda: [problem])
    differ = f"`{other.name}` and `{written.name}` see one array through different layouts, and the kernel writes it"
    require(negated(is_same) | _have_one_layout(written, other), lambda: [f"{differ}; {only.format('view')}"])
    return is_same


def _have_one_layout(one: Buffer[Strided], other: Buffer[Strided]) -> bool:
    if [layout for layout, _ in one.layouts] != [layout for layout, _ in other.layouts]:
        return False
    return all_equal(*([value for _, values in each.layouts for value in values] for each in (one, other)))
