"""The standardized examples from which a prior is trained."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..networks.scaling import FieldScaling
from ..runtime.chunking import subsample_evenly
from ..training.split import split_examples


class TrainingData(NamedTuple):
    """The standardized examples on the training device, and their split."""

    scaling: FieldScaling
    examples: Tensor
    training_indices: Tensor
    validation_indices: Tensor

    @classmethod
    def from_examples(
        cls, examples: Tensor, device: torch.device, *, open_tails: bool = False
    ) -> TrainingData:
        """`open_tails` is that of `FieldScaling`."""
        scaling = FieldScaling(examples, open_tails=open_tails).to(device)
        standardized = scaling.standardize_examples(examples)
        training_indices, validation_indices = split_examples(standardized)
        return cls(
            scaling, standardized, training_indices.to(device), validation_indices.to(device)
        )

    def sample_batch(self, batch_size: int, rng: torch.Generator) -> Tensor:
        indices = torch.randint(
            len(self.training_indices), (batch_size,), generator=rng, device=rng.device
        )
        return self.examples[self.training_indices[indices]]

    def subsample_training_set(self, max_count: int) -> Tensor:
        return self.examples[subsample_evenly(self.training_indices, max_count)]

    def subsample_validation_set(self, max_count: int) -> Tensor:
        return self.examples[subsample_evenly(self.validation_indices, max_count)]
