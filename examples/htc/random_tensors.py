"""Batches of random numbers and smooth random images, on the generator's device."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def sample_uniform(low: float, high: float, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=rng, device=rng.device)


def sample_normal(std: float, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    return std * torch.randn(shape, generator=rng, device=rng.device)


def sample_smooth_images(
    count: int, knot_shape: tuple[int, int], shape: tuple[int, int], rng: torch.Generator
) -> Tensor:
    """``(count, *shape)`` bicubic interpolants of N(0, 1) values on a grid of `knot_shape`."""
    values = sample_normal(1.0, (count, 1, *knot_shape), rng)
    return interpolate(values, shape, mode="bicubic", align_corners=True)[:, 0]
