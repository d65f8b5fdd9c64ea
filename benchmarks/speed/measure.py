"""Measure one case in this process, and write its metrics to a JSON file."""

import argparse
import importlib
import json
import math
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .catalog import ALL_GROUPS, Case
from .resources import get_cpu_time, get_peak_memory
from .trial import Rates, Run, Trial

RUN_COUNT = 5
#: A call that takes fewer seconds than this is timed in a loop.
MIN_TIMING_SECONDS = 0.02
#: A timer takes no further timing that would bring its total above this many seconds.
TIME_LIMIT = 3.0
LARGER_TIME_LIMIT = 1.5


@dataclass
class Timer:
    """Seconds for a call of `run`, or for each unit of its result if there is an `amount`."""

    run: Run
    amount: Callable[[Any], float] | None
    clock: Callable[[], float]
    timings: list[float] = field(default_factory=list)
    total_seconds: float = 0.0
    latest_seconds: float = math.inf
    call_count: int = 1
    result: Any = None

    def record_timing(self) -> None:
        self.result = None  # Otherwise two results would count towards the peak memory.
        start_time = self.clock()
        for _ in range(self.call_count - 1):
            self.run()
        self.result = self.run()
        self.latest_seconds = max(self.clock() - start_time, 1e-9)
        self.total_seconds += self.latest_seconds
        amount = self.amount(self.result) if self.amount else 1
        self.timings.append(self.latest_seconds / self.call_count / amount if amount else math.inf)

    def warm_up(self, keep_threshold: float = math.inf) -> None:
        """Discard the first timing, unless it takes `keep_threshold` seconds or more."""
        self.record_timing()
        if self.latest_seconds < keep_threshold:
            self.timings = []
            self.total_seconds = 0.0
            self.record_timing()
        if self.latest_seconds < MIN_TIMING_SECONDS:
            self.call_count = min(math.ceil(MIN_TIMING_SECONDS / self.latest_seconds), 1000)
            self.timings = []

    def should_continue(self, run_count: int, time_limit: float) -> bool:
        is_within_limits = (
            len(self.timings) < run_count and self.total_seconds + self.latest_seconds < time_limit
        )
        return is_within_limits or not self.timings

    def summarize_timings(self) -> dict[str, float]:
        return {"seconds": statistics.median(self.timings), "run_count": len(self.timings)}


def run_alternately(timers: list[Timer], run_count: int, time_limit: float) -> None:
    """Alternate between `timers`, so that all are exposed to the same system load."""
    while pending_timers := [
        timer for timer in timers if timer.should_continue(run_count, time_limit)
    ]:
        for timer in pending_timers:
            timer.record_timing()


def compute_relative_distance(actual: Any, expected: Any) -> float:
    """The relative L2 distance; for tuples, the largest over their elements."""
    import numpy as np

    if isinstance(actual, tuple):
        return float(
            np.max(
                [compute_relative_distance(*pair) for pair in zip(actual, expected, strict=True)]
            )
        )
    actual, expected = (np.asarray(values, float).ravel() for values in (actual, expected))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def start_peer(build: Callable[[], Run], trial: Trial, timer: Timer) -> Timer | str:
    """The peer's warmed-up timer, or the reason for its exclusion."""
    try:
        peer = Timer(build(), trial.amount, timer.clock)
        peer.warm_up(keep_threshold=TIME_LIMIT / 2)
        distance = (
            0.0 if trial.tolerance is None else compute_relative_distance(timer.result, peer.result)
        )
    except ImportError:
        return "not installed"
    except Exception as error:
        traceback.print_exc()
        return f"failed with {type(error).__name__}"
    return peer if distance <= (trial.tolerance or 0.0) else f"differs by {distance:.1g}"


def measure_case(case: Case, *, quick: bool, clock: Callable[[], float]) -> dict[str, Any]:
    """Time `case` and its peers, and at ten times its size unless `quick`."""
    module, function = case.setup.split(".")
    setup = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    setup = partial(setup, **case.options)
    run_count = 1 if quick else RUN_COUNT
    library_memory = get_peak_memory()
    trial = setup(case.size)
    if isinstance(trial, Rates):
        timing, peer_timing = (
            {"seconds": 1 / rate, "run_count": trial.run_count}
            for rate in (trial.rate, trial.peer_rate)
        )
        return {"timing": timing, "peers": {trial.peer_name: peer_timing}}

    timer = Timer(trial.run, trial.amount, clock)
    timer.warm_up(keep_threshold=0.0 if case.is_long else math.inf)
    metrics: dict[str, Any] = {"peak": (trial.get_peak or get_peak_memory)()}
    metrics["library_memory"] = 0.0 if trial.get_peak else library_memory
    # The peak memory cannot fall, so the larger size comes after the usual one and before any peer.
    if case.measures_growth and not quick:
        larger_trial = setup(10 * case.size)
        larger_timer = Timer(larger_trial.run, larger_trial.amount, clock)
        larger_timer.warm_up(keep_threshold=0.0 if case.is_long else LARGER_TIME_LIMIT / 2)
        peak = (larger_trial.get_peak or get_peak_memory)()
        run_alternately([larger_timer], run_count, LARGER_TIME_LIMIT)
        metrics["larger"] = larger_timer.summarize_timings() | {"peak": peak}
        del larger_trial, larger_timer

    peers = {name: start_peer(build, trial, timer) for name, build in trial.peers.items()}
    run_alternately(
        [timer, *(peer for peer in peers.values() if isinstance(peer, Timer))],
        run_count,
        TIME_LIMIT,
    )
    peer_timings = {
        name: peer.summarize_timings() if isinstance(peer, Timer) else peer
        for name, peer in peers.items()
    }
    return metrics | {"timing": timer.summarize_timings(), "peers": peer_timings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=ALL_GROUPS)
    parser.add_argument("index", type=int)
    parser.add_argument("result_path", type=Path)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--cpu-time", action="store_true")
    arguments = parser.parse_args()
    clock = get_cpu_time if arguments.cpu_time else time.perf_counter
    case = ALL_GROUPS[arguments.group][arguments.index]
    arguments.result_path.write_text(
        json.dumps(measure_case(case, quick=arguments.quick, clock=clock))
    )


if __name__ == "__main__":
    main()
