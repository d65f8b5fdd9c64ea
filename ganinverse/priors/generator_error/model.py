"""The distribution of the difference between a real field and the nearest generated one."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from ...geometry import FieldSpec
from ...linalg.low_rank import LowRankCovariance
from ...storage.schema import register_type
from .constants import VARIANCE_WINDOW_SIZES
from .displacement import Displacement


@register_type(
    "GeneratorError",
    "share size variance weights mean factor independent_std saturation displacement",
    broad="global_factor",
)
class GeneratorError(nn.Module):
    """A real field is g + s (mean + a @ factor + b independent_std) + c @ global_factor, clamped.

    g is the generator's field after a `Displacement`, and a, b and c are standard normal. All terms
    are in standardized units, and the clamp is to the examples' bounds. The scale s is large where
    g has edges and texture, since a generator's error is largest there.

    Attributes:
        share: The relative RMSE: that on held-out examples, over the examples' RMS std.
        size: The number of coefficients (a, c, b) of the additive error.
        variance: ``shape``, of each entry over the examples.
        weights: s^2 is this linear combination of `compute_scale_features`.
        global_factor: ``(k, d)``. Only priors of file format 1 have k > 0.
        saturation: For the lower and the upper bound, the fraction of the examples' entries that
            lie on it, among those for which g is near it.
    """

    variance: Tensor
    weights: Tensor
    mean: Tensor
    factor: Tensor
    independent_std: Tensor
    global_factor: Tensor
    saturation: Tensor

    def __init__(self, displacement: Displacement, *, share: float, **buffers: Tensor) -> None:
        super().__init__()
        self.displacement = displacement
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.contiguous())
        self.share = share
        self.size = self.local_covariance.latent_dim + len(self.global_factor)

    @property
    def local_covariance(self) -> LowRankCovariance:
        """The covariance of the term that s multiplies."""
        return LowRankCovariance(self.factor, self.independent_std)

    def compute_scale(self, generated_fields: Tensor) -> Tensor:
        """s for ``(n, *shape)`` fields g."""
        squared_scale = compute_scale_features(generated_fields, self.variance) @ self.weights
        # At a constant entry s^2 is 0, where the square root has no finite derivative.
        return squared_scale.clamp(min=1e-20).sqrt() * (self.variance > 0)

    def forward(self, coefficients: Tensor, scale: Tensor) -> Tensor:
        """``(n, *shape)`` additive errors for ``(n, size)`` standard normal `coefficients`."""
        low_rank_latents, global_latents, independent_latents = coefficients.split(
            [len(self.factor), len(self.global_factor), len(self.mean)], dim=1
        )
        local_errors = self.local_covariance.transform_split_latents(
            low_rank_latents, independent_latents, self.mean
        )
        shape = self.variance.shape
        global_errors = (global_latents @ self.global_factor).unflatten(1, shape)
        return torch.addcmul(global_errors, local_errors.unflatten(1, shape), scale)

    def compute_std(self, scale: Tensor) -> Tensor:
        """``(d,)``, the std of each entry's additive error."""
        local_variances = self.local_covariance.compute_variances() * scale.flatten().square()
        return (local_variances + self.global_factor.square().sum(0)).sqrt()

    def apply_adjoint(self, gradients: Tensor, scale: Tensor) -> Tensor:
        """Map `gradients` with respect to the error to those with respect to its coefficients."""
        rows = (gradients * scale).flatten(1)
        global_part = gradients.flatten(1) @ self.global_factor.T
        return torch.cat([rows @ self.factor.T, global_part, rows * self.independent_std], dim=1)


def compute_scale_features(generated_fields: Tensor, variance: Tensor) -> Tensor:
    """``(n, *shape, feature_count)``, non-negative, and zero at entries whose `variance` is 0.

    The first feature is 1. A 2-D grid also has `variance` and the local variance in each window.
    """
    features = [torch.ones_like(generated_fields)]
    if FieldSpec.from_batch(generated_fields).spatial_dims == 2:
        features.append(variance.expand_as(generated_fields))
        powers = torch.stack([generated_fields, generated_fields.square()], dim=1)
        for window_size in VARIANCE_WINDOW_SIZES:
            padded_powers = _pad_edges(powers, window_size // 2)
            mean, second_moment = avg_pool2d(padded_powers, window_size, stride=1).unbind(1)
            features.append((second_moment - mean.square()).clamp(min=0))
    return torch.stack(features, dim=-1) * (variance > 0)[..., None]


def _pad_edges(maps: Tensor, width: int) -> Tensor:
    """Replicate padding. On a GPU, the gradient of torch's own is not deterministic."""
    for axis in (2, 3):
        first, last = maps.narrow(axis, 0, 1), maps.narrow(axis, -1, 1)
        maps = torch.cat([*[first] * width, maps, *[last] * width], axis)
    return maps
