import math
import warnings

import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.inference.initialization import InferenceContext
from ganinverse.inference.marginal_likelihood import MarginalLikelihood
from ganinverse.mcmc.coroutines import run_coroutine
from ganinverse.posterior.draws import FieldDraws
from ganinverse.problem.noise import LowRankGaussianNoise
from ganinverse.runtime.rng import make_rng
from ganinverse.storage import quantization
from ganinverse.storage.rounding import QuantizedMatrix

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# Past 1,024 entries, a baseline has an independent term as well as a factor.
SHAPE = (36, 32)
FIELDS = gi.fields.rectangles(400, SHAPE, seed=0)


def make_heat_problem(std):
    return gi.InverseProblem(fm.BackwardHeat(SHAPE, diffusivity=0.2), gi.GaussianNoise(std=std))


def save_and_load_compact(saveable, directory):
    compact_path = saveable.save(directory / "compact.safetensors", compact=True)
    assert (
        compact_path.stat().st_size
        < 0.5 * saveable.save(directory / "full.safetensors").stat().st_size
    )
    return gi.load(compact_path, device="cpu")


def assert_similar_posteriors(original, loaded, *, truth, tolerance):
    """Means are compared relative to their error, since short training underestimates the std."""
    error = (original.mean - truth).norm()
    assert (original.mean - loaded.mean).norm() < tolerance * error
    assert (original.std - loaded.std).norm() < tolerance * original.std.norm()


@pytest.fixture(scope="module")
def prior():
    with warnings.catch_warnings(action="ignore"):
        return gi.train_prior(FIELDS, steps=60, width=8, latent_dim=8, seed=0, device="cpu")


