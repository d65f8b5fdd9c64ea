"""Creation of figures, and their titles, axis labels and colorbars."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from .color_scale import ColorScale

#: In inches. Printed on A4 or letter paper, a figure is scaled to four fifths of this.
FIGURE_WIDTH = 9.0
#: Text properties for user input, in which "$" and "_" must not be parsed as mathtext.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def create_figure(
    panel_count: int, column_count: int, row_height: float = 2.7
) -> tuple[Figure, list[Axes]]:
    """Create a grid of panels, each `row_height` inches high.

    The figure is not registered with pyplot, so no window opens and no state is shared.
    """
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(
        figsize=(FIGURE_WIDTH, row_count * row_height),
        layout=ConstrainedLayoutEngine(w_pad=0.06, h_pad=0.06),
    )
    all_axes = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    for axes in all_axes:
        axes.tick_params(labelsize=9)
    return figure, all_axes


def set_labels(axes: Axes, title: str = "", x_label: str = "", y_label: str = "") -> None:
    axes.set_title(title, fontsize=11, **LITERAL_TEXT)
    axes.set_xlabel(_wrap_label(x_label), fontsize=9, **LITERAL_TEXT)
    axes.set_ylabel(_wrap_label(y_label), fontsize=9, **LITERAL_TEXT)


def set_index_labels(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    """`set_labels` for an x axis of indices, which gets integer ticks."""
    set_labels(axes, title, x_label, y_label)
    axes.xaxis.set_major_locator(_create_integer_locator())


def set_pixel_labels(axes: Axes, title: str, x_label: str = "column") -> None:
    """Label an image whose axes are column and row indices."""
    set_index_labels(axes, title, x_label, "row")
    axes.yaxis.set_major_locator(_create_integer_locator())


def set_domain_labels(axes: Axes, title: str, length_unit: str) -> None:
    """Label a panel whose axes are the domain's coordinates x and y."""
    set_labels(axes, title, *(f"{name}, {length_unit}" if length_unit else name for name in "xy"))
    axes.locator_params(nbins=4, steps=[1, 2, 5, 10], min_n_ticks=3)


def add_colorbar(axes: Axes, mappable: ScalarMappable, scale: ColorScale) -> None:
    """Add a colorbar with the height of `axes`, on its right."""
    colorbar = axes.figure.colorbar(mappable, cax=axes.inset_axes((1.05, 0, 0.05, 1)))
    format_colorbar(colorbar, scale)


def format_colorbar(colorbar: Colorbar, scale: ColorScale) -> None:
    colorbar.set_label(_wrap_label(scale.label), fontsize=9, labelpad=7, **LITERAL_TEXT)
    colorbar.ax.tick_params(labelsize=9)
    # Left-aligned, a multiplier such as 1e-6 does not overlap the panel's title.
    colorbar.ax.yaxis.set_offset_position("left")
    colorbar.ax.yaxis.get_offset_text().set_fontsize(9)


def _create_integer_locator() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10])


def _wrap_label(text: str) -> str:
    """Wrap `text` to at most three lines, since a longer label would collapse its panel."""
    return textwrap.fill(text, 28, max_lines=3, placeholder="…")
