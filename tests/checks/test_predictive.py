"""The predictive checks, on linear Gaussian problems whose posterior is known exactly."""

import math

import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.checks.predictive import check_predictions
from ganinverse.checks.score_test import compute_weighted_residuals
from ganinverse.networks.scaling import FieldScaling

SHAPE = (24, 32)
PRIOR_STD = 0.05
NOISE_STD = 0.2


def make_problem(model=lambda fields: 1.0 * fields, noise=None):
    return gi.InverseProblem(model, noise or gi.GaussianNoise(NOISE_STD), input_shape=SHAPE)


def sample_case(seed, departure=0.0, noise_factor=1.0):
    """A measurement of x ~ N(0, PRIOR_STD^2) plus `departure`, and 32 draws that ignore that."""
    rng = torch.Generator().manual_seed(seed)
    truth, noise, *draws = torch.randn(34, *SHAPE, generator=rng)
    measurement = PRIOR_STD * truth + departure + noise_factor * NOISE_STD * noise
    gain = PRIOR_STD**2 / (PRIOR_STD**2 + NOISE_STD**2)
    return measurement, gain * measurement + NOISE_STD * gain**0.5 * torch.stack(draws)


def run_checks(problem, measurement, draws, scaling=None):
    return check_predictions(problem, measurement, draws, problem.predict(draws), scaling=scaling)


def make_disc(row, column, value):
    rows, columns = np.indices(SHAPE)
    return value * torch.from_numpy(np.hypot(rows - row, columns - column) <= 3).float()


def test_exact_posteriors_pass():
    results = [run_checks(make_problem(), *sample_case(seed)) for seed in range(100)]
    assert sum(result.trusted for result in results) >= 98
    assert np.mean([result.fit.misfit for result in results]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("noise_factor", "passes"), [(1.4, True), (1.7, False)])
def test_the_misfit_limit_is_one_and_a_half_times_the_stated_noise(noise_factor, passes):
    misfit_check = run_checks(make_problem(), *sample_case(0, noise_factor=noise_factor)).checks[0]
    assert (misfit_check.limit, misfit_check.passed) == (1.5, passes)


def test_few_readings_are_allowed_their_sampling_error():
    problem = gi.InverseProblem(lambda fields: fields, gi.GaussianNoise(1.0))
    draws = torch.linspace(-0.01, 0.01, 32)[:, None]
    misfit_check = run_checks(problem, torch.tensor([2.5]), draws).checks[0]
    assert misfit_check.passed and misfit_check.limit == pytest.approx(3.29, abs=0.01)


@pytest.mark.parametrize("value", [-0.5, 0.5])
@pytest.mark.parametrize(
    "problem",
    [
        make_problem(),
        make_problem(noise=gi.StudentTNoise(NOISE_STD, df=30)),
        make_problem(noise=gi.UnknownLevel(gi.GaussianNoise(NOISE_STD / 3))),
        make_problem(lambda fields: fields.numpy().copy()),
    ],
    ids=["gaussian", "student", "unknown level", "no gradient"],
)
def test_a_small_feature_that_the_misfit_hides_is_located(problem, value):
    measurement, draws = sample_case(1, make_disc(7, 22, value))
    measurement[15:18] = math.nan
    result = run_checks(problem, measurement, draws)
    local = result.fit.local_residual
    assert result.checks[0].passed and not result.trusted
    assert math.dist(local.peak_index, (7, 22)) <= 3
    assert local.statistics[local.peak_index].sign() == np.sign(value)


@pytest.mark.parametrize("contrast", [0.1, 5.0])
def test_a_feature_is_located_in_the_field_from_photon_counts(contrast):
    noise = gi.PoissonNoise(1e4, attenuation=0.05)
    problem = gi.InverseProblem(fm.Radon(SHAPE, angles_deg=np.arange(20) * 9.0), noise)
    draws = 1 + 0.01 * torch.randn(32, *SHAPE, generator=torch.Generator().manual_seed(0))
    counts = problem.simulate(1 + make_disc(16, 9, contrast), seed=0)
    local = run_checks(problem, counts, draws).fit.local_residual
    assert local.is_backprojected and local.statistics[local.peak_index] > local.limit
    assert math.dist(local.peak_index, (16, 9)) <= 3


