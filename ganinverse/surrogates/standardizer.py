"""Conversion between a surrogate's physical units and the units of its networks."""

import torch
from torch import Tensor, nn

from ..linalg.pca import compute_principal_directions
from ..runtime.chunking import subsample_evenly
from ..storage.schema import register_type
from .thresholds import MAX_FEATURE_COUNT, MAX_LEVEL_COUNT


@register_type("Frame", "logarithmic low high directions", centre="center", spread="scale")
class Standardizer(nn.Module):
    """Standardizes each column of ``(n, d)`` values, in float64. Constant columns become zero.

    Args:
        logarithmic: ``(d,)``, the mask of the columns whose logarithm is standardized.

    Attributes:
        low, high: ``(d,)``, the examples' range in physical units.
        directions: ``(d, k)``, the projection that follows standardization; none if k is 0.
    """

    logarithmic: Tensor
    center: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    directions: Tensor

    def __init__(self, examples: Tensor, logarithmic: Tensor | None = None) -> None:
        super().__init__()
        low, high = examples.aminmax(dim=0)
        is_varying = high > low
        logarithmic = torch.zeros_like(is_varying) if logarithmic is None else logarithmic
        values = torch.where(logarithmic, examples.log(), examples)
        std, mean = torch.std_mean(values.double(), dim=0)
        self.register_buffer("logarithmic", logarithmic)
        self.register_buffer("center", torch.where(is_varying, mean, values[0]))
        self.register_buffer("scale", std * is_varying)
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        self.register_buffer("directions", mean.new_zeros(len(mean), 0))

    def fit_projection(self, examples: Tensor, rng: torch.Generator) -> Standardizer:
        """Reduce more than `MAX_FEATURE_COUNT` columns to principal components. Returns self."""
        column_count = len(self.center)
        if column_count > MAX_FEATURE_COUNT:
            rows = self(subsample_evenly(examples, 256 + 2**23 // column_count))
            rank = min(MAX_FEATURE_COUNT, len(rows) - 1)
            directions = compute_principal_directions(rows, rank, rng)
            # Dividing by sqrt(std) amplifies weak components, while strong ones still dominate.
            stds = (rows @ directions).std(0)
            directions = directions / (stds + 1e-3 * stds[0]).sqrt()
            self.directions = directions / (rows @ directions).square().mean().sqrt()
        return self

    def forward(self, values: Tensor) -> Tensor:
        values = values.to(self.center)
        values = torch.where(self.logarithmic, values.where(self.logarithmic, 1.0).log(), values)
        standardized = (values - self.center) / self.scale.where(self.scale > 0, torch.inf)
        return standardized @ self.directions if self.directions.shape[1] else standardized

    def restore_units(self, standardized: Tensor) -> Tensor:
        """The inverse of the standardization, without the projection, in the examples' dtype."""
        values = torch.addcmul(self.center, standardized.to(self.center), self.scale)
        values = torch.where(self.logarithmic, (values * self.logarithmic).exp(), values)
        return values.to(self.low.dtype)

    def is_out_of_range(self, values: Tensor) -> Tensor:
        """``(n,)``: the rows that exceed the examples' range by more than a tenth of its width."""
        values = values.to(self.low)
        excess = torch.maximum(self.low - values, values - self.high) - 1e-6 * self.high.abs()
        width = self.high - self.low
        # Among many columns a few new extremes are expected, so a tenth may have a small excess.
        return ((excess > width / 10).sum(1) > len(width) // 10) | (excess > width).any(1)


def find_discrete_levels(examples: Tensor) -> Tensor:
    """``(MAX_LEVEL_COUNT, d)``: the distinct values of each discrete column, padded with infinity.

    A column with more distinct values is infinite throughout.
    """
    levels = []
    remaining = examples.clone()
    for _ in range(MAX_LEVEL_COUNT):
        levels.append(remaining.amin(0))
        remaining.masked_fill_(remaining == levels[-1], torch.inf)
    return torch.stack(levels).where(remaining.isinf().all(0), torch.inf)
