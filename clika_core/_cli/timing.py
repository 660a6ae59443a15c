"""Times several ways to run a model side by side."""

import time
from collections.abc import Callable, Mapping

from clika_core._cli.console import track

_ROUNDS = 10
_IDLE_PROBE_SECONDS = 0.01
_MOST_IDLE_PROBES = 200


def latencies(runners: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """The time of each call, over about `seconds` for each runner.

    They take turns in short rounds, so that a machine whose speed drifts slows all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in runners}
    for number in track(range(_ROUNDS), "Timing"):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            if len(runners) > 1:
                _wait_until_idle()
            if len(runners) > 1 or not number:
                runners[name]()  # Wakes its threads and refills the caches.
            times[name] += _round(runners[name], seconds / _ROUNDS)
    return times


def _round(runner: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        runner()
        times.append(time.perf_counter() - start)
    return times


def _wait_until_idle() -> None:
    """A runtime's threads spin for a while after a run, and would take cores from the next one."""
    for _ in range(_MOST_IDLE_PROBES):
        before = time.process_time()
        time.sleep(_IDLE_PROBE_SECONDS)
        if time.process_time() - before < _IDLE_PROBE_SECONDS / 10:
            return
