"""The denoiser D(u, s) = E[x | x + s e = u] of standardized fields x, for white noise e."""

import torch
from torch import Tensor, nn

from ...linalg.separable import SeparableBasis
from ...networks.scaling import SHARPNESS, FieldScaling
from ...runtime.rng import sample_normal_like
from ...storage.schema import register_type
from .hyperparameters import MAX_NOISE_FACTOR, MIN_NOISE_LEVEL, MIN_RANGE_END

#: Keeps the Wiener filter's scales positive along a basis vector in which no example varies.
MIN_VARIANCE = 1e-8


@register_type("Denoiser", "network scaling basis mean variances max_level")
class Denoiser(nn.Module):
    """A Wiener filter, a network's correction of it, and a soft clamp to the examples' bounds.

    The network starts at zero, so an untrained denoiser is that of a Gaussian prior.

    Args:
        examples: ``(n, *shape)``, standardized. One half gives the filter's basis, and the other
            its variances, which would otherwise be zero outside the span of a few examples.

    Attributes:
        variances: Of the examples' coefficients in `basis`.
        max_level: The largest noise level s of training.
    """

    mean: Tensor
    variances: Tensor

    def __init__(self, network: nn.Module, scaling: FieldScaling, examples: Tensor) -> None:
        super().__init__()
        self.network = network
        self.scaling = scaling
        self.register_buffer("mean", examples.mean(0))
        basis_examples, variance_examples = (examples - self.mean).chunk(2)
        self.basis = SeparableBasis(tuple(self.mean.shape)).to(examples.device)
        self.basis.fit_directions(basis_examples)
        variances = self.basis.to_coefficients(variance_examples).square().mean(0)
        self.register_buffer("variances", variances.clamp(min=MIN_VARIANCE))
        self.max_level = max(MAX_NOISE_FACTOR * float(variances.max().sqrt()), MIN_RANGE_END)

    def forward(self, noisy_fields: Tensor, levels: Tensor) -> Tensor:
        """For ``(n, *shape)`` fields and ``(n,)`` or ``(1,)`` noise `levels`."""
        level_column = self._as_column(levels)
        gains = self.variances / (self.variances + level_column.square())
        coefficients = self.basis.to_coefficients(noisy_fields - self.mean)
        filtered = self.mean + self.basis.to_fields(gains * coefficients)
        residual_rms = level_column * self._as_column((1 - gains).flatten(1).mean(1)).sqrt()
        residual = (noisy_fields - filtered) / residual_rms.clamp(min=MIN_VARIANCE)
        inputs = torch.stack([filtered, residual, self.mean.expand_as(filtered)], dim=1)
        error_rms = self.compute_filter_error(levels)
        outputs = filtered + error_rms * self.network(inputs, levels).to(filtered.dtype)
        return self.scaling.apply_bounds(outputs, SHARPNESS / error_rms)

    def compute_filter_error(self, levels: Tensor) -> Tensor:
        """The Wiener filter's RMS error at ``(n,)`` `levels`, shaped to broadcast with fields."""
        error_variances = 1 / (1 / self.variances + self._as_column(levels) ** -2)
        return self._as_column(error_variances.flatten(1).mean(1)).sqrt()

    def compute_levels(self, fractions: Tensor) -> Tensor:
        """The noise levels at these `fractions` of the logarithmic range of training."""
        return MIN_NOISE_LEVEL * (self.max_level / MIN_NOISE_LEVEL) ** fractions

    def denoise_noisy_copies(self, fields: Tensor, levels: Tensor, rng: torch.Generator) -> Tensor:
        """D(x + s e, s) for the clean `fields` x, with new noise e."""
        return self(fields + self._as_column(levels) * sample_normal_like(fields, rng), levels)

    def create_noisy_fields(self, white_noise: Tensor, level: Tensor) -> Tensor:
        """Map ``(n, *shape)`` `white_noise` to the Gaussian approximation of x + s e."""
        std = (self.variances + level.square()).sqrt()
        return self.mean + self.basis.to_fields(std * white_noise)

    def _as_column(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * self.mean.ndim)
