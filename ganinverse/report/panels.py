"""Drawing of one field or one set of readings on a matplotlib `Axes`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from torch import Tensor

from ..exports.coordinates import (
    compute_pixel_centers,
    compute_pixel_edges,
    has_sensor_axis,
    to_measurement_layout,
)
from ..geometry import Layout
from .color_scale import ColorScale
from .figures import add_colorbar, set_domain_labels, set_index_labels, set_pixel_labels

MAX_MARKED_SENSORS = 400
#: A domain with a larger aspect ratio is stretched, so that its field remains visible.
MAX_ASPECT_RATIO = 8


def compute_row_height(
    field: Tensor, layout: Layout, panel_width: float, margin: float = 0.8
) -> float:
    """The height of a row of images of `field`. All lengths are in inches."""
    aspect_ratio = _compute_aspect_ratio(layout, field.squeeze().shape)
    return margin + panel_width * min(max(aspect_ratio, 0.5), 1.4)


def draw_image(axes: Axes, field: Tensor, scale: ColorScale, layout: Layout) -> ScalarMappable:
    """Draw `field` with the layout's origin: over its extent, or by index if it has none."""
    image = field.squeeze().numpy()
    x, y = compute_pixel_edges(layout, image.shape)
    aspect_ratio = _compute_aspect_ratio(layout, image.shape)
    return axes.imshow(
        image,
        origin=layout.origin,
        extent=(x[0], x[-1], y.min(), y.max()) if layout.extent else None,
        aspect="equal" if 1 / MAX_ASPECT_RATIO <= aspect_ratio <= MAX_ASPECT_RATIO else "auto",
        interpolation="nearest",
        **scale.to_keywords(),
    )


def draw_field(
    axes: Axes, field: Tensor, title: str, scale: ColorScale, layout: Layout, length_unit: str = ""
) -> None:
    """Draw `field` as an image with axis labels and a colorbar."""
    add_colorbar(axes, draw_image(axes, field, scale, layout), scale)
    if layout.extent:
        set_domain_labels(axes, title, length_unit)
    else:
        set_pixel_labels(axes, title)


def mark_pixel(axes: Axes, pixel: Sequence[int], shape: Sequence[int], layout: Layout) -> None:
    """Draw a cross on the (row, column) `pixel` of an image of `shape`."""
    x, y = compute_pixel_centers(layout, shape)
    row, column = pixel
    axes.plot(x[column], y[row] if layout.extent else row % shape[0], "+", color="cyan")


def draw_mask_contour(axes: Axes, mask: Tensor, layout: Layout) -> None:
    """Draw the boundary of `mask` over the image on `axes`."""
    if mask.any() and not mask.all():
        extent = axes.images[0].get_extent()
        values = mask.squeeze().float().numpy()
        axes.contour(values, [0.5], origin=layout.origin, extent=extent, linewidths=1, colors="k")


def draw_mask_hatching(axes: Axes, mask: Tensor, layout: Layout) -> None:
    """Hatch `mask` over the image on `axes`."""
    if mask.any():
        extent = axes.images[0].get_extent()
        values = mask.squeeze().float().numpy()
        region = axes.contourf(
            values, [0.5, 1.5], origin=layout.origin, extent=extent, colors="none", hatches=["///"]
        )
        region.set(edgecolor="0.65", linewidth=0, hatch_linewidth=0.4)


def mark_sensors(axes: Axes, readings: Tensor, layout: Layout) -> None:
    """Draw a dot for each sensor, or a cross if all of its `readings` are NaN."""
    sensors = layout.sensors
    if sensors is None or layout.extent is None or len(sensors) > MAX_MARKED_SENSORS:
        return
    is_missing = torch.zeros(len(sensors), dtype=torch.bool)
    if has_sensor_axis(layout, readings.shape):
        is_missing = readings.reshape(-1, len(sensors)).isnan().all(0)
    for mask, marker, marker_size in ((~is_missing, "o", 7), (is_missing, "X", 26)):
        x, y = sensors[mask].numpy().T
        axes.scatter(x, y, marker_size, "white", marker=marker, edgecolors="black", linewidths=0.4)


def draw_readings(
    axes: Axes,
    readings: Tensor,
    title: str,
    scale: ColorScale,
    layout: Layout,
    length_unit: str = "",
) -> None:
    """Draw `readings` at their coordinates if `layout` gives them, and otherwise by index."""
    if layout.sensors is not None and has_sensor_axis(layout, (readings.numel(),)):
        _draw_at_sensors(axes, readings.flatten().numpy(), layout.sensors.numpy(), scale, layout)
        set_domain_labels(axes, title, length_unit)
        return
    if layout.mask is not None:
        full_measurement = torch.full(layout.mask.shape, math.nan, dtype=readings.dtype)
        readings = full_measurement.masked_scatter(layout.mask, readings)
    readings = readings.squeeze()
    if readings.ndim == 2 and layout.gridded_output:
        draw_field(axes, readings, title, scale, to_measurement_layout(layout), length_unit)
    elif readings.ndim >= 2:
        # Load cases are concatenated horizontally; a sinogram has one row for each view.
        image = axes.imshow(
            readings.movedim(-2, 0).flatten(1).numpy(),
            origin=layout.origin,
            aspect="auto",
            interpolation="nearest",
            **scale.to_keywords(),
        )
        add_colorbar(axes, image, scale)
        set_pixel_labels(axes, title, "column" if readings.ndim == 2 else "column, case after case")
    else:
        _draw_by_index(axes, np.atleast_1d(readings.numpy()), scale)
        set_index_labels(axes, title, "reading", scale.label)


def _draw_at_sensors(
    axes: Axes, values: np.ndarray, sensors: np.ndarray, scale: ColorScale, layout: Layout
) -> None:
    is_finite = np.isfinite(values)
    marker_size = min(60, 5000 / len(values))
    x, y = sensors[is_finite].T
    markers = axes.scatter(
        x,
        y,
        marker_size,
        values[is_finite],
        edgecolors="0.3",
        linewidths=0.3,
        clip_on=False,
        **scale.to_keywords(),
    )
    x, y = sensors[~is_finite].T
    axes.scatter(
        x, y, marker_size / 2, "0.3", marker="x", linewidths=1, clip_on=False, in_layout=False
    )
    if layout.extent:
        axes.set(xlim=layout.extent[:2], ylim=layout.extent[2:], aspect="equal")
    else:
        axes.set_aspect("equal", adjustable="datalim")
    add_colorbar(axes, markers, scale)


def _draw_by_index(axes: Axes, values: np.ndarray, scale: ColorScale) -> None:
    axes.plot(values, ".")
    missing_indices = np.flatnonzero(np.isnan(values))
    relative_heights = np.full(len(missing_indices), 0.03)
    axes.plot(missing_indices, relative_heights, "x", c="0.3", transform=axes.get_xaxis_transform())
    axes.update_datalim([(0, scale.low), (len(values) - 1, scale.high)])
    axes.margins(y=0.1)
    if scale.low == -scale.high:
        axes.axhline(0, color="0.6", linewidth=0.8)


def _compute_aspect_ratio(layout: Layout, shape: Sequence[int]) -> float:
    """The height of an image of `shape` divided by its width."""
    x, y = compute_pixel_edges(layout, shape)
    return float(np.ptp(y) / np.ptp(x))
