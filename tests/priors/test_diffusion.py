"""The diffusion prior, against the closed-form denoisers of known distributions."""

import pytest
import torch

import ganinverse as gi
from ganinverse.linalg.separable import SeparableBasis


def make_binary_vectors(count=2000):
    return torch.randint(2, (count, 2), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def test_the_separable_basis_is_orthonormal_and_diagonalizes_a_separable_covariance():
    rng = torch.Generator().manual_seed(0)
    row_factor, column_factor = (torch.randn(size, size, generator=rng) for size in (3, 4))
    fields = row_factor @ torch.randn(20_000, 3, 4, generator=rng) @ column_factor
    basis = SeparableBasis((3, 4))
    basis.fit_directions(fields)
    coefficients = basis.to_coefficients(fields)
    torch.testing.assert_close(basis.to_fields(coefficients), fields, atol=1e-4, rtol=0)
    assert coefficients.norm() == pytest.approx(float(fields.norm()), rel=1e-4)
    assert (torch.corrcoef(coefficients.flatten(1).T) - torch.eye(12)).abs().max() < 0.04


@pytest.mark.parametrize("shape", [(7, 10), (1, 9)])
def test_draws_of_gaussian_examples_have_their_covariance(shape):
    rng = torch.Generator().manual_seed(0)
    fields = torch.randn(2000, *shape, generator=rng).cumsum(1).cumsum(2) + 50
    prior = gi.train_prior(fields, objective="diffusion", steps=2, width=2, seed=0)
    expected = torch.cov(fields.flatten(1).T)
    actual = torch.cov(prior.sample(2000, seed=0).flatten(1).T)
    assert (actual - expected).norm() < 0.12 * expected.norm()
    assert not len(prior.class_values)


def test_the_denoiser_of_random_signs_learns_the_hyperbolic_tangent():
    prior = gi.train_prior(make_binary_vectors(), objective="diffusion", steps=800, width=4, seed=0)
    noisy_fields = torch.linspace(-1.5, 1.5, 13)[:, None].expand(-1, 2)
    for level in (0.5, 1.0):
        actual = prior.denoiser(noisy_fields, torch.tensor([level]))
        assert (actual - (noisy_fields / level**2).tanh()).square().mean().sqrt() < 0.08
    draws = prior.sample(400, seed=0)
    assert draws.unique().tolist() == [-1, 1]
    assert abs(draws.mean()) < 0.15


def test_the_schedule_falls_to_the_lowest_level_and_skips_those_without_error():
    prior = gi.train_prior(make_binary_vectors(), objective="diffusion", steps=60, width=4, seed=0)
    levels = prior.error.create_schedule(20)
    log_steps = -levels.log().diff()
    assert levels[-1] == pytest.approx(0.01)
    assert log_steps.min() > 0
    assert log_steps[-1] > 2 * log_steps.median()


def test_a_compact_file_gives_nearly_the_same_draws(tmp_path):
    fields = gi.fields.gaussian_random_fields(200, (8, 8), seed=0)
    prior = gi.train_prior(fields.exp(), objective="diffusion", steps=3, seed=0)
    full_path = prior.save(tmp_path / "full")
    compact_path = prior.save(tmp_path / "compact", compact=True)
    expected = prior.sample(4, seed=0)
    assert torch.equal(gi.load(full_path).sample(4, seed=0), expected)
    torch.testing.assert_close(gi.load(compact_path).sample(4, seed=0), expected, rtol=0.02, atol=0)
    assert compact_path.stat().st_size < 0.7 * full_path.stat().st_size


@pytest.mark.parametrize("option", ["latent_dim", "critic_steps"])
def test_an_option_of_another_objective_is_refused(option):
    with pytest.raises(ValueError, match=f"Leave out {option}"):
        gi.train_prior(make_binary_vectors(), objective="diffusion", **{option: 3})
