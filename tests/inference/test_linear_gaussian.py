"""`laplace_posterior` of linear Gaussian problems, against their closed form."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import forward_models as fm
import ganinverse as gi
from ganinverse.mcmc import laplace as gaussian
from ganinverse.mcmc import linear_gaussian

DRAW_COUNT = 2000


def sample_normal(*shape):
    rng = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=rng, dtype=torch.float64)


@pytest.fixture(autouse=True)
def small_rank_limit(monkeypatch):
    """The low-rank curvature of nonlinear problems cannot solve any problem here."""
    monkeypatch.setattr(gaussian, "RANKS", (8,))


def assert_matches_closed_form(posterior, matrix, noise_covariance, y, has_evidence=True):
    """For the prior N(1, 4 I)."""
    precision = torch.eye(matrix.shape[1]) / 4 + matrix.T @ noise_covariance.inverse() @ matrix
    residual = y - matrix.sum(1)
    mean = 1 + torch.linalg.solve(precision, matrix.T @ noise_covariance.inverse() @ residual)
    cholesky_factor = torch.linalg.cholesky(precision)
    assert posterior.diagnostics.trusted
    assert ((posterior.map - mean) @ cholesky_factor).norm() < 0.05
    # The singular values of standard normal draws lie within sqrt(d / n) of 1.
    singular_values = torch.linalg.svdvals(
        (posterior.samples - mean) @ cholesky_factor / DRAW_COUNT**0.5
    )
    assert (singular_values - 1).abs().max() < (len(mean) ** 0.5 + 3) / DRAW_COUNT**0.5
    if has_evidence:
        marginal = stats.multivariate_normal(cov=4 * matrix @ matrix.T + noise_covariance)
        assert posterior.evidence.log == pytest.approx(marginal.logpdf(residual), abs=0.01)
    else:
        assert posterior.evidence is None


@pytest.mark.parametrize(
    ("reading_count", "latent_dim", "rank", "solver"),
    [
        (40, 70, 40, "cholesky"),
        (70, 40, 40, "cholesky"),
        (300, 200, 12, "sketch"),
        (30, 40, 30, "cg"),
    ],
)
def test_each_solver_is_exact(monkeypatch, reading_count, latent_dim, rank, solver):
    monkeypatch.setattr(linear_gaussian, "GRAM_BLOCK_ROWS", 16)
    if solver != "cholesky":
        longer_side = max(reading_count, latent_dim)
        monkeypatch.setattr(linear_gaussian, "SKETCH_RANKS", (10, 24))
        monkeypatch.setattr(linear_gaussian, "MAX_JACOBIAN_VALUES", 24 * longer_side)
    matrix = sample_normal(reading_count, rank) @ sample_normal(rank, latent_dim + 1)[:, 1:] / rank
    covariance = 0.01 * (torch.eye(reading_count, dtype=torch.float64) + 0.3)
    noise = gi.GaussianNoise(covariance=covariance)
    problem = gi.InverseProblem(lambda x: x @ matrix.T, noise, input_shape=(latent_dim,))
    prior = gi.GaussianPrior(np.ones(latent_dim), 4.0)
    measurements = problem.simulate(prior.sample(3, seed=0), seed=0)
    measurements[1, ::3] = math.nan
    posteriors = gi.laplace_posterior(problem, prior, measurements, draws=DRAW_COUNT, seed=0)
    for y, posterior in zip(measurements, posteriors, strict=True):
        mask = ~y.isnan()
        is_direct = solver != "cg" or int(mask.sum()) <= 24
        assert_matches_closed_form(
            posterior, matrix[mask], covariance[mask][:, mask], y[mask], is_direct
        )


def test_one_weak_nonlinear_reading_among_strong_linear_ones_is_not_overlooked(monkeypatch):
    monkeypatch.undo()
    problem = gi.InverseProblem(
        lambda x: torch.cat([1e5 * x[:, 1:], x[:, :1].square()], dim=1), gi.GaussianNoise(0.3)
    )
    with pytest.warns(gi.UntrustedWarning, match="rival modes"):
        gi.laplace_posterior(problem, gi.GaussianPrior(np.zeros(3), 1.0), [0, 0, 2.0], seed=0)


def test_a_model_that_is_linear_only_where_the_prior_has_its_mass_gets_its_true_mode():
    problem = gi.InverseProblem(lambda x: x + 3 * (x - 4).relu(), gi.GaussianNoise(0.01))
    with pytest.warns(gi.UntrustedWarning, match="prior cannot explain"):
        posterior = gi.laplace_posterior(problem, gi.GaussianPrior([0.0], 1.0), [8.0], seed=0)
    assert float(posterior.map) == pytest.approx(5, abs=1e-3)
    assert float(posterior.std) == pytest.approx(0.01 / 4, rel=0.1)


@pytest.mark.slow
def test_sparse_view_ct_with_9216_pixels_is_exact_and_trusted():
    shape = (96, 96)
    noise_std = 0.05
    radon = fm.Radon(shape, angles_deg=np.arange(0, 180, 12), detectors=128)
    problem = gi.InverseProblem(radon, gi.GaussianNoise(noise_std))
    prior = gi.GaussianPrior(torch.zeros(shape), 1.0)
    y = problem.simulate(prior.sample(1, seed=0)[0], seed=0)
    posterior = gi.laplace_posterior(problem, prior, y, draws=300, seed=0)

    pixels = torch.eye(math.prod(shape), dtype=torch.bool).split(512)
    matrix = torch.cat([radon(rows.double().view(-1, *shape)).flatten(1) for rows in pixels]).T
    cholesky_factor = torch.linalg.cholesky(
        matrix @ matrix.T + noise_std**2 * torch.eye(len(matrix))
    )
    gain = torch.linalg.solve_triangular(cholesky_factor, matrix, upper=False)
    scores = torch.linalg.solve_triangular(cholesky_factor, y.double().view(-1, 1), upper=False)[
        :, 0
    ]
    log_evidence = stats.norm.logpdf(scores).sum() - float(cholesky_factor.diagonal().log().sum())
    assert posterior.diagnostics.trusted
    assert (posterior.map.flatten() - scores @ gain).abs().max() < 1e-3
    variance_ratios = posterior.std.flatten().square() / (1 - gain.square().sum(0))
    assert float(variance_ratios.mean()) == pytest.approx(1, abs=0.005)
    assert posterior.evidence.log == pytest.approx(log_evidence, abs=0.05)
