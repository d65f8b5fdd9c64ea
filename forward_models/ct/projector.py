"""Line integrals by Joseph's method, and their exact adjoint, without a stored matrix.

A steep ray steps through the image's rows, and any other ray through its columns. On each of these
lines, it interpolates linearly between two pixels.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..backends.device_cache import DeviceCache
from ..backends.simd import Lanes
from ..backends.sparse_product import promote_to_float32
from . import kernels
from .dispatch import Backend, VerifiedBackends
from .geometry import Geometry
from .kernels import FIXED_POINT_ONE
from .packing import ParallelFor, map_packed
from .tables import RayTables, compute_footprint_size, compute_view_coefficients
from .tuning import BAND_BYTES, MIN_BAND_LINES

# A ray crosses the packed image's lines in range(start_line, stop_line). It crosses the first at
# `position`, which increases by `slope` for each line. `cell` is its index in the packed sinogram.
_RAY_DTYPE = np.dtype(
    [
        ("position", np.int64),
        ("slope", np.int64),
        ("step_length", np.float64),
        ("cell", np.int32),
        ("start_line", np.int16),
        ("stop_line", np.int16),
    ],
    align=True,
)


class _RayGroup(NamedTuple):
    """The rays that step through the rows, or those that step through the columns."""

    rays: np.ndarray
    line_count: int
    strides: tuple[int, int]  # In cells: between lines, and between the pixels of a line.


class Projector:
    """The linear map from ``(n, H, W)`` images to ``(n, views, bins)`` sinograms."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self._ray_groups = _trace_rays(geometry)
        self._step_count = len(geometry.angles) * geometry.bin_count * max(geometry.shape)
        self._cache = DeviceCache()
        self._backends = VerifiedBackends("CT", [geometry.shape, geometry.sinogram_shape])

    def apply_forward(self, images: Tensor) -> Tensor:
        backend = self._backends.select_backend(images, self._apply_forward_and_adjoint)
        return self._project_images(backend, images)

    def apply_adjoint(self, sinograms: Tensor) -> Tensor:
        backend = self._backends.select_backend(sinograms, self._apply_forward_and_adjoint)
        return self._backproject_sinograms(backend, sinograms)

    def _apply_forward_and_adjoint(
        self, backend: Backend | None, images: Tensor, sinograms: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._project_images(backend, images), self._backproject_sinograms(
            backend, sinograms
        )

    def _project_images(self, backend: Backend | None, images: Tensor) -> Tensor:
        shape = self.geometry.sinogram_shape
        if backend is None:
            return map_packed(self._project_packed, images, shape, self._step_count)
        if len(images) == 0:
            return images.new_zeros(0, *shape)
        values = promote_to_float32(images.detach())
        return backend.project_images(values, self._get_ray_tables(values), shape).to(images.dtype)

    def _backproject_sinograms(self, backend: Backend | None, sinograms: Tensor) -> Tensor:
        geometry = self.geometry
        if backend is None:
            return map_packed(self._backproject_packed, sinograms, geometry.shape, self._step_count)
        if len(sinograms) == 0:
            return sinograms.new_zeros(0, *geometry.shape)
        values = promote_to_float32(sinograms.detach())
        images = backend.backproject_sinograms(
            values,
            self._cache.get_tensor("views", partial(compute_view_coefficients, geometry), values),
            compute_footprint_size(geometry),
            self._get_ray_tables(values),
            geometry.shape,
        )
        return images.to(sinograms.dtype)

    def _get_ray_tables(self, reference_tensor: Tensor) -> RayTables:
        tables = (
            self._cache.get_tensor(name, partial(self._build_ray_table, name), reference_tensor)
            for name in RayTables._fields
        )
        return RayTables(*tables)

    def _build_ray_table(self, name: str) -> np.ndarray:
        """The attribute `name` of `RayTables`."""
        view_count, bin_count = self.geometry.sinogram_shape
        dtype = np.float64 if name == "step_length" else np.int64
        packed = np.zeros((view_count + 2, bin_count + 2), dtype)
        for sign, (rays, _, _) in zip((1, -1), self._ray_groups, strict=True):
            packed.flat[rays["cell"]] = {
                "intercept": rays["position"] - rays["start_line"] * rays["slope"],
                "slope": rays["slope"],
                "step_length": sign * rays["step_length"],
            }[name]
        return packed[1:-1, 1:-1].flatten()

    def _project_packed(
        self, image: np.ndarray, sinogram: np.ndarray, lanes: Lanes, parallel_for: ParallelFor
    ) -> None:
        def project_ray_range(group: _RayGroup, start: int, stop: int) -> None:
            rays = group.rays[start:stop]
            for band in _split_into_bands(image, group, 0, group.line_count):
                kernels.project_rays(image, sinogram, rays, group.strides, band, lanes)

        for group in self._ray_groups:
            parallel_for(partial(project_ray_range, group), len(group.rays))

    def _backproject_packed(
        self, sinogram: np.ndarray, image: np.ndarray, lanes: Lanes, parallel_for: ParallelFor
    ) -> None:
        # Threads take disjoint lines, so there is no data race and the order of sums is fixed.
        def backproject_line_range(group: _RayGroup, start: int, stop: int) -> None:
            for band in _split_into_bands(image, group, start, stop):
                kernels.project_rays_adjoint(
                    image, sinogram, group.rays, group.strides, band, lanes
                )

        for group in self._ray_groups:
            parallel_for(partial(backproject_line_range, group), group.line_count)


def _split_into_bands(
    image: np.ndarray, group: _RayGroup, start: int, stop: int
) -> list[tuple[int, int]]:
    """The unpadded lines ``range(start, stop)`` as (start, stop) bands of the packed `image`."""
    band_size = max(MIN_BAND_LINES, BAND_BYTES * group.line_count // image.nbytes)
    return [(line + 1, min(line + band_size, stop) + 1) for line in range(start, stop, band_size)]


def _trace_rays(geometry: Geometry) -> list[_RayGroup]:
    """The rays that intersect the image: the steep ones, and then the others."""
    height, width = geometry.shape
    cos, sin = np.cos(geometry.angles)[:, None], np.sin(geometry.angles)[:, None]
    bin_positions = geometry.bin_positions
    fan_tangents = geometry.divergence * bin_positions
    # A point on each ray, and the ray's direction, in rows and columns of the packed image.
    row = (height + 1) / 2 - bin_positions * sin
    column = (width + 1) / 2 + bin_positions * cos
    row_step = -cos - fan_tangents * sin
    column_step = -sin + fan_tangents * cos
    view_starts = np.arange(1, len(cos) + 1)[:, None] * (geometry.bin_count + 2)
    cells = view_starts + 1 + np.arange(geometry.bin_count)
    is_steep = np.abs(row_step) >= np.abs(column_step)

    groups = []
    for mask, line, position, line_step, position_step, (line_count, line_size), strides in (
        (is_steep, row, column, row_step, column_step, (height, width), (width + 2, 1)),
        (~is_steep, column, row, column_step, row_step, (width, height), (1, width + 2)),
    ):
        slope = position_step[mask] / line_step[mask]
        rays = _clip_rays(position[mask] - slope * line[mask], slope, line_count, line_size)
        rays["step_length"] = geometry.pixel_size * np.hypot(1, slope)
        rays["cell"] = cells[mask]
        groups.append(_RayGroup(rays[rays["start_line"] < rays["stop_line"]], line_count, strides))
    return groups


def _clip_rays(
    intercept: np.ndarray, slope: np.ndarray, line_count: int, line_size: int
) -> np.ndarray:
    """Rays on the lines k in 1..line_count where 0 <= intercept + slope k < line_size + 1."""
    # A ray outside this range misses the image, and clipping it prevents integer overflow.
    intercept = intercept.clip(-line_count - 1, line_size + line_count + 2)
    fixed_intercept = np.rint(intercept * FIXED_POINT_ONE).astype(np.int64)
    fixed_slope = np.rint(slope * FIXED_POINT_ONE).astype(np.int64)
    max_position = (line_size + 1) * FIXED_POINT_ONE - 1
    # Rays of negative slope are mirrored, so that all enter at 0 and exit at max_position.
    mirrored_intercept = np.where(fixed_slope < 0, max_position - fixed_intercept, fixed_intercept)
    mirrored_slope = np.maximum(np.abs(fixed_slope), 1)
    start_line = (-(mirrored_intercept // mirrored_slope)).clip(1, line_count + 1)
    last_line = ((max_position - mirrored_intercept) // mirrored_slope).clip(0, line_count)
    position = fixed_intercept + start_line * fixed_slope

    rays = np.zeros(len(slope), _RAY_DTYPE)
    rays["position"] = position
    rays["slope"] = fixed_slope
    rays["start_line"] = start_line
    rays["stop_line"] = np.where((position >= 0) & (position <= max_position), last_line + 1, 0)
    return rays
