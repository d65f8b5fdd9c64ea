"""Fit the disc's outline and the scan's gain to the rays nearly tangent to the rim."""

import torch
from torch import Tensor

from .geometry import BIN_COUNT, BIN_SIZE, SOURCE_DETECTOR, SOURCE_ORIGIN, compute_ray_distances
from .hardening import AIR_READING, compute_attenuation, compute_path_lengths

#: Rays in this range of depths inside the rim are clear of its blur, and cross no hole.
MIN_SOLID_DEPTH = 0.5
MAX_SOLID_DEPTH = 2.3


def fit_outline(sinograms: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """``(n, 3)`` discs as (x, y, radius), and ``(n,)`` gains of the hardening law."""
    lengths = compute_path_lengths(sinograms)
    circles = _fit_tangent_circles(lengths, angles)
    distances = compute_ray_distances(circles[:, :2], angles)
    # The tangents were taken where the chord is 12 mm.
    depth = (circles[:, 2, None, None] ** 2 + 6**2).sqrt() - distances
    solid_mask = ((depth > MIN_SOLID_DEPTH) & (depth < MAX_SOLID_DEPTH)).float()

    def compute_mean(values: Tensor) -> Tensor:
        return (solid_mask * values).sum((1, 2), keepdim=True) / solid_mask.sum(
            (1, 2), keepdim=True
        )

    # (L/2)^2 = R^2 - d^2 is a line in d^2, whose zero hardly depends on the gain.
    squared_distances = distances**2
    squared_half_lengths = (lengths / 2) ** 2
    centered = squared_distances - compute_mean(squared_distances)
    radii = (
        compute_mean(squared_distances)
        - compute_mean(squared_half_lengths)
        * compute_mean(centered**2)
        / compute_mean(centered * squared_half_lengths)
    ).sqrt()
    expected = compute_attenuation(2 * (radii**2 - squared_distances).clamp(min=0).sqrt())
    gains = compute_mean(sinograms - AIR_READING) / compute_mean(expected)
    return torch.cat([circles[:, :2], radii[:, 0]], dim=1), gains.flatten()


def _fit_tangent_circles(lengths: Tensor, angles: Tensor) -> Tensor:
    """The least-squares circle tangent to the rays, on both sides, with a path of 12 mm."""
    detector_halves = torch.stack(
        [lengths[..., : BIN_COUNT // 2], lengths[..., BIN_COUNT // 2 :].flip(2)], dim=1
    )
    # A soft count of the bins inside gives the edge to a fraction of a bin.
    inside_bin_counts = ((detector_halves.cummax(3).values - 8) / 8).clamp(0, 1).sum(3)
    sides = torch.tensor([[-1.0], [1.0]], device=lengths.device)
    fan_angles = (sides * inside_bin_counts * BIN_SIZE / SOURCE_DETECTOR).atan().double()
    direction = angles.deg2rad() - fan_angles
    design = torch.stack(
        [direction.cos(), direction.sin(), sides.double().expand_as(fan_angles)], dim=3
    )
    design = design.flatten(1, 2)
    offsets = SOURCE_ORIGIN * fan_angles.sin().flatten(1)[..., None]
    ridge = 1e-9 * torch.eye(3, dtype=design.dtype, device=design.device)
    return torch.linalg.solve(design.mT @ design + ridge, design.mT @ offsets)[..., 0].float()
