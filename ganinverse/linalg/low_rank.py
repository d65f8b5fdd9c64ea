"""Low-rank-plus-diagonal Gaussian covariances: fitting, sampling, whitening and determinants.

`LowRankCovariance` is the form that is fitted and saved. `LowRankSquareRoot` is its invertible
d x d square root, which whitens. Vectors are the rows of ``(n, d)`` tensors. No method that takes
a batch synchronizes with the host, so all of them can run in a CUDA graph.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

#: An eigenvalue of a Gram matrix below this fraction of the largest is float64 rounding error.
EIGENVALUE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class LowRankCovariance:
    """The covariance F'F + diag(s^2) of x = a F + b * s, for standard normal a and b.

    It holds its tensors without copying them, so a module can build one from its buffers.

    Attributes:
        factor: F, ``(k, d)``; k may be 0.
        independent_std: s, ``(d,)``, or ``(0,)`` if the covariance has no diagonal term.
    """

    factor: Tensor
    independent_std: Tensor

    @classmethod
    def from_directions(
        cls,
        directions: Tensor,
        validation_rows: Tensor,
        *,
        component_std: Tensor | None = None,
        shrinkage: float = 0.0,
    ) -> Self:
        """Fit the second moment of `validation_rows` along `directions` and outside their span.

        The directions must come from other rows. On the rows that selected them, variances are
        biased: too large along the directions, and too small outside their span.

        Args:
            directions: ``(d, k)``, orthonormal columns.
            validation_rows: ``(n, d)``. No mean is subtracted.
            component_std: ``(k,)``, the std along each direction. By default it is the RMS of
                `validation_rows` along it.
            shrinkage: The weight, from 0 to 1, of the mean diagonal variance in each entry's.
        """
        coordinates = validation_rows @ directions
        if component_std is None:
            component_std = coordinates.square().mean(0).sqrt()
        residual_variance = (validation_rows - coordinates @ directions.T).square().mean(0)
        residual_variance = residual_variance.lerp(residual_variance.mean(), shrinkage)
        return cls((directions * component_std).T, residual_variance.sqrt())

    @classmethod
    def from_samples(cls, centered_rows: Tensor, std: Tensor) -> Self:
        """The sample covariance of ``(n, d)`` float64 rows, whose columns have this `std`.

        The diagonal term is the mean squared distance of a standardized row from the span of the
        others, divided among the columns that vary. There is none if the rows span the space.
        """
        rows = centered_rows / std.clamp(min=1e-300)
        row_count, dimension = rows.shape
        is_tall = row_count > dimension
        eigenvalues, eigenvectors = torch.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
        is_nonzero = eigenvalues > EIGENVALUE_TOLERANCE * eigenvalues[-1]
        eigenvalues = eigenvalues[is_nonzero]
        eigenvectors = eigenvectors[:, is_nonzero]
        if is_tall:
            factor = (eigenvectors * (eigenvalues / (row_count - 1)).sqrt()).T.flip(0)
            return cls(factor * std, std[:0])
        factor = (eigenvectors.T @ rows).flip(0) / (row_count - 1) ** 0.5
        # A row lies outside the span of the others exactly when its leverage is the maximum.
        is_outside_span = eigenvectors.square().sum(1) > 1 - 1 / row_count - 1e-8
        squared_distances = 1 / (eigenvectors[is_outside_span].square() / eigenvalues).sum(1)
        variance = float(squared_distances.sum() / row_count) / int(std.count_nonzero())
        return cls(factor * std, std * variance**0.5 if variance else std[:0])

    @property
    def latent_dim(self) -> int:
        """The number of entries of (a, b)."""
        return len(self.factor) + len(self.independent_std)

    def compute_variances(self) -> Tensor:
        """The diagonal, ``(d,)``."""
        variances = self.factor.square().sum(0)
        return variances + self.independent_std.square() if len(self.independent_std) else variances

    def transform_latents(self, latents: Tensor, mean: Tensor) -> Tensor:
        """`mean` + a F + b * s for ``(n, latent_dim)`` rows (a, b). Normal rows give samples."""
        low_rank_latents, independent_latents = latents.tensor_split([len(self.factor)], dim=1)
        return self.transform_split_latents(low_rank_latents, independent_latents, mean)

    def transform_split_latents(
        self, low_rank_latents: Tensor, independent_latents: Tensor, mean: Tensor
    ) -> Tensor:
        """`transform_latents` for separate a and b."""
        values = torch.addmm(mean, low_rank_latents, self.factor)
        if not len(self.independent_std):
            return values
        return torch.addcmul(values, independent_latents, self.independent_std)

    def add_covariance(self, other: LowRankCovariance) -> LowRankCovariance:
        """The covariance of the sum of two independent vectors. Both need a diagonal term."""
        factor = torch.cat([self.factor, other.factor])
        return LowRankCovariance(factor, self.independent_std.hypot(other.independent_std))

    def select_entries(self, indices: Tensor) -> LowRankCovariance:
        """The marginal covariance of the entries at `indices`. It needs a diagonal term."""
        return LowRankCovariance(self.factor[:, indices], self.independent_std[indices])

    def compute_square_root(self) -> LowRankSquareRoot:
        """For whitening and the determinant. Every entry of s must be positive."""
        directions, singular_values = decompose_factor(self.factor / self.independent_std)
        return LowRankSquareRoot(self.independent_std, directions, singular_values)


@dataclass(frozen=True)
class LowRankSquareRoot:
    """L = diag(scale) (I + V diag(singular_values - 1) V'), a square root of the covariance L L'.

    x = L u has that covariance if the whitened variable u is standard normal.

    Attributes:
        scale: ``(d,)``, positive.
        directions: V, ``(d, k)``, orthonormal columns.
        singular_values: ``(k,)``, positive. One below 1 reduces the variance along its direction.
    """

    scale: Tensor
    directions: Tensor
    singular_values: Tensor

    @classmethod
    def from_diagonal(cls, scale: Tensor) -> Self:
        return cls(scale, scale.new_zeros(len(scale), 0), scale.new_zeros(0))

    def unwhiten(self, whitened_rows: Tensor) -> Tensor:
        """L u for each row u."""
        return scale_subspace(whitened_rows, self.directions, self.singular_values) * self.scale

    def whiten(self, rows: Tensor) -> Tensor:
        """L^-1 x for each row x."""
        return scale_subspace(rows / self.scale, self.directions, 1 / self.singular_values)

    def whiten_gradient(self, gradients: Tensor) -> Tensor:
        """L' g for each row g: a gradient with respect to x as one with respect to u."""
        return scale_subspace(gradients * self.scale, self.directions, self.singular_values)

    def compute_log_determinant(self) -> float:
        """log det L, which is half of the covariance's log determinant."""
        return float(self.scale.log().sum() + self.singular_values.log().sum())


def scale_subspace(rows: Tensor, directions: Tensor, multipliers: Tensor) -> Tensor:
    """(I + V diag(`multipliers` - 1) V') x for each row x, with orthonormal ``(d, k)`` V."""
    return torch.addmm(rows, (rows @ directions) * (multipliers - 1), directions.T)


def decompose_factor(factor: Tensor, min_std: float = 0.0) -> tuple[Tensor, Tensor]:
    """The ``(d, r)`` directions and the r singular values of the square root of I + F'F.

    Args:
        factor: F, ``(k, d)``.
        min_std: Directions in which the std of F'F does not exceed this are dropped.
    """
    _, factor_std, directions = torch.linalg.svd(factor, full_matrices=False)
    is_retained = factor_std > min_std
    return directions[is_retained].T, (1 + factor_std[is_retained].square()).sqrt()
