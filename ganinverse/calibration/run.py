"""Simulation-based calibration: invert simulated measurements of known fields."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..amortized.posterior_sampler import AmortizedPosteriorSampler
from ..amortized.sampler import AmortizedSampler
from ..inference.initialization import GeneratorErrorMode, InferenceContext
from ..inference.laplace import iter_laplace_posteriors
from ..inference.posterior_sampler import MCMCPosteriorSampler
from ..posterior.diagnostics import UntrustedWarning
from ..posterior.result import Posterior
from ..posterior.sampler import PosteriorSampler
from ..priors import Prior
from ..problem.inverse_problem import InverseProblem
from ..runtime.chunking import map_rows, subsample_evenly
from ..runtime.devices import Device, disable_reduced_precision, get_device_name, resolve_device
from ..runtime.messages import warn_caller
from ..runtime.progress import create_progress_bar
from ..runtime.rng import make_rng, sample_seed
from ..runtime.validation import (
    Array,
    as_paired,
    as_tensor,
    check_size,
    describe_dropped_pairs,
    find_finite_rows,
    validate_integer,
)
from ..storage.checkpoint import Checkpoint, CheckpointPath
from ..storage.collectives import map_across_ranks
from ..storage.recovery import make_resumable
from .metrics import Calibration, CalibrationCase, summarize_cases
from .thresholds import CASE_BATCH_SIZE, MIN_CASE_COUNT

#: A subsample of a posterior's draws, whether it is trusted, and whether it converged. It is a
#: plain tuple, which checkpoints and messages between ranks can hold.
type _CaseResult = tuple[Tensor, bool, bool]

_DEFAULT_MCMC_OPTIONS = {"generator_error": True, "budget": None, "minutes": None}


@make_resumable
@disable_reduced_precision()
def calibrate(
    method: AmortizedSampler | Prior,
    problem: InverseProblem | None,
    fields: Array,
    *,
    measurements: Array = None,
    draws: int = 200,
    baseline: bool = True,
    refine: bool = True,
    generator_error: GeneratorErrorMode = True,
    budget: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    checkpoint: CheckpointPath = None,
    device: Device = None,
    progress: bool | None = None,
) -> Calibration:
    """Check error bars on fields that training did not see. Fifty or more give stable metrics.

    Pairs that hold NaN or infinity are left out with a warning, as in `train_amortized`. For a
    sampler that was trained with `gaps`, NaN up to that fraction marks missing readings.

    Args:
        method: An amortized sampler, or a prior, which costs one `sample_posterior` for each field.
        problem: Simulates a measurement of each field. A sampler with `measurements` needs none.
        measurements: One for each field, in place of simulated ones.
        draws: How many of each posterior's draws are compared with the truth, at most. A
            diffusion prior's posterior has 64, or 256 on a GPU.
        baseline: Also score the Gaussian prior that was fitted to a trained method's examples, by
            its Laplace approximation. This needs a model with a gradient, and no missing readings.
        refine: For an amortized sampler, as in its `sample`.
        generator_error, budget, minutes: For a prior, as in `sample_posterior`, for each field.
        checkpoint: For a prior, the path of a checkpoint file, as in `sample_posterior`.
        progress: Show a progress bar; by default only on a terminal.
    """
    draws = validate_integer(draws, "draws", minimum=2)
    mcmc_options = {"generator_error": generator_error, "budget": budget, "minutes": minutes}
    sampler = _create_sampler(method, problem, draws, refine, mcmc_options, device, progress)
    if measurements is None:
        _require_problem(problem)
    truths = _validate_fields(fields, sampler.field_spec.shape, problem)
    check_size((draws, *sampler.field_spec.shape), "The draws")
    total_count = len(truths)
    device = resolve_device(device)
    measurements = None if measurements is None else as_paired(measurements, total_count)
    inputs = {"method": method, "problem": problem, "fields": truths, "measurements": measurements}
    settings = [draws, refine, generator_error, budget, minutes, get_device_name(device)]
    run_checkpoint = Checkpoint.open_file(checkpoint, seed, inputs | {"settings": settings})
    rng = make_rng(run_checkpoint.seed, "calibrate")

    is_finite = find_finite_rows(truths)
    truths = _select_cases(truths, is_finite, total_count)
    if problem is not None:
        run_checkpoint.verify_outputs(
            "model or noise", lambda: problem.compute_reference_output(truths[0].to(device))
        )
    if measurements is None:
        measurements = _simulate_measurements(_require_problem(problem), truths, device, rng)
    else:
        measurements = measurements[is_finite]
    is_usable = _find_usable_rows(measurements, sampler.trained_missing_fraction)
    truths = _select_cases(truths, is_usable, total_count)
    measurements = measurements[is_usable]
    run_checkpoint.restart_if_changed("usable cases", is_usable)
    dropped_warnings = tuple(describe_dropped_pairs(len(truths), total_count))
    for message in dropped_warnings:
        warn_caller(message)

    directions = sampler.compute_principal_directions(rng)
    references = truths.roll(len(truths) // 2, 0)
    seeds = [sample_seed(rng) for _ in truths]

    def score_results(results: Iterable[_CaseResult], label: str) -> Calibration:
        cases = _iterate_cases(truths, results, label, progress)
        return summarize_cases(cases, directions, references, rng, dropped_warnings)

    with run_checkpoint.save_on_interrupt():
        results = _sample_cases(sampler, measurements, seeds, draws, run_checkpoint)
        calibration = score_results(results, "Calibrating")
    if not (baseline and sampler.baseline and problem and measurements.isfinite().all()):
        return calibration
    try:
        baseline_results = _sample_baseline(
            problem, sampler.baseline, measurements, draws, device, rng
        )
        if baseline_results is None:
            return calibration
        return replace(calibration, baseline=score_results(baseline_results, "Fitted Gaussian"))
    except ValueError as error:  # The method's own metrics, which took longer, are not lost.
        message = f"The fitted Gaussian could not be scored. {error}"
        return replace(calibration, warnings=(*calibration.warnings, message))


def _create_sampler(
    method: object,
    problem: InverseProblem | None,
    draw_count: int,
    refine: bool,
    mcmc_options: dict[str, Any],
    device: Device,
    progress: bool | None,
) -> PosteriorSampler:
    """Bind the `method` of `calibrate` to its options. No other code here tests its type."""
    if isinstance(method, Prior):
        if not refine:
            raise ValueError("refine applies to an amortized sampler, not to a prior.")
        options = mcmc_options | {"device": device, "progress": progress}
        return MCMCPosteriorSampler(method, _require_problem(problem), options)
    if not isinstance(method, AmortizedSampler):
        raise ValueError(
            f"calibrate takes an amortized sampler or a prior, not a {type(method).__name__}."
        )
    if mcmc_options != _DEFAULT_MCMC_OPTIONS:
        raise ValueError("generator_error, budget and minutes apply to a prior, not to a sampler.")
    options = {"draws": draw_count, "refine": refine, "device": device, "progress": False}
    return AmortizedPosteriorSampler(method, options)


def _require_problem(problem: object) -> InverseProblem:
    if not isinstance(problem, InverseProblem):
        raise ValueError(f"problem must be an InverseProblem, not {problem!r:.80}.")
    return problem


def _validate_fields(
    fields: Array, shape: tuple[int, ...], problem: InverseProblem | None
) -> Tensor:
    """`fields` in the model's input shape. They must have `shape`, up to axes of length 1."""
    truths = as_tensor(fields, "fields")
    actual_sizes = [size for size in truths.shape[1:] if size != 1]
    expected_sizes = [size for size in shape if size != 1]
    if truths.ndim == 0 or actual_sizes != expected_sizes:
        raise ValueError(
            f"fields must have shape (n, *{shape}), but has shape {tuple(truths.shape)}."
        )
    input_shape = problem.input_shape if isinstance(problem, InverseProblem) else None
    return truths.reshape(len(truths), *(input_shape or shape))


