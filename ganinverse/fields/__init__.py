"""Seeded example fields, as float32 CPU tensors: ``(n, H, W)``, or ``(n, nodes)`` for paths."""

from .digits import mnist
from .gaussian import gaussian_random_fields
from .microstructure import cahn_hilliard
from .patch_extraction import patches
from .paths import pinned_paths
from .phantoms import shepp_logan
from .shapes import all_rectangles, inclusions, rectangles

__all__ = [
    "all_rectangles",
    "cahn_hilliard",
    "gaussian_random_fields",
    "inclusions",
    "mnist",
    "patches",
    "pinned_paths",
    "rectangles",
    "shepp_logan",
]
