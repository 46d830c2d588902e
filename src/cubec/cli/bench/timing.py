"""Times rivals in turns, since a device's speed drifts with its heat and its power."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

Work = Callable[[], object]


class Timer(Protocol):
    def calls_for(self, seconds: float) -> int:
        """How many calls of that length make one sample."""

    def sample(self, work: Work, calls: int) -> float:
        """The seconds for one call."""


class Clock(NamedTuple):
    """By the host's clock. Samples are long, so that submitting and waiting count for little."""

    wait: Work
    # Before each sample. A CPU library keeps its threads spinning for a moment, which would slow the next rival.
    pause: float = 0.0

    def calls_for(self, seconds: float) -> int:
        return math.ceil(0.03 / max(seconds, 1e-4))

    def sample(self, work: Work, calls: int) -> float:
        time.sleep(self.pause)
        work()
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        self.wait()
        return (time.perf_counter() - start) / calls


class Events:
    """By events on PyTorch's stream. Samples are short, so that rivals meet the GPU in the same state."""

    def __init__(self, torch: Any, place: Any) -> None:
        self.cuda, self.filler = torch.cuda, torch.empty(256 << 20, dtype=torch.uint8, device=place)

    def calls_for(self, seconds: float) -> int:
        return math.ceil(0.004 / max(seconds, 2e-4))

    def sample(self, work: Work, calls: int) -> float:
        start, end = (self.cuda.Event(enable_timing=True) for _ in range(2))
        # While the GPU is busy with this the host queues the calls, so its own time is not counted.
        for _ in range(24):
            self.filler.zero_()
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls


def medians(rivals: Mapping[str, Work], timer: Timer, rounds: int) -> dict[str, float]:
    """The seconds for one call of each. Every second round runs backwards."""
    calls = {name: timer.calls_for(timer.sample(work, 1)) for name, work in rivals.items()}
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for round_ in range(rounds):
        for name in list(rivals)[:: -1 if round_ % 2 else 1]:
            samples[name].append(timer.sample(rivals[name], calls[name]))
    return {name: statistics.median(each) for name, each in samples.items()}