def _select_cases(truths: Tensor, mask: Tensor, total_count: int) -> Tensor:
    """``truths[mask]``, which must have at least `MIN_CASE_COUNT` rows."""
    if (case_count := int(mask.sum())) < MIN_CASE_COUNT:
        raise ValueError(
            f"At least {MIN_CASE_COUNT} pairs without NaN or infinity are needed, but "
            f"{case_count} of {total_count} are."
        )
    return truths[mask]


def _find_usable_rows(measurements: Tensor, max_missing_fraction: float) -> Tensor:
    """The mask of the rows with no infinity, and NaN in at most `max_missing_fraction`."""
    readings = measurements.flatten(1)
    missing_fractions = readings.isnan().double().mean(1)
    return ~readings.isinf().any(1) & (missing_fractions <= max_missing_fraction)


def _simulate_measurements(
    problem: InverseProblem, fields: Tensor, device: torch.device, rng: torch.Generator
) -> Tensor:
    """As `InverseProblem.simulate`, but a failed solve gives NaN, and an unknown level varies."""
    problem.check_positivity(float(fields.min()), "The fields")
    predictions = map_rows(problem.predict, fields, fields[0].numel(), device)
    problem.nominal_noise.check(tuple(predictions.shape[1:]))
    is_solved = find_finite_rows(predictions)
    predictions[is_solved] = problem.noise.sample(predictions[is_solved], rng)
    return predictions


