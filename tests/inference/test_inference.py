import math
import warnings

import numpy as np
import pyro
import pytest
import torch
from pyro.distributions import Normal
from pyro.infer import MCMC, NUTS
from torch import nn

import forward_models as fm
import ganinverse as gi
from ganinverse.inference.options import validate_sampling_options

SHORT_RUN = {"draws": 150, "warmup": 60}


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def make_linear_problem(readings=8, size=5, std=0.3):
    matrix = sample_normal(readings, size)
    covariance_factor = sample_normal(size, size, seed=1)
    prior_mean = sample_normal(size, seed=2)
    covariance = covariance_factor @ covariance_factor.T + 0.1 * torch.eye(size)
    problem = gi.InverseProblem(
        lambda x: x @ matrix.T, gi.GaussianNoise(std=std), input_shape=(size,)
    )

    def compute_exact_posterior(y):
        posterior = torch.linalg.inv(covariance.inverse() + matrix.T @ matrix / std**2)
        mean = posterior @ (torch.linalg.solve(covariance, prior_mean) + matrix.T @ y / std**2)
        return mean, posterior

    return problem, gi.GaussianPrior(prior_mean, covariance), compute_exact_posterior


def compute_field_mcse(posterior):
    return gi.mcmc.diagnose(posterior.samples.reshape(*posterior.latent.shape[:2], -1)).mcse


def test_a_linear_gaussian_problem_has_its_closed_form():
    problem, prior, compute_exact_posterior = make_linear_problem()
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    posterior = gi.sample_posterior(problem, prior, y.numpy(), seed=0)
    mean, covariance = compute_exact_posterior(y)
    std = covariance.diagonal().sqrt()
    assert posterior.diagnostics.converged
    assert not posterior.diagnostics.warnings
    assert ((posterior.mean - mean).abs() < 4 * compute_field_mcse(posterior)).all()
    assert ((posterior.samples.T.cov() - covariance).abs() < 0.1 * torch.outer(std, std)).all()
    torch.testing.assert_close(posterior.map, mean, atol=1e-3, rtol=0)
    low, high = posterior.interval(0.9)
    assert ((low - mean) / std + 1.645).abs().max() < 0.15
    assert ((high - mean) / std - 1.645).abs().max() < 0.15


def test_several_measurements_each_get_their_own_posterior():
    problem, prior, compute_exact_posterior = make_linear_problem()
    ys = problem.simulate(prior.sample(3, seed=1), seed=1)
    posteriors = gi.sample_posterior(problem, prior, ys, seed=0, **SHORT_RUN)
    assert len(posteriors) == 3
    for y, posterior in zip(ys, posteriors, strict=True):
        assert (
            (posterior.mean - compute_exact_posterior(y)[0]).abs()
            < 4.5 * compute_field_mcse(posterior)
        ).all()


@pytest.mark.slow
def test_native_nuts_and_pyros_agree_through_the_heat_solver():
    model = fm.HeatConduction(
        (9, 9), coefficient_shape=(2, 2), sensors=[[0.3, 0.3], [0.7, 0.4], [0.5, 0.8]]
    )
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.05))
    prior = gi.GaussianPrior(np.zeros((2, 2)), 0.3, transform="log")
    y = problem.simulate(prior.sample(1, seed=3)[0], seed=0)
    native = gi.sample_posterior(problem, prior, y, seed=0, kernel="nuts")
    reference = gi.sample_posterior(problem, prior, y, seed=0, backend="pyro")
    assert native.diagnostics.converged
    assert reference.diagnostics.converged
    a, b = (torch.cat([p.latent, p.latent.square()], 2) for p in (native, reference))
    error = gi.mcmc.diagnose(a).mcse.hypot(gi.mcmc.diagnose(b).mcse)
    assert ((a.mean((0, 1)) - b.mean((0, 1))).abs() < 4 * error).all()


def test_the_pyro_back_end_repeats_and_preserves_the_global_generator():
    problem, prior, _ = make_linear_problem(size=2)
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="Not converged"):
        first, second = (
            gi.sample_posterior(
                problem, prior, y, seed=0, backend="pyro", chains=2, draws=8, warmup=8
            )
            for _ in range(2)
        )
    assert torch.equal(first.latent, second.latent)
    assert not torch.equal(*first.latent)
    assert torch.equal(state, torch.get_rng_state())


def test_a_prior_in_a_users_pyro_model():
    prior = gi.GaussianPrior(np.zeros(2, np.float32), 4.0)

    def run_model():
        field = gi.pyro_field("field", prior)
        pyro.sample("y", Normal(field, 2.0).to_event(1), obs=torch.tensor([4.0, -4.0]))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        run = MCMC(NUTS(run_model), 300, 60, disable_progbar=True)
        run.run()
    fields = prior(run.get_samples()["field_latent"])
    torch.testing.assert_close(fields.mean(0), torch.tensor([2.0, -2.0]), atol=0.4, rtol=0)


