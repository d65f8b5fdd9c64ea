"""Scans of synthetic discs, with the errors that measured scans show."""

import torch
from torch import Tensor

import forward_models as fm

from .geometry import BIN_COUNT, compute_chord_lengths
from .hardening import AIR_READING, CURVATURE, compute_attenuation
from .random_tensors import sample_normal, sample_smooth_images, sample_uniform

#: The noise's std in air. It grows as fewer photons arrive.
AIR_NOISE_STD = 0.0043


def simulate_sinograms(
    discs: Tensor, holes: Tensor, model: fm.FanBeam, rng: torch.Generator
) -> Tensor:
    """``(n, view, bin)`` sinograms, -log(I/I0), of the discs less their holes."""
    n = len(discs)
    angles = model.angles_deg.to(discs)
    per_scan_shape = (n, 1, 1)
    shape = (len(angles), BIN_COUNT)
    # The rim alone sets the fitted outline, and a real rim is not exactly circular.
    perturbed_discs = discs + sample_normal(0.03, (n, 3), rng)
    lengths = (compute_chord_lengths(perturbed_discs, angles) - model(holes)).clamp(min=0)
    # The axis is projected a fraction of a bin off center, with jitter between views.
    shift = sample_normal(0.15, per_scan_shape, rng) + sample_normal(0.04, (n, len(angles), 1), rng)
    lengths = lengths + shift * (lengths.roll(1, 2) - lengths.roll(-1, 2)) / 2

    # The spectrum differs between scans, and across the detector.
    gain = sample_uniform(0.94, 1.07, per_scan_shape, rng) + 0.002 * sample_smooth_images(
        n, (3, 6), shape, rng
    )
    gain = gain + sample_normal(0.005, per_scan_shape, rng) * torch.linspace(
        -1, 1, BIN_COUNT, device=rng.device
    )
    intensity = (
        -gain
        * compute_attenuation(lengths, CURVATURE * sample_uniform(0.84, 1.14, per_scan_shape, rng))
    ).exp()
    intensity = intensity.lerp(
        _apply_blur(intensity, 1.0), sample_uniform(0.2, 0.8, per_scan_shape, rng)
    )
    intensity = intensity.lerp(
        _apply_blur(intensity, 14.0), sample_uniform(0.015, 0.045, per_scan_shape, rng)
    )

    noise = (
        sample_normal(AIR_NOISE_STD, intensity.shape, rng)
        * sample_uniform(0.8, 1.4, per_scan_shape, rng)
        * intensity.rsqrt()
    )
    stripes = sample_normal(0.002, (n, 1, BIN_COUNT), rng) + sample_normal(
        0.0012, (n, len(angles), 1), rng
    )
    smooth_error = sample_uniform(0, 0.005, per_scan_shape, rng) * sample_smooth_images(
        n, (5, 40), shape, rng
    )
    air = AIR_READING + sample_uniform(-0.011, 0.001, per_scan_shape, rng)
    return air - intensity.log() + noise + 0.13 * noise.roll(1, 2) + stripes + smooth_error


def _apply_blur(intensity: Tensor, std: float) -> Tensor:
    """Apply a Gaussian filter along the detector, with `std` in bins."""
    bin_indices = torch.arange(BIN_COUNT, device=intensity.device)
    return intensity @ (-0.5 * ((bin_indices[:, None] - bin_indices) / std) ** 2).softmax(0)
