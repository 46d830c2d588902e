"""Why a plan or an operand cannot be made."""

from __future__ import annotations

import operator
from collections.abc import Collection
from enum import StrEnum
from typing import Any

from cubec.compiler.errors import LaunchError, did_you_mean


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
    try:
        if not isinstance(value, bool) and lowest <= operator.index(value) <= highest:
            return operator.index(value)
    except TypeError:
        pass
    span = f"from {lowest} up" if highest == 2**62 else f"from {lowest} to {highest}"
    raise Refusal(Reason.BAD_VALUE, f"{what} must be a whole number {span}, not {value!r}")


def one_of(what: str, value: Any, known: Collection[str], reason: Reason = Reason.BAD_VALUE) -> str:
    if isinstance(value, str) and value in known:
        return value
    advice = did_you_mean(str(value), known) or f"use one of {', '.join(known)}"
    raise Refusal(reason, f"{what} cannot be {value!r}; {advice}")