def test_a_float32_generator_in_training_mode_with_float64_data():
    generator = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.5)).train()
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=1.0))
    posterior = gi.sample_posterior(
        problem, gi.LatentPrior(generator, 2), np.array([2.0, -1.0]), seed=0, **SHORT_RUN
    )
    torch.testing.assert_close(
        posterior.mean.double(), torch.tensor([1.0, -0.5]).double(), atol=0.08, rtol=0
    )
    assert posterior.std.numpy() == pytest.approx(math.sqrt(0.5), rel=0.1)
    assert generator.training
    assert generator[0].num_batches_tracked == 0


@pytest.mark.parametrize("shape", [(1,), (168,), (169, 1), (13, 13)])
def test_a_measurement_is_never_broadcast(shape):
    problem = gi.InverseProblem(lambda x: x.repeat(1, 169), gi.GaussianNoise(std=1.0))
    with pytest.raises(ValueError, match="shape") as error:
        gi.sample_posterior(problem, gi.GaussianPrior(np.zeros(1), 1.0), np.zeros(shape))
    assert "(169,)" in str(error.value)
    assert str(shape) in str(error.value)


def test_a_transposed_sinogram_is_named():
    model = fm.Radon((8, 8), angles_deg=[0, 60, 120], detectors=12)
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=1.0))
    with pytest.raises(ValueError, match=r"\(3, 12\).*\(12, 3\).*transposed"):
        gi.sample_posterior(problem, gi.GaussianPrior(np.zeros((8, 8)), 1.0), np.zeros((12, 3)))


def test_conductivity_must_be_positive_in_examples_and_in_simulate():
    problem = gi.InverseProblem(fm.HeatConduction((6, 6)), gi.GaussianNoise(std=0.1))
    fields = sample_normal(50, 6, 6).abs()
    fields[7, 2, 2] = 0.0
    with pytest.raises(ValueError, match="positive"):
        problem.simulate(fields[7])
    with pytest.raises(ValueError, match="positive"):
        gi.sample_posterior(problem, gi.GaussianPrior.fit(fields), np.zeros((6, 6)))


def test_simulate_tells_one_field_from_a_batch_and_refuses_a_failed_solve():
    noise = gi.GaussianNoise(std=0.5)
    with pytest.raises(ValueError, match="input_shape"):
        gi.InverseProblem(torch.log, noise).simulate(np.ones((3, 3)))
    problem = gi.InverseProblem(torch.log, noise, input_shape=(3,))
    assert problem.simulate(np.ones(3), seed=0).shape == (3,)
    assert problem.simulate(np.ones((3000, 3)), seed=0).std() == pytest.approx(0.5, rel=0.03)
    with pytest.raises(ValueError, match="first for field 1"):
        problem.simulate([[1, 1, 1], [1, -1, 1]])


def test_a_measurement_that_the_model_cannot_produce_is_not_trusted():
    problem, prior, _ = make_linear_problem(readings=40)
    with pytest.warns(RuntimeWarning, match="does not fit"):
        posterior = gi.sample_posterior(
            problem, prior, sample_normal(40, seed=9), seed=0, **SHORT_RUN
        )
    assert posterior.diagnostics.converged
    assert not posterior.diagnostics.trusted


def test_an_unknown_noise_level_has_its_exact_posterior():
    matrix = sample_normal(30, 3)
    nominal_std = 0.02
    y = matrix @ sample_normal(3, seed=1) + 0.2 * sample_normal(30, seed=2)
    noise = gi.UnknownLevel(gi.GaussianNoise(std=nominal_std))
    problem = gi.InverseProblem(lambda x: x @ matrix.T, noise)
    posterior = gi.sample_posterior(
        problem, gi.GaussianPrior(np.zeros(3), 1.0), y, seed=0, draws=300, warmup=100
    )

    latent = torch.linspace(-1, 4, 2000, dtype=torch.float64)
    levels = nominal_std * 30 ** (latent / 1.96)
    marginal = torch.distributions.MultivariateNormal(
        0 * y, matrix @ matrix.T + levels[:, None, None] ** 2 * torch.eye(30)
    )
    cumulative = (marginal.log_prob(y) - latent**2 / 2).softmax(0).cumsum(0)
    expected = levels[torch.searchsorted(cumulative, torch.tensor([0.05, 0.95]))]
    low, high = np.quantile(posterior.noise_level, [0.05, 0.95])
    assert [low, high] == pytest.approx(expected.tolist(), rel=0.03)
    assert low < 0.2 < high


