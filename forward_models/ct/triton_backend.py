"""The two functions of `torch_backend` as Triton kernels, which store no part of the matrix.

Inputs are packed as ``(packs, cells, pack size)``, with the rows of the batch interleaved, so that
the geometry of a step is reused for several rows and each load fills whole cache lines. A program
computes one pack for a compact tile of the result, whose cells read nearly the same inputs from the
L1 cache. No two programs write to the same address. The uppercase arguments are a `TileConfig`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import kernels
from .tables import RayTables
from .tuning import TILE_CONFIGS

_FRACTION_BITS = tl.constexpr(kernels.FRACTION_BITS)
_FIXED_POINT_ONE = tl.constexpr(kernels.FIXED_POINT_ONE)
# These vary from call to call, and specializing on their divisibility gains nothing.
_SIZE_ARGUMENTS = ["batch_size", "height", "width", "view_count", "bin_count"]


def project_images(images: Tensor, rays: RayTables, output_shape: tuple[int, int]) -> Tensor:
    """As `torch_backend.project_images`."""
    sizes = (*images.shape[1:], *output_shape)
    return _launch_kernel(_project_tile, images, output_shape, *rays, *sizes)


def backproject_sinograms(
    sinograms: Tensor,
    view_coefficients: Tensor,
    tap_count: int,
    rays: RayTables | None,
    output_shape: tuple[int, int],
) -> Tensor:
    """As `torch_backend.backproject_sinograms`."""
    tables = (view_coefficients, *(rays or (None, None, None)))
    sizes = (*output_shape, *sinograms.shape[1:], tap_count)
    return _launch_kernel(_backproject_tile, sinograms, output_shape, *tables, *sizes)


def check_launch(device: torch.device) -> None:
    """Raise if Triton cannot compile and launch a kernel on `device`."""
    with torch.cuda.device(device):
        _store_zero[(1,)](torch.empty(1, dtype=torch.float32, device=device))


def _launch_kernel(
    kernel: Any, batch: Tensor, output_shape: tuple[int, int], *arguments: Any
) -> Tensor:
    batch_size = len(batch)
    tile = next(tile for min_size, tile in TILE_CONFIGS.items() if batch_size >= min_size)
    pack_size = tile.group_count * tile.lane_count
    rows = batch.flatten(1)
    if batch_size % pack_size:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -batch_size % pack_size))
    packs = rows.unflatten(0, (-1, pack_size)).mT.contiguous()
    result = batch.new_empty(batch_size, *output_shape)
    tile_count = triton.cdiv(output_shape[0], tile.height) * triton.cdiv(
        output_shape[1], tile.width
    )
    with torch.cuda.device_of(batch):
        kernel[(len(packs) * tile_count,)](
            packs, result, batch_size, *arguments, *tile[:4], num_warps=tile.warp_count
        )
    return result


@triton.jit
def _store_zero(pointer: tl.tensor) -> None:
    tl.store(pointer, 0.0)


@triton.jit
def _get_tile_indices(
    output_height: int,
    output_width: int,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    LANE_COUNT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's first batch row, the indices in its pack, and its cells' rows and columns."""
    tiles_per_column = tl.cdiv(output_height, TILE_HEIGHT)
    tiles_per_row = tl.cdiv(output_width, TILE_WIDTH)
    program = tl.program_id(0)
    # The axes are (cell, group, lane): Triton assigns the last and then the first to threads.
    cell = tl.arange(0, TILE_HEIGHT * TILE_WIDTH)[:, None, None]
    group = tl.arange(0, GROUP_COUNT)[None, :, None]
    index_in_pack = group * LANE_COUNT + tl.arange(0, LANE_COUNT)[None, None, :]
    row = program // tiles_per_row % tiles_per_column * TILE_HEIGHT + cell // TILE_WIDTH
    column = program % tiles_per_row * TILE_WIDTH + cell % TILE_WIDTH
    pack = (program // (tiles_per_row * tiles_per_column)).to(tl.int64)
    return pack * (GROUP_COUNT * LANE_COUNT), index_in_pack, row, column


@triton.jit
def _to_float(fraction: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A fixed-point `fraction` in [0, 1] as a float of `dtype`."""
    if dtype == tl.float64:
        value = fraction.to(dtype) * (1.0 / _FIXED_POINT_ONE)
    else:
        # float32 cannot represent the low bits, and converts faster from int32.
        value = (fraction >> (_FRACTION_BITS - 30)).to(tl.int32).to(dtype) * (1.0 / (1 << 30))
    return value


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _project_tile(
    images: tl.tensor,
    sinograms: tl.tensor,
    batch_size: int,
    intercepts: tl.tensor,
    slopes: tl.tensor,
    step_lengths: tl.tensor,
    height: int,
    width: int,
    view_count: int,
    bin_count: int,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    LANE_COUNT: tl.constexpr,
) -> None:
    PACK_SIZE: tl.constexpr = GROUP_COUNT * LANE_COUNT
    pack_start, index_in_pack, view, bin_index = _get_tile_indices(
        view_count, bin_count, TILE_HEIGHT, TILE_WIDTH, GROUP_COUNT, LANE_COUNT
    )
    ray = view * bin_count + bin_index
    ray_mask = (view < view_count) & (bin_index < bin_count)
    intercept = tl.load(intercepts + ray, ray_mask, 0)
    slope = tl.load(slopes + ray, ray_mask, 0)
    step_length = tl.load(step_lengths + ray, ray_mask, 0)
    is_steep = step_length > 0
    line_count = tl.where(is_steep, height, width)
    line_size = tl.where(is_steep, width, height)
    line_stride = tl.where(is_steep, width, 1)
    pixel_stride = tl.where(is_steep, 1, width)
    source = images + pack_start * height * width + index_in_pack
    total = tl.zeros((TILE_HEIGHT * TILE_WIDTH, GROUP_COUNT, LANE_COUNT), step_length.dtype)
    # With recent NumPy, Triton's interpreter cannot evaluate range() of a kernel argument.
    line = 0
    while line < tl.maximum(height, width):
        # An incremental update would pass through shared memory at each step.
        position = intercept + slope * (line + 1)
        # The zero-based index of the upper of the two interpolated pixels.
        pixel = (position >> _FRACTION_BITS).to(tl.int32)
        cell = line * line_stride + pixel * pixel_stride
        is_inside = (line < line_count) & (pixel >= 0) & (pixel <= line_size)
        lower_cell = (cell - pixel_stride).to(tl.int64)
        lower = tl.load(source + lower_cell * PACK_SIZE, is_inside & (pixel > 0), 0)
        upper = tl.load(source + cell.to(tl.int64) * PACK_SIZE, is_inside & (pixel < line_size), 0)
        fraction = _to_float(position & (_FIXED_POINT_ONE - 1), step_length.dtype)
        total += lower + (upper - lower) * fraction
        line += 1
    batch_row = pack_start + index_in_pack
    target = sinograms + batch_row * view_count * bin_count + ray
    tl.store(target, total * tl.abs(step_length), ray_mask & (batch_row < batch_size))


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _backproject_tile(
    sinograms: tl.tensor,
    images: tl.tensor,
    batch_size: int,
    view_coefficients: tl.tensor,
    intercepts: tl.tensor,
    slopes: tl.tensor,
    step_lengths: tl.tensor,
    height: int,
    width: int,
    view_count: int,
    bin_count: int,
    TAP_COUNT: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    LANE_COUNT: tl.constexpr,
) -> None:
    dtype: tl.constexpr = images.dtype.element_ty
    pack_start, index_in_pack, row, column = _get_tile_indices(
        height, width, TILE_HEIGHT, TILE_WIDTH, GROUP_COUNT, LANE_COUNT
    )
    pixel_mask = (row < height) & (column < width)
    # Cells outside the image are clamped to its edge, since they could lie behind the source.
    row = tl.minimum(row, height - 1)
    column = tl.minimum(column, width - 1)
    x = (2 * column + 1 - width).to(dtype) * 0.5
    y = (height - 1 - 2 * row).to(dtype) * 0.5
    source = sinograms + pack_start * view_count * bin_count + index_in_pack
    total = tl.zeros((TILE_HEIGHT * TILE_WIDTH, GROUP_COUNT, LANE_COUNT), dtype)
    view = 0
    while view < view_count:
        coefficients = view_coefficients + 5 * view
        magnification = 1 / (1 + tl.load(coefficients + 2) * x + tl.load(coefficients + 3) * y)
        axis_bin = tl.load(coefficients + 4)
        parallel_offset = tl.load(coefficients) * x + tl.load(coefficients + 1) * y
        bin_position = axis_bin + parallel_offset * magnification
        window_start = tl.maximum(bin_position + (1 - TAP_COUNT / 2), 0)
        first_bin = tl.minimum(window_start, bin_count - TAP_COUNT).to(tl.int32)
        for tap in range(TAP_COUNT):
            ray = view * bin_count + first_bin + tap
            if intercepts is None:
                interpolation_weight = tl.maximum(1 - tl.abs(bin_position - (first_bin + tap)), 0)
                weight = interpolation_weight * magnification * magnification
            else:
                step_length = tl.load(step_lengths + ray)
                line = tl.where(step_length > 0, row, column) + 1
                pixel = (tl.where(step_length > 0, column, row) + 1).to(tl.int64) << _FRACTION_BITS
                distance = tl.abs(tl.load(intercepts + ray) + tl.load(slopes + ray) * line - pixel)
                fraction = _to_float(tl.maximum(_FIXED_POINT_ONE - distance, 0), dtype)
                weight = fraction * tl.abs(step_length)
            total += weight * tl.load(source + ray.to(tl.int64) * (GROUP_COUNT * LANE_COUNT))
        view += 1
    batch_row = pack_start + index_in_pack
    target = images + batch_row * height * width + (row * width + column)
    tl.store(target, total, pixel_mask & (batch_row < batch_size))
