"""A scan's geometry as the tensors that the device backends read."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .geometry import Geometry


class RayTables(NamedTuple):
    """Flat tensors with one entry for each bin of each view.

    Lines and pixels are numbered from 1. A ray crosses line k at ``intercept + k slope``, in the
    fixed-point format of `kernels`, so every backend uses the same weights.

    Attributes:
        step_length: The path length from one line to the next: positive if the lines are rows,
            negative if they are columns, and zero if the ray misses the image.
    """

    intercept: Tensor
    slope: Tensor
    step_length: Tensor


def compute_view_coefficients(geometry: Geometry) -> np.ndarray:
    """(a, b, p, q, c) for each view: (x, y) projects to bin c + (a x + b y)/(1 + p x + q y)."""
    cos, sin = np.cos(geometry.angles), np.sin(geometry.angles)
    numerator = cos / geometry.bin_spacing, sin / geometry.bin_spacing
    denominator = -geometry.divergence * sin, geometry.divergence * cos
    return np.stack([*numerator, *denominator, np.full_like(cos, geometry.axis_bin)], axis=1)


def compute_footprint_size(geometry: Geometry) -> int:
    """The maximum number of bins in one view whose rays give a pixel a nonzero weight."""
    # A ray's weights extend one pixel to either side. The projection of that distance is largest
    # for the pixel nearest to the source, and at the outer end of the flat detector.
    radius = math.hypot(geometry.shape[0] - 1, geometry.shape[1] - 1) / 2
    max_bin_distance = max(geometry.axis_bin, geometry.bin_count - 1 - geometry.axis_bin)
    max_offset = geometry.bin_spacing * max_bin_distance
    obliquity = math.hypot(1, geometry.divergence * max_offset)
    half_width = obliquity / (1 - geometry.divergence * radius)
    return min(math.ceil(2 * half_width / geometry.bin_spacing), geometry.bin_count)
