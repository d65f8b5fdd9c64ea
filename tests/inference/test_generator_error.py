import copy

import numpy as np
import pytest
import torch
from torch import nn

import forward_models as fm
import ganinverse as gi
from ganinverse.networks.scaling import FieldScaling
from ganinverse.priors.generator_error import estimation
from ganinverse.priors.generator_error.displacement import Displacement
from ganinverse.priors.generator_error.estimation import estimate_generator_error
from ganinverse.priors.generator_error.inflation import fit_inflation
from ganinverse.priors.generator_error.model import GeneratorError
from ganinverse.priors.outlier_detection import PCAOutlierDetector
from ganinverse.runtime.budget import Budget
from ganinverse.training.record import TrainingRecord

FIELD_SIZE = 6


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.fixture(scope="module")
def linear_prior():
    """A linear generator with a known error and bounds that are far away: the prior is Gaussian."""
    scaling = FieldScaling(
        torch.cat(
            [
                sample_normal(10**5, FIELD_SIZE),
                torch.tensor([[-40.0], [40.0]]).expand(2, FIELD_SIZE),
            ]
        )
    )
    generator = nn.Linear(2, FIELD_SIZE, bias=False).double().requires_grad_(False)
    generator.weight.copy_(sample_normal(FIELD_SIZE, 2, seed=1))
    error = GeneratorError(
        Displacement((FIELD_SIZE,), 0.0),
        global_factor=0.2 * sample_normal(1, FIELD_SIZE, seed=5),
        saturation=torch.zeros(2).double(),
        share=0.3,
        variance=torch.ones(FIELD_SIZE).double(),
        weights=torch.tensor([0.25]).double(),
        mean=0.5 * sample_normal(FIELD_SIZE, seed=2),
        factor=sample_normal(2, FIELD_SIZE, seed=3),
        independent_std=torch.full((FIELD_SIZE,), 0.4).double(),
    )
    prior = gi.TrainedPrior(
        generator,
        scaling,
        2,
        error=error,
        span=PCAOutlierDetector(
            torch.zeros(FIELD_SIZE), torch.eye(FIELD_SIZE), torch.ones(1, FIELD_SIZE)
        ),
        baseline=gi.GaussianPrior(np.zeros(FIELD_SIZE), 4.0),
        record=TrainingRecord(0, False),
        example_directions=torch.eye(FIELD_SIZE),
    )
    covariance = generator.weight @ generator.weight.T + 0.25 * (
        error.factor.T @ error.factor + 0.16 * torch.eye(FIELD_SIZE)
    )
    covariance += error.global_factor.T @ error.global_factor
    return (
        prior,
        scaling.center + scaling.std * 0.5 * error.mean,
        covariance * torch.outer(scaling.std, scaling.std),
    )


@pytest.mark.parametrize(
    ("reading_count", "method"),
    [(3, "marginal"), (200, "marginal"), (3, "no gradient"), (3, "sampled")],
)
def test_a_linear_problem_has_its_closed_form(linear_prior, reading_count, method):
    prior, mean, covariance = linear_prior
    matrix = sample_normal(reading_count, FIELD_SIZE, seed=4)
    stds = torch.linspace(0.2, 0.6, reading_count).double()
    problem = gi.InverseProblem(
        lambda x: x @ matrix.T, gi.GaussianNoise(std=stds), input_shape=(FIELD_SIZE,)
    )
    y = problem.simulate(gi.GaussianPrior(mean, covariance).sample(1, seed=0)[0], seed=0)
    gain = (
        covariance
        @ matrix.T
        @ torch.linalg.inv(matrix @ covariance @ matrix.T + stds.square().diag())
    )
    exact_mean = mean + gain @ (y - matrix @ mean)
    exact_covariance = covariance - gain @ matrix @ covariance
    std = exact_covariance.diagonal().sqrt()

    evidence = torch.distributions.MultivariateNormal(
        matrix @ mean, matrix @ covariance @ matrix.T + stds.square().diag()
    ).log_prob(y)

    if method == "no gradient":
        problem = gi.InverseProblem(lambda x: x.detach() @ matrix.T, problem.noise)
    elif method == "sampled":
        problem = gi.InverseProblem(problem.model, gi.StudentTNoise(stds, df=1e6))
    posterior = gi.sample_posterior(problem, prior, y, seed=0)
    assert abs(posterior.evidence.log - evidence) < 4 * posterior.evidence.error + 0.01
    assert posterior.diagnostics.trusted
    assert not posterior.diagnostics.warnings
    assert ((posterior.mean - exact_mean).abs() < 0.08 * std).all()
    assert (
        (posterior.map - exact_mean).abs() < (0.2 if method == "no gradient" else 0.01) * std
    ).all()
    assert (
        (posterior.samples.T.cov() - exact_covariance).abs() < 0.1 * torch.outer(std, std)
    ).all()


