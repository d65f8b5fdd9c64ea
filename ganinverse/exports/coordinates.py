"""The coordinates of field entries and readings. Without an extent, the unit is one pixel."""

from collections.abc import Sequence

import numpy as np

from ..geometry import Layout


def compute_pixel_edges(layout: Layout, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The W + 1 values of x and H + 1 of y that bound the pixels, in the array's order."""
    row_count, column_count = shape
    left, right, bottom, top = layout.extent or (-0.5, column_count - 0.5, -0.5, row_count - 0.5)

    def compute_axis_edges(low: float, high: float, pixel_count: int) -> np.ndarray:
        # For nodal values the extent gives the outermost pixel centers, and not the edges.
        is_nodal = layout.extent is not None and not layout.cell_centred and pixel_count > 1
        margin = (high - low) / (pixel_count - 1) / 2 if is_nodal else 0
        return np.linspace(low - margin, high + margin, pixel_count + 1)

    x = compute_axis_edges(left, right, column_count)
    y = compute_axis_edges(bottom, top, row_count)
    return x, (y[::-1] if layout.origin == "upper" else y)


def compute_pixel_centers(layout: Layout, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The x of each column and the y of each row."""
    x, y = compute_pixel_edges(layout, shape)
    # Rounding keeps a node at 0.25 from being 0.24999999999999997, which a lookup would miss.
    return _round_coordinates((x[:-1] + x[1:]) / 2, x), _round_coordinates((y[:-1] + y[1:]) / 2, y)


def to_measurement_layout(layout: Layout) -> Layout:
    """The layout of a gridded measurement, which is nodal even if the field is cell-centered."""
    return Layout(layout.origin, layout.extent)


def has_sensor_axis(layout: Layout, shape: Sequence[int]) -> bool:
    """Whether the last axis of readings of `shape` has one entry for each sensor, in order."""
    sensors = layout.sensors
    mask = layout.mask
    is_single_case = mask is None or mask.numel() == mask.shape[-1]
    return sensors is not None and is_single_case and tuple(shape[-1:]) == (len(sensors),)


def _round_coordinates(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Round `values` to about 14 digits of the largest of `bounds`, and replace -0.0 by 0.0."""
    return values.round(13 - int(np.log10(np.abs(bounds).max() or 1))) + 0.0