@pytest.mark.parametrize("error", [1e-5, 0.002, 0.1])
@pytest.mark.parametrize("smooth", [False, True])
def test_rounding_has_the_stated_error_in_every_unit_and_keeps_zeros(error, smooth):
    matrix = torch.randn(200, 300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrix = (matrix.cumsum(1).cumsum(1) if smooth else matrix) * torch.logspace(-9, 9, 300)
    matrix[7] = 0
    matrix[:, 11] = 0
    restored = QuantizedMatrix.from_matrix(matrix, error).to_matrix()
    relative_errors = ((restored - matrix).norm(dim=0) / matrix.norm(dim=0))[matrix.any(0)]
    assert 0.6 * error < relative_errors.min() < relative_errors.max() < 1.4 * error
    assert not restored[7].any() and not restored[:, 11].any()


@pytest.mark.parametrize("std", [1.0, 0.003])
def test_a_compact_sampler_gives_the_same_posterior_at_any_signal_to_noise_ratio(std, tmp_path):
    problem = make_heat_problem(std)
    sampler = gi.train_amortized(FIELDS, problem=problem, steps=10, width=16, seed=0, device="cpu")
    loaded = save_and_load_compact(sampler, tmp_path)
    y = problem.simulate(FIELDS[:3], seed=1)
    before = sampler.conditioner(y)
    after = loaded.conditioner(y)
    assert (before.embedding - after.embedding).abs().max() < 0.05
    assert (before.log_residual_rms - after.log_residual_rms).abs().max() < 0.002
    posteriors = (method.sample(y[0], draws=50, seed=0) for method in (sampler, loaded))
    assert_similar_posteriors(*posteriors, truth=FIELDS[0], tolerance=0.02)


@pytest.mark.parametrize("error_scale", [0.1, 10.0])
def test_a_models_error_is_rounded_and_still_whitens_its_own_draws(error_scale, tmp_path):
    rng = torch.Generator().manual_seed(0)
    base_problem = make_heat_problem(1.0)
    factor = error_scale * torch.randn(64, *SHAPE, generator=rng)
    noise = LowRankGaussianNoise(base_problem.noise, factor, torch.zeros(SHAPE))
    problem = gi.InverseProblem(base_problem.model, noise)
    sampler = gi.train_amortized(FIELDS, problem=problem, steps=1, width=4, seed=0, device="cpu")
    loaded = save_and_load_compact(sampler, tmp_path).problem.noise
    noise_free = torch.zeros(200, *SHAPE).double()
    assert not torch.equal(loaded.directions, noise.directions)
    errors = noise.sample(noise_free, rng)
    indices = torch.arange(1, noise_free[0].numel())
    for model, residuals in (
        (loaded, errors),
        (loaded.of_readings(indices), errors.flatten(1)[:, indices]),
    ):
        scores = model.normal_scores(residuals, 0 * residuals)
        assert scores.square().mean().sqrt() == pytest.approx(1, abs=0.01)


def test_a_compact_sampler_verifies_a_users_model_despite_a_model_error(tmp_path):
    factor = 0.1 * torch.randn(64, *SHAPE, generator=torch.Generator().manual_seed(0))
    noise = LowRankGaussianNoise(gi.GaussianNoise(1.0), factor, torch.zeros(SHAPE))
    problem = gi.InverseProblem(lambda x: 2 * x, noise)
    sampler = gi.train_amortized(FIELDS, problem=problem, steps=1, width=4, seed=0, device="cpu")
    path = sampler.save(tmp_path / "sampler.safetensors", compact=True)
    assert gi.load(path, model=problem.model).problem.model is problem.model
    with pytest.raises(ValueError, match="computes other values"):
        gi.load(path, model=lambda x: 3 * x)


@pytest.mark.slow
def test_a_compact_prior_gives_the_same_posterior(prior, tmp_path):
    problem = make_heat_problem(0.3)
    loaded = save_and_load_compact(prior, tmp_path)
    y = problem.simulate(FIELDS[0], seed=1)
    # A search would end at another mode for each prior, as it does for each seed. So both priors
    # get the same latents, and sample their error given those.
    contexts = [
        InferenceContext.from_arguments(problem, model, y, True, torch.device("cpu"))[0]
        for model in (prior, loaded)
    ]
    _, latents, _ = run_coroutine(contexts[0].find_starts(y, 8, math.inf, make_rng(0, "starts")))
    draws = []
    for context in contexts:
        marginal = MarginalLikelihood(
            problem,
            context.prior,
            latents,
            make_rng(0, "probes"),
            math.inf,
            differentiable=True,
            fits_measurement=True,
        )
        density = context.build_density(y, marginal)
        draws.append(FieldDraws(density.create_field_source(latents.repeat(250, 1), seed=0)))
    # Two sets of 2,000 independent draws differ by 0.03 of the std.
    assert_similar_posteriors(*draws, truth=FIELDS[0], tolerance=0.07)
    assert gi.laplace_posterior(problem, loaded, y, draws=64, seed=0).diagnostics.fit.misfit < 1.1


@pytest.mark.slow
def test_the_variance_of_dropped_components_becomes_independent(prior, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "FACTOR_VALUES", 0)
    loaded = save_and_load_compact(prior, tmp_path)
    for attribute in ("baseline", "error"):
        before = getattr(prior, attribute)
        after = getattr(loaded, attribute)
        assert before.factor[16:].any() and not after.factor[16:].any()
        original_variances, loaded_variances = (
            covariance.factor.square().sum(0) + covariance.independent_std.square()
            for covariance in (before, after)
        )
        assert (
            torch.allclose(loaded_variances, original_variances, rtol=0.2)
            and 0.99 < loaded_variances.sum() / original_variances.sum() < 1.02
        )
    assert torch.cosine_similarity(loaded.span.directions, prior.span.directions).min() > 0.99
    assert not any(map(loaded.span.is_outlier, loaded.scaling.standardize_fields(FIELDS[:20])))


def test_other_types_have_no_compact_form(tmp_path):
    with pytest.raises(ValueError, match="not a GaussianPrior"):
        gi.GaussianPrior.fit(FIELDS[:10]).save(tmp_path / "prior.safetensors", compact=True)
    assert not list(tmp_path.iterdir())
