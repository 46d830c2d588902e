"""Matrices that are spread over a plane's registers: mma.sync, ldmatrix and stmatrix."""

from __future__ import annotations

import numpy as np

from cubec.compiler import types
from cubec.runtime.interpreter import arithmetic
from cubec.runtime.interpreter.matrices import add_to, deliver, require_full_planes, unpacked
from cubec.runtime.interpreter.memory import Window
from cubec.runtime.interpreter.nvidia.fences import note_matrix_load
from cubec.runtime.interpreter.nvidia.tiles import PIECE, PLANE, tile_at
from cubec.runtime.interpreter.places import Place
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array

_TF32_BITS = np.uint32(0xFFFFE000)


def numbers(bits: Array, scalar: types.Scalar) -> Array:
    """What the tensor cores take the bytes along the last axis for."""
    return unpacked(np.ascontiguousarray(bits).view(np.uint32) & _TF32_BITS if scalar is types.F32 else bits, scalar)


def rows_of_a(words: Array, scalar: types.Scalar) -> Array:
    """From (word, unit) to (plane, row, k)."""
    # The axes are: half of k, half of the rows, plane, g, t.
    return numbers(words.reshape(2, 2, -1, 8, 4).transpose(2, 1, 3, 0, 4).reshape(-1, 16, 8), scalar)


def as_sums(products: Array) -> Array:
    """From (plane, row, column) to (sum, unit)."""
    # The axes are: plane, half of the rows, g, eight columns, t, column of the pair.
    planes, _, columns = products.shape
    return products.reshape(planes, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, -1)


@primitive("mma_sync", whole_planes=True)
def _mma_sync(strand: Strand, sums: Place, a: Array, b: Array) -> None:
    require_full_planes(strand)
    scalar = strand.constant("T")
    columns = numbers(strand.of_active(b).reshape(2, -1, 8, 4).transpose(1, 2, 0, 3).reshape(-1, 8, 8), scalar)
    add_to(strand, sums, as_sums(rows_of_a(strand.of_active(a), scalar) @ columns.swapaxes(1, 2)))


@primitive("subtract_pairs")
def _subtract_pairs(strand: Strand, a: Array, b: Array) -> Array:
    pair = types.Line(strand.constant("T"), 2)
    halves = [arithmetic.apply("bitcast", pair, types.U32, [word]) for word in (a, b)]
    return arithmetic.apply("bitcast", types.U32, pair, [arithmetic.apply("sub", pair, pair, halves)])


@primitive("extreme_or_nan")
def _extreme_or_nan(strand: Strand, a: Array, b: Array) -> Array:
    extreme = arithmetic.per_lane("max" if strand.constant("is_largest") else "min", types.F32, a, b)
    return np.where(np.isnan(a) | np.isnan(b), np.float32("nan"), extreme)


def _words_of_rows(strand: Strand, place: Place, row: Array) -> tuple[Window, Array, Array]:
    """The cells of the rows that the units give, as (plane, matrix, row, byte), and the unit that moves each word."""
    require_full_planes(strand)
    tile, count = tile_at(strand, place), strand.constant("COUNT")
    addresses = tile.starts + strand.of_active(row).astype(np.int64) * tile.window.memory.data.itemsize
    is_unused = strand.of_active(strand.lanes) >= 8 * count
    strand.require(
        is_unused | tile.is_aligned(addresses, PIECE),
        lambda at: f"gives a misaligned row, at {tile.describe(addresses[at])}",
        "a row of a matrix starts at a multiple of 16 bytes",
    )
    strand.require(
        is_unused | ((tile.starts <= addresses) & (addresses + PIECE <= tile.ends)),
        lambda at: f"gives a row past its tile's end, at {tile.describe(addresses[at])}",
    )
    slots, used = strand.of_active(strand.slots), np.flatnonzero(~is_unused)
    if strand.operation == "store_matrices":
        is_first = is_unused.copy()
        is_first[used[np.unique((slots * tile.variable_bytes + addresses)[used], return_index=True)[1]]] = True
        strand.require(is_first, lambda at: f"gives the same row as another, at {tile.describe(addresses[at])}")
    cells = tile.cells(slots[used], addresses[used])
    units = np.repeat(strand.active.reshape(-1, 1, PLANE), count, 1).reshape(-1)
    if strand.constant("transposed"):
        units = _transposed(np.repeat(units, 2))
    # A cell that is wider than what a unit moves goes by the first of its units.
    return tile.window, cells, units[:: max(len(units) // len(cells), 1)]


def _transposed(halves: Array) -> Array:
    return halves.reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1)


def _turned(strand: Strand, data: Array) -> Array:
    return _transposed(data.view(np.uint16)) if strand.constant("transposed") else data


@primitive("load_matrices", whole_planes=True)
def _load_matrices(strand: Strand, words: Place, tile: Place, row: Array) -> None:
    window, cells, units = _words_of_rows(strand, tile, row)
    count, found = strand.constant("COUNT"), _turned(strand, strand.load(window, cells, units))
    note_matrix_load(strand, window, cells)
    by_unit = found.view(np.uint32).reshape(-1, count, PLANE).swapaxes(0, 1).reshape(count, -1)
    deliver(strand, words, by_unit)


@primitive("store_matrices", whole_planes=True)
def _store_matrices(strand: Strand, tile: Place, row: Array, words: Array) -> None:
    window, cells, units = _words_of_rows(strand, tile, row)
    data = strand.of_active(words).reshape(len(words), -1, PLANE).swapaxes(0, 1).flatten()
    strand.store(window, cells, _turned(strand, data).view(window.memory.data.dtype), units)
