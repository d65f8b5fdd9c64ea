"""Latent-space MCMC as a `PosteriorSampler`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..geometry import FieldSpec
from ..posterior.result import Posterior
from ..priors import GaussianPrior, Prior
from ..problem.inverse_problem import InverseProblem
from ..storage.checkpoint import Checkpoint, CheckpointPath
from .latent_mcmc import sample_posterior


@dataclass(frozen=True)
class MCMCPosteriorSampler:
    """`sample_posterior`, bound to a prior and a problem.

    Attributes:
        options: Keywords of `sample_posterior`. `minutes` applies to each measurement.
    """

    prior: Prior
    problem: InverseProblem
    options: Mapping[str, Any]

    trained_missing_fraction = 0.0
    uses_checkpoint = True

    @property
    def field_spec(self) -> FieldSpec:
        return self.prior.field_spec

    @property
    def baseline(self) -> GaussianPrior | None:
        return self.prior.get_baseline()

    def compute_principal_directions(self, rng: torch.Generator) -> Tensor:
        return self.prior.get_example_directions(rng)

    def sample_posteriors(
        self, measurements: Tensor, *, seed: int, checkpoint: CheckpointPath | Checkpoint
    ) -> list[Posterior]:
        options = dict(self.options)
        if options.get("minutes"):
            options["minutes"] = options["minutes"] * len(measurements)
        posteriors = sample_posterior(
            self.problem, self.prior, measurements, seed=seed, checkpoint=checkpoint, **options
        )
        assert isinstance(posteriors, list)
        return posteriors
