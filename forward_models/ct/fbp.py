"""Filtered backprojection (FBP)."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from ..backends.device_cache import DeviceCache
from ..backends.simd import Lanes
from ..backends.sparse_product import promote_to_float32
from . import kernels
from .dispatch import Backend, VerifiedBackends
from .geometry import Geometry
from .packing import ParallelFor, map_packed
from .redundancy import compute_ray_weights
from .tables import compute_view_coefficients
from .tuning import MAX_FILTER_VALUES

# Each window is a function of the frequency in cycles per bin.
WINDOWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ramp": np.ones_like,
    "shepp-logan": np.sinc,
    "hann": lambda frequency: np.cos(np.pi * frequency) ** 2,
}
# Chunks are multiples of this many rows, which fill a float32 SIMD vector.
_CHUNK_MULTIPLE = 16


class FilteredBackProjection:
    """Reconstructs ``(n, H, W)`` images from ``(n, views, bins)`` sinograms."""

    def __init__(self, geometry: Geometry, offset_weighting: bool) -> None:
        self._geometry = geometry
        self._compute_weights = partial(compute_ray_weights, geometry, offset_weighting)
        # A filtered view is nonzero outside the detector, and the image's corners project there.
        self._padding = _compute_padding(geometry)
        self._padded_geometry = replace(
            geometry,
            bin_count=geometry.bin_count + 2 * self._padding,
            axis_bin=geometry.axis_bin + self._padding,
        )
        self._fft_length = next_fast_len(2 * self._padded_geometry.bin_count, real=True)
        self._cache = DeviceCache()
        self._backends = VerifiedBackends("fbp", [self._padded_geometry.sinogram_shape])

    def __call__(self, sinograms: Tensor, window: str) -> Tensor:
        if window not in WINDOWS:
            raise ValueError(f"window must be one of {', '.join(WINDOWS)} but got {window!r}.")
        if len(sinograms) == 0:
            return sinograms.new_zeros(0, *self._geometry.shape)
        max_rows = MAX_FILTER_VALUES // (len(self._geometry.angles) * self._fft_length)
        chunk_size = _CHUNK_MULTIPLE * max(1, max_rows // _CHUNK_MULTIPLE)
        images = []
        for chunk in sinograms.detach().split(chunk_size):
            views = self._filter_views(promote_to_float32(chunk), window)
            images.append(self._backproject_views(views).to(sinograms.dtype))
        return torch.cat(images)

    def _filter_views(self, sinograms: Tensor, window: str) -> Tensor:
        weights = self._cache.get_tensor("weights", self._compute_weights, sinograms)
        response = self._cache.get_tensor(
            window, partial(self._compute_response, window), sinograms
        )
        padded = torch.nn.functional.pad(sinograms * weights, (self._padding, 0))
        spectra = torch.fft.rfft(padded, self._fft_length) * response
        return torch.fft.irfft(spectra, self._fft_length)[..., : self._padded_geometry.bin_count]

    def _compute_response(self, window: str) -> np.ndarray:
        """The frequency response of the ramp filter with `window`, in the image's units."""
        frequencies = np.fft.rfftfreq(self._fft_length)
        response = _compute_ramp_response(self._fft_length) * WINDOWS[window](frequencies)
        return response / (self._geometry.bin_spacing * self._geometry.pixel_size)

    def _backproject_views(self, views: Tensor) -> Tensor:
        backend = self._backends.select_backend(
            views, lambda candidate, test_views: [self._apply_backend(candidate, test_views)]
        )
        return self._apply_backend(backend, views)

    def _apply_backend(self, backend: Backend | None, views: Tensor) -> Tensor:
        geometry = self._padded_geometry
        if backend is None:
            step_count = len(geometry.angles) * math.prod(geometry.shape)
            return map_packed(self._backproject_packed, views, geometry.shape, step_count)
        coefficients = self._cache.get_tensor(
            "views", partial(compute_view_coefficients, geometry), views
        )
        tap_count = min(2, geometry.bin_count)
        return backend.backproject_sinograms(views, coefficients, tap_count, None, geometry.shape)

    def _backproject_packed(
        self, views: np.ndarray, image: np.ndarray, lanes: Lanes, parallel_for: ParallelFor
    ) -> None:
        geometry = self._padded_geometry
        detector = (geometry.axis_bin, geometry.bin_spacing, geometry.divergence)

        def backproject_row_range(start: int, stop: int) -> None:
            band = (start + 1, stop + 1)
            kernels.backproject_views(image, views, geometry.angles, detector, band, lanes)

        parallel_for(backproject_row_range, geometry.shape[0])


def _compute_padding(geometry: Geometry) -> int:
    """The number of bins to add on each side, so that the detector covers the whole image."""
    covered_radius = min(geometry.axis_bin, geometry.bin_count - 1 - geometry.axis_bin)
    missing_count = math.ceil(geometry.projected_radius - covered_radius)
    # Beyond two detector widths, the filter's tail is negligible.
    return min(max(missing_count, 0), 2 * geometry.bin_count)


def _compute_ramp_response(fft_length: int) -> np.ndarray:
    """The DFT of the band-limited ramp's impulse response. Sampling |f| would bias the mean."""
    distance = np.minimum(np.arange(fft_length), fft_length - np.arange(fft_length))
    impulse_response = -(distance % 2) / (np.pi * np.maximum(distance, 1)) ** 2
    impulse_response[0] = 0.25
    return np.fft.rfft(impulse_response).real
