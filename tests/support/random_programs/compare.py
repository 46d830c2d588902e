"""Runs a program on the interpreter and on devices, says how they differ, and shrinks a program on which they do."""

from __future__ import annotations

import re
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

import cubec

from . import tree

WIDE = frozenset({"i64", "f64"})
Results = dict[str, np.ndarray]


class Program(Protocol):
    """A kernel named `main`, with its arguments."""

    tree: tree.Node
    # The parts of the tree that are independent of each other.
    pieces: Sequence[tuple[tree.Node, ...]]

    @property
    def source(self) -> str: ...

    def run(self, module: cubec.Module, device: cubec.Device) -> Results: ...

    def difference(self, expected: Results, actual: Results, device: cubec.Device) -> str | None: ...

    def inconsistency(self, expected: Results) -> str | None: ...

    def save(self, folder: Path) -> None: ...


class Failure(NamedTuple):
    device: str
    # What shrinking must preserve: `differs`, or an exception's name and gist.
    kind: str
    detail: str


def opened(name: str) -> cubec.Device:
    """An architecture, such as `sm_90a`, stands for the interpreter as that GPU."""
    return cubec.device("interp", arch=name) if name.startswith(("sm_", "gfx")) else cubec.device(name)


def by_features(seed: int, devices: Sequence[str]) -> dict[frozenset[str], list[str]]:
    """The 64-bit types that a seed may use, with the devices to run it. One that lacks some gets another program.

    Most seeds leave out `f64`, which WebGPU lacks, so that all devices can share the interpreter's work.
    """
    wanted, groups = WIDE if seed % 4 == 3 else WIDE - {"f64"}, defaultdict(list)
    for name in devices:
        groups[wanted & opened(name).features].append(name)
    return groups


def _raised(device: str, error: Exception) -> Failure:
    if isinstance(error, cubec.Error):
        detail, gist = str(error), re.sub(r"\d+", "N", str(error).removeprefix("error: ").partition(":")[0][:30])
    else:
        last = traceback.extract_tb(error.__traceback__)[-1]
        detail, gist = traceback.format_exc(limit=-6), f"in {last.name} of {Path(last.filename).name}"
    return Failure(device, f"{type(error).__name__}: {gist}", detail)


def check(program: Program, devices: Sequence[str]) -> list[Failure]:
    """An exception is a failure too, since every program is valid."""
    try:
        module = cubec.compile(program.source)
        expected = program.run(module, opened("interp"))
    except Exception as error:
        return [_raised("interp", error)]
    failures = [Failure("interp", "differs", detail)] if (detail := program.inconsistency(expected)) else []
    for name in devices:
        try:
            device = opened(name)
            if name != "interp" and (detail := program.difference(expected, program.run(module, device), device)):
                failures.append(Failure(name, "differs", detail))
        except Exception as error:
            failures.append(_raised(name, error))
    return failures


def shrink(program: Program, failure: Failure, seconds: float) -> Failure:
    """Shrinks the program in place, and gives what is left of the failure."""
    deadline, latest = time.monotonic() + seconds, [failure]

    def still_fails() -> bool:
        same = [each for each in check(program, [failure.device]) if each[:2] == failure[:2]]
        latest.extend(same)
        return bool(same)

    def has_time() -> bool:
        return time.monotonic() < deadline

    # One program nearly always fails alone, and then every later try is cheap. The one that was named goes first.
    for number in sorted(range(len(program.pieces)), key=lambda number: f"program{number}," not in failure.detail):
        others = [node for at, pair in enumerate(program.pieces) if at != number for node in pair]
        if not has_time() or tree.attempt(others, "", still_fails):
            break
    tree.shrink(program.tree, still_fails, has_time)
    return latest[-1]


def describe(program: Program, failure: Failure) -> str:
    return f"{program.source}\nOn {failure.device}: {failure.detail}"
