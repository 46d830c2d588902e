"""A run's figures, and their form in JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cubec.compiler.errors import Error

BYTES, OPERATIONS, WEIGHTS = "bytes", "operations", "weights"
MEASURED, SKIPPED, FAILED = "measured", "skipped", "failed"
_FORMAT = 1


@dataclass(frozen=True)
class Result:
    name: str
    title: str
    size: str
    dtype: str
    # What `work` counts, for one call.
    counts: str
    work: int
    outcome: str = SKIPPED
    reason: str = ""
    seconds: float | None = None
    # By name: the seconds of each peer, and why others took no part.
    peers: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Above 1, cubec is the faster."""
        return min(self.peers.values()) / self.seconds if self.peers and self.seconds else None


@dataclass(frozen=True)
class Report:
    version: str
    date: str
    device: str
    hardware: str
    # Empty if there are none.
    peers: str
    rounds: int
    results: list[Result] = field(default_factory=list)


def printable(text: str) -> str:
    """A control character could steer a terminal, and is not allowed in XML."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def as_json(report: Report) -> str:
    results = [asdict(result) | {"ratio": result.ratio} for result in report.results]
    return json.dumps({"format": _FORMAT} | asdict(report) | {"results": results}, indent=2) + "\n"


def load(path: Path) -> Report:
    try:
        saved = json.loads(path.read_bytes())
        if saved.pop("format") != _FORMAT:
            raise ValueError("it has another format")
        results = [Result(**{key: each[key] for key in each if key != "ratio"}) for each in saved["results"]]
        report = Report(**saved | {"results": results})
        _validate(report)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else printable(str(error))
        raise Error(f"{path} does not hold the figures of `cubec bench --json`: {reason}") from None
    return report


def _validate(report: Report) -> None:
    texts: list[Any] = [report.version, report.date, report.device, report.hardware, report.peers]
    amounts: list[Any] = [report.rounds]
    for each in report.results:
        texts += [each.name, each.title, each.size, each.dtype, each.reason, *each.left_out.values()]
        amounts += [each.work, *each.peers.values(), *[each.seconds] * (each.outcome == MEASURED)]
        if each.counts not in (BYTES, OPERATIONS, WEIGHTS) or each.outcome not in (MEASURED, SKIPPED, FAILED):
            raise ValueError(f"{each.name!r} has an unknown `counts` or `outcome`")
        if each.outcome != MEASURED and (each.seconds is not None or each.peers):
            raise ValueError(f"{each.name!r} has a time, and was not measured")
        if each.peers and not report.peers:
            raise ValueError(f"{each.name!r} has a peer, and the run had none")
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{text!r} is not text")
    for amount in amounts:
        if type(amount) not in (int, float) or not 1e-30 < amount < 1e30:
            raise ValueError(f"{amount!r} is not a positive number")
