"""The networks of a diffusion prior. Each maps a few versions of a noisy field to one field."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, pixel_shuffle, silu

from ..geometry import FieldSpec
from ..runtime.limits import check_network_size
from ..storage.schema import register_type
from .layers import DENSE_WIDTH_MULTIPLIER, count_levels, crop_to_shape, use_channels_last

#: The number of fields that a network reads.
INPUT_COUNT = 3
#: The number of Fourier features of the log noise level, and the size of its embedding.
FOURIER_FEATURE_COUNT = 16
EMBEDDING_DIM = 64
MIN_LEVEL_COUNT = 2
DENSE_BLOCK_COUNT = 3


class NoiseEmbedding(nn.Module):
    """Maps ``(n,)`` noise levels to ``(n, EMBEDDING_DIM)``."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(FOURIER_FEATURE_COUNT, EMBEDDING_DIM)

    def forward(self, noise_level: Tensor) -> Tensor:
        indices = torch.arange(FOURIER_FEATURE_COUNT, device=noise_level.device)
        phases = noise_level.log()[:, None] * (indices // 2 + 1) / 4 + indices * torch.pi / 2
        return silu(self.linear(phases.cos()))


class ModulatedBlock(nn.Module):
    """A residual block of two layers, between which the embedding scales and shifts each channel.

    Args:
        is_convolutional: Whether the layers are 3x3 convolutions, or else dense.
    """

    def __init__(self, channel_count: int, *, is_convolutional: bool) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Conv2d(channel_count, channel_count, 3, padding=1)
            if is_convolutional
            else nn.Linear(channel_count, channel_count)
            for _ in range(2)
        )
        self.film = nn.Linear(EMBEDDING_DIM, 2 * channel_count)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        modulation = self.film(embedding)
        scale, shift = modulation.view(*modulation.shape, *[1] * (features.ndim - 2)).chunk(2, 1)
        return features + self.second(silu(torch.addcmul(shift, self.first(features), 1 + scale)))


@register_type("DenoisingUNet", "shape width")
class DenoisingUNet(nn.Module):
    """Maps ``(n, INPUT_COUNT, *shape)`` to ``(n, *shape)``, for a grid.

    The finest level has half the field's resolution and `width` channels; the others have twice as
    many. The initial output is zero.
    """

    @check_network_size
    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.arguments = {"shape": shape, "width": width}
        level_count = max(MIN_LEVEL_COUNT, count_levels(shape))
        channel_counts = [width] + [2 * width] * (level_count - 1)
        channel_pairs = list(zip([INPUT_COUNT, *channel_counts], channel_counts, strict=False))
        self.embedding = NoiseEmbedding()
        self.downsampling = nn.ModuleList(
            nn.Conv2d(fine_channels, coarse_channels, 2 if level else 4, 2, 0 if level else 1)
            for level, (fine_channels, coarse_channels) in enumerate(channel_pairs)
        )
        self.encoder = nn.ModuleList(
            ModulatedBlock(channels, is_convolutional=True) for channels in channel_counts
        )
        self.projections = nn.ModuleList(
            nn.Conv2d(coarse_channels, fine_channels, 1)
            for fine_channels, coarse_channels in channel_pairs[1:]
        )
        self.decoder = nn.ModuleList(
            ModulatedBlock(channels, is_convolutional=True) for channels in channel_counts[:-1]
        )
        self.output = _initialize_to_zero(nn.Conv2d(width, 4, 3, padding=1))
        use_channels_last(self)

    def forward(self, inputs: Tensor, noise_level: Tensor) -> Tensor:
        embedding = self.embedding(noise_level)
        features = inputs.contiguous(memory_format=torch.channels_last)
        skip_connections = []
        for downsample, block in zip(self.downsampling, self.encoder, strict=True):
            row_padding, column_padding = (size % 2 for size in features.shape[2:])
            if row_padding or column_padding:
                features = pad(features, (0, column_padding, 0, row_padding))
            features = block(downsample(features), embedding)
            skip_connections.append(features)
        for level in reversed(range(len(self.decoder))):
            skip_connection = skip_connections[level]
            features = interpolate(self.projections[level](features), scale_factor=2.0)
            features = crop_to_shape(features, skip_connection.shape[2:]) + skip_connection
            features = self.decoder[level](features, embedding)
        return crop_to_shape(pixel_shuffle(self.output(features), 2)[:, 0], inputs.shape[2:])


@register_type("DenoisingMLP", "size width")
class DenoisingMLP(nn.Module):
    """As `DenoisingUNet`, for vectors of `size` entries."""

    @check_network_size
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.arguments = {"size": size, "width": width}
        hidden_dim = DENSE_WIDTH_MULTIPLIER * width
        self.embedding = NoiseEmbedding()
        self.input = nn.Linear(INPUT_COUNT * size, hidden_dim)
        self.blocks = nn.ModuleList(
            ModulatedBlock(hidden_dim, is_convolutional=False) for _ in range(DENSE_BLOCK_COUNT)
        )
        self.output = _initialize_to_zero(nn.Linear(hidden_dim, size))

    def forward(self, inputs: Tensor, noise_level: Tensor) -> Tensor:
        embedding = self.embedding(noise_level)
        features = self.input(inputs.flatten(1))
        for block in self.blocks:
            features = block(features, embedding)
        return self.output(features)


def build_denoising_network(field_spec: FieldSpec, width: int) -> nn.Module:
    if field_spec.is_grid:
        return DenoisingUNet(field_spec.shape, width)
    return DenoisingMLP(field_spec.value_count, width)


def _initialize_to_zero(layer: nn.Module) -> nn.Module:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
