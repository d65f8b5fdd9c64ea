"""Decide whether examples are a stationary texture, and at what resolution its latent is needed."""

import math

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ..geometry import FieldSpec
from ..networks.texture import compute_latent_shape
from . import hyperparameters


def select_texture_stride(examples: Tensor) -> int | None:
    """The `stride` of a `TextureGenerator` for standardized `examples`, or None if it is unsuited.

    It is the largest power of 2 whose Nyquist band holds most of the examples' variance.
    """
    shape = examples.shape[1:]
    if (
        FieldSpec.from_batch(examples).spatial_dims != 2
        or min(shape) < hyperparameters.MIN_TEXTURE_SIDE
        or len(examples) < hyperparameters.MIN_TEXTURE_EXAMPLE_COUNT
        or not is_stationary(examples)
    ):
        return None
    # The reflection removes the jump between opposite edges, which would add high frequencies.
    power = sum(
        torch.fft.fft2(_reflect_fields(chunk)).abs().square().sum(0) for chunk in examples.split(16)
    )
    rows, columns = (torch.fft.fftfreq(2 * side, device=examples.device).abs() for side in shape)
    frequencies = torch.maximum(rows[:, None], columns)
    assert isinstance(power, Tensor)
    stride = 2 ** int(math.log2(min(shape) / hyperparameters.MIN_TEXTURE_CELL_COUNT))
    while stride > 1:
        if math.prod(compute_latent_shape(shape, stride)) > hyperparameters.MAX_TEXTURE_LATENT_DIM:
            break
        lost_fraction = power[frequencies > 0.5 / stride].sum() / power.sum()
        if lost_fraction <= hyperparameters.MAX_LOST_VARIANCE_FRACTION:
            return stride
        stride //= 2
    return None


def is_stationary(examples: Tensor) -> bool:
    """Whether the local mean and variance are uniform, and distant parts are independent."""
    moments = torch.stack([examples, examples.square()], dim=1)
    # The covariance between two halves of the examples excludes the maps' sampling error.
    first, second = (
        maps - maps.mean(1, keepdim=True)
        for maps in (half.mean(0).flatten(1) for half in moments.chunk(2))
    )
    if (first * second).mean(1).max() > hyperparameters.MAX_MOMENT_VARIATION**2:
        return False
    for lines in (examples, examples.mT):
        width = lines.shape[2] // 4
        covariance = (lines[..., :width] * lines[..., -width:]).mean() - lines.mean().square()
        if covariance.abs() > hyperparameters.MAX_DISTANT_CORRELATION * lines.var():
            return False
    corners = adaptive_avg_pool2d(moments, 2).flatten(2)
    corners = (corners - corners.mean(0)) / corners.std(0)
    correlations = (corners * corners.flip(2)).mean((0, 2))
    return bool(correlations.abs().max() < hyperparameters.MAX_DISTANT_CORRELATION)


def _reflect_fields(fields: Tensor) -> Tensor:
    for axis in (1, 2):
        fields = torch.cat([fields, fields.flip(axis)], dim=axis)
    return fields
