"""The mass matrix, as the linear map that transforms a density to about a standard normal."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..linalg.low_rank import LowRankSquareRoot
from ..storage.schema import register_checkpoint_type

#: Up to this dimension every direction is estimated; above it, those that the draws span.
MAX_DENSE_DIMENSION = 1024
#: The ridge, relative to the mean sum of squares, with at least and with fewer than
#: `AMPLE_DRAWS_PER_DIMENSION` draws for each dimension. Heuristic.
WEAK_RIDGE = 1e-10
STRONG_RIDGE = 1e-4
AMPLE_DRAWS_PER_DIMENSION = 4
#: Above this dimension, a direction whose |log singular value| is below `MIN_LOG_SINGULAR_VALUE`
#: is dropped, since it costs time in every step. Heuristic.
MAX_UNTRUNCATED_DIMENSION = 128
MIN_LOG_SINGULAR_VALUE = 0.2


@register_checkpoint_type
@dataclass(frozen=True)
class Metric(LowRankSquareRoot):
    """The map x = L u from whitened coordinates u, in which kernels keep a unit-variance momentum.

    The mass matrix is (L L')^-1.
    """


def estimate_metric(positions: Tensor, gradients: Tensor, previous: Metric) -> Metric:
    """The metric that minimizes the Fisher divergence from a standard normal.

    Its covariance S solves S Cov(gradient) S = Cov(position). For a Gaussian this is exact as soon
    as the draws span the space, whether or not the chains have mixed; the sample covariance alone
    would need many independent draws.

    Args:
        positions: ``(n, d)`` centered draws.
        gradients: ``(n, d)`` centered gradients of the log density at those draws.
        previous: Supplies the scale of coordinates that do not vary.
    """
    dimension = positions.shape[1]
    scale = (positions.norm(dim=0) / gradients.norm(dim=0)).sqrt()
    is_estimated = scale.isfinite() & (scale > 0)
    if not is_estimated.any():
        return previous
    scale = torch.where(is_estimated, scale, previous.scale)
    positions = positions / scale
    gradients = gradients * scale
    basis = None
    if dimension > MAX_DENSE_DIMENSION or dimension > 2 * len(positions):
        stride = -(-2 * len(positions) // MAX_DENSE_DIMENSION)
        positions, gradients = positions[::stride], gradients[::stride]
        basis = torch.linalg.qr(torch.cat([positions, gradients]).T).Q
        positions, gradients = positions @ basis, gradients @ basis

    # The ridge shrinks unexplored directions to the diagonal estimate.
    has_ample_draws = len(positions) > AMPLE_DRAWS_PER_DIMENSION * dimension
    ridge = (WEAK_RIDGE if has_ample_draws else STRONG_RIDGE) * positions.square().sum(0).mean()
    identity = torch.eye(positions.shape[1], dtype=scale.dtype, device=scale.device)
    gradient_factor = torch.linalg.cholesky(gradients.T @ gradients + ridge * identity)
    position_factor = torch.linalg.cholesky(positions.T @ positions + ridge * identity)
    # With R R' = Cov(gradient), S = R^-T (R' Cov(position) R)^(1/2) R^-1. Singular values of the
    # factors give that root without squaring the condition number.
    left_vectors, product_values, _ = torch.linalg.svd(gradient_factor.T @ position_factor)
    factor = torch.linalg.solve_triangular(
        gradient_factor.T, left_vectors * product_values.sqrt(), upper=True
    )
    directions, singular_values, _ = torch.linalg.svd(factor)
    threshold = 0.0 if dimension <= MAX_UNTRUNCATED_DIMENSION else MIN_LOG_SINGULAR_VALUE
    is_retained = singular_values.log().abs() > threshold
    directions = directions[:, is_retained]
    if basis is not None:
        directions = basis @ directions
    return Metric(scale, directions, singular_values[is_retained])
