"""A surrogate's generator, encoder and discriminator: dense, or with 1-D convolutions."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..networks.layers import count_levels
from ..runtime.limits import check_network_size
from ..storage.schema import register_type


@register_type(
    "Architecture",
    "latent_dim width depth gridded",
    features="feature_count",
    outputs="output_count",
    anchored="has_gaussian_base",
)
@dataclass(frozen=True)
class Architecture:
    """The sizes of a surrogate's networks, and the layers that they share.

    Attributes:
        width: The units in a hidden layer, or the maximum channel count of a convolution.
        depth: The hidden layers of a dense generator and encoder; the discriminator has one fewer.
        gridded: Whether the outputs lie on a 1-D grid, and so get convolutions.
        has_gaussian_base: Whether the generator is initialized as a Gaussian, to which it learns a
            correction. Otherwise it is initialized at random.
    """

    feature_count: int
    output_count: int
    latent_dim: int
    width: int
    depth: int
    gridded: bool
    has_gaussian_base: bool

    def build_mlp(self, input_size: int, output_size: int, depth: int) -> nn.Sequential:
        """A dense network with `depth` hidden layers."""
        layers: list[nn.Module] = []
        layer_sizes = [input_size] + [self.width] * depth
        for in_features, out_features in pairwise(layer_sizes):
            layers += [nn.Linear(in_features, out_features), self.build_activation()]
        network = nn.Sequential(*layers, nn.Linear(layer_sizes[-1], output_size))
        linear_layers = [layer for layer in network if isinstance(layer, nn.Linear)]
        for layer in linear_layers:
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        if self.has_gaussian_base:
            # With zero biases every unit is nonlinear only near the origin, which slows training.
            nn.init.normal_(linear_layers[0].weight, std=2 / input_size**0.5)
            nn.init.normal_(linear_layers[0].bias)
        return network

    def build_activation(self) -> nn.Module:
        return nn.SiLU() if self.has_gaussian_base else nn.Tanh()

    @property
    def channel_counts(self) -> list[int]:
        """After each halving of the grid's length, finest first."""
        level_count = count_levels((self.output_count,))
        return [max(self.width >> min(level, 2), 1) for level in reversed(range(level_count))]


class ConditionalEncoder(nn.Module):
    """Maps ``(n, f)`` features and ``(n, d)`` outputs to ``(n, output_size)``."""

    @check_network_size
    def __init__(self, sizes: Architecture, output_size: int, depth: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        length = sizes.output_count
        channel_counts = [1, *sizes.channel_counts] if sizes.gridded else [1]
        for in_channels, out_channels in pairwise(channel_counts):
            convolution = nn.Conv1d(in_channels, out_channels, 5, stride=2, padding=2)
            layers += [convolution, sizes.build_activation()]
            length = -(-length // 2)
        self.convolutions = nn.Sequential(*layers)
        input_size = sizes.feature_count + channel_counts[-1] * length
        self.dense = sizes.build_mlp(input_size, output_size, depth)

    def forward(self, features: Tensor, outputs: Tensor) -> Tensor:
        return self.dense(torch.cat([features, self.convolutions(outputs[:, None]).flatten(1)], 1))


class ConditionalDecoder(nn.Module):
    """Maps ``(n, f)`` features and ``(n, latent_dim)`` latents to ``(n, output_size)``."""

    def __init__(self, sizes: Architecture, output_size: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        length = output_size
        channel_counts = [*reversed(sizes.channel_counts), 1] if sizes.gridded else [1]
        for in_channels, out_channels in pairwise(channel_counts):
            convolution = nn.ConvTranspose1d(in_channels, out_channels, 4, 2, padding=1)
            layers += [sizes.build_activation(), convolution]
            length = -(-length // 2)
        self.output_size = output_size
        self.coarse_shape = (channel_counts[0], length)
        input_size = sizes.feature_count + sizes.latent_dim
        self.dense = sizes.build_mlp(input_size, channel_counts[0] * length, sizes.depth)
        self.convolutions = nn.Sequential(*layers)

    def forward(self, features: Tensor, latent: Tensor) -> Tensor:
        coarse = self.dense(torch.cat([features, latent], dim=1)).unflatten(1, self.coarse_shape)
        return self.convolutions(coarse)[:, 0, : self.output_size]


@register_type("Autoencoder", "sizes factor")
class Autoencoder(nn.Module):
    """The generator and the encoder, which share an optimizer.

    With `sizes.has_gaussian_base`,
    outputs = (shift(features, z) + z (1 + stretch(features))) @ `factor`.
    Both terms start at zero, and the encoder starts as the pseudoinverse of `factor`.

    Args:
        factor: ``(latent_dim, output_count)``; otherwise it has no rows.
    """

    factor: Tensor
    inverse: Tensor

    @check_network_size
    def __init__(self, sizes: Architecture, factor: Tensor) -> None:
        super().__init__()
        self.sizes = sizes
        self.arguments = {"sizes": sizes, "factor": factor}
        has_latent_output = sizes.has_gaussian_base and not sizes.gridded
        self.generator = ConditionalDecoder(
            sizes, sizes.latent_dim if has_latent_output else sizes.output_count
        )
        self.encoder = ConditionalEncoder(sizes, sizes.latent_dim, sizes.depth)
        self.register_buffer("factor", factor.contiguous())
        self.register_buffer("inverse", torch.linalg.pinv(factor, rtol=1e-4).contiguous())
        if sizes.has_gaussian_base:
            self.stretch = sizes.build_mlp(sizes.feature_count, sizes.latent_dim, 1)
            shift_layers = self.generator.convolutions or self.generator.dense
            for layers in (shift_layers, self.stretch, self.encoder.dense):
                for parameter in layers[-1].parameters():
                    nn.init.zeros_(parameter)

    def generate_outputs(self, features: Tensor, latent: Tensor) -> Tensor:
        """``(n, draws, output_count)`` for ``(n, f)`` features and ``(n, draws, latent_dim)``."""
        repeated = features.repeat_interleave(latent.shape[1], 0)
        values = self.generator(repeated, latent.flatten(0, 1)).unflatten(0, latent.shape[:2])
        if not self.sizes.has_gaussian_base:
            return values
        shift = values @ self.inverse if self.sizes.gridded else values
        return torch.addcmul(shift, latent, 1 + self.stretch(features)[:, None]) @ self.factor

    def encode(self, features: Tensor, outputs: Tensor) -> Tensor:
        """``(n, latent_dim)`` for ``(n, f)`` features and ``(n, output_count)`` outputs."""
        latent = self.encoder(features, outputs)
        return (
            torch.addmm(latent, outputs, self.inverse) if self.sizes.has_gaussian_base else latent
        )
