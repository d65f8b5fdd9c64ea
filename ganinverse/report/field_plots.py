"""Plots of the field. Each function returns a matplotlib `Figure` and opens no window."""

import textwrap
from collections.abc import Mapping

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..exports.arguments import Labels, as_labels, as_truth, validate_comparable, validate_posterior
from ..exports.statistics import DEFAULT_LEVEL
from ..geometry import FieldSpec, Layout
from ..posterior.result import Posterior
from ..runtime.chunking import subsample_evenly
from ..runtime.validation import Array, validate_integer
from .color_scale import ColorScale
from .estimates import OTHER_POSTERIOR_NAME, POSTERIOR_NAME, Estimate
from .figures import LITERAL_TEXT, create_figure, format_colorbar, set_index_labels
from .panels import compute_row_height, draw_field, draw_image, draw_mask_hatching, mark_sensors

MAX_PLOTTED_DRAWS = 64
#: A vector with more entries is drawn as a line, without markers.
MAX_MARKER_COUNT = 30
MEAN_TITLE = "Posterior mean"
STD_TITLE = "Posterior std"
# Markers and line styles differ as well as colors, for grayscale printing.
_MARKER_STYLES = {"Truth": "kx", MEAN_TITLE: "C0o", "MAP": "C1+"}
_LINE_STYLES = {"Truth": "k--", MEAN_TITLE: "C0-", "MAP": "C1:"}


