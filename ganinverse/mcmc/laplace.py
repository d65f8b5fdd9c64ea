"""Gaussian approximations of a density: from its Hessian at a mode, or from its draws."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.rng import sample_normal_like
from ..storage.schema import register_checkpoint_type
from .base import LogDensity
from .lbfgs import run_lbfgs
from .metric import Metric

# All of these are heuristic. Curvatures are eigenvalues of the Hessian of -log density minus the
# identity, which is the prior's Hessian.

#: The ranks at which the Hessian is sketched, in order.
RANKS = (192, 512, 1280, 2560)
#: The whole Hessian is computed if the dimension is at most this multiple of the rank.
DENSE_RANK_FACTOR = 1.6
#: The rank is sufficient if `OVERSAMPLING_COUNT` curvatures are below `CURVATURE_TOLERANCE`.
OVERSAMPLING_COUNT = 8
CURVATURE_TOLERANCE = 0.05
#: Directions with a smaller curvature are dropped.
MIN_RETAINED_CURVATURE = 1e-3
#: A floor on the precision: no direction is more than twice as wide as the prior.
MIN_PRECISION = 0.25
#: Finite-difference steps, in prior stds, for the range sketch and for the projected Hessian.
SKETCH_STEP = 1e-2
PROJECTION_STEP = 1e-3
#: Above this curvature the Hessian is recomputed, with steps of `REFINEMENT_STEP` posterior stds.
ILL_CONDITIONED_CURVATURE = 1e3
REFINEMENT_STEP = 0.03
#: A metric is tested with this many probes of this size, in its stds, to this relative tolerance.
METRIC_PROBE_COUNT = 4
METRIC_PROBE_STEP = 0.1
METRIC_TOLERANCE = 0.03
#: The metric is tested again if the mode is more than this many stds from the initial position.
MAX_MODE_SHIFT = 0.3
#: Preconditioned L-BFGS iterations after the first and the second Hessian, and their tolerance.
MODE_ITERATIONS = 30
REFINED_MODE_ITERATIONS = 10
MODE_TOLERANCE = 1e-8
#: Sampling error alone spreads the principal stds of n standard normal draws over about
#: 1 +- sqrt(d / n). A fit retains those outside this multiple of that range.
SAMPLING_ERROR_FACTOR = 1.3


@register_checkpoint_type
class Gaussian(NamedTuple):
    """The distribution of mean + metric.unwhiten(u), for u ~ N(0, I)."""

    mean: Tensor
    metric: Metric

    def sample(self, draw_count: int, rng: torch.Generator) -> Tensor:
        whitened = sample_normal_like(self.mean.expand(draw_count, -1), rng)
        return self.mean + self.metric.unwhiten(whitened)

    def compute_distances(self, positions: Tensor) -> Tensor:
        """The Mahalanobis distances of ``(n, d)`` positions from the mean."""
        return self.metric.whiten(positions - self.mean).norm(dim=1)

    def compute_log_weights(self, positions: Tensor, log_densities: Tensor | float) -> Tensor:
        """`log_densities` minus this Gaussian's log density at `positions`."""
        log_normalizer = self.metric.compute_log_determinant() + len(self.mean) / 2 * math.log(
            2 * math.pi
        )
        return log_densities + 0.5 * self.compute_distances(positions).square() + log_normalizer

    async def sample_with_weights(
        self, density: LogDensity, draw_count: int, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Independent draws, and their log importance weights for `density`."""
        state = await density.evaluate(self.sample(draw_count, rng))
        return state.position, self.compute_log_weights(state.position, state.log_density)


async def fit_laplace(
    density: LogDensity,
    start: Tensor,
    rng: torch.Generator,
    deadline: float = math.inf,
    initial_metric: Metric | None = None,
    max_rank: int = RANKS[-1],
) -> Gaussian:
    """The Laplace approximation at the mode near ``(d,)`` `start`.

    The density must be a standard normal times a likelihood. Its negative log Hessian is then the
    identity plus a term that has low rank if the measurement constrains few directions. Central
    differences of gradients estimate that term.

    Args:
        deadline: A value of `time.perf_counter`, after which the rank and the mode are final.
        initial_metric: Used if it matches the Hessian, as another measurement's does for a linear
            model.
        max_rank: Limits the rank, but not below the first of `RANKS`.
    """
    ranks = [RANKS[0], *(rank for rank in RANKS[1:] if rank <= max_rank)]
    metric = initial_metric
    if metric is None or not await _is_matching_hessian(metric, density, start, rng):
        metric = await _estimate_hessian_metric(density, start, ranks, rng, deadline)
    optimum = await run_lbfgs(
        density, start[None], MODE_ITERATIONS, MODE_TOLERANCE, deadline, metric
    )
    mode = optimum.position[0]
    has_moved = metric.whiten((mode - start)[None]).norm() > MAX_MODE_SHIFT
    if has_moved and not await _is_matching_hessian(metric, density, mode, rng):
        metric = await _estimate_hessian_metric(density, mode, ranks, rng, deadline)
        optimum = await run_lbfgs(
            density, mode[None], REFINED_MODE_ITERATIONS, MODE_TOLERANCE, deadline, metric
        )
    return Gaussian(optimum.position[0], metric)


async def _is_matching_hessian(
    metric: Metric, density: LogDensity, position: Tensor, rng: torch.Generator
) -> bool:
    """Whether `metric` whitens the Hessian at `position`, along a few random directions."""
    probes = METRIC_PROBE_STEP * sample_normal_like(position.expand(METRIC_PROBE_COUNT, -1), rng)
    offsets = metric.unwhiten(probes)
    state = await density.evaluate(position + torch.cat([offsets, -offsets]))
    forward_gradient, backward_gradient = state.gradient.chunk(2)
    error = metric.whiten_gradient(backward_gradient - forward_gradient) / 2 - probes
    return bool(error.norm() < METRIC_TOLERANCE * probes.norm())


async def _estimate_hessian_metric(
    density: LogDensity, position: Tensor, ranks: list[int], rng: torch.Generator, deadline: float
) -> Metric:
    """The metric of the Hessian H of -log density, by a randomized eigendecomposition of H - I."""

    async def apply_likelihood_hessian(directions: Tensor, steps: Tensor | float) -> Tensor:
        """(H - I) times each row; zero where a solve failed."""
        offsets = directions * steps
        state = await density.evaluate(position + torch.cat([offsets, -offsets]))
        forward_gradient, backward_gradient = state.gradient.chunk(2)
        is_solved = state.log_density.isfinite().view(2, -1).all(0)
        products = (backward_gradient - forward_gradient) / (2 * steps) - directions
        return products * is_solved[:, None]

    dimension = len(position)
    sketch = position.new_zeros(0, dimension)
    for rank in ranks:
        if is_dense := DENSE_RANK_FACTOR * rank >= dimension:
            basis = torch.eye(dimension, dtype=position.dtype, device=position.device)
        else:
            probes = sample_normal_like(position.expand(rank - len(sketch), -1), rng)
            sketch = torch.cat(
                [sketch, await apply_likelihood_hessian(probes / dimension**0.5, SKETCH_STEP)]
            )
            basis = torch.linalg.qr(sketch.T).Q.T
        products = await apply_likelihood_hessian(basis, PROJECTION_STEP)
        curvatures, rotation = torch.linalg.eigh((products @ basis.T + basis @ products.T) / 2)
        basis = rotation.T @ basis
        is_resolved = (
            is_dense or curvatures.abs().kthvalue(OVERSAMPLING_COUNT).values < CURVATURE_TOLERANCE
        )
        if is_resolved or time.perf_counter() > deadline:
            break
    # Rounding errors of the large curvatures contaminate the small ones. In the eigenbasis, each
    # direction can have its own finite-difference step.
    if curvatures.max() > ILL_CONDITIONED_CURVATURE:
        steps = REFINEMENT_STEP * (1 + curvatures.abs()[:, None]).rsqrt()
        products = await apply_likelihood_hessian(basis, steps) @ basis.T
        # Of an entry's two estimates, the one from a step along the flatter axis is more accurate.
        curvatures, rotation = torch.linalg.eigh(products, UPLO="U")
        basis = rotation.T @ basis
    is_retained = curvatures.abs() > MIN_RETAINED_CURVATURE
    stds = (1 + curvatures[is_retained]).abs().clamp(min=MIN_PRECISION).rsqrt()
    return Metric(torch.ones_like(position), basis[is_retained].T.contiguous(), stds)


def fit_particles(positions: Tensor) -> Gaussian:
    """The mean of ``(n, d)`` draws, and their stds where these differ significantly from 1."""
    draw_count, dimension = positions.shape
    mean = positions.mean(0)
    _, singular_values, directions = torch.linalg.svd(positions - mean, full_matrices=False)
    stds = singular_values / math.sqrt(max(draw_count - 1, 1))
    sampling_error = SAMPLING_ERROR_FACTOR * math.sqrt(dimension / draw_count)
    is_retained = ((stds - 1).abs() > sampling_error) & (stds > 1e-12)
    metric = Metric(torch.ones_like(mean), directions[is_retained].T, stds[is_retained])
    return Gaussian(mean, metric)
