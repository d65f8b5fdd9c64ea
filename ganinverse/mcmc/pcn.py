"""Preconditioned Crank-Nicolson (pCN), split HMC, and their adaptation.

Both integrate the dynamics of a reference Gaussian exactly, and correct for the remainder.
"""

import math
from collections.abc import Callable

import torch

from ..runtime.rng import sample_normal_like, sample_uniform_like
from .base import ChainState, KernelParameters, LogDensity, TransitionInfo
from .integrator import compute_acceptance_probability
from .laplace import Gaussian

#: As in `hmc`: rare small angles let a chain leave a region of high curvature. Heuristic.
JITTER_AMPLITUDE = 0.9
JITTER_EXPONENT = 12
#: For each number of steps in a quarter period, the mean acceptance above which more steps would
#: cost more than they gain. Heuristic.
MIN_ACCEPTANCE_BY_STEP_COUNT = {1: 0.75, 2: 0.75, 3: 0.72, 5: 0.7}
#: Transitions, summed over chains, with which each step count is tried. Heuristic.
TRIAL_TRANSITION_COUNT = 64
#: Transitions of each chain that are discarded after the adaptation. Heuristic.
BURN_IN_COUNT = 6


async def step(
    density: LogDensity, state: ChainState, parameters: KernelParameters, rng: torch.Generator
) -> tuple[ChainState, TransitionInfo]:
    """Rotate whitened position and momentum about `parameters.center`, by the angle `step_size`.

    Without gradients, one rotation is a pCN proposal. With them, the gradient of the density's
    ratio to the reference Gaussian updates the momentum between rotations, which is HMC with a
    split Hamiltonian. If the density is that Gaussian, a rotation by pi / 2 gives an independent
    draw that is always accepted.
    """
    assert parameters.center is not None
    metric = parameters.metric
    step_count = round(parameters.trajectory_length / float(parameters.step_size[0]))
    step_count = min(max(step_count, 1), parameters.max_steps)
    jitter = sample_uniform_like(parameters.step_size, rng) ** JITTER_EXPONENT
    angle = (parameters.step_size * (1 - JITTER_AMPLITUDE * jitter))[:, None]
    cosine, sine = angle.cos(), angle.sin()
    momentum_step = (angle / 2).tan()
    offset = metric.whiten(state.position - parameters.center)
    momentum = sample_normal_like(offset, rng)
    initial_energy = 0.5 * momentum.square().sum(1) - state.log_density
    proposal = state
    has_failed = torch.zeros_like(initial_energy, dtype=torch.bool)
    for index in range(step_count + 1):
        if density.is_differentiable:
            residual_gradient = metric.whiten_gradient(proposal.gradient) + offset
            half_step_count = 2 if 0 < index < step_count else 1
            momentum = torch.addcmul(
                momentum, momentum_step, residual_gradient, value=half_step_count
            )
        if index < step_count:
            offset, momentum = cosine * offset + sine * momentum, cosine * momentum - sine * offset
            proposal = await density.evaluate(parameters.center + metric.unwhiten(offset))
            has_failed |= proposal.log_density.isinf()

    energy_error = 0.5 * momentum.square().sum(1) - proposal.log_density - initial_energy
    acceptance = compute_acceptance_probability(energy_error.masked_fill(has_failed, math.inf))
    is_accepted = sample_uniform_like(acceptance, rng) < acceptance
    info = TransitionInfo(acceptance, is_divergent=has_failed, has_failed=has_failed)
    return state.replace_rows(is_accepted, proposal), info


async def adapt_split_hmc(
    density: LogDensity,
    gaussian: Gaussian,
    chain_count: int,
    rng: torch.Generator,
    should_stop: Callable[[], bool],
) -> tuple[ChainState, KernelParameters] | None:
    """A short warm-up of `step`, for a density close to its Laplace approximation `gaussian`.

    Returns None if the acceptance is too low at every step count. `should_stop` ends the burn-in.
    """
    state = await density.evaluate(gaussian.sample(chain_count, rng))
    if not state.log_density.isfinite().all():
        return None
    metric = gaussian.metric
    center = gaussian.mean
    for step_count, min_acceptance in MIN_ACCEPTANCE_BY_STEP_COUNT.items():
        angles = torch.full_like(state.log_density, math.pi / 2 / step_count)
        parameters = KernelParameters(metric, angles, math.pi / 2, step_count, center)
        acceptances = []
        for _ in range(max(2, TRIAL_TRANSITION_COUNT // chain_count)):
            state, info = await step(density, state, parameters, rng)
            acceptances.append(info.acceptance)
        if torch.cat(acceptances[1:]).mean() > min_acceptance:
            break
        # Each draw's Newton step estimates the mean, which differs from the mode.
        newton_step = metric.unwhiten(metric.whiten_gradient(state.gradient))
        center = (state.position + newton_step).median(0).values
    else:
        return None
    for _ in range(BURN_IN_COUNT):
        if not should_stop():
            state, _ = await step(density, state, parameters, rng)
    return state, parameters
