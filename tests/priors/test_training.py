from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ganinverse as gi
from ganinverse.priors.vae import build_whitened_decoder

OBJECTIVES = "wasserstein", "variational"


@pytest.mark.parametrize(
    ("shape", "objective"),
    [*product([(5, 17), (1, 12)], OBJECTIVES), ((7,), "wasserstein")],
)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_bounds_and_constant_pixels_are_preserved_for_any_shape_and_unit(shape, unit, objective):
    fields = unit * (1 + 9 * np.random.default_rng(0).random((60, *shape)))
    fields[..., 0] = 2 * unit
    prior = gi.train_prior(fields, steps=4, seed=0, objective=objective)
    draws = prior(
        20 * torch.randn(50, prior.latent_dim, generator=torch.Generator().manual_seed(0))
    )
    assert draws.shape == (50, *shape)
    assert fields.min() <= draws.min() < draws.max() <= fields.max()
    assert (draws[..., 0] == 2 * unit).all()
    assert np.isfinite(list(prior.record.scores.values())).all()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_steps_and_seed_reproduce_the_prior_without_changing_the_global_rng(objective):
    fields = gi.fields.inclusions(60, (12, 12), seed=0)
    state = torch.get_rng_state()
    first, second, reseeded = (
        gi.train_prior(fields, steps=6, seed=seed, objective=objective).sample(3, seed=0)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, reseeded)
    assert torch.equal(state, torch.get_rng_state())


def test_minutes_ends_training_before_the_steps_do():
    prior = gi.train_prior(gi.fields.inclusions(60, (12, 12), seed=0), minutes=0.05, steps=10**7)
    assert prior.record.steps < 10**7


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (np.ones((20, 1, 4, 4)), "no channel axis"),
        (np.eye(4), "At least 10"),
        (np.ones((20, 4)), "identical"),
        (np.where(np.eye(20), np.nan, 1), "NaN"),
        ([[1, 2], [3]], "one shape"),
        (np.broadcast_to(0.0, (10**6, 100, 100)), "limit"),
    ],
)
def test_invalid_examples_raise_an_error_that_names_the_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        gi.train_prior(fields, steps=1)


@pytest.mark.slow
def test_a_correlated_gaussian_is_learned_in_its_own_units():
    units = np.array([1e-3, 1e4])
    correlation = np.array([[1, 0.8], [0.8, 1]])
    fields = np.random.default_rng(0).multivariate_normal([5, -2], correlation, 5000) * units
    draws = gi.train_prior(fields, steps=1000, seed=0).sample(20_000, seed=0).numpy() / units
    np.testing.assert_allclose(draws.mean(0), [5, -2], atol=0.12)
    np.testing.assert_allclose(np.cov(draws.T), correlation, atol=0.15)


def test_the_variational_objective_rejects_vectors_and_critic_steps():
    with pytest.raises(ValueError, match="for vectors"):
        gi.train_prior(np.eye(12), objective="variational")
    with pytest.raises(ValueError, match="Leave out critic_steps"):
        gi.train_prior(np.eye(12).reshape(12, 3, 4), objective="variational", critic_steps=2)


@torch.no_grad()
def test_the_whitened_decoder_maps_a_standard_normal_to_the_aggregate_posterior():
    mixing = torch.tensor([[2.0, 1.0], [0.0, 0.5]])
    mean = torch.tensor([3.0, -1.0])
    latents = torch.randn(50_000, 2, generator=torch.Generator().manual_seed(0)) @ mixing + mean
    decoder = torch.nn.Linear(2, 2)
    decoder.weight.copy_(torch.eye(2))
    decoder.bias.zero_()
    model = SimpleNamespace(encoder=lambda x: (x, (0 * x + 0.5).log()), decoder=decoder)
    whitened = build_whitened_decoder(model, latents)
    covariance = mixing.T @ mixing + 0.25 * torch.eye(2)
    torch.testing.assert_close(whitened.bias, mean, atol=0.03, rtol=0)
    torch.testing.assert_close(whitened.weight @ whitened.weight.T, covariance, atol=0.06, rtol=0)


@pytest.mark.slow
def test_a_vae_reconstructs_held_out_phantoms_more_closely_than_a_gan():
    fields = gi.fields.shepp_logan(2000, (32, 32), seed=0)
    gan_prior, vae_prior = (
        gi.train_prior(fields, steps=400, seed=0, objective=objective) for objective in OBJECTIVES
    )
    assert vae_prior.error.share < 0.6 * gan_prior.error.share
    assert vae_prior.describe().startswith("Variational autoencoder")


@pytest.mark.slow
def test_rectangles_are_learned_better_than_by_a_gaussian():
    fields = gi.fields.rectangles(4000, seed=0)
    rectangles = gi.fields.all_rectangles().flatten(1)
    prior = gi.train_prior(fields, steps=1500, seed=0)

    def compute_nearest_distance(draws):
        return torch.cdist(draws.flatten(1), rectangles).amin(1).mean()

    draws = prior.sample(1000, seed=0)
    assert compute_nearest_distance(draws) < 0.7 * compute_nearest_distance(
        gi.GaussianPrior.fit(fields).sample(1000, seed=0)
    )
    assert (draws.std(0) - fields.std(0)).norm() < 0.2 * fields.std(0).norm()
