"""The part of the generator error that misplaces edges: a smooth random warp."""

import torch
from torch import Tensor, nn

from ...geometry import FieldSpec
from ...storage.schema import register_type
from .constants import MAX_KNOT_COUNT, MIN_KNOT_SPACING_RATIO, PIXELS_PER_KNOT
from .resampling import resample_fields


@register_type(
    "Displacement", "size pixels grid", down="row_basis", across="column_basis", reach="amplitude"
)
class Displacement(nn.Module):
    """Warps a 2-D grid by a smooth Gaussian vector field. For other fields it is the identity.

    A warped edge stays sharp and within bounds, unlike one with an additive Gaussian error.

    Args:
        pixels: The std of each component of the displacement, in pixels. It is limited to a quarter
            of the knot spacing, so that the grid seldom folds.

    Attributes:
        size: The number of coefficients; 0 for the identity.
        row_basis, column_basis: ``(H, row_knot_count)`` and ``(column_knot_count, W)``.
        amplitude: `pixels` in the units of `grid`, for x and y.
        grid: ``(2, H, W)``, each pixel's (x, y), from -1 to 1.
    """

    row_basis: Tensor
    column_basis: Tensor
    amplitude: Tensor
    grid: Tensor

    def __init__(self, shape: tuple[int, ...], pixels: float) -> None:
        super().__init__()
        self.size = 0
        self.pixels = 0.0
        if FieldSpec.from_shape(shape).spatial_dims != 2 or min(shape) < 4 or not pixels > 0:
            return
        row_basis, column_basis = map(_build_radial_basis, shape)
        self.size = 2 * len(row_basis) * len(column_basis)
        knot_spacing = min(shape[0] / len(row_basis), shape[1] / len(column_basis))
        self.pixels = min(pixels, knot_spacing / MIN_KNOT_SPACING_RATIO)
        x, y = (torch.linspace(-1, 1, side, dtype=row_basis.dtype) for side in reversed(shape))
        pixel_spacing = 1 + torch.stack([x[1], y[1]])
        self.register_buffer("row_basis", row_basis.T.contiguous())
        self.register_buffer("column_basis", column_basis)
        self.register_buffer("amplitude", self.pixels * pixel_spacing[:, None, None])
        self.register_buffer("grid", torch.stack(torch.meshgrid(x, y, indexing="xy")))

    def forward(self, fields: Tensor, coefficients: Tensor) -> Tensor:
        """``(n, H, W)`` `fields`, warped by ``(n, size)`` standard normal `coefficients`."""
        if not self.size:
            return fields
        knots = coefficients.unflatten(1, (2, -1, len(self.column_basis))) * self.amplitude
        coordinates = (self.grid + self.row_basis @ (knots @ self.column_basis)).movedim(1, 3)
        return resample_fields(fields, coordinates)


def _build_radial_basis(pixel_count: int) -> Tensor:
    """``(knot_count, pixel_count)`` overlapping Gaussians whose squares sum to 1 at each pixel."""
    knot_count = min(max(pixel_count // PIXELS_PER_KNOT, 2), MAX_KNOT_COUNT)
    coordinates = torch.linspace(0, knot_count - 1, pixel_count, dtype=torch.float32)
    basis = (-(coordinates - torch.arange(knot_count)[:, None]).square()).exp()
    return basis / basis.norm(dim=0)
