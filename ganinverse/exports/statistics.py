"""The statistics and the verdict that the report and the exported files share."""

import platform
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
from torch import Tensor

from ..calibration.metrics import Calibration
from ..posterior.diagnostics import Diagnostics
from ..posterior.result import Posterior
from ..version import __version__

#: The default probability of a credible interval.
DEFAULT_LEVEL = 0.9


def merge_calibration(diagnostics: Diagnostics, calibration: Calibration | None) -> Diagnostics:
    """Add the warnings of `calibration` to `diagnostics`. Too narrow intervals fail the verdict."""
    if calibration is None:
        return diagnostics
    is_acceptable = calibration.matches and not calibration.loses_to_baseline
    warnings = (
        calibration.warnings if is_acceptable else (calibration.verdict, *calibration.warnings)
    )
    if calibration.too_narrow:
        return replace(diagnostics, failed_checks=(*diagnostics.failed_checks, *warnings))
    return replace(diagnostics, advisories=(*diagnostics.advisories, *warnings))


def collect_diagnostic_values(posterior: Posterior) -> dict[str, Any]:
    """The draw count, the MCMC diagnostics and the misfit; None where one does not apply."""
    chains = posterior.diagnostics.chains
    fit = posterior.diagnostics.fit
    return {
        "draws": posterior.draws.count,
        "largest_rhat": chains and float(chains.rhat.max()),
        "smallest_bulk_ess": chains and float(chains.ess.min()),
        "smallest_tail_ess": chains and float(chains.ess_tail.min()),
        "divergences": chains and int(chains.divergences),
        "failed_solves": chains and int(chains.failures),
        "misfit": fit and fit.misfit,
    }


def count_missing_readings(posterior: Posterior) -> int:
    return int(posterior.measurement.isnan().sum())


def summarize_noise_level(posterior: Posterior) -> dict[str, float] | None:
    """The median and the central interval of an inferred noise level."""
    if posterior.noise_level is None:
        return None
    quantiles = np.quantile(
        posterior.noise_level.numpy(), [0.5, (1 - DEFAULT_LEVEL) / 2, (1 + DEFAULT_LEVEL) / 2]
    )
    return dict(zip(("median", "lower", "upper"), quantiles.tolist(), strict=True))


def summarize_field(posterior: Posterior) -> dict[str, float]:
    """Reductions of the entrywise mean and std, which need no pass over the draws."""
    return {
        "average_of_mean": float(posterior.mean.double().mean()),
        "smallest_mean": float(posterior.mean.min()),
        "largest_mean": float(posterior.mean.max()),
        "rms_std": compute_rms(posterior.std),
        "largest_std": float(posterior.std.max()),
    }


def compute_statistic_fields(posterior: Posterior, level: float) -> dict[str, Tensor]:
    """The field's entrywise statistics, keyed by their variable names in exported files."""
    lower, upper = posterior.interval(level)
    fields = {"mean": posterior.mean, "std": posterior.std, "lower": lower, "upper": upper}
    return fields if posterior.map is None else fields | {"map": posterior.map}


def get_calibration_scores(calibration: Calibration) -> dict[str, float]:
    names = ("coverage", "spread_ratio", "rms_error", "crps", "tarp_deviation")
    return {name: getattr(calibration, name) for name in names}


def get_versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "numpy", "scipy", "numba")}
    return {"ganinverse": __version__, "Python": platform.python_version(), **libraries}


def compute_rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())
