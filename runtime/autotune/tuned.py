"""`cubec.autotune`: a kernel that finds its own fastest comptime values."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cubec.compiler.errors import LaunchError, counted, did_you_mean
from cubec.runtime.autotune import contest, keys, rehearsal, settings, store
from cubec.runtime.autotune.candidates import Candidates, Form, forms, listed
from cubec.runtime.devices.base import Device
from cubec.runtime.kernel import Kernel
from cubec.runtime.launcher import Launcher
from cubec.runtime.memory import OutOfMemoryError
from cubec.runtime.replay import Replays

_MOST_REMEMBERED = 256


class Rules(NamedTuple):
    """What `autotune` was given."""

    candidates: list[dict[str, Any]]
    reference: Callable[..., object] | None
    check: bool
    tolerance: float | None
    seconds: float | None
    sizes: tuple[str, ...]


def autotune(
    kernel: Kernel,
    candidates: Candidates,
    *,
    reference: Callable[..., object] | None = None,
    check: bool = True,
    tolerance: float | None = None,
    seconds: float | None = None,
    sizes: Sequence[str] | None = None,
) -> TunedKernel:
    """The kernel, with its fastest candidate for each device and size.

    A candidate sets comptime parameters, generics, `line_size`, `cube_dim`, `units` or `cubes`. Give a list of
    dictionaries, or a dictionary of lists for every combination. The first is the plain one: it runs whenever nothing
    has been measured, and the others must give its result, or that of `reference`. `tolerance` is relative, and for
    floats only. `seconds` is the time budget. `sizes` names the integer parameters that count as sizes.
    """
    if not isinstance(kernel, Kernel):
        raise LaunchError(f"`autotune` takes a kernel, such as `module.saxpy`, not a {type(kernel).__name__}")
    if reference is not None and not callable(reference):
        raise LaunchError(f"`reference` must be a kernel or a function, not a {type(reference).__name__}")
    if not check and (reference or tolerance is not None):
        raise LaunchError("with `check=False` nothing is compared, so `reference` and `tolerance` have no use")
    tolerance = None if tolerance is None else settings.amount("`tolerance`", tolerance)
    seconds = None if seconds is None else settings.amount("`seconds`", seconds)
    rules = Rules(listed(candidates), reference, bool(check), tolerance, seconds, _sizes(kernel._launcher, sizes))
    return TunedKernel(kernel, rules)


def _sizes(launcher: Launcher, stated: Sequence[str] | None) -> tuple[str, ...]:
    """By default, each `usize` and each integer that `#[launch]` counts with."""
    parameters = launcher.signature.function.parameters
    written = {each.name: each.type.span.text for each in parameters if not each.comptime}
    if stated is None:
        counting = re.findall(r"\w+", launcher.launch_attribute.extent.span.text) if launcher.launch_attribute else []
        integers = [name for name in counting if re.fullmatch(r"[iu]\d+", written.get(name, ""))]
        return tuple(name for name, type_ in written.items() if type_ == "usize" or name in integers)
    if isinstance(stated, str) or not isinstance(stated, Sequence):
        raise LaunchError(f"`sizes` must be a list of names, not {stated!r}")
    for name in stated:
        if name not in written or written[name].startswith("&"):
            advice = name not in written and did_you_mean(str(name), written)
            raise LaunchError(f"`{launcher.name}` has no run-time integer `{name}`" + f"; {advice}" * bool(advice))
    return tuple(stated)


class TunedKernel:
    """Call it like its kernel, without the values that are tuned."""

    def __init__(self, kernel: Kernel, rules: Rules) -> None:
        self.kernel, self._rules, self._launcher = kernel, rules, kernel._launcher
        self.name = self.__name__ = kernel.name
        signature = self._launcher.signature
        self._forms = forms(rules.candidates, signature, kernel._options)
        self._tuned_names = {name for form in self._forms.values() for name in form.named}
        self._sizes = [(signature.names.index(name), name) for name in rules.sizes]
        # Without paths, so that a result holds wherever the files lie.
        texts = [(module.name, module.source.text) for module in signature.program.user_modules]
        judging = rules.check, rules.tolerance, rules.reference is not None
        self._digest = store.digest([texts, self._launcher.lookup_name, list(self._forms), judging])[:16]
        self._configured: dict[Kernel, TunedKernel] = {}
        self._forget()

    def _forget(self) -> None:
        self._generation = settings.generation()
        self._orders: dict[tuple[Any, ...], list[Form]] = {}
        # A replay knows a call by its exact shapes, so a warm call needs no key of ours, but for its sizes.
        self._replays: dict[tuple[int, ...], Replays] = defaultdict(
            partial(Replays, self._launcher.signature.names, self.kernel._options)
        )

    def __call__(self, /, *positional: Any, **named: Any) -> None:
        if self._generation != settings.current_generation:
            self._forget()
        replays = self._replays[self._buckets(positional, named) if self._sizes else ()]
        if not replays.attempt(positional, named):
            self._launch(positional, named, replays)

    def _buckets(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[int, ...]:
        count = len(positional)
        return tuple([keys.size_bucket(positional[at] if at < count else named.get(name)) for at, name in self._sizes])

    def _launch(self, positional: tuple[Any, ...], named: Mapping[str, Any], replays: Replays) -> None:
        """The best candidate may refuse another size of its bucket. Nothing has run then, so the next one is tried."""
        order, is_settled = self._order(positional, named)
        refusals = []
        for form in order.copy():
            try:
                device, planned = self._launcher.launch(positional, {**named, **form.named}, form.options)
            except contest.REFUSALS as error:
                refusals.append(error)
                if not isinstance(error, LaunchError):
                    # The compiler refused it, and would take as long to do so each time.
                    order[:] = sorted(order, key=lambda each: each is form)
                continue
            if is_settled:
                replays.record(positional, named, device, planned)
            return
        raise refusals[0]

    def _order(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[list[Form], bool]:
        """The candidates to try, best first, and whether later calls should keep to that."""
        signature, options, plain = self._launcher.signature, self.kernel._options, list(self._forms.values())
        if clash := self._tuned_names.intersection([*signature.names[: len(positional)], *named]):
            raise LaunchError(f"`{min(clash)}` of `{self.name}` is tuned, so a call cannot give it")
        every = signature.by_name(positional, {**named, **dict.fromkeys(self._tuned_names)})
        arguments = {name: value for name, value in every.items() if name not in self._tuned_names}
        given, _ = signature.adapt(arguments, options.stream)
        device = self._launcher._device(given, options)
        key = self._digest, *keys.of_call(signature, given, self._rules.sizes, options)
        if order := self._orders.get((device, key)):
            return order, True
        subject = keys.subject(self.name, device, key)
        result = store.find(subject)
        if result is None and settings.mode() != "off" and (len(plain) > 1 or self._rules.reference):
            device.check_process()
            if settings.is_capturing(device, options.stream):
                return plain, False
            # Without room for the copies, there may still be room for the work itself.
            with contest.LOCK, suppress(OutOfMemoryError):
                result = store.find(subject) or self._measure(subject, device, arguments, len(positional))
                if result is None:
                    return plain, False
        trials = [trial for trial in result.trials if trial.outcome != store.DIFFERS] if result else []
        ranked = [form for trial in trials if (form := self._forms.get(store.spelled(trial.candidate)))]
        if len(self._orders) >= _MOST_REMEMBERED:
            self._orders.clear()
        return self._orders.setdefault((device, key), ranked or plain), True

    def _measure(
        self, subject: keys.Subject, device: Device, arguments: dict[str, Any], count: int
    ) -> store.Result | None:
        """None if the call has nothing to do."""
        rules, candidates = self._rules, list(self._forms.values())
        stage = rehearsal.prepare(self._launcher, device, candidates, arguments, count)
        if stage is None:
            return None
        rivals = [contest.Rival(form.stored, stage.launch_of(form)) for form in candidates]
        reference = stage.reference(rules.reference) if rules.reference else None
        limits = rules.check, rules.tolerance, rules.seconds
        return contest.Contest(subject, stage.scratch, rivals, reference, *limits).hold()

    def tune(self, /, *positional: Any, **named: Any) -> dict[str, Any]:
        """The best candidate for these arguments, measured now if a call would measure it. They are not written."""
        if self._generation != settings.current_generation:
            self._forget()
        return dict(self._order(positional, named)[0][0].given)

    def using(self, **changes: Any) -> TunedKernel:
        """The same tuned kernel with other options, as for a kernel."""
        kernel = self.kernel.using(**changes)
        if len(self._configured) >= _MOST_REMEMBERED:
            self._configured.clear()
        return self._configured.get(kernel) or self._configured.setdefault(kernel, TunedKernel(kernel, self._rules))

    def __reduce__(self) -> tuple[Any, ...]:
        return TunedKernel, (self.kernel, self._rules)

    def __repr__(self) -> str:
        return f"<cubec tuned kernel {self.name}: {counted(len(self._forms), 'candidate')}>"
