"""The problems and the trained networks that several cases share."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import forward_models as fm
import ganinverse as gi

from .trial import get_or_create_file

SHAPE = (32, 32)
TRAINING_STEP_COUNT = 10


class MildlyNonlinearProblem:
    """A mildly nonlinear posterior in float64: a tanh generator of 40 latents, a linear model."""

    latent_dim = 40
    noise_std = 0.1

    def __init__(self, reading_count: int) -> None:
        rng = np.random.default_rng(0)
        self.generator_weights = (
            0.5 * rng.normal(size=(self.latent_dim, 128)) / self.latent_dim**0.5
        )
        self.model_weights = rng.normal(size=(128, reading_count)) / 128**0.5
        self.truth = rng.normal(size=self.latent_dim)
        self.y = rng.normal(
            np.tanh(self.truth @ self.generator_weights) @ self.model_weights, self.noise_std
        )
        generator_weights = torch.from_numpy(self.generator_weights)
        model_weights = torch.from_numpy(self.model_weights)
        self.prior = gi.LatentPrior(lambda z: (z @ generator_weights).tanh(), self.latent_dim)
        self.problem = gi.InverseProblem(
            lambda x: x @ model_weights, gi.GaussianNoise(std=self.noise_std)
        )


def make_inclusion_problem(count: int, seed: int = 0) -> tuple[Tensor, gi.InverseProblem]:
    """The README's examples and problem."""
    problem = gi.InverseProblem(fm.HeatConduction(SHAPE), gi.GaussianNoise(std=0.02))
    return gi.fields.inclusions(count, SHAPE, seed=seed), problem


def simulate_measurements(count: int) -> Tensor:
    truths, problem = make_inclusion_problem(count, seed=1)
    return problem.simulate(truths, seed=0)


def load_trained_prior() -> gi.TrainedPrior:
    """A network's speed does not depend on its weights, so it is trained for a few steps."""
    return gi.load(get_or_create_file(_write_prior, "prior.safetensors"))


def load_trained_sampler() -> gi.AmortizedSampler:
    return gi.load(get_or_create_file(_write_sampler, "sampler.safetensors"))


def _write_prior(path: Path) -> None:
    gi.train_prior(make_inclusion_problem(200)[0], steps=TRAINING_STEP_COUNT, seed=0).save(path)


def _write_sampler(path: Path) -> None:
    examples, problem = make_inclusion_problem(500)
    gi.train_amortized(examples, problem=problem, steps=TRAINING_STEP_COUNT, seed=0).save(path)
