import math

import numpy as np
import pytest
import torch
from scipy import stats

import ganinverse as gi

STD = 0.02


def make_bimodal_problem(dimension, slope_ratio, has_gradient=True):
    """y = |x0|, with a slope `slope_ratio` times steeper for x0 < 0, where 25% of the mass lies."""

    def predict_readings(x):
        first = torch.where(x[:, :1] < 0, -slope_ratio * x[:, :1], x[:, :1])
        readings = torch.cat([first, 0.1 * x[:, 1:]], dim=1)
        return readings if has_gradient else readings.detach()

    left_mode = -2 / slope_ratio
    prior_mean = (math.log(3 / slope_ratio) + (4 - left_mode**2) / 2) / (2 - left_mode)
    prior = gi.GaussianPrior(np.eye(dimension)[0] * prior_mean, 1.0)
    evidence = math.log(stats.norm.pdf(2, prior_mean) / 0.75)
    evidence += (dimension - 1) * stats.norm.logpdf(0, 0, math.hypot(0.1, STD))
    problem = gi.InverseProblem(predict_readings, gi.GaussianNoise(std=STD))
    return problem, prior, 2 * np.eye(dimension)[0], evidence


@pytest.mark.parametrize(
    ("dimension", "slope_ratio", "has_gradient"), [(1, 1, True), (10, 4, True), (3, 1, False)]
)
def test_two_far_modes_get_their_weights_and_evidence(dimension, slope_ratio, has_gradient):
    problem, prior, y, evidence = make_bimodal_problem(dimension, slope_ratio, has_gradient)
    posterior = gi.sample_posterior(problem, prior, y, seed=0)
    probability = posterior.quantity(lambda field: field[0] < 0)
    assert posterior.diagnostics.trusted
    assert abs(probability.mean - 0.25) < min(4 * probability.mcse, 0.05)
    assert posterior.evidence.log == pytest.approx(evidence, abs=0.15)


@pytest.mark.slow
def test_the_monte_carlo_error_of_a_modes_weight_is_its_scatter_over_seeds():
    problem, prior, y, _ = make_bimodal_problem(4, 2)
    posteriors = gi.sample_posterior(
        problem, prior, np.tile(y, (24, 1)), seed=0, tempering=True, budget=400_000
    )
    probabilities = [posterior.quantity(lambda field: field[0] < 0) for posterior in posteriors]
    scores = np.array(
        [float((probability.mean - 0.25) / probability.mcse) for probability in probabilities]
    )
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.5


def test_without_tempering_the_modes_fail_the_verdict():
    problem, prior, y, _ = make_bimodal_problem(2, 1)
    with pytest.warns(gi.UntrustedWarning, match="separate modes"):
        gi.sample_posterior(problem, prior, y, seed=0, tempering=False, budget=20_000)


def test_tempering_that_exhausts_its_budget_fails_the_verdict():
    problem, prior, y, _ = make_bimodal_problem(2, 1)
    with pytest.warns(gi.UntrustedWarning, match="cut short"):
        posterior = gi.sample_posterior(problem, prior, y, seed=0, tempering=True, budget=200)
    assert posterior.evidence is None


def test_one_curved_mode_is_not_tempered():
    problem = gi.InverseProblem(lambda x: x[:, :1] + 0.3 * x[:, 1:] ** 2, gi.GaussianNoise(0.1))
    posterior = gi.sample_posterior(problem, gi.GaussianPrior(np.zeros(2), 1.0), [0.5], seed=0)
    grid = np.linspace(-6, 6, 2001)
    weights = stats.norm.pdf(grid) * stats.norm.pdf(0.5, 0.3 * grid**2, math.hypot(1, 0.1))
    square = posterior.quantity(lambda field: field[1] ** 2)
    assert posterior.diagnostics.trusted
    assert "SMC" not in posterior.settings["sampler"]
    assert abs(square.mean - weights @ grid**2 / weights.sum()) < 4 * square.mcse


def make_unequal_modes_problem(constrained_count, favorable_count, dimension):
    """Modes at x0 = +-1.

    Only the mode at +1 constrains `constrained_count` entries and fits `favorable_count` readings.
    """

    def predict_readings(x):
        gate = (8 * x[:, :1]).sigmoid()
        residuals = (0.05 * (1 - gate)).expand(-1, favorable_count)
        return torch.cat([x[:, :1] ** 2, gate * x[:, 1 : constrained_count + 1], residuals], dim=1)

    grid = np.linspace(-2, 2, 40_001)
    gate = 1 / (1 + np.exp(-8 * grid))
    log_weights = stats.norm.logpdf(grid) + stats.norm.logpdf(1, grid**2, 0.05)
    log_weights += constrained_count * stats.norm.logpdf(0, 0, np.hypot(gate, 0.05))
    weights = np.exp(log_weights + favorable_count * stats.norm.logpdf(0, 0.05 * (1 - gate), 0.05))
    problem = gi.InverseProblem(predict_readings, gi.GaussianNoise(std=0.05))
    y = np.eye(1 + constrained_count + favorable_count)[0]
    prior = gi.GaussianPrior(np.zeros(dimension), 1.0)
    return problem, prior, y, weights[grid > 0].sum() / weights.sum(), np.log(1e-4 * weights.sum())


@pytest.mark.filterwarnings("ignore:The result does not fit")
@pytest.mark.parametrize(
    ("constrained_count", "favorable_count", "dimension", "tempering"),
    [(4, 26, 50, None), (6, 26, 7, None), (6, 44, 7, True)],
)
def test_neither_a_narrow_nor_a_low_and_wide_mode_is_lost(
    constrained_count, favorable_count, dimension, tempering
):
    problem, prior, y, probability, evidence = make_unequal_modes_problem(
        constrained_count, favorable_count, dimension
    )
    posterior = gi.sample_posterior(problem, prior, y, seed=0, tempering=tempering)
    assert posterior.diagnostics.converged
    assert float(posterior.exceedance(0.0)[0]) == pytest.approx(probability, abs=0.04)
    assert posterior.evidence.log == pytest.approx(evidence, abs=0.2)


def test_laplace_warns_of_a_peak_with_heavy_tails():
    problem = gi.InverseProblem(lambda x: (10 * (x[:, :1] - 0.1)).tanh(), gi.GaussianNoise(0.36))
    with pytest.warns(gi.UntrustedWarning, match="Laplace approximation may have the wrong"):
        gi.laplace_posterior(problem, gi.GaussianPrior(np.zeros(3), 1.0), [0.0], seed=0)


@pytest.mark.slow
def test_a_noise_level_that_the_readings_cannot_fix_is_not_trusted():
    problem = gi.InverseProblem(lambda x: x, gi.UnknownLevel(gi.GaussianNoise(std=0.1)))
    with pytest.warns(gi.UntrustedWarning, match="small noise levels"):
        gi.sample_posterior(
            problem, gi.GaussianPrior(np.zeros(3), 1.0), [0.5, -1, 0.2], seed=0, budget=150_000
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
def test_the_choice_of_sampler_does_not_depend_on_the_budget():
    """A ring has many optima and mixes slowly, but well enough for the default budget."""
    problem = gi.InverseProblem(lambda x: x.norm(dim=1, keepdim=True), gi.GaussianNoise(std=0.03))
    prior = gi.GaussianPrior(np.zeros(2), 1.0)
    samplers = {
        gi.sample_posterior(problem, prior, [1.5], budget=budget, seed=0).settings["sampler"]
        for budget in (20_000, 60_000, 10**8)
    }
    assert len(samplers) == 1
