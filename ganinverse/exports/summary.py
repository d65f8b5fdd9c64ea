"""Write a posterior's verdict and statistics as JSON."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..calibration.metrics import Calibration
from ..posterior.result import Posterior
from ..runtime.distributed import write_on_rank_zero
from ..runtime.files import write_atomically
from . import statistics
from .arguments import as_labels, validate_calibration, validate_posterior

FORMAT_VERSION = 1


@write_on_rank_zero
def write_summary(
    posterior: Posterior,
    path: str | os.PathLike[str],
    *,
    calibration: Calibration | None = None,
    labels: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report's verdict and numbers as strict JSON.

    Every key is always present. A number that does not apply, or is not finite, is ``null``.

    Args:
        calibration: The result of `calibrate` for the same method. It affects the verdict.
        labels: Text for "field" and "measurement", and the unit of "length".
    """
    validate_posterior(posterior, "write_summary")
    validate_calibration(calibration)
    diagnostics = statistics.merge_calibration(posterior.diagnostics, calibration)
    summary = {
        "format_version": FORMAT_VERSION,
        "verdict": diagnostics.verdict,
        "converged": diagnostics.converged,
        "trusted": diagnostics.trusted,
        "warnings": diagnostics.warnings,
        "checks": statistics.collect_diagnostic_values(posterior),
        "tests": [
            {"name": check.name, "value": check.value, "limit": check.limit, "passed": check.passed}
            for check in diagnostics.checks
        ],
        "readings": posterior.measurement.numel(),
        "missing_readings": statistics.count_missing_readings(posterior),
        "evidence": posterior.evidence and posterior.evidence._asdict(),
        "noise_level": statistics.summarize_noise_level(posterior),
        "field": {"shape": list(posterior.mean.shape), **statistics.summarize_field(posterior)},
        "calibration": calibration and _summarize_calibration(calibration),
        "labels": as_labels(labels)._asdict(),
        "settings": posterior.settings,
        "versions": statistics.get_versions(),
    }
    text = json.dumps(_to_json_value(summary), indent=2, allow_nan=False, default=str)
    return write_atomically(path, f"{text}\n".encode(), overwrite=overwrite)


def _summarize_calibration(calibration: Calibration) -> dict[str, Any]:
    return {
        "verdict": calibration.verdict,
        "cases": calibration.cases,
        **statistics.get_calibration_scores(calibration),
        "baseline": calibration.baseline
        and statistics.get_calibration_scores(calibration.baseline),
    }


def _to_json_value(value: Any) -> Any:
    """Recursively convert NumPy scalars to Python's, and NaN or Inf to None."""
    if isinstance(value, dict):
        return {key: _to_json_value(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_to_json_value(entry) for entry in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
