"""The steps of tempered sequential Monte Carlo (SMC).

The particles follow p_b(z) ~ N(z; 0, I) L(z)^b while the inverse temperature b rises from 0 to 1.
The caller has the loop over temperatures, the budget and the checkpoint.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.rng import sample_normal_like, sample_uniform_like
from ..storage.schema import register_checkpoint_type
from . import hmc, pcn
from .base import ChainState, Kernel, KernelParameters, LogDensity, TransitionInfo
from .chains import Chains, Evidence
from .laplace import fit_particles
from .metric import Metric, estimate_metric

# All of these are heuristic.

#: Groups that never exchange a particle. The diagnostics treat each as one chain.
ISLAND_COUNT = 4
DRAWS_PER_PARTICLE = 4
#: The ESS of each temperature's weights, as a fraction of the particles.
TARGET_ESS_FRACTION = 0.7
#: The bisection for the logarithm of the next increment of b.
MIN_LOG_INCREMENT = -100.0
BISECTION_COUNT = 14
#: A lower bound on the ratio of successive b, so that tempering ends even if mutation fails.
MIN_TEMPERATURE_RATIO = 1.001
#: Mutation ends at this mean squared whitened displacement. Independent draws give 2.
TARGET_SQUARED_DISPLACEMENT = 1.5
#: For HMC the step size, and for pCN the angle.
INITIAL_STEP_SIZE = 0.5
#: Evaluations for one particle at one temperature.
MIN_HMC_EVALUATIONS = 4
MAX_HMC_EVALUATIONS = 30
MAX_PCN_EVALUATIONS = 60
HMC_TARGET_ACCEPTANCE = 0.8
PCN_TARGET_ACCEPTANCE = 0.3
HMC_ADAPTATION_RATE = 1.5
MAX_HMC_STEP_SIZE = 1.2
MAX_HMC_STEPS = 24
#: The HMC step size is multiplied by this for the stored draws, which are made without adaptation.
FINAL_STEP_SIZE_FACTOR = 0.8


@register_checkpoint_type
class TemperingState(NamedTuple):
    """The particles at one temperature.

    Attributes:
        particles: One island after another. The densities and gradients are those at b = 1.
        log_integrals: ``(ISLAND_COUNT,)`` independent estimates of the log integral of p_b.
        is_complete: False if `skip_to_posterior` replaced the remaining temperatures.
    """

    particles: ChainState
    mutation: HMCMutation | PCNMutation
    log_integrals: Tensor
    inverse_temperature: float
    is_complete: bool


@register_checkpoint_type
class Population(NamedTuple):
    """The result of one run over all temperatures.

    Attributes:
        chains: One for each island. Particles with a common ancestor are adjacent, so that the
            autocorrelation reflects shared ancestry as well as slow mixing.
        log_integrals, is_complete: As in `TemperingState`.
    """

    chains: Chains
    log_integrals: Tensor
    is_complete: bool


async def initialize_particles(
    density: LogDensity, reference_position: Tensor, island_size: int, rng: torch.Generator
) -> TemperingState:
    """`island_size` prior draws for each island, of the size and device of `reference_position`."""
    positions = sample_normal_like(reference_position.expand(ISLAND_COUNT * island_size, -1), rng)
    particles = await density.evaluate(positions)
    if not particles.log_density.view(ISLAND_COUNT, -1).isfinite().any(1).all():
        raise ValueError(
            "The density is NaN or zero at nearly all draws from the prior. Check that the model "
            "can be solved for them."
        )
    mutation = (
        HMCMutation(Metric.from_diagonal(torch.ones_like(reference_position)))
        if density.is_differentiable
        else PCNMutation()
    )
    log_prior_integral = len(reference_position) / 2 * math.log(2 * math.pi)
    log_integrals = reference_position.new_full((ISLAND_COUNT,), log_prior_integral)
    return TemperingState(particles, mutation, log_integrals, 0.0, is_complete=True)


async def advance_temperature(
    density: LogDensity, state: TemperingState, rng: torch.Generator
) -> TemperingState:
    """Reweight, resample and mutate the particles at the next temperature."""
    inverse_temperature = _find_next_temperature(state)
    state = _resample_at_temperature(state, inverse_temperature, rng)
    particles, mutation = await state.mutation.mutate_particles(
        _TemperedDensity(density, inverse_temperature),
        _temper_state(state.particles, inverse_temperature),
        inverse_temperature,
        rng,
    )
    particles = _temper_state(particles, 1 / inverse_temperature)
    return state._replace(particles=particles, mutation=mutation)


def skip_to_posterior(state: TemperingState, rng: torch.Generator) -> TemperingState:
    """Resample at b = 1 without any evaluation, for a run whose budget is exhausted."""
    return _resample_at_temperature(state, 1.0, rng)._replace(is_complete=False)


def create_population(state: TemperingState, chains: Chains) -> Population:
    """Group `chains`, one for each particle of the final `state`, into one for each island."""
    island_size = len(chains.values) // ISLAND_COUNT
    indices = torch.linspace(0, chains.values.shape[1] - 1, DRAWS_PER_PARTICLE).round().long()

    def group_by_island(draws: Tensor) -> Tensor:
        return draws[:, indices].unflatten(0, (ISLAND_COUNT, island_size)).flatten(1, 2)

    islands = replace(
        chains,
        values=group_by_island(chains.values),
        log_density=group_by_island(chains.log_density),
        step_size=chains.step_size[::island_size].clone(),
    )
    return Population(islands, state.log_integrals.cpu(), state.is_complete)


def concatenate_populations(populations: list[Population]) -> Chains:
    """Each island's draws from all `populations`, as one chain."""
    runs = [population.chains for population in populations]
    return replace(
        runs[-1],
        values=torch.cat([run.values for run in runs], 1),
        log_density=torch.cat([run.log_density for run in runs], 1),
        divergences=sum(run.divergences for run in runs),
        failures=sum(run.failures for run in runs),
        transitions=sum(run.transitions or 0 for run in runs),
    )


