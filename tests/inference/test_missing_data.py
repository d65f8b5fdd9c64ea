import numpy as np
import pytest
import torch
from scipy import stats

import ganinverse as gi

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(3, 6))
STDS = RNG.uniform(0.3, 1, 6)
CORRELATED = np.diag(STDS**2) + 0.2


@pytest.mark.parametrize("invert", [gi.sample_posterior, gi.laplace_posterior])
@pytest.mark.parametrize("covariance", [np.diag(STDS**2), CORRELATED], ids=["stds", "correlated"])
def test_missing_readings_give_the_exact_posterior_of_the_others(invert, covariance):
    noise = gi.GaussianNoise(
        **{"covariance": covariance} if covariance[0, 1] else {"std": STDS.reshape(2, 3)}
    )
    problem = gi.InverseProblem(lambda x: (x @ torch.tensor(MATRIX)).view(-1, 2, 3), noise)
    measurements = np.tile(np.ones(3) @ MATRIX, (3, 1))
    measurements[0, [0, 4]] = measurements[1, 1:] = np.nan
    prior = gi.GaussianPrior(np.zeros(3), 1.0)
    for y, posterior in zip(
        measurements, invert(problem, prior, measurements.reshape(3, 2, 3), seed=0), strict=True
    ):
        is_present = ~np.isnan(y)
        marginal_covariance = (MATRIX.T @ MATRIX + covariance)[np.ix_(is_present, is_present)]
        gain = MATRIX[:, is_present] @ np.linalg.inv(marginal_covariance)
        std = np.sqrt(np.diag(np.eye(3) - gain @ MATRIX[:, is_present].T))
        assert np.abs((posterior.mean.numpy() - gain @ y[is_present]) / std).max() < 0.15
        assert posterior.std.numpy() == pytest.approx(std, rel=0.1)
        evidence = stats.multivariate_normal(cov=marginal_covariance).logpdf(y[is_present])
        assert posterior.evidence.log == pytest.approx(evidence, abs=0.05)
        assert np.array_equal(posterior.diagnostics.fit.residual.isnan().flatten(), ~is_present)


def test_a_measurement_without_readings_is_refused():
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=1.0))
    with pytest.raises(ValueError, match="nothing is left"):
        gi.sample_posterior(problem, gi.GaussianPrior(np.zeros(2), 1.0), [np.nan] * 2)
