"""Guided diffusion, against exact posteriors, and the checks that fail where it is wrong."""

import math

import numpy as np
import pytest
import torch

import ganinverse as gi
from ganinverse.inference.diffusion import controller
from ganinverse.inference.diffusion.convergence import check_misfit_outliers, compare_schedules
from ganinverse.inference.diffusion.prior_checks import check_spread

pytestmark = pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
SHAPE = (6, 6)


@pytest.fixture(scope="module")
def examples():
    return gi.fields.gaussian_random_fields(3000, SHAPE, length=0.3, smoothness=1.5, seed=0)


@pytest.fixture(scope="module")
def prior(examples):
    return gi.train_prior(examples[1:], objective="diffusion", steps=20, width=2, seed=0)


@pytest.fixture(scope="module")
def scalar_prior():
    """N(0, 1), for which a posterior is a one-dimensional integral."""
    values = torch.randn(4000, 1, generator=torch.Generator().manual_seed(0))
    return gi.train_prior(values, objective="diffusion", steps=20, width=1, seed=0)


def make_problem(noise, stride=1):
    return gi.InverseProblem(
        lambda fields: fields.flatten(1)[:, ::stride], noise, input_shape=SHAPE
    )


def make_repeating_problem(noise, reading_count):
    return gi.InverseProblem(lambda x: x.expand(-1, reading_count), noise, input_shape=(1,))


def get_failed_names(posterior):
    return " ".join(check.name for check in posterior.diagnostics.checks if not check.passed)


def assert_matches_grid(draws, grid, log_densities):
    weights = log_densities.softmax(0)
    mean = weights @ grid
    std = (weights @ (grid - mean).square()).sqrt()
    assert abs(draws.mean() - mean) < 0.3 * std
    assert draws.std() / std == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("stride", "noise_std"), [(7, 0.1), (7, 1.0), (1, 0.003)])
def test_a_linear_gaussian_posterior_matches_the_closed_form(examples, prior, stride, noise_std):
    problem = make_problem(gi.GaussianNoise(noise_std), stride)
    y = problem.simulate(examples[0], seed=0)
    covariance = torch.cov(examples.flatten(1).double().T)
    operator = torch.eye(36, dtype=torch.float64)[::stride]
    posterior_covariance = (covariance.inverse() + operator.T @ operator / noise_std**2).inverse()
    mean = posterior_covariance @ operator.T @ y.double() / noise_std**2
    std = posterior_covariance.diagonal().sqrt()

    posterior = gi.sample_posterior(problem, prior, y, draws=200, seed=0)
    assert posterior.diagnostics.trusted
    assert posterior.samples.shape == (200, *SHAPE)
    assert ((posterior.mean.flatten() - mean) / std).square().mean().sqrt() < 0.2
    assert (posterior.std.flatten() / std).mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    "noise",
    [gi.StudentTNoise(0.3), gi.PoissonNoise(30), gi.GaussianNoise(covariance=np.eye(8) + 1)],
)
def test_other_noise_matches_quadrature(scalar_prior, noise):
    problem = make_repeating_problem(noise, 8)
    y = problem.simulate(torch.tensor([0.7]), seed=0)
    grid = torch.linspace(-4, 4, 2001, dtype=torch.float64)
    log_densities = noise.log_likelihood(y.double(), problem.predict(grid[:, None])) - grid**2 / 2
    posterior = gi.sample_posterior(problem, scalar_prior, y, draws=192, seed=0)
    assert_matches_grid(posterior.samples, grid, log_densities)


def test_an_unknown_noise_level_matches_quadrature(scalar_prior):
    noise = gi.UnknownLevel(gi.GaussianNoise(0.1), within=10)
    y = 0.7 + 0.4 * torch.randn(12, generator=torch.Generator().manual_seed(0))
    grid = torch.linspace(-4, 4, 801, dtype=torch.float64)
    levels = noise.level(grid)
    squared_residuals = (y - grid[:, None]).square().sum(1, keepdim=True)
    log_densities = -(squared_residuals / levels**2 + grid**2 + grid[:, None] ** 2) / 2
    log_densities -= len(y) * levels.log()
    problem = make_repeating_problem(noise, 12)
    posterior = gi.sample_posterior(problem, scalar_prior, y, draws=192, seed=0)
    assert_matches_grid(posterior.samples, grid, log_densities.logsumexp(1))
    assert_matches_grid(posterior.noise_level.log(), levels.log(), log_densities.logsumexp(0))


