import math

import numpy as np
import pytest
import torch
from scipy import fft

import forward_models as fm


@pytest.mark.parametrize("shape", [(28, 28), (9, 70), (130, 100)])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (2, 5), (7, 3)])
def test_a_sine_mode_decays_at_its_analytic_rate(shape, m, n):
    y, x = (torch.linspace(0, math.pi, node_count, dtype=torch.float64) for node_count in shape)
    mode = torch.outer(torch.sin(m * y), torch.sin(n * x))[None]
    model = fm.BackwardHeat(shape, diffusivity=0.2, time=0.7, length=3.0)
    decay = math.exp(-0.2 * 0.7 * math.pi**2 * (m**2 + n**2) / 9)
    torch.testing.assert_close(model(mode), decay * mode, rtol=0, atol=1e-13)


@pytest.mark.parametrize("diffusivity", [1e-4, 0.64, 50])
def test_a_rough_field_matches_the_full_sine_transform(diffusivity):
    field = np.random.default_rng(0).normal(size=(28, 61))
    decay = np.exp(-diffusivity / 4 * (np.arange(1, 27)[:, None] ** 2 + np.arange(1, 60) ** 2))
    expected = np.pad(fft.idstn(decay * fft.dstn(field[1:-1, 1:-1], type=1), type=1), 1)
    actual = fm.BackwardHeat((28, 61), diffusivity=diffusivity)(field[None])[0]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11 * np.abs(expected).max())


def test_the_boundary_is_ignored_on_input_and_zero_on_output():
    model = fm.BackwardHeat((6, 7), diffusivity=0.2)
    interior = torch.ones(1, 4, 5)
    result = model(torch.nn.functional.pad(interior, (1, 1, 1, 1), value=math.nan))
    assert torch.equal(result, model(torch.nn.functional.pad(interior, (1, 1, 1, 1))))
    assert result.count_nonzero() == result[:, 1:-1, 1:-1].count_nonzero() == 20


@pytest.mark.parametrize(
    "change",
    [{"shape": (2, 9)}, {"shape": (3, 10**5)}, {"diffusivity": 0}, {"time": -1}, {"origin": "top"}],
)
def test_invalid_arguments_raise(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        fm.BackwardHeat(**{"shape": (8, 8), "diffusivity": 1, **change})