def test_taking_the_generator_as_exact_warns_and_fails_the_fit(linear_prior):
    prior, mean, covariance = linear_prior
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=0.01), input_shape=(FIELD_SIZE,))
    y = problem.simulate(gi.GaussianPrior(mean, covariance).sample(1, seed=0)[0], seed=0)
    with pytest.warns(gi.UntrustedWarning, match="does not fit.*taken as exact"):
        gi.sample_posterior(problem, prior, y, seed=0, draws=150, warmup=60, generator_error=False)


def test_the_learned_error_has_the_covariance_of_the_residuals(monkeypatch):
    inflations = []

    def record_inflation(*arguments):
        inflations.append(fit_inflation(*arguments))
        return inflations[-1]

    monkeypatch.setattr(estimation, "fit_inflation", record_inflation)
    generator = nn.Linear(2, 20, bias=False).requires_grad_(False)
    generator.weight.copy_(3 * torch.eye(20, 2))
    scaling = FieldScaling(
        torch.cat([sample_normal(10**5, 20), 99 * torch.eye(20), -99 * torch.eye(20)])
    )
    # The last 18 entries share one component of variance 0.09, and have 0.01 of their own.
    residuals = 0.3 * sample_normal(1000, 1, seed=1) + 0.1 * sample_normal(1000, 18, seed=2)
    examples = torch.cat([3 * sample_normal(1000, 2), residuals], dim=1).float()
    rng = torch.Generator().manual_seed(0)
    components = torch.eye(20)[2:]
    budget = Budget.from_training_limits(None, 1)
    error = estimate_generator_error(
        generator, scaling, 2, examples, components, examples.var(0), budget, rng
    )
    draws = error(torch.randn(20_000, error.size, generator=rng), error.compute_scale(examples[:1]))
    # The latent cannot fit these entries, so their residuals are not biased low.
    assert 1 <= inflations[0] < 1.15
    draws = draws / inflations[0]
    np.testing.assert_allclose(draws[:, 2:].T.cov(), 0.09 + 0.01 * np.eye(18), atol=0.012)
    assert draws[:, :2].std() < 0.1  # of 3


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
def test_an_untrained_generator_still_gives_fields_that_fit_and_stay_in_bounds():
    fields = gi.fields.inclusions(401, (10, 10), radius=0.3, seed=0) - 1
    prior = gi.train_prior(fields[1:], steps=1, latent_dim=2, seed=0)
    problem = gi.InverseProblem(
        fm.BackwardHeat((10, 10), diffusivity=0.01), gi.GaussianNoise(std=0.05)
    )
    y = problem.simulate(fields[0], seed=0)
    errors = []
    for includes_error in (True, False):
        posterior = gi.sample_posterior(
            problem,
            prior,
            y,
            seed=0,
            draws=10,
            warmup=10,
            max_steps=7,
            generator_error=includes_error,
        )
        errors.append((posterior.mean - fields[0])[1:-1, 1:-1].norm())
        assert (
            fields[1:].min()
            <= posterior.samples.min()
            < posterior.samples.max()
            <= fields[1:].max()
        )
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
@pytest.mark.parametrize(("height", "is_failure_expected"), [(1.0, False), (1.25, True)])
def test_a_truth_beyond_the_examples_range_fails_a_check(height, is_failure_expected):
    fields = gi.fields.rectangles(601, (14, 14), seed=0)
    prior = gi.train_prior(fields[1:], steps=5, latent_dim=2, seed=0)
    problem = gi.InverseProblem(
        fm.BackwardHeat((14, 14), diffusivity=0.02), gi.GaussianNoise(std=0.05)
    )
    y = problem.simulate(height * 4 * (fields[0] > 0), seed=0)
    posterior = gi.sample_posterior(problem, prior, y, seed=0, draws=10, warmup=10, max_steps=7)
    assert (
        any("outside the examples' range" in text for text in posterior.diagnostics.failed_checks)
        == is_failure_expected
    )


