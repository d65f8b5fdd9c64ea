import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import forward_models as fm
import ganinverse as gi
from ganinverse.amortized import sampler as sampler_module
from ganinverse.amortized import update_validation
from ganinverse.amortized.update_validation import compute_inflation
from ganinverse.geometry import FieldSpec
from ganinverse.refinement.filters import GaussianFilter
from ganinverse.refinement.likelihood import MeasurementLikelihood

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SHAPE = (12, 12)
CPU = torch.device("cpu")
MATRIX = torch.tensor([[1.0, 0.5], [0.0, 2.0], [1.0, -1.0], [3.0, 0.2]], dtype=torch.float64)
CORRELATED_COVARIANCE = 0.25 * (0.6 + 0.4 * torch.eye(4, dtype=torch.float64))


def make_fields(field_count, seed):
    return gi.fields.gaussian_random_fields(field_count, SHAPE, seed=seed)


def train_sampler(problem, **options):
    options = {"steps": 150, "width": 8, "batch_size": 16, "components": 4, "seed": 0} | options
    return gi.train_amortized(make_fields(1000, 0), problem=problem, **options)


@pytest.fixture(scope="module")
def sampler():
    """Four principal components cannot convey these precise readings to the network."""
    sensors = np.random.default_rng(0).uniform(0.1, 0.9, (80, 2))
    conduction = fm.HeatConduction(SHAPE, source=10.0, sensors=sensors)
    problem = gi.InverseProblem(
        lambda fields: conduction((fields / 2).exp()), gi.GaussianNoise(std=0.01), input_shape=SHAPE
    )
    return train_sampler(problem)


@pytest.mark.parametrize("covariance", [0.25 * torch.eye(4).double(), CORRELATED_COVARIANCE])
@pytest.mark.parametrize("present_indices", [[0, 1, 2, 3], [0, 2]])
def test_randomized_maximum_likelihood_samples_a_linear_gaussian_posterior(
    covariance, present_indices
):
    is_correlated = covariance is CORRELATED_COVARIANCE
    noise = gi.GaussianNoise(covariance=covariance) if is_correlated else gi.GaussianNoise(std=0.5)
    y = torch.full((4,), torch.nan, dtype=torch.float64)
    y[present_indices] = torch.tensor([1.0, -0.5, 0.8, 2.0], dtype=torch.float64)[present_indices]
    likelihood = MeasurementLikelihood(gi.InverseProblem(lambda x: x @ MATRIX.T, noise), y)
    rng = torch.Generator().manual_seed(0)
    initial = torch.randn(20_000, 2, generator=rng, dtype=torch.float64)
    draws = likelihood.fit_coefficients(
        lambda x: x, initial, likelihood.perturb_measurement(len(initial), rng)
    )
    matrix = MATRIX[present_indices]
    weighted = matrix.T @ covariance[present_indices][:, present_indices].inverse()
    expected_covariance = (torch.eye(2) + weighted @ matrix).inverse()
    expected_mean = expected_covariance @ weighted @ y[present_indices]
    torch.testing.assert_close(draws.mean(0), expected_mean, atol=0.01, rtol=0)
    torch.testing.assert_close(draws.T.cov(), expected_covariance, atol=0.002, rtol=0.05)


def test_the_filter_is_gaussian_and_preserves_a_constant_or_the_variance():
    field_spec = FieldSpec.from_shape((20, 31))
    impulses = torch.eye(field_spec.value_count).unflatten(1, field_spec.shape)
    average = GaussianFilter(field_spec, 1.0, CPU, norm=1)
    expected = gaussian_filter(impulses[325].numpy(), 1.0)
    np.testing.assert_allclose(average(impulses)[325], expected, atol=1e-5)
    assert (average(torch.ones(1, 20, 31)) - 1).abs().max() < 1e-5
    variances = GaussianFilter(field_spec, 2.0, CPU)(impulses).square().sum(0)
    assert (variances - 1).abs().max() < 1e-5


def test_the_update_fits_the_noise_and_lowers_the_error(sampler):
    fields = make_fields(8, 1)
    y = sampler.problem.simulate(fields, seed=0)
    single_pass, refined = (
        sampler.sample(y, draws=32, refine=refine, seed=0) for refine in (False, True)
    )
    assert min(posterior.diagnostics.fit.misfit for posterior in single_pass) > 1.5
    assert np.median([posterior.diagnostics.fit.misfit for posterior in refined]) < 1.2
    single_pass_error, refined_error = (
        (torch.stack([posterior.mean for posterior in posteriors]) - fields).norm()
        for posteriors in (single_pass, refined)
    )
    assert refined_error < 0.9 * single_pass_error


@pytest.mark.parametrize(("gain", "lesion_contrast"), [(0.8, 0), (1.2, 0), (1, 5), (1, -3)])
def test_an_update_does_not_hide_a_mismatch(sampler, gain, lesion_contrast):
    fields = make_fields(2, 2)
    fields[:, 4:7, 4:7] += lesion_contrast
    y = gain * sampler.problem.simulate(fields, seed=0)
    for posterior in sampler.sample(y, draws=32, seed=0):
        assert any("no evidence" in text for text in posterior.diagnostics.failed_checks)
        assert not posterior.diagnostics.trusted


