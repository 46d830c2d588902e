"""When to tune and for how long. What `configure` has set comes before the environment."""

from __future__ import annotations

import inspect
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from cubec.compiler.errors import Error, advice_for
from cubec.runtime.devices import recording
from cubec.runtime.devices.base import Device
from cubec.runtime.parameters import refusal, shown

MODES = ("off", "on", "all")
DEFAULT_SECONDS = 20.0

_stated: dict[str, Any] = dict.fromkeys(("mode", "seconds", "progress", "clock"))
_generations = itertools.count(1)
current_generation = 0


def generation() -> int:
    """Changes whenever this process changes a setting or the stored results, so that cached plans can be dropped."""
    return current_generation


def note_change() -> None:
    global current_generation
    current_generation = next(_generations)


def configure(*positional: Any, **changes: Any) -> dict[str, Any]:
    """Sets `mode`, `seconds`, `progress` or `clock`; None is the default. Gives the settings that undo the change."""
    if positional:
        raise Error('`configure` takes its settings by name, as in `configure(mode="off")`')
    for name, value in changes.items():
        if name not in _stated:
            raise Error(f"tuning has no setting `{name}`; {advice_for(name, _stated, 'it takes')}")
        if value is None:
            continue
        if name == "mode":
            _checked_mode("`mode`", value)
        elif name == "seconds":
            amount("`seconds`", value)
        elif not (callable(value) if name == "clock" else isinstance(value, bool)):
            raise refusal(name, "a function" if name == "clock" else "True or False", value)
    earlier = {name: _stated[name] for name in changes}
    _stated.update(changes)
    note_change()
    return earlier


def _checked_mode(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in MODES:
        raise Error(f"{name} must be off, on or all, not {shown(value)}")
    return value


def amount(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and float(value) >= 0:
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise Error(f"{name} must be a number from 0 up, not {shown(value)}")


def mode() -> str:
    return _checked_mode("CUBEC_AUTOTUNE", _stated["mode"] or os.environ.get("CUBEC_AUTOTUNE") or "on")


def seconds() -> float:
    from_environment = os.environ.get("CUBEC_AUTOTUNE_SECONDS") or DEFAULT_SECONDS
    return amount("CUBEC_AUTOTUNE_SECONDS", from_environment if _stated["seconds"] is None else _stated["seconds"])


def shows_progress() -> bool:
    return _stated["progress"] is not False


def clock() -> Callable[[], float]:
    if (stated := _stated["clock"]) is None:
        return time.perf_counter

    def checked() -> float:
        try:
            return float(stated())
        except (TypeError, ValueError) as error:
            raise Error(f"`clock` must take no arguments and give the time in seconds: {error}") from error

    return checked


def require_takes(name: str, function: Callable[..., object], /, *positional: Any, **named: Any) -> None:
    try:
        inspect.signature(function).bind(*positional, **named)
    except TypeError as error:
        raise Error(f"{name} cannot take the call's arguments: {error}") from None
    except ValueError:
        # Some built-in functions do not tell what they take.
        return


def library_tunes() -> bool:
    """Whether the library's operations measure their candidates. By default they take a good guess."""
    return mode() == "all"


def is_capturing(device: Device, stream: int | None) -> bool:
    """Whether launches are kept for later, in a graph or a recording, so that nothing can be measured."""
    device.check_process()
    return bool(recording.current()) or device.is_capturing(stream) or device.is_capturing(device.current_stream())
