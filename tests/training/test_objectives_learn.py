"""Each objective improves on its initial network. Every test fails at a learning rate of zero."""

import pytest
import torch

import ganinverse as gi

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# A learning rate above the defaults makes 30 to 100 steps enough.
OPTIONS = {"learning_rate": 0.01, "seed": 0, "device": "cpu"}
FIELDS = gi.fields.inclusions(300, (9, 10), radius=(0.2, 0.4), seed=0)
INPUTS, NOISE = torch.randn(2, 600, 1, generator=torch.Generator().manual_seed(0))
QUERIES = torch.linspace(-1.5, 1.5, 7)[:, None]


def test_a_wasserstein_prior_learns_a_correlation():
    vectors = torch.cat([INPUTS, 0.1 * NOISE - INPUTS], dim=1)
    draws = gi.train_prior(vectors, steps=30, width=2, **OPTIONS).sample(500, seed=0)
    assert torch.corrcoef(draws.T)[0, 1] < -0.8
    assert draws.std(0).tolist() == pytest.approx([1, 1], abs=0.4)


def test_a_variational_prior_lowers_its_validation_loss():
    options = {"width": 4, "latent_dim": 4, **OPTIONS}
    record = gi.train_prior(FIELDS, objective="variational", steps=30, **options).record
    assert record.scores[30] < record.scores[0] - 0.04


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "scored", "steps": 60, "width": 8, "batch_size": 128},
        {"objective": "plain", "steps": 40, "width": 4, "batch_size": 64},
    ],
    ids=["scored", "plain"],
)
def test_an_amortized_sampler_learns_a_nonlinear_mean(options):
    """The field is the square of the measurement, so the linear estimator is a constant."""
    fields = INPUTS.square() + 0.2 * NOISE
    sampler = gi.train_amortized(fields, measurements=INPUTS, **options, **OPTIONS)
    means = torch.stack([result.mean for result in sampler.sample(QUERIES, draws=50, seed=0)])
    assert (means - QUERIES.square()).abs().mean() < 0.7  # Untrained: 0.9 to 1.1.


def test_amortized_regression_lowers_the_squared_error():
    options = {"steps": 30, "width": 8, "batch_size": 16, "components": 2, **OPTIONS}
    sampler = gi.train_amortized(FIELDS, measurements=FIELDS, objective="regression", **options)
    assert sampler.record.scores[30] < 0.6 * sampler.record.scores[0]


def test_a_scored_surrogate_learns_a_nonlinear_dependence_between_outputs():
    """The trend and the initial Gaussian treat the outputs as independent."""
    outputs = torch.cat([NOISE, NOISE.abs()], dim=1)
    surrogate = gi.train_surrogate(INPUTS, outputs, steps=100, depth=2, width=32, **OPTIONS)
    draws = surrogate.sample(QUERIES, draws=100, seed=0).flatten(0, 1)
    assert (draws[:, 0].abs() - draws[:, 1]).abs().mean() < 0.65  # Untrained: 0.9.


def test_a_paper_surrogate_learns_the_mean():
    options = {"steps": 40, "width": 32, "batch_size": 64, **OPTIONS}
    surrogate = gi.train_surrogate(INPUTS, INPUTS + 0.3 * NOISE, objective="paper", **options)
    assert (surrogate.mean(QUERIES, seed=0) - QUERIES).abs().mean() < 0.3