def test_missing_readings_are_left_out(examples, prior):
    problem = make_problem(gi.GaussianNoise(0.05))
    y = problem.simulate(examples[0], seed=0)
    y[18:] = math.nan
    posterior = gi.sample_posterior(problem, prior, y, draws=16, seed=0)
    assert posterior.std[:3].max() < 0.1 < 0.5 < posterior.std[-1].min()
    assert torch.equal(posterior.diagnostics.fit.residual.isnan(), y.isnan())


def test_a_field_that_is_rougher_than_the_examples_is_not_trusted(prior):
    problem = make_problem(gi.GaussianNoise(0.02))
    checkerboard = 1.5 * (-1.0) ** (torch.arange(6) + torch.arange(6)[:, None])
    posterior = gi.sample_posterior(problem, prior, problem.simulate(checkerboard, seed=0), seed=0)
    assert posterior.diagnostics.fit.misfit < 1.5
    assert "Denoising error" in get_failed_names(posterior)
    assert not posterior.diagnostics.trusted


def test_separate_modes_are_not_trusted(scalar_prior):
    problem = gi.InverseProblem(torch.square, gi.GaussianNoise(0.05), input_shape=(1,))
    posterior = gi.sample_posterior(problem, scalar_prior, torch.ones(1), seed=0)
    assert 0.2 < (posterior.samples > 0).float().mean() < 0.8
    assert "separate modes" in get_failed_names(posterior)
    assert not posterior.diagnostics.trusted


def test_entries_with_different_distributions_each_follow_the_measurement():
    rng = torch.Generator().manual_seed(0)
    vectors = torch.randn(4000, 6, generator=rng)
    vectors[:, 0].uniform_(generator=rng)
    prior = gi.train_prior(vectors, objective="diffusion", steps=150, width=4, seed=0)
    problem = gi.InverseProblem(lambda x: x[:, :1], gi.GaussianNoise(0.2), input_shape=(6,))
    posterior = gi.sample_posterior(problem, prior, torch.tensor([0.9]), draws=256, seed=0)
    grid = torch.linspace(0, 1, 1001)
    assert_matches_grid(posterior.samples[:, 0], grid, -(((grid - 0.9) / 0.2) ** 2) / 2)
    assert posterior.mean[1:].abs().max() < 0.2


def test_modes_in_one_of_many_entries_are_not_trusted():
    vectors = torch.randn(2000, 60, generator=torch.Generator().manual_seed(0))
    prior = gi.train_prior(vectors, objective="diffusion", steps=20, width=1, seed=0)
    problem = gi.InverseProblem(lambda x: x[:, :1] ** 2, gi.GaussianNoise(0.1), input_shape=(60,))
    posterior = gi.sample_posterior(problem, prior, torch.tensor([2.0]), seed=0)
    assert "separate modes" in get_failed_names(posterior)


def test_error_bars_that_are_too_narrow_on_simulated_measurements_are_not_trusted(
    examples, prior, monkeypatch
):
    """The defect is the same in each schedule, so they agree."""
    anneal_draws = controller.anneal_draws

    def halve_unobserved_entries(*arguments):
        draws = anneal_draws(*arguments)
        return draws._replace(fields=draws.fields * (1 + torch.eye(36)[0].view(SHAPE)) / 2)

    monkeypatch.setattr(controller, "anneal_draws", halve_unobserved_entries)
    problem = make_problem(gi.GaussianNoise(0.3), stride=36)
    posterior = gi.sample_posterior(problem, prior, problem.simulate(examples[0], seed=0), seed=0)
    assert posterior.diagnostics.converged
    assert "simulated measurements" in get_failed_names(posterior)


@pytest.mark.parametrize(("std", "is_expected_to_pass"), [(1.0, True), (2.0, True), (0.6, False)])
def test_the_self_calibration_compares_the_error_with_the_std(prior, std, is_expected_to_pass):
    cases = torch.randn(16, 3, *SHAPE, generator=torch.Generator().manual_seed(0))
    cases[:, 1:] *= std
    assert check_spread(prior, cases).passed == is_expected_to_pass


