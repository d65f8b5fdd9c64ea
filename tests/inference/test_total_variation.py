import numpy as np
import pytest
import torch
from skimage.restoration import denoise_tv_chambolle

import forward_models as fm
import ganinverse as gi

SHAPE = (12, 15)
NOISE_STD = 0.2
BOUNDS = (-1.0, 3.0)
FIELDS = gi.fields.inclusions(3, SHAPE, radius=0.3, conductivity=2.0, seed=0).double()
DENOISING = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=NOISE_STD), input_shape=SHAPE)
MEASUREMENTS = DENOISING.simulate(FIELDS, seed=0)


def test_each_row_with_its_own_weight_agrees_with_chambolles_algorithm():
    weights = [1.0, 4.0, 8.0]
    estimates = gi.total_variation(DENOISING, MEASUREMENTS, weight=weights, bounds=BOUNDS)
    for estimate, y, weight in zip(estimates, MEASUREMENTS.numpy(), weights, strict=True):
        exact = denoise_tv_chambolle(y, weight * NOISE_STD**2, eps=1e-12, max_num_iter=5000)
        assert np.linalg.norm(estimate.numpy() - exact) < 0.05 * np.linalg.norm(y - exact)


def test_without_a_weight_it_is_the_nearest_field_within_the_bounds():
    estimate = gi.total_variation(DENOISING, MEASUREMENTS[0], weight=0, bounds=(1, 2))
    assert torch.allclose(estimate, MEASUREMENTS[0].clamp(1, 2), atol=0.01)


def test_missing_readings_are_filled_from_their_neighbors():
    y = torch.full((2, *SHAPE), 2.0)
    y[1, 4:7, 4:7] = torch.nan
    assert (gi.total_variation(DENOISING, y, weight=1, bounds=BOUNDS) - 2).abs().max() < 0.01


def test_a_conductivity_is_estimated_in_its_logarithm():
    problem = gi.InverseProblem(fm.HeatConduction(SHAPE), gi.GaussianNoise(std=0.001))
    y = problem.simulate(FIELDS[0], seed=0)
    estimate = gi.total_variation(problem, y, weight=3, bounds=(1, 10), transform="log")
    assert (estimate - FIELDS[0]).square().mean().sqrt() < 0.4 * FIELDS[0].std()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weight": -1}, "weight must be"),
        ({"weight": [1, 2]}, "or 3 of them"),
        ({"bounds": (2, 1)}, "low < high"),
        ({"transform": "log"}, "above zero"),
        ({"y": MEASUREMENTS.mT}, "has shape"),
        ({"problem": gi.InverseProblem(abs, DENOISING.noise)}, "input_shape"),
        (
            {"problem": gi.InverseProblem(torch.detach, DENOISING.noise, input_shape=SHAPE)},
            "has a gradient",
        ),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        gi.total_variation(
            **{"problem": DENOISING, "y": MEASUREMENTS, "weight": 1, "bounds": BOUNDS} | overrides
        )
