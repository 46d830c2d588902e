"""`cubec.autotune`: a kernel that finds its own fastest comptime values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cubec.compiler.errors import Error, LaunchError, counted, did_you_mean
from cubec.compiler.host import tracing
from cubec.runtime import parameters
from cubec.runtime.api.kernel import Kernel
from cubec.runtime.arrays import pytorch
from cubec.runtime.autotune import benchmark, counting, divisibility, dry_run, keys, settings, store
from cubec.runtime.autotune.candidates import Candidates, forms, listed
from cubec.runtime.autotune.selection import Selection
from cubec.runtime.devices.base import Device
from cubec.runtime.launch.launcher import Launcher
from cubec.runtime.launch.reader import Arguments
from cubec.runtime.launch.tracer import Traced, Tracer

_MOST_REMEMBERED = 256


class Rules(NamedTuple):
    """What `autotune` was given."""

    candidates: list[dict[str, Any]]
    reference: Callable[..., object] | None
    check: bool
    tolerance: float | None
    seconds: float | None
    sizes: tuple[str, ...]


class UncheckedError(LaunchError):
    """Only the reference is known to be right for a call."""


class _Call(NamedTuple):
    device: Device
    arguments: Arguments
    key: tuple[str, ...]
    size_class: tuple[int, ...]
    # Of the candidates that have been tried.
    refusals: list[Error]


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

    A candidate sets comptime parameters, generics, `line_size`, `cube_dim`, `stages`, `units`, `cubes` or `plan`. Give
    a list of dictionaries, or a dictionary of lists for every combination. The first is the plain one: it runs whenever
    nothing has been measured, and the others must give its result, or that of `reference`. `tolerance` is relative, and
    for floats only. `seconds` is the time budget. `sizes` names the integer parameters that count as sizes.
    """
    if not isinstance(kernel, Kernel):
        raise LaunchError(f"`autotune` takes a kernel, such as `module.saxpy`, not a {type(kernel).__name__}")
    if reference is not None and not callable(reference):
        raise parameters.refusal("reference", "a kernel or a function", reference)
    check = parameters.flag("check", check)
    if not check and (reference is not None or tolerance is not None):
        raise LaunchError("with `check=False` nothing is compared, so `reference` and `tolerance` have no use")
    tolerance = None if tolerance is None else settings.amount("`tolerance`", tolerance)
    seconds = None if seconds is None else settings.amount("`seconds`", seconds)
    rules = Rules(listed(candidates), reference, check, tolerance, seconds, _sizes(kernel._launcher, sizes))
    return TunedKernel(kernel, rules)


def _sizes(launcher: Launcher, stated: Sequence[str] | None) -> tuple[str, ...]:
    """By default, each `usize` and each integer that `#[launch]` counts with."""
    written = {each.name: each.type.span.text for each in launcher.signature.function.parameters if not each.comptime}
    if stated is None:
        counting = re.findall(r"\w+", launcher.launch_attribute.extent.span.text) if launcher.launch_attribute else []
        integers = [name for name in counting if re.fullmatch(r"[iu]\d+", written.get(name, ""))]
        return tuple(name for name, type_ in written.items() if type_ == "usize" or name in integers)
    if isinstance(stated, str) or not isinstance(stated, Sequence):
        raise parameters.refusal("sizes", "a list of names", stated)
    for name in stated:
        if not isinstance(name, str) or written.get(name, "&").startswith("&"):
            advice = str(name) not in written and did_you_mean(str(name), written)
            raise LaunchError(f"`{launcher.name}` has no run-time integer `{name}`" + f"; {advice}" * bool(advice))
    return tuple(stated)


