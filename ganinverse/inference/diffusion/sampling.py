"""The posteriors of a diffusion prior: sample each measurement, and check its draws."""

import time
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...checks.failed_solves import check_failed_solves
from ...checks.predictive import check_predictions
from ...checks.residuals import CHECKED_DRAWS, check_likelihood, compute_scores
from ...posterior.diagnostics import Check, Diagnostics
from ...posterior.draws import FieldDraws
from ...posterior.result import Posterior
from ...priors.diffusion.prior import DiffusionPrior
from ...runtime.chunking import split_chunks
from ...runtime.progress import create_progress_bar
from ...runtime.rng import make_rng, sample_seed
from ...runtime.validation import find_finite_rows
from ...storage.checkpoint import Checkpoint
from ...training.progress_check import MIN_STEPS, check_training
from ..initialization import InferenceContext
from ..missing_data import drop_missing_readings, restore_missing_readings
from .annealing import Schedule
from .controller import AnnealingController
from .guidance import Guidance
from .options import AnnealingConfig
from .prior_checks import check_denoising_error, check_modes

#: The fraction of each measurement's time that is reserved for the checks of its draws.
CHECK_TIME_FRACTION = 0.05

#: The self-calibration of each schedule, which the measurements of one call share.
type SpreadChecks = dict[Schedule, Check]


def sample_diffusion_posteriors(
    context: InferenceContext,
    measurements: Tensor,
    config: AnnealingConfig,
    checkpoint: Checkpoint,
    deadline: float,
    progress: bool | None,
) -> list[Posterior]:
    """One posterior for each measurement, which gets its fraction of the remaining time."""
    prior = context.prior
    assert isinstance(prior, DiffusionPrior)
    rng = make_rng(checkpoint.seed, "annealing")
    posteriors = []
    spread_checks: SpreadChecks = {}
    with create_progress_bar("Sampling", len(measurements), progress) as progress_bar:

        def report_progress(index: int, fraction: float) -> None:
            progress_bar.update(max(index + fraction - progress_bar.n, 0))

        for index, measurement in enumerate(measurements):
            start_time = time.perf_counter()
            seconds = (deadline - start_time) / (len(measurements) - index)
            present_context, readings = drop_missing_readings(context, measurement)
            controller = AnnealingController(
                Guidance(present_context.problem, prior),
                readings,
                config,
                sample_seed(rng),
                start_time + (1 - CHECK_TIME_FRACTION) * seconds,
                checkpoint.create_scope(f"measurement {index}"),
                partial(report_progress, index),
            )
            # Missing readings change the problem, and so its calibration.
            shared_checks = {} if measurement.isnan().any() else spread_checks
            posterior = restore_missing_readings(
                _build_posterior(controller, shared_checks), measurement
            )
            posterior.settings.update(
                seed=checkpoint.seed, seconds=round(time.perf_counter() - start_time, 1)
            )
            posteriors.append(posterior)
            report_progress(index, 1.0)
    return posteriors


@torch.no_grad()
def _build_posterior(controller: AnnealingController, spread_checks: SpreadChecks) -> Posterior:
    """Draws for which the model fails are dropped, as MCMC rejects them."""
    guidance = controller.guidance
    problem = guidance.problem
    prior = guidance.prior
    draw_count = controller.config.draw_count
    result = controller.sample()
    predictions = controller.predict_readings(result.draws.fields)
    is_solved = find_finite_rows(predictions)
    if (solved_count := int(is_solved.sum())) < 2:
        raise ValueError(
            f"The model returned NaN or infinity for {len(is_solved) - solved_count} of "
            f"{len(is_solved)} draws. Check that it can solve fields like the examples."
        )
    fields = result.draws.fields[is_solved]
    noise_latents = result.draws.noise_latents[is_solved]
    diagnostics = _check_draws(
        controller,
        fields[:CHECKED_DRAWS],
        predictions[is_solved][:CHECKED_DRAWS],
        noise_latents[:CHECKED_DRAWS],
        is_complete=result.draws.is_complete,
    )
    if result.draws.has_failed_solves or not is_solved.all():
        diagnostics = diagnostics.add_results(
            check_failed_solves(problem.predict_reshaped, fields, prior.latent_dim, prior.device)
        )
    if solved_count < draw_count:
        message = f"The budget or failed solves left {solved_count:,} of {draw_count:,} draws."
        diagnostics = diagnostics.add_results(advisories=[message])
    diagnostics = replace(diagnostics, checks=(*result.checks, *diagnostics.checks))
    if diagnostics.converged:
        if result.schedule not in spread_checks:
            spread_checks[result.schedule] = controller.calibrate_schedule(result.schedule)
        diagnostics = diagnostics.add_results(spread_checks[result.schedule])
    unknown_noise = guidance.unknown_noise
    return Posterior(
        FieldDraws(
            lambda: split_chunks(fields[:draw_count], prior.latent_dim), fields[:draw_count].numel()
        ),
        controller.measurement.clone(),
        diagnostics,
        problem.model_info.layout,
        {
            **problem.describe(),
            "prior": prior.describe(),
            "device": str(prior.device),
            "sampler": f"Guided diffusion, {result.schedule.describe()}",
            "ended": "two schedules agreed"
            if diagnostics.converged
            else "no two schedules agreed within the limits",
            "gradients": controller.evaluation_count,
        },
        noise_level=unknown_noise.level(noise_latents[None, :draw_count])
        if unknown_noise
        else None,
    )


def _check_draws(
    controller: AnnealingController,
    fields: Tensor,
    predictions: Tensor,
    noise_latents: Tensor,
    *,
    is_complete: bool,
) -> Diagnostics:
    """The predictive checks, and those of the prior. Incomplete draws say nothing of the bounds."""
    problem = controller.guidance.problem
    prior = controller.guidance.prior
    record = prior.record
    measurement = controller.measurement
    fields = fields.to(prior.device)
    noise_factors = controller.compute_noise_factors(noise_latents)
    scores = compute_scores(problem.nominal_noise, measurement, predictions, noise_factors)
    diagnostics = check_predictions(
        problem,
        measurement,
        fields,
        predictions,
        scaling=prior.scaling if is_complete else None,
        noise_factors=noise_factors,
        likelihood_checks=check_likelihood(scores, measurement, "the noise"),
    )
    standardized_fields = prior.scaling.standardize_fields(fields).to(prior.denoiser.mean.dtype)
    # The initial weights are optimal for Gaussian examples, whose score need not fall.
    may_skip_test = record.steps >= MIN_STEPS and not (record.diverged or len(prior.class_values))
    return diagnostics.add_results(
        check_denoising_error(prior, standardized_fields),
        check_modes(prior, standardized_fields),
        failed_checks=() if may_skip_test else check_training(record),
        advisories=record.warnings,
    )
