"""wgmma. The sums change at once, and their registers are watched until a wait hands them back."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from cubec.runtime.interpreter.batch import Site, Steps
from cubec.runtime.interpreter.matrices import added
from cubec.runtime.interpreter.nvidia import fences
from cubec.runtime.interpreter.nvidia.fragments import as_sums, numbers, rows_of_a
from cubec.runtime.interpreter.nvidia.groups import GROUP, group_of, together
from cubec.runtime.interpreter.nvidia.tiles import PIECE, PLANE, Tile, swizzled, tile_at
from cubec.runtime.interpreter.places import Place, Register, read
from cubec.runtime.interpreter.primitives import primitive
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, each_leaf, spread

_ROWS = 64
_K_BYTES = 32


class _Watch:
    """For each scalar of one plane's register. Batches count from 1, and 0 is none."""

    def __init__(self, register: Register) -> None:
        self.shape = register.shape
        # The batch that writes it as a sum, and the one that reads it as `a`.
        self.writer, self.reader = np.zeros((2, prod(self.shape)), np.int64)
        # Whether `fence_sums` has had it since the last ordinary access.
        self.is_fenced = np.zeros(len(self.writer), np.bool_)
        # The number of the first fence that comes after its last ordinary write.
        self.needed_fence = np.zeros(len(self.writer), np.int64)
        self.users: dict[int, Site] = {}

    def part(self, strand: Strand, place: Place) -> Array:
        """The scalars that some active unit reaches."""
        offsets = place.offset
        if len(offsets) > 1 or place.guard is not None:
            offsets = np.unique(spread(offsets, strand.size)[strand.chosen(place.guard)])
        count = prod(self.shape[place.depth :])
        length = count if place.length is None else count * int(place.length.max())
        return np.asarray(offsets[:, None] * count + np.arange(length)).reshape(-1)

    def notice(self, strand: Strand, place: Place, is_write: bool) -> None:
        part, group = self.part(strand, place), group_of(strand)
        if batch := self.writer[part].max(initial=0):
            problem = f"{'writes' if is_write else 'reads'} the sums of a pending wgmma"
            raise self._fault(strand, batch, problem, "call `commit()`, and then `wait` with these sums")
        self.is_fenced[part] = False
        if is_write:
            self.needed_fence[part] = group.fences + 1
            if (batch := self.reader[part].max(initial=0)) > group.done:
                problem = "writes registers that a pending wgmma reads"
                raise self._fault(strand, batch, problem, "wait for its batch first")

    def _fault(self, strand: Strand, batch: int, problem: str, help: str) -> Exception:
        return strand.site.fault(f"{strand.name()} {problem}", help, ("the wgmma starts here", self.users[batch]))


def _watched(strand: Strand, place: Place) -> list[tuple[_Watch, Array]]:
    found = []

    def leaf(store: Any) -> None:
        if isinstance(store, Register):
            store.watch = watch = store.watch if isinstance(store.watch, _Watch) else _Watch(store)
            found.append((watch, watch.part(strand, place)))

    each_leaf(leaf, place.store)
    return found


@primitive("fence_sums", apart=True, whole_planes=True)
def _fence(strand: Strand, sums: Place) -> Steps:
    def finish(units: Array, offers: list[None]) -> None:
        group_of(strand).fences += 1

    yield from together(strand, finish)
    for watch, part in _watched(strand, sums):
        watch.is_fenced[part] = True


@primitive("commit", apart=True, whole_planes=True)
def _commit(strand: Strand) -> Steps:
    group = group_of(strand)
    yield from together(strand, lambda *_: group.batches.append(strand.order.progress(group.agent)))


@primitive("wait", "wait_for_batches", apart=True, whole_planes=True)
def _wait(strand: Strand, sums: Place | None = None) -> Steps:
    """A batch is done when all four planes' parts are, so one unit may then arrive for its group."""
    group = group_of(strand)

    def finish(units: Array, offers: list[None]) -> None:
        if (done := len(group.batches) - strand.constant("pending")) > group.done:
            group.done = done
            strand.order.acquire(units, group.batches[done - 1])

    yield from together(strand, finish)
    fences.end_matrix_loads(strand)
    for watch, part in _watched(strand, sums) if sums else ():
        watch.writer[part[watch.writer[part] <= group.done]] = 0


class _Operand(NamedTuple):
    tile: Tile
    k_major: bool
    swizzle: int
    column_bytes: int


