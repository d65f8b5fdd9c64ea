import numpy as np
import pytest
import torch
from scipy import stats

import ganinverse as gi

PREDICTION = np.array([0.2, 1.0, 2.5])
STDS = np.array([0.1, 0.5, 2.0])
COVARIANCE = np.outer(STDS, STDS) * (0.4 * np.eye(3) + 0.6)
RATES = 500 * np.exp(-0.5 * PREDICTION) + 3
NOISE_MODELS = {
    "scalar": (gi.GaussianNoise(std=0.3), stats.norm(PREDICTION, 0.3)),
    "per entry": (gi.GaussianNoise(std=STDS), stats.norm(PREDICTION, STDS)),
    "full": (
        gi.GaussianNoise(covariance=COVARIANCE),
        stats.multivariate_normal(PREDICTION, COVARIANCE),
    ),
    "student": (gi.StudentTNoise(STDS, df=3), stats.t(3, PREDICTION, STDS)),
    "poisson": (gi.PoissonNoise(500, attenuation=0.5, dark=3), stats.poisson(RATES)),
}


@pytest.mark.parametrize("name", NOISE_MODELS)
def test_density_matches_scipy_and_draws_match_the_density(name):
    noise, reference = NOISE_MODELS[name]
    predictions = torch.from_numpy(PREDICTION).expand(5000, 3)
    measurements = noise.sample(predictions, torch.Generator().manual_seed(0))
    density = reference.logpmf if name == "poisson" else reference.logpdf
    expected = density(measurements.numpy()).reshape(5000, -1).sum(1)
    np.testing.assert_allclose(noise.log_likelihood(measurements, predictions), expected, atol=1e-9)
    scores = noise.normal_scores(measurements, predictions).numpy()
    np.testing.assert_allclose(np.cov(scores.T), np.eye(3), atol=0.07)
    assert stats.kstest(scores.flatten(), "norm").statistic < 0.025


@pytest.mark.parametrize(
    ("make_noise", "message"),
    [
        (lambda: gi.GaussianNoise(), "either std or covariance"),
        (lambda: gi.GaussianNoise(std=0), "above zero"),
        (lambda: gi.GaussianNoise(std=np.nan), "finite"),
        (lambda: gi.GaussianNoise(covariance=np.ones((2, 2))), "positive definite"),
        (lambda: gi.GaussianNoise(covariance=np.linalg.cholesky(COVARIANCE)), "Cholesky"),
        (lambda: gi.StudentTNoise(1.0, df=0), "df"),
        (lambda: gi.UnknownLevel(gi.PoissonNoise(10)), "guess"),
        (lambda: gi.PoissonNoise(10).check_measurement(torch.tensor([1.0, 0.3])), "raw counts"),
        (lambda: gi.GaussianNoise(std=STDS).check((3, 3)), r"\(3, 3\).*\(3,\)"),
        (lambda: gi.GaussianNoise(1).add_model_error(np.ones(9)), r"errors.*shape \(9,\)"),
        (lambda: gi.GaussianNoise(1).add_model_error(np.ones((3, 2))), "n >= 4"),
        (lambda: gi.GaussianNoise(1).add_model_error(np.full((9, 2), np.nan)), "errors.*finite"),
        (lambda: gi.GaussianNoise(STDS).add_model_error(np.ones((9, 2))), r"\(2,\).*\(3,\)"),
        (
            lambda: gi.UnknownLevel(gi.GaussianNoise(1).add_model_error(np.ones((9, 2)))),
            "without a model error",
        ),
    ],
)
def test_invalid_noise_is_rejected(make_noise, message):
    with pytest.raises(ValueError, match=message):
        make_noise()


def compute_covariance(noise, shape):
    """The covariance of a Gaussian `noise`, from its whitening matrix."""
    residuals = torch.eye(np.prod(shape), dtype=torch.float64).unflatten(1, shape)
    whitening = noise.normal_scores(residuals, torch.zeros(())).flatten(1)
    return (whitening @ whitening.T).inverse().numpy()


@pytest.mark.parametrize("name", ["per entry", "full"])
def test_add_model_error_adds_the_second_moment_of_the_errors(name):
    noise, _ = NOISE_MODELS[name]
    noise_covariance = compute_covariance(noise, (3,))
    rng = np.random.default_rng(0)
    factor = np.array([[2.0, 1.0, -1.0], [0.0, 1.0, 3.0]])
    bias = np.array([1.0, 0.0, 0.0])
    errors = bias + rng.normal(size=(40_000, 2)) @ factor
    second_moment = factor.T @ factor + np.outer(bias, bias)
    for error_count in (1, 2):
        noise = noise.add_model_error(errors)
        expected = noise_covariance + error_count * second_moment
        np.testing.assert_allclose(compute_covariance(noise, (3,)), expected, rtol=0.03, atol=0.2)


def test_add_model_error_covers_errors_outside_the_fitted_directions():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(600, 1, 1)) + 0.3 * rng.normal(size=(600, 20, 30))
    noise = gi.GaussianNoise(0.01).add_model_error(errors[:200])
    scores = noise.normal_scores(torch.from_numpy(errors[200:]), torch.zeros(()))
    assert float(scores.std()) == pytest.approx(1, abs=0.05)


def test_a_measured_error_and_a_corrected_models_error_each_count_once():
    def predict_identity(fields):
        return fields

    predict_identity.error_factor = torch.ones(1, 3)
    predict_identity.error_std = torch.full((3,), 0.5)
    noise = gi.GaussianNoise(0.1).add_model_error(np.random.default_rng(0).normal(size=(8, 3)))
    expected = compute_covariance(noise, (3,)) + 1 + 0.25 * np.eye(3)
    for _ in range(2):
        noise = gi.InverseProblem(predict_identity, noise).noise
        np.testing.assert_allclose(compute_covariance(noise, (3,)), expected, atol=0.01)
