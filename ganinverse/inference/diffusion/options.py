"""The options of `sample_posterior` that apply to a diffusion prior."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...runtime.validation import check_size, validate_integer
from . import thresholds

#: The keywords of `sample_posterior` that only MCMC reads.
MCMC_KEYWORDS = (
    "ess",
    "generator_error",
    "tempering",
    "backend",
    "kernel",
    "chains",
    "warmup",
    "target_acceptance",
    "max_steps",
)


@dataclass(frozen=True)
class AnnealingConfig:
    """The validated options.

    Attributes:
        pilot_count: The draws on which schedules are compared. Only the accepted one gives more.
        max_evaluations: The limit on gradients for one measurement; infinite if there is none.
        max_schedule_count: Infinite if the caller has set a limit on gradients or on time.
    """

    draw_count: int
    pilot_count: int
    max_evaluations: float
    max_schedule_count: float


def create_annealing_config(
    arguments: Mapping[str, Any],
    defaults: Mapping[str, Any],
    shape: tuple[int, ...],
    device: torch.device,
) -> AnnealingConfig:
    """Validate the keyword `arguments` of `sample_posterior`, whose `defaults` are given.

    Args:
        shape: The number of measurements, and then the shape of a field.
    """
    if names := [name for name in MCMC_KEYWORDS if arguments[name] != defaults[name]]:
        raise ValueError(
            f"A diffusion prior gives independent draws, without MCMC. Leave out "
            f"{', '.join(names)}, and use draws, budget or minutes."
        )
    default_count = thresholds.CPU_DRAW_COUNT if device.type == "cpu" else thresholds.GPU_DRAW_COUNT
    draw_count = default_count
    if arguments["draws"] is not None:
        draw_count = validate_integer(arguments["draws"], "draws", minimum=2)
    check_size((draw_count, *shape), "The draws")
    budget = arguments["budget"]
    has_limit = budget is not None or arguments["minutes"] is not None
    return AnnealingConfig(
        draw_count,
        max(min(draw_count, default_count), thresholds.MIN_DRAW_COUNT),
        math.inf if budget is None else validate_integer(budget, "budget"),
        math.inf if has_limit else thresholds.DEFAULT_SCHEDULE_COUNT,
    )
