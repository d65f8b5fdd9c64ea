"""The distribution of a clean field about the denoiser's estimate; see docs/methods.md."""

import math

import torch
from torch import Tensor, nn

from ...runtime.chunking import split_chunks
from ...runtime.rng import sample_normal_like
from ...storage.schema import register_type
from .denoiser import Denoiser
from .hyperparameters import (
    CATEGORICAL_DECAY_EXPONENT,
    INITIAL_LEVEL_FRACTION,
    LEVEL_COUNT,
    LOG_SPACING_WEIGHT,
)

#: An estimate keeps this fraction of the range from each bound, where its angle has no gradient.
BOUND_MARGIN = 1e-4
#: The smaller margin with which the spectrum is fitted, so that it does not count as variance.
FIT_MARGIN = 1e-6
MIN_ERROR_VARIANCE = 1e-12
SPECTRUM_ITERATIONS = 2
#: Below this, `correct_log_means` is the identity to rounding error.
MIN_EXPONENT = 1e-8


class AngleTransform:
    """x = low + (high - low) sin^2(angle), between the standardized bounds of `denoiser`.

    It stabilizes the variance of a binomial. An error of constant std in the angle is thus largest
    where a two-phase field is undecided, and can still change a phase that seems decided.
    """

    def __init__(self, denoiser: Denoiser) -> None:
        self.low, high = denoiser.scaling.get_standardized_bounds(denoiser.mean.dtype)
        self.extent = high - self.low
        scaling = denoiser.scaling
        self.log_range = (self.extent * scaling.std * scaling.logarithmic).to(high.dtype)

    def to_angles(self, fields: Tensor, margin: float = BOUND_MARGIN) -> Tensor:
        return self._to_fractions(fields).clamp(margin, 1 - margin).sqrt().asin()

    def to_fields(self, angles: Tensor) -> Tensor:
        return self.low + self.extent * angles.sin().square()

    def correct_log_means(self, means: Tensor, angle_variances: Tensor) -> Tensor:
        """From E[log x] to log E[x], in standardized units, for binomials with `angle_variances`.

        A model sees the mean of x. For two phases that is linear in their fractions, and far above
        the geometric mean. Channels without a logarithm are unchanged.
        """
        inverse_trial_count = (4 * angle_variances).clamp(max=1)
        exponents = (inverse_trial_count * self.log_range).clamp(min=MIN_EXPONENT)
        fractions = (self._to_fractions(means) * exponents.expm1()).log1p() / exponents
        return self.low + self.extent * fractions

    def _to_fractions(self, fields: Tensor) -> Tensor:
        return (fields - self.low) / self.extent.clamp(min=MIN_ERROR_VARIANCE)


