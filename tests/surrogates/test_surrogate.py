import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import ganinverse as gi
from ganinverse.surrogates.networks import Architecture, Autoencoder
from ganinverse.surrogates.objective import ReverseKLObjective


def compute_exact_moments(millimeters):
    return 1e5 + 4e3 * np.sin(millimeters / 80), 20 + millimeters


def sample_pairs(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 500, n)
    return x, rng.normal(*compute_exact_moments(x))


@pytest.fixture(scope="module")
def surrogate():
    return gi.train_surrogate(*sample_pairs(2000), steps=10, seed=0)


def test_statistics_match_a_heteroscedastic_process_in_other_units(surrogate):
    """For Gaussian noise the accuracy is the Gaussian process's, with hardly any training."""
    x = np.linspace(10, 490, 25)
    mean, std = compute_exact_moments(x)
    options = {"draws": 4000, "seed": 0}
    assert np.abs((surrogate.mean(x, **options)[:, 0].numpy() - mean) / std).max() < 0.35
    assert surrogate.variance(x, **options)[:, 0].sqrt().numpy() == pytest.approx(std, rel=0.25)
    quantiles = surrogate.quantiles(x, [0.05, 0.95], **options)[..., 0].numpy()
    assert stats.norm.cdf(quantiles, mean, std).mean(1) == pytest.approx([0.05, 0.95], abs=0.015)


def test_draws_are_seeded_independent_and_agree_with_the_statistics(surrogate):
    rng_state = torch.get_rng_state()
    x = np.full(700, 100.0)
    draws = surrogate.sample(x, draws=40, seed=1)
    assert draws.shape == (40, 700, 1) and len(draws.unique()) > 0.99 * draws.numel()
    assert torch.allclose(draws.mean(0), surrogate.mean(x, draws=40, seed=1))
    assert not torch.equal(draws, surrogate.sample(x, draws=40, seed=2))
    retrained = gi.train_surrogate(*sample_pairs(2000), steps=10, seed=0)
    assert torch.equal(draws, retrained.sample(x, draws=40, seed=1))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_encoding_recovers_the_latent(surrogate):
    x = torch.linspace(0, 500, 200)[:, None]
    latent = torch.linspace(-2, 2, 200)[None, :, None]
    assert torch.allclose(surrogate.encode(x, surrogate(x, latent)[0]), latent[0], atol=0.1)


def test_the_spread_grows_in_a_gap_and_extrapolation_is_flagged():
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], 200) * rng.uniform(2, 4, 200)
    trained = gi.train_surrogate(x, rng.normal(np.sin(2 * x), 0.05), steps=1, seed=0)
    std_near_data, std_in_gap = trained.variance([3.0, 0.0], seed=0).sqrt()
    assert std_near_data < 0.08 and std_in_gap > 0.3
    with pytest.warns(RuntimeWarning, match="1 of 2 inputs lie outside"):
        trained.mean([3.0, 40.0])


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_small_deterministic_design_is_not_overconfident(repeats):
    def evaluate_system(x):
        return np.sin(5 * x[:, :1]) * x[:, 1:2] + x[:, 2:] ** 2

    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(4):
        x = rng.uniform(size=(30, 3)).repeat(repeats, 0)
        test_inputs = rng.uniform(0.1, 0.9, (100, 3))
        trained = gi.train_surrogate(x, evaluate_system(x), steps=1, seed=0)
        low, high = trained.quantiles(test_inputs, [0.05, 0.95], draws=200, seed=0).numpy()
        is_covered.append(
            (low < evaluate_system(test_inputs)) & (evaluate_system(test_inputs) < high)
        )
    assert np.mean(is_covered) > 0.85


def test_inputs_without_nearby_examples_are_flagged():
    rng = np.random.default_rng(0)
    x = np.c_[rng.choice([0, 1], 100), rng.uniform(size=(100, 11))]
    trained = gi.train_surrogate(x, rng.normal(x[:, 0]), steps=1, seed=0)
    with pytest.warns(RuntimeWarning, match="between the few values"):
        trained.mean(np.full((1, 12), 0.5))
    with pytest.warns(RuntimeWarning, match="outside"):
        trained.mean([[1, 50, *[0.5] * 10]])
    with pytest.warns(RuntimeWarning, match="Column 0 of outputs spans -9999"):
        gi.train_surrogate(x, np.r_[-9999, rng.normal(size=99)], steps=1)


def test_outputs_are_correlated_and_constant_or_positive_ones_stay_so():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(600, 1))
    shared = rng.normal(size=(600, 1))
    y = np.hstack([x + shared, 1e-6 * (x - shared), np.exp(shared), np.full_like(x, 0.1)])
    draws = gi.train_surrogate(np.c_[x, 0 * x], y, steps=5, seed=0).sample([[0.5, 0]], seed=0)[:, 0]
    assert torch.corrcoef(draws[:, :2].T)[0, 1] < -0.97
    assert (draws[:, 2] > 0).all() and (draws[:, 3] == 0.1).all()


@pytest.mark.parametrize("objective", ["scored", "paper"])
@pytest.mark.parametrize("gridded", [False, True])
def test_every_architecture_trains_and_is_saved(objective, gridded, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 150))
    low = rng.normal(size=(60, 2))
    y = rng.normal(size=(60, 21)).astype(np.float32)
    options = {"objective": objective, "gridded": gridded, "generator_steps": 2}
    trained = gi.train_surrogate(x, y, lower=[low], steps=3, width=16, seed=0, **options)
    assert any(isinstance(module, nn.ConvTranspose1d) for module in trained.modules()) == gridded
    loaded = gi.load(trained.save(tmp_path / "surrogate"))
    draws = trained.sample(x[:4], lower=[low[:4]], draws=3, seed=0)
    assert draws.shape == (3, 4, 21) and draws.dtype == torch.float32 and draws.std(0).min() > 0
    assert torch.equal(draws, loaded.sample(x[:4], lower=[low[:4]], draws=3, seed=0))
    assert loaded.encode(x, y, lower=[low]).shape == (60, trained.latent_dim)