def estimate_pooled_evidence(populations: list[Population]) -> Evidence:
    """The mean of the islands' unbiased estimates, each weighted by its size."""
    log_integrals = torch.cat([population.log_integrals for population in populations])
    sizes = torch.tensor([population.chains.values.shape[1] for population in populations])
    weights = sizes.repeat_interleave(ISLAND_COUNT).double() / (ISLAND_COUNT * sizes.sum())
    deviations = log_integrals - weights @ log_integrals
    variance = (weights * deviations.square()).sum() / (len(log_integrals) - 1)
    return Evidence(float((log_integrals + weights.log()).logsumexp(0)), float(variance.sqrt()))


@register_checkpoint_type
@dataclass(frozen=True)
class HMCMutation:
    """HMC with a metric from the secants of the previous temperature's mutation.

    Unlike the particles' covariance, secants do not include the distance between modes.

    Attributes:
        secants: ``(n, d)`` displacements, and the changes of the log likelihood's gradient.
    """

    metric: Metric
    step_size: float = INITIAL_STEP_SIZE
    secants: tuple[Tensor, Tensor] | None = None

    async def mutate_particles(
        self,
        density: LogDensity,
        state: ChainState,
        inverse_temperature: float,
        rng: torch.Generator,
    ) -> tuple[ChainState, HMCMutation]:
        """The mutated particles and the adapted mutation. `density` must be unused so far."""
        metric = self.metric
        if self.secants is not None:
            displacements, gradient_changes = self.secants
            gradient_changes = inverse_temperature * gradient_changes - displacements
            metric = estimate_metric(displacements, gradient_changes, metric)
        step_size = self.step_size
        initial_state = state
        particle_count = len(state.position)
        while density.evaluation_count < MAX_HMC_EVALUATIONS * particle_count:
            parameters = _create_hmc_parameters(state, metric, step_size)
            state, info = await hmc.step(density, state, parameters, rng)
            excess = float(info.acceptance.nanmean().nan_to_num(0.0)) - HMC_TARGET_ACCEPTANCE
            step_size = min(step_size * math.exp(HMC_ADAPTATION_RATE * excess), MAX_HMC_STEP_SIZE)
            displacements = state.position - initial_state.position
            if (
                _is_decorrelated(displacements, metric)
                and density.evaluation_count > MIN_HMC_EVALUATIONS * particle_count
            ):
                break
        gradient_changes = state.gradient - initial_state.gradient + displacements
        secants = displacements, gradient_changes / inverse_temperature
        return state, HMCMutation(metric, step_size, secants)

    def create_kernel(self, state: ChainState) -> tuple[Kernel, KernelParameters]:
        """A fixed kernel for the particles at b = 1."""
        step_size = FINAL_STEP_SIZE_FACTOR * self.step_size
        return hmc.step, _create_hmc_parameters(state, self.metric, step_size)


