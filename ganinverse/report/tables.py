"""The report's tables. Each maps a row's heading to its formatted cell or cells."""

from torch import Tensor

from ..calibration.metrics import Calibration
from ..exports import statistics
from ..exports.statistics import DEFAULT_LEVEL, compute_rms
from ..mcmc.diagnostics import MAX_DIVERGENT_FRACTION, MAX_RHAT, MIN_ESS
from ..posterior.result import Posterior
from .estimates import OTHER_POSTERIOR_NAME, POSTERIOR_NAME, Estimate

#: The row heading and format specification for each key of `collect_diagnostic_values`.
DIAGNOSTIC_ROWS = {
    "draws": ("Draws", ","),
    "largest_rhat": (f"Largest R-hat (at most {MAX_RHAT})", ".3f"),
    "smallest_bulk_ess": (f"Smallest bulk ESS (at least {MIN_ESS})", ",.0f"),
    "smallest_tail_ess": (f"Smallest tail ESS (at least {MIN_ESS})", ",.0f"),
    "divergences": (
        f"Divergent transitions (at most {MAX_DIVERGENT_FRACTION:.1%} of all, "
        "besides failed solves)",
        ",",
    ),
    "failed_solves": ("of which failed solves (tested below, if any)", ","),
}
CALIBRATION_HEADINGS = {
    "coverage": "Coverage of 90% intervals (0.85 to 0.95)",
    "spread_ratio": "Spread ratio, RMS std over RMS error (0.8 to 1.25)",
    "rms_error": "RMS error",
    "crps": "CRPS (lower is better)",
}


def build_checks_table(posterior: Posterior) -> dict[str, str]:
    values = statistics.collect_diagnostic_values(posterior)
    rows = {
        name: format(values[key], format_spec)
        for key, (name, format_spec) in DIAGNOSTIC_ROWS.items()
        if values[key] is not None
    }
    for check in posterior.diagnostics.checks:
        rows[f"{check.name} (at most {check.limit:.3g})"] = (
            f"{check.value:.3g}{'' if check.passed else ', failed'}"
        )
    if posterior.evidence is not None:
        rows["Log evidence"] = "{:.2f}, to within {:.2g}".format(*posterior.evidence)
    if noise := statistics.summarize_noise_level(posterior):
        text = "{median:.3g} ({lower:.3g} to {upper:.3g})".format(**noise)
        rows[f"Noise level, with its {DEFAULT_LEVEL:.0%} interval"] = text
    return rows


def build_field_table(
    posterior: Posterior, interval: tuple[Tensor, Tensor], truth: Tensor | None
) -> dict[str, str]:
    field_summary = statistics.summarize_field(posterior)
    rows = {
        "Shape": " by ".join(map(str, posterior.mean.shape)),
        "Range of the mean": "{smallest_mean:.4g} to {largest_mean:.4g}".format(**field_summary),
        "RMS posterior std": f"{field_summary['rms_std']:.3g}",
    }
    if (fit := posterior.diagnostics.fit) and fit.is_at_bound is not None:
        fractions = fit.is_at_bound.flatten(1).double().mean(1)
        rows["Intervals that end at the examples' lower and upper bound"] = (
            "{:.1%} and {:.1%}".format(*fractions.tolist())
        )
    if truth is None:
        return rows
    # A truth on the examples' bound is reached only in the limit, so allow 0.1% of its range.
    tolerance = 1e-3 * (truth.max() - truth.min())
    is_inside = (interval[0] - tolerance <= truth) & (truth <= interval[1] + tolerance)
    return rows | {
        "RMS error of the mean": f"{compute_rms(posterior.mean - truth):.3g}",
        f"Entries inside their {DEFAULT_LEVEL:.0%} interval, to 0.1% of the range": (
            f"{is_inside.double().mean():.0%}"
        ),
    }


def build_comparison_table(
    posterior: Posterior, other: Posterior, truth: Tensor | None
) -> dict[str, list[str]]:
    """One column for each of the two posteriors. The first row holds the column headings."""
    posteriors = (posterior, other)
    rows = {"": [POSTERIOR_NAME, OTHER_POSTERIOR_NAME]}
    for name in ("sampler", "prior", "network"):
        if any(name in result.settings for result in posteriors):
            rows[name.capitalize()] = [str(result.settings.get(name, "")) for result in posteriors]
    rows["Verdict"] = [result.diagnostics.verdict for result in posteriors]
    rows["RMS std"] = [f"{compute_rms(result.std):.3g}" for result in posteriors]
    if truth is not None:
        rows["RMS error of the mean"] = [
            f"{compute_rms(result.mean - truth):.3g}" for result in posteriors
        ]
    return rows


def build_estimates_table(
    estimates: dict[str, Estimate], truth: Tensor | None
) -> dict[str, list[str]]:
    """One row for each estimate. The first row holds the column headings."""
    if truth is None:
        reference_field = estimates[POSTERIOR_NAME].field
        heading = "RMS distance from this posterior's mean"
    else:
        reference_field = truth
        heading = "RMS error"
    return {"": [heading, "RMS std"]} | {
        name: [
            f"{compute_rms(field - reference_field):.3g}",
            "" if std is None else f"{compute_rms(std):.3g}",
        ]
        for name, (field, std) in estimates.items()
    }


def build_calibration_table(calibration: Calibration) -> dict[str, list[str]]:
    """One column for the method and one for any baseline. The first row holds their headings."""
    results = {"This method": calibration, "Fitted Gaussian": calibration.baseline}
    columns = {
        name: statistics.get_calibration_scores(result)
        for name, result in results.items()
        if result
    }
    tarp_heading = f"TARP curve's distance from the line (at most {calibration.tarp_limit:.2f})"
    headings = CALIBRATION_HEADINGS | {"tarp_deviation": tarp_heading}
    return {"": list(columns)} | {
        name: [f"{scores[key]:.3g}" for scores in columns.values()]
        for key, name in headings.items()
    }
