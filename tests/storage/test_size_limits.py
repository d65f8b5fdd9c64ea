import numpy as np
import pytest
import torch
from torch import nn

import ganinverse as gi
from ganinverse import mcmc
from ganinverse.networks.generators import DenseGenerator, GridGenerator
from ganinverse.networks.mlp import ResidualMLP
from ganinverse.networks.unet import UNet
from ganinverse.surrogates.networks import Architecture, ConditionalEncoder

FIELDS = np.random.default_rng(0).normal(size=(60, 8, 9))
LARGE_FIELDS = np.random.default_rng(0).normal(size=(12, 256, 256))
PRIOR = gi.GaussianPrior(np.zeros((8, 9)), 1.0)
PROBLEM = gi.InverseProblem(torch.sinh, gi.GaussianNoise(std=1.0))
CALLS = {
    "train_prior": lambda **sizes: gi.train_prior(FIELDS, **sizes),
    "train_amortized": lambda **sizes: gi.train_amortized(FIELDS, problem=PROBLEM, **sizes),
    "train_surrogate": lambda **sizes: gi.train_surrogate(FIELDS[:, 0], FIELDS[:, 1], **sizes),
    "sample_posterior": lambda **sizes: gi.sample_posterior(PROBLEM, PRIOR, FIELDS[0], **sizes),
    "laplace_posterior": lambda **sizes: gi.laplace_posterior(PROBLEM, PRIOR, FIELDS[0], **sizes),
    "calibrate": lambda **sizes: gi.calibrate(PRIOR, PROBLEM, FIELDS, **sizes),
    "mcmc.sample": lambda **sizes: mcmc.sample(lambda x: -x.square().sum(1), FIELDS[0], **sizes),
    "LatentPrior": lambda **sizes: gi.LatentPrior(nn.Identity(), **sizes),
}
PARAMETERS = {
    "train_prior": "width latent_dim batch_size critic_steps",
    "train_amortized": "width batch_size components",
    "train_surrogate": "width depth latent_dim batch_size critic_steps generator_steps",
    "sample_posterior": "chains draws warmup ess",
    "laplace_posterior": "draws",
    "calibrate": "draws",
    "mcmc.sample": "draws warmup",
    "LatentPrior": "latent_dim",
}


@pytest.mark.parametrize(
    ("function", "name"),
    [(function, name) for function, names in PARAMETERS.items() for name in names.split()],
)
def test_an_absurd_size_is_refused_with_its_name_and_limit(function, name):
    with pytest.raises(ValueError, match=rf"{name} is 1,000,000,000, past the limit of \d"):
        CALLS[function](**{name: 10**9})


@pytest.mark.parametrize(
    "call",
    [
        lambda: CALLS["train_prior"](width=10**5),
        lambda: CALLS["train_prior"](latent_dim=10**6),
        lambda: ConditionalEncoder(Architecture(3, 3, 3, 4096, 200, False, False), 1, 200),
        lambda: CALLS["calibrate"](draws=10**8),
        lambda: gi.train_prior(LARGE_FIELDS, batch_size=60_000),
        lambda: gi.train_amortized(LARGE_FIELDS, problem=PROBLEM, batch_size=60_000),
        lambda: gi.sample_posterior(
            PROBLEM, gi.GaussianPrior(LARGE_FIELDS[0], 1.0), LARGE_FIELDS[0], chains=60_000
        ),
        lambda: GridGenerator((64, 64), 32, 4096),
        lambda: DenseGenerator(10**6, 32, 4096),
        lambda: UNet((64, 64), 2, 32, 4096),
        lambda: ResidualMLP(10**7, 32, 24),
    ],
)
def test_sizes_that_are_absurd_together_are_refused(call):
    with pytest.raises(ValueError, match="past the limit"):
        call()


def test_the_size_check_does_not_change_the_initial_weights():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        checked = GridGenerator((12, 12), 3, 2)
        torch.manual_seed(0)
        unchecked = GridGenerator.__new__(GridGenerator)
        GridGenerator.__init__.__wrapped__(unchecked, (12, 12), 3, 2)
    assert all(map(torch.equal, checked.parameters(), unchecked.parameters(), strict=True))
