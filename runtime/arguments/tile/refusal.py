"""Why a plan or an operand cannot be made."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from contextlib import suppress
from enum import StrEnum
from typing import Any

from cubec.compiler.errors import LaunchError, advice_for
from cubec.runtime import parameters
from cubec.runtime.arguments.conversion import described

# More than any list of axes or dimensions may have.
_LONGEST_LIST = 100


class Reason(StrEnum):
    """Each equals its text, so `refusal.reason == "width"` works too."""

    BAD_VALUE = "bad value"
    UNKNOWN_AXIS = "unknown axis"
    LEVEL_ORDER = "level order"
    GRID_LIMIT = "grid limit"
    CUBE_LIMIT = "cube limit"
    STAGE_LIMIT = "stage limit"
    STRIDE_ORDER_OF_STATED_LAYOUT = "stride order of a stated layout"
    PROJECTION_WITH_LABELS = "projection with labels"
    PROJECTION_OF_TILED = "projection of tiled storage"
    PROJECTION_RANK = "projection rank"
    TOO_MANY_LABELS = "too many labels"
    UNLABELLED = "unlabelled dimensions"
    EXTENT = "extent"
    WIDTH = "width"
    PACKING = "packing"
    DELIVERY = "delivery"
    DEVICE = "device"
    NO_MEMORY = "no memory"
    BUFFER_KIND = "buffer kind"
    BUFFER_SIZE = "buffer size"
    BUFFER_ALIGNMENT = "buffer alignment"


class Refusal(LaunchError):
    """Its message names the operand, the cause and the way out, and `reason` says which kind it is."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, str(self))


def whole_number(what: str, value: Any, lowest: int, highest: int = 2**62) -> int:
    """A symbol stays one."""
    if parameters.is_whole(value) and lowest <= (number := parameters.whole(value)) <= highest:
        return number
    is_open = highest == 2**62 and not (parameters.is_whole(value) and parameters.whole(value) > highest)
    span = f"from {lowest} up" if is_open else f"from {lowest} to {highest}"
    raise Refusal(Reason.BAD_VALUE, f"{what} must be a whole number {span}, not {described(value)}")


def one_of(what: str, value: Any, known: Collection[str], reason: Reason = Reason.BAD_VALUE) -> str:
    if not (isinstance(value, str) and value in known):
        raise Refusal(reason, f"{what} cannot be {described(value)}; {advice_for(value, known)}")
    return str(value)


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Refusal(Reason.BAD_VALUE, f"{what} must be a string, not {described(value)}")
    return value


def listed(what: str, value: Any) -> tuple[Any, ...]:
    """A set will not do, since the order counts."""
    with suppress(TypeError, ValueError, RuntimeError):
        items = tuple(itertools.islice(value, _LONGEST_LIST))
        if len(items) < _LONGEST_LIST and not isinstance(value, set | frozenset):
            return items
    raise Refusal(Reason.BAD_VALUE, f"{what} must be a short list, not {described(value)}")


def require_named(unnamed: tuple[Any, ...], example: str) -> None:
    if unnamed:
        raise Refusal(Reason.BAD_VALUE, f"{described(unnamed[0])} has no axis name; write it as in `{example}`")
