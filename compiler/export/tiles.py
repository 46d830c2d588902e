"""What an export asks of a written plan, whose rules lie in the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from cubec.compiler import pipeline
from cubec.compiler.host.arrays import Strided
from cubec.compiler.host.tracing import Message

# It has what to say if it fails.
Condition = tuple[bool, Message]


class BoundTile(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    labels: tuple[str, ...]
    # Those of its space, in the order of `specialisation.leaves`.
    scalars: list[Any]
    # Where all of these hold, the code that was compiled for the exemplar is right for this array too.
    conditions: list[Condition]


class Tiles(Protocol):
    """A kernel's tiles, as one variant was compiled for them."""

    @property
    def ranks(self) -> Mapping[str, int]:
        """Of the array that a caller passes for each. An unbound one has none."""

    def bound(self, arrays: Mapping[str, Strided]) -> Mapping[str, BoundTile]:
        """Refuses arrays whose shapes suit no variant."""


class Stated(NamedTuple):
    """A kernel as the command line describes it."""

    accepted: pipeline.Accepted
    tiles: Tiles | None = None