def test_the_published_losses_are_means_and_label_generated_pairs_one():
    networks = Autoencoder(Architecture(1, 3, 2, 8, 2, False, False), torch.zeros(0, 3))
    features = torch.randn(50, 1)
    real = torch.randn(50, 3)
    rng = torch.Generator()

    class Discriminator(nn.Module):
        def forward(self, features, outputs):
            return outputs[:, :1] + 1

    options = {"batch_size": 40, "entropy_weight": 1.5, "fit_weight": 0.25, "learning_rate": 1e-3}
    objective = ReverseKLObjective(
        networks, Discriminator(), features, real, is_scored=False, **options
    )
    batch = objective.sample_batch(rng)
    fake = batch.fake[:, 0]
    logits = fake[:, 0] + 1
    latent_errors = networks.encode(batch.features, fake) - batch.latent[:, 0]
    expected = (
        logits.mean()
        + 0.5 * latent_errors.square().mean()
        + 0.25 * (fake - batch.real).square().mean()
    )
    assert torch.allclose(objective.compute_generator_loss(batch), expected)
    likelihood = logits.sigmoid().log() + (1 - (batch.real[:, 0] + 1).sigmoid()).log()
    assert torch.allclose(objective.compute_critic_loss(batch, rng), -likelihood.mean())


def test_a_trained_surrogate_serves_as_a_lower_fidelity(tmp_path):
    x = np.linspace(0, 1, 200)
    low_fidelity = gi.train_surrogate(x, np.sin(40 * x), steps=1, seed=0)
    few_x = np.linspace(0, 1, 16)
    trained = gi.train_surrogate(
        few_x, 2 * np.sin(40 * few_x), lower=[low_fidelity], steps=1, seed=0
    )
    means = gi.load(trained.save(tmp_path / "surrogate")).mean(x, seed=0)
    assert np.abs(means.numpy().ravel() - 2 * np.sin(40 * x)).max() < 0.2


def test_each_of_two_lower_fidelities_has_its_weight():
    rng = np.random.default_rng(0)
    x, first, second = rng.normal(size=(3, 300))
    high = np.sin(x) + 2 * first - second + 0.1 * rng.normal(size=300)
    trained = gi.train_surrogate(x, high, lower=[first, second], steps=2, seed=0)
    means = trained.mean([0, 0, 0], lower=[[0, 1, 0], [0, 0, 1]], seed=0)[:, 0]
    assert means.tolist() == pytest.approx([0, 2, -1], abs=0.1)
    with pytest.raises(ValueError, match="2 lower fidelities"):
        trained.mean([0.0])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.ones(30), np.arange(31)), {}, "30 rows, but outputs has 31"),
        ((np.ones((30, 2, 2)), np.arange(30)), {}, r"inputs must have shape \(n, d\)"),
        ((np.arange(5), np.arange(5)), {}, "At least 16"),
        ((np.arange(30), np.ones(30)), {}, "identical"),
        (sample_pairs(30), {"lower": np.ones(30)}, "must be a list"),
        (sample_pairs(30), {"lower": [np.ones(29)]}, r"lower\[0\] has 29"),
        (sample_pairs(30), {"entropy_weight": 0.5}, "entropy_weight"),
        (sample_pairs(30), {"fit_weight": math.nan}, "fit_weight"),
        (sample_pairs(30), {"objective": "gan"}, "objective"),
    ],
)
def test_invalid_input_is_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        gi.train_surrogate(*arguments, steps=1, **options)


def test_pairs_that_are_not_finite_are_left_out(surrogate):
    x, y = sample_pairs(200)
    x[3] = np.nan
    y[5] = np.inf
    with pytest.warns(RuntimeWarning, match="2 of 200"):
        assert gi.train_surrogate(x, y, steps=1).mean([250.0]).isfinite().all()
    with pytest.raises(ValueError, match="finite"):
        surrogate.sample(x)
    with pytest.raises(ValueError, match=r"\(n, 1\)"):
        surrogate.sample(np.ones((3, 2)))


@pytest.mark.slow
def test_the_generator_learns_two_branches_that_no_gaussian_has():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=4000)
    y = rng.choice([-1, 1], 4000) * (0.5 + x) + 0.1 * rng.normal(size=4000)
    draws = gi.train_surrogate(x, y, steps=1000, seed=0).sample([0.5], draws=4000, seed=0)
    assert (draws > 0).double().mean() == pytest.approx(0.5, abs=0.06)
    assert ((draws.abs() - 1).abs() < 0.3).double().mean() > 0.9


@pytest.mark.slow
def test_the_published_objective_learns_a_spread_which_beta_narrows():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=4000)
    y = rng.normal(3 * x, 1)
    options = {"objective": "paper", "steps": 600, "width": 32, "seed": 0}
    plain, fitted = (
        gi.train_surrogate(x, y, fit_weight=beta, **options).sample([0.5], seed=0)
        for beta in (0, 5)
    )
    assert plain.mean() == pytest.approx(1.5, abs=0.3)
    assert plain.std() == pytest.approx(1, rel=0.3)
    assert fitted.std() < 0.7 * plain.std()
