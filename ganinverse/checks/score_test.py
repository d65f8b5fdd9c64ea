"""Score tests of the mean residual against a change of the field that the draws lack.

In normal scores, let r be the draws' mean residual and C = I + Cov(residuals): the noise together
with the uncertainty that the posterior claims. A change of the field that moves the scores by g has
the statistic g' C^-1 r. Its std under the null hypothesis is estimated from simulated residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from ..problem.noise import Noise
from ..runtime.rng import make_rng, sample_normal_like

#: The number of simulated residuals, and so the degrees of freedom of each t statistic.
NULL_COUNT = 32


@dataclass(frozen=True)
class ScoreTest:
    """What the tests of one posterior share. Only `field` may be off the CPU.

    Attributes:
        predict: The model, for a batch like `field`.
        noise_factor: The inferred multiple of `noise`, or 1.
        field: The draw at which the model is linearised.
        weighted_residuals: From `compute_weighted_residuals`.
    """

    predict: Callable[[Tensor], Tensor]
    is_differentiable: bool
    noise: Noise
    noise_factor: float
    measurement: Tensor
    field: Tensor
    weighted_residuals: Tensor


def compute_weighted_residuals(scores: Tensor, is_present: Tensor) -> Tensor:
    """C^-1 r, followed by up to `NULL_COUNT` samples of it under the null hypothesis.

    Each sample takes one draw as the truth, and adds fresh noise. That draw is left out of C, as
    the true field is.

    Args:
        scores: ``(n, *output_shape)``, with n of at least 2.
        is_present: ``output_shape``, false at a missing reading.
    """
    rows = scores.flatten(1)
    draw_count = len(rows)
    mean = rows.mean(0, keepdim=True)
    factor = (rows - mean) / (draw_count - 1) ** 0.5
    # The eigenvalues are clamped, since rounding can exceed 1 where the misfit is very large.
    variances, vectors = torch.linalg.eigh(factor @ factor.T)
    precision = vectors / (1 + variances.clamp(min=0)) @ vectors.T
    null_count = min(NULL_COUNT, draw_count)
    noise = (
        sample_normal_like(rows[:null_count], make_rng(0, "null residuals")) * is_present.flatten()
    )
    residuals = torch.cat([mean, noise])
    weighted = residuals - residuals @ factor.T @ precision @ factor
    centered = precision - 1 / draw_count
    leave_one_out = centered / centered.diagonal().clamp(min=1e-12)[:, None]
    weighted[1:] += (draw_count - 1) ** 0.5 * leave_one_out[:null_count] @ factor
    return weighted.unflatten(1, scores.shape[1:])


def compute_t_statistics(projections: Tensor) -> Tensor:
    """Row 0 over the RMS of the other rows; zero where the measurement has no sensitivity."""
    return (projections[0] / projections[1:].square().mean(0).sqrt()).nan_to_num(0.0, 0.0, 0.0)


def compute_t_limit(null_count: int, tail_probability: float) -> float:
    """The value that one t statistic exceeds with `tail_probability`."""
    return float(-special.stdtrit(null_count, tail_probability))
