import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ganinverse.exports import write_summary
from ganinverse.mcmc.chains import Evidence


def write_and_load(posterior, path, **options):
    text = write_summary(posterior, path, **options).read_text()
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_summary_holds_the_verdict_and_the_statistics(mcmc_posterior, tmp_path):
    summary = write_and_load(mcmc_posterior, tmp_path / "s.json", labels={"length": "µm"})
    assert (summary["converged"], summary["trusted"]) == (False, False)
    assert summary["warnings"] == mcmc_posterior.diagnostics.warnings
    assert summary["checks"]["largest_rhat"] == float(mcmc_posterior.diagnostics.chains.rhat.max())
    assert summary["field"]["rms_std"] == pytest.approx(
        float(mcmc_posterior.std.square().mean().sqrt())
    )
    assert summary["noise_level"]["median"] == pytest.approx(
        np.median(mcmc_posterior.noise_level.numpy())
    )
    assert summary["settings"] == mcmc_posterior.settings
    assert summary["labels"]["length"] == "µm"


def test_nonfinite_and_inapplicable_values_are_null(make_posterior, tmp_path):
    posterior = make_posterior([1, torch.nan], measurement=torch.tensor([torch.nan, 1, 2]))
    settings = {"seed": np.int64(3), "limit": np.float32("inf"), "file": Path("y.csv")}
    posterior = replace(posterior, evidence=Evidence(-2.0, np.inf), settings=settings)
    posterior.draws.chunks = None
    summary = write_and_load(posterior, tmp_path / "s.json")
    assert (summary["missing_readings"], summary["readings"]) == (1, 3)
    assert summary["evidence"] == {"log": -2.0, "error": None}
    assert summary["settings"] == {"seed": 3, "limit": None, "file": "y.csv"}
    assert summary["field"]["rms_std"] is summary["checks"]["largest_rhat"] is None
