"""Two-phase microstructures from spinodal decomposition."""

import math
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from ..runtime.ranges import validate_number, validate_pair
from .batch import generate_in_chunks, make_numpy_rng, validate_batch_shape

# Lengths are in units of the interface parameter. After _STEP_COUNT steps a stripe is about
# _POINTS_PER_STRIPE grid points wide, independently of the grid's size.
GRID_SPACING = 1.25
_POINTS_PER_STRIPE = 8.0
_STEP_COUNT = 50
_TIME_STEP = 10.0
# The energy decreases at any time step if this is at least half the largest 3 c^2 - 1.
_STABILIZATION = 1.5
_SHARPNESS = 4.0


def cahn_hilliard(
    n: int,
    shape: tuple[int, int] = (64, 64),
    *,
    stripe_width: float = 0.1,
    fraction: float = 0.5,
    conductivity: tuple[float, float] = (1.0, 100.0),
    seed: int | None = None,
) -> Tensor:
    """Interlocking stripes of two phases on the unit square, as ``(n, H, W)``.

    White noise evolves by dc/dt = laplace(c^3 - c - laplace c) on a periodic grid whose size
    follows from ``stripe_width``, and is then interpolated. So a seed gives the same
    microstructures at every resolution. The phase c becomes a conductivity through tanh(4 c),
    which sharpens the interfaces.

    Args:
        stripe_width: The approximate stripe width at ``fraction=0.5``, relative to the side length.
        fraction: The volume fraction of the second phase, from 0.3 to 0.7.
        conductivity: The values of the first and the second phase.
    """
    batch_shape = validate_batch_shape(n, shape)
    side = round(_POINTS_PER_STRIPE / validate_number(stripe_width, "stripe_width", 0.005, 0.4))
    mean_phase = 2 * validate_number(fraction, "fraction", 0.3, 0.7) - 1
    first_conductivity, second_conductivity = validate_pair(conductivity, "conductivity")
    rng = make_numpy_rng(seed)

    def generate_chunk(field_count: int) -> Tensor:
        noise = torch.from_numpy(rng.uniform(-0.5, 0.5, (field_count, side, side))).float()
        initial_phase = noise - noise.mean((1, 2), keepdim=True) + mean_phase
        phase = next(islice(integrate_cahn_hilliard(initial_phase), _STEP_COUNT - 1, None))
        phase = torch.nn.functional.interpolate(
            phase[:, None], batch_shape[1:], mode="bicubic", align_corners=True
        )
        contrast = second_conductivity - first_conductivity
        return first_conductivity + contrast * (1 + torch.tanh(_SHARPNESS * phase[:, 0])) / 2

    return generate_in_chunks(
        batch_shape, generate_chunk, values_per_field=max(side**2, batch_shape[1] * batch_shape[2])
    )


def integrate_cahn_hilliard(phase: Tensor) -> Iterator[Tensor]:
    """Yield the steps of dc/dt = laplace(c^3 - c - laplace c) from ``(n, H, W)`` phases.

    The grid is periodic with points `GRID_SPACING` apart. The stabilised semi-implicit spectral
    scheme conserves the mean of c and reduces the energy, which is the integral of
    (c^2 - 1)^2 / 4 + |grad c|^2 / 2.
    """
    height, width = phase.shape[1:]
    row_frequencies = torch.fft.fftfreq(
        height, GRID_SPACING, dtype=phase.dtype, device=phase.device
    )
    column_frequencies = torch.fft.rfftfreq(
        width, GRID_SPACING, dtype=phase.dtype, device=phase.device
    )
    squared_wavenumbers = (2 * math.pi) ** 2 * (
        row_frequencies[:, None] ** 2 + column_frequencies**2
    )
    rate = _TIME_STEP * squared_wavenumbers
    implicit_factor = 1 + rate * (_STABILIZATION + squared_wavenumbers)
    spectrum = torch.fft.rfft2(phase)
    linear_multiplier = ((1 + rate * (_STABILIZATION + 1)) / implicit_factor).to(spectrum.dtype)
    cubic_multiplier = (-rate / implicit_factor).to(spectrum.dtype)
    while True:
        spectrum.mul_(linear_multiplier).addcmul_(cubic_multiplier, torch.fft.rfft2(phase**3))
        phase = torch.fft.irfft2(spectrum, (height, width))
        yield phase