@register_checkpoint_type
@dataclass(frozen=True)
class PCNMutation:
    """pCN for each half of the islands, about a Gaussian fitted to the other half.

    A Gaussian fitted to the same particles would overfit them.
    """

    angle: float = INITIAL_STEP_SIZE

    async def mutate_particles(
        self,
        density: LogDensity,
        state: ChainState,
        inverse_temperature: float,
        rng: torch.Generator,
    ) -> tuple[ChainState, PCNMutation]:
        """The mutated particles and the adapted mutation."""
        angle = self.angle
        halves = []
        for half, parameters in zip(_split_state(state), self._fit_parameters(state), strict=True):
            initial_position = half.position
            for _ in range(MAX_PCN_EVALUATIONS):
                parameters = replace(parameters, step_size=torch.full_like(half.log_density, angle))
                half, info = await pcn.step(density, half, parameters, rng)
                excess = float(info.acceptance.mean()) - PCN_TARGET_ACCEPTANCE
                angle = min(angle * math.exp(excess), math.pi / 2)
                if _is_decorrelated(half.position - initial_position, parameters.metric):
                    break
            halves.append(half)
        return ChainState(*map(torch.cat, zip(*halves, strict=True))), PCNMutation(angle)

    def create_kernel(self, state: ChainState) -> tuple[Kernel, KernelParameters]:
        """A fixed kernel for the particles at b = 1. It holds the two halves' parameters."""
        half_parameters = self._fit_parameters(state)

        async def step(
            density: LogDensity, state: ChainState, _: KernelParameters, rng: torch.Generator
        ) -> tuple[ChainState, TransitionInfo]:
            results = [
                await pcn.step(density, half, parameters, rng)
                for half, parameters in zip(_split_state(state), half_parameters, strict=True)
            ]
            halves, infos = zip(*results, strict=True)
            return (
                ChainState(*map(torch.cat, zip(*halves, strict=True))),
                TransitionInfo(*map(torch.cat, zip(*infos, strict=True))),
            )

        angles = torch.full_like(state.log_density, self.angle)
        return step, replace(half_parameters[0], step_size=angles)

    def _fit_parameters(self, state: ChainState) -> list[KernelParameters]:
        halves = _split_state(state)
        angles = torch.full_like(halves[0].log_density, self.angle)
        gaussians = [fit_particles(half.position) for half in reversed(halves)]
        return [
            KernelParameters(gaussian.metric, angles, 0.0, 1, gaussian.mean)
            for gaussian in gaussians
        ]


