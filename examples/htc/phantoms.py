"""Synthetic discs with holes: scattered shapes, cells between walls, or a maze."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from .geometry import (
    COARSE_RESOLUTION,
    compute_area_fractions,
    compute_pixel_centers,
    compute_signed_distances,
)
from .random_tensors import sample_normal, sample_smooth_images, sample_uniform
from .shapes import TEMPLATE_HALF_WIDTH

MAX_HOLE_COUNT = 26
MAX_CELL_COUNT = 28
GRID_SHAPE = (COARSE_RESOLUTION, COARSE_RESOLUTION)


def generate_phantoms(n: int, templates: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """``(n, 3)`` discs as (x, y, radius), and the hole fractions at twice the coarse resolution."""
    centers = sample_normal(0.9, (n, 2), rng).clamp(-2.4, 2.4)
    discs = torch.cat([centers, 34.9 + sample_normal(0.25, (n, 1), rng).clamp(-1, 0.5)], dim=1)
    rim_width = sample_uniform(2.3, 7, (n, 1, 1), rng)
    clearance = compute_signed_distances(discs, COARSE_RESOLUTION) - rim_width
    cell_clearance, maze_clearance, scattered_clearance = clearance.split(
        [n // 4, n // 16, n - n // 4 - n // 16]
    )
    parts = [
        _generate_cells(cell_clearance, rng),
        _generate_maze(maze_clearance, rng),
        _generate_scattered_holes(scattered_clearance, templates, rng),
    ]
    roughness = sample_uniform(-0.4, 0.4, (n, 1, 1), rng).clamp(min=0)
    perturbation = roughness * sample_smooth_images(n, (22, 22), GRID_SHAPE, rng)
    hole_distances = torch.cat(parts) + perturbation
    hole_distances = interpolate(hole_distances[:, None], scale_factor=2, mode="bicubic")[:, 0]
    order = torch.randperm(n, generator=rng, device=rng.device)
    return discs[order], compute_area_fractions(hole_distances)[order]


def _generate_scattered_holes(clearance: Tensor, templates: Tensor, rng: torch.Generator) -> Tensor:
    """Place each hole at the best of 48 random pixels, and clip it where it meets another.

    `clearance` and the result are signed distances, positive where a hole may lie and where one
    does.
    """
    n = len(clearance)
    device = clearance.device
    row_indices = torch.arange(n, device=device)
    points = compute_pixel_centers(COARSE_RESOLUTION, device)
    kind_count, variant_count = templates.shape[:2]

    def sample_values(low: float = 0.0, high: float = 1.0) -> Tensor:
        return sample_uniform(low, high, (n,), rng)

    def sample_indices(value_count: int) -> Tensor:
        return torch.randint(value_count, (n,), generator=rng, device=device)

    hole_count = 1 + (MAX_HOLE_COUNT * (sample_values() + sample_values()) / 2).long()
    size = (sample_values(20, 52) / hole_count.sqrt()).clamp(max=sample_values(8, 18))
    wall_width = sample_values(1.2, 3.6)[:, None, None]
    overlap_factor = sample_values(1.0, 2.4)
    size_variation = sample_values(0, 0.5)
    kind = sample_indices(kind_count)
    mixes_kinds = sample_values() < 0.4
    variant = sample_indices(variant_count)
    repeats_variant = sample_values() < 0.25
    mean_angle = sample_values(0, 2 * math.pi)
    angle_range = torch.where(sample_values() < 0.25, 0.15, math.pi)
    hole_distances = torch.full_like(clearance, -10.0)
    for hole_index in range(MAX_HOLE_COUNT):
        candidates = torch.randint(COARSE_RESOLUTION**2, (n, 48), generator=rng, device=device)
        candidate_clearance = clearance.flatten(1).gather(1, candidates)
        target_size = size * (size_variation * sample_values(-1.5, 1)).exp()
        # The first candidate with enough clearance is taken, so holes may be adjacent.
        best = candidate_clearance.minimum(target_size[:, None] / overlap_factor[:, None]).argmax(1)
        scale = target_size.minimum(overlap_factor * candidate_clearance[row_indices, best])
        is_used = ((hole_index < hole_count) & (scale > 1.8))[:, None, None]
        scale = scale.clamp(min=1.8)[:, None, None]
        x, y = (points - points.flatten(0, 1)[candidates[row_indices, best], None, None]).unbind(3)
        angle = (mean_angle + angle_range * sample_values(-1, 1))[:, None, None]
        cos = angle.cos() / (TEMPLATE_HALF_WIDTH * scale)
        sin = angle.sin() / (TEMPLATE_HALF_WIDTH * scale)
        stretch = sample_values(0.88, 1.12)[:, None, None]
        u, v = stretch * cos * x + stretch * sin * y, cos * y - sin * x
        template = templates[
            torch.where(mixes_kinds, sample_indices(kind_count), kind),
            torch.where(repeats_variant, variant, sample_indices(variant_count)),
        ]
        grid = torch.stack([u, v], dim=3)
        template_distance = grid_sample(
            template[:, None], grid, padding_mode="border", align_corners=True
        )
        outside_distance = TEMPLATE_HALF_WIDTH * (u.abs().maximum(v.abs()) - 1).clamp(min=0)
        distance = torch.where(
            is_used,
            (scale * (template_distance[:, 0] + outside_distance)).maximum(-clearance),
            100.0,
        )
        hole_distances = hole_distances.maximum(-distance)
        clearance = clearance.minimum(distance - wall_width)
    return hole_distances


def _generate_cells(clearance: Tensor, rng: torch.Generator) -> Tensor:
    """Voronoi cells with rounded corners. They may be sheared or warped, and some stay solid."""
    n = len(clearance)
    device = clearance.device
    warp_amplitude = sample_uniform(-2.5, 2.5, (n, 1, 1), rng).clamp(min=0)
    warp = sample_smooth_images(2 * n, (7, 7), GRID_SHAPE, rng).reshape(n, 2, -1).mT
    points = compute_pixel_centers(COARSE_RESOLUTION, device).flatten(0, 1) + warp_amplitude * warp
    shear_amplitude = sample_uniform(-0.2, 0.2, (n, 1, 1), rng).clamp(min=0)
    shear = shear_amplitude * sample_normal(1, (n, 2, 2), rng).clamp(-2, 2)
    points, seeds = (
        coordinates + coordinates @ shear for coordinates in (points, _sample_seeds(n, rng))
    )
    squared_distances = _compute_squared_distances(points, seeds)
    min_squared_distance, cell_indices = squared_distances.min(2, keepdim=True)
    row_indices = torch.arange(n, device=device)[:, None]
    all_seed_distances = _compute_squared_distances(seeds, seeds).sqrt()
    seed_distances = all_seed_distances[row_indices, cell_indices[..., 0]]
    wall_distances = (squared_distances - min_squared_distance) / (2 * seed_distances)
    wall_distances = wall_distances.masked_fill(seed_distances == 0, 100.0)
    wall_distances = wall_distances - sample_uniform(0.55, 2.4, (n, 1, 1), rng)
    rounding = sample_uniform(0.1, 1.2, (n, 1, 1), rng)
    limits = torch.cat([wall_distances, clearance.flatten(1)[..., None]], dim=2)
    hole_distances = -rounding[..., 0] * (-limits / rounding).logsumexp(2)
    cell_levels = sample_uniform(0, 1, (n, MAX_CELL_COUNT), rng)
    is_solid_cell = cell_levels < sample_uniform(-0.6, 0.4, (n, 1), rng)
    is_solid = is_solid_cell.gather(1, cell_indices[..., 0])
    return torch.where(is_solid, hole_distances.clamp(max=-1), hole_distances).view_as(clearance)


def _sample_seeds(n: int, rng: torch.Generator) -> Tensor:
    """``(n, MAX_CELL_COUNT, 2)`` Voronoi seeds, by best-candidate sampling from four points.

    Unused seeds are moved far outside the disc.
    """
    size = (n, MAX_CELL_COUNT, 4)
    row_indices = torch.arange(n, device=rng.device)
    radius = 30 * sample_uniform(0, 1, size, rng).sqrt()
    angle = sample_uniform(0, 2 * math.pi, size, rng)
    candidates = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=3)
    seeds = candidates[:, :, 0].clone()
    for cell in range(1, MAX_CELL_COUNT):
        squared_distances = _compute_squared_distances(candidates[:, cell], seeds[:, :cell])
        seeds[:, cell] = candidates[row_indices, cell, squared_distances.amin(2).argmax(1)]
    cell_fraction = sample_uniform(0, 1, (n, 2, 1), rng).mean(1, keepdim=True)
    cell_count = 3 + (MAX_CELL_COUNT - 3) * cell_fraction
    return seeds + 500 * (torch.arange(MAX_CELL_COUNT, device=rng.device)[:, None] >= cell_count)


def _compute_squared_distances(first: Tensor, second: Tensor) -> Tensor:
    x_differences, y_differences = (
        first[:, :, None, axis] - second[:, None, :, axis] for axis in (0, 1)
    )
    return x_differences.square_().add_(y_differences.square_())


def _generate_maze(clearance: Tensor, rng: torch.Generator) -> Tensor:
    """A superlevel set of a smooth random surface, or of its absolute value."""
    n = len(clearance)
    fine = sample_smooth_images(n, (14, 14), GRID_SHAPE, rng)
    fine_fraction = sample_uniform(0, 1, (n, 1, 1), rng)
    coarse = sample_smooth_images(n, (8, 8), GRID_SHAPE, rng)
    height = fine_fraction.sqrt() * fine + (1 - fine_fraction).sqrt() * coarse
    height = torch.where(sample_uniform(0, 1, (n, 1, 1), rng) < 0.4, height.abs(), height)
    # The surface changes by about 1 in 6 mm, so this is roughly a distance.
    return (6 * (height - sample_uniform(0.2, 0.7, (n, 1, 1), rng))).minimum(clearance)
