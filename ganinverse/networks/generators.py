"""Generators from a latent to a field. Their activations are smooth, as HMC requires."""

import math
from itertools import pairwise

from torch import Tensor, nn

from ..geometry import FieldSpec
from ..runtime.limits import check_network_size
from ..storage.schema import register_type
from .layers import (
    DENSE_WIDTH_MULTIPLIER,
    build_mlp,
    compute_channel_counts,
    compute_coarse_shape,
    count_levels,
    crop_to_shape,
    disable_autocast,
    initialize_weights,
    unflatten_feature_maps,
)


@register_type("GridGenerator", "shape latent_dim width")
class GridGenerator(nn.Module):
    """Maps ``(n, latent_dim)`` latents to ``(n, *shape)`` fields on a grid.

    Dense layers produce a coarse grid, which is upsampled by factors of 2 and cropped to `shape`.
    """

    @check_network_size
    def __init__(self, shape: tuple[int, ...], latent_dim: int, width: int) -> None:
        super().__init__()
        self.arguments = {"shape": shape, "latent_dim": latent_dim, "width": width}
        self.field_spec = FieldSpec.from_shape(shape)
        level_count = count_levels(self.field_spec.spatial_shape)
        self.coarse_shape = compute_coarse_shape(self.field_spec.spatial_shape, level_count)
        channel_counts = compute_channel_counts(width, level_count)[::-1]
        hidden_dim = DENSE_WIDTH_MULTIPLIER * width
        self.dense = nn.Sequential(
            nn.Linear(latent_dim, hidden_dim),
            nn.SiLU(),
            nn.Linear(hidden_dim, channel_counts[0] * math.prod(self.coarse_shape)),
            nn.SiLU(),
        )
        layers: list[nn.Module] = []
        for input_channels, output_channels in pairwise(channel_counts):
            layers.append(
                nn.ConvTranspose2d(input_channels, output_channels, 4, stride=2, padding=1)
            )
            layers.append(nn.SiLU())
        # With few output channels, a pixel shuffle is much faster than a transposed convolution.
        layers.append(nn.Conv2d(width, 4 * self.field_spec.channel_count, 3, padding=1))
        layers.append(nn.PixelShuffle(2))
        self.convolutions = nn.Sequential(*layers)
        initialize_weights(self)

    def forward(self, latent: Tensor) -> Tensor:
        with disable_autocast(latent):
            feature_maps = unflatten_feature_maps(self.dense(latent), self.coarse_shape)
        fields = self.field_spec.to_user_shape(self.convolutions(feature_maps))
        return crop_to_shape(fields, self.field_spec.spatial_shape)


@register_type("DenseGenerator", "latent_dim width", size="output_dim")
class DenseGenerator(nn.Module):
    """Maps ``(n, latent_dim)`` latents to ``(n, output_dim)`` vectors."""

    @check_network_size
    def __init__(self, output_dim: int, latent_dim: int, width: int) -> None:
        super().__init__()
        self.arguments = {"output_dim": output_dim, "latent_dim": latent_dim, "width": width}
        self.dense = build_mlp(latent_dim, output_dim, width, nn.SiLU)

    def forward(self, latent: Tensor) -> Tensor:
        return self.dense(latent)


def build_generator(field_spec: FieldSpec, latent_dim: int, width: int) -> nn.Module:
    """A convolutional generator for a grid, and a dense one for a vector."""
    if field_spec.is_grid:
        return GridGenerator(field_spec.shape, latent_dim, width)
    return DenseGenerator(field_spec.value_count, latent_dim, width)