def test_incomplete_tempering_does_not_claim_a_push_past_the_bounds():
    fields = gi.fields.inclusions(120, (10, 12), seed=0)
    prior = gi.train_prior(fields, steps=5, width=4, latent_dim=4, seed=0)
    model = fm.Radon((10, 12), angles_deg=[0, 45, 90, 135])
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.3))
    y = problem.simulate(fields[0], seed=0)
    with pytest.warns(gi.UntrustedWarning, match="cut short"):
        posterior = gi.sample_posterior(
            problem, prior, y, seed=0, tempering=True, budget=3000, generator_error="sampled"
        )
    assert all(end.isfinite().all() for end in posterior.interval(0.9))


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
def test_few_held_out_examples_do_not_understate_the_error():
    fields = sample_normal(204, 100)
    prior = gi.train_prior(fields[4:], steps=20, latent_dim=4, seed=0)
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=0.02), input_shape=(100,))
    posteriors = gi.sample_posterior(
        problem,
        prior,
        problem.simulate(fields[:4], seed=0),
        seed=0,
        draws=10,
        warmup=10,
        max_steps=7,
    )
    misfit = np.mean([posterior.diagnostics.fit.misfit for posterior in posteriors])
    assert 0.6 < misfit < 1.15


def test_a_displacement_moves_by_its_size_in_pixels_along_each_axis():
    displacement = Displacement((20, 33), 0.5)
    coefficients = sample_normal(4000, displacement.size).float()
    for ramp in torch.meshgrid(torch.arange(20.0), torch.arange(33.0), indexing="ij"):
        offsets = displacement(ramp.expand(4000, -1, -1), coefficients) - ramp
        np.testing.assert_allclose(offsets[:, 3:-3, 3:-3].std(0), 0.5, rtol=0.06)


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
def test_fields_that_are_clamped_to_the_bounds_still_fit_the_measurement():
    fields = (gi.fields.inclusions(601, (12, 12), radius=0.3, seed=0) > 1.5).float()
    prior = gi.train_prior(fields[1:], steps=5, latent_dim=2, seed=0)
    problem = gi.InverseProblem(
        fm.Radon((12, 12), angles_deg=[0, 45, 90, 135]), gi.GaussianNoise(std=0.1)
    )
    y = problem.simulate(fields[0], seed=0)
    posterior = gi.sample_posterior(problem, prior, y, seed=0, draws=10, warmup=10, max_steps=7)
    assert (problem.model(posterior.samples) - y).square().mean().sqrt() < 0.15
    assert (posterior.samples == 0).float().mean() > 0.5


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
def test_entries_far_from_the_bounds_are_not_shifted_towards_them(linear_prior):
    unsaturated = linear_prior[0]
    saturated = copy.deepcopy(unsaturated)
    saturated.error.saturation += 0.99
    problem = gi.InverseProblem(lambda x: x[:, :2], gi.GaussianNoise(std=0.1))
    first, second = (
        gi.laplace_posterior(problem, prior, [3.0, 3.0], draws=20, seed=0).samples
        for prior in (unsaturated, saturated)
    )
    torch.testing.assert_close(first, second)


def test_a_prior_that_has_less_evidence_than_its_baseline_fails_a_check(linear_prior):
    prior, mean, covariance = linear_prior
    prior = copy.deepcopy(prior)
    prior.baseline = gi.GaussianPrior(mean, 1e-4 * covariance)
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=0.02), input_shape=(FIELD_SIZE,))
    with pytest.warns(gi.UntrustedWarning, match="loses to a Gaussian"):
        gi.sample_posterior(problem, prior, problem.simulate(mean, seed=0), seed=0)


