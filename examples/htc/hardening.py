"""Beam hardening: a path of L mm in acrylic reads AIR_READING + SLOPE L - CURVATURE L^2.

The constants are fitted to the scans of the four training discs.
"""

from torch import Tensor

AIR_READING = 0.02
SLOPE = 0.0432
CURVATURE = 0.000172


def compute_attenuation(lengths: Tensor, curvature: Tensor | float = CURVATURE) -> Tensor:
    """The acrylic's contribution to -log(I/I0), for path `lengths` in mm."""
    return lengths * (SLOPE - curvature * lengths)


def compute_path_lengths(readings: Tensor, gain: Tensor | float = 1.0) -> Tensor:
    """Invert the hardening law, for a scan whose attenuation is multiplied by `gain`."""
    attenuation = (readings - AIR_READING) / gain
    return 2 * attenuation / (SLOPE + (SLOPE**2 - 4 * CURVATURE * attenuation).clamp(min=0).sqrt())
