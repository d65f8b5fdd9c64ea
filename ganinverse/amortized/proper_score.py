"""The sum of proper scoring rules that trains and validates a conditional generator."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..linalg.pca import compute_principal_directions
from ..networks.layers import disable_autocast
from ..networks.scaling import FieldScaling
from ..runtime.chunking import subsample_evenly
from ..training.scoring_rules import compute_crps, compute_energy_score, compute_log_kernel_score
from . import hyperparameters
from .conditioner import Conditioner
from .data import TrainingData


@dataclass(frozen=True)
class ProperScore:
    """Scores ``(n, draws, *shape)`` standardized draws against ``(n, *shape)`` targets.

    It is the weighted sum of the energy score, the CRPS of the entries, the CRPS along `directions`
    and, for vectors, the log-kernel score. docs/methods.md gives the equations.

    Attributes:
        is_logarithmic: Whether the field is a grid that is standardized in its logarithm.
        error_scale: The RMS error of the linear estimate, after `_to_linear_scale`.
        directions: ``(d, k)``, the principal directions of that error, scaled to about unit
            variance. The CRPS along them is sensitive to errors that are correlated across entries.
    """

    conditioner: Conditioner
    is_logarithmic: bool
    error_scale: Tensor
    directions: Tensor

    @classmethod
    @torch.no_grad()
    def from_data(cls, data: TrainingData, rng: torch.Generator) -> ProperScore:
        """Fit `error_scale` and `directions` on a subsample of the training pairs."""
        conditioner = data.conditioner
        sample_count = min(2048, 32 + 2**23 // math.prod(conditioner.shape))
        indices = subsample_evenly(data.training_indices, sample_count)
        measurements = conditioner.linearise(data.pairs.sample_measurements(indices, rng))
        estimates = conditioner.estimator(measurements).estimate.unflatten(1, conditioner.shape)
        is_logarithmic = conditioner.is_convolutional and bool(conditioner.scaling.logarithmic)
        to_linear_scale = partial(_to_linear_scale, conditioner.scaling, is_logarithmic)
        errors = to_linear_scale(data.pairs.fields[indices]) - to_linear_scale(estimates)
        error_scale = conditioner.error
        if conditioner.is_convolutional:
            error_scale = errors.square().mean().sqrt().clamp(min=1e-5)
        errors = (errors / error_scale).flatten(1)
        direction_count = min(hyperparameters.MAX_SCORED_DIRECTIONS, *errors.shape)
        directions = compute_principal_directions(errors, direction_count, rng)
        rms = (errors @ directions).square().mean(0).sqrt()
        directions = directions / (rms + 0.1 * rms.mean() + 1e-6)
        return cls(conditioner, is_logarithmic, error_scale, directions)

    def __call__(self, draws: Tensor, targets: Tensor) -> Tensor:
        with disable_autocast(draws):
            scaled_draws = self._normalize_fields(draws)
            scaled_targets = self._normalize_fields(targets).flatten(1)
            entry_score = compute_crps(scaled_draws.flatten(2), scaled_targets)
            if self.is_logarithmic:
                log_score = compute_crps(draws.flatten(2), targets.flatten(1))
                entry_score = (entry_score + log_score / self.conditioner.error) / 2
            scaled_draws = scaled_draws.flatten(2)
            score = compute_energy_score(scaled_draws, scaled_targets) + entry_score
            direction_score = compute_crps(
                scaled_draws @ self.directions, scaled_targets @ self.directions
            )
            score = score + hyperparameters.DIRECTION_SCORE_WEIGHT * direction_score
            if self.conditioner.is_convolutional:
                return score
            log_kernel_score = compute_log_kernel_score(
                scaled_draws, scaled_targets, hyperparameters.LOG_KERNEL_RESOLUTION
            )
            return score + hyperparameters.LOG_KERNEL_WEIGHT * log_kernel_score

    def compute_squared_error(self, draws: Tensor, targets: Tensor) -> Tensor:
        """The mean squared error of each case's first draw, in units of `error_scale`."""
        errors = self._normalize_fields(draws[:, 0]) - self._normalize_fields(targets)
        return errors.square().mean()

    def _normalize_fields(self, standardized: Tensor) -> Tensor:
        fields = _to_linear_scale(self.conditioner.scaling, self.is_logarithmic, standardized)
        return fields / self.error_scale


def _to_linear_scale(scaling: FieldScaling, is_logarithmic: bool, standardized: Tensor) -> Tensor:
    """Invert a grid's logarithm. A score of logarithms alone underweights large values."""
    if is_logarithmic:
        return (scaling.restore_units(standardized) / scaling.high).to(standardized.dtype)
    return standardized
