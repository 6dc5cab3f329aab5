"""Times calls against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

Name = TypeVar("Name")

TURN_SECONDS = 0.05
LEAST_ROUNDS = 5
_IDLE_SECONDS = 0.01  # a running thread's time is counted only at the system's ticks
_LONGEST_SPIN_SECONDS = 0.5


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]  # the median call of each, in seconds

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """Half the rounds' interquartile range, as a share of their median."""
        low, _, high = statistics.quantiles(self.rounds)
        return (high - low) / 2 / self.seconds


def interleaved(calls: Mapping[Name, Callable[[], object]], seconds: float) -> dict[Name, Timing]:
    """The calls take turns for about this long, so that whatever slows the machine slows them alike."""
    rounds: dict[Name, list[float]] = {name: [] for name in calls}
    order, end = list(calls), time.perf_counter() + seconds
    turn = min(TURN_SECONDS, seconds / (LEAST_ROUNDS * len(calls)))
    while len(rounds[order[0]]) < LEAST_ROUNDS or time.perf_counter() < end:
        for name in order:
            wait_until_idle()
            rounds[name].append(typical_seconds(calls[name], turn))
        order.append(order.pop(0))
    return {name: Timing(tuple(times)) for name, times in rounds.items()}


def typical_seconds(call: Callable[[], object], seconds: float) -> float:
    """The median of calls made one after another. The first, which wakes threads and fills caches, is left out."""
    call()
    times, end = [], time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        stop = time.perf_counter()
        times.append(stop - start)
        if stop >= end:
            return statistics.median(times)


def wait_until_idle() -> None:
    """A runtime's workers may spin for 50 ms after a call, on the cores that the next runtime needs."""
    end = time.perf_counter() + _LONGEST_SPIN_SECONDS
    while time.perf_counter() < end:
        used = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - used < _IDLE_SECONDS / 5:
            return
