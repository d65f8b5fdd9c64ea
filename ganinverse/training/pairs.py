"""Training pairs of a field and a measurement, with random noise and missing readings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..problem.inverse_problem import InverseProblem
from ..runtime.rng import sample_uniform_like


@dataclass(frozen=True)
class TrainingPairs:
    """Fields and their outputs, on the training device.

    Attributes:
        fields: ``(n, *shape)``, standardized.
        outputs: Stored measurements or, if there is a `problem`, its noise-free predictions.
        gaps: The maximum fraction of missing readings.
    """

    fields: Tensor
    outputs: Tensor
    problem: InverseProblem | None
    gaps: float

    def sample_measurements(
        self, indices: Tensor, rng: torch.Generator, *, is_complete: bool = False
    ) -> Tensor:
        """Sample measurements of the pairs at `indices`, with NaN gaps unless `is_complete`."""
        measurements = self.outputs[indices]
        if self.problem is not None:
            measurements = self.problem.noise.sample(measurements, rng)
        if is_complete or not self.gaps:
            return measurements
        return measurements.masked_fill(sample_missing_mask(measurements, self.gaps, rng), math.nan)


def sample_missing_mask(measurements: Tensor, max_fraction: float, rng: torch.Generator) -> Tensor:
    """A mask of missing readings, with the shape of the batch `measurements`.

    Each measurement lacks nothing (with probability 0.1), independent readings (0.4), whole rows or
    columns (0.2), or one rectangular block (0.3). The expected fraction is at most `max_fraction`.
    """
    shape = measurements.shape[1:]
    device = measurements.device
    unit_shape = [1] * len(shape)

    def sample_uniform(*sizes: int) -> Tensor:
        return torch.rand(len(measurements), *sizes, generator=rng, device=device)

    # The clamp puts probability mass at `max_fraction`, so that training covers the limit well.
    fraction = (1.1 * sample_uniform(*unit_shape)).clamp(max=1) * max_fraction
    pattern = sample_uniform(*unit_shape)
    scattered_mask = sample_uniform_like(measurements, rng) < fraction
    # The exponents sum to 1 over the axes, so the block's relative lengths multiply to `fraction`.
    exponents = sample_uniform(len(shape), *unit_shape).pow(2) + 1e-6
    exponents = exponents / exponents.sum(1, keepdim=True)
    line_axis = (sample_uniform(*unit_shape) * len(shape)).long()
    line_mask = torch.zeros_like(scattered_mask)
    block_mask = torch.ones_like(scattered_mask)
    for axis, size in enumerate(shape):
        axis_shape = [size if other_axis == axis else 1 for other_axis in range(len(shape))]
        line_mask |= (line_axis == axis) & (sample_uniform(*axis_shape) < fraction)
        length = fraction ** exponents[:, axis]
        start = (sample_uniform(*unit_shape) * 1.2 - 0.1).clamp(0, 1) * (1 - length)
        coordinates = ((torch.arange(size, device=device) + 0.5) / size).reshape(axis_shape)
        block_mask &= (coordinates >= start) & (coordinates <= start + length)
    contiguous_mask = torch.where(pattern < 0.7, line_mask, block_mask)
    return torch.where(pattern < 0.5, scattered_mask & (pattern > 0.1), contiguous_mask)
