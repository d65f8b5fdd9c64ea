import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.networks.texture import (
    INITIAL_GAIN,
    MAX_EDGE_STEP,
    MAX_NONLINEAR_FRACTION,
    TextureGenerator,
)
from ganinverse.priors.generator_error.projection import encode_examples
from ganinverse.priors.stationarity import select_texture_stride
from ganinverse.priors.trained import generate_outputs

SHAPE = (24, 27)


def sample_latents(generator, draw_count):
    return torch.randn(draw_count, generator.latent_dim, generator=torch.Generator().manual_seed(0))


def make_pores(field_count, seed):
    fields = gi.fields.gaussian_random_fields(field_count, SHAPE, length=0.15, seed=seed)
    return (fields > 0.5).float()


@pytest.fixture(scope="module")
def prior():
    return gi.train_prior(make_pores(600, 0), steps=150, width=8, batch_size=16, seed=0)


@pytest.mark.parametrize(
    ("make_fields", "expected_stride"),
    [
        (lambda: gi.fields.gaussian_random_fields(300, (48, 48), length=0.15, seed=0), 8),
        (lambda: gi.fields.gaussian_random_fields(300, (48, 48), length=0.03, seed=0), 2),
        (lambda: gi.fields.gaussian_random_fields(300, (48, 48), length=0.005, seed=0), None),
        (lambda: gi.fields.gaussian_random_fields(300, (48, 48), length=1.0, seed=0), None),
        (lambda: gi.fields.gaussian_random_fields(20, (48, 48), length=0.15, seed=0), None),
        (
            lambda: gi.fields.gaussian_random_fields(300, length=0.05, seed=0)[..., :1].expand(
                -1, -1, 64
            ),
            None,
        ),
        (lambda: gi.fields.rectangles(300, seed=0), None),
        (lambda: gi.fields.inclusions(600, (32, 32), seed=0), None),
    ],
    ids=["smooth", "fine", "white", "long range", "few", "layers", "fixed position", "one object"],
)
def test_only_a_stationary_texture_gets_a_spatial_latent(make_fields, expected_stride):
    fields = make_fields()
    assert select_texture_stride((fields - fields.mean()) / fields.std()) == expected_stride


def test_the_initial_filter_has_the_anisotropic_covariance_of_the_examples():
    examples = gi.fields.gaussian_random_fields(2000, (64, 96), length=0.05, seed=0)[:, :32, :32]
    generator = TextureGenerator((32, 32), 4, 4).requires_grad_(False)
    generator.fit_filter(examples)
    for weight in generator.correction.parameters():
        weight.zero_()
    draws = generator(sample_latents(generator, 2000)) / INITIAL_GAIN
    assert (draws.var(0) - 1).abs().max() < 0.3
    for axis, pixel_count in ((1, 63), (2, 95)):
        covariance = (draws.narrow(axis, 4, 28) * draws.narrow(axis, 0, 28)).mean()
        assert covariance == pytest.approx(np.exp(-((4 / pixel_count / 0.05) ** 2) / 2), abs=0.1)


def test_a_shift_of_the_latent_by_one_cell_shifts_the_field_by_the_stride():
    generator = TextureGenerator((40, 40), 4, 4).requires_grad_(False)
    latents = sample_latents(generator, 2)
    shifted = latents.unflatten(1, generator.latent_shape).roll(1, 2).flatten(1)
    torch.testing.assert_close(generator(shifted)[..., 14:30], generator(latents)[..., 10:26])


def test_steep_edges_are_softened_without_moving_them():
    generator = TextureGenerator(SHAPE, 4, 4).requires_grad_(False)
    generator.filter.weight *= 50
    latents = sample_latents(generator, 32)
    generator.fit_edge_gain(latents, torch.tensor([0.0]), torch.tensor([2.0]))
    offsets = (generate_outputs(generator, latents) - 1) / 2
    assert torch.equal(offsets > 0, generator(latents) > 1)
    steps = offsets.diff().abs()[offsets[..., 1:] * offsets[..., :-1] < 0]
    assert steps.mean() == pytest.approx(MAX_EDGE_STEP, rel=0.15)


def test_the_encoder_reproduces_held_out_fields(prior):
    examples = prior.scaling.standardize_fields(make_pores(8, 1))
    starts = torch.zeros(8, prior.latent_dim)
    latents = encode_examples(prior.generator, prior.scaling, starts, examples, np.inf)
    assert ((prior(latents) > 0.5) != (examples > 0)).float().mean() < 0.03


def test_a_stated_latent_dim_keeps_the_dense_latent():
    prior = gi.train_prior(make_pores(100, 0), steps=1, width=4, latent_dim=7, seed=0)
    assert prior.latent_dim == 7


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
@pytest.mark.parametrize(
    "noise",
    [gi.GaussianNoise(0.3), pytest.param(gi.StudentTNoise(0.3, df=30), marks=pytest.mark.slow)],
)
def test_a_texture_posterior_fits_the_data_without_speckle(prior, noise):
    truth = make_pores(1, 2)[0]
    problem = gi.InverseProblem(fm.Radon(SHAPE, angles_deg=torch.arange(8) * 22.5), noise)
    posterior = gi.sample_posterior(
        problem, prior, problem.simulate(truth, seed=0), chains=4, draws=10, warmup=20, seed=0
    )
    assert posterior.diagnostics.fit.misfit < 1.3
    assert ((posterior.mean > 0.5) != truth).float().mean() < 0.02
    local_max, negated_local_min = torch.max_pool2d(torch.stack([truth, -truth]), 5, 1, 2)
    interior_errors = (posterior.samples - truth)[:, local_max == -negated_local_min].abs()
    assert (interior_errors > 0.25).float().mean() < 0.01


def test_only_a_nonlinear_generator_is_penalized():
    generator = TextureGenerator(SHAPE, 4, 4).requires_grad_(False)
    for weight in generator.correction.parameters():
        weight.zero_()
    latents = sample_latents(generator, 64)
    outputs = generator(latents)
    assert generator.compute_nonlinearity_penalty(latents, 5 * outputs + 2) == 0
    # A Gaussian's sign has 2 / pi of its variance along that Gaussian.
    expected = ((1 - 2 / np.pi) ** 0.5 - MAX_NONLINEAR_FRACTION) * outputs[0].numel() ** 0.5
    penalty = generator.compute_nonlinearity_penalty(latents, outputs.sign())
    assert penalty == pytest.approx(expected, rel=0.1)