def test_perturbed_counts_have_the_mean_of_the_measurement():
    problem = gi.InverseProblem(lambda x: x, gi.PoissonNoise(10.0))
    counts = torch.tensor([0.0, 1.0, 7.0], dtype=torch.float64)
    rng = torch.Generator().manual_seed(0)
    perturbed = MeasurementLikelihood(problem, counts).perturb_measurement(50_000, rng)
    torch.testing.assert_close(perturbed.mean(0), counts, atol=0.05, rtol=0)


def test_refined_draws_are_the_same_if_streamed_or_loaded(sampler, tmp_path, monkeypatch):
    y = sampler.problem.simulate(make_fields(1, 3)[0], seed=0)
    expected = sampler.sample(y, draws=40, seed=0).samples
    loaded = gi.load(sampler.save(tmp_path / "sampler"), model=sampler.problem.model)
    monkeypatch.setattr(sampler_module, "MAX_STORED_VALUES", 0)
    posterior = loaded.sample(y, draws=40, seed=0)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(posterior.samples, expected)


@pytest.fixture(scope="module")
def denoiser():
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=0.3), input_shape=(14, 14))
    fields = gi.fields.rectangles(1000, (14, 14), seed=0)
    return gi.train_amortized(fields, problem=problem, steps=250, width=16, batch_size=16, seed=0)


def simulate_corner_feature(problem):
    """The examples are at most 4, and 0 in this corner."""
    field = gi.fields.rectangles(1, (14, 14), seed=1)[0]
    field[:2, :2] = 6.0
    return problem.simulate(field, seed=0)


def replace_model(sampler, model):
    modified = copy.copy(sampler)
    modified.problem = gi.InverseProblem(model, sampler.problem.noise)
    return modified


def test_trusted_draws_are_not_refined(denoiser):
    y = denoiser.problem.simulate(gi.fields.rectangles(10, (14, 14), seed=2), seed=0)
    single_pass, refined = (
        denoiser.sample(y, draws=32, refine=refine, seed=0) for refine in (False, True)
    )
    assert any(posterior.diagnostics.trusted for posterior in single_pass)
    for expected, actual in zip(single_pass, refined, strict=True):
        assert actual.diagnostics.trusted == expected.diagnostics.trusted
        assert torch.equal(actual.samples, expected.samples) or not expected.diagnostics.trusted


def test_a_feature_that_no_example_has_is_recovered_past_the_bounds(denoiser):
    y = simulate_corner_feature(denoiser.problem)
    assert denoiser.sample(y, draws=64, refine=False, seed=0).mean[:2, :2].max() < 1
    posterior = denoiser.sample(y, draws=64, seed=0)
    assert (posterior.mean[:2, :2] - 6).abs().max() < 1
    assert posterior.std[:2, :2].mean() == pytest.approx(0.3, rel=0.25)
    assert any("inconsistent with" in text for text in posterior.diagnostics.failed_checks)


def test_a_model_that_rejects_the_departure_still_gives_a_posterior(denoiser):
    def predict_within_range(fields):
        if fields.max() > 5:
            raise ValueError("out of range")
        return fields

    y = simulate_corner_feature(denoiser.problem)
    posterior = replace_model(denoiser, predict_within_range).sample(y, draws=32, seed=0)
    assert not posterior.diagnostics.trusted and posterior.samples.max() <= 4
    assert any("out of range" in text for text in posterior.diagnostics.advisories)


@pytest.mark.parametrize("finite_differences", [False, True])
def test_a_model_without_an_analytic_gradient_keeps_the_single_pass(denoiser, finite_differences):
    model = fm.NumpyModel(
        np.copy, input_shape=(14, 14), output_shape=(14, 14), finite_differences=finite_differences
    )
    y = simulate_corner_feature(denoiser.problem)
    posterior = replace_model(denoiser, model).sample(y, draws=32, seed=0)
    expected = denoiser.sample(y, draws=32, refine=False, seed=0)
    assert torch.equal(posterior.samples, expected.samples)


@pytest.mark.parametrize("spread_ratio", [0.7, 1.2])
def test_the_inflation_corrects_a_significant_spread_ratio(spread_ratio):
    squared_errors = 1 + 0.1 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    moments = torch.stack([torch.full((32,), spread_ratio**2), squared_errors], dim=1)
    assert compute_inflation(moments) == pytest.approx(2**0.5 / spread_ratio, rel=0.03)


def test_the_inflation_ignores_sampling_error_and_too_few_cases():
    noisy_moments = torch.tensor([[1.0, 0.1], [1.0, 2.3]]).repeat(4, 1)
    assert compute_inflation(noisy_moments) == 2**0.5
    assert compute_inflation(torch.tensor([[1.0, 4.0]]).repeat(3, 1)) == 2**0.5


@pytest.mark.slow
def test_training_fits_the_inflation_and_sampling_uses_it(sampler, monkeypatch):
    fitted_moments = []

    def record_moments(moments):
        fitted_moments.append(moments)
        return 2.5

    monkeypatch.setattr(update_validation, "compute_inflation", record_moments)
    inflated = train_sampler(sampler.problem, steps=256)
    assert fitted_moments[0].shape == (8, 2) and (fitted_moments[0][:, 0] > 0).all()
    y = sampler.problem.simulate(make_fields(1, 4)[0], seed=0)
    inflated_std = inflated.sample(y, draws=32, seed=0).std.mean()
    inflated.held_out = replace(inflated.held_out, update_inflation=1.0)
    assert inflated_std > 1.1 * inflated.sample(y, draws=32, seed=0).std.mean()
