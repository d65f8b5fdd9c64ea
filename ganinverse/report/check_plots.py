"""Diagnostic plots. Each function returns a matplotlib `Figure` and opens no window."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..amortized.sampler import AmortizedSampler
from ..calibration.metrics import Calibration
from ..exports.arguments import as_labels, validate_calibration, validate_posterior
from ..geometry import FieldSpec, Layout
from ..posterior.result import Posterior
from .color_scale import ColorScale
from .figures import create_figure, set_index_labels, set_labels
from .panels import draw_field, draw_mask_contour, draw_readings, mark_pixel

MAX_PLOTTED_CHAINS = 32
#: Longer chains are thinned in the trace plot.
MAX_TRACE_POINTS = 1000


def plot_measurement(posterior: Posterior, *, labels: Mapping[str, str] | None = None) -> Figure:
    """Plot the measurement and, if there is a model, the prediction and the residual.

    A missing reading is a cross in a scatter plot, and gray in an image.
    """
    validate_posterior(posterior, "plot_measurement")
    user_labels = as_labels(labels)
    fit = posterior.diagnostics.fit
    readings = {"Measurement": posterior.measurement}
    if fit is not None:
        readings["Predicted"] = fit.predicted
    shared_scale = ColorScale.from_range(
        *readings.values(), label=user_labels.measurement, colormap="inferno"
    )
    panels = [(title, values, shared_scale) for title, values in readings.items()]
    if fit is not None:
        residual_scale = ColorScale.from_signed(fit.residual, "noise stds", min_limit=3)
        panels.append(("Residual", fit.residual, residual_scale))
    figure, all_axes = create_figure(len(panels), len(panels), 2.5 if fit else 3.5)
    figure.set_figwidth(figure.get_figwidth() / (1 if fit else 2))
    for axes, (title, values, scale) in zip(all_axes, panels, strict=True):
        draw_readings(axes, values, title, scale, posterior.layout, user_labels.length)
    return figure


def plot_local_residual(posterior: Posterior, length_unit: str) -> Figure | None:
    """Plot the local residual test's statistics and limit; None if the test was not run."""
    fit = posterior.diagnostics.fit
    if fit is None or (local_residual := fit.local_residual) is None:
        return None
    statistics = local_residual.statistics
    limit = local_residual.limit
    title = f"Local residual (limit {limit:.1f})"
    scale = ColorScale.from_signed(statistics, "standard errors", min_limit=1.2 * limit)
    figure, (axes,) = create_figure(1, 1, 3.5)
    figure.set_figwidth(figure.get_figwidth() / 2)
    if not local_residual.is_backprojected:
        draw_readings(axes, statistics, title, scale, posterior.layout, length_unit)
    elif FieldSpec.from_shape(statistics.shape).is_image:
        draw_field(axes, statistics, title, scale, posterior.layout, length_unit)
        draw_mask_contour(axes, statistics.abs() > limit, posterior.layout)
    else:
        axes.plot(statistics.flatten(), ".")
        for signed_limit in (-limit, limit):
            axes.axhline(signed_limit, linestyle="--", color="0.4")
        set_index_labels(axes, title, "entry", scale.label)
    return figure


def plot_traces(posterior: Posterior) -> Figure:
    """Plot the log density, the latent of lowest ESS and any noise level, for up to 32 chains."""
    validate_posterior(posterior, "plot_traces")
    latent = posterior.latent
    chain_diagnostics = posterior.diagnostics.chains
    if latent is None or chain_diagnostics is None or posterior.log_density is None:
        raise ValueError(
            "Only a posterior from MCMC has traces, and this one has independent draws. Use "
            "plot_draws."
        )
    _, draw_count, latent_dim = latent.shape
    min_ess_index = int(chain_diagnostics.ess[:latent_dim].nan_to_num(0).argmin())
    traces = {
        "Log density": posterior.log_density,
        f"Latent {min_ess_index}, which mixed worst": latent[..., min_ess_index],
    }
    if posterior.noise_level is not None:
        traces["Noise level"] = posterior.noise_level
    figure, all_axes = create_figure(len(traces), len(traces), 2.4)
    draw_indices = torch.arange(0, draw_count, 1 + draw_count // MAX_TRACE_POINTS)
    for axes, (title, trace) in zip(all_axes, traces.items(), strict=True):
        thinned_trace = trace[:MAX_PLOTTED_CHAINS, draw_indices]
        axes.plot(draw_indices, thinned_trace.T, linewidth=0.5, alpha=0.7)
        set_index_labels(axes, title, "draw", "")
    return figure


def plot_calibration(calibration: Calibration) -> Figure:
    """Plot coverage against nominal level, and ranks. Dashed lines mark exact calibration."""
    validate_calibration(calibration, optional=False)
    figure, (coverage_axes, tarp_axes, rank_axes) = create_figure(3, 3, 2.9)
    for name, result, style in (
        ("this method", calibration, "o-"),
        ("fitted Gaussian", calibration.baseline, ":"),
    ):
        if result is not None:
            levels = result.levels
            coverage_axes.plot(levels, result.coverage_curve, style, markersize=3, label=name)
            tarp_axes.plot(levels, result.tarp_curve, style, markersize=3)
    for axes, title in (
        (coverage_axes, "Along principal directions"),
        (tarp_axes, "Whole fields (TARP)"),
    ):
        axes.plot([0, 1], [0, 1], "--", color="0.4")
        set_labels(axes, title, "claimed level", "share of truths inside")
    coverage_axes.legend(fontsize=9)
    rank_fractions = calibration.rank_histogram.numpy()
    bin_edges = torch.linspace(0, 1, len(rank_fractions) + 1).numpy()
    rank_axes.stairs(rank_fractions, bin_edges, fill=True, alpha=0.6)
    rank_axes.axhline(1 / len(rank_fractions), linestyle="--", color="0.4")
    set_labels(rank_axes, "Rank of the truth", "rank among the draws", "share")
    return figure


def plot_locality(
    sampler: AmortizedSampler,
    maps: Tensor,
    pixels: Sequence[Sequence[int]],
    *,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """Plot the sensitivity `maps` that `locality` returned for `pixels`.

    If the field and the measurement are on the same grid, a cross marks each map's pixel.
    """
    if maps.shape != (len(pixels), *sampler.output_shape):
        raise ValueError(
            f"For {len(pixels)} pixels, maps must have shape "
            f"{(len(pixels), *sampler.output_shape)}, not {tuple(maps.shape)}. Pass what locality "
            "returned for these pixels."
        )
    layout = sampler.problem.model_info.layout if sampler.problem else Layout()
    length_unit = as_labels(labels).length
    is_on_field_grid = sampler.field_spec.spatial_dims == 2 and maps.shape[1:] == sampler.shape
    figure, all_axes = create_figure(len(maps), 3)
    pixel_indices = torch.as_tensor(pixels).tolist()
    for axes, sensitivity, pixel in zip(all_axes, maps, pixel_indices, strict=True):
        title = f"Mean |d field{pixel} / d y|"
        scale = ColorScale.from_zero(sensitivity, label="")
        if is_on_field_grid:
            draw_field(axes, sensitivity, title, scale, layout, length_unit)
            mark_pixel(axes, pixel, sensitivity.shape, layout)
        else:
            draw_readings(axes, sensitivity, title, scale, layout, length_unit)
    return figure
