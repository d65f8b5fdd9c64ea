"""The Laplace approximation: the Gaussian with the posterior's curvature at its dominant mode."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from ..mcmc.base import LogDensity
from ..mcmc.chains import Evidence
from ..mcmc.coroutines import run_coroutine
from ..mcmc.laplace import Gaussian
from ..mcmc.linear_gaussian import (
    IllConditionedError,
    LinearGaussianSolver,
    LinearOperator,
    create_solver,
)
from ..mcmc.metric import Metric
from ..mcmc.mixture import fit_laplace_mixture
from ..mcmc.sampling import check_storage
from ..posterior.diagnostics import Diagnostics
from ..posterior.draws import MAX_STORED_VALUES
from ..posterior.result import Posterior, warn_if_untrusted
from ..priors import Prior
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import GaussianNoise
from ..runtime.chunking import map_rows
from ..runtime.devices import Device, disable_reduced_precision, resolve_device
from ..runtime.rng import make_rng, resolve_seed, sample_seed
from ..runtime.validation import Array, validate_integer
from .initialization import GeneratorErrorMode, InferenceContext
from .log_density import LatentPosterior, predict_from_latent
from .missing_data import drop_missing_readings, restore_missing_readings
from .postprocessing import assemble_posterior
from .prior_checks import IMPORTANCE_SAMPLE_COUNT

#: The maximum number of optima that are compared as modes. Heuristic.
MAX_OPTIMUM_COUNT = 8
#: The approximation passes if the std of the log importance weights is below this. Heuristic.
MAX_LOG_WEIGHT_STD = 0.5
#: The tail test widens the Gaussian by these factors, up to the prior's std. Heuristic.
TAIL_WIDTH_FACTORS = (3, 10, 1e6)
#: The tail is the region in which the Gaussian has this probability. Heuristic.
TAIL_PROBABILITY = 1e-6
#: The approximation fails if the posterior's mass in that region exceeds this. Heuristic.
MAX_TAIL_MASS = 0.005
NON_GAUSSIAN_MESSAGE = (
    "The posterior {}, so its Laplace approximation may have the wrong mean and variance. "
    "Use sample_posterior."
)


class _Approximation(NamedTuple):
    """``(draws, d)`` positions on the CPU, and the mode.

    Attributes:
        metric: The curvature, if it was estimated. It is the next measurement's initial guess.
    """

    density: LatentPosterior
    positions: Tensor
    mode: Tensor
    evidence: Evidence | None
    failed_checks: tuple[str, ...] = ()
    metric: Metric | None = None


@disable_reduced_precision()
def laplace_posterior(
    problem: InverseProblem,
    prior: Prior,
    y: Array,
    *,
    draws: int = 1000,
    seed: int | None = None,
    generator_error: GeneratorErrorMode = True,
    device: Device = None,
) -> Posterior | list[Posterior]:
    """The Laplace approximation in the latent: exact for a Gaussian prior and a linear model.

    Its diagnostics fail if the posterior has competing modes or is far from Gaussian. The arguments
    are those of `sample_posterior`.
    """
    draws = validate_integer(draws, "draws", minimum=2)
    seed = resolve_seed(seed)
    context, measurements, is_single = InferenceContext.from_arguments(
        problem, prior, y, generator_error, resolve_device(device)
    )
    if not context.differentiable:
        raise ValueError(
            "The Laplace approximation needs the model's gradient, but its output has none. Use "
            "sample_posterior, or give forward_models.NumpyModel a gradient."
        )
    check_storage(1, draws, context.prior.latent_dim)
    posteriors = list(iter_laplace_posteriors(context, measurements, draws, seed))
    warn_if_untrusted(posteriors)
    return posteriors[0] if is_single else posteriors


@torch.no_grad()
def iter_laplace_posteriors(
    full_context: InferenceContext,
    measurements: Tensor,
    draw_count: int,
    seed: int,
    optimum_count: int = MAX_OPTIMUM_COUNT,
) -> Iterator[Posterior]:
    """A posterior for each of `measurements`. A linear model is factorized once for all of them."""
    rng = make_rng(seed, "starts")
    metric = None
    linear_rng = make_rng(seed, "linear gaussian", full_context.device)
    get_shared_solver = cache(partial(_create_exact_solver, full_context, linear_rng))
    for full_measurement in measurements:
        context, measurement = drop_missing_readings(full_context, full_measurement)
        start_time = time.perf_counter()
        has_missing_readings = context is not full_context
        solver = (
            _create_exact_solver(context, linear_rng)
            if has_missing_readings
            else get_shared_solver()
        )
        result = solver and _sample_exact_posterior(
            solver, context.build_density(measurement), draw_count, linear_rng
        )
        result = result or _fit_gaussian_at_mode(
            context, measurement, draw_count, optimum_count, metric, rng
        )
        density, positions, mode, evidence, failed_checks, metric = result
        diagnostics = Diagnostics(failed_checks=failed_checks)
        max_stored_values = MAX_STORED_VALUES // len(measurements)
        posterior = assemble_posterior(
            context, density, measurement, positions, mode, diagnostics, max_stored_values, rng
        )
        seconds = round(time.perf_counter() - start_time, 1)
        yield replace(
            restore_missing_readings(posterior, full_measurement),
            settings={
                **posterior.settings,
                "sampler": "Laplace approximation",
                "seed": seed,
                "seconds": seconds,
            },
            noise_level=density.compute_noise_level(positions[None]),
            evidence=evidence,
        )


def _create_exact_solver(
    context: InferenceContext, rng: torch.Generator
) -> LinearGaussianSolver | None:
    """None unless the noise is Gaussian and the prediction is affine in the latent."""
    problem = context.problem
    prior = context.prior
    noise = problem.noise
    if context.trained_prior is not None or not isinstance(noise, GaussianNoise):
        return None
    origin = torch.zeros(prior.latent_dim, dtype=torch.float64, device=context.device)
    offset = predict_from_latent(problem, prior, origin[None])

    def predict_whitened(latent: Tensor) -> Tensor:
        return noise.normal_scores(predict_from_latent(problem, prior, latent), offset).flatten(1)

    operator = LinearOperator(predict_whitened, origin, offset.numel(), math.prod(prior.shape))
    if not operator.is_linear(rng):
        return None
    try:
        return create_solver(operator, rng)
    except IllConditionedError:
        return None


def _sample_exact_posterior(
    solver: LinearGaussianSolver, density: LatentPosterior, draw_count: int, rng: torch.Generator
) -> _Approximation | None:
    """The closed-form posterior. None if `build_density` does not confirm it at its own draws."""
    noise = density.problem.nominal_noise
    measurement = density.measurement
    mean = measurement.new_zeros(density.prior.latent_dim)
    try:
        # The second pass is iterative refinement: it corrects for rounding in the Jacobian.
        for _ in range(2):
            residual = noise.normal_scores(measurement, density.predict(mean[None])).flatten()
            data = residual + solver.apply(mean[None])[0]
            mean = solver.solve_mean(data)
        positions = mean + solver.sample_deviations(max(draw_count, IMPORTANCE_SAMPLE_COUNT), rng)
    except IllConditionedError:
        return None

    def compute_log_kernel(latent: Tensor) -> Tensor:
        return -0.5 * (latent.square().sum(1) + (data - solver.apply(latent)).square().sum(1))

    log_weights = map_rows(
        lambda latent: density(latent) - compute_log_kernel(latent),
        positions[:IMPORTANCE_SAMPLE_COUNT],
        math.prod(density.prior.shape),
    )
    if not log_weights.std() < MAX_LOG_WEIGHT_STD:
        return None
    evidence = None
    if solver.log_determinant is not None:
        log_integral = float(compute_log_kernel(mean[None])) - solver.log_determinant / 2
        evidence = _estimate_evidence(log_weights, log_integral)
    return _Approximation(density, positions[:draw_count].cpu(), mean, evidence)


def _fit_gaussian_at_mode(
    context: InferenceContext,
    measurement: Tensor,
    draw_count: int,
    optimum_count: int,
    metric: Metric | None,
    start_rng: torch.Generator,
) -> _Approximation:
    """Search for modes, and estimate a low-rank curvature at the one with the most mass."""
    rng = make_rng(sample_seed(start_rng), "laplace", context.device)
    density, _, optima = run_coroutine(
        context.find_starts(measurement, optimum_count, math.inf, start_rng, optimum_count**2)
    )
    target = density.create_log_density()
    modes = run_coroutine(
        fit_laplace_mixture(target, density.to_position(optima), rng, initial_metric=metric)
    )
    gaussian = modes.gaussians[0]
    _, log_weights = run_coroutine(
        gaussian.sample_with_weights(target, IMPORTANCE_SAMPLE_COUNT, rng)
    )
    evidence = None
    failed_checks: list[str] = []
    if not modes.is_unimodal:
        failed_checks.append(NON_GAUSSIAN_MESSAGE.format("has rival modes"))
    elif not log_weights.std() < MAX_LOG_WEIGHT_STD or _has_heavy_tails(
        target, gaussian, log_weights.median(), rng
    ):
        failed_checks.append(NON_GAUSSIAN_MESSAGE.format("is far from Gaussian"))
    else:
        evidence = _estimate_evidence(log_weights, density.compute_log_evidence(0.0))
    positions = gaussian.sample(draw_count, rng).cpu()
    return _Approximation(
        density, positions, gaussian.mean, evidence, tuple(failed_checks), gaussian.metric
    )


def _estimate_evidence(log_weights: Tensor, log_offset: float) -> Evidence:
    """By importance sampling: the log of the mean weight, plus `log_offset`."""
    log_mean = float(log_weights.logsumexp(0)) - math.log(len(log_weights))
    return Evidence(log_mean + log_offset, float(log_weights.std()) / math.sqrt(len(log_weights)))


def _has_heavy_tails(
    target: LogDensity, gaussian: Gaussian, log_mass: Tensor, rng: torch.Generator
) -> bool:
    """Whether wider Gaussians, up to the prior's width, find mass where this one has none."""
    tail_radius = special.chdtri(len(gaussian.mean), TAIL_PROBABILITY) ** 0.5
    stds = gaussian.metric.singular_values
    for factor in TAIL_WIDTH_FACTORS:
        widened_stds = (factor * stds).clamp(max=1).maximum(stds)
        proposal = Gaussian(gaussian.mean, replace(gaussian.metric, singular_values=widened_stds))
        samples, log_weights = run_coroutine(
            proposal.sample_with_weights(target, IMPORTANCE_SAMPLE_COUNT, rng)
        )
        if (
            (log_weights - log_mass).exp() * (gaussian.compute_distances(samples) > tail_radius)
        ).mean() > MAX_TAIL_MASS:
            return True
    return False
