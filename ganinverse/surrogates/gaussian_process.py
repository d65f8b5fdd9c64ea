"""Heteroscedastic Gaussian-process regression: the mean and std that a surrogate refines."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.chunking import map_rows, subsample_evenly
from ..storage.schema import register_type
from .thresholds import (
    ALTERNATION_COUNT,
    FISHER_SCORING_STEP_COUNT,
    INDUCING_POINT_COUNT,
    MAX_FISHER_SCORING_STEP,
    MAX_FIT_ROW_COUNT,
    MAX_FIT_VALUES,
    MAX_LENGTH_SCALE_COUNT,
    MAX_LOG_HYPERPARAMETER,
    MAX_SEARCH_OUTPUT_COUNT,
    MAX_SEARCH_ROW_COUNT,
    MIN_LOG_EVIDENCE_GAIN,
    MIN_RESIDUAL_RMS,
    MIN_VARIANCE,
    OPTIMISM_PER_HYPERPARAMETER,
    SEARCH_STEP_SIZES,
)


@register_type(
    "Smoother",
    "weights whitener amplitude",
    lengths="length_scales",
    centres="inducing_points",
    root="covariance_root",
)
class SparseGP(nn.Module):
    """The posterior of a linear function plus a sparse Matern-3/2 process, in float64.

    Args:
        length_scales: ``(f,)``, the kernel's for each feature.
        inducing_points: ``(k, f)``.
        weights: ``(1 + f + k, outputs)``, the posterior mean of the basis functions' coefficients.
        covariance_root: R, with R R' their posterior covariance over the noise variance.
        whitener: ``(k, k)``, the inverse Cholesky factor of the inducing points' kernel matrix.
        amplitude: The process's variance over the noise variance.
    """

    length_scales: Tensor
    inducing_points: Tensor
    weights: Tensor
    covariance_root: Tensor
    whitener: Tensor
    amplitude: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        """``(n, outputs)``: the posterior mean at ``(n, f)`` features."""
        return self.build_design_matrix(features) @ self.weights

    def build_design_matrix(self, features: Tensor) -> Tensor:
        return _evaluate_basis(features.to(self.weights), self.inducing_points, self.length_scales)

    def predict_variance(self, features: Tensor) -> Tensor:
        """``(n,)``: the posterior variance of the noise-free function, over the noise variance.

        It is that of the basis expansion, plus the prior variance that the inducing points miss.
        """
        design = self.build_design_matrix(features)
        kernel = design[:, 1 + features.shape[1] :]
        unexplained_fraction = (1 - (kernel @ self.whitener).square().sum(1)).clamp(min=0)
        basis_variance = (design @ self.covariance_root).square().sum(1)
        return basis_variance + self.amplitude * unexplained_fraction


@register_type(
    "Trend",
    limits="log_variance_bounds",
    unit="variance_unit",
    centre="mean_gp",
    log_variance="log_variance_gp",
)
class HeteroscedasticGP(nn.Module):
    """Standardized outputs are mean(features) + std(features) residual.

    The std includes the posterior variance of the mean, so it grows away from the examples.

    Args:
        log_variance_bounds: ``(2, outputs)``. The log variance is not extrapolated beyond them.
        variance_unit: ``(outputs,)``, the noise variance that scales `mean_gp.predict_variance`.
    """

    log_variance_bounds: Tensor
    variance_unit: Tensor

    def __init__(
        self,
        mean_gp: SparseGP,
        log_variance_gp: SparseGP,
        log_variance_bounds: Tensor,
        variance_unit: Tensor,
    ) -> None:
        super().__init__()
        self.mean_gp = mean_gp
        self.log_variance_gp = log_variance_gp
        self.register_buffer("log_variance_bounds", log_variance_bounds)
        self.register_buffer("variance_unit", variance_unit)

    def predict_mean(self, features: Tensor) -> Tensor:
        return self.mean_gp(features)

    def predict_std(self, features: Tensor) -> Tensor:
        noise_variance = self.log_variance_gp(features).clamp(*self.log_variance_bounds).exp()
        mean_variance = self.mean_gp.predict_variance(features)[:, None]
        return torch.addcmul(noise_variance, mean_variance, self.variance_unit).sqrt()

    def compute_residuals(self, features: Tensor, outputs: Tensor) -> Tensor:
        """(outputs - mean) / std."""
        return (outputs - self.predict_mean(features)) / self.predict_std(features)


class _RegressionFit(NamedTuple):
    """A fitted `SparseGP` and its leave-one-out statistics.

    Attributes:
        residuals: ``(n, outputs)``, of each example under the fit of the others.
        variances: ``(n,)``, the corresponding values of `SparseGP.predict_variance`.
        variance_unit: ``(outputs,)``, the noise variance that scales `variances`.
        log_hyperparameters: The logs of the linear part's relative std, then of the length scales.
    """

    gp: SparseGP
    residuals: Tensor
    variances: Tensor
    variance_unit: Tensor
    log_hyperparameters: Tensor


def fit_heteroscedastic_gp(
    features: Tensor, outputs: Tensor, is_past_deadline: Callable[[], bool], rng: torch.Generator
) -> tuple[HeteroscedasticGP, Tensor, float]:
    """Fit the mean and the log variance of `outputs` in alternation.

    Args:
        features, outputs: ``(n, f)`` and ``(n, d)``, standardized, in float64.
        is_past_deadline: Ends the hyperparameter search once it returns true.

    Returns:
        The process, the ``(n, d)`` standardized leave-one-out residuals, and the negative log
        predictive density of one value, up to a constant.
    """
    permutation = torch.randperm(len(features), generator=rng, device=rng.device)
    max_row_count = min(MAX_FIT_ROW_COUNT, MAX_FIT_VALUES // outputs.shape[1])
    fit_indices = permutation[: max(max_row_count, MAX_SEARCH_ROW_COUNT)]
    fit_features = features[fit_indices]
    fit_outputs = outputs[fit_indices]
    inducing_points = _select_farthest_points(fit_features[: 8 * INDUCING_POINT_COUNT])
    unit_precisions = torch.ones_like(fit_features[:, 0])
    next_precisions = unit_precisions
    mean_fit = variance_fit = None
    for _ in range(ALTERNATION_COUNT):
        precisions = next_precisions
        mean_fit = _fit_regression(
            fit_features, fit_outputs, precisions, inducing_points, mean_fit, is_past_deadline
        )
        inflation = 1 + mean_fit.variances * precisions
        squares = mean_fit.residuals.square() / inflation[:, None] + MIN_VARIANCE
        # Fisher scoring of a gamma likelihood for `squares`, with a logarithmic link.
        working_response = (squares + 0.01 * squares.mean(0) / precisions[:, None]).log() + 1
        for step in range(1, FISHER_SCORING_STEP_COUNT + 1):
            variance_fit = _fit_regression(
                fit_features,
                working_response,
                unit_precisions,
                inducing_points,
                variance_fit,
                # The last step keeps the hyperparameters of the step before it.
                is_past_deadline if step < FISHER_SCORING_STEP_COUNT else lambda: True,
            )
            log_variances = working_response - variance_fit.residuals
            noise_variances = log_variances.exp()
            scoring_step = (squares / noise_variances - 1).clamp(max=MAX_FISHER_SCORING_STEP)
            working_response = log_variances + scoring_step
        next_precisions = 1 / (noise_variances / noise_variances.mean(0)).mean(1).clamp(min=1e-4)
        if is_past_deadline():
            break
    assert mean_fit is not None and variance_fit is not None
    variance_unit = (noise_variances * precisions[:, None]).mean(0)
    process = HeteroscedasticGP(
        mean_fit.gp,
        variance_fit.gp,
        torch.stack(log_variances.aminmax(dim=0)),
        # On a regular design, neighbours predict a left-out example far better than a new input.
        variance_unit.maximum(mean_fit.variance_unit),
    )

    residuals = map_rows(
        lambda indices: process.compute_residuals(features[indices], outputs[indices]).float(),
        permutation.sort().values,
        INDUCING_POINT_COUNT + outputs.shape[1],
    )
    fit_stds = torch.addcmul(noise_variances, mean_fit.variances[:, None], variance_unit).sqrt()
    fit_residuals = mean_fit.residuals / fit_stds
    log_mean_squares = fit_residuals.square().mean(0).clamp(min=MIN_VARIANCE).log()
    loss = float((log_variances / 2).mean() + log_mean_squares.mean() / 2)
    residuals = residuals.to(rng.device).index_copy_(0, fit_indices, fit_residuals.float())
    # Leave-one-out residuals are biased low, since the hyperparameters were fitted on all rows.
    hyperparameter_count = len(mean_fit.log_hyperparameters) + 1
    optimism_factor = 1 + OPTIMISM_PER_HYPERPARAMETER * hyperparameter_count / len(fit_indices)
    residual_rms = residuals.square().mean(0).sqrt().clamp(MIN_RESIDUAL_RMS, 1)
    return process, residuals * optimism_factor**0.5 / residual_rms, loss


def _select_farthest_points(rows: Tensor) -> Tensor:
    """Up to `INDUCING_POINT_COUNT` distinct rows, each the farthest from those before it."""
    indices = [0]
    squared_distances = (rows - rows[0]).square().sum(1)
    while len(indices) < INDUCING_POINT_COUNT and squared_distances.max() > 1e-10:
        indices.append(int(squared_distances.argmax()))
        squared_distances = squared_distances.minimum((rows - rows[indices[-1]]).square().sum(1))
    return rows[indices]


def _fit_regression(
    features: Tensor,
    targets: Tensor,
    precisions: Tensor,
    inducing_points: Tensor,
    warm_start: _RegressionFit | None,
    is_past_deadline: Callable[[], bool],
) -> _RegressionFit:
    """Search the hyperparameters on a subset of the examples, and then fit all of them."""
    offset = targets.mean(0)
    regression = _WeightedRegression(features, targets - offset, precisions)
    columns = subsample_evenly(torch.arange(targets.shape[1]), MAX_SEARCH_OUTPUT_COUNT)
    rows = slice(MAX_SEARCH_ROW_COUNT)
    subset = _WeightedRegression(
        features[rows], regression.targets[rows, columns], precisions[rows]
    )
    log_hyperparameters = _search_hyperparameters(
        subset, inducing_points[: INDUCING_POINT_COUNT // 2], warm_start, is_past_deadline
    )
    fit = regression.fit_gp(inducing_points, log_hyperparameters)
    fit.gp.weights[0] += offset
    return fit


def _search_hyperparameters(
    regression: _WeightedRegression,
    inducing_points: Tensor,
    warm_start: _RegressionFit | None,
    is_past_deadline: Callable[[], bool],
) -> Tensor:
    """Log hyperparameters that maximize the evidence, by coordinate search."""
    row_count, feature_count = regression.features.shape
    step_sizes = SEARCH_STEP_SIZES if warm_start is None else SEARCH_STEP_SIZES[-1:]
    if warm_start is None:
        length_scale_count = 1 if feature_count > MAX_LENGTH_SCALE_COUNT else feature_count
        best = regression.features.new_zeros(1 + length_scale_count)
        best[1:] = math.log(feature_count) / 2
    else:
        best = warm_start.log_hyperparameters
    directions = list(torch.eye(len(best)).to(best))
    if len(best) > 2:  # The first direction changes all length scales together.
        directions.insert(0, torch.ones_like(best) - directions[0])
    steps = (
        sign * size * direction
        for size in step_sizes
        for direction in directions
        for sign in (1, -1)
    )
    best_loss = math.inf if is_past_deadline() else regression.solve(inducing_points, best).loss
    for step in steps:
        while not is_past_deadline() and (best + step).abs().max() < MAX_LOG_HYPERPARAMETER:
            loss = regression.solve(inducing_points, best + step).loss
            if loss > best_loss - MIN_LOG_EVIDENCE_GAIN / row_count:
                break
            best_loss = loss
            best = best + step
    return best


class _RidgeSolution(NamedTuple):
    """`loss` is the negative log evidence of one value, up to a constant. See also `SparseGP`."""

    loss: float
    ridge: Tensor
    variance_unit: Tensor
    weights: Tensor
    covariance_root: Tensor
    whitener: Tensor


@dataclass
class _WeightedRegression:
    """Centered ``(n, outputs)`` targets, whose noise variance is proportional to 1 / precisions."""

    features: Tensor
    targets: Tensor
    precisions: Tensor

    def __post_init__(self) -> None:
        # The residual variance of a linear fit bounds the noise in `solve`, except in that fit.
        self.linear_residual_variance: Tensor | float = math.inf
        linear_fit = self.fit_gp(self.features[:0], self.features.new_zeros(2))
        self.linear_residual_variance = linear_fit.residuals.square().mean(0) + MIN_VARIANCE

    def fit_gp(self, inducing_points: Tensor, log_hyperparameters: Tensor) -> _RegressionFit:
        solution = self.solve(inducing_points, log_hyperparameters)
        gp = SparseGP(
            length_scales=log_hyperparameters[1:].exp().expand(self.features.shape[1]),
            inducing_points=inducing_points,
            weights=solution.weights,
            covariance_root=solution.covariance_root,
            whitener=solution.whitener,
            amplitude=1 / solution.ridge,
        )
        design = gp.build_design_matrix(self.features)
        basis_variances = (design @ solution.covariance_root).square().sum(1)
        one_minus_leverage = (1 - basis_variances * self.precisions).clamp(min=1e-6)
        residuals = (self.targets - design @ solution.weights) / one_minus_leverage[:, None]
        unexplained_variances = gp.predict_variance(self.features) - basis_variances
        variances = unexplained_variances + basis_variances / one_minus_leverage
        return _RegressionFit(gp, residuals, variances, solution.variance_unit, log_hyperparameters)

    def solve(self, inducing_points: Tensor, log_hyperparameters: Tensor) -> _RidgeSolution:
        """Ridge regression at the noise-to-signal ratio with the highest evidence on a grid."""
        row_count, feature_count = self.features.shape
        linear_std = log_hyperparameters[0].exp()
        length_scales = log_hyperparameters[1:].exp()
        kernel = _evaluate_matern(inducing_points / length_scales, inducing_points / length_scales)
        identity = torch.eye(len(inducing_points)).to(kernel)
        cholesky_factor = torch.linalg.cholesky(kernel + 1e-8 * identity)
        whitener = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T
        linear_root = linear_std * torch.eye(1 + feature_count).to(kernel) / feature_count**0.5
        linear_root[0, 0] = linear_std.clamp(min=1)
        prior_root = torch.block_diag(linear_root, whitener)
        row_scales = self.precisions.sqrt()[:, None]
        basis = _evaluate_basis(self.features, inducing_points, length_scales)
        design = row_scales * basis @ prior_root
        targets = row_scales * self.targets
        eigenvalues, eigenvectors = torch.linalg.eigh(design.T @ design)
        eigenvalues = eigenvalues.clamp(min=0)
        projections = eigenvectors.T @ (design.T @ targets)

        ridges = torch.logspace(-8, 5, 53).to(kernel)[:, None]
        explained_squares = (1 / (eigenvalues + ridges)) @ projections.square()
        mean_squares = (targets.square().sum(0) - explained_squares) / row_count
        mean_squares = mean_squares.clamp(min=1e-12 * targets.square().mean(0) + MIN_VARIANCE)
        # The process's variance may exceed the linear fit's residual variance only as far as it
        # explains that residual. Otherwise it replaces the linear part by a function that is
        # undetermined between clusters of examples.
        noise_variances = mean_squares.clamp(max=ridges.sqrt() * self.linear_residual_variance)
        log_determinants = (eigenvalues / ridges).log1p().sum(1) / row_count
        losses = (noise_variances.log() + mean_squares / noise_variances).mean(1) + log_determinants
        best_index = int(losses.argmin())
        ridge = ridges[best_index]

        posterior_stds = (eigenvalues + ridge).rsqrt()
        covariance_root = prior_root @ eigenvectors * posterior_stds
        weights = covariance_root @ (posterior_stds[:, None] * projections)
        # Without noise, redundant rows bias `noise_variances` low, but not the weights' norm.
        squared_weight_norm = (posterior_stds[:, None] ** 2 * projections).square().sum(0)
        variance_unit = ridge * squared_weight_norm / (eigenvalues * posterior_stds**2).sum()
        loss = float(losses[best_index]) / 2
        return _RidgeSolution(loss, ridge[0], variance_unit, weights, covariance_root, whitener)


def _evaluate_basis(features: Tensor, inducing_points: Tensor, length_scales: Tensor) -> Tensor:
    """``(n, 1 + f + k)``: a constant, the features, and the kernel at each inducing point."""
    kernel = _evaluate_matern(features / length_scales, inducing_points / length_scales)
    return torch.cat([torch.ones_like(features[:, :1]), features, kernel], dim=1)


def _evaluate_matern(first: Tensor, second: Tensor) -> Tensor:
    """(1 + s) exp(-s) for each pair of rows, where s is sqrt(3) times their distance."""
    squared_distances = torch.addmm(second.square().sum(1), first, second.T, alpha=-2)
    squared_distances = squared_distances + first.square().sum(1, keepdim=True)
    # The floor keeps the derivative of the square root finite at an inducing point.
    distances = (3 * squared_distances.clamp(min=1e-24)).sqrt()
    return (1 + distances) * (-distances).exp()
