"""Tests of whether the diffusion prior and its guidance suit a posterior's draws."""

import math

import torch
from torch import Tensor

from ...posterior.diagnostics import SPREAD_RANGE, Check
from ...priors.diffusion.error import AngleTransform
from ...priors.diffusion.prior import DiffusionPrior
from ...runtime.rng import make_rng
from . import thresholds

MIN_VARIANCE = 1e-12


def check_denoising_error(prior: DiffusionPrior, standardized_fields: Tensor) -> Check:
    """A prior-data conflict test: the denoising error bounds a field's negative log density."""
    rng = make_rng(0, "denoising test", prior.device)
    ratios = prior.error.compute_error_ratios(prior.denoiser, standardized_fields, rng)
    ratio = float((ratios * (prior.error.rms_errors >= thresholds.MIN_TESTED_ERROR)).max())
    return Check(
        "Denoising error of the draws, over that of the worst validation example",
        ratio,
        thresholds.MAX_ERROR_RATIO,
        f"The fields that fit this measurement are unlike the examples: their denoising error is "
        f"{ratio:.2f} times the worst example's, above the limit of {thresholds.MAX_ERROR_RATIO}. "
        "Check the units, the orientation and the noise level, or train on examples that resemble "
        "the field.",
    )


def check_spread(prior: DiffusionPrior, cases: Tensor | None) -> Check:
    """Simulation-based calibration of the guidance, whose bias no comparison of schedules shows.

    A grid's entries are pooled, and a vector's are tested one by one.

    Args:
        cases: ``(n, 3, *shape)``, standardized: a draw of the prior, and two posterior draws for
            a measurement of it. None if they could not be computed.
    """
    name = "Error over the standard deviation on simulated measurements, lower bound"
    limit = 1 / SPREAD_RANGE[0]
    if cases is None:
        message = (
            "The error bars were not checked on simulated measurements, since the budget ended or "
            "the model failed. Increase budget or minutes."
        )
        return Check(name, math.inf, limit, message)
    truths, first_draws, second_draws = cases.flatten(2).double().unbind(1)
    # Two independent draws give unbiased estimates of the variance and of the mean's squared error.
    variances = (first_draws - second_draws).square() / 2
    squared_errors = (first_draws - truths) * (second_draws - truths)
    if prior.field_spec.is_grid:
        variances = variances.sum(1, keepdim=True)
        squared_errors = squared_errors.sum(1, keepdim=True)
    variances += compute_min_variance(prior)
    ratios = squared_errors.mean(0) / variances.mean(0)
    standard_errors = (
        (squared_errors - ratios * variances).std(0) / variances.mean(0) / len(cases) ** 0.5
    )
    critical_value = thresholds.SPREAD_STANDARD_ERRORS + math.log(len(ratios)) / 3
    ratio = float((ratios - critical_value * standard_errors).max().clamp(min=0).sqrt())
    return Check(
        name,
        ratio,
        limit,
        f"Guided diffusion's error bars are too narrow for this problem: on simulated "
        f"measurements, the error is at least {ratio:.2f} times the claimed standard deviation, "
        f"above the limit of {limit:g}. Use train_amortized, or a WGAN-GP prior.",
    )


def compute_min_variance(prior: DiffusionPrior) -> float:
    """The standardized variance below which draws cannot resolve one: an undecided entry's."""
    if not len(prior.class_values):
        return MIN_VARIANCE
    return MIN_VARIANCE + float(AngleTransform(prior.denoiser).extent.max()) ** 2 / 4


def check_modes(prior: DiffusionPrior, standardized_fields: Tensor) -> Check:
    """Test for distant modes, whose weights the unimodal guidance biases.

    The draws are split in two along each leading principal direction, and each entry of a vector.
    """
    rows = standardized_fields.flatten(1).cpu().double()
    rows = rows - rows.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(rows @ rows.T)
    components = eigenvectors * eigenvalues.clamp(min=0).sqrt()
    coordinates = components[:, -thresholds.MODE_DIRECTION_COUNT :]
    coordinates = coordinates / float(prior.denoiser.variances.sum().sqrt())
    if not prior.field_spec.is_grid:
        coordinates = torch.cat([coordinates, rows], dim=1)
    lower_counts = torch.arange(1, len(rows))[:, None]
    # The coordinates have mean zero, so the sum of the lower cluster determines both means.
    lower_sums = coordinates.sort(0).values.cumsum(0)[:-1]
    between_variances = (lower_sums.square() / (lower_counts * lower_counts.flip(0))).amax(0)
    min_variances = thresholds.MIN_CLUSTER_SEPARATION * coordinates.square().mean(0)
    fraction = float((between_variances * (between_variances > min_variances)).max())
    return Check(
        "Variance between separate modes, over the prior's variance",
        fraction,
        thresholds.MAX_MODE_VARIANCE,
        f"The draws lie in separate modes, which differ by {fraction:.0%} of the prior's variance. "
        "Guided diffusion gives their weights only roughly. Use train_amortized, or a WGAN-GP "
        "prior with tempering.",
    )
