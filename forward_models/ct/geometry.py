"""The ray geometry of a scan."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Geometry:
    """A parallel or fan beam, with lengths in pixels and a virtual detector at the rotation axis.

    Pixel (i, j) lies at x = j - (W-1)/2, y = (H-1)/2 - i. At angle a, let e = (cos a, sin a) and
    n = (-sin a, cos a). The ray of bin b passes through s e, where s = bin_spacing (b - axis_bin),
    in the direction n + divergence s e.

    Attributes:
        shape: The image's (H, W).
        angles: ``(views,)``, in radians.
        axis_bin: The fractional bin index onto which the rotation axis is projected.
        divergence: The reciprocal of the source-to-axis distance; 0 for a parallel beam.
        pixel_size: The length of a pixel in the unit of the line integrals.
    """

    shape: tuple[int, int]
    angles: np.ndarray
    bin_count: int
    axis_bin: float
    bin_spacing: float = 1.0
    divergence: float = 0.0
    pixel_size: float = 1.0

    @property
    def sinogram_shape(self) -> tuple[int, int]:
        return len(self.angles), self.bin_count

    @property
    def center_offset(self) -> float:
        """The signed distance in bins from the detector's center to `axis_bin`."""
        return self.axis_bin - (self.bin_count - 1) / 2

    @property
    def short_side(self) -> float:
        """The distance in bins from `axis_bin` to the detector's nearer edge."""
        return self.bin_count / 2 - abs(self.center_offset)

    @property
    def projected_radius(self) -> float:
        """The largest distance in bins from `axis_bin` at which a ray can intersect the image."""
        radius = math.hypot(*self.shape) / 2
        return radius / math.sqrt(1 - (self.divergence * radius) ** 2) / self.bin_spacing

    @property
    def bin_positions(self) -> np.ndarray:
        """The coordinate s of each bin, in pixels."""
        return self.bin_spacing * (np.arange(self.bin_count) - self.axis_bin)
