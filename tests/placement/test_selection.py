import itertools
import runpy
from pathlib import Path

import pytest
import torch

import forward_models as fm
import ganinverse as gi

RNG = torch.Generator().manual_seed(0)
MATRIX = torch.randn(9, 4, generator=RNG, dtype=torch.float64)
MIXING = 0.4 * torch.randn(9, 9, generator=RNG, dtype=torch.float64)
VARIANCES = torch.tensor([4.0, 1.0, 1.0, 0.2], dtype=torch.float64)
PRIOR = gi.GaussianPrior(torch.zeros(4, dtype=torch.float64), VARIANCES)
STD = torch.linspace(0.2, 2, 9, dtype=torch.float64)


@pytest.mark.parametrize("correlated", [False, True])
def test_a_linear_gaussian_choice_is_the_best_of_all_subsets(correlated):
    covariance = MIXING @ MIXING.T + 0.01 * torch.eye(9) if correlated else STD.square().diag()
    noise = gi.GaussianNoise(covariance=covariance) if correlated else gi.GaussianNoise(STD)

    def compute_rms_error(indices):
        indices = list(indices)
        information = (
            MATRIX[indices].T @ covariance[indices][:, indices].inverse() @ MATRIX[indices]
        )
        return float((information + (1 / VARIANCES).diag()).inverse().diagonal().mean().sqrt())

    problem = gi.InverseProblem(lambda x: x @ MATRIX.T, noise)
    placement = gi.place_sensors(problem, PRIOR, 3, draws=40_000, seed=0)
    min_error = min(map(compute_rms_error, itertools.combinations(range(9), 3)))
    assert compute_rms_error(placement.chosen.tolist()) < 1.01 * min_error
    assert placement.rms_error == pytest.approx(min_error, rel=0.04)
    assert placement.prior_rms_error == pytest.approx(float(VARIANCES.mean().sqrt()), rel=0.04)


@pytest.mark.parametrize("noise", [gi.GaussianNoise(1.0), gi.PoissonNoise(500.0, attenuation=0.1)])
def test_layers_select_the_view_parallel_to_them(noise):
    layers = torch.rand(400, 8, 1, generator=torch.Generator().manual_seed(0)).expand(-1, 8, 8)
    problem = gi.InverseProblem(fm.Radon((8, 8), angles_deg=[0, 30, 60, 90, 120, 150]), noise)
    assert gi.place_sensors(problem, layers, 1, axis=0, seed=0).chosen.tolist() == [3]


def test_a_reading_that_no_linear_estimate_can_use_is_chosen():
    """The sign of x and its size give x. The other readings are x itself, with much more noise."""
    std = torch.tensor([0.01, 0.01, 0.4, 0.4, 0.4])
    problem = gi.InverseProblem(
        lambda x: torch.cat([x.sign(), x.abs(), x, x, x], 1), gi.GaussianNoise(std)
    )
    placement = gi.place_sensors(problem, gi.GaussianPrior(torch.zeros(1), 1.0), 2, seed=0)
    assert placement.chosen.tolist() == [0, 1] and placement.rms_error < 0.05


def test_the_readings_units_do_not_matter():
    def select_sensors(units):
        problem = gi.InverseProblem(lambda x: x @ MATRIX.T * units, gi.GaussianNoise(STD * units))
        return gi.place_sensors(problem, PRIOR, 3, seed=0).chosen.tolist()

    assert select_sensors(torch.logspace(-6, 6, 9)) == select_sensors(1.0)


def test_no_candidate_is_chosen_twice():
    problem = gi.InverseProblem(lambda x: x @ MATRIX.T, gi.GaussianNoise(10 * STD))
    assert gi.place_sensors(problem, PRIOR, 9, seed=0).chosen.tolist() == list(range(9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 10}, "only 9 candidates"),
        ({"count": 2, "axis": 1}, "axis is 1"),
        ({"count": 9, "draws": 20}, "at least 36 fields"),
    ],
)
def test_an_impossible_request_names_its_cause(options, message):
    problem = gi.InverseProblem(lambda x: x @ MATRIX.T, gi.GaussianNoise(1.0))
    with pytest.raises(ValueError, match=message):
        gi.place_sensors(problem, PRIOR, **options)


@pytest.mark.slow
def test_the_examples_sensors_outperform_regular_and_random_layouts(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/sensor_placement.py"))
    errors = example["compare_layouts"]("rectangles", tmp_path, examples=10_000)
    assert errors.pop("Chosen") < min(errors.values())
    assert (tmp_path / "rectangles.png").exists()