def _addresses(operand: _Operand, start: int, extent: int) -> Array:
    """Of each 16 bytes before the swizzle, as (row, piece of k), or as (k, piece of the other axis)."""
    if operand.k_major:
        step = operand.column_bytes if operand.swizzle == PIECE else PIECE
        return start + np.arange(extent)[:, None] * operand.swizzle + np.arange(_K_BYTES // PIECE) * step
    column, within = np.divmod(np.arange(0, 2 * extent, PIECE), operand.swizzle)
    return np.asarray(
        start + np.arange(_K_BYTES // 2)[:, None] * operand.swizzle + column * operand.column_bytes + within
    )


def _matrix(strand: Strand, name: str, parts: list[_Operand], extent: int, units: Array) -> Array:
    """An operand in shared memory, as (row or column, k)."""
    operand, site, scalar = parts[0], strand.site, strand.constant("V")
    tile, swizzle, starts = operand.tile, operand.swizzle, np.concatenate([part.tile.starts for part in parts])
    start, period = int(starts[0]), 8 * swizzle
    if (starts != start).any():
        other = tile.describe(starts[(starts != start).argmax()])
        message = f"the units of a group give different slices for `{name}`: at {tile.describe(start)}, and at {other}"
        raise site.fault(message, "each gives the whole operand, and not its plane's rows")
    width = min(_K_BYTES if operand.k_major else 2 * extent, swizzle)
    if start % PIECE or start % period + width > swizzle or not tile.is_aligned(np.array(0), period):
        raise site.fault(
            f"`{name}` is misaligned, at {tile.describe(start)}",
            f"its first {width} bytes start at a multiple of 16, within the first {swizzle} of an aligned {period}",
        )
    if (_K_BYTES if operand.k_major else 2 * extent) > swizzle and operand.column_bytes % period:
        raise site.fault(f"the columns of `{name}` are misaligned: {operand.column_bytes} is no multiple of {period}")
    addresses = swizzled(_addresses(operand, start, extent), swizzle)
    if addresses.max() + PIECE > tile.variable_bytes:
        raise site.fault(f"`{name}` starts at {tile.describe(start)}, and reaches past its end")
    cells = tile.cells(int(strand.slots[0]), addresses)
    fences.touch(strand, "read", tile.window, cells, units, group_of(strand).agent)
    matrix = numbers(tile.window.memory.data[cells].reshape(len(addresses), -1), scalar)
    return matrix if operand.k_major else matrix.T


def _operand(strand: Strand, name: str, place: Place) -> _Operand:
    operand = _Operand(tile_at(strand, place), *strand.constant(f"{name}_form"))
    if operand.swizzle not in (16, 32, 64, 128):
        raise strand.site.fault(f"`{name}` needs a swizzle of 16, 32, 64 or 128 bytes, not {operand.swizzle}")
    return operand


def _a_from_registers(strand: Strand, a: Place) -> Array:
    group, site = group_of(strand), strand.site
    watched = _watched(strand, a)
    words: Array = strand.of_active(read(strand, a))
    for watch, part in watched:
        if watch.needed_fence[part].max(initial=0) > group.fences:
            raise site.fault("`a` is written after the last `fence_sums`", "call `fence_sums` just before the wgmma")
        watch.reader[part], watch.users[len(group.batches) + 1] = len(group.batches) + 1, site
    return words


def _claim(strand: Strand, sums: Place) -> Array:
    """The sums, to change in place."""
    site, batch, offset = strand.site, len(group_of(strand).batches) + 1, int(sums.offset[0])
    is_inside = sums.guard is None or sums.guard.all()
    if not (isinstance(sums.store, Register) and is_inside and (sums.offset == offset).all()):
        raise site.fault("the sums of a wgmma must be the same local array for every unit")
    ((watch, part),) = _watched(strand, sums)
    if not watch.is_fenced[part].all():
        raise site.fault(
            "this wgmma has no `fence_sums` since other code last touched its sums",
            "call `fence_sums` with these sums, just before the first wgmma of a batch",
        )
    watch.writer[part], watch.users[batch] = batch, site
    return np.asarray(sums.store.own_rows(sums.depth, PLANE)[offset])


@primitive("wgmma", apart=True, whole_planes=True)
@primitive("wgmma_from_registers", apart=True, whole_planes=True, by_place=(1,))
def _wgmma(strand: Strand, sums: Place, a: Place, b: Place, accumulate: Array) -> Steps:
    own_a = _operand(strand, "a", a) if strand.operation == "wgmma" else _a_from_registers(strand, a)

    def multiply(units: Array, offers: list[tuple[Any, _Operand]]) -> Array:
        lefts, rights = (list(each) for each in zip(*offers, strict=True))
        if isinstance(own_a, _Operand):
            left = _matrix(strand, "a", lefts, _ROWS, units)
        else:
            left = rows_of_a(np.concatenate(lefts, 1), strand.constant("V")).reshape(_ROWS, -1)
        right = _matrix(strand, "b", rights, 2 * strand.constant("COUNT"), units)
        return as_sums((left @ right.T).reshape(GROUP // PLANE, -1, len(right)))

    products = yield from together(strand, multiply, (own_a, _operand(strand, "b", b)))
    own, first = _claim(strand, sums), int(strand.position("UNIT_POS")[0]) % GROUP
    own[...] = added(np.where(accumulate, own, own.dtype.type(0)), products[:, first : first + PLANE])
