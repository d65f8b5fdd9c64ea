"""Principal component regression from a measurement of any shape to the field, and its fit."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..linalg.pca import compute_principal_directions
from ..runtime.rng import make_rng
from ..storage.schema import register_type
from .thresholds import (
    EXTREME_WARP_ERROR_RATIO,
    IMPUTATION_ITERATION_COUNT,
    MAX_EMBEDDED_READING_COUNT,
    MAX_RANK,
    MIN_RANK,
    RANK_ERROR_RATIO,
    WARP_ERROR_RATIO,
)
from .warp import ReadingWarp, fit_warp

_KEYS = "rank basis whitener shrinkage weights offset"
_RENAMED_KEYS = {
    "gaps": "allows_missing",
    "few": "embeds_readings",
    "code_size": "embedding_size",
    "centre": "center",
    "spread": "scale",
    "remainder_range": "log_residual_range",
}


class LinearEstimate(NamedTuple):
    """The output of a `LinearEstimator` for n measurements.

    Attributes:
        readings: ``(n, m)``, standardized, with missing readings imputed.
        embedding: ``(n, embedding_size)``. Its first `rank` columns are the whitened components.
        estimate: ``(n, d)``, the least-squares linear estimate of the standardized field.
        log_residual_rms: ``(n,)``, of the readings' residual after projection on the basis.
    """

    readings: Tensor
    embedding: Tensor
    estimate: Tensor
    log_residual_rms: Tensor


@register_type("Lift", _KEYS, **_RENAMED_KEYS)
class LinearEstimator(nn.Module):
    """c = W U'(y - center) / scale, and estimate = offset + B c.

    Args:
        allows_missing: Whether readings may be NaN. The embedding then encodes which ones are.
        center, scale: ``(m,)``, in the readings' units.
        basis: U, ``(m, rank)``, the orthonormal principal directions of the measurements.
        whitener: W, ``(rank, rank)``, which gives c unit covariance.
        shrinkage: ``(rank,)``, the noise-to-signal variance ratio of each component.
        weights, offset: B, ``(rank, d)``, and ``(d,)``.
        log_residual_range: ``(2,)``, the bounds of `log_residual_rms` in the embedding, so that a
            noise-free measurement stays within the network's training range.

    Attributes:
        embeds_readings: Whether the embedding also holds each reading.
    """

    center: Tensor
    scale: Tensor
    basis: Tensor
    whitener: Tensor
    shrinkage: Tensor
    weights: Tensor
    offset: Tensor
    log_residual_range: Tensor

    def __init__(self, *, allows_missing: bool, **buffers: Tensor) -> None:
        super().__init__()
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.contiguous())
        reading_count, self.rank = self.basis.shape
        self.allows_missing = allows_missing
        self.embeds_readings = reading_count <= MAX_EMBEDDED_READING_COUNT
        value_count = self.rank + self.embeds_readings * reading_count
        has_residual = self.rank < reading_count
        self.embedding_size = value_count * (1 + allows_missing) + has_residual

    def forward(self, measurements: Tensor) -> LinearEstimate:
        # Centered in the measurement's own precision, since its offset may far exceed its std.
        readings = ((measurements.flatten(1) - self.center) / self.scale).to(self.basis.dtype)
        present_mask = (~readings.isnan()).to(readings.dtype)
        extra_features = []
        if self.allows_missing:
            observed_fractions = present_mask @ self.basis.square()
            readings = self._impute_missing(
                readings.nan_to_num(0.0), present_mask, observed_fractions
            )
            extra_features.append(2 * observed_fractions - 1)
            if self.embeds_readings:
                extra_features.append(2 * present_mask - 1)
        components = readings @ self.basis
        residuals = torch.addmm(readings, components, self.basis.T, alpha=-1)
        mean_squares = residuals.square().sum(1) / present_mask.sum(1).clamp(min=1)
        log_residual_rms = (mean_squares + 1e-6).log() / 2
        if self.rank < len(self.basis):
            extra_features.append(log_residual_rms[:, None].clamp(*self.log_residual_range))
        if self.embeds_readings:
            variances = self.basis.square() @ self.whitener.diagonal().pow(-2)
            extra_features.append(readings * (variances + 1e-6).rsqrt())
        whitened = components @ self.whitener.T
        estimate = torch.addmm(self.offset, whitened, self.weights)
        embedding = torch.cat([whitened, *extra_features], dim=1)
        return LinearEstimate(readings, embedding, estimate, log_residual_rms)

    def _impute_missing(
        self, readings: Tensor, present_mask: Tensor, observed_fractions: Tensor
    ) -> Tensor:
        """Replace missing readings by U c, where (U' M U + diag(shrinkage)) c = U' M y.

        M is `present_mask`. The solver is conjugate gradients with a Jacobi preconditioner.

        Args:
            readings: y, ``(n, m)``, with zero for a missing reading.
            observed_fractions: ``(n, rank)``, the diagonal of U' M U.
        """
        diagonal = observed_fractions + self.shrinkage
        residual = readings @ self.basis
        components = torch.zeros_like(residual)
        direction = residual / diagonal
        squared_norm = (residual * direction).sum(1, keepdim=True)
        for _ in range(IMPUTATION_ITERATION_COUNT):
            masked_readings = direction @ self.basis.T * present_mask
            product = masked_readings @ self.basis + self.shrinkage * direction
            step_size = squared_norm / ((direction * product).sum(1, keepdim=True) + 1e-12)
            components = components + step_size * direction
            residual = residual - step_size * product
            previous_squared_norm = squared_norm
            squared_norm = (residual.square() / diagonal).sum(1, keepdim=True)
            momentum = squared_norm / (previous_squared_norm + 1e-12)
            direction = residual / diagonal + momentum * direction
        return readings + (1 - present_mask) * (components @ self.basis.T)


@register_type("WarpedLift", f"{_KEYS} warp", **_RENAMED_KEYS)
class WarpedLinearEstimator(LinearEstimator):
    """An estimator of warped readings. `center`, `scale` and its output refer to those."""

    def __init__(self, warp: ReadingWarp, *, allows_missing: bool, **buffers: Tensor) -> None:
        super().__init__(allows_missing=allows_missing, **buffers)
        self.warp = warp

    def forward(self, measurements: Tensor) -> LinearEstimate:
        return super().forward(self.warp(measurements.flatten(1)))

    def restore_linear_scale(self, readings: Tensor) -> Tensor:
        """`LinearEstimate.readings` without the warp, centered, in units of the largest `scale`."""
        unwarped = self.warp.invert_warp(self.center + self.scale * readings)
        centered = unwarped - self.warp.invert_warp(self.center)
        return (centered / self.scale.max()).to(readings.dtype)


def fit_linear_estimator(
    fields: Tensor,
    measurements: Tensor,
    noise_free: Tensor | None,
    validation_pairs: tuple[Tensor, Tensor],
    *,
    allows_missing: bool,
    max_rank: int,
    rng: torch.Generator,
) -> LinearEstimator:
    """Regress `fields` on as many principal components as reduce the validation error.

    Heavy-tailed readings are warped first, unless that does not reduce the validation error, as
    when the field itself has the heavy tails and the model is linear.

    Args:
        fields: ``(n, d)``, standardized.
        measurements: ``(n, m)``.
        noise_free: The same measurements without noise, if the forward model is known.
        validation_pairs: Other fields and their measurements.
        max_rank: The maximum number of components.
    """
    fit = partial(
        _fit_regression,
        fields,
        measurements,
        validation_pairs,
        allows_missing=allows_missing,
        max_rank=max_rank,
    )
    unwarped, unwarped_error = fit(noise_free, None, rng)
    if (warp_fit := fit_warp(measurements)) is None:
        return unwarped
    warp, is_extreme = warp_fit
    # Noise is not additive after the warp, so the regression is on the noisy readings.
    warped, warped_error = fit(None, warp, make_rng(0, "warp", rng.device))
    is_dominated = is_extreme.any() if warped.embeds_readings else is_extreme.float().mean() > 0.5
    max_ratio = EXTREME_WARP_ERROR_RATIO if is_dominated else WARP_ERROR_RATIO
    return unwarped if warped_error >= max_ratio * unwarped_error else warped


def _fit_regression(
    fields: Tensor,
    measurements: Tensor,
    validation_pairs: tuple[Tensor, Tensor],
    noise_free: Tensor | None,
    warp: ReadingWarp | None,
    rng: torch.Generator,
    *,
    allows_missing: bool,
    max_rank: int,
) -> tuple[LinearEstimator, float]:
    """The estimator, and its mean squared error on `validation_pairs`."""
    validation_fields, validation_measurements = validation_pairs
    validation_readings = validation_measurements
    if warp is not None:
        measurements = warp(measurements)
        validation_readings = warp(validation_measurements)
    pair_count, reading_count = measurements.shape
    signal = measurements if noise_free is None else noise_free
    noise = None if noise_free is None else measurements - noise_free
    center = signal.mean(0)
    scale = _estimate_reading_scale(signal, noise)
    signal = ((signal - center) / scale).float()

    supported_rank = max(pair_count // 8, min(pair_count // 2, MAX_EMBEDDED_READING_COUNT))
    max_rank = min(reading_count, max_rank, MAX_RANK, supported_rank)
    basis = compute_principal_directions(signal, max_rank, rng)
    components = (signal @ basis).double()
    covariance = components.T @ components / pair_count
    signal_variances = covariance.diagonal().clone()
    if noise is None:
        residual_variance = signal.double().square().sum() / pair_count - signal_variances.sum()
        noise_variance = max(float(residual_variance) / max(reading_count - max_rank, 1), 1e-3)
    else:
        noise_variance = 1.0
        noise_components = ((noise / scale).float() @ basis).double()
        covariance += noise_components.T @ noise_components / pair_count
    whitener = _compute_whitener(covariance)
    offset = fields.mean(0)
    weights = (components @ whitener.T).float().T @ (fields - offset) / pair_count

    if reading_count <= MAX_EMBEDDED_READING_COUNT:
        rank = max_rank
    else:
        whitened = ((validation_readings - center) / scale).float() @ basis @ whitener.float().T
        rank = _select_rank(whitened, weights, validation_fields - offset)
        rank = max(rank, min(max_rank, MIN_RANK))
    create_estimator = LinearEstimator if warp is None else partial(WarpedLinearEstimator, warp)
    estimator = create_estimator(
        allows_missing=allows_missing,
        center=center,
        scale=scale,
        basis=basis[:, :rank],
        whitener=whitener[:rank, :rank].float(),
        shrinkage=(noise_variance / (signal_variances[:rank] + 1e-3 * noise_variance)).float(),
        weights=weights[:rank],
        offset=offset,
        log_residual_range=offset.new_zeros(2),
    )
    output = estimator(validation_measurements)
    estimator.log_residual_range = torch.stack(output.log_residual_rms.aminmax())
    return estimator, float((output.estimate - validation_fields).square().mean())


def _estimate_reading_scale(signal: Tensor, noise: Tensor | None) -> Tensor:
    """``(m,)``: the std of the ``(n, m)`` `noise` or, if that is unknown, of the `signal`."""
    scale = (signal if noise is None else noise).std(0)
    # The floors keep a reading that is nearly constant in the examples bounded if it later varies.
    scale = torch.where(scale > 0, scale, scale.max()).clamp(min=torch.finfo(scale.dtype).tiny)
    if noise is None and len(scale) > MAX_EMBEDDED_READING_COUNT:
        return scale.clamp(min=0.1 * float(scale.median()))
    return scale


def _compute_whitener(covariance: Tensor) -> Tensor:
    """The inverse Cholesky factor. Being triangular, it also whitens any leading components."""
    identity = torch.eye(len(covariance), dtype=torch.float64, device=covariance.device)
    ridge = 1e-10 * covariance.diagonal().max() + 1e-8
    cholesky_factor = torch.linalg.cholesky(covariance + ridge * identity)
    return torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)


def _select_rank(components: Tensor, weights: Tensor, targets: Tensor) -> int:
    """The lowest r for which |targets - components[:, :r] @ weights[:r]|^2 is near its minimum."""
    cross_terms = (components.T @ components) * (weights @ weights.T)
    reductions = 2 * ((components.T @ targets) * weights).sum(1)
    reductions = reductions - 2 * cross_terms.tril(-1).sum(1) - cross_terms.diagonal()
    squared_errors = targets.square().sum() - reductions.cumsum(0)
    is_near_minimum = squared_errors <= squared_errors.min().clamp(min=0) * RANK_ERROR_RATIO + 1e-6
    return int(is_near_minimum.byte().argmax()) + 1
