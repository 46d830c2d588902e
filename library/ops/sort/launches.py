"""Sorts the rows of a packed matrix: short ones with a network, and long ones a digit at a time.

On CUDA, the parts of a long row hand on their counts as they run. Elsewhere no cube may wait for another, so each round
counts first.
"""

from __future__ import annotations

from collections.abc import Callable

from cubec.compiler import types
from cubec.compiler.host.tracing import div_ceil, maximum, minimum, pinned
from cubec.compiler.types import Scalar
from cubec.library.ops import geometry
from cubec.library.ops.calls import Call
from cubec.library.ops.contiguous import packed
from cubec.library.ops.cumsum import scan, zeros
from cubec.library.ops.operands import kernels, sharing_memory
from cubec.library.ops.sort.rows import key_type
from cubec.runtime.arguments.values import Size
from cubec.runtime.arrays.memory import Region
from cubec.runtime.devices.base import Device

DIGITS = 256
_NETWORK_EACH, _NETWORK_UNITS, _LONGEST_NETWORK = 16, 128, 4096
# The keys that a unit sorts alone. With more, a CPU would not run units as vectors.
_ALONE_BYTES = 1024
# By the bytes that a key and its label take: the units of a cube, the keys of a unit, and the cubes of a processor.
_TILES = {4: (256, 32, 2), 8: (256, 24, 2), 12: (256, 24, 2)}
_SMALL_TILE = 256, 8, 4
_COUNTING_UNITS, _COUNTERS = 1024, 16384
_CPU_SPAN = 1 << 15


def is_serial(device: Device) -> bool:
    """Whether a cube is best as one unit, or cannot be large enough to rank a tile."""
    target = device.target
    is_small = target.max_cube_dim < DIGITS or target.shared_bytes < 24 << 10
    return is_small or (device.is_cpu and target.max_plane_dim == 1)


def longest_network(device: Device, scalar: Scalar) -> int:
    if is_serial(device):
        return _ALONE_BYTES // max(scalar.size, 4)
    # A key and a column, both twice, and gaps.
    fitting = device.target.shared_bytes // (2 * (max(scalar.size, 4) + 4) + 1)
    return min(_LONGEST_NETWORK, 1 << fitting.bit_length() - 1)


def sort_rows(
    call: Call,
    scalar: Scalar,
    x: Region,
    labels: Region | None,
    values: Region | None,
    indices: Region | None,
    descending: bool,
) -> None:
    """`x` has the bits of `scalar`. Rows that a network sorts may be cut short, by results that are narrower."""
    by = _by_network if x.shape[1] <= longest_network(call.device, scalar) else _by_digits
    by(call, key_type(scalar), x, labels, values, indices, descending)


