"""Runs a launch, or an operation, through generated code.

A first call runs the function on symbols. Its trace is printed as Python, which then serves every call that passes the
same guards, whatever its shapes. A guard that fails leads to the trace that was made for what it saw, or to a new one.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from cubec.compiler.host import python_printer, tracing
from cubec.compiler.host.python_printer import Exit
from cubec.compiler.host.symbols import Trace
from cubec.runtime.arrays import pytorch
from cubec.runtime.devices import recording
from cubec.runtime.launch.reader import Arguments, Reader, UntraceableError

_MOST_KINDS, _MOST_PROGRAMS, _MOST_SIZES = 64, 1024, 4096
_OTHER_KIND, _NO_TRACE = object(), Exit((-1, None))

# Takes the arguments with symbols in them, and then as they were given. The two are one where nothing is traced.
Function = Callable[[Arguments, Arguments], Any]
Read = Callable[..., Any]


@dataclass
class _Program:
    # As `python_printer.compiled` gives it.
    plan: Callable[..., Any]
    exits: dict[Hashable, _Program] = field(default_factory=dict)


def _untraceable(_: Any) -> Exit:
    return _NO_TRACE


class Tracer:
    """Its `call` takes the arguments of the function.

    The function may depend on its arguments and on what it asks through `tracing.observe`, and on nothing else that can
    change. All that it does to memory or to a device goes through `tracing.effect`.
    """

    def __init__(self, function: Function, static: Container[int | str], listed: Container[int | str] = ()) -> None:
        self._function, self._static, self._listed = function, static, listed
        # The reader of the latest kind of call.
        self.call: Read = lambda *positional, **named: self._of_another_kind(Arguments(positional, named))
        # For each kind, the latest first: that reader, and one that only declines other kinds.
        self._kinds: list[tuple[Read, Read]] = []
        self._callers = WeakValueDictionary[int, Any]()

    def serve(self, caller: Any) -> None:
        """From now on, to call that `Traced` is to call this."""
        self._callers[id(caller)], caller.__call__ = caller, self.call

    def _of_another_kind(self, given: Arguments) -> Any:
        for kind in self._kinds:
            if kind[0] is not self.call and (result := kind[1](*given.positional, **given.named)) is not _OTHER_KIND:
                self._put_first(kind)
                return result
        return self._trace(given, None)

    def _put_first(self, kind: tuple[Read, Read]) -> None:
        self.call, self._kinds = kind[0], [kind, *[each for each in self._kinds if each is not kind][:_MOST_KINDS]]
        for caller in filter(None, map(operator.call, self._callers.valuerefs())):
            caller.__call__ = self.call

    @pytorch.outside_dynamo
    def _trace(self, given: Arguments, keep: Callable[[Reader, Any], None] | None, may_trace: bool = True) -> Any:
        """Without `keep`, the call is of a new kind."""
        if recording.current() or not may_trace:
            return self._untraced(given)
        trace = Trace()
        try:
            # The function has the words for what is nested too deeply, or cannot be hashed.
            reader = None
            with suppress(UntraceableError, RecursionError, TypeError), tracing.into(None):
                reader = Reader(trace, given, self._static, self._listed)
            if reader is None:
                return self._untraced(given)
            if keep is None:
                kind = _Kind(self._trace, reader, list(given.named))
                read, only = reader.compiled(kind.runs.get, kind.search, self._of_another_kind, lambda _: _OTHER_KIND)
                self._put_first((read, only))
                result = only(*given.positional, **given.named)
                return self._untraced(given) if result is _OTHER_KIND else result
            with tracing.into(trace):
                result = self._function(reader.arguments, given)
            if not trace.is_abandoned:
                keep(reader, python_printer.compiled(trace, result, reader.sizes, reader.varying))
            elif trace.is_never_repeatable:
                keep(reader, _untraceable)
            return tracing.example(result)
        finally:
            trace.close()

    def _untraced(self, given: Arguments) -> Any:
        with tracing.into(None):
            return self._function(given, given)


class Traced:
    """Its `__call__` is a slot that holds a tracer's reader. A method in between would be a twentieth of a launch."""

    __slots__ = ("__call__",)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(self, "__wrapped__", lambda *positional, **named: None))

    if TYPE_CHECKING:

        def __call__(self, /, *positional: Any, **named: Any) -> None: ...


class _Kind:
    """The programs for one kind of call."""

    def __init__(self, trace: Callable[..., Any], reader: Reader, names: list[str]) -> None:
        self._trace, self._static_count, self._names = trace, reader.static_count, names
        self._inputs = reader.sizes, reader.varying
        # The first program for each set of static arguments.
        self._roots: dict[Hashable, _Program] = {}
        self._count = 0
        # By key: the second stage of the program that last served it.
        self.runs: dict[Hashable, Callable[..., Any]] = {}

    def search(
        self, key: tuple[Any, ...], varying: tuple[Any, ...], positional: tuple[Any, ...], named: Mapping[str, Any]
    ) -> Any:
        programs, result = self._roots, key[: self._static_count]
        while program := programs.get(result):
            try:
                result = run = program.plan(key)
            except Exception:
                # Sizes come first, so a step can precede the guard on a scalar that would have ruled it out.
                result = run = Exit((0, None))
            if type(run) is not Exit and type(result := run(*varying)) is not Exit:
                if len(self.runs) >= _MOST_SIZES:
                    self.runs.clear()
                self.runs[key] = run
                return result
            programs = program.exits
        # A program takes its inputs in the order in which the kind's first call named them.
        given = Arguments(positional, {name: named[name] for name in self._names})
        return self._trace(given, partial(self._keep, programs, result), result is not _NO_TRACE)

    def _keep(self, programs: dict[Hashable, _Program], place: Hashable, reader: Reader, plan: Any) -> None:
        # A program that took other inputs than the kind reads would take one number for another.
        programs[place] = _Program(plan if (reader.sizes, reader.varying) == self._inputs else _untraceable)
        self._count += 1
        if self._count > _MOST_PROGRAMS:
            self._roots, self._count = {}, 0
