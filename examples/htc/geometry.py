"""The Helsinki scanner, and the rotation between its frame and that of a scan's middle view."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

import forward_models as fm

SOURCE_ORIGIN = 410.66
SOURCE_DETECTOR = 553.74
BIN_COUNT = 560
BIN_SIZE = 0.2
#: Pixels per side of the segmentation and of the network's grid. Both span `DOMAIN_WIDTH`.
FULL_RESOLUTION = 512
COARSE_RESOLUTION = 128
DOMAIN_WIDTH = FULL_RESOLUTION * BIN_SIZE * SOURCE_ORIGIN / SOURCE_DETECTOR


def make_scanner(resolution: int, angles: Tensor, bin_count: int = BIN_COUNT) -> fm.FanBeam:
    """The fan-beam model for `resolution` pixels per side and `bin_count` detector bins."""
    return fm.FanBeam(
        (resolution, resolution),
        angles_deg=angles.cpu(),
        detectors=bin_count,
        pixel_size=DOMAIN_WIDTH / resolution,
        detector_size=BIN_SIZE * BIN_COUNT / bin_count,
        source_origin=SOURCE_ORIGIN,
        source_detector=SOURCE_DETECTOR,
    )


def compute_pixel_centers(resolution: int, device: torch.device) -> Tensor:
    """``(resolution, resolution, 2)``: x and y of each pixel. Row 0 is the top."""
    coordinates = (
        (torch.arange(resolution, device=device) - (resolution - 1) / 2) * DOMAIN_WIDTH / resolution
    )
    return torch.stack(torch.meshgrid(coordinates, -coordinates, indexing="xy"), dim=2)


def compute_rays(angles: Tensor) -> tuple[Tensor, Tensor]:
    """Each ray as the line normal . (x, y) = offset: ``(view, bin, 2)`` and ``(bin,)``."""
    bin_offsets = (torch.arange(BIN_COUNT, device=angles.device) - (BIN_COUNT - 1) / 2) * BIN_SIZE
    fan_angles = (bin_offsets / SOURCE_DETECTOR).atan()
    direction = angles.deg2rad()[:, None] - fan_angles
    return torch.stack([direction.cos(), direction.sin()], dim=2), SOURCE_ORIGIN * fan_angles.sin()


def compute_ray_distances(centers: Tensor, angles: Tensor) -> Tensor:
    """``(n, view, bin)`` distances of the rays from each of ``(n, 2)`` points."""
    normals, offsets = compute_rays(angles)
    x, y = centers.T[..., None, None]
    return (offsets - x * normals[..., 0] - y * normals[..., 1]).abs()


def compute_chord_lengths(discs: Tensor, angles: Tensor) -> Tensor:
    """``(n, view, bin)`` path lengths through solid discs, given as rows (x, y, radius)."""
    squared_half_lengths = (
        discs[:, 2, None, None] ** 2 - compute_ray_distances(discs[:, :2], angles) ** 2
    )
    return 2 * squared_half_lengths.clamp(min=0).sqrt()


def compute_signed_distances(discs: Tensor, resolution: int) -> Tensor:
    """``(n, resolution, resolution)`` distances to each disc's outline, positive inside."""
    x, y = compute_pixel_centers(resolution, discs.device).unbind(2)
    center_x, center_y, radius = discs.T[..., None, None]
    return radius - torch.hypot(x - center_x, y - center_y)


def compute_area_fractions(signed_distances: Tensor) -> Tensor:
    """The fraction of each pixel within a shape, from the signed distance of its center."""
    return (0.5 + signed_distances * signed_distances.shape[-1] / DOMAIN_WIDTH).clamp(0, 1)


def make_rotation_matrix(angle: float) -> Tensor:
    """The matrix that rotates (x, y) anticlockwise by `angle` degrees."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return torch.tensor([[cos, -sin], [sin, cos]])


def rotate_images(images: Tensor, angle: float, resolution: int = FULL_RESOLUTION) -> Tensor:
    """Rotate ``(n, H, H)`` images anticlockwise, and resample to `resolution` pixels per side."""
    # grid_sample needs the inverse rotation, and the downward row axis inverts it once more.
    matrix = torch.cat([make_rotation_matrix(angle), torch.zeros(2, 1)], dim=1).to(images)
    grid = affine_grid(matrix[None], [1, 1, resolution, resolution], align_corners=False)
    return grid_sample(images[None], grid, mode="bicubic", align_corners=False)[0]
