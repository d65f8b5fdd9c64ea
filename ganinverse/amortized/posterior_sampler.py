"""Amortized inference as a `PosteriorSampler`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..geometry import FieldSpec
from ..posterior.result import Posterior
from ..priors import GaussianPrior
from ..storage.checkpoint import Checkpoint, CheckpointPath
from .sampler import AmortizedSampler


@dataclass(frozen=True)
class AmortizedPosteriorSampler:
    """A trained network, bound to `options`, the keywords of `AmortizedSampler.sample`."""

    network: AmortizedSampler
    options: Mapping[str, Any]

    uses_checkpoint = False

    @property
    def field_spec(self) -> FieldSpec:
        return self.network.field_spec

    @property
    def baseline(self) -> GaussianPrior | None:
        return self.network.baseline

    @property
    def trained_missing_fraction(self) -> float:
        return self.network.gaps

    def compute_principal_directions(self, rng: torch.Generator) -> Tensor:
        return self.network.example_directions.cpu()

    def sample_posteriors(
        self, measurements: Tensor, *, seed: int, checkpoint: CheckpointPath | Checkpoint
    ) -> list[Posterior]:
        posteriors = self.network.sample(measurements, seed=seed, **self.options)
        assert isinstance(posteriors, list)
        return posteriors
