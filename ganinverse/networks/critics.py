"""WGAN critics. They have no batch norm, since the gradient penalty is defined for each sample."""

from functools import partial

import torch
from torch import Tensor, nn

from ..geometry import FieldSpec
from ..runtime.limits import check_network_size
from .layers import (
    build_downsampling_layers,
    build_mlp,
    disable_autocast,
    flatten_feature_maps,
    initialize_weights,
)


class GridCritic(nn.Module):
    """Maps fields on a grid, and any ``(n, condition_channels, H, W)`` maps, to ``(n,)`` scores."""

    @check_network_size
    def __init__(self, field_spec: FieldSpec, width: int, condition_channels: int = 0) -> None:
        super().__init__()
        self.field_spec = field_spec
        activation = partial(nn.LeakyReLU, 0.2)
        input_channels = field_spec.channel_count + condition_channels
        self.convolutions, feature_count = build_downsampling_layers(
            field_spec.spatial_shape, input_channels, width, activation
        )
        self.dense = nn.Sequential(
            nn.Linear(feature_count, 4 * width), activation(), nn.Linear(4 * width, 1)
        )
        initialize_weights(self)

    def forward(self, fields: Tensor, *conditions: Tensor) -> Tensor:
        inputs = torch.cat([self.field_spec.to_channels_first(fields), *conditions], dim=1)
        features = flatten_feature_maps(self.convolutions(inputs))
        with disable_autocast(fields):
            return self.dense(features.to(fields.dtype))[:, 0]


class DenseCritic(nn.Module):
    """Maps ``(n, d)`` vectors, and any ``(n, condition_channels)`` ones, to ``(n,)`` scores."""

    @check_network_size
    def __init__(self, field_spec: FieldSpec, width: int, condition_channels: int = 0) -> None:
        super().__init__()
        self.layers = build_mlp(field_spec.value_count + condition_channels, 1, width, nn.LeakyReLU)
        initialize_weights(self)

    def forward(self, vectors: Tensor, *conditions: Tensor) -> Tensor:
        return self.layers(torch.cat([vectors, *conditions], dim=1))[:, 0]


def build_critic(field_spec: FieldSpec, width: int, condition_channels: int = 0) -> nn.Module:
    """A convolutional critic for a grid, and a dense one for a vector.

    Args:
        condition_channels: The number of conditioning maps for a grid, or entries for a vector.
    """
    critic_class = GridCritic if field_spec.is_grid else DenseCritic
    return critic_class(field_spec, width, condition_channels)
