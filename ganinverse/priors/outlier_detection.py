"""Detect a field that is unlike every example, even if a rare latent generates it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..storage.schema import register_type

#: The threshold is this multiple of the largest held-out reconstruction error. Heuristic.
HELD_OUT_ERROR_FACTOR = 1.25
#: Plus this fraction of the examples' RMS norm along the components, so that a generator's
#: artifacts pass where the examples have no reconstruction error. Heuristic.
ARTIFACT_FRACTION = 0.25


@register_type("ExampleSpan", "directions", centre="center", limit="threshold")
class PCAOutlierDetector(nn.Module):
    """Tests a field's reconstruction error from the training examples' principal components.

    That error is convex in the field, so a mean of inliers is an inlier.

    Args:
        center, components, held_out: Standardized: ``shape``, ``(k, d)`` and ``(n, *shape)``.
    """

    center: Tensor
    directions: Tensor
    threshold: Tensor

    def __init__(self, center: Tensor, components: Tensor, held_out: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.register_buffer("directions", normalize(components, dim=1))
        max_error = self._compute_reconstruction_errors(held_out).max()
        threshold = HELD_OUT_ERROR_FACTOR * max_error + ARTIFACT_FRACTION * components.norm()
        self.register_buffer("threshold", threshold)

    def is_outlier(self, field: Tensor) -> bool:
        """Whether one standardized `field` is an outlier."""
        error = self._compute_reconstruction_errors(field[None].to(self.center))
        return bool(error > self.threshold)

    def _compute_reconstruction_errors(self, fields: Tensor) -> Tensor:
        rows = (fields - self.center).flatten(1)
        return torch.addmm(rows, rows @ self.directions.T, self.directions, alpha=-1).norm(dim=1)
