"""A multi-scale test of the back-projected residual, which locates what the misfit averages out."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..posterior.diagnostics import LocalResidual
from ..problem.noise import AdditiveNoise, Noise
from ..runtime.chunking import get_chunk_size
from .residuals import compute_scores
from .score_test import ScoreTest, compute_t_limit, compute_t_statistics

#: The Bonferroni level over all positions and scales. These are correlated, and a posterior's
#: residual is smaller than its null model, so the rate of false alarms is lower.
FAMILY_LEVEL = 0.01
BINOMIAL_WEIGHTS = (1, 4, 6, 4, 1)
#: The relative step of the finite difference of a noise model's scores.
SLOPE_STEP = 1e-4


def compute_local_residual(test: ScoreTest) -> LocalResidual:
    """The t statistics of Gaussian bumps at every position and scale."""
    gradients = _backproject_residuals(test) if test.is_differentiable else None
    # The scores fall where a prediction rises, so a positive value asks for a larger one.
    maps = test.weighted_residuals if gradients is None else -gradients
    statistics = maps.new_zeros(maps.shape[1:], dtype=torch.float32)
    test_count = 0
    for stride, level in _build_pyramid(maps.float() / maps.abs().max().clamp(min=1e-300)):
        values = compute_t_statistics(level)
        test_count += values.numel()
        for axis, size in enumerate(statistics.shape):
            nearest = ((torch.arange(size) + stride // 2) // stride).clamp(
                max=values.shape[axis] - 1
            )
            values = values.index_select(axis, nearest)
        statistics = torch.where(values.abs() > statistics.abs(), values, statistics)
    limit = compute_t_limit(len(maps) - 1, FAMILY_LEVEL / (2 * test_count))
    return LocalResidual(statistics, limit, is_backprojected=gradients is not None)


def _build_pyramid(maps: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The stride and the values of each level of a Gaussian pyramid of ``(n, *shape)`` maps."""
    stride = 1
    # A vector's entries need not be neighbours, so each is also tested on its own.
    if sum(size > 1 for size in maps.shape[1:]) < 2:
        yield stride, maps
    while max(maps.shape[1:]) > 1:
        for axis in range(1, maps.ndim):
            size = maps.shape[axis]
            padded = torch.nn.functional.pad(maps.movedim(axis, -1), (2, 2))
            terms = (
                weight / 16 * padded[..., offset : offset + size : 2]
                for offset, weight in enumerate(BINOMIAL_WEIGHTS)
            )
            maps = sum(terms, start=maps.new_zeros(())).movedim(-1, axis)
        stride *= 2
        yield stride, maps


def _backproject_residuals(test: ScoreTest) -> Tensor | None:
    """The scores' vector-Jacobian products with the weighted residuals, if the model has them."""
    field = test.field
    gradients = []
    for chunk in test.weighted_residuals.split(get_chunk_size(field.numel(), field.device)):
        with torch.enable_grad():
            fields = field.expand(len(chunk), *field.shape).clone().requires_grad_()
            try:
                scores = _linearize_scores(test.noise, test.predict(fields).cpu().double())
                gradients.append(torch.autograd.grad(scores, fields, chunk)[0].cpu())
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # A function does not declare that it has no gradient.
                return None
    backprojection = torch.cat(gradients).double()
    return backprojection if backprojection.isfinite().all() and backprojection.any() else None


def _linearize_scores(noise: Noise, predictions: Tensor) -> Tensor:
    """A linear function of the equal rows of `predictions`, with about the slope of the scores."""
    if isinstance(noise, AdditiveNoise):
        return AdditiveNoise.normal_scores(noise, predictions.new_zeros(()), predictions)
    center = predictions[:1].detach()
    step = SLOPE_STEP * center.abs().mean().clamp(min=1e-300)
    expected = noise.expected(center)[0]
    below, above = compute_scores(noise, expected, torch.cat([center - step, center + step]))
    return predictions * (above - below) / (2 * step)
