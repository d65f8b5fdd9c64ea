"""The training pairs, their split, and everything that is fitted to them before training."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks.failed_solves import FailedPairs, inspect_failed_pairs
from ..geometry import FieldSpec
from ..linalg.pca import compute_leading_directions
from ..networks.scaling import FieldScaling
from ..priors import GaussianPrior
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import Noise
from ..runtime.budget import Budget
from ..runtime.chunking import subsample_evenly
from ..runtime.messages import warn_caller
from ..runtime.validation import (
    Array,
    as_examples,
    as_paired,
    describe_dropped_pairs,
    describe_unsolved_examples,
    find_finite_rows,
)
from ..storage.checkpoint import Checkpoint
from ..storage.collectives import run_on_rank_zero
from ..training.pairs import TrainingPairs
from ..training.simulation import solve_examples
from ..training.split import split_examples
from .backprojection import select_backprojection
from .conditioner import Conditioner, should_use_convolutions
from .linear_estimator import fit_linear_estimator
from .thresholds import MAX_FIT_PAIR_COUNT, MAX_FIT_VALUES, MIN_FIT_PAIR_COUNT, MIN_PAIR_COUNT


@dataclass(frozen=True)
class TrainingData:
    """The usable pairs, their split, and the map from a measurement to the networks' input.

    Attributes:
        training_indices, validation_indices: Indices into `pairs`.
        example_directions: ``(d, k)``, the fields' principal directions, in physical units.
        baseline: The Gaussian fitted to the fields.
        solve_seconds: The mean duration of one forward solve.
    """

    pairs: TrainingPairs
    training_indices: Tensor
    validation_indices: Tensor
    conditioner: Conditioner
    example_directions: Tensor
    baseline: GaussianPrior
    solve_seconds: float
    warnings: list[str]
    failed_pairs: FailedPairs


class _UsablePairs(NamedTuple):
    """The finite pairs in physical units, and what was found about the others."""

    fields: Tensor
    outputs: Tensor
    warnings: list[str]
    failed_pairs: FailedPairs


@torch.no_grad()
def prepare_training_data(
    fields: Array,
    problem: InverseProblem | None,
    measurements: Array,
    gaps: float,
    max_rank: int,
    budget: Budget,
    checkpoint: Checkpoint,
    rng: torch.Generator,
) -> TrainingData:
    """Solve or validate the pairs, split them, and fit the conditioner, on `rng`'s device.

    Args:
        gaps: The maximum fraction of missing readings.
        max_rank: The maximum number of principal components of a measurement.
    """
    device = rng.device
    start_seconds = budget.get_elapsed_seconds()
    usable = _collect_usable_pairs(fields, problem, measurements, budget, checkpoint, device)
    solve_seconds = (budget.get_elapsed_seconds() - start_seconds) / len(usable.fields)
    for warning in usable.warnings:
        warn_caller(warning)
    scaling = FieldScaling(usable.fields, open_tails=True)
    standardized = scaling.to(device).standardize_examples(usable.fields)
    pairs = TrainingPairs(standardized, usable.outputs.to(device), problem, gaps)
    training_indices, validation_indices = (
        indices.to(device) for indices in split_examples(standardized)
    )
    return TrainingData(
        pairs,
        training_indices,
        validation_indices,
        _fit_conditioner(pairs, scaling, training_indices, validation_indices, max_rank, rng),
        compute_leading_directions(usable.fields, rng),
        GaussianPrior.fit_baseline(usable.fields, rng),
        solve_seconds,
        usable.warnings,
        usable.failed_pairs,
    )


def _fit_conditioner(
    pairs: TrainingPairs,
    scaling: FieldScaling,
    training_indices: Tensor,
    validation_indices: Tensor,
    max_rank: int,
    rng: torch.Generator,
) -> Conditioner:
    problem = pairs.problem
    noise = Noise() if problem is None else problem.nominal_noise
    field_spec = FieldSpec.from_batch(pairs.fields)
    values_per_pair = field_spec.value_count + pairs.outputs[0].numel()
    max_count = max(MIN_FIT_PAIR_COUNT, min(MAX_FIT_PAIR_COUNT, MAX_FIT_VALUES // values_per_pair))
    training_indices = subsample_evenly(training_indices, max_count)
    validation_indices = subsample_evenly(validation_indices, max_count // 4)

    def sample_complete_pairs(indices: Tensor) -> tuple[Tensor, Tensor]:
        measurements = noise.linearise(pairs.sample_measurements(indices, rng, is_complete=True))
        return pairs.fields[indices].flatten(1), measurements.flatten(1)

    noise_free = None
    if problem is not None:
        noise_free = noise.linearise(noise.expected(pairs.outputs[training_indices])).flatten(1)
    fit_estimator = partial(
        fit_linear_estimator,
        *sample_complete_pairs(training_indices),
        noise_free,
        sample_complete_pairs(validation_indices),
        allows_missing=pairs.gaps > 0,
        max_rank=max_rank,
        rng=rng,
    )
    estimator = run_on_rank_zero(fit_estimator, rng)
    backprojection = None
    if should_use_convolutions(field_spec):
        backprojection = select_backprojection(problem, field_spec, tuple(pairs.outputs.shape[1:]))
    validation_pairs = (
        pairs.fields[validation_indices],
        pairs.sample_measurements(validation_indices, rng),
    )
    return Conditioner(scaling, estimator, backprojection, noise.linearise, validation_pairs)


def _collect_usable_pairs(
    fields: Array,
    problem: InverseProblem | None,
    measurements: Array,
    budget: Budget,
    checkpoint: Checkpoint,
    device: torch.device,
) -> _UsablePairs:
    if (problem is None) == (measurements is None):
        raise ValueError(
            "Give train_amortized either problem=, to simulate measurements, or measurements=, one "
            "for each field, but not both."
        )
    examples = as_examples(fields, MIN_PAIR_COUNT, finite=False)
    is_usable = find_finite_rows(examples)
    attempted_count = len(examples)
    warnings = []
    if problem is None:
        outputs = as_paired(measurements, len(examples))
    else:
        _check_model_accepts_examples(problem, examples, is_usable)
        outputs, is_solved = solve_examples(
            problem, examples, is_usable, budget, checkpoint, device
        )
        attempted_count -= int((is_usable & ~is_solved).sum())
        is_usable &= is_solved
        remedy = "Increase minutes, or solve them beforehand and pass measurements=."
        warnings += describe_unsolved_examples(attempted_count, len(examples), remedy)
    is_failed = is_usable & ~find_finite_rows(outputs)
    is_usable &= ~is_failed
    usable_count = int(is_usable.sum())
    warnings += describe_dropped_pairs(usable_count, attempted_count)
    if usable_count < MIN_PAIR_COUNT:
        message = f"At least {MIN_PAIR_COUNT} pairs are needed, but {usable_count} remain."
        raise ValueError(" ".join([message, *warnings]))
    failed_pairs = inspect_failed_pairs(
        examples, is_usable, is_failed, has_model=problem is not None
    )
    if usable_count < len(examples):
        examples = examples[is_usable]
        outputs = outputs[is_usable]
    if torch.equal(outputs.amin(0), outputs.amax(0)):
        raise ValueError("All fields have the same measurement, so it carries no information.")
    return _UsablePairs(as_examples(examples, MIN_PAIR_COUNT), outputs, warnings, failed_pairs)


def _check_model_accepts_examples(
    problem: InverseProblem, examples: Tensor, is_usable: Tensor
) -> None:
    if problem.input_shape not in (None, examples.shape[1:]):
        raise ValueError(
            f"The model takes fields of shape {problem.input_shape}, but the examples have shape "
            f"{tuple(examples.shape[1:])}. Give both the same grid."
        )
    min_value = examples.flatten(1).amin(1).masked_fill(~is_usable, math.inf).min()
    problem.check_positivity(float(min_value), "The examples")
