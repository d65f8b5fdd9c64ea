import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from ganinverse import mcmc


@pytest.fixture
def independent_draws():
    return np.random.default_rng(0).normal(size=(4, 1000, 2))


@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_independent_draws_pass_in_any_unit(independent_draws, unit):
    result = mcmc.diagnose(independent_draws * unit)
    assert result.converged
    assert not result.warnings
    assert result.mcse.numpy() / unit == pytest.approx(4000**-0.5, rel=0.15)


def test_ess_of_an_autoregressive_chain():
    series = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(8, 5000, 1)), axis=1)
    assert mcmc.diagnose(series).ess.item() == pytest.approx(40_000 * 0.2 / 1.8, rel=0.15)


@pytest.mark.parametrize("constant", [1, 4])
def test_constant_chains_never_pass(independent_draws, constant):
    independent_draws[:constant] = 0.0
    result = mcmc.diagnose(independent_draws)
    assert not result.converged
    assert f"{constant} of 4 chains never moved" in result.warnings[0]


def test_nan_a_shifted_chain_one_chain_and_divergences_never_pass(independent_draws):
    shifted = independent_draws.copy()
    with_nan = independent_draws.copy()
    shifted[0] += 1.5
    with_nan[0, 3, 1] = np.nan
    for values in (shifted, with_nan, independent_draws[:1], independent_draws[:, :20]):
        assert not mcmc.diagnose(values).converged
    assert not mcmc.diagnose(independent_draws, divergences=100).converged


def test_one_chain_of_many_in_its_own_mode_is_detected():
    values = torch.randn(256, 100, 1, generator=torch.Generator().manual_seed(0))
    assert mcmc.diagnose(values).converged
    values[0] += 30
    diagnostics = mcmc.diagnose(values)
    assert diagnostics.rhat.max() < 1.05
    assert "separate modes" in diagnostics.warnings[0]


@pytest.mark.parametrize("fault", ["location", "scale", "tail"])
def test_one_bad_quantity_among_many_good_ones_is_found(fault):
    rng = torch.Generator().manual_seed(0)
    values = torch.randn(16, 1000, 60, generator=rng)
    chain_effects = torch.randn(16, 1, generator=rng)
    if fault == "location":
        values[..., 7] += 0.5 * chain_effects
    elif fault == "scale":
        values[..., 7] *= (0.6 * chain_effects).exp()
    else:
        values[:2, :400, 7] = values[:2, :400, 7].abs() + 2.5
    assert not mcmc.diagnose(values).converged
