import math

import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.networks.scaling import FieldScaling
from ganinverse.refinement.inclusion import EllipticalInclusion
from ganinverse.refinement.likelihood import MeasurementLikelihood

SHAPE = (24, 28)
ROWS, COLUMNS = torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij")
IS_INSIDE = ((ROWS - 9.3) / 3.4) ** 2 + ((COLUMNS - 16.6 - 0.3 * (ROWS - 9.3)) / 4.6) ** 2 < 1
SCALING = FieldScaling(torch.linspace(0, 1, 10)[:, None, None].expand(10, *SHAPE))
NOISE_STD = 0.1
PROBLEM = gi.InverseProblem(lambda x: x, gi.GaussianNoise(NOISE_STD), input_shape=SHAPE)
BACKGROUND = torch.full(SHAPE, 0.5)


def search_inclusion(y):
    likelihood = MeasurementLikelihood(PROBLEM, y)
    return EllipticalInclusion.from_search(SCALING, likelihood, BACKGROUND, (10, 15))


@pytest.mark.parametrize("contrast", [0.9, -0.7])
@pytest.mark.parametrize("has_missing_row", [False, True])
def test_the_contrast_has_the_standard_error_of_a_mean(contrast, has_missing_row):
    truth = BACKGROUND + contrast * IS_INSIDE
    y = PROBLEM.simulate(truth, seed=0)
    if has_missing_row:
        y[9] = math.nan
    inclusion = search_inclusion(y)
    draws = inclusion(BACKGROUND.expand(200, *SHAPE), torch.Generator().manual_seed(0))
    standard_error = NOISE_STD / math.sqrt((IS_INSIDE & y.isfinite()).sum())
    assert draws[:, 9, 16].mean() == pytest.approx(0.5 + contrast, abs=4 * standard_error)
    assert 0.7 < draws[:, 9, 16].std() / standard_error < 2
    assert (((draws.mean(0) - 0.5) / contrast > 0.5) != IS_INSIDE).sum() <= 3
    assert inclusion.remove_effect(BACKGROUND)[IS_INSIDE].nanmean() == pytest.approx(0.5, abs=0.06)


def test_noise_alone_gives_no_inclusion():
    assert search_inclusion(PROBLEM.simulate(BACKGROUND, seed=0)) is None


@pytest.fixture(scope="module")
def smooth_fields():
    """Ramps with three random coefficients, all within (0.1, 0.9)."""
    coefficients = torch.rand(3, 600, 1, 1, generator=torch.Generator().manual_seed(0)) - 0.5
    return 0.5 + 0.25 * (
        coefficients[0] + coefficients[1] * ROWS / 24 + coefficients[2] * COLUMNS / 28
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
@pytest.mark.parametrize("route", [1, 2])
def test_both_routes_recover_an_inclusion_past_the_bounds(smooth_fields, route, tmp_path):
    problem = gi.InverseProblem(
        fm.Radon(SHAPE, angles_deg=torch.arange(12) * 15), gi.GaussianNoise(1.5)
    )
    y = problem.simulate(smooth_fields[0] + 0.8 * IS_INSIDE, seed=0)
    options = {"steps": 200, "width": 8, "batch_size": 16, "seed": 0}
    if route == 1:
        prior = gi.train_prior(smooth_fields[1:], objective="variational", latent_dim=3, **options)
        posterior = gi.sample_posterior(problem, prior, y, seed=0)
        assert posterior.latent.shape[:2].numel() == posterior.draws.count
    else:
        sampler = gi.train_amortized(smooth_fields[1:], problem=problem, **options)
        posterior = sampler.sample(y, draws=32, seed=0)
    recovered = (posterior.mean - smooth_fields[0])[IS_INSIDE].mean() / 0.8
    assert 0.75 < recovered < 1.15
    assert not posterior.diagnostics.trusted
    assert any("inconsistent with" in text for text in posterior.diagnostics.failed_checks)
    assert "inconsistent with" in gi.write_report(posterior, tmp_path / "report.html").read_text()