@pytest.mark.slow
def test_a_ring_under_a_prior_of_rectangles_fails_a_check():
    fields = gi.fields.rectangles(4001, seed=0)
    prior = gi.train_prior(fields[1:], steps=400, seed=0)
    problem = gi.InverseProblem(fm.BackwardHeat((28, 28), diffusivity=0.2), gi.GaussianNoise(0.3))
    axis = torch.arange(28) - 13.5
    ring = 3.0 * ((axis.hypot(axis[:, None]) - 6.5).abs() < 1.5)
    measurements = problem.simulate(torch.stack([fields[0], ring]), seed=0)
    with pytest.warns(gi.UntrustedWarning):
        inlier, outside = gi.sample_posterior(
            problem, prior, measurements, seed=0, draws=10, warmup=30
        )
    assert not inlier.diagnostics.failed_checks
    assert inlier.diagnostics.fit.acceptable
    assert "prior cannot explain this measurement: the field that fits it is unlike" in " ".join(
        outside.diagnostics.failed_checks
    )


SHORT_RUN_OPTIONS = {"seed": 0, "draws": 10, "warmup": 10, "max_steps": 7}


@pytest.fixture(scope="module")
def bordered_case():
    """Fields from 0 to 4 with a constant border, and a prior that has hardly learned them."""
    fields = gi.fields.rectangles(301, (10, 10), seed=0)
    return fields[0], gi.train_prior(fields[1:], steps=5, latent_dim=2, seed=0)


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
@pytest.mark.parametrize(
    ("model", "noise"),
    [
        (lambda x: x, gi.StudentTNoise(0.3)),
        (lambda x: x, gi.UnknownLevel(gi.GaussianNoise(0.3), within=2)),
        (lambda x: (x + 1e-3).sqrt(), gi.GaussianNoise(0.1)),
    ],
)
def test_constant_pixels_with_other_noise_and_a_model_that_requires_positive_input(
    bordered_case, model, noise
):
    truth, prior = bordered_case
    problem = gi.InverseProblem(model, noise, input_shape=(10, 10))
    posterior = gi.sample_posterior(
        problem, prior, problem.simulate(truth, seed=0), **SHORT_RUN_OPTIONS
    )
    assert (posterior.mean - truth).norm() < 0.6 * (prior.baseline.mean - truth).norm()


def test_fields_that_miss_the_measurement_fail_a_check(bordered_case):
    truth, prior = bordered_case
    problem = gi.InverseProblem(torch.exp, gi.GaussianNoise(std=0.01), input_shape=(10, 10))
    with pytest.warns(gi.UntrustedWarning, match="times the noise.*not linear over the"):
        posterior = gi.sample_posterior(
            problem, prior, problem.simulate(truth, seed=0), **SHORT_RUN_OPTIONS
        )
    expected = posterior.samples.exp().mean(0)
    assert (posterior.diagnostics.fit.predicted - expected).norm() < 0.3 * expected.norm()


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
def test_a_small_error_that_is_not_linear_is_sampled():
    fields = sample_normal(501, 4).exp()
    prior = gi.train_prior(fields[1:], steps=5, seed=0)
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=0.02), input_shape=(4,))
    posterior = gi.sample_posterior(problem, prior, fields[0], seed=0, draws=40, warmup=30)
    assert posterior.std.numpy() == pytest.approx(0.02, rel=0.3)


def test_the_inflation_restores_the_variance_that_the_projection_removes():
    """With 20 latents for 100 entries, residuals have 0.8 of the error's variance."""
    generator = nn.Linear(20, 100, bias=False).requires_grad_(False)
    generator.weight.copy_(sample_normal(100, 20, seed=1))
    scaling = FieldScaling(
        torch.cat([sample_normal(10**5, 100), 99 * torch.eye(100), -99 * torch.eye(100)])
    )
    examples = (
        generator(sample_normal(900, 20, seed=2).float()) + 0.3 * sample_normal(900, 100).float()
    )
    rng = torch.Generator().manual_seed(0)
    budget = Budget.from_training_limits(None, 1)
    error = estimate_generator_error(
        generator, scaling, 20, examples, torch.eye(100), examples.var(0), budget, rng
    )
    stds = error.compute_std(error.compute_scale(examples[:1]))
    assert stds.square().mean().sqrt() == pytest.approx(0.3, rel=0.07)
