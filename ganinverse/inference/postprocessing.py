"""Decode latent draws into a `Posterior`, and run its diagnostic checks."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..checks.failed_solves import check_failed_solves, compute_failed_fraction
from ..checks.predictive import check_predictions
from ..checks.residuals import CHECKED_DRAWS, check_likelihood, compute_scores
from ..mcmc import ChainDiagnostics
from ..posterior.diagnostics import Diagnostics
from ..posterior.draws import FieldDraws
from ..posterior.result import Posterior
from ..runtime.chunking import subsample_evenly
from ..runtime.rng import make_rng, sample_seed
from ..training.progress_check import check_training
from .initialization import InferenceContext
from .log_density import LatentPosterior
from .prior_checks import check_prior_data_conflict

EXACT_GENERATOR_ADVISORY = (
    "The trained generator is taken as exact, so the intervals leave out what it cannot draw and "
    "can be too narrow. Leave out generator_error=False."
)
OUTLIER_MESSAGE = (
    "The prior cannot explain this measurement: the field that fits it is unlike every example. "
    "Check the units and the orientation, or train on examples that resemble it."
)
LINEARIZATION_CAUSE = (
    "The model is not linear over the generator's error, so the posterior is wider than the "
    "measurement allows. Train longer, pass generator_error='sampled', or use train_amortized."
)
FAILED_SOLVES_ADVISORY = (
    "The model fails for {:.0%} of the prior's fields. None is near the draws, but a separate mode "
    "of the posterior among them would be missed."
)


def assemble_posterior(
    context: InferenceContext,
    density: LatentPosterior,
    measurement: Tensor,
    positions: Tensor,
    map_position: Tensor,
    sampler_diagnostics: Diagnostics,
    max_stored_values: int,
    rng: torch.Generator,
    *,
    has_bounds_test: bool = True,
) -> Posterior:
    """Decode `positions`, and add the predictive and prior checks to `sampler_diagnostics`.

    Args:
        positions: ``(n, d)`` draws, on the CPU.
        map_position: The position with the highest known density.
        max_stored_values: The maximum number of field values that the posterior stores.
        has_bounds_test: False for draws from a tempered likelihood, whose residual is large
            whether or not the field is within the examples' bounds.
    """
    device = context.device
    trained = context.trained_prior
    checked_positions = subsample_evenly(positions, CHECKED_DRAWS)
    fields = torch.cat(list(density.create_field_source(checked_positions, sample_seed(rng))())).to(
        device
    )
    diagnostics = _check_draws(
        context, density, measurement, checked_positions, fields, rng, has_bounds_test
    )
    diagnostics = _check_truncation(
        diagnostics, density, positions, sampler_diagnostics.chains, device
    )
    is_exact = context.prior is trained
    if trained:
        is_outlier = trained.span.is_outlier(trained.scaling.standardize_fields(fields).mean(0))
        diagnostics = diagnostics.add_results(
            failed_checks=(*[OUTLIER_MESSAGE] * is_outlier, *check_training(trained.record)),
            advisories=(*trained.record.warnings, *[EXACT_GENERATOR_ADVISORY] * is_exact),
        )
    diagnostics = diagnostics.add_results(
        failed_checks=sampler_diagnostics.failed_checks, advisories=sampler_diagnostics.advisories
    )
    (map_field,) = next(density.create_field_source(map_position[None], None)()).cpu()
    return Posterior(
        FieldDraws(density.create_field_source(positions, sample_seed(rng)), max_stored_values),
        measurement.clone(),
        replace(diagnostics, chains=sampler_diagnostics.chains),
        context.problem.model_info.layout,
        {
            **context.problem.describe(),
            "prior": context.prior.describe(),
            "generator error": "modelled" if trained and not is_exact else "none assumed",
            "device": str(device),
        },
        map=map_field,
    )


def _check_draws(
    context: InferenceContext,
    density: LatentPosterior,
    measurement: Tensor,
    positions: Tensor,
    fields: Tensor,
    rng: torch.Generator,
    has_bounds_test: bool,
) -> Diagnostics:
    """The predictive checks of the draws, and tests of the likelihood and prior at `positions`."""
    device = context.device
    trained = context.trained_prior
    marginal = density.marginal
    latents = density.get_latent(positions)
    noise_factors = density.compute_noise_factors(positions)
    predictions = density.predict(positions.to(device))
    scores = compute_scores(density.noise, measurement, predictions.cpu(), noise_factors)
    unit = "the noise and the generator's error" if marginal else "the noise"
    likelihood_checks = check_likelihood(scores, measurement, unit)
    failed_checks = check_prior_data_conflict(latents)
    explained_misfit = 0.0
    if marginal:
        innovations = marginal.compute_innovations(density.measurement, predictions)
        error_rng = make_rng(sample_seed(rng), "errors", device)
        failed_checks += density.error_sampler.check_errors(latents, innovations, error_rng)
        predictions = density.predict_fields(fields)
        explained_misfit = math.inf if all(check.passed for check in likelihood_checks) else 0.0
    diagnostics = check_predictions(
        context.problem,
        measurement,
        fields,
        predictions.cpu(),
        scaling=trained.scaling if trained and has_bounds_test else None,
        noise_factors=noise_factors,
        likelihood_checks=likelihood_checks,
        known_misfit=(explained_misfit, LINEARIZATION_CAUSE),
    )
    return diagnostics.add_results(failed_checks=failed_checks)


def _check_truncation(
    diagnostics: Diagnostics,
    density: LatentPosterior,
    positions: Tensor,
    chains: ChainDiagnostics | None,
    device: torch.device,
) -> Diagnostics:
    """Add the test of failed solves, if the model fails for a draw of the prior or of a sampler."""
    field_size = math.prod(density.prior.shape)
    rng = make_rng(0, "prior draws")
    prior_draws = torch.randn(
        CHECKED_DRAWS, positions.shape[1], generator=rng, dtype=positions.dtype
    )
    prior_fraction = compute_failed_fraction(density.predict, prior_draws, field_size, device)
    has_failed_transitions = chains is not None and chains.failures > 0
    if not (prior_fraction or has_failed_transitions):
        return diagnostics
    check = check_failed_solves(density.predict, positions, field_size, device)
    may_hide_mode = check.passed and prior_fraction > 0
    return diagnostics.add_results(
        check, advisories=[FAILED_SOLVES_ADVISORY.format(prior_fraction)] * may_hide_mode
    )
