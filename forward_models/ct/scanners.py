"""The parallel-beam and fan-beam forward models."""

import math
import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..autodiff.linear import apply_linear_map
from ..base import ForwardModel, Origin
from ..validation import (
    as_constant_tensor,
    as_tensor,
    validate_finite,
    validate_grid_shape,
    validate_integer,
    validate_positive,
)
from .fbp import FilteredBackProjection
from .geometry import Geometry
from .projector import Projector
from .redundancy import count_covered_bins, is_truncated_by_offset

MAX_SIDE = 4096
MAX_DETECTORS = 2**15
MAX_RAYS = 2**25
# One turn in radians, with a margin for a value that was rounded up, such as 6.29.
_FULL_TURN = 2 * math.pi + 0.01
# Longer scans in radians are recognized by a span of exactly this many half turns. The range is
# short because whole numbers of degrees come close to larger multiples: 355 is 113 pi.
_HALF_TURN_COUNTS = np.arange(3, 9)


class Scanner(ForwardModel):
    """Line integrals of ``(batch, H, W)`` images, as ``(batch, angles, detectors)`` sinograms."""

    linear = True
    cell_centred = True
    origin: Origin = "upper"

    # A saved sampler's network takes `fbp` as its input, so it needs the weights it was trained on.
    legacy_arguments: ClassVar[dict[str, Any]] = {
        "allow_narrow_scan": True,
        "offset_weighting": False,
    }

    def __init__(self, geometry: Geometry, offset_weighting: bool) -> None:
        super().__init__()
        height, width = self.input_shape = geometry.shape
        view_count, bin_count = self.output_shape = geometry.sinogram_shape
        if view_count * bin_count > MAX_RAYS:
            raise ValueError(
                f"A scan may have at most {MAX_RAYS:,} rays but {view_count:,} angles and "
                f"{bin_count:,} detectors make more. Bin the detector or leave out views."
            )
        covered_bin_count = count_covered_bins(geometry) if offset_weighting else bin_count
        if covered_bin_count * geometry.bin_spacing < max(height, width) - 1:
            warnings.warn(
                f"The detector spans {covered_bin_count * geometry.bin_spacing:.4g} pixels of an "
                f"image of shape {geometry.shape}, so views are cropped. If the scanner's are not, "
                "check detectors and the lengths.",
                stacklevel=3,
            )
        right = geometry.pixel_size * width / 2
        top = geometry.pixel_size * height / 2
        self.extent = (-right, right, -top, top)
        self._projector = Projector(geometry)
        self._fbp = FilteredBackProjection(geometry, offset_weighting)
        self._drop_argument("allow_narrow_scan")
        if not (offset_weighting and is_truncated_by_offset(geometry)):
            self._drop_argument("offset_weighting")

    @property
    def angles_deg(self) -> Tensor:
        """The angle of each view, in degrees."""
        return torch.from_numpy(np.rad2deg(self._projector.geometry.angles))

    def evaluate(self, fields: Tensor) -> Tensor:
        return apply_linear_map(
            fields, self._projector.apply_forward, self._projector.apply_adjoint
        )

    def adjoint(self, sinogram: Tensor | ArrayLike) -> Tensor:
        """The exact transpose of the model, for one sinogram or a batch; differentiable."""
        sinograms, batch_shape = self._as_batch(sinogram)
        images = apply_linear_map(
            sinograms, self._projector.apply_adjoint, self._projector.apply_forward
        )
        return images.reshape(*batch_shape, *self.input_shape)

    def fbp(self, sinogram: Tensor | ArrayLike, *, window: str = "ramp") -> Tensor:
        """The filtered back-projection of one sinogram or a batch, in the image's units; detached.

        Angles may be uneven, unsorted or repeated, and may span any arc. Directions that were not
        scanned count as zero. The object must fit on the detector in every view or, in a scan of
        a full turn with `center_offset`, on the detector's longer side.

        Args:
            window: "ramp" is sharpest; "shepp-logan" passes less noise, and "hann" the least.
        """
        sinograms, batch_shape = self._as_batch(sinogram)
        return self._fbp(sinograms, window).reshape(*batch_shape, *self.input_shape)

    def _as_batch(self, sinogram: Tensor | ArrayLike) -> tuple[Tensor, tuple[int, ...]]:
        values = as_tensor(sinogram)
        if values.ndim > 3 or values.shape[-2:] != self.output_shape:
            raise ValueError(
                f"Expected a sinogram of shape (angles, detectors) = {self.output_shape}, or a "
                f"batch of them, but got {tuple(values.shape)}. If it has one column for each "
                "angle, transpose it."
            )
        return (values if values.ndim == 3 else values[None]), values.shape[:-2]


