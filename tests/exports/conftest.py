import warnings

import pytest
import torch

import ganinverse as gi
from ganinverse.geometry import Layout
from ganinverse.posterior.diagnostics import Diagnostics
from ganinverse.posterior.draws import FieldDraws


@pytest.fixture(scope="session")
def make_posterior():
    """A factory for a posterior of 12 independent draws near a field, generated in three chunks."""

    def build_posterior(field, layout=None, measurement=None, **options):
        field = torch.as_tensor(field, dtype=torch.float32)
        rng = torch.Generator().manual_seed(0)
        fields = field + 0.01 * torch.randn(12, *field.shape, generator=rng)
        return gi.Posterior(
            FieldDraws(lambda: iter(fields.split(5)), max_stored_values=0),
            torch.ones(2) if measurement is None else measurement,
            options.pop("diagnostics", Diagnostics()),
            layout or Layout(),
            **options,
        )

    return build_posterior


@pytest.fixture(scope="session")
def mcmc_posterior():
    """Three chains of eight draws of a 2x4 field, with an inferred noise level."""
    prior = gi.GaussianPrior(torch.zeros(2, 4), 1.0)
    problem = gi.InverseProblem(lambda x: x.cumsum(2), gi.UnknownLevel(gi.GaussianNoise(std=0.5)))
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        return gi.sample_posterior(
            problem, prior, torch.arange(8.0).reshape(2, 4), chains=3, draws=8, warmup=10, seed=0
        )
