"""A mixture of Laplace approximations: the search for modes, and jumps between them."""

import math
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from ..runtime.rng import sample_uniform_like
from ..storage.schema import register_checkpoint_type
from . import hmc
from .base import ChainState, KernelParameters, LogDensity, TransitionInfo
from .integrator import compute_acceptance_probability
from .laplace import Gaussian, fit_laplace
from .lbfgs import START_TOLERANCE, run_lbfgs
from .metric import Metric

# All of these are heuristic.

MAX_MODE_COUNT = 8
#: After this many modes that only one optimum each belongs to, there are too many to enumerate.
MAX_SINGLETON_COUNT = 3
#: A mode whose log mass is this many nats below the largest is ignored.
NEGLIGIBLE_LOG_MASS = 12.0
#: Preconditioned L-BFGS iterations, after which an optimum within one std belongs to the mode.
ASSIGNMENT_ITERATIONS = 20
#: The importance sample that estimates a mode's mass within the ellipsoid outside which its
#: Gaussian has probability `TAIL_PROBABILITY`.
IMPORTANCE_DRAW_COUNT = 128
TAIL_PROBABILITY = 0.01
#: A mode is missing if that mass exceeds this factor times the draws' fraction, plus this margin.
MISSING_MASS_FACTOR = 1.5
MISSING_MASS_MARGIN = 0.02


@register_checkpoint_type
@dataclass(frozen=True)
class LaplaceMixture:
    """The Laplace approximations at a density's modes, in descending order of mass.

    Attributes:
        log_masses: ``(modes,)``, unnormalized.
        is_complete: Whether every optimum with a significant mass belongs to a component.
    """

    gaussians: list[Gaussian]
    log_masses: Tensor
    is_complete: bool

    @property
    def is_unimodal(self) -> bool:
        """Whether the search found exactly one mode."""
        return self.is_complete and len(self.gaussians) == 1

    @property
    def mixture_weights(self) -> Tensor:
        """The mean of the normalized masses and uniform weights, since a mass can be inaccurate."""
        return (self.log_masses.softmax(0) + 1 / len(self.gaussians)) / 2

    def distribute_starts(self, starts: Tensor) -> Tensor:
        """``(chains, d)`` `starts`, changed so that each mode has a chain."""
        modes = torch.stack([gaussian.mean for gaussian in self.gaussians])
        if self.is_complete:
            return modes[torch.arange(len(starts)) % len(modes)]
        return torch.cat([modes, starts[1:]])[: len(starts)]

    def sample(self, draw_count: int, rng: torch.Generator) -> Tensor:
        components = torch.multinomial(
            self.mixture_weights, draw_count, replacement=True, generator=rng
        )
        draws = torch.stack([gaussian.sample(draw_count, rng) for gaussian in self.gaussians])
        return draws[components, torch.arange(draw_count, device=components.device)]

    def compute_log_weights(self, positions: Tensor, log_densities: Tensor) -> Tensor:
        """`log_densities` minus the mixture's log density at `positions`."""
        component_log_densities = torch.stack(
            [-gaussian.compute_log_weights(positions, 0.0) for gaussian in self.gaussians], 1
        )
        return log_densities - (component_log_densities + self.mixture_weights.log()).logsumexp(1)

    async def step(
        self,
        density: LogDensity,
        state: ChainState,
        parameters: KernelParameters,
        rng: torch.Generator,
    ) -> tuple[ChainState, TransitionInfo]:
        """A kernel: one HMC transition, then an independence proposal from the mixture."""
        state, info = await hmc.step(density, state, parameters, rng)
        proposal = await density.evaluate(self.sample(len(state.position), rng))
        acceptance = compute_acceptance_probability(
            self.compute_log_weights(state.position, state.log_density)
            - self.compute_log_weights(proposal.position, proposal.log_density)
        )
        is_accepted = sample_uniform_like(acceptance, rng) < acceptance
        return state.replace_rows(is_accepted, proposal), info

    async def has_missing_mode(
        self, density: LogDensity, draws: Tensor, log_integral: float, rng: torch.Generator
    ) -> bool:
        """Whether importance sampling finds far more mass at a mode than ``(n, d)`` `draws` do."""
        radius = math.sqrt(special.chdtri(draws.shape[1], TAIL_PROBABILITY))
        for gaussian in self.gaussians:
            probes, log_weights = await gaussian.sample_with_weights(
                density, IMPORTANCE_DRAW_COUNT, rng
            )
            log_weights = log_weights.masked_fill(
                gaussian.compute_distances(probes) > radius, -math.inf
            )
            # Without its two largest weights, the estimate is seldom too high.
            log_sum = log_weights.sort().values[:-2].logsumexp(0)
            mass = (log_sum - math.log(IMPORTANCE_DRAW_COUNT) - log_integral).exp()
            draw_fraction = (gaussian.compute_distances(draws.to(probes)) < radius).double().mean()
            if mass > MISSING_MASS_FACTOR * draw_fraction + MISSING_MASS_MARGIN:
                return True
        return False


async def fit_laplace_mixture(
    density: LogDensity,
    optima: Tensor,
    rng: torch.Generator,
    deadline: float = math.inf,
    initial_metric: Metric | None = None,
) -> LaplaceMixture:
    """Cluster ``(n, d)`` `optima`, in descending order of density, and fit each cluster's mode."""
    gaussians: list[Gaussian] = []
    log_masses: list[Tensor] = []
    singleton_count = 0
    while len(optima) and len(gaussians) < MAX_MODE_COUNT and singleton_count < MAX_SINGLETON_COUNT:
        gaussian = await fit_laplace(density, optima[0], rng, deadline, initial_metric)
        mode = await density.evaluate(gaussian.mean[None])
        gaussians.append(gaussian)
        log_masses.append(gaussian.compute_log_weights(mode.position, mode.log_density))
        optima = optima[1:]
        if not len(optima):
            break
        refined = await run_lbfgs(
            density, optima, ASSIGNMENT_ITERATIONS, START_TOLERANCE, deadline, gaussian.metric
        )
        is_assigned = gaussian.compute_distances(refined.position) < 1
        singleton_count += not is_assigned.any()
        # A mode's mass is at most its maximum likelihood times the mass of the whole prior.
        log_mass_bounds = refined.log_density + 0.5 * (
            refined.position.square() + math.log(2 * math.pi)
        ).sum(1)
        is_significant = log_mass_bounds > max(log_masses) - NEGLIGIBLE_LOG_MASS
        optima = refined.position[~is_assigned & is_significant]
    sorted_masses, order = torch.cat(log_masses).sort(descending=True)
    mode_count = max(int((sorted_masses > sorted_masses[0] - NEGLIGIBLE_LOG_MASS).sum()), 1)
    return LaplaceMixture(
        [gaussians[index] for index in order[:mode_count]],
        sorted_masses[:mode_count],
        is_complete=not len(optima),
    )
