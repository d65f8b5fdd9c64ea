import numpy as np
import pytest
import torch
from scipy import stats

import forward_models as fm
import ganinverse as gi
from ganinverse.problem.noise import LowRankGaussianNoise
from ganinverse.runtime.budget import Budget

SHAPE = (13, 13)
FIELDS = gi.fields.gaussian_random_fields(500, SHAPE, length=0.3, std=0.4, seed=0).exp().double()
FINE = fm.HeatConduction(SHAPE)
NOISE = gi.GaussianNoise(std=1e-4)


@pytest.fixture(scope="module")
def corrected():
    coarse = fm.HeatConduction((5, 5))
    return gi.train_discrepancy(FIELDS[100:], coarse=coarse, fine=FINE, steps=5, seed=0)


def test_the_correction_reduces_the_error_and_the_noise_includes_the_remainder(corrected):
    error_before, error_after = corrected.rms_errors
    errors = corrected(FIELDS[:100]) - FINE(FIELDS[:100])
    assert error_after < 0.2 * error_before
    assert errors.square().mean().sqrt() == pytest.approx(error_after, rel=0.4)
    y = gi.InverseProblem(FINE, NOISE).simulate(FIELDS[:100], seed=0)
    noise = gi.InverseProblem(corrected, NOISE).noise
    assert NOISE.normal_scores(y, corrected(FIELDS[:100])).std() > 10
    assert 0.6 < noise.normal_scores(y, corrected(FIELDS[:100])).std() < 1.2


def test_the_model_is_deterministic_with_independent_rows_and_a_correct_gradient(corrected):
    fields = FIELDS[:3].clone().requires_grad_()
    assert torch.equal(corrected(fields), corrected(fields))
    assert torch.allclose(corrected(fields)[1], corrected(fields[1:2])[0], atol=1e-7)
    (gradient,) = torch.autograd.grad(corrected(fields).square().sum(), fields)
    step = 1e-3 * (FIELDS[3:6] - 1)
    forward_value, backward_value = (
        corrected(FIELDS[:3] + sign * step).square().sum() for sign in (1, -1)
    )
    assert torch.isclose((gradient * step).sum(), (forward_value - backward_value) / 2, rtol=1e-3)


def test_its_error_passes_through_sensors_and_files(corrected, tmp_path):
    with_sensors = gi.InverseProblem(fm.Sensors(corrected, [(0.5, 0.5)]), NOISE)
    assert torch.allclose(
        with_sensors.noise.compute_error_factor().norm(), corrected.error_factor[:, 6, 6].norm()
    )
    loaded = gi.load(corrected.save(tmp_path / "model"))
    assert torch.equal(loaded(FIELDS[:2]), corrected(FIELDS[:2]))
    assert torch.equal(loaded.error_factor, corrected.error_factor)
    with pytest.raises(ValueError, match="only be added to GaussianNoise"):
        gi.InverseProblem(corrected, gi.StudentTNoise(1.0))


@pytest.mark.parametrize("correlated", [False, True])
def test_low_rank_noise_is_the_gaussian_with_the_summed_covariance(correlated):
    rng = np.random.default_rng(0)
    base_covariance = 0.04 * (np.eye(4) + 0.5 * correlated)
    factor, std, residual = (torch.tensor(rng.normal(size=s)) for s in ((2, 4), 4, (3, 4)))
    base = gi.GaussianNoise(covariance=base_covariance) if correlated else gi.GaussianNoise(std=0.2)
    noise = LowRankGaussianNoise(base, factor, std.abs())
    covariance = base_covariance + (factor.T @ factor + std.square().diag()).numpy()
    for indices in ([0, 1, 2, 3], [0, 3]):
        density = stats.multivariate_normal(cov=covariance[np.ix_(indices, indices)]).logpdf
        log_likelihood = noise.of_readings(torch.tensor(indices)).log_likelihood(
            residual[:, indices], torch.zeros(())
        )
        assert log_likelihood.numpy() == pytest.approx(density(residual[:, indices]))
    draws = noise.sample(torch.zeros(40_000, 4).double(), torch.Generator().manual_seed(0))
    assert draws.T.cov().numpy() == pytest.approx(covariance, abs=0.03 * covariance.max())


def test_models_that_do_not_match_are_refused():
    with_sensors = fm.HeatConduction((5, 5), sensors=[(0.5, 0.5)])
    with pytest.raises(ValueError, match="same readings"):
        gi.train_discrepancy(FIELDS, coarse=with_sensors, fine=FINE, steps=1)
    with pytest.raises(ValueError, match="agree on every"):
        gi.train_discrepancy(FIELDS, coarse=FINE, fine=FINE, steps=1)


def test_solves_stopped_by_the_time_limit_are_reported(monkeypatch):
    solved_fields = []

    def fine(fields):
        solved_fields.extend(fields)
        return FINE(fields)

    monkeypatch.setattr(Budget, "has_elapsed", lambda self, seconds: len(solved_fields) > 100)
    coarse = fm.HeatConduction((5, 5))
    with pytest.warns(RuntimeWarning, match=r"solve only 1\d\d of the 500 examples") as caught:
        model = gi.train_discrepancy(FIELDS, coarse=coarse, fine=fine, steps=1, seed=0)
    assert caught[0].filename == __file__
    assert str(caught[0].message) in model.surrogate.record.warnings
