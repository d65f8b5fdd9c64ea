"""CT in plain torch, for any device. The system matrix is computed in chunks of rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .kernels import FIXED_POINT_ONE, FRACTION_BITS
from .tables import RayTables
from .tuning import MAX_CHUNK_ENTRIES


def project_images(images: Tensor, rays: RayTables, output_shape: tuple[int, int]) -> Tensor:
    """The sinograms ``(n, *output_shape)`` of ``(n, H, W)`` `images`."""
    height, width = images.shape[1:]
    line = torch.arange(1, max(height, width) + 1, device=images.device)[:, None]
    neighbor_offsets = torch.arange(2, device=images.device)

    def compute_entries(cells: Tensor) -> tuple[Tensor, Tensor]:
        intercept, slope, step_length = (table[cells, None, None] for table in rays)
        position = intercept + slope * line
        is_steep = step_length > 0
        pixel = (position >> FRACTION_BITS) + neighbor_offsets
        row = torch.where(is_steep, line, pixel) - 1
        column = torch.where(is_steep, pixel, line) - 1
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weights = _compute_weights(position, pixel, step_length)
        return (row * width + column) * is_inside, weights * is_inside

    return _apply_matrix(images, output_shape, compute_entries, 2 * len(line))


def backproject_sinograms(
    sinograms: Tensor,
    view_coefficients: Tensor,
    tap_count: int,
    rays: RayTables | None,
    output_shape: tuple[int, int],
) -> Tensor:
    """Images ``(n, *output_shape)``, from the `tap_count` bins nearest to a pixel in each view.

    With `rays`, this is the transpose of `project_images`. With None, each view is interpolated
    linearly and multiplied by the pixel's squared magnification, as filtered backprojection needs.
    """
    view_count, bin_count = sinograms.shape[1:]
    height, width = output_shape
    a, b, p, q, axis_bin = view_coefficients.T[..., None]
    view_starts = bin_count * torch.arange(view_count, device=sinograms.device)[:, None]
    taps = torch.arange(tap_count, device=sinograms.device)

    def compute_entries(cells: Tensor) -> tuple[Tensor, Tensor]:
        row = cells[:, None, None] // width
        column = cells[:, None, None] % width
        x = column.to(a.dtype) - (width - 1) / 2
        y = (height - 1) / 2 - row.to(a.dtype)
        magnification = 1 / (1 + p * x + q * y)
        bin_position = axis_bin + (a * x + b * y) * magnification
        bins = (bin_position + (1 - tap_count / 2)).clamp(0, bin_count - tap_count).long() + taps
        ray = view_starts + bins
        if rays is None:
            interpolation_weights = (1 - (bin_position - bins).abs()).clamp(min=0)
            return ray, interpolation_weights * magnification * magnification
        intercept, slope, step_length = (table[ray] for table in rays)
        is_steep = step_length > 0
        line = torch.where(is_steep, row, column) + 1
        pixel = torch.where(is_steep, column, row) + 1
        return ray, _compute_weights(intercept + slope * line, pixel, step_length)

    return _apply_matrix(sinograms, output_shape, compute_entries, view_count * tap_count)


def _compute_weights(position: Tensor, pixel: Tensor, step_length: Tensor) -> Tensor:
    """The weight of `pixel` in a ray that crosses its line at the fixed-point `position`."""
    fraction = (FIXED_POINT_ONE - (position - pixel * FIXED_POINT_ONE).abs()).clamp(min=0)
    return fraction.to(step_length.dtype) * (step_length.abs() / FIXED_POINT_ONE)


def _apply_matrix(
    batch: Tensor,
    output_shape: tuple[int, int],
    compute_entries: Callable[[Tensor], tuple[Tensor, Tensor]],
    entries_per_cell: int,
) -> Tensor:
    """The ``(n, *output_shape)`` product of a sparse matrix with each row of `batch`.

    ``compute_entries(cells)`` gives the column indices and weights for flat output indices.
    """
    inputs = batch.flatten(1).T.contiguous()
    result = batch.new_empty(len(batch), *output_shape)
    chunk_size = max(1, MAX_CHUNK_ENTRIES // entries_per_cell)
    cell_chunks = torch.arange(math.prod(output_shape), device=batch.device).split(chunk_size)
    for cells, output in zip(cell_chunks, result.flatten(1).split(chunk_size, 1), strict=True):
        indices, weights = (table.flatten(1) for table in compute_entries(cells))
        # Unlike indexing, embedding_bag does not materialize every term for every row of `batch`.
        output.copy_(embedding_bag(indices, inputs, mode="sum", per_sample_weights=weights).T)
    return result