class TunedKernel(Traced):
    """Call it like its kernel, without the values that are tuned."""

    def __init__(self, kernel: Kernel, rules: Rules) -> None:
        self.kernel, self._rules, self._launcher = kernel, rules, kernel._launcher
        self.name = self.__name__ = kernel.name
        signature = self._launcher.signature
        self._forms = forms(rules.candidates, kernel)
        self._tuned_names = {name for form in self._forms.values() for name in form.named}
        self._counts = set(counting.parameters(signature, rules.sizes))
        self._base = divisibility.base(rules.candidates)
        # A count such as `(x.len() - 2) / each` has other factors than any size.
        attribute = self._launcher.launch_attribute
        self._has_offset = bool(attribute and re.search("[-+]", attribute.extent.span.text))
        # Without paths, so that a result holds wherever the files lie.
        texts = [(module.name, module.source.text) for module in signature.program.user_modules]
        self._has_reference = rules.reference is not None
        checking = rules.check, rules.tolerance, self._has_reference
        self._digest = store.digest([texts, self._launcher.lookup_name, list(self._forms), checking])[:16]
        self._configured = lru_cache(_MOST_REMEMBERED)(partial(TunedKernel, rules=rules))
        Tracer(self._launch, self._launcher.static()).serve(self)
        self._forget()

    def _forget(self) -> None:
        self._generation = settings.generation()
        # The candidates that the compiler refused. Asking again is slow, so they are tried last.
        self._refused: dict[tuple[Any, ...], set[str]] = {}

    def _launch(self, traced: Arguments, given: Arguments) -> None:
        """A candidate may refuse another size of its class. Nothing has run then, so the next one is tried."""
        call, guarded_refusals = self._call(traced, given), 0
        names = self._best_first(call)
        while True:
            try:
                with tracing.into(None):
                    name, is_settled = next(names)
            except UncheckedError:
                if not isinstance(reference := self._rules.reference, Kernel):
                    raise
                tracing.abandon()
                return reference.using(stream=self.kernel._options.stream)(*given.positional, **given.named)
            # A refusal in a dry run leaves no guard in the trace, so the trace would not hold for other calls.
            if not is_settled or len(call.refusals) > guarded_refusals:
                tracing.abandon()
            form = self._forms[name]
            try:
                return self._launcher.launch(traced.positional, {**traced.named, **form.named}, form.kernel._options)
            except benchmark.REFUSALS as error:
                guarded_refusals += 1
                self._note_refusal(call, name, error)

    def _call(self, traced: Arguments, given: Arguments) -> _Call:
        if self._generation != tracing.pinned(tracing.observe(getattr, settings, "current_generation")):
            self._forget()
        signature, options = self._launcher.signature, self.kernel._options
        if clash := self._tuned_names.intersection([*signature.names[: len(given.positional)], *given.named]):
            raise LaunchError(f"`{min(clash)}` of `{self.name}` is tuned, so a call cannot give it")
        named, plain_form = {**traced.named, **dict.fromkeys(self._tuned_names)}, next(iter(self._forms.values()))
        every = self._launcher.by_name(traced.positional, named, plain_form.kernel._options)
        untuned = {name: value for name, value in every.items() if name not in self._tuned_names}
        adapted, _ = signature.adapt(untuned, options.stream)
        # Here, so that it does not count as a refusal by each candidate.
        self._launcher.require_no_gradient(adapted)
        device = self._launcher.device(adapted, options)
        key = self._digest, *keys.of_call(signature, adapted, self._rules.sizes, options)
        # Any other integer, such as a seed, would make a new class on most calls.
        others = [name for name in adapted if name not in self._counts and divisibility.is_integer(adapted[name])]
        sized = [adapted.get(name) for name in signature.names if name not in others]
        if self._has_offset:
            with suppress(*benchmark.REFUSALS):
                _, plain = dry_run.plan(device, plain_form, traced)
                sized.append(plain.geometry.units)
        sizes = list(divisibility.sizes_in([*sized, options.units, options.cubes]))
        size_class = tracing.pinned(tracing.call(divisibility.class_of, sizes, self._base))
        return _Call(device, given, key, size_class, [])

    def _note_refusal(self, call: _Call, name: str, error: Error) -> None:
        call.refusals.append(error)
        if not isinstance(error, LaunchError):
            self._refused.setdefault((call.device, call.key), set()).add(name)

    def _accepts(self, call: _Call, name: str) -> bool:
        try:
            dry_run.plan(call.device, self._forms[name], call.arguments)
        except benchmark.REFUSALS as error:
            self._note_refusal(call, name, error)
            return False
        return True

    def _best_first(self, call: _Call) -> Iterator[tuple[str, bool]]:
        """The candidates to try, each with whether later calls should keep to it. It raises when none is left."""
        subject, names = keys.subject(self.name, call.device, call.key), tuple(self._forms)
        benchmark_of = partial(self._benchmark, call)
        is_capturing = partial(settings.is_capturing, call.device, self.kernel._options.stream)
        selection = Selection(subject, names, call.size_class, benchmark_of, is_capturing, self._has_reference)
        result = selection.result()
        skipped = self._refused.get((call.device, call.key), set()).copy()

        def check(name: str, baselines: list[str]) -> str | None:
            """A candidate that refuses this call gets no verdict, since it may take another size of the class."""
            if name in skipped or not self._accepts(call, name):
                return None
            outcome = selection.check(name, baselines)
            if outcome == store.REFUSED and isinstance(selection.refusals[-1], LaunchError):
                call.refusals.append(selection.refusals[-1])
                return None
            return outcome

        order: Iterable[str] = names
        if result and self._rules.check:
            order = selection.best_first(result, check)
        elif result:
            order = [name for each in result.trials if (name := store.spelled(each.candidate)) in names]
        yield from ((name, not selection.is_provisional) for name in order if name not in skipped)
        if skipped:
            self._refused.pop((call.device, call.key), None)
            yield from self._best_first(call)
        if result and selection.is_provisional and self._has_reference:
            raise UncheckedError(
                f"no candidate of `{self.name}` has been checked against its reference on such sizes, which cannot be "
                "done in a capture, a recording or short of memory; call `.tune(...)` with these arguments beforehand"
            )
        if call.refusals:
            raise call.refusals[0]
        raise LaunchError(f"no candidate of `{self.name}` gives the reference's result on these sizes")

    def _benchmark(self, call: _Call, names: Sequence[str]) -> benchmark.Benchmark | None:
        rules, candidates = self._rules, [self._forms[name] for name in names]
        trial = dry_run.prepare(call.device, candidates, call.arguments)
        if trial is None:
            return None
        runners = [benchmark.Runner(form.stored, trial.launch_of(form)) for form in candidates]
        reference = None if rules.reference is None else trial.reference(rules.reference)
        return benchmark.Benchmark(trial.scratch, runners, reference, rules.check, rules.tolerance, rules.seconds)

    def tune(self, /, *positional: Any, **named: Any) -> dict[str, Any]:
        """The best candidate for these arguments, measured and checked now if a call would. They are not written."""
        with pytorch.without_gradients():
            call = self._call(given := Arguments(positional, named), given)
            best = next(name for name, _ in self._best_first(call) if self._accepts(call, name))
        return dict(self._forms[best].given)

    def using(self, **changes: Any) -> TunedKernel:
        """The same tuned kernel with other options, as for a kernel."""
        return self._configured(self.kernel.using(**changes))

    def __reduce__(self) -> tuple[Any, ...]:
        return TunedKernel, (self.kernel, self._rules)

    def __repr__(self) -> str:
        return f"<cubec tuned kernel {self.name}: {counted(len(self._forms), 'candidate')}>"
