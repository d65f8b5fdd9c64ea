"""The network's input maps: reconstructions of a scan's holes that use no learned model.

Measured and synthetic scans are processed identically, in the frame where the middle view is at 0.
"""

import math

import torch
from torch import Tensor

from .geometry import (
    BIN_COUNT,
    COARSE_RESOLUTION,
    DOMAIN_WIDTH,
    compute_area_fractions,
    compute_chord_lengths,
    compute_pixel_centers,
    compute_signed_distances,
    make_scanner,
)
from .hardening import compute_path_lengths
from .outline import fit_outline
from .variation import FilteredProjector, TabulatedProjector, reconstruct_holes, refit_holes

CHANNEL_COUNT = 3
#: Detector bins that are averaged into one bin as wide as a coarse pixel.
BINNING_FACTOR = 4
#: The reconstruction has no hole within this distance of the rim.
RIM_WIDTH = 1.5


class Reconstructor:
    """Computes the maps of scans with the ascending `angles`, on the device of `angles`."""

    def __init__(self, angles: Tensor) -> None:
        self.angles = angles
        self.arc = float(angles[-1] - angles[0])
        # The coarse grid cannot use more than about one view in a degree.
        view_groups = torch.eye(len(angles), device=angles.device).tensor_split(
            min(len(angles), round(self.arc) + 1)
        )
        self.view_averaging = torch.stack([group.mean(0) for group in view_groups])
        model = make_scanner(
            COARSE_RESOLUTION, self.view_averaging @ angles, BIN_COUNT // BINNING_FACTOR
        )
        projector_class = TabulatedProjector if angles.is_cuda else FilteredProjector
        self.projector = projector_class(model, angles.device)

    def __call__(self, sinograms: Tensor) -> tuple[Tensor, Tensor]:
        """``(n, CHANNEL_COUNT, H, W)`` maps on the coarse grid, and ``(n, 3)`` fitted discs.

        The maps are the nearly binary reconstruction, the convex one from which it started, and
        the filtered back-projection.
        """
        discs, target, upper_bound = self._prepare_least_squares(sinograms)
        convex, binary = reconstruct_holes(self.projector, target, upper_bound)
        backprojection = (
            self.projector.adjoint(target) * upper_bound / self.projector.largest_eigenvalue
        )
        # No hole reaches the corners, so they encode the arc for the network.
        is_corner = (
            compute_pixel_centers(COARSE_RESOLUTION, discs.device).norm(dim=2) > DOMAIN_WIDTH / 2
        )
        backprojection = backprojection.masked_fill(
            is_corner, math.log(min(self.arc, 180) / 55) / 2
        )
        return torch.stack([binary, convex, backprojection], dim=1), discs

    def refit_holes(self, sinogram: Tensor, holes: Tensor) -> Tensor:
        """Optimize ``(n, H, W)`` estimates of one scan's `holes` until they fit `sinogram`."""
        _, target, upper_bound = self._prepare_least_squares(sinogram[None])
        return refit_holes(self.projector, target, upper_bound, holes)

    def compute_hole_lengths(self, sinograms: Tensor, discs: Tensor, gains: Tensor) -> Tensor:
        """Each binned ray's path through holes: the disc's chord less the path in acrylic."""
        chord_lengths = compute_chord_lengths(discs, self.angles)
        hole_lengths = chord_lengths - compute_path_lengths(sinograms, gains[:, None, None])
        # Rays nearly tangent to the rim carry only the outline's error, so they are tapered off.
        hole_lengths = hole_lengths * ((chord_lengths - 12) / 8).clamp(0, 1)
        return self.view_averaging @ hole_lengths.unflatten(2, (-1, BINNING_FACTOR)).mean(3)

    def _prepare_least_squares(self, sinograms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The fitted discs, the filtered paths through holes, and the holes' upper bound."""
        discs, gains = fit_outline(sinograms, self.angles)
        target = self.compute_hole_lengths(sinograms, discs, gains) @ self.projector.filter
        return (
            discs,
            target,
            compute_area_fractions(compute_signed_distances(discs, COARSE_RESOLUTION) - RIM_WIDTH),
        )
