"""Bilinear interpolation of nodal values at arbitrary points."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from .arrays import as_constant_array
from .base import Origin

Extent = tuple[float, float, float, float]

# The distance outside a boundary, relative to the domain's size, that counts as float32 rounding.
EDGE_TOLERANCE = 1e-6


def as_points(points: ArrayLike | torch.Tensor, name: str = "sensor") -> NDArray[np.float64]:
    """Validate ``(m, 2)`` coordinates (x, y) and copy them to float64; errors call each `name`."""
    array = as_constant_array(points, f"The array of {name} positions").astype(np.float64)
    if array.ndim != 2 or array.shape[1] != 2 or len(array) == 0:
        raise ValueError(
            f"Expected {name} positions of shape (m, 2) with m >= 1, but got {array.shape}. "
            f"Give one row (x, y) for each {name}."
        )
    require_inside(array, np.isfinite(array).all(axis=1), name, "the finite plane")
    return array


def require_inside(
    points: NDArray[np.float64], is_inside: ArrayLike, name: str, domain: str
) -> None:
    """Raise ValueError, naming the first of `points` for which `is_inside` is false."""
    is_inside = np.asarray(is_inside)
    if not is_inside.all():
        index = int(np.argmin(is_inside))
        x, y = points[index]
        raise ValueError(
            f"The {name} at index {index} (number {index + 1} of {len(points)}), ({x}, {y}), lies "
            f"outside {domain}; {np.count_nonzero(~is_inside)} in all. Give positions as (x, y) "
            "in the domain's units, or leave these out."
        )


def build_bilinear_weights(
    shape: tuple[int, ...],
    points: ArrayLike | torch.Tensor,
    *,
    extent: Extent = (0.0, 1.0, 0.0, 1.0),
    origin: Origin = "lower",
    name: str = "sensor",
) -> sparse.csr_array:
    """The ``(m, H * W)`` matrix that maps a flattened ``(H, W)`` grid to its values at `points`.

    The outermost nodes lie on `extent`, ``(left, right, bottom, top)``. Row 0 lies at the bottom
    if `origin` is "lower" and at the top if it is "upper"; y points upward in both. No zero weight
    is stored, so a NaN propagates only to the points that depend on it.
    """
    height, width = shape
    left, right, bottom, top = extent
    coordinates = as_points(points, name)
    unit_coordinates = (coordinates - (left, bottom)) / (right - left, top - bottom)
    is_inside = (np.abs(unit_coordinates - 0.5) <= 0.5 + EDGE_TOLERANCE).all(axis=1)
    require_inside(
        coordinates, is_inside, name, f"the domain [{left:g}, {right:g}] x [{bottom:g}, {top:g}]"
    )
    if origin == "upper":
        unit_coordinates[:, 1] = 1 - unit_coordinates[:, 1]
    last_indices = np.array([width - 1, height - 1])
    position = unit_coordinates.clip(0, 1) * last_indices
    lower_indices = np.minimum(position.astype(np.int64), np.maximum(last_indices - 1, 0))
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])[:, None]
    weights = np.where(corners, position - lower_indices, 1 - (position - lower_indices)).prod(
        axis=-1
    )
    nodes = (lower_indices + corners) @ (1, width)
    row_indices = np.broadcast_to(np.arange(len(coordinates)), nodes.shape)
    is_nonzero = weights > 0
    return sparse.csr_array(
        (weights[is_nonzero], (row_indices[is_nonzero], nodes[is_nonzero])),
        shape=(len(coordinates), height * width),
    )
