"""Convergence evidence for independent draws: their agreement with those of a shorter schedule."""

import torch
from torch import Tensor

from ...checks.residuals import MAX_MISFIT, compute_sampling_limit
from ...posterior.diagnostics import ConvergenceCheck
from ...runtime.rng import make_rng
from . import thresholds

CONVERGENCE_ADVICE = "Increase budget or minutes, or use train_amortized."


def compare_schedules(
    short_draws: Tensor, long_draws: Tensor, min_variance: float
) -> tuple[ConvergenceCheck, ConvergenceCheck]:
    """Test the change of the mean and of the std between two sets of standardized draws.

    Args:
        min_variance: Is added to both sets' variance, summed over the entries.
    """
    rows = torch.cat([short_draws, long_draws]).flatten(1).double()
    rows = rows - rows.mean(0)
    gram = rows @ rows.T
    split = len(short_draws)
    rng = make_rng(0, "bootstrap")
    short_weights, short_product, short_variance = _resample_moments(gram[:split, :split], rng)
    long_weights, long_product, long_variance = _resample_moments(gram[split:, split:], rng)
    cross_product = ((short_weights @ gram[:split, split:]) * long_weights).sum(1)
    squared_shifts = short_product + long_product - 2 * cross_product
    long_variance = long_variance + min_variance
    variance_ratios = (short_variance + min_variance) / long_variance

    def compute_lower_bound(squares: Tensor) -> float:
        return float(squares.quantile(thresholds.BOOTSTRAP_QUANTILE).clamp(min=0).sqrt())

    shift = compute_lower_bound(squared_shifts / long_variance)
    ratio = max(compute_lower_bound(variance_ratios), compute_lower_bound(1 / variance_ratios), 1)
    return (
        ConvergenceCheck(
            "Shift of the mean from a shorter schedule, in standard deviations",
            shift,
            thresholds.MAX_MEAN_SHIFT,
            f"The posterior mean depends on the schedule: it differs from a shorter one's by "
            f"{shift:.2f} standard deviations, above the limit of {thresholds.MAX_MEAN_SHIFT}. "
            + CONVERGENCE_ADVICE,
        ),
        ConvergenceCheck(
            "Ratio of the standard deviation to a shorter schedule's, or its inverse",
            ratio,
            thresholds.MAX_STD_RATIO,
            f"The posterior's standard deviation depends on the schedule: it differs from a "
            f"shorter one's by a factor of {ratio:.2f}, above the limit of "
            f"{thresholds.MAX_STD_RATIO}. {CONVERGENCE_ADVICE}",
        ),
    )


def check_misfit_outliers(misfits: Tensor, measurement: Tensor) -> ConvergenceCheck:
    """Test for draws that ended in a poor local optimum, which the median misfit does not show."""
    best_misfit = max(float(misfits.quantile(thresholds.MAX_OUTLIER_FRACTION)), 1.0)
    limit = best_misfit * max(MAX_MISFIT, compute_sampling_limit(measurement))
    fraction = float((misfits > limit).double().mean())
    return ConvergenceCheck(
        "Fraction of the draws that fit much worse than the others",
        fraction,
        thresholds.MAX_OUTLIER_FRACTION,
        f"{fraction:.0%} of the draws have a misfit above {limit:.3g}, while the others fit much "
        f"better. The limit is {thresholds.MAX_OUTLIER_FRACTION:.0%}. {CONVERGENCE_ADVICE}",
    )


def check_schedule_count(complete_count: int) -> ConvergenceCheck:
    """Fails unless the budget allowed two complete schedules."""
    return ConvergenceCheck(
        "Schedules that are missing for a comparison",
        2 - complete_count,
        0,
        f"The budget allowed {complete_count} of the 2 schedules whose agreement shows "
        "convergence. Increase budget or minutes.",
    )


def _resample_moments(gram: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Bayesian-bootstrap weights, and unbiased estimates of |mean|^2 and of the total variance."""
    weights = gram.new_empty(thresholds.BOOTSTRAP_COUNT, len(gram)).exponential_(generator=rng)
    weights /= weights.sum(1, keepdim=True)
    off_diagonal = gram - gram.diagonal().diag()
    products = ((weights @ off_diagonal) * weights).sum(1) / (1 - weights.square().sum(1))
    return weights, products, (weights @ gram.diagonal() - products).clamp(min=0)