def plot_posterior(
    posterior: Posterior,
    *,
    truth: Array = None,
    level: float = DEFAULT_LEVEL,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """Plot the truth, mean, MAP and interval bounds on one scale, and the std and the error.

    Args:
        truth: The true field, if it is known.
        level: The probability of the central credible interval.
        labels: Text for "field" and "measurement", and the unit of "length".
    """
    validate_posterior(posterior, "plot_posterior")
    true_field = as_truth(truth, posterior)
    user_labels = as_labels(labels)
    return plot_overview(posterior, posterior.interval(level), level, true_field, user_labels)


def plot_overview(
    posterior: Posterior,
    interval: tuple[Tensor, Tensor],
    level: float,
    truth: Tensor | None,
    labels: Labels,
) -> Figure:
    """`plot_posterior` for a known `interval`, which can cost three passes over the draws."""
    optional_fields = {"Truth": truth, MEAN_TITLE: posterior.mean, "MAP": posterior.map}
    fields = {title: field for title, field in optional_fields.items() if field is not None}
    interval_title = f"{100 * level:g}% interval"
    if not posterior.field_spec.is_image:
        return _plot_vector_overview(fields, posterior.std, interval, interval_title, labels.field)

    shared_scale = ColorScale.from_range(
        *fields.values(), *interval, label=labels.field, allow_log=True
    )
    bound_titles = (f"{interval_title}, lower", f"{interval_title}, upper")
    field_panels = [(title, field, shared_scale) for title, field in fields.items()]
    bound_panels = [
        (title, bound, shared_scale) for title, bound in zip(bound_titles, interval, strict=True)
    ]
    std_panel = (STD_TITLE, posterior.std, ColorScale.from_zero(posterior.std, label=labels.field))
    if truth is None:
        panels = [*field_panels, std_panel, *bound_panels]
    else:
        error = posterior.mean - truth
        error_panel = ("Mean minus truth", error, ColorScale.from_signed(error, labels.field))
        panels = [*field_panels[:2], error_panel, *bound_panels, std_panel, *field_panels[2:]]
    fit = posterior.diagnostics.fit
    bound_masks = {}
    if fit is not None and fit.is_at_bound is not None:
        bound_masks = dict(zip(bound_titles, fit.is_at_bound, strict=True))

    layout = posterior.layout
    figure, all_axes = _create_image_grid(len(panels), posterior.mean, layout)
    for axes, (title, field, scale) in zip(all_axes, panels, strict=True):
        draw_field(axes, field, title, scale, layout, labels.length)
        if title in (MEAN_TITLE, STD_TITLE):
            mark_sensors(axes, posterior.measurement, layout)
        if title in bound_masks:
            draw_mask_hatching(axes, bound_masks[title], layout)
    return figure


def _plot_vector_overview(
    fields: dict[str, Tensor],
    std: Tensor,
    interval: tuple[Tensor, Tensor],
    interval_title: str,
    label: str,
) -> Figure:
    figure, (value_axes, std_axes) = create_figure(2, 2, 3.3)
    entry_indices = range(std.numel())
    # An infinite bound is drawn to the edge of the axes.
    finite_range = ColorScale.from_range(*fields.values(), *interval, label=label)
    margin = 0.1 * (finite_range.high - finite_range.low)
    limits = finite_range.low - margin, finite_range.high + margin
    lower, upper = (bound.clamp(*limits).flatten().numpy() for bound in interval)
    if not all(bound.isfinite().all() for bound in interval):
        value_axes.set_ylim(limits)
    if std.numel() <= MAX_MARKER_COUNT:
        styles = _MARKER_STYLES
        value_axes.vlines(
            entry_indices, lower, upper, color="0.75", linewidth=5, label=interval_title, zorder=1
        )
    else:
        styles = _LINE_STYLES
        value_axes.fill_between(entry_indices, lower, upper, color="0.8", label=interval_title)
    for title, field in fields.items():
        zorder = 2 if title == MEAN_TITLE else 3
        value_axes.plot(field.flatten(), styles[title], ms=5, lw=1.2, label=title, zorder=zorder)
    figure.legend(loc="outside lower left", ncols=4, fontsize=9, frameon=False)
    std_axes.plot(std.flatten(), styles[MEAN_TITLE], markersize=5)
    std_axes.update_datalim([(0, 0)])
    std_axes.set_ylim(0, None)
    set_index_labels(value_axes, "Posterior", "entry", label)
    set_index_labels(std_axes, STD_TITLE, "entry", label)
    return figure


def plot_draws(
    posterior: Posterior, *, draws: int = 8, labels: Mapping[str, str] | None = None
) -> Figure:
    """Plot up to 64 draws on one scale. MCMC draws are evenly spaced, to span the chains."""
    validate_posterior(posterior, "plot_draws")
    label = as_labels(labels).field
    if validate_integer(draws, "draws") > MAX_PLOTTED_DRAWS:
        raise ValueError(f"plot_draws shows at most {MAX_PLOTTED_DRAWS} draws, not {draws:,}.")
    if posterior.log_density is None and draws <= len(posterior.draws.first):
        fields = posterior.draws.first[:draws]
    else:
        draw_indices = subsample_evenly(torch.arange(posterior.draws.count), draws)
        fields = posterior.draws.select_draws(draw_indices)
    if not posterior.field_spec.is_image:
        figure, (axes,) = create_figure(1, 1)
        style = _select_line_style(posterior.field_spec)
        axes.plot(fields.reshape(len(fields), -1).T, style, linewidth=0.8)
        set_index_labels(axes, "", "entry", label)
        return figure
    row_height = compute_row_height(posterior.mean, posterior.layout, 1.9, margin=0.12)
    figure, all_axes = create_figure(len(fields), min(4, len(fields)), row_height)
    scale = ColorScale.from_range(fields, label=label, allow_log=True)
    for axes, field in zip(all_axes, fields, strict=True):
        image = draw_image(axes, field, scale, posterior.layout)
        axes.set(xticks=[], yticks=[])
    format_colorbar(figure.colorbar(image, ax=all_axes, pad=0.02), scale)
    return figure


def plot_comparison(
    posterior: Posterior, other: Posterior, *, labels: Mapping[str, str] | None = None
) -> Figure:
    """Plot two posteriors for one measurement: the means on one scale, the stds on another."""
    validate_posterior(posterior, "plot_comparison")
    validate_comparable(posterior, other, "other")
    label, _, length_unit = as_labels(labels)
    if not posterior.field_spec.is_image:
        return _plot_vector_comparison(posterior, other, label)
    mean_scale = ColorScale.from_range(posterior.mean, other.mean, label=label, allow_log=True)
    std_scale = ColorScale.from_zero(posterior.std, other.std, label=label)
    panels = []
    for statistic, field, other_field, scale in (
        ("mean", posterior.mean, other.mean, mean_scale),
        ("std", posterior.std, other.std, std_scale),
    ):
        difference = field - other_field
        panels += [
            (f"{POSTERIOR_NAME}: {statistic}", field, scale),
            (f"{OTHER_POSTERIOR_NAME}: {statistic}", other_field, scale),
            ("This minus the other", difference, ColorScale.from_signed(difference, label)),
        ]
    figure, all_axes = _create_image_grid(len(panels), posterior.mean, posterior.layout)
    for axes, (title, field, scale) in zip(all_axes, panels, strict=True):
        draw_field(axes, field, title, scale, posterior.layout, length_unit)
    return figure


def _plot_vector_comparison(posterior: Posterior, other: Posterior, label: str) -> Figure:
    figure, (axes,) = create_figure(1, 1, 3.2)
    for name, result, offset, marker, line_style in (
        (POSTERIOR_NAME, posterior, -0.1, "o", "-"),
        (OTHER_POSTERIOR_NAME, other, 0.1, "s", "--"),
    ):
        mean = result.mean.flatten()
        std = result.std.flatten()
        entry_indices = torch.arange(len(mean))
        if len(mean) <= MAX_MARKER_COUNT:
            axes.errorbar(entry_indices + offset, mean, std, fmt=marker, markersize=4, label=name)
        else:
            axes.plot(mean, line_style, label=name)
            axes.fill_between(entry_indices, mean - std, mean + std, alpha=0.25)
    set_index_labels(axes, "Mean, with one std on either side", "entry", label)
    figure.legend(loc="outside lower left", ncols=2, fontsize=9, frameon=False)
    return figure


def plot_estimates(
    estimates: dict[str, Estimate], truth: Tensor | None, layout: Layout, labels: Labels
) -> Figure:
    """Plot `truth`, if it is known, and each of `estimates`.

    Images take the range of the truth and the posterior mean, so that a noisy estimate does not
    reduce their contrast.
    """
    posterior_mean = estimates[POSTERIOR_NAME].field
    field_spec = FieldSpec.from_shape(posterior_mean.shape)
    panels = [(_wrap_title(name), estimate.field) for name, estimate in estimates.items()]
    reference_fields = [posterior_mean]
    if truth is not None:
        panels.insert(0, ("Truth", truth))
        reference_fields.append(truth)
    if not field_spec.is_image:
        figure, (axes,) = create_figure(1, 1, 3.2)
        style = _select_line_style(field_spec)
        lines = [axes.plot(field.flatten(), style, linewidth=1.2)[0] for _, field in panels]
        set_index_labels(axes, "", "entry", labels.field)
        titles = [title for title, _ in panels]
        legend = figure.legend(
            lines, titles, loc="outside lower left", ncols=4, fontsize=9, frameon=False
        )
        for text in legend.get_texts():
            text.set(**LITERAL_TEXT)
        return figure
    figure, all_axes = _create_image_grid(len(panels), posterior_mean, layout)
    scale = ColorScale.from_range(*reference_fields, label=labels.field, allow_log=True)
    for axes, (title, field) in zip(all_axes, panels, strict=True):
        draw_field(axes, field.clamp(scale.low, scale.high), title, scale, layout, labels.length)
    return figure


def _create_image_grid(
    panel_count: int, field: Tensor, layout: Layout
) -> tuple[Figure, list[Axes]]:
    """Create panels for images like `field`: two columns for 2 or 4 panels, otherwise three."""
    if panel_count in (2, 4):
        return create_figure(panel_count, 2, compute_row_height(field, layout, panel_width=2.9))
    return create_figure(panel_count, 3, compute_row_height(field, layout, panel_width=1.6))


def _select_line_style(field_spec: FieldSpec) -> str:
    return ".-" if field_spec.value_count <= MAX_MARKER_COUNT else "-"


def _wrap_title(title: str) -> str:
    return textwrap.fill(title, 24, max_lines=2, placeholder="…")
