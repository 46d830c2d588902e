"""Records: the structs, tuples and arrays that a buffer holds, and where their scalars lie in its memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cubec.compiler import types
from cubec.compiler.types import Scalar, Type


class Placement(NamedTuple):
    """Of a value, in bytes. Its size is the step to the next one, where there are several."""

    size: int
    # From the start of the value that holds it.
    offset: int = 0
    # One for each field, or that of an array's first item.
    parts: tuple[Placement, ...] = ()


class Field(NamedTuple):
    """A scalar of a record, or all those at one place in the items of its arrays."""

    # Such as `.at.x` or `.bins[]`.
    path: str
    # A scalar or an atomic.
    type: Type
    offset: int
    # The step of the record, and then of each array around it.
    steps: tuple[int, ...]

    @property
    def alignment(self) -> int:
        """The widest pieces that it can be moved in. In a packed record they may be narrower than it is."""
        return math.gcd(types.size_of(self.type), self.offset, *self.steps)


def is_record(element: Type) -> bool:
    return isinstance(element, types.Struct | types.Tuple | types.Array)


def unstorable(type_: Type) -> Type | None:
    """The first part that keeps a record out of a buffer."""
    if is_record(type_):
        return next(filter(None, map(unstorable, type_.parts)), None) if type_.value_count else type_
    is_stored = isinstance(type_, Scalar | types.Atomic | types.Hole) and type_ not in types.USIZE.values()
    return None if is_stored else type_


def natural_alignment(type_: Type) -> int:
    return max((part.size for part in type_.walk() if isinstance(part, Scalar)), default=1)


@functools.lru_cache(maxsize=1024)
def aligned(type_: Type) -> Placement:
    """As C lays it out."""
    if isinstance(type_, types.Array):
        first = aligned(type_.element)
        return Placement(type_.length * first.size, parts=(first,))
    if not is_record(type_):
        return Placement(types.size_of(type_))
    parts, end = [], 0
    for item in type_.parts:
        parts.append(part := aligned(item)._replace(offset=end + -end % natural_alignment(item)))
        end = part.offset + part.size
    return Placement(end + -end % natural_alignment(type_), parts=tuple(parts))


def usual_placement(container: Type) -> Placement | None:
    """For a buffer or a tensor where no array says otherwise, as in an export."""
    return aligned(container.parts[0]) if is_record(container.parts[0]) else None


def names_of(type_: Type) -> tuple[str, ...]:
    """Of the fields of a struct or a tuple."""
    return type_.names if isinstance(type_, types.Struct) else tuple(map(str, range(len(type_.parts))))


def fields(record: Type, placement: Placement) -> Iterator[Field]:
    def within(type_: Type, placed: Placement, path: str, start: int, steps: tuple[int, ...]) -> Iterator[Field]:
        start += placed.offset
        if isinstance(type_, types.Array):
            yield from within(type_.element, placed.parts[0], f"{path}[]", start, (*steps, placed.parts[0].size))
        elif is_record(type_):
            for name, item, part in zip(names_of(type_), type_.parts, placed.parts, strict=True):
                yield from within(item, part, f"{path}.{name}", start, steps)
        else:
            yield Field(path, type_, start, steps)

    return within(record, placement, "", 0, (placement.size,))


@functools.lru_cache(maxsize=1024)
def pieces(record: Type, placement: Placement) -> tuple[int, int]:
    """The bytes in its narrowest access, and in its widest. A buffer starts at a multiple of the widest."""
    sizes = [each.alignment for each in fields(record, placement)]
    return min(sizes), max(sizes)


def opaque(size: int) -> Scalar:
    """The dtype of an array whose elements are only moved whole."""
    return Scalar(f"{size} bytes", "void", 8 * size)
