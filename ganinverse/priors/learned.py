"""What the priors that `train_prior` returns have in common."""

import torch
from torch import Tensor

from ..networks.scaling import FieldScaling
from .base import Prior
from .gaussian import GaussianPrior


class LearnedPrior(Prior):
    """A prior that retains the scaling, baseline and principal directions of its examples."""

    scaling: FieldScaling
    baseline: GaussianPrior
    example_directions: Tensor

    @property
    def lowest_example(self) -> float:
        return float(self.scaling.low.min())

    def get_baseline(self) -> GaussianPrior:
        return self.baseline

    def get_example_directions(self, rng: torch.Generator) -> Tensor:
        return self.example_directions.cpu()
