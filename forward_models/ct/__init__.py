"""X-ray computed tomography in two dimensions."""

from .scanners import FanBeam, Radon

__all__ = ["FanBeam", "Radon"]
