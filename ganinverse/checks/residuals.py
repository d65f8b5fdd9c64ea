"""Tests of the size and the autocorrelation of the residual y - F(draw)."""

import math

import torch
from scipy import special
from torch import Tensor

from ..posterior.diagnostics import Check
from ..problem.noise import GaussianNoise, LowRankGaussianNoise, Noise, UnknownLevel

#: The significance level of each test.
SIGNIFICANCE_LEVEL = 1e-3
#: The number of draws whose residuals are tested.
CHECKED_DRAWS = 64
#: The largest misfit of an approximate posterior that counts as a fit to the noise.
MAX_MISFIT = 1.5
#: A misfit of this size marks a failed solve.
FAILED_MISFIT = 1e9
LEVEL_ITERATIONS = 8


class _MarginalNoise(GaussianNoise):
    """Whitens by the covariance of the present readings, and keeps the measurement's shape."""

    def __init__(self, noise: GaussianNoise, indices: Tensor) -> None:
        self.present_noise = noise.of_readings(indices)
        self.indices = indices
        self.exact_scores = noise.exact_scores

    def _whiten_residual(self, residual: Tensor) -> Tensor:
        rows = residual.flatten(1)
        scores = self.present_noise._whiten_residual(rows[:, self.indices])
        return torch.zeros_like(rows).index_copy(1, self.indices, scores).view_as(residual)


def is_correlated(noise: Noise) -> bool:
    return isinstance(noise, LowRankGaussianNoise) or (
        isinstance(noise, GaussianNoise) and noise.correlated
    )


def select_present_noise(noise: Noise, measurement: Tensor) -> Noise:
    """The noise that gives the right scores for `measurement`, which may hold NaN."""
    is_present = ~measurement.isnan()
    if is_present.all() or not (isinstance(noise, GaussianNoise) and is_correlated(noise)):
        return noise
    return _MarginalNoise(noise, is_present.flatten().nonzero()[:, 0])


def compute_scores(
    noise: Noise, measurement: Tensor, predictions: Tensor, noise_factors: Tensor | None = None
) -> Tensor:
    """The residuals as normal scores: zero at a missing reading, and huge after a failed solve.

    Args:
        predictions: ``(n, *output_shape)``.
        noise_factors: ``(n,)``, each draw's multiple of the nominal noise level.
    """
    measurement = measurement.double()
    predictions = predictions.double()
    is_missing = measurement.isnan()
    if noise_factors is not None:
        predictions = rescale_residuals(measurement, predictions, noise_factors)
        predictions = predictions.masked_fill(is_missing, 0.0)
    filled = torch.where(is_missing, noise.expected(predictions), measurement)
    scores = noise.normal_scores(filled, predictions)
    return scores.nan_to_num(FAILED_MISFIT**2, FAILED_MISFIT**2, -(FAILED_MISFIT**2)).masked_fill(
        is_missing, 0.0
    )


def rescale_residuals(measurement: Tensor, predictions: Tensor, noise_factors: Tensor) -> Tensor:
    """Predictions whose residuals are divided by the ``(n,)`` `noise_factors`."""
    divisor = noise_factors.reshape(-1, *[1] * (predictions.ndim - 1))
    return measurement + (predictions - measurement) / divisor


def compute_misfits(scores: Tensor, measurement: Tensor) -> Tensor:
    """``(n,)``, the RMS of each row of `scores` over the readings that are present."""
    reading_counts = (~measurement.isnan()).expand_as(scores).flatten(1).sum(1).clamp(min=1)
    return (scores.flatten(1).square().sum(1) / reading_counts).sqrt()


def compute_sampling_limit(measurement: Tensor) -> float:
    """The misfit that pure noise exceeds with probability `SIGNIFICANCE_LEVEL`."""
    reading_count = int((~measurement.isnan()).sum())
    return math.sqrt(special.chdtri(reading_count, SIGNIFICANCE_LEVEL) / reading_count)


def is_misfit_too_small(misfit: float, measurement: Tensor) -> bool:
    """Whether `misfit` shows that the noise is clearly overstated."""
    reading_count = int((~measurement.isnan()).sum())
    return (
        misfit < 0.7
        and special.chdtr(reading_count, reading_count * misfit**2) < SIGNIFICANCE_LEVEL
    )


def estimate_noise_factors(
    level: UnknownLevel, noise: Noise, measurement: Tensor, predictions: Tensor
) -> Tensor:
    """``(n,)`` multiples of `noise` that give a misfit of 1, within the prior of `level`."""
    max_factor = float(level.factor(torch.tensor(-special.ndtri(SIGNIFICANCE_LEVEL / 2))))
    factors = predictions.new_ones(len(predictions), dtype=torch.float64)
    for _ in range(LEVEL_ITERATIONS):
        scores = compute_scores(noise, measurement, predictions, factors)
        factors = (factors * compute_misfits(scores, measurement)).clamp(1 / max_factor, max_factor)
    return factors


def check_likelihood(scores: Tensor, measurement: Tensor, unit: str) -> tuple[Check, Check]:
    """Test that the ``(n, *output_shape)`` scores of draws from an exact posterior are N(0, I).

    Such a draw is distributed as the true field is, so its residual is distributed as the noise is.
    The lag-one autocorrelation detects a smooth error well below the noise level.

    Args:
        unit: The name of the covariance that whitened the scores.
    """
    misfit = float(compute_misfits(scores, measurement).median())
    misfit_limit = compute_sampling_limit(measurement)
    correlation = _compute_autocorrelation(scores)
    correlation_limit = float(-special.ndtri(SIGNIFICANCE_LEVEL))
    return (
        Check(
            f"Chi-square test: RMS residual over {unit}",
            misfit,
            misfit_limit,
            f"The residual is {misfit:.3g} times {unit}, above the chi-square limit of "
            f"{misfit_limit:.3g}. Either the noise is understated, or the model or the prior "
            "cannot produce this measurement. Check the noise level, units and orientation.",
        ),
        Check(
            "Correlation of adjacent residuals, in standard errors",
            correlation,
            correlation_limit,
            f"The residual has a pattern: adjacent readings correlate by {correlation:.1f} "
            f"standard errors, above the limit of {correlation_limit:.1f}. Either the noise is "
            "correlated, or the model or the prior misses part of the measurement.",
        ),
    )


def check_validation_misfit(statistic_name: str, misfit: float, limit: float) -> Check:
    """Test a statistic of an amortized sampler's misfits on its validation cases."""
    return Check(
        f"Misfit on validation cases, {statistic_name}",
        misfit,
        limit,
        f"The network leaves part of the data unused: on validation cases, the {statistic_name} of "
        f"its residual is {misfit:.3g} times the noise, above the limit of {limit:g}. Train it for "
        "longer or on more examples, or use sample_posterior.",
    )


def _compute_autocorrelation(scores: Tensor) -> float:
    """The median over draws of the lag-one correlation along all axes, in standard errors."""
    products = [
        (scores.narrow(axis, 0, size - 1) * scores.narrow(axis, 1, size - 1)).flatten(1)
        for axis, size in enumerate(scores.shape[1:], start=1)
    ]
    pairs = torch.cat(products, dim=1)
    # Dividing by the products' own norm keeps the statistic's tails light for few readings.
    return float((pairs.sum(1) / pairs.norm(dim=1).clamp(min=1e-300)).median())