class Radon(Scanner):
    """Parallel-beam CT: ``(batch, H, W)`` to ``(batch, angles, detectors)``, in pixel units.

    Row 0 is the top: pixel (i, j) lies at x = j - (W-1)/2, y = (H-1)/2 - i. At angle a, bin b
    holds the integral along the line x cos a + y sin a = b - (detectors-1)/2 - center_offset.

    Args:
        shape: (H, W) in pixels, each at most 4,096.
        angles_deg: The angle of each view, in degrees.
        detectors: The number of bins, each one pixel wide. By default they cover the diagonal.
        center_offset: From the detector's center to the projected rotation axis, in bins.
        allow_narrow_scan: Accept angles that look like radians, and read them as degrees.
        offset_weighting: Whether `fbp` weights the rays that an offset detector measures only
            once. Without it, the object must fit on the detector's shorter side.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        *,
        angles_deg: Tensor | ArrayLike,
        detectors: int | None = None,
        center_offset: float = 0.0,
        allow_narrow_scan: bool = False,
        offset_weighting: bool = True,
    ) -> None:
        shape = _validate_image_shape(shape)
        offset = validate_finite(center_offset, "center_offset")
        if detectors is None:
            detectors = math.ceil(math.hypot(*shape)) + 2 * math.ceil(abs(offset))
        angles = _to_radians(angles_deg, allow_narrow_scan)
        super().__init__(
            Geometry(shape, angles, *_resolve_detector(detectors, offset)), offset_weighting
        )


class FanBeam(Scanner):
    """Fan-beam CT with a flat detector: ``(batch, H, W)`` to ``(batch, angles, detectors)``.

    Pixel (i, j) lies at x = (j - (W-1)/2) pixel_size, y = ((H-1)/2 - i) pixel_size. At angle t the
    source is at source_origin (sin t, -cos t), and bin b is at
    (source_detector - source_origin) (-sin t, cos t) + u (cos t, sin t), where
    u = (b - (detectors-1)/2 - center_offset) detector_size. All lengths share one unit, which is
    also that of the line integrals.

    Args:
        shape: (H, W) in pixels, each at most 4,096.
        angles_deg: The angle of each view, in degrees.
        detector_size: The width of one bin.
        source_origin: The distance from the source to the rotation axis.
        source_detector: The distance from the source to the detector.
        center_offset: From the detector's center to the projected rotation axis, in bins.
        allow_narrow_scan: Accept angles that look like radians, and read them as degrees.
        offset_weighting: Whether `fbp` weights the rays that an offset detector measures only
            once. Without it, the object must fit on the detector's shorter side.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        *,
        angles_deg: Tensor | ArrayLike,
        detectors: int,
        pixel_size: float,
        detector_size: float,
        source_origin: float,
        source_detector: float,
        center_offset: float = 0.0,
        allow_narrow_scan: bool = False,
        offset_weighting: bool = True,
    ) -> None:
        shape = _validate_image_shape(shape)
        pixel_size = validate_positive(pixel_size, "pixel_size")
        detector_size = validate_positive(detector_size, "detector_size")
        source_origin = validate_positive(source_origin, "source_origin")
        source_detector = validate_positive(source_detector, "source_detector")
        radius = pixel_size * math.hypot(*shape) / 2
        if source_origin <= radius:
            raise ValueError(
                f"The source must stay outside the image, over {radius:.4g} from the axis, but "
                f"source_origin is {source_origin:g}. Give all lengths in one unit."
            )
        if source_detector < source_origin:
            raise ValueError(
                f"source_detector must be at least source_origin, {source_origin:g}, but got "
                f"{source_detector:g}. Measure it from the source, not from the axis."
            )
        super().__init__(
            Geometry(
                shape,
                _to_radians(angles_deg, allow_narrow_scan),
                *_resolve_detector(detectors, validate_finite(center_offset, "center_offset")),
                bin_spacing=detector_size / pixel_size * source_origin / source_detector,
                divergence=pixel_size / source_origin,
                pixel_size=pixel_size,
            ),
            offset_weighting,
        )


def _validate_image_shape(shape: tuple[int, int]) -> tuple[int, int]:
    shape = validate_grid_shape(shape, limit=MAX_SIDE**2)
    validate_integer(max(shape), "The longer side of shape", limit=MAX_SIDE)
    return shape


def _resolve_detector(detectors: int, offset: float) -> tuple[int, float]:
    """`Geometry.bin_count` and `Geometry.axis_bin`."""
    bin_count = validate_integer(detectors, "detectors", limit=MAX_DETECTORS)
    return bin_count, (bin_count - 1) / 2 + offset


def _to_radians(angles_deg: Tensor | ArrayLike, allow_narrow_scan: bool) -> np.ndarray:
    angles = np.atleast_1d(as_constant_tensor(angles_deg, "angles_deg").double().numpy())
    if angles.ndim != 1 or len(angles) == 0 or not np.isfinite(angles).all():
        raise ValueError(
            "angles_deg must list one finite angle for each view, such as "
            f"numpy.arange(0, 180, 2), but got shape {angles.shape} with "
            f"{np.count_nonzero(~np.isfinite(angles))} NaN or Inf."
        )
    if not allow_narrow_scan and _is_likely_radians(angles):
        raise ValueError(
            f"angles_deg runs from {angles.min():.3g} to {angles.max():.3g}, which looks like "
            "radians. Convert it with numpy.rad2deg. If the scan really spans only "
            f"{np.ptp(angles):.3g} degrees, pass allow_narrow_scan=True."
        )
    return np.deg2rad(angles)


def _is_likely_radians(angles: np.ndarray) -> bool:
    """Whether `angles` fit a scan in radians: up to one turn, or a whole number of half turns."""
    span = np.ptp(angles)
    magnitude = np.abs(angles).max()
    if span == 0:
        return False
    if magnitude < _FULL_TURN or (span < _FULL_TURN and magnitude < 2 * _FULL_TURN):
        return True
    # With and without the end point of an evenly spaced scan.
    spans = np.array([[span], [span * len(angles) / (len(angles) - 1)]])
    return bool(np.isclose(spans, math.pi * _HALF_TURN_COUNTS, rtol=1e-6, atol=0).any())
