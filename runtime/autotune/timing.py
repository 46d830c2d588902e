"""Times rivals fairly, down to kernels of a few microseconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

# One sample is many launches and one wait, and lasts long enough for the wait's own cost not to count.
SAMPLE_SECONDS = 0.003
MOST_LAUNCHES = 1000
FEWEST_ROUNDS, MOST_ROUNDS = 3, 11
# After the fewest rounds, a rival whose best sample is this many times the leader's median has lost.
_HOPELESS = 1.5


class Stopwatch:
    """`wait` returns when the device has finished. `prelude`, if any, goes before each launch and is not charged."""

    def __init__(
        self, clock: Callable[[], float], wait: Callable[[], None], prelude: Callable[[], None] | None
    ) -> None:
        self.clock, self.wait, self.prelude = clock, wait, prelude

    def _sample(self, launch: Callable[[], None], count: int) -> float:
        self.wait()
        prelude, start = self.prelude, self.clock()
        for _ in range(count):
            if prelude:
                prelude()
            launch()
        self.wait()
        return (self.clock() - start) / count

    def _count_for(self, launch: Callable[[], None]) -> int:
        """How many launches fill a sample. Finding out also warms the device."""
        count = 1
        while count < MOST_LAUNCHES:
            # One sample alone could be long only because the host was interrupted.
            each = min(self._sample(launch, count), self._sample(launch, count))
            if each * count >= SAMPLE_SECONDS:
                break
            enough = math.ceil(1.25 * SAMPLE_SECONDS / each) if each > 0 else MOST_LAUNCHES
            count = min(enough, MOST_LAUNCHES)
        return count

    def medians(self, launches: Sequence[Callable[[], None]], deadline: float) -> list[float]:
        """The seconds for one launch of each. Rivals take turns, so that a change of clock speed meets them all."""
        if self.prelude:
            self.prelude()
        rivals = [*launches, *[lambda: None] * bool(self.prelude)]
        counts = [self._count_for(launch) for launch in rivals]
        samples: list[list[float]] = [[] for _ in rivals]
        running, prelude_alone = list(range(len(launches))), list(range(len(launches), len(rivals)))
        for round_ in range(MOST_ROUNDS):
            if round_ >= FEWEST_ROUNDS:
                leader = min(np.median(samples[at]) for at in running)
                running = [at for at in running if min(samples[at]) <= _HOPELESS * leader]
                if len(running) < 2 or self.clock() >= deadline:
                    break
            # Each round starts with another rival, and every second one runs backwards.
            turn = round_ // 2 % len(running)
            order = running[turn:] + running[:turn] + prelude_alone
            for at in order[:: -1 if round_ % 2 else 1]:
                samples[at].append(self._sample(rivals[at], counts[at]))
        medians = [float(np.median(each)) for each in samples]
        return [median - sum(medians[len(launches) :]) for median in medians[: len(launches)]]
