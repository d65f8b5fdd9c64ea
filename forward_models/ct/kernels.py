"""The compiled CPU kernels of CT, which process one image in each SIMD lane.

A packed array has the shape ``(rows + 2, columns + 2, lanes)``. Its border of zeros removes the
edge cases from the loops. The images are interleaved, so that the geometry of a step is computed
once and applied to all of them by one vector instruction. A cell is a flat index into the first two
axes.
"""

import numpy as np

from ..backends.simd import Lanes, as_vector_pointer, compile_kernel, register_subroutine

# Positions along a line are fixed-point integers in units of 2^-48 pixel. Their sums are exact, so
# the projection and its adjoint use the same weights and no ray drifts out of bounds.
FRACTION_BITS = 48
FIXED_POINT_ONE = 1 << FRACTION_BITS


@compile_kernel
def pack_images(images: np.ndarray, packed: np.ndarray, lanes: Lanes) -> None:
    """Copy ``(n, rows, columns)`` `images` into the first n lanes of `packed`."""
    values = packed.reshape(-1)
    image_count, height, width = images.shape
    for row in range(height):
        for lane in range(image_count):
            start = ((row + 1) * (width + 2) + 1) * len(lanes) + lane
            for column in range(width):
                values[np.uintp(start + column * len(lanes))] = images[lane, row, column]


@compile_kernel
def unpack_images(packed: np.ndarray, images: np.ndarray, lanes: Lanes) -> None:
    """The inverse of `pack_images`."""
    values = packed.reshape(-1)
    image_count, height, width = images.shape
    for row in range(height):
        for lane in range(image_count):
            start = ((row + 1) * (width + 2) + 1) * len(lanes) + lane
            for column in range(width):
                images[lane, row, column] = values[np.uintp(start + column * len(lanes))]


@register_subroutine
def _get_fraction(position: int, reference_array: np.ndarray) -> float:
    """The fractional part of the fixed-point `position`, in the dtype of `reference_array`."""
    fraction = reference_array.dtype.type(position & (FIXED_POINT_ONE - 1))
    return fraction * reference_array.dtype.type(1 / FIXED_POINT_ONE)


@compile_kernel
def project_rays(
    image: np.ndarray,
    sinogram: np.ndarray,
    rays: np.ndarray,
    strides: tuple[int, int],
    band: tuple[int, int],
    lanes: Lanes,
) -> None:
    """Add to `sinogram` each ray's integral over the image lines in ``range(*band)``."""
    line_stride, pixel_stride = strides
    pixels = as_vector_pointer(image, lanes)
    bins = as_vector_pointer(sinogram, lanes)
    for ray in rays:
        start_line = max(ray.start_line, band[0])
        stop_line = min(ray.stop_line, band[1])
        if start_line >= stop_line:
            continue
        slope = ray.slope
        line_offset = start_line * line_stride
        position = ray.position + (start_line - ray.start_line) * slope
        total = pixels[0]  # Cell 0 is on the border, so it is zero.
        for _ in range(stop_line - start_line):
            cell = line_offset + (position >> FRACTION_BITS) * pixel_stride
            lower = pixels[cell]
            upper = pixels[cell + pixel_stride]
            # The parentheses keep the multiplication out of the loop-carried dependency.
            total = total + (lower + (upper - lower) * _get_fraction(position, image))
            position += slope
            line_offset += line_stride
        bins[ray.cell] = bins[ray.cell] + total * ray.step_length


@compile_kernel
def project_rays_adjoint(
    image: np.ndarray,
    sinogram: np.ndarray,
    rays: np.ndarray,
    strides: tuple[int, int],
    band: tuple[int, int],
    lanes: Lanes,
) -> None:
    """Add the transpose of `project_rays` to the image lines in ``range(*band)``."""
    line_stride, pixel_stride = strides
    pixels = as_vector_pointer(image, lanes)
    bins = as_vector_pointer(sinogram, lanes)
    for ray in rays:
        start_line = max(ray.start_line, band[0])
        stop_line = min(ray.stop_line, band[1])
        if start_line >= stop_line:
            continue
        slope = ray.slope
        line_offset = start_line * line_stride
        position = ray.position + (start_line - ray.start_line) * slope
        value = bins[ray.cell] * ray.step_length
        for _ in range(stop_line - start_line):
            cell = line_offset + (position >> FRACTION_BITS) * pixel_stride
            upper_value = value * _get_fraction(position, image)
            pixels[cell] = pixels[cell] + (value - upper_value)
            pixels[cell + pixel_stride] = pixels[cell + pixel_stride] + upper_value
            position += slope
            line_offset += line_stride


@compile_kernel
def backproject_views(
    image: np.ndarray,
    sinogram: np.ndarray,
    angles: np.ndarray,
    detector: tuple[float, float, float],
    band: tuple[int, int],
    lanes: Lanes,
) -> None:
    """Add the pixel-driven backprojection of `sinogram` to the image rows in ``range(*band)``.

    Each view is interpolated linearly at the pixel's detector position, and multiplied by the
    square of the pixel's magnification relative to the rotation axis. `detector` is
    (axis_bin, bin_spacing, divergence) of `Geometry`.
    """
    axis_bin, bin_spacing, divergence = detector
    height, width, _ = image.shape
    bin_count = sinogram.shape[1]
    pixels = as_vector_pointer(image, lanes)
    bins = as_vector_pointer(sinogram, lanes)
    cosines = np.cos(angles)
    sines = np.sin(angles)
    positions = np.empty(width)
    weights = np.empty(width)
    for row in range(band[0], band[1]):
        y = (height - 1) / 2 - row
        for view in range(len(angles)):
            cos, sin = cosines[view], sines[view]
            # This loop is separate so that its divisions are vectorized.
            for column in range(width):
                x = column - (width - 1) / 2
                magnification = 1 / (1 + divergence * (y * cos - x * sin))
                offset = (x * cos + y * sin) * magnification * (1 / bin_spacing)
                positions[column] = 1 + axis_bin + offset
                weights[column] = magnification * magnification
            for column in range(1, width - 1):
                position = positions[column]
                if 0 <= position < bin_count - 1:
                    cell = (view + 1) * bin_count + int(position)
                    pixel = row * width + column
                    lower = bins[cell]
                    increment = (bins[cell + 1] - lower) * (position - int(position))
                    pixels[pixel] = pixels[pixel] + (lower + increment) * weights[column]
