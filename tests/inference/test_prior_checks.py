import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

import ganinverse as gi
from ganinverse.inference import prior_checks
from ganinverse.mcmc.coroutines import run_coroutine

FIELD_SIZE = 400


def compute_estimated_and_exact_evidence(reading_count):
    problem = gi.InverseProblem(
        lambda x: x[:, :reading_count], gi.GaussianNoise(std=0.5), input_shape=(FIELD_SIZE,)
    )
    context = SimpleNamespace(
        trained_prior=SimpleNamespace(baseline=gi.GaussianPrior(np.zeros(FIELD_SIZE), 1.0)),
        differentiable=True,
        device=torch.device("cpu"),
        problem=problem,
    )
    rng = torch.Generator().manual_seed(0)
    y = torch.randn(reading_count, generator=rng, dtype=torch.float64)
    estimate = run_coroutine(prior_checks.estimate_baseline_evidence(context, y, math.inf, rng))
    return estimate, stats.norm.logpdf(y, scale=1.25**0.5).sum()


def test_the_baseline_evidence_is_exact_for_a_linear_model():
    estimate, exact = compute_estimated_and_exact_evidence(FIELD_SIZE)
    assert estimate == pytest.approx(exact, abs=0.01)


def test_a_rank_limit_lowers_the_evidence_only_if_the_model_exceeds_it(monkeypatch):
    monkeypatch.setattr(prior_checks, "MAX_CURVATURE_VALUES", 192 * FIELD_SIZE)
    estimate, exact = compute_estimated_and_exact_evidence(100)
    assert estimate == pytest.approx(exact, abs=0.01)
    estimate, exact = compute_estimated_and_exact_evidence(FIELD_SIZE)
    assert estimate < exact - 10
