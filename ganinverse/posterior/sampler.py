"""The interface through which calibration and the pipeline use an inference method."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ..geometry import FieldSpec
from ..storage.checkpoint import Checkpoint, CheckpointPath
from .result import Posterior


class PosteriorSampler(Protocol):
    """An inference method, bound to its problem and its options.

    Limits on time or on evaluations are among those options, and apply to each measurement.
    """

    @property
    def field_spec(self) -> FieldSpec:
        """The axes of the fields that it samples."""

    @property
    def baseline(self) -> Any:
        """The `GaussianPrior` fitted to the method's training examples, or None."""

    @property
    def trained_missing_fraction(self) -> float:
        """The largest fraction of missing readings in its training data, or 0."""

    @property
    def uses_checkpoint(self) -> bool:
        """Whether its posteriors take longer to compute again than to write to a checkpoint."""

    def compute_principal_directions(self, rng: torch.Generator) -> Tensor:
        """The ``(value_count, k)`` leading principal directions of prior fields, on the CPU."""

    def sample_posteriors(
        self, measurements: Tensor, *, seed: int, checkpoint: CheckpointPath | Checkpoint
    ) -> list[Posterior]:
        """One posterior for each of the ``(n, *output_shape)`` `measurements`."""
