import math

import pytest
import torch
from scipy import stats

from ganinverse.calibration.metrics import summarize_cases


def summarize_gaussian_posteriors(std):
    """Unit normal posteriors about random centers, whose draws are scaled by `std`."""
    rng = torch.Generator().manual_seed(0)
    centers, errors, references = torch.randn(3, 400, 10, generator=rng)
    cases = [
        (center + error, center + std * torch.randn(100, 10, generator=rng), True, True)
        for center, error in zip(centers, errors, strict=True)
    ]
    return summarize_cases(cases, torch.eye(10), references, rng)


@pytest.mark.parametrize(
    ("std", "verdict_fragment"), [(1.0, "match"), (0.6, "too narrow"), (1.6, "wider")]
)
def test_exact_narrow_and_wide_posteriors_are_distinguished(std, verdict_fragment):
    calibration = summarize_gaussian_posteriors(std)
    assert verdict_fragment in calibration.verdict
    assert calibration.coverage == pytest.approx(2 * stats.norm.cdf(1.645 * std) - 1, abs=0.02)
    assert calibration.spread_ratio == pytest.approx(std, rel=0.04)
    assert calibration.crps == pytest.approx(
        math.sqrt(2 * (1 + std**2) / math.pi) - std / math.sqrt(math.pi), rel=0.03
    )
    assert ((calibration.tarp_curve - calibration.levels).abs().max() < 0.07) == (std == 1)
    assert ((calibration.rank_histogram - 0.05).abs().max() < 0.015) == (std == 1)


@pytest.mark.parametrize(("variance_fraction", "matches"), [(1.0, True), (0.87, False)])
def test_tarp_fails_draws_that_lack_variance_although_each_entry_is_covered(
    variance_fraction, matches
):
    rng = torch.Generator().manual_seed(0)
    truths, references = torch.randn(2, 50, 1000, generator=rng)
    draws = variance_fraction**0.5 * torch.randn(50, 40, 1000, generator=rng)
    cases = [(*case, True, True) for case in zip(truths, draws, strict=True)]
    calibration = summarize_cases(cases, torch.eye(1000)[:, :100], references, rng)
    assert 0.85 < calibration.coverage < 0.95 and 0.9 < calibration.spread_ratio < 1.1
    assert calibration.matches == matches == ("TARP" not in calibration.verdict)
    assert calibration.too_narrow != matches
