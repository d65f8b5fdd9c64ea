"""Proper scoring rules: their expectation is minimal when the draws follow the true distribution.

Each takes ``(n, draw_count, d)`` draws X and ``(n, d)`` targets x, returns the mean over the n
cases, and is unbiased for any draw count of at least 2.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm


def compute_kernel_score(
    draws: Tensor, targets: Tensor, kernel: Callable[[Tensor], Tensor]
) -> Tensor:
    """E k(X - x) - E k(X - X') / 2, averaged over all axes of the output of `kernel` k."""
    draw_count = draws.shape[1]
    # The cyclic shifts by 1 to draw_count // 2 cover every pair of draws.
    wrapped_draws = torch.cat([draws, draws[:, : draw_count // 2]], dim=1)
    shifted_draws = wrapped_draws.unfold(1, draw_count, 1)[:, 1:].movedim(-1, 2)
    error_term = kernel(draws - targets[:, None]).mean()
    return error_term - kernel(draws[:, None] - shifted_draws).mean() / 2


def compute_crps(draws: Tensor, targets: Tensor) -> Tensor:
    """The continuous ranked probability score: k(v) = |v|, for each entry separately."""
    return compute_kernel_score(draws, targets, torch.abs)


def compute_energy_score(draws: Tensor, targets: Tensor) -> Tensor:
    """The energy score of all entries jointly: k(v) = ||v|| / sqrt(d)."""
    score = compute_kernel_score(draws, targets, lambda offsets: vector_norm(offsets, dim=-1))
    return score / draws.shape[2] ** 0.5


def compute_log_kernel_score(draws: Tensor, targets: Tensor, resolution: float) -> Tensor:
    """The score with k(v) = log(||v||^2 / d + resolution^2) / 2.

    It weights all length scales above `resolution` equally, so it is sensitive to narrow features.
    """
    return compute_kernel_score(
        draws, targets, lambda offsets: (offsets.square().mean(-1) + resolution**2).log() / 2
    )
