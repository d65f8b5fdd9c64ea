"""The guided reverse process: annealed Langevin dynamics of noisy fields."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.budget import Budget
from ...runtime.rng import sample_normal_like
from ...storage.schema import register_checkpoint_type
from . import thresholds
from .guidance import Guidance, LocalModel


class Schedule(NamedTuple):
    """The number of noise levels, and of L-BFGS iterations at each."""

    step_count: int
    iteration_count: int

    def describe(self) -> str:
        return f"{self.step_count} steps of {self.iteration_count} iterations"


@register_checkpoint_type
class AnnealedDraws(NamedTuple):
    """Independent runs of the reverse process, on the CPU.

    Attributes:
        fields: ``(n, *shape)``, in physical units.
        noise_latents: ``(n,)``; see `LocalModel`.
        is_complete: False if the budget ended before the schedule did.
    """

    fields: Tensor
    noise_latents: Tensor
    is_complete: bool
    has_failed_solves: bool
    evaluation_count: int

    @classmethod
    def from_chunks(cls, chunks: list[AnnealedDraws]) -> AnnealedDraws:
        return cls(
            torch.cat([chunk.fields for chunk in chunks]),
            torch.cat([chunk.noise_latents for chunk in chunks]),
            all(chunk.is_complete for chunk in chunks),
            any(chunk.has_failed_solves for chunk in chunks),
            sum(chunk.evaluation_count for chunk in chunks),
        )


@torch.no_grad()
def anneal_draws(
    guidance: Guidance,
    measurements: Tensor,
    schedule: Schedule,
    draw_count: int,
    budget: Budget,
    rng: torch.Generator,
) -> AnnealedDraws:
    """Run the reverse process for `draw_count` fields, on the device of `rng`.

    The score of a noisy field u at level s is (E[x | u, y] - u) / s^2, and `guidance` estimates
    that expectation. Each step combines the probability flow with a Langevin step, whose noise is
    the mean of two successive samples (Leimkuhler and Matthews, 2013). That keeps the variance of
    a Gaussian exact at a large step size.

    Args:
        measurements: One for all draws, or one for each, along a first axis.
    """
    prior = guidance.prior
    denoiser = prior.denoiser
    initial_count = guidance.evaluation_count
    levels = prior.error.create_schedule(schedule.step_count)
    zeros = denoiser.mean.new_zeros(draw_count, *prior.shape)
    noisy_fields = denoiser.create_noisy_fields(sample_normal_like(zeros, rng), levels[0])
    noise = sample_normal_like(zeros, rng)
    noise_latents = zeros.new_zeros(draw_count, dtype=torch.float64)
    measurements = measurements.to(rng.device, torch.float64)

    def build_local_model(level: Tensor) -> LocalModel:
        center = guidance.transform.to_angles(denoiser(noisy_fields, level[None]))
        return LocalModel(
            center, *prior.error.interpolate_error(level), measurements, noise_latents
        )

    model = build_local_model(levels[0])
    fields = guidance.transform.to_fields(model.center)
    is_complete = True
    for level, next_level in pairwise(levels):
        estimate = guidance.maximize_posterior(
            model, fields, schedule.iteration_count, budget.deadline
        )
        fields = estimate.fields
        if budget.is_exhausted():
            is_complete = False
            break
        noise_latents = guidance.update_noise_latents(model, estimate, rng)
        previous_noise = noise
        noise = sample_normal_like(zeros, rng)
        noisy_fields = fields.lerp(
            noisy_fields, (1 - thresholds.LANGEVIN_STEP) * next_level / level
        )
        noise_std = next_level * math.sqrt(thresholds.LANGEVIN_STEP / 2)
        noisy_fields += noise_std * (previous_noise + noise)
        model = build_local_model(next_level)
    else:
        # A maximum lacks the variance of the local posterior, so the last estimate is a draw.
        iteration_count = thresholds.FINAL_ITERATION_FACTOR * schedule.iteration_count
        model = guidance.perturb_model(model, rng)
        fields = guidance.maximize_posterior(model, fields, iteration_count, budget.deadline).fields
        is_complete = not budget.is_past_deadline()
    return AnnealedDraws(
        prior.round_to_classes(prior.scaling.restore_units(fields)).cpu(),
        noise_latents.cpu(),
        is_complete,
        bool(guidance.has_failed_solves),
        guidance.evaluation_count - initial_count,
    )
