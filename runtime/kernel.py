"""A kernel as Python calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cubec.compiler.targets import default_target
from cubec.runtime.launcher import Launcher
from cubec.runtime.options import Options
from cubec.runtime.replay import Replays

_MOST_CONFIGURATIONS = 256


class Kernel:
    """Call it with its arguments, by position or by name, and its generics by name."""

    def __init__(self, launcher: Launcher, options: Options) -> None:
        self._launcher, self._options = launcher, options
        self._replays = Replays(launcher.signature.names, options)
        self._configured: dict[Options, Kernel] = {}
        self.name = self.__name__ = launcher.name

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        if not self._replays.attempt(positional, named):
            self.launch_for_repeats(positional, named)

    def launch_for_repeats(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Callable[..., bool] | None:
        """For the library's operations, which key their calls themselves: see `Replays.record`."""
        device, planned = self._launcher.launch(tuple(positional), named, self._options)
        return self._replays.record(tuple(positional), named, device, planned)

    def using(self, **changes: Any) -> Kernel:
        """The same kernel with other options: device, line_size, units, cubes, cube_dim, stream, debug."""
        options = self._options.changed(changes)
        if not (options.cubes is None or isinstance(options.cubes, tuple)):
            return Kernel(self._launcher, options)
        if len(self._configured) >= _MOST_CONFIGURATIONS:
            self._configured.clear()
        # Kept, so that calling `using` in a loop still finds the recorded launches.
        return self._configured.get(options) or self._configured.setdefault(options, Kernel(self._launcher, options))

    def emit(self, target: str, /, *positional: Any, **named: Any) -> str:
        """The source for these arguments. `target` is cuda, hip, wgsl or opencl, or as in `"cuda:sm_90a"`."""
        name, _, arch = str(target).partition(":")
        return self._launcher.emit(default_target(name, arch or None), positional, named, self._options)

    def __repr__(self) -> str:
        return f"<cubec kernel {self.name}({', '.join(self._launcher.signature.names)})>"
