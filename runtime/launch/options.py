"""The options of `.using(...)`."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.errors import LaunchError, advice_for
from cubec.runtime import devices
from cubec.runtime.arguments.tile import written
from cubec.runtime.arrays.libraries import region_of
from cubec.runtime.devices.base import Device
from cubec.runtime.parameters import flag, refusal, stream


class Options(NamedTuple):
    device: Device | None = None
    line_size: int | None = None
    units: int | None = None
    # Three counts, or an array that holds them.
    cubes: Any = None
    cube_dim: tuple[int, int, int] | None = None
    stream: int | None = None
    debug: bool = False
    line_information: bool = False
    stages: int | None = None
    plan: written.WrittenPlan | None = None

    @property
    def counts(self) -> tuple[Any, ...]:
        """The numbers or the array that `units` or `cubes` gives."""
        given = self.cubes if self.units is None else self.units
        return () if given is None else given if isinstance(given, tuple) else (given,)

    def with_counts(self, counts: tuple[Any, ...]) -> Options:
        given: Any = counts[0] if len(counts) == 1 else counts or None
        return self._replace(cubes=given) if self.units is None else self._replace(units=given)

    def changed(self, changes: dict[str, Any]) -> Options:
        for name in changes:
            if name not in self._fields:
                raise LaunchError(f"`using` has no option `{name}`; {advice_for(name, self._fields, 'it takes')}")
        options = self._replace(**{name: _checked(name, value) for name, value in changes.items()})
        if options.units is not None and options.cubes is not None:
            raise LaunchError("give `units` or `cubes`, not both")
        return options


def _count(name: str, value: Any, lowest: int = 0) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and lowest <= operator.index(value) < 2**64:
            return operator.index(value)
    raise refusal(name, f"a whole number from {lowest} up", value)


def _triple(name: str, value: Any, lowest: int) -> tuple[int, ...]:
    counts = value if isinstance(value, tuple | list) else [value]
    if not 1 <= len(counts) <= 3:
        raise refusal(name, "a number or up to three", value)
    return (*(_count(name, count, lowest) for count in counts), 1, 1)[:3]


def _checked(name: str, value: Any) -> Any:
    if name in ("debug", "line_information"):
        return value is not None and flag(name, value)
    if value is None:
        return None
    if name == "device":
        return devices.device(value)
    if name == "plan":
        return written.load(value)
    if name == "line_size" and _count(name, value) not in types.LINE_SIZES:
        raise refusal(name, "1, 2, 4, 8 or 16", value)
    if name == "stages":
        return _count(name, value, 1)
    if name == "stream":
        return stream(value)
    if name == "cubes" and (region := region_of(value, name, None)):
        if region.dtype is not types.U32 or region.shape != (3,):
            raise LaunchError(f"`cubes` must hold three u32, not {region.dtype} of shape {region.shape}")
        return value
    return _triple(name, value, int(name == "cube_dim")) if name in ("cubes", "cube_dim") else _count(name, value)