def _by_network(
    call: Call,
    scalar: Scalar,
    x: Region,
    labels: Region | None,
    values: Region | None,
    indices: Region | None,
    descending: bool,
) -> None:
    device, length, result = call.device, x.shape[1], values or indices
    assert result
    arguments = x, labels, values, indices, Size(length), Size(result.shape[1]), descending
    module, generics = kernels("sort/network"), {"T": scalar, "I": (indices or x).dtype}
    longest = longest_network(device, scalar)
    if is_serial(device):
        # A unit's arrays are cleared first, which would be most of the work on tiny rows.
        longest = 16 if length <= 16 else longest
        call.launch(module.sort_rows_alone, 1, *arguments, longest=longest, **generics)
        return
    width, most_units = pinned(geometry.power_of_two(length)), 1 << device.target.max_cube_dim.bit_length() - 1
    # With few rows, more units finish sooner.
    is_busy = x.size >= 4 * geometry.units_to_fill(device)
    each = min(width, max(_NETWORK_EACH if is_busy else 4, width // most_units))
    units = max(width // each, min(_NETWORK_UNITS, longest // each))
    call.launch(module.sort_rows, 1, *arguments, units=units, team=width // each, each=each, **generics)


def _by_digits(
    call: Call,
    scalar: Scalar,
    x: Region,
    labels: Region | None,
    values: Region | None,
    indices: Region | None,
    descending: bool,
) -> None:
    rounds = scalar.size
    if rounds == 1 and values and not values.is_new and sharing_memory(values, [("x", x)]):
        x = packed(call, x)
    one_round = _round(call, scalar, x, indices is not None, descending)
    # Rounds write to two places in turn, so that the last writes to the second.
    spare_values = [call.scratch(x.shape, x.dtype) if rounds > 1 else None, values]
    if not values and rounds > 2:
        spare_values[1] = call.scratch(x.shape, x.dtype)
    spare_labels = [call.scratch(x.shape, types.U32) if indices and rounds > 1 + at else None for at in range(2)]
    for round_ in range(rounds):
        results = (values, indices) if round_ == rounds - 1 else (spare_values[round_ % 2], spare_labels[round_ % 2])
        one_round(round_, x, labels, *results)
        x, labels = results[0] or x, results[1]


def _tile(device: Device, x: Region, has_indices: bool) -> tuple[int, int, int]:
    held = max(x.dtype.size, 4) + 4 * has_indices
    units, each, resident = _TILES[held]
    if x.size < device.processors * units * each:
        units, each, resident = _SMALL_TILE
    elif (2 * x.shape[1] <= 3 * units * each) & (div_ceil(2 * x.shape[1], units * each) != 2):
        # The last part of each row would be more than half empty.
        each, resident = each // 2, 3
    # Counters, masks where planes are narrow, and some words for each digit.
    others = 4 * DIGITS * (units // 32 * (1 if device.target.min_plane_dim >= 32 else 2) + 3)
    return units, min(each, (device.target.shared_bytes - others) // (units * held)), resident


def _round(call: Call, scalar: Scalar, x: Region, has_indices: bool, descending: bool) -> Callable[..., None]:
    """Prepares what all rounds share, and gives the function that launches one."""
    device, module, (rows, length) = call.device, kernels("sort/radix"), x.shape
    units, each, resident = (1, _CPU_SPAN, 1) if is_serial(device) else _tile(device, x, has_indices)
    parts, ledger, ends = div_ceil(length, span := units * each), None, None
    if parts > 1 and device.target.name == "cuda" and length + span < 1 << module.COUNT_BITS:
        ledger = zeros(call, module.TICKETS + rows * (scalar.size + parts) * DIGITS)
        _count_digits(call, scalar, x, ledger, descending)
    elif parts > 1:
        ends = call.scratch((rows, DIGITS * parts), types.U32)

    def launch(round_: int, x: Region, labels: Region | None, values: Region | None, indices: Region | None) -> None:
        sizes, common = (Size(length), Size(parts)), {"T": scalar, "descending": descending, "round": round_}
        if ends:
            call.launch(module.count_digit, 1, x, ends, *sizes, Size(span), units=units, **common)
            scan(call, ends, ends, 1)
        arrays, common["I"] = (x, labels, values, indices, ends), indices.dtype if indices else types.U32
        if units == 1:
            call.launch(module.distribute_in_turn, 1, *arrays, *sizes, Size(span), **common)
        else:
            call.launch(
                module.distribute, 1, *arrays, ledger, *sizes, units=units, each=each, resident=resident, **common
            )

    return launch


def _count_digits(call: Call, scalar: Scalar, x: Region, ledger: Region, descending: bool) -> None:
    (rows, length), step = x.shape, 16 * _COUNTING_UNITS
    span = div_ceil(length, maximum(2 * call.device.processors // rows, 1) * step) * step
    # Copies pay only where a cube has much to count.
    copies = min(32, _COUNTERS // (scalar.size * DIGITS)) if minimum(span, length) >= 4 * step else 1
    settings = {"T": scalar, "units": _COUNTING_UNITS, "copies": copies}
    call.launch(kernels("sort/radix").count_digits, 1, x, ledger, Size(length), Size(span), descending, **settings)