def test_a_noise_class_without_sample_is_refused(prior):
    with pytest.raises(ValueError, match="Noise has no sample method"):
        gi.sample_posterior(make_problem(gi.Noise()), prior, torch.zeros(36))


def test_failed_solves_are_dropped_and_fail_the_verdict(scalar_prior):
    def solve_below_limit(values):
        return torch.where(values < 0.3, values, math.nan)

    problem = gi.InverseProblem(solve_below_limit, gi.GaussianNoise(1.0), input_shape=(1,))
    posterior = gi.sample_posterior(problem, scalar_prior, torch.zeros(1), seed=0)
    assert posterior.samples.max() < 0.3
    assert "failed solves" in get_failed_names(posterior)


@pytest.mark.parametrize("options", [{"budget": 500}, {"budget": 9000}, {"minutes": 1e-5}])
def test_a_budget_without_two_schedules_is_not_converged(examples, prior, options):
    problem = make_problem(gi.GaussianNoise(0.01))
    y = problem.simulate(examples[0], seed=0)
    posterior = gi.sample_posterior(problem, prior, y, seed=0, **options)
    assert posterior.diagnostics.verdict.startswith("Not converged")
    assert "Increase budget" in posterior.diagnostics.warnings[0]
    assert posterior.settings["gradients"] <= options.get("budget", 0) + 64 * 41
    assert posterior.samples.isfinite().all()


def test_an_interrupted_run_resumes_with_the_same_draws(examples, prior, tmp_path, monkeypatch):
    problem = make_problem(gi.GaussianNoise(0.3), stride=7)
    y = problem.simulate(examples[:2], seed=0)
    expected = gi.sample_posterior(problem, prior, y, draws=4, seed=0)
    anneal_draws = controller.anneal_draws
    calls = []

    def interrupt_third_call(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return anneal_draws(*arguments)

    monkeypatch.setattr(controller, "anneal_draws", interrupt_third_call)
    options = {"draws": 4, "seed": 0, "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        gi.sample_posterior(problem, prior, y, **options)
    actual = gi.sample_posterior(problem, prior, y, **options)
    assert len(calls) == 6
    assert all(torch.equal(a.samples, b.samples) for a, b in zip(actual, expected, strict=True))


def test_a_model_without_a_gradient_is_sampled_in_the_latent(scalar_prior):
    problem = gi.InverseProblem(lambda x: x.detach(), gi.GaussianNoise(1.0), input_shape=(1,))
    posterior = gi.sample_posterior(problem, scalar_prior, torch.ones(1), budget=20_000, seed=0)
    assert posterior.mean.item() == pytest.approx(0.5, abs=0.12)
    assert posterior.std.item() == pytest.approx(0.5**0.5, abs=0.1)


def test_options_of_mcmc_are_refused(prior):
    with pytest.raises(ValueError, match="Leave out kernel, warmup"):
        gi.sample_posterior(
            make_problem(gi.GaussianNoise(0.1)), prior, torch.zeros(36), kernel="nuts", warmup=5
        )


def test_latent_mcmc_names_the_diffusion_prior_when_it_fails(examples):
    prior = gi.train_prior(examples[:100], steps=2, width=2, latent_dim=2, seed=0)
    problem = make_problem(gi.GaussianNoise(0.1), stride=7)
    posterior = gi.sample_posterior(problem, prior, torch.zeros(6), draws=4, warmup=2, seed=0)
    assert "objective='diffusion'" in posterior.diagnostics.warnings[-1]


@pytest.mark.parametrize("dimension", [1, 200])
@pytest.mark.parametrize(
    ("shift", "scale", "expected"),
    [(0, 1, [True, True]), (1.2, 1, [False, True]), (0, 0.5, [True, False]), (0, 2, [True, False])],
)
def test_schedules_differ_only_beyond_sampling_error(dimension, shift, scale, expected):
    draws = torch.randn(96, dimension, generator=torch.Generator().manual_seed(0))
    checks = compare_schedules(shift + scale * draws[:32], draws[32:], 1e-12)
    assert [check.passed for check in checks] == expected


def test_a_minority_of_draws_that_do_not_fit_is_detected():
    misfits = torch.ones(64)
    assert check_misfit_outliers(3 * misfits, torch.zeros(100)).passed
    misfits[:16] = 3
    assert not check_misfit_outliers(misfits, torch.zeros(100)).passed
