"""A kernel as Python calls it."""

from __future__ import annotations

import functools
from typing import Any, Self

from cubec.compiler.errors import Error
from cubec.compiler.targets import default_target
from cubec.runtime import parameters
from cubec.runtime.api.programs import MOST_RESTORED, Snapshot, restored, snapshot_of
from cubec.runtime.devices.base import Device
from cubec.runtime.devices.variant import Variant
from cubec.runtime.launch.launcher import Launcher
from cubec.runtime.launch.options import Options
from cubec.runtime.launch.tracer import Traced, Tracer

_MOST_CONFIGURATIONS = 256


def _with_counts(tracer: Tracer, counts: tuple[Any, ...], /, *positional: Any, **named: Any) -> None:
    tracer.call(*counts, *positional, **named)


class Kernel(Traced):
    """Call it with its arguments, by position or by name, and its generics by name."""

    def __init__(self, launcher: Launcher, options: Options) -> None:
        self._launcher, self._options = launcher, options
        tracer, counts = launcher.tracer(options), options.counts
        if counts:
            self.__call__ = functools.partial(_with_counts, tracer, counts)  # type: ignore[method-assign]
        else:
            tracer.serve(self)
        self._configured: dict[Options, Self] = {}
        self.name = self.__name__ = launcher.name

    def using(self, **changes: Any) -> Kernel:
        """The same kernel with other options: device, line_size, units, cubes, cube_dim, stream, debug, plan."""
        return self._with(self._options.changed(changes))

    def _with(self, options: Options) -> Self:
        if not (options.cubes is None or isinstance(options.cubes, tuple)):
            return self._sibling(options)
        if len(self._configured) >= _MOST_CONFIGURATIONS:
            self._configured.clear()
        # Kept, so that calling `using` in a loop costs little.
        return self._configured.get(options) or self._configured.setdefault(options, self._sibling(options))

    def _sibling(self, options: Options) -> Self:
        return type(self)(self._launcher, options)

    def emit(self, target: str, /, *positional: Any, **named: Any) -> str:
        """The source for these arguments. `target` is cuda, hip, wgsl or opencl, or as in `"cuda:sm_90a"`."""
        return self._variant(target, positional, named).generated.source

    def explain(self, target: str, /, *positional: Any, **named: Any) -> str:
        """What the compiler decided for the source that `emit` gives, as `cubec build --explain` prints it."""
        # Imported here, since it brings in all of the compiler for block kernels.
        from cubec.runtime.devices.ptxas import explained

        return explained(self._variant(target, positional, named).accepted)

    def _variant(self, target: str, positional: tuple[Any, ...], named: dict[str, Any]) -> Variant:
        if not isinstance(target, str):
            raise parameters.refusal("target", 'a name such as "cuda" or "cuda:sm_90a"', target)
        return self._launcher.variant(default_target(*target.split(":", 1)), positional, named, self._options)

    def _options_to_pickle(self) -> Options:
        if self._options.stream is not None:
            advice = "send it without, and call `.using(stream=...)` there"
            raise Error(f"`{self.name}` is set to a stream, which means nothing to another process; {advice}")
        return self._options

    def __reduce__(self) -> tuple[Any, ...]:
        launcher = self._launcher
        place = snapshot_of(launcher.program), launcher.lookup_name, launcher.default_device
        return _restore, (*place, self._options_to_pickle())

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<cubec kernel {self.name}({', '.join(self._launcher.signature.names)})>"


def _restore(snapshot: Snapshot, name: str, device: str | Device | None, options: Options) -> Kernel:
    return _kept(snapshot, name, device)._with(options)


@functools.lru_cache(maxsize=MOST_RESTORED)
def _kept(snapshot: Snapshot, name: str, device: str | Device | None) -> Kernel:
    program = restored(snapshot)
    return Kernel(Launcher(program, program.kernels[name], device), Options())