def _sample_cases(
    sampler: PosteriorSampler,
    measurements: Tensor,
    seeds: list[int],
    draw_count: int,
    checkpoint: Checkpoint,
) -> Iterator[_CaseResult]:
    """The result for each measurement, in order. A batch uses the seed of its first case."""
    if not sampler.uses_checkpoint:
        checkpoint = Checkpoint()

    def sample_batch(batch: Tensor, seed: int, scope: Checkpoint) -> list[_CaseResult]:
        with warnings.catch_warnings(action="ignore", category=UntrustedWarning):
            posteriors = sampler.sample_posteriors(batch, seed=seed, checkpoint=scope)
        return [_reduce_posterior(posterior, draw_count) for posterior in posteriors]

    def iterate_results(case_indices: range) -> Iterator[_CaseResult]:
        for batch_indices in torch.tensor(case_indices).split(1 if checkpoint else CASE_BATCH_SIZE):
            first_index = int(batch_indices[0])
            name = f"case {first_index}"
            arguments = measurements[batch_indices], seeds[first_index]
            compute = partial(sample_batch, *arguments, checkpoint.create_scope(name))
            yield from checkpoint.load_or_compute(name, compute)

    if checkpoint:
        # Only rank 0 writes a checkpoint, so the ranks then share the chains of each case.
        return iterate_results(range(len(measurements)))
    return map_across_ranks(iterate_results, len(measurements))


def _sample_baseline(
    problem: InverseProblem,
    prior: Prior,
    measurements: Tensor,
    draw_count: int,
    device: torch.device,
    rng: torch.Generator,
) -> Iterator[_CaseResult] | None:
    """The Laplace approximation for each measurement, or None if the model has no gradient."""
    context, measurements, _ = InferenceContext.from_arguments(
        problem, prior, measurements, False, device
    )
    if not context.differentiable:
        return None
    seed = sample_seed(rng)

    def iterate_results(case_indices: range) -> Iterator[_CaseResult]:
        batch = measurements[list(case_indices)]
        for posterior in iter_laplace_posteriors(context, batch, draw_count, seed, 1):
            yield _reduce_posterior(posterior, draw_count)

    return map_across_ranks(iterate_results, len(measurements))


def _reduce_posterior(posterior: Posterior, draw_count: int) -> _CaseResult:
    draw_indices = subsample_evenly(torch.arange(posterior.draws.count), draw_count)
    diagnostics = posterior.diagnostics
    return posterior.draws.select_draws(draw_indices), diagnostics.trusted, diagnostics.converged


def _iterate_cases(
    truths: Tensor, results: Iterable[_CaseResult], label: str, progress: bool | None
) -> Iterator[CalibrationCase]:
    with create_progress_bar(label, len(truths), progress) as progress_bar:
        for truth, result in zip(truths, results, strict=True):
            yield CalibrationCase(truth, *result)
            progress_bar.update()
