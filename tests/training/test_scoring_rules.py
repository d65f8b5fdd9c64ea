import itertools
import math

import pytest
import torch

from ganinverse.training.scoring_rules import (
    compute_crps,
    compute_energy_score,
    compute_log_kernel_score,
)


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("draw_count", [2, 3, 8])
def test_the_crps_of_a_normal_is_unbiased_for_any_number_of_draws(draw_count):
    assert compute_crps(
        sample_normal(40_000, draw_count, 1), sample_normal(40_000, 1, seed=1)
    ) == pytest.approx(1 / math.sqrt(math.pi), rel=0.015)


@pytest.mark.parametrize("draw_count", [2, 4, 5])
def test_the_energy_score_is_near_the_mean_over_all_pairs(draw_count):
    draws = sample_normal(3000, draw_count, 4)
    targets = sample_normal(3000, 4, seed=1)
    pairs = [
        (draws[:, i] - draws[:, j]).norm(dim=1)
        for i, j in itertools.combinations(range(draw_count), 2)
    ]
    expected = (draws - targets[:, None]).norm(dim=2).mean() - torch.stack(pairs).mean() / 2
    assert compute_energy_score(draws, targets) == pytest.approx(float(expected) / 2, rel=3e-3)


@pytest.mark.parametrize(
    "score",
    [compute_crps, compute_energy_score, lambda *pair: compute_log_kernel_score(*pair, 0.02)],
)
def test_the_true_std_has_the_lowest_score(score):
    draws = sample_normal(20_000, 4, 3)
    targets = sample_normal(20_000, 3, seed=1)
    assert score(draws, targets) < min(score(0.75 * draws, targets), score(1.3 * draws, targets))


def test_identical_draws_have_finite_gradients():
    draws = torch.zeros(4, 2, 3, requires_grad=True)
    (
        compute_energy_score(draws, torch.zeros(4, 3)) + compute_crps(draws, torch.zeros(4, 3))
    ).backward()
    assert draws.grad.isfinite().all()