class _TemperedDensity(LogDensity):
    """`density` at an inverse temperature, with its own evaluation count."""

    def __init__(self, density: LogDensity, inverse_temperature: float) -> None:
        super().__init__(density.function, is_differentiable=density.is_differentiable)
        self._density = density
        self._inverse_temperature = inverse_temperature

    async def _compute_values(self, position: Tensor) -> tuple[Tensor, ...]:
        state = _temper_state(await self._density.evaluate(position), self._inverse_temperature)
        return state.log_density, state.gradient


def _create_hmc_parameters(state: ChainState, metric: Metric, step_size: float) -> KernelParameters:
    step_sizes = torch.full_like(state.log_density, step_size)
    return KernelParameters(metric, step_sizes, math.pi / 2, MAX_HMC_STEPS)


def _is_decorrelated(displacements: Tensor, metric: Metric) -> bool:
    return bool(metric.whiten(displacements).square().mean() > TARGET_SQUARED_DISPLACEMENT)


def _split_state(state: ChainState) -> list[ChainState]:
    """The first and the second half of the particles."""
    return [ChainState(*half) for half in zip(*(tensor.chunk(2) for tensor in state), strict=True)]


def _temper_state(state: ChainState, exponent: float) -> ChainState:
    """The state with its likelihood raised to `exponent`, which needs no evaluation."""
    log_prior = -0.5 * state.position.square().sum(1)
    return ChainState(
        state.position,
        log_prior + exponent * (state.log_density - log_prior),
        exponent * (state.gradient + state.position) - state.position,
    )


def _compute_log_likelihoods(particles: ChainState) -> Tensor:
    """``(ISLAND_COUNT, island_size)``."""
    log_likelihoods = particles.log_density + 0.5 * particles.position.square().sum(1)
    return log_likelihoods.view(ISLAND_COUNT, -1)


def _find_next_temperature(state: TemperingState) -> float:
    """The largest b <= 1 whose weights keep `TARGET_ESS_FRACTION` of the solved particles."""
    log_likelihoods = _compute_log_likelihoods(state.particles)
    log_likelihoods = log_likelihoods[log_likelihoods.isfinite()]
    log_likelihoods = log_likelihoods - log_likelihoods.max()
    current = state.inverse_temperature

    def has_target_ess(increment: float) -> bool:
        weights = (increment * log_likelihoods).exp()
        return bool(weights.mean().square() >= TARGET_ESS_FRACTION * weights.square().mean())

    if has_target_ess(1 - current):
        return 1.0
    low, high = MIN_LOG_INCREMENT, math.log(1 - current)
    for _ in range(BISECTION_COUNT):
        middle = (low + high) / 2
        low, high = (middle, high) if has_target_ess(math.exp(middle)) else (low, middle)
    return min(max(current + math.exp(low), MIN_TEMPERATURE_RATIO * current), 1.0)


def _resample_at_temperature(
    state: TemperingState, inverse_temperature: float, rng: torch.Generator
) -> TemperingState:
    increment = inverse_temperature - state.inverse_temperature
    log_weights = increment * _compute_log_likelihoods(state.particles)
    log_integrals = state.log_integrals + log_weights.logsumexp(1) - math.log(log_weights.shape[1])
    return state._replace(
        particles=state.particles.select_rows(_sample_ancestors(log_weights, rng)),
        log_integrals=log_integrals,
        inverse_temperature=inverse_temperature,
    )


def _sample_ancestors(log_weights: Tensor, rng: torch.Generator) -> Tensor:
    """Indices from systematic resampling within each island, which keeps the particles' order."""
    island_count, island_size = log_weights.shape
    strata = torch.arange(island_size, device=log_weights.device)
    quantiles = (strata + 1 - sample_uniform_like(log_weights[:, :1], rng)) / island_size
    cumulative_weights = log_weights.softmax(1).cumsum(1)
    indices = torch.searchsorted(cumulative_weights / cumulative_weights[:, -1:], quantiles)
    offsets = island_size * torch.arange(island_count, device=indices.device)[:, None]
    return (indices + offsets).flatten()
