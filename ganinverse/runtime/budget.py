"""Limits on the time, training steps and density evaluations of a run."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from .distributed import get_process_group
from .validation import validate_integer, validate_positive

DEFAULT_TRAINING_MINUTES = 5.0
#: A budget from which time is reserved keeps this many seconds, so that ratios stay finite.
MIN_SECONDS = 1e-3
#: Training aims at this fraction of the time limit, so that its last step ends within the limit.
USABLE_TIME_FRACTION = 0.99


class ResumedRun(Protocol):
    """A source of the time that a run used before it was resumed, such as a `Checkpoint`."""

    @property
    def resumed_seconds(self) -> float: ...


def convert_minutes(minutes: float | None) -> float:
    """Validate a user's `minutes` and return it in seconds. None gives infinity."""
    return math.inf if minutes is None else 60 * validate_positive(minutes, "minutes")


@dataclass(kw_only=True)
class Budget:
    """Limits on a run, which ends at the first one that it reaches. An absent limit is infinite.

    Attributes:
        seconds: The time limit, counted from `start_time`.
        steps: The limit on training steps. The caller counts them.
        evaluations: The limit on `get_evaluation_count`.
        get_evaluation_count: Returns the number of density evaluations so far.
        is_collective: Whether all ranks use rank zero's clock. Every rank must then make each
            call that reads the time, in the same order.
        start_time: A value of `time.perf_counter`.
    """

    seconds: float = math.inf
    steps: float = math.inf
    evaluations: float = math.inf
    get_evaluation_count: Callable[[], int] = lambda: 0
    is_collective: bool = False
    start_time: float = field(default_factory=lambda: time.perf_counter())
    _resumed_run: ResumedRun | None = None

    @classmethod
    def from_training_limits(cls, minutes: float | None, steps: int | None) -> Budget:
        """A collective budget from a user's arguments; `DEFAULT_TRAINING_MINUTES` without both."""
        if minutes is None and steps is None:
            minutes = DEFAULT_TRAINING_MINUTES
        return cls(
            seconds=convert_minutes(minutes),
            steps=math.inf if steps is None else validate_integer(steps, "steps"),
            is_collective=True,
        )

    def include_resumed_time(self, run: ResumedRun) -> None:
        """Count `run.resumed_seconds` as elapsed. It is read on each use: a restart resets it."""
        self._resumed_run = run

    @property
    def deadline(self) -> float:
        """The value of this process's `time.perf_counter` at which the time limit is reached."""
        return self.start_time + self.seconds - self._resumed_seconds

    def get_elapsed_seconds(self) -> float:
        elapsed = time.perf_counter() - self.start_time + self._resumed_seconds
        return get_process_group().broadcast_scalar(elapsed) if self.is_collective else elapsed

    def get_remaining_seconds(self) -> float:
        """Negative after the deadline."""
        return self.seconds - self.get_elapsed_seconds()

    def has_elapsed(self, seconds: float) -> bool:
        return self.get_elapsed_seconds() > seconds

    def is_past_deadline(self) -> bool:
        return self.has_elapsed(self.seconds)

    def reserve_time(self, seconds: float = 0.0, fraction: float = 0.0) -> Budget:
        """A copy whose time limit leaves `seconds` plus `fraction` of this limit for later work."""
        shortened = copy.copy(self)
        shortened.seconds = max(self.seconds * (1 - fraction) - max(seconds, 0.0), MIN_SECONDS)
        return shortened

    def limit_steps(self, steps: int) -> Budget:
        """A copy that ends after `steps`, unless this budget already has a step limit."""
        limited = copy.copy(self)
        limited.steps = steps if self.steps == math.inf else self.steps
        return limited

    def get_used_fraction(self, step_count: int, reserved_seconds: float) -> float:
        """The used fraction after `step_count` steps, with `reserved_seconds` counted as used."""
        used_seconds = self.get_elapsed_seconds() + reserved_seconds
        return max(step_count / self.steps, used_seconds / (USABLE_TIME_FRACTION * self.seconds))

    def estimate_remaining_evaluations(self) -> float:
        """The evaluations that both limits still allow, at the mean rate so far. At least 0."""
        used_count = self.get_evaluation_count()
        elapsed = self.get_elapsed_seconds()
        count_within_time = (self.seconds - elapsed) * (used_count + 1) / max(elapsed, 1e-9)
        return max(min(self.evaluations - used_count, count_within_time), 0)

    def estimate_total_evaluations(self) -> float:
        return self.get_evaluation_count() + self.estimate_remaining_evaluations()

    def is_exhausted(self) -> bool:
        """Whether the time limit or the evaluation limit is reached."""
        return self.estimate_remaining_evaluations() == 0

    def is_time_limited(self) -> bool:
        """Whether the time limit will be reached before the evaluation limit."""
        remaining_count = self.evaluations - self.get_evaluation_count()
        return self.estimate_remaining_evaluations() < remaining_count

    def get_state(self) -> tuple[float, float]:
        """The seconds since `start_time` and the time limit, for a checkpoint entry."""
        return time.perf_counter() - self.start_time, self.seconds

    def set_state(self, state: tuple[float, float]) -> None:
        elapsed, self.seconds = state
        self.start_time = time.perf_counter() - elapsed

    @property
    def _resumed_seconds(self) -> float:
        return 0.0 if self._resumed_run is None else self._resumed_run.resumed_seconds