@pytest.mark.parametrize(("shift", "expected"), [(0.0, [0, 0]), (-0.1, [384, 0]), (0.1, [0, 384])])
@pytest.mark.parametrize("model", [lambda x: 1.0 * x, lambda x: x.numpy().copy()])
def test_a_weak_push_past_a_bound_is_found_for_the_entries_at_that_bound(model, shift, expected):
    rng = torch.Generator().manual_seed(0)
    phases = (torch.arange(SHAPE[1]) >= 16).float().expand(SHAPE)
    draws = (phases + 0.002 * torch.randn(32, *SHAPE, generator=rng)).clamp(0, 1)
    truth = phases + shift * (phases == (shift > 0))
    problem, scaling = make_problem(model), FieldScaling(torch.stack([phases, 1 - phases]))
    result = run_checks(problem, problem.simulate(truth, seed=0), draws, scaling)
    assert result.fit.is_past_bound.flatten(1).sum(1).tolist() == expected
    assert result.trusted == (shift == 0)


def test_weighted_residuals_match_dense_solves():
    scores = 5 * torch.randn(12, 30, generator=torch.Generator().manual_seed(0)).double()
    weighted = compute_weighted_residuals(scores, is_present=torch.zeros(30, dtype=torch.bool))
    expected = torch.linalg.solve(torch.eye(30) + scores.T.cov(), scores.mean(0))
    torch.testing.assert_close(weighted[0], expected)
    for index in (0, 7):
        others = scores[torch.arange(12) != index]
        covariance = torch.eye(30) + others.T.cov() * 10 / 11
        expected = torch.linalg.solve(covariance, scores[index] - others.mean(0))
        torch.testing.assert_close(weighted[1 + index], expected)


def test_missing_readings_are_marginalized_out_of_correlated_noise():
    positions = torch.arange(60.0).double()
    covariance = (-(positions[:, None] - positions).abs() / 40).exp()
    problem = gi.InverseProblem(
        lambda x: 1.0 * x, gi.GaussianNoise(covariance=covariance), input_shape=(60,)
    )
    measurements = problem.simulate(torch.zeros(20, 60).double(), seed=0)
    measurements[:, ::3] = math.nan
    draws = 1e-3 * torch.randn(32, 60, generator=torch.Generator().manual_seed(0)).double()
    results = [run_checks(problem, measurement, draws) for measurement in measurements]
    assert sum(result.trusted for result in results) >= 19
    is_present = ~measurements[0].isnan()
    readings, marginal = measurements[0, is_present], covariance[is_present][:, is_present]
    expected = (readings @ torch.linalg.solve(marginal, readings) / 40).sqrt()
    assert results[0].fit.misfit == pytest.approx(float(expected), rel=0.005)


@pytest.mark.parametrize("guess", [0.02, 0.2])
def test_the_push_past_a_bound_does_not_depend_on_the_guess_of_an_unknown_level(guess):
    draws, scaling = (
        torch.ones(32, *SHAPE),
        FieldScaling(torch.stack([torch.zeros(SHAPE), torch.ones(SHAPE)])),
    )
    measurement = make_problem().simulate(1.04 * draws[0], seed=0)
    problem = make_problem(noise=gi.UnknownLevel(gi.GaussianNoise(guess)))
    # The excess of 0.03 over the allowed 0.01, in standard errors of the mean of 768 readings.
    expected = 0.03 / NOISE_STD * 768**0.5
    assert run_checks(problem, measurement, draws, scaling).checks[-1].value > 0.6 * expected


def test_an_interval_that_the_examples_range_cuts_is_not_claimed_without_a_warning():
    examples = torch.linspace(0, 1, 101).roll(50)[:, None]
    problem = gi.InverseProblem(lambda fields: 1.0 * fields, gi.GaussianNoise(1.0))
    for highest, is_cut in ((0.8, False), (1.0, True)):
        draws = torch.linspace(highest - 0.1, highest, 32)[:, None]
        result = run_checks(problem, torch.tensor([0.9]), draws, FieldScaling(examples))
        assert result.trusted and bool(result.advisories) == is_cut
