"""Generator inversion: find the generated field that is nearest to each example."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ...mcmc.lbfgs import maximize_lbfgs
from ...networks.scaling import FieldScaling
from ...runtime.chunking import get_capacity_factor, split_chunks
from ...runtime.rng import sample_normal_like
from ..trained import generate_outputs
from .constants import (
    EFFECTIVE_VALUES_PER_LATENT,
    MAX_CANDIDATE_VALUES,
    MIN_PROJECTION_MSE,
    ON_BOUND_FRACTION,
    PROJECTION_ITERATIONS,
    PROJECTION_TOLERANCE,
    RESTART_ERROR_RATIO,
    START_COUNT,
)

type GenerateFn = Callable[[Tensor], Tensor]


@torch.no_grad()
def find_nearest_latents(
    generate: GenerateFn, latent_dim: int, examples: Tensor, rng: torch.Generator
) -> Tensor:
    """``(n, START_COUNT, latent_dim)``: the prior draws with the fields nearest each example."""
    field_size = examples[0].numel()
    capacity = get_capacity_factor(rng.device) * MAX_CANDIDATE_VALUES // field_size
    candidate_count = min(max(capacity, 32), 16 * len(examples))
    candidates = sample_normal_like(examples.new_empty(candidate_count, latent_dim), rng)
    distances = [
        torch.cdist(examples.flatten(1), generate(latents).flatten(1))
        for latents in split_chunks(candidates, field_size)
    ]
    return candidates[torch.cat(distances, dim=1).topk(START_COUNT, largest=False).indices]


def encode_examples(
    generator: nn.Module, scaling: FieldScaling, starts: Tensor, examples: Tensor, timeout: float
) -> Tensor:
    """Latents that fit `examples` before the bounds are applied, where no gradient vanishes.

    An output past a bound on which its example lies has no error. For a generator that is nearly
    linear before the bounds, this loss is nearly convex.
    """
    low, high = scaling.get_standardized_bounds(examples.dtype)
    margin = ON_BOUND_FRACTION * (high - low)

    def compute_errors(outputs: Tensor, targets: Tensor) -> Tensor:
        return _compute_mse(
            outputs.clamp(
                torch.where(targets < low + margin, low, -torch.inf),
                torch.where(targets > high - margin, high, torch.inf),
            ),
            targets,
        )

    return _optimize_latents(
        lambda latents: generate_outputs(generator, latents.to(starts)),
        starts,
        examples,
        time.perf_counter() + timeout,
        compute_errors,
    )[0]


def project_examples(
    generate: GenerateFn, starts: Tensor, examples: Tensor, timeout: float
) -> tuple[Tensor, Tensor]:
    """The MAP latent of each example, and its generated field.

    A sharp generator has many local optima, so a poor fit is restarted from the next of its
    ``(n, start_count, latent_dim)`` `starts`. If `timeout`, in seconds, expires first, the
    residuals are larger, which makes posteriors wider and not narrower.
    """
    deadline = time.perf_counter() + timeout
    latents, fields = _optimize_latents(generate, starts[:, 0], examples, deadline)
    for restarts in starts.unbind(1)[1:]:
        errors = _compute_mse(fields, examples)
        (indices,) = (errors > RESTART_ERROR_RATIO * errors.quantile(0.25)).nonzero(as_tuple=True)
        if len(indices) == 0 or time.perf_counter() > deadline:
            break
        targets = examples[indices]
        new_latents, new_fields = _optimize_latents(generate, restarts[indices], targets, deadline)
        is_better = _compute_mse(new_fields, targets) < errors[indices]
        latents[indices[is_better]] = new_latents[is_better]
        fields[indices[is_better]] = new_fields[is_better]
    return latents, fields


def project_visible_entries(
    generate: GenerateFn, starts: Tensor, examples: Tensor, is_hidden: Tensor, timeout: float
) -> Tensor:
    """The generated fields that are nearest to `examples` at the entries that are not hidden."""

    def compute_errors(fields: Tensor, targets: Tensor) -> Tensor:
        return _compute_mse(fields, torch.where(targets.isnan(), fields, targets))

    targets = examples.masked_fill(is_hidden, torch.nan)
    deadline = time.perf_counter() + timeout
    return _optimize_latents(generate, starts, targets, deadline, compute_errors)[1]


def _compute_mse(fields: Tensor, examples: Tensor) -> Tensor:
    return (fields - examples).square().flatten(1).mean(1)


def _optimize_latents(
    generate: GenerateFn,
    starts: Tensor,
    examples: Tensor,
    deadline: float,
    compute_errors: Callable[[Tensor, Tensor], Tensor] = _compute_mse,
) -> tuple[Tensor, Tensor]:
    """One L-BFGS run for each example. The chunks share the time until `deadline` equally."""
    field_size = examples[0].numel()
    effective_value_count = min(field_size, EFFECTIVE_VALUES_PER_LATENT * starts.shape[1])
    start_chunks = split_chunks(starts, 2 * field_size)
    chunks = list(zip(start_chunks, split_chunks(examples, 2 * field_size), strict=True))

    def compute_log_density(latent: Tensor, targets: Tensor) -> Tensor:
        # The profile likelihood: the error's variance is maximized out.
        log_mse = (compute_errors(generate(latent), targets) + MIN_PROJECTION_MSE).log()
        return -effective_value_count * log_mse - latent.square().sum(1)

    latents = []
    fields = []
    for chunk_index, (chunk_starts, targets) in enumerate(chunks):
        now = time.perf_counter()
        optimum = maximize_lbfgs(
            partial(compute_log_density, targets=targets),
            chunk_starts,
            PROJECTION_ITERATIONS,
            PROJECTION_TOLERANCE,
            now + (deadline - now) / (len(chunks) - chunk_index),
        )
        latents.append(optimum.position.to(starts))
        with torch.no_grad():
            fields.append(generate(latents[-1]))
    return torch.cat(latents), torch.cat(fields)
