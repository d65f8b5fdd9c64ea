"""Templates of single holes, as signed distances that are negative inside."""

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt, gaussian_filter
from skimage.measure import grid_points_in_poly
from torch import Tensor

#: A shape has a radius of about 1, in an image that spans +-TEMPLATE_HALF_WIDTH.
TEMPLATE_RESOLUTION = 96
TEMPLATE_HALF_WIDTH = 1.5
AXIS = np.linspace(-TEMPLATE_HALF_WIDTH, TEMPLATE_HALF_WIDTH, TEMPLATE_RESOLUTION)
PLANE = AXIS[:, None] + 1j * AXIS


def make_templates(variant_count: int, seed: int) -> Tensor:
    """``(kind, variant_count, H, W)`` templates. A shape's long axis, if any, is vertical."""
    rng = np.random.default_rng(seed)
    generators = (
        _generate_ellipse,
        _generate_polygon,
        _generate_bar,
        _generate_cross,
        _generate_blob,
        _generate_star,
        _generate_stroke,
    )
    shapes = [
        [_compute_signed_distance(generate(rng), rng) for _ in range(variant_count)]
        for generate in generators
    ]
    return torch.from_numpy(np.array(shapes, dtype=np.float32))


def _compute_signed_distance(is_inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pixel_distances = np.where(
        is_inside, 0.5 - distance_transform_edt(is_inside), distance_transform_edt(~is_inside) - 0.5
    )
    # Smoothing rounds the corners, as a cutter does.
    return gaussian_filter(pixel_distances, rng.uniform(0.8, 2.2)) * (AXIS[1] - AXIS[0])


def _fill_polygon(corners: np.ndarray) -> np.ndarray:
    """The mask of the polygon with the complex `corners`, scaled to a radius of 1."""
    corners = (corners / np.abs(corners).max() + TEMPLATE_HALF_WIDTH * (1 + 1j)) / (
        AXIS[1] - AXIS[0]
    )
    return grid_points_in_poly(
        (TEMPLATE_RESOLUTION, TEMPLATE_RESOLUTION), np.stack([corners.real, corners.imag], axis=1)
    )


def _scale_width(corners: np.ndarray, ratio: float) -> np.ndarray:
    return corners.real + 1j * ratio * corners.imag


def _sample_circle_points(count: int, jitter: float, rng: np.random.Generator) -> np.ndarray:
    """`count` points on the unit circle, evenly spaced to within `jitter` of a step."""
    steps = np.arange(count) + rng.uniform(-jitter, jitter, count) + rng.uniform()
    return np.exp(2j * np.pi * steps / count)


def _generate_ellipse(rng: np.random.Generator) -> np.ndarray:
    return np.hypot(PLANE.real, PLANE.imag / min(rng.uniform(0.3, 1.2), 1)) < 1


def _generate_polygon(rng: np.random.Generator) -> np.ndarray:
    count = rng.integers(3, 8)
    irregularity = rng.uniform()
    corners = _sample_circle_points(count, 0.35 * irregularity, rng) * rng.uniform(
        1 - 0.4 * irregularity, 1, count
    )
    return _fill_polygon(_scale_width(corners, min(rng.uniform(0.4, 1.3), 1)))


def _generate_bar(rng: np.random.Generator) -> np.ndarray:
    """From a square to a thin slot, with perturbed corners."""
    corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
    corners += max(rng.uniform(-0.1, 0.25), 0) * (rng.normal(size=(4, 2)) @ [1, 1j])
    return _fill_polygon(_scale_width(corners, 0.12 ** rng.uniform()))


def _generate_cross(rng: np.random.Generator) -> np.ndarray:
    """Arms from one point: an L, a T, a Y or a cross."""
    count = rng.choice([2, 3, 4, 4, 4])
    width = rng.uniform(0.13, 0.38)
    is_regular = rng.uniform() < 0.6
    arms = 1j ** np.arange(count) if is_regular else _sample_circle_points(count, 0.25, rng)
    lengths = rng.uniform(rng.choice([0.55, 1.0]), 1, count)
    local = PLANE * arms.conj()[:, None, None]
    is_within_length = (local.real > -width) & (local.real < lengths[:, None, None])
    return (is_within_length & (np.abs(local.imag) < width)).any(0)


def _generate_blob(rng: np.random.Generator) -> np.ndarray:
    circle = _sample_circle_points(48, 0, rng)
    orders = np.arange(2, rng.integers(4, 9))
    weights = rng.uniform(0.1, 0.45) * (rng.normal(size=(len(orders), 2)) @ [1, 1j]) / orders
    radii = np.exp((circle[:, None] ** orders @ weights).real)
    return _fill_polygon(_scale_width(circle * radii, rng.uniform(0.55, 1)))


def _generate_star(rng: np.random.Generator) -> np.ndarray:
    count = 2 * rng.integers(3, 8)
    radii = np.where(np.arange(count) % 2, rng.uniform(0.35, 0.75), 1)
    return _fill_polygon(
        _sample_circle_points(count, 0.3, rng) * radii * rng.uniform(rng.uniform(0.5, 1), 1, count)
    )


def _generate_stroke(rng: np.random.Generator) -> np.ndarray:
    """A bent or winding channel."""
    curvatures = rng.normal(0, 0.12) + gaussian_filter(rng.normal(0, rng.uniform(0, 0.8), 24), 2)
    headings = curvatures.cumsum()
    path = np.exp(1j * (headings - headings.mean())).cumsum()
    path = path - path.mean()
    width = rng.uniform(0.12, 0.35)
    path *= (1 - width / 2) / np.abs(path).max()
    return np.abs(PLANE - path[:, None, None]).min(0) < width
