"""Stationary Gaussian random fields."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import fft, special
from torch import Tensor

from ..runtime.ranges import validate_number
from .batch import generate_in_chunks, make_numpy_rng, validate_batch_shape

_MAX_EMBEDDING_SIZE = 2**25

#: The shape of the white noise for one field, and the linear map from that noise to fields.
type _Coloring = tuple[tuple[int, int], Callable[[Tensor], Tensor]]


def gaussian_random_fields(
    n: int,
    shape: tuple[int, int] = (64, 64),
    *,
    length: float = 0.2,
    smoothness: float | None = None,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int | None = None,
) -> Tensor:
    """Gaussian fields at the nodes of the unit square, as ``(n, H, W)``; they are not periodic.

    The correlation at distance r is exp(-r^2 / (2 length^2)) or, given a ``smoothness`` nu,
    Matern's 2^(1-nu) / Gamma(nu) s^nu K_nu(s) with s = sqrt(2 nu) r / length. For a log-normal
    conductivity, take ``.exp()`` of the result.
    """
    batch_shape = validate_batch_shape(n, shape)
    length = validate_number(length, "length", 1e-6, 1e6)
    mean = validate_number(mean, "mean")
    std = validate_number(std, "std", 0)
    if smoothness is None:
        noise_shape, apply_coloring = _build_squared_exponential_coloring(batch_shape[1:], length)
    else:
        smoothness = validate_number(smoothness, "smoothness", 0.1, 20)
        noise_shape, apply_coloring = _build_matern_coloring(batch_shape[1:], length, smoothness)
    rng = make_numpy_rng(seed)

    def generate_chunk(field_count: int) -> Tensor:
        noise = rng.standard_normal((field_count, *noise_shape), dtype=np.float32)
        return mean + std * apply_coloring(torch.from_numpy(noise))

    return generate_in_chunks(
        batch_shape, generate_chunk, values_per_field=noise_shape[0] * noise_shape[1]
    )


def _build_squared_exponential_coloring(shape: tuple[int, int], length: float) -> _Coloring:
    """The kernel is separable, so one matrix square root for each axis is exact."""

    def compute_covariance_root(node_count: int) -> Tensor:
        x = np.linspace(0, 1, node_count)
        eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-0.5 * ((x[:, None] - x) / length) ** 2))
        # The symmetric root does not depend on the signs of LAPACK's eigenvectors.
        return torch.from_numpy(
            (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
        ).float()

    row_root, column_root = map(compute_covariance_root, shape)
    return shape, lambda noise: row_root @ noise @ column_root


def _build_matern_coloring(shape: tuple[int, int], length: float, smoothness: float) -> _Coloring:
    """Circulant embedding, padded until its covariance is nearly positive semidefinite."""
    padding = 2.0
    while padding**2 * shape[0] * shape[1] <= _MAX_EMBEDDING_SIZE:
        height, width = (2 * fft.next_fast_len(round(padding * (n - 1) / 2)) for n in shape)
        y = np.arange(height // 2 + 1)[:, None] / (shape[0] - 1)
        x = np.arange(width // 2 + 1) / (shape[1] - 1)
        scaled_distance = np.maximum(np.sqrt(2 * smoothness) * np.hypot(x, y) / length, 1e-12)
        quadrant = (
            2
            * (scaled_distance / 2) ** smoothness
            * special.kv(smoothness, scaled_distance)
            / special.gamma(smoothness)
        )
        quadrant[0, 0] = 1
        spectrum = fft.dctn(quadrant, type=1)
        # Dropping negative eigenvalues changes no covariance by more than their mean.
        if -spectrum.clip(max=0).mean() < 1e-4:
            break
        padding *= 1.5
    else:
        raise ValueError(
            f"Matern fields of shape {shape} and length {length:g} need a periodic grid of more "
            f"than {_MAX_EMBEDDING_SIZE:,} points. Use a shorter length, a coarser grid or "
            "smoothness=None."
        )
    gain = torch.from_numpy(np.sqrt(np.vstack([spectrum, spectrum[-2:0:-1]]).clip(0))).float()

    def apply_coloring(noise: Tensor) -> Tensor:
        periodic = torch.fft.irfft2(gain * torch.fft.rfft2(noise), (height, width))
        return periodic[:, : shape[0], : shape[1]]

    return (height, width), apply_coloring
