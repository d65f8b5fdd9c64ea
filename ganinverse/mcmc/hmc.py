"""Hamiltonian Monte Carlo with a random trajectory length that all chains share."""

import math

import torch

from ..runtime.rng import sample_uniform_like
from .base import MAX_ENERGY_ERROR, ChainState, KernelParameters, LogDensity, TransitionInfo
from .integrator import compute_acceptance_probability, run_leapfrog_step, sample_momentum

#: The step size is multiplied by 1 - JITTER_AMPLITUDE u^JITTER_EXPONENT, for uniform u. The rare
#: small steps let a chain leave a region of higher curvature than the bulk. Heuristic.
JITTER_AMPLITUDE = 0.8
JITTER_EXPONENT = 8


async def step(
    density: LogDensity, state: ChainState, parameters: KernelParameters, rng: torch.Generator
) -> tuple[ChainState, TransitionInfo]:
    """One Metropolis-corrected trajectory for each chain.

    The integration time is uniform up to twice `trajectory_length`, which avoids resonances. All
    chains take the same number of steps, so no row of the batch is idle.
    """
    max_step_count = min(
        2 * parameters.trajectory_length / float(parameters.step_size.median()),
        parameters.max_steps,
    )
    length_fraction = float(torch.rand((), generator=rng, device=rng.device))
    step_count = max(1, math.ceil(max_step_count * length_fraction))
    jitter = sample_uniform_like(parameters.step_size, rng) ** JITTER_EXPONENT
    step_size = parameters.step_size * (1 - JITTER_AMPLITUDE * jitter)
    point = sample_momentum(state, parameters.metric, rng)
    initial_energy = point.compute_energy()
    min_log_density = -initial_energy - MAX_ENERGY_ERROR
    for index in range(step_count):
        point = await run_leapfrog_step(density, parameters.metric, point, step_size)
        is_active = point.state.log_density > min_log_density
        step_size = step_size * is_active
        if index == 0:
            is_first_step_valid = is_active

    energy_error = point.compute_energy() - initial_energy
    acceptance = compute_acceptance_probability(energy_error)
    is_accepted = sample_uniform_like(acceptance, rng) < acceptance
    has_failed = point.state.log_density.isinf()
    # Leaving the support does not indicate too large a step size, unless one step sufficed.
    acceptance = acceptance.masked_fill(has_failed & is_first_step_valid, math.nan)
    info = TransitionInfo(acceptance, ~(energy_error < MAX_ENERGY_ERROR), has_failed)
    return state.replace_rows(is_accepted, point.state), info
