"""From a scan to the posterior of each pixel's acrylic fraction, in the challenge's frame."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import forward_models as fm
import ganinverse as gi

from .geometry import (
    FULL_RESOLUTION,
    compute_area_fractions,
    compute_signed_distances,
    make_rotation_matrix,
    make_scanner,
    rotate_images,
)
from .hardening import AIR_READING, compute_attenuation
from .maps import Reconstructor
from .outline import fit_outline
from .random_tensors import sample_normal
from .scans import Scan
from .simulation import AIR_NOISE_STD

#: The std of the true rim's distance from the fitted circle.
OUTLINE_STD = 0.06
#: The std of a training scan's residual given its true image, in addition to the noise.
MODEL_ERROR_STD = 0.015
MISFIT_CAUSE = (
    "The noise includes the model error. Either this scan's model error is larger, or the network "
    "leaves part of the scan unused and may be confident of wrong pixels. Scan a wider arc."
)
#: In pixels, as (row, column). The maps are zero within that distance of their edges.
SHIFTS = ((0, 0), (1, -1), (-1, 2), (2, 1), (-2, -2), (3, 0))
#: Test-time augmentations: the axes to flip, and the shift.
AUGMENTATIONS = [(flip_axes, shift) for shift in SHIFTS for flip_axes in ([], [-1])]
DRAWS_PER_AUGMENTATION = 2


class HardenedFanBeam(fm.ForwardModel):
    """From acrylic fractions to -log(I/I0): the fan-beam projection, then the hardening law."""

    def __init__(self, angles: Tensor, gain: float) -> None:
        super().__init__()
        self.scanner = make_scanner(FULL_RESOLUTION, angles)
        self.gain = gain
        self.input_shape = self.scanner.input_shape
        self.output_shape = self.scanner.output_shape
        self.origin = self.scanner.origin
        self.extent = self.scanner.extent
        self.cell_centred = self.scanner.cell_centred

    def evaluate(self, fields: Tensor) -> Tensor:
        return AIR_READING + self.gain * compute_attenuation(self.scanner(fields))


class ScanNoise(gi.Noise):
    """Independent Gaussian readings, whose variance is the photon noise plus the model error."""

    def sample(self, prediction: Tensor, rng: torch.Generator) -> Tensor:
        return prediction + self._compute_std(prediction) * sample_normal(1, prediction.shape, rng)

    def log_likelihood(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        log_normalizer = (math.sqrt(2 * math.pi) * self._compute_std(prediction)).log()
        scores = self.normal_scores(measurement, prediction)
        return -(scores.square() / 2 + log_normalizer).flatten(1).sum(1)

    def normal_scores(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        return (measurement - prediction) / self._compute_std(prediction)

    def _compute_std(self, prediction: Tensor) -> Tensor:
        return (AIR_NOISE_STD**2 * prediction.exp() + MODEL_ERROR_STD**2).sqrt()

    def __repr__(self) -> str:
        return f"ScanNoise(air_std={AIR_NOISE_STD}, model_error_std={MODEL_ERROR_STD})"


def make_problem(scan: Scan) -> gi.InverseProblem:
    """The model and noise against which draws for `scan` are checked, with its fitted gain."""
    _, gains = fit_outline(scan.sinogram[None], scan.angles)
    model = HardenedFanBeam(scan.angles + scan.middle_angle, float(gains[0]))
    return gi.InverseProblem(model, ScanNoise())


@torch.no_grad()
def sample_scan_posterior(
    scan: Scan, sampler: gi.AmortizedSampler, draw_count: int, seed: int
) -> gi.Posterior:
    """`draw_count` draws of the acrylic fraction, at `FULL_RESOLUTION` pixels per side."""
    reconstructor = Reconstructor(scan.angles)
    maps, disc = reconstructor(scan.sinogram[None])
    refit_holes = partial(reconstructor.refit_holes, scan.sinogram)
    hole_posterior, holes = _sample_holes(sampler, maps[0], refit_holes, draw_count, seed)
    center = disc[:, :2] @ make_rotation_matrix(scan.middle_angle).T
    outline_errors = sample_normal(
        OUTLINE_STD, (len(holes), 3), torch.Generator().manual_seed(seed)
    )
    discs = torch.cat([center, disc[:, 2:]], dim=1) + outline_errors
    disc_fractions = compute_area_fractions(compute_signed_distances(discs, FULL_RESOLUTION))
    # The sigmoid sharpens an edge from the width of a coarse pixel to that of a fine one.
    acrylic = disc_fractions * (12 * (0.5 - rotate_images(holes, scan.middle_angle))).sigmoid()

    # The example prints the verdict itself.
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        return gi.build_posterior(
            make_problem(scan),
            acrylic,
            scan.sinogram,
            local_test=False,  # It needs the model error's correlation, which is unknown.
            failed_checks=hole_posterior.diagnostics.failed_checks,
            warnings=hole_posterior.diagnostics.advisories,
            settings=hole_posterior.settings,
        )


def segment_posterior(posterior: gi.Posterior) -> Tensor:
    """True where the posterior mean of the acrylic fraction exceeds 0.5."""
    return posterior.mean > 0.5


def _sample_holes(
    sampler: gi.AmortizedSampler,
    maps: Tensor,
    refit_holes: Callable[[Tensor], Tensor],
    draw_count: int,
    seed: int,
) -> tuple[gi.Posterior, Tensor]:
    """The posterior for the unaugmented `maps`, and draws pooled over equally valid maps.

    The network's error differs between augmentations, which one pass does not show. It also relies
    on the binary map, which is one of many that fit a narrow scan, so each round replaces that map.
    """
    batch = maps.repeat(len(AUGMENTATIONS), 1, 1, 1)
    posterior, holes = _sample_augmented(sampler, batch, seed)
    rounds = [holes]
    while len(rounds) * len(AUGMENTATIONS) * DRAWS_PER_AUGMENTATION < draw_count:
        # Each augmentation continues from another's draw, so that its own error is not repeated.
        batch[:, 0] = refit_holes(rounds[-1][0].roll(1, 0))
        rounds.append(_sample_augmented(sampler, batch, seed + len(rounds))[1])
    return posterior, torch.cat(rounds).flatten(0, 1)[:draw_count]


def _sample_augmented(
    sampler: gi.AmortizedSampler, batch: Tensor, seed: int
) -> tuple[gi.Posterior, Tensor]:
    """Apply one of `AUGMENTATIONS` to each row of `batch`, sample, and undo it on the draws.

    Returns:
        The first row's posterior, and ``(draw, augmentation, H, W)`` hole fractions.
    """
    augmented = [
        maps.flip(flip_axes).roll(shift, (1, 2))
        for maps, (flip_axes, shift) in zip(batch, AUGMENTATIONS, strict=True)
    ]
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        posteriors = sampler.sample(
            torch.stack(augmented), draws=DRAWS_PER_AUGMENTATION, refine=False, seed=seed
        )
    holes = [
        posterior.samples.roll((-shift[0], -shift[1]), (1, 2)).flip(flip_axes)
        for posterior, (flip_axes, shift) in zip(posteriors, AUGMENTATIONS, strict=True)
    ]
    return posteriors[0], torch.stack(holes, dim=1)
