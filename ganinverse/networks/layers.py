"""Layer stacks, weight initialization and memory format, shared by all networks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

#: Downsampling stops once the longest axis has at most this many cells.
MAX_COARSE_SIZE = 5
#: The channel count doubles at each coarser level, up to this multiple of `width`.
MAX_CHANNEL_MULTIPLIER = 4
#: The number of units in a hidden dense layer, as a multiple of `width`.
DENSE_WIDTH_MULTIPLIER = 8


def count_levels(spatial_shape: tuple[int, ...]) -> int:
    """The number of halvings that reduce the longest axis to 3 to 5 cells, and at least 1."""
    return max(1, math.ceil(math.log2(max(spatial_shape) / MAX_COARSE_SIZE)))


def compute_coarse_shape(spatial_shape: tuple[int, ...], level_count: int) -> tuple[int, ...]:
    """The shape after `level_count` halvings, rounded up."""
    return tuple(math.ceil(size / 2**level_count) for size in spatial_shape)


def compute_channel_counts(width: int, level_count: int) -> list[int]:
    """The channel count of each level, from the finest, which has `width`, to the coarsest."""
    return [width * min(2**level, MAX_CHANNEL_MULTIPLIER) for level in range(level_count)]


def build_mlp(
    input_dim: int, output_dim: int, width: int, activation: Callable[[], nn.Module]
) -> nn.Sequential:
    """Three hidden layers of ``DENSE_WIDTH_MULTIPLIER * width`` units, and a linear output."""
    hidden_dim = DENSE_WIDTH_MULTIPLIER * width
    layers: list[nn.Module] = []
    for layer_input_dim in (input_dim, hidden_dim, hidden_dim):
        layers += [nn.Linear(layer_input_dim, hidden_dim), activation()]
    return nn.Sequential(*layers, nn.Linear(hidden_dim, output_dim))


def build_downsampling_layers(
    spatial_shape: tuple[int, ...],
    input_channels: int,
    width: int,
    activation: Callable[[], nn.Module],
) -> tuple[nn.Sequential, int]:
    """Stride-2 convolutions down to the coarse grid, and the number of values in their output."""
    level_count = count_levels(spatial_shape)
    coarse_shape = compute_coarse_shape(spatial_shape, level_count)
    row_padding, column_padding = (
        coarse_size * 2**level_count - size
        for coarse_size, size in zip(coarse_shape, spatial_shape, strict=True)
    )
    layers: list[nn.Module] = [nn.ZeroPad2d((0, column_padding, 0, row_padding))]
    for output_channels in compute_channel_counts(width, level_count):
        layers += [nn.Conv2d(input_channels, output_channels, 4, stride=2, padding=1), activation()]
        input_channels = output_channels
    return nn.Sequential(*layers), input_channels * math.prod(coarse_shape)


def flatten_feature_maps(feature_maps: Tensor) -> Tensor:
    """``(n, C, H, W)`` to ``(n, H * W * C)``, which needs no copy in channels-last format."""
    return feature_maps.permute(0, 2, 3, 1).flatten(1)


def unflatten_feature_maps(vectors: Tensor, spatial_shape: tuple[int, ...]) -> Tensor:
    """The inverse of `flatten_feature_maps`."""
    return vectors.unflatten(1, (*spatial_shape, -1)).permute(0, 3, 1, 2)


def crop_to_shape(values: Tensor, spatial_shape: tuple[int, ...]) -> Tensor:
    """Crop the trailing axes of `values`, which upsampling may have made too long."""
    for axis, size in enumerate(spatial_shape, start=-len(spatial_shape)):
        values = values.narrow(axis, 0, size)
    return values


def initialize_weights(network: nn.Module) -> None:
    """He initialization. It preserves the activations' variance, so that initial samples vary."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.ConvTranspose2d):
            # Bilinear upsampling of a random channel mixture has no checkerboard artifacts.
            linear_kernel = torch.tensor([0.25, 0.75, 0.75, 0.25])
            bilinear_kernel = torch.outer(linear_kernel, linear_kernel)
            mixture = torch.randn(*layer.weight.shape[:2], 1, 1) * math.sqrt(2 / layer.in_channels)
            layer.weight.data.copy_(mixture * bilinear_kernel + 0.5 * layer.weight.data)
    use_channels_last(network)


def use_channels_last(network: nn.Module) -> None:
    """Store convolution kernels in the memory format that is fastest on both CPUs and GPUs."""
    for weight in network.parameters():
        if weight.ndim == 4:
            # `contiguous` would leave a kernel with one input channel in the default format.
            weight.data = weight.data.clone(memory_format=torch.channels_last)


def disable_autocast(inputs: Tensor) -> torch.autocast:
    """A context without autocast on the device of `inputs`.

    For a dense layer on a small batch, casting the weights takes more time than bfloat16 saves.
    """
    return torch.autocast(inputs.device.type, enabled=False)
