"""The U-Net generator, whose latent enters through conditional instance normalization."""

import math

from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_shuffle, silu

from ..geometry import FieldSpec
from ..runtime.limits import check_network_size
from ..storage.schema import register_type
from .layers import (
    compute_coarse_shape,
    count_levels,
    crop_to_shape,
    unflatten_feature_maps,
    use_channels_last,
)

MIN_LEVEL_COUNT = 3
#: The number of latents that enter through the style vector, and the size of that vector.
STYLE_LATENT_DIM = 48
STYLE_DIM = 128
#: The number of latents at each cell of each level.
NOISE_CHANNEL_COUNT = 4


class ConditionalInstanceNorm(nn.Module):
    """Normalizes each channel over space, then scales and shifts it by linear maps of a style."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.affine = nn.Linear(STYLE_DIM, 2 * channel_count)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.affine(style)[:, None, None].chunk(2, dim=3)
        # In channels-last format, this is several times faster than torch's normalization layers.
        pixels = features.movedim(1, 3)
        pixel_count = features[0, 0].numel()
        centered = pixels - pixels.sum((1, 2), keepdim=True) / pixel_count
        variance = (centered * centered).sum((1, 2), keepdim=True) / pixel_count
        return (centered * ((1 + scale) * (variance + 1e-5).rsqrt()) + shift).movedim(3, 1)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, with a `ConditionalInstanceNorm` between them if `is_conditional`."""

    def __init__(self, channel_count: int, *, is_conditional: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=not is_conditional)
        self.second = nn.Conv2d(channel_count, channel_count, 3, padding=1)
        self.norm = ConditionalInstanceNorm(channel_count) if is_conditional else None

    def forward(self, features: Tensor, style: Tensor | None = None) -> Tensor:
        hidden = self.first(features)
        return features + self.second(silu(self.norm(hidden, style) if self.norm else hidden))


@register_type("UNet", "shape width", maps="input_channels", code="embedding_dim")
class UNet(nn.Module):
    """Maps a measurement's feature maps and embedding, and a latent, to a field of `shape`.

    The latent enters each decoder level twice: through the conditional instance norm, and as noise
    maps, which give fine detail enough degrees of freedom. The encoder does not depend on the
    latent, so it runs once for all draws. The finest level has half the field's resolution, and
    holds the pixels of each 2x2 cell in its channels.

    Attributes:
        down, up: The encoder's and the decoder's blocks, from the finest level to the coarsest.
        summary: The embedding network.
        narrow: Each decoder level's projection to the channel count of the next finer level.
    """

    @check_network_size
    def __init__(
        self, shape: tuple[int, ...], input_channels: int, embedding_dim: int, width: int
    ) -> None:
        super().__init__()
        self.arguments = {
            "shape": shape,
            "input_channels": input_channels,
            "embedding_dim": embedding_dim,
            "width": width,
        }
        self.field_spec = FieldSpec.from_shape(shape)
        spatial_shape = self.field_spec.spatial_shape
        levels = range(max(MIN_LEVEL_COUNT, count_levels(spatial_shape)))
        self.level_shapes = [compute_coarse_shape(spatial_shape, level + 1) for level in levels]
        noise_dims = [NOISE_CHANNEL_COUNT * math.prod(sizes) for sizes in self.level_shapes]
        self.latent_sections = [STYLE_LATENT_DIM, *noise_dims]
        self.latent_dim = sum(self.latent_sections)

        channel_counts = [width * min(level + 2, 4) // 2 for level in levels]
        channel_pairs = list(zip([input_channels, *channel_counts], channel_counts, strict=False))
        self.down = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(fine_channels, coarse_channels, 3, stride=2, padding=1),
                ResidualBlock(coarse_channels, is_conditional=False),
            )
            for fine_channels, coarse_channels in channel_pairs
        )
        self.summary = nn.Sequential(
            nn.Linear(embedding_dim, STYLE_DIM),
            nn.SiLU(),
            nn.Linear(STYLE_DIM, STYLE_DIM),
            nn.SiLU(),
        )
        self.from_summary = nn.Linear(STYLE_DIM, STYLE_DIM)
        self.from_latent = nn.Linear(STYLE_LATENT_DIM, STYLE_DIM)
        self.style = nn.Sequential(nn.SiLU(), nn.Linear(STYLE_DIM, STYLE_DIM), nn.SiLU())
        self.bottom = nn.Linear(STYLE_DIM, channel_counts[-1] * math.prod(self.level_shapes[-1]))
        self.noise = nn.ModuleList(
            nn.Conv2d(NOISE_CHANNEL_COUNT, channels, 1, bias=False) for channels in channel_counts
        )
        self.up = nn.ModuleList(
            ResidualBlock(channels, is_conditional=True) for channels in channel_counts
        )
        self.narrow = nn.ModuleList(
            [nn.Conv2d(width, 4 * self.field_spec.channel_count, 3, padding=1)]
        )
        for fine_channels, coarse_channels in channel_pairs[1:]:
            self.narrow.append(nn.Conv2d(coarse_channels, fine_channels, 1))
        for weight in self.noise.parameters():
            weight.data *= 0.2
        self.from_latent.weight.data *= 3
        use_channels_last(self)

    def disable_latent(self) -> None:
        """Zero the latent's weights. They stay zero in training as long as the latent is zero."""
        for weight in (self.from_latent.weight, *self.noise.parameters()):
            weight.data.zero_()

    def encode(self, feature_maps: Tensor, embedding: Tensor) -> list[Tensor]:
        """Each level's skip connection, and last the embedding's term of the style vector.

        Args:
            feature_maps: ``(n, input_channels, H, W)``.
            embedding: ``(n, embedding_dim)``.
        """
        skip_connections = []
        for stage in self.down:
            feature_maps = stage(feature_maps)
            skip_connections.append(feature_maps)
        return [*skip_connections, self.from_summary(self.summary(embedding))]

    def decode(self, encoding: list[Tensor], latent: Tensor) -> Tensor:
        """Map ``(n, draws, latent_dim)`` latents to ``(n, draws, *shape)`` fields."""
        style_latent, *noise_latents = latent.flatten(0, 1).split(self.latent_sections, dim=1)
        style = self.style(_add_to_each_draw(self.from_latent(style_latent), encoding[-1]))
        features = unflatten_feature_maps(self.bottom(style), self.level_shapes[-1])
        for level, level_shape in reversed(list(enumerate(self.level_shapes))):
            if features.shape[2:] != level_shape:
                features = crop_to_shape(interpolate(features, scale_factor=2.0), level_shape)
            noise_maps = unflatten_feature_maps(noise_latents[level], level_shape)
            features = features + self.noise[level](noise_maps)
            features = self.up[level](_add_to_each_draw(features, encoding[level]), style)
            features = self.narrow[level](silu(features))
        fields = self.field_spec.to_user_shape(pixel_shuffle(features, 2))
        return crop_to_shape(fields, self.field_spec.spatial_shape).unflatten(0, latent.shape[:2])


def _add_to_each_draw(features: Tensor, term: Tensor) -> Tensor:
    """Add an ``(n, C, ...)`` term to ``(n * draws, C, ...)`` features, in channels-last format."""
    draw_count = len(features) // len(term)
    grouped = features.movedim(1, -1).unflatten(0, (len(term), draw_count))
    return (grouped + term.movedim(1, -1)[:, None]).flatten(0, 1).movedim(-1, 1)
