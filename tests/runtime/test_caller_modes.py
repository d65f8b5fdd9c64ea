"""Entry points give the same bits inside a caller's autocast, no_grad or inference_mode."""

from functools import cache, partial

import pytest
import torch
from torch import nn

import forward_models as fm
import ganinverse as gi

pytestmark = pytest.mark.filterwarnings("ignore")
MODES = {
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}
OPTIONS = {"seed": 0, "device": "cpu"}
TRAINING_OPTIONS = {"steps": 3, "width": 4, **OPTIONS}


def sample_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def create_problem():
    """A closure whose tensors, like the noise's, are created in the caller's mode."""
    matrix = sample_normal(3, 2)
    noise = gi.GaussianNoise(torch.full((2,), 0.5, dtype=torch.float64))
    return gi.InverseProblem(lambda x: x @ matrix, noise, input_shape=(3,))


def create_prior():
    return gi.GaussianPrior(torch.zeros(3), torch.eye(3, dtype=torch.float64) + 0.5)


class WeightedNoise(gi.GaussianNoise):
    def __init__(self):
        super().__init__(0.5)
        self.weights = torch.full((2,), 0.9, dtype=torch.float64)

    def log_likelihood(self, measurement, prediction):
        return super().log_likelihood(measurement, prediction * self.weights)


def run_mcmc():
    generator = nn.Linear(3, 3)
    generator.load_state_dict({"weight": sample_normal(3, 3), "bias": sample_normal(3)})
    problem = gi.InverseProblem(create_problem().model, WeightedNoise())
    options = {"chains": 3, "draws": 4, "warmup": 2, "kernel": "hmc", "max_steps": 2, **OPTIONS}
    prior = gi.LatentPrior(generator, 3)
    return gi.sample_posterior(problem, prior, sample_normal(2), **options).samples


def run_laplace():
    problem = create_problem()
    measurement = sample_normal(2)
    return gi.laplace_posterior(problem, create_prior(), measurement, draws=4, **OPTIONS).samples


def run_maximize():
    scale = sample_normal(3, 3)
    return gi.mcmc.maximize(lambda x: -((x - 1) @ scale).square().sum(1), torch.zeros(2, 3))[0]


def run_total_variation():
    options = {"weight": 0.1, "bounds": (-3, 3), "iterations": 8, "device": "cpu"}
    return gi.total_variation(create_problem(), sample_normal(2), **options)


def run_prior_training():
    return gi.train_prior(sample_normal(60, 3), latent_dim=2, **TRAINING_OPTIONS).sample(4, seed=0)


def run_amortized():
    fields = gi.fields.inclusions(60, (9, 10), seed=0)
    measurement = sample_normal(2, 14)
    model = fm.Radon((9, 10), angles_deg=[0, 90], detectors=14)
    problem = gi.InverseProblem(model, gi.GaussianNoise(0.5))
    sampler = gi.train_amortized(fields, problem=problem, batch_size=8, **TRAINING_OPTIONS)
    posterior = sampler.sample(measurement, draws=4, seed=0)
    locality = gi.locality(sampler, measurement, [(4, 4)], seed=0)
    return torch.cat([posterior.samples.flatten(), locality.flatten()])


def run_surrogate():
    inputs = sample_normal(40, 2)
    surrogate = gi.train_surrogate(inputs, inputs.sin() + sample_normal(40, 1), **TRAINING_OPTIONS)
    return torch.cat([surrogate.sample(inputs, draws=2, seed=0)[0], surrogate.mean(inputs, seed=0)])


def run_discrepancy():
    coarse = create_problem().model
    fields = sample_normal(60, 3)
    model = gi.train_discrepancy(
        fields, coarse=coarse, fine=lambda x: coarse(x).sin(), steps=3, **OPTIONS
    )
    problem = gi.InverseProblem(model, gi.GaussianNoise(0.5))
    return problem.simulate(fields[0], **OPTIONS)


@cache
def get_expected(run):
    return run()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "run",
    [
        run_mcmc,
        run_laplace,
        run_maximize,
        run_total_variation,
        run_prior_training,
        run_amortized,
        run_surrogate,
        run_discrepancy,
    ],
)
def test_the_result_does_not_depend_on_the_callers_mode(run, mode):
    with MODES[mode]():
        actual = run()
    torch.testing.assert_close(actual, get_expected(run), rtol=0, atol=0)


def test_objects_created_under_inference_mode_are_differentiable_outside_it():
    with torch.inference_mode():
        problem = create_problem()
        prior = create_prior()
        measurement = sample_normal(2)
    actual = gi.laplace_posterior(problem, prior, measurement, draws=4, **OPTIONS).samples
    assert torch.equal(actual, get_expected(run_laplace))
