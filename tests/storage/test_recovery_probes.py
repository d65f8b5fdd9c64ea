"""Code edited after an interrupt, which agrees with the earlier code at a symmetric point."""

import itertools
import signal

import numpy as np
import pytest
import torch

import ganinverse as gi
from ganinverse import mcmc

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make_interrupting_function(function, interrupt_index):
    """`function`, sending SIGINT in the call with that index."""
    indices = itertools.count()

    def call_function(values):
        if next(indices) == interrupt_index:
            signal.raise_signal(signal.SIGINT)
        return function(values)

    return call_function


def test_a_rescaled_density_with_chains_at_its_mode_restarts():
    def sample(std, interrupt_index=None):
        log_density = make_interrupting_function(
            lambda x: -(x / std).square().sum(1) / 2, interrupt_index
        )
        return mcmc.sample(log_density, torch.zeros(4, 2), draws=100, warmup=30, seed=0).values

    expected = sample(0.1)
    with pytest.raises(KeyboardInterrupt):
        sample(1.0, interrupt_index=200)
    assert torch.equal(sample(0.1), expected)


def test_a_moved_sensor_under_a_uniform_prior_restarts():
    def sample(sensor_index, interrupt_index=None):
        model = make_interrupting_function(lambda x: x[:, [sensor_index]].sinh(), interrupt_index)
        problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.1))
        options = {"draws": 100, "warmup": 30, "chains": 4, "kernel": "hmc", "seed": 0}
        return gi.sample_posterior(problem, gi.GaussianPrior(np.zeros(2), 1.0), [3.0], **options)

    expected = sample(1)
    with pytest.raises(KeyboardInterrupt):
        sample(0, interrupt_index=150)
    torch.testing.assert_close(sample(1).mean, expected.mean)
