"""Bilinear resampling with a deterministic gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

#: Cotangents are summed in fixed point, with this many steps up to their row's largest magnitude.
FIXED_POINT_STEPS = 2.0**40
# ATen's codes for the interpolation mode and the padding mode.
_BILINEAR = 0
_BORDER = 1


def resample_fields(fields: Tensor, coordinates: Tensor) -> Tensor:
    """``(n, H, W)`` fields at ``(n, H, W, 2)`` coordinates (x, y), with the corners at -1 and 1."""
    if fields.device.type == "cpu":
        return _interpolate_bilinear(fields, coordinates)
    return DeterministicGridSample.apply(fields, coordinates)


def _interpolate_bilinear(fields: Tensor, coordinates: Tensor) -> Tensor:
    return grid_sample(fields[:, None], coordinates, padding_mode="border", align_corners=True)[
        :, 0
    ]


class DeterministicGridSample(torch.autograd.Function):
    """`grid_sample` whose backward pass accumulates integers, so its result is deterministic.

    A GPU's floating-point atomic additions have no fixed order, so chains with equal seeds would
    diverge.
    """

    @staticmethod
    def forward(context: Any, fields: Tensor, coordinates: Tensor) -> Tensor:
        context.save_for_backward(fields, coordinates)
        return _interpolate_bilinear(fields, coordinates)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        fields, coordinates = context.saved_tensors
        _, coordinate_gradients = torch.ops.aten.grid_sampler_2d_backward(
            cotangent[:, None],
            fields[:, None],
            coordinates,
            _BILINEAR,
            _BORDER,
            True,
            [False, True],
        )
        height, width = fields.shape[1:]
        (column, column_weight), (row, row_weight) = map(
            _find_cells, coordinates.unbind(3), (width, height), strict=True
        )
        step = cotangent.abs().amax((1, 2), keepdim=True).clamp(min=1e-20) / FIXED_POINT_STEPS
        scaled_cotangent = cotangent / step
        corner_indices = (row * width + column).flatten(1)
        sums = torch.zeros_like(corner_indices)
        for row_offset, row_factor in enumerate((1 - row_weight, row_weight)):
            row_cotangent = scaled_cotangent * row_factor
            for column_offset, column_factor in enumerate((1 - column_weight, column_weight)):
                offset = row_offset * width + column_offset
                increments = (row_cotangent * column_factor).long().flatten(1)
                sums[:, offset:].scatter_add_(1, corner_indices, increments)
        return sums.view_as(fields) * step, coordinate_gradients


def _find_cells(coordinates: Tensor, pixel_count: int) -> tuple[Tensor, Tensor]:
    """The index of the pixel before each coordinate, and the interpolation weight of the next."""
    pixels = ((coordinates + 1) * ((pixel_count - 1) / 2)).nan_to_num(0.0).clamp(0, pixel_count - 1)
    indices = pixels.long().clamp(max=pixel_count - 2)
    return indices, pixels - indices
