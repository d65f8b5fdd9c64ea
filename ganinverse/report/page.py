"""Rendering of the HTML report from its template."""

import base64
import io
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from ..calibration.metrics import Calibration
from ..exports import statistics
from ..exports.arguments import (
    as_labels,
    as_truth,
    validate_calibration,
    validate_comparable,
    validate_posterior,
)
from ..exports.statistics import DEFAULT_LEVEL, compute_rms
from ..posterior.result import Posterior
from ..runtime.distributed import write_on_rank_zero
from ..runtime.files import validate_output_path, write_atomically
from ..runtime.validation import Array
from . import tables
from .check_plots import plot_calibration, plot_local_residual, plot_measurement, plot_traces
from .estimates import as_estimates
from .field_plots import plot_comparison, plot_draws, plot_estimates, plot_overview
from .figures import FIGURE_WIDTH

#: Identifies a report. One from before the generator tag existed is matched by a CSS rule.
REPORT_SIGNATURE = re.compile(
    rb'<meta name="generator" content="ganinverse|#verdict\.passed \{ border-'
)
DISAGREEMENT_WARNING = (
    "The two posteriors' means differ by more than their error bars allow, so at least one is "
    "too narrow. Run calibrate on both."
)


@write_on_rank_zero
def write_report(
    posterior: Posterior,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    truth: Array = None,
    calibration: Calibration | None = None,
    compare: Posterior | None = None,
    beside: Mapping[str, Posterior | Array] | None = None,
    labels: Mapping[str, str] | None = None,
    notes: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write one HTML file that needs no network, with the verdict at its top.

    Args:
        path: Missing directories are created. An existing report is replaced atomically.
        truth: The true field, if it is known, to be shown and scored beside the posterior.
        calibration: The result of `calibrate` for the same method.
        compare: Another posterior for the same measurement, such as the other route's.
        beside: Up to 8 other methods' results by name, each a field or a posterior, such as
            `total_variation`'s estimate. They are plotted and scored, but not part of the verdict.
        labels: Text for "field" and "measurement", such as "Temperature, K", and the unit of
            "length".
        notes: Rows for a table of inputs, such as the names of files.
        overwrite: Replace the file at `path` even if it is not a report.
    """
    validate_posterior(posterior, "write_report")
    validate_calibration(calibration)
    true_field = as_truth(truth, posterior)
    user_labels = as_labels(labels)
    if not isinstance(notes, Mapping | None):
        raise ValueError(
            f"notes must be a mapping such as {{'Measurement': 'y.csv'}}, not {notes!r:.100}."
        )
    diagnostics = posterior.diagnostics
    if compare is not None:
        validate_comparable(posterior, compare, "compare")
        if not compute_rms(posterior.mean - compare.mean) <= compute_rms(
            posterior.std.hypot(compare.std)
        ):
            diagnostics = replace(
                diagnostics, advisories=(*diagnostics.advisories, DISAGREEMENT_WARNING)
            )
    estimates = {} if beside is None else as_estimates(posterior, beside)
    validate_output_path(path, overwrite=overwrite or _is_report(path))

    interval = posterior.interval(DEFAULT_LEVEL)
    figures = {
        "field": plot_overview(posterior, interval, DEFAULT_LEVEL, true_field, user_labels),
        "draws": plot_draws(posterior, labels=labels),
        "measurement": plot_measurement(posterior, labels=labels),
        "local": plot_local_residual(posterior, user_labels.length),
        "traces": diagnostics.chains and plot_traces(posterior),
        "comparison": compare and plot_comparison(posterior, compare, labels=labels),
        "beside": estimates
        and plot_estimates(estimates, true_field, posterior.layout, user_labels),
        "calibration": calibration and plot_calibration(calibration),
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("template.html").render(
        title=title or "Posterior report",
        diagnostics=statistics.merge_calibration(diagnostics, calibration),
        images={name: _encode_figure(figure) for name, figure in figures.items() if figure},
        labels=user_labels,
        notes=notes,
        is_image=posterior.field_spec.is_image,
        has_map=posterior.map is not None,
        layout=posterior.layout,
        reading_count=posterior.measurement.numel(),
        missing_count=statistics.count_missing_readings(posterior),
        field_table=tables.build_field_table(posterior, interval, true_field),
        checks_table=tables.build_checks_table(posterior),
        comparison_table=compare and tables.build_comparison_table(posterior, compare, true_field),
        estimates_table=estimates and tables.build_estimates_table(estimates, true_field),
        calibration=calibration,
        calibration_table=calibration and tables.build_calibration_table(calibration),
        settings=posterior.settings,
        versions=statistics.get_versions(),
    )
    # A file name in the notes can contain surrogates, which UTF-8 cannot encode.
    content = page.encode(errors="replace")
    return write_atomically(path, content, overwrite=overwrite or _is_report(path))


def _is_report(path: str | os.PathLike[str]) -> bool:
    """Whether `path` holds a report, or is an empty file such as `tempfile` creates."""
    if not (target := Path(path).expanduser()).is_file():
        return False
    with target.open("rb") as file:
        header = file.read(2**16)
    return not header or (
        header.startswith(b"<!DOCTYPE html>") and bool(REPORT_SIGNATURE.search(header))
    )


def _encode_figure(figure: Figure) -> dict[str, str]:
    """The template's values for `figure`: a base64 PNG, and its width as a CSS percentage."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=170, metadata={"Software": None})
    return {
        "png": base64.b64encode(buffer.getvalue()).decode(),
        "width": f"{figure.get_figwidth() / FIGURE_WIDTH:.0%}",
    }