@pytest.mark.slow
def test_the_noise_levels_interval_covers_the_true_one():
    model = fm.BackwardHeat((8, 8), diffusivity=0.2)
    prior = gi.GaussianPrior(np.zeros((8, 8)), 1.0)
    ys = gi.InverseProblem(model, gi.GaussianNoise(std=0.1)).simulate(
        prior.sample(20, seed=0), seed=0
    )
    problem = gi.InverseProblem(model, gi.UnknownLevel(gi.GaussianNoise(std=0.5)))
    with warnings.catch_warnings(action="ignore"):
        posteriors = gi.sample_posterior(problem, prior, ys, seed=0, **SHORT_RUN)
    quantiles = np.array([np.quantile(p.noise_level, [0.05, 0.95]) for p in posteriors])
    assert ((quantiles[:, 0] < 0.1) & (quantiles[:, 1] > 0.1)).sum() >= 15
    assert (quantiles[:, 1] / quantiles[:, 0]).max() < 2


def test_poisson_counts_in_ct_match_quadrature():
    model = fm.Radon((4, 4), angles_deg=[0, 45, 90])
    noise = gi.PoissonNoise(20, attenuation=0.3)
    prior = gi.LatentPrior(lambda z: (0.5 * z).exp()[:, :, None].expand(-1, 4, 4), 1)
    problem = gi.InverseProblem(model, noise)
    y = problem.simulate(np.full((4, 4), 1.5), seed=0)
    posterior = gi.sample_posterior(problem, prior, y, seed=0, **SHORT_RUN)
    latent = torch.linspace(-4, 4, 2001, dtype=torch.float64)[:, None]
    rates = 20 * (-0.3 * model(prior(latent))).exp()
    weights = ((y * rates.log() - rates).sum((1, 2)) - latent[:, 0] ** 2 / 2).softmax(0)
    assert (
        abs(posterior.mean[0, 0] - weights @ prior(latent)[:, 0, 0])
        < 4 * compute_field_mcse(posterior)[0]
    )


def test_a_slightly_lower_second_mode_is_never_hidden():
    problem = gi.InverseProblem(torch.square, gi.GaussianNoise(std=0.05))
    with pytest.warns(gi.UntrustedWarning, match="separate modes"):
        posterior = gi.sample_posterior(
            problem, gi.GaussianPrior([0.1], 1.0), [1.0], seed=0, **SHORT_RUN
        )
    assert posterior.samples.min() < -0.9 < 0.9 < posterior.samples.max()


def test_a_model_without_a_gradient_has_its_closed_form_by_pcn():
    problem, prior, compute_exact_posterior = make_linear_problem()
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    gradient_free = gi.InverseProblem(
        lambda x: problem.model(torch.tensor(x.numpy())), problem.noise
    )
    posterior = gi.sample_posterior(gradient_free, prior, y, seed=0)
    mean, covariance = compute_exact_posterior(y)
    assert posterior.diagnostics.trusted
    assert "pCN" in posterior.settings["sampler"]
    assert ((posterior.mean - mean).abs() < 4 * compute_field_mcse(posterior)).all()
    assert posterior.std.numpy() == pytest.approx(covariance.diagonal().sqrt(), rel=0.07)
    with pytest.raises(ValueError, match="no gradient"):
        gi.sample_posterior(gradient_free, prior, y, kernel="nuts")


@pytest.mark.parametrize("options", [{}, {"kernel": "hmc"}, {"tempering": True}])
def test_the_evidence_has_its_closed_form(options):
    problem, prior, _ = make_linear_problem()
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    images = problem.model(prior.factor)
    marginal = torch.distributions.MultivariateNormal(
        problem.model(prior.mean), images.T @ images + 0.09 * torch.eye(8)
    )
    posterior = gi.sample_posterior(problem, prior, y, seed=0, **options)
    assert ("SMC" in posterior.settings["sampler"]) == ("tempering" in options)
    assert posterior.evidence.error < 0.15
    assert abs(posterior.evidence.log - marginal.log_prob(y)) < 4 * posterior.evidence.error + 1e-4


def test_laplace_is_exact_for_a_linear_problem_and_warns_of_two_modes():
    problem, prior, compute_exact_posterior = make_linear_problem(readings=30, size=400, std=0.01)
    ys = problem.simulate(prior.sample(2, seed=0), seed=0)
    for y, posterior in zip(ys, gi.laplace_posterior(problem, prior, ys, seed=0), strict=True):
        mean, covariance = compute_exact_posterior(y)
        assert posterior.diagnostics.trusted
        assert ((posterior.map - mean).abs() < 1e-3 * covariance.diagonal().sqrt()).all()
        assert posterior.std.numpy() == pytest.approx(covariance.diagonal().sqrt(), rel=0.1)
        assert problem.model(posterior.samples).std(0).numpy() == pytest.approx(0.01, rel=0.1)
    squared = gi.InverseProblem(torch.square, gi.GaussianNoise(std=0.05))
    with pytest.warns(gi.UntrustedWarning, match="rival modes"):
        gi.laplace_posterior(squared, gi.GaussianPrior([0.1], 1.0), [1.0], seed=0)
    curved = gi.InverseProblem(lambda x: (2 * x).exp(), gi.GaussianNoise(std=1.0))
    with pytest.warns(gi.UntrustedWarning, match="far from Gaussian"):
        gi.laplace_posterior(curved, gi.GaussianPrior([0.0], 1.0), [0.5], seed=0)


