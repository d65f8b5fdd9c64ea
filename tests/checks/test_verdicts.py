"""Failed solves and failed training, through both routes."""

import json
import math

import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.checks.failed_solves import check_failed_solves

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
PRIOR = gi.GaussianPrior(np.zeros(2), 1.0)


def solve_negative_half(field):
    if field[0] > 0:
        raise ArithmeticError("The solver did not converge.")
    return field


def make_truncated_problem(noise_std, has_gradient=False):
    gradient = {"gradient": lambda field, weights: weights} if has_gradient else {}
    model = fm.NumpyModel(solve_negative_half, input_shape=(2,), output_shape=(2,), **gradient)
    return gi.InverseProblem(model, gi.GaussianNoise(noise_std))


def has_failed_check(posterior, text):
    return any(text in message for message in posterior.diagnostics.failed_checks)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_failed_solves_that_halve_the_posterior_fail_mcmc(has_gradient):
    problem = make_truncated_problem(1.0, has_gradient)
    posterior = gi.sample_posterior(problem, PRIOR, np.zeros(2), seed=0, budget=40_000)
    assert has_failed_check(posterior, "Failed solves cut off")


def test_failed_solves_between_two_modes_cut_off_nothing():
    draws = 0.1 * PRIOR.sample(400, seed=0) + torch.tensor([[-1.5, 0.0], [1.5, 0.0]]).repeat(200, 1)

    def predict(fields):
        return fields.masked_fill(fields[:, :1].abs() < 0.5, math.nan)

    assert check_failed_solves(predict, draws, 2, torch.device("cpu")).value == 0


def test_failed_solves_far_from_the_posterior_leave_it_trusted():
    posterior = gi.sample_posterior(make_truncated_problem(0.1), PRIOR, [-1.5, 0.0], seed=0)
    assert posterior.diagnostics.trusted
    assert "separate mode" in posterior.diagnostics.advisories[0]


def test_failed_solves_fail_an_amortized_posterior_only_at_their_edge():
    fields = PRIOR.sample(4000, seed=0)
    sampler = gi.train_amortized(fields, problem=make_truncated_problem(0.2), steps=150, seed=0)
    at_edge, inside = sampler.sample([[0.0, 0.0], [-1.2, 0.0]], seed=0)
    assert has_failed_check(at_edge, "Failed solves cut off") and inside.diagnostics.trusted


@pytest.mark.parametrize("depends_on_field", [True, False])
def test_missing_stored_measurements_fail_unless_they_are_random(depends_on_field):
    fields = PRIOR.sample(2000, seed=0)
    measurements = fields + PRIOR.sample(2000, seed=1)
    measurements[fields[:, 0] > 1 if depends_on_field else slice(None, None, 6)] = math.nan
    sampler = gi.train_amortized(fields, measurements=measurements, steps=1, seed=0)
    assert has_failed_check(sampler.sample([0.0, 0.0]), "Failed solves") == depends_on_field


@pytest.mark.parametrize("route", [1, 2])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1}, "no real progress"),
        ({"steps": 60, "learning_rate": 1e-9}, "no real progress"),
        ({"steps": 60, "learning_rate": 1e30}, "diverged"),
    ],
)
def test_failed_training_fails_the_verdict(route, options, message):
    fields = PRIOR.sample(500, seed=0)
    problem = gi.InverseProblem(lambda x: 1.0 * x, gi.GaussianNoise(0.5), input_shape=(2,))
    if route == 1:
        prior = gi.train_prior(fields, seed=0, **options)
        posterior = gi.laplace_posterior(problem, prior, fields[0], seed=0)
    else:
        posterior = gi.train_amortized(fields, problem=problem, seed=0, **options).sample(fields[0])
    assert has_failed_check(posterior, message)


@pytest.mark.parametrize("is_level_known", [True, False])
def test_a_network_that_misfits_its_validation_cases_is_not_trusted(is_level_known, tmp_path):
    noise = gi.GaussianNoise(0.001)
    noise = noise if is_level_known else gi.UnknownLevel(noise, within=2)
    problem = gi.InverseProblem(fm.HeatConduction((12, 12)), noise)
    fields = gi.fields.inclusions(61, (12, 12), seed=0)
    sampler = gi.train_amortized(fields[1:], problem=problem, steps=30, width=8, seed=0)
    posterior = sampler.sample(problem.simulate(fields[0], seed=0), draws=40, seed=0)
    assert has_failed_check(posterior, "leaves part of the data unused")

    page = gi.write_report(posterior, tmp_path / "report.html").read_text()
    assert "Misfit on validation cases, median (at most 1.5)" in page
    assert "Misfit: RMS residual over the noise (at most 1.5)" in page
    assert 'alt="The local residual"' in page
    tests = json.loads(gi.write_summary(posterior, tmp_path / "summary.json").read_text())["tests"]
    assert tests[-1]["value"] > tests[-1]["limit"] == 1.5 and not tests[-1]["passed"]


def test_the_verdict_does_not_depend_on_the_number_of_draws():
    fields = gi.fields.rectangles(200, (10, 10), seed=0)
    problem = gi.InverseProblem(fm.BackwardHeat((10, 10), diffusivity=0.2), gi.GaussianNoise(0.3))
    sampler = gi.train_amortized(fields, problem=problem, steps=3, width=8, seed=0)
    y = problem.simulate(fields[0], seed=0)
    two_draws, all_draws = (sampler.sample(y, draws=count, seed=0).diagnostics for count in (2, 32))
    assert two_draws.checks == all_draws.checks
    assert torch.equal(
        two_draws.fit.local_residual.statistics, all_draws.fit.local_residual.statistics
    )


def test_a_report_maps_the_residual_of_a_model_without_a_gradient_around_missing_readings(tmp_path):
    problem = gi.InverseProblem(lambda x: x.numpy().repeat(3, 1), gi.GaussianNoise(1.0))
    y = [0.0, math.nan, 0.0, 1.0, 1.0, 1.0]
    posterior = gi.sample_posterior(problem, PRIOR, y, seed=0)
    local = posterior.diagnostics.fit.local_residual
    assert not local.is_backprojected and (local.statistics != 0).tolist().index(False) == 1
    assert "The local residual" in gi.write_report(posterior, tmp_path / "report.html").read_text()
