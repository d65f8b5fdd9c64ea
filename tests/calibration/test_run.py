import warnings

import numpy as np
import pytest

import ganinverse as gi


def test_a_prior_is_calibrated_on_its_own_draws_and_not_on_wider_ones():
    prior = gi.GaussianPrior(np.zeros(30), 1.0)
    problem = gi.InverseProblem(lambda x: x[:, :10], gi.GaussianNoise(std=1.0), input_shape=(30,))
    fields = prior.sample(6, seed=0)
    assert gi.calibrate(prior, problem, fields, seed=0).spread_ratio == pytest.approx(1, abs=0.15)
    assert gi.calibrate(prior, problem, 2 * fields[:4], seed=0).too_narrow


def test_an_untrained_network_scores_worse_than_the_exact_gaussian():
    fields = gi.GaussianPrior(np.zeros(4), 1.0).sample(2060, seed=0)
    problem = gi.InverseProblem(lambda x: (3 * x).sinh(), gi.GaussianNoise(0.1), input_shape=(4,))
    with warnings.catch_warnings(action="ignore"):
        sampler = gi.train_amortized(fields[60:], problem=problem, steps=1, seed=0)
    calibration = gi.calibrate(sampler, problem, fields[:60], seed=0)
    assert calibration.baseline.spread_ratio == pytest.approx(1, abs=0.3)
    assert calibration.baseline.rms_error < 0.03
    assert "fitted Gaussian does better" in calibration.verdict
