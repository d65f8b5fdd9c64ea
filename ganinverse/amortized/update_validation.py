"""Fit the likelihood update's inflation on validation pairs, so that its draws are calibrated."""

import math

import torch
from torch import Tensor

from ..refinement.likelihood import MeasurementLikelihood
from ..runtime.budget import Budget
from ..runtime.devices import disable_reduced_precision
from . import thresholds
from .conditioner import Generator
from .likelihood_update import LikelihoodUpdate
from .validation import ValidationSet


@torch.no_grad()
@disable_reduced_precision()
def fit_update_inflation(
    generator: Generator,
    validation_set: ValidationSet,
    max_case_count: int,
    budget: Budget,
    rng: torch.Generator,
) -> float:
    """The `inflation` of `LikelihoodUpdate`, from as many validation cases as `budget` allows."""
    conditioner = validation_set.conditioner
    problem = validation_set.data.pairs.problem
    assert problem is not None
    draw_count = thresholds.UPDATE_VALIDATION_DRAW_COUNT
    indices = torch.randperm(len(validation_set.indices), generator=rng, device=rng.device)
    moments = []
    gradient_count = thresholds.MEAN_ITERATION_COUNT + draw_count * thresholds.DRAW_ITERATION_COUNT
    case_seconds = gradient_count * validation_set.data.solve_seconds
    for index in indices[:max_case_count].tolist():
        if (remaining_seconds := budget.get_remaining_seconds()) < case_seconds:
            break
        condition = validation_set.condition.select_rows(slice(index, index + 1))
        (outputs,) = conditioner.generate_outputs(
            generator, condition, thresholds.PILOT_DRAW_COUNT + draw_count, rng
        )
        likelihood = MeasurementLikelihood(problem, validation_set.measurements[index])
        update = LikelihoodUpdate(
            conditioner, likelihood, outputs[draw_count:], thresholds.DEFAULT_UPDATE_INFLATION
        )
        draws = conditioner.scaling.standardize_fields(update(outputs[:draw_count], rng))
        variance = draws.var(0).mean()
        squared_error = (draws.mean(0) - validation_set.true_fields[index]).square().mean()
        moments.append([float(variance), float(squared_error - variance / draw_count)])
        case_seconds = remaining_seconds - budget.get_remaining_seconds()
    return compute_inflation(torch.tensor(moments, dtype=torch.float64).reshape(-1, 2))


def compute_inflation(moments: Tensor) -> float:
    """The default inflation over the spread ratio, as far as that differs significantly from 1.

    Args:
        moments: ``(n, 2)``, each case's variance and squared error with the default inflation.
    """
    default = thresholds.DEFAULT_UPDATE_INFLATION
    means = moments.mean(0)
    if len(moments) < thresholds.MIN_UPDATE_VALIDATION_CASES or not (means > 0).all():
        return default
    log_ratio = float((means[0] / means[1]).log()) / 2
    # The delta method gives the variance of that estimate, which sets a James-Stein shrinkage.
    sampling_variance = float((moments / means).diff().var()) / (4 * len(moments))
    weight = max(1 - sampling_variance / max(log_ratio**2, 1e-300), 0)
    return min(max(default * math.exp(-weight * log_ratio), 1.0), thresholds.MAX_UPDATE_INFLATION)
