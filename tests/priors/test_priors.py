import numpy as np
import pytest
import torch
from torch import nn

import ganinverse as gi


def make_examples(count=200, shape=(6, 9)):
    return np.exp(np.random.default_rng(0).normal(size=(count, *shape)).cumsum(-1) / 3)


def make_stochastic_generator():
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 4)
    return nn.Sequential(*layers).train()


class MinimalPrior(gi.Prior):
    latent_dim = 2
    shape = (2,)

    def decode(self, latent):
        return latent.cumsum(1)


PRIORS = {
    "subclass": MinimalPrior,
    "gaussian": lambda: gi.GaussianPrior(np.zeros((2, 2)), np.eye(4) + 1),
    "independent": lambda: gi.GaussianPrior(np.ones(5), 2.0, transform="log"),
    "fitted": lambda: gi.GaussianPrior.fit(make_examples(), transform="log"),
    "latent": lambda: gi.LatentPrior(make_stochastic_generator(), 3),
    "trained": lambda: gi.train_prior(make_examples(), steps=2, seed=0),
    "trained vector": lambda: gi.train_prior(make_examples(shape=(5,)), steps=2, seed=0),
    "trained diffusion": lambda: gi.train_prior(
        make_examples(), objective="diffusion", steps=2, width=4, seed=0
    ),
    "trained diffusion vector": lambda: gi.train_prior(
        make_examples(shape=(5,)), objective="diffusion", steps=2, width=4, seed=0
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_contract(name):
    prior = PRIORS[name]()
    state = torch.get_rng_state()
    draws = prior.sample(5, seed=1)
    assert draws.shape == (5, *prior.shape)
    assert prior.field_spec.shape == prior.shape
    assert (prior.get_baseline() is not None) == name.startswith("trained")
    assert prior.is_gaussian == (name == "gaussian")
    assert len(prior.get_example_directions(torch.Generator())) == draws[0].numel()
    assert not draws.requires_grad
    assert torch.equal(draws, prior.sample(5, seed=1))
    assert not torch.equal(draws, prior.sample(5, seed=2))
    assert torch.equal(state, torch.get_rng_state())

    prior = prior.double()
    latent = torch.randn(
        3, prior.latent_dim, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    torch.testing.assert_close(prior(latent), torch.stack([prior(row) for row in latent]))
    assert torch.autograd.gradcheck(prior, latent[:1].requires_grad_(), fast_mode=True)


def test_a_users_module_is_not_modified():
    generator = make_stochastic_generator()
    initial_weights = {name: value.clone() for name, value in generator.state_dict().items()}
    gi.LatentPrior(generator, 3).sample(10, seed=0)
    assert all(module.training for module in generator.modules())
    assert all(weight.requires_grad for weight in generator.parameters())
    assert all(
        torch.equal(initial_weights[name], value) for name, value in generator.state_dict().items()
    )


def test_a_generator_that_draws_its_own_noise_is_rejected():
    with pytest.raises(ValueError, match="different fields for the same latent"):
        gi.LatentPrior(lambda z: z + torch.randn_like(z), 2)


@pytest.mark.parametrize("transform", [None, "log"])
def test_a_fitted_gaussian_has_the_examples_moments(transform):
    fields = make_examples(shape=(4,))
    fields[:, 2] = 3.0
    prior = gi.GaussianPrior.fit(fields, transform=transform)
    to_gaussian_space = np.log if transform else np.asarray
    draws = to_gaussian_space(prior.sample(40_000, seed=0).numpy())
    np.testing.assert_allclose(draws.mean(0), to_gaussian_space(fields).mean(0), atol=0.02)
    np.testing.assert_allclose(
        np.cov(draws.T), np.cov(to_gaussian_space(fields).T), rtol=0.05, atol=1e-12
    )


def test_few_examples_do_not_rule_out_new_fields():
    draws = gi.GaussianPrior.fit(make_examples(count=10)).sample(200, seed=0)
    assert torch.linalg.matrix_rank(draws.flatten(1)) == 54


def test_an_indefinite_covariance_is_rejected():
    with pytest.raises(ValueError, match="semi-definite"):
        gi.GaussianPrior(np.zeros(2), [[1, 2], [2, 1]])


def test_a_subclass_may_use_the_attribute_names_of_a_trained_prior():
    class OffsetPrior(gi.Prior):
        latent_dim = 2
        shape = (2,)

        def __init__(self):
            super().__init__()
            self.register_buffer("baseline", torch.full((2,), 100.0))
            self.error = torch.nn.Parameter(torch.zeros(2))

        def decode(self, latent):
            return self.baseline + self.error * latent

    prior = OffsetPrior()
    assert prior.get_baseline() is None
    assert (prior.sample(3, seed=0) == 100).all()
