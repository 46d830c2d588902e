"""A user's candidates for one kernel: checked, and split into arguments and options."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cubec.compiler.errors import LaunchError, did_you_mean
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.arguments.conversion import described
from cubec.runtime.arguments.signature import Signature
from cubec.runtime.autotune import keys, store
from cubec.runtime.launch.options import Options

Candidates = Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Any]]
_TUNABLE_OPTIONS = ("line_size", "cube_dim", "stages", "units", "cubes", "plan")


class Form(NamedTuple):
    """One candidate."""

    given: dict[str, Any]
    stored: store.Candidate
    # Comptime values and generics.
    named: dict[str, Any]
    # With its options.
    kernel: Kernel


def listed(candidates: Candidates) -> list[dict[str, Any]]:
    """Lists of values by name become every combination, starting with the first value of each."""
    if isinstance(candidates, Mapping):
        for name, values in candidates.items():
            if isinstance(values, str | Mapping) or not np.iterable(values):
                raise LaunchError(f"`candidates` must have a list of values for `{name}`, not {described(values)}")
        candidates = [dict(zip(candidates, values, strict=True)) for values in itertools.product(*candidates.values())]
    found = list(candidates) if np.iterable(candidates) else [candidates]
    if not all(isinstance(each, Mapping) for each in found):
        raise LaunchError('`candidates` must be as in [{"tile": 8}, {"tile": 16}], or as in {"tile": [8, 16]}')
    if not found:
        raise LaunchError("`candidates` is empty")
    return [dict(each) for each in found]


def forms(candidates: list[dict[str, Any]], kernel: Kernel) -> dict[str, Form]:
    """By how they are stored, without repeats."""
    found: dict[str, Form] = {}
    signature = kernel._launcher.signature
    for given in candidates:
        named = {name: value for name, value in given.items() if name in (*signature.comptime, *signature.generics)}
        changes = {name: value for name, value in given.items() if name not in named}
        for name in changes:
            _require_option(name, signature, kernel._options)
        changed = kernel._options.changed(changes)
        if "cubes" in changes and not isinstance(changed.cubes, tuple | None):
            raise LaunchError("a candidate's `cubes` must be a number or up to three, not an array")
        try:
            # A file's name would outlast a change to it.
            values: dict[str, Any] = given | {"plan": changed.plan} if "plan" in changes else given
            stored = {name: value if type(value) in (int, bool) else keys.text(value) for name, value in values.items()}
            found.setdefault(store.spelled(stored), Form(given, stored, named, Kernel(kernel._launcher, changed)))
        except (ValueError, RecursionError):
            raise LaunchError(f"a candidate of `{signature.kernel.name}` has a value that is too large") from None
    return found


def _require_option(name: str, signature: Signature, options: Options) -> None:
    if name not in _TUNABLE_OPTIONS:
        known = [*sorted(signature.comptime), *signature.generics, *_TUNABLE_OPTIONS]
        advice = "declare it `comptime`" if name in signature.names else did_you_mean(str(name), known)
        advice = advice or f"a candidate may set {', '.join(known)}"
        raise LaunchError(f"`{name}` of `{signature.kernel.name}` cannot be tuned; {advice}")
    if getattr(options, name) is not None:
        raise LaunchError(f"`{name}` is given both to `using` and in a candidate")
