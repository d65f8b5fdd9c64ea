"""Measurements whose readings span orders of magnitude."""

import numpy as np
import pytest
import torch
from scipy import stats

import forward_models as fm
import ganinverse as gi
from ganinverse.amortized.linear_estimator import WarpedLinearEstimator, fit_linear_estimator
from ganinverse.amortized.warp import fit_warp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
SIMULATORS = {
    "counts": lambda theta, rng: rng.poisson(np.exp(2 + 3 * theta)),
    "log-normal": lambda theta, rng: 1e-9 * np.exp(4 * theta + rng.normal(0, 0.4, theta.shape)),
    "negative": lambda theta, rng: 1e4 - np.exp(2 * theta) + rng.normal(0, 0.05, theta.shape),
    "signed": lambda theta, rng: np.sinh(5 * theta) + rng.normal(0, 0.3, theta.shape),
    "cauchy": lambda theta, rng: theta + 0.1 * rng.standard_cauchy(theta.shape),
}


def fit_pairs(theta, y):
    """The linear estimator, and its RMS error on the last fifth of the pairs."""
    theta = torch.tensor(theta).float()
    y = torch.tensor(y).double()
    training_count = 4 * len(y) // 5
    validation_pairs = theta[training_count:], y[training_count:]
    rng = torch.Generator().manual_seed(0)
    estimator = fit_linear_estimator(
        theta[:training_count],
        y[:training_count],
        None,
        validation_pairs,
        allows_missing=False,
        max_rank=512,
        rng=rng,
    )
    return estimator, float(
        (estimator(y[training_count:]).estimate - theta[training_count:]).square().mean().sqrt()
    )


@pytest.mark.parametrize("name", SIMULATORS)
def test_the_linear_estimate_explains_most_of_the_variance(name):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(5000, 3))
    y = np.column_stack([SIMULATORS[name](theta[:, :2], rng), theta[:, 2]])
    estimator, rms_error = fit_pairs(theta, y)
    assert estimator.warp.is_warped.tolist() == [True, True, False]
    assert rms_error < 0.5  # Without the first two readings it is sqrt(2 / 3).


def test_the_warp_of_a_log_normal_reading_is_its_logarithm_and_is_invertible():
    scores = torch.tensor(np.random.default_rng(0).normal(size=(5000, 1)))
    readings = (3 * scores).exp()
    warp, _ = fit_warp(readings)
    assert np.corrcoef(warp(readings)[:, 0], scores[:, 0])[0, 1] > 0.995
    torch.testing.assert_close(warp.invert_warp(warp(readings)), readings)


def test_extreme_tails_are_warped_even_if_no_linear_estimate_gains():
    theta = np.random.default_rng(0).normal(size=(5000, 1))
    estimator, _ = fit_pairs(theta, np.exp(3 * theta**2))
    embedding = estimator(torch.tensor([[0.0], [1.0]]).exp().double() ** 3).embedding
    assert (embedding[1] - embedding[0]).abs().min() > 0.3


@pytest.mark.parametrize("degrees_of_freedom", [2, 1000])
def test_a_linear_model_stays_linear_whatever_the_prior(degrees_of_freedom):
    rng = np.random.default_rng(0)
    theta = rng.standard_t(degrees_of_freedom, (5000, 2))
    estimator, rms_error = fit_pairs(
        theta, theta @ [[1, 1], [1, -1]] + rng.normal(0, 0.01, (5000, 2))
    )
    assert not isinstance(estimator, WarpedLinearEstimator)
    assert rms_error == pytest.approx(0.01 / 2**0.5, rel=0.05)


@pytest.mark.parametrize("compact", [False, True])
def test_a_warped_grid_keeps_its_back_projection_and_is_saved(tmp_path, compact):
    fields = gi.fields.rectangles(400, (12, 12), seed=0)
    radon = fm.Radon((12, 12), angles_deg=np.arange(0, 180, 20))
    problem = gi.InverseProblem(radon, gi.StudentTNoise(0.05, df=1))
    options = {"steps": 2, "width": 4, "batch_size": 8, "gaps": 0.2, "seed": 0}
    sampler = gi.train_amortized(fields, problem=problem, **options)
    conditioner = sampler.conditioner
    sinograms = radon(fields[:2]).to(sampler.device)
    # The third map is linear in the readings, once the soft clipping is inverted.
    maps = 4 * (conditioner(sinograms).feature_maps[:, 2] / 4).sinh()
    actual = maps[0] - maps[1]
    expected = radon.fbp(sinograms[:1] - sinograms[1:])[0]
    torch.testing.assert_close(
        actual / actual.norm(), expected / expected.norm(), atol=1e-4, rtol=0
    )

    y = problem.simulate(fields[0], seed=0)
    y[0, :3] = torch.nan
    loaded = gi.load(sampler.save(tmp_path / "sampler", compact=compact))
    before, after = (model.sample(y, draws=4, seed=0).samples for model in (sampler, loaded))
    torch.testing.assert_close(after, before, atol=0.03 * compact, rtol=0)


@pytest.mark.slow
def test_counts_get_the_posterior_that_quadrature_gives():
    rng = np.random.default_rng(0)
    counts = np.array([2, 20])
    theta = rng.normal(size=(10_000, 2))
    measurements = SIMULATORS["counts"](theta, rng)
    sampler = gi.train_amortized(theta, measurements=measurements, steps=500, seed=0)
    posterior = sampler.sample(counts, draws=4000, seed=0)
    grid = np.linspace(-4, 4, 4001)[:, None]
    weights = stats.norm.pdf(grid) * stats.poisson.pmf(counts, np.exp(2 + 3 * grid))
    weights /= weights.sum(0)
    mean = (weights * grid).sum(0)
    std = np.sqrt((weights * (grid - mean) ** 2).sum(0))
    assert (abs(posterior.mean.numpy() - mean) < 0.25 * std).all()
    np.testing.assert_allclose(posterior.std, std, rtol=0.2)
    assert posterior.diagnostics.trusted
