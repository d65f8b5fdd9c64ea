"""A generator error over which only some of the readings are linear."""

import numpy as np
import pytest
import torch
from torch import nn

import ganinverse as gi
from ganinverse.networks.scaling import FieldScaling
from ganinverse.priors.generator_error.displacement import Displacement
from ganinverse.priors.generator_error.model import GeneratorError
from ganinverse.priors.outlier_detection import PCAOutlierDetector
from ganinverse.training.record import TrainingRecord

SIZE = 140
LINEAR_COUNT = 120
#: Of both the generator's error and the noise.
STD = 0.5


def predict_readings(fields):
    return torch.cat([fields[:, :LINEAR_COUNT], 8 * (0.9 * fields[:, LINEAR_COUNT:]).exp()], dim=1)


PROBLEM = gi.InverseProblem(predict_readings, gi.GaussianNoise(std=STD), input_shape=(SIZE,))


@pytest.fixture(scope="module")
def prior():
    """Its generator is zero, so its fields are the independent error alone."""
    zeros = torch.zeros(SIZE, dtype=torch.float64)
    scaling = FieldScaling(torch.stack([zeros - 9, zeros + 9]))
    scaling.std.fill_(1)
    generator = nn.Linear(2, SIZE, bias=False).double().requires_grad_(False)
    generator.weight.zero_()
    error = GeneratorError(
        Displacement((SIZE,), 0.0),
        share=0.3,
        variance=zeros + 1,
        weights=zeros[:1] + 1,
        mean=zeros,
        factor=zeros[None],
        independent_std=zeros + STD,
        global_factor=zeros[None][:0],
        saturation=zeros[:2],
    )
    return gi.TrainedPrior(
        generator,
        scaling,
        2,
        error=error,
        span=PCAOutlierDetector(torch.zeros(SIZE), torch.eye(SIZE), torch.ones(1, SIZE)),
        baseline=gi.GaussianPrior(np.zeros(SIZE), 4.0),
        record=TrainingRecord(0, False),
        example_directions=torch.eye(SIZE),
    )


def simulate_measurement():
    field = STD * torch.randn(SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return PROBLEM.simulate(field, seed=0)


def test_the_draws_fit_the_nonlinear_readings_and_use_the_linear_ones_once(prior):
    y = simulate_measurement()
    posterior = gi.sample_posterior(PROBLEM, prior, y, draws=200, chains=4, seed=0)
    assert posterior.latent.shape[:2] == (4, 200)
    assert posterior.diagnostics.fit.misfit < 1.15
    np.testing.assert_allclose(posterior.mean[:LINEAR_COUNT], y[:LINEAR_COUNT] / 2, atol=0.06)
    assert posterior.std[:LINEAR_COUNT].mean() == pytest.approx(STD / 2**0.5, rel=0.03)


def test_the_fit_does_not_hide_an_outlier_and_thinning_leaves_usable_chains(prior):
    y = simulate_measurement()
    y[5] = 6.0
    with pytest.warns(gi.UntrustedWarning, match=r"near entry \[5\]"):
        posterior = gi.sample_posterior(PROBLEM, prior, y, seed=0)
    assert posterior.mean[5] > 4
    assert posterior.diagnostics.chains.least_ess <= posterior.draws.count
    assert posterior.quantity(lambda field: field[0]).mcse > 0
