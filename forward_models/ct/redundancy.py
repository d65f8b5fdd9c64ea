"""The redundancy weights of filtered backprojection, which sum to one for every measured line."""

import math

import numpy as np

from .geometry import Geometry

# A gap between views is a missing wedge if it exceeds this angle and this multiple of the median
# gap (heuristic).
_MIN_WEDGE_ANGLE = math.radians(20)
_MIN_WEDGE_GAP_RATIO = 4
# The angular width of the taper next to a missing wedge (heuristic).
_TAPER_ANGLE = math.radians(10)
# Over this many bins a taper is smooth for the ramp filter; a longer one only adds noise.
_MAX_TAPER_BINS = 16


def compute_ray_weights(geometry: Geometry, offset_weighting: bool) -> np.ndarray:
    """Each ray's weight in the integral over directions; broadcasts to ``(angles, bins)``.

    The line of the ray (a, s) is measured again by its conjugate ray (a + pi - 2 fan, -s), if that
    angle is scanned and -s is on the detector. The two rays then share one weight.
    """
    arcs, wedges = _compute_angular_coverage(geometry.angles, 2 * math.pi)
    taper, conjugate_taper = _compute_detector_tapers(geometry) if offset_weighting else (1.0, 1.0)
    angles = geometry.angles[:, None]
    if geometry.divergence == 0:
        # Where both signs of s are measured, opposite views interleave and refine the quadrature.
        folded_arcs = _compute_angular_coverage(geometry.angles, math.pi)[0][:, None]
        asymmetry = taper - conjugate_taper
        is_sole_ray = (asymmetry > 0) | (_compute_scan_taper(angles + math.pi, wedges) == 0)
        return folded_arcs + np.abs(asymmetry) * (arcs[:, None] * is_sole_ray - folded_arcs)
    fan_angles = np.arctan(geometry.divergence * geometry.bin_positions)
    weight = _compute_scan_taper(angles, wedges) * taper + 1e-12
    conjugate_weight = (
        _compute_scan_taper(angles + math.pi - 2 * fan_angles, wedges) * conjugate_taper
    )
    return arcs[:, None] * np.cos(fan_angles) * weight / (weight + conjugate_weight)


def is_truncated_by_offset(geometry: Geometry) -> bool:
    """Whether the detector is offset, and the image's projection extends past its shorter side."""
    return geometry.center_offset != 0 and geometry.short_side < geometry.projected_radius


def count_covered_bins(geometry: Geometry) -> float:
    """The width of the field of view. In a full turn, an offset detector's longer side sets it."""
    is_full_turn = len(geometry.angles) > 1 and not len(
        _compute_angular_coverage(geometry.angles, 2 * math.pi)[1]
    )
    return geometry.bin_count + 2 * abs(geometry.center_offset) * is_full_turn


def _compute_detector_tapers(geometry: Geometry) -> tuple[np.ndarray | float, np.ndarray | float]:
    """At s and at -s for each bin: 1, falling to 0 at the edge of the detector's shorter side."""
    if not is_truncated_by_offset(geometry):
        return 1.0, 1.0
    center_offset = geometry.center_offset
    short_side = geometry.short_side
    # The taper stays within the bins that have conjugates, and vanishes with the offset.
    width = max(min(2 * short_side, 4 * abs(center_offset), _MAX_TAPER_BINS), 1e-9)
    toward_long_side = math.copysign(1, -center_offset) * (
        np.arange(geometry.bin_count) - geometry.axis_bin
    )
    return (
        _compute_smooth_step((short_side + toward_long_side) / width),
        _compute_smooth_step((short_side - toward_long_side) / width),
    )


def _compute_scan_taper(angles: np.ndarray, wedges: np.ndarray) -> np.ndarray:
    """1 well inside the scan, falling to 0 at the missing `wedges`."""
    distance = np.full(angles.shape, _TAPER_ANGLE)
    for center, half_width in wedges:
        separation = np.abs((angles - center + math.pi) % (2 * math.pi) - math.pi)
        distance = np.minimum(distance, separation - half_width)
    return _compute_smooth_step(distance / _TAPER_ANGLE)


def _compute_smooth_step(fraction: np.ndarray) -> np.ndarray:
    """A smooth step from 0 to 1 over `fraction` in [0, 1]. A jump in the weights causes streaks."""
    return np.sin(math.pi / 2 * fraction.clip(0, 1)) ** 2


def _compute_angular_coverage(angles: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """The quadrature weight (arc) of each view, and (center, half width) of each missing wedge."""
    # Repeated directions share one arc, even if they differ by float32 rounding.
    folded_angles = (angles + 1e-5) % period - 1e-5
    order = np.argsort(folded_angles)
    is_new_direction = np.diff(folded_angles[order], prepend=-np.inf) > 1e-5
    directions = folded_angles[order][is_new_direction]
    direction_indices = np.cumsum(is_new_direction) - 1
    gaps = np.diff(directions, append=directions[0] + period)
    median_gap = np.quantile(gaps, 0.5, method="lower")
    is_wedge = gaps > max(_MIN_WEDGE_ANGLE, _MIN_WEDGE_GAP_RATIO * median_gap)
    covered_arcs = np.where(is_wedge, median_gap, gaps)
    arcs = np.empty(len(angles))
    arcs[order] = ((covered_arcs + np.roll(covered_arcs, 1)) / 2 / np.bincount(direction_indices))[
        direction_indices
    ]
    return arcs, np.stack([directions + gaps / 2, (gaps - covered_arcs) / 2], axis=1)[is_wedge]
