"""Patches extracted from a user's image or volume."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from torch import Tensor

from ..runtime.ranges import validate_pair
from .batch import make_numpy_rng, validate_batch_shape


def patches(
    n: int,
    shape: tuple[int, int] = (64, 64),
    *,
    image: ArrayLike | Tensor,
    values: tuple[float, float] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Patches from ``n`` distinct random positions, as ``(n, H, W)``.

    They are sorted along a serpentine path through the image, so that overlapping patches have
    nearby indices. Hold out a contiguous block of the batch, not a random subset.

    Args:
        image: ``(rows, columns)``, or a volume ``(slices, rows, columns)``.
        values: The values to which the image's minimum and maximum are mapped.
            By default nothing is scaled.
    """
    n, height, width = validate_batch_shape(n, shape)
    array = np.asanyarray(image.detach().cpu() if isinstance(image, Tensor) else image)
    if np.ma.is_masked(array):
        raise ValueError("image has masked pixels. Fill or crop them.")
    array = np.asarray(array)
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
        raise ValueError(
            "image must be real numbers shaped (rows, columns) or (slices, rows, columns) but got "
            f"{array.dtype} of shape {array.shape}. Read a file with ganinverse.read_array."
        )
    if array.shape[-2] < height or array.shape[-1] < width:
        raise ValueError(
            f"Patches of shape {(height, width)} do not fit in the last two axes of an image of "
            f"shape {array.shape}. Use a smaller shape; convert a colour image to grey first."
        )
    windows = sliding_window_view(array, (height, width), axis=(-2, -1))
    position_shape = windows.shape[:-2]
    if max(n, 1) > math.prod(position_shape):
        raise ValueError(
            f"An image of shape {array.shape} has {math.prod(position_shape):,} distinct patches "
            f"of shape {(height, width)} but n is {n:,}. Reduce n or shape."
        )
    minimum = float(array.min())
    maximum = float(array.max())
    if not math.isfinite(maximum - minimum):
        raise ValueError("image must be finite but has NaN or Inf. Fill or crop those pixels.")

    indices = make_numpy_rng(seed).choice(math.prod(position_shape), n, replace=False)
    corners = np.array(np.unravel_index(indices, position_shape))
    selected_windows = windows[
        tuple(corners[:, _compute_serpentine_order(corners, position_shape)])
    ]
    fields = torch.from_numpy(np.ascontiguousarray(selected_windows, dtype=np.float32))
    if values is None:
        return fields
    low, high = validate_pair(values, "values")
    if minimum == maximum:
        raise ValueError(f"values needs a non-constant image, but every pixel is {minimum:g}.")
    return fields.sub_(minimum).div_(maximum - minimum).mul_(high - low).add_(low)


def _compute_serpentine_order(corners: np.ndarray, position_shape: tuple[int, ...]) -> np.ndarray:
    """Sort ``(axis, n)`` points into layers across the longest axis, in alternating directions."""
    axes = np.argsort(np.negative(position_shape), kind="stable")
    # Layers as thick as the mean spacing between points keep every step along the path short.
    mean_spacing = (math.prod(position_shape) / max(corners.shape[1], 1)) ** (
        1 / len(position_shape)
    )
    keys = []
    is_reversed = np.zeros(corners.shape[1], dtype=bool)
    for axis in axes:
        cell = corners[axis] if axis == axes[-1] else (corners[axis] / mean_spacing).astype(int)
        keys.append(np.where(is_reversed, -cell, cell))
        is_reversed = is_reversed ^ (cell % 2 == 1)
    return np.lexsort(keys[::-1])