@register_type("DenoisingError", "levels spectra channel_scales rms_errors max_rms_errors")
class DenoisingError(nn.Module):
    """The errors of `denoiser` on standardized validation `examples`, at `LEVEL_COUNT` levels.

    Args:
        is_categorical: At low levels the error is then a rare change of class, which the examples
            may not show. Its spectrum is bounded below, so that a measurement can still correct it.

    Attributes:
        levels: The noise levels, in ascending order.
        spectra: ``(LEVEL_COUNT, *shape)``, the std of the angle's error along each basis vector.
        channel_scales: ``(LEVEL_COUNT, channel_count)``, factors of each channel's angle error.
        rms_errors, max_rms_errors: The RMS error over all examples, and of the worst example.
    """

    levels: Tensor
    spectra: Tensor
    channel_scales: Tensor
    rms_errors: Tensor
    max_rms_errors: Tensor

    @torch.no_grad()
    def __init__(
        self, denoiser: Denoiser, examples: Tensor, rng: torch.Generator, *, is_categorical: bool
    ) -> None:
        super().__init__()
        fractions = torch.linspace(0, 1, LEVEL_COUNT, dtype=torch.float32, device=examples.device)
        levels = denoiser.compute_levels(fractions)
        spectra = []
        channel_scales = []
        squared_errors = []
        for level in levels:
            estimates = _denoise_in_chunks(denoiser, examples, level, rng)
            spectrum, scales = _fit_angle_error(denoiser, estimates, examples - estimates, rng)
            spectra.append(spectrum)
            channel_scales.append(scales)
            squared_errors.append((examples - estimates).square().flatten(1).mean(1))
        if is_categorical:
            min_ratio = (levels[0] / levels[1]) ** CATEGORICAL_DECAY_EXPONENT
            for index in reversed(range(LEVEL_COUNT - 1)):
                spectra[index] = spectra[index].maximum(min_ratio * spectra[index + 1])
        error_table = torch.stack(squared_errors).clamp(min=MIN_ERROR_VARIANCE)
        self.register_buffer("levels", levels)
        self.register_buffer("spectra", torch.stack(spectra))
        self.register_buffer("channel_scales", torch.stack(channel_scales))
        self.register_buffer("rms_errors", error_table.mean(1).sqrt())
        self.register_buffer("max_rms_errors", error_table.amax(1).sqrt())

    def interpolate_error(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """The spectrum and the channel scales at a scalar `level` within the range of `levels`."""
        spectrum, channel_scales = (
            _interpolate_rows(level.log()[None], self.levels.log(), table.log())[0].exp()
            for table in (self.spectra, self.channel_scales)
        )
        return spectrum, channel_scales

    def create_schedule(self, step_count: int) -> Tensor:
        """``step_count + 1`` noise levels in descending order, which end at the lowest."""
        log_levels = self.levels.log()
        progress = self.rms_errors.cummax(0).values.sqrt()
        progress = (progress / progress[-1]).lerp(
            torch.linspace(0, 1, LEVEL_COUNT).to(progress), LOG_SPACING_WEIGHT
        )
        initial_log_level = log_levels[-1:] + math.log(INITIAL_LEVEL_FRACTION)
        initial_progress = _interpolate_rows(initial_log_level, log_levels, progress)
        fractions = torch.linspace(0, 1, step_count + 1).to(progress)
        targets = initial_progress.lerp(progress[:1], fractions)
        return _interpolate_rows(targets, progress, log_levels).exp()

    def compute_error_ratios(
        self, denoiser: Denoiser, fields: Tensor, rng: torch.Generator
    ) -> Tensor:
        """For each level, the median RMS error on `fields` over that of the worst example."""
        rms_errors = [
            (fields - _denoise_in_chunks(denoiser, fields, level, rng)).square().flatten(1).mean(1)
            for level in self.levels
        ]
        return torch.stack(rms_errors).sqrt().quantile(0.5, dim=1) / self.max_rms_errors


def _denoise_in_chunks(
    denoiser: Denoiser, fields: Tensor, level: Tensor, rng: torch.Generator
) -> Tensor:
    chunks = split_chunks(fields, fields[0].numel())
    return torch.cat([denoiser.denoise_noisy_copies(chunk, level[None], rng) for chunk in chunks])


def _fit_angle_error(
    denoiser: Denoiser, estimates: Tensor, errors: Tensor, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The spectrum and the channel scales whose linearized errors match the moments of `errors`.

    The slope of the transform varies in space, which mixes the basis vectors. A multiplicative
    fixed-point iteration compensates for that.
    """
    basis = denoiser.basis
    transform = AngleTransform(denoiser)
    slopes = transform.extent * (2 * transform.to_angles(estimates, FIT_MARGIN)).sin()
    slopes = slopes.masked_fill(denoiser.scaling.constant, 0.0)
    field_spec = denoiser.scaling.field_spec
    squared_errors, squared_slopes = (
        field_spec.to_channels_first(values).square().movedim(1, 0).flatten(1).mean(1)
        + MIN_ERROR_VARIANCE
        for values in (errors, slopes)
    )
    channel_scales = (squared_errors / squared_slopes).sqrt()
    channel_scales /= channel_scales.log().mean().exp()
    slopes = slopes * channel_scales

    def compute_variances(fields: Tensor) -> Tensor:
        return basis.to_coefficients(fields).square().mean(0) + MIN_ERROR_VARIANCE

    target_variances = compute_variances(errors)
    variances = target_variances / (slopes.square().mean() + MIN_ERROR_VARIANCE)
    for _ in range(SPECTRUM_ITERATIONS):
        angle_errors = basis.to_fields(variances.sqrt() * sample_normal_like(errors, rng))
        variances = variances * target_variances / compute_variances(slopes * angle_errors)
    return variances.clamp(min=MIN_ERROR_VARIANCE).sqrt(), channel_scales


def _interpolate_rows(points: Tensor, knots: Tensor, rows: Tensor) -> Tensor:
    """Linear interpolation at `points` of `rows`, one for each of the ascending `knots`."""
    upper = torch.searchsorted(knots, points).clamp(1, len(knots) - 1)
    weights = (points - knots[upper - 1]) / (knots[upper] - knots[upper - 1])
    return rows[upper - 1].lerp(rows[upper], weights.view(-1, *[1] * (rows.ndim - 1)))