def test_measurements_share_the_models_calls_and_a_seed_repeats_them():
    problem, prior, _ = make_linear_problem()
    ys = problem.simulate(prior.sample(6, seed=1), seed=1)
    calls = []
    counting_problem = gi.InverseProblem(
        lambda x: calls.append(1) or problem.model(x), problem.noise
    )
    gi.sample_posterior(counting_problem, prior, ys[0], seed=0, draws=100)
    single_call_count = len(calls)
    first, second = (
        gi.sample_posterior(counting_problem, prior, ys, seed=0, draws=100) for _ in range(2)
    )
    assert (len(calls) - single_call_count) / 2 < 2 * single_call_count
    assert all(torch.equal(a.samples, b.samples) for a, b in zip(first, second, strict=True))


def test_a_run_reports_whether_its_goal_or_its_budget_ended_it():
    problem, prior, _ = make_linear_problem()
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    converged = gi.sample_posterior(problem, prior, y, seed=0, ess=20_000)
    assert "goals were met" in converged.settings["ended"]
    assert converged.diagnostics.chains.ess.min() >= 20_000
    with pytest.warns(gi.UntrustedWarning, match="Not converged.*budget"):
        truncated = gi.sample_posterior(problem, prior, y, seed=0, budget=800, kernel="hmc")
    assert "budget" in truncated.settings["ended"]
    assert truncated.settings["gradients"] < 1600


def test_a_measurement_far_in_the_priors_tail_is_not_trusted():
    problem = gi.InverseProblem(lambda x: x[:, :1], gi.GaussianNoise(std=0.1))
    with pytest.warns(gi.UntrustedWarning, match="prior cannot explain"):
        posterior = gi.sample_posterior(problem, gi.GaussianPrior(np.zeros(50), 1.0), [6.0], seed=0)
    assert posterior.diagnostics.fit.acceptable


def test_quantities_and_exceedance_have_their_closed_forms():
    problem, prior, compute_exact_posterior = make_linear_problem()
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    posterior = gi.sample_posterior(problem, prior, y, seed=0)
    mean, covariance = compute_exact_posterior(y)
    total = posterior.quantity(lambda field: field.numpy().sum())
    std = covariance.sum().sqrt()
    assert abs(total.mean - mean.sum()) < 4 * total.mcse < 0.05 * std
    assert float(total.interval(0.9)[1] - mean.sum()) == pytest.approx(1.645 * float(std), rel=0.04)
    threshold = mean + covariance.diagonal().sqrt()
    assert posterior.exceedance(threshold).numpy() == pytest.approx(0.1587, abs=0.015)
    with pytest.raises(ValueError, match="draw 0"):
        posterior.quantity(lambda field: math.nan)
    with pytest.raises(ValueError, match="shape"):
        posterior.exceedance(np.zeros(4))


def test_a_warning_points_at_the_users_line():
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=1.0))
    with pytest.warns(gi.UntrustedWarning) as caught:
        gi.sample_posterior(problem, gi.GaussianPrior([0.0], 1.0), [0.0], draws=4, seed=0)
    assert caught[0].filename == __file__


def test_a_model_with_trainable_weights_gives_detached_results():
    problem = gi.InverseProblem(torch.nn.Linear(2, 3), gi.GaussianNoise(std=1.0))
    posterior = gi.sample_posterior(problem, gi.GaussianPrior([0.0, 0.0], 1.0), [0.0] * 3, seed=0)
    assert not posterior.diagnostics.fit.predicted.requires_grad


@pytest.mark.parametrize(
    "options", [{"chains": 1}, {"budget": 0}, {"seed": -1}, {"backend": "pyro", "minutes": 1}]
)
def test_option_validation_raises_the_error_of_the_call(options):
    problem, prior, _ = make_linear_problem()
    validate_sampling_options(problem, prior, np.zeros(8))
    with pytest.raises(ValueError) as expected:
        gi.sample_posterior(problem, prior, np.zeros(8), **options)
    with pytest.raises(ValueError) as actual:
        validate_sampling_options(problem, prior, np.zeros(8), **options)
    assert str(actual.value) == str(expected.value)
